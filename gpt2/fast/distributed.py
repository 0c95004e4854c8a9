"""Several processes under `torchrun`. In a single process, these functions have no effect."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1)) if dist.is_torchelastic_launched() else 1
RANK = int(os.environ["RANK"]) if WORLD_SIZE > 1 else 0  # rank 0 writes the run's directory


def init_process_group(device: torch.device) -> None:
    if WORLD_SIZE > 1 and not dist.is_initialized():
        # Flags travel between CPUs, so that reducing one never synchronises a GPU.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        # The other ranks wait while rank 0 samples pairs or writes poems.
        dist.init_process_group(backend, timeout=timedelta(days=1))
        atexit.register(dist.destroy_process_group)


def all_reduce_sum(values: Tensor) -> Tensor:
    """Replace `values` by their sum over all ranks, and return them."""
    if WORLD_SIZE > 1:
        dist.all_reduce(values)
    return values


def all_reduce_any(flag: bool) -> bool:
    """Return the logical OR of `flag` over all ranks. Blocks until every rank has called it."""
    return bool(all_reduce_sum(torch.tensor(int(flag))))


def barrier() -> None:
    all_reduce_any(True)


@contextmanager
def main_process_first() -> Iterator[None]:
    """The other ranks enter once rank 0 has left, so they can read what it has written."""
    if RANK != 0:
        barrier()
    yield
    if RANK == 0:
        barrier()
