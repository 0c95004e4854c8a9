"""Run an exercise's checks on some source code, and record their outputs or errors."""

import signal
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any

import torch
from torch import Tensor

from course.checks import CHECKS, Check
from course.exercises import EXERCISES
from course.stubs import Inputs

Outcome = list[Tensor] | str  # a check's outputs for all seeds, or its error message
TIMEOUT_SECONDS = 15  # per check, so that an infinite loop fails only that check


def run_checks(name: str, source: str | bytes, seeds: Sequence[int]) -> list[Outcome]:
    """Return one outcome per check of the exercise `name`. `source` is its whole file's text."""
    return [_run_check(check, EXERCISES[name].file, source, seeds) for check in CHECKS[name]]


def _run_check(check: Check, file: str, source: str | bytes, seeds: Sequence[int]) -> Outcome:
    try:
        with _enforce_timeout(), torch.random.fork_rng(devices=[]):
            # A new module for each check, so that the check can replace functions with stubs.
            module = ModuleType(file.removesuffix(".py").replace("/", "."))
            del module.__spec__  # tracebacks warn about a module whose spec is None
            exec(_compile_source(source, file), vars(module))
            outputs = []
            for seed in seeds:
                outputs += _convert_to_tensors(check.run(module, Inputs(seed)))
            return outputs
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == file]
        location = f"\n(at line {line_numbers[-1]} of {file})" if line_numbers else ""
        return f"{type(error).__name__}: {error}{location}"


@lru_cache(maxsize=1)
def _compile_source(source: str | bytes, file: str) -> CodeType:
    return compile(source, file, "exec")


def _convert_to_tensors(result: Any) -> list[Tensor]:
    parts = result if isinstance(result, list | tuple) else [result]
    if any(part is None for part in parts):
        raise TypeError("the function returned None")
    return [torch.as_tensor(part).detach().float().clone() for part in parts]


@contextmanager
def _enforce_timeout() -> Iterator[None]:
    def raise_timeout(*_: object) -> None:
        raise TimeoutError(f"no result after {TIMEOUT_SECONDS} seconds of computing")

    if not hasattr(signal, "setitimer"):  # Windows
        yield
        return
    # CPU time, so that system load or a pause in a debugger costs no points.
    previous_handler = signal.signal(signal.SIGVTALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_VIRTUAL, TIMEOUT_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)
