"""`matmul(recipe, x, w, history)`: `x @ w` in FP8, with both of its gradients in FP8 too.

It is the GEMM of Transformer Engine's `Linear` under FP8, with a custom VJP in place of a `torch.autograd.Function`.
`recipe` says how the operands are scaled, and its `target` is the device. A `Scaled` is FP8 values with their scales.

`history` is the state of delayed scaling, or None. In place of Transformer Engine's list of recent amaxes it is a table
[3, 256], with a row each for the input, the weight and the output's gradient, and a column for each float32 exponent.
An entry is positive if a recent amax had that exponent. JAX cannot update it in place, so the backward pass returns
this call's three exponents, one-hot, as the "gradient" of `history` (`counts`). Unlike maxima, those add up over
microbatches and devices as real gradients do. The train step then updates the history from their sum.

`recipe.operand` casts a matrix to FP8 in two forms. A product contracts the last dimension of both operands, so it
takes the `plain` form to contract a matrix's columns, and the `transposed` form to contract its rows.

Array names end in their dimensions: T tokens, D input features and F output features.
"""

import jax
from jax import Array
from jax.typing import DTypeLike

from mxla.kernels.fp8.backends import dense_backend, matmuls_of
from mxla.kernels.fp8.recipe import GRADIENT, INPUT, WEIGHT, Recipe, counts
from mxla.kernels.fp8.scaling import Scaled


def _product(recipe: Recipe, a: Scaled, b: Scaled, dtype: DTypeLike, *, fast: bool = False) -> Array:
    """Returns a @ b.T. `fast` allows cuBLAS's fast accumulation, which is less exact."""
    return matmuls_of(dense_backend(recipe), recipe.target, fast=fast).dense(a, b, dtype)


def _forward(recipe: Recipe, x_TD: Array, w_DF: Array, history: Array | None) -> tuple[Array, tuple]:
    """Returns x @ w, and what the backward pass needs: the operands before their cast to FP8."""
    x = recipe.operand(x_TD, INPUT, history)
    w = recipe.operand(w_DF, WEIGHT, history)
    y_TF = _product(recipe, x.plain, w.transposed, x_TD.dtype, fast=True)
    return y_TF, (x_TD, w_DF, history)


def _backward(recipe: Recipe, saved: tuple, dy_TF: Array) -> tuple[Array, Array, Array | None]:
    """Returns the gradients of x and w, and the amax exponents of x, w and dy as the gradient of the history."""
    x_TD, w_DF, history = saved
    x = recipe.operand(x_TD, INPUT, history)
    w = recipe.operand(w_DF, WEIGHT, history)
    dy = recipe.operand(dy_TF, GRADIENT, history)
    dx_TD = _product(recipe, dy.plain, w.plain, x_TD.dtype)
    dw_DF = _product(recipe, x.transposed, dy.transposed, w_DF.dtype)
    return dx_TD, dw_DF, counts(history, x, w, dy)


def _matmul(recipe: Recipe, x_TD: Array, w_DF: Array, history: Array | None) -> Array:
    y_TF, _ = _forward(recipe, x_TD, w_DF, history)
    return y_TF


matmul = jax.custom_vjp(_matmul, nondiff_argnums=(0,))
matmul.defvjp(_forward, _backward)
