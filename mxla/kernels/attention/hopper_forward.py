"""Flash attention's forward kernel for Hopper, after FlashAttention-3 (Shah et al., 2024).

It computes out = softmax(scale * q @ k.T) @ v by an online softmax in base 2. For each tile of keys:

    s       = scale * log2(e) * q @ k.T, and -inf outside the mask
    new_max = max(max, rowmax(s))
    p       = exp2(s - new_max)
    sum     = sum * exp2(max - new_max) + rowsum(p)
    o       = o * exp2(max - new_max) + p @ v

At the end, out = o / sum, and the log-sum-exp is lse = max + log2(sum). `Scoring` adds any soft-cap to s, and
`finish` any sink to the sum.

A thread block keeps one tile of q in shared memory (the held tile), and loops over the tiles of k and v that it sees
(the streamed tiles). One producer warpgroup loads by TMA. The consumer warpgroups take turns on the tensor cores
(ping-pong scheduling), and each works on a tile's softmax while its product with the previous tile's values is still in
flight.

Array names end in their dimensions: T tokens of the flattened batch, H query heads, G key/value heads, K key size,
V value size, R a consumer's queries (ROWS = 64), C a streamed tile's keys.

Shared parts, from kernels/hopper.py:
    Ring: a TMA pipeline of shared-memory stages, like CUTLASS's PipelineTmaAsync. The producer calls `fill`, and each
        consumer `wait` and then `release`. Their first argument counts the earlier fills, and so selects the stage.
    accumulate, Accumulator: float32 registers that start as zeros of a shape, or as a value. `add(a, b)` issues an
        asynchronous wgmma, and `read(leave_in_flight=n)` first waits for all but the n latest, like warpgroup_wait<n>.
    product(chip, a, b, start): start + a @ b, as a wgmma that is waited for.
    store(value, staging, target): an asynchronous TMA store, through the shared-memory buffer `staging`.
    by_row: broadcasts a vector that has one value for each row over a tile.
    Turns: the barriers by which the consumers take turns. Each calls `wait`, and `pass_on` when the next may go.
    Ref: a pointer to global or shared memory. Chip: the GPU's SM count and tuned sizes, or the CPU interpreter.
From tiles.py and hopper_tiles.py:
    Tiling: the tokens in a held tile (`held`) and in a streamed tile (`streamed`), and the stages of their rings.
    TileRange: the `steps` streamed tiles, from `first` on, that a held tile needs. `masked` sets the entries
        outside the held tokens' intervals of visible positions to `fill`.
From hopper_schedule.py:
    TileSchedule, WorkTable: the persistent tile scheduler, and its table of each block's held tiles and of the mask.
        A callback gets the block's counts of finished held tiles (`tiles_done`) and streamed tiles (`steps_done`),
        which index the rings. It returns how many tiles it has streamed.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxla.kernels import hopper
from mxla.kernels.attention.hopper_schedule import TileSchedule, WorkTable
from mxla.kernels.attention.hopper_tiles import Tiling, masked
from mxla.kernels.attention.mask import Intervals
from mxla.kernels.attention.tiles import NO_MAX, Scoring, TileRange, finish
from mxla.kernels.hopper import ROWS, Accumulator, Chip, Ref, Ring, Turns, by_row, tile_slice

_MOST_STAGED = 128  # Channels of the output. Beside the tiles of larger heads, shared memory has no room for more.


@functools.partial(jax.jit, static_argnames=("scale", "softcap", "tiling", "chip"))
def forward(
    q_THK: Array,
    k_TGK: Array,
    v_TGV: Array,
    visible: Intervals,
    sinks_H: Array | None = None,
    *,
    scale: float,
    softcap: float | None = None,
    tiling: Tiling,
    chip: Chip,
) -> tuple[Array, Array]:
    """Returns the output [T, H, V] and the log-sum-exp of the scores [H, T], in base 2.

    `visible` is the mask: for each query, the interval `start <= p < stop` of the key positions that it sees.

    T must be a multiple of the streamed tile and of two held tiles, to which `flash.attention`
    pads it. `scale` must be positive, since a row's maximum is taken before the scores are scaled.
    """
    length, heads, key_size = q_THK.shape
    _, groups, value_size = v_TGV.shape
    dtype = q_THK.dtype
    consumers = tiling.consumers
    scoring = Scoring(scale, softcap)
    staged = min(value_size, _MOST_STAGED)
    schedule = TileSchedule(heads, length // tiling.held, chip)

    def attention_forward(
        q: Ref, k: Ref, v: Ref, sinks: Ref | None, work: WorkTable, out: Ref, lse: Ref,
        query_ring: Ring, key_ring: Ring, value_ring: Ring, staging: Ref, turns: Turns,
    ) -> None:  # fmt: skip
        def load(head: Array, tile: Array, key_tiles: TileRange, tiles_done: Array, steps_done: Array) -> Array:
            """The producer's work for one tile of queries: load it, then each tile of keys and values that it sees."""
            group = hopper.quotient(head, heads // groups)
            rows = tile_slice(tile, tiling.held)
            query_ring.fill(tiles_done, q.at[rows, head], *work.intervals(rows))

            def fill(ring: Ring, source: Ref, step: Array) -> None:
                ring.fill(steps_done + step, source.at[tile_slice(key_tiles.first + step, tiling.streamed), group])

            # The keys go a step ahead, as they are used. Otherwise they would wait for a slot of values to come free.
            fill(key_ring, k, jnp.int32(0))

            @pl.loop(1, key_tiles.steps)
            def _(step: Array) -> None:
                fill(key_ring, k, step)
                fill(value_ring, v, step - 1)

            fill(value_ring, v, key_tiles.steps - 1)
            return key_tiles.steps

        def compute(
            warpgroup: Array, head: Array, tile: Array, key_tiles: TileRange, tiles_done: Array, steps_done: Array
        ) -> Array:
            """A consumer's work for its 64 rows of one tile of queries: an online softmax over the streamed tiles."""
            rows = tile_slice(tile * consumers + warpgroup, ROWS)
            # This consumer's rows of the held tile. `intervals` are the starts and stops of their visible keys.
            q_RK, *intervals = (x.at[tile_slice(warpgroup, ROWS)] for x in query_ring.wait(tiles_done))

            def start_scores(scores: Accumulator, step: Array) -> None:
                """Waits for this warpgroup's turn on the tensor cores, then starts q @ k."""
                (k_CK,) = key_ring.tiles(steps_done + step)
                turns.wait(warpgroup)
                scores.add(q_RK, k_CK.transpose((1, 0)))

            def await_keys(step: Array) -> None:
                """Waits for this step's tile of keys, unless the step lies past the last one."""

                @pl.when(step < key_tiles.steps)
                def _() -> None:
                    key_ring.wait(steps_done + step)

            def softmax(s_RC: Array, step: Array, max_R: Array) -> tuple[Array, Array]:
                """Returns the tile's unnormalized weights, and the rows' new running maximum."""
                key_ring.release(steps_done + step)
                s_RC = masked(key_tiles, scoring.squashed(s_RC), step, intervals, fill=-jnp.inf)
                max_R = jnp.maximum(max_R, s_RC.max(axis=1) * scoring.factor)
                return jnp.exp2(s_RC * scoring.factor - by_row(max_R, s_RC)), max_R

            def first_step(scores: Accumulator) -> tuple[Array, ...]:
                """The prologue: returns the loop's first (o, p, max, sum), with p not yet multiplied by v."""
                key_ring.wait(steps_done)
                start_scores(scores, step=jnp.int32(0))
                turns.pass_on(warpgroup)
                max_R = plgpu.layout_cast(jnp.full(ROWS, NO_MAX, jnp.float32), plgpu.Layout.WGMMA.reduce(1))
                p_RC, max_R = softmax(scores.read(), step=jnp.int32(0), max_R=max_R)
                await_keys(step=jnp.int32(1))
                return hopper.zeros(columns=value_size), p_RC.astype(dtype), max_R, p_RC.sum(axis=1)

            def next_step(step: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
                """Computes this step's weights while the previous step's are multiplied by their values."""
                o_RV, previous_p_RC, old_max_R, sum_R = carry

                def overlapped(scores: Accumulator, output: Accumulator) -> tuple[Array, ...]:
                    start_scores(scores, step)
                    (previous_v_CV,) = value_ring.wait(steps_done + step - 1)
                    output.add(previous_p_RC, previous_v_CV)
                    turns.pass_on(warpgroup)
                    s_RC = scores.read(leave_in_flight=1)  # p @ v runs on during the softmax.
                    p_RC, max_R = softmax(s_RC, step, old_max_R)
                    rescale_R = jnp.exp2(old_max_R - max_R)
                    new_sum_R = sum_R * rescale_R + p_RC.sum(axis=1)
                    # The barrier stops LLVM, and the branch after it ptxas, from moving the
                    # softmax below the wait for the output.
                    p_RC, new_sum_R = lax.optimization_barrier((p_RC, new_sum_R))
                    await_keys(step + 1)
                    o_RV = output.read()
                    value_ring.release(steps_done + step - 1)
                    return o_RV * by_row(rescale_R, o_RV), p_RC.astype(dtype), max_R, new_sum_R

                return hopper.accumulate(chip, overlapped, (ROWS, tiling.streamed), o_RV)

            carry = hopper.accumulate(chip, first_step, (ROWS, tiling.streamed))
            o_RV, previous_p_RC, max_R, sum_R = lax.fori_loop(1, key_tiles.steps, next_step, carry)
            plgpu.commit_smem()  # Orders the reads of the intervals before their refill.
            query_ring.release(tiles_done)
            (last_v_CV,) = value_ring.wait(steps_done + key_tiles.steps - 1)
            o_RV = hopper.product(chip, previous_p_RC, last_v_CV, start=o_RV)
            value_ring.release(steps_done + key_tiles.steps - 1)
            factor_R, lse_R = finish(max_R, sum_R, None if sinks is None else sinks[head])
            o_RV *= by_row(factor_R, o_RV)
            for start in range(0, value_size, staged):
                piece_RV = o_RV if staged == value_size else o_RV[:, start : start + staged]
                hopper.store(piece_RV, staging.at[warpgroup], out.at[rows, head, pl.ds(start, staged)])
            lse[head, rows] = lse_R
            return key_tiles.steps

        work.run_specialized(consumers, (query_ring, key_ring, value_ring), load, compute, turns)

    return hopper.launch(
        chip,
        attention_forward,
        blocks=schedule.blocks,
        warpgroups=consumers + 1,
        out_type=(
            jax.ShapeDtypeStruct((length, heads, value_size), dtype),
            jax.ShapeDtypeStruct((heads, length), jnp.float32),
        ),
        # The kernel's parameters are its inputs, then its outputs, then these, in this order.
        scratch_types=(
            tiling.held_ring(dtype, key_size),  # query_ring: q and the intervals.
            tiling.streamed_ring(dtype, key_size),  # key_ring.
            tiling.streamed_ring(dtype, value_size),  # value_ring.
            plgpu.SMEM((consumers, ROWS, staged), dtype),  # staging, for the output.
            Turns.of(consumers),
        ),
    )(q_THK, k_TGK, v_TGV, sinks_H, schedule.table(visible, tiling))
