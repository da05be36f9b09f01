"""Finds the same documents in two places among a command's sources, without reading their files whole.

Such data would be trained on twice, or leak from training into validation, so it is refused. A *source* is one entry of
the data paths. It consists of *raw files* of text, such as .jsonl, and of *token files*, which are .bin/.idx pairs. A
*merge* is a token file that concatenates others. A token file that mxla wrote has a JSON *record* beside it, which says
what it was made from.

A file's *keys* are strings that identify its documents, and two files with a key in common overlap. They have nothing
to do with `text_key`, which is the JSON key or the column that holds a raw file's text.
"""

import collections
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mxla.data.readers.files import File
from mxla.data.store.indexed import Indexed, probes
from mxla.data.store.record import TokenRecord
from mxla.errors import InputError

_EDGE = 16  # Token files that share so many first or last tokens are compared further, as one may be a merge.


class SourcePart(NamedTuple):
    """One raw file or one pair of token files of a source, described for `refuse_overlaps`."""

    source: str  # The source, as messages name it.
    name: str  # The file, as messages name it.
    keys: Sequence[str]
    raw: tuple[File, str | None] | None = None  # The raw file, and its `text_key`.
    tokens: np.ndarray | None = None  # A token file's memory-mapped ids.
    may_be_merge: bool = False  # No record says what these tokens were made from, so they may be a merge.
    # Parts with the same value here may overlap. As in Megatron, a blend under `data.order=megatron` may repeat a file.
    blend: str | None = None

    @classmethod
    def of_raw(cls, source: str, file: File, text_key: str | None = None) -> "SourcePart":
        """Describes a raw file, whose only key is its resolved path."""
        return cls(source, str(file), [file.identity], raw=(file, text_key))

    @classmethod
    def of_tokens(
        cls, source: str, name: str, prefix: Path, indexed: Indexed, record: TokenRecord | None
    ) -> "SourcePart":
        """Describes token files, whose keys are the .bin file's resolved path and those that their record gives."""
        keys = [os.path.realpath(f"{prefix}.bin"), *(content_keys(record) if record else ())]
        return cls(source, name, keys, tokens=indexed.tokens, may_be_merge=not (record and record.contents))


def raw_key(stamp: tuple[str, int, str], text_key: str | None) -> str:
    """Returns a key for the documents that a raw file holds under `text_key`.

    `stamp` is the file's resolved path, its size and its version, so the key changes when the file does. `prepare.py`
    stores these keys in a record's `contents`, so a change of the formula hides overlaps with existing token files.
    """
    return hashlib.sha256(json.dumps([stamp, text_key]).encode()).hexdigest()[:16]


def content_keys(record: TokenRecord) -> list[str]:
    """Returns the keys of the raw files and merged parts that a token file holds, and one that its copies share."""
    return [*record.contents, f"{record.checksum:08x}-{record.tokens}-{record.inputs}"]


def refuse_overlaps(parts: Sequence[SourcePart]) -> None:
    """Refuses a file that is there twice, token files beside their raw files, and parts beside their merge."""
    for first, second in _overlaps(parts):
        if first.blend is None or first.blend != second.blend:
            what = f"both hold {first.name}"
            if first.name != second.name:
                what = f"{first.name} and {second.name} hold the same documents, or some of them"
            where = f"The sources {first.source} and {second.source} overlap"
            if first.source == second.source:
                where = f"The source {first.source} has documents twice"
                what = "it is given twice" if first.name == second.name else what
            raise InputError(f"{where}: {what}. Leave one out. To see a source more often, use data.weights.")


def _overlaps(parts: Sequence[SourcePart]) -> Iterator[tuple[SourcePart, SourcePart]]:
    """Yields pairs of parts that hold the same documents."""
    # A raw file's `raw_key` can only match a token file whose record lists what it was made from.
    any_prepared = any(part.tokens is not None and not part.may_be_merge for part in parts)
    owners: dict[str, int] = {}  # The index of the first part that has each key.
    for index, part in enumerate(parts):
        keys = list(part.keys)
        if part.raw and any_prepared:
            file, text_key = part.raw
            keys.append(raw_key(file.stamp(), text_key))
        for key in keys:
            if (owner := owners.setdefault(key, index)) != index:
                yield parts[owner], part
    for direction in (1, -1):
        yield from _merges(parts, direction)


def _merges(parts: Sequence[SourcePart], direction: int) -> Iterator[tuple[SourcePart, SourcePart]]:
    """Yields `(part, merge)` for token files that a longer one begins with or, for `direction=-1`, ends with.

    This finds the merges that have no record of their parts. Among files with the same first tokens, only the longest
    that may be a merge is taken for one. Only `probes`, some evenly spread slices, are compared.
    """
    by_first_tokens = collections.defaultdict(list)
    for part in parts:
        if part.tokens is not None and len(part.tokens) >= _EDGE:
            tokens = part.tokens[::direction]
            by_first_tokens[tuple(tokens[:_EDGE].tolist())].append((part, tokens))
    for group in by_first_tokens.values():
        merged, merged_tokens = max(group, key=lambda entry: (entry[0].may_be_merge, len(entry[1])))
        if not merged.may_be_merge:
            continue
        for part, tokens in group:
            if len(tokens) < len(merged_tokens) and all(
                np.array_equal(tokens[probe], merged_tokens[probe]) for probe in probes(len(tokens))
            ):
                yield part, merged
