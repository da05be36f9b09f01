"""What the processes settle between two steps: whether to stop, and who is slow."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

from mxla.cluster.measures import bytes_outside_xla, matmul_seconds, peak_bytes
from mxla.cluster.process_group import ProcessGroup
from mxla.cluster.timers import TimerDelta
from mxla.cluster.watchdog import watchdog
from mxla.config import Config
from mxla.monitoring.event_log import EventLog
from mxla.monitoring.stragglers import Stragglers


class Supervisor:
    """Its exchange runs on the hosts, while the devices work on the step."""

    def __init__(
        self,
        config: Config,
        group: ProcessGroup,
        devices: Sequence[Any],
        journal: EventLog,
        requests: list[str],
        began: float,
    ) -> None:
        self._config, self._group, self._devices, self._journal = config, group, devices, journal
        self._requests, self._began = requests, began
        self._stragglers, self._laps = Stragglers(group.hosts), TimerDelta(watchdog().timers)
        self._stalled, self._longest_save = watchdog().stalled_seconds, 0.0
        self.memory: dict[str, float | None] = {"peak_memory_gib": None, "outside_xla_gib": None}

    def after_step(self, step: int, longest_write: float) -> str | None:
        """The reason to stop after this step, the same on all processes."""
        seconds, stalled = self._laps.take(), watchdog().stalled_seconds
        self._longest_save = max(self._longest_save, seconds["save"])
        report = {
            "step": (length := sum(seconds[name] for name in ("data", "host", "device", "sync"))),
            "data": seconds["data"],
            "host": max(seconds["host"], stalled - self._stalled),
            "peak": peak_bytes(self._devices),
            "stop": next(iter(self._requests), None),
        }
        self._stalled, limit = stalled, self._config.train.time_limit_minutes

        def decide(ranks: list[dict[str, Any]]) -> str | None:
            self._name(step, self._stragglers.after_step(ranks))
            self._largest("peak_memory_gib", (own["peak"] for own in ranks))
            # This step, the next, a write in progress and a save must still fit.
            saving = self._longest_save + 2 * longest_write if longest_write else 0.05 * 60 * (limit or 0)
            late = limit and time.monotonic() - self._began + 2 * length + saving > 60 * limit
            return next((own["stop"] for own in ranks if own["stop"]), "the time limit" if late else None)

        with watchdog().timers("sync"):
            return self._group.reduce_and_broadcast("a step", report, decide)

    def probe(self, step: int) -> None:
        """The devices must be idle."""
        own = {"seconds": list(map(matmul_seconds, self._devices)), "outside": bytes_outside_xla(self._devices)}
        if ranks := self._group.gather("the probing of the devices", own):
            self._name(step, self._stragglers.after_probe([own["seconds"] for own in ranks]))
            self._largest("outside_xla_gib", (own["outside"] for own in ranks))

    def _largest(self, name: str, sizes: Iterable[int | None]) -> None:
        self.memory[name] = max((size / 2**30 for size in sizes if size is not None), default=None)

    def _name(self, step: int, found: Iterable[tuple[int, str, str]]) -> None:
        for rank, cause, text in found:
            self._journal.note("straggler", step, text, rank=rank, cause=cause)
