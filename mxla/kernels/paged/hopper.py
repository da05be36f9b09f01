"""Paged attention for Hopper, after Flash-Decoding (Dao et al., 2023).

The queries of a group's heads are the rows of one tile, so a page is read once for all of them. A block takes one tile
and a share of its pages, and loads for itself: decoding waits for memory, so two small blocks on an SM do better than
one with a loading warpgroup. XLA then merges the shares.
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
from mxla.kernels.paged.pages import PAGE, KVRange, Pages, spanned, widened

CHANNELS = 64  # The cache's are a multiple of this.
WIDEST = 256  # Values that one warpgroup accumulates. Two share wider ones, and both compute the scores.
_NO_PEAK = -1e30
_MOST_SHARES = 32


def attention(q_BSHK: Array, pages: Pages, reach: KVRange, scale: float, value_size: int, *, chip: Chip) -> Array:
    (batch, length, heads, _), (_, groups, _, channels) = q_BSHK.shape, pages.keys_NGCK.shape
    rows = length * heads // groups
    tiles = pl.cdiv(rows, ROWS)
    q_BGRK = q_BSHK.reshape(batch, length, groups, heads // groups, -1).swapaxes(1, 2).reshape(batch, groups, rows, -1)
    q_BGRK = jnp.pad(widened(q_BGRK, channels), [(0, 0), (0, 0), (0, tiles * ROWS - rows), (0, 0)])
    start_BTR, stop_BTR = (
        widened(x.repeat(heads // groups, axis=1), tiles * ROWS).reshape(batch, tiles, ROWS) for x in reach[1:]
    )
    shares = min(max(2 * chip.multiprocessors // (batch * groups * tiles), 1), reach.table_BP.shape[1], _MOST_SHARES)
    first_BT, count_BT = spanned(start_BTR, stop_BTR, PAGE)
    edges_BTN = first_BT[..., None] + count_BT[..., None] * jnp.arange(shares + 1) // shares
    width = pl.cdiv(value_size, step := CHANNELS * pl.cdiv(value_size, WIDEST)) * step
    o_NBGRV, lse_NBGR = hopper.call(
        shared_out,
        chip,
        q_BGRK,
        pages,
        KVRange(reach.table_BP, start_BTR, stop_BTR),
        edges_BTN,
        scale=scale,
        width=width,
    )
    o_NBGRV = o_NBGRV[..., :rows, :value_size]
    if shares > 1:
        o_NBGRV = o_NBGRV * jax.nn.softmax(lse_NBGR[..., :rows, None] / LOG2_E, axis=0)
    o_BGSQV = o_NBGRV.sum(axis=0).astype(q_BSHK.dtype).reshape(batch, groups, length, -1, value_size)
    return o_BGSQV.swapaxes(1, 2).reshape(batch, length, heads, value_size)


@functools.partial(jax.jit, static_argnames=("scale", "width", "chip"))
def shared_out(
    q_BGRK: Array, pages: Pages, reach: KVRange, edges_BTN: Array, *, scale: float, width: int, chip: Chip
) -> tuple[Array, Array]:
    """Each share's output and base-2 log-sum-exp. Share n of a tile has the pages from `edges[n]` to `edges[n + 1]`."""
    (batch, groups, rows, channels), dtype = q_BGRK.shape, q_BGRK.dtype
    tiles, shares, columns = rows // ROWS, edges_BTN.shape[2] - 1, reach.table_BP.shape[1]
    caches, consumers = [x for x in pages if x is not None], pl.cdiv(width, WIDEST)
    sizes = [x.shape[3] for x in caches]
    stages = chip.tuned(f"paged_attention/{'x'.join(map(str, sizes))}", stages=2 if sum(sizes) > 128 else 4)["stages"]

    def paged_attention(
        q: Ref, caches: list[Ref], reach: KVRange, edges: Ref, out: Ref, lse: Ref, queries: Ring, streamed: Ring
    ) -> None:
        rest, group = hopper.divide(lax.axis_index("block"), groups)
        rest, share = hopper.divide(rest, shares)
        row, tile = hopper.divide(rest, tiles)
        warpgroup, own = lax.axis_index("warpgroup"), hopper.span(tile, ROWS)
        first = edges[row, tile, share]
        steps, values = edges[row, tile, share + 1] - first, hopper.span(warpgroup, width // consumers)

        def load(step: Array) -> None:
            @pl.when((step < steps) & (warpgroup == 0))
            def _() -> None:
                page = reach.table_BP[row, hopper.remainder(first + step, columns)]
                streamed.fill(step, *(cache.at[page, group] for cache in caches))

        queries.open()
        streamed.open()
        pl.when(warpgroup == 0)(lambda: queries.fill(jnp.int32(0), q.at[row, group, own]))
        pl.loop(0, stages)(load)
        start_R, stop_R = (hopper.load_rows(x.at[row, tile]) for x in reach[1:])
        (held,) = queries.wait(jnp.int32(0))

        def advance(step: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            o_RV, old_R, total_R = carry
            page = streamed.wait(step)
            q_RK = held.at[hopper.span(hopper.unhoisted(jnp.int32(0), step), ROWS)]
            s_RC = hopper.product(chip, q_RK, page[0].transpose((1, 0))) * (scale * LOG2_E)
            place_RC = plgpu.broadcasted_iota(jnp.int32, s_RC.shape, 1, layout=plgpu.Layout.WGMMA)
            offset = (first + step) * PAGE
            seen_RC = (by_row(start_R - offset, s_RC) <= place_RC) & (place_RC < by_row(stop_R - offset, s_RC))
            s_RC = jnp.where(seen_RC, s_RC, -jnp.inf)
            peak_R = jnp.maximum(old_R, s_RC.max(axis=1))
            p_RC, decay_R = jnp.exp2(s_RC - by_row(peak_R, s_RC)), jnp.exp2(old_R - peak_R)
            v_CV = page[-1] if page[-1].shape[1] == values.size else page[-1].at[:, values]
            o_RV = hopper.product(chip, p_RC.astype(dtype), v_CV, o_RV * by_row(decay_R, o_RV))
            streamed.release(step)
            load(step + stages)
            return o_RV, peak_R, total_R * decay_R + p_RC.sum(axis=1)

        peak_R, total_R = (
            plgpu.layout_cast(jnp.full(ROWS, x, jnp.float32), plgpu.Layout.WGMMA.reduce(1)) for x in (_NO_PEAK, 0)
        )
        o_RV, peak_R, total_R = lax.fori_loop(0, steps, advance, (hopper.zeros(width // consumers), peak_R, total_R))
        total_R = jnp.maximum(total_R, 1e-30)  # Of a row that met no key.
        # Straight from the registers, since a latent's tiles leave no shared memory to stage it in.
        out[share, row, group, own, values] = o_RV * by_row(1 / total_R, o_RV)
        queries.release(jnp.int32(0))

        @pl.when(warpgroup == 0)
        def _() -> None:
            lse[share, row, group, own] = peak_R + jnp.log(total_R) * LOG2_E
            queries.close()
            streamed.close()

    return hopper.launch(
        chip,
        paged_attention,
        blocks=batch * tiles * shares * groups,
        warpgroups=consumers,
        out_type=(
            jax.ShapeDtypeStruct((shares, batch, groups, rows, width), jnp.float32),
            jax.ShapeDtypeStruct((shares, batch, groups, rows), jnp.float32),
        ),
        scratch_types=(
            Ring.of(((ROWS, channels), dtype), stages=1, consumers=consumers),
            Ring.of(*(((PAGE, x.shape[3]), dtype) for x in caches), stages=stages, consumers=consumers),
        ),
    )(q_BGRK, caches, reach, edges_BTN)
