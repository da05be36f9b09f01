"""Every row's positions laid end to end, with the whole score matrix: the check for the other backends."""

import jax
import jax.numpy as jnp
from jax import Array

from mxla.kernels.paged.pages import KVRange, Pages


def attention(q_BSHK: Array, pages: Pages, reach: KVRange, scale: float, value_size: int, length: int) -> Array:
    """No query sees a position from `length` on."""
    (_, groups, size, _), (batch, _, heads, key_size) = pages.keys_NGCK.shape, q_BSHK.shape
    place_T = jnp.arange(length)
    page_BT = reach.pages(jnp.broadcast_to(place_T // size, (batch, length)))
    k_BTGK, v_BTGV = (
        (pages.keys_NGCK if x is None else x)[page_BT, :, place_T % size, :channels].astype(jnp.float32)
        for x, channels in zip(pages, (key_size, value_size), strict=True)
    )
    q_BSGQK = q_BSHK.astype(jnp.float32).reshape(batch, -1, groups, heads // groups, key_size)
    s_BSGQT = scale * jnp.einsum("bsgqk,btgk->bsgqt", q_BSGQK, k_BTGK, precision="highest")
    start, stop = (x[..., None, None, None] for x in reach[1:])
    p_BSGQT = jax.nn.softmax(s_BSGQT, where=(start <= place_T) & (place_T < stop))
    return jnp.einsum("bsgqt,btgv->bsgqv", p_BSGQT, v_BTGV, precision="highest").reshape(*q_BSHK.shape[:3], -1)
