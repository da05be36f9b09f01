"""Checks that a run may use a checkpoint folder: no other run owns it, and what is written there reads back.

`run` is always the run folder (`--out`). The checkpoint folder is `run/checkpoints`, unless the setting
`checkpoint.folder` names another disk or an object store, where two runs could meet.

The checkpoint store calls these checks before training. A checkpoint's `record` is its JSON metadata, whose `run` names
the run folder that saved it. A folder typed `Any` is an `epath.Path`: a local path, or a gs:// or s3:// address.
"""

import contextlib
import json
import socket
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from mxla.checkpoint.paths import entries, is_remote, make_folder, open_folder, removed_if_unused, resolved
from mxla.checkpoint.pieces import cause_of, open_piece, write_pieces
from mxla.checkpoint.run_folder import check_shared, is_locked
from mxla.checkpoint.saved import Checkpoint
from mxla.cluster.process_group import ProcessGroup
from mxla.config.root import read_settings
from mxla.errors import InputError

_RESERVED = ".reserved-"  # The prefix of the marker file with which a run reserves an empty checkpoint folder.


def checkpoint_folder(run: Path) -> Any:
    """Returns the checkpoint folder that the run's `config.yaml` names, by default `run/checkpoints`."""
    config = run / "config.yaml"
    named = read_settings(config).get("checkpoint.folder") if config.is_file() else None
    return open_folder(named or run / "checkpoints")


def is_inside(folder: Any, run: Path) -> bool:
    """Whether the folder lies in the run folder, so that a copy of the run has checkpoints of its own.

    A symbolic link to another disk does not count as inside.
    """
    return not is_remote(folder) and Path(resolved(folder)).is_relative_to(run.resolve())


def is_saved_by(checkpoint: Checkpoint, run: Path) -> bool:
    """Whether the checkpoint's record names this run folder, by any spelling of the path, or names no run at all."""
    return resolved(checkpoint.record.get("run", run)) == resolved(run)


def check_owner(run: Path, latest: Checkpoint, earlier: Checkpoint | None) -> None:
    """Refuses another run's checkpoints, which this run would resume from and later delete.

    `latest` is the newest checkpoint in the checkpoint folder. If `checkpoint.folder` has just been changed, `earlier`
    is the newest in the folder that this run used before.

    A run whose folder was moved may go on. A run counts as moved if it has been started before, has saved no `earlier`
    checkpoint under its present path, and the run at the recorded path no longer uses the checkpoint folder.
    """
    folder = latest.path.parent
    owner = Path(latest.record.get("run", run))
    if is_inside(folder, run) or is_saved_by(latest, run):
        return
    is_new = not (run / "config.yaml").is_file()
    saved_elsewhere = earlier and is_saved_by(earlier, run)
    if is_new or saved_elsewhere or _uses(owner, folder):
        raise InputError(
            f"{folder} belongs to the run {owner}: use that as --out. To branch off, start a new run --from it, "
            "or copy its checkpoints and name the copy in checkpoint.folder."
        )


def _uses(run: Path, folder: Any) -> bool:
    """Whether the run still exists and keeps its checkpoints in this folder."""
    try:
        return (run / "config.yaml").is_file() and resolved(checkpoint_folder(run)) == resolved(folder)
    except (InputError, OSError):  # The run exists but its config cannot be read, so assume that it does.
        return True


@contextlib.contextmanager
def reserving(folder: Any, run: Path) -> Iterator[None]:
    """Keeps other runs out of a folder that holds no checkpoint yet, with a marker file in place of a lock.

    An object store has no locks. Each run writes its marker before it looks for others, so of two runs that start
    together at least one sees the other. It raises `InputError` if another marker's job may still be running, and
    deletes the markers of jobs that have ended.
    """
    marker = folder / f"{_RESERVED}{uuid.uuid4().hex}"
    host = socket.gethostname()
    make_folder(folder)
    marker.write_text(json.dumps([resolved(run), host]))
    try:
        for other in entries(folder):
            if other.name.startswith(_RESERVED) and other.name != marker.name:
                _remove_if_stale(other, run, host)
        yield
    finally:
        with contextlib.suppress(Exception):  # The store may be what has failed.
            marker.unlink()


def _remove_if_stale(marker: Any, run: Path, host: str) -> None:
    """Deletes a marker that an ended job has left, and raises if its job may still be running.

    A running job holds a lock on its run folder. If that folder is on another host's disk, the lock cannot be seen, and
    the job is assumed to be running. A marker of this same run is always deleted.
    """
    try:
        owner, owner_host = json.loads(marker.read_text())
    except (FileNotFoundError, ValueError):  # It is just being written or removed.
        return
    is_out_of_sight = owner_host != host and not Path(owner).exists()
    if owner != resolved(run) and (is_out_of_sight or is_locked(Path(owner))):
        raise InputError(
            f"{marker.parent} belongs to the run {owner} on {owner_host}: use another checkpoint.folder. "
            f"If that run is over, delete {marker}."
        )
    marker.unlink(missing_ok=True)


def probe(folder: Any, group: ProcessGroup, *, is_shared: bool) -> None:
    """Tests the checkpoint folder before training, so that the first save does not fail hours into a run.

    Each process writes an array and a file as a save does, reads them back and removes them. Unless `is_shared` says
    that this is known already, it also checks that all processes see the same folder. All ranks must call it, and a
    failed test raises `InputError`.
    """
    with contextlib.ExitStack() as stack:
        # Rank 0 alone runs the lambda, while the others wait. On exit it removes the folder, if the probe created it.
        group.broadcast("the start of the probe", lambda: stack.enter_context(removed_if_unused(folder)))
        try:
            _write_and_read(folder / f".probe-{uuid.uuid4().hex}")
        except Exception as error:  # TensorStore raises ValueError, and an object store's client what it likes.
            raise InputError(
                f"Cannot write checkpoints to {folder}: {cause_of(error)[1]}. Make it writable, or choose another "
                "checkpoint.folder. An address needs its bucket to exist, and keys that may write, list and delete."
            ) from None
        if not is_shared and not is_remote(folder):
            check_shared(Path(folder), group, "checkpoint.folder")
        group.gather("the probe of the checkpoints' folder")  # A barrier.


def _write_and_read(draft: Any) -> None:
    """Makes a trial save in the folder `draft`, raises if it does not read back, and removes it."""
    array = np.arange(8, dtype=np.float32)
    make_folder(draft)
    (draft / "record").write_text("probe")
    try:
        write_pieces(draft / "weights", {"probe": array})
        read_back = open_piece(draft / "weights", "probe", tensorstore.Context(), read=True).read().result()
        is_listed = {path.name for path in entries(draft)} == {"record", "weights"}
        if not is_listed or not np.array_equal(read_back, array) or (draft / "record").read_text() != "probe":
            raise OSError("what was written does not read back")
    finally:
        draft.rmtree()
