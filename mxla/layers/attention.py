"""Self-attention with grouped queries."""

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from mxla.config.model import ModelConfig
from mxla.kernels.attention.mask import Mask, make_mask
from mxla.kernels.paged import backends as paged
from mxla.kernels.paged.pages import KVRange, Pages, written
from mxla.kernels.remat import save_matmul_output
from mxla.kernels.target import Kernels
from mxla.layers.dropout import attention_dropout
from mxla.layers.linear import ColumnLinear, RowLinear
from mxla.layers.norms import Norm
from mxla.layers.relative_bias import distances_of
from mxla.layers.residual import Residual
from mxla.layers.rotary import Rotation, rotate, rotation
from mxla.runtime.blocks import Arrays, CacheSpec, Context
from mxla.sharding.context import cp_shard
from mxla.sharding.context_attention import attend
from mxla.sharding.layout import Layout


def cached_heads(config: ModelConfig, layout: Layout, dtype: DTypeLike) -> paged.PagedShape:
    """What one device attends to in decoding. Every device holds all the latents."""
    heads, name, latent = config.heads // layout.tensor, jnp.dtype(dtype).name, config.latent
    if latent:
        return paged.PagedShape(heads, 1, latent.kv_rank + latent.rotary_size, latent.kv_rank, name, latent=True)
    return paged.PagedShape(heads, config.groups // layout.tensor, config.key_size, config.value_size, name)


class SelfAttention(Residual):
    """All but the making of queries, keys and values."""

    out: RowLinear

    def __init__(self, config: ModelConfig, *, causal: bool = True) -> None:
        super().__init__(config)
        self.scale, self.causal = config.attention_scale or config.key_size**-0.5, causal
        self.shares = (distances_of(causal),) * (config.positions == "relative")

    def output_projection(self, rngs: nnx.Rngs) -> RowLinear:
        config = self.config
        return RowLinear(
            config.heads * config.value_size, config.width, bias=config.bias, std=self.output_std, rngs=rngs
        )

    def heads(self, x_BSD: Array, context: Context) -> tuple[Array, Array, Array]:
        raise NotImplementedError

    def prepare(self, inputs: Arrays, layout: Layout) -> tuple[Mask, Rotation | None]:
        config = self.config
        batch, length = inputs["tokens"].shape
        documents_BS = inputs.get("documents")
        if not self.causal and "padding" in inputs:  # It is a document of its own.
            documents_BS = jnp.where(inputs["padding"], -(2**31), 0 if documents_BS is None else documents_BS)
        mask = make_mask(batch, length, causal=self.causal, window=config.window, documents_BS=documents_BS)
        positions_BS = cp_shard(inputs["positions"], layout)
        return mask, rotation(positions_BS, config.rotary_size, config.rotary) if config.positions == "rotary" else None

    def branch(self, x_BSD: Array, context: Context) -> Array:
        q_BSHK, k_BSGK, v_BSGK = self.heads(x_BSD, context)
        dropout = attention_dropout(q_BSHK.shape[2], self.config.attention_dropout, context)
        bias_HN = context.shared[self.shares[0]](q_BSHK.shape[1]) if self.shares else None
        how = self.scale, context.layout, context.kernels, bias_HN
        out_BSHK = attend(q_BSHK, k_BSGK, v_BSGK, context.side[0], dropout, *how)
        return self.out(out_BSHK.reshape(*out_BSHK.shape[:2], -1), context.layout)

    def empty_cache(self, room: CacheSpec, layout: Layout, kernels: Kernels, dtype: DTypeLike) -> Arrays:
        pages = cached_heads(self.config, layout, dtype).empty(room.pages, room.page, kernels.attention)
        return {name: x for name, x in pages._asdict().items() if x is not None}

    def recall(self, q_BSHK: Array, new: Pages, context: Context) -> tuple[Array, Arrays]:
        """Adds these tokens' keys and values [B, S, G, size] to the cache, and attends to it."""
        inputs, kernels, window = context.inputs, context.kernels, self.config.window
        stop_BS = jnp.where(inputs["padding"], 0, inputs["positions"] + 1)
        reach = KVRange(
            inputs["table"], jnp.maximum(stop_BS - window, 0) if window else jnp.zeros_like(stop_BS), stop_BS
        )
        cache = {name: written(old, getattr(new, name), reach) for name, old in context.cache.items()}

        def spoilt(x_BSHN: Array, by_BSGN: Array | None) -> Array:
            """The cache does not keep an overflow, so the token itself must show it."""
            if by_BSGN is None:
                return x_BSHN
            return jnp.where(jnp.isfinite(by_BSGN).repeat(x_BSHN.shape[2] // by_BSGN.shape[2], axis=2), x_BSHN, jnp.nan)

        size = cached_heads(self.config, context.layout, q_BSHK.dtype).value_size
        operands = spoilt(q_BSHK, new[0]), Pages(**cache), reach, self.scale, size
        return spoilt(paged.attention(*operands, backend=kernels.attention, target=kernels.target), new[1]), cache


class Attention(SelfAttention):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, *, causal: bool = True) -> None:
        super().__init__(config, causal=causal)
        # Each group holds its query heads, then its key, then its value, so any split keeps them together.
        features = (config.groups, config.heads // config.groups + 2, config.key_size)
        self.qkv = ColumnLinear(
            config.width, features, split=0, bias=config.bias or config.qkv_bias, std=config.init_std, rngs=rngs
        )
        self.qkv.weight.set_metadata(fused=(2, range(features[1] - 2, features[1])))
        self.q_norm = Norm(config.key_size, config) if config.qk_norm else None
        self.k_norm = Norm(config.key_size, config) if config.qk_norm else None
        self.out = self.output_projection(rngs)

    def heads(self, x_BSD: Array, context: Context) -> tuple[Array, Array, Array]:
        config, (_, tables) = self.config, context.side
        qkv_BSGQK = save_matmul_output(self.qkv(x_BSD, context.layout))
        batch, length, _, _, size = qkv_BSGQK.shape
        parts = jnp.split(qkv_BSGQK, [config.heads // config.groups, config.heads // config.groups + 1], axis=3)
        q_BSHK, k_BSGK, v_BSGK = (x.reshape(batch, length, -1, size) for x in parts)
        if self.q_norm is not None and self.k_norm is not None:
            q_BSHK, k_BSGK = self.q_norm(q_BSHK), self.k_norm(k_BSGK)
        if tables is not None:
            q_BSHK, k_BSGK = (rotate(x, tables, interleaved=config.rotary.interleaved) for x in (q_BSHK, k_BSGK))
        return q_BSHK, k_BSGK, v_BSGK

    def decode(self, x_BSD: Array, context: Context) -> tuple[Array, Arrays]:
        q_BSHK, k_BSGK, v_BSGV = self.heads(x_BSD, context)
        out_BSHV, cache = self.recall(q_BSHK, Pages(k_BSGK, v_BSGV), context)
        return self.out(out_BSHV.reshape(*out_BSHV.shape[:2], -1), context.layout), cache
