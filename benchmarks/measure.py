"""Timing, the form of a result, and a run to time."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.gpu import worker
from mxla import Config
from mxla.data.sampling.datasets import Datasets
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.kernels.choice import TOLERANCE, worst_error
from mxla.models.table import sample_builder
from mxla.training.batches import validate_and_fill_batch

_DRAIN_SECONDS = 5
_QUIET_SECONDS = 0.01
_SLOW_PROBE_SECONDS = 0.001


class Row(NamedTuple):
    """`ratio` compares us with the peer; it meets `target` from above, or from below with `at_most`."""

    name: str
    unit: str
    ours: float
    peer_name: str
    peer: float
    target: float | None = None
    at_most: bool = False
    details: dict[str, Any] | None = None

    @property
    def ratio(self) -> float:
        return self.ours / self.peer

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"ratio": self.ratio}

    def __str__(self) -> str:
        verdict = ""
        if self.target is not None:
            met = self.ratio <= self.target if self.at_most else self.ratio >= self.target
            bound = "at most " if self.at_most else ""
            verdict = f" (target {bound}{self.target:g}x: {'met' if met else 'MISSED'})"
        shown = {name: f"{x:.4g}" if isinstance(x, float) else x for name, x in (self.details or {}).items()}
        details = "".join(f", {name} {x}" for name, x in shown.items())
        sides = f"{self.ours:,.6g} {self.unit}; {self.peer_name}: {self.peer:,.6g}"
        return f"{self.name}: {sides}; {self.ratio:.2f}x{verdict}{details}"


@contextlib.contextmanager
def alone(seconds: float) -> Iterator[None]:
    """Like `worker.alone`, but first waits for the kernels that the suspended jobs have left in the GPU's queue.

    While any remain, a tiny program must wait for its time slice, of about 2 ms.
    """
    probe = jax.jit(lambda x: x + 1)
    word = probe(np.int32(0))
    with worker.alone(seconds + _DRAIN_SECONDS):
        give_up = time.perf_counter() + _DRAIN_SECONDS
        quiet_since = time.perf_counter()
        while (start := time.perf_counter()) < min(quiet_since + _QUIET_SECONDS, give_up):
            probe(word).block_until_ready()
            if time.perf_counter() - start > _SLOW_PROBE_SECONDS:
                quiet_since = time.perf_counter()
        yield


def median_seconds(
    *sides: Callable[[], Any],
    calls: int,
    rounds: int = 5,
    wait: Callable[[Any], Any] = jax.block_until_ready,
    limit: float = 60,
) -> list[float]:
    """Seconds a call for each side. Sides alternate, so that heat and neighbours affect them alike.

    A round queues `calls` calls and then waits for the device. One more round first warms up.
    Under `make gpu-check` the other rounds have the machine to themselves, for at most `limit` seconds.
    """

    def one_round() -> list[float]:
        times = []
        for side in sides:
            start = time.perf_counter()
            for _ in range(calls):
                result = side()
            wait(result)
            times.append((time.perf_counter() - start) / calls)
        return times

    if worker.rehearsing():  # Its times mean nothing, and the interpreter is slow.
        calls = rounds = 1
    else:
        one_round()
    with alone(limit * (3 if worker.rehearsing() else 1)):
        times_by_round = [one_round() for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*times_by_round, strict=True)]


def require_close(what: str, ours: float, peer: float, tolerance: float) -> None:
    """Raises AssertionError if two numbers differ, so that no speed is reported for a wrong result."""
    if not abs(ours - peer) <= tolerance * abs(peer):
        raise AssertionError(f"{what} is {ours}, but the peer's is {peer}")


def require_near(what: str, ours: Any, peer: Any) -> None:
    """Raises AssertionError if two arrays differ by more than bfloat16's rounding explains."""
    if not (error := worst_error(*([np.asarray(x, np.float32)] for x in (ours, peer)))) < TOLERANCE:
        raise AssertionError(f"{what} differs from the peer's by {error}")


def random_arrays(*shapes: tuple[int, ...]) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(len(shapes)), len(shapes))
    return [jax.random.normal(key, shape, "bfloat16") for key, shape in zip(keys, shapes, strict=True)]


def mock_run(preset: str, **settings: Any) -> tuple[Config, dict[str, np.ndarray]]:
    """A config with a constant learning rate, and one batch of random tokens."""
    base = {
        "data": {"paths": "mock", "tokenizer": "bytes"},
        "optimizer": {"warmup_steps": 0, "schedule": "constant", "lr": 1e-4},
    }
    config = Config.load(preset, base).override(settings)
    datasets = Datasets(sample_builder(config), Tokenizer(), config.train.batch_size)
    batch = datasets.batch(range(config.train.batch_size))
    return config, validate_and_fill_batch(batch, config, None)
