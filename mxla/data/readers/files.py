"""Finds users' files, on a local disk or at any fsspec address, and tells their formats by their names.

`find_files` turns a *source*, which is one of `data.paths`, into its files. They are *raw* files (JSON lines, Parquet,
text and so on) that are yet to be tokenized, or *token files*: Megatron's PREFIX.bin and PREFIX.idx, beside which mxla
writes a `RECORD` of how they were made. A folder may have train, validation and test splits, by the conventions of
Hugging Face's `datasets`. In one without splits, all files count as the split `UNSPLIT`.
"""

import contextlib
import dataclasses
import glob
import logging
import os
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from typing import BinaryIO, Literal, NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from mxla.data.readers.dataset_folders import (
    BY_NAME,
    TEST,
    TRAIN,
    UNSPLIT,
    VALIDATION,
    DatasetFolder,
    is_document,
    splits_in,
)
from mxla.data.store.record import DRAFT, RECORD
from mxla.errors import InputError

COMPRESSIONS = ("gz", "zst", "zstd", "bz2", "xz")
_FORMATS = {
    **dict.fromkeys(("jsonl", "ndjson", "json"), "json"),
    **dict.fromkeys(("txt", "text", "md", "markdown"), "text"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), "arrow"),
    **dict.fromkeys(("csv", "tsv"), "table"),
}
_ARCHIVES = ("zip", "tar", "tgz", "7z", "xlsx", "xls", "docx", "pdf")
# The only files that are left out of a folder under the rules of mxla 0.1 (`data.reader_version=1`).
_METADATA_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "readme.md")
_POINTER = b"version https://git-lfs.github.com/spec/"
_log = logging.getLogger(__name__)

# What a folder is wanted for, which decides the split to read. `training` takes the train split, with any validation
# split beside it. `evaluating` takes the first there is of validation, test and train. `converting`, which `mxla data`
# and calibration do, takes the train split, or the only one.
type Purpose = Literal["training", "evaluating", "converting"]


@dataclasses.dataclass(frozen=True)
class File:
    """A path on an fsspec file system."""

    system: fsspec.AbstractFileSystem
    path: str

    def __str__(self) -> str:
        return self.path if self.local else self.system.unstrip_protocol(self.path)

    @property
    def local(self) -> bool:
        return isinstance(self.system, LocalFileSystem)

    @property
    def name(self) -> str:
        """The base name in lower case, without a URL's query."""
        return posixpath.basename(self.path if self.local else self.path.partition("?")[0]).lower()

    @property
    def suffixes(self) -> list[str]:
        """The name's suffixes, last first, without purely numeric ones such as the Unix `split` command appends.

        Two empty strings follow, so that the first two entries always exist: a.jsonl.gz gives gz, jsonl, "", "".
        """
        return [part for part in reversed(self.name.split(".")[1:]) if not part.isdecimal()] + ["", ""]

    @property
    def compression(self) -> str | None:
        return self.suffixes[0] if self.suffixes[0] in COMPRESSIONS else None

    @property
    def format(self) -> str | None:
        """The format that the name stands for, also for a shard such as train.jsonl.aa, or None."""
        suffixes = self.suffixes[1:] if self.compression else self.suffixes
        suffix, before = suffixes[:2]
        is_shard = _FORMATS.get(before) == "json" and re.fullmatch(r"[a-f][a-z]|(part|shard)?[-_]?\d+", suffix)
        return _FORMATS.get(suffix, "json" if is_shard else None)

    @property
    def identity(self) -> str:
        """A name that is the same for every link to the file."""
        return os.path.realpath(self.path) if self.local else str(self)

    def stamp(self) -> tuple[str, int, str]:
        """Returns the file's identity, its size, and a text that changes whenever its content does."""
        with reaching(self):
            if self.local:
                status = os.stat(self.path)
                return self.identity, status.st_size, f"{status.st_mtime_ns}:{status.st_ctime_ns}"
            return self.identity, self.system.size(self.path) or 0, self.system.ukey(self.path)

    @property
    def holds_tokens(self) -> bool:
        return self.path.endswith((".bin", ".idx"))

    def open(self) -> BinaryIO:
        """Opens the file, local or remote, for reading bytes. The caller closes it."""
        return open(self.path, "rb") if self.local else self.system.open(self.path, "rb")

    def beside(self, suffix: str) -> "File":
        """Returns the file whose path is this one's followed by `suffix`."""
        return File(self.system, self.path + suffix)


class SourceFiles(NamedTuple):
    """The files of one source: raw files, and the prefixes of token files."""

    raw: list[File]
    prefixes: list[File]
    validation: "SourceFiles | None" = None  # The validation split that goes with a train split.
    part: Sequence[str] = ()  # Tells this selection from others of the same folder, in the token cache's key.
    notes: Sequence[tuple[int, str]] = ()  # What was read of a folder and what was left out, with levels for the log.

    @property
    def files(self) -> list[File]:
        return self.raw + self.prefixes

    def without(self, identities: Collection[str]) -> "SourceFiles":
        """Returns these files without those of the given identities, which are used for validation."""
        left_out = [str(file) for file in self.files if identities and file.identity in identities]
        if not left_out:
            return self
        raw = [file for file in self.raw if file.identity not in identities]
        prefixes = [file for file in self.prefixes if file.identity not in identities]
        note = f"data: not training on {len(left_out)} validation files, such as {left_out[0]}"
        return SourceFiles(raw, prefixes, part=[*self.part, *left_out], notes=[*self.notes, (logging.INFO, note)])

    def report(self) -> None:
        """Logs the notes on what was read and what was left out."""
        for level, note in self.notes:
            _log.log(level, "%s", note)


@contextlib.contextmanager
def reaching(place: object) -> Iterator[None]:
    """Turns any error inside the block into an `InputError` that says that `place` cannot be read."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each file system and decompressor has errors of its own.
        raise InputError(f"Cannot read {place}: {getattr(error, 'strerror', None) or error}") from None


def find_files(pattern: str, *, raw: bool = False, purpose: Purpose = "training", version: int = 2) -> SourceFiles:
    """Finds the files of a path: a file, a prefix of token files, a glob, or a folder's split for `purpose`.

    A name that is both a folder and a prefix means the folder if it ends in a slash, or with `raw`. `raw` also leaves
    out the token files of a folder that has raw files. `version` is `data.reader_version`: 1 keeps the rules of
    mxla 0.1, for the runs that began under it.

    Raises `InputError` if there is no file. What was read and left out is logged only by the result's `report`.
    """
    with reaching(pattern):
        if "://" in pattern:
            system, path = fsspec.url_to_fs(pattern)
        else:
            system = LocalFileSystem()
            path = os.path.abspath(os.path.expanduser(pattern))
        finder = _Finder(system, raw, purpose, version)
        if pattern and (raw or pattern.endswith("/")) and system.isdir(path):
            finder.add_folder(path)
        elif pattern:
            finder.add_matches(path)
        files = _deduplicated(finder.files)
        taken = {file.identity for file in files} if finder.validation else set()
        validation = [file for file in _deduplicated(finder.validation) if file.identity not in taken]
    if not files:
        raise InputError(f"There is no data at {pattern!r} (looked from {os.getcwd()}). Check the path.")
    source = _as_source_files(files)._replace(part=sorted(finder.chosen), notes=finder.notes)
    return (
        source._replace(validation=_as_source_files(validation)._replace(part=[VALIDATION])) if validation else source
    )


def refuse_pointer(file: File, size: int) -> None:
    """Refuses a Git LFS pointer: the three lines that a clone without LFS has in place of a large file."""
    if not 100 < size < 1024:  # No pointer has another size in bytes, so other files need not be opened.
        return
    with reaching(file), file.open() as stream:
        if stream.read(len(_POINTER)) == _POINTER:
            raise InputError(f"{file} is only a Git LFS pointer to its data: fetch that with `git lfs pull`.")


def _as_source_files(files: list[File]) -> SourceFiles:
    """Sorts files into raw files and prefixes of token files, and refuses archives and office documents."""
    files = [  # A record stands for its token files.
        File(file.system, file.path.removesuffix(RECORD) + ".idx") if file.path.endswith(RECORD) else file
        for file in files
    ]
    raw = [file for file in files if not file.holds_tokens]
    for file in raw:
        suffix = file.suffixes[1 if file.compression else 0]
        if file.format is None and suffix in _ARCHIVES:
            raise InputError(f"{file}: mxla does not read .{suffix} files. Unpack it, or save it as CSV or text.")
    prefixes = (File(file.system, file.path[:-4]) for file in files if file.holds_tokens)  # Without .bin or .idx.
    return SourceFiles(raw, list(dict.fromkeys(prefixes)))


class _Finder:
    """Collects the files of one source."""

    def __init__(self, system: fsspec.AbstractFileSystem, raw: bool, purpose: Purpose, version: int) -> None:
        self._system = system
        self._raw = raw
        self._purpose = purpose
        self._as_in_mxla_0_1 = version == 1  # That release knew no splits, and read all of a folder's data files.
        self.files: list[File] = []
        self.validation: list[File] = []
        self.chosen: set[str] = set()  # The splits that `files` come from.
        self.notes: list[tuple[int, str]] = []

    def add_matches(self, path: str) -> None:
        """Adds what the path names: a file, else a pair of token files, else a folder, else a glob."""
        system = self._system
        if system.isfile(path):
            self.files.append(File(system, path))
        elif pair := [File(system, path + suffix) for suffix in (".idx", ".bin") if system.isfile(path + suffix)]:
            if system.isdir(path):
                note = f"reading the token files {path}.bin and .idx; for the folder of that name, write {path}/"
                self.notes.append((logging.WARNING, note))
            self.files += pair
        elif system.isdir(path):
            self.add_folder(path)
        elif glob.has_magic(path):
            self._add_glob(path)

    def _add_glob(self, path: str) -> None:
        """Adds a glob's matches. Hidden files count only if the pattern spells out their dot."""
        root = posixpath.dirname(path[: min(path.index(sign) for sign in "*?[" if sign in path)])
        for match in sorted(self._system.glob(path), key=lambda match: match.split("/")):
            if "/." not in path.removeprefix(root) and not _visible(match.removeprefix(root)):
                continue
            if not self._system.isdir(match):
                self.files.append(File(self._system, match))
            elif self._as_in_mxla_0_1 or not path.endswith(("**", "**/*")):  # Those match its files too.
                self.add_folder(match, matched=True)
        self.notes.append((logging.INFO, f"data: {path}: {_counted(_deduplicated(self.files), UNSPLIT)}"))

    def add_folder(self, folder: str, *, matched: bool = False) -> None:
        """Adds a folder's data files. A folder without any is an error, unless a glob `matched` it."""
        folder = folder.rstrip("/")
        visible, paths = _list_folder(self._system, folder, as_in_mxla_0_1=self._as_in_mxla_0_1)
        files = [file for file in visible if file.format or file.path.endswith(".idx") or _has_index(file, paths)]
        if not self._as_in_mxla_0_1:
            files = [file for file in files if is_document(file.path.removeprefix(f"{folder}/"))]
        elif any(file.format != "text" and file.name not in _METADATA_FILES for file in files):
            files = [file for file in files if file.name not in _METADATA_FILES]
        if not files and not matched:
            raise InputError(
                f"{folder} holds no .{', .'.join(_FORMATS)} or .idx file, besides cards and licences. "
                "Name other text files with a glob."
            )
        if not self._as_in_mxla_0_1 and files:
            files = self._add_split(folder, files, paths)  # Only files in no split get the warning below.
        else:
            self.files += files
        if others := sorted({file.path for file in visible} - {file.path for file in files}):
            note = f"{folder}: left out {len(others)} other files, such as {posixpath.basename(others[0])}"
            self.notes.append((logging.WARNING, note))

    def _add_split(self, folder: str, files: list[File], paths: set[str]) -> list[File]:
        """Adds the folder's split that suits the purpose, and returns the files of all its splits.

        `files` are the folder's data files, and `paths` are those of all its files. For training, a validation split
        beside the train split goes to `self.validation`.
        """
        if self._raw:  # An earlier output may lie among the inputs.
            files = [file for file in files if not file.holds_tokens] or files
        start = len(folder) + 1
        dataset = DatasetFolder(
            self._system, folder, {path[start:] for path in paths}, (file.path[start:] for file in files)
        )
        splits: dict[str, list[File]] = {}
        for split, relative_paths in dataset.splits().items():
            in_order = sorted(relative_paths, key=lambda path: path.split("/"))
            splits[split] = [File(self._system, f"{folder}/{path}") for path in in_order]
        chosen = self._chosen(folder, list(splits))
        used = [chosen]
        self.chosen.add(chosen)
        self.files += splits[chosen]
        if (chosen, self._purpose) == (TRAIN, "training") and VALIDATION in splits:
            self.validation += splits[VALIDATION]
            used.append(VALIDATION)
        for split in used:
            _require_each_once(splits[split], paths, is_split=split != UNSPLIT)
        if chosen != TEST:
            held_out = {file.path for split in (VALIDATION, TEST) if split != chosen for file in splits.get(split, ())}
            if both := [file for file in splits[chosen] if file.path in held_out]:
                raise InputError(f"{both[0]} is in the {chosen} split of {folder} and in another: {BY_NAME}.")
        counts = [
            _counted(splits[split], split) + ("" if split in used else " (left out)")
            for split in (UNSPLIT, TRAIN, VALIDATION, TEST)
            if split in splits
        ]
        self.notes.append((logging.INFO, f"data: {folder}: {', '.join(counts)}"))
        return [file for split_files in splits.values() for file in split_files]

    def _chosen(self, folder: str, splits: list[str]) -> str:
        """Chooses, among a folder's splits, the one to read for the purpose."""
        wanted = [VALIDATION, TEST, TRAIN, UNSPLIT] if self._purpose == "evaluating" else [TRAIN, UNSPLIT]
        if len(splits) == 1 and (self._purpose == "converting" or splits[0] in splits_in(posixpath.basename(folder))):
            wanted = splits  # Converting takes any lone split. A folder such as test/ was asked for by name.
        for split in wanted:
            if split in splits:
                return split
        present = f"only a {' and a '.join(splits)} split" if splits else "no split"
        raise InputError(f"By its files' names or its own list, {folder} has {present}, and no train split: {BY_NAME}.")


def _counted(files: list[File], split: str) -> str:
    """Returns a phrase such as "3 train files", in which a pair of token files counts once."""
    count = sum(not file.path.endswith((".bin", RECORD)) for file in files)
    noun = "file" if count == 1 else "files"
    return f"{count:,} {noun}" if split == UNSPLIT else f"{count:,} {split} {noun}"


def _require_each_once(files: list[File], present: set[str], *, is_split: bool) -> None:
    """Refuses a listed file that is missing, a file beside its compressed copy, and a split in two formats.

    `present` holds the paths that exist. `is_split` is false for the files of a folder without splits.
    """
    first: dict[str, File] = {}
    for file in files:
        if file.path not in present:
            raise InputError(f"{file} is missing, though its dataset lists it: fetch it again, or {BY_NAME}.")
        stem = posixpath.splitext(file.path)[0] if file.compression else file.path
        bare, suffix = posixpath.splitext(stem)
        if is_split and suffix[1:].lower() in _FORMATS and splits_in(posixpath.basename(bare)):
            stem = bare  # So train.jsonl and train.parquet clash, but a.jsonl and a.parquet do not.
        if (other := first.setdefault(stem, file)) != file:
            raise InputError(f"{other} and {file} seem to be the same documents in two forms: {BY_NAME}.")


def _deduplicated(files: list[File]) -> list[File]:
    """Keeps each file once: links reach a file again, and `**` matches a folder and then its files."""
    first: dict[str, File] = {}
    for file in files:
        first.setdefault(file.identity, file)
    return list(first.values())


def _visible(relative: str) -> bool:
    """Whether no part of the path is hidden, a draft of mxla's or macOS's archive metadata."""
    return not any(part.startswith(".") or part.endswith(DRAFT) or part == "__MACOSX" for part in relative.split("/"))


def _list_folder(
    system: fsspec.AbstractFileSystem, folder: str, *, as_in_mxla_0_1: bool
) -> tuple[list[File], set[str]]:
    """Returns a folder's visible files in sorted order, and the paths of all its files, at any depth.

    Hidden files and records are not visible. Nor is a training run's folder within it, which is known by having both
    metrics.jsonl and config.yaml.
    """
    if isinstance(system, LocalFileSystem):  # Unlike `find`, this follows links to folders.
        paths = {path for path in glob.glob(f"{glob.escape(folder)}/**", recursive=True) if not os.path.isdir(path)}
    else:
        paths = set(system.find(folder))
    candidates = (path.removesuffix("metrics.jsonl") for path in paths if path.endswith("metrics.jsonl"))
    if not as_in_mxla_0_1:  # It took X_metrics.jsonl beside X_config.yaml for a run too, and left out all of X_*.
        candidates = (run for run in candidates if run.endswith("/"))
    runs = tuple(run for run in candidates if f"{run}config.yaml" in paths and run != f"{folder}/")
    visible = [
        File(system, path)
        for path in sorted(paths, key=lambda path: path.split("/"))
        if _visible(path.removeprefix(folder)) and not path.startswith(runs) and not path.endswith(RECORD)
    ]
    return visible, paths


def _has_index(file: File, paths: set[str]) -> bool:
    """Whether the file is a .bin whose .idx is among the paths."""
    return file.path.endswith(".bin") and f"{file.path[:-4]}.idx" in paths
