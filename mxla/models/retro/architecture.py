"""RETRO (Borgeaud et al., 2022): a decoder that attends to the encoded neighbours of its latest whole chunk.

A chunk is a fixed number of consecutive tokens, and its neighbours are the passages that were retrieved for it. They
are seen by the chunk's last token and by all but the last token of the next chunk, as far as the document goes. An
earlier token must not see them, since they were retrieved with the whole chunk.

The input `neighbours` has the shape [batch, chunks, neighbours, 2 x chunk length]: a neighbour is a chunk and its
continuation. In training, the input `rows` has each sequence's index in the global batch.

Cross-attention treats each chunk as a batch entry of its own. A `Pairing` has the mask of each chunk, and its number,
which seeds its dropout. In array names B is the batch, S the positions and N the chunks.

A `Layout` has the parallel sizes and their collectives, like Megatron's `parallel_state`.
"""

import functools

import jax.numpy as jnp
from flax import nnx
from jax import Array

from mxla.config.blocks.encoder import EncoderSpec, encoder_spec
from mxla.config.model import ModelConfig
from mxla.kernels.attention.mask import cross_attention_mask, make_mask
from mxla.layers.cross_attention import CrossAttention, Pairing
from mxla.layers.embedding import EncoderDecoderEmbedding
from mxla.layers.encoder import EncoderLayer
from mxla.models.decoder.architecture import decoder, with_encoder
from mxla.runtime.blocks import Architecture, Arrays
from mxla.sharding.layout import Layout


def retro(model: ModelConfig, layout: Layout) -> Architecture:
    """Returns RETRO's blocks. The encoder runs right before the first decoder layer with cross-attention."""
    encoder = encoder_spec(model)
    assert encoder is not None
    # This embedding also embeds the encoder's input, which `_encoder_inputs` takes from the microbatch.
    embedding = functools.partial(EncoderDecoderEmbedding, _encoder_inputs)
    architecture = decoder(model, layout, embedding=embedding, cross_attention=ChunkedCrossAttention)
    return with_encoder(architecture, encoder, NeighbourLayer)


class ChunkedCrossAttention(CrossAttention):
    """The decoder's cross-attention, from the tokens that may see a chunk's neighbours to those neighbours."""

    def prepare(self, inputs: Arrays, layout: Layout) -> Pairing:
        """Pairs the tokens from each chunk's last one on with all tokens of its neighbours, once a microbatch."""
        _, chunks, _, neighbour_length = inputs["neighbours"].shape
        # This must equal `spec.shift` (`config/blocks/attention.py`), by which `CrossAttention` rolls the queries.
        last_of_chunk = neighbour_length // 2 - 1
        mask = cross_attention_mask(_in_chunks_document(inputs, offset=last_of_chunk), _all_neighbour_tokens(inputs))
        return Pairing(mask, _global_numbers(inputs, chunks))


class NeighbourCrossAttention(CrossAttention):
    """The encoder's cross-attention, from a chunk's neighbours to the chunk that they were retrieved for."""

    def prepare(self, inputs: Arrays, layout: Layout) -> Pairing:
        """Pairs all tokens of each chunk's neighbours with the chunk's own tokens, once a microbatch."""
        chunks = inputs["neighbours"].shape[1]
        mask = cross_attention_mask(_all_neighbour_tokens(inputs), _in_chunks_document(inputs, offset=0))
        return Pairing(mask, _global_numbers(inputs, chunks))


class NeighbourLayer(EncoderLayer):
    """An encoder layer for which each neighbour is a sequence."""

    def __init__(self, spec: EncoderSpec, rngs: nnx.Rngs) -> None:
        super().__init__(spec, rngs)
        assert spec.cross is not None
        # `EncoderLayer` runs `cross`, if it is set. `nnx.data` marks the attribute as one that holds weights.
        self.cross = nnx.data(NeighbourCrossAttention(spec.cross, rngs))

    def view(self, inputs: Arrays, layout: Layout) -> tuple[Arrays, Layout]:
        """Returns the inputs and the layout as this layer's attention and MLP see them: a batch of neighbours."""
        return _encoder_inputs(inputs), layout


def _encoder_inputs(inputs: Arrays) -> Arrays:
    """Returns the neighbours as a batch of sequences, under the names that an embedding and attention read."""
    _, chunks, neighbours, length = inputs["neighbours"].shape
    tokens_BS = inputs["neighbours"].reshape(-1, length)
    rows_B = _global_numbers(inputs, chunks * neighbours)
    encoder_inputs = {"tokens": tokens_BS, "positions": jnp.broadcast_to(jnp.arange(length), tokens_BS.shape)}
    if rows_B is not None:
        encoder_inputs["rows"] = rows_B
    return encoder_inputs


def _global_numbers(inputs: Arrays, parts: int) -> Array | None:
    """Numbers the chunks or neighbours across the global batch, given that each sequence has `parts` of them.

    The numbers seed their dropout. Returns None if the inputs have no `rows`, as outside training.
    """
    if "rows" not in inputs:
        return None
    return (inputs["rows"][:, None] * parts + jnp.arange(parts)).ravel()


def _in_chunks_document(inputs: Arrays, offset: int) -> Array:
    """Returns which tokens are in the same document as a chunk's last token, as [batch x chunks, chunk length].

    The tokens are those of the chunk, moved `offset` places to the right.
    """
    batch, length = inputs["tokens"].shape
    chunks = inputs["neighbours"].shape[1]
    # Without a causal mask, the keys that a token sees are its document, given as (start, stop).
    document = make_mask(batch, length, causal=False, documents_BS=inputs.get("documents")).keys
    start_BN1, stop_BN1 = (edge_BS.reshape(batch, chunks, -1)[..., -1:] for edge_BS in document)
    places_NS = offset + jnp.arange(length).reshape(chunks, -1)
    return ((start_BN1 <= places_NS) & (places_NS < stop_BN1)).reshape(batch * chunks, -1)


def _all_neighbour_tokens(inputs: Arrays) -> Array:
    """Returns a mask that is true for every token of each chunk's neighbours."""
    batch, chunks, neighbours, length = inputs["neighbours"].shape
    return jnp.ones((batch * chunks, neighbours * length), bool)
