"""Turns a `TrainStep` into compiled programs: with the kernels chosen for the run, and only if they fit in memory.

JAX traces ("lowers") a whole step and XLA compiles it ahead of its first call, so there is one program per batch shape.
`TrainStep` holds the functions to trace, and the `Trainer` asks here for the programs. Kernels are the implementations
of attention, the experts and the like, such as cuDNN's or a Pallas kernel.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import jax

from mxla.cluster.distributed import Job
from mxla.cluster.timers import StartupTimer
from mxla.kernels.choice import KernelChoice
from mxla.kernels.target import Kernels
from mxla.training.kernels import kernel_choices, kernels_of
from mxla.training.memory_check import check_step_fits
from mxla.training.train_step import TrainStep


class Compiler:
    """A cache of a run's compiled programs.

    Compiling ends in a barrier, so every process must ask for the same programs in the same order. `job` has this
    process's process group, watchdog and timers. `out` is the run folder, or None if the run has none.
    """

    def __init__(self, train_step: TrainStep, job: Job, startup_timer: StartupTimer, out: Path | None) -> None:
        self.train_step = train_step
        # By the number of microbatches. Under None is the program that takes that number as an argument.
        self.steps: dict[int | None, jax.stages.Compiled] = {}
        self._job = job
        self._startup_timer = startup_timer
        self._out = out

    def train(self, microbatches: int) -> jax.stages.Compiled:
        """Returns the train step for so many microbatches, and refuses one that does not fit the devices' memory.

        Steps whose number of microbatches varies share one program, which takes that number as an argument. The
        exception is a step of one microbatch under data parallelism, which gets a program of its own.
        """
        train_step = self.train_step
        # Resident weights are those sharded over data-parallel ranks, which are all-gathered once a step and then kept.
        # With them, the shared program runs a first and a last microbatch, so it needs two (`runtime/gradients.py`).
        needs_own_program = microbatches == 1 and train_step.layout.has_resident_weights
        count = None if train_step.microbatches_vary and not needs_own_program else microbatches
        if count not in self.steps:
            kernels = self.kernels  # The first use chooses them, under a deadline and a timer of its own.
            self._startup_timer.end(None)  # The time up to here counts for no phase of the start-up.
            with self._compiling("the compiling"):
                compiled = train_step.lower_train(kernels, count).compile(train_step.compiler_options)
                check_step_fits(train_step, compiled)
                self.steps[count] = compiled
                self._startup_timer.end("compile")
                self._job.group.gather("the compiling of the train step")  # A barrier.
            self._startup_timer.end(None)
        return self.steps[count]

    @functools.cached_property
    def evaluate(self) -> jax.stages.Compiled:
        """The evaluation step: `(weights, inputs) -> the loss, summed over the global batch`."""
        kernels = self.kernels
        with self._compiling("the compiling"):
            compiled = self.train_step.lower_evaluate(kernels).compile(self.train_step.compiler_options)
            self._job.group.gather("the compiling of the evaluation")  # A barrier.
        return compiled

    @property
    def kernels(self) -> Kernels:
        return kernels_of(self.train_step, self.kernel_choices)

    @functools.cached_property
    def kernel_choices(self) -> dict[str, KernelChoice]:
        """Each operation's backend. Rank 0 chooses for all, and keeps the choices in the run's `kernels.json`."""
        choices_file = None
        if self._out:
            self._out.mkdir(parents=True, exist_ok=True)
            choices_file = self._out / "kernels.json"
        self._startup_timer.end(None)
        with self._compiling("the choice of kernels"):
            choices = kernel_choices(self.train_step, choices_file, self._job.group, self._job.watchdog)
        self._startup_timer.end("compile")
        return choices

    @contextlib.contextmanager
    def _compiling(self, what: str) -> Iterator[None]:
        """Times the body as the phase `compile`, and ends the job if it outlasts `cluster.wait_seconds`.

        `what` names the work in the watchdog's message.
        """
        seconds = self.train_step.config.cluster.wait_seconds
        with self._job.watchdog.deadline(what, seconds), self._job.timers("compile"):
            yield
