"""Chooses a run's kernels, and keeps the verdicts so that a resumed run uses the same ones."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

from mxla.cluster.process_group import ProcessGroup
from mxla.cluster.watchdog import Watchdog
from mxla.errors import InputError
from mxla.kernels.choice import KernelChoice, Outcome, guarded
from mxla.kernels.fp8 import check
from mxla.kernels.hopper import chip_of
from mxla.kernels.operations import OPERATIONS, expected_backends
from mxla.kernels.target import Kernels
from mxla.kernels.trials import software
from mxla.training.train_step import TrainStep


def untried_kernels(program: TrainStep) -> Kernels:
    """The first that can run. It refuses one that was asked for and cannot, and touches no device."""
    backends = expected_backends(dict(program.config.kernels), program.problems, program.target)
    return Kernels(program.target).using(backends)


def choose_kernels(program: TrainStep, record: Path | None) -> Kernels:
    return kernels_of(program, verdicts(program, record))


def kernels_of(program: TrainStep, found: Mapping[str, KernelChoice]) -> Kernels:
    return Kernels(program.target).using({name: verdict.backend for name, verdict in found.items()})


def verdicts(
    program: TrainStep, record: Path | None, group: ProcessGroup = ProcessGroup(), watchdog: Watchdog | None = None
) -> dict[str, KernelChoice]:
    """The first process chooses for all."""
    found = group.broadcast("the choice of kernels", lambda: _tried(program, record, watchdog))
    return {name: KernelChoice(**fields) for name, fields in found.items()}


def _tried(program: TrainStep, record: Path | None, watchdog: Watchdog | None) -> dict[str, dict[str, str]]:
    """A stored verdict holds for the same problem, GPU and software, unless a backend had failed."""
    target, backends, run_folder = program.target, {}, record and record.parent
    entries = json.loads(record.read_text()) if record and record.exists() else []
    for name, problem in program.problems.items():
        asked = getattr(program.config.kernels, name)
        question = {"asked": asked} | software() | dataclasses.asdict(target) | dataclasses.asdict(problem)
        stored = next((entry for entry in entries if entry["case"] == question and name in entry), None)
        if stored is None or not (verdict := KernelChoice(**stored[name])).is_final:
            verdict = OPERATIONS[name].choose(asked, problem, target, run_folder=run_folder, watchdog=watchdog)
            entries = [entry for entry in entries if entry is not stored]
            entries.append({"case": question, name: dataclasses.asdict(verdict)})
            if record:
                record.with_suffix(".tmp").write_text(json.dumps(entries, indent=1))
                record.with_suffix(".tmp").replace(record)
        verdict.log(name, target)
        backends[name] = dataclasses.asdict(verdict)
    if program.config.precision.compute == "fp8" and target.gpu:
        _check_fp8(program, backends.get("moe", {}).get("backend"), run_folder, watchdog)
    return backends


def _check_fp8(program: TrainStep, of_experts: str | None, run_folder: Path | None, watchdog: Watchdog | None) -> None:
    if of_experts != "pallas" and program.config.precision.fp8.recipe != "blockwise":
        return
    target = program.target
    outcome = guarded(
        "the FP8 kernel", None, target, lambda: Outcome(check.error(chip_of(target))), run_folder, watchdog
    )
    if not outcome.is_right:
        raise InputError(
            f"The FP8 kernel does not work on this GPU ({outcome}). Use precision.compute=bfloat16, "
            "or precision.fp8.recipe=current with kernels.moe=xla."
        )
