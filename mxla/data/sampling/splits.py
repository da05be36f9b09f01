"""Opens a run's sources, and tells which of their tokens are for training and which for validation."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mxla.config import Config
from mxla.config.run import DataConfig
from mxla.data.readers.files import Found
from mxla.data.sampling.megatron_order import split_bounds
from mxla.data.store.overlaps import refuse_overlaps
from mxla.data.store.sources import find, open_source, pieces_of
from mxla.data.store.stream import Stream
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError

type _Located = Sequence[tuple[str, Found]]  # Each of some paths, with its files.


class DataSource(NamedTuple):
    name: str
    stream: Stream
    weight: float | None


def open_splits(config: Config, tokenizer: Tokenizer) -> tuple[list[DataSource], list[DataSource]]:
    """The sources of training and of validation.

    Without `data.validation_paths` and `data.split`, each source is validated on its own validation split or, if it has
    none, on the fraction that it holds out.
    """
    data = config.data
    if not data.paths:
        raise InputError("There is no data to train on: give --data (data.paths) files, a folder, `demo` or `mock`.")

    # All files are found and compared first, since a mistake must not wait for other sources to be tokenized.
    validation = [(path, find(path, data, purpose="evaluating")) for path in data.validation_paths]
    held_out = {file.identity for path, found in validation if path != "demo" for file in found.files}
    training = [(path, find(path, data).without(held_out)) for path in data.paths]
    own_validation = [None if validation or data.split else found.validation for _, found in training]
    if data.reader_version > 1:
        own = [(path, found) for path, found in zip(data.paths, own_validation, strict=True) if found]
        _refuse_overlaps(training, validation + own, data)
    train = _open(training, data.weights, config, tokenizer)
    if validation:
        return train, _open(validation, data.validation_weights, config, tokenizer)
    halves = []
    for source, found in zip(train, own_validation, strict=True):
        if found:
            streams = [source.stream, open_source(source.name, found, config, tokenizer)]
        else:
            streams = _split(source.stream, config)
        halves.append([source._replace(stream=stream) for stream in streams])
    return [pair[0] for pair in halves], [pair[1] for pair in halves if len(pair[1].stream) > 1]


def _open(located: _Located, weights: Sequence[float], config: Config, tokenizer: Tokenizer) -> list[DataSource]:
    for _, found in located:
        found.report()
    streams = [open_source(path, found, config, tokenizer) for path, found in located]
    sources = list(map(DataSource, (path for path, _ in located), streams, weights or itertools.repeat(None)))
    for source in sources:
        if not len(source.stream) and (source.stream.parts or weights or not any(map(len, streams))):
            why = "holds no token" if source.stream.parts else "is wholly in data.validation_paths"
            raise InputError(f"{source.name} {why}: give other files.")
    return [source for source in sources if len(source.stream)]


def _refuse_overlaps(training: _Located, validation: _Located, data: DataConfig) -> None:
    """A blend in Megatron's order may name a prefix any number of times, as it may in Megatron."""
    for path, found in training:
        if path != "mock" and not found.files:
            raise InputError(f"{path} is wholly in data.validation_paths: give other files.")
    pieces = []
    for role, located in (("training", training), ("validation", validation)):
        for path, found in located:
            if path == "demo":
                continue
            blended = data.order == "megatron" and len(found.prefixes) == 1
            own = pieces_of(f"{path} ({role})", found, data)
            pieces += [piece._replace(blend=role) for piece in own] if blended else own
    refuse_overlaps(pieces)


def fingerprint(sources: Iterable[DataSource]) -> str:
    tokens = json.dumps([source.stream.identity(by_content=True) for source in sources])
    return hashlib.sha256(tokens.encode()).hexdigest()[:32]


def _split(stream: Stream, config: Config) -> list[Stream]:
    data = config.data
    shares = data.split_shares or (1 - data.validation_fraction, data.validation_fraction)
    if stream.supervised or config.model.retro:
        edges = stream.document_edges().tolist()
        return [stream.cut_at_tokens(edges[a], edges[b]) for a, b in split_bounds(shares, len(edges) - 1)[:2]]
    if config.model.masked and (data.split or data.order == "megatron"):
        firsts = stream.document_sequences().tolist()
        return [stream.cut_at_sequences(firsts[a], firsts[b]) for a, b in split_bounds(shares, len(firsts) - 1)[:2]]
    if data.split or data.order == "megatron":
        return [stream.cut_at_sequences(*bounds) for bounds in split_bounds(shares, stream.sequences)[:2]]
    cut = max(len(stream) - max(round(len(stream) * shares[1]), 2 if shares[1] else 0), 0)
    return [stream.cut_at_tokens(0, cut), stream.cut_at_tokens(cut, len(stream))]
