"""Specs of grouped-query attention (GQA), multi-head latent attention (MLA) and cross-attention."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from mxla.config.attention import RotaryConfig
from mxla.config.blocks.spec import (
    FLOPS_PER_WEIGHT,
    Microbatch,
    NormSpec,
    Params,
    ResidualSpec,
    SavedBytes,
    ShardedSize,
    column_params,
    linear_params,
    residual_fields,
    row_params,
)
from mxla.config.model import ModelConfig


@dataclass(frozen=True, kw_only=True)
class MultiHeadSpec(ResidualSpec):
    """The heads and the output projection, which every kind of attention has."""

    num_heads: int
    num_kv_heads: int
    key_dim: int  # Of one head's query and key.
    value_dim: int
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    scale: float | None = None  # The softmax scale. None means 1 / sqrt(key_dim).
    attention_dropout: float = 0.0
    kv_heads_setting: str = "model.heads"  # The setting that an error about `num_kv_heads` names.

    @property
    def queries_per_kv_head(self) -> int:
        return self.num_heads // self.num_kv_heads

    def flops_per_score(self) -> int:
        """Counts the FLOPs for one pair of a query and a key, over all heads."""
        return FLOPS_PER_WEIGHT * self.num_heads * (self.key_dim + self.value_dim)

    def sharded_sizes(self) -> list[ShardedSize]:
        return [ShardedSize(self.kv_heads_setting, self.num_kv_heads)]

    def _out_params(self) -> Params:
        return row_params("out", self.num_heads * self.value_dim, self.width, bias=self.out_bias)

    def _head_norm_params(self) -> Params:
        if not self.qk_norm:
            return {}
        return self.norm.params("q_norm", self.key_dim) | self.norm.params("k_norm", self.key_dim)


def _multi_head_fields(model: ModelConfig) -> dict[str, Any]:
    return residual_fields(model) | {
        "num_heads": model.heads,
        "num_kv_heads": model.num_kv_heads,
        "key_dim": model.key_dim,
        "value_dim": model.value_dim,
        "qkv_bias": model.bias or model.qkv_bias,
        "out_bias": model.bias,
        "qk_norm": model.qk_norm,
        "scale": model.attention_scale,
        "attention_dropout": model.attention_dropout,
        "kv_heads_setting": "model.kv_heads" if model.kv_heads else "model.heads",
    }


class CachedToken(NamedTuple):
    """The keys and values that one device keeps of a token in the paged KV cache."""

    kv_heads: int
    key_dim: int
    value_dim: int
    latent: bool = False  # The values are the keys' first channels, and are not stored apart.


@dataclass(frozen=True, kw_only=True)
class SelfAttentionSpec(MultiHeadSpec):
    """The mask and the positions, which GQA and MLA have in common."""

    name = "attention"
    kernel = "attention"

    causal: bool = True
    window: int | None = None  # Keys that a query sees, itself included.
    rotary: RotaryConfig | None = None
    rope_dim: int = 0  # The channels of a head of which RoPE rotates `rotary.fraction`.
    relative_bias: bool = False  # T5's bias on the scores.

    def mixing_flops(self, seq_len: int) -> float:
        """Counts the scores' FLOPs. The causal mask and a window lower them; documents, as in Megatron, do not."""
        if not self.causal:
            return self.flops_per_score() * seq_len
        window = min(self.window or seq_len, seq_len)
        return self.flops_per_score() * (window - window**2 / (2 * seq_len))

    def sharded_sizes(self) -> list[ShardedSize]:
        return [*super().sharded_sizes(), ShardedSize("model.heads", self.num_heads, "all_to_all")]

    def saved_bytes(self, batch: Microbatch) -> SavedBytes:
        qkv = self.num_heads * self.key_dim + self.num_kv_heads * (self.key_dim + self.value_dim)
        outputs = self.num_heads * (self.value_dim + 2)  # Each head's float32 log-sum-exp takes two channels.
        return SavedBytes(batch.bytes_of(qkv + self._other_saved_channels()), batch.bytes_of(outputs))

    def _other_saved_channels(self) -> int:
        """Counts the saved channels of a token besides the kernel's queries, keys, values and outputs."""
        return 0

    def context_channels(self) -> int:
        return self.num_kv_heads * (self.key_dim + self.value_dim)

    def kv_cache_tokens(self, seq_len: int) -> int:
        return min(self.window or seq_len, seq_len)

    def cached_token(self, tensor: int) -> CachedToken:
        """Returns what one of `tensor` tensor-parallel ranks keeps of each token in its KV cache."""
        return CachedToken(kv_heads=self.num_kv_heads // tensor, key_dim=self.key_dim, value_dim=self.value_dim)


def _self_attention_fields(model: ModelConfig) -> dict[str, Any]:
    return _multi_head_fields(model) | {
        "causal": model.bert is None,
        "window": model.window,
        "rotary": model.rotary if model.positions == "rotary" else None,
        "rope_dim": model.rope_dim,
        "relative_bias": model.positions == "relative",
    }


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(SelfAttentionSpec):
    """Multi-head or grouped-query attention, with one fused QKV projection."""

    supports_context_parallel = True

    @classmethod
    def of(cls, model: ModelConfig) -> Self:
        return cls(**_self_attention_fields(model))

    @property
    def qkv_features(self) -> tuple[int, int, int]:
        """Each KV head has its query heads, then its key, then its value, so any split keeps them together."""
        return self.num_kv_heads, self.queries_per_kv_head + 2, self.key_dim

    def branch_params(self) -> Params:
        qkv = column_params("qkv", self.width, self.qkv_features, split=0, bias=self.qkv_bias)
        return qkv | self._head_norm_params() | self._out_params()

    def _other_saved_channels(self) -> int:
        if not self.qk_norm:
            return 0
        return (self.num_heads + 2 * self.num_kv_heads) * self.key_dim  # The projection's output, before the norms.


@dataclass(frozen=True, kw_only=True)
class MlaSpec(SelfAttentionSpec):
    """Multi-head latent attention (DeepSeek-V2). A key is `nope_dim` channels of its own and `rope_dim` shared ones."""

    supports_context_parallel = True

    kv_rank: int
    q_rank: int | None  # None if the queries are projected straight from the hidden states.
    latent_norm: NormSpec | None

    @classmethod
    def of(cls, model: ModelConfig) -> Self:
        latent = model.latent
        assert latent is not None
        norm = dataclasses.replace(NormSpec.of(model), epsilon=latent.norm_epsilon or model.norm_epsilon)
        return cls(
            **_self_attention_fields(model),
            kv_rank=latent.kv_rank,
            q_rank=latent.q_rank,
            latent_norm=norm if model.qk_norm else None,
        )

    @property
    def nope_dim(self) -> int:
        return self.key_dim - self.rope_dim

    def branch_params(self) -> Params:
        def up(name: str, inputs: int, head_dim: int) -> Params:
            return column_params(name, inputs, (self.num_heads, head_dim), split=0, bias=False)

        def norm(name: str, rank: int) -> Params:
            return self.latent_norm.params(name, rank) if self.latent_norm else {}

        if self.q_rank:
            params = linear_params("q_down", self.width, self.q_rank)
            params |= norm("q_norm", self.q_rank)
            params |= up("q_up", self.q_rank, self.key_dim)
        else:
            params = up("q", self.width, self.key_dim)
        params |= linear_params("kv_down", self.width, self.kv_rank + self.rope_dim)
        params |= norm("kv_norm", self.kv_rank)
        params |= up("kv_up", self.kv_rank, self.nope_dim + self.value_dim)
        return params | self._out_params()

    def matmul_flops(self) -> int:
        """Counts the matmuls and, as Megatron does, one more weight for each channel of the latents."""
        return super().matmul_flops() + FLOPS_PER_WEIGHT * (self.kv_rank + (self.q_rank or 0))

    def fsdp_sizes(self) -> list[int]:
        """Adds the latents' ranks, since the up projections do not have the hidden size as a dimension."""
        sizes = [self.width, self.kv_rank]
        if self.q_rank:
            sizes.append(self.q_rank)
        return sizes

    def cached_token(self, tensor: int) -> CachedToken:
        """Every device caches the whole latent and the shared RoPE channels, as a single head."""
        return CachedToken(kv_heads=1, key_dim=self.kv_rank + self.rope_dim, value_dim=self.kv_rank, latent=True)

    def _other_saved_channels(self) -> int:
        return self.kv_rank + self.rope_dim + (self.q_rank or 0)


def attention_spec(model: ModelConfig) -> SelfAttentionSpec:
    """Returns MLA if the model has a `latent` section, and otherwise GQA."""
    return MlaSpec.of(model) if model.latent else AttentionSpec.of(model)


@dataclass(frozen=True, kw_only=True)
class CrossAttentionSpec(MultiHeadSpec):
    """Attention to another stream. Both streams are cut into as many groups, and a group attends to its counterpart."""

    name = "cross"
    supports_context_parallel = True

    group_keys: int  # Tokens of the other stream in a group.
    group_queries: int | None = None  # Tokens of its own stream in a group. None means a whole sequence.
    shift: int = 0  # The first group of queries begins after so many tokens.
    other_norm: bool = False  # The block also normalises the other stream.

    @classmethod
    def of(cls, model: ModelConfig) -> Self:
        """Returns the cross-attention of T5's decoder or of RETRO's."""
        if retro := model.retro:
            keys = retro.neighbours * 2 * retro.chunk
            return cls(**_multi_head_fields(model), group_keys=keys, group_queries=retro.chunk, shift=retro.chunk - 1)
        assert model.encoder is not None
        return cls(**_multi_head_fields(model), group_keys=model.encoder.seq_len)

    @property
    def q_features(self) -> tuple[int, int, int]:
        return self.num_kv_heads, self.queries_per_kv_head, self.key_dim

    @property
    def kv_features(self) -> tuple[int, int, int]:
        return self.num_kv_heads, 2, self.key_dim

    def branch_params(self) -> Params:
        params = column_params("q", self.width, self.q_features, split=0, bias=self.qkv_bias)
        params |= column_params("kv", self.width, self.kv_features, split=0, bias=self.qkv_bias)
        if self.other_norm:
            params |= self.norm.params("other_norm", self.width)
        return params | self._head_norm_params() | self._out_params()

    def mixing_flops(self, seq_len: int) -> float:
        return self.flops_per_score() * self.group_keys

    def flops(self, seq_len: int) -> float:
        """Counts the FLOPs of one query token. The KV projection runs on the other stream, which has its own length."""
        kv_flops = FLOPS_PER_WEIGHT * self.params()["kv.weight"].size
        keys_per_query = self.group_keys / (self.group_queries or seq_len)
        return self.matmul_flops() - kv_flops + keys_per_query * kv_flops + self.mixing_flops(seq_len)
