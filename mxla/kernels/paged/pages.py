"""The layout of the paged KV cache, which all backends share.

As in vLLM's PagedAttention, the cache is a pool of pages (blocks). Each row of the batch is a sequence, whose page
table (block table) maps its logical pages to physical ones. The attention layer writes to the cache with
`write_tokens`, and the backends of paged attention read it.

Array names end in their dimensions: B batch, S new tokens, T = B x S x G, N pages, C a page's tokens, P the columns of
a row's page table, G key/value heads, K key size and V value size.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

PAGE = 64  # The tokens in a page, for which the Pallas kernels are built.


class Pages(NamedTuple):
    """One layer's KV cache.

    The pages may have more channels than the model, which are then zero. What is not yet written must be finite.
    """

    keys_NGCK: Array
    values_NGCV: Array | None = None  # With None, the keys' first channels are the values, as in latent attention.


class KVRange(NamedTuple):
    """Each row's page table, and the cached positions `start <= p < stop` that each of its queries sees.

    Position p is in the page `table[p // C % P]`, so a table shorter than its sequence is a ring. Padding has a `stop`
    of 0, and its result is 0.
    """

    table_BP: Array
    start_BS: Array
    stop_BS: Array

    def pages(self, numbers_BN: Array) -> Array:
        """Looks up each row's logical page numbers in its table, and returns the physical pages."""
        return jnp.take_along_axis(self.table_BP, numbers_BN % self.table_BP.shape[1], axis=1, mode="clip")


def page_span(start: Array, stop: Array, size: int) -> tuple[Array, Array]:
    """Returns the first logical page that the queries along the last dimension see, and how many pages they see.

    `start` and `stop` are as in `KVRange`, and `size` is the tokens in a page.
    """
    end = -(-stop.max(axis=-1) // size)
    # A padding query's start becomes larger than any position, so that the minimum ignores it.
    first = jnp.minimum(jnp.where(stop > 0, start, 2**30).min(axis=-1) // size, end)
    return first, end - first


def pad_channels(x: Array, channels: int) -> Array:
    """Pads the last dimension with zeros to so many channels."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, channels - x.shape[-1])])


def write_tokens(pages_NGCK: Array, new_BSGK: Array, kv_range: KVRange) -> Array:
    """Returns the pages with each new token's key or value written at its own position, which is `stop - 1`.

    Padding is dropped. NaN is stored as 0 and infinity as the largest finite value, since other sequences get these
    pages next and mask what is left in them by multiplying it by zero.
    """
    count, groups, size, channels = pages_NGCK.shape
    position_BS = kv_range.stop_BS - 1
    # Padding gets a page past the last, which `mode="drop"` does not write.
    page_BS = jnp.where(position_BS < 0, count, kv_range.pages(position_BS // size))
    # The cache is written as whole rows of an [N x G x C, K] matrix. For any other scatter, XLA would transpose it.
    row_BSG = (page_BS[..., None] * groups + jnp.arange(groups)) * size + (position_BS % size)[..., None]
    rows = pages_NGCK.reshape(-1, channels).at[row_BSG.ravel()]
    new_TK = pad_channels(jnp.nan_to_num(new_BSGK), channels).reshape(-1, channels)
    return rows.set(new_TK, mode="drop").reshape(pages_NGCK.shape)
