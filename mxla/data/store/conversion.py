"""Makes token files from the paths given to `mxla data prepare` and `mxla data merge`. Imports no JAX."""

import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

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
    """Tokenizes the raw files at `inputs` into the prefix `out`. `settings` are those of the `data` section."""
    config = DataConfig(**settings)
    prefix = output_prefix(out)
    files: list[File] = []
    parts: list[SourcePart] = []
    for path in inputs:
        source = find(path, config, raw=True, purpose="converting")
        if not source.raw:
            raise InputError(f"{path} holds tokens already, not text. `mxla data merge` joins token files.")
        source.report()
        if others := [other for other in source.prefixes if other.identity != str(prefix.resolve())]:
            _log.warning("%s: left out %d token files, such as %s.bin", path, len(others), others[0])
        files += source.raw
        parts += [SourcePart.of_raw(path, file) for file in source.raw]
    refuse_overlaps(parts)
    tokenizer = load_tokenizer(config)
    name = config.tokenizer
    if name != "bytes" and Path(name).expanduser().exists():
        name = str(Path(name).expanduser().absolute())
    reading = dataclasses.replace(reading_of(config), split_sentences=split_sentences)
    with preparing(inputs[0] if len(inputs) == 1 else f"{len(files)} files") as progress:
        record = prepare(
            files,
            prefix,
            tokenizer,
            name,
            reading,
            made_from=list(map(absolute_input, inputs)),
            skip_bad=config.skip_bad_lines,
            workers=workers,
            progress=progress,
        )
    return prefix, record


def merge_files(inputs: Sequence[str], out: str) -> tuple[Path, Extent]:
    """Merges the token files at `inputs`, which may be folders or globs, into the prefix `out`."""
    prefix = output_prefix(out)
    parts: list[Path] = []
    made_from = [absolute_input(re.sub(r"\.(bin|idx|mxla\.json)$", "", path)) for path in inputs]
    for path, name in zip(inputs, made_from, strict=True):
        source = find(path, DataConfig(), purpose="converting")
        if not source.prefixes:
            raise InputError(f"{path} holds no token files: make them with `mxla data prepare`.")
        source.report()
        places = list(map(on_disk, source.prefixes))
        if name != absolute_input(str(prefix)):  # A folder or glob also finds what the same command wrote before.
            places = [place for place in places if place.resolve() != prefix.resolve()] or places
        # A shell's `part*` names each pair twice or three times.
        if not (path.endswith((".bin", ".idx", ".json")) and places == parts[-1:]):
            parts += places
    return prefix, merge(parts, prefix, list(dict.fromkeys(made_from)))
