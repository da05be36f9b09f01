"""Connects the server's asyncio event loop to the engine, which runs in a thread of its own, and keeps its metrics.

The event loop sends that thread commands through a queue, and gets each request's output back through another.

The engine does continuous batching. A `Request` is one sequence to generate, so one HTTP request can bring several, and
an `OutputDelta` is a sequence's new output. A running sequence holds a *slot*, its place in the batch, and *pages* of
the KV cache. A `RefusalError` becomes an HTTP error with its status.
"""

import asyncio
import functools
import logging
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Sequence

import prometheus_client as prometheus

from mxla.inference.engine import Engine
from mxla.inference.requests import NOT_FINITE, OutputDelta, Request
from mxla.inference.running import RunningRequest
from mxla.inference.server.refusals import RefusalError

_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)  # In seconds.
# Passes one sequence's output, or its error, from the engine's thread to the event loop.
type _Deliver = Callable[[OutputDelta | RefusalError], object]

_log = logging.getLogger(__name__)


class ServerMetrics:
    """The Prometheus metrics that the server exposes at `/metrics`.

    Callers update the counters and histograms. The gauges read the engine when they are scraped.
    """

    def __init__(self, engine: Engine) -> None:
        self.registry = registry = prometheus.CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(name, meaning, labels, namespace="mxla", registry=registry)

        def histogram(name: str, meaning: str) -> prometheus.Histogram:
            return prometheus.Histogram(name, meaning, namespace="mxla", registry=registry, buckets=_LATENCY_BUCKETS)

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            prometheus.Gauge(name, meaning, namespace="mxla", registry=registry).set_function(read)

        self.refusals = counter("refusals", "Requests that got an error, by status.", "status")
        self.sequences = counter("sequences", "Sequences that have ended, by reason.", "reason")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that were accepted.")
        self.cached_tokens = counter("cached_tokens", "Those of them that did not have to be computed.")
        self.generated_tokens = counter("generated_tokens", "New tokens.")
        self.preemptions = counter("preemptions", "Times that a sequence gave up its pages and waited.")
        self.first_token_seconds = histogram("first_token_seconds", "From a sequence's arrival to its first token.")
        self.sequence_seconds = histogram("sequence_seconds", "From a sequence's arrival to its last token.")

        scheduler = engine.scheduler
        gauge("sequences_running", "Sequences that hold a slot.", lambda: len(scheduler.running))
        gauge("sequences_waiting", "Sequences in the queue.", lambda: len(scheduler.waiting))
        gauge("pages", "Pages of the cache.", lambda: engine.limits.pages)
        gauge(
            "pages_free",
            "Pages that no sequence holds.",
            lambda: len(scheduler.free_pages) + len(scheduler.free_window_pages),
        )
        gauge("compiled_steps", "Programs compiled so far.", lambda: engine.num_compiled)
        gauge("draft_tokens", "Tokens that speculation has proposed.", lambda: engine.speculation.drafted)
        gauge("accepted_tokens", "Those of them that the model has accepted.", lambda: engine.speculation.accepted)


class Service:
    """Starts the engine's thread, and gives coroutines access to the engine.

    Besides the sequences in the engine's slots, at most `queued` wait. If the engine raises an exception, that is kept
    in `failure`, every client gets an error and `on_failure` is called.
    """

    def __init__(self, engine: Engine, queued: int, on_failure: Callable[[], None]) -> None:
        self.metrics = ServerMetrics(engine)
        self.failure: Exception | None = None
        self._engine = engine
        self._capacity = engine.limits.slots + queued
        self._on_failure = on_failure
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()  # None ends the thread.
        self._num_open = 0  # Sequences that are accepted and unfinished. Only the event loop uses this.
        self._clients: dict[RunningRequest, _Deliver] = {}  # Only the engine's thread uses this.
        self._thread = threading.Thread(target=self._run_engine, name="engine", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stops the engine's thread, and waits for it. Unfinished sequences get no more output, and no error."""
        self._commands.put(None)
        self._thread.join()

    def check_capacity(self, count: int) -> None:
        """Refuses `count` more sequences: with 400 if they can never fit, and with 429 if they do not fit now."""
        if count > self._capacity:
            raise RefusalError(
                400, f"The request is for {count:,} sequences, and the server takes {self._capacity:,} at once."
            )
        if self._num_open + count > self._capacity:
            raise RefusalError(
                429, f"The queue is full, with {self._num_open} sequences: try again later.", code="queue_full"
            )

    async def generate(self, requests: Sequence[Request]) -> AsyncGenerator[tuple[int, OutputDelta]]:
        """Runs the requests, and yields each delta with its request's index.

        Iterating raises `RefusalError` if the requests do not fit the queue, if a sequence has failed, or if the
        engine has. An error, or closing the generator, cancels the unfinished requests.
        """
        self.check_capacity(len(requests))
        loop = asyncio.get_running_loop()
        metrics = self.metrics
        arrival = time.monotonic()
        inbox: asyncio.Queue[tuple[int, OutputDelta | RefusalError]] = asyncio.Queue()
        handles: list[RunningRequest] = []  # The engine's handle for each of the requests.

        # These three functions run in the engine's thread.
        def deliver(index: int, delta: OutputDelta | RefusalError) -> None:
            loop.call_soon_threadsafe(inbox.put_nowait, (index, delta))

        def add() -> None:
            for index, request in enumerate(requests):
                if self.failure:
                    deliver(index, _engine_failed())
                    return
                running = self._engine.add(request)
                handles.append(running)
                self._clients[running] = functools.partial(deliver, index)

        def cancel() -> None:
            for running in handles:
                if running in self._clients:
                    del self._clients[running]
                    self._engine.cancel(running)
                    metrics.sequences.labels("cancelled").inc()

        awaiting_first_token = set(range(len(requests)))
        num_unfinished = len(requests)
        self._num_open += num_unfinished
        self._commands.put(add)
        metrics.prompt_tokens.inc(sum(len(request.prompt) for request in requests))
        try:
            while num_unfinished:
                index, delta = await inbox.get()
                if isinstance(delta, RefusalError):
                    raise delta
                if index in awaiting_first_token:
                    awaiting_first_token.remove(index)
                    metrics.first_token_seconds.observe(time.monotonic() - arrival)
                if delta.finish:
                    self._num_open -= 1
                    num_unfinished -= 1
                    metrics.sequence_seconds.observe(time.monotonic() - arrival)
                yield index, delta
        finally:
            self._num_open -= num_unfinished
            self._commands.put(cancel)

    def _run_engine(self) -> None:
        """The thread's loop: runs any waiting command, or else steps the engine, or else sleeps until a command."""
        while True:
            can_step = self.failure is None and self._engine.busy
            command = self._step if can_step and self._commands.empty() else self._commands.get()
            if command is None:
                return
            try:
                command()
            except Exception as failure:
                # A step updates the KV cache in place (JAX's buffer donation), so a failure loses it for all requests.
                _log.exception("the engine has failed")
                self.failure = failure
                while self._clients:
                    _, deliver = self._clients.popitem()
                    deliver(_engine_failed())
                self._on_failure()

    def _step(self) -> None:
        """Steps the engine once, and delivers the output to the clients."""
        preemptions_before = self._engine.scheduler.preemptions
        for running, delta in self._engine.step():
            self.metrics.generated_tokens.inc(len(delta.tokens))
            self.metrics.cached_tokens.inc(delta.num_cached)
            deliver = self._clients[running]
            if delta.finish:
                self.metrics.sequences.labels(delta.finish).inc()
                del self._clients[running]
            deliver(RefusalError(500 if delta.error == NOT_FINITE else 400, delta.error) if delta.error else delta)
        self.metrics.preemptions.inc(self._engine.scheduler.preemptions - preemptions_before)


def _engine_failed() -> RefusalError:
    return RefusalError(503, "The engine has failed, and the server is stopping: its log has the cause.")
