"""Decides which frozen weights a LoRA run's checkpoints leave to its *base*, the saved model that it began from."""

from collections.abc import Mapping

import numpy as np

from mxla.checkpoint.base import BaseArray, BaseRecord
from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.source import SavedModel
from mxla.cluster.process_group import ProcessGroup
from mxla.config import Config
from mxla.config.families import part_of
from mxla.formats.lora_base import LoraCheckpoint, describe_base
from mxla.formats.opening import with_base
from mxla.runtime.param_specs import ParamSpec


def opened_for_resume(checkpoint: Checkpoint, config: Config) -> Checkpoint:
    """Returns the run's own checkpoint with any base. A `--from` other than the saved one says where that is now."""
    start_from = config.checkpoint.start_from
    return with_base(checkpoint, start_from if start_from != checkpoint.config.checkpoint.start_from else None)


def base_of_run(
    origin: SavedModel | None,
    config: Config,
    param_specs: Mapping[str, ParamSpec],
    group: ProcessGroup,
    *,
    resumes: bool,
) -> BaseRecord | None:
    """Returns the base that the run's checkpoints are to name, or None if they hold all weights. All ranks call it.

    `origin` is where the weights have just been loaded from: the run's own checkpoint, or the model of `--from`.
    """
    if origin is None or config.lora is None or config.lora.save_base:
        return None
    if not resumes and config.checkpoint.take_over == "weights":
        shapes = {name: weight.shape for name, weight in origin.weights().items()}
        if config.checkpoint.vision_from:  # The origin's own encoder, if it has one, was replaced.
            shapes = {name: shape for name, shape in shapes.items() if part_of(name) != "encoder"}
        frozen = _frozen_weights(param_specs, shapes)
        return describe_base(origin, {name: np.dtype(spec.dtype).name for name, spec in frozen.items()}, group)
    # The origin's frozen weights were loaded without its adapters merged, so its base is this run's too.
    base = origin.base_for_next_checkpoints(group) if isinstance(origin, LoraCheckpoint) else None
    if base is None:
        return None
    arrays = {name: BaseArray(*fields) for name, fields in base["arrays"]["weights"].items()}
    frozen = _frozen_weights(param_specs, {name: tuple(array.shape) for name, array in arrays.items()})
    base["arrays"] = base["arrays"] | {"weights": {name: arrays[name] for name in frozen}}
    return base


def _frozen_weights(
    param_specs: Mapping[str, ParamSpec], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, ParamSpec]:
    """Returns by name the frozen weights that a model with these `shapes` holds. A stack of layers counts as one."""
    frozen: dict[str, ParamSpec] = {}
    for spec in param_specs.values():
        names = [name for name in spec.names if name]
        if spec.frozen and all(shapes.get(name) == spec.logical_shape for name in names):
            frozen |= dict.fromkeys(names, spec)
    return frozen


def without_base[T](weights: Mapping[str, T], param_specs: Mapping[str, ParamSpec], base: BaseRecord) -> dict[str, T]:
    """Returns the device arrays that a checkpoint must hold beside its base."""
    left_out = base["arrays"]["weights"]
    return {key: array for key, array in weights.items() if left_out.keys().isdisjoint(param_specs[key].names)}
