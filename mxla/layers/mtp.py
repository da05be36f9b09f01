"""Multi-token prediction (MTP), from DeepSeek-V3: each depth adds a layer that predicts one token further ahead.

It corresponds to Megatron's `MultiTokenPredictionLayer`. One depth is an `MtpInput`, an ordinary transformer layer and
an `MtpHead`. Each block maps the *carry*, a dictionary whose `hidden` is the residual stream, to the next carry.
`context.inputs` is this data-parallel rank's microbatch, in whole sequences. A block's `shares` names the modules that
it borrows through `context.shared`: here the token embedding or the LM head's table.

Array names end in their dimensions: B batch, S sequence and D the model's width.
"""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from mxla.config.blocks.embedding_and_heads import MtpHeadSpec, MtpInputSpec
from mxla.layers.linear import Linear
from mxla.layers.norms import Norm
from mxla.runtime.blocks import Arrays, Block, Context, Output


def shift_left(name: str, inputs: Arrays, depth: int) -> Array:
    """Returns `inputs[name]` from `depth` places later, and 0 past the end of a sequence or an isolated document."""

    def shifted(array: Array, fill: int) -> Array:
        padding = [(0, 0)] * (array.ndim - 1) + [(0, depth)]
        return jnp.pad(array, padding, constant_values=fill)[..., depth:]

    documents = inputs.get("documents")  # Each token's document id, if documents may not attend to each other.
    later = shifted(inputs[name], fill=0)
    if documents is None:
        return later
    return jnp.where(shifted(documents, fill=-1) == documents, later, 0)


class MtpInput(Block):
    """Joins the previous depth's hidden states with the embedding of the token that they were to predict.

    `depth` counts from 1.
    """

    def __init__(self, spec: MtpInputSpec, depth: int, rngs: nnx.Rngs) -> None:
        self.depth = depth
        self.shares = (spec.table.name,)
        self.token_norm = Norm(spec.width, spec.norm)
        self.hidden_norm = Norm(spec.width, spec.norm)
        self.join = Linear(2 * spec.width, spec.width, std=spec.init_std, rngs=rngs)

    def __call__(self, carry: Arrays, context: Context) -> Output:
        """Replaces the carry's `hidden`, this device's part of the residual stream, by the joined states."""
        table = context.shared[self.shares[0]]
        inputs = context.inputs
        tokens_BS = inputs["next_tokens"] if context.mode == "decode" else shift_left("tokens", inputs, self.depth)
        embedded_BSD = table.embed(tokens_BS, context.layout)
        both_BS2D = jnp.concatenate([self.token_norm(embedded_BSD), self.hidden_norm(carry["hidden"])], axis=-1)
        return Output(carry | {"hidden": self.join(both_BS2D)})


class MtpHead(Block):
    """Adds one depth's cross-entropy to the objective, through the LM head's table. `depth` counts from 1.

    The objective gets the loss times `spec.loss_weight`, and the statistic `mtp_loss` gets it without that factor. The
    next depth gets the hidden states after this block's norm.
    """

    # Activation recomputation never runs it again: the cross-entropy computes its gradients in the forward pass.
    recomputable = False

    def __init__(self, spec: MtpHeadSpec, depth: int, rngs: nnx.Rngs) -> None:
        self.depth = depth
        self.shares = (spec.table.name,)
        self.loss_weight = spec.loss_weight
        self.norm = Norm(spec.width, spec.norm)

    def __call__(self, carry: Arrays, context: Context) -> Output:
        """Returns this device's share of the loss and of `mtp_loss`, both still to be summed over devices.

        In decoding it adds `logits` to the carry instead.
        """
        table = context.shared[self.shares[0]]
        x_BSD = self.norm(carry["hidden"])
        if context.mode == "decode":
            return Output(carry | {"logits": table.logits(x_BSD, context.layout)})
        labels_BS = shift_left("labels", context.inputs, self.depth)
        # `future_loss_weights` [B, S, depths] is each depth's shifted loss mask, normalised so that the sum is a mean.
        # `training/objectives/cross_entropy.py` makes it with `shift_left`, and must shift it as far as these labels.
        loss_weights_BS = context.inputs["future_loss_weights"][..., self.depth - 1]
        loss = table.loss(x_BSD, labels_BS, loss_weights_BS, context).total
        # The statistic's name must end in `_loss`, so that the train step takes float16's loss scale out of it again.
        return Output(carry | {"hidden": x_BSD}, self.loss_weight * loss, {"mtp_loss": loss})
