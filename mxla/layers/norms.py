"""LayerNorm and RMSNorm, computed in float32."""

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from mxla.config.blocks.spec import NormSpec


class Norm(nnx.Module):
    """Normalises the last dimension. A LayerNorm subtracts the mean and has a bias, and an RMSNorm does neither."""

    def __init__(self, channels: int, spec: NormSpec) -> None:
        self.epsilon = spec.epsilon
        self.offset = 1.0 if spec.zero_centered else 0.0  # Added to the weight, so that the scale starts at 1.
        # `role` tells the optimizer what kind of weight this is, which decides its weight decay.
        self.weight = nnx.Param(jnp.full(channels, 1 - self.offset, jnp.float32), role="norm")
        self.bias = nnx.Param(jnp.zeros(channels, jnp.float32), role="norm") if spec.kind == "layer" else None

    def __call__(self, x: Array) -> Array:
        y = x.astype(jnp.float32)
        if self.bias is not None:
            y -= y.mean(axis=-1, keepdims=True)
        y *= lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + self.epsilon)
        y *= self.weight[...].astype(jnp.float32) + self.offset
        if self.bias is not None:
            y += self.bias[...]
        return y.astype(x.dtype)
