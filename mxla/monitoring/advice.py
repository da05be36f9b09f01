"""Reads a run's metrics and events, and suggests what to change if the run is slower than it could be.

The report of a run (`mxla report`) shows the advice. A *row* is one line of the run's metrics.jsonl, and an *event* is
one line of its events.jsonl, such as a start, a profile or a slow rank. `Event` lists the keys of each kind. The
thresholds at which advice is given are rules of thumb.
"""

import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mxla.monitoring.event_log import Event

type _Rows = Sequence[Mapping[str, Any]]  # Rows of metrics.jsonl, or other tables of numbers by name.

# The fields of metrics.jsonl into which a step's time is split, with their labels in the report. They must match
# `_TIME_FIELDS` in training/callbacks/metrics.py, which writes them: a field that is not found counts as 0.
CAUSES = {
    "device_seconds": "devices",
    "data_wait_seconds": "waiting for data",
    "rollout_seconds": "rollouts and rewards",
    "host_seconds": "host",
    "sync_seconds": "waiting for other ranks",
    "eval_seconds": "evaluation",
    "save_seconds": "checkpoints",
}
# By its label, what to do if one of those causes takes more than a tenth of the time.
_REMEDIES = {
    "waiting for data": "The loader is slow: put the token files on a local or faster disk.",
    "evaluation": "Raise eval.every, or lower eval.batches.",
    "checkpoints": "Raise checkpoint.every, or save to a faster disk.",
}
_SMALL_MICROBATCH_TOKENS = 4096  # Below this, an H100's matmuls lose much of their speed.


def mean(rows: _Rows, name: str) -> float | None:
    """Returns the mean of the field `name` over the rows that have a value for it, or None if none has."""
    values = [row[name] for row in rows if row.get(name) is not None]
    return statistics.fmean(values) if values else None


def seconds_by_cause(rows: _Rows) -> dict[str, float]:
    """Returns the mean seconds of a step that go to each of `CAUSES`, by its label.

    A row is weighted by the steps since the row before it. The first row gets the weight of the second.
    """
    if not rows:
        return {label: 0 for name, label in CAUSES.items() if name != "rollout_seconds"}
    weights = [row["step"] - previous["step"] for previous, row in itertools.pairwise(rows)]
    weights.insert(0, weights[0] if weights else 1)
    causes = {name: label for name, label in CAUSES.items() if name != "rollout_seconds" or name in rows[-1]}
    return {label: statistics.fmean([row.get(name) or 0 for row in rows], weights) for name, label in causes.items()}


def advice(rows: _Rows, events: Sequence[Event]) -> Iterator[str]:
    """Yields a message for each cause of low speed that shows in recent `rows` and the `events` of the latest start."""
    facts: dict[str, Any] = {}  # The keys of the "start" event and of the latest "profile" event, together.
    for event in events:
        if event["kind"] in ("start", "profile"):
            facts.update(event)

    # For each operation, such as attention: the backend that was chosen, why, and whether it is a slow one.
    for operation, kernel in facts.get("kernels", {}).items():
        if kernel["slow"]:
            yield f"The {operation} kernel is {kernel['backend']}, a fallback ({kernel['reason']})."

    if facts.get("gpu") and (tokens := facts["microbatch_tokens"]) < _SMALL_MICROBATCH_TOKENS:
        yield (
            f"A microbatch has only {tokens:,} tokens on a device, too few to fill it. Raise train.micro_batch_size, "
            "with train.recompute if memory is short."
        )

    trained_fraction = mean(rows, "live_fraction")  # The fraction of a batch's tokens that are not wasted.
    if trained_fraction is not None and trained_fraction < 0.8 and "reward" not in rows[-1]:
        yield (
            f"Only {trained_fraction:.0%} of the tokens are trained on. If the rest is padding, try a shorter "
            "train.seq_len or, for a decoder's text, data.packing."
        )

    bubble = facts.get("bubble", 0)
    if bubble > 0.1:
        yield (
            f"The pipeline idles for {bubble:.0%} of a step. Give it more microbatches, or try "
            "parallel.pipeline_chunks or parallel.pipeline_schedule=zero_bubble."
        )

    seconds = seconds_by_cause(rows)
    total_seconds = sum(seconds.values()) or 1
    for label, remedy in _REMEDIES.items():
        share = seconds[label] / total_seconds
        if share > 0.1:
            yield f"{share:.0%} of the time goes on {label}. {remedy}"

    if profiles := facts.get("ranks"):  # For each rank, the seconds by activity from `timeline.summary`.
        exposed = statistics.fmean(profile["exposed communication"] / sum(profile.values()) for profile in profiles)
        if exposed > 0.2:
            yield (
                f"In the profile, {exposed:.0%} of the time is communication with no compute beside it. Use larger "
                "microbatches or less tensor parallelism, and check the network with mxla doctor --cluster."
            )

    stragglers = [f"At step {event['step']}, {event['text']}." for event in events if event["kind"] == "straggler"]
    yield from dict.fromkeys(stragglers)  # Without repeats.
