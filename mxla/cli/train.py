"""`mxla train`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import mxla
from mxla.cli.options import ConfigAndSettings, Preset, config_and_overrides


def train(
    out: Annotated[str, Option(metavar="DIR", help="Run folder. The same command again resumes it.")],
    settings: ConfigAndSettings = None,
    model: Preset = None,
    start_from: Annotated[
        str | None, Option("--from", metavar="MODEL", help="Run folder, Hugging Face folder or Hub name to start from.")
    ] = None,
    data: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="File, folder, glob, prefix of token files, `demo` or `mock`. Repeatable."),
    ] = None,
    tokenizer: Annotated[
        str | None, Option(metavar="T", help="`bytes`, a Hub name, a folder or a tokenizer's file.")
    ] = None,
    auto_layout: Annotated[
        bool, Option("--auto-layout", help="Take the planner's best layout. Settings that are given stay.")
    ] = False,
) -> None:
    """Train a model, or resume a run."""
    config, overrides = config_and_overrides(settings)
    if data and config and Path(config).is_file() and Path(config).suffix.lower() not in (".yaml", ".yml"):
        raise mxla.InputError(f"{config} is not a .yaml file. If it is data, quote the glob or repeat --data.")
    given: dict[str, Any] = {"model": model, "start_from": start_from, "data": data or None, "tokenizer": tokenizer}
    mxla.train(config, out=out, overrides=overrides, auto_layout=auto_layout, **given)
