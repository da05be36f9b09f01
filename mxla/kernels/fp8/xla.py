"""FP8 matmuls through XLA: cuBLAS on a GPU, with one scale per tensor, and an emulation of any recipe on a CPU.

An operand is `Scaled`: FP8 values and their scales. `product` is a dense GEMM. The other two are an MoE's grouped
GEMMs: `by_rows` for outputs and input gradients, and `by_experts` for weight gradients. Their tokens are sorted by
expert and cut into tiles of `tile` rows. Expert e has the tiles from edges[e] to edges[e + 1].

Array names end in their dimensions: M, N and K as in a GEMM, E experts, E1 one more than E, T tiles, and R rows of
tokens (of one tile, after T or inside a loop).
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from mxla.kernels.fp8.scaling import Scaled
from mxla.kernels.moe.rows import tile_experts


def _operands(a: Scaled, b: Scaled) -> tuple[Array, Array, Array | float]:
    """Returns two matrices and the scale of their product. Operands with block scales are widened to float32."""
    if a.scales.ndim:  # One recipe has cast both, so `b` has block scales if `a` has.
        return a.restored, b.restored, 1.0
    return a.values, b.values, a.scales * b.scales


def _dot(a_MK: Array, b_NK: Array, dtype: DTypeLike, *, fast: bool = False) -> Array:
    """Returns a @ b.T. On a GPU, `fast` leaves the whole sum to the tensor cores, with fewer bits than float32."""
    precision = "default" if fast else "highest"
    return lax.dot_general(a_MK, b_NK, (((1,), (1,)), ((), ())), precision, preferred_element_type=dtype)


def product(a: Scaled, b: Scaled, dtype: DTypeLike, *, fast: bool = False) -> Array:
    """Multiplies a [M, K] by b [N, K], and returns [M, N]. `fast` is as for `_dot`, and suits the forward pass."""
    a_MK, b_NK, scale = _operands(a, b)
    return _dot(a_MK, b_NK, dtype, fast=fast) * jnp.asarray(scale, dtype)


def by_rows(a: Scaled, b: Scaled, edges_E1: Array, dtype: DTypeLike, *, tile: int) -> Array:
    """Multiplies each row of a [R, K] by its expert's matrix in b [E, N, K], and returns [R, N]."""
    a_RK, b_ENK, scale = _operands(a, b)
    a_TRK = a_RK.reshape(-1, tile, a_RK.shape[1])
    expert_T = tile_experts(edges_E1, len(a_RK) // tile)

    def step(tile_index: Array, out_TRN: Array) -> Array:
        y_RN = _dot(a_TRK[tile_index], b_ENK[expert_T[tile_index]], dtype) * jnp.asarray(scale, dtype)
        return lax.dynamic_update_index_in_dim(out_TRN, y_RN, tile_index, 0)

    empty_TRN = jnp.zeros((len(a_TRK), tile, b_ENK.shape[1]), dtype)
    return lax.fori_loop(0, edges_E1[-1], step, empty_TRN).reshape(len(a_RK), -1)


def by_experts(a: Scaled, b: Scaled, edges_E1: Array, dtype: DTypeLike, *, tile: int) -> Array:
    """Contracts a [M, R] with b [N, R] over each expert's rows, and returns [E, M, N]."""
    a_MR, b_NR, scale = _operands(a, b)

    def step(tile_index: Array, total_MN: Array) -> Array:
        a_MK, b_NK = (lax.dynamic_slice_in_dim(x, tile_index * tile, tile, axis=1) for x in (a_MR, b_NR))
        return total_MN + _dot(a_MK, b_NK, jnp.float32)

    def expert(edges: tuple[Array, Array]) -> Array:
        first, stop = edges
        total_MN = lax.fori_loop(first, stop, step, jnp.zeros((len(a_MR), len(b_NR)), jnp.float32))
        return (total_MN * scale).astype(dtype)

    return lax.map(expert, (edges_E1[:-1], edges_E1[1:]))
