"""What the scripts share: an expected failure becomes one message and an exit status."""

import errno
import io
import os
import re
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path

from data import InputError
from gpt2 import ModelError
from gpt2.fast import distributed
from gpt2.fast.allocator import reuse_memory
from tasks.errors import RunError

EXIT_FAILURE = 1
EXIT_INVALID_INPUT = 2
EXIT_INTERRUPTED = 130  # 128 + SIGINT
RESUME_ADVICE = "Run the same command with --resume to continue from the last checkpoint."
IMAGE_SUFFIXES = (".png", ".svg", ".pdf")


def command(main: Callable[[], None]) -> Callable[[], None]:
    """Decorate a script's `main`. Only an unexpected exception then shows a traceback."""

    @wraps(main)
    def run_command() -> None:
        reuse_memory()
        if distributed.RANK != 0:
            sys.stdout = io.StringIO()  # only rank 0 prints
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # the console's encoding may lack characters
        try:
            main()
        except BrokenPipeError:  # the reader of stdout, such as `head`, has exited
            sys.exit(EXIT_FAILURE)
        except (Exception, KeyboardInterrupt) as error:
            failure = _describe_failure(error)
            if failure is None:
                raise
            exit_status, message = failure
            print(f"\n{message}", file=sys.stderr)
            sys.exit(exit_status)

    return run_command


def unescape_newlines(text: str) -> str:
    r"""Return command-line `text` with each \n replaced by a newline, and each \\n by \n."""
    replacements = {r"\n": "\n", r"\\n": r"\n"}
    return re.sub(r"\\\\n|\\n", lambda match: replacements[match[0]], text)


def validate_new_output_path(path: Path, suffixes: tuple[str, ...]) -> None:
    """Raise InputError unless `path` can be created and ends in one of `suffixes`."""
    if path.exists():
        raise InputError(f"{path}: exists already; name a new file")
    if path.suffix not in suffixes or not path.parent.is_dir():
        raise InputError(f"{path}: name a {' or '.join(suffixes)} file in an existing directory")


def _describe_failure(error: BaseException) -> tuple[int, str] | None:
    """Return the exit status and the message for an expected failure, or None for a bug."""
    if isinstance(error, KeyboardInterrupt):
        return EXIT_INTERRUPTED, f"Stopped. {RESUME_ADVICE}"
    if isinstance(error, InputError | ModelError):
        return EXIT_INVALID_INPUT, f"error: {error}"
    if isinstance(error, RunError):
        return EXIT_FAILURE, f"error: {error}"
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate mem", str(error)):
        return EXIT_FAILURE, (
            "error: out of memory. Set a lower --token-budget, such as 512, which gives the same "
            f"gradient. {RESUME_ADVICE} If that is not enough, start again with "
            "--fine-tune-mode lora."
        )
    # safetensors reports no errno, only the operating system's message, which differs on Windows.
    disk_full_messages = [os.strerror(errno.ENOSPC), "quota exceeded", "not enough space"]
    if isinstance(error, OSError) and any(text in str(error) for text in disk_full_messages):
        return EXIT_FAILURE, f"error: {error}. The disk is full; free some space. {RESUME_ADVICE}"
    return None
