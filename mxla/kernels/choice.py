"""`kernels.*=auto`: check each backend of an operation against its reference, time it, take the fastest."""

import contextlib
import dataclasses
import logging
import math
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mxla.cluster.watchdog import Watchdog
from mxla.errors import InputError, JobError
from mxla.kernels import trials
from mxla.kernels.target import Target

TOLERANCE = 0.02  # Relative, in the 2-norm. Rounding to bfloat16 gives about 0.004.

type Timer = Callable[[], float]


@dataclasses.dataclass(frozen=True)
class KernelChoice:
    backend: str
    reason: str

    @property
    def is_final(self) -> bool:
        """A backend that failed, as for lack of memory, may work at the next start."""
        return "FAILED" not in self.reason

    def is_slow(self, target: Target) -> bool:
        return target.gpu and (self.backend == "xla" or "WRONG" in self.reason or not self.is_final)

    def log(self, operation: str, target: Target) -> None:
        level = logging.WARNING if self.is_slow(target) else logging.INFO
        logging.getLogger(__name__).log(level, "%s kernel: %s (%s)", operation, self.backend, self.reason)


class Outcome(NamedTuple):
    """Of one backend's trial."""

    error: float = math.nan  # Against the reference.
    seconds: float | None = None
    failure: str | None = None

    @property
    def is_right(self) -> bool:
        return self.error < TOLERANCE

    def __str__(self) -> str:
        if self.failure:
            return f"FAILED: {self.failure}"
        if not self.is_right:
            return f"WRONG by {self.error:.2g}"
        return "right" if self.seconds is None else f"{self.seconds * 1e3:.2f} ms"


@dataclasses.dataclass(frozen=True)
class Operation[P]:
    """Something that has a choice of kernels, for problems of the type P."""

    name: str  # Of its setting.
    backends: tuple[str, ...]  # The likeliest to be fastest first, and `xla` last.
    obstacle: Callable[[str, P, Target], str | None]  # Why a backend cannot run.
    # A backend's error, and a way to time it. It must run the backend through `launched` and `seconds`.
    measure: Callable[[str, P, Target], tuple[float, Timer]]
    small: P  # A quick check of the installation.
    redundancy: Callable[[str, P], str | None] = lambda backend, problem: None  # Why `auto` need not try one.

    def objection(self, backend: str, problem: P, target: Target) -> str | None:
        """Why `auto` leaves a backend out, or None if it is a candidate."""
        return self.obstacle(backend, problem, target) or self.redundancy(backend, problem)

    def choose(
        self,
        asked: str,
        problem: P,
        target: Target,
        *,
        trial: bool = True,
        run_folder: Path | None = None,
        watchdog: Watchdog | None = None,
    ) -> KernelChoice:
        """Without a trial, `auto` takes the first that can run and touches no device."""
        if asked != "auto":
            if why := self.obstacle(asked, problem, target):
                raise InputError(f"kernels.{self.name}={asked} cannot run here: {why}. Use kernels.{self.name}=auto.")
            return KernelChoice(asked, "as asked" + (", interpreted" if asked == "pallas" and not target.gpu else ""))
        if not target.gpu:
            return KernelChoice("xla", "no GPU")
        notes = {backend: self.objection(backend, problem, target) for backend in self.backends}
        able = [backend for backend, why in notes.items() if why is None]
        if trial and len(able) > 1:
            times: dict[str, float] = {}
            for backend in able:
                if backend == "xla" and times:
                    notes[backend] = "not needed"
                    continue
                outcome = self.attempt(
                    backend, problem, target, timed=backend != "xla", run_folder=run_folder, watchdog=watchdog
                )
                notes[backend] = str(outcome)
                if outcome.is_right:
                    times[backend] = outcome.seconds or 0
            if not times:
                raise JobError(f"No {self.name} backend gives the right result on this GPU: {_listed(notes)}")
            able = sorted(times, key=times.__getitem__)
        return KernelChoice(able[0], _listed(notes))

    def attempt(
        self,
        backend: str,
        problem: P,
        target: Target,
        *,
        timed: bool = False,
        run_folder: Path | None = None,
        watchdog: Watchdog | None = None,
    ) -> Outcome:
        """Checks one backend, and times it if it is right."""

        def measure() -> Outcome:
            error, timer = self.measure(backend, problem, target)
            return Outcome(error, timer() if timed and error < TOLERANCE else None)

        return guarded(f"the {backend} {self.name} kernel", problem, target, measure, run_folder, watchdog)


def _listed(notes: dict[str, str | None]) -> str:
    return "; ".join(f"{backend}: {note or 'untried'}" for backend, note in notes.items())


def guarded(
    what: str,
    problem: Any,
    target: Target,
    measure: Callable[[], Outcome],
    run_folder: Path | None = None,
    watchdog: Watchdog | None = None,
) -> Outcome:
    """A failure becomes the outcome, unless it has cost the process its GPU. The interpreter gets no deadline."""
    case = {"problem": repr(problem), "target": repr(target)}
    try:
        with trials.trial(what, case, run_folder, watchdog) if target.gpu else contextlib.nullcontext():
            return measure()
    except JobError:
        raise
    except Exception as failure:  # Whatever the compiler or driver makes of it, the next backend may work.
        return Outcome(failure=trials.first_line(failure))


def worst_error(found: Iterable[Array], wanted: Iterable[Array]) -> Array:
    norm = jnp.linalg.vector_norm
    return jnp.max(jnp.stack([norm(x - y) / (norm(y) + 1e-3) for x, y in zip(found, wanted, strict=True)]))


def launched(jitted: Any, *args: Any) -> Any:
    """The result of a jitted function. It is compiled first, so that a trial's deadline is for the launch alone."""
    compiled = jitted.lower(*args).compile()
    with trials.launching():
        return jax.block_until_ready(compiled(*args))


def seconds(jitted: Any, *args: Any) -> float:
    """The median time of a call, after a warm-up."""
    launched(jitted, *args)
    compiled, times, calls = jitted.lower(*args).compile(), [], 3
    for _ in range(7):
        with trials.launching(calls):
            start = time.perf_counter()
            jax.block_until_ready([compiled(*args) for _ in range(calls)])
            times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[2:])
