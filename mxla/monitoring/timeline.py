"""Reads a JAX profile as spans of time, sums them up by activity, and writes one timeline for several ranks.

`monitoring/profile.py` calls it after the profiled steps. In a JAX profile, a *plane* is a device or the host, and each
of its *lines* is a stream or a thread. An *annotation* is a named range of host time, like an NVTX range. mxla's
own have the prefix `ANNOTATION`, and are `WINDOW` and the phases of `cluster/timers.py`.
"""

import gzip
import json
import re
import statistics
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mxla.cluster.timers import ANNOTATION

WINDOW = "profile"  # The name of the annotation around the profiled steps. All ranks enter it together.
# The names of collectives, as NCCL's or RCCL's kernels, as HLO operations and as JAX primitives.
_COMMUNICATION = re.compile(
    r"nccl|rccl|all.?(reduce|gather|to.?all)|reduce.?scatter|collective.?permute|^(psum|pmax|ppermute)", re.IGNORECASE
)
# Control flow is skipped: its span only encloses those of other operations.
_CONTROL_FLOW = re.compile(r"(while|cond|conditional|call|closed_call)([._]|$)")


class TraceSpan(NamedTuple):
    """An interval in which a device runs an operation, or the host is inside one of mxla's annotations."""

    kind: str  # "compute", "communication" or "host".
    name: str
    device: str
    stream: str
    start: float  # In microseconds from the start of the profiled window.
    stop: float


def read_spans(planes: Iterable[Any]) -> list[TraceSpan]:
    """Returns the spans in the planes of a `jax.profiler.ProfileData`, clipped to the annotation `WINDOW`."""
    planes = list(planes)
    has_gpus = any(plane.name.startswith("/device:GPU") for plane in planes)
    spans = []
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # jaxlib's own types raise these.
        for plane in planes:
            for line in plane.lines:
                for event in line.events:
                    if span := _span_of(event, plane.name, line.name, has_gpus=has_gpus):
                        spans.append(span)

    window = next(span for span in spans if span.kind == "host" and span.name == WINDOW)
    clipped = []
    for span in spans:
        if span.stop > window.start and span.start < window.stop:
            start = max(span.start, window.start) - window.start
            stop = min(span.stop, window.stop) - window.start
            clipped.append(span._replace(start=start, stop=stop))
    return clipped


def _span_of(event: Any, plane: str, line: str, *, has_gpus: bool) -> TraceSpan | None:
    """Converts a profiler event to a span on the profiler's clock, or returns None if it is of no interest.

    A GPU has a plane of its own, with a line for each stream. A CPU's operations lie on the host's threads.
    """
    name = event.name
    start = event.start_ns / 1e3
    stop = (event.start_ns + event.duration_ns) / 1e3
    if name.startswith(ANNOTATION):
        return TraceSpan("host", name.removeprefix(ANNOTATION), "host", "main", start, stop)
    if plane.startswith("/device:") and line.startswith("Stream"):
        device = plane.removeprefix("/device:")
    else:
        stats = dict(event.stats)
        if has_gpus or "hlo_op" not in stats or "device_ordinal" not in stats:
            return None
        device = f"CPU:{stats['device_ordinal']}"
    if _CONTROL_FLOW.match(name):
        return None
    kind = "communication" if _COMMUNICATION.search(name) else "compute"
    return TraceSpan(kind, name, device, line, start, stop)


def _covered_seconds(spans: Iterable[TraceSpan]) -> float:
    """Returns the length of the union of the spans, so that time in which several overlap counts once."""
    microseconds = 0.0
    covered_until = 0.0
    for start, stop in sorted((span.start, span.stop) for span in spans):
        microseconds += max(stop - max(start, covered_until), 0)
        covered_until = max(covered_until, stop)
    return microseconds / 1e6


def summary(spans: Sequence[TraceSpan]) -> dict[str, float]:
    """Splits one rank's window into seconds of compute, exposed communication, data wait and idle.

    Each moment counts for the first of those four that applies, so communication under compute counts as compute.
    The seconds are means over that rank's devices.
    The result is stored in the run's "profile" event, in which `advice.py` looks up "exposed communication".
    """
    # The annotation `data` covers the time in which the host waits for a batch.
    data_waits = [span for span in spans if span.kind == "host" and span.name == "data"]
    total = _covered_seconds(spans)  # The window's length, since its own annotation is one of the spans.

    def seconds_on(device: str) -> dict[str, float]:
        device_spans = [span for span in spans if span.device == device]
        compute = _covered_seconds(span for span in device_spans if span.kind == "compute")
        busy = _covered_seconds(device_spans)
        busy_or_waiting = _covered_seconds(device_spans + data_waits)
        return {
            "compute": compute,
            "exposed communication": busy - compute,
            "data wait": busy_or_waiting - busy,
            "idle": total - busy_or_waiting,
        }

    devices = {span.device for span in spans if span.kind != "host"} or {""}  # With no operations, one idle device.
    by_device = [seconds_on(device) for device in devices]
    return {activity: statistics.fmean(seconds[activity] for seconds in by_device) for activity in by_device[0]}


def write_timeline(path: Path, ranks: Mapping[int, Iterable[TraceSpan]]) -> None:
    """Writes each rank's spans as a gzipped Chrome trace, which Perfetto opens.

    A rank appears as a process, and each of its streams as a thread.
    """
    # In Chrome's format, the phase "X" is an event with a duration, and "M" is metadata.
    events: list[dict[str, Any]] = []
    for rank, spans in ranks.items():
        pid = rank + 1
        thread_ids: dict[str, int] = {}
        for span in spans:
            tid = thread_ids.setdefault(f"{span.device} {span.stream}", len(thread_ids) + 1)
            timing = {"ts": span.start, "dur": span.stop - span.start}
            events.append({"ph": "X", "cat": span.kind, "name": span.name, "pid": pid, "tid": tid, **timing})
        events.append({"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": f"rank {rank}"}})
        for stream, tid in thread_ids.items():
            events.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": stream}})
    with gzip.open(path, "wt") as file:
        json.dump({"traceEvents": events}, file)
