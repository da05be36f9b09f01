"""The built-in optimizers, AdamW and Muon, with gradient clipping and weight decay by a weight's role.

They are written as elementwise rules, `rule(inputs, state, numbers) -> (outputs, new state)`. So the same rule can run
on all weights at once, or on one layer at a time when its state is offloaded to the host (see `offload.py`).
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from mxla.config import Config
from mxla.runtime.blocks import Arrays
from mxla.runtime.param_specs import ParamSpec
from mxla.training.optim.master_weights import join_masters, round_dithered, split_masters
from mxla.training.optim.muon import orthogonalize
from mxla.training.optim.offload import Rule, Trees, apply_offloaded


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
        self._muon_dtype = "float32" if compute_dtype == "float32" else "bfloat16"
        self._muon_keys: set[str] = set()
        if config.optimizer.name == "muon":
            self._muon_keys = {key for key, spec in param_specs.items() if spec.role == "matrix"}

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

        Offloaded arrays change only if `apply_update` is true. For all others, the caller makes that choice.
        """
        config = self._config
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
            inputs = _only(keys, inputs)
            rule_state = _only(keys, rule_state)
            if self._is_offloaded and any(rule_state):
                return apply_offloaded(rule, self._param_specs, apply_update, inputs, rule_state, numbers)
            return rule(inputs, rule_state, numbers)

        directions, (momenta,) = apply(self._muon_momentum, self._muon_keys, (gradients,), (state.mu,))
        directions = {
            key: orthogonalize(direction, self._param_specs[key], config.muon, self._muon_dtype)
            for key, direction in directions.items()
        }
        muon_weights, (muon_remainders,) = apply(self._descend, self._muon_keys, (weights, directions), (remainders,))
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
            if spec.role in self._config.decayed:
                direction = direction + _times(numbers.weight_decay, masters[key])
            lr = numbers.lr
            if numbers.embedding_lr is not None and spec.names[0].endswith(".tokens.weight"):
                lr = numbers.embedding_lr
            masters[key] -= _times(lr, direction)
        weights, remainders = split_masters(masters, set(remainders))
        return weights, (remainders,)

    def _rounded(self, moments: Arrays, numbers: _Numbers) -> Arrays:
        """Converts float32 moments to the dtype in which they are stored."""
        if self._moment_dtype == "float32":
            return moments
        return {key: round_dithered(moment, numbers.step) for key, moment in moments.items()}
