"""The end of a call, on one screen."""

import collections
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu.jobs import BROKEN, NOT_REACHED, SKIPPED, Job, Results
from benchmarks.gpu.machine import Machine

LINES = 48
COLUMNS = 120
_MOST_BROKEN = 12
_MOST_REASONS = 4


def summary(
    command: str, here: Machine, jobs: Sequence[Job], results: Results, figures: Sequence[str], out: Path
) -> str:
    """What is broken comes before the figures, which give way if the screen is full."""
    versions = ", ".join(
        f"{name} {here.versions[name]}" for name in ("jax", "torch", "driver") if name in here.versions
    )
    where = f"on {here.kind}" if here.gpu else "REHEARSED on a CPU at toy sizes, so its figures mean nothing"
    head = [f"gpu-{command} {where} ({versions})"]
    for part in dict.fromkeys(job.part for job in jobs):
        counts = collections.Counter(results[job.name].status for job in jobs if job.part == part)
        head.append(f"  {part:11}{', '.join(f'{count} {status}' for status, count in counts.items())}")

    def named(*statuses: str) -> list[str]:
        return [job.name for job in jobs if results[job.name].status in statuses]

    broken = [f"{results[name].status.upper()} {name}: {results[name].detail}" for name in named(*BROKEN)]
    head += _at_most(broken, _MOST_BROKEN)
    reasons = collections.defaultdict(list)
    for name in named(SKIPPED):
        reasons[results[name].detail].append(name)
    head += _at_most([f"skipped, since {why}: {_some(names)}" for why, names in reasons.items()], _MOST_REASONS)
    tail = []
    if unreached := named(NOT_REACHED):
        head.append(f"NOT REACHED before the call ended: {_some(unreached)}")
        tail.append("The same command, without AGAIN, goes on from here.")
    if results.outdated:
        tail.append("Earlier results for other code, versions or another device were not used.")
    tail.append(f"All rows are in {command}.jsonl and each job's output is in {command}.log, in {out}")
    lines = [*head, *_at_most(figures, LINES - len(head) - len(tail)), *tail]
    return "".join(f"{line if len(line) <= COLUMNS else line[: COLUMNS - 3] + '...'}\n" for line in lines)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 2 else f"{len(names)} jobs, from {names[0]} on"


def _at_most(lines: Sequence[str], count: int) -> list[str]:
    return list(lines) if len(lines) <= count else [*lines[: count - 1], f"... and {len(lines) - count + 1} more"]
