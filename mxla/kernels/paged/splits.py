"""Flash-Decoding (Dao et al., 2023) around any GPU generation's kernel: cuts the work into splits, and merges them.

The queries of all heads that share a key/value head are the rows of one tile, so a page is read once for all of them.
A kernel's thread block takes one tile and one *split*, which is a part of the pages that the tile sees. `Pages` is the
KV cache. `KVRange` has each sequence's page table, and the positions start <= p < stop that each query sees.

Array names end in their dimensions: B batch, S new tokens, H query heads, G key/value heads, Q query heads that share
one, R the S x Q rows of queries (or one tile's), T tiles of rows, N splits, K key size and V value size.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from mxla.kernels.attention.tiles import LOG2_E
from mxla.kernels.hopper import Chip
from mxla.kernels.paged.pages import PAGE, KVRange, Pages, pad_channels, page_span

CHANNELS = 64  # The cache's channels are a multiple of this, to which `PagedShape.empty` pads them.
_MOST_SPLITS = 32

# Takes the queries [B, G, R, K], the cache, a `KVRange` whose starts and stops are [B, T, R], and the splits' edges
# [B, T, N + 1] in pages. Returns each split's output [N, B, G, R, padded V] and base-2 log-sum-exp [N, B, G, R].
type SplitKernel = Callable[[Array, Pages, KVRange, Array], tuple[Array, Array]]


def split_count(tiles: int, most_pages: int, chip: Chip) -> int:
    """Returns into how many splits to cut each tile's pages. The GPU is full with two blocks on each SM."""
    return min(max(2 * chip.multiprocessors // tiles, 1), most_pages, _MOST_SPLITS)


def attend_in_splits(
    kernel: SplitKernel,
    q_BSHK: Array,
    pages: Pages,
    kv_range: KVRange,
    value_size: int,
    *,
    tile: int,
    chip: Chip,
    sinks_H: Array | None = None,
) -> Array:
    """Returns the output [B, S, H, V] of a kernel whose tiles have `tile` rows. `chip` has the GPU's number of SMs.

    A small batch splits each sequence's pages among blocks, to fill the GPU. A sink is merged like one more split.
    """
    batch, length, heads, _ = q_BSHK.shape
    _, groups, page_size, channels = pages.keys_NGCK.shape
    assert page_size == PAGE, "the kernels would read past a smaller page"
    rows = length * heads // groups
    tiles = pl.cdiv(rows, tile)
    q_BGRK = q_BSHK.reshape(batch, length, groups, heads // groups, -1).swapaxes(1, 2).reshape(batch, groups, rows, -1)
    q_BGRK = jnp.pad(pad_channels(q_BGRK, channels), [(0, 0), (0, 0), (0, tiles * tile - rows), (0, 0)])
    # `pad_channels` pads the last dimension, here the rows. A padding row gets a stop of 0, and so sees no key.
    start_BTR, stop_BTR = (
        pad_channels(x.repeat(heads // groups, axis=1), tiles * tile).reshape(batch, tiles, tile)
        for x in (kv_range.start_BS, kv_range.stop_BS)
    )
    splits = split_count(batch * groups * tiles, kv_range.table_BP.shape[1], chip)
    # Each tile's queries see `count` pages from `first` on, which are divided evenly among the splits.
    first_BT, count_BT = page_span(start_BTR, stop_BTR, PAGE)
    edges_BTN = first_BT[..., None] + count_BT[..., None] * jnp.arange(splits + 1) // splits
    o_NBGRV, lse_NBGR = kernel(q_BGRK, pages, KVRange(kv_range.table_BP, start_BTR, stop_BTR), edges_BTN)
    o_NBGRV = o_NBGRV[..., :rows, :value_size]
    if sinks_H is not None:
        lse_NBGR = lse_NBGR[..., :rows] / LOG2_E
        sinks_GR = jnp.tile(sinks_H.reshape(groups, -1), length)
        total_BGR = jnp.logaddexp(jax.nn.logsumexp(lse_NBGR, axis=0), sinks_GR)
        o_NBGRV = o_NBGRV * jnp.exp(lse_NBGR - total_BGR)[..., None]
    elif splits > 1:
        o_NBGRV = o_NBGRV * jax.nn.softmax(lse_NBGR[..., :rows, None] / LOG2_E, axis=0)
    o_BGSQV = o_NBGRV.sum(axis=0).astype(q_BSHK.dtype).reshape(batch, groups, length, -1, value_size)
    return o_BGSQV.swapaxes(1, 2).reshape(batch, length, heads, value_size)
