"""An encoder's layers: ordinary attention and MLP blocks that run on the carry's `encoded` stream.

The *carry* is the dictionary of activations that passes from block to block: `hidden` is the decoder's residual stream,
and `encoded` the encoder's. T5, RETRO and the ViT each subclass `EncoderLayer`. A *spec* is a block's frozen settings,
and the *layout* is the parallel sizes.
"""

import dataclasses
from typing import Any

import jax
from flax import nnx

from mxla.config.blocks.encoder import EncoderEndSpec, EncoderSpec
from mxla.layers.attention import Attention
from mxla.layers.cross_attention import CrossAttention
from mxla.layers.mlp import Mlp
from mxla.layers.norms import Norm
from mxla.runtime.blocks import Arrays, Block, Context, Output
from mxla.sharding.layout import Layout


class EncoderLayer(Block):
    """Self-attention, optional cross-attention and an MLP. A subclass says in `view` what the encoder reads."""

    cross: CrossAttention | None = None  # Attends to the decoder's stream. Only RETRO's encoder has it.

    def __init__(self, spec: EncoderSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.attention = Attention(spec.attention, rngs)
        self.mlp = Mlp(spec.mlp, rngs)
        self.shares = self.attention.shares  # The modules that it shares with other layers: T5's relative bias.

    def view(self, inputs: Arrays, layout: Layout) -> tuple[Arrays, Layout]:
        """Returns the inputs and the layout as the encoder's blocks see them.

        The inputs are the encoder's `tokens` and `positions`, with any `padding` and `rows`. `rows` numbers each
        sequence in the global batch, which seeds its dropout.
        """
        raise NotImplementedError

    def prepare(self, inputs: Arrays, layout: Layout) -> tuple[Any, Any, None]:
        """Computes what all layers share in a microbatch, such as masks. `__call__` gets it as `context.prepared`.

        There is one entry for each of `__call__`'s `blocks`, in their order: the attention, the cross-attention and the
        MLP, which needs none.
        """
        pairing = None if self.cross is None else self.cross.prepare(inputs, layout)
        encoder_inputs, encoder_layout = self.view(inputs, layout)
        return self.attention.prepare(encoder_inputs, encoder_layout), pairing, None

    def __call__(self, carry: Arrays, context: Context) -> Output:
        """Runs the layer on the carry's `encoded`. `hidden` stays as it is."""
        inputs, layout = self.view(context.inputs, context.layout)
        # The encoder has its own choice of attention kernel.
        kernels = dataclasses.replace(context.kernels, attention=context.kernels.encoder)
        swapped = {"hidden": carry["encoded"], "encoded": carry["hidden"]}  # The blocks always update `hidden`.
        blocks = (self.attention, self.cross, self.mlp)
        for number, (block, prepared) in enumerate(zip(blocks, context.prepared, strict=True)):
            if block is None:
                continue
            key = None if context.key is None else jax.random.fold_in(context.key, number)
            inner = dataclasses.replace(
                context, inputs=inputs, layout=layout, kernels=kernels, key=key, prepared=prepared
            )
            swapped = block(swapped, inner).carry
        return Output(carry | {"encoded": swapped["hidden"]})


class EncoderEnd(Block):
    """The final norm of an encoder."""

    def __init__(self, spec: EncoderEndSpec, rngs: nnx.Rngs) -> None:
        self.norm = Norm(spec.width, spec.norm)

    def __call__(self, carry: Arrays, context: Context) -> Output:
        """Normalises the carry's `encoded`. `hidden` stays as it is."""
        return Output(carry | {"encoded": self.norm(carry["encoded"])})
