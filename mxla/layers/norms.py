"""LayerNorm and RMSNorm, computed in float32."""

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from mxla.config.model import ModelConfig


class Norm(nnx.Module):
    """Normalises the last dimension."""

    def __init__(self, size: int, config: ModelConfig, epsilon: float | None = None) -> None:
        self.epsilon, self.offset = epsilon or config.norm_epsilon, float(config.zero_centered_norm)
        self.weight = nnx.Param(jnp.full(size, 1 - self.offset, jnp.float32), role="norm")
        self.bias = nnx.Param(jnp.zeros(size, jnp.float32), role="norm") if config.norm == "layer" else None

    def __call__(self, x: Array) -> Array:
        y = x.astype(jnp.float32)
        if self.bias is not None:
            y -= y.mean(axis=-1, keepdims=True)
        y *= lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + self.epsilon)
        y *= self.weight[...].astype(jnp.float32) + self.offset
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)
