"""Checks the FP8 kernels before training uses them: the casts against plain JAX, and the matmuls against float32.

`kernels/select.py` calls it, and judges the errors. Both sides of a matmul's check get the same FP8 operands, so the
error is the kernel's and not the cast's.

Rows (tokens) are sorted by expert in tiles of `BLOCK` = 128, and expert e has the tiles from edges[e] to edges[e + 1].
Array names end in their dimensions: R rows, E experts, E1 one more than E, D the model's width, F an expert's hidden
size.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxla.kernels.choice import compile_and_run, worst_error
from mxla.kernels.fp8 import cast_triton, xla
from mxla.kernels.fp8.backends import Matmuls
from mxla.kernels.fp8.recipe import GRADIENT, INPUT, WEIGHT, Recipe
from mxla.kernels.fp8.scaling import BLOCK, E4M3, E5M2, Operand, by_block
from mxla.kernels.hopper import Chip


def error(matmuls: Matmuls, width: int = 384, hidden: int = 512) -> float:
    """Returns the larger relative error of the two grouped matmuls, for experts of `width` x `hidden`.

    Both sizes must be multiples of `BLOCK`.
    """
    return float(compile_and_run(jax.jit(functools.partial(_error, matmuls, width, hidden))))


def _error(matmuls: Matmuls, width: int, hidden: int) -> Array:
    keys = iter(jax.random.split(jax.random.key(0), 3))
    edges_E1 = jnp.array([0, 2, 2, 3], jnp.int32)  # Experts of two tiles, none and one. The fourth tile is unused.

    def uneven(*shape: int) -> Array:
        """Draws values so that no two neighbouring blocks share a scale."""
        rows = jnp.arange(shape[-2])[:, None]
        columns = jnp.arange(shape[-1])
        powers = rows % 3 + columns % 5 + rows // BLOCK + columns // BLOCK % 2
        return jax.random.normal(next(keys), shape) * 2.0**powers

    x_RD = uneven(4 * BLOCK, width)
    w_EFD = uneven(3, hidden, width)
    dy_RF = uneven(4 * BLOCK, hidden)
    # `by_block` casts to FP8, with one scale for each 128 values of a row or, if `square`, for each 128 x 128 block.
    x = by_block(x_RD, E4M3)
    w = by_block(w_EFD, E4M3, square=True)
    x_transposed = by_block(x_RD.T, E4M3)
    dy_transposed = by_block(dy_RF.T, E5M2)

    # `by_rows` is the forward pass, x @ w[expert].T. `by_experts` is the weights' gradient, x.T @ dy for each expert.
    y_RF = matmuls.by_rows(x, w, edges_E1, jnp.bfloat16)
    dw_EDF = matmuls.by_experts(x_transposed, dy_transposed, edges_E1, jnp.bfloat16)
    exact_y_RF = xla.by_rows(x, w, edges_E1, jnp.float32, tile=BLOCK)
    exact_dw_EDF = xla.by_experts(x_transposed, dy_transposed, edges_E1, jnp.float32, tile=BLOCK)
    used = 3 * BLOCK  # The kernel does not write the unused tile.
    return worst_error((y_RF[:used], dw_EDF), (exact_y_RF[:used], exact_dw_EDF))


def cast_error(chip: Chip, height: int = 256, width: int = 384) -> float:
    """Returns 0 if the cast kernel gives the values and scales of plain JAX under every kind of scale, and else 1."""
    generator = np.random.default_rng(0)
    x = (generator.normal(size=(height, width)) * 2.0 ** generator.integers(-20, 3, (height, width))).astype("bfloat16")
    used_rows = np.int32(height - BLOCK)

    def both_ways(x: Array, used_rows: Array) -> tuple[list[Operand], list[Operand]]:
        found = []
        wanted = []
        for name, role in (("current", INPUT), ("current", GRADIENT), ("blockwise", INPUT), ("blockwise", WEIGHT)):
            recipe = Recipe(name)
            wanted.append(recipe.operand(x, role, None, used_rows=used_rows))
            scale = wanted[-1].plain.scales if name == "current" else None
            options = {"dtype": recipe.dtype(role), "square": role == WEIGHT, "chip": chip}
            found.append(cast_triton.operand(x, scale, used_rows, **options))
        return found, wanted

    # Compared on the host, since XLA may drop a cast to FP8 that is followed by a cast back.
    found, wanted = map(jax.tree.leaves, jax.device_get(compile_and_run(jax.jit(both_ways), x, used_rows)))
    return float(not all(map(np.array_equal, found, wanted)))
