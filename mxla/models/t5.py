"""T5 (Raffel et al., 2020): an encoder, and cross-attention to it in every layer of the decoder."""

import functools

import jax.numpy as jnp

from mxla.config.model import ModelConfig
from mxla.kernels.attention.mask import rectangle
from mxla.layers.cross_attention import CrossAttention, Pairing
from mxla.layers.embedding import BothEmbeddings
from mxla.layers.encoder import EncoderLayer
from mxla.layers.relative_bias import RelativePositionBias, distances_of
from mxla.models.decoder import decoder, with_encoder
from mxla.runtime.blocks import Architecture, Arrays, BlockStack
from mxla.sharding.layout import Layout


def t5(config: ModelConfig, layout: Layout) -> Architecture:
    embedding = functools.partial(BothEmbeddings, config, layout, TextLayer.view)
    blocks = decoder(config, layout, embedding=embedding, cross=functools.partial(CrossAttention, config, _pairing))
    distances = [
        BlockStack(distances_of(causal), functools.partial(RelativePositionBias, config, causal=causal))
        for causal in (False, True)
        if config.positions == "relative"
    ]
    return with_encoder(
        blocks._replace(shared=[*blocks.shared, *distances]), config, functools.partial(TextLayer, config)
    )


class TextLayer(EncoderLayer):
    @staticmethod
    def view(config: ModelConfig, inputs: Arrays, layout: Layout) -> tuple[Arrays, Layout]:
        tokens_BS = inputs["encoder_tokens"]
        positions_BS = jnp.broadcast_to(jnp.arange(tokens_BS.shape[1]), tokens_BS.shape)
        own = {"tokens": tokens_BS, "positions": positions_BS, "padding": inputs["encoder_padding"]}
        return own | ({"rows": inputs["rows"]} if "rows" in inputs else {}), layout


def _pairing(inputs: Arrays) -> Pairing:
    return Pairing(rectangle(jnp.ones_like(inputs["tokens"], bool), inputs["encoder_padding"] == 0), inputs.get("rows"))
