"""Guards a run folder (`--out`): mxla overwrites no file of the user's, and only one job writes there at a time.

A run folder holds a training run's config.yaml, its logs (metrics.jsonl and events.jsonl), its choice of kernels
(kernels.json) and, by default, its checkpoints. A *job* is one launch of the run, with all its ranks.
"""

import contextlib
import re
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from mxla.checkpoint.megatron_folders import require_outside
from mxla.checkpoint.paths import removed_if_unused
from mxla.cluster.process_group import ProcessGroup
from mxla.config import Config
from mxla.errors import InputError

_HEADER = "# Written by mxla each time this run starts.\n"  # Existing runs are recognized by this very text.
# Patterns for the start of the files that a Trainer writes before it writes config.yaml. They rely on the order of
# the keys in `EventLog.append` (monitoring/event_log.py) and in the entries of kernels/select.py.
_BEGINNINGS = {
    "events.jsonl": rb'\{"time": [\d.]+, "kind": "[^"]+", "step": \d+, "text": ',
    "kernels.json": rb'\[\s*\{\s*"case": ',
}
# Sections that every config.yaml of mxla's has.
_SECTIONS = (b"model", b"data", b"train", b"optimizer", b"parallel", b"checkpoint", b"eval", b"log", b"cluster")
# Files for which a folder opens as that model: mxla's, Hugging Face's and PEFT's.
_OF_A_SAVED_MODEL = ("record/metadata", "model*.safetensors*", "adapter_config.json")


def _start_of(path: Path) -> bytes:
    """Returns the first MiB of a file, or no bytes if the file does not exist."""
    if not path.exists():
        return b""
    with path.open("rb") as file:
        return file.read(2**20)


def _in_the_way(path: Path) -> InputError:
    return InputError(f"The run would overwrite {path}, which mxla did not write: rename it, or use another --out.")


def has_own_config(folder: Path) -> bool:
    """Whether mxla wrote the folder's config.yaml.

    The header comment shows that. If a tool has stripped the comment, the file still counts when it has all sections
    and lies beside mxla's checkpoints.
    """
    text = _start_of(folder / "config.yaml")
    if text.startswith(_HEADER.strip().encode()):
        return True
    is_whole = all(re.search(rb"^%s:" % section, text, re.MULTILINE) for section in _SECTIONS)
    return is_whole and any(folder.glob("checkpoints/*/record/metadata"))


def has_own_metrics(folder: Path) -> bool:
    """Whether mxla wrote the folder's metrics.jsonl, judging by two fields of its rows (monitoring/metrics.py)."""
    text = _start_of(folder / "metrics.jsonl")
    return all(field in text for field in (b'"live_fraction": ', b'"tflops_per_device": '))


def check_run_folder(folder: Path) -> None:
    """Refuses a folder in which a trainer would overwrite a file of the user's, or that is a model already."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file: give --out a folder.")
    require_outside(folder)  # It may not lie in a folder of Megatron's checkpoints.
    if has_own_config(folder):
        return
    if any(any(folder.glob(pattern)) for pattern in _OF_A_SAVED_MODEL):
        raise InputError(f"{folder} holds a saved model, which would hide the run's own: give --out another folder.")
    if (folder / "config.yaml").exists():
        raise _in_the_way(folder / "config.yaml")
    for name, beginning in _BEGINNINGS.items():
        text = _start_of(folder / name)
        if text and not re.match(beginning, text):
            raise _in_the_way(folder / name)


def _check_metrics(folder: Path) -> None:
    """Refuses a metrics.jsonl that mxla did not write.

    This is apart from `check_run_folder` because only a whole run writes metrics. A user's own loop around a Trainer
    may keep its own file under that name.
    """
    text = _start_of(folder / "metrics.jsonl")
    # A job may have died while it wrote the first row.
    is_cut_short = b"\n" not in text and has_own_config(folder)
    if text and not is_cut_short and not has_own_metrics(folder):
        raise _in_the_way(folder / "metrics.jsonl")


def _lock(folder: Path) -> filelock.BaseFileLock:
    """Returns the folder's file lock, one object for the whole process. The system frees it when the process ends."""
    return filelock.FileLock(folder.resolve() / ".lock", thread_local=False, is_singleton=True)


@contextlib.contextmanager
def run_lock(folder: Path, group: ProcessGroup) -> Iterator[None]:
    """Locks the run folder against other jobs. Rank 0 holds the lock for all ranks, and it is reentrant.

    Rank 0 raises `InputError` if another job still holds the lock after three seconds. The other ranks do not wait.
    """
    with contextlib.ExitStack() as stack:
        if group.rank == 0:
            try:
                stack.enter_context(_lock(folder).acquire(timeout=3))
            except filelock.Timeout:
                raise InputError(
                    f"Another job is running in {folder}: end it first, or use another --out. "
                    "If none is, on a disk without locks, delete .lock there."
                ) from None
        yield


@contextlib.contextmanager
def claim_run_folder(folder: Path, group: ProcessGroup) -> Iterator[None]:
    """Creates and locks the run folder for a whole job, from before the job reads it.

    All ranks must call it. It refuses a folder that another job has locked, or whose metrics.jsonl mxla did not write.
    If the job writes nothing, the lock file and any folders created here are removed again.
    """
    with contextlib.ExitStack() as stack:

        def claim() -> None:
            stack.enter_context(removed_if_unused(folder))
            folder.mkdir(parents=True, exist_ok=True)
            _check_metrics(folder)
            stack.enter_context(run_lock(folder, group))
            stack.callback(_remove_lone_lock, folder)

        group.broadcast("the claiming of the run folder", claim)  # Rank 0 calls `claim`, and the others wait for it.
        yield


def _remove_lone_lock(folder: Path) -> None:
    """Deletes the lock file if the folder holds nothing else. A job that waits for it locks a new file."""
    with contextlib.suppress(OSError):
        if [path.name for path in folder.iterdir()] == [".lock"]:
            (folder / ".lock").unlink()


def is_locked_here(folder: Path) -> bool:
    """Whether this process holds the folder's lock."""
    return _lock(folder).is_locked


def is_locked(folder: Path) -> bool:
    """Whether any job holds the folder's lock, this process included. False if the lock file cannot be opened."""
    if not (folder / ".lock").exists():
        return False
    lock = _lock(folder)
    try:
        with lock.acquire(timeout=0):
            return lock.lock_counter > 1  # The lock is reentrant, so this process held it already.
    except filelock.Timeout:
        return True
    except OSError:  # The lock file is another user's.
        return False


def check_shared(folder: Path, group: ProcessGroup, setting: str = "--out") -> None:
    """Checks that every rank sees rank 0's folder, since all ranks write a part of each checkpoint.

    `setting` is the option that the error tells the user to change.
    """

    def create_marker() -> str:
        folder.mkdir(parents=True, exist_ok=True)
        (marker := folder / f".{uuid.uuid4()}").touch()
        return marker.name

    def marker_appears() -> bool:
        # NFS remembers a missing folder for up to a minute. The other ranks wait only `group.seconds` for this one.
        deadline = time.monotonic() + min(90, group.seconds / 2)
        while not marker.exists():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.5)
        return True

    if group.size > 1:
        marker = folder / group.broadcast("the making of the run folder", create_marker)
        seen = group.gather("the search for the run folder", marker_appears())
        if group.rank == 0:
            marker.unlink()
        if not all(seen):
            raise InputError(
                f"Rank {seen.index(False)} does not see rank 0's {folder}: put {setting} on a shared disk."
            )


def write_config(folder: Path, config: Config) -> None:
    """Replaces the run's config.yaml atomically."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / ".config.yaml.draft"
    draft.write_text(_HEADER + config.to_yaml(), encoding="utf-8")
    draft.replace(folder / "config.yaml")
