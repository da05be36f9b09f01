"""One call of `check` or `tune`: which jobs are left to run, the run, and the summary."""

import argparse
import datetime
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock

from benchmarks.gpu import check, machine, tests_job, tune, worker
from benchmarks.gpu.driver import Driver
from benchmarks.gpu.jobs import BROKEN, NOT_REACHED, PASSED, SKIPPED, Job, Results, matches
from benchmarks.gpu.machine import Machine
from benchmarks.gpu.summary import summary
from mxla.cluster.caches import cache_folder
from mxla.cluster.signals import stop_requests
from mxla.errors import InputError

_BUDGET = 570  # Seconds, which leaves some of ten minutes for the summary.
_INCOMPLETE = 3


def run(arguments: argparse.Namespace, began: float) -> int:
    """Returns 1 if a job failed or timed out, 2 for a mistake, 3 if jobs were not reached, and else 0."""
    out = arguments.out.expanduser()
    try:
        out.mkdir(parents=True, exist_ok=True)
        # The lock lies elsewhere, so that the folder holds only results.
        with filelock.FileLock(Path(tempfile.gettempdir(), f"mxla-gpu-{out.stat().st_ino}.lock"), timeout=0):
            return _run(arguments, out, began)
    except KeyboardInterrupt:  # Before any job has started, or a second one.
        return 128 + signal.SIGINT
    except filelock.Timeout:
        print(f"error: another call is writing to {out}", file=sys.stderr)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
    return 2


def _run(arguments: argparse.Namespace, out: Path, began: float) -> int:
    command = arguments.command
    patterns = [x.rstrip("/") for x in arguments.only.replace(",", " ").split()]
    environment = os.environ | machine.first_gpu()
    with ThreadPoolExecutor(1) as pool:
        others_only = patterns and all(
            x.partition("/")[0] in ("kernels", "train", "steps", "benchmarks") for x in patterns
        )
        tests = pool.submit(list if command == "tune" or others_only else lambda: tests_job.collect(environment))
        here = machine.probe(environment)
    jobs = _chosen(check.jobs(here, tests.result()) if command == "check" else tune.jobs(here), patterns)
    results = _open_results(out / f"{command}.jsonl", arguments.earlier, here, command)
    left = _left_to_run(jobs, results, here, again=arguments.again)
    print(f"{here.kind}: {len(left)} of {len(jobs)} jobs to run", flush=True)
    budget = arguments.budget or (_BUDGET if here.gpu else math.inf)
    with (
        tempfile.TemporaryDirectory() as cache,
        (out / f"{command}.log").open("ab") as log,
        stop_requests(signal.SIGTERM, signal.SIGINT) as requests,
    ):
        # What XLA has autotuned beside other jobs must reach neither real runs nor the sweep's candidates.
        environment.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_folder(f"gpu-{command}")))
        environment["JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES"] = "none"
        environment["MXLA_CACHE_DIR"] = cache  # A job that is cut off must not count against a kernel in real runs.
        if not here.gpu:
            environment |= {worker.REHEARSAL: "1", "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
        driver = Driver(left, results, log, slots=machine.slots(), gib=here.free_gib, environment=environment)
        driver.run(budget - (time.time() - began), requests)
    figures = (
        check.figures(jobs, results, real=here.gpu) if command == "check" else tune.write_table(results, here, out)
    )
    text = summary(command, here, jobs, results, figures, out)
    (out / f"{command}.txt").write_text(text)
    print(f"\n{text}", end="")
    statuses = {results[job.name].status for job in jobs}
    return 1 if statuses & set(BROKEN) else _INCOMPLETE if NOT_REACHED in statuses else 0


def _chosen(jobs: Sequence[Job], patterns: Sequence[str]) -> list[Job]:
    for pattern in patterns:
        if not any(matches(job.name, [pattern]) for job in jobs):
            names = ", ".join(job.name for job in jobs if job.part != "tests" and "=" not in job.name)
            raise InputError(f"No job matches {pattern!r}. Name a part, a job or a glob. The jobs are: {names}.")
    return [job for job in jobs if not patterns or matches(job.name, patterns)]


def _open_results(path: Path, earlier: Path | None, here: Machine, command: str) -> Results:
    results = Results(path, here.setup(command))
    carried = []
    if earlier:
        source = earlier.expanduser()
        source = source / path.name if source.is_dir() else source
        if not source.is_file():
            raise InputError(f"There are no results to go on from at {source}.")
    if path.exists():
        results.read(path)
    if earlier and not (path.exists() and source.samefile(path)):
        own = {name for name, result in results.items() if result.status != NOT_REACHED}
        other = Results(source, here.setup(command))
        carried = [event for event in other.read(source) if event["job"] not in own]
        results.outdated |= other.outdated
    results.begin(time=datetime.datetime.now().astimezone().isoformat(timespec="seconds"), rehearsal=not here.gpu)
    for event in carried:
        results.write(event)
    return results


def _left_to_run(jobs: Sequence[Job], results: Results, here: Machine, *, again: bool) -> list[Job]:
    """Records the jobs that cannot run here. A result stands, also a broken one: a hang is paid for once."""
    left = []
    for job in jobs:
        if not again and results[job.name].status in (PASSED, *BROKEN):
            continue
        reason = here.skip_reason(job)
        if reason or job.name in results:
            status = SKIPPED if reason else NOT_REACHED
            results.write({"event": "end", "job": job.name, "status": status, "detail": reason or "", "seconds": 0})
        if not reason:
            left.append(job)
    return left
