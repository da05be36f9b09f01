"""Flash attention's gradients for Hopper, from a held tile of keys and streamed queries.

The kernel gives dk and dv. It can also add each step's share of dq to global memory, which saves
the two products that a separate kernel repeats, but sums in no fixed order.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxla.kernels import hopper
from mxla.kernels.attention.hopper_tiles import LOG2_E, Saved, Schedule, Spans, Tiling, tokens
from mxla.kernels.attention.mask import Intervals
from mxla.kernels.hopper import ROWS, Accumulator, Chip, Ref, Ring


class _Exchange(NamedTuple):
    """Where the two consumers' score gradients meet, for each to compute half of a tile of dq.

    With a lag, a step's dq is computed a step later, so that neither consumer waits for the other.
    """

    ds_NRC: Ref
    ready: Ref
    staging: Ref

    @classmethod
    def of(cls, tiling: Tiling, dtype: jnp.dtype) -> "_Exchange":
        slots = 2 + tiling.lag
        return cls(
            plgpu.SMEM((slots, tiling.held, tiling.streamed), dtype),
            plgpu.Barrier(num_arrivals=tiling.consumers, num_barriers=slots),
            plgpu.SMEM((tiling.consumers, ROWS, ROWS), jnp.float32),
        )

    def slot(self, count: Array) -> Array:
        return hopper.remainder(count, self.ds_NRC.shape[0])

    def publish(self, count: Array, warpgroup: Array, ds_RC: Array) -> None:
        self.ds_NRC[self.slot(count), tokens(warpgroup, ROWS)] = ds_RC
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.ready.at[self.slot(count)])

    def wait(self, count: Array) -> None:
        plgpu.barrier_wait(self.ready.at[self.slot(count)])

    def add_half(
        self, chip: Chip, count: Array, warpgroup: Array, keys: Ref, dq: Ref, tile: Array, head: Array
    ) -> None:
        """A tile of dq is 64 x 128. Adds this consumer's half of its columns to `dq`."""
        ds, half = self.ds_NRC.at[self.slot(count)], tokens(warpgroup, ROWS)
        dq_RR = hopper.product(chip, ds.transpose((1, 0)), keys.at[:, half])
        target = dq.at[tokens(tile, ROWS), head, half]
        hopper.store(dq_RR, self.staging.at[warpgroup], target, add=not chip.interpreted)


@functools.partial(jax.jit, static_argnames=("scale", "tiling", "chip", "with_queries"))
def key_gradients(
    saved: Saved, queries: Intervals, *, scale: float, tiling: Tiling, chip: Chip, with_queries: bool
) -> tuple[Array | None, Array, Array]:
    """Returns dq [T, H, K] if it is asked for, dk [T, G, K] and dv [T, G, V]."""
    length, heads, key_size = saved.q_THK.shape
    _, groups, value_size = saved.v_TGV.shape
    dtype, consumers, tiles = saved.q_THK.dtype, tiling.consumers, length // tiling.held
    # A block sums over all query heads of a group, or over a part of them if SMs would stand idle.
    schedule = max(
        (Schedule(parts, tiles, chip) for parts in range(groups, heads + 1, groups) if heads % parts == 0),
        key=lambda schedule: min(schedule.occupancy, 0.9),
    )
    summed = heads // schedule.heads
    scores_shape = (ROWS, tiling.streamed)

    def attention_key_gradients(
        saved: Saved, spans: Spans, dk: Ref, dv: Ref, held: Ring, streamed: Ring, exchange: _Exchange | None
    ) -> None:
        def position(part: Array, index: Array) -> tuple[Array, Array]:
            """The step within the span, and the query head, of a part's `index`-th step."""
            return hopper.quotient(index, summed), part * summed + hopper.remainder(index, summed)

        def load(part: Array, tile: Array, visits: Array, count: Array) -> Array:
            span, group = spans.span(tile), hopper.quotient(part, schedule.heads // groups)
            rows = tokens(tile, tiling.held)
            held.fill(visits, saved.k_TGK.at[rows, group], saved.v_TGV.at[rows, group], *spans.intervals(rows))

            @pl.loop(0, span.steps * summed)
            def _(index: Array) -> None:
                step, head = position(part, index)
                columns = tokens(span.first + step, tiling.streamed)
                matrices = (x.at[columns, head] for x in (saved.q_THK, saved.do_THV))
                vectors = (x.at[head, columns] for x in (saved.lse_HT, saved.delta_HT))
                streamed.fill(count + index, *matrices, *vectors)

            return span.steps * summed

        def visit(warpgroup: Array, part: Array, tile: Array, visits: Array, count: Array) -> Array:
            span = spans.span(tile)
            steps = span.steps * summed
            held.wait(visits)

            def me(index: Array) -> Array:
                return hopper.unhoisted(warpgroup, count + index)

            def my_tiles(index: Array) -> list[Ref]:
                return [x.at[tokens(me(index), ROWS)] for x in held.tiles(visits)]

            def add_query_gradient(exchange: _Exchange, index: Array) -> None:
                step, head = position(part, index)
                keys = held.tiles(hopper.unhoisted(visits, index))[0]
                dq = dq_total.at[tile] if chip.interpreted else dq_total
                exchange.add_half(chip, count + index, me(index), keys, dq, span.first + step, head)

            def advance(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                q_CK, do_CV, lse_C, delta_C = streamed.wait(count + index)
                k_RK, v_RV, *intervals = my_tiles(index)

                def products(s: Accumulator, dp: Accumulator, dk: Accumulator, dv: Accumulator) -> tuple[Array, Array]:
                    serial, early = tiling.order == "serial", tiling.order == "early"
                    s.add(k_RK, q_CK.transpose((1, 0)))
                    if not serial:
                        dp.add(v_RV, do_CV.transpose((1, 0)))
                    s_RC = s.read(pending=int(not serial))
                    p_RC = jnp.exp2(s_RC * (scale * LOG2_E) - hopper.by_column(lse_C, s_RC))
                    p_RC = span.masked(p_RC, position(part, index)[0], intervals, 0)
                    if early:
                        dv.add(p_RC.astype(dtype), do_CV)
                    if serial:
                        p_RC = lax.optimization_barrier(p_RC.astype(dtype))
                        dv.add(p_RC, do_CV)
                        dp_RC = hopper.product(chip, v_RV, do_CV.transpose((1, 0)))
                    else:
                        dp_RC = dp.read(pending=int(early))
                    ds_RC = (p_RC * (dp_RC - hopper.by_column(delta_C, p_RC))).astype(dtype)
                    if tiling.order == "late":
                        dv.add(p_RC.astype(dtype), do_CV)
                    dk.add(ds_RC, q_CK)
                    if exchange is None:
                        plgpu.commit_smem()  # Orders the reads of the vectors before their refill.
                    else:
                        if tiling.lag:  # Then both are done with the slot that is written next.
                            pl.when(index > 0)(lambda: exchange.wait(count + index - 1))
                        exchange.publish(count + index, me(index), ds_RC)
                    return dk.read(), dv.read()

                carry = hopper.accumulate(chip, products, scores_shape, scores_shape, *carry)
                streamed.release(count + index)
                if exchange is not None:
                    if not tiling.lag:
                        exchange.wait(count + index)
                    pl.when(index >= tiling.lag)(lambda: add_query_gradient(exchange, index - tiling.lag))
                return carry

            dk_RK, dv_RV = lax.fori_loop(0, steps, advance, (hopper.zeros(key_size), hopper.zeros(value_size)))
            if exchange is not None and tiling.lag:
                exchange.wait(count + steps - 1)
                add_query_gradient(exchange, steps - 1)
            rows, (k_RK, v_RV, *_) = tokens(tile * consumers + me(steps), ROWS), my_tiles(steps)
            hopper.store(dv_RV, v_RV, dv.at[rows, part])
            # The other consumer may still be reading these keys for dq, so the values' buffer serves twice.
            hopper.store(dk_RK * scale, k_RK if exchange is None else v_RV, dk.at[rows, part])
            hopper.finish_stores()
            held.release(visits)
            return steps

        schedule.run_specialized(consumers, (held, streamed), load, visit)

    if with_queries:
        # The interpreter cannot add to global memory: there each tile of keys writes its own share.
        shares = (tiles,) if chip.interpreted else ()
        # Made from an operand, the zeros are written just in time and not for all layers at once.
        dq_total = jax.new_ref(jnp.broadcast_to(0 * saved.delta_HT[0, 0], (*shares, *saved.q_THK.shape)))
    parts = hopper.launch(
        chip,
        attention_key_gradients,
        blocks=schedule.blocks,
        warpgroups=consumers + 1,
        out_type=tuple(jax.ShapeDtypeStruct((length, schedule.heads, n), dtype) for n in (key_size, value_size)),
        scratch_types=(
            tiling.held_ring(dtype, key_size, value_size),
            tiling.streamed_ring(dtype, key_size, value_size, vectors=2),
            _Exchange.of(tiling, dtype) if with_queries else None,
        ),
    )(saved, Spans.of(queries, tiling))
    dk_TGK, dv_TGV = (x.reshape(length, groups, -1, x.shape[-1]).sum(axis=2) for x in parts)
    if not with_queries:
        return None, dk_TGK, dv_TGV
    dq_THK = jax.freeze(dq_total).reshape(-1, *saved.q_THK.shape).sum(axis=0)
    return (dq_THK * scale).astype(dtype), dk_TGK, dv_TGV
