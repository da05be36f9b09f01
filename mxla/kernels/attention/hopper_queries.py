"""Flash attention's query gradient for Hopper, from a held tile of queries and streamed keys."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from mxla.kernels import hopper
from mxla.kernels.attention.hopper_tiles import LOG2_E, Saved, Spans, TileSchedule, Tiling, tokens
from mxla.kernels.attention.mask import Intervals
from mxla.kernels.hopper import ROWS, Accumulator, Chip, Ref, Ring, by_row


@functools.partial(jax.jit, static_argnames=("scale", "tiling", "chip"))
def query_gradients(saved: Saved, keys: Intervals, *, scale: float, tiling: Tiling, chip: Chip) -> Array:
    """Returns dq [T, H, K]. `keys` has the keys that each query sees."""
    length, heads, key_size = saved.q_THK.shape
    _, groups, value_size = saved.v_TGV.shape
    dtype = saved.q_THK.dtype
    consumers = tiling.consumers
    schedule = TileSchedule(heads, length // tiling.held, chip)
    scores_shape = (ROWS, tiling.streamed)

    def attention_query_gradients(saved: Saved, spans: Spans, dq: Ref, held: Ring, streamed: Ring) -> None:
        def load(head: Array, tile: Array, tiles_done: Array, steps_done: Array) -> Array:
            """The producer's work for one tile of queries: load it, then each tile of keys and values that it sees."""
            span = spans.span(tile)
            group = hopper.quotient(head, heads // groups)
            rows = tokens(tile, tiling.held)
            held.fill(tiles_done, saved.q_THK.at[rows, head], saved.do_THV.at[rows, head], *spans.intervals(rows))

            @pl.loop(0, span.steps)
            def _(step: Array) -> None:
                columns = tokens(span.first + step, tiling.streamed)
                streamed.fill(steps_done + step, saved.k_TGK.at[columns, group], saved.v_TGV.at[columns, group])

            return span.steps

        def visit(warpgroup: Array, head: Array, tile: Array, tiles_done: Array, steps_done: Array) -> Array:
            """A consumer's work for its 64 rows of one tile of queries: sum ds @ k over the streamed tiles."""
            rows = tokens(tile * consumers + warpgroup, ROWS)
            span = spans.span(tile)
            lse_R, delta_R = (hopper.load_rows(x.at[head, rows]) for x in (saved.lse_HT, saved.delta_HT))
            q_RK, do_RV, *intervals = (x.at[tokens(warpgroup, ROWS)] for x in held.wait(tiles_done))

            def next_step(step: Array, dq_RK: Array) -> Array:
                k_CK, v_CV = streamed.wait(steps_done + step)

                def score_gradients(scores: Accumulator, weight_gradients: Accumulator) -> Array:
                    scores.add(q_RK, k_CK.transpose((1, 0)))
                    weight_gradients.add(do_RV, v_CV.transpose((1, 0)))
                    s_RC = scores.read(pending=1)
                    p_RC = span.masked(jnp.exp2(s_RC * (scale * LOG2_E) - by_row(lse_R, s_RC)), step, intervals, 0)
                    return (p_RC * (weight_gradients.read() - by_row(delta_R, p_RC))).astype(dtype)

                ds_RC = hopper.accumulate(chip, score_gradients, scores_shape, scores_shape)
                dq_RK = hopper.product(chip, ds_RC, k_CK, dq_RK)
                streamed.release(steps_done + step)
                return dq_RK

            dq_RK = lax.fori_loop(0, span.steps, next_step, hopper.zeros(key_size))
            hopper.store(dq_RK * scale, q_RK, dq.at[rows, head])
            hopper.finish_stores()
            held.release(tiles_done)
            return span.steps

        schedule.run_specialized(consumers, (held, streamed), load, visit)

    return hopper.launch(
        chip,
        attention_query_gradients,
        blocks=schedule.blocks,
        warpgroups=consumers + 1,
        out_type=jax.ShapeDtypeStruct(saved.q_THK.shape, dtype),
        scratch_types=(
            tiling.held_ring(dtype, key_size, value_size),
            tiling.streamed_ring(dtype, key_size, value_size),
        ),
    )(saved, Spans.of(keys, tiling))
