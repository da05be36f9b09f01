"""Ends a job that hangs, with every rank's stacks and the name of the one that is missing."""

import contextlib
import faulthandler
import functools
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from mxla.cluster.process_group import ProcessGroup
from mxla.cluster.rendezvous import format_ranks
from mxla.cluster.timers import Timers

LAUNCHER = "MXLA_LAUNCHER"  # The variable with its process id.
_TICK, _LATE = 0.1, 0.03
_SILENCE = 30  # Seconds.
_DOING = {"data": "waiting for data", "host": "busy on the host", "save": "saving"}


class Watchdog:
    """Counts time in ticks of its own, so a suspended process does not wake up past its deadline."""

    def __init__(self) -> None:
        self.group, self.timers, self.stalled_seconds = ProcessGroup(), Timers(), 0.0
        self.folder: Path | None = None  # Of the run.
        self._expected: list[tuple[str, float, str, bool, float]] = []
        self._clock, self._heard, self._wanted = 0.0, 0.0, threading.Event()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    @contextlib.contextmanager
    def expect(
        self, what: str, seconds: float, setting: str = "cluster.wait_seconds", *, listens: bool = False
    ) -> Iterator[None]:
        """Only the innermost deadline counts. The next one out then starts afresh.

        If it `listens`, a silent rank ends the job too. While compiling, a healthy one can be silent for long.
        """
        self._expected.append((what, seconds, setting, listens, self._clock))
        self._wanted.set()
        try:
            yield
        finally:
            *self._expected, _ = self._expected
            if self._expected:
                self._expected[-1] = (*self._expected[-1][:-1], self._clock)
            else:
                self._wanted.clear()

    def heard(self) -> None:
        self._heard = self._clock

    def answer(self) -> str:
        """Dumps this process's stacks, and says what it is doing."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if self.folder:
                (self.folder / "stacks").mkdir(exist_ok=True)
                path = self.folder / "stacks" / f"rank-{self.group.rank}.txt"
            faulthandler.dump_traceback(stack.enter_context(path.open("w")) if self.folder else 2)
        return self.timers.doing

    def _watch(self) -> None:
        launcher = os.environ.get(LAUNCHER)
        while self._wanted.wait():
            start = time.monotonic()
            time.sleep(_TICK)
            self._clock += _TICK
            if (late := time.monotonic() - start - _TICK) > _LATE:
                self.stalled_seconds += late
            if launcher and launcher != str(os.getppid()):
                self.group.fail("its launcher has ended", 1)
            for what, seconds, setting, listens, since in self._expected[-1:]:
                if self._clock - since > seconds:
                    self._end(f"{what} has not ended within {seconds:g} s ({setting})")
                if listens and self.group.size > 1 and self._clock - max(since, self._heard) > _SILENCE:
                    self._end(f"in {what} a rank has been silent for {_SILENCE} s")

    def _end(self, why: str) -> None:
        verdict = blame(self.group.inquire(self.answer()), self.group.size)
        where = f" The stacks are in {self.folder / 'stacks'}." if self.folder else ""
        self.group.fail(f"{why}: {verdict}.{where}", 1)


def blame(answers: dict[int, str] | None, size: int) -> str:
    """`answers` has what each rank that answered is doing. Without rank 0 there are none."""
    if missing := {0} if answers is None else set(range(size)) - answers.keys():
        return f"there is no answer from {format_ranks(missing)}"
    busy = {text: [rank for rank, doing in (answers or {}).items() if doing == name] for name, text in _DOING.items()}
    found = [
        f"{format_ranks(ranks)} {'is' if len(ranks) == 1 else 'are'} {text}" for text, ranks in busy.items() if ranks
    ]
    return "; ".join(found) or "all are waiting for their devices, so a kernel or a collective hangs"


@functools.cache
def watchdog() -> Watchdog:
    return Watchdog()
