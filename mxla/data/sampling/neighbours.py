"""RETRO's data: the files that `mxla data retrieve` puts beside a pair of token files, and the rows made of them."""

import dataclasses
import json
import math
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mxla.config.families import RetroConfig
from mxla.data.sampling.rows import Chunks, Sample
from mxla.data.store.indexed import Indexed, open_indexed, probes
from mxla.data.store.memory_maps import map_array
from mxla.data.store.record import read_record
from mxla.data.store.stream import Neighbours, Stream, StreamPart, TokenFile
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.data.tokenizers.vocabularies import accepts_tokens
from mxla.errors import InputError

RETRIEVAL, SPANS, INDEX = ".retrieval", ".neighbours.npy", ".faiss"
_FORMAT = 1


class Retrieval(NamedTuple):
    """The content of PREFIX.retrieval: how the neighbours were found. It is written after the other files."""

    chunk: int
    embedder: str
    embedder_fingerprint: int
    database: str | None  # The prefix that the neighbours come from, if it is another.
    checksums: list[int]  # Of this prefix's tokens, and of the database's.

    def write(self, prefix: Path) -> None:
        Path(f"{prefix}{RETRIEVAL}").write_text(json.dumps({"format": _FORMAT, **self._asdict()}, indent=1) + "\n")


def checksum_of(prefix: Path) -> int:
    """Returns a checksum of the token files at this prefix, from samples of them and from their record."""
    indexed = open_indexed(prefix)
    record = read_record(prefix, indexed)
    sampled = b"".join(
        array[part].tobytes() for array in (indexed.tokens, indexed.documents) for part in probes(len(array))
    )
    return zlib.crc32(sampled, record.checksum if record else 0)


def read_retrieval(prefix: Path, name: str) -> Retrieval:
    """Reads PREFIX.retrieval, and checks that the tokens have not changed since. `name` is for messages."""
    path = Path(f"{prefix}{RETRIEVAL}")
    again = "Run `mxla data retrieve` again."
    if not path.exists():
        raise InputError(f"{name} has no neighbours: find them with `mxla data retrieve`, and give its --out.")
    try:
        fields = json.loads(path.read_bytes())
        retrieval = Retrieval(**fields) if fields.pop("format") <= _FORMAT else None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error}). {again}") from None
    if retrieval is None:
        raise InputError(f"{path} has a format newer than this mxla's {_FORMAT}: upgrade mxla.")
    if retrieval.checksums != [checksum_of(prefix), checksum_of(Path(retrieval.database or prefix))]:
        raise InputError(f"The tokens have changed since {path} was written. {again}")
    return retrieval


def chunks_of(indexed: Indexed, size: int) -> Chunks:
    """Cuts each document of the token files into chunks of `size` tokens."""
    return Chunks(np.unique(indexed.offsets(indexed.documents)), size)


def require_chunk(retrieval: Retrieval, retro: RetroConfig, name: str) -> None:
    """Checks that the neighbours were retrieved for the model's chunk length."""
    if retrieval.chunk != retro.chunk:
        raise InputError(
            f"{name} has chunks of {retrieval.chunk} tokens, but model.retro.chunk={retro.chunk}: "
            f"change that, or retrieve with --chunk {retro.chunk}."
        )


def require_tokenizer(prefix: Path, tokenizer: Tokenizer, name: str) -> None:
    """Checks that the token files hold plain text in the ids of this tokenizer, which `name` names."""
    record = read_record(prefix, open_indexed(prefix))
    if record and (record.supervised or not accepts_tokens(tokenizer, record.fingerprint)):
        why = "holds conversations" if record.supervised else f"was prepared with the tokenizer {record.tokenizer}"
        raise InputError(f"{prefix} {why}, but RETRO needs plain text in the tokens of {name}.")


def with_neighbours(file: TokenFile, prefix: Path, retro: RetroConfig) -> TokenFile:
    """Returns the token file with its retrieved neighbours attached, which then enter its fingerprint."""
    retrieval = read_retrieval(prefix, file.name)
    require_chunk(retrieval, retro, file.name)
    try:
        spans = map_array(f"{prefix}{SPANS}")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read {prefix}{SPANS}: {error}. Run `mxla data retrieve` again.") from None
    if spans.shape[1] < retro.neighbours:
        raise InputError(
            f"{file.name} has {spans.shape[1]} neighbours a chunk, but model.retro.neighbours={retro.neighbours}: "
            "lower that, or retrieve more."
        )
    database = file
    if retrieval.database:
        database = dataclasses.replace(file, name=retrieval.database, indexed=open_indexed(retrieval.database))
    checksum = zlib.crc32(b"".join(spans[part].tobytes() for part in probes(len(spans))), retrieval.checksums[1])
    return dataclasses.replace(
        file, neighbours=Neighbours(spans, database), fingerprint=f"{file.fingerprint}:{checksum}"
    )


def with_random_neighbours(file: TokenFile, retro: RetroConfig) -> TokenFile:
    """Returns the token file with random chunks of its own as neighbours, for mock data."""
    chunks = chunks_of(file.indexed, retro.chunk)
    numbers = np.random.default_rng(0).integers(chunks.count, size=(chunks.count, retro.neighbours))
    return dataclasses.replace(file, neighbours=Neighbours(np.stack(chunks.spans(numbers, 2 * retro.chunk), -1), file))


def neighbour_tokens(database: TokenFile, spans: np.ndarray, chunk: int) -> np.ndarray:
    """Reads the neighbours at `spans` [..., 2], each with its continuation, as tokens [..., 2 * chunk].

    End tokens fill a neighbour whose document ends early, and stand for one that was not found.
    """
    tokens = np.full((*spans.shape[:-1], 2 * chunk), database.end or 0, np.int32)
    for neighbour, (start, stop) in zip(tokens.reshape(-1, 2 * chunk), spans.reshape(-1, 2).tolist(), strict=True):
        neighbour[: stop - start] = database.read(start, stop)
    return tokens


class RetroSamples:
    """RETRO's rows: consecutive chunks, each with its neighbours.

    A document's last chunk is padded, so chunks are the same whatever the order and the sequence length. With
    `hides_held_out`, no neighbour comes from the validation text that follows the part in its file.
    """

    def __init__(self, part: StreamPart, retro: RetroConfig, length: int, *, hides_held_out: bool) -> None:
        self._file = part.file
        self._retro = retro
        self._chunks_per_row = length // retro.chunk
        own_database = part.file.neighbours and part.file.neighbours.database.indexed is part.file.indexed
        self._hidden_from = part.stop if hides_held_out and own_database else math.inf
        self._whole = Stream.of([part.file])
        self._chunks = chunks_of(part.file.indexed, retro.chunk)
        self._first, self._stop = self._chunks.firsts[self._chunks.edges.searchsorted([part.start, part.stop])].tolist()
        self.size = -(-(self._stop - self._first) // self._chunks_per_row)

    def _nearest(self, spans: np.ndarray) -> np.ndarray:
        """Picks each chunk's first neighbours that do not lie in the held-out text after this part."""
        hidden = spans[..., :1] >= self._hidden_from
        ranked = np.take_along_axis(np.where(hidden, 0, spans), np.argsort(hidden, axis=1, kind="stable"), axis=1)
        return ranked[:, : self._retro.neighbours]

    def row(self, index: int) -> Sample:
        size = self._retro.chunk
        first = self._first + index * self._chunks_per_row
        neighbours = self._file.neighbours
        assert neighbours is not None
        numbers = np.arange(first, min(first + self._chunks_per_row, self._stop))
        ids = np.zeros((self._chunks_per_row, size + 1), np.int32)
        sizes = np.zeros((self._chunks_per_row, 1), np.int32)
        starts, stops = self._chunks.spans(numbers, size + 1)
        for chunk, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            ids[chunk, : stop - start] = self._whole.read(int(start), int(stop))
            sizes[chunk] = stop - start
        spans = np.zeros((self._chunks_per_row, self._retro.neighbours, 2), np.int64)
        spans[: len(numbers)] = self._nearest(neighbours.spans[numbers])
        positions = np.arange(size)
        others = {
            "neighbours": neighbour_tokens(neighbours.database, spans, size),
            "padding": (positions >= sizes).ravel(),
        }
        loss_mask = positions + 1 < sizes
        ends = (positions == size - 1) & (sizes <= size)
        return Sample(ids[:, :-1].ravel(), ids[:, 1:].ravel(), loss_mask.ravel(), ends.ravel(), others)
