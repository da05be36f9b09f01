"""The Prometheus metrics that the server exposes at `/metrics`."""

from collections.abc import Callable

import prometheus_client as prometheus

from mxla.inference.engine import Engine

_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)  # In seconds.


class ServerMetrics:
    """One server's metrics. Callers update the counters and histograms; the gauges read the engine when scraped."""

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
        self.generated_tokens = counter("generated_tokens", "New tokens.")
        self.preemptions = counter("preemptions", "Times that a sequence gave up its pages and waited.")
        self.first_token_seconds = histogram("first_token_seconds", "From a sequence's arrival to its first token.")
        self.sequence_seconds = histogram("sequence_seconds", "From a sequence's arrival to its last token.")

        scheduler = engine.scheduler
        gauge("sequences_running", "Sequences that hold a slot.", lambda: len(scheduler.running))
        gauge("sequences_waiting", "Sequences in the queue.", lambda: len(scheduler.waiting))
        gauge("pages", "Pages of the cache.", lambda: engine.limits.pages)
        gauge("pages_free", "Pages that no sequence holds.", lambda: len(scheduler.free_pages))
        gauge("compiled_steps", "Programs compiled so far.", lambda: len(engine.compiled))
