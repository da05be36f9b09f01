"""Flash attention's backward kernel for dq on Hopper, written in Pallas (Mosaic GPU).

`hopper_keys.py` has the kernel for dk and dv, and `hopper.py` in this folder calls this one unless that kernel
computes dq as well.

With do the output's gradient, lse the forward pass's log-sum-exp, and delta = rowsum(out * do) - dlse, where dlse is
the gradient of lse:

    p  = exp(scale * q @ k.T - lse), and 0 outside the mask
    dp = do @ v.T
    ds = p * (dp - delta)
    dq = scale * ds @ k

The kernel takes the exponential in base 2, so it multiplies the scores by log2(e), and gets lse in base 2.
`Scoring` adds any soft-cap.

A thread block keeps one tile of q and do in shared memory (the held tile), and loops over the tiles of k and v that it
sees (the streamed tiles). One producer warpgroup loads by TMA. Each consumer warpgroup sums dq for 64 queries in its
registers, so nothing is added atomically.

Array names end in their dimensions: T tokens of the flattened batch, H query heads, G key/value heads, K key size,
V value size, R a consumer's queries (ROWS = 64), C a streamed tile's keys.

Shared parts, from kernels/hopper.py:
    Ring: a TMA pipeline of shared-memory stages, like CUTLASS's PipelineTmaAsync. The producer calls `fill`, and each
        consumer `wait` and then `release`. Their first argument counts the earlier fills, and so selects the stage.
    accumulate, Accumulator: float32 registers that start as zeros of a shape, or as a value. `add(a, b)` issues an
        asynchronous wgmma, and `read(leave_in_flight=n)` first waits for all but the n latest, like warpgroup_wait<n>.
    product(chip, a, b, start): start + a @ b, as a wgmma that is waited for.
    store(value, staging, target): an asynchronous TMA store, through the shared-memory buffer `staging`.
        `finish_stores` waits until that buffer may be written again.
    load_rows, by_row: load a vector that has one value for each row of a tile, and broadcast it over the tile.
    Ref: a pointer to global or shared memory. Chip: the GPU's SM count and tuned sizes, or the CPU interpreter.
From tiles.py and hopper_tiles.py:
    Tiling: the tokens in a held tile (`held`) and in a streamed tile (`streamed`), and the stages of their rings.
    TileRange: the `steps` streamed tiles, from `first` on, that a held tile needs. `masked` sets the entries
        outside the held tokens' intervals of visible positions to `fill`.
    Saved: what the backward pass reads, which is q, k, v, do, lse (in base 2) and delta.
From hopper_schedule.py:
    TileSchedule, WorkTable: the persistent tile scheduler, and its table of each block's held tiles and of the mask.
        A callback gets the block's counts of finished held tiles (`tiles_done`) and streamed tiles (`steps_done`),
        which index the rings. It returns how many tiles it has streamed.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from mxla.kernels import hopper
from mxla.kernels.attention.hopper_schedule import TileSchedule, WorkTable
from mxla.kernels.attention.hopper_tiles import Tiling, masked
from mxla.kernels.attention.mask import Intervals
from mxla.kernels.attention.tiles import Saved, Scoring, TileRange
from mxla.kernels.hopper import ROWS, Accumulator, Chip, Ref, Ring, by_row, tile_slice


@functools.partial(jax.jit, static_argnames=("scale", "softcap", "tiling", "chip"))
def query_gradients(
    saved: Saved, visible_keys: Intervals, *, scale: float, softcap: float | None = None, tiling: Tiling, chip: Chip
) -> Array:
    """Returns dq [T, H, K]. `visible_keys` has the interval of keys that each query sees.

    T must be a multiple of the streamed tile and of two held tiles, to which `flash.attention`
    pads it.
    """
    length, heads, key_size = saved.q_THK.shape
    _, groups, value_size = saved.v_TGV.shape
    dtype = saved.q_THK.dtype
    consumers = tiling.consumers
    scoring = Scoring(scale, softcap)
    schedule = TileSchedule(heads, length // tiling.held, chip)
    scores_shape = (ROWS, tiling.streamed)

    def attention_query_gradients(saved: Saved, work: WorkTable, dq: Ref, query_ring: Ring, kv_ring: Ring) -> None:
        def load(head: Array, tile: Array, key_tiles: TileRange, tiles_done: Array, steps_done: Array) -> Array:
            """The producer's work for one tile of queries: load it, then each tile of keys and values that it sees."""
            group = hopper.quotient(head, heads // groups)  # This query head's key/value head.
            rows = tile_slice(tile, tiling.held)
            query_ring.fill(tiles_done, saved.q_THK.at[rows, head], saved.do_THV.at[rows, head], *work.intervals(rows))

            @pl.loop(0, key_tiles.steps)
            def _(step: Array) -> None:
                columns = tile_slice(key_tiles.first + step, tiling.streamed)
                kv_ring.fill(steps_done + step, saved.k_TGK.at[columns, group], saved.v_TGV.at[columns, group])

            return key_tiles.steps

        def compute(
            warpgroup: Array, head: Array, tile: Array, key_tiles: TileRange, tiles_done: Array, steps_done: Array
        ) -> Array:
            """A consumer's work for its 64 rows of one tile of queries: sum ds @ k over the streamed tiles."""
            rows = tile_slice(tile * consumers + warpgroup, ROWS)
            lse_R, delta_R = (hopper.load_rows(x.at[head, rows]) for x in (saved.lse_HT, saved.delta_HT))
            # This consumer's rows of the held tile. `intervals` are the starts and stops of their visible keys.
            q_RK, do_RV, *intervals = (x.at[tile_slice(warpgroup, ROWS)] for x in query_ring.wait(tiles_done))

            def next_step(step: Array, dq_RK: Array) -> Array:
                k_CK, v_CV = kv_ring.wait(steps_done + step)

                def score_gradients(s: Accumulator, dp: Accumulator) -> Array:
                    """Returns ds for this tile of keys."""
                    held: Any = q_RK, do_RV
                    if consumers == 1:  # These heads are so wide that the tiles' addresses would spill registers.
                        held = query_ring.tiles(tiles_done)
                        held = [x.at[tile_slice(hopper.unhoisted(warpgroup, steps_done + step), ROWS)] for x in held]
                    s.add(held[0], k_CK.transpose((1, 0)))
                    dp.add(held[1], v_CV.transpose((1, 0)))
                    s_RC = scoring.squashed(s.read(leave_in_flight=1))  # The matmul for dp runs on meanwhile.
                    p_RC = jnp.exp2(s_RC * scoring.factor - by_row(lse_R, s_RC))
                    p_RC = masked(key_tiles, scoring.through_cap(p_RC, s_RC), step, intervals, fill=0)
                    return (p_RC * (dp.read() - by_row(delta_R, p_RC))).astype(dtype)

                ds_RC = hopper.accumulate(chip, score_gradients, scores_shape, scores_shape)
                dq_RK = hopper.product(chip, ds_RC, k_CK, start=dq_RK)
                kv_ring.release(steps_done + step)
                return dq_RK

            dq_RK = lax.fori_loop(0, key_tiles.steps, next_step, hopper.zeros(columns=key_size))
            head, tile = work.reload(tiles_done, key_tiles.steps)
            rows = tile_slice(tile * consumers + warpgroup, ROWS)
            # q is no longer needed, so dq goes out through its shared memory.
            hopper.store(dq_RK * scale, staging=q_RK, target=dq.at[rows, head])
            hopper.finish_stores()
            query_ring.release(tiles_done)
            return key_tiles.steps

        work.run_specialized(consumers, (query_ring, kv_ring), load, compute)

    return hopper.launch(
        chip,
        attention_query_gradients,
        blocks=schedule.blocks,
        warpgroups=consumers + 1,
        out_type=jax.ShapeDtypeStruct(saved.q_THK.shape, dtype),
        scratch_types=(
            # query_ring: q, do and the intervals.
            tiling.held_ring(dtype, key_size, value_size),
            # kv_ring: k and v.
            tiling.streamed_ring(dtype, key_size, value_size),
        ),
    )(saved, schedule.table(visible_keys, tiling))
