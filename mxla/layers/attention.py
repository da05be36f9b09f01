"""Self-attention: what all its kinds have in common, and multi-head or grouped-query attention (GQA).

It is the counterpart of Megatron's `SelfAttention`, and the code sees one device's shard of the heads. A *spec* holds a
block's sizes and options. The `Context` holds the rest of a call: the microbatch's `inputs`, the parallel `layout`, the
chosen `kernels`, what `prepare` returned (`prepared`) and, in decoding, this layer's KV `cache`.

Array names end in their dimensions: B batch, S sequence, D hidden size, H query heads, G key/value heads, Q one such
head's queries, any gates, its key and its value, K key size, V value size, and N either size. In `bias_HN`, N is
relative positions.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from mxla.config.blocks.attention import AttentionSpec, MultiHeadSpec, SelfAttentionSpec
from mxla.config.blocks.spec import CacheSpec
from mxla.kernels.attention.mask import Mask, make_mask
from mxla.kernels.fusions.norm import NormWeights
from mxla.kernels.fusions.qk_norm import Heads, normalise_and_rotate, rotated, split_heads
from mxla.kernels.hopper import chip_of
from mxla.kernels.paged import backends as paged
from mxla.kernels.paged.one_token import append_and_attend
from mxla.kernels.paged.pages import KVRange, Pages, write_tokens
from mxla.kernels.remat import save_matmul_output
from mxla.kernels.rope import Rotation, rotate
from mxla.kernels.target import Kernels
from mxla.layers.dropout import attention_dropout
from mxla.layers.linear import ColumnLinear, RowLinear
from mxla.layers.norms import AllHeadsNorm, Norm
from mxla.layers.paged_shape import paged_shape
from mxla.layers.relative_bias import relative_bias_name
from mxla.layers.residual import Residual
from mxla.layers.rotary import query_factors, rotation
from mxla.runtime.blocks import Arrays, Context, Output
from mxla.runtime.statistics import MAX_LOGIT
from mxla.sharding.context import cp_shard
from mxla.sharding.context_attention import attend, largest_logits
from mxla.sharding.layout import TENSOR, Layout

_PADDING_DOCUMENT = -(2**31)  # Without a causal mask, padding is hidden by making it a document of its own.


def output_projection(spec: MultiHeadSpec, rngs: nnx.Rngs) -> RowLinear:
    """Builds the projection from the heads' outputs back to the residual stream."""
    return RowLinear(spec.num_heads * spec.value_dim, spec.width, bias=spec.out_bias, std=spec.output_std, rngs=rngs)


def _propagate_nan(x_BSHN: Array, new_BSGN: Array | None) -> Array:
    """Sets a query's or an output's channels to NaN where the same token's new key or value is not finite.

    The KV cache does not store such values, so the request would otherwise not fail.
    """
    if new_BSGN is None:
        return x_BSHN
    finite_BSHN = jnp.isfinite(new_BSGN).repeat(x_BSHN.shape[2] // new_BSGN.shape[2], axis=2)
    return jnp.where(finite_BSHN, x_BSHN, jnp.nan)


def _sequence_lengths(inputs: Arrays) -> Array:
    """Returns for each token one more than the position of its document's last real token.

    In decoding, that is the length that the token's sequence has so far.
    """
    positions_BS = inputs["positions"]
    if "lengths" in inputs:
        return jnp.broadcast_to(inputs["lengths"][:, None], positions_BS.shape)
    batch, length = positions_BS.shape
    stop_BS = make_mask(batch, length, documents_BS=inputs.get("documents")).queries.stop
    is_real_BS = inputs.get("padding", jnp.zeros_like(positions_BS)) == 0
    last_real_BS = lax.cummax(jnp.where(is_real_BS, jnp.arange(length), 0), axis=1)
    return jnp.take_along_axis(positions_BS, jnp.take_along_axis(last_real_BS, stop_BS - 1, axis=1), axis=1) + 1


class SelfAttention(Residual):
    """The base of self-attention blocks, which handles the mask, the attention kernel and the KV cache.

    A subclass defines `project_qkv`, `decode` and the output projection `out`. `Residual` adds the input norm, dropout
    and the residual sum around `branch`.
    """

    spec: SelfAttentionSpec
    out: RowLinear

    def __init__(self, spec: SelfAttentionSpec) -> None:
        super().__init__(spec)
        self.scale = spec.scale or spec.key_dim**-0.5
        # `shares` names the modules that several layers use, here T5's bias table. They arrive in `context.shared`.
        self.shares = (relative_bias_name(spec.causal),) if spec.relative_bias else ()
        zeros_H = jnp.zeros(spec.num_heads, jnp.float32)
        self.sinks = nnx.Param(zeros_H, role="bias", tensor_dim=0, float32=True) if spec.sinks == "learned" else None

    def project_qkv(self, x_BSD: Array, context: Context) -> Heads:
        """Returns the queries, keys and values after RoPE, of this device's heads and context-parallel tokens."""
        raise NotImplementedError

    def prepare(self, inputs: Arrays, layout: Layout) -> tuple[Mask, Rotation | None]:
        """Returns the attention mask and RoPE's tables, which all layers with this spec share.

        The mask describes whole sequences, and the tables cover only this context-parallel rank's tokens.
        """
        spec = self.spec
        batch, length = inputs["tokens"].shape
        documents_BS = inputs.get("documents")  # Each token's document id. A token sees only its own document.
        if not spec.causal and "padding" in inputs:
            documents_BS = jnp.where(inputs["padding"], _PADDING_DOCUMENT, 0 if documents_BS is None else documents_BS)
        mask = make_mask(batch, length, causal=spec.causal, window=spec.window, documents_BS=documents_BS)
        positions_BS = cp_shard(inputs["positions"], layout)  # Those of this context-parallel rank's tokens.
        if spec.rotary is None:
            return mask, None
        lengths_BS = cp_shard(_sequence_lengths(inputs), layout) if spec.rotary.scaling == "longrope" else None
        return mask, rotation(positions_BS, spec.rope_dim, spec.rotary, lengths_BS)

    def apply_rope(self, x_BSHK: Array, context: Context) -> Array:
        """Rotates queries or keys by their positions, if the model has RoPE."""
        if self.spec.rotary is None:
            return x_BSHK
        _, tables = context.prepared
        return rotate(x_BSHK, tables, interleaved=self.spec.rotary.interleaved)

    def _scaled_by_position(self, q_BSHK: Array, context: Context) -> Array:
        rotary = self.spec.rotary
        if rotary is None or not rotary.query_scale:
            return q_BSHK
        factors_BS = query_factors(cp_shard(context.inputs["positions"], context.layout), rotary)
        return (q_BSHK * factors_BS[..., None, None]).astype(q_BSHK.dtype)

    def _softmax_options(self, heads: int) -> dict[str, Any]:
        """Returns the soft-cap and the sinks of this device's heads, as the kernels take them."""
        sinks_H = jnp.zeros(heads, jnp.float32) if self.spec.sinks == "zero" else None
        return {"softcap": self.spec.softcap, "sinks_H": sinks_H if self.sinks is None else self.sinks[...]}

    def project_out(self, out_BSHV: Array, layout: Layout, gates_BSHV: Array | None = None) -> Array:
        """Projects this device's heads' outputs to its part of the residual stream, summed over all ranks' heads."""
        if gates_BSHV is not None:
            out_BSHV = (out_BSHV * jax.nn.sigmoid(gates_BSHV.astype(jnp.float32))).astype(out_BSHV.dtype)
        return self.out(out_BSHV.reshape(*out_BSHV.shape[:2], -1), layout)

    def __call__(self, carry: Arrays, context: Context) -> Output:
        """Runs the block and, if the context asks for it, reports each head's largest logit."""
        if not context.tracks_logits:
            return super().__call__(carry, context)
        x_BSD, carry = self.normalise(carry, context)
        heads = self.project_qkv(x_BSD, context)
        carry = self.add_residual(carry, self._attend(heads, context), context)
        return Output(carry, statistics={MAX_LOGIT: self._largest_logits(heads, context)})

    def _largest_logits(self, heads: Heads, context: Context) -> Array:
        """Returns the largest logit of each of the model's heads among this device's tokens that are no padding."""
        layout = context.layout
        mask, _ = context.prepared
        q_BSHK = self._scaled_by_position(heads.q_BSHK, context)
        largest_BHS = largest_logits(q_BSHK, heads.k_BSGK, heads.v_BSGK, mask, self.scale, layout, context.kernels)
        is_real_B1S = cp_shard(context.inputs["padding"], layout)[:, None] == 0
        own_H = largest_BHS.max(axis=(0, 2), where=is_real_B1S, initial=0)
        return lax.dynamic_update_slice_in_dim(
            jnp.zeros(self.spec.num_heads), own_H, layout.index(TENSOR) * len(own_H), axis=0
        )

    def logit_factors(self, factors_H: Array, alpha: float | None) -> Arrays:
        """Returns what to multiply weights by, so that each head's logits are multiplied by `factors_H` (QK-clip).

        The results are by the weights' names within the block, and broadcast against their whole shapes.
        `alpha` is `optimizer.qk_clip_alpha`.
        """
        raise NotImplementedError

    def branch(self, x_BSD: Array, context: Context) -> Array:
        """Attends over whole sequences, without a KV cache.

        The normalised hidden states and the result are both only this device's part of the residual stream.
        """
        return self._attend(self.project_qkv(x_BSD, context), context)

    def _attend(self, heads: Heads, context: Context) -> Array:
        mask, _ = context.prepared
        q_BSHK, k_BSGK, v_BSGV, gates_BSHV = heads
        q_BSHK = self._scaled_by_position(q_BSHK, context)
        dropout = attention_dropout(q_BSHK.shape[2], self.spec.attention_dropout, context)
        bias_HN = context.shared[self.shares[0]](q_BSHK.shape[1]) if self.spec.relative_bias else None
        options = self._softmax_options(q_BSHK.shape[2])
        out_BSHV = attend(
            q_BSHK, k_BSGK, v_BSGV, mask, dropout, self.scale, context.layout, context.kernels, bias_HN, **options
        )
        return self.project_out(out_BSHV, context.layout, gates_BSHV)

    def empty_cache(self, cache_spec: CacheSpec, layout: Layout, kernels: Kernels, dtype: DTypeLike) -> Arrays:
        """Returns this device's zeroed KV cache, by the field names of `Pages`. MLA's has no separate values."""
        has_fewer = self.spec.window and cache_spec.window_pages is not None
        count = cache_spec.window_pages if has_fewer else cache_spec.pages
        pages = paged_shape(self.spec, layout, dtype).empty(count or 0, cache_spec.page, kernels.attention)
        return {name: array for name, array in pages._asdict().items() if array is not None}

    def _kv_range(self, inputs: Arrays) -> KVRange:
        """Returns each sequence's page table, and the cached positions that each of its queries sees."""
        window = self.spec.window
        stop_BS = jnp.where(inputs["padding"], 0, inputs["positions"] + 1)
        start_BS = jnp.maximum(stop_BS - window, 0) if window else jnp.zeros_like(stop_BS)
        return KVRange(inputs["window_table" if window and "window_table" in inputs else "table"], start_BS, stop_BS)

    def attend_with_kv_cache(self, q_BSHK: Array, new: Pages, context: Context) -> tuple[Array, Arrays]:
        """Writes the `new` keys and values [B, S, G, size] to the KV cache, and attends to it.

        Returns the heads' outputs and the updated cache.
        """
        kernels = context.kernels
        kv_range = self._kv_range(context.inputs)
        cache = {name: write_tokens(old, getattr(new, name), kv_range) for name, old in context.cache.items()}
        new_keys_BSGK, new_values_BSGV = new
        out_BSHV = paged.attention(
            _propagate_nan(self._scaled_by_position(q_BSHK, context), new_keys_BSGK),
            Pages(**cache),
            kv_range,
            self.scale,
            paged_shape(self.spec, context.layout, q_BSHK.dtype).value_size,
            backend=kernels.attention,
            target=kernels.target,
            **self._softmax_options(q_BSHK.shape[2]),
        )
        return _propagate_nan(out_BSHV, new_values_BSGV), cache


class Attention(SelfAttention):
    """Multi-head or grouped-query attention with a fused QKV projection, which tensor parallelism splits by KV head."""

    spec: AttentionSpec

    def __init__(self, spec: AttentionSpec, rngs: nnx.Rngs) -> None:
        super().__init__(spec)
        self.qkv = ColumnLinear(
            spec.width, spec.qkv_features, split=0, bias=spec.qkv_bias, std=spec.init_std, rngs=rngs
        )
        queries = spec.queries_per_kv_head
        _, heads, _ = spec.qkv_features
        # The weight is [D, G, Q, K]. `fused` says where along dimension 2 any gates, the key and the value begin.
        edges = (queries, heads - 2, heads - 1) if spec.gated else range(queries, heads)
        self.qkv.weight.set_metadata(fused=(2, edges))
        self.q_norm = self._head_norm(spec.num_heads)
        self.k_norm = self._head_norm(spec.num_kv_heads)
        self.out = output_projection(spec, rngs)

    def _head_norm(self, heads: int) -> Any:
        """Returns the module with the QK norm's weights for so many heads, or None if there are none."""
        spec = self.spec
        if not spec.qk_norm or spec.qk_norm_type == "l2":
            return None
        if spec.qk_norm_type == "all_heads":
            return AllHeadsNorm(heads, spec.key_dim, spec.norm)
        return Norm(spec.key_dim, spec.norm)

    def project_qkv(self, x_BSD: Array, context: Context) -> Heads:
        """Splits the fused projection into its parts, and applies any QK norm and RoPE."""
        spec = self.spec
        kernels = context.kernels
        _, tables = context.prepared
        interleaved = spec.rotary is not None and spec.rotary.interleaved
        # `save_matmul_output` only marks the value, so that activation checkpointing may keep it.
        qkv_BSGQK = save_matmul_output(self.qkv(x_BSD, context.layout))
        if not spec.fuses_qk_norm:
            heads = split_heads(qkv_BSGQK, gated=spec.gated)
            if spec.qk_norm:
                q_BSHK = self.q_norm(heads.q_BSHK, context.layout)
                heads = heads._replace(q_BSHK=q_BSHK, k_BSGK=self.k_norm(heads.k_BSGK, context.layout))
            return rotated(heads, tables, interleaved=interleaved)
        if spec.qk_norm_type == "l2":
            norms = (NormWeights(jnp.ones(spec.key_dim), None, spec.norm.epsilon),) * 2
        else:
            norms = self.q_norm.weights(), self.k_norm.weights()
        return normalise_and_rotate(
            qkv_BSGQK,
            norms,
            tables,
            interleaved=interleaved,
            gated=spec.gated,
            backend=kernels.qk_norm,
            target=kernels.target,
        )

    def logit_factors(self, factors_H: Array, alpha: float | None) -> Arrays:
        """A head's query and key share its factor. A key that several heads use is left alone.

        With `alpha`, all heads of a key take the smallest of their factors, and the biases stay, as in Megatron.
        """
        groups, parts, _ = self.spec.qkv_features
        queries = self.spec.queries_per_kv_head
        factors_GQ = jnp.ones((groups, parts))
        if alpha:
            factors_G = factors_H.reshape(groups, queries).min(axis=1)
            factors_GQ = factors_GQ.at[:, :queries].set(factors_G[:, None] ** alpha)
            return {"qkv.weight": factors_GQ.at[:, -2].set(factors_G ** (1 - alpha))[..., None]}
        if queries == 1:
            factors_H = jnp.sqrt(factors_H)
            factors_GQ = factors_GQ.at[:, -2].set(factors_H)
        factors_GQ1 = factors_GQ.at[:, :queries].set(factors_H.reshape(groups, queries))[..., None]
        return {"qkv.weight": factors_GQ1, "qkv.bias": factors_GQ1}

    def decode(self, x_BSD: Array, context: Context) -> tuple[Array, Arrays]:
        """Returns attention's output for the new tokens, and the KV cache with their keys and values added."""
        shape = paged_shape(self.spec, context.layout, x_BSD.dtype)
        if x_BSD.shape[1] == 1 and shape.fuses_one_token(context.kernels.attention):
            return self._decode_one_token(x_BSD, context)
        q_BSHK, k_BSGK, v_BSGV, gates_BSHV = self.project_qkv(x_BSD, context)
        out_BSHV, cache = self.attend_with_kv_cache(q_BSHK, Pages(k_BSGK, v_BSGV), context)
        return self.project_out(out_BSHV, context.layout, gates_BSHV), cache

    def _decode_one_token(self, x_BSD: Array, context: Context) -> tuple[Array, Arrays]:
        """Like `decode`, by the fused kernel. That applies RoPE too, if nothing else comes after the projection."""
        spec = self.spec
        rotary = spec.rotary
        if spec.qk_norm or spec.gated or (rotary and rotary.query_scale):
            q_BSHK, k_BSGK, v_BSGK, gates_BSHV = self.project_qkv(x_BSD, context)
            q_BSGQK = self._scaled_by_position(q_BSHK, context).reshape(*k_BSGK.shape[:3], -1, spec.key_dim)
            qkv_BSGQK = jnp.concatenate([q_BSGQK, k_BSGK[..., None, :], v_BSGK[..., None, :]], axis=3)
            tables = None
        else:
            qkv_BSGQK = self.qkv(x_BSD, context.layout)
            gates_BSHV = None
            _, tables = context.prepared
        out_BSHV, pages = append_and_attend(
            qkv_BSGQK[:, 0],
            Pages(**context.cache),
            self._kv_range(context.inputs),
            self.scale,
            chip=chip_of(context.kernels.target),
            rotation=tables,
            interleaved=bool(rotary and rotary.interleaved),
            **self._softmax_options(qkv_BSGQK.shape[2] * spec.queries_per_kv_head),
        )
        return self.project_out(out_BSHV, context.layout, gates_BSHV), pages._asdict()
