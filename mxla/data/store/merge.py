"""Joins token files."""

import dataclasses
import logging
import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mxla.data.store.indexed import Extent, IndexedWriter, open_indexed
from mxla.data.store.overlaps import SourcePart, keys_of, refuse_overlaps
from mxla.data.store.record import (
    Provenance,
    TokenRecord,
    draft_folder,
    locked,
    publish,
    read_record,
    require_replaceable,
)
from mxla.errors import InputError

_DOCUMENTS_AT_ONCE = 2**20
_log = logging.getLogger(__name__)


def merge(inputs: Sequence[Path], prefix: Path, made_from: Sequence[str] = ()) -> Extent:
    """`made_from` are the inputs as the command names them."""
    files = [open_indexed(path) for path in inputs]
    records = {path: record for path, file in zip(inputs, files, strict=True) if (record := read_record(path, file))}
    if prefix.resolve() in [path.resolve() for path in inputs]:
        raise InputError(f"{prefix} is one of the inputs: choose another --out.")
    for path, record in records.items():
        other, first = next(iter(records.items()))
        if (record.fingerprint, record.end) != (first.fingerprint, first.end):
            raise InputError(
                f"{other} was made with the tokenizer {first.tokenizer}, but {path} with another, or with another "
                f"end token ({record.tokenizer}). Prepare one of them again."
            )
    modes = {file.modes is not None: path for path, file in zip(inputs, files, strict=True) if len(file.lengths)}
    if len(modes) > 1:
        raise InputError(
            f"{modes[True]} holds conversations or other marked sequences, but {modes[False]} plain text. "
            "Give them to `mxla train` as two sources instead."
        )
    pieces = [
        SourcePart.of_tokens(str(path), str(path), path, file, records.get(path))
        for path, file in zip(inputs, files, strict=True)
    ]
    refuse_overlaps(pieces)
    contents = [key for record in records.values() for key in keys_of(record)]
    counts = sum(len(file.tokens) for file in files), sum(len(file.documents) - 1 for file in files)
    unknown = [path for path in inputs if path not in records]
    if records and unknown:
        _log.warning("%s has no record of its tokenizer, so the output has none either", unknown[0])
    with locked(prefix):
        require_replaceable(prefix, Provenance(made_from, contents, lambda old: (old.tokens, old.documents) == counts))
        for path, file in zip(inputs, files, strict=True):
            if path in records and zlib.crc32(file.tokens.data) != records[path].checksum:
                raise InputError(f"{path}.bin fails its checksum: copy or prepare it again.")
        shutil.rmtree(draft_folder(prefix))
        try:
            with IndexedWriter(draft_folder(prefix), np.result_type(*(file.tokens for file in files))) as writer:
                for file in files:
                    for start in range(0, len(file.documents) - 1, _DOCUMENTS_AT_ONCE):
                        edges = file.documents[start : start + _DOCUMENTS_AT_ONCE + 1]
                        part, tokens = slice(edges[0], edges[-1]), slice(*file.offsets(edges[[0, -1]]))
                        marks = None if file.modes is None else file.modes[part]
                        writer.add(file.tokens[tokens], file.lengths[part], np.diff(edges), marks)
                writer.finish(modes=True in modes)
        except BaseException:
            shutil.rmtree(draft_folder(prefix))
            raise
        joined = None
        if not unknown:
            joined = _joined(list(records.values()), writer.extent)
            joined = dataclasses.replace(joined, made_from=list(made_from), contents=contents)
        publish(prefix, joined)
    return writer.extent


def _joined(records: Sequence[TokenRecord], extent: Extent) -> TokenRecord:
    first, skipped = records[0], (sum(record.empty for record in records), sum(record.bad for record in records))
    counts = extent.documents, extent.tokens, extent.checksum
    return TokenRecord(first.tokenizer, first.fingerprint, first.end, first.supervised, *counts, *skipped)
