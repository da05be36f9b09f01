"""Tells which files of a folder make up which split, by the conventions of Hugging Face's `datasets` library.

`files.py` calls it when a data path names a folder. A dataset that lists its own files is read by that list: the JSON
that `save_to_disk` or `load_dataset` leaves, or the YAML header of its card (README.md). In any other folder the names
of the files decide. An argument `folder` or `base` is relative to the root, and is empty or ends in a slash.
"""

import collections
import json
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import fsspec
import yaml
from fsspec.utils import glob_translate

from mxla.errors import InputError

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"
UNSPLIT = "whole"  # The only key of a `FilesBySplit` if the dataset has no splits.
BY_NAME = "name the files that you want, or a glob of them"  # The remedy that most errors here end with.
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "dev", "val"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), TEST),
}
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*")  # The Hub's data/train-00000-of-00004.parquet.
_CARD = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)  # The YAML header of a README.md.
_LISTS = ("dataset_dict.json", "state.json", "dataset_info.json", "README.md")  # They may list a dataset's files.
_METADATA = (*_LISTS, "dataset_infos.json", "config.json", "croissant.json")
# The names, without their suffix, of licences, READMEs and other text files that are not data.
_NOTICE = re.compile(
    r"""
    (?i:
        (data(set)?[-_]?)?
        (licen[cs]es?|copying|copyright|notice|citation|changelog|contributing|code[-_]of[-_]conduct|terms[-_]of[-_]use
            |data(set)?[-_]?(card|sheet|statement)|model[-_]?card)
        ([-_.]([a-z]{2}([-_][a-z]{2,4})?|(mit|apache|bsd|gpl|cc)\b.*))?  # A language, or a licence's name.
        |(\D*[-_. ])?readme([-_. ]\D*)?
    )
    # These count only in capitals: license_plates.txt and terms.txt are documents.
    |(README|LICEN[CS]E|NOTICE)[-_.].*|AUTHORS|CONTRIBUTORS|CREDITS|CHANGES|TERMS|ATTRIBUTIONS?|ACKNOWLEDGE?MENTS
    """,
    re.VERBOSE,
)
# Files that likely describe the data, so that leaving them out of all splits is no reason to refuse.
_SUMMARY = re.compile(r"(meta(data)?|stat(istic)?s|manifest|schema|info)\.json", re.IGNORECASE)

type FilesBySplit = dict[str, list[str]]  # Paths relative to the folder.


def is_document(path: str) -> bool:
    """Whether a file may hold data. Cards, licences and the files in which libraries describe a dataset do not."""
    *folders, name = path.split("/")
    stem, suffix = posixpath.splitext(name)
    if name.lower() in _METADATA or any(part == "LICENSES" or part.startswith("__") for part in folders):
        return False
    return not (suffix.lower() in (".md", ".markdown", ".txt", ".text") and _NOTICE.fullmatch(stem))


def splits_in(name: str) -> set[str]:
    """Returns the splits that the words of a file's or folder's name stand for."""
    return {_SPLIT_OF_WORD[word] for word in re.split(r"[-._ 0-9]+", name.lower()) if word in _SPLIT_OF_WORD}


class DatasetFolder:
    """A folder that holds a dataset, whose files `splits` assigns to train, validation and test.

    `paths` are all of the folder's files, relative to `root`. `documents` are those that may hold data.
    """

    def __init__(
        self, system: fsspec.AbstractFileSystem, root: str, paths: Collection[str], documents: Iterable[str]
    ) -> None:
        self._system = system
        self._root = root
        self._paths = paths
        self._documents = list(documents)

    def splits(self) -> FilesBySplit:
        """Returns the files of each split there is, under `TRAIN`, `VALIDATION` and `TEST`, or all under `UNSPLIT`.

        A file that is in no split is not to be read. One that the dataset lists may be missing, which the caller must
        check. Raises `InputError` if the dataset's list is damaged, or if the list or the names are ambiguous.
        """
        splits: FilesBySplit = collections.defaultdict(list)
        listing_folders: list[str] = []  # The subfolders that are datasets with a list of their own files.
        folders = {posixpath.dirname(path) for path in self._paths if posixpath.basename(path) in _LISTS}
        for folder in sorted(posixpath.join(folder, "") for folder in folders):
            if folder.startswith(tuple(listing_folders)):
                continue
            folder_splits = self._listed_splits(folder)
            if folder_splits is None:
                continue
            if not folder:  # The root's own list is the whole answer.
                return folder_splits
            listing_folders.append(folder)
            # A dataset inside a folder such as test/ is held out whole, whatever it calls its own splits.
            enclosing_split = _split_of_folder(folder)
            for split, paths in folder_splits.items():
                if enclosing_split in (VALIDATION, TEST):
                    split = enclosing_split
                splits[TRAIN if split == UNSPLIT else split] += paths
        named = self._by_names("", [path for path in self._documents if not path.startswith(tuple(listing_folders))])
        if not splits:
            return named
        for split, paths in named.items():
            splits[TRAIN if split == UNSPLIT else split] += paths
        return dict(splits)

    def _listed_splits(self, folder: str) -> FilesBySplit | None:
        """Returns the splits of a dataset that lists its own files, or None if `folder` has no list."""
        for read in (self._from_saved_dict, self._from_saved_dataset, self._from_cache, self._from_card):
            try:
                splits = read(folder)
            except (AttributeError, KeyError, TypeError) as error:
                raise InputError(
                    f"{self._shown_path(folder)} lists its files in a way that mxla cannot read ({error!r}): {BY_NAME}."
                ) from None
            if splits is not None:
                return splits
        return None

    def _from_saved_dict(self, folder: str) -> FilesBySplit | None:
        """Reads the list that `DatasetDict.save_to_disk` writes."""
        if (names := self._json(folder + "dataset_dict.json").get("splits")) is None:
            return None
        splits = {}
        for name in names:
            if (saved := self._from_saved_dataset(f"{folder}{name}/")) is None:
                raise self._missing(f"{folder}{name}/state.json", folder)
            splits[name] = saved[UNSPLIT]
        return self._as_standard_splits(splits, folder)

    def _from_saved_dataset(self, folder: str) -> FilesBySplit | None:
        """Reads the list that `Dataset.save_to_disk` writes."""
        if (entries := self._json(folder + "state.json").get("_data_files")) is None:
            return None
        return {UNSPLIT: [folder + entry["filename"] for entry in entries]}

    def _from_cache(self, folder: str) -> FilesBySplit | None:
        """Reads the list of `load_dataset`'s cache, which also holds the results of `map` and `filter`."""
        info = self._json(folder + "dataset_info.json")
        splits = {}
        stem = info.get("dataset_name") or info.get("builder_name")
        if not isinstance(info.get("splits"), dict):
            return None
        for name, split in info["splits"].items():
            count = len(split.get("shard_lengths") or ())
            tails = [f"-{n:05d}-of-{count:05d}" for n in range(count)] if count > 1 else [""]
            splits[name] = [f"{folder}{stem}-{name}{tail}.arrow" for tail in tails]
        if not any(path in self._paths for paths in splits.values() for path in paths):
            return None  # The description was copied to files of another form.
        return self._as_standard_splits(splits, folder)

    def _from_card(self, folder: str) -> FilesBySplit | None:
        """Reads the files of the default one of the `configs` in the dataset's card, README.md."""
        if not (configs := self._configs(folder)):
            return None
        defaults = [
            config
            for config in configs
            if len(configs) == 1 or config.get("default") or config.get("config_name") == "default"
        ]
        if len(defaults) != 1:
            names = ", ".join(str(config.get("config_name")) for config in configs[:5])
            raise InputError(
                f"{self._shown_path(folder)} holds {len(configs)} configurations of a dataset, such as {names}, "
                f"and its card has no one default: name the folder of one, or {BY_NAME}."
            )
        base = posixpath.normpath(posixpath.join(folder, defaults[0].get("data_dir") or "."))
        base = "" if base == "." else base + "/"
        if (data_files := defaults[0].get("data_files")) is None:
            return self._by_names(base, [path for path in self._documents if path.startswith(base)])
        if isinstance(data_files, list) and all(isinstance(entry, dict) for entry in data_files):
            data_files = {str(entry["split"]): entry["path"] for entry in data_files}
        patterns = data_files if isinstance(data_files, dict) else {TRAIN: data_files}
        splits = self._as_standard_splits(
            {name: self._matching(base, split_patterns) for name, split_patterns in patterns.items()}, folder
        )
        if splits.get(TRAIN, splits.get(UNSPLIT)) == []:
            raise self._missing(f"the train split's files ({data_files})", folder)
        return {split: paths for split, paths in splits.items() if paths}

    def _configs(self, folder: str) -> list[dict[str, Any]]:
        """Returns the `configs` in the YAML header of the dataset's card."""
        header = _CARD.match(self._text(folder + "README.md"))
        if not header or not re.search(r"^configs\s*:", header[1], re.MULTILINE):
            return []
        try:
            configs = yaml.safe_load(header[1])["configs"]
        except yaml.YAMLError as error:
            raise InputError(
                f"{self._shown_path(folder)}/README.md is not valid YAML: mend it, or {BY_NAME}. {error}"
            ) from None
        return [config for config in configs or () if isinstance(config, dict)]  # Old cards list only names.

    def _matching(self, base: str, patterns: str | list[str]) -> list[str]:
        """Expands a card's globs. A path without wildcards is kept even if missing, so that reading it fails."""
        paths = []
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            pattern = posixpath.normpath(pattern)
            if not re.search(r"[*?\[]", pattern):
                paths.append(base + pattern)
                continue
            # `glob_translate` takes `**` only as a whole part of a path, so `**.json` becomes `**/*.json`.
            wanted = re.compile(re.escape(base) + glob_translate(re.sub(r"\*\*(?=[^/])", "**/*", pattern)))
            paths += filter(wanted.match, self._documents)
        return paths

    def _as_standard_splits(self, named: Mapping[str, list[str]], folder: str) -> FilesBySplit:
        """Maps a dataset's split names, such as `train_sft` and `dev`, to the usual three.

        If no name stands for the train split, the splits whose names stand for nothing are trained on.
        """
        splits: FilesBySplit = {}
        for split in (TRAIN, VALIDATION, TEST):
            names = [split] if split in named else [name for name in named if splits_in(name) == {split}]
            if split == TRAIN and len(names) > 1:
                raise InputError(f"{self._shown_path(folder)} has the train splits {', '.join(names)}: {BY_NAME}.")
            if names:
                splits[split] = [path for name in names for path in named[name]]
        if TRAIN not in splits and (others := [name for name in named if not splits_in(name)]):
            splits[TRAIN if splits else UNSPLIT] = [path for name in others for path in named[name]]
        return splits

    def _by_names(self, base: str, paths: list[str]) -> FilesBySplit:
        """Assigns files to splits by their paths.

        Shards in the Hub's naming come first. Without any, a file is in the split that its folder names, or else in the
        one that its own name does.
        """
        shards: FilesBySplit = collections.defaultdict(list)
        for path in paths:
            if shard := _SHARD.fullmatch(path.removeprefix(base)):
                shards[shard[1]].append(path)
        if shards:
            splits = self._as_standard_splits(shards, base)
            names = [path.removeprefix(base) for path in paths]
            rest = [name for name in names if not _SHARD.fullmatch(name)]
            others = [base + name for name in rest if _split_of_folder(name) not in (VALIDATION, TEST)]
            self._require_train_outweighs(splits.get(TRAIN) or splits.get(UNSPLIT, []), others)
            return splits
        by_folder = _grouped(paths, lambda path: _split_of_folder(posixpath.dirname(path.removeprefix(base))))
        by_file = _grouped(by_folder.pop(None, []), self._split_of_file)
        others = by_file.pop(None, [])  # They are trained on only if no name stands for the train split.
        self._refuse_merges_beside_parts(by_file.get(TRAIN, []), by_folder.get(TRAIN, []))
        # A folder such as training_data/ may hold a train.jsonl and a test.jsonl.
        # Without a train file in it, all its files are trained on, whatever their names.
        inner = _grouped(by_folder.get(TRAIN, []), lambda path: _only(splits_in(posixpath.basename(path))))
        if TRAIN in inner:
            by_folder[TRAIN] = inner.pop(TRAIN) + inner.pop(None, [])
        else:
            inner = {}
        splits = {}
        for split, split_paths in (*by_folder.items(), *inner.items(), *by_file.items()):
            splits.setdefault(str(split), []).extend(split_paths)
        if TRAIN in splits:
            self._require_train_outweighs(splits[TRAIN], others)
        elif others:
            splits[TRAIN if splits else UNSPLIT] = others
        return splits

    def _refuse_merges_beside_parts(self, files: list[str], in_folders: list[str]) -> None:
        """Refuses a file such as train.jsonl beside a folder train/ of its parts."""
        folders = {posixpath.dirname(path) for path in in_folders}
        for path in files:
            folder, name = posixpath.split(path)
            if (twin := posixpath.join(folder, name.partition(".")[0])) in folders:
                raise InputError(f"{self._shown_path(path)} and {twin}/ may be the same documents twice: {BY_NAME}.")

    def _split_of_file(self, path: str) -> str | None:
        """Returns the split that a file's name stands for, and refuses a name that stands for two."""
        splits = splits_in(posixpath.basename(path))
        if len(splits) > 1:
            raise InputError(
                f"The name of {self._shown_path(path)} stands for the {' and the '.join(sorted(splits))} split: "
                f"rename it, or {BY_NAME}."
            )
        return _only(splits)

    def _require_train_outweighs(self, train: list[str], others: list[str]) -> None:
        """Refuses a `train` split that has fewer bytes than the `others`, the files that it would leave unread.

        That happens when a name misleads, as when one of many books is called `basic training.txt`.
        """
        others = [path for path in others if not _SUMMARY.fullmatch(posixpath.basename(path))]
        if not (train and others):
            return
        left_out = self._size(others)
        read = self._size(train)
        if left_out > read:
            raise InputError(
                f"By its name, {self._shown_path(train[0])} is in the train split. That has {read:,} bytes, and would "
                f"leave out {len(others):,} {'files' if others[1:] else 'file'} of {left_out:,} bytes in no split, "
                f"such as {others[0]}. Give each dataset's folder as a source of its own, or {BY_NAME}: "
                f"'{self._shown_path('**')}' reads all, test splits too."
            )

    def _size(self, paths: Iterable[str]) -> int:
        return sum(self._system.sizes([f"{self._root}/{path}" for path in paths]))

    def _text(self, path: str) -> str:
        """Returns a file's text, or "" if there is no such file."""
        if path not in self._paths:
            return ""
        return self._system.read_text(f"{self._root}/{path}", encoding="utf-8-sig", errors="replace")

    def _json(self, path: str) -> dict[str, Any]:
        """Returns the object in a JSON file. It is empty if the file is missing or holds another type."""
        try:
            value = json.loads(self._text(path)) if path in self._paths else {}
        except ValueError as error:
            raise InputError(f"{self._shown_path(path)} is damaged ({error}): copy it again, or {BY_NAME}.") from None
        return value if isinstance(value, dict) else {}

    def _shown_path(self, path: str) -> str:
        return f"{self._system.unstrip_protocol(self._root).removeprefix('file://')}/{path}".rstrip("/")

    def _missing(self, what: str, folder: str) -> InputError:
        return InputError(f"The dataset {self._shown_path(folder)} lacks {what}: fetch it again, or {BY_NAME}.")


def _split_of_folder(folder: str) -> str | None:
    """Returns the split that a path's outermost folder with a split's name stands for, or None.

    A name that stands for two splits, such as train_test_split, is passed over.
    """
    return next((split for name in folder.split("/") if (split := _only(splits_in(name)))), None)


def _only(splits: set[str]) -> str | None:
    """Returns the set's one member, or None if it has none or several."""
    return next(iter(splits)) if len(splits) == 1 else None


def _grouped(paths: Iterable[str], split_of: Callable[[str], str | None]) -> dict[str | None, list[str]]:
    groups: dict[str | None, list[str]] = {}
    for path in paths:
        groups.setdefault(split_of(path), []).append(path)
    return groups
