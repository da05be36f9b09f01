"""What keeps a long run stable around the optimizer's update: skipping gradient spikes, QK-clip, and norms by layer.

All of it is traced into the train step, and works on global arrays. A *stacked* array has a first dimension of layers.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxla.config.training import OptimizerConfig
from mxla.runtime.blocks import Arrays, Statistics
from mxla.runtime.param_specs import ParamSpec
from mxla.runtime.sharded_model import ShardedModel
from mxla.runtime.statistics import MAX_LOGIT

_WINDOW = 128  # The steps that a gradient norm is compared with.
_ENOUGH = 32  # No step is a spike until so many are known.


def initial_norms() -> np.ndarray:
    """Returns the recent gradient norms at a run's start. The newest comes last, and 0 stands for none."""
    return np.zeros(_WINDOW, np.float32)


def is_spike(norm: Array, recent: Array, sigmas: float) -> Array:
    """Whether a gradient norm is more than `sigmas` standard deviations above the recent ones.

    It compares logarithms, so that one large spike does not hide the next.
    """
    is_known = recent > 0
    logs = jnp.log(jnp.where(is_known, recent, 1))
    return (is_known.sum() >= _ENOUGH) & (jnp.log(norm) > logs.mean(where=is_known) + sigmas * logs.std(where=is_known))


def with_norm(recent: Array, norm: Array) -> Array:
    """Adds a step's norm. A spike counts too, so that a lasting rise stops being skipped."""
    return jnp.roll(recent, -1).at[-1].set(norm)


def qk_clipped(weights: Arrays, model: ShardedModel, statistics: Statistics, config: OptimizerConfig) -> Arrays:
    """Scales the query and key weights of each head whose largest logit was above `config.qk_clip`."""
    threshold = config.qk_clip
    assert threshold
    weights = dict(weights)
    for module in model.blocks:
        if MAX_LOGIT not in statistics.get(module.label, {}):
            continue
        block: Any = module.definition.abstract
        factors = threshold / jnp.maximum(statistics[module.label][MAX_LOGIT], threshold)
        logit_factors = functools.partial(block.logit_factors, alpha=config.qk_clip_alpha)
        by_name = (jax.vmap(logit_factors) if module.stacked else logit_factors)(factors)
        for key, spec in module.param_specs.items():
            for name, factor in by_name.items():
                if max(spec.names).endswith(f".{name}"):
                    weight = weights[key]
                    if module.stacked:  # Its dimension of layers goes before those that it is broadcast over.
                        factor = jnp.expand_dims(factor, range(1, 1 + weight.ndim - factor.ndim))
                    weights[key] = (weight * factor).astype(weight.dtype)
    return weights


def norms_by_layer(arrays: Arrays, param_specs: Mapping[str, ParamSpec], layers: int) -> Array:
    """Returns the L2 norm of each numbered layer's arrays. Those of the embedding and the head count for none."""
    squares = jnp.zeros(layers)
    for key, array in arrays.items():
        spec = param_specs[key]
        numbers = [re.match(r"layers\.(\d+)\.", name) for name in spec.names]
        rows = np.array([int(number[1]) if number else layers for number in numbers])
        sums = jnp.square(array.astype(jnp.float32)).sum(axis=range(int(spec.stacked), array.ndim))
        squares = squares.at[rows].add(sums.reshape(-1), mode="drop")
    return jnp.sqrt(squares)
