"""This project against tuned transformers and TRL: `python -m benchmarks.speed`."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import tyro

from benchmarks.measure import Result, measure_group, split_into_groups
from benchmarks.workloads import WORKS, check_work_names, create_job, open_model_directory
from gpt2 import Runtime
from tasks.commands import command

COLUMNS = ("work", "ours", "peer", "ratio", "warm-up, s", "peak GiB")


def format_header(columns: tuple[str, ...]) -> str:
    return f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|"


def format_row(title: str, ours: Result | None, peer: Result | None) -> str:
    if not (ours and peer):
        return f"| {title} | not measured |"
    return (
        f"| {title} | {ours.rate:,.5g} | {peer.rate:,.5g} | {ours.rate / peer.rate:.2f}× "
        f"| {ours.warm_up_seconds:.0f} / {peer.warm_up_seconds:.0f} "
        f"| {ours.peak_gibibytes:.1f} / {peer.peak_gibibytes:.1f} |"
    )


def compare_speed(
    works: tuple[str, ...] = tuple(WORKS),
    model: str = "random",
    data_dir: Path | None = None,
    device: str = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    time_limit: float = 400,
    seed: int = 0,
    token_budget: int | None = None,
    compiled: bool | None = None,
) -> None:
    """Time both sides on the same tokens, batch size, precision and dropout.

    Args:
        works: Which rows of the table to measure.
        model: random, random-medium, a hub name or a directory.
        data_dir: The course's files. Without them, tokens are random, at the real lengths.
        device: auto, cuda, mps or cpu.
        precision: The precision of the matrix products, on both sides.
        time_limit: Seconds for one side to warm up; compiling can take very long.
        seed: Draws the examples.
        token_budget: The token budget of our side, if not the default.
        compiled: Also time both sides with torch.compile. By default, only on CUDA.
    """
    check_work_names(works)
    runtime = Runtime.choose(device, precision)
    if compiled is None:
        compiled = runtime.device.type == "cuda"
    print(f"{model} on {runtime}\n\n{format_header(COLUMNS)}")
    with open_model_directory(model) as directory:
        for name in works:
            job = create_job(WORKS[name], directory, runtime, data_dir, seed)
            for is_compiled in (False, True) if compiled else (False,):
                ours = replace(job, compiled=is_compiled, token_budget=token_budget)
                results = []
                for group in split_into_groups([ours, replace(ours, side="peers")]):
                    results += measure_group(group, time_limit)
                title = f"{name}, {WORKS[name].unit}/s" + (", compiled" if is_compiled else "")
                print(format_row(title, *results), flush=True)


if __name__ == "__main__":
    command(lambda: tyro.cli(compare_speed))()
