"""The `config.yaml` of a run folder, and who may write there."""

import contextlib
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from mxla.cluster.team import Team
from mxla.config import Config
from mxla.errors import InputError
from mxla.megatron.shards import require_outside

_HEADER = "# Written by mxla each time this run starts.\n"


def check_run_folder(folder: Path) -> None:
    """Refuses a folder in which a run would overwrite a file of the user's."""
    config = folder / "config.yaml"
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file: give --out a folder.")
    require_outside(folder)
    if (
        config.exists()
        and not (folder / "checkpoints").exists()
        and not config.read_bytes().startswith(_HEADER.encode())
    ):
        raise InputError(
            f"The run would overwrite {config}, which mxla did not write: rename it, or use another --out."
        )


def _lock(folder: Path) -> filelock.BaseFileLock:
    """One for the whole process. The system frees it when that ends, however it does."""
    return filelock.FileLock(folder.resolve() / ".lock", thread_local=False, is_singleton=True)


@contextlib.contextmanager
def holding(folder: Path, team: Team) -> Iterator[None]:
    """Keeps other jobs out. The first process holds the folder for all."""
    with contextlib.ExitStack() as stack:
        if team.rank == 0:
            try:
                stack.enter_context(_lock(folder).acquire(timeout=3))
            except filelock.Timeout:
                raise InputError(
                    f"Another job is running in {folder}: end it first, or use another --out. "
                    "If none is, on a disk without locks, delete .lock there."
                ) from None
        yield


@contextlib.contextmanager
def claiming(folder: Path, team: Team) -> Iterator[None]:
    """Holds the folder from before a job reads it until the job ends."""
    with holding(folder, team) if folder.exists() else contextlib.nullcontext():
        yield


def is_held(folder: Path) -> bool:
    if not (folder / ".lock").exists():
        return False
    lock = _lock(folder)
    try:
        with lock.acquire(timeout=0):
            return lock.lock_counter > 1
    except filelock.Timeout:
        return True
    except OSError:  # It is another user's.
        return False


def check_shared(folder: Path, team: Team) -> None:
    """All processes write each checkpoint, so all must see one folder."""

    def mark() -> str:
        folder.mkdir(parents=True, exist_ok=True)
        (marker := folder / f".{uuid.uuid4()}").touch()
        return marker.name

    def appears() -> bool:
        deadline = time.monotonic() + min(90, team.seconds / 2)  # NFS remembers a missing folder for up to a minute.
        while not (found := marker.exists()) and time.monotonic() < deadline:
            time.sleep(0.5)
        return found

    if team.size > 1:
        marker = folder / team.from_first("the making of the run folder", mark)
        seen = team.to_first("the search for the run folder", appears())
        if team.rank == 0:
            marker.unlink()
        if not all(seen):
            raise InputError(f"Rank {seen.index(False)} does not see rank 0's {folder}: put --out on a shared disk.")


def write_config(folder: Path, config: Config) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.tmp").write_text(_HEADER + config.to_yaml(), encoding="utf-8")
    (folder / "config.tmp").replace(folder / "config.yaml")
