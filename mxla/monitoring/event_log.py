"""`events.jsonl`: what has happened to a run, over all its starts."""

import json
import logging
import time
from pathlib import Path
from typing import Any

from mxla.config import Config
from mxla.monitoring.metrics import plain_row, read_metrics

_log = logging.getLogger(__name__)
SAVED = "saved step"  # Starts the text of each event that tells of a checkpoint.
_ROUTINE = ("start", "start-up", "stop", "finish", "profile", "overflow")


class EventLog:
    """Logs each event and, given a run folder, keeps it."""

    def __init__(self, run: Path | None) -> None:
        self._run = run

    def note(self, kind: str, step: int, text: str, **facts: Any) -> None:
        _log.log(logging.INFO if kind in _ROUTINE else logging.WARNING, "%s", text)
        self.keep(kind, step, text, **facts)

    def keep(self, kind: str, step: int, text: str, **facts: Any) -> None:
        if self._run:
            with (self._run / "events.jsonl").open("ab+") as file:
                file.seek(max(file.tell() - 1, 0))
                cut_short = file.read() not in (b"", b"\n")
                event = plain_row({"time": time.time(), "kind": kind, "step": step, "text": text, **facts})
                file.write(b"\n" * cut_short + json.dumps(event).encode() + b"\n")


def read_events(run: Path) -> list[dict[str, Any]]:
    """Without those that a kill or a full disk has cut short."""
    events, path = [], run / "events.jsonl"
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            events.append(json.loads(line))
        except ValueError:
            continue
    return events


def ended_before_saving(run: Path) -> bool:
    """Whether the events show that the latest start was of a new run, and that it saved nothing."""
    events = read_events(run)
    while events:
        event = events.pop()
        if event["text"].startswith(SAVED):
            return False
        if event["kind"] == "start":
            return not (event["resumed"] if "resumed" in event else _may_have_saved(run, event["step"], events))
    return False


def _may_have_saved(run: Path, start: int, earlier: list[dict[str, Any]]) -> bool:
    """Judges a start by the first release, whose events tell neither of a resume nor of a save at an interval."""
    if not (run / "config.yaml").is_file():
        return True
    config = Config.load(run / "config.yaml")
    has_advanced = any(x["text"].startswith(SAVED) or (x["kind"] == "start" and x["step"] < start) for x in earlier)
    if start > 0 and (has_advanced or config.checkpoint.take_over == "weights"):  # It was a resume.
        return True
    last = max((row["step"] for row in read_metrics(run / "metrics.jsonl")), default=start)
    intervals = config.checkpoint.every, config.checkpoint.keep_every, config.train.stop_every, config.train.steps
    return any(last // every > start // every for every in intervals if every)
