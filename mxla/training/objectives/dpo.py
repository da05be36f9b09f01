"""Direct preference optimization (Rafailov et al., 2023), with the loss of TRL's `DPOTrainer`.

A row holds whole pairs. Its documents alternate: a prompt with its chosen answer, and the same prompt with its rejected
one. So a pair's loss needs nothing of another microbatch or data-parallel rank. Array names end in their dimensions:
B rows, S sequence and P the pairs that a row could hold.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxla.config import Config
from mxla.data.sampling.rows import Batch
from mxla.errors import InputError
from mxla.layers.predictions import Predictions
from mxla.runtime.blocks import Arrays
from mxla.training.objectives.head import REFERENCE_LOGPROBS, HeadObjective, by_document, document_numbers


class Dpo(HeadObjective):
    """The mean over pairs of -log sigmoid(chosen reward - rejected reward). A target is a pair.

    An answer's reward is `dpo.beta` times its summed log probability, less that under the reference.
    """

    means = ("chosen_reward", "rejected_reward", "reward_margin", "reward_accuracy", "chosen_logprob")
    uses_dropout = False
    trains_on_labels = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.row_fields = {"pairs": np.int32}

    def blank_fields(self) -> Batch:
        return {"loss_mask": np.zeros((1, self._config.train.seq_len))}

    def fill_targets(self, batch: Batch) -> Batch:
        """Also counts each row's `pairs`, and refuses an answer that lacks its partner."""
        batch = super().fill_targets(batch)
        is_target_BS = batch["loss_mask"] > 0
        ids_BS = batch.get("documents", np.zeros(is_target_BS.shape))
        numbers_BS = (np.diff(ids_BS, prepend=ids_BS[:, :1]) != 0).cumsum(axis=1)
        answers = [np.unique(numbers[is_target]) for numbers, is_target in zip(numbers_BS, is_target_BS, strict=True)]
        for row, numbers in enumerate(answers):
            if not np.array_equal(numbers[::2] | 1, numbers[1::2]) or (numbers[::2] % 2).any():
                raise InputError(
                    f"Row {row} of the batch does not hold pairs. For DPO, its `documents` alternate between a chosen "
                    "and a rejected answer, each with its prompt, and `loss_mask` marks the answers."
                )
        return batch | {"pairs": np.array([len(numbers) // 2 for numbers in answers], np.int32)}

    def count_targets(self, inputs: Arrays) -> Array:
        return inputs["pairs"].sum()

    def count_useful_tokens(self, inputs: Arrays, num_targets: Array) -> Array:
        return inputs["loss_mask"].sum()

    def head_loss(self, predictions: Predictions, inputs: Arrays) -> tuple[Array, Arrays]:
        documents_BS = document_numbers(inputs)

        def by_answer(values_BS: Array | float) -> tuple[Array, Array]:
            sums = by_document(values_BS * inputs["loss_mask"], documents_BS)
            return sums[:, ::2], sums[:, 1::2]

        logprobs_BS = predictions.logprobs()
        chosen_BP, rejected_BP = by_answer(self._config.dpo.beta * (logprobs_BS - inputs[REFERENCE_LOGPROBS]))
        margins_BP = chosen_BP - rejected_BP
        is_pair_BP = by_answer(1.0)[0] > 0
        by_pair = {
            "loss_sum": -jax.nn.log_sigmoid(margins_BP),
            "chosen_reward": chosen_BP,
            "rejected_reward": rejected_BP,
            "reward_margin": margins_BP,
            "reward_accuracy": jnp.float32(margins_BP > 0),
            "chosen_logprob": by_answer(logprobs_BS)[0],
        }
        sums = {name: jnp.where(is_pair_BP, values_BP, 0).sum() for name, values_BP in by_pair.items()}
        return sums["loss_sum"] * inputs["loss_factor"], sums
