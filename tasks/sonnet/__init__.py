"""Sonnets: train on whole poems, then continue three-line openings. The task is in `run.py`."""

from tasks.sonnet.run import Sonnets, create_sonnet_task

__all__ = ["Sonnets", "create_sonnet_task"]
