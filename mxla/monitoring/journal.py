"""`events.jsonl`: what has happened to a run, over all its starts."""

import json
import logging
import time
from pathlib import Path
from typing import Any

from mxla.monitoring.metrics import plain_row

_log = logging.getLogger(__name__)
SAVED = "saved step"  # Starts the text of each event that tells of a checkpoint.
_ROUTINE = ("start", "start-up", "stop", "finish", "profile", "overflow")


class Journal:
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
    for event in reversed(read_events(run)):
        if event["text"].startswith(SAVED):
            return False
        if event["kind"] == "start":
            return not event.get("resumed", event["step"] > 0)
    return False
