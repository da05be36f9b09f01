"""`HeadObjective`: the base of the objectives that give the LM head another loss than its cross-entropy.

A subclass writes `head_loss`, which sees the predictions for one microbatch of whole sequences. Array names end in
their dimensions: M microbatches, B rows and S sequence.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mxla.layers.predictions import Predictions
from mxla.runtime.blocks import Arrays, Statistics
from mxla.sharding.layout import Layout
from mxla.training.objectives.cross_entropy import CrossEntropy, sum_statistic

LOGPROBS = "logprobs"  # A statistic [the global batch's rows, S].
REFERENCE_LOGPROBS = "reference_logprobs"  # An input [B, S], which the train step adds if the run has a reference.


class HeadObjective(CrossEntropy):
    """The batch has the cross-entropy's fields, and `loss_mask` also weights auxiliary losses such as an MoE's."""

    temperature = 1.0  # Of the log probabilities.
    trains_on_labels = True  # Whether all labels are worth imitating, so that multi-token prediction may learn them.

    def head_loss(self, predictions: Predictions, inputs: Arrays) -> tuple[Array, Arrays]:
        """Returns the microbatch's summed loss times its `loss_factor`, and `loss_sum` with the sums of `means`."""
        raise NotImplementedError

    def divisor(self, num_targets: Array) -> Array:
        """Returns the number by which the global batch's summed loss is divided."""
        return jnp.where(num_targets == 0, 1, num_targets)

    def training_loss_weights(
        self, inputs: Arrays, layout: Layout, *, num_targets: Any, microbatches: Array, loss_scale: Array | None
    ) -> Arrays:
        """Returns the auxiliary losses' weights, and `loss_factor`: any loss scale over the `divisor`."""
        weights = super().training_loss_weights(
            inputs, layout, num_targets=None, microbatches=microbatches, loss_scale=loss_scale
        )
        if "future_loss_weights" in weights and not self.trains_on_labels:
            weights["future_loss_weights"] *= 0
        factor = (1 if loss_scale is None else loss_scale) / self.divisor(num_targets)
        return weights | {"loss_factor": jnp.full(len(inputs["tokens"]), factor, jnp.float32)}

    def evaluation_loss_weights(self, inputs: Arrays) -> Arrays:
        return super().evaluation_loss_weights(inputs) | {"loss_factor": jnp.ones(len(inputs["tokens"]))}

    def loss(self, statistics: Statistics, num_targets: Array) -> Array:
        return sum_statistic(statistics, "loss_sum") / self.divisor(num_targets)

    def report_logprobs(self, predictions: Predictions, inputs: Arrays) -> tuple[Array, Arrays]:
        """A `HeadLoss` without a loss, whose statistic is `LOGPROBS`."""
        return jnp.float32(0), self.in_global_rows(predictions.logprobs(self.temperature), inputs)

    def in_global_rows(self, logprobs_BS: Array, inputs: Arrays) -> Arrays:
        """Returns a microbatch's share of `LOGPROBS`: zeros, but for its own rows."""
        train = self._config.train
        return {LOGPROBS: jnp.zeros((train.batch_size, train.seq_len)).at[inputs["rows"]].set(logprobs_BS)}


def document_numbers(inputs: Arrays) -> Array:
    """Returns each token's document, counted from 0 in each row."""
    return inputs["documents"] - inputs["documents"][:, :1]


def by_document(values_BS: Array, documents_BS: Array) -> Array:
    """Sums the tokens' values by their `document_numbers`. Each row gets an even number of sums, which is S or more."""
    count = values_BS.shape[1] + values_BS.shape[1] % 2
    return jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=count))(values_BS, documents_BS)
