"""The built-in optimizers, AdamW and Muon, with gradient clipping, weight decay by a weight's role and CPU offloading.

The train step calls `Optimizer.update` on sharded arrays, where Megatron calls its `DistributedOptimizer`. `mu` and
`nu` are Adam's `exp_avg` and `exp_avg_sq`. A weight's `ParamSpec` gives its sharding and its role, such as "matrix",
"bias" or "norm". A float32 master weight may be kept in two halves: the bfloat16 weight, and a *remainder* of the low
16 bits. `remainders` has an entry for each such weight. The weights of equal layers are one *stacked* array, with a
first dimension of layers, and have one key.

The optimizers are written as elementwise rules, `rule(inputs, state, numbers) -> (outputs, new state)`. So the same
rule can run on all weights at once, or layer by layer when its state is offloaded to the host (`apply_offloaded`).

`check_vma=False` turns off `shard_map`'s check of which values differ between devices, since the collectives are
written by hand.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import PartitionSpec

from mxla.config import Config
from mxla.runtime.blocks import Arrays
from mxla.runtime.param_specs import ParamSpec
from mxla.training.optim.mixed_precision import join_masters, round_dithered, split_masters
from mxla.training.optim.muon import muon_keys, orthogonalize

# Several dictionaries of arrays by the weight's key, such as (weights, gradients) or (mu, nu, remainders).
type Trees = tuple[Arrays, ...]
# `rule(inputs, state, numbers) -> (outputs, new state)`. It acts on each element alone, `numbers` are scalars, and
# the outputs are shaped like `inputs[0]`.
type Rule = Callable[[Trees, Trees, Any], tuple[Arrays, Trees]]

_HEAD_WEIGHT = "head.tokens.weight"  # The table of an LM head that is not tied.


class Rates(NamedTuple):
    """One step's scheduled values."""

    lr: Array
    weight_decay: Array
    embedding_lr: Array | None  # None if the embeddings follow `lr`.


class _Numbers(NamedTuple):
    """The scalars of one update, which all rules share."""

    step: Array
    clip: Array | float  # The factor by which clipping scales the gradient.
    first_correction: Array  # Adam's bias correction of the first moment, as a factor.
    second_correction: Array
    lr: Array
    weight_decay: Array
    embedding_lr: Array | None


def _times(factor: Array | float, x: Array) -> Array:
    """Multiplies in float32. The clamp keeps the compiler from fusing the product with a sum, which changes rounding.

    It would fuse in some programs and not in others, and then offloading would change the result's last bits.
    """
    return jnp.minimum(factor * x.astype(jnp.float32), jnp.finfo(jnp.float32).max)


def _moving_average(mean: Array, x: Array, decay: float) -> Array:
    return _times(decay, mean) + _times(1 - decay, x)


def _only(keys: Collection[str], trees: Trees) -> Trees:
    return tuple({key: array for key, array in tree.items() if key in keys} for tree in trees)


class Optimizer:
    """AdamW for all weights or, with `optimizer.name=muon`, Muon for the hidden matrices and AdamW for the rest.

    The rates come with each update, so that a changed schedule compiles nothing.
    """

    def __init__(self, config: Config, param_specs: Mapping[str, ParamSpec], compute_dtype: str) -> None:
        self._config = config.optimizer
        self._param_specs = param_specs
        self._is_offloaded = config.offload.optimizer
        self._moment_dtype = config.precision.moments
        self._muon_dtype = config.optimizer.muon.dtype or ("float32" if compute_dtype == "float32" else "bfloat16")
        self._mup_ratio = config.model.mup_ratio
        self._muon_keys: set[str] = set()
        if config.optimizer.name == "muon":
            self._muon_keys = muon_keys(param_specs, config.optimizer.muon)

    def init(self, weights: Arrays) -> optax.ScaleByAdamState:
        """Returns zeroed moments. A weight under Muon keeps its momentum in `mu`, and has no `nu`."""
        mu = {key: jnp.zeros(weight.shape, self._moment_dtype) for key, weight in weights.items()}
        nu = {key: mu[key] for key in mu.keys() - self._muon_keys}
        return optax.ScaleByAdamState(jnp.int32(0), mu, nu)

    def update(
        self,
        gradients: Arrays,
        state: Any,
        weights: Arrays,
        remainders: Arrays,
        rates: Rates,
        grad_norm: Array,
        apply_update: Array,
    ) -> tuple[Arrays, Arrays, Any]:
        """Returns the new weights, their remainders and the new optimizer state.

        `gradients` and `weights` hold only the trained weights, as global arrays that are sharded over the devices.
        The gradients are already summed over the ranks, and any loss scale has been divided out.
        `grad_norm` is the global norm of `gradients`, for clipping. `apply_update` is false for a step that is to be
        skipped. Offloaded arrays then stay as they were. All others are updated anyway, and the caller discards them.
        """
        config = self._config
        # The 1e-6 is that of Megatron's and PyTorch's gradient clipping.
        clip = 1.0 if config.clip_norm is None else jnp.minimum(1, config.clip_norm / (grad_norm + 1e-6))
        count = optax.safe_increment(state.count)
        numbers = _Numbers(
            step=count,
            clip=clip,
            first_correction=1 / (1 - config.beta1**count),
            second_correction=1 / (1 - config.beta2**count),
            lr=rates.lr,
            weight_decay=rates.weight_decay,
            embedding_lr=rates.embedding_lr,
        )

        def apply(rule: Rule, keys: Collection[str], inputs: Trees, rule_state: Trees) -> tuple[Arrays, Trees]:
            """Runs a rule on the weights of these keys, a piece at a time if its state is on the host."""
            inputs = _only(keys, inputs)
            rule_state = _only(keys, rule_state)
            if self._is_offloaded and any(rule_state):
                return apply_offloaded(rule, self._param_specs, apply_update, inputs, rule_state, numbers)
            return rule(inputs, rule_state, numbers)

        # Muon is two elementwise rules around the orthogonalization. Under plain AdamW they get no weights.
        directions, (momenta,) = apply(self._muon_momentum, self._muon_keys, (gradients,), (state.mu,))
        directions = {
            key: orthogonalize(direction, self._param_specs[key], config.muon, self._muon_dtype)
            for key, direction in directions.items()
        }
        muon_weights, (muon_remainders,) = apply(self._descend, self._muon_keys, (weights, directions), (remainders,))
        # The keys of `nu` are exactly the weights that AdamW updates.
        adam_weights, (mu, nu, adam_remainders) = apply(
            self._adamw, state.nu, (weights, gradients), (state.mu, state.nu, remainders)
        )
        state = optax.ScaleByAdamState(count, mu | momenta, nu)
        return adam_weights | muon_weights, adam_remainders | muon_remainders, state

    def _adamw(self, inputs: Trees, state: Trees, numbers: _Numbers) -> tuple[Arrays, Trees]:
        """The rule that takes one AdamW step, and returns the new weights."""
        weights, gradients = inputs
        mu, nu, remainders = state
        config = self._config
        gradients = {key: _times(numbers.clip, gradient) for key, gradient in gradients.items()}
        mu = {key: _moving_average(mu[key], gradient, config.beta1) for key, gradient in gradients.items()}
        nu = {key: _moving_average(nu[key], gradient * gradient, config.beta2) for key, gradient in gradients.items()}
        directions = {
            key: mu[key] * numbers.first_correction / (jnp.sqrt(nu[key] * numbers.second_correction) + config.epsilon)
            for key in mu
        }
        weights, (remainders,) = self._descend((weights, directions), (remainders,), numbers)
        return weights, (self._rounded(mu, numbers), self._rounded(nu, numbers), remainders)

    def _muon_momentum(self, inputs: Trees, state: Trees, numbers: _Numbers) -> tuple[Arrays, Trees]:
        """The rule that advances Muon's momentum, and returns the directions that are to be orthogonalized."""
        (gradients,) = inputs
        (momenta,) = state
        muon = self._config.muon

        def advanced(means: Arrays) -> Arrays:
            return {
                key: _moving_average(means[key], _times(numbers.clip, gradient), muon.momentum)
                for key, gradient in gradients.items()
            }

        momenta = advanced(momenta)
        directions = advanced(momenta) if muon.nesterov else momenta
        return directions, (self._rounded(momenta, numbers),)

    def _descend(self, inputs: Trees, state: Trees, numbers: _Numbers) -> tuple[Arrays, Trees]:
        """The rule that moves the float32 master weights against their directions, with decoupled weight decay."""
        weights, directions = inputs
        (remainders,) = state
        masters = join_masters(weights, remainders)
        for key, direction in directions.items():
            spec = self._param_specs[key]
            if (factor := self._mup_factor(key)) != 1:  # The weight decay does not depend on the width.
                direction = _times(factor, direction)
            if spec.role in self._config.decayed:
                direction = direction + _times(numbers.weight_decay, masters[key])
            lr = numbers.lr
            # The token embedding and the LM head have this name. It is Megatron's `--decoupled-lr`.
            if numbers.embedding_lr is not None and spec.names[0].endswith(".tokens.weight"):
                lr = numbers.embedding_lr
            masters[key] -= _times(lr, direction)
        weights, remainders = split_masters(masters, set(remainders))
        return weights, (remainders,)

    def _mup_factor(self, key: str) -> float:
        """Returns µP's factor on a weight's update (Yang et al., 2022, table 3), which needs no factor in the model.

        Muon's update has a spectral norm that grows with the root of the width, where Adam's grows with the width.
        Under Muon's other scales it does not grow.
        """
        spec = self._param_specs[key]
        if key in self._muon_keys:
            return self._mup_ratio**-0.5 if self._config.muon.scale == "spectral" else 1
        reads_the_width = spec.role == "matrix" or spec.names[0] == _HEAD_WEIGHT
        return 1 / self._mup_ratio if reads_the_width else 1

    def _rounded(self, moments: Arrays, numbers: _Numbers) -> Arrays:
        """Converts float32 moments to the dtype in which they are stored. Rounding to bfloat16 is dithered by step."""
        if self._moment_dtype == "float32":
            return moments
        return {key: round_dithered(moment, numbers.step) for key, moment in moments.items()}


def apply_offloaded(
    rule: Rule, param_specs: Mapping[str, ParamSpec], apply_update: Array, inputs: Trees, state: Trees, numbers: Any
) -> tuple[Arrays, Trees]:
    """Computes `rule(inputs, state, numbers)` for a `state` in the host's memory, a piece at a time.

    The new state is on the host too, and equals the old one unless `apply_update` is true.
    """

    def visit(inputs: Trees, state: Trees, numbers: Any, apply_update: Array) -> tuple[Arrays, Trees]:
        """Fetches a piece of the state, applies the rule, and sends the piece back."""
        state = jax.device_put(state, jax.memory.Space.Device)
        outputs, new_state = rule(inputs, state, numbers)
        return outputs, jax.device_put(optax.tree.where(apply_update, new_state, state), jax.memory.Space.Host)

    def by_layer(inputs: Trees, state: Trees, numbers: Any, apply_update: Array) -> tuple[Arrays, Trees]:
        """Visits a stack of layers one by one. The outputs overwrite `inputs[0]`, so no further stack is needed."""

        def layer(index: Array, stacks: tuple[Arrays, Trees]) -> tuple[Arrays, Trees]:
            output_stack, state_stack = stacks
            layer_inputs, layer_state = jax.tree.map(
                lambda stack: lax.dynamic_index_in_dim(stack, index), ((output_stack, *inputs[1:]), state_stack)
            )
            updated = visit(layer_inputs, layer_state, numbers, apply_update)
            return jax.tree.map(
                lambda stack, new: lax.dynamic_update_index_in_dim(stack, new, index, 0), stacks, updated
            )

        layers = len(jax.tree.leaves(inputs)[0])
        return lax.fori_loop(0, layers, layer, (inputs[0], state))

    outputs: Arrays = {}
    new_state: Trees = tuple({} for _ in state)
    latest_output: Arrays = {}
    for key in inputs[0]:
        # Ties this weight to the one before, or XLA could fetch every weight's state at the start of the step.
        (key_inputs, key_state), latest_output = lax.optimization_barrier(
            ((_of_key(inputs, key), _of_key(state, key)), latest_output)
        )
        outputs |= latest_output
        sharded = param_specs[key].spec  # The weight's `PartitionSpec`, which its gradient and its state share.
        replicated = PartitionSpec()
        update: Any = by_layer if param_specs[key].stacked else visit
        in_specs = sharded, sharded, replicated, replicated
        run = jax.shard_map(update, in_specs=in_specs, out_specs=sharded, check_vma=False)
        latest_output, key_state = run(key_inputs, key_state, numbers, apply_update)
        new_state = tuple(tree | part for tree, part in zip(new_state, key_state, strict=True))
    return outputs | latest_output, new_state


def _of_key(trees: Trees, key: str) -> Trees:
    """Narrows each dictionary to one weight. One that lacks the weight becomes empty."""
    return tuple({key: tree[key]} if key in tree else {} for tree in trees)
