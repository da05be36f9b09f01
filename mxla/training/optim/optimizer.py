"""AdamW and Muon, with clipping, and weight decay by role."""

import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from mxla.config import Config
from mxla.runtime.blocks import Arrays
from mxla.runtime.param_specs import ParamSpec
from mxla.training.optim.master_weights import joined, round_dithered, split
from mxla.training.optim.muon import orthogonal
from mxla.training.optim.offload import Groups, Rule, streamed


class _Numbers(NamedTuple):
    step: Array
    clip: Array | float
    first_gain: Array  # Adam's corrections of its moments.
    second_gain: Array
    lr: Array
    weight_decay: Array
    embedding_lr: Array | None


def _times(factor: Array | float, x: Array) -> Array:
    """Kept from fusing with a sum, which a compiler does as it likes. So offloading changes no bit."""
    return jnp.minimum(factor * x.astype(jnp.float32), jnp.finfo(jnp.float32).max)


def _toward(mean: Array, x: Array, decay: float) -> Array:
    return _times(decay, mean) + _times(1 - decay, x)


class Optimizer:
    """The rates come with each update, so that a changed schedule compiles nothing."""

    def __init__(self, config: Config, slots: Mapping[str, ParamSpec], compute: str) -> None:
        self._config, self._slots, self._offloaded = config.optimizer, slots, config.offload.optimizer
        self._dtype, self._muon_dtype = config.precision.moments, "float32" if compute == "float32" else "bfloat16"
        self._of_muon = {key for key, x in slots.items() if x.role == "matrix" and config.optimizer.name == "muon"}

    def init(self, weights: Arrays) -> optax.ScaleByAdamState:
        """Muon's momentum is its `mu`, and it has no `nu`."""
        first = {key: jnp.zeros(x.shape, self._dtype) for key, x in weights.items()}
        return optax.ScaleByAdamState(jnp.int32(0), first, {key: first[key] for key in first.keys() - self._of_muon})

    def update(
        self, gradients: Arrays, state: Any, weights: Arrays, remainders: Arrays, rates: tuple, norm: Array, keep: Array
    ) -> tuple[Arrays, Arrays, Any]:
        """The new weights, remainders and state. Whatever is offloaded changes only if `keep`."""

        factor = 1.0 if self._config.clip_norm is None else jnp.minimum(1, self._config.clip_norm / (norm + 1e-6))
        count = optax.safe_increment(state.count)
        gains = (1 / (1 - beta**count) for beta in (self._config.beta1, self._config.beta2))
        numbers = _Numbers(count, factor, *gains, *rates)

        def apply(rule: Rule, keys: Collection[str], given: Groups, held: Groups) -> tuple[Arrays, Groups]:
            given, held = (tuple({k: x[k] for k in x if k in keys} for x in groups) for groups in (given, held))
            hosted = self._offloaded and any(held)
            return (functools.partial(streamed, rule, self._slots, keep) if hosted else rule)(given, held, numbers)

        steps, (momenta,) = apply(self._momentum, self._of_muon, (gradients,), (state.mu,))
        steps = {key: orthogonal(x, self._slots[key], self._config.muon, self._muon_dtype) for key, x in steps.items()}
        matrices, (of_matrices,) = apply(self._move, self._of_muon, (weights, steps), (remainders,))
        others, (first, second, of_others) = apply(
            self._adamw, state.nu, (weights, gradients), (state.mu, state.nu, remainders)
        )
        state = optax.ScaleByAdamState(count, first | momenta, second)
        return others | matrices, of_others | of_matrices, state

    def _adamw(self, given: Groups, held: Groups, numbers: _Numbers) -> tuple[Arrays, Groups]:
        (weights, gradients), (first, second, remainders), config, clip = given, held, self._config, numbers.clip
        gradients = {key: _times(clip, x) for key, x in gradients.items()}
        first = {key: _toward(first[key], x, config.beta1) for key, x in gradients.items()}
        second = {key: _toward(second[key], x * x, config.beta2) for key, x in gradients.items()}
        steps = {
            key: x * numbers.first_gain / (jnp.sqrt(second[key] * numbers.second_gain) + config.epsilon)
            for key, x in first.items()
        }
        weights, (remainders,) = self._move((weights, steps), (remainders,), numbers)
        return weights, (self._stored(first, numbers), self._stored(second, numbers), remainders)

    def _momentum(self, given: Groups, held: Groups, numbers: _Numbers) -> tuple[Arrays, Groups]:
        decay = self._config.muon.momentum

        def advanced(old: Arrays) -> Arrays:
            return {key: _toward(old[key], _times(numbers.clip, x), decay) for key, x in given[0].items()}

        momenta = advanced(held[0])
        return advanced(momenta) if self._config.muon.nesterov else momenta, (self._stored(momenta, numbers),)

    def _stored(self, moments: Arrays, numbers: _Numbers) -> Arrays:
        return moments if self._dtype == "float32" else {k: round_dithered(x, numbers.step) for k, x in moments.items()}

    def _move(self, given: Groups, held: Groups, numbers: _Numbers) -> tuple[Arrays, Groups]:
        (weights, steps), (remainders,), decay = given, held, numbers.weight_decay
        masters, decays = joined(weights, remainders), self._config.decayed
        for key, step in steps.items():
            decayed = step + _times(decay, masters[key]) if self._slots[key].role in decays else step
            own = numbers.embedding_lr if self._slots[key].names[0].endswith(".tokens.weight") else None
            masters[key] -= _times(numbers.lr if own is None else own, decayed)
        weights, remainders = split(masters, set(remainders))
        return weights, (remainders,)
