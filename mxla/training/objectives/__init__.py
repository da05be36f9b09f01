"""What a run minimises. An objective owns a batch's targets, their weights in the gradient, and the logged loss."""

from collections.abc import Mapping
from typing import Protocol

from jax import Array
from numpy.typing import DTypeLike

from mxla.config import Config
from mxla.data.sampling.rows import Batch
from mxla.runtime.blocks import Arrays, Statistics
from mxla.sharding.layout import Layout
from mxla.training.objectives.cross_entropy import CrossEntropy


class Objective(Protocol):
    """The part of a train step that depends on the loss.

    The methods that take a `batch` run on the host, on NumPy arrays with a leading axis of rows. The others are
    traced into the step, where `inputs` is the batch as [microbatch, row, ...].
    """

    token_fields: Mapping[str, DTypeLike]  # The batch's fields with a value for each token. `loss_mask` must be one.
    row_fields: Mapping[str, DTypeLike]  # The batch's fields with a value for each row.

    def tokens_per_row(self, batch: Batch) -> int:
        """Returns the length that the rows of `batch["tokens"]` must have, given the fields that came with them."""

    def fill_targets(self, batch: Batch) -> Batch:
        """Checks the objective's fields, and returns the batch with all of them and `train.seq_len` tokens a row."""

    def count_targets(self, inputs: Arrays) -> Array:
        """Returns the number by which the global batch's summed loss is divided."""

    def count_useful_tokens(self, inputs: Arrays, targets: Array) -> Array:
        """Returns the numerator of the `live_fraction` metric, given the result of `count_targets`."""

    def training_weights(
        self, inputs: Arrays, layout: Layout, *, targets: Array, microbatches: Array, loss_scale: Array | None
    ) -> Arrays:
        """Returns further inputs for the heads: each target's factor in the gradient. Sees one rank's rows."""

    def evaluation_weights(self, inputs: Arrays) -> Arrays:
        """Returns further inputs for the heads in evaluation, where losses are summed and not averaged."""

    def loss_sum(self, statistics: Statistics) -> Array:
        """Returns the summed loss, from the statistics that the blocks report."""

    def loss(self, statistics: Statistics, targets: Array) -> Array:
        """Returns the loss that is logged, and that must be finite for the step to count."""


def objective_of(config: Config) -> Objective:
    """Returns the objective that these settings train with."""
    return CrossEntropy(config)
