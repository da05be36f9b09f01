"""The cache's form, which all backends agree on."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

PAGE = 64  # Tokens. One tile of the Hopper kernel.


class Pages(NamedTuple):
    """They may have more channels than the model, which are then zero. What is not yet written must be finite."""

    keys_NGCK: Array
    values_NGCV: Array | None = None  # With None, the keys' first channels are the values, as in latent attention.


class KVRange(NamedTuple):
    """A query sees the positions `start <= p < stop` of its row. Padding has a `stop` of 0, and its result is 0.

    Position p is in the page `table[p // C % P]`, so a table shorter than its sequence is a ring.
    """

    table_BP: Array
    start_BS: Array
    stop_BS: Array

    def pages(self, numbers_BN: Array) -> Array:
        return jnp.take_along_axis(self.table_BP, numbers_BN % self.table_BP.shape[1], axis=1, mode="clip")


def spanned(start: Array, stop: Array, size: int) -> tuple[Array, Array]:
    """The first page that the queries along the last dimension meet, and how many they do."""
    end = -(-stop.max(axis=-1) // size)
    first = jnp.minimum(jnp.where(stop > 0, start, 2**30).min(axis=-1) // size, end)
    return first, end - first


def widened(x: Array, channels: int) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, channels - x.shape[-1])])


def written(pages_NGCK: Array, new_BSGK: Array, reach: KVRange) -> Array:
    """Puts each token at the last position that it sees. Pages stay finite, since other sequences get them next."""
    (count, groups, size, channels), place_BS = pages_NGCK.shape, reach.stop_BS - 1
    page_BS = jnp.where(place_BS < 0, count, reach.pages(place_BS // size))
    # As whole rows of a matrix: for any other scatter, XLA transposes the cache.
    row_BSG = (page_BS[..., None] * groups + jnp.arange(groups)) * size + (place_BS % size)[..., None]
    rows = pages_NGCK.reshape(-1, channels).at[row_BSG.ravel()]
    new_TK = widened(jnp.nan_to_num(new_BSGK), channels).reshape(-1, channels)
    return rows.set(new_TK, mode="drop").reshape(pages_NGCK.shape)
