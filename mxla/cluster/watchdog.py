"""Ends a job that hangs, with every rank's stacks and the name of the rank that the others wait for.

A *job* is all the processes that train together, and a rank is one of them. Code that could hang runs within
`with watchdog.deadline(...)`, which does for it what the timeout of a `torch.distributed` process group does for a
collective. `Timers` knows the *phase* that the main thread is in, such as "data" or "save". A thread that
`distributed.py` starts calls `note_heartbeat` and `answer_inquiry` when another rank's heartbeat or question arrives.
"""

import contextlib
import dataclasses
import faulthandler
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from mxla.cluster.process_group import ProcessGroup
from mxla.cluster.rendezvous import format_ranks
from mxla.cluster.timers import Timers

LAUNCHER = "MXLA_LAUNCHER"  # The environment variable with the launcher's process id.
_TICK_SECONDS = 0.1
_STALL_SECONDS = 0.03  # A tick that is later than this counts as a stall of the process.
_SILENCE_SECONDS = 30  # Each rank listens for the next rank's heartbeat, and gives up after this long without one.
# The phases in which a rank keeps the others waiting, each with the words for it in an error. A key must match
# the name in a `with timers(...)`, and "host" is the phase outside all of those.
_ACTIVITIES = {"data": "waiting for data", "host": "busy on the host", "save": "saving"}


@dataclasses.dataclass
class _Deadline:
    """A piece of work that must end in time, and the watchdog that acts if it does not."""

    watchdog: "Watchdog"
    what: str
    seconds: float
    setting: str  # Named in the error, as the way to allow more time.
    check_heartbeat: bool
    started: float  # On the thread's clock.


class WatchdogThread:
    """The thread that checks deadlines. All the watchdogs of a process share one, so that their deadlines nest.

    It counts time in ticks of its own, so a suspended process does not wake up past its deadline.
    """

    def __init__(self) -> None:
        self.clock = 0.0
        self.stalled_seconds = 0.0  # How late the ticks have been in all, as when the host is overloaded.
        self._deadlines: list[_Deadline] = []  # The innermost is last.
        self._last_heartbeat = 0.0
        self._has_deadline = threading.Event()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def innermost(self) -> _Deadline | None:
        """Returns the deadline that counts now, or None. Any thread may call it."""
        # A slice cannot fail if the main thread empties the list meanwhile.
        return next(iter(self._deadlines[-1:]), None)

    def push(self, deadline: _Deadline) -> None:
        """Adds a deadline, which suspends those around it until it is popped."""
        self._deadlines.append(deadline)
        self._has_deadline.set()

    def pop(self) -> None:
        """Drops the innermost deadline, and starts the one around it afresh."""
        if len(self._deadlines) > 1:
            self._deadlines[-2].started = self.clock
        self._deadlines.pop()
        if not self._deadlines:
            self._has_deadline.clear()

    def note_heartbeat(self) -> None:
        """Records a sign of life from the next rank, whose silence is then counted afresh."""
        self._last_heartbeat = self.clock

    def _watch(self) -> None:
        """The thread's loop: while there is a deadline, advances the clock and checks the innermost deadline."""
        launcher = os.environ.get(LAUNCHER)
        while self._has_deadline.wait():
            start = time.monotonic()
            time.sleep(_TICK_SECONDS)
            self.clock += _TICK_SECONDS
            lateness = time.monotonic() - start - _TICK_SECONDS
            if lateness > _STALL_SECONDS:
                self.stalled_seconds += lateness
            if deadline := self.innermost():
                self._check(deadline, launcher)

    def _check(self, deadline: _Deadline, launcher: str | None) -> None:
        """Ends the job if the launcher has exited, the deadline has passed, or a watched heartbeat has stopped."""
        watchdog = deadline.watchdog
        if launcher and launcher != str(os.getppid()):
            watchdog.group.fail("its launcher has ended", status=1)
        if self.clock - deadline.started > deadline.seconds:
            watchdog.end_job(f"{deadline.what} has not ended within {deadline.seconds:g} s ({deadline.setting})")
        silence = self.clock - max(deadline.started, self._last_heartbeat)
        if deadline.check_heartbeat and watchdog.group.size > 1 and silence > _SILENCE_SECONDS:
            watchdog.end_job(f"in {deadline.what} a rank has been silent for {_SILENCE_SECONDS} s")


@dataclasses.dataclass(frozen=True)
class Watchdog:
    """Puts deadlines on work. A missed one dumps every rank's stacks and ends the whole process group.

    Each trainer has a copy with its own `folder`. `Watchdog()` guards a lone process, with a thread of its own.
    """

    group: ProcessGroup = dataclasses.field(default_factory=ProcessGroup)
    timers: Timers = dataclasses.field(default_factory=Timers)  # They tell what the main thread is doing.
    folder: Path | None = None  # The run folder, which gets the stacks. Without one they go to standard error.
    thread: WatchdogThread = dataclasses.field(default_factory=WatchdogThread)

    @contextlib.contextmanager
    def deadline(
        self, what: str, seconds: float, setting: str = "cluster.wait_seconds", *, check_heartbeat: bool = False
    ) -> Iterator[None]:
        """Ends the job unless the body finishes within `seconds`.

        A missed deadline raises no exception: the watchdog's thread exits the process with status 1, even a lone one.
        The error calls the work `what`, and names `setting` as the way to allow more time.
        Deadlines nest: only the innermost counts, and the one around it then starts afresh.
        With `check_heartbeat`, a silent rank ends the job too. Leave that off around compilation, during which a
        healthy rank can be silent for long.
        """
        self.thread.push(_Deadline(self, what, seconds, setting, check_heartbeat, self.thread.clock))
        try:
            yield
        finally:
            self.thread.pop()

    def end_job(self, reason: str) -> None:
        """Collects every rank's stacks and activity, and ends the job with an error that names the culprit."""
        self._dump_stacks(self.folder)
        activities = self.group.inquire(self.timers.doing, question=str(self.folder or ""))  # See `answer_inquiry`.
        message = f"{reason}: {blame(activities, self.group.size)}."
        if self.folder:
            message += f" The stacks are in {self.folder / 'stacks'}."
        self.group.fail(message, status=1)

    def answer_inquiry(self, asking_folder: str) -> str:
        """Dumps this process's stacks because a rank has missed a deadline, and returns what this one is doing.

        The stacks go to the run folder of the work in progress. Between steps, they go to that of the rank that asks.
        """
        if current := self.thread.innermost():
            self._dump_stacks(current.watchdog.folder)
        else:
            self._dump_stacks(Path(asking_folder) if asking_folder else None)
        return self.timers.doing

    def _dump_stacks(self, folder: Path | None) -> None:
        with contextlib.suppress(OSError):
            if folder is None:
                faulthandler.dump_traceback(2)  # The descriptor, since a notebook's sys.stderr has none.
                return
            (folder / "stacks").mkdir(exist_ok=True)
            with (folder / "stacks" / f"rank-{self.group.rank}.txt").open("w") as file:
                faulthandler.dump_traceback(file)


def blame(activities: dict[int, str] | None, size: int) -> str:
    """Says which ranks hold up a job, given the timers' phase of each rank that answered.

    `activities` is None if the coordination service, which runs in rank 0, did not answer.
    """
    if activities is None:
        return f"there is no answer from {format_ranks([0])}"
    if missing := set(range(size)) - activities.keys():
        return f"there is no answer from {format_ranks(missing)}"
    culprits = []
    for phase, description in _ACTIVITIES.items():
        if ranks := [rank for rank, doing in activities.items() if doing == phase]:
            culprits.append(f"{format_ranks(ranks)} {'is' if len(ranks) == 1 else 'are'} {description}")
    return "; ".join(culprits) or "all are waiting for their devices, so a kernel or a collective hangs"
