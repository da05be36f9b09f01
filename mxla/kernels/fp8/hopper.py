"""A persistent FP8 GEMM kernel for Hopper, which serves both dense matmuls and an MoE's grouped matmuls.

An operand is `Scaled`: FP8 `values`, and float32 `scales`, here one for each row and each block of BLOCK = 128 values
along the contraction. With j running over those blocks:

    y[m, n] = sum_j a.scales[j, m] * b.scales[j, n] * (a.values[m, block j] . b.values[n, block j])

The tensor cores compute each block's dot product, which is then scaled and added in float32. That keeps the bits that
a long FP8 sum would lose. A coarser scale, such as one for the whole tensor, is repeated for each block. One producer
warpgroup loads by TMA. While one consumer warpgroup adds, the other multiplies.

Expert e owns the 128-row tiles of tokens from edges[e] to edges[e + 1]. `by_rows` multiplies each tile by its expert's
weights, for outputs and input gradients. `by_experts` contracts over each expert's tiles, for weight gradients. A dense
matmul is `by_rows` with one expert. The MoE layer counts its edges in tiles of `TILE` rows
(kernels/moe/grouped.py), so `TILE` must equal BLOCK.

Array names end in their dimensions: M, N and K as in a GEMM, E experts, E1 one more than E, G the matrices of b,
R rows of tokens (in the kernel, a consumer's ROWS = 64), and C a tile's columns.

Shared parts, from kernels/hopper.py:
    Ring: a TMA pipeline of shared-memory stages, like CUTLASS's PipelineTmaAsync. The producer calls `fill`, and each
        consumer `wait` and then `release`. Their first argument counts the earlier fills, and so selects the stage.
    product(chip, a, b): a @ b, as a wgmma that is waited for.
    store(value, staging, target): an asynchronous TMA store, through the shared-memory buffer `staging`.
    by_row, by_column: broadcast a vector that has one value for each row, or for each column, over a tile.
    specialize: runs its first function in the producer warpgroup, and its second in each consumer warpgroup.
    persistent_loop: deals output tiles to the SMs in turn. `tile_coordinates` gives them a threadblock swizzle.
    Ref: a pointer to global or shared memory. Chip: the GPU's SM count and tuned sizes, or the CPU interpreter.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from mxla.kernels import hopper
from mxla.kernels.fp8.scaling import BLOCK, Scaled
from mxla.kernels.hopper import ROWS, Chip, Ref, Ring, tile_slice
from mxla.kernels.moe.grouped import tile_coordinates
from mxla.kernels.moe.rows import tile_experts

_CONSUMERS = BLOCK // ROWS
_STAGED = 64  # Columns of one store. With more, shared memory would have no room for a fourth stage.


class _Tile(NamedTuple):
    """One tile of the output, and the operands that it sums over."""

    row: Array  # Counted in tiles, as is the column.
    column: Array
    right: Array | int  # Which of the right operand's matrices.
    out: Array | int  # Which of the output's matrices.
    first: Array | int  # The first block of the contraction.
    steps: Array | int  # How many blocks of the contraction.


@functools.partial(jax.jit, static_argnames=("dtype", "by_rows", "by_column", "chip"))
def _grouped(
    a: Scaled, b: Scaled, edges_E1: Array, *, dtype: DTypeLike, by_rows: bool, by_column: bool, chip: Chip
) -> Array:
    """Multiplies a [M, K] by b [G, N, K], both in whole blocks, with scales [K / 128, M] and [G, K / 128, N].

    With `by_rows`, the edges group the rows of `a`, and the result is [1, M, N]. Without, they group the contraction,
    and it is [E, M, N]. Without `by_column`, the 128 columns of each block of the result share their scales of `b`.
    """
    height, depth = a.values.shape
    width = b.values.shape[1]
    experts = len(edges_E1) - 1
    # An output tile is one or two blocks wide. Two need two accumulators, which on jax 0.11.2 spill from the registers
    # in a loop of unknown length, such as that over an expert's tokens.
    blocks_per_tile = 2 if by_rows and width % (2 * BLOCK) == 0 else 1
    rows = height // BLOCK
    columns = width // (blocks_per_tile * BLOCK)
    # `stages` is the ring's depth, and `band` is the size of the threadblock swizzle.
    # Both are defaults, which the chip's tuned table may override under this name.
    stages = 4 if jnp.dtype(dtype).itemsize == 2 else 3  # A wider result needs the room for its staging.
    tuned = chip.tuned(f"fp8_product/{blocks_per_tile * BLOCK}", stages=stages, band=8)

    def fp8_product(a: Scaled, b: Scaled, edges: Ref, expert_of: Ref, out: Ref, ring: Ring, staging: Ref) -> None:
        def run(process: Callable[[_Tile, Array], None]) -> None:
            """Calls `process(tile, steps done)` on each of this thread block's output tiles."""

            def body(number: Array, steps_done: Array) -> Array:
                if by_rows:
                    row, column = tile_coordinates(number, edges[experts], columns, tuned["band"])
                    tile = _Tile(row, column, right=expert_of[row], out=0, first=0, steps=depth // BLOCK)
                else:
                    expert, within_expert = hopper.divide(number, rows * columns)
                    row, column = tile_coordinates(within_expert, rows, columns, tuned["band"])
                    first = edges[expert]
                    steps = edges[expert + 1] - edges[expert]
                    tile = _Tile(row, column, right=0, out=expert, first=first, steps=steps)
                process(tile, steps_done)
                return steps_done + tile.steps

            # By rows, the tiles after the last expert's are skipped, and their part of the output stays unwritten.
            all_rows = edges[experts] if by_rows else experts * rows
            hopper.persistent_loop(all_rows * columns, chip, body, carry=jnp.int32(0))

        def load(tile: _Tile, steps_done: Array) -> None:
            """The producer's work for one tile. `steps_done` counts the ring's fills for earlier tiles."""

            @pl.loop(0, tile.steps)
            def _(step: Array) -> None:
                block = tile.first + step
                b_slices = [tile_slice(tile.column * blocks_per_tile + n, BLOCK) for n in range(blocks_per_tile)]
                ring.fill(
                    steps_done + step,
                    a.values.at[tile_slice(tile.row, BLOCK), tile_slice(block, BLOCK)],
                    a.scales.at[block, tile_slice(tile.row, BLOCK)],
                    *(b.values.at[tile.right, b_rows, tile_slice(block, BLOCK)] for b_rows in b_slices),
                    *(b.scales.at[tile.right, block, b_rows] for b_rows in b_slices),
                )

        def consume(warpgroup: Array, tile: _Tile, steps_done: Array) -> None:
            """A consumer's work for its 64 rows of one tile: scale and add each block's product, then store."""

            def store(block: int, y_RC: Array) -> None:
                """Writes the tile's block of columns with this number."""
                rows = tile_slice(tile.row * _CONSUMERS + warpgroup, ROWS)
                for start in range(0, BLOCK, _STAGED):
                    columns = pl.ds((tile.column * blocks_per_tile + block) * BLOCK + start, _STAGED)
                    target = out.at[tile.out, rows, columns]
                    hopper.store(y_RC[:, start : start + _STAGED], staging.at[warpgroup], target)

            def add(step: Array, totals: list[Array]) -> list[Array]:
                left, left_scales, *right = ring.wait(steps_done + step)
                scales_R = hopper.load_rows(left_scales.at[tile_slice(warpgroup, ROWS)])
                right_values = right[:blocks_per_tile]
                right_scales = right[blocks_per_tile:]
                sums: list[Array] = []
                for total_RC, values, scales in zip(totals, right_values, right_scales, strict=True):
                    factors_R = scales_R if by_column else scales_R * scales[0]
                    if sums:
                        # With this use of the first sum, ptxas cannot put it off until after the second product, for
                        # which the registers have no room.
                        pl.when(step == tile.steps - 1)(functools.partial(store, 0, sums[0]))
                    y_RC = hopper.product(chip, left.at[tile_slice(warpgroup, ROWS)], values.transpose((1, 0)))
                    y_RC *= hopper.by_row(factors_R, y_RC)
                    sums.append(total_RC + (y_RC * hopper.by_column(scales, y_RC) if by_column else y_RC))
                plgpu.commit_smem()  # Orders the scales' reads before the refill.
                ring.release(steps_done + step)
                return sums

            results = lax.fori_loop(0, tile.steps, add, [hopper.zeros(columns=BLOCK)] * blocks_per_tile)
            store(blocks_per_tile - 1, results[-1])

        hopper.specialize(
            _CONSUMERS, [ring], lambda: run(load), lambda warpgroup: run(functools.partial(consume, warpgroup))
        )

    left = ((BLOCK, BLOCK), a.values.dtype)
    right = ((BLOCK, BLOCK), b.values.dtype)
    scales = ((BLOCK,), jnp.float32)
    stage_tiles = [left, scales] + [right] * blocks_per_tile + [scales] * blocks_per_tile
    ring = Ring.of(*stage_tiles, stages=tuned["stages"], consumers=_CONSUMERS)
    kernel = hopper.launch(
        chip,
        fp8_product,
        blocks=chip.multiprocessors,
        warpgroups=_CONSUMERS + 1,
        out_type=jax.ShapeDtypeStruct((1 if by_rows else experts, height, width), dtype),
        scratch_types=(ring, plgpu.SMEM((_CONSUMERS, ROWS, _STAGED), dtype)),
    )
    return kernel(a, b, edges_E1, tile_experts(edges_E1, rows))


def _in_blocks(x: Scaled) -> Scaled:
    """Pads an operand to whole blocks, and gives it a scale for each block of each row, as [..., blocks, rows]."""
    *leading, rows, depth = x.values.shape
    padding = [(0, 0)] * len(leading) + [(0, -rows % BLOCK)]
    scales = jnp.broadcast_to(x.row_scales, (*leading, rows, -(-depth // BLOCK)))
    return Scaled(jnp.pad(x.values, [*padding, (0, -depth % BLOCK)]), jnp.pad(scales, [*padding, (0, 0)]).mT)


def _as_one_group(x: Scaled) -> Scaled:
    return Scaled(x.values[None], x.scales[None])


def by_rows(a: Scaled, b: Scaled, edges_E1: Array, dtype: DTypeLike, *, chip: Chip) -> Array:
    """Multiplies each row of a [R, K] by its expert's matrix in b [E, N, K], and returns [R, N].

    The result's rows after the last expert's tiles are uninitialised.
    """
    y_1RN = hopper.call(
        _grouped, chip, _in_blocks(a), _in_blocks(b), edges_E1, dtype=dtype, by_rows=True, by_column=b.varies_by_row
    )
    return y_1RN[0, : len(a.values), : b.values.shape[1]]


def by_experts(a: Scaled, b: Scaled, edges_E1: Array, dtype: DTypeLike, *, chip: Chip) -> Array:
    """Contracts a [M, R] with b [N, R] over each expert's rows, and returns [E, M, N]."""
    y_EMN = hopper.call(
        _grouped,
        chip,
        _in_blocks(a),
        _as_one_group(_in_blocks(b)),
        edges_E1,
        dtype=dtype,
        by_rows=False,
        by_column=b.varies_by_row,
    )
    return y_EMN[:, : len(a.values), : len(b.values)]


def product(a: Scaled, b: Scaled, dtype: DTypeLike, *, chip: Chip) -> Array:
    """Multiplies a [M, K] by b [N, K], and returns [M, N]."""
    one_expert = _as_one_group(b)
    edges_E1 = jnp.array([0, -(-len(a.values) // BLOCK)], jnp.int32)  # That expert has all tiles of rows.
    return by_rows(a, one_expert, edges_E1, dtype, chip=chip)
