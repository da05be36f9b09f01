"""`mxla train`: pretrains or fine-tunes a model, or resumes a run."""

from pathlib import Path
from typing import Annotated

from typer import Option

import mxla
from mxla.cli.options import ConfigAndSettings, Preset, config_and_overrides


def train(
    out: Annotated[str, Option(metavar="DIR", help="The run folder. Repeat the command to resume the run.")],
    settings: ConfigAndSettings = None,
    model: Preset = None,
    start_from: Annotated[
        str | None,
        Option("--from", metavar="MODEL", help="Start from a run folder, a Hugging Face folder or a Hub name."),
    ] = None,
    data: Annotated[
        list[str] | None,
        Option(
            metavar="PATH", help="Training data: a file, folder, glob, token-file prefix, `demo` or `mock`. Repeatable."
        ),
    ] = None,
    tokenizer: Annotated[
        str | None, Option(metavar="T", help="The tokenizer: `bytes`, a Hub name, a folder or a tokenizer file.")
    ] = None,
    auto_layout: Annotated[
        bool, Option("--auto-layout", help="Use the planner's best parallel layout. Settings that you give are kept.")
    ] = False,
) -> None:
    """Train a model, or resume a run."""
    config, overrides = config_and_overrides(settings)
    # The shell expands `--data *.txt` to several files, of which the second would be taken for the config.
    if data and config and Path(config).is_file() and Path(config).suffix.lower() not in (".yaml", ".yml"):
        raise mxla.InputError(f"{config} is not a .yaml file. If it is data, quote the glob or repeat --data.")
    mxla.train(
        config,
        out=out,
        overrides=overrides,
        auto_layout=auto_layout,
        model=model,
        start_from=start_from,
        data=data or None,
        tokenizer=tokenizer,
    )
