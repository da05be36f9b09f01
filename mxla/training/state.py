"""All that a step changes: its form on the devices and in a checkpoint, and its update from the gradients."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec

from mxla.checkpoint.logical import slot_of
from mxla.config import Config
from mxla.errors import InputError
from mxla.kernels.fp8.scaling import aged
from mxla.runtime.blocks import Arrays, Statistics
from mxla.runtime.sharded_model import HOST, ShardedModel
from mxla.training.optim import loss_scale
from mxla.training.optim.master_weights import joined, split
from mxla.training.optim.optimizer import Optimizer


class TrainState(NamedTuple):
    weights: dict[str, Any]  # With the blocks' state without gradients.
    optimizer: Any
    remainders: dict[str, Any]
    loss_scale: dict[str, Any]


class Scalars(NamedTuple):
    """What changes from step to step besides the batch."""

    step: Any
    microbatches: Any
    lr: Any
    weight_decay: Any
    limit: Any = None  # A step with a higher loss changes nothing.
    rehearsal: Any = None  # Such a step changes only FP8's histories.
    embedding_lr: Any = None


class TrainStateManager:
    def __init__(self, config: Config, network: ShardedModel, optimizer: optax.GradientTransformation | None) -> None:
        precision, slots = config.precision, network.trained(network.slots)
        if optimizer and (precision.moments != "float32" or config.offload.optimizer):
            raise InputError("precision.moments and offload.optimizer have no effect on an optimizer of your own.")
        if precision.master == "remainder" and network.dtype != jnp.bfloat16:
            raise InputError("precision.master=remainder keeps bfloat16 weights: set precision.compute=bfloat16 too.")
        self._config, self._network = config, network
        self._optimizer: Any = optimizer or Optimizer(config, slots, network.dtype.name)
        self._halved = {key for key, slot in slots.items() if precision.master == "remainder" and not slot.float32}
        self._scale = loss_scale.initial(precision.loss_scale) if network.dtype == jnp.float16 else {}
        self.abstract = self._abstract()
        self.shardings = jax.tree.map(lambda x: x.sharding, self.abstract)

    def _abstract(self) -> TrainState:
        network = self._network

        def placed(path: Any, x: Any) -> jax.ShapeDtypeStruct:
            slot = slot_of(path, x, network.slots)
            spec = slot.spec if slot else PartitionSpec()
            hosted = slot and self._config.offload.optimizer and path[0].name != "weights"
            return jax.ShapeDtypeStruct(
                x.shape, x.dtype, sharding=(network.on_host if hosted else network.sharding)(spec)
            )

        def state(masters: Arrays) -> TrainState:
            weights, remainders = split(masters, self._halved)
            return TrainState(weights, self._optimizer.init(network.trained(masters)), remainders, self._scale)

        return jax.tree.map_with_path(
            placed, jax.eval_shape(state, {key: x.stored for key, x in network.slots.items()})
        )

    def start(self, masters: Arrays) -> TrainState:
        """These weights, which it takes out of the dictionary, with a fresh optimizer."""
        if isinstance(self._optimizer, Optimizer):  # Array by array, so that offloaded state never fills the device.
            return self.around(masters, jax.tree.map(_zeros, self.abstract.optimizer))
        with jax.set_mesh(self._network.mesh):
            init = jax.sharding.auto_axes(self._optimizer.init, out_sharding=self.shardings.optimizer)
            optimizer = jax.jit(init)(self._network.trained(masters))
        return self.around(masters, optimizer)

    def around(self, masters: Arrays, optimizer: Any) -> TrainState:
        weights, remainders = {}, {}
        for key in list(masters):
            weights[key] = masters.pop(key)
            if key in self._halved:
                weights[key], lower = _split(weights[key])
                remainders[key] = jax.device_put(lower, self.shardings.remainders[key])
        scale = {name: _placed(x, self.shardings.loss_scale[name]) for name, x in self._scale.items()}
        return TrainState(weights, optimizer, remainders, scale)

    def masters(self, state: TrainState) -> Arrays:
        """The weights in float32, where they are trained."""
        return state.weights | {key: _joined(state.weights[key], lower) for key, lower in state.remainders.items()}

    def to_save(self, state: TrainState) -> dict[str, Any]:
        """The weights alone make the model, whatever the precision that trains it."""
        masters, histories = self.masters(state), self._network.fp8_meta(state.weights)
        weights = {key: x for key, x in masters.items() if key not in histories}
        return {"weights": weights, "optimizer": state.optimizer, "scales": histories | state.loss_scale}

    def update(
        self, state: TrainState, gradients: Arrays, statistics: Statistics, loss: Array, scalars: Scalars
    ) -> tuple[TrainState, Arrays]:
        network, config = self._network, self._config
        counts, gradients = network.fp8_meta(gradients), network.trained(gradients)
        if state.loss_scale:
            gradients = optax.tree.scale(1 / state.loss_scale["scale"], gradients)
        weights, norm = network.trained(state.weights), optax.tree.norm(gradients)
        sound = jnp.isfinite(loss) & jnp.isfinite(norm) & (scalars.limit is None or loss <= scalars.limit)
        keep = sound if scalars.rehearsal is None else sound & ~scalars.rehearsal
        if isinstance(self._optimizer, Optimizer):
            rates = scalars.lr, scalars.weight_decay, scalars.embedding_lr
            weights, remainders, optimizer = self._optimizer.update(
                gradients, state.optimizer, weights, state.remainders, rates, norm, keep
            )
        else:
            masters = joined(weights, state.remainders)
            changes, optimizer = self._optimizer.update(gradients, state.optimizer, masters)
            moved: Any = optax.apply_updates(masters, changes)
            weights, remainders = split(moved, self._halved)
            keep &= jnp.isfinite(optax.tree.norm(changes))  # Ours is finite with the gradient; another's need not be.
        others = (
            {} if config.lora or "decoder" in config.train.frozen else network.after_step(state.weights, statistics)
        )
        new = TrainState(state.weights | weights | others, optimizer, remainders, state.loss_scale)
        metrics = {"grad_norm": norm, "skipped": ~keep}

        def chosen(like: Any, new: Array, old: Array) -> Array:
            return new if like.memory_kind == HOST else jnp.where(keep, new, old)

        new = jax.tree.map(chosen, self.shardings, new, state)
        for key, found in counts.items():
            history = state.weights[key]
            new.weights[key] = jnp.where(sound, aged(history, found, config.precision.fp8.history), history)
        if scale := state.loss_scale:
            rule = config.precision.loss_scale
            overflow = jnp.isfinite(loss) & ~jnp.isfinite(norm) & loss_scale.may_fall(rule, scale)
            new = new._replace(loss_scale=loss_scale.update_loss_scale(rule, scale, overflow=overflow, taken=keep))
            metrics |= {"loss_scale": scale["scale"], "overflow": overflow}
        return new, metrics


@functools.cache
def _zeros_program(like: jax.ShapeDtypeStruct) -> Any:
    sharding: Any = like.sharding
    return jax.jit(lambda: jnp.zeros(like.shape, like.dtype), out_shardings=sharding.with_memory_kind("device"))


def _zeros(like: jax.ShapeDtypeStruct) -> Array:
    return jax.device_put(_zeros_program(like)(), like.sharding).block_until_ready()


def _placed(x: Any, sharding: Any) -> Array:
    return jax.make_array_from_callback(x.shape, sharding, lambda _: x)


@jax.jit
def _split(x: Array) -> tuple[Array, Array]:
    weights, remainders = split({"": x}, {""})
    return weights[""], remainders[""]


@jax.jit
def _joined(x: Array, lower: Array) -> Array:
    return joined({"": x}, {"": jax.device_put(lower, jax.memory.Space.Device)})[""]
