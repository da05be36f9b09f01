"""Reads Megatron's .bin/.idx token files, or parts of several, in place as one stream of tokens.

Training and evaluation cut their samples from a `Stream`. As in Megatron's `IndexedDataset`, a *sequence* is an entry
of the .idx file (not a training sequence), and a *document* is one or more consecutive sequences. In a file of
fine-tuning examples, each sequence also has a *mode*: 0 if it has no loss, 1 if it is trained on, and 2 if it lists
images. A *raw file* is one of the text files, such as a .jsonl, that a token file was made from.
"""

import bisect
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mxla.data.store.indexed import TRAINED_MODE, Indexed
from mxla.errors import InputError

_SAMPLED = 1024  # Tokens that a raw file's fingerprint takes, at each of four places.


@dataclasses.dataclass(frozen=True, eq=False)
class TokenFile:
    """An open .bin and .idx pair, with what the run knows about it."""

    name: str
    indexed: Indexed  # The memory-mapped arrays of the two files.
    end: int | None  # The token that ends a document, where it is known.
    vocabulary: int  # The model's vocabulary size, against which ids are checked.
    fingerprint: str = ""  # Digests the content, so moving the file does not change it.
    stamp: str = ""  # Changes whenever the file does.
    foreign: bool = False  # Whether the file was seen to hold ids that the run's tokenizer lacks.
    prepared: bool = False  # Made by mxla, so an end token within a document, as in a rendered chat, does not end it.
    origins: Sequence[tuple[str, str]] = ()  # If the examples have images: each raw file and its images' folder.
    neighbours: "Neighbours | None" = None  # For RETRO only.
    input_ends: Sequence[int] = ()  # Where the tokens of each raw file end, if that is known.

    @functools.cached_property
    def inputs(self) -> list[tuple[str, int, int]]:
        """Each raw file's fingerprint and token range. The fingerprint does not depend on the other files.

        Without `input_ends`, the whole token file counts as one raw file.
        """
        edges = sorted({0, *self.input_ends, len(self.indexed.tokens)})
        inputs = []
        for start, stop in itertools.pairwise(edges):
            digest = hashlib.blake2s(str(stop - start).encode(), digest_size=8)
            for first in np.linspace(start, max(stop - _SAMPLED, start), 4, dtype=np.int64).tolist():
                digest.update(self.indexed.tokens[first : min(first + _SAMPLED, stop)].astype("<i4").data)
            inputs.append((digest.hexdigest(), start, stop))
        return inputs

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns these tokens, and refuses ids outside the vocabulary, which JAX would silently clamp."""
        ids = self.indexed.tokens[start:stop]
        if len(ids) and (ids.max() >= self.vocabulary or ids.min() < 0):
            place = start + int(np.argmax((ids < 0) | (ids.astype(np.int64) >= self.vocabulary)))
            document = bisect.bisect_right(self.indexed.documents, self.indexed.sequences_at(place, place).start) - 1
            raise InputError(
                f"{self.name} holds the id {self.indexed.tokens[place]} at token {place:,}, in document {document:,}, "
                f"outside model.vocab_size={self.vocabulary}. Give the --tokenizer that made it, or raise that size."
            )
        return ids

    def offset(self, sequence: int) -> int:
        """Returns the offset of this sequence's first token."""
        return int(self.indexed.offsets(np.array([sequence]))[0])


class Neighbours(NamedTuple):
    """RETRO's retrieved neighbours of each chunk of a token file, as spans of a database's tokens."""

    spans: np.ndarray  # By chunk and neighbour: its first token in the database, and where its continuation stops.
    database: TokenFile


class StreamPart(NamedTuple):
    """The tokens `start` to `stop` of one token file."""

    file: TokenFile
    start: int
    stop: int
    sequences: range  # The file's sequences that hold these tokens. `cut_at_tokens` leaves it as it was.


class Stream:
    """The concatenated tokens of some parts of token files. Offsets count from the start of the first part."""

    def __init__(self, parts: Iterable[StreamPart]) -> None:
        self.parts = list(parts)
        self._starts = [0, *itertools.accumulate(part.stop - part.start for part in self.parts)]

    @classmethod
    def of(cls, files: Iterable[TokenFile]) -> "Stream":
        """Returns the stream of these whole files."""
        return cls(StreamPart(file, 0, len(file.indexed.tokens), range(len(file.indexed.lengths))) for file in files)

    @classmethod
    def joined(cls, streams: Iterable["Stream"]) -> "Stream":
        """Concatenates streams."""
        return cls(part for stream in streams for part in stream.parts)

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def sequences(self) -> int:
        """The number of .idx sequences in all parts."""
        return sum(len(part.sequences) for part in self.parts)

    @property
    def supervised(self) -> bool:
        """Whether the stream holds fine-tuning examples, whose sequences are marked as trained or not."""
        return any(part.file.indexed.modes is not None for part in self.parts)

    def identity(self, *, by_content: bool) -> list[tuple[str, int, int, int, int]]:
        """Returns a value, fit for JSON, that identifies these tokens, for use in a cache key.

        With `by_content`, a file is identified by its fingerprint, and otherwise by its stamp (its path and time of
        change).
        """
        return [
            (file.fingerprint if by_content else file.stamp, start, stop, sequences.start, sequences.stop)
            for file, start, stop, sequences in self.parts
        ]

    def inputs(self) -> tuple[tuple[str, int, int], ...]:
        """Returns, in order, each raw file's fingerprint and the range of its own tokens that the stream has."""
        return tuple(
            (fingerprint, max(part.start, start) - start, min(part.stop, stop) - start)
            for part in self.parts
            for fingerprint, start, stop in part.file.inputs
            if start < part.stop and part.start < stop
        )

    def cut_at_tokens(self, start: int, stop: int) -> "Stream":
        """Returns the stream of the tokens `start` to `stop`."""
        return Stream(part._replace(start=first, stop=last) for part, first, last in self._spans(start, stop))

    def cut_at_sequences(self, start: int, stop: int) -> "Stream":
        """Returns the stream of the sequences `start` to `stop`, each whole even after `cut_at_tokens`."""
        parts = []
        for file, _, _, sequences in self.parts:
            if kept := sequences[max(start, 0) : max(stop, 0)]:
                parts.append(StreamPart(file, file.offset(kept.start), file.offset(kept.stop), kept))
            start, stop = start - len(sequences), stop - len(sequences)
        return Stream(parts)

    def document_sequences(self) -> np.ndarray:
        """Returns each document's first sequence, and then the number of sequences.

        The stream must not be cut within a document.
        """
        firsts = []
        count = 0
        for file, _, _, sequences in self.parts:
            documents = file.indexed.documents[:-1]
            stop = sequences.stop
            if len(sequences) == len(file.indexed.lengths):
                stop += 1  # In a whole file, the empty documents at its end count too.
            inside = documents[(documents >= sequences.start) & (documents < stop)]
            firsts.append(inside - sequences.start + count)
            count += len(sequences)
        return np.concatenate([*firsts, [count]]).astype(np.int64)

    def _spans(self, start: int, stop: int) -> Iterator[tuple[StreamPart, int, int]]:
        """Yields the parts that hold these tokens, each with the token range in its file."""
        for index in range(bisect.bisect_right(self._starts, start) - 1, len(self.parts)):
            if self._starts[index] >= stop:
                return
            part = self.parts[index]
            shift = part.start - self._starts[index]
            first = max(start + shift, part.start)
            last = min(stop + shift, part.stop)
            if first < last:
                yield part, first, last

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns these tokens as int32. A range past the end is cut short.

        An id outside the model's vocabulary raises `InputError`.
        """
        return _concatenated((part.file.read(first, last) for part, first, last in self._spans(start, stop)), np.int32)

    def ends(self, start: int, stop: int, *, by_index: bool) -> np.ndarray:
        """Returns a mask of this range that is true at the last token of each document.

        Without `by_index`, a document ends at each end-of-document token, as in Megatron. With it, a document ends
        where the .idx file says so and where a part ends, and at such a token only if the file is not `prepared`.
        """

        def in_part(part: StreamPart, first: int, last: int) -> np.ndarray:
            file = part.file
            by_token = file.end is not None and not (by_index and file.prepared)
            ends = file.indexed.tokens[first:last] == file.end if by_token else np.zeros(last - first, bool)
            if by_index:
                ends[file.indexed.document_edges(first, last) - first - 1] = True
                ends[-1] |= last == part.stop
            return ends

        return _concatenated(itertools.starmap(in_part, self._spans(start, stop)), bool)

    def sequence_ends(self, start: int, stop: int) -> np.ndarray:
        """Returns a mask of this range that is true at the last token of each sequence."""

        def in_part(part: StreamPart, first: int, last: int) -> np.ndarray:
            near = part.file.indexed.sequences_at(first, last)
            return np.isin(
                np.arange(first + 1, last + 1), part.file.indexed.offsets(np.arange(near.start, near.stop + 1))
            )

        return _concatenated(itertools.starmap(in_part, self._spans(start, stop)), bool)

    def trained(self, start: int, stop: int) -> np.ndarray:
        """Returns the loss mask of this range: True at the tokens that the model is to predict."""
        return self.modes(start, stop) == TRAINED_MODE

    def modes(self, start: int, stop: int) -> np.ndarray:
        """Returns the mode of each token's sequence."""

        def in_part(part: StreamPart, first: int, last: int) -> np.ndarray:
            indexed = part.file.indexed
            if indexed.modes is None:  # Plain text, in which every token is trained on.
                return np.full(last - first, TRAINED_MODE)
            near = indexed.sequences_at(first, last)
            edges = indexed.offsets(np.arange(near.start, near.stop + 1)).clip(first, last)
            return np.repeat(indexed.modes[near.start : near.stop], np.diff(edges))

        return _concatenated(itertools.starmap(in_part, self._spans(start, stop)), np.int8)

    def sequence_lengths(self) -> np.ndarray:
        """Returns each sequence's number of tokens. `cut_at_tokens` does not shorten them."""
        parts = (file.indexed.lengths[sequences.start : sequences.stop] for file, _, _, sequences in self.parts)
        return _concatenated(parts, np.int32)

    def document_edges(self) -> np.ndarray:
        """Returns 0, and then the offset at which each document ends. Empty documents are left out."""
        edges = [np.zeros(1, np.int64)]
        for part, shift in zip(self.parts, self._starts, strict=False):
            inside = part.file.indexed.document_edges(part.start, part.stop)
            edges.append(np.append(inside, part.stop) - part.start + shift)
        joined = np.concatenate(edges)
        return joined[np.diff(joined, prepend=-1) > 0]


def _concatenated(arrays: Iterable[np.ndarray], dtype: type) -> np.ndarray:
    return np.concatenate([np.empty(0, dtype), *arrays], dtype=dtype, casting="unsafe")
