"""Turns the `model` and `config` arguments of a command into a list of settings for `Config.from_settings`.

Each entry of the list overrides those before it. A preset is a built-in YAML file of settings, such as `llama3-8b`.
"""

import os
from collections.abc import Collection
from typing import Any

from mxla.config.root import Config, Overrides, flatten, parse_overrides, presets, read_settings
from mxla.errors import InputError

type ConfigSource = Config | str | os.PathLike[str] | None


def config_sources(model: str | None, config: ConfigSource) -> list[Overrides]:
    """Returns the settings of the preset `model`, and then those of `config`, which override them.

    If both are given, `config` must be a file, which may be partial. A `Config` or a preset would replace the model.
    """
    if model is not None and (isinstance(config, Config) or config in presets()):
        raise InputError(f"The config is a whole model already, and would replace {model}: give one of the two.")
    sources: list[Overrides] = []
    if model is not None:
        sources.append(read_settings(model))
    if isinstance(config, Config):
        sources.append(_settings_of(config))
    elif config is not None:
        sources.append(read_settings(config))
    return sources


def _settings_of(config: Config) -> dict[str, Any]:
    """Returns all of the `model` section, and of the other sections only what was set explicitly."""
    return config.model_dump(exclude_unset=True) | {"model": config.model.model_dump()}


def user_set_keys(overrides: Overrides, *sources: ConfigSource) -> Collection[str]:
    """Returns the dotted names of the settings that the user chose, as opposed to a preset or a default.

    They are those in `overrides` and in the `sources` that are YAML files. Of a `Config` object, all that was set in it
    counts, even if it was loaded from a preset.
    """
    keys = set(parse_overrides(overrides))
    for source in sources:
        if isinstance(source, Config):
            keys |= flatten(source.model_dump(exclude_unset=True)).keys()
        elif source is not None and source not in presets():
            keys |= read_settings(source, preset=False).keys()
    return keys
