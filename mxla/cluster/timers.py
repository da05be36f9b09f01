"""Times the start-up and the steps, phase by phase.

These are host-side wall clocks, like Megatron's `Timers`, but they never synchronize with the devices. Time spent
waiting for a device counts for whichever phase waits.
"""

import collections
import contextlib
import time
from collections.abc import Iterator

from mxla.cluster.process_group import ProcessGroup

ANNOTATION = "mxla/"  # The prefix of a phase's name in a profiler trace, by which monitoring/timeline.py finds it.


class Timers:
    """Splits the main thread's wall time among named phases: `with timers("data"): ...`.

    Every moment counts for exactly one phase: the outermost that is open, or else `host`.
    """

    def __init__(self) -> None:
        self.doing = "host"  # The phase for which time counts now. The watchdog reads it to say where a rank hangs.
        self._last_reading = time.perf_counter()
        self._seconds: dict[str, float] = collections.defaultdict(float)

    def seconds(self) -> dict[str, float]:
        """Returns each phase's total up to now."""
        self._charge_current_phase()
        return dict(self._seconds)

    @contextlib.contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        """Opens a phase, which also shows in a profile."""
        from jax.profiler import TraceAnnotation  # Here, so that the launcher need not import JAX.

        self._charge_current_phase()
        outer = self.doing
        if outer == "host":
            self.doing = name
        try:
            with TraceAnnotation(ANNOTATION + name):
                yield
        finally:
            self._charge_current_phase()
            self.doing = outer

    def _charge_current_phase(self) -> None:
        now = time.perf_counter()
        self._seconds[self.doing] += now - self._last_reading
        self._last_reading = now


class TimerDelta:
    """Reads the timers interval by interval, without resetting them for other readers."""

    def __init__(self, timers: Timers) -> None:
        self._timers = timers
        self._totals = timers.seconds()

    def take(self) -> dict[str, float]:
        """Returns each phase's seconds since the last call. A phase that has never been open reads as 0."""
        before = self._totals
        self._totals = self._timers.seconds()
        deltas = {name: total - before.get(name, 0) for name, total in self._totals.items()}
        return collections.defaultdict(float, deltas)


class StartupTimer:
    """Times the phases of a run's start-up, which follow each other, for the log's `start-up` line."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._last_end = time.perf_counter()

    def end(self, name: str | None) -> None:
        """Ends the phase `name`, and adds to it the time since the last call. With None, that time is dropped."""
        now = time.perf_counter()
        if name:
            self.seconds[name] = self.seconds.get(name, 0) + now - self._last_end
        self._last_end = now

    def report(self, group: ProcessGroup) -> tuple[str, dict[str, float]]:
        """Returns each phase's time on its slowest rank: as text that names the rank, and as numbers.

        Every process must call it. Ranks other than 0 get only their own times.
        """
        by_rank = group.gather("the start-up", self.seconds) or [self.seconds]
        texts = []
        longest = {}
        for name in self.seconds:
            seconds, slowest = max((times.get(name, 0), rank) for rank, times in enumerate(by_rank))
            longest[name] = seconds
            texts.append(f"{name} {seconds:.1f} s (rank {slowest})" if group.size > 1 else f"{name} {seconds:.1f} s")
        return ", ".join(texts), longest
