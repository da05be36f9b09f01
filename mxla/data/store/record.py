"""The record PREFIX.mxla.json, which says how a pair of token files was made, and the safe writing of all three files.

The token files are Megatron's indexed dataset, PREFIX.bin and PREFIX.idx, which `Indexed` opens. They are made from
*raw* files of text. All three are written under a lock in the draft folder PREFIX.partial, and then moved into place.
"""

import contextlib
import dataclasses
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock

from mxla.data.store.indexed import Indexed, open_indexed
from mxla.errors import InputError

RECORD, DRAFT = ".mxla.json", ".partial"  # Suffixes of a prefix.
_FORMAT = 1
# All files that this module, `indexed.py` and `prepare.py` write into a draft folder. `draft_folder` refuses others.
_DRAFT_FILES = ("bin", "idx", "lengths", "documents", "modes", "journal", "record", "tokenizer")
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TokenRecord:
    """The content of PREFIX.mxla.json. The field names are its keys, so a new field needs a default for old files."""

    tokenizer: str
    fingerprint: str  # The tokenizer's fingerprint.
    end: int  # The id that ends a document.
    supervised: bool  # The documents are fine-tuning examples: a sequence's mode in the .idx is its loss mask.
    documents: int
    tokens: int
    checksum: int  # CRC-32 of the .bin.
    empty: int  # Documents that were skipped because they had no text.
    bad: int  # Entries that were skipped because they could not be read.
    inputs: str | None = None  # A digest of the files and options.
    made_from: Sequence[str] = ()  # The inputs of the command that wrote it, as absolute paths.
    contents: Sequence[str] = ()  # A key to the content of each raw file and merged part, by which overlaps are found.
    places: Sequence[str] = ()  # A key of each raw file's path, which stays the same when the file is edited.
    file_ends: Sequence[int] = ()  # Where each raw file's tokens end, unless the files are too many.

    def summary(self) -> str:
        """Returns the counts as a phrase for the log."""
        text = f"{self.tokens:,} tokens in {self.documents:,} {'examples' if self.supervised else 'documents'}"
        if self.empty:
            text += f", {self.empty:,} empty skipped"
        if self.bad:
            text += f", {self.bad:,} bad skipped"
        return text


class Provenance(NamedTuple):
    """The inputs of token files that are about to be written, in the terms of `TokenRecord`'s fields."""

    made_from: Sequence[str]
    contents: Sequence[str]
    made_before: Callable[[TokenRecord], bool]  # Whether an older record, without `made_from`, has the same inputs.
    places: Sequence[str] = ()


def read_record(prefix: str | Path, indexed: Indexed | None) -> TokenRecord | None:
    """Reads a prefix's record, and checks its counts against the token files `indexed`, if they are given.

    Returns None if there is no record, as for files that Megatron wrote.
    """
    path = Path(f"{prefix}{RECORD}")
    if not path.exists():
        return None
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("format")) <= _FORMAT:
            record = TokenRecord(**fields)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error}): copy or prepare it again.") from None
    if version > _FORMAT:
        raise InputError(f"{path} has format {version}, newer than this mxla's {_FORMAT}: upgrade mxla.")
    if indexed and (record.tokens, record.documents) != (len(indexed.tokens), len(indexed.documents) - 1):
        raise InputError(f"{path} describes other files than {prefix}.bin and .idx: delete it if they were replaced.")
    return record


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Holds a file lock, so that one process at a time writes `path`. The system frees the lock of a dead process.

    Without `wait`, a lock that another holds raises `TimeoutError`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(timeout=2 if wait else 0)  # A wait of under two seconds is not worth a message.
    except filelock.Timeout:
        if not wait:
            raise
        _log.info("waiting for another process that is writing %s", path)
        lock.acquire()
    try:
        yield
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)  # A waiting process notices, and locks a new file.
        lock.release()


def output_prefix(out: str) -> Path:
    """Returns the prefix that `--out` names. Refuses one that is not local, or whose files mxla did not write."""
    prefix = Path(out.removesuffix(".bin").removesuffix(".idx")).expanduser()
    if "://" in out:
        raise InputError(f"--out {out}: token files are written to a local disk. Upload them afterwards.")
    if out.endswith("/") or prefix.name in ("", ".."):
        raise InputError(f"--out {out} is a folder: give a prefix, such as {os.path.join(out, 'corpus')}.")
    existing = [f"{prefix}{suffix}" for suffix in (".bin", ".idx") if os.path.exists(f"{prefix}{suffix}")]
    if existing and not os.path.exists(f"{prefix}{RECORD}"):
        raise InputError(f"{existing[0]} exists, and mxla has no record of it: remove it, or choose another --out.")
    return prefix


def require_replaceable(prefix: Path, new: Provenance) -> None:
    """Refuses to overwrite token files, unless mxla made them and all their inputs are among the `new` inputs."""
    if not any(os.path.exists(f"{prefix}{suffix}") for suffix in (".bin", ".idx")):
        return
    remedy = f"Choose another --out, or first remove {prefix}.bin, .idx and {RECORD}."
    try:
        indexed = open_indexed(prefix)
    except InputError:
        indexed = None  # They are damaged or half published, and the same command makes them again.
    try:
        old = read_record(prefix, indexed)
    except InputError:
        old = None
    if old is None:
        raise InputError(f"{prefix}.bin exists, and mxla has no record that describes it. {remedy}")
    # The new command names the same inputs and finds the same files in them, which may have been edited since.
    if old.made_from and set(old.made_from) <= set(new.made_from) and set(old.places) <= set(new.places):
        return
    # The same content is among the new inputs, perhaps under other paths.
    if old.contents and set(old.contents) <= set(new.contents):
        return
    if not old.made_from and new.made_before(old):
        return
    others = [path for path in old.made_from if path not in new.made_from]
    inputs = f"other inputs, such as {others[0]}" if others else "inputs that are not these, or have changed"
    raise InputError(f"{prefix}.bin holds the tokens of {inputs}, which would be lost. {remedy}")


def absolute_input(path: str) -> str:
    """Normalizes an input path of `mxla data`. A URL loses its query, which may hold a signature."""
    if "://" in path or path == "demo":
        return path.partition("?")[0].rstrip("/")
    folder, name = os.path.split(os.path.abspath(os.path.expanduser(path)))
    return os.path.join(os.path.realpath(folder), name)


def draft_folder(prefix: Path) -> Path:
    """Creates and returns the folder PREFIX.partial, and refuses one that holds files which are not mxla's."""
    folder = Path(f"{prefix}{DRAFT}")
    folder.mkdir(exist_ok=True)
    if others := [name for name in os.listdir(folder) if name not in _DRAFT_FILES and not name.startswith(".")]:
        raise InputError(f"mxla works in {folder}, which holds {others[0]}: move it, or choose another --out.")
    return folder


def publish(prefix: Path, record: TokenRecord | None) -> None:
    """Moves a finished draft into place, with its record if it has one.

    The .idx is removed first and put back last, so that no reader opens a mixture of old and new files.
    """
    draft = draft_folder(prefix)
    for suffix in (".idx", ".bin"):
        Path(f"{prefix}{suffix}").unlink(missing_ok=True)
    Path(f"{prefix}{RECORD}").unlink(missing_ok=True)
    if record:
        (draft / "record").write_text(json.dumps({"format": _FORMAT, **dataclasses.asdict(record)}, indent=1) + "\n")
        (draft / "record").replace(f"{prefix}{RECORD}")
    for name in ("bin", "idx"):
        (draft / name).replace(f"{prefix}.{name}")
    shutil.rmtree(draft)
