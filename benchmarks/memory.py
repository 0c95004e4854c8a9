"""The peak memory of a whole command, on the device that it uses.

    python -m benchmarks.memory [--card GIB] SCRIPT [OPTION ...]

With --card, torch may use only what a CUDA GPU of that size would leave it, so a larger GPU shows
whether the command fits such a card.
"""

import argparse
import runpy
import sys

import torch

from benchmarks.worker import get_peak_gibibytes

CONTEXT_GIBIBYTES = 0.75  # of a card, taken by the driver and CUDA's own context


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", type=float, metavar="GIB")
    parser.add_argument("script")
    parser.add_argument("options", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if arguments.card is not None:
        total_gibibytes = torch.cuda.mem_get_info()[1] / 2**30 if torch.cuda.is_available() else 0
        if not CONTEXT_GIBIBYTES < arguments.card <= total_gibibytes:
            parser.error(f"--card {arguments.card}: the GPU has {total_gibibytes:.1f} GiB")
        usable_gibibytes = arguments.card - CONTEXT_GIBIBYTES
        torch.cuda.set_per_process_memory_fraction(usable_gibibytes / total_gibibytes)

    sys.argv = [arguments.script, *arguments.options]
    runpy.run_path(arguments.script, run_name="__main__")
    print(f"Peak memory of the process: {get_peak_gibibytes('cpu'):.1f} GiB")
    if torch.cuda.is_initialized():
        print(
            f"Peak memory on the GPU: {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB "
            f"allocated, {get_peak_gibibytes('cuda'):.1f} GiB reserved"
        )


if __name__ == "__main__":
    main()
