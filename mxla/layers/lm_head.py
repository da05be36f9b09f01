"""The last block of a model, which turns the residual stream into logits or into the cross-entropy loss.

A block takes and returns the *carry*, a dictionary whose `hidden` is the residual stream. Its `context` has the mode,
the microbatch's `inputs` and the `layout` of parallel sizes. The vocabulary table is the head's own or, with tied
embeddings, the embedding's. In array names, B is batch, S sequence, D the model's width, and W the padded
vocabulary, of which each tensor-parallel rank holds a part.

`LmHeadSpec.params` must list this block's weights. The objective and the train step read the statistics `loss_sum` and
`right_answers` by those names.
"""

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from mxla.config.blocks.embedding_and_heads import LmHeadSpec, padded_vocabulary
from mxla.layers.embedding import VocabularyBlock
from mxla.layers.norms import Norm
from mxla.layers.predictions import Predictions
from mxla.runtime.blocks import Arrays, Context, Output
from mxla.sharding.context import cp_all_gather, cp_shard
from mxla.sharding.layout import Layout
from mxla.sharding.tensor import is_first_sequence_rank, sequence_ranks


class LmHead(VocabularyBlock):
    """The final norm and the output projection. In prediction and decoding it gives logits, and otherwise the loss."""

    def __init__(self, spec: LmHeadSpec, layout: Layout, rngs: nnx.Rngs) -> None:
        super().__init__(spec.table, layout, rngs)
        self.spec = spec
        self.norm = Norm(spec.width, spec.norm)
        vocab_size = spec.table.vocab_size
        zeros_W = jnp.zeros(padded_vocabulary(vocab_size, layout.tensor), jnp.float32)
        # Tensor parallelism splits `tensor_dim`, and `rows` tells checkpoints how many entries are not padding.
        self.bias = nnx.Param(zeros_W, role="bias", tensor_dim=0, rows=vocab_size) if spec.bias else None

    def features(self, x_BSD: Array) -> Array:
        """Returns the input of the output projection, given the final norm's output."""
        return x_BSD if self.spec.scale == 1 else x_BSD * self.spec.scale

    def __call__(self, carry: Arrays, context: Context) -> Output:
        """Adds `logits` to the carry in prediction and decoding. Otherwise returns this device's share of the loss.

        The logits are float32, and are all-gathered over the tensor-parallel ranks: they cover the whole unpadded
        vocabulary, for all tokens of this data- and context-parallel rank.

        The loss, which is differentiated, weights each token by `loss_weights`: the normalised loss mask, times any
        loss scale. The statistic `loss_sum`, which is logged, uses the plain mask. It and `right_answers` are also
        only this device's shares, still to be summed over all devices. In every mode, the carry's `hidden` becomes the
        final norm's output. A `context.head_loss` replaces the loss and the statistics.
        """
        inputs = context.inputs
        layout = context.layout
        table = self.table(context)
        normed_BSD, _ = self.norm.with_residual(carry["hidden"], context.kernels)
        carry = carry | {"hidden": normed_BSD}
        bias_W = None if self.bias is None else self.bias[...]
        x_BSD = self.features(carry["hidden"])
        if context.mode in ("predict", "decode"):
            return Output(carry | {"logits": table.logits(x_BSD, layout, bias_W)})
        if context.head_loss:
            loss, sums = context.head_loss(Predictions(table, x_BSD, bias_W, context), inputs)
            if loss is None:
                return Output(carry, statistics=sums)
            once = is_first_sequence_rank(layout)
            shares = {name: jnp.where(once, lax.stop_gradient(value), 0) for name, value in sums.items()}
            return Output(carry, loss / sequence_ranks(layout), shares)
        loss, losses_BS, correct_BS, z_losses_BS = table.loss(
            x_BSD, inputs["labels"], inputs["loss_weights"], context, bias_W, context.z_loss
        )
        statistics = {"loss_sum": jnp.sum(losses_BS * cp_shard(inputs["loss_mask"], layout))}
        if z_losses_BS is not None:
            statistics["output_z_loss"] = jnp.sum(z_losses_BS * cp_shard(inputs["loss_weights"], layout))
        if context.mode == "accuracy":
            answers = _count_correct_answers(cp_all_gather(correct_BS, layout), inputs["loss_mask"] > 0)
            # All tensor- and context-parallel ranks have counted the same sequences, so only one reports them.
            statistics["right_answers"] = jnp.where(is_first_sequence_rank(layout), answers, 0)
        return Output(carry, loss, statistics)


def _count_correct_answers(correct_BS: Array, is_target_BS: Array) -> Array:
    """Counts the answers in which every token is predicted correctly, in this data-parallel rank's whole sequences.

    An answer is a stretch of consecutive tokens that have a loss, which `is_target_BS` marks.
    """
    places_S = jnp.arange(is_target_BS.shape[1])
    is_masked_BS = ~is_target_BS
    is_wrong_BS = ~correct_BS
    last_masked_BS = lax.cummax(jnp.where(is_masked_BS, places_S, -1), axis=1)
    last_wrong_BS = lax.cummax(jnp.where(is_wrong_BS, places_S, -1), axis=1)
    ends_answer_BS = is_target_BS & ~jnp.pad(is_target_BS[:, 1:], [(0, 0), (0, 1)])
    # An answer is right if, at its last token, the latest wrong prediction lies before its start.
    return (ends_answer_BS & (last_wrong_BS <= last_masked_BS)).sum(dtype=jnp.float32)
