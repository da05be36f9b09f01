"""Writes and reads a run's `events.jsonl`: its starts, checkpoints, warnings and failures, over all restarts.

Each line is a JSON object with `time`, `kind`, `step` and `text`, and any further fields that its kind needs.
"""

import json
import logging
import time
from pathlib import Path
from typing import Any

from mxla.config import Config
from mxla.monitoring.metrics import json_row, read_metrics

SAVED = "saved step"  # The text of every event that reports a checkpoint starts with this.
_INFO_KINDS = ("start", "start-up", "stop", "finish", "profile", "overflow")  # Other kinds are logged as warnings.
_log = logging.getLogger(__name__)


class EventLog:
    """Appends events to `events.jsonl` in the run folder `run`. If `run` is None, no file is written."""

    def __init__(self, run: Path | None) -> None:
        self._run = run

    def log(self, kind: str, step: int, text: str, **facts: Any) -> None:
        """Prints an event's text through the logger, and appends the event to the file."""
        _log.log(logging.INFO if kind in _INFO_KINDS else logging.WARNING, "%s", text)
        self.append(kind, step, text, **facts)

    def append(self, kind: str, step: int, text: str, **facts: Any) -> None:
        """Appends an event to the file, without printing it."""
        if not self._run:
            return
        with (self._run / "events.jsonl").open("ab+") as file:
            event = json_row({"time": time.time(), "kind": kind, "step": step, "text": text, **facts})
            line = json.dumps(event).encode() + b"\n"
            file.seek(max(file.tell() - 1, 0))
            last_byte = file.read()
            if last_byte not in (b"", b"\n"):  # An earlier write was cut short.
                line = b"\n" + line
            file.write(line)


def read_events(run: Path) -> list[dict[str, Any]]:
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
    """Returns whether the events show that the latest start began a new run, and saved no checkpoint."""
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


def _may_have_saved(run: Path, start_step: int, earlier_events: list[dict[str, Any]]) -> bool:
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
    was_resume = start_step > 0 and (had_advanced or config.checkpoint.take_over == "weights")
    if was_resume:
        return True
    last_step = max((row["step"] for row in read_metrics(run / "metrics.jsonl")), default=start_step)
    intervals = (config.checkpoint.every, config.checkpoint.keep_every, config.train.stop_every, config.train.steps)
    return any(last_step // interval > start_step // interval for interval in intervals if interval)
