"""Mamba-2's scan for Ampere, Ada and Blackwell: the three kernels that `fused.py` ties together.

They are written in Pallas for its Triton backend. `states` carries each head's [P, N] state from chunk to chunk:

    states[c + 1] = across[c] * states[c] + the sum over the tokens j of chunk c of weights[j] * outer(v[j], k[j])

Within a chunk the scan is linear attention, whose operands in one direction of time are a `Direction`. With
decay[i, j] = exp2(sums[i] - sums[j]) where token i sees token j, and otherwise 0, the other two kernels compute:

    outputs:          y[i] = edge[i] * state @ q[i] + sum_j decay[i, j] * (q[i] . k[j]) * v[j]
    query_gradients:  carried[i] = dy[i] @ state,  within[i] = sum_j decay[i, j] * (dy[i] . v[j]) * k[j]
                      dq[i] = edge[i] * carried[i] + within[i], summed over the heads of a group
                      d_edge[i] = carried[i] . q[i],  d_sums[i] = within[i] . q[i]

Array names end in their dimensions: T tokens of the flattened batch, C chunks, Q a chunk's tokens, R a thread block's
part of those, J those of one step, H heads, G groups of heads that share q and k, P a head's channels, N the state's
size, and Y either of the last two. A `Ref` points to global memory. A `Chip` has the GPU's number of SMs and its
tuned sizes, or says that the kernels run in the interpreter.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from mxla.kernels import ampere
from mxla.kernels.ampere import dot, dot_transposed
from mxla.kernels.hopper import Chip, Ref, divide, quotient, tile_slice
from mxla.kernels.mamba.fused import CHANNELS, CHUNK, Direction

_ROWS = 64  # Of a chunk's tokens in one thread block.
_COLUMNS = 64  # Of the state in one thread block, except in `outputs`.

# Takes a tile of tokens as a slice of their chunk, and of all tokens. Returns their masked scores, and their values.
type Operands = Callable[[pl.Slice, pl.Slice], tuple[Array, Array]]


@functools.partial(jax.jit, static_argnames=("rows", "reverse", "chip"))
def states(
    v_THP: Array, k_TGN: Array, weights_HT: Array, across_HC: Array, *, rows: int, reverse: bool, chip: Chip
) -> Array:
    """Returns the state before each chunk, as [C, H, P, N].

    The chunks form `rows` independent sequences of equal length. `reverse` goes from a sequence's last chunk to its
    first. A thread block keeps some columns of one head's state in float32 registers.
    """
    heads, chunks = across_HC.shape
    _, groups, state_size = k_TGN.shape
    dtype = v_THP.dtype
    steps = chunks // rows  # The chunks of one sequence.
    parts = state_size // _COLUMNS

    def mamba_states(v: Ref, k: Ref, weights: Ref, across: Ref, out: Ref) -> None:
        block, part = divide(pl.program_id(0), parts)
        sequence, head = divide(block, heads)
        group = quotient(head, heads // groups)
        columns = tile_slice(part, _COLUMNS)

        def advance(step: Array, state_PN: Array) -> Array:
            """Writes out the state before this step's chunk, and returns the state after it."""
            chunk = sequence * steps + (steps - 1 - step if reverse else step)
            tokens = tile_slice(chunk, CHUNK)
            out[chunk, head, :, columns] = state_PN.astype(dtype)
            weighted_QP = (v[tokens, head].astype(jnp.float32) * weights[head, tokens][:, None]).astype(dtype)
            return state_PN * across[head, chunk] + dot(weighted_QP.T, k[tokens, group, columns])

        lax.fori_loop(0, steps, advance, jnp.zeros((CHANNELS, _COLUMNS), jnp.float32))

    output = jax.ShapeDtypeStruct((chunks, heads, CHANNELS, state_size), dtype)
    tuned = chip.tuned("ssd_states", warps=4, stages=3)
    kernel = ampere.launch(chip, mamba_states, output, blocks=rows * heads * parts, **tuned)
    return kernel(v_THP, k_TGN, weights_HT, across_HC)


class _Block:
    """The running thread block's work: some `rows` of one chunk, for the heads of one *split*.

    A split is the heads of one group, or fewer of them if there would be too few blocks. `number` counts the blocks.
    """

    def __init__(self, refs: Direction, number: Array, splits: int) -> None:
        tile, self.split = divide(number, splits)
        self.chunk = quotient(tile, CHUNK // _ROWS)
        self.rows = tile_slice(tile, _ROWS)
        self.group = quotient(self.split, splits // refs.q_TGN.shape[1])
        self._refs = refs
        self._heads = refs.sums_HT.shape[0] // splits

    def for_each_head[C](self, work: Callable[[Array, C], C], carry: C) -> C:
        """Calls `work(head, carry)` for the split's heads in turn, and returns the last carry."""
        return lax.fori_loop(0, self._heads, lambda index, carry: work(self.split * self._heads + index, carry), carry)

    def attend(self, head: Array, operands: Operands, total_RY: Array, *, step: int) -> Array:
        """Returns `total + (decay * scores) @ values`, over the chunk's tokens, taken `step` at a time.

        The exponent is capped at zero: where it would be positive the scores are zero, and the product must be finite.
        """
        sums = self._refs.sums_HT
        sums_R1 = sums[head, self.rows][:, None]

        def add_tile(tile: Array, total_RY: Array) -> Array:
            tokens = tile_slice(self.chunk * (CHUNK // step) + tile, step)
            scores_RJ, values_JY = operands(tile_slice(tile, step), tokens)
            weights_RJ = scores_RJ * jnp.exp2(jnp.minimum(sums_R1 - sums[head, tokens][None], 0.0))
            return total_RY + dot(weights_RJ.astype(values_JY.dtype), values_JY)

        return lax.fori_loop(0, CHUNK // step, add_tile, total_RY)


@functools.partial(jax.jit, static_argnames="chip")
def outputs(direction: Direction, v_THP: Array, *, chip: Chip) -> Array:
    """Returns y [T, H, P]. XLA first computes the scores q . k, which the heads of a group share."""
    q_CQGN, k_CQGN = (x.reshape(-1, CHUNK, *x.shape[1:]) for x in (direction.q_TGN, direction.k_TGN))
    scores_GCQQ = jnp.einsum("cign,cjgn->gcij", q_CQGN, k_CQGN, preferred_element_type=jnp.float32)
    scores_GTQ = scores_GCQQ.reshape(len(scores_GCQQ), -1, CHUNK) * direction.sees_TQ
    length, heads, _ = v_THP.shape
    tiles = length // _ROWS
    splits = ampere.head_splits(heads, direction.q_TGN.shape[1], tiles, chip)

    def mamba_outputs(refs: Direction, scores: Ref, v: Ref, out: Ref) -> None:
        block = _Block(refs, pl.program_id(0), splits)
        q_RN = refs.q_TGN[block.rows, block.group]

        def write_head(head: Array, _: None) -> None:
            def operands(in_chunk: pl.Slice, tokens: pl.Slice) -> tuple[Array, Array]:
                return scores[block.group, block.rows, in_chunk], v[tokens, head]

            y_RP = dot_transposed(q_RN, refs.states_CHPN[block.chunk, head]) * refs.edge_HT[head, block.rows][:, None]
            out[block.rows, head] = block.attend(head, operands, y_RP, step=32).astype(out.dtype)

        block.for_each_head(write_head, None)

    output = jax.ShapeDtypeStruct(v_THP.shape, v_THP.dtype)
    tuned = chip.tuned("ssd_outputs", warps=4, stages=2)
    return ampere.launch(chip, mamba_outputs, output, blocks=tiles * splits, **tuned)(direction, scores_GTQ, v_THP)


@functools.partial(jax.jit, static_argnames="chip")
def query_gradients(direction: Direction, v_THP: Array, dy_THP: Array, *, chip: Chip) -> tuple[Array, ...]:
    """Returns the gradients of `outputs` with respect to q [T, G, N], `edge` [H, T] and `sums` [H, T], and dy . v.

    That of `sums` is taken as if they were in base e, and is only the term for the sum at i. The call for the other
    direction of time gives the term for j. Both calls round the same weights alike, so the terms cancel as they should.

    A thread block takes one *part* of the state's columns. XLA sums the parts' shares of the [H, T] gradients.
    """
    length, groups, state_size = direction.q_TGN.shape
    heads = v_THP.shape[1]
    parts = state_size // _COLUMNS
    tiles = length // _ROWS * parts
    splits = ampere.head_splits(heads, groups, tiles, chip)

    def mamba_query_gradients(
        refs: Direction, v: Ref, dy: Ref, dq: Ref, d_edge: Ref, d_sums: Ref, dy_dot_v: Ref
    ) -> None:
        number, part = divide(pl.program_id(0), parts)
        block = _Block(refs, number, splits)
        columns = tile_slice(part, _COLUMNS)
        q_RN = refs.q_TGN[block.rows, block.group, columns].astype(jnp.float32)
        zeros_RN = jnp.zeros_like(q_RN)

        def add_head(head: Array, dq_RN: Array) -> Array:
            dy_RP = dy[block.rows, head]

            def operands(in_chunk: pl.Slice, tokens: pl.Slice) -> tuple[Array, Array]:
                sees_RJ = refs.sees_TQ[block.rows, in_chunk].astype(jnp.float32)
                return dot_transposed(dy_RP, v[tokens, head]) * sees_RJ, refs.k_TGN[tokens, block.group, columns]

            carried_RN = dot(dy_RP, refs.states_CHPN[block.chunk, head, :, columns])
            d_edge[part, head, block.rows] = (carried_RN * q_RN).sum(axis=1)
            dq_RN += carried_RN * refs.edge_HT[head, block.rows][:, None]
            within_RN = block.attend(head, operands, zeros_RN, step=16)  # More would spill registers.
            d_sums[part, head, block.rows] = (within_RN * q_RN).sum(axis=1)
            v_RP = v[block.rows, head].astype(jnp.float32)  # Any earlier, it would spill registers.
            dy_dot_v[part, head, block.rows] = (dy_RP.astype(jnp.float32) * v_RP).sum(axis=1)
            return dq_RN + within_RN

        dq[block.rows, block.split, columns] = block.for_each_head(add_head, zeros_RN).astype(dq.dtype)

    shares = jax.ShapeDtypeStruct((parts, heads, length), jnp.float32)
    results = jax.ShapeDtypeStruct((length, splits, state_size), v_THP.dtype), shares, shares, shares
    tuned = chip.tuned("ssd_query_gradients", warps=8, stages=2)
    kernel = ampere.launch(chip, mamba_query_gradients, results, blocks=tiles * splits, **tuned)
    dq_by_split, d_edge_by_part, d_sums_by_part, dy_dot_v_by_part = kernel(direction, v_THP, dy_THP)
    dq_TGN = dq_by_split.reshape(length, groups, -1, state_size).sum(axis=2)
    return dq_TGN, d_edge_by_part.sum(axis=0), d_sums_by_part.sum(axis=0), dy_dot_v_by_part[0]
