"""Which device and precision to use, and what to install when a GPU cannot be used."""

import os
import shutil
import sys

import torch

from gpt2.config import ModelError
from gpt2.fast import distributed

# torch 2.14 is the last release with a CUDA 12 build, and PyPI has it only up to Python 3.14.
CUDA_12_INSTALL_COMMAND = (
    'pip install "torch<2.15" --index-url https://download.pytorch.org/whl/cu126'
)


def choose_device(name: str) -> torch.device:
    """Return the device for `name`: "auto", "cpu", "mps", "cuda" or "cuda:N".

    "auto" falls back to the CPU and prints the reason. A device that is named must work.
    """
    cuda_devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    other_devices = ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    requested = name
    if name in ("auto", "cuda"):
        local_rank = os.environ["LOCAL_RANK"] if distributed.WORLD_SIZE > 1 else 0
        requested = f"cuda:{local_rank}"
    problem = _diagnose_cuda(requested, cuda_devices) if requested.startswith("cuda") else None

    if name == "auto" and (problem or not cuda_devices):
        if problem:
            print(f"{problem} Continuing without the GPU.", file=sys.stderr)
        return torch.device(other_devices[0])
    if problem:
        raise ModelError(problem)
    available = cuda_devices + other_devices
    if requested not in available:
        raise ModelError(f"the device {name} is not available; choose from {', '.join(available)}")
    return torch.device(requested)


def _diagnose_cuda(device_name: str, cuda_devices: list[str]) -> str | None:
    """Return advice if this computer has an NVIDIA GPU that torch cannot use."""
    if device_name in cuda_devices:
        try:  # torch also counts GPUs that it cannot initialise, so a kernel has to run
            torch.ones(1, device=device_name).add(1).item()
        except RuntimeError as error:
            return (
                f"torch cannot use {device_name} ({str(error).splitlines()[0]}). Update the NVIDIA "
                "driver. For an old driver, or a GPU older than the T4 (P100, V100, GTX 10xx), "
                "install torch's CUDA 12 build in a new Python 3.14 environment, as "
                f"docs/machines.md shows: {CUDA_12_INSTALL_COMMAND}"
            )
    elif not cuda_devices and shutil.which("nvidia-smi") and not torch.backends.cuda.is_built():
        return (
            "This computer has an NVIDIA driver, but this torch was built without CUDA, as pip's "
            "is on Windows. Install the build that https://pytorch.org/get-started names."
        )
    return None


def choose_precision(device: torch.device) -> tuple[str, str]:
    """Return the precision of matrix products on `device`, and the reason for it."""
    if device.type == "cuda":
        # Not is_bf16_supported(): it returns True on a T4, which emulates bf16 slowly.
        if torch.cuda.get_device_capability(device) >= (8, 0):
            return "bf16", "native on this GPU"
        return "fp16", "with loss scaling; this GPU has no native bf16"
    if device.type == "mps":
        return "fp32", "the safe choice on Apple GPUs"
    if torch.cpu.get_capabilities().get("avx512_bf16"):
        return "bf16", "this CPU has bf16 instructions"
    return "fp32", "torch reports no bf16 instructions on this CPU"
