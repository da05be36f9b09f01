"""Rotary positions, with linear, Llama 3 and YaRN (Peng et al., 2023) scaling."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mxla.config.attention import RotaryConfig


class Rotation(NamedTuple):
    """Float32 tables with one entry for each pair of channels that turns."""

    cos_BSP: Array
    sin_BSP: Array


def rotation(positions_BS: Array, head_size: int, config: RotaryConfig) -> Rotation:
    angles_BSP = positions_BS[..., None].astype(jnp.float32) * _frequencies(head_size, config).astype(np.float32)
    gain = yarn_gain(config, config.mscale) / yarn_gain(config, config.mscale_all_dim)
    return Rotation(gain * jnp.cos(angles_BSP), gain * jnp.sin(angles_BSP))


def yarn_gain(config: RotaryConfig, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(config.factor) if config.scaling == "yarn" and config.factor > 1 else 1.0


def rotate(x_BSHK: Array, tables: Rotation, *, interleaved: bool) -> Array:
    pairs = tables.cos_BSP.shape[-1]
    cos, sin = (table[:, :, None] for table in tables)
    turning, still = jnp.split(x_BSHK, [2 * pairs], axis=-1)
    shape, axis = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    a, b = jnp.unstack(turning.reshape(*turning.shape[:-1], *shape).astype(jnp.float32), axis=axis)
    turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=axis).astype(x_BSHK.dtype)
    return jnp.concatenate([turned.reshape(turning.shape), still], axis=-1)


def _frequencies(head_size: int, config: RotaryConfig) -> np.ndarray:
    channels = int(head_size * config.fraction)
    pair_P = np.arange(channels // 2)
    frequency_P = config.base ** (-2 * pair_P / channels)
    stretched_P = np.ones_like(frequency_P)
    if config.scaling == "llama3":
        turns_P = config.original_positions * frequency_P / (2 * math.pi)
        stretched_P = np.interp(turns_P, [config.low_frequency_factor, config.high_frequency_factor], [1, 0])
    elif config.scaling == "yarn":

        def pair_with(turns: float) -> float:
            return channels / 2 * math.log(config.original_positions / (2 * math.pi * turns), config.base)

        low = max(math.floor(pair_with(config.beta_fast)), 0)
        high = min(math.ceil(pair_with(config.beta_slow)), channels - 1)
        stretched_P = np.clip((pair_P - low) / ((high - low) or 1e-3), 0, 1)
    return frequency_P * (1 - stretched_P + stretched_P / config.factor)
