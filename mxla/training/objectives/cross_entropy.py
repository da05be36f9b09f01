"""Cross-entropy on each token's label: the objective of pretraining and of supervised fine-tuning (SFT).

It implements `Objective`, which the train step calls. A target is a label that `loss_mask` keeps, and an argument named
`num_targets` is the mask's sum over the global batch. "Weights" are loss weights, never parameters. A `batch` holds
NumPy arrays [B, S], and `inputs` is the same on the devices as [M, B, S]: microbatches, rows and sequence. `Statistics`
are the named sums that the model's blocks report, by block and then by name. Nothing here reduces them over devices.

A `Layout` has the parallel sizes and their collectives, like Megatron's `parallel_state`.
"""

from collections.abc import Collection, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import DTypeLike

from mxla.config import Config
from mxla.data.sampling.rows import Batch
from mxla.errors import InputError
from mxla.layers.mtp import shift_left
from mxla.models.table import model_family
from mxla.runtime.blocks import Arrays, Statistics
from mxla.sharding.layout import BATCH, Layout


class CrossEntropy:
    """The sum of the targets' losses under `loss_mask`, divided by the mask's sum over the global batch.

    The LM head computes the losses, fused with its matmul. It reads `labels`, and the weights that are made here.
    """

    means: tuple[str, ...] = ()
    uses_dropout = True
    is_on_policy = False

    def __init__(self, config: Config) -> None:
        self._config = config
        self._family = model_family(config.model)  # The kind of model: a decoder, BERT, T5 and so on.
        # The batch's fields with one value per token, and those with one per row, such as BERT's sentence order.
        self.token_fields: Mapping[str, DTypeLike] = {"labels": np.int32, "loss_mask": np.float32}
        self.row_fields: Mapping[str, DTypeLike] = dict.fromkeys(self._family.row_targets, np.int32)

    def blank_fields(self) -> Batch:
        return {}

    def with_further_fields(self, batch: Batch, known: Collection[str]) -> Batch:
        return batch

    def has_nothing_to_learn(self, inputs: Arrays) -> Array | None:
        return None

    def tokens_per_row(self, batch: Batch) -> int:
        """Returns the length that the batch's rows must have.

        A row without labels has one token more than the sequence, since each token is the label of the one before.
        """
        if "labels" in batch:
            return self._config.train.seq_len
        if not self._family.causal:
            raise InputError(f"{self._family.title}'s batch needs `labels`: the tokens as they were before masking.")
        return self._config.train.seq_len + 1

    def fill_targets(self, batch: Batch) -> Batch:
        """Returns the batch with `labels` (by default the next tokens), `loss_mask` (ones) and the per-row fields."""
        batch = dict(batch)
        if "labels" not in batch:
            batch |= {"tokens": batch["tokens"][:, :-1], "labels": batch["tokens"][:, 1:]}
        mask_BS = batch.get("loss_mask", np.ones(batch["tokens"].shape)).astype(np.float32)
        if (mask_BS < 0).any():
            raise InputError("The batch's loss_mask is negative in places: use 0 for a target that does not count.")
        batch["loss_mask"] = mask_BS
        batch["labels"] = np.where(mask_BS == 0, 0, batch["labels"])  # Masked labels are often -100.
        return batch | self._family.fill_row_targets(batch)

    def count_targets(self, inputs: Arrays) -> Array:
        """Returns the sum of `loss_mask` over the global batch. `inputs` has all ranks' rows, so nothing is reduced."""
        return inputs["loss_mask"].sum()

    def count_useful_tokens(self, inputs: Arrays, num_targets: Array) -> Array:
        """Counts the global batch's tokens that are not wasted, for `live_fraction`. In a causal model, the targets.

        A bidirectional model predicts few of its tokens but needs them all, so there only padding is waste.
        """
        if not self._family.causal:
            return (inputs["padding"] == 0).sum()
        return num_targets

    def training_loss_weights(
        self,
        inputs: Arrays,
        layout: Layout,
        *,
        num_targets: Array | None,
        microbatches: Array,
        loss_scale: Array | None,
    ) -> Arrays:
        """Returns the loss weights of the LM head, the multi-token prediction (MTP) heads and any per-row heads.

        Each is its mask over that mask's total, times float16's loss scale. So the gradients of all microbatches
        and ranks only need adding up. `inputs` has only this rank's rows, and `BATCH` names the data-parallel axes.
        `microbatches` is how many this step has. The heads find the results among their inputs, by these keys.
        """

        def normalized(mask_MBS: Array, total: Array | None = None) -> Array:
            """`total` is the mask's sum over the global batch, if known. Averaging by microbatch ignores it."""
            if self._config.train.loss_average == "microbatch":  # Megatron's mean of the microbatches' means.
                total = mask_MBS.sum(axis=(1, 2), keepdims=True) * (microbatches * layout.size(BATCH))
            elif total is None:
                total = layout.all_reduce(mask_MBS.sum(), BATCH)
            if loss_scale is not None:
                mask_MBS = loss_scale * mask_MBS
            return mask_MBS / jnp.where(total == 0, 1, total)

        weights = {"loss_weights": normalized(inputs["loss_mask"], num_targets)}
        if mtp_layers := self._config.model.mtp_layers:
            by_depth = [normalized(shift_left("loss_mask", inputs, depth + 1)) for depth in range(mtp_layers)]
            weights["future_loss_weights"] = jnp.stack(by_depth, axis=-1)  # The MTP heads read this: [M, B, S, depth].
        for name, mask in self._family.row_loss_masks.items():
            # A per-row mask [M, B] is normalized as if each row had one token.
            weights[name] = normalized(inputs[mask][..., None].astype(jnp.float32))[..., 0]
        return weights

    def evaluation_loss_weights(self, inputs: Arrays) -> Arrays:
        """Returns the bare mask of this rank's rows as the loss weights, since evaluation sums and does not average."""
        return {"loss_weights": inputs["loss_mask"]}

    def loss_sum(self, statistics: Statistics) -> Array:
        """Returns the sum of the losses under the plain `loss_mask`, which `layers/lm_head.py` reports.

        It is this device's share, unless `statistics` have been summed over the devices already.
        """
        return sum_statistic(statistics, "loss_sum")

    def loss(self, statistics: Statistics, num_targets: Array) -> Array:
        """Returns the logged loss: the mean over the global batch's targets, whatever `train.loss_average` is.

        `statistics` must have been summed over all microbatches and devices.
        """
        return self.loss_sum(statistics) / jnp.where(num_targets == 0, 1, num_targets)


def sum_statistic(statistics: Statistics, name: str) -> Array:
    """Adds up one named statistic over all the model's blocks (such as its heads) that report it, not over devices."""
    return jnp.stack([of_block[name].sum() for of_block in statistics.values() if name in of_block]).sum()
