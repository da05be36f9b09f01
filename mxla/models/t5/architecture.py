"""T5 (Raffel et al., 2020): an encoder, and cross-attention to it in every layer of the decoder.

It corresponds to Megatron's `T5Model`. The model is described as an `Architecture`: the list of its blocks (embedding,
attention, MLP and so on), from which the runtime builds and shards the weights. `model` holds the model's settings,
and `layout` the sizes of the parallelisms. A batch's `tokens` are the decoder's, and `encoder_tokens` the encoder's.

Array names end in their dimensions: B batch and S sequence.
"""

import functools

import jax.numpy as jnp

from mxla.config.blocks.encoder import RelativeBiasSpec, encoder_spec
from mxla.config.model import ModelConfig
from mxla.kernels.attention.mask import cross_attention_mask
from mxla.layers.cross_attention import CrossAttention, Pairing
from mxla.layers.embedding import EncoderDecoderEmbedding
from mxla.layers.encoder import EncoderLayer
from mxla.layers.relative_bias import RelativePositionBias, relative_bias_name
from mxla.models.decoder.architecture import decoder, with_encoder
from mxla.runtime.blocks import Architecture, Arrays, BlockStack
from mxla.sharding.layout import Layout


def t5(model: ModelConfig, layout: Layout) -> Architecture:
    """Returns T5's blocks. With relative positions, the encoder and the decoder each share one table of biases."""
    encoder = encoder_spec(model)
    assert encoder is not None
    embedding = functools.partial(EncoderDecoderEmbedding, _encoder_inputs)
    architecture = decoder(model, layout, embedding=embedding, cross_attention=T5CrossAttention)
    shared = list(architecture.shared)
    if model.positions == "relative":
        for causal in (False, True):  # The encoder's table, then the decoder's.
            build = functools.partial(RelativePositionBias, RelativeBiasSpec.of(model, causal=causal))
            shared.append(BlockStack(relative_bias_name(causal), build))
    return with_encoder(architecture._replace(shared=shared), encoder, T5EncoderLayer)


def _encoder_inputs(inputs: Arrays) -> Arrays:
    """Returns the encoder's inputs under the names that an embedding and an attention block read."""
    tokens_BS = inputs["encoder_tokens"]
    positions_BS = jnp.broadcast_to(jnp.arange(tokens_BS.shape[1]), tokens_BS.shape)
    encoder_inputs = {"tokens": tokens_BS, "positions": positions_BS, "padding": inputs["encoder_padding"]}
    if "rows" in inputs:  # Each sample's index in the global batch, which seeds its dropout.
        encoder_inputs["rows"] = inputs["rows"]
    return encoder_inputs


class T5EncoderLayer(EncoderLayer):
    """An encoder layer on each sample's `encoder_tokens`."""

    def view(self, inputs: Arrays, layout: Layout) -> tuple[Arrays, Layout]:
        """Returns the inputs and the layout that the encoder's blocks get. The layout is the same as the decoder's."""
        return _encoder_inputs(inputs), layout


class T5CrossAttention(CrossAttention):
    """Lets each of the decoder's tokens see all of its sample's encoder tokens that are not padding."""

    def prepare(self, inputs: Arrays, layout: Layout) -> Pairing:
        """Returns the mask and the samples' indices, which are computed once per microbatch for all layers."""
        mask = cross_attention_mask(jnp.ones_like(inputs["tokens"], bool), inputs["encoder_padding"] == 0)
        return Pairing(mask, inputs.get("rows"))
