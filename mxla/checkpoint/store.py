"""A run's checkpoints: written in the background, whole or invisible, and removed only once a newer one is whole.

One process writes `weights` and `optimizer`. Several each write their own pieces, into `weights.RANK` and so on.
"""

import contextlib
import errno
import itertools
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
from mxla.checkpoint.retention import Terms, removable
from mxla.checkpoint.run_folder import is_held_here, run_lock
from mxla.checkpoint.saved import Checkpoint, DamagedError, checksum, sealed
from mxla.cluster.process_group import ProcessGroup
from mxla.config.run import CheckpointConfig
from mxla.errors import InputError, JobError
from mxla.runtime.param_specs import ParamSpec

_UNFINISHED = ".unfinished"
_BRANCHED = "branched"  # A file in a step that another run has started from.
_STEP = re.compile(r"0|[1-9][0-9]*")
_PART = re.compile(r"(weights|optimizer|scales)(\.[0-9]+)?|record|\.unfinished")


def _steps_in(folder: Any) -> list[int]:
    """A write is committed by renaming its folder or, in an object store, by removing a mark from it."""
    try:
        found = [path for path in entries(folder) if _STEP.fullmatch(path.name)]
        return sorted(int(path.name) for path in found if not (is_remote(path) and (path / _UNFINISHED).exists()))
    except ImportError as error:
        raise InputError(f"Cannot open {folder}: {error}. Addresses need gcsfs (gs://) or s3fs (s3://).") from None
    except Exception as error:  # Each object store's client has exceptions of its own.
        if not is_remote(folder):
            raise
        raise InputError(f"Cannot open {folder}: {error}. Check the address, the endpoint and the keys.") from None


def _holds_only_our_parts(step: Any) -> bool:
    """Not a link, and nothing that somebody else has put there."""
    is_link = not is_remote(step) and Path(step).is_symlink()
    return step.is_dir() and not is_link and all(_PART.fullmatch(part.name) for part in entries(step))


class Store:
    """Without settings, it finds its folder in the run's `config.yaml`.

    A writer calls `claim` when it starts and `begin` before each step. From then until its work is saved, other
    processes are kept out.
    """

    def __init__(self, run: Path, config: CheckpointConfig | None = None, group: ProcessGroup = ProcessGroup()) -> None:
        self._earlier_folder = checkpoint_folder(run)
        self.folder = open_folder(config.folder or run / "checkpoints") if config else self._earlier_folder
        self.run, self._config, self._group = run, config or CheckpointConfig(), group
        self.longest_write, self.resumed = 0.0, False
        self.last_written: int | None = None
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._buffers: dict[str, dict[Any, np.ndarray]] = {}
        self._terms: dict[int, Terms] = {}
        self._newest: int | None = None  # The last step that this run knows of. A later one is another job's.
        self._origin: Checkpoint | None = None  # Of another run, which this one starts from.
        self._has_begun = self._has_probed = False
        self._lock, self._reservation = contextlib.ExitStack(), contextlib.ExitStack()
        for held in (self._lock, self._reservation):
            weakref.finalize(self, held.close)
        if self._earlier_folder != self.folder:
            self._require_newest_step()

    def _require_newest_step(self) -> None:
        """Refuses a change of folder that would take the run back to an earlier step."""
        here = max(self.steps(), default=-1)
        if (newest := max(_steps_in(self._earlier_folder), default=-1)) > here:
            raise InputError(
                f"This run's checkpoints are in {self._earlier_folder}, up to step {newest}: copy them to "
                f"{self.folder}, or keep checkpoint.folder={self._earlier_folder}."
            )

    def steps(self) -> list[int]:
        return _steps_in(self.folder)

    def checkpoints(self) -> Iterator[Checkpoint]:
        """The latest first."""
        return (Checkpoint(self.folder / str(step)) for step in reversed(self.steps()))

    def latest(self) -> Checkpoint | None:
        return next(self.checkpoints(), None)

    def latest_record(self) -> Checkpoint | None:
        """The latest whose record can be read, if any can."""
        for checkpoint in self.checkpoints():
            with contextlib.suppress(DamagedError):
                return checkpoint if checkpoint.record else None
        self._refuse_foreign_steps()
        return self.latest()

    def _refuse_foreign_steps(self) -> None:
        for path in (checkpoint.path for checkpoint in self.checkpoints()):
            if not (path / "record" / "metadata").exists() and not _holds_only_our_parts(path):
                raise InputError(
                    f"{path} is no checkpoint of mxla's: move it away, or use another --out or checkpoint.folder."
                )

    def claim(self, latest: Checkpoint | None, *, reading: bool = False) -> None:
        """Refuses a folder with checkpoints that are not this run's, or one that cannot be written.

        A Trainer on an existing run may be meant only to read it, so its folder is probed by `begin`.
        """
        self.resumed, self._newest = latest is not None, max(self.steps(), default=None)
        if reading:
            return
        self._refuse_foreign_steps()
        if latest:
            earlier = _steps_in(self._earlier_folder) if self._earlier_folder != self.folder else []
            check_owner(self.run, latest, Checkpoint(self._earlier_folder / str(earlier[-1])) if earlier else None)
        else:
            self._origin = _own_kind_of_source(self._config.start_from)
        if self._group.broadcast("the claiming of the checkpoints", lambda: not latest or is_held_here(self.run)):
            self._probe()

    def _probe(self) -> None:
        if not self._has_probed:
            probe(self.folder, self._group, is_shared=is_inside(self.folder, self.run))
            self._has_probed = True

    def begin(self) -> None:
        """Keeps other jobs out until `wait`, and refuses if one has saved meanwhile. All processes call it."""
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
            self._let_go()
            raise
        self._has_begun = True

    def _let_go(self) -> None:
        self._has_begun = False
        self._reservation.close()
        self._lock.close()

    def _require_no_other_writer(self) -> list[int]:
        """Returns the steps."""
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
        """Asks the other run to keep the step that this one starts from. Its last step it keeps anyway."""
        origin, self._origin = self._origin, None
        with contextlib.suppress(Exception):  # The source may be read-only.
            if origin and origin.record["step"] != origin.config.train.steps:
                (origin.path / _BRANCHED).touch()

    def set_aside(self, checkpoint: Checkpoint, why: str) -> str:
        """Under a name that no resume takes and nothing removes."""
        names = (f"{why}-{checkpoint.path.name}" + f"-{n}" * (n > 1) for n in itertools.count(1))
        target = next(path for path in map(self.folder.joinpath, names) if not path.exists())
        with run_lock(self.run, self._group):
            checkpoint.path.rename(target)
            self._newest = max(self.steps(), default=None)
        return str(target)

    def save(self, items: Mapping[str, Any], slots: Mapping[str, ParamSpec], record: Mapping[str, Any]) -> None:
        """Returns once the arrays are on the host."""
        self._finish_write()
        self.begin()
        if record["step"] not in self._group.broadcast("the save", self._require_no_other_writer):
            copies = {name: to_logical(x, slots, self._buffers.setdefault(name, {})) for name, x in items.items()}
            self._writing = self._writer.submit(self._write, copies, record)

    def wait(self, *, if_done: bool = False) -> None:
        """Waits for the write in progress, raises its failure, and lets other jobs in. `if_done` only raises."""
        if not if_done:
            try:
                self._finish_write()
            finally:
                self._let_go()
        elif self._writing and self._writing.done():
            self._finish_write()

    def _finish_write(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, items: dict[str, dict[str, np.ndarray]], record: Mapping[str, Any]) -> None:
        group, final, start = self._group, self.folder / str(record["step"]), time.monotonic()
        draft = final if is_remote(final) else final.with_name(final.name + _UNFINISHED)
        suffix, token = f".{group.rank}" if group.size > 1 else "", uuid.uuid4().hex
        items = {item + suffix: arrays for item, arrays in items.items() if arrays}
        checksums = {item: {name: checksum(array) for name, array in arrays.items()} for item, arrays in items.items()}

        def prepare() -> None:
            self._clear_unfinished()
            make_folder(draft)
            if draft == final:
                (draft / _UNFINISHED).write_text(token)
            make_folder(draft / "record")

        def commit(parts: list[dict[str, dict[str, int]]]) -> None:
            if draft == final and (draft / _UNFINISHED).read_text() != token:
                raise OSError(errno.EEXIST, "another job is writing the same step")
            text = json.dumps(
                sealed({**record, "run": str(self.run)}, {item: own for part in parts for item, own in part.items()})
            )
            with (draft / "record" / "metadata").open("w") as file:
                file.write(text)
                if draft != final:
                    file.flush()
                    os.fsync(file.fileno())
            if draft != final:
                draft.rename(final)
            else:
                (draft / _UNFINISHED).unlink()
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
                number, cause = cause_of(error)
                if number != errno.EEXIST:
                    with contextlib.suppress(Exception):
                        self._clear_unfinished()  # A full disk gets its room back.
                raise OSError(
                    number, f"Cannot write the checkpoint {final}: {cause}. Those before it are whole."
                ) from None
        self.longest_write, self.last_written = max(self.longest_write, time.monotonic() - start), record["step"]

    def _clear_unfinished(self) -> None:
        whole = set(map(str, self.steps()))
        for path in entries(self.folder):
            is_draft = _STEP.fullmatch(path.name.removesuffix(_UNFINISHED)) and path.name not in whole
            if is_draft and _holds_only_our_parts(path):
                for part in entries(path):  # The mark goes last.
                    if part.is_dir():
                        part.rmtree()
                path.rmtree()

    def _remove_old(self) -> None:
        """A step stays whose record cannot be read, or that holds any other file, such as the mark of a branch."""
        saved = {}
        for step in self.steps():
            with contextlib.suppress(InputError):
                saved[step] = self._terms.get(step) or Terms.of(Checkpoint(self.folder / str(step)).config)
        self._terms = saved
        sources = {resolved(x.policy.start_from) for x in saved.values() if x.policy.start_from}
        for step in removable(saved) if self._newest in saved else ():
            path = self.folder / str(step)
            if resolved(path) in sources or not _holds_only_our_parts(path):
                continue
            if not is_inside(self.folder, self.run) and not is_saved_by(Checkpoint(path), self.run):
                continue  # A moved run cannot be told from a copy of it, and the original may still need this step.
            if is_remote(path):
                (path / _UNFINISHED).touch()
            else:
                path.rename(path.with_name(path.name + _UNFINISHED))
        self._clear_unfinished()


def _own_kind_of_source(source: str | None) -> Checkpoint | None:
    """The checkpoint that `--from` names, unless it names a model of another format."""
    with contextlib.suppress(InputError, OSError):
        return latest_checkpoint(source) if source else None
    return None


def latest_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Takes a run folder, a folder of checkpoints, or the folder of one step."""
    path = open_folder(str(source) if is_remote(source) else Path(source).expanduser().absolute())
    if steps := _steps_in(path):
        return Checkpoint(path / str(steps[-1]))
    checkpoint = (
        Checkpoint(path) if (path / "record").is_dir() else None if is_remote(path) else Store(Path(path)).latest()
    )
    if checkpoint is None:
        raise InputError(
            f"There is no checkpoint in {path}: give a run folder, which holds checkpoints/STEP, "
            "or a Hugging Face folder, which holds config.json."
        )
    return checkpoint
