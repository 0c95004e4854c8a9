"""The GPU tests and one table of speeds, within ten minutes: `make gpu-check`."""

import platform
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from threading import Timer

import tyro

from benchmarks.job import Job
from benchmarks.measure import Result, measure_group, split_into_groups
from benchmarks.speed import format_header
from benchmarks.workloads import WORKS, create_job, open_model_directory
from gpt2 import Runtime
from tasks.commands import command

ROOT = Path(__file__).parent.parent
TESTS = ("-m", "pytest", "-q", "--numprocesses=4", "-k=cuda", "tests/gpt2/fast/test_graphs.py")
CHECKED_WORKS = ("sst", "qqp", "cfimdb", "qqp-dpo", "sonnet-dpo", "12-poems", "1-poem", "predict")
# Side and whether it is compiled. The quick ones are first, so that a slow machine gets those.
VARIANTS = (("ours", False), ("peers", False), ("peers", True), ("ours", True))
COLUMNS = ("work", "peer", "compiled peer", "ours", "ours, `--compile`", "peak GiB")
SECONDS_PER_TIMING = 3  # kept free for each warm job
MIN_WARM_UP_SECONDS = 15


def format_row(name: str, results: list[Result | None]) -> str:
    """Return the row of the work `name`, whose `results` are in the order of `VARIANTS`."""
    ours, peer, compiled_peer, compiled_ours = results
    columns = (peer, compiled_peer, ours, compiled_ours)
    rates = [f"{result.rate:,.0f}" if result else "not measured" for result in columns]
    for index, result in ((2, ours), (3, compiled_ours)):
        if result and compiled_peer:
            rates[index] += f" ({result.rate / compiled_peer.rate:.2f}×)"
    peaks = " / ".join(f"{result.peak_gibibytes:.1f}" if result else "?" for result in columns)
    return f"| {name}, {WORKS[name].unit}/s | {' | '.join(rates)} | {peaks} |"


def measure_until(
    jobs: list[Job], deadline: float, tests: subprocess.Popen[bytes]
) -> list[Result | None]:
    """Measure as many `jobs` as fit before the monotonic time `deadline`."""
    results: list[Result | None] = []
    for group in split_into_groups(jobs):
        timeout = deadline - time.monotonic() - SECONDS_PER_TIMING * len(group)
        if timeout < MIN_WARM_UP_SECONDS:
            results += [None] * len(group)
        else:
            print(f"Warming up {len(group)} of {len(jobs)} jobs.", file=sys.stderr)
            results += measure_group(group, timeout, background=tests)
    return results


def check_gpu(time_limit: float = 600) -> None:
    """Run the GPU tests, and time GPT-2 small with random weights against transformers and TRL.

    Args:
        time_limit: Seconds for the whole command. A job that is not warm in time is left out.
    """
    start = time.monotonic()
    runtime = Runtime.choose("cuda")
    with tempfile.TemporaryFile() as test_log, open_model_directory("random") as directory:
        tests = subprocess.Popen([sys.executable, *TESTS], cwd=ROOT, stdout=test_log)
        timer = Timer(time_limit, tests.kill)
        timer.daemon = True
        timer.start()
        work_jobs = [create_job(WORKS[name], directory, runtime, None, 0) for name in CHECKED_WORKS]
        results = []
        for variants in (VARIANTS[:2], VARIANTS[2:]):
            jobs = [
                replace(job, side=side, compiled=compiled)  # type: ignore[arg-type]
                for side, compiled in variants
                for job in work_jobs
            ]
            results += measure_until(jobs, start + time_limit, tests)
        tests.wait()
        test_log.seek(0)
        test_output = test_log.read().decode(errors="replace").strip()

    if tests.returncode:
        print(test_output, file=sys.stderr)
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
    print(f"\n{runtime}; {platform.system()}, Python {platform.python_version()}, {libraries}")
    print(f"GPU tests: {test_output.rpartition('\n')[2]}")
    print(f"Ratios are to the compiled peer. This took {time.monotonic() - start:.0f} s.\n")
    print(format_header(COLUMNS))
    for index, name in enumerate(CHECKED_WORKS):
        print(format_row(name, results[index :: len(CHECKED_WORKS)]))
    sys.exit(tests.returncode)


if __name__ == "__main__":
    command(lambda: tyro.cli(check_gpu))()
