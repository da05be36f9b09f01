"""`mxla plan`."""

import json
import os
from typing import Annotated, Any

from typer import Option

import mxla
from mxla.cli.options import AsJson, ConfigAndSettings, Preset, config_and_overrides
from mxla.cluster.gpus import GPUS


def plan(
    gpus: Annotated[str, Option(metavar="64xH100", help=f"How many of {', '.join(GPUS)}.")],
    settings: ConfigAndSettings = None,
    model: Preset = None,
    tokens: Annotated[str | None, Option(metavar="1T", help="Length of the run.  [default: train.steps]")] = None,
    price: Annotated[float | None, Option(metavar="DOLLARS", help="For an hour of one GPU.")] = None,
    compile: Annotated[bool, Option("--compile", help="Compile the best layout's real step. Needs no GPU.")] = False,
    hlo: Annotated[str | None, Option(metavar="FILE", help="Compile, and write the compiled program.")] = None,
    as_json: AsJson = False,
) -> None:
    """Rank the layouts of some GPUs by speed, and say which fit."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # XLA warns of each sort that it compiles without a GPU.
    config, overrides = config_and_overrides(settings)
    options: dict[str, Any] = {"tokens": tokens, "price": price, "compile": compile, "hlo": hlo}
    found = mxla.plan(config, gpus=gpus, model=model, overrides=overrides, **options)
    print(json.dumps(found) if as_json else found)
