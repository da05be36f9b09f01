"""A run's checkpoints: written in the background, whole or invisible, and removed only once a newer one is whole.

One process writes through Orbax. Several each write their own pieces, into `weights.RANK` and `optimizer.RANK`.
"""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from mxla.checkpoint.logical import to_logical
from mxla.checkpoint.pieces import cause_of, is_remote, write_pieces
from mxla.checkpoint.run_folder import holding
from mxla.checkpoint.saved import Checkpoint, DamagedError, checksum, sealed
from mxla.cluster.team import Team
from mxla.config.root import read_settings
from mxla.config.run import CheckpointConfig
from mxla.errors import InputError
from mxla.sharding.slots import Slot

_UNFINISHED = ".unfinished"


def _steps_in(folder: Any) -> list[int]:
    """A write is committed by renaming its folder or, in an object store, by removing a mark from it."""
    try:
        found = [path for path in folder.iterdir() if path.name.isdecimal()] if folder.is_dir() else []
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {folder}: {error}. Addresses need gcsfs (gs://) or s3fs (s3://).") from None
    return sorted(int(path.name) for path in found if not (is_remote(path) and (path / _UNFINISHED).exists()))


class Store:
    """Without settings, it finds its folder in the run's `config.yaml`."""

    def __init__(self, run: Path, config: CheckpointConfig | None = None, team: Team = Team()) -> None:
        before = (
            read_settings(run / "config.yaml").get("checkpoint.folder") if (run / "config.yaml").is_file() else None
        )
        old, self.folder = (epath.Path(x or run / "checkpoints") for x in (before, config.folder if config else before))
        self._run, self._config, self._team = run, config or CheckpointConfig(), team
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._buffers: dict[str, dict[Any, np.ndarray]] = {}
        self.longest_write, self._known = 0.0, old == self.folder
        if old != self.folder and not self.steps() and _steps_in(old):
            raise InputError(
                f"This run's checkpoints are in {old}: move them to {self.folder}, or keep checkpoint.folder."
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
        return self.latest()

    def claim(self, latest: Checkpoint | None) -> None:
        """A new run would otherwise take over another's checkpoints, and then remove them."""
        if latest and not self._known and (owner := latest.record.get("run", str(self._run))) != str(self._run):
            raise InputError(
                f"{self.folder} belongs to the run {owner}: use that as --out, or another checkpoint.folder."
            )

    def set_aside(self, checkpoint: Checkpoint, why: str) -> str:
        """Under a name that no resume takes and nothing removes."""
        names = (f"{why}-{checkpoint.path.name}" + f"-{n}" * (n > 1) for n in itertools.count(1))
        target = next(path for path in map(self.folder.joinpath, names) if not path.exists())
        with holding(self._run, self._team):
            checkpoint.path.rename(target)
        return str(target)

    def save(self, items: Mapping[str, Any], slots: Mapping[str, Slot], record: Mapping[str, Any]) -> None:
        """Returns once the arrays are on the host."""
        self.wait()
        steps = self._team.from_first("the save", self.steps)
        if steps and steps[-1] > record["step"]:
            raise InputError(
                f"{self.folder} already holds a step after {record['step']}: is another run writing there?"
            )
        if record["step"] not in steps:
            copies = {name: to_logical(x, slots, self._buffers.setdefault(name, {})) for name, x in items.items()}
            self._writing = self._writer.submit(self._write, copies, record)

    def wait(self, *, if_done: bool = False) -> None:
        """Waits for the write in progress, and raises its failure."""
        if self._writing and (self._writing.done() or not if_done):
            writing, self._writing = self._writing, None
            writing.result()

    def _write(self, items: dict[str, dict[str, np.ndarray]], record: Mapping[str, Any]) -> None:
        team, final, start = self._team, self.folder / str(record["step"]), time.monotonic()
        draft = final if is_remote(final) else final.with_name(final.name + _UNFINISHED)
        items = {item + f".{team.rank}" * (team.size > 1): arrays for item, arrays in items.items() if arrays}
        checksums = {item: {name: checksum(array) for name, array in arrays.items()} for item, arrays in items.items()}

        def prepare() -> None:
            self._clear_unfinished()
            draft.mkdir(parents=True, exist_ok=True)
            if draft == final:
                (draft / _UNFINISHED).touch()
            (draft / "record").mkdir(exist_ok=True)

        def commit(parts: list[dict[str, dict[str, int]]]) -> None:
            text = json.dumps(
                sealed({**record, "run": str(self._run)}, {item: own for part in parts for item, own in part.items()})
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
            self._remove_old()

        with team.failing_together(), holding(self._run, team):
            try:
                team.from_first("the start of a checkpoint", prepare)
                # Compressing takes four times the work, to save a twelfth of the space.
                write = write_pieces if team.size > 1 else ocp.PyTreeCheckpointer(use_compression=False).save
                for item, arrays in items.items():
                    write(draft / item, arrays)
                team.decide("the writing of a checkpoint", checksums, commit)
            except (OSError, ValueError) as error:  # TensorStore raises the second.
                with contextlib.suppress(OSError):
                    self._clear_unfinished()  # A full disk gets its room back.
                number, cause = cause_of(error)
                raise OSError(
                    number, f"Cannot write the checkpoint {final}: {cause}. Those before it are whole."
                ) from None
        self.longest_write = max(self.longest_write, time.monotonic() - start)

    def _clear_unfinished(self) -> None:
        whole = set(map(str, self.steps()))
        for path in self.folder.iterdir() if self.folder.is_dir() else ():
            if path.name.removesuffix(_UNFINISHED).isdecimal() and path.name not in whole:
                for part in path.iterdir():  # The mark goes last.
                    if part.is_dir():
                        part.rmtree()
                path.rmtree()

    def _remove_old(self) -> None:
        def is_milestone(step: int) -> bool:
            """By the setting of now, or that of then."""
            then = None
            with contextlib.suppress(InputError):
                then = Checkpoint(self.folder / str(step)).record["config"]["checkpoint"].get("keep_every")
            return any(every and step % every == 0 for every in (self._config.keep_every, then))

        for step in self.steps()[: -self._config.keep]:
            if not is_milestone(step):
                if is_remote(path := self.folder / str(step)):
                    (path / _UNFINISHED).touch()
                else:
                    path.rename(path.with_name(path.name + _UNFINISHED))
        self._clear_unfinished()


def latest_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Takes a run folder, a folder of checkpoints, or the folder of one step."""
    path = epath.Path(source if "://" in str(source) else Path(source).expanduser().absolute())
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
