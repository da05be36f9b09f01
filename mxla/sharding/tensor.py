"""The collectives of tensor and sequence parallelism, which move between the residual stream and whole sequences."""

import jax.numpy as jnp
from jax import Array, lax

from mxla.sharding.context import cp_shard
from mxla.sharding.layout import TENSOR, Layout


def sp_all_gather(x_BSD: Array, layout: Layout) -> Array:
    """From the residual stream's form to all the tokens of this `context` rank, on every device."""
    return layout.all_gather(x_BSD, TENSOR, 1) if layout.sequence else x_BSD


def sp_reduce_scatter(x_BSD: Array, layout: Layout) -> Array:
    """From partial sums over whole sequences to the residual stream's form."""
    return layout.reduce_scatter(x_BSD, TENSOR, 1) if layout.sequence else layout.all_reduce(x_BSD, [TENSOR])


def sp_shard(x_BS: Array, layout: Layout) -> Array:
    """The part of whole sequences that goes with this device's residual stream."""
    x_BS = cp_shard(x_BS, layout)
    if not layout.sequence or layout.tensor == 1:
        return x_BS
    size = x_BS.shape[1] // layout.tensor
    return lax.dynamic_slice_in_dim(x_BS, layout.index(TENSOR) * size, size, axis=1)


def head_numbers(local_heads: int, layout: Layout) -> Array:
    """The numbers, in the whole model, of this device's heads."""
    return layout.index(TENSOR) * local_heads + jnp.arange(local_heads)
