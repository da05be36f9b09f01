"""An encoder's layers: the decoder's blocks, run on the carry's `encoded` stream and without a causal mask."""

import dataclasses
from typing import Any

import jax
from flax import nnx

from mxla.config.model import ModelConfig
from mxla.layers.attention import Attention
from mxla.layers.cross_attention import CrossAttention
from mxla.layers.mlp import Mlp
from mxla.layers.norms import Norm
from mxla.runtime.blocks import Arrays, Block, Context, Output
from mxla.sharding.layout import Layout


class EncoderLayer(Block):
    """A subclass says what the stream's sequences are."""

    cross: CrossAttention | None = None  # To the decoder's stream.

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.attention, self.mlp = Attention(config.of_encoder, rngs, causal=False), Mlp(config.of_encoder, rngs)
        self.shares = self.attention.shares

    @staticmethod
    def view(config: ModelConfig, inputs: Arrays, layout: Layout) -> tuple[Arrays, Layout]:
        """The stream's `tokens` and `positions`, with any `padding` and `rows`, and how the devices share it."""
        raise NotImplementedError

    def prepare(self, inputs: Arrays, layout: Layout) -> Any:
        of_cross = None if self.cross is None else self.cross.prepare(inputs, layout)
        return self.attention.prepare(*self.view(self.config, inputs, layout)), of_cross, None

    def __call__(self, carry: Arrays, context: Context) -> Output:
        inputs, layout = self.view(self.config, context.inputs, context.layout)
        kernels = dataclasses.replace(context.kernels, attention=context.kernels.encoder)
        swapped = {"hidden": carry["encoded"], "encoded": carry["hidden"]}
        for number, (block, side) in enumerate(zip((self.attention, self.cross, self.mlp), context.side, strict=True)):
            if block is not None:
                key = None if context.key is None else jax.random.fold_in(context.key, number)
                own = dataclasses.replace(context, inputs=inputs, layout=layout, kernels=kernels, key=key, side=side)
                swapped = block(swapped, own).carry
        return Output(carry | {"encoded": swapped["hidden"]})


class EncoderEnd(Block):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.norm = Norm(config.width, config)

    def __call__(self, carry: Arrays, context: Context) -> Output:
        return Output(carry | {"encoded": self.norm(carry["encoded"])})
