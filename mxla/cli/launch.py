"""`mxla launch`: starts a job's processes on one machine, as `torchrun` does."""

import sys
from typing import Annotated

import typer
from typer import Argument, Option

from mxla.cluster import launcher
from mxla.errors import InputError


def launch(
    processes: Annotated[
        int, Option(min=1, max=256, metavar="N", help="Number of processes. They split the GPUs equally.")
    ],
    command: Annotated[
        list[str], Argument(metavar="-- train ...", help="The mxla command that each process runs.", show_default=False)
    ],
    max_restarts: Annotated[
        int, Option(min=0, metavar="K", help="How many times to restart the job after a crash or a hang.")
    ] = 0,
) -> None:
    """Run `train`, `megatron` or `doctor --cluster` in several local processes. If one fails, all are stopped."""
    if command[0] not in ("train", "megatron") and command != ["doctor", "--cluster"]:
        supported = "`train ...`, `megatron ...` or `doctor --cluster`"
        raise InputError(f"`mxla {command[0]}` runs in one process. After `--` give {supported}.")
    raise typer.Exit(launcher.launch([sys.executable, "-m", "mxla", *command], processes, max_restarts))
