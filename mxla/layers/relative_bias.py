"""T5's relative positions (Raffel et al., 2020): a bias on the scores for each head and class of distances."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from mxla.config.model import ModelConfig
from mxla.layers.linear import normal


def distances_of(causal: bool) -> str:
    """The module that all layers of the decoder, or of the encoder, share."""
    return "distances" if causal else "encoder.distances"


class RelativePositionBias(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, *, causal: bool) -> None:
        assert config.encoder is not None
        self.sizes, self.causal = config.encoder, causal
        table_NH = normal(rngs, (self.sizes.buckets, config.heads), config.init_std)
        self.weight = nnx.Param(table_NH, role="embedding", tensor_dim=1)

    def __call__(self, length: int) -> Array:
        """By head, and by how far a key is ahead of its query, from 1 - length on."""
        ahead_N, classes = np.arange(1 - length, length), self.sizes.buckets // (2 - self.causal)
        distance_N, exact = np.maximum(-ahead_N, 0) if self.causal else np.abs(ahead_N), classes // 2
        # In float32 and in this order, as the published weights were trained: some edges fall on whole distances.
        octaves_N = np.log(np.maximum(distance_N, 1).astype(np.float32) / exact)
        far_N = exact + (octaves_N / np.float32(np.log(self.sizes.max_distance / exact)) * (classes - exact)).astype(
            int
        )
        class_N = np.where(distance_N < exact, distance_N, np.minimum(far_N, classes - 1))
        return self.weight[...].astype(jnp.float32)[class_N + classes * ((ahead_N > 0) & (not self.causal))].T
