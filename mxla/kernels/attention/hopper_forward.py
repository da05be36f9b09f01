"""Flash attention's forward kernel for Hopper, after FlashAttention-3 (Shah et al., 2024).

One warpgroup loads. The others take turns on the tensor cores, and each works on a tile's
softmax while its product with the previous tile's values is still in flight.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxla.kernels import hopper
from mxla.kernels.attention.hopper_tiles import LOG2_E, Spans, TileSchedule, Tiling, tokens
from mxla.kernels.attention.mask import Intervals
from mxla.kernels.hopper import ROWS, Accumulator, Chip, Ref, Ring, by_row

_NO_MAX = -1e30  # Finite, so that a row with no key yet gives exp2(-inf) and not NaN.


@functools.partial(jax.jit, static_argnames=("scale", "tiling", "chip"))
def forward(
    q_THK: Array, k_TGK: Array, v_TGV: Array, visible: Intervals, *, scale: float, tiling: Tiling, chip: Chip
) -> tuple[Array, Array]:
    """Returns the output [T, H, V] and the log-sum-exp of the scores [H, T], in base 2.

    `visible` has the keys that each query sees. A block holds a tile of queries, and streams keys and values past it.
    """
    length, heads, key_size = q_THK.shape
    _, groups, value_size = v_TGV.shape
    dtype = q_THK.dtype
    consumers = tiling.consumers
    schedule = TileSchedule(heads, length // tiling.held, chip)

    def attention_forward(
        q: Ref, k: Ref, v: Ref, spans: Spans, out: Ref, lse: Ref,
        queries: Ring, keys: Ring, values: Ring, staging: Ref, turns: Ref,
    ) -> None:  # fmt: skip
        def load(head: Array, tile: Array, tiles_done: Array, steps_done: Array) -> Array:
            """The producer's work for one tile of queries: load it, then each tile of keys and values that it sees."""
            span = spans.span(tile)
            group = hopper.quotient(head, heads // groups)
            rows = tokens(tile, tiling.held)
            queries.fill(tiles_done, q.at[rows, head], *spans.intervals(rows))

            @pl.loop(0, span.steps)
            def _(step: Array) -> None:
                streamed = tokens(span.first + step, tiling.streamed)
                keys.fill(steps_done + step, k.at[streamed, group])
                values.fill(steps_done + step, v.at[streamed, group])

            return span.steps

        def attend(warpgroup: Array, head: Array, tile: Array, tiles_done: Array, steps_done: Array) -> Array:
            """A consumer's work for its 64 rows of one tile of queries: an online softmax over the streamed tiles."""
            rows = tokens(tile * consumers + warpgroup, ROWS)
            span = spans.span(tile)
            q_RK, *intervals = (x.at[tokens(warpgroup, ROWS)] for x in queries.wait(tiles_done))

            def start_scores(scores: Accumulator, step: Array) -> None:
                """Waits for this warpgroup's turn on the tensor cores, then starts q @ k."""
                (k_CK,) = keys.tiles(steps_done + step)
                plgpu.barrier_wait(turns.at[warpgroup])
                scores.add(q_RK, k_CK.transpose((1, 0)))

            def await_keys(step: Array) -> None:
                @pl.when(step < span.steps)
                def _() -> None:
                    keys.wait(steps_done + step)

            def pass_turn() -> None:
                plgpu.barrier_arrive(turns.at[hopper.remainder(warpgroup + 1, consumers)])

            def softmax(s_RC: Array, step: Array, max_R: Array) -> tuple[Array, Array]:
                """Returns the tile's unnormalized weights, and the rows' new running maximum."""
                keys.release(steps_done + step)
                s_RC = span.masked(s_RC, step, intervals, -jnp.inf)
                max_R = jnp.maximum(max_R, s_RC.max(axis=1) * (scale * LOG2_E))
                return jnp.exp2(s_RC * (scale * LOG2_E) - by_row(max_R, s_RC)), max_R

            def first_step(scores: Accumulator) -> tuple[Array, ...]:
                keys.wait(steps_done)
                start_scores(scores, jnp.int32(0))
                pass_turn()
                max_R = plgpu.layout_cast(jnp.full(ROWS, _NO_MAX, jnp.float32), plgpu.Layout.WGMMA.reduce(1))
                p_RC, max_R = softmax(scores.read(), jnp.int32(0), max_R)
                await_keys(jnp.int32(1))
                return hopper.zeros(value_size), p_RC.astype(dtype), max_R, p_RC.sum(axis=1)

            def next_step(step: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
                """Computes this step's weights while the previous step's are multiplied by their values."""
                o_RV, previous_p_RC, old_max_R, sum_R = carry

                def overlapped(scores: Accumulator, output: Accumulator) -> tuple[Array, ...]:
                    start_scores(scores, step)
                    output.add(previous_p_RC, values.wait(steps_done + step - 1)[0])
                    pass_turn()
                    p_RC, max_R = softmax(scores.read(pending=1), step, old_max_R)
                    rescale_R = jnp.exp2(old_max_R - max_R)
                    new_sum_R = sum_R * rescale_R + p_RC.sum(axis=1)
                    # The barrier stops LLVM, and the branch after it ptxas, from moving the
                    # softmax below the wait for the output.
                    p_RC, new_sum_R = lax.optimization_barrier((p_RC, new_sum_R))
                    await_keys(step + 1)
                    o_RV = output.read()
                    values.release(steps_done + step - 1)
                    return o_RV * by_row(rescale_R, o_RV), p_RC.astype(dtype), max_R, new_sum_R

                return hopper.accumulate(chip, overlapped, (ROWS, tiling.streamed), o_RV)

            carry = hopper.accumulate(chip, first_step, (ROWS, tiling.streamed))
            o_RV, previous_p_RC, max_R, sum_R = lax.fori_loop(1, span.steps, next_step, carry)
            plgpu.commit_smem()  # Orders the reads of the intervals before their refill.
            queries.release(tiles_done)
            o_RV = hopper.product(chip, previous_p_RC, values.wait(steps_done + span.steps - 1)[0], o_RV)
            values.release(steps_done + span.steps - 1)
            sum_R = jnp.maximum(sum_R, 1e-30)  # Padding rows meet no key.
            hopper.store(o_RV * by_row(1 / sum_R, o_RV), staging.at[warpgroup], out.at[rows, head])
            lse[head, rows] = max_R + jnp.log(sum_R) * LOG2_E
            return span.steps

        def consume(warpgroup: Array) -> None:
            """Runs a consumer's tiles. The last consumer gives the first turn, and the first takes back the last."""
            pl.when(warpgroup == consumers - 1)(lambda: plgpu.barrier_arrive(turns.at[0]))
            schedule.run(functools.partial(attend, warpgroup))
            pl.when(warpgroup == 0)(lambda: plgpu.barrier_wait(turns.at[0]))

        hopper.specialize(consumers, (queries, keys, values), lambda: schedule.run(load), consume)

    return hopper.launch(
        chip,
        attention_forward,
        blocks=schedule.blocks,
        warpgroups=consumers + 1,
        out_type=(
            jax.ShapeDtypeStruct((length, heads, value_size), dtype),
            jax.ShapeDtypeStruct((heads, length), jnp.float32),
        ),
        scratch_types=(
            tiling.held_ring(dtype, key_size),
            tiling.streamed_ring(dtype, key_size),
            tiling.streamed_ring(dtype, value_size),
            plgpu.SMEM((consumers, ROWS, value_size), dtype),
            plgpu.Barrier(num_barriers=consumers),
        ),
    )(q_THK, k_TGK, v_TGV, Spans.of(visible, tiling))
