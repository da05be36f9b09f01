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
from mxla.kernels.moe.rows import Work, hidden_units, owners, with_gradients

_CONSUMERS = 2
TILE = COLUMNS = _CONSUMERS * ROWS

type Visit = Callable[[Array, Array, Array], None]


class Blocking(NamedTuple):
    """What can be tuned in a grouped matmul."""

    stages: int  # Slots in shared memory.
    depth: int  # The part of the contraction that a slot holds.
    band: int  # See `place`.


def _blocking(chip: Chip, kernel: str, *, stages: int) -> Blocking:
    return Blocking(**chip.tuned(f"moe_{kernel}", stages=stages, depth=64, band=8))


def _blocks_at_once(columns: int) -> int:
    return 2 if columns % (2 * COLUMNS) == 0 else 1


def place(number: Array, rows: Array | int, columns: int, band: int) -> tuple[Array, Array]:
    """Tiles are numbered down bands of so many rows, so that those in flight share their operands in L2."""
    top = hopper.quotient(number, band * columns) * band
    within, height = hopper.remainder(number, band * columns), jnp.minimum(band, rows - top)
    return top + lax.rem(within, height), lax.div(within, height)


class _RowTiles:
    """The work of `a[rows] @ w[their expert]`. A tile takes the column blocks of `w` that `blocks(column)` numbers."""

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
        self.chip, self.columns, self.blocks, self.transposed = chip, columns, blocks, transposed
        self.blocking, self.steps, self.dtype = blocking, a.shape[1] // blocking.depth, a.dtype

    def ring(self) -> Ring:
        stages, depth, _ = self.blocking
        block = (COLUMNS, depth) if self.transposed else (depth, COLUMNS)
        shapes = [(TILE, depth), *[block] * len(self.blocks(0))]
        return Ring.of(*((shape, self.dtype) for shape in shapes), stages=stages, consumers=_CONSUMERS)

    def run(self, edges: Ref, visit: Visit) -> None:
        """Calls `visit(row, column, tiles so far)`."""
        used = edges[edges.shape[0] - 1]

        def body(number: Array, visits: Array) -> Array:
            visit(*place(number, used, self.columns, self.blocking.band), visits)
            return visits + 1

        hopper.share(used * self.columns, self.chip, body, jnp.int32(0))

    def load(self, ring: Ring, a: Ref, w: Ref, owner: Ref, row: Array, column: Array, visits: Array) -> None:
        expert = owner[row]

        @pl.loop(0, self.steps)
        def _(step: Array) -> None:
            depth = span(step, self.blocking.depth)
            spans = (span(block, COLUMNS) for block in self.blocks(column))
            blocks = (w.at[expert, part, depth] if self.transposed else w.at[expert, depth, part] for part in spans)
            ring.fill(visits * self.steps + step, a.at[span(row, TILE), depth], *blocks)

    def multiply(self, ring: Ring, me: Array, visits: Array) -> list[Array]:
        def operands(a: Ref, *blocks: Ref) -> list[tuple[Ref, Ref]]:
            return [(a.at[span(me, ROWS)], b.transpose((1, 0)) if self.transposed else b) for b in blocks]

        return hopper.contract(self.chip, ring, visits * self.steps, self.steps, operands)


def _neighbours(a: Array, chip: Chip, blocking: Blocking, width: int, *, transposed: bool) -> _RowTiles:
    count = _blocks_at_once(width)
    columns = width // (count * COLUMNS)
    return _RowTiles(
        a, chip, blocking, columns, lambda n: [n * count + part for part in range(count)], transposed=transposed
    )


def _launch(chip: Chip, body: Callable[..., None], outputs: Any, *rings: Ring, staged: int, dtype: Any) -> Any:
    scratch = (*rings, plgpu.SMEM((_CONSUMERS, ROWS, staged), dtype))
    blocks, warpgroups = chip.multiprocessors, _CONSUMERS + 1
    return hopper.launch(chip, body, blocks=blocks, warpgroups=warpgroups, out_type=outputs, scratch_types=scratch)


def _like(a: Array, width: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((len(a), width), a.dtype)


@functools.partial(jax.jit, static_argnames=("transposed", "chip"))
def product(a_RF: Array, w_EFD: Array, edges_E1: Array, *, transposed: bool, chip: Chip) -> Array:
    """Each row times its expert's matrix, or that matrix's transpose."""
    width = w_EFD.shape[1 if transposed else 2]
    tiles = _neighbours(a_RF, chip, _blocking(chip, "product", stages=4), width, transposed=transposed)

    def moe_product(a: Ref, w: Ref, edges: Ref, owner: Ref, out: Ref, ring: Ring, staging: Ref) -> None:
        def finish(me: Array, row: Array, column: Array, visits: Array) -> None:
            for block, y_RC in zip(tiles.blocks(column), tiles.multiply(ring, me, visits), strict=True):
                hopper.store(y_RC, staging.at[me], out.at[span(row * _CONSUMERS + me, ROWS), span(block, COLUMNS)])

        hopper.specialize(
            _CONSUMERS,
            [ring],
            lambda: tiles.run(edges, functools.partial(tiles.load, ring, a, w, owner)),
            lambda me: tiles.run(edges, functools.partial(finish, me)),
        )

    kernel = _launch(chip, moe_product, _like(a_RF, width), tiles.ring(), staged=COLUMNS, dtype=a_RF.dtype)
    return kernel(a_RF, w_EFD, edges_E1, owners(edges_E1, len(a_RF) // TILE))


@functools.partial(jax.jit, static_argnames=("activation", "parts", "chip"))
def up_projection(work: Work, w_EDF: Array, *, activation: str, parts: int, chip: Chip) -> tuple[Array, Array]:
    """The hidden units times their gates [R, F], and the projection itself [R, P x F]."""
    x_RD, size = work.x_RD, w_EDF.shape[2] // parts
    columns, blocking = size // COLUMNS, _blocking(chip, "up_projection", stages=4)
    tiles = _RowTiles(
        x_RD, chip, blocking, columns, lambda n: [n + part * columns for part in range(parts)], transposed=False
    )

    def moe_up_projection(work: Work, w: Ref, owner: Ref, hidden: Ref, up: Ref, ring: Ring, staging: Ref) -> None:
        def finish(me: Array, row: Array, column: Array, visits: Array) -> None:
            rows = span(row * _CONSUMERS + me, ROWS)
            gates_R = hopper.load_rows(work.gates_R.at[rows])
            rounded = [y_RC.astype(up.dtype) for y_RC in tiles.multiply(ring, me, visits)]
            for block, y_RC in zip(tiles.blocks(column), rounded, strict=True):
                hopper.store(y_RC, staging.at[me], up.at[rows, span(block, COLUMNS)])
            units_RC = hidden_units(activation, rounded)
            hopper.store(units_RC * by_row(gates_R, units_RC), staging.at[me], hidden.at[rows, span(column, COLUMNS)])

        hopper.specialize(
            _CONSUMERS,
            [ring],
            lambda: tiles.run(work.edges_E1, functools.partial(tiles.load, ring, work.x_RD, w, owner)),
            lambda me: tiles.run(work.edges_E1, functools.partial(finish, me)),
        )

    outputs = _like(x_RD, size), _like(x_RD, parts * size)
    kernel = _launch(chip, moe_up_projection, outputs, tiles.ring(), staged=COLUMNS, dtype=x_RD.dtype)
    return kernel(work, w_EDF, owners(work.edges_E1, len(x_RD) // TILE))


@functools.partial(jax.jit, static_argnames=("activation", "chip"))
def hidden_gradients(work: Work, down_EFD: Array, up_RF: Array, *, activation: str, chip: Chip) -> tuple[Array, ...]:
    """With the output's gradient as `work.x_RD`: the gated hidden units, and the gradients of `up` and the gates."""
    dy_RD, size = work.x_RD, down_EFD.shape[1]
    tiles = _neighbours(dy_RD, chip, _blocking(chip, "hidden_gradients", stages=3), size, transposed=True)
    parts, half = up_RF.shape[1] // size, COLUMNS // 2
    pieces = 2 * len(tiles.blocks(0))  # The epilogue takes half a block at a time, for lack of shared memory.

    def moe_hidden_gradients(
        work: Work, w: Ref, up: Ref, owner: Ref, hidden: Ref, d_up: Ref, d_gates: Ref,
        ring: Ring, saved: Ring, staging: Ref,
    ) -> None:  # fmt: skip
        def spans(column: Array, piece: Array | int) -> list[pl.Slice]:
            return [span(column * pieces + piece + part * size // half, half) for part in range(parts)]

        def load(row: Array, column: Array, visits: Array) -> None:
            tiles.load(ring, work.x_RD, w, owner, row, column, visits)

            @pl.loop(0, pieces)
            def _(piece: Array) -> None:
                saved.fill(visits * pieces + piece, *(up.at[span(row, TILE), part] for part in spans(column, piece)))

        def finish(me: Array, row: Array, column: Array, visits: Array) -> None:
            rows = span(row * _CONSUMERS + me, ROWS)
            gates_R, sums = hopper.load_rows(work.gates_R.at[rows]), []
            halves = [y_RC[:, n : n + half] for y_RC in tiles.multiply(ring, me, visits) for n in (0, half)]
            for piece, d_RC in enumerate(halves):
                found = [tile[span(me, ROWS)] for tile in saved.wait(visits * pieces + piece)]
                plgpu.commit_smem()  # Orders those reads before the refill.
                saved.release(visits * pieces + piece)
                units_RC, d_parts = with_gradients(activation, found, d_RC * by_row(gates_R, d_RC))
                sums.append((units_RC * d_RC).sum(axis=1))
                columns = spans(column, piece)
                hopper.store(units_RC * by_row(gates_R, d_RC), staging.at[me], hidden.at[rows, columns[0]])
                for part, d_part_RC in zip(columns, d_parts, strict=True):
                    hopper.store(d_part_RC, staging.at[me], d_up.at[rows, part])
            d_gates[column, rows] = sum(sums[1:], sums[0])

        hopper.specialize(
            _CONSUMERS,
            [ring, saved],
            lambda: tiles.run(work.edges_E1, load),
            lambda me: tiles.run(work.edges_E1, functools.partial(finish, me)),
        )

    count, dtype = len(dy_RD), dy_RD.dtype
    outputs = _like(dy_RD, size), _like(dy_RD, parts * size), jax.ShapeDtypeStruct((tiles.columns, count), jnp.float32)
    rings = tiles.ring(), Ring.of(*[((TILE, half), dtype)] * parts, stages=2, consumers=_CONSUMERS)
    kernel = _launch(chip, moe_hidden_gradients, outputs, *rings, staged=half, dtype=dtype)
    hidden_RF, d_up_RF, d_gates_NR = kernel(work, down_EFD, up_RF, owners(work.edges_E1, count // TILE))
    return hidden_RF, d_up_RF, d_gates_NR.sum(axis=0)


@functools.partial(jax.jit, static_argnames="chip")
def weight_gradients(a_RF: Array, b_RD: Array, edges_E1: Array, *, chip: Chip) -> Array:
    """For each expert, its rows of `a`, transposed, times its rows of `b`. One without rows gets zeros."""
    experts, height, width, dtype = len(edges_E1) - 1, a_RF.shape[1], b_RD.shape[1], a_RF.dtype
    count, blocking = _blocks_at_once(width), _blocking(chip, "weight_gradients", stages=4)
    rows, columns = height // TILE, width // (count * COLUMNS)

    def moe_weight_gradients(a: Ref, b: Ref, edges: Ref, out: Ref, ring: Ring, staging: Ref) -> None:
        def run(visit: Callable[..., None]) -> None:
            def body(number: Array, done: Array) -> Array:
                expert = hopper.quotient(number, rows * columns)
                first, stop = (edges[expert + n] * (TILE // blocking.depth) for n in (0, 1))
                row, column = place(hopper.remainder(number, rows * columns), rows, columns, blocking.band)
                visit(expert, row, column, first, stop - first, done)
                return done + stop - first

            hopper.share(experts * rows * columns, chip, body, jnp.int32(0))

        def load(expert: Array, row: Array, column: Array, first: Array, steps: Array, done: Array) -> None:
            @pl.loop(0, steps)
            def _(step: Array) -> None:
                depth = span(first + step, blocking.depth)
                blocks = (b.at[depth, span(column * count + n, COLUMNS)] for n in range(count))
                ring.fill(done + step, a.at[depth, span(row, TILE)], *blocks)

        def finish(me: Array, expert: Array, row: Array, column: Array, _: Array, steps: Array, done: Array) -> None:
            def operands(a: Ref, *blocks: Ref) -> list[tuple[Ref, Ref]]:
                return [(a.at[:, span(me, ROWS)].transpose((1, 0)), b) for b in blocks]

            for n, y_RC in enumerate(hopper.contract(chip, ring, done, steps, operands)):
                target = out.at[expert, span(row * _CONSUMERS + me, ROWS), span(column * count + n, COLUMNS)]
                hopper.store(y_RC, staging.at[me], target)

        hopper.specialize(_CONSUMERS, [ring], lambda: run(load), lambda me: run(functools.partial(finish, me)))

    ring = Ring.of(*[((blocking.depth, COLUMNS), dtype)] * (1 + count), stages=blocking.stages, consumers=_CONSUMERS)
    output = jax.ShapeDtypeStruct((experts, height, width), dtype)
    return _launch(chip, moe_weight_gradients, output, ring, staged=COLUMNS, dtype=dtype)(a_RF, b_RD, edges_E1)
