"""Finds the same documents in two places among a command's sources, without reading their files whole."""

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

_EDGE = 16  # Tokens at either end of a file, by which the candidates for its merge are found.


class SourcePart(NamedTuple):
    """One raw file or one pair of token files of a source, described for `refuse_overlaps`."""

    source: str
    name: str
    keys: Sequence[str]  # Two parts with a key in common hold the same documents.
    raw: tuple[File, str | None] | None = None  # The raw file, and the key or column that holds its text.
    tokens: np.ndarray | None = None
    may_be_merge: bool = False  # No record says what these tokens were made from, so they may be a merge.
    blend: str | None = None  # The parts of one blend may overlap each other.

    @classmethod
    def of_raw(cls, source: str, file: File, text_key: str | None = None) -> "SourcePart":
        return cls(source, str(file), [file.identity], raw=(file, text_key))

    @classmethod
    def of_tokens(
        cls, source: str, name: str, prefix: Path, indexed: Indexed, record: TokenRecord | None
    ) -> "SourcePart":
        keys = [os.path.realpath(f"{prefix}.bin"), *(content_keys(record) if record else ())]
        return cls(source, name, keys, tokens=indexed.tokens, may_be_merge=not (record and record.contents))


def raw_key(stamp: tuple[str, int, str], text_key: str | None) -> str:
    """Returns a key for the documents under one `text_key` of a raw file, as the file is now."""
    return hashlib.sha256(json.dumps([stamp, text_key]).encode()).hexdigest()[:16]


def content_keys(record: TokenRecord) -> list[str]:
    """Returns the keys of a token file's raw files and merged parts, and one that its copies share."""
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
    any_prepared = any(part.tokens is not None and not part.may_be_merge for part in parts)
    owners: dict[str, int] = {}
    for index, part in enumerate(parts):
        keys = list(part.keys)
        if part.raw and any_prepared:
            keys.append(raw_key(part.raw[0].stamp(), part.raw[1]))
        for key in keys:
            if (owner := owners.setdefault(key, index)) != index:
                yield parts[owner], part
    for step in (1, -1):
        yield from _merges(parts, step)


def _merges(parts: Sequence[SourcePart], step: int) -> Iterator[tuple[SourcePart, SourcePart]]:
    """Yields each part with a merge that begins with it or, for `step` -1, ends with it.

    This finds the merges that have no record of their parts.
    """
    by_first_tokens = collections.defaultdict(list)
    for part in parts:
        if part.tokens is not None and len(part.tokens) >= _EDGE:
            by_first_tokens[tuple(part.tokens[::step][:_EDGE].tolist())].append((part, part.tokens[::step]))
    for group in by_first_tokens.values():
        merged, merged_tokens = max(group, key=lambda entry: (entry[0].may_be_merge, len(entry[1])))
        if not merged.may_be_merge:
            continue
        for part, tokens in group:
            if len(tokens) < len(merged_tokens) and all(
                np.array_equal(tokens[probe], merged_tokens[probe]) for probe in probes(len(tokens))
            ):
                yield part, merged
