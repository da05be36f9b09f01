"""Times the start-up and the steps, phase by phase."""

import collections
import contextlib
import time
from collections.abc import Iterator

from mxla.cluster.process_group import ProcessGroup

ANNOTATION = "mxla/"  # Starts a phase's name in a profile.


class Timers:
    """Every moment of the main thread counts for its outermost phase, or else for `host`."""

    def __init__(self) -> None:
        self.doing, self._clock, self._seconds = "host", time.perf_counter(), collections.defaultdict[str, float](float)

    def seconds(self) -> dict[str, float]:
        before, self._clock = self._clock, time.perf_counter()
        self._seconds[self.doing] += self._clock - before
        return dict(self._seconds)

    @contextlib.contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        from jax.profiler import TraceAnnotation  # Here, so that the launcher need not import JAX.

        self.seconds()
        before, self.doing = self.doing, name if self.doing == "host" else self.doing
        try:
            with TraceAnnotation(ANNOTATION + name):
                yield
        finally:
            self.seconds()
            self.doing = before


class TimerDelta:
    """One reader's view of the timers."""

    def __init__(self, timers: Timers) -> None:
        self._timers, self._before = timers, timers.seconds()

    def take(self) -> dict[str, float]:
        """Each phase's seconds since the last call."""
        before, self._before = self._before, self._timers.seconds()
        return collections.defaultdict(float, {name: x - before.get(name, 0) for name, x in self._before.items()})


class StartupTimer:
    """Of the start-up."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._clock = time.perf_counter()

    def end(self, name: str | None) -> None:
        """Gives the time since the last call to this phase, or to none."""
        before, self._clock = self._clock, time.perf_counter()
        if name:
            self.seconds[name] = self.seconds.get(name, 0) + self._clock - before

    def report(self, group: ProcessGroup) -> tuple[str, dict[str, float]]:
        """On the first process, each phase's longest time: as text that says whose it is, and as numbers."""
        ranks = group.gather("the start-up", self.seconds) or [self.seconds]
        longest = {name: max((own.get(name, 0), rank) for rank, own in enumerate(ranks)) for name in self.seconds}
        parts = (f"{name} {x:.1f} s" + f" (rank {rank})" * (group.size > 1) for name, (x, rank) in longest.items())
        return ", ".join(parts), {name: seconds for name, (seconds, _) in longest.items()}
