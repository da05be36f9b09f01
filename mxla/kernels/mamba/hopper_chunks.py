"""Within a chunk the scan is linear attention, and so is each of its gradients, with the roles or the time reversed.

A block holds one chunk's q, k and mask, and streams the heads of their group past them. Two warpgroups each take half
of the chunk's tokens.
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
    """Forward in time, q is c and k is b. Backward they swap, and the states are gradients."""

    q_TGN: Ref
    k_TGN: Ref
    sees_TQ: Ref  # 1 or 0.
    states_CHPN: Ref
    sums_HT: Ref  # The decay from j to i is exp2(sum at i - sum at j).
    edge_HT: Ref  # The decay from the state to a token.


class _Work:
    """Each chunk and part. A part is a group's heads, or fewer of them if SMs would stand idle."""

    def __init__(self, direction: Direction, chip: Chip) -> None:
        self.chip, self.dtype, self.groups = chip, direction.q_TGN.dtype, direction.q_TGN.shape[1]
        self.chunks, heads, _, self.size = direction.states_CHPN.shape
        options = (parts for parts in range(self.groups, heads + 1, self.groups) if heads % parts == 0)

        def time(parts: int) -> int:  # Loading what is held takes as long as two heads.
            return -(-self.chunks * parts // chip.multiprocessors) * (heads // parts + 2)

        self.parts = min(options, key=time)
        self.heads = heads // self.parts

    def launch(self, body: Callable[..., None], outputs: Any, *more: Any, values: int, stages: int) -> Any:
        """`stages` is the default. A tuned table knows the kernel by the name of its body."""
        stages = self.chip.tuned(body.__name__, stages=stages)["stages"]
        held = (((CHUNK, width), self.dtype) for width in (self.size, self.size, CHUNK))
        streamed = [((CHANNELS, self.size), self.dtype), *[((CHUNK,), jnp.float32)] * 2]
        scratch = (
            Ring.of(*held, stages=1, consumers=_CONSUMERS),
            Ring.of(*streamed, *[((CHUNK, CHANNELS), self.dtype)] * values, stages=stages, consumers=_CONSUMERS),
            *more,
        )
        blocks = self.chip.multiprocessors
        return hopper.launch(
            self.chip, body, blocks=blocks, warpgroups=_CONSUMERS + 1, out_type=outputs, scratch_types=scratch
        )

    def run(self, given: Direction, values: list[Ref], held: Ring, streamed: Ring, visit: Callable[..., None]) -> None:
        """Each consumer calls `visit(its number, chunk, part, visits so far)`."""

        def each(visit: Callable[..., None]) -> None:
            def body(number: Array, visits: Array) -> Array:
                visit(*hopper.divide(number, self.parts), visits)
                return visits + 1

            hopper.share(self.chunks * self.parts, self.chip, body, jnp.int32(0))

        def load(chunk: Array, part: Array, visits: Array) -> None:
            tokens, group = span(chunk, CHUNK), hopper.quotient(part, self.parts // self.groups)
            held.fill(visits, given.q_TGN.at[tokens, group], given.k_TGN.at[tokens, group], given.sees_TQ.at[tokens])

            # With a short loop of known length, LLVM would unroll it and spill the producer's 24 registers.
            @pl.loop(0, hopper.unhoisted(jnp.int32(self.heads), visits))
            def _(n: Array) -> None:
                head = part * self.heads + n
                vectors = (x.at[head, tokens] for x in (given.sums_HT, given.edge_HT))
                tiles = (x.at[tokens, head] for x in values)
                streamed.fill(visits * self.heads + n, given.states_CHPN.at[chunk, head], *vectors, *tiles)

        rings = held, streamed
        hopper.specialize(_CONSUMERS, rings, lambda: each(load), lambda me: each(functools.partial(visit, me)))


def _decayed(scores_RQ: Array, sums_Q: Ref, mine: pl.Slice) -> Array:
    """Where the exponent is positive the mask is zero, and the product must stay finite."""
    between_RQ = by_row(load_rows(sums_Q.at[mine]), scores_RQ) - hopper.by_column(sums_Q, scores_RQ)
    return scores_RQ * jnp.exp2(jnp.minimum(between_RQ, 0))


@functools.partial(jax.jit, static_argnames="chip")
def outputs(direction: Direction, v_THP: Array, *, chip: Chip) -> Array:
    """[T, H, P]: edge_i (state @ q_i) + the sum over j of decay_ij (q_i . k_j) v_j."""
    work = _Work(direction, chip)

    def mamba_outputs(given: Direction, v: Ref, out: Ref, held: Ring, streamed: Ring, staging: Ref) -> None:
        def visit(me: Array, chunk: Array, part: Array, visits: Array) -> None:
            (q_QN, k_QN, sees_QQ), mine = held.wait(visits), span(me, ROWS)
            scores_RQ = hopper.product(chip, q_QN.at[mine], k_QN.transpose((1, 0))) * load_tile(sees_QQ.at[mine])

            @pl.loop(0, work.heads)
            def _(n: Array) -> None:
                state_PN, sums_Q, edge_Q, v_QP = streamed.wait(visits * work.heads + n)

                def overlapped(carried: Accumulator) -> tuple[Array, Array]:
                    carried.add(q_QN.at[mine], state_PN.transpose((1, 0)))
                    return _decayed(scores_RQ, sums_Q, mine).astype(work.dtype), carried.read()

                weights_RQ, y_RP = hopper.accumulate(chip, overlapped, (ROWS, CHANNELS))
                y_RP = hopper.product(chip, weights_RQ, v_QP, y_RP * by_row(load_rows(edge_Q.at[mine]), y_RP))
                target = out.at[span(chunk * _CONSUMERS + me, ROWS), part * work.heads + n]
                hopper.store(y_RP, staging.at[me], target)  # Its fence orders the reads before the refill.
                streamed.release(visits * work.heads + n)

            held.release(visits)

        work.run(given, [v], held, streamed, visit)

    staging = plgpu.SMEM((_CONSUMERS, ROWS, CHANNELS), work.dtype)
    output = jax.ShapeDtypeStruct(v_THP.shape, work.dtype)
    return work.launch(mamba_outputs, output, staging, values=1, stages=3)(direction, v_THP)


@functools.partial(jax.jit, static_argnames="chip")
def query_gradients(direction: Direction, v_THP: Array, dy_THP: Array, *, chip: Chip) -> tuple[Array, Array, Array]:
    """Of `outputs`: the gradients of q [T, G, N], of the edge [H, T] and of the natural sums at i [H, T].

    The sums at j get theirs from the other direction. Both round the same weights alike, so the two cancel as they
    should: taken from the rounded outputs, the error would add up along the sequence.
    """
    work, length = _Work(direction, chip), len(v_THP)

    def mamba_query_gradients(
        given: Direction, v: Ref, dy: Ref, dq: Ref, d_edge: Ref, d_sums: Ref, held: Ring, streamed: Ring
    ) -> None:
        def visit(me: Array, chunk: Array, part: Array, visits: Array) -> None:
            (q_QN, k_QN, sees_QQ), rows = held.wait(visits), span(chunk * _CONSUMERS + me, ROWS)

            def add_head(n: Array, dq_RN: Array) -> Array:
                state_PN, sums_Q, edge_Q, v_QP, dy_QP = streamed.wait(visits * work.heads + n)
                head, mine = part * work.heads + n, span(hopper.unhoisted(me, n), ROWS)
                carried_RN = hopper.product(chip, dy_QP.at[mine], state_PN)
                d_edge[head, rows] = (carried_RN * load_tile(q_QN.at[mine])).sum(axis=1)
                dq_RN = lax.optimization_barrier(dq_RN + carried_RN * by_row(load_rows(edge_Q.at[mine]), dq_RN))
                scores_RQ = hopper.product(chip, dy_QP.at[mine], v_QP.transpose((1, 0)))
                weights_RQ = (_decayed(scores_RQ, sums_Q, mine) * load_tile(sees_QQ.at[mine])).astype(work.dtype)
                plgpu.commit_smem()  # Orders the reads of the vectors before their refill.
                streamed.release(visits * work.heads + n)
                within_RN = hopper.product(chip, weights_RQ, k_QN)
                d_sums[head, rows] = (within_RN * load_tile(q_QN.at[mine])).sum(axis=1)
                return dq_RN + within_RN

            dq_RN = lax.fori_loop(0, work.heads, add_head, hopper.zeros(work.size))
            hopper.store(dq_RN, q_QN.at[span(me, ROWS)], dq.at[rows, part])
            hopper.finish_stores()
            held.release(visits)

        work.run(given, [v, dy], held, streamed, visit)

    vectors = jax.ShapeDtypeStruct(direction.sums_HT.shape, jnp.float32)
    results = jax.ShapeDtypeStruct((length, work.parts, work.size), work.dtype), vectors, vectors
    parts, *others = work.launch(mamba_query_gradients, results, values=2, stages=2)(direction, v_THP, dy_THP)
    return parts.reshape(length, work.groups, -1, work.size).sum(axis=2), *others
