"""`matmul(recipe, x, w, history)`: `x @ w` in FP8, with both of its gradients in FP8 too.

`history` is the amax history of delayed scaling, or None. Its gradient reports the exponents that this step has seen.

`recipe.operand` casts a matrix to FP8 in two forms. A product contracts the last dimension of both operands, so it
takes the `plain` form to contract a matrix's columns, and the `transposed` form to contract its rows.

Array names end in their dimensions: T tokens, D input features and F output features.
"""

import jax
from jax import Array
from jax.typing import DTypeLike

from mxla.kernels.fp8.backends import dense_backend, matmuls_of
from mxla.kernels.fp8.scaling import GRADIENT, INPUT, WEIGHT, Recipe, Scaled, counts


def _product(recipe: Recipe, a: Scaled, b: Scaled, dtype: DTypeLike, *, fast: bool = False) -> Array:
    return matmuls_of(dense_backend(recipe), recipe.target, fast=fast).dense(a, b, dtype)


def _forward(recipe: Recipe, x_TD: Array, w_DF: Array, history: Array | None) -> tuple[Array, tuple]:
    x = recipe.operand(x_TD, INPUT, history)
    w = recipe.operand(w_DF, WEIGHT, history)
    y_TF = _product(recipe, x.plain, w.transposed, x_TD.dtype, fast=True)
    return y_TF, (x_TD, w_DF, history)


def _backward(recipe: Recipe, saved: tuple, dy_TF: Array) -> tuple[Array, Array, Array | None]:
    x_TD, w_DF, history = saved
    x = recipe.operand(x_TD, INPUT, history)
    w = recipe.operand(w_DF, WEIGHT, history)
    dy = recipe.operand(dy_TF, GRADIENT, history)
    dx_TD = _product(recipe, dy.plain, w.plain, x_TD.dtype)
    dw_DF = _product(recipe, x.transposed, dy.transposed, w_DF.dtype)
    return dx_TD, dw_DF, counts(history, x, w, dy)


matmul = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0,))
matmul.defvjp(_forward, _backward)
