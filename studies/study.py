"""What the studies' commands share: their options, and how a result is written."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro
from matplotlib.figure import Figure

from data import InputError
from studies.real import RealRuns
from studies.runner import Runner
from tasks.commands import command
from tasks.runs.directory import RunDirectory

StudyResult = tuple[Sequence[str], Figure]  # tables and notes, and the figure
LAB_SEEDS = 20
REAL_SEEDS = 3
MAX_PROCESSES = 8


@dataclass(frozen=True)
class StudyOptions:
    size: Literal["quick", "full"] | None = None
    """quick is the laboratory, and the default. full is real GPT-2, where the study has that."""
    seeds: int | None = None
    """Runs of each setting: 20 in the laboratory and 3 on real GPT-2 unless set."""
    out: Path = Path("runs/studies")
    """Studies that share this directory share their runs. Repeat a command to resume it."""
    processes: int | None = None
    """For the laboratory: one for each core, and at most 8, unless set."""
    model: str | None = None
    """For real GPT-2: a hub name or a directory. This and --device imply --size full."""
    device: str | None = None
    """For real GPT-2: auto, cuda, mps or cpu."""

    def __post_init__(self) -> None:
        if self.seeds is not None and self.seeds < 2:
            raise InputError(f"--seeds {self.seeds}: an interval needs at least 2")
        if self.processes is not None and self.processes < 1:
            raise InputError(f"--processes {self.processes}: must be at least 1")


def run_study(
    name: str,
    run_in_lab: Callable[[Runner], StudyResult] | None,
    run_on_gpt2: Callable[[RealRuns], StudyResult] | None = None,
    arguments: list[str] | None = None,
) -> None:
    options = tyro.cli(
        StudyOptions, args=arguments, description=(run_in_lab or run_on_gpt2).__doc__
    )
    gpt2_options = {"model": options.model, "device": options.device}
    gpt2_options = {name: value for name, value in gpt2_options.items() if value}
    if options.size == "quick" and gpt2_options:
        raise InputError(f"--{min(gpt2_options)} has no effect on --size quick; leave it out")
    if options.size == "full" or gpt2_options or not (run_in_lab or options.size):
        if not run_on_gpt2:
            raise InputError(f"{name} runs in the laboratory only, not on real GPT-2")
        if options.processes:
            raise InputError("--processes has no effect on real GPT-2; leave it out")
        runs = RealRuns(options.out, range(options.seeds or REAL_SEEDS), gpt2_options)
        write_result(runs.directory, name, run_on_gpt2(runs))
    elif run_in_lab:
        processes = options.processes or min(os.cpu_count() or 1, MAX_PROCESSES)
        with closing(Runner(options.out, range(options.seeds or LAB_SEEDS), processes)) as runner:
            write_result(RunDirectory(options.out), name, run_in_lab(runner))
    else:
        raise InputError(f"{name} runs on real GPT-2 only; leave out --size quick")


def write_result(directory: RunDirectory, name: str, result: StudyResult) -> None:
    paragraphs, figure = result
    text = "\n\n".join(paragraphs)
    directory.write(f"{name}.md", text + "\n")
    figure.savefig(directory.path / f"{name}.png", dpi=100)
    print(f"{text}\n\nWrote {directory.path / name}.md and .png.")


def main(
    name: str,
    run_in_lab: Callable[[Runner], StudyResult] | None,
    run_on_gpt2: Callable[[RealRuns], StudyResult] | None = None,
) -> None:
    command(lambda: run_study(name, run_in_lab, run_on_gpt2))()
