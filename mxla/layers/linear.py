"""Linear layers: replicated, column-parallel and row-parallel, each with optional LoRA and FP8."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from mxla.kernels.fp8 import dense
from mxla.kernels.fp8.scaling import HISTORY, Recipe
from mxla.sharding.layout import Layout
from mxla.sharding.tensor import sp_all_gather, sp_reduce_scatter


def normal(rngs: nnx.Rngs, shape: tuple[int, ...], std: float) -> Array:
    return std * jax.random.normal(rngs.params(), shape, jnp.float32)


class LoraAdapter(nnx.Module):
    """An update of `weight` by `scale * a @ b`, split as the weight is. It starts at zero."""

    def __init__(self, weight: nnx.Param, rank: int, scale: float, rngs: nnx.Rngs) -> None:
        (inputs, *outputs), split = weight.shape, weight.get_metadata()["tensor_dim"]
        a_DR = jax.random.uniform(rngs.params(), (inputs, rank), jnp.float32, -1, 1) / math.sqrt(inputs)
        self.a = nnx.Param(a_DR, role="adapter", tensor_dim=None if split else 0)
        self.b = nnx.Param(jnp.zeros((rank, *outputs), jnp.float32), role="adapter", tensor_dim=split or None)
        self.scale = scale


class Fp8Scaling(nnx.Module):
    """Makes the matmuls of its owner's weights FP8."""

    def __init__(self, recipe: Recipe, weights: int) -> None:
        self.recipe = recipe
        self.history = nnx.Variable(jnp.zeros((weights, *HISTORY)), fp8_meta=True) if recipe.name == "delayed" else None

    @property
    def histories(self) -> Array | None:
        return None if self.history is None else self.history[...]


def weight_first(x_TD: Array, w_FD: Array, dtype: DTypeLike) -> Array:
    """x @ w.T. A CPU repacks a matmul's second operand, which for a few tokens takes longer than the product."""
    y_FT = jnp.dot(w_FD, lax.optimization_barrier(x_TD.T), preferred_element_type=dtype)
    return lax.optimization_barrier(y_FT).T  # Without the barriers, XLA would swap the operands back.


def _matmul(x_TD: Array, w_DF: Array, scaling: Fp8Scaling | None) -> Array:
    if scaling is None:
        return x_TD @ w_DF
    return dense.matmul(scaling.recipe, x_TD, w_DF, None if scaling.histories is None else scaling.histories[0])


class Projection(nnx.Module):
    weight: nnx.Param
    scaling: Fp8Scaling | None = None
    adapter: LoraAdapter | None = None

    def multiply(self, x_TD: Array, layout: Layout) -> Array:
        w_DF = self.weight[...].reshape(x_TD.shape[1], -1)
        first = layout.weights_first and self.scaling is None
        y_TF = weight_first(x_TD, w_DF.T, x_TD.dtype) if first else _matmul(x_TD, w_DF, self.scaling)
        if self.adapter is None:
            return y_TF
        low_TR = x_TD @ self.adapter.a[...] * self.adapter.scale
        return y_TF + low_TR @ self.adapter.b[...].reshape(low_TR.shape[1], -1)


class Linear(nnx.Module):
    """Whole on every device. It leaves the residual stream split as it is."""

    scaling: Fp8Scaling | None = None

    def __init__(self, inputs: int, outputs: int, *, std: float, rngs: nnx.Rngs, bias: bool = False) -> None:
        self.weight = nnx.Param(normal(rngs, (inputs, outputs), std), role="matrix")
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32), role="bias") if bias else None

    def __call__(self, x_BSD: Array) -> Array:
        if self.scaling is None:
            y_BSF = x_BSD @ self.weight[...]
        else:
            y_TF = _matmul(x_BSD.reshape(-1, x_BSD.shape[2]), self.weight[...], self.scaling)
            y_BSF = y_TF.reshape(*x_BSD.shape[:2], -1)
        return y_BSF if self.bias is None else y_BSF + self.bias[...]


class ColumnLinear(Projection):
    """From the residual stream to whole sequences of features, split along `features[split]`."""

    def __init__(
        self, width: int, features: tuple[int, ...], *, split: int, bias: bool, std: float, rngs: nnx.Rngs
    ) -> None:
        self.weight = nnx.Param(normal(rngs, (width, *features), std), role="matrix", tensor_dim=1 + split)
        self.bias = nnx.Param(jnp.zeros(features, jnp.float32), role="bias", tensor_dim=split) if bias else None

    def __call__(self, x_BSD: Array, layout: Layout) -> Array:
        width, *features = self.weight.shape
        pieces: list[Array] = []
        for piece_BSD in jnp.split(x_BSD, layout.tensor_overlap, axis=1):
            if pieces:  # Tied to the gather before it, a gather is not merged with that, and runs under its matmul.
                piece_BSD, pieces[-1] = lax.optimization_barrier((piece_BSD, pieces[-1]))
            pieces.append(sp_all_gather(piece_BSD, layout))
        products = [self.multiply(piece.reshape(-1, width), layout) for piece in pieces]
        y_TF, *others = products
        if others:
            by_rank = [x.reshape(len(x_BSD) * layout.tensor, -1, x.shape[1]) for x in products]
            y_TF = jnp.concatenate(by_rank, axis=1).reshape(-1, y_TF.shape[1])
        if self.bias is not None:
            y_TF += self.bias[...].ravel()
        return y_TF.reshape(len(x_BSD), -1, *features)


class RowLinear(Projection):
    """From whole sequences of split features back to the residual stream."""

    def __init__(self, features: int, width: int, *, bias: bool, std: float, rngs: nnx.Rngs) -> None:
        self.weight = nnx.Param(normal(rngs, (features, width), std), role="matrix", tensor_dim=0)
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32), role="bias") if bias else None

    def __call__(self, x_BSF: Array, layout: Layout) -> Array:
        (batch, _, features), count, sums = x_BSF.shape, layout.tensor_overlap, list[Array]()
        by_rank = x_BSF.reshape(batch * layout.tensor, -1, features) if count > 1 else x_BSF
        for piece in jnp.split(by_rank, count, axis=1):
            y_TD = self.multiply(piece.reshape(-1, features), layout)
            if sums:  # So each reduction runs under the next piece's matmul.
                y_TD, sums[-1] = lax.optimization_barrier((y_TD, sums[-1]))
            sums.append(sp_reduce_scatter(y_TD.reshape(batch, -1, y_TD.shape[1]), layout))
        y_BSD = jnp.concatenate(sums, axis=1)
        return y_BSD if self.bias is None else y_BSD + self.bias[...]
