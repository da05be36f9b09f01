"""Opens a run's data sources, and divides their tokens into training and validation data.

A *source* is one entry of `data.paths` or `data.validation_paths`: raw files, which are tokenized here if need be, or
Megatron's .bin and .idx files, or the built-in `demo` or `mock` data. A `Stream` is a source's tokens, and a weight is
its weight in the blend. The `SampleBuilder` holds the run's settings and the model's rules for cutting samples.

Validation data come from the first of these that exists: `data.validation_paths`; the shares in `data.split`, which is
Megatron's `--split`; a dataset folder's own validation files; or `data.validation_fraction` of the source.
"""

import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mxla.config.run import DataConfig
from mxla.data.readers.files import SourceFiles
from mxla.data.sampling.builder import SampleBuilder
from mxla.data.store.overlaps import refuse_overlaps
from mxla.data.store.sources import find, open_source, source_parts
from mxla.data.store.stream import Stream
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError

type _Paths = Sequence[tuple[str, SourceFiles]]  # Each source's path, with the files that were found there.


class DataSource(NamedTuple):
    """The tokens of one of `data.paths` or `data.validation_paths`, with its weight if one is set."""

    name: str
    stream: Stream
    weight: float | None


class Located(NamedTuple):
    """A run's files."""

    training: _Paths  # Without the files that went to validation.
    validation: _Paths  # Those of `data.validation_paths`.
    own_validation: list[SourceFiles | None]  # Those that came with each training source, if they are to be used.


def locate(data: DataConfig, *, raw: bool = False) -> Located:
    """Finds and compares all files without reading them, so that a mistake does not wait for any tokenizing.

    Raises `InputError` if it finds the same documents twice. `raw` is as for `find`.
    """
    # With `purpose="evaluating"`, a dataset folder gives its validation or test files rather than its training files.
    validation = [(path, find(path, data, raw=raw, purpose="evaluating")) for path in data.validation_paths]
    # Validation files are left out of training, except for `demo`, which may serve as both.
    held_out = {file.identity for path, files in validation if path != "demo" for file in files.files}
    training = [(path, find(path, data, raw=raw).without(held_out)) for path in data.paths]
    own_validation = [None if validation or data.split else files.validation for _, files in training]
    as_in_mxla_0_1 = data.reader_version == 1  # That release allowed sources that share documents.
    if not as_in_mxla_0_1:
        located_own = [(path, files) for path, files in zip(data.paths, own_validation, strict=True) if files]
        _refuse_overlaps(training, validation + located_own, data)
    return Located(training, validation, own_validation)


def open_splits(builder: SampleBuilder, tokenizer: Tokenizer) -> tuple[list[DataSource], list[DataSource]]:
    """Returns the training sources, without what is held out of them, and the validation sources, which may be none.

    Validation data that come from a training source have its name and weight. The test share of `data.split` is in
    neither list. Raises `InputError` if there is no data, a source has no token, or `locate` finds the same documents
    twice.
    """
    data = builder.config.data
    if not data.paths:
        raise InputError("There is no data to train on: give --data (data.paths) files, a folder, `demo` or `mock`.")

    training, validation, own_validation = locate(data)
    train = _open(training, data.weights, builder, tokenizer)
    if validation:
        return train, _open(validation, data.validation_weights, builder, tokenizer)
    fractions = data.split_shares or (1 - data.validation_fraction, data.validation_fraction)
    train_sources = []
    validation_sources = []
    for source, files in zip(train, own_validation, strict=True):
        if files:
            train_stream = source.stream
            validation_stream = open_source(source.name, files, builder, tokenizer)
        else:
            train_stream, validation_stream = builder.split(source.stream, fractions)
        train_sources.append(source._replace(stream=train_stream))
        if len(validation_stream) > 1:  # One label needs two tokens.
            validation_sources.append(source._replace(stream=validation_stream))
    return train_sources, validation_sources


def _open(located: _Paths, weights: Sequence[float], builder: SampleBuilder, tokenizer: Tokenizer) -> list[DataSource]:
    """Opens each path as a source, and refuses one without tokens.

    The exception is a source whose files all went to validation. It is dropped, provided that no blend weights are set
    and another source has tokens.
    """
    for _, files in located:
        files.report()  # Logs which files are read and which are left out.
    streams = [open_source(path, files, builder, tokenizer) for path, files in located]
    sources = list(map(DataSource, (path for path, _ in located), streams, weights or itertools.repeat(None)))
    for source in sources:
        has_files = bool(source.stream.parts)
        may_be_dropped = not has_files and not weights and any(map(len, streams))
        if not len(source.stream) and not may_be_dropped:
            why = "holds no token" if has_files else "is wholly in data.validation_paths"
            raise InputError(f"{source.name} {why}: give other files.")
    return [source for source in sources if len(source.stream)]


def _refuse_overlaps(training: _Paths, validation: _Paths, data: DataConfig) -> None:
    """Refuses sources that share documents, and a training source whose files all went to validation.

    Under `data.order=megatron`, the training or the validation blend may repeat a pair of token files, as in Megatron.
    """
    for path, files in training:
        if path != "mock" and not files.files:
            raise InputError(f"{path} is wholly in data.validation_paths: give other files.")
    parts = []
    for role, located in (("training", training), ("validation", validation)):
        for path, files in located:
            if path == "demo":
                continue
            blended = data.order == "megatron" and len(files.prefixes) == 1
            source_files = source_parts(f"{path} ({role})", files, data)
            # Parts with the same `blend` are allowed to overlap.
            parts += [part._replace(blend=role) for part in source_files] if blended else source_files
    refuse_overlaps(parts)


def fingerprint(sources: Iterable[DataSource]) -> str:
    """Returns a digest of the sources' tokens, which stays the same when their files are moved.

    Of a large token file that mxla did not make, it covers only evenly spread slices, so an edit can go unnoticed.
    """
    tokens = json.dumps([source.stream.identity(by_content=True) for source in sources])
    return hashlib.sha256(tokens.encode()).hexdigest()[:32]
