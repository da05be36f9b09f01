"""Persistent grouped GEMMs for the experts of an MoE layer on Hopper, with the activation in their epilogues.

They are written in Pallas, JAX's kernel language, and do the work of Megatron's `TEGroupedMLP`. `moe/grouped.py` calls
them. A row is a token's copy for one expert. A warpgroup is 128 CUDA threads, TMA is Hopper's asynchronous copy, and
wgmma its asynchronous matmul.

For rows x of expert e, with routing weights `gates` and the output's gradient dy, the four kernels compute:

    up_projection:     up = x @ w_up[e],  hidden = gates * act(up)
    product:           y = hidden @ w_down[e]  or, transposed,  dx = d_up @ w_up[e].T
    hidden_gradients:  d = dy @ w_down[e].T,  d_up = the VJP of act at up for gates * d,  d_gates = rowsum(act(up) * d),
                       and `hidden` again, which the forward pass does not keep
    weight_gradients:  dw_up[e] = x.T @ d_up  or  dw_down[e] = hidden.T @ dy

The rows are sorted by expert, and expert e has the 128-row tiles from edges[e] to edges[e + 1], so a tile has one
expert and needs no mask. `ExpertRows` holds x, the gates and the edges. `up` has P parts side by side: the gate and the
value of a GLU, or else one. `hidden_units` is act, and `with_gradients` is act with its VJP.

One producer warpgroup loads by TMA. Two consumer warpgroups multiply, each 64 rows by one or two panels, where a panel
is 128 columns of the right operand. Two adjacent panels go through one wgmma, which reads the left operand from shared
memory only once. While the consumers finish a tile, the loads of the next are under way. `row` and `column` number an
output tile. `tiles_done` and `steps_done` count what a block has finished, and index the rings.

Array names end in their dimensions: R rows (in a kernel, a consumer's 64), C a panel's columns, E experts, E1 one more
than E, D the model's width, F an expert's hidden size, and N the columns of output tiles. R, D and F must be
multiples of 128: `moe/grouped.py` pads D and F. The rows after the last expert's tiles are neither read nor written.

Shared parts, from kernels/hopper.py:
    Ring: a TMA pipeline of shared-memory stages, like CUTLASS's PipelineTmaAsync. The producer calls `fill`, and each
        consumer `wait` and then `release`. Their first argument counts the earlier fills, and so selects the stage.
    mainloop: sums a @ b over a ring's next stages by wgmma, for each pair (a, b) that `operands` picks from a stage.
    store(value, staging, target): an asynchronous TMA store, through the shared-memory buffer `staging`.
    load_rows, by_row: load a vector that has one value for each row of a tile, and broadcast it over the tile.
    specialize: runs its first function in the producer warpgroup, and its second in each consumer warpgroup.
    Ref: a pointer to global or shared memory. Chip: the GPU's SM count and tuned sizes, or the CPU interpreter.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxla.config.activation import Activation
from mxla.kernels import hopper
from mxla.kernels.hopper import ROWS, Chip, Ref, Ring, by_row, tile_slice
from mxla.kernels.moe.grouped import TILE, tile_coordinates
from mxla.kernels.moe.rows import ExpertRows, hidden_units, tile_experts, with_gradients

_CONSUMERS = TILE // ROWS  # An output tile has 128 rows, and a consumer 64.
COLUMNS = TILE  # Columns of a panel.
_PIECE = 64  # The columns that the epilogue of `hidden_gradients` takes at a time.

type TileWork = Callable[[Array, Array, Array], None]  # Takes an output tile's row and column, and the tiles done.


class Blocking(NamedTuple):
    """What can be tuned in a grouped matmul. The field names are keys in the tuned tables."""

    stages: int  # The length of the ring in shared memory.
    depth: int  # The part of the contraction that a stage holds: a GEMM's tile K. It must divide 128.
    band: int  # Output tiles are numbered down bands of so many rows of tiles, to share their operands in L2.


def _blocking(chip: Chip, kernel: str, *, stages: int) -> Blocking:
    """Returns the named kernel's blocking: these defaults, unless the chip's tuned table overrides them."""
    return Blocking(**chip.tuned(f"moe_{kernel}", stages=stages, depth=64, band=8))


def _panels_per_tile(columns: int) -> int:
    """Returns how many panels a tile takes, in an output of so many columns: two if 256 divides them, else one."""
    return 2 if columns % (2 * COLUMNS) == 0 else 1


def _by_panel(products: Sequence[Array]) -> list[Array]:
    """Cuts products that may be two panels wide into single panels."""
    return [y[:, start : start + COLUMNS] for y in products for start in range(0, y.shape[1], COLUMNS)]


class _GroupedMatmul:
    """The schedule, loads and main loop of `a[rows] @ w[their expert]`. Each kernel adds its own epilogue.

    The output has `columns` columns of tiles. `panels(column)` numbers the 128-column panels of `w` that such a tile
    takes. They are `adjacent` in runs of so many, each of which is loaded and multiplied as one.
    """

    def __init__(
        self,
        a: Array,
        chip: Chip,
        blocking: Blocking,
        columns: int,
        panels: Callable[[Any], Sequence[Any]],
        *,
        transposed: bool,
        adjacent: int = 1,
    ) -> None:
        self.chip = chip
        self.columns = columns
        self.panels = panels
        self.transposed = transposed
        self.adjacent = adjacent
        self.blocking = blocking
        self.steps = a.shape[1] // blocking.depth
        self.dtype = a.dtype

    def _runs(self, column: Any) -> list[pl.Slice]:
        """Returns the columns of `w` in each run of adjacent panels that a tile takes."""
        return [pl.ds(panel * COLUMNS, self.adjacent * COLUMNS) for panel in self.panels(column)[:: self.adjacent]]

    def ring(self) -> Ring:
        """Returns a ring whose stages each hold a tile of `a` and each of its panels of `w`."""
        stages, depth, _ = self.blocking
        size = self.adjacent * COLUMNS
        shapes = [(TILE, depth)] + [(size, depth) if self.transposed else (depth, size)] * len(self._runs(0))
        return Ring.of(*((shape, self.dtype) for shape in shapes), stages=stages, consumers=_CONSUMERS)

    def run(self, edges: Ref, process: TileWork) -> None:
        """Calls `process(row, column, tiles done)` on each of this block's output tiles."""
        used = edges[edges.shape[0] - 1]  # Tiles of rows that belong to an expert.

        def body(number: Array, tiles_done: Array) -> Array:
            row, column = tile_coordinates(number, used, self.columns, self.blocking.band)
            process(row, column, tiles_done)
            return tiles_done + 1

        hopper.persistent_loop(used * self.columns, self.chip, body, carry=jnp.int32(0))

    def load(self, ring: Ring, a: Ref, w: Ref, expert_of: Ref, row: Array, column: Array, tiles_done: Array) -> None:
        """The producer's work for one output tile: load its operands along the whole contraction.

        `expert_of` has the expert of each row of tiles.
        """
        expert = expert_of[row]

        @pl.loop(0, self.steps)
        def _(step: Array) -> None:
            depth = tile_slice(step, self.blocking.depth)
            panels = (
                w.at[expert, columns, depth] if self.transposed else w.at[expert, depth, columns]
                for columns in self._runs(column)
            )
            ring.fill(tiles_done * self.steps + step, a.at[tile_slice(row, TILE), depth], *panels)

    def multiply(self, ring: Ring, warpgroup: Array, tiles_done: Array) -> list[Array]:
        """A consumer's work for one output tile: returns its 64 rows of the product with each panel of `w`."""

        def operands(a: Ref, *panels: Ref) -> list[tuple[Ref, Ref]]:
            return [(a.at[tile_slice(warpgroup, ROWS)], b.transpose((1, 0)) if self.transposed else b) for b in panels]

        return _by_panel(hopper.mainloop(self.chip, ring, tiles_done * self.steps, self.steps, operands))


def _adjacent_panels(a: Array, chip: Chip, blocking: Blocking, width: int, *, transposed: bool) -> _GroupedMatmul:
    """Returns a grouped matmul of this output width, in which each tile takes adjacent panels of `w`."""
    panels_per_tile = _panels_per_tile(width)
    columns = width // (panels_per_tile * COLUMNS)

    def panels(column: Any) -> list[Any]:
        return [column * panels_per_tile + n for n in range(panels_per_tile)]

    return _GroupedMatmul(a, chip, blocking, columns, panels, transposed=transposed, adjacent=panels_per_tile)


def _staging(dtype: Any) -> Any:
    """Declares a buffer for each consumer, through which it stores a panel."""
    return plgpu.SMEM((_CONSUMERS, ROWS, COLUMNS), dtype)


def _launch(chip: Chip, body: Callable[..., None], outputs: Any, *scratch: Any) -> Any:
    """Wraps `body` as a persistent kernel with this shared memory."""
    warpgroups = _CONSUMERS + 1
    return hopper.launch(
        chip, body, blocks=chip.multiprocessors, warpgroups=warpgroups, out_type=outputs, scratch_types=scratch
    )


def _like(a: Array, width: int) -> jax.ShapeDtypeStruct:
    """Returns the type of an output with the rows and dtype of `a`, and this width."""
    return jax.ShapeDtypeStruct((len(a), width), a.dtype)


@functools.partial(jax.jit, static_argnames=("transposed", "chip"))
def product(a_RF: Array, w_EFD: Array, edges_E1: Array, *, transposed: bool, chip: Chip) -> Array:
    """Multiplies each row by its expert's matrix or, if `transposed`, by that matrix's transpose."""
    width = w_EFD.shape[1 if transposed else 2]
    matmul = _adjacent_panels(a_RF, chip, _blocking(chip, "product", stages=4), width, transposed=transposed)

    def moe_product(a: Ref, w: Ref, edges: Ref, expert_of: Ref, out: Ref, ring: Ring, staging: Ref) -> None:
        def consume(warpgroup: Array, row: Array, column: Array, tiles_done: Array) -> None:
            for panel, y_RC in zip(matmul.panels(column), matmul.multiply(ring, warpgroup, tiles_done), strict=True):
                rows = tile_slice(row * _CONSUMERS + warpgroup, ROWS)
                hopper.store(y_RC, staging.at[warpgroup], out.at[rows, tile_slice(panel, COLUMNS)])

        hopper.specialize(
            _CONSUMERS,
            [ring],
            lambda: matmul.run(edges, functools.partial(matmul.load, ring, a, w, expert_of)),
            lambda warpgroup: matmul.run(edges, functools.partial(consume, warpgroup)),
        )

    kernel = _launch(chip, moe_product, _like(a_RF, width), matmul.ring(), _staging(a_RF.dtype))
    return kernel(a_RF, w_EFD, edges_E1, tile_experts(edges_E1, len(a_RF) // TILE))


@functools.partial(jax.jit, static_argnames=("activation", "parts", "chip"))
def up_projection(
    work: ExpertRows, w_EDF: Array, *, activation: Activation, parts: int, chip: Chip
) -> tuple[Array, Array]:
    """Returns the activated hidden units times their routing weights [R, F], and the up projection [R, P x F].

    `w_EDF` is [E, D, P x F], with the `parts` side by side. A tile takes the same columns of each part, so that its
    epilogue has both the GLU's gate and its value.
    """
    x_RD = work.x_RD
    ffn_size = w_EDF.shape[2] // parts
    columns = ffn_size // COLUMNS
    blocking = _blocking(chip, "up_projection", stages=4)
    matmul = _GroupedMatmul(
        x_RD, chip, blocking, columns, lambda n: [n + part * columns for part in range(parts)], transposed=False
    )

    def moe_up_projection(
        work: ExpertRows, w: Ref, expert_of: Ref, hidden: Ref, up: Ref, ring: Ring, staging: Ref
    ) -> None:
        def consume(warpgroup: Array, row: Array, column: Array, tiles_done: Array) -> None:
            rows = tile_slice(row * _CONSUMERS + warpgroup, ROWS)
            gates_R = hopper.load_rows(work.gates_R.at[rows])
            # The activation reads the rounded values, as the backward pass will.
            rounded = [y_RC.astype(up.dtype) for y_RC in matmul.multiply(ring, warpgroup, tiles_done)]
            for panel, y_RC in zip(matmul.panels(column), rounded, strict=True):
                hopper.store(y_RC, staging.at[warpgroup], up.at[rows, tile_slice(panel, COLUMNS)])
            units_RC = hidden_units(activation, rounded)
            weighted_RC = units_RC * by_row(gates_R, units_RC)
            hopper.store(weighted_RC, staging.at[warpgroup], hidden.at[rows, tile_slice(column, COLUMNS)])

        hopper.specialize(
            _CONSUMERS,
            [ring],
            lambda: matmul.run(work.edges_E1, functools.partial(matmul.load, ring, work.x_RD, w, expert_of)),
            lambda warpgroup: matmul.run(work.edges_E1, functools.partial(consume, warpgroup)),
        )

    outputs = _like(x_RD, ffn_size), _like(x_RD, parts * ffn_size)
    kernel = _launch(chip, moe_up_projection, outputs, matmul.ring(), _staging(x_RD.dtype))
    return kernel(work, w_EDF, tile_experts(work.edges_E1, len(x_RD) // TILE))


@functools.partial(jax.jit, static_argnames=("activation", "chip"))
def hidden_gradients(
    work: ExpertRows, down_EFD: Array, up_RF: Array, *, activation: Activation, chip: Chip
) -> tuple[Array, ...]:
    """Runs the backward pass through the down projection and the activation. `work.x_RD` is the output's gradient.

    `up_RF` is the up projection [R, P x F] that the forward pass saved. Returns the hidden units times their routing
    weights [R, F], the up projection's gradient [R, P x F], and the routing weights' gradient [R].

    A stage of the ring has room for three tiles [128, 64]. After an output tile's main loop, each further stage brings
    64 columns of the up projection, which the epilogue overwrites with its results and stores from there.
    """
    dy_RD = work.x_RD
    ffn_size = down_EFD.shape[1]
    dtype = dy_RD.dtype
    parts = up_RF.shape[1] // ffn_size
    blocking = Blocking(depth=_PIECE, **chip.tuned("moe_hidden_gradients", stages=4, band=8))
    matmul = _adjacent_panels(dy_RD, chip, blocking, ffn_size, transposed=True)
    width = matmul.adjacent * COLUMNS  # Of an output tile.
    pieces = width // _PIECE
    fills = matmul.steps + pieces  # Of the ring, for each output tile.

    def moe_hidden_gradients(
        work: ExpertRows, w: Ref, up: Ref, expert_of: Ref, hidden: Ref, d_up: Ref, d_gates: Ref, ring: Ring
    ) -> None:
        def column_slices(column: Array, piece: Array | int) -> list[pl.Slice]:
            """Returns the columns of this piece in each part of the up projection."""
            return [tile_slice(column * pieces + piece + part * ffn_size // _PIECE, _PIECE) for part in range(parts)]

        def thirds(count: Array, first_row: Array | int, rows: int) -> list[Ref]:
            """Returns these rows of each of a stage's three tiles."""
            left, right = ring.tiles(count)
            return [left.at[pl.ds(first_row, rows)], *(right.at[pl.ds(first_row + n * TILE, rows)] for n in (0, 1))]

        def load(row: Array, column: Array, tiles_done: Array) -> None:
            """Loads the GEMM's operands, then the saved up projection that the epilogue needs."""
            expert = expert_of[row]
            rows = tile_slice(row, TILE)

            @pl.loop(0, matmul.steps)
            def _(step: Array) -> None:
                count = tiles_done * fills + step
                depth = tile_slice(step, _PIECE)
                left, right = ring.tiles(count)
                panels = w.at[expert, tile_slice(column, width), depth]
                ring.fill_parts(count, (work.x_RD.at[rows, depth], left), (panels, right.at[:width]))

            @pl.loop(0, pieces)
            def _(piece: Array) -> None:
                count = tiles_done * fills + matmul.steps + piece
                sources = (up.at[rows, part] for part in column_slices(column, piece))
                ring.fill_parts(count, *zip(sources, thirds(count, 0, TILE), strict=False))

        def consume(warpgroup: Array, row: Array, column: Array, tiles_done: Array) -> None:
            def operands(a: Ref, b: Ref) -> list[tuple[Ref, Ref]]:
                return [(a.at[tile_slice(warpgroup, ROWS)], b.at[:width].transpose((1, 0)))]

            rows = tile_slice(row * _CONSUMERS + warpgroup, ROWS)
            gates_R = hopper.load_rows(work.gates_R.at[rows])
            sums = []  # Each piece's share of d_gates.
            (whole,) = hopper.mainloop(chip, ring, tiles_done * fills, matmul.steps, operands)
            for piece in range(pieces):
                d_RC = whole[:, piece * _PIECE : (piece + 1) * _PIECE]
                count = tiles_done * fills + matmul.steps + piece
                ring.wait(count)
                buffers = thirds(count, hopper.unhoisted(warpgroup, count) * ROWS, ROWS)[: parts + 1]
                up_parts = [buffer[...] for buffer in buffers[:parts]]
                units_RC, d_parts = with_gradients(activation, up_parts, d_RC * by_row(gates_R, d_RC))
                sums.append((units_RC * d_RC).sum(axis=1))
                for buffer, result_RC in zip(buffers, [*d_parts, units_RC * by_row(gates_R, d_RC)], strict=True):
                    buffer[...] = result_RC.astype(dtype)
                plgpu.commit_smem()
                columns = column_slices(column, piece)
                # The first part's columns are also those of the hidden units.
                targets = [*(d_up.at[rows, part] for part in columns), hidden.at[rows, columns[0]]]
                for buffer, target in zip(buffers, targets, strict=True):
                    plgpu.copy_smem_to_gmem(buffer, target)
                if piece:  # The stores of the piece before have had this one's time.
                    hopper.finish_stores(leave_in_flight=len(targets))
                    ring.release(count - 1)
            d_gates[column, rows] = sum(sums[1:], sums[0])
            hopper.finish_stores()
            ring.release(count)

        hopper.specialize(
            _CONSUMERS,
            [ring],
            lambda: matmul.run(work.edges_E1, load),
            lambda warpgroup: matmul.run(work.edges_E1, functools.partial(consume, warpgroup)),
        )

    gate_sums = jax.ShapeDtypeStruct((matmul.columns, len(dy_RD)), jnp.float32)  # One for each column of tiles.
    outputs = _like(dy_RD, ffn_size), _like(dy_RD, parts * ffn_size), gate_sums
    stage = [((rows, _PIECE), dtype) for rows in (TILE, 2 * TILE)]
    ring = Ring.of(*stage, stages=blocking.stages, consumers=_CONSUMERS)
    kernel = _launch(chip, moe_hidden_gradients, outputs, ring)
    hidden_RF, d_up_RF, d_gates_NR = kernel(work, down_EFD, up_RF, tile_experts(work.edges_E1, len(dy_RD) // TILE))
    return hidden_RF, d_up_RF, d_gates_NR.sum(axis=0)


@functools.partial(jax.jit, static_argnames="chip")
def weight_gradients(a_RF: Array, b_RD: Array, edges_E1: Array, *, chip: Chip) -> Array:
    """Returns [E, F, D]: each expert's rows of `a`, transposed, times its rows of `b`.

    An expert without rows gets zeros. The tokens are the contracted dimension here, so in the kernel `row` and `column`
    number the tiles of one expert's F x D matrix, and a step takes `blocking.depth` of that expert's tokens.
    """
    experts = len(edges_E1) - 1
    height = a_RF.shape[1]
    width = b_RD.shape[1]
    dtype = a_RF.dtype
    panels_per_tile = _panels_per_tile(width)
    blocking = _blocking(chip, "weight_gradients", stages=4)
    rows = height // TILE
    tile_width = panels_per_tile * COLUMNS
    columns = width // tile_width

    def moe_weight_gradients(a: Ref, b: Ref, edges: Ref, out: Ref, ring: Ring, staging: Ref) -> None:
        def run(process: Callable[..., None]) -> None:
            """Calls `process(expert, row, column, first step, steps, steps done)` on each of this block's tiles."""

            def body(number: Array, steps_done: Array) -> Array:
                expert = hopper.quotient(number, rows * columns)
                first, stop = (edges[expert + n] * (TILE // blocking.depth) for n in (0, 1))
                row, column = tile_coordinates(hopper.remainder(number, rows * columns), rows, columns, blocking.band)
                process(expert, row, column, first, stop - first, steps_done)
                return steps_done + stop - first

            hopper.persistent_loop(experts * rows * columns, chip, body, carry=jnp.int32(0))

        def load(expert: Array, row: Array, column: Array, first: Array, steps: Array, steps_done: Array) -> None:
            @pl.loop(0, steps)
            def _(step: Array) -> None:
                depth = tile_slice(first + step, blocking.depth)
                ring.fill(
                    steps_done + step, a.at[depth, tile_slice(row, TILE)], b.at[depth, tile_slice(column, tile_width)]
                )

        def consume(
            warpgroup: Array, expert: Array, row: Array, column: Array, _: Array, steps: Array, steps_done: Array
        ) -> None:
            def operands(a: Ref, b: Ref) -> list[tuple[Ref, Ref]]:
                return [(a.at[:, tile_slice(warpgroup, ROWS)].transpose((1, 0)), b)]

            for n, y_RC in enumerate(_by_panel(hopper.mainloop(chip, ring, steps_done, steps, operands))):
                my_rows = tile_slice(row * _CONSUMERS + warpgroup, ROWS)
                target = out.at[expert, my_rows, tile_slice(column * panels_per_tile + n, COLUMNS)]
                hopper.store(y_RC, staging.at[warpgroup], target)

        hopper.specialize(
            _CONSUMERS, [ring], lambda: run(load), lambda warpgroup: run(functools.partial(consume, warpgroup))
        )

    stage = [((blocking.depth, size), dtype) for size in (TILE, tile_width)]  # A tile of `a`, then one of `b`.
    ring = Ring.of(*stage, stages=blocking.stages, consumers=_CONSUMERS)
    output = jax.ShapeDtypeStruct((experts, height, width), dtype)
    return _launch(chip, moe_weight_gradients, output, ring, _staging(dtype))(a_RF, b_RD, edges_E1)
