"""Context parallelism's split of a sequence.

A sequence is cut into twice as many chunks as there are ranks. Rank r holds chunk r and the r-th from the end, so under
a causal mask all ranks have the same work.
"""

import jax.numpy as jnp
from jax import Array, lax

from mxla.sharding.layout import CONTEXT, Layout


def by_rank(x_BS: Array, layout: Layout) -> Array:
    """Whole sequences, with the ranks' parts one after another."""
    halves = x_BS.reshape(len(x_BS), 2, layout.cp_size, -1, *x_BS.shape[2:])
    return jnp.stack([halves[:, 0], halves[:, 1, ::-1]], axis=2).reshape(x_BS.shape)


def in_order(x_BS: Array, layout: Layout) -> Array:
    """The inverse of `by_rank`."""
    parts = x_BS.reshape(len(x_BS), layout.cp_size, 2, -1, *x_BS.shape[2:])
    return jnp.concatenate([parts[:, :, 0], parts[:, ::-1, 1]], axis=1).reshape(x_BS.shape)


def cp_shard(x_BS: Array, layout: Layout, rank: Array | int | None = None) -> Array:
    """This rank's part of whole sequences, or another's."""
    if layout.cp_size == 1:
        return x_BS
    size, rank = x_BS.shape[1] // layout.cp_size // 2, layout.index(CONTEXT) if rank is None else rank
    chunks = (lax.dynamic_slice_in_dim(x_BS, n * size, size, axis=1) for n in (rank, 2 * layout.cp_size - 1 - rank))
    return jnp.concatenate(list(chunks), axis=1)


def cp_all_gather(x_BS: Array, layout: Layout) -> Array:
    """Whole sequences, from each rank's part."""
    return x_BS if layout.cp_size == 1 else in_order(layout.all_gather(x_BS, CONTEXT, 1), layout)


def tokens_before(places: Array, length: int, layout: Layout, rank: Array | int) -> Array:
    """How many of a rank's tokens lie before each of these places of the whole sequence."""
    size = length // layout.cp_size // 2
    return (places - rank * size).clip(0, size) + (places - length + (rank + 1) * size).clip(0, size)


def as_chunks(x_BS: Array, layout: Layout) -> Array:
    """A rank's part with each chunk as a row."""
    return x_BS if layout.cp_size == 1 else x_BS.reshape(2 * len(x_BS), -1, *x_BS.shape[2:])
