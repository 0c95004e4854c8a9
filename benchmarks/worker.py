"""The process that runs one job, so that start-up and memory are that job's alone.

It reads the job from a file, warms up, and writes a line. When it then receives a line, it times
the job and writes the result. `measure.py` is the other end.
"""

import importlib
import json
import resource
import sys
import time
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median_low
from typing import Any

import torch

from benchmarks.job import Job, Pass
from gpt2.fast.allocator import reuse_memory


def get_peak_gibibytes(device: str) -> float:
    """Return the most memory that torch reserved on a CUDA `device`, or else the process's."""
    if device.startswith("cuda"):
        return torch.cuda.max_memory_reserved() / 2**30
    units_per_gibibyte = 2**30 if sys.platform == "darwin" else 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_per_gibibyte


def time_pass(run_pass: Pass, device: str) -> float:
    start = time.perf_counter()
    run_pass()
    if device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def profile_pass(run_pass: Pass, device: str) -> dict[str, Any]:
    """Return the calls and seconds of each kernel (on a CPU, operator), and the bytes allocated."""
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profiler:
        time_pass(run_pass, device)
    calls: Counter[str] = Counter()
    seconds: dict[str, float] = {}
    allocated_bytes = 0
    for event in profiler.key_averages():
        if device.startswith("cuda"):
            is_kernel = event.device_type == torch.autograd.DeviceType.CUDA
            microseconds = event.self_device_time_total
            allocated_bytes += max(0, event.self_device_memory_usage)
        else:
            is_kernel = "::" in event.key
            microseconds = event.self_cpu_time_total
            allocated_bytes += max(0, event.self_cpu_memory_usage)
        if is_kernel and not event.is_user_annotation:
            calls[event.key] += event.count
            seconds[event.key] = seconds.get(event.key, 0) + microseconds / 1e6
    return {"calls": calls, "seconds": seconds, "allocated_bytes": allocated_bytes}


def main() -> None:
    reuse_memory()  # so that the peers get the same memory settings as this project's commands
    job = Job(**json.loads(Path(sys.argv[1]).read_bytes()))
    # Memory may still grow in a CPU's second pass. Graphs and compiled code are ready after two.
    warm_up_count, pass_count = (1, 2) if job.device == "cpu" else (2, 3)
    parent = sys.stdout
    with redirect_stdout(sys.stderr):
        run_pass = importlib.import_module(f"benchmarks.{job.side}").prepare_pass(job)
        for _ in range(warm_up_count):
            time_pass(run_pass, job.device)
        print("ready", file=parent, flush=True)
        sys.stdin.readline()
        seconds = median_low(time_pass(run_pass, job.device) for _ in range(pass_count))
        result = {"seconds": seconds, "peak_gibibytes": get_peak_gibibytes(job.device)}
        if job.profiles:
            result["profile"] = profile_pass(run_pass, job.device)  # type: ignore[assignment]
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
