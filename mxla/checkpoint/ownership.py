"""Whether a run may keep its checkpoints in a folder: it is no other run's, and what is written can be read back."""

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
from mxla.checkpoint.run_folder import check_shared, is_held
from mxla.checkpoint.saved import Checkpoint
from mxla.cluster.process_group import ProcessGroup
from mxla.config.root import read_settings
from mxla.errors import InputError

_RESERVED = ".reserved-"


def checkpoint_folder(run: Path) -> Any:
    """Where the run's `config.yaml` says that its checkpoints are."""
    config = run / "config.yaml"
    named = read_settings(config).get("checkpoint.folder") if config.is_file() else None
    return open_folder(named or run / "checkpoints")


def is_inside(folder: Any, run: Path) -> bool:
    """Then a copy of the run has its own. A link to another disk is not inside."""
    return not is_remote(folder) and Path(resolved(folder)).is_relative_to(run.resolve())


def is_saved_by(checkpoint: Checkpoint, run: Path) -> bool:
    """Whether its record names this run folder, by any spelling of the path."""
    return resolved(checkpoint.record.get("run", run)) == resolved(run)


def check_owner(run: Path, latest: Checkpoint, earlier: Checkpoint | None) -> None:
    """Refuses another run's checkpoints, which this one would take over and then remove. A moved run goes on.

    `earlier` is the latest of the folder that this run has used so far, if that is another one.
    """
    folder, owner = latest.path.parent, Path(latest.record.get("run", run))
    if is_inside(folder, run) or is_saved_by(latest, run):
        return
    is_new = not (run / "config.yaml").is_file()
    has_its_own = earlier and is_saved_by(earlier, run)
    if is_new or has_its_own or _uses(owner, folder):
        raise InputError(
            f"{folder} belongs to the run {owner}: use that as --out. To branch off, start a new run --from it, "
            "or copy its checkpoints and name the copy in checkpoint.folder."
        )


def _uses(run: Path, folder: Any) -> bool:
    try:
        return (run / "config.yaml").is_file() and resolved(checkpoint_folder(run)) == resolved(folder)
    except (InputError, OSError):  # It is there, and cannot be read.
        return True


@contextlib.contextmanager
def reserving(folder: Any, run: Path) -> Iterator[None]:
    """Keeps other runs out of a folder that holds no checkpoint yet. An object store has no locks.

    Each run writes its mark before it looks for others', so of two that start together at least one sees the other.
    """
    mark, host = folder / f"{_RESERVED}{uuid.uuid4().hex}", socket.gethostname()
    make_folder(folder)
    mark.write_text(json.dumps([resolved(run), host]))
    try:
        for other in entries(folder):
            if other.name.startswith(_RESERVED) and other.name != mark.name:
                _remove_if_stale(other, run, host)
        yield
    finally:
        with contextlib.suppress(Exception):  # The store may be what has failed.
            mark.unlink()


def _remove_if_stale(mark: Any, run: Path, host: str) -> None:
    try:
        owner, its_host = json.loads(mark.read_text())
    except (FileNotFoundError, ValueError):  # It is just being written or removed.
        return
    is_out_of_sight = its_host != host and not Path(owner).exists()
    if owner != resolved(run) and (is_out_of_sight or is_held(Path(owner))):
        raise InputError(
            f"{mark.parent} belongs to the run {owner} on {its_host}: use another checkpoint.folder. "
            f"If that run is over, delete {mark}."
        )
    mark.unlink(missing_ok=True)


def probe(folder: Any, group: ProcessGroup, *, is_shared: bool) -> None:
    """Each process writes an array and a file as a save does, reads them back and removes them."""
    with contextlib.ExitStack() as stack:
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
        group.gather("the probe of the checkpoints' folder")


def _write_and_read(draft: Any) -> None:
    array = np.arange(8, dtype=np.float32)
    make_folder(draft)
    (draft / "record").write_text("probe")
    try:
        write_pieces(draft / "weights", {"probe": array})
        found = open_piece(draft / "weights", "probe", tensorstore.Context(), read=True).read().result()
        is_listed = {path.name for path in entries(draft)} == {"record", "weights"}
        if not is_listed or not np.array_equal(found, array) or (draft / "record").read_text() != "probe":
            raise OSError("what was written does not read back")
    finally:
        draft.rmtree()
