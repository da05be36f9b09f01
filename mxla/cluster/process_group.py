"""The processes of a job. Every wait has a deadline, and one process's failure ends them all."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from mxla.cluster.output import flush_output, say
from mxla.cluster.rendezvous import format_ranks
from mxla.errors import InputError, JobError, exit_status

_ALARMS, _ANSWERS, _POLL_SECONDS = "mxla/alarms", "mxla/answers", 0.5
_FAILURE, _INQUIRY, _EXIT = (f"{_ALARMS}/{name}" for name in ("failure", "inquiry", "exit"))


@dataclasses.dataclass(frozen=True)
class ProcessGroup:
    """By default, one process. All make the same calls; `what` names one in messages. Values travel as JSON."""

    rank: int = 0
    size: int = 1
    client: Any = None  # Of JAX's coordination service.
    hosts: tuple[tuple[str, str], ...] = ()  # The site and the host of each rank, if known.
    seconds: float = 3600
    rendezvous_seconds: float = 0
    on_abort: list[Callable[[str], None]] = dataclasses.field(default_factory=list, compare=False)  # Get a reason.
    _calls: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter, compare=False)

    def _key(self, what: str) -> str:
        self._calls[what] += 1
        return f"mxla/{what}/{self._calls[what]}"

    def count(self) -> None:
        """Notes a call of a program that spans the processes."""
        self._calls["programs"] += 1

    def _calls_made(self) -> int:
        return sum(list(self._calls.values()))

    def exit(self) -> None:
        """Says how far this process has come. One that goes further would wait for it for ever."""
        with contextlib.suppress(RuntimeError):  # Another has exited first.
            self.client.key_value_set(_EXIT, json.dumps([self.rank, self._calls_made()]))

    def _late(self, who: str, what: str) -> JobError:
        return JobError(f"{who.capitalize()} did not finish {what} within {self.seconds:g} s (cluster.wait_seconds).")

    def gather(self, what: str, value: Any = None) -> list[Any]:
        """Waits for all. The first process gets their values."""
        if self.size == 1:
            return [value]
        key = self._key(what)
        self.client.key_value_set(f"{key}/{self.rank}", json.dumps(value))

        def arrived() -> dict[int, Any]:
            return {int(name.rpartition("/")[2]): json.loads(x) for name, x in self.client.key_value_dir_get(key)}

        try:
            self.client.wait_at_barrier(what, int(1000 * self.seconds))
        except RuntimeError:
            raise self._late(format_ranks(set(range(self.size)) - arrived().keys()), what) from None
        if self.rank:
            return []
        values = [value for _, value in sorted(arrived().items())]
        self.client.key_value_delete(key)
        return values

    def broadcast(self, what: str, compute: Callable[[], Any]) -> Any:
        """Only the first process computes. The others wait for its result."""
        if self.size == 1:
            return compute()
        key = self._key(what)
        if self.rank == 0:
            self.client.key_value_set(key, json.dumps(compute()))
        try:
            return json.loads(self.client.blocking_key_value_get(key, int(1000 * self.seconds)))
        except RuntimeError:
            raise self._late("rank 0", what) from None

    def reduce_and_broadcast(self, what: str, value: Any, choose: Callable[[list[Any]], Any]) -> Any:
        """The first process chooses for all, from all their values."""
        values, name = self.gather(what, value), f"the answer to {what}"
        if self.size > 1 and self.rank == 0:  # All have read the last one by now.
            self.client.key_value_delete(f"mxla/{name}/{self._calls[name]}")
        return self.broadcast(name, lambda: choose(values))

    def assert_same(self, what: str, values: Mapping[str, Any], remedy: str) -> None:
        if self.size == 1:
            return
        ours, first = json.loads(json.dumps(values)), self.broadcast(what, lambda: values)
        if names := [name for name in first | ours if first.get(name) != ours.get(name)]:
            how = "; ".join(f"{name} is {ours.get(name)} here and {first.get(name)} there" for name in names)
            raise InputError(f"Rank {self.rank} differs from rank 0: {how}. {remedy}")
        self.gather(what)

    def abort(self, reason: str, status: int) -> NoReturn:
        """Ends this process and tells the others why. A plain exit would wait for them, and they for it."""

        def tell() -> None:
            self.client.key_value_set(_FAILURE, json.dumps([self.rank, reason, status]))
            time.sleep(2 * _POLL_SECONDS)  # Or a broken collective would give the others another reason.

        for note in self.on_abort:
            _briefly(functools.partial(note, reason))
        if self.size > 1:
            _briefly(tell)
            if self.rank == 0:
                time.sleep(4 * _POLL_SECONDS)  # The service ends with this process, and JAX then aborts the rest.
        flush_output()
        os._exit(status)

    def fail(self, reason: str, status: int) -> NoReturn:
        say(f"error: {reason}")
        self.abort(reason, status)

    def inquire(self, doing: str) -> dict[int, str] | None:
        """What each rank that answers is doing. None if the service, which is in rank 0, does not."""

        def ask() -> dict[int, str]:
            self.client.key_value_set(_INQUIRY, "", allow_overwrite=True)
            time.sleep(6 * _POLL_SECONDS)
            return {int(key.rpartition("/")[2]): x for key, x in self.client.key_value_dir_get(_ANSWERS)}

        return _briefly(ask) if self.size > 1 else {0: doing}

    def watch(self, done: threading.Event, answer: Callable[[], str], heard: Callable[[], None]) -> None:
        """Answers an inquiry, listens for the next rank's heartbeat, and leaves as soon as another process has."""
        answered, beats, last = False, itertools.count(), None
        while not done.wait(_POLL_SECONDS):
            with contextlib.suppress(RuntimeError):
                alarms = dict(self.client.key_value_dir_get(_ALARMS))
                if _INQUIRY in alarms and not answered:
                    self.client.key_value_set(f"{_ANSWERS}/{self.rank}", answer())
                    answered = True
                rank, reason, status = json.loads(alarms.get(_FAILURE, f"[{self.rank}, 0, 0]"))
                if rank != self.rank:
                    self.fail(f"rank {rank} has ended the job: {reason}", status)
                if _EXIT in alarms and (gone := json.loads(alarms[_EXIT]))[1] < self._calls_made():
                    self.fail(f"rank {gone[0]} has exited, but rank {self.rank} still needs it", 1)
                if (beat := next(beats)) % 4 == 0:
                    self.client.key_value_set(f"mxla/beats/{self.rank}", str(beat), allow_overwrite=True)
                    before, last = last, self.client.key_value_try_get(f"mxla/beats/{(self.rank + 1) % self.size}")
                    if last != before or _EXIT in alarms:
                        heard()

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """For a thread that other processes wait for, while this one's main thread may never ask how it did."""
        try:
            yield
        except Exception as error:
            if self.size == 1:
                raise
            self.fail(str(error), exit_status(error))


def _briefly[T](call: Callable[[], T]) -> T | None:
    """None if it fails or blocks, as on a frozen service or disk, or because another process has failed first."""
    results: list[T] = []

    def run() -> None:
        with contextlib.suppress(RuntimeError, OSError):
            results.append(call())

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(5)
    return results[0] if results else None
