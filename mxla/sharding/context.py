"""How context parallelism splits a sequence among its ranks.

As in Megatron, a sequence is cut into twice as many chunks as there are ranks. Rank r holds chunk r and the r-th from
the end, so that under a causal mask all ranks have the same work. With two ranks, they hold chunks 0, 3 and 1, 2.

`cp_shard` is Megatron's `get_batch_on_this_cp_rank`. The `Layout` holds the parallel sizes, and runs the collectives.
B is the batch and S the sequence. An array `x_BS` may have further dimensions after those.
"""

import jax.numpy as jnp
from jax import Array, lax

from mxla.sharding.layout import CONTEXT, Layout


def to_rank_order(x_BS: Array, layout: Layout) -> Array:
    """Reorders whole sequences so that rank 0's tokens come first, then rank 1's, and so on."""
    halves = x_BS.reshape(len(x_BS), 2, layout.cp_size, -1, *x_BS.shape[2:])
    return jnp.stack([halves[:, 0], halves[:, 1, ::-1]], axis=2).reshape(x_BS.shape)


def to_sequence_order(x_BS: Array, layout: Layout) -> Array:
    """Puts whole sequences that are ordered rank by rank back in their natural order. It undoes `to_rank_order`."""
    shards = x_BS.reshape(len(x_BS), layout.cp_size, 2, -1, *x_BS.shape[2:])
    return jnp.concatenate([shards[:, :, 0], shards[:, ::-1, 1]], axis=1).reshape(x_BS.shape)


def cp_shard(x_BS: Array, layout: Layout, rank: Array | int | None = None) -> Array:
    """Takes from whole sequences the two chunks that `rank` holds. The default is this device's rank."""
    if layout.cp_size == 1:
        return x_BS
    if rank is None:
        rank = layout.index(CONTEXT)
    chunk_count = 2 * layout.cp_size
    chunk_length = x_BS.shape[1] // chunk_count
    chunks = [
        lax.dynamic_slice_in_dim(x_BS, chunk * chunk_length, chunk_length, axis=1)
        for chunk in (rank, chunk_count - 1 - rank)
    ]
    return jnp.concatenate(chunks, axis=1)


def cp_all_gather(x_BS: Array, layout: Layout) -> Array:
    """Gathers the ranks' tokens into whole sequences, in their natural order."""
    if layout.cp_size == 1:
        return x_BS
    return to_sequence_order(layout.all_gather(x_BS, CONTEXT, 1), layout)


def tokens_before(positions: Array, length: int, layout: Layout, rank: Array | int) -> Array:
    """Counts how many of `rank`'s tokens lie before each of these positions, in a sequence of `length` tokens."""
    chunk_length = length // layout.cp_size // 2
    in_first_chunk = (positions - rank * chunk_length).clip(0, chunk_length)
    in_second_chunk = (positions - length + (rank + 1) * chunk_length).clip(0, chunk_length)
    return in_first_chunk + in_second_chunk


def as_chunks(x_BS: Array, layout: Layout) -> Array:
    """Reshapes a rank's tokens so that each of its two chunks of a sequence is a row of the batch."""
    if layout.cp_size == 1:
        return x_BS
    return x_BS.reshape(2 * len(x_BS), -1, *x_BS.shape[2:])
