"""The errors of a run. `data.InputError` and `gpt2.ModelError` cover files and models."""

from typing import Self


class RunError(RuntimeError):
    """A run cannot continue. The message says how to recover."""

    @classmethod
    def diverged(cls, step: int) -> Self:
        """Return the error for a NaN or an infinity that was detected at optimiser step `step`."""
        return cls(
            f"training diverged: NaN or infinity by step {step}. The last valid checkpoint and "
            "model are kept. Start again with a lower --lr, or with --precision fp32."
        )
