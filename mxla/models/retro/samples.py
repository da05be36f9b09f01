"""RETRO's training samples: consecutive chunks of text, each with the neighbours that were retrieved for it.

`Datasets` calls the builder's methods as it opens, splits and batches the data. A chunk is `model.retro.chunk` tokens
of one document. A neighbour is a similar chunk of the database, followed by its continuation (the next chunk). It is
stored as a span: its start and stop among the database's tokens. A `Stream` is token files read as one run of tokens,
and a `StreamPart` is its range within one file.
"""

import dataclasses
import math
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mxla.config import Config
from mxla.config.families import RetroConfig
from mxla.data.readers.files import File
from mxla.data.sampling.builder import OpenedSource, SampleBuilder, split_between_documents
from mxla.data.sampling.native_order import ConcatSamples
from mxla.data.sampling.rows import Batch, Sample, Samples
from mxla.data.store.documents import Reading
from mxla.data.store.indexed import open_indexed, probes
from mxla.data.store.memory_maps import map_array
from mxla.data.store.neighbours import SPANS, Retrieval, chunks_of, read_retrieval
from mxla.data.store.stream import Neighbours, Stream, StreamPart, TokenFile
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError


class RetroSampleBuilder(SampleBuilder):
    """Makes samples from token files of plain text for which `mxla data retrieve` has found neighbours."""

    fits_length_to_text = False  # A fine-tune on text keeps the starting model's `train.seq_len`.
    packs_all_examples = False  # There are no supervised examples to pack into rows.

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        assert config.model.retro is not None
        self._retro = config.model.retro

    def adapt_reading(self, reading: Reading, path: str, raw: Sequence[File]) -> Reading:
        """Refuses `raw` files, which are text that is not yet tokenized. The tokenizing options stay as they are."""
        if raw:
            raise InputError(
                f"{path} is text without neighbours: find them with `mxla data retrieve`, and give its --out."
            )
        return reading

    def adapt_files(self, source: OpenedSource) -> list[TokenFile]:
        """Returns the source's token files, each with its neighbours attached.

        It raises `InputError` for conversations, and for neighbours that are unreadable, too few, or retrieved for
        another chunk length.
        """
        self.refuse_conversations(source, "give it plain text")
        files_and_prefixes = zip(source.files, source.prefixes, strict=True)
        return [_with_neighbours(file, prefix, self._retro) for file, prefix in files_and_prefixes]

    def adapt_mock_file(self, file: TokenFile) -> TokenFile:
        """Returns the file of the `mock` data, in which each chunk gets random chunks of the file as its neighbours."""
        retro = self._retro
        chunks = chunks_of(file.indexed, retro.chunk)
        numbers = np.random.default_rng(0).integers(chunks.count, size=(chunks.count, retro.neighbours))
        spans = np.stack(chunks.spans(numbers, 2 * retro.chunk), -1)
        return dataclasses.replace(file, neighbours=Neighbours(spans, file))

    def split(self, stream: Stream, shares: Sequence[float]) -> list[Stream]:
        """Splits the stream into a training and a validation part, which get these `shares` of its documents.

        Chunks are counted from a document's start, so a document is never cut in two.
        """
        return split_between_documents(stream, shares)

    def cut_into_rows(self, stream: Stream, *, partial: bool) -> Samples:
        """Returns the unshuffled samples. Each file's last row is padded and kept, whatever `partial` says."""
        seq_len = self.config.train.seq_len
        hides = self.config.data.reader_version > 1  # A run that began under mxla 0.1 keeps that release's samples.
        return ConcatSamples([RetroSamples(part, self._retro, seq_len, hides_held_out=hides) for part in stream.parts])

    def packs_text(self, stream: Stream) -> bool:
        """Returns False: rows are made of chunks, and are not plain windows of `train.seq_len` tokens."""
        return False

    def row_as_text(self, batch: Batch, row: int, tokenizer: Tokenizer) -> list[str]:
        """Decodes one row for a person to read, without the padding that follows each document within the row."""
        is_target_S = batch["loss_mask"][row] > 0
        unpadded = {name: batch[name][row][is_target_S][None] for name in ("tokens", "labels", "loss_mask")}
        return super().row_as_text(unpadded, 0, tokenizer)


def require_chunk(retrieval: Retrieval, retro: RetroConfig, name: str) -> None:
    """Checks that the neighbours were retrieved for the model's chunk length."""
    if retrieval.chunk != retro.chunk:
        raise InputError(
            f"{name} has chunks of {retrieval.chunk} tokens, but model.retro.chunk={retro.chunk}: "
            f"change that, or retrieve with --chunk {retro.chunk}."
        )


def _with_neighbours(file: TokenFile, prefix: Path, retro: RetroConfig) -> TokenFile:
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
    _, database_checksum = retrieval.checksums
    # `probes` gives evenly spread slices, so that the spans are not read whole.
    checksum = zlib.crc32(b"".join(spans[part].tobytes() for part in probes(len(spans))), database_checksum)
    return dataclasses.replace(
        file, neighbours=Neighbours(spans, database), fingerprint=f"{file.fingerprint}:{checksum}"
    )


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
        # The part's range of chunk numbers. It begins and ends at documents' edges, which `split` sees to.
        self._first, self._stop = self._chunks.firsts[self._chunks.edges.searchsorted([part.start, part.stop])].tolist()
        self.size = -(-(self._stop - self._first) // self._chunks_per_row)

    def _nearest(self, spans: np.ndarray) -> np.ndarray:
        """Picks each chunk's first neighbours that do not lie in the held-out text after this part.

        `spans` is [chunk, neighbour, 2], nearest first. If too few are left, the rest are the empty span (0, 0).
        """
        hidden = spans[..., :1] >= self._hidden_from
        ranked = np.take_along_axis(np.where(hidden, 0, spans), np.argsort(hidden, axis=1, kind="stable"), axis=1)
        return ranked[:, : self._retro.neighbours]

    def row(self, index: int) -> Sample:
        """Returns the sample of this index. Its `neighbours` are tokens [chunk, neighbour, 2 * chunk length]."""
        chunk_length = self._retro.chunk
        first = self._first + index * self._chunks_per_row
        neighbours = self._file.neighbours
        assert neighbours is not None
        numbers = np.arange(first, min(first + self._chunks_per_row, self._stop))
        # Each chunk is read with one more token, the label of its last. `sizes` counts those that the document has.
        ids = np.zeros((self._chunks_per_row, chunk_length + 1), np.int32)
        sizes = np.zeros((self._chunks_per_row, 1), np.int32)
        starts, stops = self._chunks.spans(numbers, chunk_length + 1)
        for place, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            ids[place, : stop - start] = self._whole.read(int(start), int(stop))
            sizes[place] = stop - start
        spans = np.zeros((self._chunks_per_row, self._retro.neighbours, 2), np.int64)
        spans[: len(numbers)] = self._nearest(neighbours.spans[numbers])
        positions = np.arange(chunk_length)
        extra_inputs = {
            "neighbours": neighbour_tokens(neighbours.database, spans, chunk_length),
            "padding": (positions >= sizes).ravel(),
        }
        loss_mask = positions + 1 < sizes
        # A chunk without the one more token is its document's last. The document ends after that chunk's padding.
        ends = (positions == chunk_length - 1) & (sizes <= chunk_length)
        return Sample(ids[:, :-1].ravel(), ids[:, 1:].ravel(), loss_mask.ravel(), ends.ravel(), extra_inputs)
