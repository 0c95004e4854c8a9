"""What every task that writes text shares. Start reading at `run.py`."""
