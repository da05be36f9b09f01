"""The norm at the start of a block, together with the residual connection around it: the operation `kernels.norm`.

A block computes `x + branch(norm(x))`. The norm's call returns x too, so that its backward pass gets both of x's
gradients and adds them in the pass that it makes anyway. The `pallas` backend is that fusion, and `xla` is plain JAX.
A `Target` is the device. In array names, T is tokens and D the channels.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mxla.kernels.ampere import needs_ampere_or_cpu
from mxla.kernels.fusions import norm_triton, trial
from mxla.kernels.hopper import chip_of
from mxla.kernels.table import Backend, find_backend
from mxla.kernels.target import Target

_TIMED_ELEMENTS = 2**25
_FEW_TOKENS = 32


@dataclasses.dataclass(frozen=True)
class NormShape:
    """One norm. The field names are keys in kernels.json."""

    width: int
    centered: bool  # A LayerNorm, and not an RMSNorm.
    dtype: str


class NormWeights(NamedTuple):
    """A norm's parameters and settings."""

    weight_D: Array
    bias_D: Array | None  # With a bias it is a LayerNorm, which subtracts the mean. Without, it is an RMSNorm.
    epsilon: float
    offset: float = 0.0  # Added to the weight.

    def scale(self) -> Array:
        """Returns the float32 factor of each channel."""
        return self.weight_D.astype(jnp.float32) + self.offset


def plain_norm(x: Array, weights: NormWeights) -> Array:
    """Normalises the last dimension in float32, in plain JAX, and returns the dtype of `x`."""
    y = x.astype(jnp.float32)
    if weights.bias_D is not None:
        y -= y.mean(axis=-1, keepdims=True)
    y *= lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + weights.epsilon)
    y *= weights.scale()
    if weights.bias_D is not None:
        y += weights.bias_D
    return y.astype(x.dtype)


type Call = Callable[[Array, NormWeights, Target], tuple[Array, Array]]


def _call_pallas(x: Array, weights: NormWeights, target: Target) -> tuple[Array, Array]:
    bias_D = None if weights.bias_D is None else weights.bias_D.astype(jnp.float32)
    x_TD = x.reshape(-1, x.shape[-1])
    y_TD, residual_TD = norm_triton.norm(x_TD, weights.scale(), bias_D, weights.epsilon, chip_of(target))
    return y_TD.reshape(x.shape), residual_TD.reshape(x.shape)


def _call_xla(x: Array, weights: NormWeights, target: Target) -> tuple[Array, Array]:
    return plain_norm(x, weights), x


def _pallas_limits(shape: NormShape, target: Target) -> str | None:
    largest = norm_triton.LARGEST_WIDTH
    if target.gpu and target.capability < 9:
        largest //= 2  # On Ampere and Ada, wider rows spill registers.
    return f"it takes at most {largest:,} channels" if shape.width > largest else None


# Each entry has a name, the call, and any checks that say why it cannot run: first on a device, then at a shape.
BACKENDS: tuple[Backend[NormShape, Call], ...] = (
    Backend("pallas", _call_pallas, needs_ampere_or_cpu, _pallas_limits),
    Backend("xla", _call_xla),
)


def norm_with_residual(x: Array, weights: NormWeights, *, backend: str, target: Target) -> tuple[Array, Array]:
    """Returns `plain_norm(x, weights)`, and the x from which the block's residual sum must start."""
    return find_backend(BACKENDS, backend, target).call(x, weights, target)


def sample(shape: NormShape, tokens: int) -> list[Array]:
    """Returns random gradients of the two outputs, then x, whose mean is not zero, the weight and any bias."""
    shapes = ((tokens, shape.width),) * 3 + ((shape.width,),) * (2 if shape.centered else 1)
    dy_TD, d_residual_TD, x_TD, *parameters = trial.normal(shapes, shape.dtype)
    x_TD += 1
    # With a gradient that is independent of x, the terms for the mean and the variance would be too small to check.
    dy_TD += x_TD * parameters[0]
    # The parameters' gradients then grow with the tokens, and would overflow float16.
    return [dy_TD, d_residual_TD, x_TD, *(parameter.astype(jnp.float32) for parameter in parameters)]


def with_gradients(backend: str, target: Target, shape: NormShape, *inputs: Array) -> list[Array]:
    """Returns the norm's output for the inputs of `sample`, then the gradients of x, the weight and any bias.

    Last comes x's gradient for the first few tokens if the residual is unused, which takes a kernel of its own.
    """
    dy_TD, d_residual_TD, *operands = inputs

    def forward(x_TD: Array, weight_D: Array, bias_D: Array | None = None) -> tuple[Array, Array]:
        return norm_with_residual(x_TD, NormWeights(weight_D, bias_D, 1e-5), backend=backend, target=target)

    (y_TD, _), pullback = jax.vjp(forward, *operands)
    x_TD, *parameters = operands
    _, without_residual = jax.vjp(lambda x: forward(x, *parameters)[0], x_TD[:_FEW_TOKENS])
    return [y_TD, *pullback((dy_TD, d_residual_TD)), *without_residual(dy_TD[:_FEW_TOKENS])]


NORM = trial.operation(
    "norm",
    BACKENDS,
    sample=sample,
    with_gradients=with_gradients,
    timed_tokens=lambda shape: _TIMED_ELEMENTS // shape.width,
    small=NormShape(width=96, centered=True, dtype="bfloat16"),
)
