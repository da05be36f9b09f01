"""Makes token files from the paths given to `mxla data prepare` and `mxla data merge`. Imports no JAX.

These are Megatron's `preprocess_data.py` and `merge_datasets.py`. Token files are PREFIX.bin and PREFIX.idx, with a
record of how they were made in PREFIX.mxla.json. `find` lists what a path holds: `raw` files, which are not yet
tokenized, and the `prefixes` of token files. Its result's `report` logs what was read and what was left out.

Of a dataset folder with several splits, `find` lists the train split. With `purpose="converting"` it also accepts a
folder whose only split is another one. With `raw=True` it prefers text to token files, which may be an earlier output.
"""

import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mxla.config import Config
from mxla.config.run import DataConfig
from mxla.data.readers.files import File
from mxla.data.store.indexed import Extent
from mxla.data.store.merge import merge
from mxla.data.store.overlaps import SourcePart, refuse_overlaps
from mxla.data.store.prepare import prepare, preparing
from mxla.data.store.record import TokenRecord, absolute_input, output_prefix
from mxla.data.store.sources import find, on_disk, reading_of
from mxla.data.tokenizers.loading import load_tokenizer
from mxla.errors import InputError

_log = logging.getLogger(__name__)


def prepare_files(
    inputs: Sequence[str], out: str, settings: Mapping[str, Any], workers: int | None, *, split_sentences: bool = False
) -> tuple[Path, TokenRecord]:
    """Tokenizes the raw files at `inputs` into the prefix `out`, and returns that prefix and its record.

    `settings` are those of the `data` section. `workers` is the number of processes, or None for one per core.

    An output that is up to date is kept, and an interrupted one is resumed. Other token files at `out` are replaced
    only if mxla made them from these inputs or some of them, and otherwise raise `InputError`.
    """
    config = Config.load("tiny", {"data": settings}).data  # Any preset will do, to check the settings as a run does.
    prefix = output_prefix(out)
    files: list[File] = []
    parts: list[SourcePart] = []
    for path in inputs:
        source = find(path, config, raw=True, purpose="converting")
        if not source.raw:
            raise InputError(f"{path} holds tokens already, not text. `mxla data merge` joins token files.")
        source.report()
        # Token files among the inputs are worth a warning, unless they are this command's own earlier output.
        if others := [other for other in source.prefixes if other.identity != str(prefix.resolve())]:
            _log.warning("%s: left out %d token files, such as %s.bin", path, len(others), others[0])
        files += source.raw
        parts += [SourcePart.of_raw(path, file) for file in source.raw]
    refuse_overlaps(parts)  # No file may be reached through two of the inputs.
    tokenizer = load_tokenizer(config)
    tokenizer_name = config.tokenizer  # For the record, where a local path must be absolute.
    if tokenizer_name != "bytes" and Path(tokenizer_name).expanduser().exists():
        tokenizer_name = str(Path(tokenizer_name).expanduser().absolute())
    reading = dataclasses.replace(reading_of(config), split_sentences=split_sentences)
    with preparing(inputs[0] if len(inputs) == 1 else f"{len(files)} files") as progress:
        record = prepare(
            files,
            prefix,
            tokenizer,
            tokenizer_name,
            reading,
            made_from=list(map(absolute_input, inputs)),
            skip_bad=config.skip_bad_lines,
            workers=workers,
            progress=progress,
        )
    return prefix, record


def merge_files(inputs: Sequence[str], out: str) -> tuple[Path, Extent]:
    """Merges the token files at `inputs`, which may be folders or globs, into the prefix `out`.

    Returns that prefix, and the counts of tokens and documents that were written.
    """
    prefix = output_prefix(out)
    parts: list[Path] = []
    made_from = [absolute_input(re.sub(r"\.(bin|idx|mxla\.json)$", "", path)) for path in inputs]
    for path, name in zip(inputs, made_from, strict=True):
        source = find(path, DataConfig(), purpose="converting")
        if not source.prefixes:
            raise InputError(f"{path} holds no token files: make them with `mxla data prepare`.")
        source.report()
        found = list(map(on_disk, source.prefixes))  # Remote files are copied into the local cache.
        # A folder or glob also finds what the same command wrote before. That is left out, unless it is all there is.
        if name != absolute_input(str(prefix)):
            found = [other for other in found if other.resolve() != prefix.resolve()] or found
        # A shell expands `part*` to the .bin, the .idx and the .json of each prefix, which must count only once.
        repeats_last_prefix = path.endswith((".bin", ".idx", ".json")) and found == parts[-1:]
        if not repeats_last_prefix:
            parts += found
    return prefix, merge(parts, prefix, list(dict.fromkeys(made_from)))
