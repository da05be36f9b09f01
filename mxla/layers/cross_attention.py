"""Attention from the residual stream to the encoder's, which the carry holds as `encoded`."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from mxla.config.model import ModelConfig
from mxla.kernels.attention.backends import attention
from mxla.kernels.attention.mask import Mask
from mxla.kernels.remat import save_matmul_output
from mxla.layers.dropout import attention_dropout
from mxla.layers.linear import ColumnLinear, RowLinear
from mxla.layers.norms import Norm
from mxla.layers.residual import Residual
from mxla.runtime.blocks import Arrays, Context, Output
from mxla.sharding.layout import Layout


class Pairing(NamedTuple):
    """Both streams are cut into as many groups as the mask has rows."""

    mask: Mask
    rows: Array | None  # The groups' numbers in the global batch, for dropout.


class CrossAttention(Residual):
    """The first group of queries begins after `shift` tokens. With `other_norm`, it normalises the other stream."""

    def __init__(
        self,
        config: ModelConfig,
        pairing: Callable[[Arrays], Pairing],
        rngs: nnx.Rngs,
        *,
        shift: int = 0,
        other_norm: bool = False,
    ) -> None:
        super().__init__(config)
        self.pairing, self.shift = pairing, shift

        def column(count: int) -> ColumnLinear:
            features, bias = (config.groups, count, config.key_size), config.bias or config.qkv_bias
            return ColumnLinear(config.width, features, split=0, bias=bias, std=config.init_std, rngs=rngs)

        self.q, self.kv = column(config.heads // config.groups), column(2)
        self.kv.weight.set_metadata(fused=(2, range(1, 2)))
        self.q_norm, self.k_norm = (Norm(config.key_size, config) if config.qk_norm else None for _ in "qk")
        self.other_norm = Norm(config.width, config) if other_norm else None
        features = config.heads * config.key_size
        self.out = RowLinear(features, config.width, bias=config.bias, std=self.output_std, rngs=rngs)

    def prepare(self, inputs: Arrays, layout: Layout) -> Pairing:
        return self.pairing(inputs)

    def __call__(self, carry: Arrays, context: Context) -> Output:
        config, layout, kernels, (mask, rows) = self.config, context.layout, context.kernels, context.side
        other_BSD = carry["encoded"] if self.other_norm is None else self.other_norm(carry["encoded"])
        q_BSGQK = save_matmul_output(self.q(self.norm(carry["hidden"]), layout))
        batch, length = q_BSGQK.shape[:2]
        q_BSHK = jnp.roll(q_BSGQK, -self.shift, axis=1).reshape(*mask.keys.start.shape, -1, config.key_size)
        kv_BSGNK = save_matmul_output(self.kv(other_BSD, layout)).reshape(
            *mask.queries.start.shape, -1, 2, config.key_size
        )
        k_BSGK, v_BSGK = jnp.unstack(kv_BSGNK, axis=3)
        if self.q_norm is not None and self.k_norm is not None:
            q_BSHK, k_BSGK = self.q_norm(q_BSHK), self.k_norm(k_BSGK)
        groups = dataclasses.replace(context, inputs={"rows": rows})
        out_BSHK = attention(
            *(q_BSHK, k_BSGK, v_BSGK, mask),
            backend=kernels.encoder,
            target=kernels.target,
            dropout=attention_dropout(q_BSHK.shape[2], config.attention_dropout, groups),
            scale=config.attention_scale,
        )
        y_BSD = self.out(jnp.roll(out_BSHK.reshape(batch, length, -1), self.shift, axis=1), layout)
        return Output(self.added(carry, y_BSD, context))
