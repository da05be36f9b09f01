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
from mxla.kernels.attention.hopper_tiles import LOG2_E, Saved, Spans, TileSchedule, Tiling, tokens
from mxla.kernels.attention.mask import Intervals
from mxla.kernels.hopper import ROWS, Accumulator, Chip, Ref, Ring


class _Exchange(NamedTuple):
    """The shared memory in which the two consumers swap score gradients, so that each computes half a tile of dq.

    With a lag, a step's dq is computed a step later, so that neither consumer waits for the other.
    """

    ds_NRC: Ref  # Shared-memory slots, each for one step's score gradients.
    ready: Ref  # A barrier for each slot, at which both consumers arrive.
    staging: Ref

    @classmethod
    def of(cls, tiling: Tiling, dtype: jnp.dtype) -> "_Exchange":
        """Returns the scratch types of an exchange."""
        slots = 2 + tiling.lag
        return cls(
            plgpu.SMEM((slots, tiling.held, tiling.streamed), dtype),
            plgpu.Barrier(num_arrivals=tiling.consumers, num_barriers=slots),
            plgpu.SMEM((tiling.consumers, ROWS, ROWS), jnp.float32),
        )

    def slot(self, steps_done: Array) -> Array:
        return hopper.remainder(steps_done, self.ds_NRC.shape[0])

    def publish(self, steps_done: Array, warpgroup: Array, ds_RC: Array) -> None:
        """Writes this consumer's rows of a step's score gradients, and signals that they are there."""
        self.ds_NRC[self.slot(steps_done), tokens(warpgroup, ROWS)] = ds_RC
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.ready.at[self.slot(steps_done)])

    def wait(self, steps_done: Array) -> None:
        """Waits until both consumers have published this step."""
        plgpu.barrier_wait(self.ready.at[self.slot(steps_done)])

    def add_half(
        self, chip: Chip, steps_done: Array, warpgroup: Array, keys: Ref, dq: Ref, tile: Array, head: Array
    ) -> None:
        """Computes this consumer's half of the columns of a 64 x 128 tile of dq, and adds it to `dq`."""
        ds = self.ds_NRC.at[self.slot(steps_done)]
        half = tokens(warpgroup, ROWS)
        dq_RR = hopper.product(chip, ds.transpose((1, 0)), keys.at[:, half])
        target = dq.at[tokens(tile, ROWS), head, half]
        hopper.store(dq_RR, self.staging.at[warpgroup], target, add=not chip.interpreted)


@functools.partial(jax.jit, static_argnames=("scale", "tiling", "chip", "with_queries"))
def key_gradients(
    saved: Saved, queries: Intervals, *, scale: float, tiling: Tiling, chip: Chip, with_queries: bool
) -> tuple[Array | None, Array, Array]:
    """Returns dq [T, H, K] if `with_queries` asks for it, dk [T, G, K] and dv [T, G, V].

    `queries` has the queries that see each key. The tiles of scores are transposed: their rows are keys.
    """
    length, heads, key_size = saved.q_THK.shape
    _, groups, value_size = saved.v_TGV.shape
    dtype = saved.q_THK.dtype
    consumers = tiling.consumers
    tiles = length // tiling.held
    # A block sums over one "part": all query heads of a group, or fewer of them if SMs would stand idle.
    schedules = [TileSchedule(parts, tiles, chip) for parts in range(groups, heads + 1, groups) if heads % parts == 0]
    schedule = max(schedules, key=lambda schedule: min(schedule.occupancy, 0.9))
    heads_per_part = heads // schedule.heads
    scores_shape = (ROWS, tiling.streamed)

    def attention_key_gradients(
        saved: Saved, spans: Spans, dk: Ref, dv: Ref, held: Ring, streamed: Ring, exchange: _Exchange | None
    ) -> None:
        def position(part: Array, index: Array) -> tuple[Array, Array]:
            """Returns the step within the span, and the query head, of a part's `index`-th step."""
            step = hopper.quotient(index, heads_per_part)
            head = part * heads_per_part + hopper.remainder(index, heads_per_part)
            return step, head

        def load(part: Array, tile: Array, tiles_done: Array, steps_done: Array) -> Array:
            """The producer's work for one tile of keys: load it, then each head's tiles of queries that see it."""
            span = spans.span(tile)
            group = hopper.quotient(part, schedule.heads // groups)
            rows = tokens(tile, tiling.held)
            held.fill(tiles_done, saved.k_TGK.at[rows, group], saved.v_TGV.at[rows, group], *spans.intervals(rows))

            @pl.loop(0, span.steps * heads_per_part)
            def _(index: Array) -> None:
                step, head = position(part, index)
                columns = tokens(span.first + step, tiling.streamed)
                matrices = (x.at[columns, head] for x in (saved.q_THK, saved.do_THV))
                vectors = (x.at[head, columns] for x in (saved.lse_HT, saved.delta_HT))
                streamed.fill(steps_done + index, *matrices, *vectors)

            return span.steps * heads_per_part

        def visit(warpgroup: Array, part: Array, tile: Array, tiles_done: Array, steps_done: Array) -> Array:
            """A consumer's work for its 64 rows of one tile of keys: sum dk and dv over the streamed tiles."""
            span = spans.span(tile)
            steps = span.steps * heads_per_part
            held.wait(tiles_done)

            def my_number(index: Array) -> Array:
                """Returns this consumer's number, in a form that keeps its addresses out of the registers."""
                return hopper.unhoisted(warpgroup, steps_done + index)

            def my_tiles(index: Array) -> list[Ref]:
                return [x.at[tokens(my_number(index), ROWS)] for x in held.tiles(tiles_done)]

            def add_query_gradient(exchange: _Exchange, index: Array) -> None:
                step, head = position(part, index)
                keys = held.tiles(hopper.unhoisted(tiles_done, index))[0]
                dq = dq_total.at[tile] if chip.interpreted else dq_total
                exchange.add_half(chip, steps_done + index, my_number(index), keys, dq, span.first + step, head)

            def next_step(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                q_CK, do_CV, lse_C, delta_C = streamed.wait(steps_done + index)
                k_RK, v_RV, *intervals = my_tiles(index)

                def products(s: Accumulator, dp: Accumulator, dk: Accumulator, dv: Accumulator) -> tuple[Array, Array]:
                    """Runs one step's four matmuls in the order that `Tiling.order` names, and returns dk and dv."""
                    serial = tiling.order == "serial"
                    early = tiling.order == "early"
                    s.add(k_RK, q_CK.transpose((1, 0)))
                    if not serial:
                        dp.add(v_RV, do_CV.transpose((1, 0)))
                    s_RC = s.read(pending=0 if serial else 1)
                    p_RC = jnp.exp2(s_RC * (scale * LOG2_E) - hopper.by_column(lse_C, s_RC))
                    p_RC = span.masked(p_RC, position(part, index)[0], intervals, 0)
                    if early:
                        dv.add(p_RC.astype(dtype), do_CV)
                    if serial:
                        p_RC = lax.optimization_barrier(p_RC.astype(dtype))
                        dv.add(p_RC, do_CV)
                        dp_RC = hopper.product(chip, v_RV, do_CV.transpose((1, 0)))
                    else:
                        dp_RC = dp.read(pending=1 if early else 0)
                    ds_RC = (p_RC * (dp_RC - hopper.by_column(delta_C, p_RC))).astype(dtype)
                    if tiling.order == "late":
                        dv.add(p_RC.astype(dtype), do_CV)
                    dk.add(ds_RC, q_CK)
                    if exchange is None:
                        plgpu.commit_smem()  # Orders the reads of the vectors before their refill.
                    else:
                        if tiling.lag:  # Then both are done with the slot that is written next.
                            pl.when(index > 0)(lambda: exchange.wait(steps_done + index - 1))
                        exchange.publish(steps_done + index, my_number(index), ds_RC)
                    return dk.read(), dv.read()

                carry = hopper.accumulate(chip, products, scores_shape, scores_shape, *carry)
                streamed.release(steps_done + index)
                if exchange is not None:
                    if not tiling.lag:
                        exchange.wait(steps_done + index)
                    pl.when(index >= tiling.lag)(lambda: add_query_gradient(exchange, index - tiling.lag))
                return carry

            dk_RK, dv_RV = lax.fori_loop(0, steps, next_step, (hopper.zeros(key_size), hopper.zeros(value_size)))
            if exchange is not None and tiling.lag:
                exchange.wait(steps_done + steps - 1)
                add_query_gradient(exchange, steps - 1)
            rows = tokens(tile * consumers + my_number(steps), ROWS)
            k_RK, v_RV, *_ = my_tiles(steps)
            hopper.store(dv_RV, v_RV, dv.at[rows, part])
            # The other consumer may still be reading these keys for dq, so the values' buffer serves twice.
            hopper.store(dk_RK * scale, k_RK if exchange is None else v_RV, dk.at[rows, part])
            hopper.finish_stores()
            held.release(tiles_done)
            return steps

        schedule.run_specialized(consumers, (held, streamed), load, visit)

    if with_queries:
        # The interpreter cannot add to global memory: there each tile of keys writes its own share.
        shares = (tiles,) if chip.interpreted else ()
        # Made from an operand, the zeros are written just in time and not for all layers at once.
        dq_total = jax.new_ref(jnp.broadcast_to(0 * saved.delta_HT[0, 0], (*shares, *saved.q_THK.shape)))
    partial_sums = hopper.launch(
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
    dk_TGK, dv_TGV = (x.reshape(length, groups, -1, x.shape[-1]).sum(axis=2) for x in partial_sums)
    if not with_queries:
        return None, dk_TGK, dv_TGV
    dq_THK = jax.freeze(dq_total).reshape(-1, *saved.q_THK.shape).sum(axis=0)
    return (dq_THK * scale).astype(dtype), dk_TGK, dv_TGV
