"""The first block of a model, which looks tokens up in the embedding table."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax import Array

from mxla.config.model import ModelConfig
from mxla.layers.dropout import stream_dropout
from mxla.layers.linear import normal
from mxla.layers.vocabulary import Vocabulary, look_up
from mxla.runtime.blocks import Arrays, Block, Context, Output
from mxla.sharding.layout import Layout
from mxla.sharding.tensor import sp_shard

EMBEDDING = "embedding.tokens"  # A table has one name, whether or not it is shared.


def head_table(config: ModelConfig) -> str:
    return EMBEDDING if config.tied_head else "head.tokens"


def shares_tables(config: ModelConfig) -> bool:
    return config.tied_head or config.mtp_layers > 0


def vocabulary(config: ModelConfig, layout: Layout, rngs: nnx.Rngs) -> Vocabulary:
    return Vocabulary(config.vocabulary, config.width, layout=layout, std=config.init_std, rngs=rngs)


class VocabularyBlock(Block):
    recomputable = False

    def __init__(self, config: ModelConfig, layout: Layout, table: str, rngs: nnx.Rngs) -> None:
        self.config = config
        self.shares = (table,) if shares_tables(config) else ()
        self.tokens = None if self.shares else vocabulary(config, layout, rngs)

    def table(self, context: Context) -> Vocabulary:
        return context.shared[self.shares[0]] if self.tokens is None else self.tokens


class Embedding(VocabularyBlock):
    def __init__(self, config: ModelConfig, layout: Layout, rngs: nnx.Rngs) -> None:
        super().__init__(config, layout, EMBEDDING, rngs)
        rows = config.max_positions
        self.positions = (
            nnx.Param(normal(rngs, (rows, config.width), config.init_std), role="embedding") if rows else None
        )

    def vectors(self, carry: Arrays, context: Context) -> Array:
        """Before positions and dropout."""
        return self.table(context).embed(context.inputs["tokens"], context.layout)

    def stream(self, carry: Arrays, context: Context) -> Array:
        x_BSD = self.vectors(carry, context)
        if self.positions is not None:
            x_BSD += look_up(self.positions[...], sp_shard(context.inputs["positions"], context.layout))
        return stream_dropout(x_BSD, self.config.dropout, context)

    def __call__(self, carry: Arrays, context: Context) -> Output:
        return Output(carry | {"hidden": self.stream(carry, context)})


class BothEmbeddings(Embedding):
    """Also of the encoder's tokens, which `view` gives as an encoder's layer has it."""

    def __init__(self, config: ModelConfig, layout: Layout, view: Callable[..., Any], rngs: nnx.Rngs) -> None:
        super().__init__(config, layout, rngs)
        self.view = view

    def __call__(self, carry: Arrays, context: Context) -> Output:
        key = None if context.key is None else jax.random.fold_in(context.key, 1)
        other = dataclasses.replace(context, inputs=self.view(self.config, context.inputs, context.layout)[0], key=key)
        return Output({"hidden": self.stream(carry, context), "encoded": self.stream(carry, other)})
