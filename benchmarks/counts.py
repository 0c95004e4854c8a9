"""Where a step's time goes, by torch's profiler: `python -m benchmarks.counts`."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import tyro

from benchmarks.job import Job
from benchmarks.measure import Result, measure_group
from benchmarks.speed import format_header
from benchmarks.workloads import WORKS, check_work_names, create_job, open_model_directory
from gpt2 import Runtime
from tasks.commands import command

COLUMNS = ("work", "side", "ms", "kernels", "ms in kernels", "GB allocated", "peak GiB")
NAME_LENGTH = 120  # characters of a kernel's name


def format_profile(name: str, job: Job, result: Result, kernel_count: int) -> str:
    """Return a table row for one step, sampled token or batch, and its slowest kernels."""
    assert result.profile is not None
    step_count = len(job.batches) * (job.new_tokens if job.kind == "sample" else 1)
    calls, seconds = result.profile["calls"], result.profile["seconds"]
    lines = [
        f"| {name} | {job.side} | {1e3 * job.unit_count / result.rate / step_count:.2f} "
        f"| {sum(calls.values()) / step_count:,.0f} "
        f"| {1e3 * sum(seconds.values()) / step_count:.2f} "
        f"| {result.profile['allocated_bytes'] / step_count / 1e9:.2f} "
        f"| {result.peak_gibibytes:.1f} |"
    ]
    for kernel in sorted(seconds, key=seconds.__getitem__, reverse=True)[:kernel_count]:
        milliseconds = 1e3 * seconds[kernel] / step_count
        call_count = calls[kernel] / step_count
        lines.append(f"    {milliseconds:.3f} ms, {call_count:.1f} calls: {kernel[:NAME_LENGTH]}")
    return "\n".join(lines)


def profile_works(
    works: tuple[str, ...] = tuple(WORKS),
    sides: tuple[Literal["ours", "peers"], ...] = ("ours", "peers"),
    model: str = "random",
    data_dir: Path | None = None,
    device: str = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    token_budget: int | None = None,
    compiled: bool = False,
    operators: int = 0,
    time_limit: float = 400,
) -> None:
    """Profile one step of each work on the device. On a CPU, torch's operators count as kernels.

    Args:
        works: Which rows of the speed table to profile.
        sides: This project, transformers and TRL, or both.
        model: random, random-medium, a hub name or a directory.
        data_dir: The course's files. Without them, tokens are random, at the real lengths.
        device: auto, cuda or cpu.
        precision: The precision of the matrix products, on both sides.
        token_budget: The token budget of our side, if not the default.
        compiled: Use torch.compile.
        operators: Also list this many kernels that take the most time.
        time_limit: Seconds for one side to warm up.
    """
    check_work_names(works)
    runtime = Runtime.choose(device, precision)
    print(f"{model} on {runtime}\n\n{format_header(COLUMNS)}")
    with open_model_directory(model) as directory:
        for name in works:
            job = create_job(WORKS[name], directory, runtime, data_dir, seed=0)
            job = replace(job, compiled=compiled, token_budget=token_budget, profiles=True)
            for side in sides:
                job.side = side
                (result,) = measure_group([job], time_limit)
                if result:
                    print(format_profile(name, job, result, operators), flush=True)


if __name__ == "__main__":
    command(lambda: tyro.cli(profile_works))()
