"""The settings, tokenizer and sharded model with which a command opens a saved model."""

import itertools
from collections.abc import Mapping
from typing import Any

from jax.typing import DTypeLike

from mxla.checkpoint.source import SavedModel
from mxla.checkpoint.tokenizer import TOKENIZER_SETTINGS, tokenizer_for
from mxla.cluster.caches import use_compilation_cache
from mxla.cluster.devices import find_devices
from mxla.config import Config
from mxla.config.families import NAMES
from mxla.config.machine import ParallelConfig
from mxla.config.root import Overrides, check_name, parse_overrides
from mxla.config.run import DataConfig
from mxla.data.tokenizers.special_tokens import with_special_tokens
from mxla.data.tokenizers.tokenizer import Tokenizer, restore_tokenizer
from mxla.errors import InputError
from mxla.kernels.target import Target
from mxla.models.building import architecture_of, as_configured
from mxla.runtime.scanned_model import ScannedModel
from mxla.sharding.layout import make_mesh

# LoRA's adapters arrive merged.
_NOT_KEPT = ("parallel", "cluster", "precision", "offload", "kernels", "lora")
_OF_THE_RUN = {
    "checkpoint": {"folder": None, "resume_step": None, "take_over": "weights", "vision_from": None},
    "train": {"skip_steps": (), "frozen": ()},
}
# However a run has read its own files, others are read by today's rules.
AS_NEW_DATA = {"data": DataConfig().model_dump(include={"reader_version", "overlong", "keep_positions", "pack_tokens"})}


def type_name(dtype: DTypeLike | None) -> str | None:
    return None if dtype is None else getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")


def settings_of(source: SavedModel, *layers: Overrides) -> Config:
    """The source's settings, without those for the machine that it ran on."""
    # What an import does not state stays a default, which a fine-tune replaces.
    stated = source.config.model_dump(exclude=set(_NOT_KEPT), exclude_unset=True)
    return Config.from_settings(stated, _OF_THE_RUN, *layers)


def inherited(source: SavedModel) -> dict[str, Any]:
    """What a new run takes from the model that it starts from."""
    config = source.config
    return {
        "model": config.model.model_dump(),
        "data": {name: getattr(config.data, name) for name in (*TOKENIZER_SETTINGS, "add_start")},
    }


def network_for(
    config: Config, given: Mapping[str, Any], *, trains: bool, scan: bool = True, most_devices: int | None = None
) -> ScannedModel:
    devices = find_devices(local=True)[:most_devices]
    use_compilation_cache()
    spread = any(name.startswith("parallel.") for name in given)
    layout, mesh = make_mesh(config, devices if spread else devices[:1])
    target = Target.of(devices[0])
    blocks = as_configured(architecture_of(config.model, layout), config, target, trains=trains, history=False)
    dtype = config.precision.compute_type(target.default_dtype)
    return ScannedModel(blocks, layout, mesh, dtype=dtype, scan=scan, recompute=config.train.recompute)


def on_these_devices(config: Config) -> Config:
    """A run's own layout if it fits here, else data parallelism."""
    try:
        make_mesh(config, find_devices())
    except InputError:
        return config.override({"parallel": ParallelConfig().model_dump(), "train.micro_batch_size": None})
    return config


def only_settings(overrides: Overrides, command: str, *allowed: str) -> dict[str, Any]:
    """Refuses the settings that would have no effect on this command."""
    given = parse_overrides(overrides)
    for name in given:
        check_name(name)
        if not name.startswith(allowed):
            names = ", ".join(prefix + "*" * prefix.endswith(".") for prefix in allowed)
            raise InputError(f"{name} has no effect on mxla {command}, which takes {names}.")
    return given


def require_families(given: Mapping[str, Any], source: SavedModel) -> None:
    for name, (family, called) in itertools.product(given, NAMES.items()):
        if name.startswith(f"model.{family}.") and source.config.model.family != family:
            raise InputError(f"{name} has no effect: it is for {called}, and {source.path} is none.")


def require_tokenizer(source: SavedModel) -> None:
    if source.tokenizer is None:
        raise InputError(f"{source.path} has no tokenizer: give the model's own as --tokenizer.")


def tokenizer_of(source: SavedModel, config: Config, given: Mapping[str, Any]) -> Tokenizer:
    """The source's own copy, unless the settings change it."""
    if not {"data.tokenizer", "data.token_pattern"} & given.keys():
        require_tokenizer(source)
    if any(f"data.{name}" in given for name in TOKENIZER_SETTINGS):
        return tokenizer_for(config, source)
    return with_special_tokens(restore_tokenizer(source.tokenizer or {}), config)
