"""Run jobs in worker processes: warm several up in parallel, and then time them one at a time."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from threading import Timer
from typing import Any, NamedTuple

import torch

from benchmarks.job import Job

# What a worker on GPT-2 small takes of a GPU, with its CUDA context.
TRAINING_GIBIBYTES = 6.0
INFERENCE_GIBIBYTES = 2.5


class Result(NamedTuple):
    rate: float  # units a second, once warm
    warm_up_seconds: float  # from the start of the process, with imports, loading and compiling
    peak_gibibytes: float
    profile: dict[str, Any] | None = None


class Worker:
    """A process for `job`, with its files in `directory`. It is killed after `timeout` seconds."""

    def __init__(self, job: Job, directory: Path, timeout: float, threads: int | None) -> None:
        self.job = job
        self.log_path = directory / "log.txt"
        job_path = directory / "job.json"
        job_path.write_text(json.dumps(asdict(job)), encoding="utf-8")
        environment = dict(os.environ)
        if threads:
            environment["OMP_NUM_THREADS"] = str(threads)
            environment["TORCHINDUCTOR_COMPILE_THREADS"] = str(threads)
        self.start = time.perf_counter()
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", job_path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
            )
        self.timer = Timer(timeout, self.process.kill)
        self.timer.start()

    def wait_until_warm(self) -> None:
        assert self.process.stdout is not None
        self.process.stdout.readline()
        self.timer.cancel()
        self.warm_up_seconds = time.perf_counter() - self.start

    def measure(self) -> Result | None:
        """Time the warm job. If it failed, print why and return None."""
        output, _ = self.process.communicate(b"\n")
        log = self.log_path.read_text(encoding="utf-8", errors="replace")
        if self.process.returncode or "runs eagerly" in log:
            job = self.job
            cause = "failed" if self.process.returncode >= 0 else "reached its time limit"
            title = f"{job.kind} on the side {job.side}, compiled={job.compiled}"
            print(f"{title}: {cause}\n{log[-1500:]}", file=sys.stderr)
            return None
        result = json.loads(output)
        rate = self.job.unit_count / result["seconds"]
        return Result(rate, self.warm_up_seconds, result["peak_gibibytes"], result.get("profile"))

    def stop(self) -> None:
        self.timer.cancel()
        self.process.kill()


def measure_group(
    jobs: Sequence[Job], timeout: float, background: subprocess.Popen[bytes] | None = None
) -> list[Result | None]:
    """Warm all `jobs` up at once, for at most `timeout` seconds, and time them in turn.

    No job is timed before the process `background` has ended.
    """
    with ExitStack() as cleanup:
        threads = max(2, count_cores() // len(jobs)) if len(jobs) > 1 else None
        workers = []
        for job in jobs:
            directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            workers.append(Worker(job, directory, timeout, threads))
            cleanup.callback(workers[-1].stop)
        pool = ThreadPoolExecutor(len(workers))
        list(pool.map(Worker.wait_until_warm, workers))
        if background:
            background.wait()
        return [worker.measure() for worker in workers]


def split_into_groups(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """Yield consecutive `jobs` that fit a GPU and its host together. Elsewhere each is alone."""
    if not jobs[0].device.startswith("cuda"):
        yield from ([job] for job in jobs)
        return
    free_gibibytes = torch.cuda.mem_get_info(jobs[0].device)[0] / 2**30
    group: list[Job] = []
    used_gibibytes = 0.0
    for job in jobs:
        gibibytes = TRAINING_GIBIBYTES if job.trains else INFERENCE_GIBIBYTES
        is_full = used_gibibytes + gibibytes > free_gibibytes or len(group) == 2 * count_cores()
        if group and is_full:
            yield group
            group = []
            used_gibibytes = 0.0
        group.append(job)
        used_gibibytes += gibibytes
    yield group


def count_cores() -> int:
    return os.cpu_count() or 1
