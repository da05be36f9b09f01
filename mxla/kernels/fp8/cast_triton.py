"""Casts a matrix to FP8 in both of its forms, plain and transposed, in one kernel that reads it once.

It does the work of Transformer Engine's cast-transpose kernels, and gives the same bits as `scaling.py`. A thread block
takes a tile of 128 x 128, which holds whole blocks of either form. The kernel is written in Pallas for its Triton
backend. Array names end in their dimensions: G matrices, M rows, N columns, and R and C those of a tile.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from mxla.kernels.ampere import launch, load
from mxla.kernels.fp8.scaling import BLOCK, Operand, Scaled, cast, scale_for
from mxla.kernels.hopper import Chip, Ref, divide


def takes(x: Array) -> bool:
    """Whether the kernel can cast these matrices: it needs whole tiles, and offsets that fit 32 bits."""
    return x.shape[-2] % BLOCK == 0 and x.shape[-1] % BLOCK == 0 and 0 < x.size < 2**31


def _exponents(x: Array, axis: int | None) -> Array:
    """Like `scaling.exponent` for float32. It compares bits, since Triton's maximum of floats would drop a NaN."""
    return (lax.bitcast_convert_type(x, jnp.int32) & (2**31 - 1)).max(axis=axis) >> 23


@functools.partial(jax.jit, static_argnames=("dtype", "square", "chip"))
def operand(
    x: Array, scale: Array | None, used_rows: Array | None, *, dtype: DTypeLike, square: bool, chip: Chip
) -> Operand:
    """Casts `x` [..., M, N] with this `scale` or, if there is none, by blocks, which may be `square`.

    Any rows from `used_rows` on are not read, and become zeros.
    """
    *leading, height, width = x.shape
    x_GMN = x.reshape(-1, height, width)
    grid = len(x_GMN), height // BLOCK, width // BLOCK
    by_rows = scale is None and not square  # Whether each row of either form gets scales of its own.
    tuned = chip.tuned("cast_fp8", warps=8)

    def fp8_cast(x: Ref, given: Ref | None, used: Ref | None, plain: Ref, transposed: Ref, found: list[Ref]) -> None:
        rest, column = divide(pl.program_id(0), grid[2])
        matrix, row = divide(rest, grid[1])
        row_R = row * BLOCK + jnp.arange(BLOCK)
        column_C = column * BLOCK + jnp.arange(BLOCK)
        tile = matrix, row_R[:, None], column_C[None]
        x_RC = x[tile].astype(jnp.float32) if used is None else load(x, tile, row_R[:, None] < used[0])
        if by_rows:
            scales_R = scale_for(_exponents(x_RC, axis=1), dtype)
            found[0][matrix, column, row_R] = scales_R
            plain[tile] = cast(x_RC, scales_R[:, None], dtype)
            scales_C = scale_for(_exponents(x_RC, axis=0), dtype)
            values_CR = cast(x_RC, scales_C[None], dtype).T
            found[1][matrix, row, column_C] = scales_C
        else:
            exponent = _exponents(x_RC, axis=None)
            found[0][matrix, row, column] = exponent
            own_scale = scale_for(exponent, dtype) if given is None else given[0]
            values_RC = cast(x_RC, own_scale, dtype)
            plain[tile] = values_RC
            values_CR = values_RC.T
        transposed[matrix, column_C[:, None], row_R[None]] = values_CR

    forms = [jax.ShapeDtypeStruct((grid[0], *shape), dtype) for shape in ((height, width), (width, height))]
    if by_rows:  # The scales lie as the matmul's kernel reads them, by block and then by row.
        found = [jax.ShapeDtypeStruct((grid[0], *n), jnp.float32) for n in ((grid[2], height), (grid[1], width))]
    else:
        found = [jax.ShapeDtypeStruct(grid, jnp.int32)]  # Each tile's exponent.
    kernel = launch(chip, fp8_cast, (*forms, found), blocks=x.size // BLOCK**2, warps=tuned["warps"])
    results = kernel(x_GMN, *jax.tree.map(jnp.atleast_1d, (scale, used_rows)))
    plain, transposed, found = jax.tree.map(lambda y: y.reshape(*leading, *y.shape[1:]), results)
    if by_rows:
        return Operand(Scaled(plain, found[0].mT), Scaled(transposed, found[1].mT), exponent=None)
    if scale is None:
        scales = scale_for(found[0], dtype)
        return Operand(Scaled(plain, scales), Scaled(transposed, scales.mT), exponent=None)
    return Operand(Scaled(plain, scale), Scaled(transposed, scale), found[0].max())
