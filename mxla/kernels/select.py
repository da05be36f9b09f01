"""Chooses the kernels of a training job, of a model called on its own, and of the inference engine.

An *operation*, such as attention, has several *backends*, such as `cudnn`, `pallas` and `xla`. If its setting is
`auto`, a *trial* checks each backend against a reference on the GPU and times it. The fastest correct one wins, as with
`torch.backends.cudnn.benchmark`. The `target` is the device, and a `watchdog` ends the job if a trial hangs.

Throughout, `shapes` lists the sizes at which one device calls each operation, and `settings` holds the `kernels.*`
settings. Both are keyed by the operation's name.
"""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mxla.cluster.process_group import ProcessGroup
from mxla.cluster.watchdog import Watchdog
from mxla.errors import InputError
from mxla.kernels.choice import KernelChoice, Operation, Outcome, StoredChoice, run_trial
from mxla.kernels.fp8 import backends as fp8_backends
from mxla.kernels.fp8 import check as fp8_check
from mxla.kernels.hopper import chip_of
from mxla.kernels.operations import DECODE_OPERATIONS, OPERATIONS, ShapesByOperation, expected_backends
from mxla.kernels.target import Kernels, Target
from mxla.kernels.trials import software


def select(
    shapes: ShapesByOperation,
    settings: Mapping[str, str],
    target: Target,
    *,
    record: Path | None = None,
    group: ProcessGroup = ProcessGroup(),
    watchdog: Watchdog | None = None,
    fp8_recipe: str | None = None,
) -> dict[str, KernelChoice]:
    """Chooses and logs a job's kernels. Rank 0 holds the trials, and every process of the group gets its choices.

    `record` is the run's kernels.json, which it reads and writes so that a resumed run gets the same kernels. With an
    `fp8_recipe`, it also checks the FP8 kernels that the job will use. Rank 0 raises InputError if a check fails or
    a named backend cannot run, and JobError if no backend is correct or a trial leaves the GPU unusable.
    """
    run_folder = record.parent if record else None

    def choose_on_rank_0() -> dict[str, StoredChoice]:
        stored = _Record(record)
        choices = {}
        for name, calls in shapes.items():
            case = _case(settings[name], calls, target)
            choice = stored.find(name, case)
            if choice is None or not choice.is_final:  # A choice is not final if a backend failed in its trial.
                operation = OPERATIONS[name]
                choice = operation.choose(settings[name], calls, target, run_folder=run_folder, watchdog=watchdog)
                stored.save(name, case, choice)
            choice.log(name, target)
            choices[name] = choice
        if _uses_fp8_kernel(fp8_recipe, choices, target):
            _check_fp8_kernel(target, run_folder, watchdog)
        if fp8_recipe and target.hopper:
            _check_fp8_casts(target, run_folder, watchdog)
        return {name: choice.to_json() for name, choice in choices.items()}

    received = group.broadcast("the choice of kernels", choose_on_rank_0)
    return {name: KernelChoice.from_json(fields) for name, fields in received.items()}


def select_without_trial(shapes: ShapesByOperation, settings: Mapping[str, str], target: Target) -> Kernels:
    """Takes the first backend that can run each operation. It touches no device, so the GPU may be absent."""
    return Kernels.chosen(target, expected_backends(settings, shapes, target))


def select_for_prediction(shapes: ShapesByOperation, settings: Mapping[str, str], target: Target) -> Kernels:
    """Chooses the kernels of a model that is called outside a job. It may be called under `jax.jit`.

    Under `auto` it runs trials on the GPU, once per process for each set of shapes, and writes no kernels.json.
    """
    backends = {
        name: _choose_once(OPERATIONS[name], settings[name], tuple(calls), target, trial=True)
        for name, calls in shapes.items()
    }
    # Without NVLink the ragged all-to-all needs compiler options, which a function under the caller's jit cannot set.
    return dataclasses.replace(Kernels.chosen(target, backends), ragged_all_to_all=target.has_nvlink)


def select_for_decoding(
    shapes: ShapesByOperation, settings: Mapping[str, str], target: Target, *, trial: bool = True
) -> Kernels:
    """Chooses the inference engine's kernels, whose attention reads a paged KV cache and so has a `PagedShape`.

    With `trial=False`, it takes the first backend that can run, and touches no device.
    """
    # The engine has no fused kernel for the other operations, such as Mamba's scan from a cached state.
    backends = dict.fromkeys(shapes, "xla")
    for name, operation in DECODE_OPERATIONS.items():
        if name in shapes:
            backends[name] = _choose_once(operation, settings[name], tuple(shapes[name]), target, trial=trial)
    return Kernels.chosen(target, backends)


@functools.cache
def _choose_once(operation: Operation[Any], asked: str, shapes: tuple[Any, ...], target: Target, *, trial: bool) -> str:
    """Chooses and logs a backend, and remembers it for the life of the process. `asked` is the setting's value."""
    with ThreadPoolExecutor(1) as pool:  # Another thread is outside the caller's JAX trace.
        choice = pool.submit(operation.choose, asked, shapes, target, trial=trial).result()
    choice.log(operation.name, target)
    return choice.backend


def _case(asked: str, shapes: Sequence[Any], target: Target) -> dict[str, Any]:
    """Returns all that an operation's choice depends on, in the form that kernels.json stores."""
    first, *others = map(dataclasses.asdict, shapes)
    case = {"asked": asked} | software() | dataclasses.asdict(target) | first
    if others:
        case["other_shapes"] = others
    return case


class _Record:
    """A run's kernels.json: a list of entries `{"case": ..., OPERATION: StoredChoice}`.

    OPERATION is a name such as "attention". Without a path, nothing is written.

    A case holds the setting, the software's versions, and the fields of the Target and of the shape. A stored choice
    holds only for an equal case, so renaming or adding one of those fields makes a resumed run repeat its trials.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._entries: list[dict[str, Any]] = json.loads(path.read_text()) if path and path.exists() else []

    def find(self, operation: str, case: Mapping[str, Any]) -> KernelChoice | None:
        """Returns the stored choice for this operation and an equal case, or None."""
        entry = self._entry(operation, case)
        return None if entry is None else KernelChoice.from_json(entry[operation])

    def save(self, operation: str, case: Mapping[str, Any], choice: KernelChoice) -> None:
        """Replaces any earlier choice for this case, and rewrites the file atomically."""
        earlier = self._entry(operation, case)
        if earlier is not None:
            self._entries.remove(earlier)
        self._entries.append({"case": case, operation: choice.to_json()})
        if self._path:
            draft = self._path.with_suffix(".tmp")
            draft.write_text(json.dumps(self._entries, indent=1))
            draft.replace(self._path)

    def _entry(self, operation: str, case: Mapping[str, Any]) -> dict[str, Any] | None:
        return next((entry for entry in self._entries if entry["case"] == case and operation in entry), None)


def _uses_fp8_kernel(recipe: str | None, choices: Mapping[str, KernelChoice], target: Target) -> bool:
    """Returns whether the job will run the Pallas FP8 matmul.

    On a GPU, the blockwise recipe uses it, and the Pallas experts use it under any recipe.
    """
    if recipe is None or not target.gpu:
        return False
    return recipe == "blockwise" or ("moe" in choices and choices["moe"].backend == "pallas")


def _check_fp8_kernel(target: Target, run_folder: Path | None, watchdog: Watchdog | None) -> None:
    """Raises InputError if the Pallas FP8 matmul is wrong on this GPU. It has no other backend to fall back on."""

    def measure() -> Outcome:
        return Outcome(fp8_check.error(fp8_backends.matmuls_of("pallas", target)))

    outcome = run_trial(
        "the FP8 kernel", shape=None, target=target, measure=measure, run_folder=run_folder, watchdog=watchdog
    )
    if not outcome.is_right:
        raise InputError(
            f"The FP8 kernel does not work on this GPU ({outcome}). Use precision.compute=bfloat16, "
            "or precision.fp8.recipe=current with kernels.moe=xla."
        )


def _check_fp8_casts(target: Target, run_folder: Path | None, watchdog: Watchdog | None) -> None:
    """Raises InputError if the kernel that casts to FP8 is wrong on this GPU. Every recipe uses it on Hopper."""

    def measure() -> Outcome:
        return Outcome(fp8_check.cast_error(chip_of(target)))

    outcome = run_trial("the FP8 cast kernel", None, target, measure, run_folder, watchdog)
    if not outcome.is_right:
        raise InputError(f"The FP8 cast kernel does not work on this GPU ({outcome}). Use precision.compute=bfloat16.")
