"""Progress reports: a bar on a terminal or in a notebook, and occasional lines in a log file."""

import sys
import time
from typing import Any

from tqdm import tqdm

from gpt2.fast import distributed

BAR_DELAY_SECONDS = 1  # a loop that ends sooner draws no bar
LOG_INTERVAL_SECONDS = 30
LOG_FORMAT = "{desc}: {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"


def create_progress_bar(
    description: str, total: int, unit: str, initial: int = 0, leave: bool = False
) -> tqdm:
    """Return a tqdm that counts from `initial` to `total`. With `leave`, it stays when closed."""
    progress_class = get_progress_class()
    return progress_class(
        desc=description,
        total=total,
        unit=unit,
        initial=initial,
        leave=leave,
        delay=BAR_DELAY_SECONDS,
    )


def get_progress_class() -> type[tqdm]:
    """Return the tqdm class that suits this process's standard error."""
    if distributed.RANK != 0:
        return SilentProgress
    is_notebook = "ipykernel" in sys.modules
    if is_notebook or sys.stderr.isatty():
        return tqdm
    return LogProgress


class SilentProgress(tqdm):
    """Prints nothing. Under torchrun, rank 0 reports for all ranks."""

    def __init__(self, **options: Any) -> None:
        options["disable"] = True
        super().__init__(**options)


class LogProgress(tqdm):
    """Prints one whole line every LOG_INTERVAL_SECONDS, and no carriage return."""

    def __init__(self, **options: Any) -> None:
        self.last_line_time = time.monotonic()
        self.has_printed = False
        options["bar_format"] = LOG_FORMAT
        super().__init__(**options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if time.monotonic() - self.last_line_time >= LOG_INTERVAL_SECONDS:
            self.print_line()

    def print_line(self) -> None:
        print(self, file=sys.stderr, flush=True)
        self.last_line_time = time.monotonic()
        self.has_printed = True

    def clear(self, nolock: bool = False) -> None:
        """A log has no line to erase before `tqdm.write` prints."""

    def close(self) -> None:
        if not self.disable and self.leave and self.has_printed:
            self.print_line()
        # tqdm ends a bar that stays with a newline, and erases any other through `display`.
        self.leave = False
        self.last_line_time = float("inf")
        super().close()
