"""Runs jobs side by side, in their order, within the GPU's memory. While one is timed, the others stand still."""

import contextlib
import dataclasses
import json
import math
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from multiprocessing import connection
from typing import IO, Any

import psutil

from benchmarks.gpu import worker
from benchmarks.gpu.jobs import BROKEN, FAILED, NOT_REACHED, PASSED, SKIPPED, TIMED_OUT, Job, Results, matches

_TICK = 0.05


@dataclasses.dataclass(eq=False)
class _Running:
    job: Job
    process: subprocess.Popen
    link: connection.Connection
    output: IO[bytes]
    gib: float
    seconds: float = 0  # That it has been free to run.
    request: tuple[str, float] | None = None  # That it waits for.
    alone_until: float | None = None  # On its own clock.
    alone_seconds: float = 0

    def signal(self, number: int) -> None:
        """To its children too, some of which have sessions of their own."""
        with contextlib.suppress(psutil.Error):
            for process in [own := psutil.Process(self.process.pid), *own.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)


class Driver:
    """Each job gets a result: its own, or `not reached` if the call's time ends first."""

    def __init__(
        self,
        jobs: Sequence[Job],
        results: Results,
        log: IO[bytes],
        *,
        slots: int,
        gib: float,
        environment: Mapping[str, str],
    ) -> None:
        self._unfinished = list(jobs)
        self._results = results
        self._log = log
        self._slots = slots
        self._gib = gib
        self._environment = environment
        self._running: dict[str, _Running] = {}

    def run(self, seconds: float, stop_requests: Sequence[str] = ()) -> None:
        clock = time.monotonic()
        deadline = clock + seconds
        try:
            while self._unfinished and clock < deadline and not stop_requests:
                self._admit()
                ready = connection.wait([x.link for x in self._running.values()], _TICK)
                before, clock = clock, time.monotonic()
                self._count(clock - before)
                for running in list(self._running.values()):
                    self._hear(running) if running.link in ready else self._enforce_limits(running)
        finally:
            for running in list(self._running.values()):
                self._end(running, NOT_REACHED, f"the call ended after {running.seconds:.0f} s of it")

    @property
    def _alone(self) -> _Running | None:
        return next((x for x in self._running.values() if x.alone_until is not None), None)

    def _admit(self) -> None:
        """Earlier jobs are served first."""
        for job in list(self._unfinished):
            if self._alone:
                return
            if (running := self._running.get(job.name)) is None:
                self._start_if_ready(job)
            elif running.request:
                self._grant_if_possible(running, *running.request)

    def _has_room(self, job: Job, gib: float) -> bool:
        """Each earlier job must still find its peak free. So the first can always go on, and there is no deadlock.

        What a job holds between its start's share and its peak does not count for that: it is given back unasked. A job
        with no peak always ends by itself, so it may borrow an earlier one's peak until that one asks for it.
        """
        held = {x.job.name: (x.job, x.gib) for x in self._running.values()} | {job.name: (job, gib)}
        if sum(amount for _, amount in held.values()) > self._gib:
            return False
        kept = {name: amount if amount == own.most_gib else own.gib for name, (own, amount) in held.items()}
        for place, other in enumerate(self._unfinished[: self._unfinished.index(job)]):
            running = self._running.get(other.name)
            lends = other.peak_gib and not (running and running.request == ("reserve", other.most_gib))
            later = (x for x in self._unfinished[place + 1 :] if x.peak_gib or not lends)
            if other.most_gib + sum(kept.get(x.name, 0) for x in later) > self._gib:
                return False
        return True

    def _start_if_ready(self, job: Job) -> None:
        if len(self._running) >= self._slots or any(matches(x.name, job.needs) for x in self._unfinished):
            return
        needed = {name: x.status for name, x in self._results.items() if matches(name, job.needs)}
        broken = [name for name, status in needed.items() if status in BROKEN]
        if broken and job.fallback is None:
            self._finish(job, SKIPPED, f"it needs {broken[0]}, which {needed[broken[0]]}", 0)
        elif self._has_room(job, job.gib):
            falls_back = job.fallback and set(needed.values()) - {PASSED, NOT_REACHED}
            self._start(job, {**job.arguments, **(job.fallback if falls_back else {})})

    def _start(self, job: Job, arguments: Mapping[str, Any]) -> None:
        ours, theirs = connection.Pipe()
        command = [sys.executable, "-m", worker.__name__, job.function, json.dumps(arguments)]
        output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        output.write(f"$ {shlex.join(command)}\n".encode())
        with theirs:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**self._environment, **job.environment, worker.CONNECTION: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self._running[job.name] = _Running(job, process, ours, output, job.gib)
        self._results.write({"event": "start", "job": job.name})

    def _grant_if_possible(self, running: _Running, request: str, value: float) -> None:
        if request == "reserve":
            running.gib = running.job.gib  # It has given back whatever it took since its start.
            gib = min(max(value, running.gib), running.job.most_gib)
            if gib > running.gib and not self._has_room(running.job, gib):
                return
            running.gib = gib
        else:
            self._signal_others(running, signal.SIGSTOP)
            running.alone_until = running.seconds + value
            running.alone_seconds = value
        running.request = None
        self._answer(running)

    def _answer(self, running: _Running) -> None:
        with contextlib.suppress(OSError):  # It has died, which the next wait shows.
            running.link.send(None)

    def _signal_others(self, running: _Running, number: int) -> None:
        for other in self._running.values():
            if other is not running:
                other.signal(number)

    def _count(self, seconds: float) -> None:
        alone = self._alone
        for running in [alone] if alone else self._running.values():
            if running.request is None:
                running.seconds += seconds

    def _hear(self, running: _Running) -> None:
        try:
            request, value = running.link.recv()
        except (EOFError, OSError):
            status = running.process.wait()
            how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            self._end(running, FAILED, f"its process {how}")
            return
        if request == "end":
            self._end(running, *value)
        elif request == "row":
            self._results.write({"event": "row", "job": running.job.name, "row": value})
            self._answer(running)
        elif request == "together":
            self._leave_alone(running)
            self._answer(running)
        else:
            running.request = request, value

    def _leave_alone(self, running: _Running) -> None:
        if running.alone_until is not None:
            running.alone_until = None
            self._signal_others(running, signal.SIGCONT)

    def _enforce_limits(self, running: _Running) -> None:
        if running.seconds > (running.alone_until or math.inf):
            self._end(running, TIMED_OUT, f"a launch gave no answer in {running.alone_seconds:g} s")
        elif running.seconds > running.job.seconds:
            self._end(running, TIMED_OUT, f"no result in {running.job.seconds:g} s")

    def _end(self, running: _Running, status: str, detail: str) -> None:
        running.signal(signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):  # The children of a process that has died.
            os.killpg(running.process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # A process may be stuck in the GPU's driver.
            running.process.wait(10)
        self._leave_alone(running)
        del self._running[running.job.name]
        with running.link, running.output as output:
            output.seek(0)
            self._log.write(f"===== {running.job.name}: {status}\n".encode() + _shortened(output.read()) + b"\n")
            self._log.flush()
        self._finish(running.job, status, detail, max(running.seconds, _TICK))

    def _finish(self, job: Job, status: str, detail: str, seconds: float) -> None:
        self._unfinished.remove(job)
        self._results.write(
            {"event": "end", "job": job.name, "status": status, "detail": detail, "seconds": round(seconds, 2)}
        )
        print(f"{status:11} {seconds:4.0f} s  {job.name}{f': {detail}' if detail else ''}"[:160], flush=True)


def _shortened(output: bytes, most: int = 2**16) -> bytes:
    return output if len(output) <= most else output[: most // 2] + b"\n[...]\n" + output[-most // 2 :]
