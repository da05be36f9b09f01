"""The settings that a call's `model` and `config` give."""

import os
from collections.abc import Collection
from typing import Any

from mxla.config.root import Config, Overrides, flatten, parse_overrides, presets, read_settings
from mxla.errors import InputError

type ConfigSource = Config | str | os.PathLike[str] | None


def config_sources(model: str | None, config: ConfigSource) -> list[Overrides]:
    """Only a file, which may be partial, goes over a preset."""
    if model is not None and (isinstance(config, Config) or config in presets()):
        raise InputError(f"The config is a whole model already, and would replace {model}: give one of the two.")
    layers: list[Overrides] = [] if model is None else [read_settings(model)]
    if config is not None:
        layers.append(_settings_of(config) if isinstance(config, Config) else read_settings(config))
    return layers


def _settings_of(config: Config) -> dict[str, Any]:
    """The whole model, and of the rest what was set."""
    return config.model_dump(exclude_unset=True) | {"model": config.model.model_dump()}


def user_set_keys(overrides: Overrides, *sources: ConfigSource) -> Collection[str]:
    """The names of those that the user chose."""
    held = set(parse_overrides(overrides))
    for source in sources:
        if isinstance(source, Config):
            held |= flatten(source.model_dump(exclude_unset=True)).keys()
        elif source is not None and source not in presets():
            held |= read_settings(source, preset=False).keys()
    return held
