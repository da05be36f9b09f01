"""Derives the settings, the tokenizer and the sharded model with which a command runs a saved model.

`mxla.load`, evaluation, generation and retrieval call it. A `source` is the saved model: an mxla checkpoint, a Hugging
Face folder or a Megatron checkpoint. `overrides` are the settings that the user passed to the command, by dotted name,
such as `parallel.tensor`.
"""

import itertools
from collections.abc import Mapping
from typing import Any

from jax.typing import DTypeLike

from mxla.checkpoint.source import SavedModel
from mxla.checkpoint.tokenizer import TOKENIZER_SETTINGS, tokenizer_for
from mxla.cluster.caches import use_compilation_cache
from mxla.cluster.devices import find_devices
from mxla.config import Config
from mxla.config.families import FAMILY_NAMES
from mxla.config.lora_targets import ALL_LINEAR
from mxla.config.machine import ParallelConfig
from mxla.config.root import Overrides, check_name, parse_overrides
from mxla.config.run import DataConfig
from mxla.data.tokenizers.restoring import restore_tokenizer
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.formats.opening import open_vit
from mxla.kernels.target import Target
from mxla.models.building import architecture_of, with_freezing_lora_and_fp8
from mxla.models.tokenization import with_special_tokens
from mxla.runtime.scanned_model import ScannedModel
from mxla.sharding.layout import make_mesh

# Sections that a saved model does not pass on. They describe a machine, an objective, or LoRA adapters, which
# arrive merged.
_NOT_KEPT = ("parallel", "cluster", "precision", "offload", "kernels", "lora", "dpo", "distill", "grpo")
# Settings that concern only the run that saved the model, with the values that they are reset to.
_RUN_ONLY_RESETS = {
    "checkpoint": {
        "folder": None,
        "resume_step": None,
        "megatron_flags": (),
        "take_over": "weights",
        "vision_from": None,
    },
    "train": {"skip_steps": (), "frozen": (), "objective": "cross_entropy"},
}
# By `model_type`: the linear layers that hold several of the projections which other classes keep apart.
_FUSED_IN_TRANSFORMERS = {
    "gpt2": ("c_attn",),
    "phi3": ("qkv_proj", "gate_up_proj"),
    "qwen3_next": ("in_proj_qkvz", "in_proj_ba"),
    "gpt_oss": ("experts.gate_up_proj",),
}
# Overrides that reset to their defaults the settings that say how files are parsed and packed into rows. A run may
# have kept an older release's values for its own files, but other files are read with the current ones.
_OF_THE_RUNS_FILES = {"reader_version", "overlong", "keep_positions", "pack_tokens", "validation_seed"}
AS_NEW_DATA = {"data": DataConfig().model_dump(include=_OF_THE_RUNS_FILES)}


def type_name(dtype: DTypeLike | None) -> str | None:
    """Returns the name of a NumPy, JAX or torch dtype, such as "bfloat16". None stays None."""
    return None if dtype is None else getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")


def settings_of(source: SavedModel, *overrides: Overrides) -> Config:
    """Returns the source's settings, with `overrides` applied in order.

    The sections in `_NOT_KEPT` and the settings in `_RUN_ONLY_RESETS` are reset first. All others are kept, including
    those of the data and the optimizer.
    """
    # Settings that an imported model does not state stay unset, so that fine-tuning can apply its own defaults.
    stated = source.config.model_dump(exclude=set(_NOT_KEPT), exclude_unset=True)
    return Config.from_settings(stated, _RUN_ONLY_RESETS, *overrides)


def model_and_tokenizer_settings(source: SavedModel) -> dict[str, Any]:
    """Returns the settings that a new run takes from the model that it starts from: architecture and tokenizer."""
    config = source.config
    return {
        "model": config.model.model_dump(),
        "data": {name: getattr(config.data, name) for name in (*TOKENIZER_SETTINGS, "add_start")},
    }


def with_fused_targets(config: Config, source: SavedModel) -> Config:
    """Makes `lora.targets=all-linear` give one adapter to each projection that the source's class keeps fused."""
    if not (config.lora and ALL_LINEAR in config.lora.targets):
        return config
    fused = _FUSED_IN_TRANSFORMERS.get(source.export_metadata.family or "", ())
    return config.override({"lora.targets": list(dict.fromkeys([*config.lora.targets, *fused]))})


def vit_settings(vit: str, checkpoint: SavedModel | None) -> dict[str, Any]:
    """Returns the `model.vision` settings for the pretrained vision encoder at the path or Hub name `vit`.

    If the run's own `checkpoint` has such settings, they are returned, and `vit` is not opened.
    """
    if checkpoint and checkpoint.config.model.vision:
        return {"model.vision": checkpoint.config.model.vision.model_dump()}
    return {"model.vision": open_vit(vit).settings}


def scanned_model_for(
    config: Config, overrides: Mapping[str, Any], *, trains: bool, scan: bool = True, most_devices: int | None = None
) -> ScannedModel:
    """Builds the model, without weights, on this host's devices, for use outside a Trainer.

    It takes one device unless `overrides` has a `parallel.*` setting, and never more than `most_devices`. `trains` says
    whether gradients will be needed: if not, all weights are frozen, and are stored in the compute dtype. With `scan`,
    equal layers are compiled once, as a loop. The call also turns on JAX's compilation cache for the process.
    """
    devices = find_devices(local=True)[:most_devices]
    use_compilation_cache()
    is_parallel = any(name.startswith("parallel.") for name in overrides)
    layout, mesh = make_mesh(config, devices if is_parallel else devices[:1])
    target = Target.of(devices[0])  # The kind of device that the model is compiled for.
    # Only a Trainer keeps the amax history of FP8's delayed scaling.
    architecture = with_freezing_lora_and_fp8(
        architecture_of(config.model, layout), config, target, trains=trains, keeps_amax_history=False
    )
    dtype = config.precision.compute_type(target.default_dtype)
    return ScannedModel(architecture, layout, mesh, dtype=dtype, scan=scan, recompute=config.train.recompute)


def on_these_devices(config: Config) -> Config:
    """Returns the config unchanged if its parallel layout fits the devices that are present.

    Otherwise all `parallel` settings and the microbatch size are reset, which gives plain data parallelism.
    """
    try:
        make_mesh(config, find_devices())  # Called only to see whether it raises.
    except InputError:
        return config.override({"parallel": ParallelConfig().model_dump(), "train.micro_batch_size": None})
    return config


def parse_allowed_overrides(overrides: Overrides, command: str, *allowed: str) -> dict[str, Any]:
    """Parses the overrides, and refuses those that would have no effect on this command.

    `command`, such as "eval", is only for the error message. `allowed` holds the names of settings, and prefixes such
    as "parallel.". Either is matched against the start of an override's name.
    """
    parsed = parse_overrides(overrides)
    for name in parsed:
        check_name(name)  # Raises if there is no such setting.
        if not name.startswith(allowed):
            names = ", ".join(f"{prefix}*" if prefix.endswith(".") else prefix for prefix in allowed)
            raise InputError(f"{name} has no effect on mxla {command}, which takes {names}.")
    return parsed


def require_families(overrides: Mapping[str, Any], source: SavedModel) -> None:
    """Refuses a setting of one model family, such as `model.bert.*`, for a model of another family."""
    for name, (family, display_name) in itertools.product(overrides, FAMILY_NAMES.items()):
        if name.startswith(f"model.{family}.") and source.config.model.family != family:
            raise InputError(f"{name} has no effect: it is for {display_name}, and {source.path} is none.")


def require_tokenizer(source: SavedModel) -> None:
    """Raises `InputError` if the model was saved without a tokenizer."""
    if source.tokenizer is None:
        raise InputError(f"{source.path} has no tokenizer: give the model's own as --tokenizer.")


def tokenizer_of(source: SavedModel, config: Config, overrides: Mapping[str, Any]) -> Tokenizer:
    """Returns the source's saved tokenizer or, if the overrides change it, the one that `config` names.

    Any special tokens that the model needs are added. Raises `InputError` if neither the source nor the overrides give
    a tokenizer, or if the new one's ids differ from those of the saved one.
    """
    # Either of these overrides may supply a tokenizer that the source lacks: a file, or a tiktoken file's pattern.
    if not {"data.tokenizer", "data.token_pattern"} & overrides.keys():
        require_tokenizer(source)
    if any(f"data.{name}" in overrides for name in TOKENIZER_SETTINGS):
        return tokenizer_for(config, source)
    return with_special_tokens(restore_tokenizer(source.tokenizer or {}), config)
