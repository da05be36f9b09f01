"""The teacher of a distillation: a frozen model with a mesh of its own, on the student's devices.

Before each step it runs the whole batch forward. It hands over its final hidden states and its vocabulary table, and
the student's head makes the logits of both chunk by chunk. Array names end in their dimensions: N chunks, B rows,
S sequence, D the teacher's width and W the vocabulary.
"""

import logging
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from mxla.checkpoint.source import SavedModel
from mxla.checkpoint.tokenizer import saved_tokenizer_if_readable
from mxla.cluster.process_group import ProcessGroup
from mxla.data.tokenizers.restoring import restore_tokenizer
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.formats.opening import open_model, start_from
from mxla.kernels.target import Kernels
from mxla.layers.predictions import Predictions
from mxla.models.table import is_same_family
from mxla.runtime.blocks import Arrays, Context
from mxla.runtime.scanned_model import ScannedModel
from mxla.sharding.layout import BATCH, TENSOR, with_auto_axes
from mxla.training.kernels import kernel_choices, kernels_of
from mxla.training.objectives.distillation import TEACHER_HIDDEN, TEACHER_TABLE, Distillation
from mxla.training.train_step import TrainStep

_READ = ("tokens", "labels", "positions", "documents", "padding")  # The inputs that the teacher gets.
_log = logging.getLogger(__name__)


class TeacherPass:
    """Lowers the teacher's forward pass for a student's batches. It holds no weights, and needs no real device."""

    def __init__(self, student: TrainStep) -> None:
        self._student = student
        self.step = _laid_out(student)
        self.model: ScannedModel = self.step.unstaged
        self.replicated = NamedSharding(with_auto_axes(self.model.mesh), PartitionSpec())
        abstract = student.abstract_inputs()
        self.outputs = {name: abstract[name] for name in (TEACHER_HIDDEN, TEACHER_TABLE)}
        self.inputs = {name: abstract[name].update(sharding=self.replicated) for name in _READ if name in abstract}
        self.shardings = {key: self.replicated.update(spec=spec) for key, spec in self.model.specs.items()}

    def lower(self, kernels: Kernels) -> jax.stages.Lowered:
        """Lowers `(weights, inputs) -> outputs`. The results are sharded as the student's step takes them."""
        model = self.model
        layout = model.layout
        weights = {key: like.update(sharding=self.shardings[key]) for key, like in model.abstract().items()}
        rows = self.step.rows_per_microbatch
        head = [segment.modules[0].label for segment in model.segments].index("head")

        def operands(weights: Arrays, inputs: Arrays, **options: Any) -> Arrays:
            context = Context(inputs, None, "evaluate", layout, kernels, head_loss=_report_operands)
            return model.forward(weights, context, **options)[1]["head"]

        @jax.shard_map(
            mesh=self.replicated.mesh,
            in_specs=(model.specs, layout.spec((), BATCH)),
            out_specs=(layout.spec((), BATCH), layout.spec(TENSOR)),
            check_vma=False,
        )
        def forward(weights: Arrays, chunks: Arrays) -> tuple[Array, Array]:
            hidden_NBSD = lax.map(lambda inputs: operands(weights, inputs)["hidden"], chunks)
            carry = {"hidden": jnp.zeros((1, 1, self.step.config.model.width), model.dtype)}
            first = {name: array[0] for name, array in chunks.items()}
            table_WD = operands(weights, first, part=slice(head, head + 1), carry=carry)["table"]
            return hidden_NBSD, table_WD

        def in_chunks(x: Array) -> Array:
            x = x.reshape(-1, x.shape[-1])
            return jnp.pad(x, [(0, -len(x) % rows), (0, 0)], mode="edge").reshape(-1, rows, x.shape[-1])

        def run(weights: Arrays, inputs: Arrays) -> Arrays:
            hidden_NBSD, table_WD = forward(weights, jax.tree.map(in_chunks, inputs))
            shape = self.outputs[TEACHER_HIDDEN].shape
            vocabulary = self.outputs[TEACHER_TABLE].shape[0]
            return {
                TEACHER_HIDDEN: hidden_NBSD.reshape(-1, *shape[2:])[: math.prod(shape[:2])].reshape(shape),
                TEACHER_TABLE: jnp.pad(table_WD[:vocabulary], [(0, max(vocabulary - len(table_WD), 0)), (0, 0)]),
            }

        mesh = with_auto_axes(self._student.mesh)
        shardings = {name: NamedSharding(mesh, like.sharding.spec) for name, like in self.outputs.items()}  # type: ignore[union-attr]
        with model.matmul_precision():
            return jax.jit(run, out_shardings=shardings).lower(weights, self.inputs)


def _report_operands(predictions: Predictions, inputs: Arrays) -> tuple[None, Arrays]:
    return None, {"hidden": predictions.x_BSD, "table": predictions.table_WD}


def _laid_out(student: TrainStep) -> TrainStep:
    """Returns the teacher's evaluation step, for its model and its kernels' shapes, under `distill`'s layout."""
    config = student.config
    distill = config.distill
    devices = list(student.mesh.devices.flat)
    assert isinstance(student.objective, Distillation)
    teacher = student.objective.teacher
    if not is_same_family(teacher.model, config.model):
        raise InputError(f"distill.teacher={distill.teacher} is no decoder.")
    if (teacher.model.max_positions or math.inf) < config.train.seq_len:
        raise InputError(
            f"distill.teacher={distill.teacher} has {teacher.model.max_positions} positions: lower train.seq_len."
        )
    tensor = distill.tensor or student.layout.tensor
    ranks = max(len(devices) // tensor, 1)
    rows = min(student.micro_batch_size, -(-config.train.batch_size // ranks))
    errors = []
    for fsdp in [distill.fsdp] if distill.fsdp else [n for n in range(ranks, 0, -1) if ranks % n == 0]:
        settings: Mapping[str, Any] = {
            "model": teacher.model.model_dump(),
            "train": {"seq_len": config.train.seq_len, "micro_batch_size": rows, "batch_size": rows * ranks},
            "parallel": {"tensor": tensor, "expert": distill.expert, "fsdp": fsdp, "sequence": False},
            "data.isolate_documents": config.data.isolate_documents,
            "precision.compute": student.sharded_model.dtype.name,
            "train.deterministic": config.train.deterministic,
        }
        try:
            return TrainStep(type(config).from_settings(settings), devices, trains=False)
        except InputError as error:
            errors.append(error)
    raise InputError(f"The teacher's layout, which distill.tensor, expert and fsdp set, is invalid: {errors[-1]}")


def open_teacher(student: TrainStep, tokenizer: Tokenizer | None) -> SavedModel:
    """Opens `distill.teacher`, and refuses one whose ids mean other tokens than the student's."""
    name = student.config.distill.teacher
    assert name is not None
    saved = open_model(name)
    theirs = saved.config.model.vocabulary
    ours = student.config.model.vocabulary
    # With the same tokenizer, two models may still pad their tables differently.
    if tokenizer and (description := saved_tokenizer_if_readable(saved)):
        is_same = restore_tokenizer(description).fingerprint == tokenizer.fingerprint
        if not is_same or min(theirs, ours) < tokenizer.size:
            raise InputError(
                f"distill.teacher={name} has another tokenizer than the student, so their logits cannot be compared."
            )
    elif theirs != ours:
        raise InputError(f"distill.teacher={name} has a vocabulary of {theirs:,}, but the student has {ours:,}.")
    return saved


class Teacher:
    """A loaded teacher. Every process must make the same calls."""

    def __init__(self, saved: SavedModel, student: TrainStep, group: ProcessGroup) -> None:
        self._pass = forward = TeacherPass(student)
        step = forward.step
        self.fingerprint = saved.fingerprint
        kernels = kernels_of(step, kernel_choices(step, None, group))
        self.compiled = forward.lower(kernels).compile(step.compiler_options)
        layout = step.layout
        text = "teacher: %s, with %s parameters, on fsdp %d and tensor %d"
        _log.info(text, saved.path, f"{forward.model.parameters:,}", layout.fsdp, layout.tensor)
        self.weights = jax.device_put(start_from(saved, step.config.model, forward.model), forward.shardings)

    def added_to(self, inputs: Arrays) -> Arrays:
        """Returns a batch that is on the devices, with the teacher's outputs for it."""
        forward = self._pass
        own = jax.device_put({name: inputs[name] for name in forward.inputs}, forward.replicated)
        outputs = self.compiled(self.weights, own)
        if not forward.step.target.gpu:  # Simulated devices could deadlock if two programs ran at once.
            jax.block_until_ready(outputs)
        return inputs | {name: jax.device_put(outputs[name], like.sharding) for name, like in forward.outputs.items()}
