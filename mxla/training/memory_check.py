"""Refuses a run that its devices' memory cannot hold, before XLA fails with a list of buffers.

XLA plans a step's memory when it compiles, so the need is known before anything runs. The trainer checks twice: the
weights and the optimizer's state while it is set up, and the whole step once that is compiled.
"""

from collections.abc import Iterator

import jax

from mxla.cluster.devices import memory_limit
from mxla.cluster.gpus import SHARE_VARIABLE, XLA_SHARE, find_gpu
from mxla.config import Config
from mxla.errors import InputError
from mxla.runtime.sharded_model import device_bytes
from mxla.training.teacher import TeacherPass
from mxla.training.train_step import TrainStep


class DoesNotFitError(InputError):
    """A run needs more device memory than XLA has. The planner uses `config` to suggest a layout that fits."""

    def __init__(self, text: str, config: Config) -> None:
        super().__init__(text)
        self.config = config  # The run's settings, with the defaults that the trainer has filled in.


def memory_bytes(compiled: jax.stages.Compiled) -> int:
    """Returns the bytes that a compiled program needs on one device, without NCCL's buffers and the CUDA context."""
    sizes = compiled.memory_analysis()
    assert sizes is not None
    # An aliased output reuses the buffer of an argument, so it must not count twice.
    return (
        sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes + sizes.temp_size_in_bytes
    )


def check_state_fits(train_step: TrainStep) -> None:
    """Refuses a run whose train state alone is too large. This needs no compiling, no data and no weights."""
    _require_fit(
        train_step, "The weights and the optimizer's state alone need", device_bytes(train_step.abstract_state)
    )


def check_step_fits(train_step: TrainStep, step: jax.stages.Compiled) -> None:
    """Refuses a compiled step that is too large, activations included, beside any teacher's weights."""
    _require_fit(train_step, "The compiled step needs", memory_bytes(step) + teacher_bytes(train_step))


def teacher_bytes(train_step: TrainStep) -> int:
    """Returns what a teacher's weights take of one device. They stay there during the student's step."""
    return device_bytes(TeacherPass(train_step).model.abstract()) if train_step.config.distill.teacher else 0


def _require_fit(train_step: TrainStep, what: str, needed: int) -> None:
    """Raises `DoesNotFitError` if `needed` bytes exceed what XLA has on a device. `what` begins the message."""
    limit = memory_limit(train_step.mesh.local_devices)
    if needed > limit:
        raise DoesNotFitError(
            f"{what} {needed / 2**30:.3g} GiB on each device, and XLA has {limit / 2**30:.3g}. Try "
            f"{', or '.join(_remedies(train_step, needed))}.",
            train_step.config,
        )


def _remedies(train_step: TrainStep, needed: int) -> Iterator[str]:
    """Yields the ways to gain memory that this run does not use yet."""
    config = train_step.config
    layout = train_step.layout
    gpu = find_gpu(train_step.target.kind)
    if gpu and needed < gpu.budget_gib * 2**30:
        # It would fit in the share of the GPU's memory that mxla normally gives XLA. So the user has set a smaller
        # share, or the program used JAX before it called mxla.
        yield f"{SHARE_VARIABLE}={XLA_SHARE} in the environment"
    if train_step.micro_batch_size > 1:
        yield f"a train.micro_batch_size under {train_step.micro_batch_size}"
    if layout.data > 1:
        yield f"parallel.fsdp={layout.data * layout.fsdp}"
    if config.train.recompute != "full":
        yield "train.recompute=full"
    if train_step.has_builtin_optimizer and config.precision.moments != "bfloat16":
        yield "precision.moments=bfloat16"
    if train_step.has_builtin_optimizer and not config.offload.optimizer:
        yield "offload.optimizer=true"
    yield "more devices"
