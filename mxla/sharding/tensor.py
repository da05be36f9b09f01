"""The collectives of tensor and sequence parallelism, as in Megatron's `tensor_parallel/mappings.py`.

With sequence parallelism (`layout.sequence`), each `tensor` rank holds a slice of the residual stream's tokens. Without
it, each holds all of them. Either way these are only the tokens of the device's `context` rank.

These functions run inside a `shard_map`, on one device's shards. A `Layout` has the parallel sizes, and collectives
along the mesh axes `TENSOR` and `CONTEXT`, which stand for Megatron's process groups.

B is the batch, S the sequence and D the model's hidden size.
"""

import jax.numpy as jnp
from jax import Array, lax

from mxla.sharding.context import cp_shard
from mxla.sharding.layout import CONTEXT, TENSOR, Layout


def sp_all_gather(x_BSD: Array, layout: Layout) -> Array:
    """Gives every `tensor` rank all tokens of the residual stream, as a column-parallel matmul needs them."""
    return layout.all_gather(x_BSD, TENSOR, dim=1) if layout.sequence else x_BSD


def sp_reduce_scatter(x_BSD: Array, layout: Layout) -> Array:
    """Sums the partial results of a row-parallel matmul, and returns them sharded as the residual stream is."""
    if layout.sequence:
        return layout.reduce_scatter(x_BSD, TENSOR, dim=1)
    return layout.all_reduce(x_BSD, TENSOR)


def sp_shard(x_BS: Array, layout: Layout) -> Array:
    """Takes from whole sequences the tokens of this device's residual stream: by `context` rank, then `tensor` rank."""
    x_BS = cp_shard(x_BS, layout)
    if not layout.sequence or layout.tensor == 1:
        return x_BS
    local_length = x_BS.shape[1] // layout.tensor
    return lax.dynamic_slice_in_dim(x_BS, layout.index(TENSOR) * local_length, local_length, axis=1)


def head_numbers(local_heads: int, layout: Layout) -> Array:
    """Returns the indices that this device's heads have in the whole model."""
    return layout.index(TENSOR) * local_heads + jnp.arange(local_heads)


def sequence_ranks(layout: Layout) -> int:
    """Returns the number of devices that work on the same sequences.

    Losses and statistics are summed over all devices. A block that computes one from whole sequences would count it
    once for each such rank. So it either divides by their number, or reports it only on `is_first_sequence_rank`.
    """
    return layout.size((CONTEXT, TENSOR))


def is_first_sequence_rank(layout: Layout) -> Array | bool:
    """Returns whether this device is the first of those that work on its sequences. That one has their first token."""
    return layout.index(CONTEXT, TENSOR) == 0
