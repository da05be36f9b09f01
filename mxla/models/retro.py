"""RETRO (Borgeaud et al., 2022): a decoder that attends to the encoded neighbours of its latest whole chunk.

A chunk's neighbours serve its last token and all but the last of the next chunk, as far as its document goes.
"""

import functools

import jax.numpy as jnp
from flax import nnx
from jax import Array

from mxla.config.model import ModelConfig
from mxla.kernels.attention.mask import make_mask, rectangle
from mxla.layers.cross_attention import CrossAttention, Pairing
from mxla.layers.embedding import BothEmbeddings
from mxla.layers.encoder import EncoderLayer
from mxla.models.decoder import decoder, with_encoder
from mxla.runtime.blocks import Architecture, Arrays
from mxla.sharding.layout import Layout


def retro(config: ModelConfig, layout: Layout) -> Architecture:
    assert config.retro is not None
    embedding = functools.partial(BothEmbeddings, config, layout, NeighbourLayer.view)
    cross = functools.partial(CrossAttention, config, _to_neighbours, shift=config.retro.chunk - 1)
    blocks = decoder(config, layout, embedding=embedding, cross=cross)
    return with_encoder(blocks, config, functools.partial(NeighbourLayer, config))


class NeighbourLayer(EncoderLayer):
    """Each neighbour is a sequence, and attends to the chunk that it was found for."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.cross = nnx.data(CrossAttention(config.of_encoder, _to_chunks, rngs, other_norm=True))

    @staticmethod
    def view(config: ModelConfig, inputs: Arrays, layout: Layout) -> tuple[Arrays, Layout]:
        _, chunks, count, length = inputs["neighbours"].shape
        tokens_BS, rows_B = inputs["neighbours"].reshape(-1, length), _numbers(inputs, chunks * count)
        own = {"tokens": tokens_BS, "positions": jnp.broadcast_to(jnp.arange(length), tokens_BS.shape)}
        return own | ({} if rows_B is None else {"rows": rows_B}), layout


def _numbers(inputs: Arrays, each: int) -> Array | None:
    """In the global batch, of so many parts of each row."""
    return (inputs["rows"][:, None] * each + jnp.arange(each)).ravel() if "rows" in inputs else None


def _with_the_last(inputs: Arrays, first: int) -> Array:
    """For each chunk, whether the chunk's worth of tokens from its `first` on are in the document of its last."""
    (batch, length), chunks = inputs["tokens"].shape, inputs["neighbours"].shape[1]
    document = make_mask(batch, length, causal=False, documents_BS=inputs.get("documents")).keys
    start_BN1, stop_BN1 = (x.reshape(batch, chunks, -1)[..., -1:] for x in document)
    places_NS = first + jnp.arange(length).reshape(chunks, -1)
    return ((start_BN1 <= places_NS) & (places_NS < stop_BN1)).reshape(batch * chunks, -1)


def _all_neighbours(inputs: Arrays) -> Array:
    batch, chunks, count, length = inputs["neighbours"].shape
    return jnp.ones((batch * chunks, count * length), bool)


def _to_neighbours(inputs: Arrays) -> Pairing:
    _, chunks, _, length = inputs["neighbours"].shape
    return Pairing(
        rectangle(_with_the_last(inputs, length // 2 - 1), _all_neighbours(inputs)), _numbers(inputs, chunks)
    )


def _to_chunks(inputs: Arrays) -> Pairing:
    chunks = inputs["neighbours"].shape[1]
    return Pairing(rectangle(_all_neighbours(inputs), _with_the_last(inputs, 0)), _numbers(inputs, chunks))
