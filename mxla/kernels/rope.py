"""Applies rotary position embeddings (RoPE) in plain JAX, like Megatron's `apply_rotary_pos_emb`.

Array names end in their dimensions: B batch, S sequence, H heads, K a head's channels, and P pairs of rotated channels.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Rotation(NamedTuple):
    """Float32 tables with one entry for each token and each pair of rotated channels."""

    cos_BSP: Array
    sin_BSP: Array


def rotate(x_BSHK: Array, tables: Rotation, *, interleaved: bool) -> Array:
    """Applies RoPE, in float32, to as many leading channels as the tables cover.

    A pair is two adjacent channels if `interleaved`, and otherwise one channel from each half.
    """
    pairs = tables.cos_BSP.shape[-1]
    cos = tables.cos_BSP[:, :, None]
    sin = tables.sin_BSP[:, :, None]
    rope, unchanged = jnp.split(x_BSHK, [2 * pairs], axis=-1)
    pair_shape = (pairs, 2) if interleaved else (2, pairs)
    pair_axis = -1 if interleaved else -2
    first, second = jnp.unstack(rope.reshape(*rope.shape[:-1], *pair_shape).astype(jnp.float32), axis=pair_axis)
    rotated = jnp.stack([first * cos - second * sin, second * cos + first * sin], axis=pair_axis).astype(x_BSHK.dtype)
    return jnp.concatenate([rotated.reshape(rope.shape), unchanged], axis=-1)
