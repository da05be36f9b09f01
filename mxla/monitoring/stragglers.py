"""Straggler detection: finds the rank that the others wait for, and the cause.

Collectives make every rank's step equally long, so each rank reports the time that it spent by itself: waiting for
data, and on its host. A device's speed cannot be read from a step, so it comes from a probe: a timed matmul with no
collectives.

It serves the purpose of Megatron's `StragglerDetector`. The `Supervisor` callback feeds it all ranks' times on rank 0.
A rank is a process, which may have several devices.
"""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, TypedDict

_WINDOW = 10  # Steps that are averaged before any rank is judged.
# A straggler loses more time than the other ranks: this fraction of a step, and also this many seconds.
_MIN_STEP_FRACTION = 0.25
_MIN_SECONDS = 0.01
_MIN_DEVICE_SLOWDOWN = 1.3  # A slow device's time for the probe, over the median of the others.
_MESSAGES: dict[Literal["data", "host"], str] = {"data": "waits {} for its data", "host": "spends {} on its host"}


class StepSeconds(TypedDict):
    """The seconds that one rank has spent on one step."""

    step: float  # The whole step.
    data: float  # Waiting for its batch.
    host: float  # Working, or stalled, on its host.


class Straggler(NamedTuple):
    """A slow rank."""

    rank: int
    cause: str  # "data", "host" or "device".
    message: str


class StragglerDetector:
    """Finds stragglers in all ranks' timings. Each is reported once, and again only if it has recovered in between.

    `after_step` and `after_probe` are generators, which record their timings only if the caller iterates over them.
    `hosts` has each rank's site (data centre) and host name, for messages. It is empty if they are not known.
    """

    def __init__(self, hosts: Sequence[tuple[str, str]]) -> None:
        self._hosts = hosts
        self._window: list[Sequence[StepSeconds]] = []
        self._reported: dict[str, int | None] = {}  # By cause, the rank or device that was slow at the last check.
        self._slow_in_last_probe: tuple[int, int] | None = None  # A rank, and the index of its device.

    def after_step(self, times_by_rank: Sequence[StepSeconds]) -> Iterator[Straggler]:
        """Takes each rank's times for one step. After each window of steps, yields new stragglers."""
        self._window.append(times_by_rank)
        if len(self._window) < _WINDOW:
            return
        window = self._window
        self._window = []
        step_seconds = statistics.fmean(step[0]["step"] for step in window)
        has_other_ranks = len(times_by_rank) > 1

        for cause, template in _MESSAGES.items():
            means = [_mean_without_largest(step[rank][cause] for step in window) for rank in range(len(times_by_rank))]
            seconds, rank, usual_seconds = _slowest(means)
            is_slow = seconds - usual_seconds > max(_MIN_STEP_FRACTION * step_seconds, _MIN_SECONDS)
            if cause == "host" and not has_other_ranks:  # A lone process is only checked for its data.
                is_slow = False
            if self._is_new(cause, rank if is_slow else None):
                delay = f"{seconds:.3f} s of each {step_seconds:.3f} s step"
                message = f"{self._describe(rank)} {template.format(delay)}"
                if has_other_ranks:
                    message += f", where the others take {usual_seconds:.3f} s"
                yield Straggler(rank, cause, message)

    def after_probe(self, seconds_by_rank: Sequence[Sequence[float]]) -> Iterator[Straggler]:
        """Takes the probe's seconds on each device of each rank. Yields a device that was slow twice in a row."""
        devices = [(rank, device) for rank, times in enumerate(seconds_by_rank) for device in range(len(times))]
        seconds, slowest, usual_seconds = _slowest([seconds_by_rank[rank][device] for rank, device in devices])
        is_slow = len(devices) > 1 and seconds > _MIN_DEVICE_SLOWDOWN * usual_seconds
        is_slow_again = is_slow and devices[slowest] == self._slow_in_last_probe
        self._slow_in_last_probe = devices[slowest] if is_slow else None
        if self._is_new("device", slowest if is_slow_again else None):
            rank, device = devices[slowest]
            detail = f"its number {device} takes {seconds / usual_seconds:.1f}x as long for a matmul"
            yield Straggler(rank, "device", f"{self._describe(rank)} has a slow device: {detail}")

    def _is_new(self, cause: str, culprit: int | None) -> bool:
        """Records who is slow for this cause now, if anyone, and returns whether that has yet to be reported."""
        previous = self._reported.get(cause)
        self._reported[cause] = culprit
        return culprit is not None and culprit != previous

    def _describe(self, rank: int) -> str:
        if not self._hosts:
            return f"rank {rank}"
        _, host_name = self._hosts[rank]
        return f"rank {rank} on {host_name}"


def _mean_without_largest(values: Iterable[float]) -> float:
    """Returns the mean of all values but the largest, since one hiccup does not make a straggler."""
    return statistics.fmean(sorted(values)[:-1])


def _slowest(seconds: Sequence[float]) -> tuple[float, int, float]:
    """Returns the longest time, its index, and the median of the other times, which is 0 if there are none."""
    longest, index = max((value, index) for index, value in enumerate(seconds))
    others = [*seconds[:index], *seconds[index + 1 :]]
    return longest, index, statistics.median(others) if others else 0
