"""Keeps a kernel that hangs or crashes in its trial from bringing down more than one start of a job.

Before a job uses a kernel, `choice.py` gives it a trial: it compiles it, runs it on random inputs and compares the
result with a reference. On a GPU that happens inside this module's `trial`. The watchdog ends a process that misses a
deadline.

Neither fault can be undone within a process: a hung kernel keeps the GPU, and an illegal address fails every later
call. So a trial keeps a small JSON file, its note, on the disk while it runs. A note that is still there tells the next
start of the job that this kernel brought down the previous one. A *launch* is one call of a program on the GPU.
"""

import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import jax
import numpy as np
from filelock import FileLock

import mxla
from mxla.cluster.caches import cache_folder
from mxla.cluster.devices import installed
from mxla.cluster.distributed import process_watchdog
from mxla.cluster.environment import query_gpus
from mxla.cluster.watchdog import Watchdog
from mxla.errors import JobError

LAUNCH_SECONDS = 30  # The deadline for one call of a compiled program on the GPU, or for a timed round of short ones.
COMPILE_SECONDS = 600
# A kernel is ruled out once this many processes have died while compiling it. One is not enough: compiling takes long,
# so the cluster's scheduler may have killed the job for another reason.
_COMPILER_DEATHS = 2
# The errors after which CUDA refuses all work of the process.
_FATAL = re.compile(r"illegal[ _]|misaligned[ _]address|invalid_pc|stack_error|launch[ _](fail|time)", re.IGNORECASE)

_current: contextvars.ContextVar["_Trial | None"] = contextvars.ContextVar("trial", default=None)


class RuledOutError(RuntimeError):
    """The kernel is not tried, because it hung or crashed a previous start of the job."""


@functools.cache
def software() -> dict[str, str]:
    """Returns the versions that a trial's result depends on, besides the GPU and the shape.

    mxla's version includes a hash of this folder, so that any edit of a kernel leads to a new trial.
    """
    files = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".json"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]
    versions = {"mxla": f"{mxla.__version__}+{digest}", "jax": jax.__version__}
    versions["driver"] = next((version for (version,) in query_gpus("driver_version")), "")
    return versions | installed(r"nvidia-(cudnn|cuda-nvcc).*")


class _Note(TypedDict):
    """The content of a trial's note file."""

    kernel: str  # In the words of a message, such as "the pallas attention kernel".
    state: str  # What the trial was doing last: "compiling", "running" or "crashed".
    deaths: int  # Processes that have died in this trial, counting the writer in case it does.


@dataclasses.dataclass
class _Trial:
    """A trial in progress, and the note files that tell a later start how far it got."""

    what: str  # The kernel, in the words of a message.
    notes: list[Path]
    deaths: int  # Earlier processes that died while they compiled it.
    watchdog: Watchdog

    def note(self, state: str) -> None:
        """Records the trial's state: "compiling", "running" or "crashed". It counts this process as dead already."""
        text = json.dumps(_Note(kernel=self.what, state=state, deaths=self.deaths + 1))
        for path in self.notes:
            with contextlib.suppress(OSError):  # A home folder that is full or read-only must not stop the run.
                path.with_suffix(".tmp").write_text(text)
                path.with_suffix(".tmp").replace(path)


@contextlib.contextmanager
def trial(
    what: str, case: Mapping[str, Any], run_folder: Path | None = None, watchdog: Watchdog | None = None
) -> Iterator[None]:
    """Guards the trial of a kernel, such as `the pallas attention kernel`, on the GPU and shape in `case`.

    Raises RuledOutError if it hung or crashed a previous start, and JobError if it costs this process its GPU. Any
    other failure passes through, and is not remembered. The run folder gets a note too, since a restart may be on
    another machine. A hang also ends the job's other processes, whether or not the caller passes the job's watchdog.
    """
    key = hashlib.sha256(json.dumps([what, case, software()], sort_keys=True).encode()).hexdigest()[:16]
    folder = cache_folder("kernel-trials")
    notes = [run_folder / f"kernel-trial-{key}.json"] if run_folder else []
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            # Wait for any other process in the same trial, whose note would be mistaken for that of a dead one.
            stack.enter_context(FileLock(folder / f"{key}.lock", timeout=COMPILE_SECONDS))
            notes.append(folder / f"{key}.json")
        current = _Trial(what, notes, _earlier_deaths(notes), watchdog or process_watchdog())
        current.note("compiling")
        token = _current.set(current)
        stack.callback(_current.reset, token)
        try:
            with current.watchdog.deadline(f"the compiling of {what}", COMPILE_SECONDS, "a fixed limit"):
                yield
        except BaseException as failure:
            if isinstance(failure, Exception) and _has_lost_the_gpu(failure):
                current.note("crashed")
                raise JobError(
                    f"{what} has crashed, and this process has lost its GPU: {first_line(failure)} "
                    "Start again: the next start goes on without that kernel."
                ) from failure
            _remove(notes)
            raise
        _remove(notes)


@contextlib.contextmanager
def launching() -> Iterator[None]:
    """Gives the block's calls of compiled programs a deadline, past which the watchdog ends the process.

    Meanwhile the trial's note says "running". Outside a trial it does nothing.
    """
    if (current := _current.get()) is None:
        yield
        return
    current.note("running")
    remedy = "start again: the next start goes on without that kernel"
    with current.watchdog.deadline(current.what, LAUNCH_SECONDS, remedy), current.watchdog.timers("device"):
        yield
    current.note("compiling")  # This state covers all of a trial but its launches.


def first_line(failure: BaseException) -> str:
    """Returns the first line of an exception's message, or its repr if it has no message."""
    return (str(failure).strip() or repr(failure)).splitlines()[0]


def _earlier_deaths(notes: Sequence[Path]) -> int:
    """Returns how many processes died while compiling this kernel, or raises RuledOutError if that rules it out.

    A note that was left in any other state rules the kernel out at once.
    """
    stored: dict[Path, _Note] = {path: json.loads(path.read_text()) for path in notes if path.exists()}
    how = {"running": "hung or ended", "crashed": "crashed", "compiling": "could not be compiled by"}
    for note in stored.values():
        if note["state"] != "compiling" or note["deaths"] >= _COMPILER_DEATHS:
            raise RuledOutError(
                f"it {how[note['state']]} an earlier start. It is tried again with a new mxla, JAX or driver, "
                f"or if you delete {' and '.join(map(str, stored))}"
            )
    return max((note["deaths"] for note in stored.values()), default=0)


def _has_lost_the_gpu(failure: Exception) -> bool:
    """Whether CUDA will refuse all further work after this failure.

    A library may report a fatal error in its own words, so the device is also used once, to get CUDA's own error.
    """
    if _FATAL.search(str(failure)):
        return True
    try:
        with launching():
            np.asarray(jax.device_put(np.zeros(1, np.float32)) + 1)
    except Exception as again:
        return bool(_FATAL.search(str(again)))
    return False


def _remove(notes: Sequence[Path]) -> None:
    for path in notes:
        path.unlink(missing_ok=True)
