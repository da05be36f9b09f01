"""Mamba on a split sequence: what each chunk needs of those before it. Rows are chunks, two for each sequence."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from mxla.kernels.mamba.chunks import exp_where
from mxla.kernels.remat import name_mixed
from mxla.sharding.context import cp_all_gather, cp_shard
from mxla.sharding.layout import Layout

_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def with_earlier_tokens(x_BS: Array, count: int, layout: Layout) -> Array:
    """Puts the convolution's edge in front of each row. Before a sequence's start it is zero."""
    (rows, length, *features), none = x_BS.shape, [(0, 0)] * (x_BS.ndim - 2)
    if layout.cp_size == 1 or count == 0:
        return jnp.pad(x_BS, [(0, 0), (count, 0), *none])
    size = min(count, length)  # A chunk that is shorter than the edge passes all its tokens.
    tails_BS = cp_all_gather(x_BS[:, -size:].reshape(rows // 2, 2 * size, *features), layout)
    places_2E = cp_shard(jnp.arange(2 * layout.cp_size)[None], layout).T * size + jnp.arange(count)
    edges_B2E = jnp.pad(tails_BS, [(0, 0), (count, 0), *none])[:, places_2E]
    return jnp.concatenate([name_mixed(edges_B2E).reshape(rows, count, *features), x_BS], axis=1)


def carried_in(
    x_BSHP: Array, log_decay_BSH: Array, b_BSGN: Array, c_BSGN: Array, *, starts_BS: Array, layout: Layout
) -> Array:
    """What the state before each chunk adds to the scan's output. Only each chunk's own last state travels."""
    (rows, length, _, channels), groups, dtype = x_BSHP.shape, b_BSGN.shape[2], x_BSHP.dtype
    documents_BS1, later_BSH = (
        starts_BS.cumsum(axis=1)[..., None],
        jnp.pad(log_decay_BSH[:, 1:], [(0, 0), (0, 1), (0, 0)]),
    )
    entering_BSH = exp_where(documents_BS1 == 0, log_decay_BSH.cumsum(axis=1))
    leaving_BSH = exp_where(documents_BS1 == documents_BS1[:, -1:], lax.cumsum(later_BSH, axis=1, reverse=True))
    kept_BSGRP = (x_BSHP * leaving_BSH[..., None]).astype(dtype).reshape(rows, length, groups, -1, channels)
    own = _einsum("bsgrp,bsgn->bgrpn", kept_BSGRP, b_BSGN), entering_BSH[:, -1].reshape(rows, groups, -1, 1, 1)
    chunks = [name_mixed(cp_all_gather(x.reshape(-1, 2, *x.shape[1:]), layout)).swapaxes(0, 1) for x in own]
    _, states_CB = lax.scan(lambda state, x: (x[0] + x[1] * state, state), jnp.zeros_like(chunks[0][0]), chunks)
    states_BGRPN = cp_shard(states_CB.swapaxes(0, 1), layout).reshape(own[0].shape).astype(dtype)
    return entering_BSH[..., None] * _einsum("bgrpn,bsgn->bsgrp", states_BGRPN, c_BSGN).reshape(x_BSHP.shape)
