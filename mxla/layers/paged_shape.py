"""The shape of an attention block's paged KV cache. Choosing a kernel needs it too, so Flax is not imported."""

import jax.numpy as jnp
from jax.typing import DTypeLike

from mxla.config.blocks.attention import SelfAttentionSpec
from mxla.kernels.paged.backends import PagedShape
from mxla.sharding.layout import Layout


def paged_shape(spec: SelfAttentionSpec, layout: Layout, dtype: DTypeLike) -> PagedShape:
    """Returns the query heads that one device attends with in decoding, and the heads that it caches."""
    cached = spec.cached_token(layout.tensor)
    return PagedShape(
        heads=spec.num_heads // layout.tensor,
        groups=cached.kv_heads,
        key_size=cached.key_dim,
        value_size=cached.value_dim,
        dtype=jnp.dtype(dtype).name,
        latent=cached.latent,
    )
