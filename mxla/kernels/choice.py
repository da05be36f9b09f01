"""How `kernels.*=auto` chooses for one operation: check each backend against the reference, and take the fastest.

A backend is one implementation of an operation, such as `pallas`, `cudnn` or `xla`. Its trial runs it on random inputs
of the run's shape, compares it with a float32 reference, and times it. The `target` is the device. A trial that hangs
or crashes the process leaves a file behind (see trials.py), so a restarted job goes on without that backend.

`select.py` calls this for each of a model's operations, and keeps the choices in the run folder's kernels.json.
`pallas` is mxla's own kernels, and `xla` is plain JAX code, the fallback that runs everywhere. Every operation's table
must have a backend of the name `xla`.
"""

import contextlib
import dataclasses
import logging
import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, Self, TypedDict

import jax
import jax.numpy as jnp
from jax import Array

from mxla.cluster.watchdog import Watchdog
from mxla.errors import InputError, JobError
from mxla.kernels import trials
from mxla.kernels.table import Backend, backend_names, find_backend
from mxla.kernels.target import FUSIONS, Target

TOLERANCE = 0.02  # Relative, in the 2-norm. Rounding to bfloat16 gives about 0.004.
_ROUND_SECONDS = 0.02  # A timed round queues calls for so long, or the host's wait for the device would decide it.
_MOST_CALLS = 200  # Of such a round.
# XLA's options for a candidate, whose matmuls are cuBLAS's as in the train step, and for a reference, which needs no
# speed. Tuning the references would take most of a job's start.
_CANDIDATE_OPTIONS = {"xla_gpu_enable_triton_gemm": False}
REFERENCE_OPTIONS = {"xla_gpu_autotune_level": 0}

type Timer = Callable[[], float]  # Times a backend, and returns the seconds of one call.

# The operations whose `xla` backend makes no host wait, and so might beat a kernel. `auto` times it like the others.
_XLA_COMPETES = (*FUSIONS, "mamba")


def is_fallback(operation: str, backend: str) -> bool:
    """Returns whether this backend is the named operation's slow path on a GPU. A fusion has none."""
    return backend == "xla" and operation not in FUSIONS


class StoredChoice(TypedDict):
    """A KernelChoice as kernels.json stores it, and as rank 0 sends it to the other ranks."""

    backend: str
    reason: str
    wrong: NotRequired[list[str]]
    failed: NotRequired[list[str]]
    beat_others: NotRequired[bool]


@dataclasses.dataclass(frozen=True)
class KernelChoice:
    """The backend that an operation got, and why."""

    backend: str
    reason: str  # For the log: each backend's time, or what ruled it out.
    wrong: tuple[str, ...] = ()  # The backends that gave wrong numbers in their trial.
    # The backends that raised an error in their trial, or got none because they hung or crashed the job earlier.
    failed: tuple[str, ...] = ()
    beat_others: bool = False  # Whether it was timed against another correct backend.

    @classmethod
    def from_json(cls, fields: StoredChoice) -> Self:
        """Rebuilds a choice from the form that `to_json` gives."""
        wrong = tuple(fields.get("wrong", ()))
        failed = tuple(fields.get("failed", ()))
        return cls(fields["backend"], fields["reason"], wrong, failed, fields.get("beat_others", False))

    def to_json(self) -> StoredChoice:
        """Returns the form that kernels.json stores. It leaves out the fields that have their defaults."""
        fields: StoredChoice = {"backend": self.backend, "reason": self.reason}
        if self.wrong:
            fields["wrong"] = list(self.wrong)
        if self.failed:
            fields["failed"] = list(self.failed)
        if self.beat_others:
            fields["beat_others"] = True
        return fields

    @property
    def is_final(self) -> bool:
        """Whether a resumed run may keep this choice. If a backend failed, as for lack of memory, it may not."""
        return not self.failed

    def is_slow(self, operation: str, target: Target) -> bool:
        """Whether a GPU got the slow path of the named operation, or lost a candidate that might have been faster."""
        fell_back = is_fallback(operation, self.backend) and not self.beat_others
        return target.gpu and (fell_back or bool(self.wrong or self.failed))

    def log(self, operation: str, target: Target) -> None:
        """Logs the operation's backend and the reason, as a warning if the choice `is_slow`."""
        level = logging.WARNING if self.is_slow(operation, target) else logging.INFO
        logging.getLogger(__name__).log(level, "%s kernel: %s (%s)", operation, self.backend, self.reason)


class Outcome(NamedTuple):
    """The result of one backend's trial."""

    error: float = math.nan  # Relative to the reference.
    seconds: float | None = None  # Of one call, if it was timed.
    failure: str | None = None  # The first line of the exception, if it raised one.

    @property
    def is_right(self) -> bool:
        return self.error < TOLERANCE

    @property
    def is_wrong(self) -> bool:
        """Whether it ran to the end and gave wrong numbers."""
        return not self.failure and not self.is_right

    def __str__(self) -> str:
        if self.failure:
            return f"FAILED: {self.failure}"
        if self.is_wrong:
            return f"WRONG by {self.error:.2g}"
        return "right" if self.seconds is None else f"{self.seconds * 1e3:.2f} ms"


@dataclasses.dataclass(frozen=True)
class Operation[Shape]:
    """A computation that has a choice of kernels, such as attention. `Shape` describes one call of it."""

    name: str  # Its setting is `kernels.NAME`.
    table: tuple[Backend[Shape, Any], ...]  # Its backends. The likeliest to be fastest comes first, and `xla` last.
    # Returns the named backend's error against the reference, and a way to time it. It must run the backend through
    # `compile_and_run` and `median_seconds`, which give each kernel launch a deadline.
    measure: Callable[[str, Shape, Target], tuple[float, Timer]]
    small: Shape  # The shape at which `mxla doctor` checks the installation.

    @property
    def backends(self) -> tuple[str, ...]:
        """The names of the backends, in the table's order."""
        return backend_names(self.table)

    def unsupported_reason(self, backend: str, shape: Shape, target: Target) -> str | None:
        """Returns why the named backend cannot compute the shape on the target, or None if it can."""
        return find_backend(self.table, backend, target).unsupported_reason(shape, target)

    def skip_reason(self, backend: str, shapes: Sequence[Shape], target: Target) -> str | None:
        """Returns why `auto` skips the backend, or None: it cannot run some shape, or is redundant at every one."""
        entry = find_backend(self.table, backend, target)
        for shape in shapes:
            if why := entry.unsupported_reason(shape, target):
                return why
        redundant = [entry.redundant_reason(shape) for shape in shapes]
        return redundant[0] if all(redundant) else None

    def choose(
        self,
        asked: str,
        shapes: Sequence[Shape],
        target: Target,
        *,
        trial: bool = True,
        run_folder: Path | None = None,
        watchdog: Watchdog | None = None,
    ) -> KernelChoice:
        """Resolves `asked`, the value of this operation's setting, to one backend for all of the model's `shapes`.

        A backend that is named gets no trial, and raises InputError if it cannot run. On a CPU, `auto` is `xla`. On a
        GPU it takes the fastest correct one, and raises JobError if none is correct. `xla` is only a last resort,
        except for a fusion and Mamba's scan, where it is timed like the others unless the target is `deterministic`.

        Without `trial`, or with only one candidate, it takes the first that can run, and touches no device. A trial
        records its progress in `run_folder` for a restart, and `watchdog` ends the job if it hangs.
        """
        if asked != "auto":
            for shape in shapes:
                if why := self.unsupported_reason(asked, shape, target):
                    setting = f"kernels.{self.name}"
                    raise InputError(f"{setting}={asked} cannot run here: {why}. Use {setting}=auto.")
            interpreted = asked == "pallas" and not target.gpu
            return KernelChoice(asked, "as asked, interpreted" if interpreted else "as asked")
        if not target.gpu:
            return KernelChoice("xla", "no GPU")
        # A name's place in the order is that of its entry for this device.
        in_order = sorted(
            self.backends, key=lambda backend: self.table.index(find_backend(self.table, backend, target))
        )
        notes = {backend: self.skip_reason(backend, shapes, target) for backend in in_order}
        candidates = [backend for backend, why in notes.items() if why is None]
        if not trial or len(candidates) == 1:
            return KernelChoice(candidates[0], _format_notes(notes))

        outcomes: dict[str, Outcome] = {}
        times: dict[str, float] = {}  # Of the correct backends.
        for backend in candidates:
            # Two runs that must repeat each other bit for bit may not owe their kernels to the noise in a timing.
            is_last_resort = backend == "xla" and (target.deterministic or self.name not in _XLA_COMPETES)
            if is_last_resort and times:
                notes[backend] = "not needed"
                continue
            timed = not is_last_resort
            outcome = _over_all_shapes(
                self.attempt(backend, shape, target, timed=timed, run_folder=run_folder, watchdog=watchdog)
                for shape in shapes
            )
            outcomes[backend] = outcome
            notes[backend] = str(outcome)
            if outcome.is_right:
                times[backend] = outcome.seconds or 0
        if not times and self.name in FUSIONS and outcomes["xla"].failure:
            times["xla"] = 0  # The trial found no room, as on a shared GPU. The step may well fit with plain JAX.
        if not times:
            raise JobError(f"No {self.name} backend gives the right result on this GPU: {_format_notes(notes)}")
        if times.keys() - {"xla"} and self.name not in FUSIONS:
            outcomes.pop("xla", None)  # If plain JAX found no room beside a correct kernel, nothing is lost.
        return KernelChoice(
            backend=min(times, key=lambda backend: times[backend]),
            reason=_format_notes(notes),
            wrong=tuple(backend for backend, outcome in outcomes.items() if outcome.is_wrong),
            failed=tuple(backend for backend, outcome in outcomes.items() if outcome.failure),
            beat_others=len(times) > 1,
        )

    def attempt(
        self,
        backend: str,
        shape: Shape,
        target: Target,
        *,
        timed: bool = False,
        run_folder: Path | None = None,
        watchdog: Watchdog | None = None,
    ) -> Outcome:
        """Checks one backend against the reference. With `timed`, it also times a backend that is right.

        A backend's exception becomes a failed outcome, unless it leaves the GPU unusable: that raises JobError.
        """

        def measure() -> Outcome:
            error, timer = self.measure(backend, shape, target)
            return Outcome(error, seconds=timer() if timed and error < TOLERANCE else None)

        return run_trial(f"the {backend} {self.name} kernel", shape, target, measure, run_folder, watchdog)


def _format_notes(notes: Mapping[str, str | None]) -> str:
    return "; ".join(f"{backend}: {note or 'untried'}" for backend, note in notes.items())


def _over_all_shapes(outcomes: Iterable[Outcome]) -> Outcome:
    """Joins one backend's trials at several shapes: the first that is not right, or else the sum of their times."""
    right = []
    for outcome in outcomes:
        if not outcome.is_right:
            return outcome
        right.append(outcome)
    times = [outcome.seconds for outcome in right if outcome.seconds is not None]
    return Outcome(max(outcome.error for outcome in right), seconds=sum(times) if times else None)


def run_trial(
    what: str,
    shape: Any,
    target: Target,
    measure: Callable[[], Outcome],
    run_folder: Path | None = None,
    watchdog: Watchdog | None = None,
) -> Outcome:
    """Runs `measure` as the trial of the kernel that `what` names, guarded against hangs and crashes.

    An exception becomes a failed outcome, unless the GPU is unusable after it: that raises JobError. A kernel that hung
    or crashed the job before a restart also fails, without being run again. On a CPU there is no deadline.
    """
    case = {"problem": repr(shape), "target": repr(target)}  # A hang or crash is remembered for this case alone.
    try:
        with trials.trial(what, case, run_folder, watchdog) if target.gpu else contextlib.nullcontext():
            return measure()
    except JobError:
        raise
    except Exception as failure:  # Whatever the compiler or driver makes of it, the next backend may work.
        return Outcome(failure=trials.first_line(failure))


def worst_error(actual: Iterable[Array], expected: Iterable[Array]) -> Array:
    """Returns the largest relative error, in the 2-norm, of any array against its counterpart.

    The constant in the divisor is for an expected array that is all zeros.
    """
    norm = jnp.linalg.vector_norm
    errors = [norm(x.astype(jnp.float32) - y) / (norm(y) + 1e-3) for x, y in zip(actual, expected, strict=True)]
    return jnp.max(jnp.stack(errors))


def compile_and_run(jitted: Any, *args: Any) -> Any:
    """Calls a jitted function and waits for its result. It compiles first, so the deadline covers only the run."""
    compiled = jitted.lower(*args).compile(_CANDIDATE_OPTIONS)
    with trials.launching():  # Within a trial, a kernel that hangs here ends the job.
        return jax.block_until_ready(compiled(*args))


def as_busy_as_at(length: int, checked_length: int, target: Target) -> Target:
    """Returns the target with so few SMs that rows of `checked_length` load each as rows of `length` load a real one.

    Kernels divide their work by the number of SMs. A check on shortened rows then runs the same loops as the job.
    """
    multiprocessors = -(-target.multiprocessors * min(checked_length, length) // length)
    return dataclasses.replace(target, multiprocessors=multiprocessors)


def median_seconds(jitted: Any, *args: Any) -> float:
    """Returns the median time of one call of a jitted function, after a warm-up."""
    compile_and_run(jitted, *args)
    compiled = jitted.lower(*args).compile(_CANDIDATE_OPTIONS)

    def one_round(calls: int) -> float:
        with trials.launching():
            start = time.perf_counter()
            for _ in range(calls):
                result = compiled(*args)
            jax.block_until_ready(result)
            return (time.perf_counter() - start) / calls

    calls = min(math.ceil(_ROUND_SECONDS / one_round(1)), _MOST_CALLS)
    one_round(calls)  # Brings the GPU's clock to where it settles under this load.
    return statistics.median(one_round(calls) for _ in range(5))
