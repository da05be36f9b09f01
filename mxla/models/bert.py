"""BERT (Devlin et al., 2019): the decoder's layers without a causal mask, between ends of its own."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mxla.config.model import ModelConfig
from mxla.layers.attention import Attention
from mxla.layers.embedding import Embedding
from mxla.layers.linear import Linear, normal
from mxla.layers.lm_head import LmHead
from mxla.layers.mlp import ACTIVATIONS
from mxla.layers.norms import Norm
from mxla.layers.vocabulary import look_up
from mxla.models.decoder import decoder
from mxla.runtime.blocks import Architecture, Arrays, Context, Output
from mxla.sharding.layout import CONTEXT, TENSOR, Layout
from mxla.sharding.tensor import sp_shard


def bert(config: ModelConfig, layout: Layout) -> Architecture:
    return decoder(
        config,
        layout,
        embedding=functools.partial(TypedEmbedding, config, layout),
        attention=functools.partial(Attention, config, causal=False),
        head=functools.partial(BertHeads, config, layout),
    )


class TypedEmbedding(Embedding):
    def __init__(self, config: ModelConfig, layout: Layout, rngs: nnx.Rngs) -> None:
        super().__init__(config, layout, rngs)
        assert config.bert is not None
        rows = config.bert.token_types
        self.types = nnx.Param(normal(rngs, (rows, config.width), config.init_std), role="embedding") if rows else None

    def vectors(self, carry: Arrays, context: Context) -> Array:
        x_BSD = super().vectors(carry, context)
        if self.types is None:
            return x_BSD
        return x_BSD + look_up(self.types[...], sp_shard(context.inputs["token_types"], context.layout))


class BertHeads(LmHead):
    """One for the masked tokens, and one on the first token for the order of the sentences."""

    def __init__(self, config: ModelConfig, layout: Layout, rngs: nnx.Rngs) -> None:
        super().__init__(config, layout, rngs)
        assert config.bert is not None
        linear = functools.partial(Linear, config.width, std=config.init_std, rngs=rngs, bias=True)
        self.dense, self.dense_norm = linear(config.width), Norm(config.width, config)
        self.pooler, self.order = (linear(size) if config.bert.sentence_order else None for size in (config.width, 2))

    def features(self, x_BSD: Array) -> Array:
        y_BSD = ACTIVATIONS[self.config.activation](self.dense(x_BSD).astype(jnp.float32)).astype(x_BSD.dtype)
        return super().features(self.dense_norm(y_BSD))

    def __call__(self, carry: Arrays, context: Context) -> Output:
        output, layout = super().__call__(carry, context), context.layout
        if self.pooler is None or self.order is None or context.mode not in ("train", "predict"):
            return output
        logits_BN = self.order(jnp.tanh(self.pooler(output.carry["hidden"][:, :1])))[:, 0].astype(jnp.float32)
        if context.mode == "predict":
            return Output(output.carry | {"order_logits": logits_BN})
        picked_B = jnp.where(context.inputs["swapped"], logits_BN[:, 1], logits_BN[:, 0])
        loss = jnp.sum((jax.nn.logsumexp(logits_BN, axis=1) - picked_B) * context.inputs["order_weights"])
        loss = jnp.where(layout.index(CONTEXT, TENSOR) == 0, loss, 0)  # That device's stream has the first token.
        return Output(output.carry, output.loss + loss, {**output.statistics, "sentence_order_loss": loss})
