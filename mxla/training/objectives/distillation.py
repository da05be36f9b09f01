"""Distillation: the KL divergence between the student's next-token distribution and a teacher's.

`training/teacher.py` runs the teacher, and adds the two factors of its logits to the step's inputs.
"""

import functools

import jax
from jax import Array

from mxla.config import Config
from mxla.config.blocks.embedding_and_heads import head_spec, padded_vocabulary
from mxla.config.root import presets
from mxla.formats.loading import settings_of
from mxla.formats.opening import open_model
from mxla.layers.predictions import Divergence, Predictions
from mxla.layers.vocabulary import BIAS_CHANNELS
from mxla.runtime.blocks import Arrays
from mxla.runtime.sharded_model import ShardedModel
from mxla.sharding.layout import BATCH, CONTEXT, TENSOR, Layout
from mxla.training.objectives.head import HeadObjective

TEACHER_HIDDEN = "teacher_hidden"  # [microbatch, row, sequence, width].
TEACHER_TABLE = "teacher_table"  # [the student's padded vocabulary, width], split as the student's table is.


def teacher_settings(name: str | None) -> Config:
    """Returns the settings of `distill.teacher`, without reading its weights. A preset will do for planning."""
    assert name is not None
    return Config.load(name) if name in presets() else settings_of(open_model(name, config_only=True))


def _sequence_axes(layout: Layout) -> tuple[str, ...]:
    """The hidden states of a whole batch wait for the step, so they are split wherever the student's are."""
    return (CONTEXT, TENSOR) if layout.sequence else (CONTEXT,)


class Distillation(HeadObjective):
    """The mean over the live targets of the divergence, mixed with the cross-entropy by `distill.cross_entropy`."""

    means = ("divergence", "cross_entropy")

    @functools.cached_property
    def teacher(self) -> Config:
        """It is read once, so a run does not need the teacher's files after its start."""
        return teacher_settings(self._config.distill.teacher)

    def teacher_inputs(self, student: ShardedModel, rows: tuple[int, ...]) -> dict[str, jax.ShapeDtypeStruct]:
        """Describes what the teacher adds to inputs of so many microbatches and rows."""
        layout = student.layout
        head = head_spec(self.teacher.model)
        width = head.width + BIAS_CHANNELS * head.bias
        vocabulary = padded_vocabulary(self._config.model.vocabulary, layout.tensor)
        shapes_and_specs = {
            TEACHER_HIDDEN: (
                (*rows, self._config.train.seq_len, width),
                layout.spec((), BATCH, _sequence_axes(layout)),
            ),
            TEACHER_TABLE: ((vocabulary, width), layout.spec(TENSOR)),
        }
        return {
            name: jax.ShapeDtypeStruct(shape, student.dtype, sharding=student.sharding(spec))
            for name, (shape, spec) in shapes_and_specs.items()
        }

    def head_loss(self, predictions: Predictions, inputs: Arrays) -> tuple[Array, Arrays]:
        distill = self._config.distill
        table = head_spec(self.teacher.model).table
        share = distill.cross_entropy
        settings = Divergence(
            distill.divergence == "reverse", distill.temperature, share, table.vocab_size, table.softcap
        )
        mask_BS = inputs["loss_mask"]
        teacher_BSD = predictions.layout.all_gather(inputs[TEACHER_HIDDEN], _sequence_axes(predictions.layout), dim=1)
        loss, divergences_BS, losses_BS = predictions.distillation(
            teacher_BSD, inputs[TEACHER_TABLE], mask_BS * inputs["loss_factor"], settings
        )
        divergence = (divergences_BS * mask_BS).sum()
        cross_entropy = (losses_BS * mask_BS).sum()
        mixed = (1 - share) * divergence + share * cross_entropy
        return loss, {"loss_sum": mixed, "divergence": divergence, "cross_entropy": cross_entropy}
