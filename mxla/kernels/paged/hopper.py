"""Paged attention for Hopper, after Flash-Decoding (Dao et al., 2023).

The queries of a group's heads are the rows of one tile, so a page is read once for all of them. A block takes one tile
and one split of its pages, and loads for itself: decoding waits for memory, so two small blocks on an SM do better than
one with a loading warpgroup. XLA then merges the splits.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxla.kernels import hopper
from mxla.kernels.attention.hopper_tiles import LOG2_E
from mxla.kernels.hopper import ROWS, Chip, Ref, Ring, by_row
from mxla.kernels.paged.pages import PAGE, KVRange, Pages, pad_channels, page_span

CHANNELS = 64  # The cache's channels are a multiple of this.
WIDEST = 256  # Value channels that one warpgroup accumulates. Two divide wider values, and both compute the scores.
_NO_MAX = -1e30  # The running maximum before any key. Finite, so that a masked row gives exp2(-inf) and not NaN.
_MOST_SPLITS = 32


def attention(q_BSHK: Array, pages: Pages, kv_range: KVRange, scale: float, value_size: int, *, chip: Chip) -> Array:
    """Returns the output [B, S, H, V]. A small batch splits each row's pages among blocks, to fill the GPU."""
    batch, length, heads, _ = q_BSHK.shape
    _, groups, _, channels = pages.keys_NGCK.shape
    rows = length * heads // groups
    tiles = pl.cdiv(rows, ROWS)
    q_BGRK = q_BSHK.reshape(batch, length, groups, heads // groups, -1).swapaxes(1, 2).reshape(batch, groups, rows, -1)
    q_BGRK = jnp.pad(pad_channels(q_BGRK, channels), [(0, 0), (0, 0), (0, tiles * ROWS - rows), (0, 0)])
    start_BTR, stop_BTR = (
        pad_channels(x.repeat(heads // groups, axis=1), tiles * ROWS).reshape(batch, tiles, ROWS)
        for x in (kv_range.start_BS, kv_range.stop_BS)
    )
    splits_to_fill_gpu = max(2 * chip.multiprocessors // (batch * groups * tiles), 1)
    splits = min(splits_to_fill_gpu, kv_range.table_BP.shape[1], _MOST_SPLITS)
    first_BT, count_BT = page_span(start_BTR, stop_BTR, PAGE)
    edges_BTN = first_BT[..., None] + count_BT[..., None] * jnp.arange(splits + 1) // splits
    width_multiple = CHANNELS * pl.cdiv(value_size, WIDEST)  # Each warpgroup gets whole blocks of value channels.
    width = pl.cdiv(value_size, width_multiple) * width_multiple
    o_NBGRV, lse_NBGR = hopper.call(
        shared_out,
        chip,
        q_BGRK,
        pages,
        KVRange(kv_range.table_BP, start_BTR, stop_BTR),
        edges_BTN,
        scale=scale,
        width=width,
    )
    o_NBGRV = o_NBGRV[..., :rows, :value_size]
    if splits > 1:
        o_NBGRV = o_NBGRV * jax.nn.softmax(lse_NBGR[..., :rows, None] / LOG2_E, axis=0)
    o_BGSQV = o_NBGRV.sum(axis=0).astype(q_BSHK.dtype).reshape(batch, groups, length, -1, value_size)
    return o_BGSQV.swapaxes(1, 2).reshape(batch, length, heads, value_size)


@functools.partial(jax.jit, static_argnames=("scale", "width", "chip"))
def shared_out(
    q_BGRK: Array, pages: Pages, kv_range: KVRange, edges_BTN: Array, *, scale: float, width: int, chip: Chip
) -> tuple[Array, Array]:
    """Returns each split's output [N, B, G, R, width] and base-2 log-sum-exp [N, B, G, R].

    Split n of a tile of queries has the pages from `edges[n]` to `edges[n + 1]`. `width` is the padded value size.
    """
    batch, groups, rows, channels = q_BGRK.shape
    dtype = q_BGRK.dtype
    tiles = rows // ROWS
    splits = edges_BTN.shape[2] - 1
    columns = kv_range.table_BP.shape[1]
    caches = [x for x in pages if x is not None]
    consumers = pl.cdiv(width, WIDEST)
    sizes = [x.shape[3] for x in caches]
    tuned_name = f"paged_attention/{'x'.join(map(str, sizes))}"
    stages = chip.tuned(tuned_name, stages=2 if sum(sizes) > 128 else 4)["stages"]

    def paged_attention(
        q: Ref, caches: list[Ref], kv_range: KVRange, edges: Ref, out: Ref, lse: Ref, queries: Ring, streamed: Ring
    ) -> None:
        rest, group = hopper.divide(lax.axis_index("block"), groups)
        rest, split = hopper.divide(rest, splits)
        row, tile = hopper.divide(rest, tiles)
        warpgroup = lax.axis_index("warpgroup")
        tile_rows = hopper.span(tile, ROWS)
        first = edges[row, tile, split]
        steps = edges[row, tile, split + 1] - first
        value_columns = hopper.span(warpgroup, width // consumers)

        def load(step: Array) -> None:
            @pl.when((step < steps) & (warpgroup == 0))
            def _() -> None:
                page = kv_range.table_BP[row, hopper.remainder(first + step, columns)]
                streamed.fill(step, *(cache.at[page, group] for cache in caches))

        queries.open()
        streamed.open()
        pl.when(warpgroup == 0)(lambda: queries.fill(jnp.int32(0), q.at[row, group, tile_rows]))
        pl.loop(0, stages)(load)
        start_R, stop_R = (hopper.load_rows(x.at[row, tile]) for x in (kv_range.start_BS, kv_range.stop_BS))
        (held,) = queries.wait(jnp.int32(0))

        def advance(step: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            """Adds one page to the online softmax, and starts to load the page that takes its slot."""
            o_RV, old_max_R, sum_R = carry
            page = streamed.wait(step)
            q_RK = held.at[hopper.span(hopper.unhoisted(jnp.int32(0), step), ROWS)]
            s_RC = hopper.product(chip, q_RK, page[0].transpose((1, 0))) * (scale * LOG2_E)
            position_RC = plgpu.broadcasted_iota(jnp.int32, s_RC.shape, 1, layout=plgpu.Layout.WGMMA)
            offset = (first + step) * PAGE
            seen_RC = (by_row(start_R - offset, s_RC) <= position_RC) & (position_RC < by_row(stop_R - offset, s_RC))
            s_RC = jnp.where(seen_RC, s_RC, -jnp.inf)
            max_R = jnp.maximum(old_max_R, s_RC.max(axis=1))
            p_RC = jnp.exp2(s_RC - by_row(max_R, s_RC))
            rescale_R = jnp.exp2(old_max_R - max_R)
            v_CV = page[-1] if page[-1].shape[1] == value_columns.size else page[-1].at[:, value_columns]
            o_RV = hopper.product(chip, p_RC.astype(dtype), v_CV, o_RV * by_row(rescale_R, o_RV))
            streamed.release(step)
            load(step + stages)
            return o_RV, max_R, sum_R * rescale_R + p_RC.sum(axis=1)

        max_R = plgpu.layout_cast(jnp.full(ROWS, _NO_MAX, jnp.float32), plgpu.Layout.WGMMA.reduce(1))
        sum_R = plgpu.layout_cast(jnp.full(ROWS, 0, jnp.float32), plgpu.Layout.WGMMA.reduce(1))
        o_RV, max_R, sum_R = lax.fori_loop(0, steps, advance, (hopper.zeros(width // consumers), max_R, sum_R))
        sum_R = jnp.maximum(sum_R, 1e-30)  # A padding row sees no key.
        # Straight from the registers, since a latent's tiles leave no shared memory to stage it in.
        out[split, row, group, tile_rows, value_columns] = o_RV * by_row(1 / sum_R, o_RV)
        queries.release(jnp.int32(0))

        @pl.when(warpgroup == 0)
        def _() -> None:
            lse[split, row, group, tile_rows] = max_R + jnp.log(sum_R) * LOG2_E
            queries.close()
            streamed.close()

    return hopper.launch(
        chip,
        paged_attention,
        blocks=batch * tiles * splits * groups,
        warpgroups=consumers,
        out_type=(
            jax.ShapeDtypeStruct((splits, batch, groups, rows, width), jnp.float32),
            jax.ShapeDtypeStruct((splits, batch, groups, rows), jnp.float32),
        ),
        scratch_types=(
            Ring.of(((ROWS, channels), dtype), stages=1, consumers=consumers),
            Ring.of(*(((PAGE, x.shape[3]), dtype) for x in caches), stages=stages, consumers=consumers),
        ),
    )(q_BGRK, caches, kv_range, edges_BTN)
