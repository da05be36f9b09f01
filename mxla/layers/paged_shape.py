"""The shape of an attention block's paged KV cache. Choosing a kernel needs it too, so Flax is not imported."""

import jax.numpy as jnp
from jax.typing import DTypeLike

from mxla.config.blocks.attention import MlaSpec, SelfAttentionSpec
from mxla.kernels.paged.backends import PagedShape
from mxla.sharding.layout import Layout


def paged_shape(spec: SelfAttentionSpec, layout: Layout, dtype: DTypeLike) -> PagedShape:
    """Returns the heads that one device attends with in decoding. With MLA, every device caches the whole latents."""
    heads = spec.num_heads // layout.tensor
    dtype_name = jnp.dtype(dtype).name
    if isinstance(spec, MlaSpec):
        return PagedShape(heads, 1, spec.kv_rank + spec.rope_dim, spec.kv_rank, dtype_name, latent=True)
    return PagedShape(heads, spec.num_kv_heads // layout.tensor, spec.key_dim, spec.value_dim, dtype_name)
