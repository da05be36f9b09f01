"""A saved model of any kind, and how its weights reach a mesh."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np

from mxla.checkpoint.logical import Leaf, assemble
from mxla.checkpoint.pieces import Box, whole
from mxla.config import Config, schedules
from mxla.config.model import ModelConfig
from mxla.config.training import TrainConfig
from mxla.errors import InputError
from mxla.models.building import architecture_of
from mxla.runtime.blocks import Arrays
from mxla.runtime.sharded_model import ShardedModel
from mxla.runtime.stacked_modules import AbstractModule, StackedModule
from mxla.sharding.layout import Layout

_log = logging.getLogger(__name__)


class Weight(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    read_box: Callable[[Box], np.ndarray] | None = None  # If a part costs less than the whole.


type Weights = Mapping[str, Weight]  # By logical name.


def as_weights(arrays: Mapping[str, Any]) -> dict[str, Weight]:
    return {
        name: Weight(x.shape, functools.partial(x.__getitem__, whole(x.shape)), x.__getitem__)
        for name, x in arrays.items()
    }


@dataclasses.dataclass(frozen=True)
class ExportMetadata:
    """What an export says besides the mathematics. It passes from an import through every run that starts from it."""

    family: str | None = None
    context: int = 1  # The longest sequence that the model is meant for.
    dtype: str = "float32"
    token_ids: dict[str, Any] = dataclasses.field(default_factory=dict)  # Those of config.json.
    generation: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def stops(self) -> list[int]:
        ids = self.generation.get("eos_token_id", [])
        return ids if isinstance(ids, list) else [ids]


class Progress(NamedTuple):
    """How far a run had come."""

    step: int
    samples: int
    masters: Callable[[], Weights]  # As the optimizer holds them.
    moments: Callable[[], Mapping[str, Any] | None]  # Its logical arrays, if they can be read.

    def require_fit(self, config: TrainConfig, origin: Path) -> None:
        if self.samples != (ours := schedules.run_samples(config, self.step)):
            raise InputError(
                f"{origin} has consumed {self.samples:,} samples in {self.step:,} steps, but this run's "
                f"batch size makes that {ours:,}: keep the batch size, or start afresh from its weights."
            )


class SavedModel(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def config(self) -> Config: ...

    @property
    def tokenizer(self) -> dict[str, Any] | None:
        """Its description."""

    @property
    def published(self) -> ExportMetadata: ...

    @property
    def fingerprint(self) -> int:
        """Tells two copies apart without reading all their weights."""

    @property
    def progress(self) -> Progress | None: ...

    def weights(self) -> Weights:
        """Those of `config.model`: adapters are merged."""


def weight_shapes(model: ModelConfig) -> dict[str, tuple[int, ...]]:
    architecture = architecture_of(model, Layout())
    blocks = [
        *architecture.shared,
        *(block for stretch in (*architecture.scan_groups, *architecture.in_training) for block in stretch),
    ]
    members = (StackedModule.of(name, indices, AbstractModule(build), Layout()) for name, build, indices in blocks)
    return {name: slot.logical_shape for member in members for slot in member.slots.values() for name in slot.names}


def place(weights: Weights, network: ShardedModel, origin: Path, fresh: Collection[str] = (), seed: int = 0) -> Arrays:
    """Each device gets only its shard. Those that are named `fresh` get their initial values.

    So do FP8's histories, which are no part of a model.
    """
    fresh = {*fresh, *(name for slot in network.fp8_meta(network.slots).values() for name in slot.names if name)}
    wanted = {name: slot for slot in network.slots.values() for name in slot.names if name and name not in fresh}
    for name in {**wanted, **weights}:
        have, need = weights[name].shape if name in weights else None, wanted.get(name)
        grows = have and need and need.rows and have[0] < need.rows and have[1:] == need.shape[1:]
        if have != (need.logical_shape if need else None) and not grows:
            raise InputError(
                f"{origin} holds {name} as {have or 'nothing'}, but the settings ask for "
                f"{need.logical_shape if need else 'nothing'}: leave the model's sizes and pattern as they were saved."
            )

    def read(name: str, box: Box) -> np.ndarray:
        weight, shape = weights[name], wanted[name].logical_shape
        if weight.shape != shape:
            return _grown(weight.read(), shape[0], name)[box]
        return weight.read_box(box) if weight.read_box else weight.read()[box]

    arrays = network.initialize(seed, [key for key, slot in network.slots.items() if set(slot.names) & set(fresh)])
    for key, like in network.abstract().items():
        slot = network.slots[key]
        if any(names := [name * (name in wanted) for name in slot.names]):
            found = assemble(Leaf(like, names, slot.logical_shape, slot.stacked), read)
            saved = np.reshape(list(map(bool, names)), [-1] + [1] * len(slot.shape))
            arrays[key] = jnp.where(saved, found, arrays[key]) if key in arrays else found
    return {key: arrays[key] for key in network.slots}


def _grown(array: np.ndarray, rows: int, name: str) -> np.ndarray:
    """A new token starts at the mean of the others, so its logit is the mean of theirs and the loss barely moves."""
    _log.info("%s grows from %d to %d rows", name, len(array), rows)
    mean = array.mean(axis=0, dtype=np.float64).astype(np.float32)
    return np.concatenate([array.astype(np.float32), np.broadcast_to(mean, (rows - len(array), *mean.shape))])
