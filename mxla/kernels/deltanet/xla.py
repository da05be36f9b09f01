"""The chunked gated delta rule in plain XLA: matmuls within chunks, and a recurrence from chunk to chunk.

It is the `xla` backend of `kernels.deltanet`, which runs on any device, and the layer also calls it for prefill.
`programs.py` derives the equations and names their terms.

Array names end in their dimensions: B batch, S sequence, C chunks, Q a chunk's tokens, H value heads, G key heads, R
the value heads of a key head, K a key's channels, and V a value's.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxla.config.blocks.deltanet import CHUNK
from mxla.kernels.mamba.chunks import between, chunked, decays

_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
_exact_matmul = functools.partial(jnp.matmul, precision="highest")


@jax.custom_jvp
def _unit_inverse(lower_QQ: Array) -> Array:
    """Returns the inverse of I + `lower`, which is strictly lower triangular, by doubling the inverted blocks."""
    size = lower_QQ.shape[-1]
    distance_QQ = np.arange(size)[:, None] ^ np.arange(size)
    inverse_QQ = jnp.eye(size, dtype=lower_QQ.dtype) - jnp.where(distance_QQ == 1, lower_QQ, 0)
    for level in range(1, (size - 1).bit_length()):
        joining_QQ = jnp.where(distance_QQ >> level == 1, lower_QQ, 0)
        inverse_QQ -= _exact_matmul(_exact_matmul(inverse_QQ, joining_QQ), inverse_QQ)
    return inverse_QQ


_unit_inverse.defjvps(lambda tangent, inverse, _: -_exact_matmul(_exact_matmul(inverse, tangent), inverse))


def scan(
    q_BSGK: Array,
    k_BSGK: Array,
    v_BSHV: Array,
    log_decay_BSH: Array,
    log_beta_BSH: Array,
    starts_BS: Array,
    *,
    state_BHKV: Array | None = None,
) -> tuple[Array, Array]:
    """Returns the output [B, S, H, V], and the float32 state after the last token. `state_BHKV` is the first one."""
    batch, length, heads, value_size = v_BSHV.shape
    groups, key_size = k_BSGK.shape[2:]
    dtype = v_BSHV.dtype
    chunk = min(CHUNK, length)
    sees_BCQQ, *vectors = decays(log_decay_BSH, starts_BS, chunk)
    vectors.append(chunked(jnp.exp(log_beta_BSH), chunk).swapaxes(2, 3))
    # Each is [B, C, G, R, Q].
    coarse, fine, entering, leaving, beta = (x.reshape(batch, -1, groups, heads // groups, chunk) for x in vectors)
    q_BCQGK = chunked(q_BSGK, chunk)
    k_BCQGK = chunked(k_BSGK, chunk)
    v_BCGRQV = jnp.moveaxis(chunked(v_BSHV.reshape(batch, length, groups, -1, value_size), chunk), 2, 4)

    decay_BCGRQQ = between(sees_BCQQ[:, :, None, None], coarse, fine)

    def decayed_scores(x_BCQGK: Array) -> Array:
        return _einsum("bcigk,bcjgk->bcgij", x_BCQGK, k_BCQGK)[:, :, :, None] * decay_BCGRQQ

    inverse_BCGRQQ = _unit_inverse(jnp.tril(decayed_scores(k_BCQGK), -1) * beta[..., None, :])
    solver_BCGRQQ = beta[..., None] * inverse_BCGRQQ  # Rounded to 16 bits, it would be the largest source of error.

    def advance(state_BGRKV: Array, one_chunk: list[Array]) -> tuple[Array, list[Array]]:
        """Returns the state after one chunk and, as the scan's output, the state before it and its corrections."""
        k_BQGK, v_BGRQV, solver_BGRQQ, entering_BGRQ, leaving_BGRQ = one_chunk
        rounded_BGRKV = state_BGRKV.astype(dtype)
        residual_BGRQV = v_BGRQV - entering_BGRQ[..., None] * _einsum("bigk,bgrkv->bgriv", k_BQGK, rounded_BGRKV)
        u_BGRQV = _einsum("bgrij,bgrjv->bgriv", solver_BGRQQ, residual_BGRQV.astype(dtype))
        added_BGRKV = _einsum("bjgk,bgrjv->bgrkv", k_BQGK, (u_BGRQV * leaving_BGRQ[..., None]).astype(dtype))
        return entering_BGRQ[..., -1:, None] * state_BGRKV + added_BGRKV, [rounded_BGRKV, u_BGRQV.astype(dtype)]

    state_shape = batch, groups, heads // groups, key_size, value_size
    first = jnp.zeros(state_shape, jnp.float32) if state_BHKV is None else state_BHKV.reshape(state_shape)
    by_chunk = [x.swapaxes(0, 1) for x in (k_BCQGK, v_BCGRQV, solver_BCGRQQ, entering, leaving)]
    last, by_chunk = lax.scan(advance, first, by_chunk)
    states_CBGRKV, u_CBGRQV = by_chunk
    o_BCGRQV = entering[..., None] * _einsum("bcigk,cbgrkv->bcgriv", q_BCQGK, states_CBGRKV)
    o_BCGRQV += _einsum("bcgrij,cbgrjv->bcgriv", decayed_scores(q_BCQGK).astype(dtype), u_CBGRQV)
    o_BSHV = jnp.moveaxis(o_BCGRQV.astype(dtype), 4, 2).reshape(batch, -1, heads, value_size)[:, :length]
    return o_BSHV, last.reshape(batch, heads, key_size, value_size)
