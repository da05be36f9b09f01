"""Flash attention for Ampere, Ada and Blackwell, after FlashAttention-2 (Dao, 2023). It skips tiles between documents.

The three kernels are written in Pallas for its Triton backend, which pipelines the loads and picks each GPU's matmul
instruction. They work in base 2. With do the output's gradient, and delta = rowsum(out * do) - dlse:

    forward:          s = scale * log2(e) * q @ k.T,  lse = log2(rowsum(exp2(s))),  p = exp2(s - lse),  out = p @ v
    query_gradients:  ds = p * (do @ v.T - delta),  dq = scale * ds @ k
    key_gradients:    dk = scale * ds.T @ q,  dv = p.T @ do

`Scoring` adds any soft-cap to s. A sink enters only the forward kernel's last step, and reaches the others through lse.

They see a batch as one sequence. The mask is `Intervals`: each token's range start <= p < stop on the other side of
attention. A thread block *holds* one tile of tokens, and *streams* the `TileRange` of tiles that their intervals touch.
Blocks start with the longest first. Nothing is added atomically, so results repeat bit for bit. `flash.attention` pads
the operands and ties the kernels together, and `Saved` is what their backward pass reads.

Array names end in their dimensions: T tokens, H query heads, G key/value heads, K key size, V value size, N held tiles,
R a held tile's tokens and C a streamed tile's. A `Ref` points to global memory, and a `Chip` has the GPU's number of
SMs and its tuned sizes, or says that the kernels run in the interpreter.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from mxla.kernels import ampere
from mxla.kernels.ampere import dot, dot_transposed
from mxla.kernels.attention.flash import FlashKernels
from mxla.kernels.attention.mask import Intervals
from mxla.kernels.attention.tiles import NO_MAX, Saved, Scoring, TileRange, by_falling_steps, finish
from mxla.kernels.hopper import Chip, Ref, divide, quotient, tile_slice

type Masked = Callable[[Array, float], Array]  # Replaces a tile's entries outside the mask by a value.


class Tiling(NamedTuple):
    """One kernel's sizes. The field names are keys in the tuned tables."""

    held: int  # Tokens in a held tile.
    streamed: int  # Tokens in a streamed tile.
    warps: int
    stages: int  # Of the pipeline in shared memory, of which an L40S or an RTX has 99 KiB.


# The defaults of each kernel, by the larger of the key and value sizes. Larger tiles would spill registers.
_TILINGS = {
    "forward": {64: Tiling(128, 64, 4, 3), 128: Tiling(128, 64, 8, 3), 256: Tiling(32, 16, 8, 2)},
    "query_gradients": {64: Tiling(128, 32, 4, 3), 128: Tiling(128, 32, 8, 3), 256: Tiling(64, 16, 8, 2)},
    "key_gradients": {64: Tiling(128, 32, 8, 3), 128: Tiling(64, 32, 8, 3), 256: Tiling(32, 16, 8, 2)},
}
LARGEST_HEAD = max(_TILINGS["forward"])


def tiling_of(kernel: str, sizes: tuple[int, ...], chip: Chip) -> Tiling:
    """Returns a kernel's default sizes for heads of these key and value sizes, overridden by the chip's tuned table."""
    default = _TILINGS[kernel][max(sizes)]
    return Tiling(**chip.tuned(f"flash2_{kernel}/{sizes[0]}x{sizes[1]}", **default._asdict()))


def kernels(key_size: int, value_size: int, chip: Chip) -> FlashKernels:
    """Returns the kernels for heads of these sizes, which are padded to powers of two."""
    sizes = max(pl.next_power_of_2(key_size), 64), max(pl.next_power_of_2(value_size), 64)
    tilings = {kernel: tiling_of(kernel, sizes, chip) for kernel in _TILINGS}

    def backward(saved: Saved, keys: Intervals, queries: Intervals, **scoring: Any) -> tuple[Array, ...]:
        dq = query_gradients(saved, keys, **scoring, tiling=tilings["query_gradients"], chip=chip)
        return dq, *key_gradients(saved, queries, **scoring, tiling=tilings["key_gradients"], chip=chip)

    multiple = math.lcm(*(math.lcm(tiling.held, tiling.streamed) for tiling in tilings.values()))
    return FlashKernels(*sizes, multiple, functools.partial(forward, tiling=tilings["forward"], chip=chip), backward)


class _Work(NamedTuple):
    """The mask and the held tiles, as the kernels read them."""

    start_T: Ref
    stop_T: Ref
    items_N5: Ref  # From the longest held tile to the shortest: its number, and the fields of its `TileRange`.

    @classmethod
    def of(cls, intervals: Intervals, tiling: Tiling) -> "_Work":
        ranges = TileRange.of(intervals, tiling.held, tiling.streamed)
        tile_N = by_falling_steps(ranges.steps)
        return cls(*intervals, jnp.stack([tile_N, *(field_N[tile_N] for field_N in ranges)], axis=1))


class _Block:
    """The running thread block's work: the held tile of tokens `rows`, for the head `head` among `heads`."""

    def __init__(self, work: _Work, heads: int, tiling: Tiling) -> None:
        item, self.head = divide(pl.program_id(0), heads)
        tile, *fields = (work.items_N5[item, field] for field in range(5))
        self.rows = tile_slice(tile, tiling.held)
        self._range = TileRange(*fields)
        self._work = work
        self._streamed = tiling.streamed

    def stream[C](self, step: Callable[[pl.Slice, Masked, C], C], carry: C) -> C:
        """Calls `step(tokens, masked, carry)` for each streamed tile, and returns the last carry.

        The tiles that need no mask have a loop of their own, in which `masked` does nothing.
        """
        first, steps, unmasked_start, unmasked_stop = self._range
        inner_start = jnp.clip(unmasked_start, first, first + steps)
        inner_steps = jnp.clip(unmasked_stop, inner_start, first + steps) - inner_start
        start_R1, stop_R1 = (x[self.rows][:, None] for x in (self._work.start_T, self._work.stop_T))

        def inner(index: Array, carry: C) -> C:
            return step(tile_slice(inner_start + index, self._streamed), lambda x_RC, _: x_RC, carry)

        def edge(index: Array, carry: C) -> C:
            tile = first + index + jnp.where(first + index < inner_start, 0, inner_steps)
            position_1C = (tile * self._streamed + jnp.arange(self._streamed))[None]
            visible_RC = (start_R1 <= position_1C) & (position_1C < stop_R1)
            return step(tile_slice(tile, self._streamed), lambda x_RC, fill: jnp.where(visible_RC, x_RC, fill), carry)

        return lax.fori_loop(0, steps - inner_steps, edge, lax.fori_loop(0, inner_steps, inner, carry))


def _launch(
    chip: Chip, body: Callable[..., None], outputs: Any, operands: Any, mask: Intervals, heads: int, tiling: Tiling
) -> Any:
    """Runs `body(operands, work, *outputs)` in one thread block for each held tile of each of the `heads`."""
    blocks = heads * len(mask.start) // tiling.held
    kernel = ampere.launch(chip, body, outputs, blocks=blocks, warps=tiling.warps, stages=tiling.stages)
    return kernel(operands, _Work.of(mask, tiling))


@functools.partial(jax.jit, static_argnames=("scale", "softcap", "tiling", "chip"))
def forward(
    q_THK: Array,
    k_TGK: Array,
    v_TGV: Array,
    visible_keys: Intervals,
    sinks_H: Array | None = None,
    *,
    scale: float,
    softcap: float | None = None,
    tiling: Tiling,
    chip: Chip,
) -> tuple[Array, Array]:
    """Returns the output [T, H, V] and the log-sum-exp of the scores [H, T], in base 2. `scale` must be positive."""
    length, heads, _ = q_THK.shape
    _, groups, value_size = v_TGV.shape
    dtype = q_THK.dtype
    scoring = Scoring(scale, softcap)

    def attention_forward(operands: tuple[Ref, ...], work: _Work, out: Ref, lse: Ref) -> None:
        q, k, v, sinks = operands
        block = _Block(work, heads, tiling)
        group = quotient(block.head, heads // groups)
        q_RK = q[block.rows, block.head]

        def add_tile(keys: pl.Slice, masked: Masked, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            """One step of the online softmax, whose state is the unnormalised output, the maximum and the sum."""
            o_RV, old_max_R, sum_R = carry
            s_RC = masked(scoring.squashed(dot_transposed(q_RK, k[keys, group])), -jnp.inf)
            max_R = jnp.maximum(old_max_R, s_RC.max(axis=1) * scoring.factor)
            p_RC = jnp.exp2(s_RC * scoring.factor - max_R[:, None])
            rescale_R = jnp.exp2(old_max_R - max_R)
            o_RV = o_RV * rescale_R[:, None] + dot(p_RC.astype(dtype), v[keys, group])
            return o_RV, max_R, sum_R * rescale_R + p_RC.sum(axis=1)

        zeros_R = jnp.zeros(tiling.held, jnp.float32)
        empty = jnp.zeros((tiling.held, value_size), jnp.float32), zeros_R + NO_MAX, zeros_R
        o_RV, max_R, sum_R = block.stream(add_tile, empty)
        factor_R, lse[block.head, block.rows] = finish(max_R, sum_R, None if sinks is None else sinks[block.head])
        out[block.rows, block.head] = (o_RV * factor_R[:, None]).astype(dtype)

    outputs = (
        jax.ShapeDtypeStruct((length, heads, value_size), dtype),
        jax.ShapeDtypeStruct((heads, length), jnp.float32),
    )
    return _launch(chip, attention_forward, outputs, (q_THK, k_TGK, v_TGV, sinks_H), visible_keys, heads, tiling)


@functools.partial(jax.jit, static_argnames=("scale", "softcap", "tiling", "chip"))
def query_gradients(
    saved: Saved, visible_keys: Intervals, *, scale: float, softcap: float | None = None, tiling: Tiling, chip: Chip
) -> Array:
    """Returns dq [T, H, K]."""
    heads = saved.q_THK.shape[1]
    groups = saved.k_TGK.shape[1]
    dtype = saved.q_THK.dtype
    scoring = Scoring(scale, softcap)

    def attention_query_gradients(saved: Saved, work: _Work, dq: Ref) -> None:
        block = _Block(work, heads, tiling)
        group = quotient(block.head, heads // groups)
        q_RK, do_RV = (x[block.rows, block.head] for x in (saved.q_THK, saved.do_THV))
        lse_R1, delta_R1 = (x[block.head, block.rows][:, None] for x in (saved.lse_HT, saved.delta_HT))

        def add_tile(keys: pl.Slice, masked: Masked, dq_RK: Array) -> Array:
            k_CK = saved.k_TGK[keys, group]
            s_RC = scoring.squashed(dot_transposed(q_RK, k_CK))
            p_RC = masked(jnp.exp2(s_RC * scoring.factor - lse_R1), 0.0)
            ds_RC = scoring.through_cap(p_RC, s_RC) * (dot_transposed(do_RV, saved.v_TGV[keys, group]) - delta_R1)
            return dq_RK + dot(ds_RC.astype(dtype), k_CK)

        dq_RK = block.stream(add_tile, jnp.zeros(q_RK.shape, jnp.float32))
        dq[block.rows, block.head] = (dq_RK * scale).astype(dtype)

    output = jax.ShapeDtypeStruct(saved.q_THK.shape, dtype)
    return _launch(chip, attention_query_gradients, output, saved, visible_keys, heads, tiling)


@functools.partial(jax.jit, static_argnames=("scale", "softcap", "tiling", "chip"))
def key_gradients(
    saved: Saved, visible_queries: Intervals, *, scale: float, softcap: float | None = None, tiling: Tiling, chip: Chip
) -> tuple[Array, Array]:
    """Returns dk [T, G, K] and dv [T, G, V]. Here a tile's rows are keys, and its columns queries.

    A block sums over a *split* of one key/value head's query heads: all of them, or fewer if there would be too few
    blocks. XLA then sums over the splits.
    """
    length, heads, key_size = saved.q_THK.shape
    _, groups, value_size = saved.v_TGV.shape
    dtype = saved.q_THK.dtype
    scoring = Scoring(scale, softcap)
    splits = ampere.head_splits(heads, groups, length // tiling.held, chip)
    heads_per_split = heads // splits

    def attention_key_gradients(saved: Saved, work: _Work, dk: Ref, dv: Ref) -> None:
        block = _Block(work, splits, tiling)
        group = quotient(block.head, splits // groups)
        k_RK, v_RV = (x[block.rows, group] for x in (saved.k_TGK, saved.v_TGV))

        def add_tile(head: Array, queries: pl.Slice, masked: Masked, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            dk_RK, dv_RV = sums
            q_CK, do_CV = (x[queries, head] for x in (saved.q_THK, saved.do_THV))
            lse_1C, delta_1C = (x[head, queries][None] for x in (saved.lse_HT, saved.delta_HT))
            s_RC = scoring.squashed(dot_transposed(k_RK, q_CK))
            p_RC = masked(jnp.exp2(s_RC * scoring.factor - lse_1C), 0.0)
            dv_RV += dot(p_RC.astype(dtype), do_CV)
            ds_RC = scoring.through_cap(p_RC, s_RC) * (dot_transposed(v_RV, do_CV) - delta_1C)
            return dk_RK + dot(ds_RC.astype(dtype), q_CK), dv_RV

        def add_head(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            return block.stream(functools.partial(add_tile, block.head * heads_per_split + index), sums)

        zeros = jnp.zeros(k_RK.shape, jnp.float32), jnp.zeros(v_RV.shape, jnp.float32)
        dk_RK, dv_RV = lax.fori_loop(0, heads_per_split, add_head, zeros)
        dk[block.rows, block.head] = (dk_RK * scale).astype(dtype)
        dv[block.rows, block.head] = dv_RV.astype(dtype)

    outputs = tuple(jax.ShapeDtypeStruct((length, splits, size), dtype) for size in (key_size, value_size))
    by_split = _launch(chip, attention_key_gradients, outputs, saved, visible_queries, splits, tiling)
    dk_TGK, dv_TGV = (x.reshape(length, groups, -1, x.shape[-1]).sum(axis=2) for x in by_split)
    return dk_TGK, dv_TGV
