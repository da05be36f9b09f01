"""A loop over the pages in use, with a running softmax. Its work follows the rows' lengths, not the cache's size."""

import jax.numpy as jnp
from jax import Array, lax

from mxla.kernels.paged.pages import KVRange, Pages, spanned, widened

_NO_PEAK = -1e30


def attention(q_BSHK: Array, pages: Pages, reach: KVRange, scale: float, value_size: int, *, at_once: int) -> Array:
    """Takes `at_once` pages of every row in each round."""
    (batch, length, heads, _), (_, groups, size, channels) = q_BSHK.shape, pages.keys_NGCK.shape
    q_BGRK = widened(q_BSHK, channels).reshape(batch, length, groups, -1, channels).swapaxes(1, 2)
    q_BGRK = q_BGRK.reshape(batch, groups, -1, channels)
    start_B1R1, stop_B1R1 = (x.repeat(heads // groups, axis=1)[:, None, :, None] for x in reach[1:])
    first_B, count_B = spanned(reach.start_BS, reach.stop_BS, size)

    def visit(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        o_BGRV, old_BGR1, total_BGR1 = carry
        number_B1 = first_B[:, None] + step * at_once
        page_BN = reach.pages(number_B1 + jnp.arange(at_once))

        def fetch(x_NGCK: Array) -> Array:
            return (
                jnp.take(x_NGCK, page_BN, axis=0, mode="clip")
                .swapaxes(1, 2)
                .reshape(batch, groups, -1, x_NGCK.shape[3])
            )

        k_BGCK = fetch(pages.keys_NGCK)
        v_BGCV = (k_BGCK if pages.values_NGCV is None else fetch(pages.values_NGCV))[..., :value_size]
        s_BGRC = scale * jnp.einsum("bgrk,bgck->bgrc", q_BGRK, k_BGCK, preferred_element_type=jnp.float32)
        place_B11C = (number_B1 * size + jnp.arange(at_once * size))[:, None, None]
        s_BGRC = jnp.where((start_B1R1 <= place_B11C) & (place_B11C < stop_B1R1), s_BGRC, -jnp.inf)
        peak_BGR1 = jnp.maximum(old_BGR1, s_BGRC.max(axis=-1, keepdims=True))
        p_BGRC, decay_BGR1 = jnp.exp(s_BGRC - peak_BGR1), jnp.exp(old_BGR1 - peak_BGR1)
        new_BGRV = jnp.einsum(
            "bgrc,bgcv->bgrv", p_BGRC.astype(v_BGCV.dtype), v_BGCV, preferred_element_type=jnp.float32
        )
        return o_BGRV * decay_BGR1 + new_BGRV, peak_BGR1, total_BGR1 * decay_BGR1 + p_BGRC.sum(axis=-1, keepdims=True)

    rows = q_BGRK.shape[:3]
    empty = jnp.zeros((*rows, value_size)), jnp.full((*rows, 1), _NO_PEAK, jnp.float32), jnp.zeros((*rows, 1))
    o_BGRV, _, total_BGR1 = lax.fori_loop(0, -(-count_B.max() // at_once), visit, empty)
    o_BGSQV = (o_BGRV / jnp.maximum(total_BGR1, 1e-30)).reshape(batch, groups, length, -1, value_size)
    return o_BGSQV.swapaxes(1, 2).reshape(batch, length, heads, value_size).astype(q_BSHK.dtype)
