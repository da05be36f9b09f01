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
    """A raw file, or a pair of token files."""

    source: str
    name: str
    keys: Sequence[str]  # Two pieces with a key in common hold the same documents.
    raw: tuple[File, str | None] | None = None  # With the key of its text.
    tokens: np.ndarray | None = None
    untold: bool = False  # No record says what these tokens were made from, so they may be a merge.
    blend: str | None = None  # The pieces of one blend may overlap each other.

    @classmethod
    def of_raw(cls, source: str, file: File, text_key: str | None = None) -> "SourcePart":
        return cls(source, str(file), [file.identity], raw=(file, text_key))

    @classmethod
    def of_tokens(
        cls, source: str, name: str, prefix: Path, indexed: Indexed, record: TokenRecord | None
    ) -> "SourcePart":
        keys = [os.path.realpath(f"{prefix}.bin"), *(keys_of(record) if record else ())]
        return cls(source, name, keys, tokens=indexed.tokens, untold=not (record and record.contents))


def raw_key(stamp: tuple[str, int, str], text_key: str | None) -> str:
    """Stands for the documents under one key of a raw file, as the file is now."""
    return hashlib.sha256(json.dumps([stamp, text_key]).encode()).hexdigest()[:16]


def keys_of(record: TokenRecord) -> list[str]:
    """Those of its raw files and of the parts that were merged into it, and one that copies of it share."""
    return [*record.contents, f"{record.checksum:08x}-{record.tokens}-{record.inputs}"]


def refuse_overlaps(pieces: Sequence[SourcePart]) -> None:
    """Refuses a file that is there twice, token files beside their raw files, and parts beside their merge."""
    for first, second in _overlaps(pieces):
        if first.blend is None or first.blend != second.blend:
            what = f"both hold {first.name}"
            if first.name != second.name:
                what = f"{first.name} and {second.name} hold the same documents, or some of them"
            where = f"The sources {first.source} and {second.source} overlap"
            if first.source == second.source:
                where = f"The source {first.source} has documents twice"
                what = "it is given twice" if first.name == second.name else what
            raise InputError(f"{where}: {what}. Leave one out. To see a source more often, use data.weights.")


def _overlaps(pieces: Sequence[SourcePart]) -> Iterator[tuple[SourcePart, SourcePart]]:
    any_prepared = any(piece.tokens is not None and not piece.untold for piece in pieces)
    owners: dict[str, int] = {}
    for index, piece in enumerate(pieces):
        keys = list(piece.keys)
        if piece.raw and any_prepared:
            keys.append(raw_key(piece.raw[0].stamp(), piece.raw[1]))
        for key in keys:
            if (owner := owners.setdefault(key, index)) != index:
                yield pieces[owner], piece
    for step in (1, -1):
        yield from _merges(pieces, step)


def _merges(pieces: Sequence[SourcePart], step: int) -> Iterator[tuple[SourcePart, SourcePart]]:
    """A merge without a record of its parts shows by beginning with one or, read backwards, by ending with one."""
    alike = collections.defaultdict(list)
    for piece in pieces:
        if piece.tokens is not None and len(piece.tokens) >= _EDGE:
            alike[tuple(piece.tokens[::step][:_EDGE].tolist())].append((piece, piece.tokens[::step]))
    for group in alike.values():
        whole, tokens = max(group, key=lambda entry: (entry[0].untold, len(entry[1])))
        for piece, own in group if whole.untold else ():
            if len(own) < len(tokens) and all(np.array_equal(own[part], tokens[part]) for part in probes(len(own))):
                yield piece, whole
