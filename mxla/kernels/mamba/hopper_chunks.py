"""The Hopper kernels for the part of Mamba's scan that is parallel over chunks.

Within a chunk the scan is linear attention, and so is each of its gradients, with the roles or the time reversed. A
block holds one chunk's q, k and mask, and streams the heads of their group past them. Two warpgroups each take half of
the chunk's tokens.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxla.kernels import hopper
from mxla.kernels.hopper import ROWS, Accumulator, Chip, Ref, Ring, by_row, load_rows, load_tile, span
from mxla.kernels.mamba.hopper_states import CHANNELS, CHUNK

_CONSUMERS = CHUNK // ROWS


class Direction(NamedTuple):
    """The scan's operands as linear attention, in one direction of time.

    Forward in time, q is Mamba's c and k is its b. Backward they swap, and the states are the states' gradients.
    """

    q_TGN: Ref
    k_TGN: Ref
    sees_TQ: Ref  # The mask within each chunk, as 1 or 0.
    states_CHPN: Ref  # The state that enters each chunk.
    sums_HT: Ref  # The decay from j to i is exp2(sum at i - sum at j).
    edge_HT: Ref  # The decay from the state to a token.


class _Schedule:
    """Deals (chunk, part) work items to persistent blocks, and loads their tiles.

    A part is the heads of one group, or fewer of them if SMs would stand idle. `heads` counts those of a part.
    """

    def __init__(self, direction: Direction, chip: Chip) -> None:
        self.chip = chip
        self.dtype = direction.q_TGN.dtype
        self.groups = direction.q_TGN.shape[1]
        self.chunks, heads, _, self.state_size = direction.states_CHPN.shape
        part_counts = (parts for parts in range(self.groups, heads + 1, self.groups) if heads % parts == 0)

        def duration(parts: int) -> int:  # Loading the held tiles takes as long as two heads.
            return -(-self.chunks * parts // chip.multiprocessors) * (heads // parts + 2)

        self.parts = min(part_counts, key=duration)
        self.heads = heads // self.parts

    def launch(self, body: Callable[..., None], outputs: Any, *more_scratch: Any, values: int, stages: int) -> Any:
        """Wraps `body` as a kernel whose scratch is the held ring, the streamed ring, and `more_scratch`.

        `values` counts the [T, H, P] operands that are streamed. `stages` is the default, which a tuned table may
        override under the name of `body`.
        """
        stages = self.chip.tuned(body.__name__, stages=stages)["stages"]
        q_or_k = ((CHUNK, self.state_size), self.dtype)
        mask = ((CHUNK, CHUNK), self.dtype)
        state = ((CHANNELS, self.state_size), self.dtype)
        vector = ((CHUNK,), jnp.float32)
        value_tiles = [((CHUNK, CHANNELS), self.dtype)] * values
        scratch = (
            Ring.of(q_or_k, q_or_k, mask, stages=1, consumers=_CONSUMERS),
            Ring.of(state, vector, vector, *value_tiles, stages=stages, consumers=_CONSUMERS),
            *more_scratch,
        )
        blocks = self.chip.multiprocessors
        return hopper.launch(
            self.chip, body, blocks=blocks, warpgroups=_CONSUMERS + 1, out_type=outputs, scratch_types=scratch
        )

    def run(self, refs: Direction, values: list[Ref], held: Ring, streamed: Ring, visit: Callable[..., None]) -> None:
        """Loads each work item in the producer. Each consumer calls `visit(warpgroup, chunk, part, items done)`."""

        def each(visit: Callable[..., None]) -> None:
            def body(number: Array, items_done: Array) -> Array:
                chunk, part = hopper.divide(number, self.parts)
                visit(chunk, part, items_done)
                return items_done + 1

            hopper.persistent_loop(self.chunks * self.parts, self.chip, body, jnp.int32(0))

        def load(chunk: Array, part: Array, items_done: Array) -> None:
            tokens = span(chunk, CHUNK)
            group = hopper.quotient(part, self.parts // self.groups)
            held.fill(items_done, refs.q_TGN.at[tokens, group], refs.k_TGN.at[tokens, group], refs.sees_TQ.at[tokens])

            # With a short loop of known length, LLVM would unroll it and spill the producer's 24 registers.
            @pl.loop(0, hopper.unhoisted(jnp.int32(self.heads), items_done))
            def _(n: Array) -> None:
                head = part * self.heads + n
                vectors = (x.at[head, tokens] for x in (refs.sums_HT, refs.edge_HT))
                tiles = (x.at[tokens, head] for x in values)
                streamed.fill(items_done * self.heads + n, refs.states_CHPN.at[chunk, head], *vectors, *tiles)

        rings = held, streamed
        hopper.specialize(
            _CONSUMERS, rings, lambda: each(load), lambda warpgroup: each(functools.partial(visit, warpgroup))
        )


def _decayed(scores_RQ: Array, sums_Q: Ref, my_rows: pl.Slice) -> Array:
    """Multiplies each score by the decay between its two tokens.

    The exponent is capped at zero: where it would be positive the mask is zero, and the product must stay finite.
    """
    between_RQ = by_row(load_rows(sums_Q.at[my_rows]), scores_RQ) - hopper.by_column(sums_Q, scores_RQ)
    return scores_RQ * jnp.exp2(jnp.minimum(between_RQ, 0))


@functools.partial(jax.jit, static_argnames="chip")
def outputs(direction: Direction, v_THP: Array, *, chip: Chip) -> Array:
    """Returns y [T, H, P], where y_i = edge_i (state @ q_i) + the sum over j of decay_ij (q_i . k_j) v_j."""
    schedule = _Schedule(direction, chip)

    def mamba_outputs(refs: Direction, v: Ref, out: Ref, held: Ring, streamed: Ring, staging: Ref) -> None:
        def visit(warpgroup: Array, chunk: Array, part: Array, items_done: Array) -> None:
            q_QN, k_QN, sees_QQ = held.wait(items_done)
            my_rows = span(warpgroup, ROWS)
            scores_RQ = hopper.product(chip, q_QN.at[my_rows], k_QN.transpose((1, 0))) * load_tile(sees_QQ.at[my_rows])

            @pl.loop(0, schedule.heads)
            def _(n: Array) -> None:
                state_PN, sums_Q, edge_Q, v_QP = streamed.wait(items_done * schedule.heads + n)

                def overlapped(carried: Accumulator) -> tuple[Array, Array]:
                    carried.add(q_QN.at[my_rows], state_PN.transpose((1, 0)))
                    return _decayed(scores_RQ, sums_Q, my_rows).astype(schedule.dtype), carried.read()

                weights_RQ, y_RP = hopper.accumulate(chip, overlapped, (ROWS, CHANNELS))
                y_RP = hopper.product(chip, weights_RQ, v_QP, y_RP * by_row(load_rows(edge_Q.at[my_rows]), y_RP))
                target = out.at[span(chunk * _CONSUMERS + warpgroup, ROWS), part * schedule.heads + n]
                hopper.store(y_RP, staging.at[warpgroup], target)  # Its fence orders the reads before the refill.
                streamed.release(items_done * schedule.heads + n)

            held.release(items_done)

        schedule.run(refs, [v], held, streamed, visit)

    staging = plgpu.SMEM((_CONSUMERS, ROWS, CHANNELS), schedule.dtype)
    output = jax.ShapeDtypeStruct(v_THP.shape, schedule.dtype)
    return schedule.launch(mamba_outputs, output, staging, values=1, stages=3)(direction, v_THP)


@functools.partial(jax.jit, static_argnames="chip")
def query_gradients(direction: Direction, v_THP: Array, dy_THP: Array, *, chip: Chip) -> tuple[Array, Array, Array]:
    """Returns the gradients of `outputs` for q [T, G, N], the edge decay [H, T], and the sums at i in base e [H, T].

    The sums at j get theirs from the other direction. Both round the same weights alike, so the two cancel as they
    should: taken from the rounded outputs, the error would add up along the sequence.
    """
    schedule = _Schedule(direction, chip)
    length = len(v_THP)

    def mamba_query_gradients(
        refs: Direction, v: Ref, dy: Ref, dq: Ref, d_edge: Ref, d_sums: Ref, held: Ring, streamed: Ring
    ) -> None:
        def visit(warpgroup: Array, chunk: Array, part: Array, items_done: Array) -> None:
            q_QN, k_QN, sees_QQ = held.wait(items_done)
            rows = span(chunk * _CONSUMERS + warpgroup, ROWS)

            def add_head(n: Array, dq_RN: Array) -> Array:
                state_PN, sums_Q, edge_Q, v_QP, dy_QP = streamed.wait(items_done * schedule.heads + n)
                head = part * schedule.heads + n
                my_rows = span(hopper.unhoisted(warpgroup, n), ROWS)
                carried_RN = hopper.product(chip, dy_QP.at[my_rows], state_PN)
                d_edge[head, rows] = (carried_RN * load_tile(q_QN.at[my_rows])).sum(axis=1)
                dq_RN = lax.optimization_barrier(dq_RN + carried_RN * by_row(load_rows(edge_Q.at[my_rows]), dq_RN))
                scores_RQ = hopper.product(chip, dy_QP.at[my_rows], v_QP.transpose((1, 0)))
                weights_RQ = (_decayed(scores_RQ, sums_Q, my_rows) * load_tile(sees_QQ.at[my_rows])).astype(
                    schedule.dtype
                )
                plgpu.commit_smem()  # Orders the reads of the vectors before their refill.
                streamed.release(items_done * schedule.heads + n)
                within_RN = hopper.product(chip, weights_RQ, k_QN)
                d_sums[head, rows] = (within_RN * load_tile(q_QN.at[my_rows])).sum(axis=1)
                return dq_RN + within_RN

            dq_RN = lax.fori_loop(0, schedule.heads, add_head, hopper.zeros(schedule.state_size))
            hopper.store(dq_RN, q_QN.at[span(warpgroup, ROWS)], dq.at[rows, part])
            hopper.finish_stores()
            held.release(items_done)

        schedule.run(refs, [v, dy], held, streamed, visit)

    vectors = jax.ShapeDtypeStruct(direction.sums_HT.shape, jnp.float32)
    results = jax.ShapeDtypeStruct((length, schedule.parts, schedule.state_size), schedule.dtype), vectors, vectors
    kernel = schedule.launch(mamba_query_gradients, results, values=2, stages=2)
    dq_by_part, d_edge_HT, d_sums_HT = kernel(direction, v_THP, dy_THP)
    dq_TGN = dq_by_part.reshape(length, schedule.groups, -1, schedule.state_size).sum(axis=2)
    return dq_TGN, d_edge_HT, d_sums_HT
