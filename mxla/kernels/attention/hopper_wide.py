"""Flash attention's backward kernel for dk and dv on Hopper, for heads of 256 channels.

It computes what `hopper_keys.py` does, which has the formulas, the names and the shared parts. A warpgroup's registers
hold only one sum of 64 keys by 256 channels. So both consumers take the same 64 keys: the first sums dv, and the second
dk. Each computes the scores for itself, which makes five matmuls of four.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxla.kernels import hopper
from mxla.kernels.attention.hopper_keys import Streaming, split_schedule
from mxla.kernels.attention.hopper_schedule import WorkTable
from mxla.kernels.attention.hopper_tiles import Tiling, masked
from mxla.kernels.attention.mask import Intervals
from mxla.kernels.attention.tiles import Saved, Scoring, TileRange
from mxla.kernels.hopper import ROWS, Accumulator, Chip, Ref, Ring, tile_slice

_CONSUMERS = 2
_STAGED = 64  # The channels of a result that go out at once.


@functools.partial(jax.jit, static_argnames=("scale", "softcap", "tiling", "chip"))
def wide_key_gradients(
    saved: Saved, visible_queries: Intervals, *, scale: float, softcap: float | None = None, tiling: Tiling, chip: Chip
) -> tuple[Array, Array]:
    """Returns dk and dv [T, G, K]. Keys and values have the same size, and `tiling` has held tiles of 64 keys."""
    length, heads, size = saved.q_THK.shape
    groups = saved.k_TGK.shape[1]
    dtype = saved.q_THK.dtype
    scoring = Scoring(scale, softcap)
    schedule = split_schedule(heads, groups, length // ROWS, chip)
    scores_shape = (ROWS, tiling.streamed)

    def attention_key_gradients(
        saved: Saved, work: WorkTable, dk: Ref, dv: Ref, kv_ring: Ring, query_ring: Ring, staging: Ref
    ) -> None:
        streaming = Streaming(saved, work, kv_ring, query_ring, tiling, splits=schedule.heads)

        def compute(
            for_keys: bool, split: Array, tile: Array, query_tiles: TileRange, tiles_done: Array, steps_done: Array
        ) -> Array:
            """A consumer's work for one tile of keys: sum dk, or else dv, over the streamed tiles."""
            steps = query_tiles.steps * streaming.heads_per_split
            kv_ring.wait(tiles_done)

            def next_step(index: Array, total_RK: Array) -> Array:
                q_CK, do_CV, lse_C, delta_C = query_ring.wait(steps_done + index)
                rows = tile_slice(hopper.unhoisted(jnp.int32(0), index), ROWS)
                k_RK, v_RV, *intervals = (x.at[rows] for x in kv_ring.tiles(tiles_done))
                tile_in_range, _ = streaming.position(split, index, query_tiles, tiles_done)

                def weights(s: Accumulator, dp: Accumulator | None = None) -> Array:
                    """Returns ds or, without an accumulator for dp, p."""
                    s.add(k_RK, q_CK.transpose((1, 0)))
                    if dp is not None:
                        dp.add(v_RV, do_CV.transpose((1, 0)))
                    s_RC = scoring.squashed(s.read(leave_in_flight=int(for_keys)))
                    p_RC = jnp.exp2(s_RC * scoring.factor - hopper.by_column(lse_C, s_RC))
                    if dp is None:
                        return masked(query_tiles, p_RC, tile_in_range, intervals, fill=0).astype(dtype)
                    p_RC = masked(query_tiles, scoring.through_cap(p_RC, s_RC), tile_in_range, intervals, fill=0)
                    return (p_RC * (dp.read() - hopper.by_column(delta_C, p_RC))).astype(dtype)

                weights_RC = hopper.accumulate(chip, weights, *[scores_shape] * (1 + for_keys))
                total_RK = hopper.product(chip, weights_RC, q_CK if for_keys else do_CV, start=total_RK)
                plgpu.commit_smem()  # Orders the reads of the vectors before their refill.
                query_ring.release(steps_done + index)
                return total_RK

            total_RK = lax.fori_loop(0, steps, next_step, hopper.zeros(columns=size))
            kv_ring.release(tiles_done)
            split, tile = work.reload(tiles_done, steps)
            result, factor = (dk, scale) if for_keys else (dv, 1)
            for start in range(0, size, _STAGED):
                target = result.at[tile_slice(tile, ROWS), split, pl.ds(start, _STAGED)]
                hopper.store(total_RK[:, start : start + _STAGED] * factor, staging.at[int(for_keys)], target)
            return steps

        def consume(warpgroup: Array) -> None:
            for_keys, for_values = (functools.partial(work.run, functools.partial(compute, x)) for x in (True, False))
            lax.cond(warpgroup == 1, for_keys, for_values)

        hopper.specialize(_CONSUMERS, (kv_ring, query_ring), lambda: work.run(streaming.load), consume)

    partial_sums = hopper.launch(
        chip,
        attention_key_gradients,
        blocks=schedule.blocks,
        warpgroups=_CONSUMERS + 1,
        out_type=(jax.ShapeDtypeStruct((length, schedule.heads, size), dtype),) * 2,
        scratch_types=(
            tiling.held_ring(dtype, size, size, readers=_CONSUMERS),
            tiling.streamed_ring(dtype, size, size, vectors=2, readers=_CONSUMERS),
            plgpu.SMEM((_CONSUMERS, ROWS, _STAGED), dtype),
        ),
    )(saved, schedule.table(visible_queries, tiling))
    dk_TGK, dv_TGV = (x.reshape(length, groups, -1, size).sum(axis=2) for x in partial_sums)
    return dk_TGK, dv_TGV
