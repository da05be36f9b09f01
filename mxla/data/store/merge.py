"""Joins token files (.bin and .idx pairs) into one pair for `mxla data merge`, like Megatron's `merge_datasets.py`.

A pair is named by its prefix. One that mxla wrote also has a *record*, PREFIX.mxla.json, with its tokenizer, counts,
checksum and origin. The output is written in a draft folder, and moved into place (published) once it is complete.
"""

import dataclasses
import logging
import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mxla.data.store.indexed import Extent, IndexedWriter, open_indexed
from mxla.data.store.overlaps import SourcePart, content_keys, refuse_overlaps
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
    """Concatenates the token files `inputs` into `prefix`, and returns the output's counts and checksum.

    `made_from` lists the inputs as the command named them, and is recorded so that the same command may later replace
    the output. The output has a record only if every input has one.

    Raises `InputError` if the inputs are damaged, share documents, mix conversations with text or have records of
    different tokenizers, or if `prefix` is one of them or holds tokens from other inputs.
    """
    files = [open_indexed(path) for path in inputs]
    records = {path: record for path, file in zip(inputs, files, strict=True) if (record := read_record(path, file))}
    if prefix.resolve() in [path.resolve() for path in inputs]:
        raise InputError(f"{prefix} is one of the inputs: choose another --out.")
    for path, record in records.items():
        first_path, first = next(iter(records.items()))
        if (record.fingerprint, record.end) != (first.fingerprint, first.end):
            raise InputError(
                f"{first_path} was made with the tokenizer {first.tokenizer}, but {path} with another, or with another "
                f"end token ({record.tokenizer}). Prepare one of them again."
            )
    # The .idx of conversations marks each sequence with a mode, which says whether it has a loss.
    # This holds one input that has modes under True, and one that has none under False, if there are such.
    example_by_has_modes = {
        file.modes is not None: path for path, file in zip(inputs, files, strict=True) if len(file.lengths)
    }
    if len(example_by_has_modes) > 1:
        marked, plain = example_by_has_modes[True], example_by_has_modes[False]
        raise InputError(
            f"{marked} holds conversations or other marked sequences, but {plain} plain text. "
            "Give them to `mxla train` as two sources instead."
        )
    parts = [
        SourcePart.of_tokens(str(path), str(path), path, file, records.get(path))
        for path, file in zip(inputs, files, strict=True)
    ]
    refuse_overlaps(parts)  # No document may come twice, as it would from a file beside an earlier merge of it.
    # These keys identify what the output holds, so that later commands can find overlaps with it.
    contents = [key for record in records.values() for key in content_keys(record)]
    counts = sum(len(file.tokens) for file in files), sum(len(file.documents) - 1 for file in files)
    unrecorded = [path for path in inputs if path not in records]
    if records and unrecorded:
        _log.warning("%s has no record of its tokenizer, so the output has none either", unrecorded[0])
    with locked(prefix):
        # An existing output may be replaced only if mxla made it of these inputs, or of some of them. `made_before`
        # judges an older record, which does not name its inputs, by its numbers of tokens and documents.
        require_replaceable(
            prefix, Provenance(made_from, contents, made_before=lambda old: (old.tokens, old.documents) == counts)
        )
        for path, file in zip(inputs, files, strict=True):
            if path in records and zlib.crc32(file.tokens.data) != records[path].checksum:
                raise InputError(f"{path}.bin fails its checksum: copy or prepare it again.")
        shutil.rmtree(draft_folder(prefix))  # Clears what an interrupted command left. The next call makes it anew.
        try:
            with IndexedWriter(draft_folder(prefix), np.result_type(*(file.tokens for file in files))) as writer:
                for file in files:
                    for start in range(0, len(file.documents) - 1, _DOCUMENTS_AT_ONCE):
                        # `documents` has each document's first sequence, and then the number of sequences.
                        edges = file.documents[start : start + _DOCUMENTS_AT_ONCE + 1]
                        sequences = slice(edges[0], edges[-1])
                        tokens = slice(*file.offsets(edges[[0, -1]]))
                        marks = None if file.modes is None else file.modes[sequences]
                        writer.add(file.tokens[tokens], file.lengths[sequences], np.diff(edges), marks)
                writer.finish(modes=True in example_by_has_modes)
        except BaseException:
            shutil.rmtree(draft_folder(prefix))
            raise
        joined = None
        if not unrecorded:
            joined = _joined(list(records.values()), writer.extent)
            joined = dataclasses.replace(joined, made_from=list(made_from), contents=contents)
        publish(prefix, joined)
    return writer.extent


def _joined(records: Sequence[TokenRecord], extent: Extent) -> TokenRecord:
    """Returns the record of a merge of files with these records."""
    first = records[0]
    return TokenRecord(
        tokenizer=first.tokenizer,
        fingerprint=first.fingerprint,
        end=first.end,
        supervised=first.supervised,
        documents=extent.documents,
        tokens=extent.tokens,
        checksum=extent.checksum,
        # The documents that were skipped as empty or unreadable when the inputs were prepared.
        empty=sum(record.empty for record in records),
        bad=sum(record.bad for record in records),
    )
