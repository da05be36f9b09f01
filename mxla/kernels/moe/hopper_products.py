"""Persistent grouped matmuls for Hopper, with the activation and its gradient in their epilogues.

One warpgroup loads. Two multiply, each 64 rows by one or two blocks of 128 columns. While they finish
a tile, the loads of the next are under way.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxla.kernels import hopper
from mxla.kernels.hopper import ROWS, Chip, Ref, Ring, by_row, span
from mxla.kernels.moe.rows import ExpertRows, hidden_units, tile_experts, with_gradients

_CONSUMERS = 2
TILE = _CONSUMERS * ROWS  # Rows of an output tile.
COLUMNS = TILE  # Columns of a block.

type Visit = Callable[[Array, Array, Array], None]


class Blocking(NamedTuple):
    """What can be tuned in a grouped matmul. The field names are keys in the tuned tables."""

    stages: int  # Slots in shared memory.
    depth: int  # The part of the contraction that a slot holds.
    band: int  # Rows of tiles in a band: see `tile_coordinates`.


def _blocking(chip: Chip, kernel: str, *, stages: int) -> Blocking:
    return Blocking(**chip.tuned(f"moe_{kernel}", stages=stages, depth=64, band=8))


def _blocks_at_once(columns: int) -> int:
    """Returns how many blocks of 128 columns a tile takes: two if they divide the width, else one."""
    return 2 if columns % (2 * COLUMNS) == 0 else 1


def tile_coordinates(number: Array, rows: Array | int, columns: int, band: int) -> tuple[Array, Array]:
    """Returns the row and column of the output tile with this number (a threadblock swizzle).

    Tiles are numbered down bands of `band` rows, so that those in flight share their operands in L2.
    """
    top = hopper.quotient(number, band * columns) * band
    within = hopper.remainder(number, band * columns)
    height = jnp.minimum(band, rows - top)
    return top + lax.rem(within, height), lax.div(within, height)


class _GroupedMatmul:
    """The schedule, loads and main loop of `a[rows] @ w[their expert]`. Each kernel adds its own epilogue.

    The output has `columns` columns of tiles. `blocks(column)` numbers the 128-column blocks of `w` that such a tile
    takes.
    """

    def __init__(
        self,
        a: Array,
        chip: Chip,
        blocking: Blocking,
        columns: int,
        blocks: Callable[[Any], Sequence[Any]],
        *,
        transposed: bool,
    ) -> None:
        self.chip = chip
        self.columns = columns
        self.blocks = blocks
        self.transposed = transposed
        self.blocking = blocking
        self.steps = a.shape[1] // blocking.depth
        self.dtype = a.dtype

    def ring(self) -> Ring:
        """Returns a ring whose slots hold a tile of `a` and each of its blocks of `w`."""
        stages, depth, _ = self.blocking
        block = (COLUMNS, depth) if self.transposed else (depth, COLUMNS)
        shapes = [(TILE, depth)] + [block for _ in self.blocks(0)]
        return Ring.of(*((shape, self.dtype) for shape in shapes), stages=stages, consumers=_CONSUMERS)

    def run(self, edges: Ref, visit: Visit) -> None:
        """Calls `visit(row, column, tiles done)` on each of this block's output tiles."""
        used = edges[edges.shape[0] - 1]  # Tiles of rows that belong to an expert.

        def body(number: Array, tiles_done: Array) -> Array:
            row, column = tile_coordinates(number, used, self.columns, self.blocking.band)
            visit(row, column, tiles_done)
            return tiles_done + 1

        hopper.persistent_loop(used * self.columns, self.chip, body, jnp.int32(0))

    def load(self, ring: Ring, a: Ref, w: Ref, expert_of: Ref, row: Array, column: Array, tiles_done: Array) -> None:
        """The producer's work for one output tile: load its operands along the whole contraction."""
        expert = expert_of[row]

        @pl.loop(0, self.steps)
        def _(step: Array) -> None:
            depth = span(step, self.blocking.depth)
            spans = (span(block, COLUMNS) for block in self.blocks(column))
            blocks = (w.at[expert, part, depth] if self.transposed else w.at[expert, depth, part] for part in spans)
            ring.fill(tiles_done * self.steps + step, a.at[span(row, TILE), depth], *blocks)

    def multiply(self, ring: Ring, warpgroup: Array, tiles_done: Array) -> list[Array]:
        """A consumer's work for one output tile: returns its 64 rows of the product with each block of `w`."""

        def operands(a: Ref, *blocks: Ref) -> list[tuple[Ref, Ref]]:
            return [(a.at[span(warpgroup, ROWS)], b.transpose((1, 0)) if self.transposed else b) for b in blocks]

        return hopper.contract(self.chip, ring, tiles_done * self.steps, self.steps, operands)


def _adjacent_blocks(a: Array, chip: Chip, blocking: Blocking, width: int, *, transposed: bool) -> _GroupedMatmul:
    """Returns a grouped matmul of this output width, in which each tile takes adjacent blocks of `w`."""
    blocks_per_tile = _blocks_at_once(width)
    columns = width // (blocks_per_tile * COLUMNS)

    def blocks(column: Any) -> list[Any]:
        return [column * blocks_per_tile + n for n in range(blocks_per_tile)]

    return _GroupedMatmul(a, chip, blocking, columns, blocks, transposed=transposed)


def _launch(chip: Chip, body: Callable[..., None], outputs: Any, *rings: Ring, staged: int, dtype: Any) -> Any:
    """Wraps `body` as a persistent kernel. Its scratch is the rings, then `staged` columns to store through."""
    scratch = (*rings, plgpu.SMEM((_CONSUMERS, ROWS, staged), dtype))
    blocks = chip.multiprocessors
    warpgroups = _CONSUMERS + 1
    return hopper.launch(chip, body, blocks=blocks, warpgroups=warpgroups, out_type=outputs, scratch_types=scratch)


def _like(a: Array, width: int) -> jax.ShapeDtypeStruct:
    """Returns the type of an output with the rows and dtype of `a`, and this width."""
    return jax.ShapeDtypeStruct((len(a), width), a.dtype)


@functools.partial(jax.jit, static_argnames=("transposed", "chip"))
def product(a_RF: Array, w_EFD: Array, edges_E1: Array, *, transposed: bool, chip: Chip) -> Array:
    """Multiplies each row by its expert's matrix or, if `transposed`, by that matrix's transpose."""
    width = w_EFD.shape[1 if transposed else 2]
    tiles = _adjacent_blocks(a_RF, chip, _blocking(chip, "product", stages=4), width, transposed=transposed)

    def moe_product(a: Ref, w: Ref, edges: Ref, expert_of: Ref, out: Ref, ring: Ring, staging: Ref) -> None:
        def consume(warpgroup: Array, row: Array, column: Array, tiles_done: Array) -> None:
            for block, y_RC in zip(tiles.blocks(column), tiles.multiply(ring, warpgroup, tiles_done), strict=True):
                rows = span(row * _CONSUMERS + warpgroup, ROWS)
                hopper.store(y_RC, staging.at[warpgroup], out.at[rows, span(block, COLUMNS)])

        hopper.specialize(
            _CONSUMERS,
            [ring],
            lambda: tiles.run(edges, functools.partial(tiles.load, ring, a, w, expert_of)),
            lambda warpgroup: tiles.run(edges, functools.partial(consume, warpgroup)),
        )

    kernel = _launch(chip, moe_product, _like(a_RF, width), tiles.ring(), staged=COLUMNS, dtype=a_RF.dtype)
    return kernel(a_RF, w_EFD, edges_E1, tile_experts(edges_E1, len(a_RF) // TILE))


@functools.partial(jax.jit, static_argnames=("activation", "parts", "chip"))
def up_projection(work: ExpertRows, w_EDF: Array, *, activation: str, parts: int, chip: Chip) -> tuple[Array, Array]:
    """Returns the activated hidden units times their routing weights [R, F], and the up projection [R, P x F].

    A tile takes the same columns of each part, so that its epilogue has both the gate and the value.
    """
    x_RD = work.x_RD
    ffn_size = w_EDF.shape[2] // parts
    columns = ffn_size // COLUMNS
    blocking = _blocking(chip, "up_projection", stages=4)
    tiles = _GroupedMatmul(
        x_RD, chip, blocking, columns, lambda n: [n + part * columns for part in range(parts)], transposed=False
    )

    def moe_up_projection(
        work: ExpertRows, w: Ref, expert_of: Ref, hidden: Ref, up: Ref, ring: Ring, staging: Ref
    ) -> None:
        def consume(warpgroup: Array, row: Array, column: Array, tiles_done: Array) -> None:
            rows = span(row * _CONSUMERS + warpgroup, ROWS)
            gates_R = hopper.load_rows(work.gates_R.at[rows])
            rounded = [y_RC.astype(up.dtype) for y_RC in tiles.multiply(ring, warpgroup, tiles_done)]
            for block, y_RC in zip(tiles.blocks(column), rounded, strict=True):
                hopper.store(y_RC, staging.at[warpgroup], up.at[rows, span(block, COLUMNS)])
            units_RC = hidden_units(activation, rounded)
            weighted_RC = units_RC * by_row(gates_R, units_RC)
            hopper.store(weighted_RC, staging.at[warpgroup], hidden.at[rows, span(column, COLUMNS)])

        hopper.specialize(
            _CONSUMERS,
            [ring],
            lambda: tiles.run(work.edges_E1, functools.partial(tiles.load, ring, work.x_RD, w, expert_of)),
            lambda warpgroup: tiles.run(work.edges_E1, functools.partial(consume, warpgroup)),
        )

    outputs = _like(x_RD, ffn_size), _like(x_RD, parts * ffn_size)
    kernel = _launch(chip, moe_up_projection, outputs, tiles.ring(), staged=COLUMNS, dtype=x_RD.dtype)
    return kernel(work, w_EDF, tile_experts(work.edges_E1, len(x_RD) // TILE))


@functools.partial(jax.jit, static_argnames=("activation", "chip"))
def hidden_gradients(
    work: ExpertRows, down_EFD: Array, up_RF: Array, *, activation: str, chip: Chip
) -> tuple[Array, ...]:
    """Runs the backward pass through the down projection and the activation. `work.x_RD` is the output's gradient.

    Returns the hidden units times their routing weights [R, F], the up projection's gradient [R, P x F], and the
    routing weights' gradient [R].
    """
    dy_RD = work.x_RD
    ffn_size = down_EFD.shape[1]
    tiles = _adjacent_blocks(dy_RD, chip, _blocking(chip, "hidden_gradients", stages=3), ffn_size, transposed=True)
    parts = up_RF.shape[1] // ffn_size
    half = COLUMNS // 2
    pieces = 2 * len(tiles.blocks(0))  # The epilogue takes half a block at a time, for lack of shared memory.

    def moe_hidden_gradients(
        work: ExpertRows, w: Ref, up: Ref, expert_of: Ref, hidden: Ref, d_up: Ref, d_gates: Ref,
        ring: Ring, saved: Ring, staging: Ref,
    ) -> None:  # fmt: skip
        def spans(column: Array, piece: Array | int) -> list[pl.Slice]:
            """Returns the columns of this piece in each part of the up projection."""
            return [span(column * pieces + piece + part * ffn_size // half, half) for part in range(parts)]

        def load(row: Array, column: Array, tiles_done: Array) -> None:
            tiles.load(ring, work.x_RD, w, expert_of, row, column, tiles_done)

            @pl.loop(0, pieces)
            def _(piece: Array) -> None:
                saved.fill(
                    tiles_done * pieces + piece, *(up.at[span(row, TILE), part] for part in spans(column, piece))
                )

        def consume(warpgroup: Array, row: Array, column: Array, tiles_done: Array) -> None:
            rows = span(row * _CONSUMERS + warpgroup, ROWS)
            gates_R = hopper.load_rows(work.gates_R.at[rows])
            sums = []
            halves = [y_RC[:, n : n + half] for y_RC in tiles.multiply(ring, warpgroup, tiles_done) for n in (0, half)]
            for piece, d_RC in enumerate(halves):
                up_parts = [tile[span(warpgroup, ROWS)] for tile in saved.wait(tiles_done * pieces + piece)]
                plgpu.commit_smem()  # Orders those reads before the refill.
                saved.release(tiles_done * pieces + piece)
                units_RC, d_parts = with_gradients(activation, up_parts, d_RC * by_row(gates_R, d_RC))
                sums.append((units_RC * d_RC).sum(axis=1))
                columns = spans(column, piece)
                hopper.store(units_RC * by_row(gates_R, d_RC), staging.at[warpgroup], hidden.at[rows, columns[0]])
                for part, d_part_RC in zip(columns, d_parts, strict=True):
                    hopper.store(d_part_RC, staging.at[warpgroup], d_up.at[rows, part])
            d_gates[column, rows] = sum(sums[1:], sums[0])

        hopper.specialize(
            _CONSUMERS,
            [ring, saved],
            lambda: tiles.run(work.edges_E1, load),
            lambda warpgroup: tiles.run(work.edges_E1, functools.partial(consume, warpgroup)),
        )

    dtype = dy_RD.dtype
    gate_sums = jax.ShapeDtypeStruct((tiles.columns, len(dy_RD)), jnp.float32)  # One for each column of tiles.
    outputs = _like(dy_RD, ffn_size), _like(dy_RD, parts * ffn_size), gate_sums
    saved_tiles = [((TILE, half), dtype)] * parts
    saved_ring = Ring.of(*saved_tiles, stages=2, consumers=_CONSUMERS)
    kernel = _launch(chip, moe_hidden_gradients, outputs, tiles.ring(), saved_ring, staged=half, dtype=dtype)
    hidden_RF, d_up_RF, d_gates_NR = kernel(work, down_EFD, up_RF, tile_experts(work.edges_E1, len(dy_RD) // TILE))
    return hidden_RF, d_up_RF, d_gates_NR.sum(axis=0)


@functools.partial(jax.jit, static_argnames="chip")
def weight_gradients(a_RF: Array, b_RD: Array, edges_E1: Array, *, chip: Chip) -> Array:
    """Returns [E, F, D]: each expert's rows of `a`, transposed, times its rows of `b`.

    An expert without rows gets zeros.
    """
    experts = len(edges_E1) - 1
    height = a_RF.shape[1]
    width = b_RD.shape[1]
    dtype = a_RF.dtype
    blocks_per_tile = _blocks_at_once(width)
    blocking = _blocking(chip, "weight_gradients", stages=4)
    rows = height // TILE
    columns = width // (blocks_per_tile * COLUMNS)

    def moe_weight_gradients(a: Ref, b: Ref, edges: Ref, out: Ref, ring: Ring, staging: Ref) -> None:
        def run(visit: Callable[..., None]) -> None:
            """Calls `visit(expert, row, column, first step, steps, steps done)` on each of this block's tiles."""

            def body(number: Array, steps_done: Array) -> Array:
                expert = hopper.quotient(number, rows * columns)
                first, stop = (edges[expert + n] * (TILE // blocking.depth) for n in (0, 1))
                row, column = tile_coordinates(hopper.remainder(number, rows * columns), rows, columns, blocking.band)
                visit(expert, row, column, first, stop - first, steps_done)
                return steps_done + stop - first

            hopper.persistent_loop(experts * rows * columns, chip, body, jnp.int32(0))

        def load(expert: Array, row: Array, column: Array, first: Array, steps: Array, steps_done: Array) -> None:
            @pl.loop(0, steps)
            def _(step: Array) -> None:
                depth = span(first + step, blocking.depth)
                blocks = (b.at[depth, span(column * blocks_per_tile + n, COLUMNS)] for n in range(blocks_per_tile))
                ring.fill(steps_done + step, a.at[depth, span(row, TILE)], *blocks)

        def consume(
            warpgroup: Array, expert: Array, row: Array, column: Array, _: Array, steps: Array, steps_done: Array
        ) -> None:
            def operands(a: Ref, *blocks: Ref) -> list[tuple[Ref, Ref]]:
                return [(a.at[:, span(warpgroup, ROWS)].transpose((1, 0)), b) for b in blocks]

            for n, y_RC in enumerate(hopper.contract(chip, ring, steps_done, steps, operands)):
                my_rows = span(row * _CONSUMERS + warpgroup, ROWS)
                target = out.at[expert, my_rows, span(column * blocks_per_tile + n, COLUMNS)]
                hopper.store(y_RC, staging.at[warpgroup], target)

        hopper.specialize(
            _CONSUMERS, [ring], lambda: run(load), lambda warpgroup: run(functools.partial(consume, warpgroup))
        )

    slot = [((blocking.depth, COLUMNS), dtype)] * (1 + blocks_per_tile)  # One block of `a`, then those of `b`.
    ring = Ring.of(*slot, stages=blocking.stages, consumers=_CONSUMERS)
    output = jax.ShapeDtypeStruct((experts, height, width), dtype)
    return _launch(chip, moe_weight_gradients, output, ring, staged=COLUMNS, dtype=dtype)(a_RF, b_RD, edges_E1)
