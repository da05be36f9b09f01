"""Writes and reads a run's `events.jsonl`: its starts, checkpoints, warnings and failures, over all restarts.

A *run* is one training in one folder. It may take several *jobs*, each of which logs a "start" event. `mxla report`
reads the events, and so does a restart that finds no checkpoint.
"""

import json
import logging
import time
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from mxla.config import Config
from mxla.monitoring.metrics import json_row, read_metrics

# The text of every event that reports a checkpoint starts with this. Existing logs are read by it, so it must stay.
SAVED = "saved step"
# Other kinds are logged as warnings.
_INFO_KINDS = ("start", "start-up", "stage", "stage end", "stop", "finish", "profile", "overflow")
_log = logging.getLogger(__name__)


class Event(TypedDict):
    """One line of `events.jsonl`. The keys that are not required belong to one kind of event each."""

    time: float  # In seconds since the Unix epoch.
    kind: str  # What has happened, such as "start", "save", "spike", "stop" or "fault".
    step: int
    text: str  # The message for a person to read.
    # "start": a job has begun to train the run.
    resumed: NotRequired[bool]  # Whether it began from the run's own checkpoint. mxla 0.1 did not record this.
    devices: NotRequired[str]  # The devices and their parallel layout, in words.
    gpu: NotRequired[bool]
    microbatch_tokens: NotRequired[int]  # On one device.
    bubble: NotRequired[float]  # The fraction of a step in which the pipeline idles.
    kernels: NotRequired[dict[str, dict[str, Any]]]  # Each operation's `backend`, `reason` and `slow` flag.
    # "start-up": the first step has ended.
    phases: NotRequired[dict[str, float]]  # The seconds of each phase until then.
    # "profile": a trace was taken.
    ranks: NotRequired[list[dict[str, float]]]  # For each rank, the seconds of each activity.
    # "straggler": the others wait for one rank.
    rank: NotRequired[int]
    cause: NotRequired[str]  # "data", "host" or "device".


class EventLog:
    """Appends events to `events.jsonl` in the run folder `run`. If `run` is None, no file is written."""

    def __init__(self, run: Path | None) -> None:
        self._run = run

    def log(self, kind: str, step: int, text: str, **facts: Any) -> None:
        """Prints an event's text through the logger, and appends it to the file. `facts` are `Event` keys."""
        _log.log(logging.INFO if kind in _INFO_KINDS else logging.WARNING, "%s", text)
        self.append(kind, step, text, **facts)

    def append(self, kind: str, step: int, text: str, **facts: Any) -> None:
        """Appends an event to the file, without printing it."""
        if not self._run:
            return
        with (self._run / "events.jsonl").open("ab+") as file:
            # `checkpoint/run_folder.py` recognizes the file by these four keys, in this order.
            event = json_row({"time": time.time(), "kind": kind, "step": step, "text": text, **facts})
            line = json.dumps(event).encode() + b"\n"
            file.seek(max(file.tell() - 1, 0))
            last_byte = file.read()
            if last_byte not in (b"", b"\n"):  # An earlier write was cut short.
                line = b"\n" + line
            file.write(line)


def read_events(run: Path) -> list[Event]:
    """Returns a run folder's events, oldest first. Lines that a kill or a full disk has cut short are skipped."""
    path = run / "events.jsonl"
    if not path.exists():
        return []
    events = []
    for line in path.read_bytes().splitlines():
        try:
            events.append(json.loads(line))
        except ValueError:
            continue
    return events


def ended_before_saving(run: Path) -> bool:
    """Returns whether the events show that the latest job began without a checkpoint to resume from, and saved none.

    Such a run may begin again from the start, since no checkpoint of it can have been lost.
    """
    events = read_events(run)
    while events:
        event = events.pop()
        if event["text"].startswith(SAVED):
            return False
        if event["kind"] == "start":
            if "resumed" in event:
                return not event["resumed"]
            return not _may_have_saved(run, event["step"], events)
    return False


def _may_have_saved(run: Path, start_step: int, earlier_events: list[Event]) -> bool:
    """Infers from the settings and metrics whether a start at `start_step` may have had a checkpoint.

    This is for runs of mxla's first release, whose events record neither a resume nor a periodic save.
    """
    if not (run / "config.yaml").is_file():
        return True
    config = Config.load(run / "config.yaml")
    had_advanced = any(
        event["text"].startswith(SAVED) or (event["kind"] == "start" and event["step"] < start_step)
        for event in earlier_events
    )
    # Unless `take_over` is "weights", a new run inherits the step of the checkpoint that it starts from.
    was_resume = start_step > 0 and (had_advanced or config.checkpoint.take_over == "weights")
    if was_resume:
        return True
    last_step = max((row["step"] for row in read_metrics(run / "metrics.jsonl")), default=start_step)
    intervals = (config.checkpoint.every, config.checkpoint.keep_every, config.train.stop_every, config.train.steps)
    ended_a_phase = any(start_step < edge <= last_step for edge in config.data.phases)
    return ended_a_phase or any(last_step // interval > start_step // interval for interval in intervals if interval)
