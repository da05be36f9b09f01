"""A program's steps, each compiled when it is first needed and with the kernels that were chosen for the run."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import jax

from mxla.cluster.process_group import ProcessGroup
from mxla.cluster.timers import StartupTimer
from mxla.cluster.watchdog import watchdog
from mxla.kernels.choice import KernelChoice
from mxla.kernels.target import Kernels
from mxla.training.kernels import kernels_of, verdicts
from mxla.training.memory_check import check_step_fits
from mxla.training.train_step import TrainStep


class Compiler:
    def __init__(self, program: TrainStep, group: ProcessGroup, phases: StartupTimer, out: Path | None) -> None:
        self._program, self._group, self._phases, self._out = program, group, phases, out
        self.steps: dict[int | None, jax.stages.Compiled] = {}

    def train(self, microbatches: int) -> jax.stages.Compiled:
        """A ramp needs one program, and under data parallelism another for a lone microbatch."""
        program = self._program
        shared = program.config.train.rampup and (microbatches != 1 or not program.layout.has_resident_weights)
        if (count := None if shared else microbatches) not in self.steps:
            kernels = self.kernels
            self._phases.end(None)
            with self._watched("the compiling"):
                step = program.lower_train(kernels, count).compile(program.compiler_options)
                check_step_fits(program, step)
                self.steps[count] = step
                self._phases.end("compile")
                self._group.gather("the compiling of the train step")
            self._phases.end(None)
        return self.steps[count]

    @functools.cached_property
    def evaluate(self) -> jax.stages.Compiled:
        kernels = self.kernels
        with self._watched("the compiling"):
            step = self._program.lower_evaluate(kernels).compile(self._program.compiler_options)
            self._group.gather("the compiling of the evaluation")
        return step

    @property
    def kernels(self) -> Kernels:
        return kernels_of(self._program, self.verdicts)

    @functools.cached_property
    def verdicts(self) -> dict[str, KernelChoice]:
        if self._out:
            self._out.mkdir(parents=True, exist_ok=True)
        self._phases.end(None)
        with self._watched("the choice of kernels"):
            found = verdicts(self._program, self._out / "kernels.json" if self._out else None, self._group, watchdog())
        self._phases.end("compile")
        return found

    @contextlib.contextmanager
    def _watched(self, what: str) -> Iterator[None]:
        with watchdog().expect(what, self._program.config.cluster.wait_seconds), watchdog().timers("compile"):
            yield
