"""BERT (Devlin et al., 2019): the decoder's layers without a causal mask, followed by BERT's two heads.

This is Megatron's `BertModel`. A model is a list of blocks, each built from a spec that holds its sizes. Blocks pass on
a carry, a dictionary whose `hidden` is the hidden states, and read the microbatch from `context.inputs`. Array names
end in their dimensions: B batch, S sequence, D hidden size, or a literal size.

A `Layout` has the parallel sizes and their collectives, like Megatron's `parallel_state`.
"""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mxla.config.blocks.embedding_and_heads import BertHeadSpec
from mxla.config.model import ModelConfig
from mxla.kernels.activations import ACTIVATIONS
from mxla.layers.linear import Linear
from mxla.layers.lm_head import LmHead
from mxla.layers.norms import Norm
from mxla.models.decoder.architecture import decoder
from mxla.runtime.blocks import Architecture, Arrays, Context, Output
from mxla.sharding.layout import Layout
from mxla.sharding.tensor import is_first_sequence_rank


def bert(model: ModelConfig, layout: Layout) -> Architecture:
    """Returns BERT's blocks. The specs already say that attention is bidirectional and that tokens have types."""
    return decoder(model, layout, head=BertHeads)


class BertHeads(LmHead):
    """The masked-LM head, and the binary head that tells from the first token whether two segments were swapped."""

    spec: BertHeadSpec

    def __init__(self, spec: BertHeadSpec, layout: Layout, rngs: nnx.Rngs) -> None:
        super().__init__(spec, layout, rngs)
        linear = functools.partial(Linear, spec.width, std=spec.init_std, rngs=rngs, bias=True)
        self.dense = linear(spec.width)
        self.dense_norm = Norm(spec.width, spec.norm)
        self.pooler = linear(spec.width) if spec.sentence_order else None
        self.order = linear(2) if spec.sentence_order else None

    def features(self, x_BSD: Array) -> Array:
        """Returns the input of the projection to logits: a dense layer, activation and norm, as in `BertLMHead`."""
        y_BSD = ACTIVATIONS[self.spec.activation](self.dense(x_BSD).astype(jnp.float32)).astype(x_BSD.dtype)
        return super().features(self.dense_norm(y_BSD))

    def __call__(self, carry: Arrays, context: Context) -> Output:
        """Runs the masked-LM head, then adds the sentence-order loss in training, or its logits in prediction.

        Evaluation reports the masked-LM loss alone. The input `swapped` is each row's label, and `order_weights` is the
        weight of its loss, already divided by the number of rows that count. `family.py` declares both.
        The loss and the statistics are this device's share, which the runtime sums over all devices.
        """
        output = super().__call__(carry, context)
        if self.pooler is None or self.order is None or context.mode not in ("train", "predict"):
            return output
        # The masked-LM head has passed on the hidden states after the final norm, and before `features`.
        pooled_B1D = jnp.tanh(self.pooler(output.carry["hidden"][:, :1]))
        logits_B2 = self.order(pooled_B1D)[:, 0].astype(jnp.float32)
        if context.mode == "predict":
            return Output(output.carry | {"order_logits": logits_B2})
        label_logit_B = jnp.where(context.inputs["swapped"], logits_B2[:, 1], logits_B2[:, 0])
        loss = jnp.sum((jax.nn.logsumexp(logits_B2, axis=1) - label_logit_B) * context.inputs["order_weights"])
        # Losses are summed over ranks. Of the tensor- and context-parallel ones, only the first must count: it alone is
        # sure to hold the first token.
        loss = jnp.where(is_first_sequence_rank(context.layout), loss, 0)
        # The weights include float16's loss scale, which the train step takes out of statistics that end in `_loss`.
        return Output(output.carry, output.loss + loss, {**output.statistics, "sentence_order_loss": loss})
