"""Runs an engine in a thread of its own, for the requests of an event loop."""

import asyncio
import functools
import logging
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Sequence

from mxla.inference.engine import Engine, RunningRequest
from mxla.inference.requests import NOT_FINITE, OutputDelta, Request
from mxla.inference.server.metrics import Metrics
from mxla.inference.server.refusals import RefusalError

type _Deliver = Callable[[OutputDelta | RefusalError], object]

_log = logging.getLogger(__name__)


class Service:
    """Besides the sequences in the engine's slots, at most `queued` wait. `failed` is called if the engine breaks."""

    def __init__(self, engine: Engine, queued: int, failed: Callable[[], None]) -> None:
        self.metrics, self.most = Metrics(engine), engine.limits.slots + queued
        self.failure: Exception | None = None
        self._engine, self._failed = engine, failed
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._open = 0  # Sequences. Only the event loop touches it.
        self._clients: dict[RunningRequest, _Deliver] = {}  # Only the engine's thread does.
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._orders.put(None)
        self._thread.join()

    def check_room(self, count: int) -> None:
        if count > self.most:
            raise RefusalError(
                400, f"The request is for {count:,} sequences, and the server takes {self.most:,} at once."
            )
        if self._open + count > self.most:
            raise RefusalError(
                429, f"The queue is full, with {self._open} sequences: try again later.", code="queue_full"
            )

    async def answer(self, requests: Sequence[Request]) -> AsyncGenerator[tuple[int, OutputDelta]]:
        """Each piece, with the number of its request. Closing the generator cancels what is not yet finished."""
        self.check_room(len(requests))
        loop, metrics, start = asyncio.get_running_loop(), self.metrics, time.monotonic()
        inbox: asyncio.Queue[tuple[int, OutputDelta | RefusalError]] = asyncio.Queue()
        jobs, silent, unfinished = list[RunningRequest](), set(range(len(requests))), len(requests)

        def deliver(number: int, piece: OutputDelta | RefusalError) -> None:
            loop.call_soon_threadsafe(inbox.put_nowait, (number, piece))

        def add() -> None:
            for number, request in enumerate(requests):
                if self.failure:
                    return deliver(number, self._broken())
                jobs.append(self._engine.add(request))
                self._clients[jobs[-1]] = functools.partial(deliver, number)

        def cancel() -> None:
            for job in jobs:
                if self._clients.pop(job, None):
                    self._engine.cancel(job)
                    metrics.sequences.labels("cancelled").inc()

        self._open += unfinished
        self._orders.put(add)
        metrics.prompt_tokens.inc(sum(len(request.prompt) for request in requests))
        try:
            while unfinished:
                number, piece = await inbox.get()
                if isinstance(piece, RefusalError):
                    raise piece
                if number in silent:
                    silent.remove(number)
                    metrics.first_token.observe(time.monotonic() - start)
                if piece.finish:
                    self._open, unfinished = self._open - 1, unfinished - 1
                    metrics.whole.observe(time.monotonic() - start)
                yield number, piece
        finally:
            self._open -= unfinished
            self._orders.put(cancel)

    def _work(self) -> None:
        while True:
            idle = self.failure is not None or not self._engine.busy
            order = self._orders.get() if idle or not self._orders.empty() else self._step
            if order is None:
                return
            try:
                order()
            except Exception as failure:  # The caches were given to the step that failed, so nothing can go on.
                _log.exception("the engine has failed")
                self.failure = failure
                while self._clients:
                    self._clients.popitem()[1](self._broken())
                self._failed()

    def _step(self) -> None:
        before = self._engine.scheduler.preemptions
        for job, piece in self._engine.step():
            self.metrics.generated_tokens.inc(len(piece.tokens))
            if piece.finish:
                self.metrics.sequences.labels(piece.finish).inc()
            deliver = self._clients.pop(job) if piece.finish else self._clients[job]
            deliver(RefusalError(500, NOT_FINITE) if piece.finish == "error" else piece)
        self.metrics.preemptions.inc(self._engine.scheduler.preemptions - before)

    def _broken(self) -> RefusalError:
        return RefusalError(503, "The engine has failed, and the server is stopping: its log has the cause.")
