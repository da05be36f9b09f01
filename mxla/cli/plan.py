"""`mxla plan`: estimates the memory and speed of a job's parallel layouts, without any GPU."""

import json
import os
from typing import Annotated

from typer import Option

import mxla
from mxla.cli.options import AsJson, ConfigAndSettings, Preset, config_and_overrides
from mxla.cluster.gpus import GPUS


def plan(
    gpus: Annotated[str, Option(metavar="64xH100", help=f"Number and type of the GPUs. Types: {', '.join(GPUS)}.")],
    settings: ConfigAndSettings = None,
    model: Preset = None,
    tokens: Annotated[str | None, Option(metavar="1T", help="Tokens to train on.  [default: from train.steps]")] = None,
    price: Annotated[float | None, Option(metavar="DOLLARS", help="The price of one GPU for an hour.")] = None,
    compile: Annotated[
        bool, Option("--compile", help="Also compile the best layout's train step. No GPU is needed.")
    ] = False,
    hlo: Annotated[
        str | None, Option(metavar="FILE", help="Compile, and write the compiled program (HLO) to this file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Rank the parallel layouts for a number of GPUs by estimated speed, and show which fit in memory."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # XLA warns of each sort that it compiles without a GPU.
    config, overrides = config_and_overrides(settings)
    result = mxla.plan(
        config, gpus=gpus, model=model, overrides=overrides, tokens=tokens, price=price, compile=compile, hlo=hlo
    )
    print(json.dumps(result) if as_json else result)
