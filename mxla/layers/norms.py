"""LayerNorm and RMSNorm, computed in float32."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from mxla.config.blocks.spec import NormSpec
from mxla.kernels.fusions.norm import NormWeights, norm_with_residual, plain_norm
from mxla.kernels.target import Kernels


class Norm(nnx.Module):
    """Normalises the last dimension. A LayerNorm subtracts the mean and has a bias, and an RMSNorm does neither."""

    def __init__(self, channels: int, spec: NormSpec) -> None:
        self.epsilon = spec.epsilon
        self.offset = 1.0 if spec.zero_centered else 0.0  # Added to the weight, so that the scale starts at 1.
        # `role` tells the optimizer what kind of weight this is, which decides its weight decay.
        self.weight = nnx.Param(jnp.full(channels, 1 - self.offset, jnp.float32), role="norm")
        self.bias = nnx.Param(jnp.zeros(channels, jnp.float32), role="norm") if spec.kind == "layer" else None

    def weights(self) -> NormWeights:
        """Returns the parameters and settings in the form that the norm's kernels take."""
        return NormWeights(self.weight[...], None if self.bias is None else self.bias[...], self.epsilon, self.offset)

    def __call__(self, x: Array) -> Array:
        return plain_norm(x, self.weights())

    def with_residual(self, x: Array, kernels: Kernels) -> tuple[Array, Array]:
        """Returns the norm of the residual stream x, by the chosen kernel, and the x that the block must add to."""
        return norm_with_residual(x, self.weights(), backend=kernels.norm, target=kernels.target)
