"""Multi-token prediction (DeepSeek-V3): each depth adds a layer that predicts one token further ahead."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from mxla.config.model import ModelConfig
from mxla.layers.embedding import EMBEDDING, head_table
from mxla.layers.linear import Linear
from mxla.layers.norms import Norm
from mxla.runtime.blocks import Arrays, Block, Context, Output


def shift_left(name: str, inputs: Arrays, depth: int) -> Array:
    """An input from `depth` places later. Past the end of the sequence or of an isolated document it is 0."""

    def shifted(x: Array, fill: int) -> Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, depth)], constant_values=fill)[..., depth:]

    documents = inputs.get("documents")
    x = shifted(inputs[name], 0)
    return x if documents is None else jnp.where(shifted(documents, -1) == documents, x, 0)


class MtpInput(Block):
    """Joins the last depth's output with the embedding of the token that it was to predict."""

    def __init__(self, config: ModelConfig, depth: int, rngs: nnx.Rngs) -> None:
        self.depth, self.shares = depth, (EMBEDDING,)
        self.token_norm, self.hidden_norm = Norm(config.width, config), Norm(config.width, config)
        self.join = Linear(2 * config.width, config.width, std=config.init_std, rngs=rngs)

    def __call__(self, carry: Arrays, context: Context) -> Output:
        tokens_BSD = context.shared[self.shares[0]].embed(
            shift_left("tokens", context.inputs, self.depth), context.layout
        )
        both_BSN = jnp.concatenate([self.token_norm(tokens_BSD), self.hidden_norm(carry["hidden"])], axis=-1)
        return Output(carry | {"hidden": self.join(both_BSN)})


class MtpHead(Block):
    recomputable = False

    def __init__(self, config: ModelConfig, depth: int, rngs: nnx.Rngs) -> None:
        self.depth, self.shares, self.weight = depth, (head_table(config),), config.mtp_loss / config.mtp_layers
        self.norm = Norm(config.width, config)

    def __call__(self, carry: Arrays, context: Context) -> Output:
        x_BSD, inputs = self.norm(carry["hidden"]), context.inputs
        labels_BS, weights_BS = shift_left("labels", inputs, self.depth), inputs["further_weights"][..., self.depth - 1]
        loss, *_ = context.shared[self.shares[0]].loss(x_BSD, labels_BS, weights_BS, context.layout)
        return Output(carry | {"hidden": x_BSD}, self.weight * loss, {"mtp_loss": loss})
