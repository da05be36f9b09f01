"""The Hopper kernels for the part of Mamba-2's scan that is parallel over chunks.

Within a chunk the scan is linear attention, and so is each of its gradients, with the roles or the time reversed. For
tokens i and j of one chunk, and one head, with `state` the [P, N] state that enters the chunk:

    decay[i, j] = exp2(sums[i] - sums[j]) where i sees j, and otherwise 0
    y[i]        = edge[i] * state @ q[i] + sum_j decay[i, j] * (q[i] . k[j]) * v[j]

`sums` is the running sum of the log decay, `edge` the decay from the entering state to a token, and v is Mamba's x.
A `Direction` holds them. `outputs` computes y. For its gradient dy, `query_gradients` computes:

    carried[i] = dy[i] @ state
    within[i]  = sum_j decay[i, j] * (dy[i] . v[j]) * k[j]
    dq[i]      = edge[i] * carried[i] + within[i], summed over the heads of a group
    d_edge[i]  = carried[i] . q[i]
    d_sums[i]  = within[i] . q[i]

A thread block keeps a chunk's q, k and mask in shared memory (`chunk_ring`), and loops over the heads that share them
(`head_ring`). One producer warpgroup loads by TMA, and two consumer warpgroups each take half of the chunk's tokens.

Array names end in their dimensions: T tokens of the flattened batch, C chunks, Q a chunk's tokens, R a consumer's half
of those (ROWS = 64), H heads, G groups of heads that share q and k, P a head's channels, and N the state's size.

Shared parts, from kernels/hopper.py:
    Ring: a TMA pipeline of shared-memory stages, like CUTLASS's PipelineTmaAsync. The producer calls `fill`, and each
        consumer `wait` and then `release`. Their first argument counts the earlier fills, and so selects the stage.
    accumulate, Accumulator: float32 registers. `add(a, b)` issues an asynchronous wgmma, and `read()` waits for it.
    product(chip, a, b, start): start + a @ b, as a wgmma that is waited for.
    store(value, staging, target): an asynchronous TMA store, through the shared-memory buffer `staging`.
        `finish_stores` waits until that buffer may be written again.
    load_tile, load_rows: load a consumer's tile, or one value for each of its rows, into registers.
    by_row, by_column: broadcast a vector that has one value for each row, or for each column, over a tile.
    unhoisted(x, counter): x, in a form that stops the compiler from keeping derived addresses in registers.
    specialize: runs its first function in the producer warpgroup, and its second in each consumer warpgroup.
    Ref: a pointer to global or shared memory. Chip: the GPU's SM count and tuned sizes, or the CPU interpreter.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxla.kernels import hopper
from mxla.kernels.hopper import ROWS, Accumulator, Chip, Ref, Ring, by_row, load_rows, load_tile, tile_slice
from mxla.kernels.mamba.fused import CHANNELS, CHUNK, Direction

_CONSUMERS = CHUNK // ROWS


class _Schedule:
    """Deals (chunk, head split) work items to persistent blocks, and loads their tiles.

    A head split is the heads of one group, or fewer of them if SMs would stand idle. `items_done` counts the items that
    a block has finished, and indexes the rings.

    A consumer's `wait` returns a ring's tiles in the order in which `launch` declares them and `run` fills them: q, k
    and the mask from the chunk ring, and the state, `sums`, `edge` and then the `values` from the head ring.
    """

    def __init__(self, direction: Direction, chip: Chip) -> None:
        self.chip = chip
        self.dtype = direction.q_TGN.dtype
        self.groups = direction.q_TGN.shape[1]
        self.chunks, heads, _, self.state_size = direction.states_CHPN.shape
        split_counts = (splits for splits in range(self.groups, heads + 1, self.groups) if heads % splits == 0)

        def duration(splits: int) -> int:
            """Estimates the kernel's time in heads. Loading a chunk's q, k and mask takes as long as two heads."""
            return -(-self.chunks * splits // chip.multiprocessors) * (heads // splits + 2)

        self.splits = min(split_counts, key=duration)
        self.heads_per_split = heads // self.splits

    def launch(self, body: Callable[..., None], outputs: Any, *more_scratch: Any, values: int, stages: int) -> Any:
        """Wraps `body` as a kernel whose scratch is the chunk ring, the head ring, and `more_scratch`.

        `values` counts the [T, H, P] operands that are loaded for each head. `stages` is the head ring's default
        depth, which a table of tuned sizes may override under the name of `body`.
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

    def run(
        self, refs: Direction, values: list[Ref], chunk_ring: Ring, head_ring: Ring, compute: Callable[..., None]
    ) -> None:
        """Runs the kernel's warpgroups over this block's work items.

        The producer loads each item, with a tile of each of `values` for each head. Each consumer calls
        `compute(warpgroup, chunk, split, items_done)`.
        """

        def for_each_item(work: Callable[..., None]) -> None:
            def body(number: Array, items_done: Array) -> Array:
                chunk, split = hopper.divide(number, self.splits)
                work(chunk, split, items_done)
                return items_done + 1

            hopper.persistent_loop(self.chunks * self.splits, self.chip, body, carry=jnp.int32(0))

        def load(chunk: Array, split: Array, items_done: Array) -> None:
            tokens = tile_slice(chunk, CHUNK)
            group = hopper.quotient(split, self.splits // self.groups)
            chunk_ring.fill(
                items_done, refs.q_TGN.at[tokens, group], refs.k_TGN.at[tokens, group], refs.sees_TQ.at[tokens]
            )

            # With a short loop of known length, LLVM would unroll it and spill the producer's 24 registers.
            @pl.loop(0, hopper.unhoisted(jnp.int32(self.heads_per_split), items_done))
            def _(head_index: Array) -> None:
                head = split * self.heads_per_split + head_index
                vectors = (x.at[head, tokens] for x in (refs.sums_HT, refs.edge_HT))
                tiles = (x.at[tokens, head] for x in values)
                head_ring.fill(
                    items_done * self.heads_per_split + head_index, refs.states_CHPN.at[chunk, head], *vectors, *tiles
                )

        rings = chunk_ring, head_ring
        hopper.specialize(
            _CONSUMERS,
            rings,
            lambda: for_each_item(load),
            lambda warpgroup: for_each_item(functools.partial(compute, warpgroup)),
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

    # This function's name is the kernel's key in the tables of tuned sizes, as is that of `mamba_query_gradients`.
    def mamba_outputs(refs: Direction, v: Ref, out: Ref, chunk_ring: Ring, head_ring: Ring, staging: Ref) -> None:
        def compute(warpgroup: Array, chunk: Array, split: Array, items_done: Array) -> None:
            q_QN, k_QN, sees_QQ = chunk_ring.wait(items_done)
            my_rows = tile_slice(warpgroup, ROWS)
            scores_RQ = hopper.product(chip, q_QN.at[my_rows], k_QN.transpose((1, 0))) * load_tile(sees_QQ.at[my_rows])

            @pl.loop(0, schedule.heads_per_split)
            def _(head_index: Array) -> None:
                state_PN, sums_Q, edge_Q, v_QP = head_ring.wait(items_done * schedule.heads_per_split + head_index)

                def overlapped(carried: Accumulator) -> tuple[Array, Array]:
                    """Returns the decayed scores, and q @ state.T, which runs while they are computed."""
                    carried.add(q_QN.at[my_rows], state_PN.transpose((1, 0)))
                    return _decayed(scores_RQ, sums_Q, my_rows).astype(schedule.dtype), carried.read()

                weights_RQ, y_RP = hopper.accumulate(chip, overlapped, (ROWS, CHANNELS))
                y_RP = hopper.product(chip, weights_RQ, v_QP, start=y_RP * by_row(load_rows(edge_Q.at[my_rows]), y_RP))
                target = out.at[
                    tile_slice(chunk * _CONSUMERS + warpgroup, ROWS), split * schedule.heads_per_split + head_index
                ]
                hopper.store(y_RP, staging.at[warpgroup], target)  # Its fence orders the reads before the refill.
                head_ring.release(items_done * schedule.heads_per_split + head_index)

            chunk_ring.release(items_done)

        schedule.run(refs, [v], chunk_ring, head_ring, compute)

    staging = plgpu.SMEM((_CONSUMERS, ROWS, CHANNELS), schedule.dtype)
    output = jax.ShapeDtypeStruct(v_THP.shape, schedule.dtype)
    return schedule.launch(mamba_outputs, output, staging, values=1, stages=3)(direction, v_THP)


@functools.partial(jax.jit, static_argnames="chip")
def query_gradients(direction: Direction, v_THP: Array, dy_THP: Array, *, chip: Chip) -> tuple[Array, ...]:
    """Returns the gradients of `outputs` with respect to q [T, G, N], `edge` [H, T] and `sums` [H, T], and dy . v.

    That of `sums` is taken as if they were in base e, and is only one of two terms: decay[i, j] has both sums[i] and
    sums[j]. This call gives the term for i, and the call for the other direction of time gives the term for j.
    Both calls round the same weights alike, so the two terms cancel as they should. If they were taken from the rounded
    outputs, the error would add up along the sequence.
    """
    schedule = _Schedule(direction, chip)
    length = len(v_THP)

    def mamba_query_gradients(refs: Direction, v: Ref, dy: Ref, *outputs_and_rings: Any) -> None:
        dq, d_edge, d_sums, dy_dot_v, chunk_ring, head_ring = outputs_and_rings

        def compute(warpgroup: Array, chunk: Array, split: Array, items_done: Array) -> None:
            q_QN, k_QN, sees_QQ = chunk_ring.wait(items_done)
            rows = tile_slice(chunk * _CONSUMERS + warpgroup, ROWS)

            def add_head(head_index: Array, dq_RN: Array) -> Array:
                state_PN, sums_Q, edge_Q, v_QP, dy_QP = head_ring.wait(
                    items_done * schedule.heads_per_split + head_index
                )
                head = split * schedule.heads_per_split + head_index
                my_rows = tile_slice(hopper.unhoisted(warpgroup, head_index), ROWS)
                dy_dot_v[head, rows] = (load_tile(dy_QP.at[my_rows]) * load_tile(v_QP.at[my_rows])).sum(axis=1)
                carried_RN = hopper.product(chip, dy_QP.at[my_rows], state_PN)
                d_edge[head, rows] = (carried_RN * load_tile(q_QN.at[my_rows])).sum(axis=1)
                dq_RN = lax.optimization_barrier(dq_RN + carried_RN * by_row(load_rows(edge_Q.at[my_rows]), dq_RN))
                scores_RQ = hopper.product(chip, dy_QP.at[my_rows], v_QP.transpose((1, 0)))
                weights_RQ = (_decayed(scores_RQ, sums_Q, my_rows) * load_tile(sees_QQ.at[my_rows])).astype(
                    schedule.dtype
                )
                plgpu.commit_smem()  # Orders the reads of this head's tiles before their refill.
                head_ring.release(items_done * schedule.heads_per_split + head_index)
                within_RN = hopper.product(chip, weights_RQ, k_QN)
                d_sums[head, rows] = (within_RN * load_tile(q_QN.at[my_rows])).sum(axis=1)
                return dq_RN + within_RN

            dq_RN = lax.fori_loop(0, schedule.heads_per_split, add_head, hopper.zeros(columns=schedule.state_size))
            # q is no longer needed, so dq goes out through its shared memory.
            hopper.store(dq_RN, staging=q_QN.at[tile_slice(warpgroup, ROWS)], target=dq.at[rows, split])
            hopper.finish_stores()
            chunk_ring.release(items_done)

        schedule.run(refs, [v, dy], chunk_ring, head_ring, compute)

    vectors = [jax.ShapeDtypeStruct(direction.sums_HT.shape, jnp.float32)] * 3
    results = jax.ShapeDtypeStruct((length, schedule.splits, schedule.state_size), schedule.dtype), *vectors
    kernel = schedule.launch(mamba_query_gradients, results, values=2, stages=2)
    dq_by_split, d_edge_HT, d_sums_HT, dy_dot_v_HT = kernel(direction, v_THP, dy_THP)
    dq_TGN = dq_by_split.reshape(length, schedule.groups, -1, schedule.state_size).sum(axis=2)
    return dq_TGN, d_edge_HT, d_sums_HT, dy_dot_v_HT
