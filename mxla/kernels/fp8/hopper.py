"""One persistent FP8 matmul for Hopper, grouped by rows or along the contraction.

After each block of 128, the tensor cores' partial sum is scaled by row and by column and added in float32. That serves
every recipe, and keeps the bits that a long FP8 sum would lose. While one warpgroup adds, the other multiplies.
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
from mxla.kernels.hopper import ROWS, Chip, Ref, Ring, span
from mxla.kernels.moe.hopper_products import place
from mxla.kernels.moe.rows import owners

_CONSUMERS = BLOCK // ROWS


class _Job(NamedTuple):
    """One tile of the output."""

    row: Array
    column: Array
    right: Array | int  # Which of the right operand's matrices.
    out: Array | int
    first: Array | int  # Blocks of the contraction.
    steps: Array | int


@functools.partial(jax.jit, static_argnames=("dtype", "by_rows", "chip"))
def _grouped(a: Scaled, b: Scaled, edges_E1: Array, *, dtype: DTypeLike, by_rows: bool, chip: Chip) -> Array:
    """[M, K] and [G, N, K] in whole blocks, with scales [K / 128, M] and [G, K / 128, N]."""
    (height, depth), width, experts = a.values.shape, b.values.shape[1], len(edges_E1) - 1
    # On jax 0.11.2 two sums spill from the registers in a loop of unknown length.
    count = 2 if by_rows and width % (2 * BLOCK) == 0 else 1
    rows, columns = height // BLOCK, width // (count * BLOCK)
    tuned = chip.tuned(f"fp8_product/{count * BLOCK}", stages=5 - count, band=8)

    def fp8_product(a: Scaled, b: Scaled, edges: Ref, owner: Ref, out: Ref, ring: Ring, staging: Ref) -> None:
        def run(visit: Callable[[_Job, Array], None]) -> None:
            def body(number: Array, done: Array) -> Array:
                if by_rows:
                    row, column = place(number, edges[experts], columns, tuned["band"])
                    job = _Job(row, column, owner[row], 0, 0, depth // BLOCK)
                else:
                    expert, tile = hopper.divide(number, rows * columns)
                    row, column = place(tile, rows, columns, tuned["band"])
                    job = _Job(row, column, 0, expert, edges[expert], edges[expert + 1] - edges[expert])
                visit(job, done)
                return done + job.steps

            hopper.share((edges[experts] if by_rows else experts * rows) * columns, chip, body, jnp.int32(0))

        def load(job: _Job, done: Array) -> None:
            @pl.loop(0, job.steps)
            def _(step: Array) -> None:
                block, spans = job.first + step, [span(job.column * count + n, BLOCK) for n in range(count)]
                ring.fill(
                    done + step,
                    a.values.at[span(job.row, BLOCK), span(block, BLOCK)],
                    a.scales.at[block, span(job.row, BLOCK)],
                    *(b.values.at[job.right, part, span(block, BLOCK)] for part in spans),
                    *(b.scales.at[job.right, block, part] for part in spans),
                )

        def finish(me: Array, job: _Job, done: Array) -> None:
            def add(step: Array, totals: list[Array]) -> list[Array]:
                left, left_scales, *right = ring.wait(done + step)
                scales_R, sums = hopper.load_rows(left_scales.at[span(me, ROWS)]), []
                for total_RC, values, scales in zip(totals, right[:count], right[count:], strict=True):
                    y_RC = hopper.product(chip, left.at[span(me, ROWS)], values.transpose((1, 0)))
                    sums.append(total_RC + y_RC * hopper.by_row(scales_R, y_RC) * hopper.by_column(scales, y_RC))
                plgpu.commit_smem()  # Orders the scales' reads before the refill.
                ring.release(done + step)
                return sums

            for n, y_RC in enumerate(lax.fori_loop(0, job.steps, add, [hopper.zeros(BLOCK)] * count)):
                target = out.at[job.out, span(job.row * _CONSUMERS + me, ROWS), span(job.column * count + n, BLOCK)]
                hopper.store(y_RC, staging.at[me], target)

        hopper.specialize(_CONSUMERS, [ring], lambda: run(load), lambda me: run(functools.partial(finish, me)))

    left, right, scales = ((BLOCK, BLOCK), a.values.dtype), ((BLOCK, BLOCK), b.values.dtype), ((BLOCK,), jnp.float32)
    ring = Ring.of(left, scales, *[right] * count, *[scales] * count, stages=tuned["stages"], consumers=_CONSUMERS)
    kernel = hopper.launch(
        chip,
        fp8_product,
        blocks=chip.multiprocessors,
        warpgroups=_CONSUMERS + 1,
        out_type=jax.ShapeDtypeStruct((1 if by_rows else experts, height, width), dtype),
        scratch_types=(ring, plgpu.SMEM((_CONSUMERS, ROWS, BLOCK), dtype)),
    )
    return kernel(a, b, edges_E1, owners(edges_E1, rows))


def _in_blocks(x: Scaled) -> Scaled:
    *leading, rows, depth = x.values.shape
    padding = [(0, 0)] * len(leading) + [(0, -rows % BLOCK)]
    scales = jnp.broadcast_to(x.scales, (*leading, rows, -(-depth // BLOCK)))
    return Scaled(jnp.pad(x.values, [*padding, (0, -depth % BLOCK)]), jnp.pad(scales, [*padding, (0, 0)]).mT)


def _alone(x: Scaled) -> Scaled:
    return Scaled(x.values[None], x.scales[None])


def by_rows(a: Scaled, b: Scaled, edges_E1: Array, dtype: DTypeLike, *, chip: Chip) -> Array:
    """[R, K] and [E, N, K] give [R, N]: each row with its expert."""
    y_1RN = hopper.call(_grouped, chip, _in_blocks(a), _in_blocks(b), edges_E1, dtype=dtype, by_rows=True)
    return y_1RN[0, : len(a.values), : b.values.shape[1]]


def by_experts(a: Scaled, b: Scaled, edges_E1: Array, dtype: DTypeLike, *, chip: Chip) -> Array:
    """[M, R] and [N, R] give [E, M, N]: each expert's sum over its rows."""
    y_EMN = hopper.call(_grouped, chip, _in_blocks(a), _alone(_in_blocks(b)), edges_E1, dtype=dtype, by_rows=False)
    return y_EMN[:, : len(a.values), : len(b.values)]


def product(a: Scaled, b: Scaled, dtype: DTypeLike, *, chip: Chip) -> Array:
    """[M, K] and [N, K] give [M, N]."""
    return by_rows(a, _alone(b), jnp.array([0, -(-len(a.values) // BLOCK)], jnp.int32), dtype, chip=chip)
