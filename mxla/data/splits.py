"""Opens a run's sources, and tells which of their tokens are for training and which for validation."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mxla.config import Config
from mxla.data.megatron_order import split_bounds
from mxla.data.sources import find, open_source
from mxla.data.stream import Stream
from mxla.data.tokenizers import Tokenizer
from mxla.errors import InputError


class Source(NamedTuple):
    name: str
    stream: Stream
    weight: float | None


def open_splits(config: Config, tokenizer: Tokenizer) -> tuple[list[Source], list[Source]]:
    """The sources of training and of validation."""
    data = config.data
    if not data.paths:
        raise InputError("There is no data to train on: give --data (data.paths) files, a folder, `demo` or `mock`.")

    def sources(paths: Sequence[str], weights: Sequence[float], without: set[str]) -> list[Source]:
        streams = [open_source(path, config, tokenizer, without) for path in paths]
        found = list(map(Source, paths, streams, weights or itertools.repeat(None)))
        for source in found:
            if not len(source.stream) and (source.stream.parts or weights or not any(map(len, streams))):
                why = "holds no token" if source.stream.parts else "is wholly in data.validation_paths"
                raise InputError(f"{source.name} {why}: give other files.")
        return [source for source in found if len(source.stream)]

    for path in data.paths[1:]:  # A typing error must not wait for the sources before it to be tokenized.
        find(path)
    held_out = {
        file.identity for path in data.validation_paths if path != "demo" for kind in find(path) for file in kind
    }
    train = sources(data.paths, data.weights, held_out)
    if data.validation_paths:
        return train, sources(data.validation_paths, data.validation_weights, set())
    halves = [[source._replace(stream=half) for half in _split(source.stream, config)] for source in train]
    return [pair[0] for pair in halves], [pair[1] for pair in halves if len(pair[1].stream) > 1]


def fingerprint(sources: Iterable[Source]) -> str:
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
