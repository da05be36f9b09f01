"""A job, and the file of its results."""

import dataclasses
import fnmatch
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from mxla.errors import InputError

PASSED = "passed"
FAILED = "failed"
TIMED_OUT = "timed out"
SKIPPED = "skipped"
NOT_REACHED = "not reached"
BROKEN = (FAILED, TIMED_OUT)


@dataclasses.dataclass(frozen=True)
class Job:
    """One process. Its function yields rows, and fails by raising."""

    name: str  # The part, a slash, and the case.
    function: str  # As `module:function`.
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    seconds: float = 120  # Its limit, without the time that it waits for others.
    gib: float = 2  # Of the GPU's memory, at its start.
    peak_gib: float = 0  # The most that it will `reserve`.
    gpu: Literal["any", "real", "ampere", "fp8", "hopper"] = "any"  # A CPU rehearses all but `real`.
    benchmark: bool = False  # It is there for its times, which a busy GPU would falsify.
    modules: tuple[str, ...] = ()  # That it needs besides mxla's own.
    needs: tuple[str, ...] = ()  # Patterns of the jobs that must end first, and not be broken.
    fallback: Mapping[str, Any] | None = None  # Arguments with which it runs all the same, if one has not passed.
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def part(self) -> str:
        return self.name.partition("/")[0]

    @property
    def most_gib(self) -> float:
        return max(self.gib, self.peak_gib)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern is a name, a glob, or all before one of a name's slashes."""
    return any(f"{name}/".startswith(f"{x}/") or fnmatch.fnmatchcase(name, x) for x in patterns)


@dataclasses.dataclass
class Result:
    status: str = NOT_REACHED
    detail: str = ""
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)


class Results(dict[str, Result]):
    """Each job's latest result, over all calls with the same `setup`. Every event goes to the file at once."""

    def __init__(self, path: Path, setup: Mapping[str, Any]) -> None:
        super().__init__()
        self._path = path
        self._setup = setup
        self.outdated = False  # Whether results of another setup were left aside.

    def __missing__(self, name: str) -> Result:
        return Result()

    def read(self, path: Path) -> list[dict[str, Any]]:
        """Takes in an earlier file, and returns its events that count."""
        events = []
        counts = False
        *lines, _ = path.read_text("utf-8-sig", errors="replace").split(
            "\n"
        )  # A killed call may have left half a line.
        for number, line in enumerate(lines, 1):
            try:
                event = json.loads(line) if line.strip() else {"event": "blank"}
                counts = event["setup"] == self._setup if event["event"] == "call" else counts
                if counts and "job" in event:
                    self._apply(event)
                    events.append(event)
            except (ValueError, LookupError, TypeError):
                raise InputError(f"Line {number} of {path} is no result of this command: use another folder.") from None
            self.outdated |= not counts and "job" in event
        return events

    def begin(self, **facts: Any) -> None:
        if self._path.exists():
            text = self._path.read_bytes()
            with self._path.open("r+b") as file:
                file.truncate(text.rfind(b"\n") + 1)
        self.write({"event": "call", "setup": self._setup, **facts})

    def write(self, event: dict[str, Any]) -> None:
        if "job" in event:
            self._apply(event)
        with self._path.open("a") as file:
            file.write(json.dumps(event, default=float) + "\n")

    def _apply(self, event: dict[str, Any]) -> None:
        name = event["job"]
        if event["event"] == "start":
            self[name] = Result()
        elif event["event"] == "row":
            self[name].rows.append(event["row"])
        else:
            rows = self[name].rows if event["seconds"] else []
            self[name] = Result(event["status"], event["detail"], rows)
