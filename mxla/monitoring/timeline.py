"""From a process's profile to spans of time, their summary, and one timeline for all ranks."""

import gzip
import json
import re
import statistics
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mxla.cluster.timers import ANNOTATION

WINDOW = "profile"  # The annotation that spans the chosen steps. All ranks enter it together.
_COMMUNICATION = re.compile(
    r"nccl|rccl|all.?(reduce|gather|to.?all)|reduce.?scatter|collective.?permute|^(psum|pmax|ppermute)", re.IGNORECASE
)
_CONTAINER = re.compile(r"(while|cond|conditional|call|closed_call)([._]|$)")


class Span(NamedTuple):
    kind: str  # `compute`, `communication` or `host`.
    name: str
    device: str
    stream: str
    start: float  # In microseconds from the window's start.
    stop: float


def read_spans(planes: Iterable[Any]) -> list[Span]:
    """A GPU has a plane with a line for each stream. A CPU's operations lie on the host's threads."""

    def found() -> Iterator[Span]:
        for plane in planes:
            for line in plane.lines:
                for event in line.events:
                    name, times = event.name, (event.start_ns / 1e3, (event.start_ns + event.duration_ns) / 1e3)
                    if name.startswith(ANNOTATION):
                        yield Span("host", name.removeprefix(ANNOTATION), "host", "main", *times)
                        continue
                    if plane.name.startswith("/device:") and line.name.startswith("Stream"):
                        device = plane.name.removeprefix("/device:")
                    elif "hlo_op" in (facts := dict(event.stats)) and "device_ordinal" in facts and not on_gpus:
                        device = f"CPU:{facts['device_ordinal']}"
                    else:
                        continue
                    if not _CONTAINER.match(name):
                        kind = "communication" if _COMMUNICATION.search(name) else "compute"
                        yield Span(kind, name, device, line.name, *times)

    planes = list(planes)
    on_gpus = any(plane.name.startswith("/device:GPU") for plane in planes)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Of jaxlib's own types.
        spans = list(found())
    window = next(span for span in spans if (span.kind, span.name) == ("host", WINDOW))
    return [
        span._replace(
            start=max(span.start, window.start) - window.start, stop=min(span.stop, window.stop) - window.start
        )
        for span in spans
        if span.stop > window.start and span.start < window.stop
    ]


def _covered(spans: Iterable[Span]) -> float:
    total = reached = 0.0
    for start, stop in sorted((span.start, span.stop) for span in spans):
        total, reached = total + max(stop - max(start, reached), 0), max(reached, stop)
    return total / 1e6


def summary(spans: Sequence[Span]) -> dict[str, float]:
    """The mean device's seconds. Each moment counts for the first of the four that holds."""
    waits, whole = [span for span in spans if (span.kind, span.name) == ("host", "data")], _covered(spans)

    def of(device: str) -> dict[str, float]:
        own = [span for span in spans if span.device == device]
        compute, busy, known = map(_covered, ([x for x in own if x.kind == "compute"], own, own + waits))
        return {
            "compute": compute,
            "exposed communication": busy - compute,
            "data wait": known - busy,
            "idle": whole - known,
        }

    devices = [of(device) for device in {span.device for span in spans if span.kind != "host"} or [""]]
    return {name: statistics.fmean(own[name] for own in devices) for name in devices[0]}


def write_timeline(path: Path, ranks: Mapping[int, Iterable[Span]]) -> None:
    """In Chrome's trace format, which Perfetto opens: a process for each rank, and a thread for each stream."""
    events: list[dict[str, Any]] = []
    for rank, spans in ranks.items():
        streams: dict[str, int] = {}
        for kind, name, device, stream, start, stop in spans:
            thread = streams.setdefault(f"{device} {stream}", len(streams) + 1)
            events.append(
                {"ph": "X", "cat": kind, "name": name, "pid": rank + 1, "tid": thread, "ts": start, "dur": stop - start}
            )
        named = [("process_name", 0, f"rank {rank}"), *(("thread_name", n, name) for name, n in streams.items())]
        events += [
            {"ph": "M", "name": what, "pid": rank + 1, "tid": n, "args": {"name": name}} for what, n, name in named
        ]
    with gzip.open(path, "wt") as file:
        json.dump({"traceEvents": events}, file)
