"""Dropout whose draws follow a token's place in the global batch, and so ignore the layout."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from mxla.kernels.attention.xla import Dropout
from mxla.runtime.blocks import Context
from mxla.sharding.tensor import head_numbers, sp_shard


def _keys(key: Array, stream: int, rows_B: Array, numbers_N: Array) -> Array:
    """A key for each row and number, as [B, N]."""
    keys_B = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(key, stream), rows_B)
    return jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)), (0, None))(keys_B, numbers_N)


def _token_keys(key: Array, stream: int, context: Context) -> Array:
    places_S = sp_shard(jnp.arange(context.inputs["tokens"].shape[1])[None], context.layout)[0]
    return _keys(key, stream, context.inputs["rows"], places_S)


def row_keys(rows: int, context: Context) -> Array:
    """Outside training they are all the same."""
    if context.key is None:
        return jnp.broadcast_to(jax.random.key(0), rows)
    return _keys(context.key, 4, context.inputs["rows"], jnp.arange(1))[:, 0]


def jitter(x_BSD: Array, size: float, context: Context) -> Array:
    """Multiplies the residual stream by uniform noise around 1."""
    if context.key is None or size == 0:
        return x_BSD
    draw = functools.partial(jax.random.uniform, shape=x_BSD.shape[-1:], minval=1 - size, maxval=1 + size)
    return (x_BSD * jax.vmap(jax.vmap(draw))(_token_keys(context.key, 2, context))).astype(x_BSD.dtype)


def noise(size: int, context: Context) -> Array | None:
    """Standard normal values for each token of the residual stream."""
    draw = functools.partial(jax.random.normal, shape=(size,))
    return None if context.key is None else jax.vmap(jax.vmap(draw))(_token_keys(context.key, 3, context))


def stream_dropout(x_BSD: Array, rate: float, context: Context) -> Array:
    """Drops channels of the residual stream, which may be split along the sequence."""
    if context.key is None or rate == 0:
        return x_BSD
    keys_BS = _token_keys(context.key, 0, context)
    keep_BSD = jax.vmap(jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, x_BSD.shape[-1:])))(keys_BS)
    return jnp.where(keep_BSD, x_BSD.astype(jnp.float32) / (1 - rate), 0).astype(x_BSD.dtype)


def attention_dropout(local_heads: int, rate: float, context: Context) -> Dropout | None:
    if context.key is None or rate == 0:
        return None
    return Dropout(rate, _keys(context.key, 1, context.inputs["rows"], head_numbers(local_heads, context.layout)))
