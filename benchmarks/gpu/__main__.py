"""Checks or tunes mxla on the first GPU. Without one it rehearses on the CPU, at toy sizes."""

import argparse
import os
import sys
import time
from pathlib import Path

from benchmarks.gpu import wheels

_BEGAN = "MXLA_GPU_BEGAN"  # Set once the wheels are installed, whose time counts towards the budget.


def seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"{text} is no positive number of seconds")
    return float(text)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("command", choices=["check", "tune"])
    parser.add_argument("--out", type=Path, default=Path("results/gpu"), help="folder of the results and the log")
    parser.add_argument("--only", default="", help="parts or jobs, such as kernels,steps/llama or 'kernels/moe_*'")
    parser.add_argument("--budget", type=seconds, help="seconds for the whole call; default: 570 on a GPU")
    parser.add_argument("--from", dest="earlier", type=Path, help="an earlier call's folder, to go on from")
    parser.add_argument("--again", action="store_true", help="also run the jobs that have a result")
    arguments = parser.parse_args()
    if _BEGAN not in os.environ:
        began = time.time()
        environment = wheels.complete_environment() | {_BEGAN: str(began)}
        os.execve(sys.executable, [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:]], environment)
    try:
        from benchmarks.gpu import command
    except ImportError as error:
        parser.exit(
            2, f"error: {error}. Run `make gpu-pack` where there is a network, and bring its folder `wheels`.\n"
        )
    return command.run(arguments, float(os.environ.pop(_BEGAN)))


if __name__ == "__main__":
    sys.exit(main())
