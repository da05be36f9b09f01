"""Dropout and other noise, whose random numbers are the same under every parallel layout.

Megatron tracks an RNG state for each rank. Here each draw has a key that is derived from the block's key for the step
(`context.key`), the sequence's index in the global batch (`context.inputs["rows"]`), and the position or head. Outside
training `context.key` is None, and there is no noise. In array names B is the batch, S this device's positions, D the
hidden size, H its heads, and N its positions or heads.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from mxla.kernels.attention.xla import Dropout
from mxla.runtime.blocks import Context
from mxla.sharding.tensor import head_numbers, sp_shard

# Each use of a block's key has its own number. Changing a number would change what a resumed run draws.
_RESIDUAL_DROPOUT = 0
_ATTENTION_DROPOUT = 1
_JITTER = 2
_NOISE = 3
_CUSTOM_BLOCK = 4


def _keys(key: Array, use: int, rows_B: Array, numbers_N: Array) -> Array:
    """Returns keys [B, N]: one for each of these rows of the global batch and each position or head in `numbers_N`.

    `use` is one of the numbers above.
    """
    keys_B = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(key, use), rows_B)
    return jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)), (0, None))(keys_B, numbers_N)


def _token_keys(key: Array, use: int, context: Context) -> Array:
    """Returns a key [B, S] for each token of this device's part of the residual stream."""
    # `inputs` holds whole sequences. `sp_shard` cuts out this rank's part, of an array that has a batch axis.
    positions_S = sp_shard(jnp.arange(context.inputs["tokens"].shape[1])[None], context.layout)[0]
    return _keys(key, use, context.inputs["rows"], positions_S)


def row_keys(rows: int, context: Context) -> Array:
    """Returns a key for each of the `rows` sequences that a user's block runs. Outside training all are equal."""
    if context.key is None:
        return jnp.broadcast_to(jax.random.key(0), rows)
    keys_B1 = _keys(context.key, _CUSTOM_BLOCK, context.inputs["rows"], numbers_N=jnp.arange(1))
    return keys_B1[:, 0]


def jitter(x_BSD: Array, amount: float, context: Context) -> Array:
    """Multiplies the residual stream by uniform noise between 1 - `amount` and 1 + `amount`."""
    if context.key is None or amount == 0:
        return x_BSD
    draw = functools.partial(jax.random.uniform, shape=x_BSD.shape[-1:], minval=1 - amount, maxval=1 + amount)
    noise_BSD = jax.vmap(jax.vmap(draw))(_token_keys(context.key, _JITTER, context))
    return (x_BSD * noise_BSD).astype(x_BSD.dtype)


def noise(size: int, context: Context) -> Array | None:
    """Returns `size` standard normal values for each token of the residual stream, or None outside training."""
    if context.key is None:
        return None
    draw = functools.partial(jax.random.normal, shape=(size,))
    return jax.vmap(jax.vmap(draw))(_token_keys(context.key, _NOISE, context))


def hidden_dropout(x_BSD: Array, rate: float, context: Context) -> Array:
    """Applies hidden dropout to this device's part of the residual stream, which may be split along the sequence."""
    if context.key is None or rate == 0:
        return x_BSD
    keys_BS = _token_keys(context.key, _RESIDUAL_DROPOUT, context)
    keep_BSD = jax.vmap(jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, x_BSD.shape[-1:])))(keys_BS)
    return jnp.where(keep_BSD, x_BSD.astype(jnp.float32) / (1 - rate), 0).astype(x_BSD.dtype)


def attention_dropout(local_heads: int, rate: float, context: Context) -> Dropout | None:
    """Returns the rate and the keys with which an attention kernel drops probabilities, or None for no dropout."""
    if context.key is None or rate == 0:
        return None
    heads_H = head_numbers(local_heads, context.layout)
    return Dropout(rate, _keys(context.key, _ATTENTION_DROPOUT, context.inputs["rows"], heads_H))
