"""T5's relative positions (Raffel et al., 2020): a bias on the scores for each head and each bucket of distances.

A table is shared by all layers of the encoder, or of the decoder, and each attention block adds it to its scores.
Megatron's counterpart is `RelativePositionEmbedding`.
"""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from mxla.config.blocks.encoder import RelativeBiasSpec
from mxla.layers.linear import normal


def relative_bias_name(causal: bool) -> str:
    """Returns the name of the table that all of the decoder's layers share or, if not `causal`, the encoder's.

    `models/t5/architecture.py` registers the table under this name, and an attention block finds it by the same name
    in `context.shared`. It is also part of the weight's name in checkpoints.
    """
    return "distances" if causal else "encoder.distances"


class RelativePositionBias(nnx.Module):
    """A learned bias for each bucket. Short distances have a bucket each, and longer ones share logarithmic buckets."""

    def __init__(self, spec: RelativeBiasSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        table = normal(rngs, (spec.buckets, spec.num_heads), spec.init_std)
        # The optimizer treats it as an embedding, and tensor parallelism splits it by head.
        self.weight = nnx.Param(table, role="embedding", tensor_dim=1)

    def __call__(self, length: int) -> Array:
        """Returns the bias [heads, 2 x length - 1] for each offset of a key from its query.

        The heads are this tensor-parallel rank's. The offset is the key's position minus the query's, and runs from
        1 - length to length - 1.
        """
        return self.weight[...].astype(jnp.float32)[self._buckets(np.arange(1 - length, length))].T

    def _buckets(self, ahead_N: np.ndarray) -> np.ndarray:
        """Returns the bucket of each of N offsets, by which a key is ahead of its query."""
        spec = self.spec
        if spec.causal:
            buckets = spec.buckets
            distance_N = np.maximum(-ahead_N, 0)
        else:  # Keys behind the query have the first half of the buckets, and keys ahead of it the second.
            buckets = spec.buckets // 2
            distance_N = np.abs(ahead_N)
        exact = buckets // 2  # Distances below this have a bucket each.
        # The published weights were trained with float32 and this order of operations. Some edges between buckets fall
        # on whole distances, where other rounding would pick another bucket.
        log_distance_N = np.log(np.maximum(distance_N, 1).astype(np.float32) / exact)
        log_range = np.float32(np.log(spec.max_distance / exact))
        far_N = exact + (log_distance_N / log_range * (buckets - exact)).astype(int)
        bucket_N = np.where(distance_N < exact, distance_N, np.minimum(far_N, buckets - 1))
        return bucket_N if spec.causal else np.where(ahead_N > 0, bucket_N + buckets, bucket_N)
