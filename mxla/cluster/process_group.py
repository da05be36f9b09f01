"""`ProcessGroup`: collectives between the hosts of a job, for small values and without any device.

They run over the key-value store of JAX's coordination service, which lives in rank 0. Every wait has a timeout,
and one process's failure ends them all. The nearest in PyTorch are the object collectives of `torch.distributed`, such
as `gather_object`, and its `TCPStore`. A rank here is a process, which may drive several GPUs.
"""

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

# Keys of the store. Every process polls the folder of alarms.
_ALARMS = "mxla/alarms"
_FAILURE = f"{_ALARMS}/failure"  # A rank has ended the job.
_INQUIRY = f"{_ALARMS}/inquiry"  # A rank has missed a deadline, and asks what the others are doing.
_EXIT = f"{_ALARMS}/exit"  # A rank has reached the end of its program.
_ANSWERS = "mxla/answers"
_HEARTBEATS = "mxla/beats"
_POLL_SECONDS = 0.5
_POLLS_PER_HEARTBEAT = 4


@dataclasses.dataclass(frozen=True)
class ProcessGroup:
    """The processes of a job. `ProcessGroup()` is a lone process, whose collectives return at once.

    All processes must make the same calls in the same order. `what` names a call in error messages, and keeps its keys
    apart from those of other calls. Values travel as JSON. A collective that has waited for `seconds` raises
    `JobError`, which names the missing ranks.
    """

    rank: int = 0
    size: int = 1
    client: Any = None  # The client of JAX's coordination service, or None in a lone process.
    hosts: tuple[tuple[str, str], ...] = ()  # The site and the host of each rank, if known.
    seconds: float = 3600  # The timeout of each collective, from `cluster.wait_seconds`.
    rendezvous_seconds: float = 0  # How long it took the processes to meet.
    # Called with the reason before this process aborts.
    on_abort: list[Callable[[str], None]] = dataclasses.field(default_factory=list, compare=False)
    # How often each collective has been called. Copies of the group share the counter.
    _calls: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter, compare=False)

    def _next_key(self, what: str) -> str:
        """Counts a call of this collective, and returns a key that is the same on all ranks and new in the store."""
        self._calls[what] += 1
        return f"mxla/{what}/{self._calls[what]}"

    def count_program(self) -> None:
        """Counts a call of a device program that spans the processes, and would hang if one of them had exited.

        As with a collective, `watch` then ends this process if another has exited after fewer calls.
        """
        self._calls["programs"] += 1

    def _calls_made(self) -> int:
        return sum(list(self._calls.values()))  # A copy, since another thread may add a key meanwhile.

    def announce_exit(self) -> None:
        """Publishes how many calls this process has made. A rank that makes more then fails, and does not hang."""
        with contextlib.suppress(RuntimeError):  # Another has exited first.
            self.client.key_value_set(_EXIT, json.dumps([self.rank, self._calls_made()]))

    def _timeout_error(self, who: str, what: str) -> JobError:
        return JobError(f"{who.capitalize()} did not finish {what} within {self.seconds:g} s (cluster.wait_seconds).")

    def _read_by_rank(self, folder: str) -> dict[int, str]:
        """Reads the keys `folder/RANK` that have been set so far."""
        return {int(key.rpartition("/")[2]): text for key, text in self.client.key_value_dir_get(folder)}

    def gather(self, what: str, value: Any = None) -> list[Any]:
        """Waits for all processes. Returns their values in rank order on rank 0, and an empty list elsewhere.

        Called without a value, it serves as a barrier.
        """
        if self.size == 1:
            return [value]
        key = self._next_key(what)
        self.client.key_value_set(f"{key}/{self.rank}", json.dumps(value))

        def arrived() -> dict[int, Any]:
            return {rank: json.loads(text) for rank, text in self._read_by_rank(key).items()}

        try:
            self.client.wait_at_barrier(what, int(1000 * self.seconds))
        except RuntimeError:
            raise self._timeout_error(format_ranks(set(range(self.size)) - arrived().keys()), what) from None
        if self.rank:
            return []
        values = [value for _, value in sorted(arrived().items())]
        self.client.key_value_delete(key)
        return values

    def broadcast(self, what: str, compute: Callable[[], Any]) -> Any:
        """Calls `compute` on rank 0 alone, and returns its result on every rank.

        An exception from `compute` is raised only on rank 0. The other ranks wait until they time out or the job ends.
        """
        if self.size == 1:
            return compute()
        key = self._next_key(what)
        if self.rank == 0:
            self.client.key_value_set(key, json.dumps(compute()))
        try:
            return json.loads(self.client.blocking_key_value_get(key, int(1000 * self.seconds)))
        except RuntimeError:
            raise self._timeout_error("rank 0", what) from None

    def reduce_and_broadcast(self, what: str, value: Any, choose: Callable[[list[Any]], Any]) -> Any:
        """Calls `choose` on rank 0 with the values of all ranks, and returns its result on every rank."""
        values = self.gather(what, value)
        name = f"the answer to {what}"
        if self.size > 1 and self.rank == 0:  # After the gather, every rank has read the previous answer.
            # This is the key that `_next_key` gave to the previous `broadcast` under this name.
            self.client.key_value_delete(f"mxla/{name}/{self._calls[name]}")
        return self.broadcast(name, lambda: choose(values))

    def assert_same(self, what: str, values: Mapping[str, Any], remedy: str) -> None:
        """Raises an `InputError` on any rank whose values differ from rank 0's, and otherwise waits for all."""
        if self.size == 1:
            return
        ours = json.loads(json.dumps(values))
        theirs = self.broadcast(what, lambda: values)
        if names := [name for name in theirs | ours if theirs.get(name) != ours.get(name)]:
            differences = "; ".join(f"{name} is {ours.get(name)} here and {theirs.get(name)} there" for name in names)
            raise InputError(f"Rank {self.rank} differs from rank 0: {differences}. {remedy}")
        self.gather(what)

    def abort(self, reason: str, status: int) -> NoReturn:
        """Ends this process with the exit `status`, and tells the other ranks why, so that they end too.

        It uses `os._exit`, since a normal exit would wait for the other ranks while they wait for this one.
        """

        def tell_others() -> None:
            self.client.key_value_set(_FAILURE, json.dumps([self.rank, reason, status]))
            time.sleep(2 * _POLL_SECONDS)  # Lets the others read it before a broken collective hides the cause.

        for hook in self.on_abort:
            _try_briefly(functools.partial(hook, reason))
        if self.size > 1:
            _try_briefly(tell_others)
            if self.rank == 0:
                time.sleep(4 * _POLL_SECONDS)  # The service ends with this process, and JAX then aborts the rest.
        flush_output()
        os._exit(status)

    def fail(self, reason: str, status: int) -> NoReturn:
        """Prints an error, and ends the whole job with this exit status."""
        say(f"error: {reason}")
        self.abort(reason, status)

    def inquire(self, doing: str, question: str) -> dict[int, str] | None:
        """Asks every rank what it is doing, and returns the answers that come within a few seconds.

        On each rank, this one included, `watch` answers with `answer(question)`, and does so only once. A lone process
        has no `watch`, and `doing` is its answer. The result is None if the coordination service does not respond.
        """

        def ask() -> dict[int, str]:
            self.client.key_value_set(_INQUIRY, question, allow_overwrite=True)
            time.sleep(6 * _POLL_SECONDS)  # This must stay under the five seconds of `_try_briefly`.
            return self._read_by_rank(_ANSWERS)

        return _try_briefly(ask) if self.size > 1 else {0: doing}

    def watch(self, done: threading.Event, answer: Callable[[str], str], on_heartbeat: Callable[[], None]) -> None:
        """Polls the store until `done` is set. Each process runs this in a background thread.

        It replies to an inquiry with `answer(question)`, ends this process once another has failed or exited too
        early, and calls `on_heartbeat` whenever the next rank (after the last, rank 0) shows a sign of life.
        """
        has_answered = False
        polls = itertools.count()
        last_heartbeat = None
        while not done.wait(_POLL_SECONDS):
            with contextlib.suppress(RuntimeError):
                alarms = dict(self.client.key_value_dir_get(_ALARMS))
                if _INQUIRY in alarms and not has_answered:
                    self.client.key_value_set(f"{_ANSWERS}/{self.rank}", answer(alarms[_INQUIRY]))
                    has_answered = True
                self._fail_if_another_has_left(alarms)
                poll = next(polls)
                if poll % _POLLS_PER_HEARTBEAT == 0:
                    self.client.key_value_set(f"{_HEARTBEATS}/{self.rank}", str(poll), allow_overwrite=True)
                    heartbeat = self.client.key_value_try_get(f"{_HEARTBEATS}/{(self.rank + 1) % self.size}")
                    if heartbeat != last_heartbeat or _EXIT in alarms:  # A rank that has exited is rightly silent.
                        on_heartbeat()
                    last_heartbeat = heartbeat

    def _fail_if_another_has_left(self, alarms: Mapping[str, str]) -> None:
        """Ends this process if another rank has failed, or has exited after fewer calls than this one has made."""
        if _FAILURE in alarms:
            rank, reason, status = json.loads(alarms[_FAILURE])
            if rank != self.rank:
                self.fail(f"rank {rank} has ended the job: {reason}", status)
        if _EXIT in alarms:
            rank, calls_made = json.loads(alarms[_EXIT])
            if calls_made < self._calls_made():
                self.fail(f"rank {rank} has exited, but rank {self.rank} still needs it", 1)

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """Ends the whole job if the body raises. In a lone process the exception just propagates.

        This is for a background thread that other processes wait for, and whose result the main thread may never read.
        """
        try:
            yield
        except Exception as error:
            if self.size == 1:
                raise
            self.fail(str(error), exit_status(error))


def _try_briefly[T](call: Callable[[], T]) -> T | None:
    """Returns the call's result, or None if it fails or takes more than five seconds.

    The call may block on a frozen service or disk, or fail because another process has failed first.
    """
    results: list[T] = []

    def run() -> None:
        with contextlib.suppress(RuntimeError, OSError):
            results.append(call())

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(5)
    return results[0] if results else None
