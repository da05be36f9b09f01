"""Gathers a run's settings from its preset or starting model, its YAML file, its folder and the user's overrides."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.store import Store
from mxla.config import Config
from mxla.config.root import Overrides, parse_overrides, read_settings
from mxla.config.sources import config_sources, user_set_keys
from mxla.errors import InputError
from mxla.formats.loading import inherited, require_tokenizer, vit_settings
from mxla.formats.opening import open_model
from mxla.training.inheritance import kept_on_resume
from mxla.training.paths import PathLike


class SettingLayers(NamedTuple):
    """A run's settings before they are merged and validated."""

    sources: Sequence[Overrides]  # Each overrides those before it.
    overrides: Overrides  # These override all of `sources`.
    user_keys: Collection[str]  # The dotted names of the settings that the user has set.
    checkpoint: Checkpoint | None  # The run folder's latest checkpoint, if it has one.


def gather_settings(
    folder: Path,
    config: Config | PathLike | None,
    *,
    model: str | None,
    start_from: PathLike | None,
    data: PathLike | Sequence[PathLike] | None,
    tokenizer: PathLike | None,
    overrides: Overrides,
) -> SettingLayers:
    """Returns the layers of settings for a run in `folder`. The other arguments are those of `mxla.train`.

    Settings come from the preset `model` or the saved model `start_from`, then `config`, then `data` and `tokenizer`.
    Given none of the first three, they come from the folder. A resume keeps the schedules that are not given again.
    """
    if model is not None and start_from is not None:
        raise InputError("Give --model or --from, not both: --from takes the model from its checkpoint.")

    sources = config_sources(model, config)
    if start_from is not None:
        overrides = {"checkpoint.start_from": start_from} | parse_overrides(overrides)
    given: dict[str, Any] = {}
    for source in (*sources, overrides):
        given |= parse_overrides(source)
    saved = Store(folder).latest_record()
    if model is None and given.get("checkpoint.start_from") is not None:
        needs_tokenizer = tokenizer is None and data not in ("mock", ["mock"])
        sources.insert(0, _inherited_settings(given, saved, needs_tokenizer=needs_tokenizer))
    if sources and given.get("checkpoint.vision_from") is not None:
        # The encoder's settings override a preset's or a starting model's, and nothing else.
        has_base = model is not None or "checkpoint.start_from" in given
        sources.insert(1 if has_base else 0, vit_settings(str(given["checkpoint.vision_from"]), saved))
    user_keys = user_set_keys(overrides, model, config)
    if sources and saved:
        sources.append(kept_on_resume(saved, {name: value for name, value in given.items() if name in user_keys}))
    if not sources:
        if not (folder / "config.yaml").is_file():
            raise InputError("There is no model to train: give --model PRESET, --from MODEL or a YAML file.")
        sources.append(read_settings(folder / "config.yaml"))
    if data is not None:
        paths = [data] if isinstance(data, str | os.PathLike) else data
        sources.append({"data.paths": [os.fspath(path) for path in paths]})
    if tokenizer is not None:
        sources.append({"data.tokenizer": tokenizer})
    return SettingLayers(sources, overrides, user_keys, saved)


def _inherited_settings(given: Mapping[str, Any], saved: Checkpoint | None, *, needs_tokenizer: bool) -> dict[str, Any]:
    """Returns the settings that a run takes from the model of `checkpoint.start_from`.

    Once the run has a checkpoint they come from that, so the starting model may be deleted.
    """
    if saved:
        return inherited(saved)
    origin = open_model(str(given["checkpoint.start_from"]))
    if needs_tokenizer and not {"data.tokenizer", "data.token_pattern"} & given.keys():
        require_tokenizer(origin)
    return inherited(origin)
