"""Linear layers: replicated, column-parallel and row-parallel, each with optional LoRA and FP8.

They are the counterparts of Megatron's `tensor_parallel/layers.py`. `__init__` makes whole weights, stored as [inputs,
outputs], but a call sees only this rank's shard. A parameter's `tensor_dim` is the dimension that tensor parallelism
splits, and its `role` decides how the optimizer treats it. `param[...]` reads the array. In array names B is the batch,
S the sequence, T the flattened tokens, D the input or hidden size, and F the features.

A `Layout` has the parallel sizes and their collectives, like Megatron's `parallel_state`.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from mxla.kernels.fp8 import dense
from mxla.kernels.fp8.recipe import HISTORY, Recipe
from mxla.layers.adapters import Adapter
from mxla.sharding.layout import Layout
from mxla.sharding.tensor import gather_and_multiply, multiply_and_scatter


def normal(rngs: nnx.Rngs, shape: tuple[int, ...], std: float) -> Array:
    """Draws float32 weights from a normal distribution, with the next key of `rngs.params`."""
    return std * jax.random.normal(rngs.params(), shape, jnp.float32)


class Fp8Scaling(nnx.Module):
    """Makes the matmuls of the module that holds it run in FP8.

    `weights` is the number of that module's matrices. With delayed scaling each has an amax history, which is a buffer
    that the train step updates (`fp8_meta`).
    """

    def __init__(self, recipe: Recipe, weights: int) -> None:
        self.recipe = recipe
        self.history = nnx.Variable(jnp.zeros((weights, *HISTORY)), fp8_meta=True) if recipe.name == "delayed" else None

    @property
    def histories(self) -> Array | None:
        return None if self.history is None else self.history[...]


def weight_first(x_TD: Array, w_FD: Array, dtype: DTypeLike) -> Array:
    """Computes `x @ w.T` with the weight as the first operand.

    A CPU repacks a matmul's second operand, which for a few tokens takes longer than the product.
    """
    y_FT = jnp.dot(w_FD, lax.optimization_barrier(x_TD.T), preferred_element_type=dtype)
    return lax.optimization_barrier(y_FT).T  # Without the barriers, XLA would swap the operands back.


def repeated(weight: Array, shape: tuple[int, ...]) -> Array:
    """Broadcasts a weight such as a bias over the tokens, so that its gradient is summed in float32.

    A GPU would sum the gradient of a plain broadcast in 16 bits. The casts vanish from the forward pass.
    """
    return jnp.broadcast_to(weight.astype(jnp.promote_types(weight.dtype, jnp.float32)), shape).astype(weight.dtype)


def _matmul(x_TD: Array, w_DF: Array, scaling: Fp8Scaling | None) -> Array:
    """Returns `x @ w`, computed in FP8 if there is a `scaling`."""
    if scaling is None:
        return x_TD @ w_DF
    history = None if scaling.histories is None else scaling.histories[0]  # A linear layer has one matrix.
    return dense.matmul(scaling.recipe, x_TD, w_DF, history)


class Projection(nnx.Module):
    """The base of the tensor-parallel linear layers.

    Once a block is built, `layers/fp8.py` and `layers/lora.py` find its projections, and set `scaling` and `adapter`.
    """

    weight: nnx.Param
    scaling: Fp8Scaling | None = None
    adapter: Adapter | None = None

    def multiply(self, x_TD: Array, layout: Layout) -> Array:
        """Multiplies by this device's shard of the weight, and adds any LoRA update. It does not communicate."""
        w_DF = self.weight[...].reshape(x_TD.shape[1], -1)
        if layout.weights_first and self.scaling is None:  # Set for decoding on a CPU.
            y_TF = weight_first(x_TD, w_DF.T, x_TD.dtype)
        else:
            y_TF = _matmul(x_TD, w_DF, self.scaling)
        return y_TF if self.adapter is None else y_TF + self.adapter(x_TD)


class Linear(nnx.Module):
    """A linear layer that every tensor-parallel rank holds whole, and applies to its own part of the sequence."""

    scaling: Fp8Scaling | None = None
    adapter: Adapter | None = None

    def __init__(self, inputs: int, outputs: int, *, std: float, rngs: nnx.Rngs, bias: bool = False) -> None:
        self.weight = nnx.Param(normal(rngs, (inputs, outputs), std), role="matrix")
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32), role="bias") if bias else None

    def __call__(self, x_BSD: Array) -> Array:
        if self.scaling is None:
            y_BSF = x_BSD @ self.weight[...]
        else:
            y_TF = _matmul(x_BSD.reshape(-1, x_BSD.shape[2]), self.weight[...], self.scaling)
            y_BSF = y_TF.reshape(*x_BSD.shape[:2], -1)
        if self.adapter is not None:
            y_BSF += self.adapter(x_BSD.reshape(-1, x_BSD.shape[2])).reshape(y_BSF.shape)
        return y_BSF if self.bias is None else y_BSF + repeated(self.bias[...], y_BSF.shape)


class ColumnLinear(Projection):
    """Megatron's `ColumnParallelLinear`: all-gathers the sequence, and gives this rank's shard of the `features`.

    `features` is the shape of one token's output, such as (2, ffn_dim), and tensor parallelism splits its dimension
    `split`. With `parallel.tensor_overlap`, the sequence is gathered in pieces.
    """

    def __init__(
        self, width: int, features: tuple[int, ...], *, split: int, bias: bool, std: float, rngs: nnx.Rngs
    ) -> None:
        self.weight = nnx.Param(normal(rngs, (width, *features), std), role="matrix", tensor_dim=1 + split)
        self.bias = nnx.Param(jnp.zeros(features, jnp.float32), role="bias", tensor_dim=split) if bias else None

    def __call__(self, x_BSD: Array, layout: Layout) -> Array:
        _, *features = self.weight.shape
        y_TF = gather_and_multiply(x_BSD, functools.partial(self.multiply, layout=layout), layout)
        if self.bias is not None:
            y_TF += repeated(self.bias[...].ravel(), y_TF.shape)
        return y_TF.reshape(len(x_BSD), -1, *features)


class RowLinear(Projection):
    """Megatron's `RowParallelLinear`: takes this rank's shard of the features, and reduce-scatters the sequence.

    Without sequence parallelism it all-reduces instead. With `parallel.tensor_overlap`, it reduces in pieces.
    """

    def __init__(self, features: int, width: int, *, bias: bool, std: float, rngs: nnx.Rngs) -> None:
        self.weight = nnx.Param(normal(rngs, (features, width), std), role="matrix", tensor_dim=0)
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32), role="bias") if bias else None

    def __call__(self, x_BSF: Array, layout: Layout, multiply: Callable[[Array, Layout], Array] | None = None) -> Array:
        """Projects and reduces. `multiply` takes the place of the method of that name, for a fused kernel."""
        multiply = multiply or self.multiply
        y_BSD = multiply_and_scatter(x_BSF, lambda x_TF: multiply(x_TF, layout), layout)
        return y_BSD if self.bias is None else y_BSD + repeated(self.bias[...], y_BSD.shape)
