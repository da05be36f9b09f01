"""Saves a run's checkpoints asynchronously and atomically, and deletes old ones only once a newer one is whole.

It corresponds to Megatron's `save_checkpoint` with `--async-save`. A *run* is one training history, which lives in the
run folder (`--out`), and a *job* is one launch of it. The checkpoints are on a disk or, if `is_remote`, in an object
store such as S3. A path that is typed `Any` is an `epath.Path`, which can be either.

Each step is a folder named by its number. A single process writes the *items* `weights`, `optimizer` and `scales` into
it. Several processes each write their own pieces, into `weights.RANK` and so on. Beside them, `record/metadata` is the
step's *record*: JSON with the settings, the counters and the checksums. A step is *committed* once it is complete and
may be resumed from.

`group.broadcast(what, function)` calls the function on rank 0 alone, while the other ranks wait for its result.
`group.reduce_and_broadcast(what, value, function)` does the same, and passes the function the values of all ranks.
"""

import contextlib
import errno
import json
import os
import re
import time
import uuid
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from mxla.checkpoint.logical import to_logical
from mxla.checkpoint.ownership import check_owner, checkpoint_folder, is_inside, is_saved_by, probe, reserving
from mxla.checkpoint.paths import entries, is_remote, make_folder, open_folder, resolved
from mxla.checkpoint.pieces import cause_of, write_pieces
from mxla.checkpoint.retention import RetentionSettings, removable
from mxla.checkpoint.run_folder import is_locked_here, run_lock
from mxla.checkpoint.saved import Checkpoint, DamagedError, StepRecord, checksum, sealed_record
from mxla.cluster.process_group import ProcessGroup
from mxla.config.run import CheckpointConfig
from mxla.errors import InputError, JobError
from mxla.runtime.param_specs import ParamSpec

_UNFINISHED = ".unfinished"  # Marks an incomplete step: its folder's suffix on a disk, a file in it in an object store.
_BRANCHED = "branched"  # A marker file in a step that another run has started from, which protects it from deletion.
_STEP = re.compile(r"0|[1-9][0-9]*")
# All that a save writes into a step. A step that holds anything else is never deleted, so each item that
# `training/state.py` saves must be here, and `_BRANCHED` must not.
_PART = re.compile(r"(weights|optimizer|scales|norms|average|unused)(\.[0-9]+)?|record|\.unfinished")


def _steps_in(folder: Any) -> list[int]:
    """Returns the committed steps in a checkpoint folder, in ascending order.

    A step is committed by renaming its folder or, in an object store, by removing the `.unfinished` marker from it.
    """
    try:
        numbered = [path for path in entries(folder) if _STEP.fullmatch(path.name)]
        return sorted(int(path.name) for path in numbered if not (is_remote(path) and (path / _UNFINISHED).exists()))
    except ImportError as error:
        raise InputError(f"Cannot open {folder}: {error}. Addresses need gcsfs (gs://) or s3fs (s3://).") from None
    except Exception as error:  # Each object store's client has exceptions of its own.
        if not is_remote(folder):
            raise
        raise InputError(f"Cannot open {folder}: {error}. Check the address, the endpoint and the keys.") from None


def _holds_only_our_parts(step: Any) -> bool:
    """Whether a step is a real folder, not a link, that holds only what mxla writes into one."""
    is_link = not is_remote(step) and Path(step).is_symlink()
    return step.is_dir() and not is_link and all(_PART.fullmatch(part.name) for part in entries(step))


class Store:
    """The checkpoints of one run. Without `config`, the folder is read from the run's `config.yaml`.

    A job that trains calls `claim` when it starts, and `begin` before each step. From `begin` until `wait`, while it
    has unsaved work, other jobs are locked out. `save` returns as soon as the arrays are on the host.

    The constructor refuses a `config` that changes the folder to one that lacks the run's newest step.
    """

    def __init__(self, run: Path, config: CheckpointConfig | None = None, group: ProcessGroup = ProcessGroup()) -> None:
        self._earlier_folder = checkpoint_folder(run)  # The folder that the run has used so far.
        self.folder = open_folder(config.folder or run / "checkpoints") if config else self._earlier_folder
        self.run = run
        self.resumed = False  # Whether this job goes on from a checkpoint. `claim` sets it.
        self.longest_write = 0.0  # In seconds.
        self.last_written: int | None = None
        self._config = config or CheckpointConfig()
        self._group = group
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._buffers: dict[str, dict[Any, np.ndarray]] = {}  # Host memory for each item, reused from save to save.
        self._retention: dict[int, RetentionSettings] = {}  # By step, so that each record is read only once.
        self._newest: int | None = None  # The last step that this job knows of. A later one is another job's.
        self._origin: Checkpoint | None = None  # The checkpoint of another run that this one starts from.
        self._has_begun = False
        self._has_probed = False
        self._lock = contextlib.ExitStack()  # Holds the run folder's lock from `begin` until `wait`.
        # Holds a marker file that keeps other runs out of an external folder, until the first checkpoint is there.
        self._reservation = contextlib.ExitStack()
        weakref.finalize(self, self._lock.close)
        weakref.finalize(self, self._reservation.close)
        if self._earlier_folder != self.folder:
            self._require_newest_step()

    def _require_newest_step(self) -> None:
        """Refuses a change of folder that would take the run back to an earlier step."""
        here = max(self.steps(), default=-1)
        newest = max(_steps_in(self._earlier_folder), default=-1)
        if newest > here:
            raise InputError(
                f"This run's checkpoints are in {self._earlier_folder}, up to step {newest}: copy them to "
                f"{self.folder}, or keep checkpoint.folder={self._earlier_folder}."
            )

    def steps(self) -> list[int]:
        """Returns the committed steps in ascending order."""
        return _steps_in(self.folder)

    def checkpoints(self) -> Iterator[Checkpoint]:
        """Yields the committed checkpoints, the newest first."""
        return (Checkpoint(self.folder / str(step)) for step in reversed(self.steps()))

    def latest(self) -> Checkpoint | None:
        """Returns the newest committed checkpoint, which is not yet read and may be damaged, or None without any."""
        return next(self.checkpoints(), None)

    def latest_record(self) -> Checkpoint | None:
        """Returns the newest checkpoint whose record can be read, or None if there are no checkpoints.

        If no record can be read, it refuses a numbered folder that mxla did not write, or else returns the newest step.
        """
        for checkpoint in self.checkpoints():
            with contextlib.suppress(DamagedError):
                return checkpoint if checkpoint.record else None  # Reading `record` raises if it is damaged.
        self._refuse_foreign_steps()
        return self.latest()

    def _refuse_foreign_steps(self) -> None:
        """Refuses a numbered folder that something other than mxla has written."""
        for path in (checkpoint.path for checkpoint in self.checkpoints()):
            if not (path / "record" / "metadata").exists() and not _holds_only_our_parts(path):
                raise InputError(
                    f"{path} is no checkpoint of mxla's: move it away, or use another --out or checkpoint.folder."
                )

    def claim(self, latest: Checkpoint | None, *, reading: bool = False) -> None:
        """Refuses a folder with another run's checkpoints, or one that cannot be written. All ranks call it.

        It also notes the newest step, by which `begin` and `save` notice another job. With `reading`, it skips the
        checks. `latest` is the checkpoint that the job resumes from. A Trainer on an existing run may be meant only to
        read it, so unless the run folder is locked already, the test write is left to `begin`.
        """
        self.resumed = latest is not None
        self._newest = max(self.steps(), default=None)
        if reading:
            return
        self._refuse_foreign_steps()
        if latest:
            earlier_steps = _steps_in(self._earlier_folder) if self._earlier_folder != self.folder else []
            earlier = Checkpoint(self._earlier_folder / str(earlier_steps[-1])) if earlier_steps else None
            check_owner(self.run, latest, earlier)
        else:
            self._origin = _origin_checkpoint(self._config.start_from)
        if self._group.broadcast("the claiming of the checkpoints", lambda: not latest or is_locked_here(self.run)):
            self._probe()

    def _probe(self) -> None:
        """Makes a test write to the checkpoint folder, once."""
        if not self._has_probed:
            probe(self.folder, self._group, is_shared=is_inside(self.folder, self.run))
            self._has_probed = True

    def begin(self) -> None:
        """Locks other jobs out until `wait`, and refuses to go on if one has saved meanwhile. All ranks call it."""
        if self._has_begun:
            return
        try:
            if self._group.rank == 0:
                self._lock.enter_context(run_lock(self.run, self._group))
                if self._newest is None and not is_inside(self.folder, self.run):
                    self._reservation.enter_context(reserving(self.folder, self.run))
                self._require_no_other_writer()
                self._mark_origin()
            self._probe()
        except BaseException:
            self._release_locks()
            raise
        self._has_begun = True

    def _release_locks(self) -> None:
        self._has_begun = False
        self._reservation.close()
        self._lock.close()

    def _require_no_other_writer(self) -> list[int]:
        """Returns the committed steps, and raises if another job has added a newer one."""
        try:
            steps = self.steps()
        except InputError as error:  # It could be opened at the start, so a restart may help.
            raise OSError(errno.EIO, str(error)) from None
        if steps and (self._newest is None or steps[-1] > self._newest):
            raise InputError(
                f"Another job has saved step {steps[-1]} in {self.folder} since this one started: "
                "start again to go on from there, or give each job its own --out and checkpoint.folder."
            )
        return steps

    def _mark_origin(self) -> None:
        """Marks the step that this run starts from, so that its own run keeps it."""
        origin = self._origin
        self._origin = None
        if origin:
            protect(origin)

    def set_aside(self, checkpoint: Checkpoint, why: str) -> str:
        """Renames a checkpoint to `WHY-STEP`, which is never resumed from or deleted, and returns its new path."""
        name = f"{why}-{checkpoint.path.name}"
        target = self.folder / name
        attempt = 1
        while target.exists():
            attempt += 1
            target = self.folder / f"{name}-{attempt}"
        with run_lock(self.run, self._group):
            checkpoint.path.rename(target)
            self._newest = max(self.steps(), default=None)
        return str(target)

    def save(
        self,
        items: Mapping[str, Any],
        param_specs: Mapping[str, ParamSpec],
        record: StepRecord,
        unused: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """Copies `items` to the host, and starts writing them in the background as step `record["step"]`.

        `items` holds the trees of arrays by the name of their subfolder: `weights`, `optimizer` and `scales` (FP8's
        amax histories and the loss scale). `param_specs` says how each weight is stacked and sharded, so that it can be
        saved in a form that is independent of the parallel sizes. The arrays are global, and each process copies and
        writes only the shards that it holds. `unused` holds imported tensors that are on one rank's host already.

        All ranks call it. It first waits for the previous write, and does nothing if the step is saved already.
        It raises that earlier write's failure, and refuses to save if another job has saved a newer step. Once the new
        step is committed, the old ones that the retention policy no longer keeps are deleted.
        """
        self._finish_write()
        self.begin()
        if record["step"] in self._group.broadcast("the save", self._require_no_other_writer):
            return
        copies = {"unused": dict(unused or {})}
        for name, tree in items.items():
            copies[name] = to_logical(tree, param_specs, self._buffers.setdefault(name, {}))
        self._writing = self._writer.submit(self._write, copies, record)

    def wait(self, *, if_done: bool = False) -> None:
        """Waits for the write in progress, raises its failure if any, and lets other jobs in.

        With `if_done` it neither blocks nor unlocks: it only raises the failure of a write that has ended.
        """
        if not if_done:
            try:
                self._finish_write()
            finally:
                self._release_locks()
        elif self._writing and self._writing.done():
            self._finish_write()

    def _finish_write(self) -> None:
        writing = self._writing
        self._writing = None
        if writing:
            writing.result()

    def _write(self, items: dict[str, dict[str, np.ndarray]], record: StepRecord) -> None:
        """Writes one step on the background thread of every rank. Rank 0 commits it once all have finished."""
        start = time.monotonic()
        group = self._group
        final = self.folder / str(record["step"])
        # An object store cannot rename a folder, so there a marker file says that the step is incomplete.
        is_object_store = is_remote(final)
        draft = final if is_object_store else final.with_name(final.name + _UNFINISHED)
        token = uuid.uuid4().hex  # Written into the marker, to notice another job that writes the same step.
        suffix = f".{group.rank}" if group.size > 1 else ""
        items = {item + suffix: arrays for item, arrays in items.items() if arrays}
        checksums = {item: {name: checksum(array) for name, array in arrays.items()} for item, arrays in items.items()}

        def prepare() -> None:
            self._clear_unfinished()
            make_folder(draft)
            if is_object_store:
                (draft / _UNFINISHED).write_text(token)
            make_folder(draft / "record")

        def commit(checksums_by_rank: list[dict[str, dict[str, int]]]) -> None:
            if is_object_store and (draft / _UNFINISHED).read_text() != token:
                raise OSError(errno.EEXIST, "another job is writing the same step")
            all_checksums: dict[str, dict[str, int]] = {}
            for rank_checksums in checksums_by_rank:
                all_checksums |= rank_checksums
            text = json.dumps(sealed_record({**record, "run": str(self.run)}, all_checksums))
            with (draft / "record" / "metadata").open("w") as file:
                file.write(text)
                if not is_object_store:
                    file.flush()
                    os.fsync(file.fileno())
            if is_object_store:
                (draft / _UNFINISHED).unlink()
            else:
                draft.rename(final)
            self._newest = record["step"]
            self._reservation.close()  # The record now says whose the folder is.
            self._remove_old()

        with group.failing_together(), run_lock(self.run, group):
            try:
                group.broadcast("the start of a checkpoint", prepare)
                for item, arrays in items.items():
                    write_pieces(draft / item, arrays)
                group.reduce_and_broadcast("the writing of a checkpoint", checksums, commit)
            except JobError:
                raise
            except Exception as error:  # TensorStore raises ValueError, and an object store's client what it likes.
                error_number, cause = cause_of(error)
                if error_number != errno.EEXIST:
                    with contextlib.suppress(Exception):
                        self._clear_unfinished()  # A full disk gets its room back.
                raise OSError(
                    error_number, f"Cannot write the checkpoint {final}: {cause}. Those before it are whole."
                ) from None
        self.longest_write = max(self.longest_write, time.monotonic() - start)
        self.last_written = record["step"]

    def _clear_unfinished(self) -> None:
        """Deletes the uncommitted steps: those of failed writes, and those marked for deletion."""
        committed = set(map(str, self.steps()))
        for path in entries(self.folder):
            is_draft = _STEP.fullmatch(path.name.removesuffix(_UNFINISHED)) and path.name not in committed
            if is_draft and _holds_only_our_parts(path):
                for part in entries(path):  # The marker goes last, or half a step would look committed.
                    if part.is_dir():
                        part.rmtree()
                path.rmtree()

    def _remove_old(self) -> None:
        """Deletes the steps that the retention policy no longer keeps, by uncommitting them first.

        A step stays if its record cannot be read, or if it holds any other file, such as the `_BRANCHED` marker.
        """
        retention = {}  # The settings under which each step was saved.
        for step in self.steps():
            with contextlib.suppress(InputError):
                checkpoint = Checkpoint(self.folder / str(step))
                retention[step] = self._retention.get(step) or RetentionSettings.of(checkpoint)
        self._retention = retention
        if self._newest in retention:  # Nothing is deleted unless the newest step's record reads back.
            self._uncommit_removable(retention)
        self._clear_unfinished()

    def _uncommit_removable(self, retention: Mapping[int, RetentionSettings]) -> None:
        """Marks as unfinished each step that may be deleted, so that no reader sees it half deleted."""
        policies = [settings.policy for settings in retention.values()]
        # A step that a run in this folder was started from (`--from`) is kept.
        sources = {resolved(policy.start_from) for policy in policies if policy.start_from}
        for step in removable(retention):
            path = self.folder / str(step)
            if resolved(path) in sources or not _holds_only_our_parts(path):
                continue
            if not is_inside(self.folder, self.run) and not is_saved_by(Checkpoint(path), self.run):
                continue  # A moved run cannot be told from a copy of it, and the original may still need this step.
            if is_remote(path):
                (path / _UNFINISHED).touch()
            else:
                path.rename(path.with_name(path.name + _UNFINISHED))


def protect(checkpoint: Checkpoint) -> bool:
    """Marks a step so that its run never deletes it, and returns whether it is now safe from that.

    A run's final step needs no mark, and neither does a saved model that is no step of a run.
    """
    try:
        is_final = checkpoint.record["step"] == checkpoint.config.train.steps
        marker = checkpoint.path / _BRANCHED
        if not (is_final or checkpoint.record.get("only_weights") or marker.exists()):
            marker.touch()
    except Exception:  # The folder may be read-only, and each object store's client has exceptions of its own.
        return False
    return True


def _origin_checkpoint(source: str | None) -> Checkpoint | None:
    """Returns the mxla checkpoint that `--from` names, or None if it names a model of another format."""
    with contextlib.suppress(InputError, OSError):
        return latest_checkpoint(source) if source else None
    return None


def latest_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Returns the newest checkpoint of a run folder or a folder of checkpoints, or the step that is named.

    Raises `InputError` if there is none. The checkpoint is not read yet, so it may turn out to be damaged.
    """
    path = open_folder(str(source) if is_remote(source) else Path(source).expanduser().absolute())
    if steps := _steps_in(path):
        return Checkpoint(path / str(steps[-1]))
    if (path / "record").is_dir():
        return Checkpoint(path)
    checkpoint = None if is_remote(path) else Store(Path(path)).latest()
    if checkpoint is None:
        raise InputError(
            f"There is no checkpoint in {path}: give a run folder, which holds checkpoints/STEP, "
            "or a Hugging Face folder, which holds config.json."
        )
    return checkpoint
