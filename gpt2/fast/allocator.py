"""Settings of the whole process that keep a CPU's memory in use from step to step."""

import ctypes
import gc
import os
import platform

M_TRIM_THRESHOLD = -1  # the parameters of mallopt, as in malloc.h
M_MMAP_MAX = -4


def reuse_memory() -> None:
    """glibc hands large tensors back to the system, so each step would fault its pages in anew."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages; read at the first tensor
    # On a CPU, bf16 kernels are kept for each shape, and a thousand of them pin gigabytes.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    gc.set_threshold(50_000)  # or garbage collection would dominate reading a large file
