"""The first block of a model, which looks tokens up in the embedding table.

Its counterpart is Megatron's `LanguageModelEmbedding`. A block takes and returns the *carry*, a dictionary whose
`hidden` is the residual stream. Its `context` has the microbatch's `inputs`, the random `key`, and the `layout` of
parallel sizes. A spec holds a block's sizes and options. `sp_shard` takes this device's tokens from whole sequences,
under context and sequence parallelism.

Array names end in their dimensions: B batch, S sequence and D the model's width. Between blocks, S is only this
device's part of the sequence.
"""

import dataclasses
from collections.abc import Callable

import jax
from flax import nnx
from jax import Array

from mxla.config.blocks.embedding_and_heads import EmbeddingSpec, VocabularySpec
from mxla.layers.dropout import hidden_dropout
from mxla.layers.linear import normal
from mxla.layers.vocabulary import Vocabulary, look_up
from mxla.runtime.blocks import Arrays, Block, Context, Output
from mxla.sharding.layout import Layout
from mxla.sharding.tensor import sp_shard


class VocabularyBlock(Block):
    """The base of the embedding and the LM head: a block with a vocabulary table.

    It either owns the table as `tokens`, or shares it with other blocks, as with tied embeddings. It then names the
    table in `shares`, and the runtime passes it in `context.shared`.
    """

    recomputable = False  # Activation checkpointing never runs it again.

    def __init__(self, table: VocabularySpec, layout: Layout, rngs: nnx.Rngs) -> None:
        self.shares = (table.name,) if table.shared else ()
        self.tokens = None if table.shared else Vocabulary(table, layout, rngs)

    def table(self, context: Context) -> Vocabulary:
        """Returns the block's own or shared table, which holds only this tensor-parallel rank's rows."""
        return context.shared[self.shares[0]] if self.tokens is None else self.tokens


class Embedding(VocabularyBlock):
    """Starts the residual stream from the tokens, with any token types and learned positions, and applies dropout."""

    def __init__(self, spec: EmbeddingSpec, layout: Layout, rngs: nnx.Rngs) -> None:
        super().__init__(spec.table, layout, rngs)
        self.spec = spec

        def small_table(rows: int) -> nnx.Param | None:
            """Returns an embedding table that tensor parallelism does not split, or None if it has no rows."""
            return nnx.Param(normal(rngs, (rows, spec.width), spec.init_std), role="embedding") if rows else None

        self.positions = small_table(spec.max_positions)
        self.types = small_table(spec.token_types)

    def token_vectors(self, carry: Arrays, context: Context) -> Array:
        """Returns the tokens' embeddings plus those of any token types, before positions and dropout.

        `carry` is for the vision-language subclass, which takes the images' embeddings from it.
        """
        x_BSD = self.table(context).embed(context.inputs["tokens"], context.layout)
        if self.types is not None:
            x_BSD += look_up(self.types[...], sp_shard(context.inputs["token_types"], context.layout))
        return x_BSD

    def hidden_states(self, carry: Arrays, context: Context) -> Array:
        """Returns this device's part of the residual stream for `context.inputs`."""
        x_BSD = self.token_vectors(carry, context)
        if self.positions is not None:
            x_BSD += look_up(self.positions[...], sp_shard(context.inputs["positions"], context.layout))
        return hidden_dropout(x_BSD, self.spec.dropout, context)

    def __call__(self, carry: Arrays, context: Context) -> Output:
        """Sets the carry's `hidden` to this device's part of the residual stream."""
        return Output(carry | {"hidden": self.hidden_states(carry, context)})


class EncoderDecoderEmbedding(Embedding):
    """Embeds the decoder's tokens as `hidden` and the encoder's as `encoded`, with the same tables.

    `encoder_inputs` picks the encoder's `tokens` and `positions` from the model's inputs.
    """

    def __init__(
        self, encoder_inputs: Callable[[Arrays], Arrays], spec: EmbeddingSpec, layout: Layout, rngs: nnx.Rngs
    ) -> None:
        super().__init__(spec, layout, rngs)
        self.encoder_inputs = encoder_inputs

    def __call__(self, carry: Arrays, context: Context) -> Output:
        """Returns a new carry with this device's part of both streams."""
        # The encoder gets a key of its own, so that its dropout mask differs from the decoder's.
        key = None if context.key is None else jax.random.fold_in(context.key, 1)
        encoder_context = dataclasses.replace(context, inputs=self.encoder_inputs(context.inputs), key=key)
        hidden_BSD = self.hidden_states(carry, context)
        return Output({"hidden": hidden_BSD, "encoded": self.hidden_states(carry, encoder_context)})
