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
from mxla.data.store.stream import Neighbours, Part, Stream, TokenFile
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.data.tokenizers.vocabularies import accepts_tokens
from mxla.errors import InputError

RETRIEVAL, SPANS, INDEX = ".retrieval", ".neighbours.npy", ".faiss"
_FORMAT = 1


class Retrieval(NamedTuple):
    """PREFIX.retrieval, which is written last."""

    chunk: int
    embedder: str
    embedder_fingerprint: int
    database: str | None  # The prefix that the neighbours come from, if it is another.
    checksums: list[int]  # Of this prefix's tokens, and of the database's.

    def write(self, prefix: Path) -> None:
        Path(f"{prefix}{RETRIEVAL}").write_text(json.dumps({"format": _FORMAT, **self._asdict()}, indent=1) + "\n")


def checksum_of(prefix: Path) -> int:
    indexed = open_indexed(prefix)
    record = read_record(prefix, indexed)
    sampled = b"".join(x[part].tobytes() for x in (indexed.tokens, indexed.documents) for part in probes(len(x)))
    return zlib.crc32(sampled, record.checksum if record else 0)


def read_retrieval(prefix: Path, name: str) -> Retrieval:
    path, again = Path(f"{prefix}{RETRIEVAL}"), "Run `mxla data retrieve` again."
    if not path.exists():
        raise InputError(f"{name} has no neighbours: find them with `mxla data retrieve`, and give its --out.")
    try:
        fields = json.loads(path.read_bytes())
        found = Retrieval(**fields) if fields.pop("format") <= _FORMAT else None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error}). {again}") from None
    if found is None:
        raise InputError(f"{path} has a format newer than this mxla's {_FORMAT}: upgrade mxla.")
    if found.checksums != [checksum_of(prefix), checksum_of(Path(found.database or prefix))]:
        raise InputError(f"The tokens have changed since {path} was written. {again}")
    return found


def chunks_of(indexed: Indexed, size: int) -> Chunks:
    return Chunks(np.unique(indexed.offsets(indexed.documents)), size)


def require_chunk(found: Retrieval, retro: RetroConfig, name: str) -> None:
    if found.chunk != retro.chunk:
        raise InputError(
            f"{name} has chunks of {found.chunk} tokens, but model.retro.chunk={retro.chunk}: "
            f"change that, or retrieve with --chunk {retro.chunk}."
        )


def require_tokenizer(prefix: Path, tokenizer: Tokenizer, name: str) -> None:
    record = read_record(prefix, open_indexed(prefix))
    if record and (record.supervised or not accepts_tokens(tokenizer, record.fingerprint)):
        why = "holds conversations" if record.supervised else f"was prepared with the tokenizer {record.tokenizer}"
        raise InputError(f"{prefix} {why}, but RETRO needs plain text in the tokens of {name}.")


def with_neighbours(file: TokenFile, prefix: Path, retro: RetroConfig) -> TokenFile:
    require_chunk(found := read_retrieval(prefix, file.name), retro, file.name)
    try:
        spans = map_array(f"{prefix}{SPANS}")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read {prefix}{SPANS}: {error}. Run `mxla data retrieve` again.") from None
    if spans.shape[1] < retro.neighbours:
        raise InputError(
            f"{file.name} has {spans.shape[1]} neighbours a chunk, but model.retro.neighbours={retro.neighbours}: "
            "lower that, or retrieve more."
        )
    database = (
        dataclasses.replace(file, name=found.database, indexed=open_indexed(found.database)) if found.database else file
    )
    checksum = zlib.crc32(b"".join(spans[part].tobytes() for part in probes(len(spans))), found.checksums[1])
    return dataclasses.replace(
        file, neighbours=Neighbours(spans, database), fingerprint=f"{file.fingerprint}:{checksum}"
    )


def with_random_neighbours(file: TokenFile, retro: RetroConfig) -> TokenFile:
    chunks = chunks_of(file.indexed, retro.chunk)
    numbers = np.random.default_rng(0).integers(chunks.count, size=(chunks.count, retro.neighbours))
    return dataclasses.replace(file, neighbours=Neighbours(np.stack(chunks.spans(numbers, 2 * retro.chunk), -1), file))


def neighbour_tokens(database: TokenFile, spans: np.ndarray, chunk: int) -> np.ndarray:
    """End tokens fill a neighbour whose document ends early, and stand for one that was not found."""
    tokens = np.full((*spans.shape[:-1], 2 * chunk), database.end or 0, np.int32)
    for own, (start, stop) in zip(tokens.reshape(-1, 2 * chunk), spans.reshape(-1, 2).tolist(), strict=True):
        own[: stop - start] = database.read(start, stop)
    return tokens


class Retrieved:
    """Consecutive chunks. A document's last is padded, so chunks mean the same whatever the order and the length."""

    def __init__(self, part: Part, retro: RetroConfig, length: int, *, hides_held_out: bool) -> None:
        self._file, self._retro, self._count = part.file, retro, length // retro.chunk
        own_database = part.file.neighbours and part.file.neighbours.database.indexed is part.file.indexed
        self._hidden_from = part.stop if hides_held_out and own_database else math.inf
        self._whole, self._chunks = Stream.of([part.file]), chunks_of(part.file.indexed, retro.chunk)
        self._first, self._stop = self._chunks.firsts[self._chunks.edges.searchsorted([part.start, part.stop])].tolist()
        self.size = -(-(self._stop - self._first) // self._count)

    def _nearest(self, spans: np.ndarray) -> np.ndarray:
        """Of each chunk's neighbours, the first ones that do not lie in the held-out text after this part."""
        hidden = spans[..., :1] >= self._hidden_from
        ranked = np.take_along_axis(np.where(hidden, 0, spans), np.argsort(hidden, axis=1, kind="stable"), axis=1)
        return ranked[:, : self._retro.neighbours]

    def row(self, index: int) -> Sample:
        size, first, neighbours = self._retro.chunk, self._first + index * self._count, self._file.neighbours
        assert neighbours is not None
        numbers = np.arange(first, min(first + self._count, self._stop))
        ids, sizes = np.zeros((self._count, size + 1), np.int32), np.zeros((self._count, 1), np.int32)
        for n, (start, stop) in enumerate(zip(*self._chunks.spans(numbers, size + 1), strict=True)):
            ids[n, : stop - start], sizes[n] = self._whole.read(int(start), int(stop)), stop - start
        spans = np.zeros((self._count, self._retro.neighbours, 2), np.int64)
        spans[: len(numbers)] = self._nearest(neighbours.spans[numbers])
        places = np.arange(size)
        others = {
            "neighbours": neighbour_tokens(neighbours.database, spans, size),
            "padding": (places >= sizes).ravel(),
        }
        live, ends = places + 1 < sizes, (places == size - 1) & (sizes <= size)
        return Sample(ids[:, :-1].ravel(), ids[:, 1:].ravel(), live.ravel(), ends.ravel(), others)
