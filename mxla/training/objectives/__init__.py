"""`Objective`: what a run minimises, like the `loss_func` of a Megatron training script.

The model's heads compute each token's cross-entropy themselves, or call a `HeadObjective`'s loss in its place.
An objective supplies their targets (the labels that count), the weight of each target's loss in the gradient, and the
loss that is logged. The train step calls it. An argument named
`num_targets` is the result of `count_targets`, and `statistics` are the named sums, such as `loss_sum`, that the
model's blocks report.

A `Layout` has the parallel sizes and their collectives, like Megatron's `parallel_state`.
"""

from collections.abc import Collection, Mapping
from typing import Protocol

from jax import Array
from numpy.typing import DTypeLike

from mxla.config import Config
from mxla.data.sampling.rows import Batch
from mxla.runtime.blocks import Arrays, Statistics
from mxla.sharding.layout import Layout
from mxla.training.objectives.cross_entropy import CrossEntropy
from mxla.training.objectives.custom import CustomLoss, LossFunction
from mxla.training.objectives.distillation import Distillation
from mxla.training.objectives.dpo import Dpo
from mxla.training.objectives.grpo import Grpo

_BY_NAME: dict[str, type[CrossEntropy]] = {
    "cross_entropy": CrossEntropy,
    "dpo": Dpo,
    "distill": Distillation,
    "grpo": Grpo,
}


class Objective(Protocol):
    """The part of a train step that depends on the loss.

    The methods that take a `batch` run on the host, on NumPy arrays with a leading axis of rows. The others are
    traced into the step, where `inputs` is the batch as [microbatch, row, ...].
    """

    token_fields: Mapping[str, DTypeLike]  # The batch's fields with a value for each token. `loss_mask` must be one.
    row_fields: Mapping[str, DTypeLike]  # The batch's fields with a value for each row.
    means: tuple[str, ...]  # The head's statistics that are logged as means over the targets.
    uses_dropout: bool
    # Whether the batches are the model's own samples. They then fill a varying number of microbatches, and the loss is
    # noise around zero, which says nothing about the model.
    is_on_policy: bool

    def blank_fields(self) -> Batch:
        """Returns what a row of zeros needs to be a valid batch, from which the step's shapes are found."""

    def with_further_fields(self, batch: Batch, known: Collection[str]) -> Batch:
        """Returns the batch with any fields that are not `known` adopted as `row_fields`, if it takes such."""

    def has_nothing_to_learn(self, inputs: Arrays) -> Array | None:
        """Returns whether to leave the weights as they are after this global batch. None means never."""

    def tokens_per_row(self, batch: Batch) -> int:
        """Returns the length that the rows of `batch["tokens"]` must have, given the fields that came with them."""

    def fill_targets(self, batch: Batch) -> Batch:
        """Checks the objective's fields, and returns the batch with missing ones filled in.

        Each of the returned rows has `train.seq_len` tokens.
        """

    def count_targets(self, inputs: Arrays) -> Array:
        """Returns the number by which the global batch's summed loss is divided. `inputs` has all ranks' rows."""

    def count_useful_tokens(self, inputs: Arrays, num_targets: Array) -> Array:
        """Counts the global batch's tokens that are not wasted, as padding is. Their share is `live_fraction`."""

    def training_loss_weights(
        self, inputs: Arrays, layout: Layout, *, num_targets: Array, microbatches: Array, loss_scale: Array | None
    ) -> Arrays:
        """Returns further inputs for the heads: the factor by which each target's loss counts in the gradient.

        Here `inputs` has only this data-parallel rank's rows, while `num_targets` counts the global batch.
        `microbatches` is the number of gradient accumulation steps, and `loss_scale` is float16's, or None.
        """

    def evaluation_loss_weights(self, inputs: Arrays) -> Arrays:
        """Returns further inputs for the heads, for this rank's rows, in evaluation, where losses are not averaged."""

    def loss_sum(self, statistics: Statistics) -> Array:
        """Returns the summed loss from the statistics: this device's share, unless they are reduced already."""

    def loss(self, statistics: Statistics, num_targets: Array) -> Array:
        """Returns the loss that is logged, and that must be finite for the step to count.

        `statistics` have been summed over all microbatches and devices.
        """


def objective_of(config: Config, loss: LossFunction | None = None) -> Objective:
    """Returns the objective that these settings train with, or that of a user's `loss`."""
    return _BY_NAME[config.train.objective](config) if loss is None else CustomLoss(config, loss)
