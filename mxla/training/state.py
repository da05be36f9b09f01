"""The train state: its form on the devices and in a checkpoint, and its update from the gradients.

`update` is the counterpart of `step` in Megatron's mixed-precision optimizer, but returns a new state. Weights are held
in flat dictionaries by name, like a `state_dict`. The *masters* are the float32 master weights. Normally they are what
is stored. Under `precision.master=remainder` each is stored as a bfloat16 weight and a 16-bit *remainder*.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec

from mxla.checkpoint.logical import param_spec_of
from mxla.checkpoint.saved import AVERAGE_COUNT
from mxla.config import Config
from mxla.errors import InputError
from mxla.kernels.fp8.recipe import update_history
from mxla.runtime.blocks import Arrays, Statistics
from mxla.runtime.sharded_model import HOST, ShardedModel
from mxla.training.optim import stability
from mxla.training.optim.mixed_precision import (
    initial_loss_scale,
    join_masters,
    loss_scale_may_fall,
    split_masters,
    update_loss_scale,
)
from mxla.training.optim.optimizer import Optimizer, Rates


class TrainState(NamedTuple):
    """All that a train step changes. The arrays are global, like DTensors: whole in shape, and sharded over devices."""

    weights: dict[str, Any]  # With the buffers that have no gradient, such as router biases and FP8's amax histories.
    optimizer: Any  # The optimizer's state, such as Adam's moments.
    remainders: dict[str, Any]  # The low 16 bits of the float32 master weights, under `precision.master=remainder`.
    loss_scale: dict[str, Any]  # Empty unless the run computes in float16.
    recent_norms: Any = None  # The last gradient norms, under `train.spike_sigmas`.
    # Under `optimizer.average_decay`: the moving average of the trained `weights`, and the `count` of its updates.
    average: Any = None
    # For DPO and GRPO's KL term: what training changes of the starting model, as it was. Adapters were zero.
    reference: Any = None


class Scalars(NamedTuple):
    """What changes from step to step besides the batch. As arguments, these need no new compilation."""

    step: Any  # The steps done so far.
    microbatches: Any  # The number of gradient accumulation steps.
    lr: Any
    weight_decay: Any
    # The rest are None unless the run uses their feature.
    loss_limit: Any = None  # A step with a higher loss changes nothing.
    fp8_warmup: Any = None  # If true, the step changes only FP8's amax histories.
    embedding_lr: Any = None


class TrainStateManager:
    """Builds, updates and exports the `TrainState` of one sharded model and optimizer. It holds no state itself.

    `abstract` has the state's shapes, dtypes and shardings, and `shardings` has the shardings alone. `optimizer` is
    a user's Optax optimizer, or None for the built-in `Optimizer`.
    """

    def __init__(
        self, config: Config, sharded_model: ShardedModel, optimizer: optax.GradientTransformation | None
    ) -> None:
        precision = config.precision
        trained_specs = sharded_model.trained(sharded_model.param_specs)
        if optimizer and (precision.moments != "float32" or config.offload.optimizer):
            raise InputError("precision.moments and offload.optimizer have no effect on an optimizer of your own.")
        if precision.master == "remainder" and sharded_model.dtype != jnp.bfloat16:
            raise InputError("precision.master=remainder keeps bfloat16 weights: set precision.compute=bfloat16 too.")
        self._config = config
        self._sharded_model = sharded_model
        self._optimizer: Any = optimizer or Optimizer(config, trained_specs, sharded_model.dtype.name)
        self._split_keys: set[str] = set()  # The weights that are stored as bfloat16 and a remainder.
        if precision.master == "remainder":
            # A weight with `float32` set is never cast to the compute dtype, so it is not split.
            self._split_keys = {key for key, spec in trained_specs.items() if not spec.float32}
        self._initial_scale = initial_loss_scale(precision.loss_scale) if sharded_model.dtype == jnp.float16 else {}
        self.abstract = self._abstract_state()
        self.shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract)

    def _abstract_state(self) -> TrainState:
        """Returns the state with a shape, a dtype and a sharding in place of each array.

        An array that belongs to a weight, such as an Adam moment, is sharded like it, and any other is replicated.
        """
        sharded_model = self._sharded_model

        def with_sharding(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
            param_spec = param_spec_of(path, leaf, sharded_model.param_specs)
            partition = param_spec.spec if param_spec else PartitionSpec()
            # `path[0]` is the field of `TrainState`, so the remainders are offloaded with the optimizer's state.
            is_offloaded = param_spec and self._config.offload.optimizer and path[0].name in ("optimizer", "remainders")
            sharding = sharded_model.on_host(partition) if is_offloaded else sharded_model.sharding(partition)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        def build(masters: Arrays) -> TrainState:
            weights, remainders = split_masters(masters, self._split_keys)
            optimizer_state = self._optimizer.init(sharded_model.trained(masters))
            state = TrainState(weights, optimizer_state, remainders, self._initial_scale)
            if self._config.train.spike_sigmas:
                state = state._replace(recent_norms=stability.initial_norms())
            if self._config.optimizer.average_decay:
                state = state._replace(average={"weights": sharded_model.trained(masters), "count": jnp.int32(0)})
            return state._replace(reference=self._reference_of(weights))

        shapes = jax.eval_shape(build, {key: spec.stored for key, spec in sharded_model.param_specs.items()})
        return jax.tree.map_with_path(with_sharding, shapes)

    def start(self, masters: Arrays) -> TrainState:
        """Builds a train state with a fresh optimizer. Empties `masters`, so that no weight is held twice."""
        if isinstance(self._optimizer, Optimizer):  # Array by array, so that offloaded state never fills the device.
            return self.from_params(masters, jax.tree.map(_zeros, self.abstract.optimizer))
        with jax.set_mesh(self._sharded_model.mesh):
            init = jax.sharding.auto_axes(self._optimizer.init, out_sharding=self.shardings.optimizer)
            optimizer_state = jax.jit(init)(self._sharded_model.trained(masters))
        return self.from_params(masters, optimizer_state)

    def from_params(self, masters: Arrays, optimizer_state: Any) -> TrainState:
        """Builds a train state with this optimizer state and the initial loss scale. Empties `masters`."""
        weights = {}
        remainders = {}
        for key in list(masters):
            weights[key] = masters.pop(key)
            if key in self._split_keys:
                weights[key], remainder = _split(weights[key])
                remainders[key] = jax.device_put(remainder, self.shardings.remainders[key])
        scale = {name: _placed(value, self.shardings.loss_scale[name]) for name, value in self._initial_scale.items()}
        recent_norms, average = jax.tree.map(_zeros, (self.abstract.recent_norms, self.abstract.average))
        reference = jax.tree.map(jnp.copy, self._reference_of(weights))  # The step donates both.
        return TrainState(weights, optimizer_state, remainders, scale, recent_norms, average, reference)

    def _reference_of(self, weights: Arrays) -> Arrays | None:
        """Returns a state's `reference`, in the compute dtype, if these are the starting weights."""
        if not self._config.has_reference:
            return None
        changing = {
            key: weights[key]
            for key, spec in self._sharded_model.param_specs.items()
            if not (spec.frozen or spec.fp8_meta or spec.role == "adapter")
        }
        return self._sharded_model.cast(changing)

    def masters(self, state: TrainState) -> Arrays:
        """Returns all weights, with the trained ones in float32."""
        joined = {key: _joined(state.weights[key], remainder) for key, remainder in state.remainders.items()}
        return state.weights | joined

    def to_save(self, state: TrainState) -> dict[str, Any]:
        """Returns a checkpoint's items: the master weights, the optimizer's state, the FP8 and loss scales, and so on.

        `weights` alone makes the model, whatever precision trains it.
        """
        masters = self.masters(state)
        histories = self._sharded_model.fp8_meta(state.weights)
        weights = {key: weight for key, weight in masters.items() if key not in histories}
        items = {"weights": weights, "optimizer": state.optimizer, "scales": histories | state.loss_scale}
        if state.recent_norms is not None:
            items["norms"] = {"recent": state.recent_norms}
        if state.average:
            items["average"] = state.average["weights"] | {AVERAGE_COUNT: state.average["count"]}
        if state.reference:
            items["reference"] = state.reference
        return items

    def update(
        self,
        state: TrainState,
        gradients: Arrays,
        statistics: Statistics,
        loss: Array,
        scalars: Scalars,
        is_idle: Array | None = None,
    ) -> tuple[TrainState, Arrays]:
        """Returns the state after one optimizer step, and the update's metrics. It is traced into the train step.

        If the loss or the gradient is not finite, or the loss is over `scalars.loss_limit`, the step is skipped: only
        the loss scale can then change. A gradient spike is skipped too. A step that `is_idle` changes nothing either,
        but is no fault, and so does not count as skipped.
        `gradients` come multiplied by any loss scale.
        `statistics` are what the blocks counted in the step, such as the experts' loads, and update the buffers.
        They, `gradients` and `loss` are global, and already reduced over all microbatches and devices.

        The metrics are `grad_norm` (unscaled, and before clipping) and `skipped`. Under float16 they also have
        `overflow` and the `loss_scale` that this step used.
        """
        sharded_model = self._sharded_model
        config = self._config
        # The backward pass returns the amaxes that FP8 matmuls have seen as the "gradients" of their amax histories.
        observations = sharded_model.fp8_meta(gradients)
        gradients = sharded_model.trained(gradients)
        if state.loss_scale:
            gradients = optax.tree.scale(1 / state.loss_scale["scale"], gradients)
        weights = sharded_model.trained(state.weights)
        norm = optax.tree.norm(gradients)
        is_valid = jnp.isfinite(loss) & jnp.isfinite(norm) & (scalars.loss_limit is None or loss <= scalars.loss_limit)
        apply_update = is_valid if scalars.fp8_warmup is None else is_valid & ~scalars.fp8_warmup
        if is_idle is not None:
            apply_update &= ~is_idle
        metrics = {"grad_norm": norm}
        recent_norms = state.recent_norms
        if sigmas := config.train.spike_sigmas:
            metrics["spike"] = apply_update & stability.is_spike(norm, recent_norms, sigmas)
            recent_norms = jnp.where(apply_update, stability.with_norm(recent_norms, norm), recent_norms)
            apply_update &= ~metrics["spike"]
        if config.log.layer_norms:
            for name, arrays in (("layer_grad_norm", gradients), ("layer_weight_norm", weights)):
                metrics[name] = stability.norms_by_layer(arrays, sharded_model.param_specs, config.model.layers)

        if isinstance(self._optimizer, Optimizer):
            rates = Rates(scalars.lr, scalars.weight_decay, scalars.embedding_lr)
            weights, remainders, optimizer_state = self._optimizer.update(
                gradients, state.optimizer, weights, state.remainders, rates, norm, apply_update
            )
        else:
            masters = join_masters(weights, state.remainders)
            updates, optimizer_state = self._optimizer.update(gradients, state.optimizer, masters)
            new_masters: Any = optax.apply_updates(masters, updates)
            weights, remainders = split_masters(new_masters, self._split_keys)
            # The built-in optimizer's update is finite whenever the gradient is. A user's need not be.
            apply_update &= jnp.isfinite(optax.tree.norm(updates))
        if config.optimizer.qk_clip:
            weights = stability.qk_clipped(weights, sharded_model, statistics, config.optimizer)
        # Buffers, such as the router biases, must not move while the layers that have them are frozen.
        is_frozen = config.lora or "decoder" in config.train.frozen
        buffers = {} if is_frozen else sharded_model.after_step(state.weights, statistics)
        new_state = state._replace(
            weights=state.weights | weights | buffers, optimizer=optimizer_state, remainders=remainders
        )
        if decay := config.optimizer.average_decay:
            on_device = {key: jax.device_put(array, jax.memory.Space.Device) for key, array in remainders.items()}
            new_state = new_state._replace(average=_averaged(state.average, join_masters(weights, on_device), decay))
        metrics["skipped"] = ~apply_update if is_idle is None else ~apply_update & ~(is_idle & is_valid)

        def new_or_old(sharding: Any, new: Array, old: Array) -> Array:
            # For offloaded state the optimizer has made this choice, while it had the array on the device.
            return new if sharding.memory_kind == HOST else jnp.where(apply_update, new, old)

        new_state = jax.tree.map(new_or_old, self.shardings, new_state, state)
        new_state = new_state._replace(recent_norms=recent_norms, reference=state.reference)
        for key, observed in observations.items():  # These follow `is_valid`, so that an FP8 warm-up updates them.
            history = state.weights[key]
            new_state.weights[key] = jnp.where(
                is_valid, update_history(history, observed, config.precision.fp8.history), history
            )
        if scale := state.loss_scale:
            settings = config.precision.loss_scale
            # Only the gradient is scaled. A bad loss, or a bad gradient at the lowest scale, is divergence instead.
            overflow = jnp.isfinite(loss) & ~jnp.isfinite(norm) & loss_scale_may_fall(settings, scale)
            new_scale = update_loss_scale(settings, scale, overflow=overflow, taken=apply_update)
            new_state = new_state._replace(loss_scale=new_scale)
            metrics |= {"loss_scale": scale["scale"], "overflow": overflow}
        return new_state, metrics


def _averaged(average: dict[str, Any], masters: Arrays, decay: float) -> dict[str, Any]:
    """Moves an exponential moving average towards the weights. As in Adam, its start at zero leaves no bias."""
    count = average["count"] + 1
    rate = (1 - decay) / -jnp.expm1(count * math.log(decay))
    weights = {key: mean + rate * (masters[key] - mean) for key, mean in average["weights"].items()}
    return {"weights": weights, "count": count}


@functools.cache
def _zeros_program(like: jax.ShapeDtypeStruct) -> Any:
    sharding: Any = like.sharding
    return jax.jit(lambda: jnp.zeros(like.shape, like.dtype), out_shardings=sharding.with_memory_kind("device"))


def _zeros(like: jax.ShapeDtypeStruct) -> Array:
    """Makes sharded zeros on the devices, and moves them to the host if that is where `like` lives."""
    return jax.device_put(_zeros_program(like)(), like.sharding).block_until_ready()


def _placed(value: Any, sharding: Any) -> Array:
    """Replicates a NumPy value that every process has, without any exchange between them."""
    return jax.make_array_from_callback(value.shape, sharding, lambda _: value)


@jax.jit
def _split(master: Array) -> tuple[Array, Array]:
    """Splits one float32 master weight into its bfloat16 weight and its remainder."""
    weights, remainders = split_masters({"": master}, {""})
    return weights[""], remainders[""]


@jax.jit
def _joined(weight: Array, remainder: Array) -> Array:
    """Rebuilds one float32 master weight. The remainder may have been offloaded to the host."""
    return join_masters({"": weight}, {"": jax.device_put(remainder, jax.memory.Space.Device)})[""]
