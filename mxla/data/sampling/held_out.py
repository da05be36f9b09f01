"""Splits fine-tuning examples into training and validation by a seeded sample.

Such files are often sorted by topic, so their end would be a biased sample, and its topics would never be trained.
Each side of the split is a view of the token files that has only its own examples, in the files' order. It copies no
token, and is read like any other token file.

No sample is saved: a resumed run draws it again. So any change to the results changes the data of runs in progress.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import cast

import numpy as np

from mxla.data.sampling.megatron_order import split_bounds
from mxla.data.sampling.shuffles import permute_many
from mxla.data.store.indexed import Indexed
from mxla.data.store.stream import Stream, TokenFile


def split_by_sample(stream: Stream, shares: Sequence[float], seed: int) -> list[Stream]:
    """Splits a stream of whole files into a training and a validation part, which get these shares of its examples.

    `seed` and the number of examples alone decide which go where.
    """
    files = [part.file for part in stream.parts]
    examples = [np.flatnonzero(np.diff(file.indexed.offsets(file.indexed.documents))) for file in files]  # Not empty.
    sizes = [len(documents) for documents in examples]
    count = sum(sizes)
    training, validation, _ = split_bounds(shares, count)
    if training == (0, count):
        return [stream, Stream([])]
    ranks_by_file = np.split(permute_many(np.arange(count), count, f"validation:{seed}"), np.cumsum(sizes)[:-1])

    def side(first: int, stop: int) -> Stream:
        chosen = [own[(first <= ranks) & (ranks < stop)] for own, ranks in zip(examples, ranks_by_file, strict=True)]
        return Stream.of(_select(file, own) for file, own in zip(files, chosen, strict=True) if len(own))

    return [side(*training), side(*validation)]


def is_sampled(stream: Stream) -> bool:
    """Whether the stream has only a sample of its files' examples."""
    return any(isinstance(part.file, _Selection) for part in stream.parts)


class _Excerpts:
    """Some ranges of a file's tokens, joined. Like an array of them, it has a length and can be sliced."""

    def __init__(self, file: TokenFile, starts: np.ndarray, stops: np.ndarray) -> None:
        self.file = file
        self.itemsize = file.indexed.tokens.itemsize
        self._starts = starts
        self._edges = np.append(0, np.cumsum(stops - starts))  # Where each range begins here, and then the length.

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        pieces = [self.file.indexed.tokens[:0]]
        for index in range(self._edges.searchsorted(start, "right") - 1, self._edges.searchsorted(stop)):
            first, last = self._edges[index : index + 2].tolist()
            shift = int(self._starts[index]) - first
            # The whole file does the reading, so that an error about an id names its true place.
            pieces.append(self.file.read(max(start, first) + shift, min(stop, last) + shift))
        return np.concatenate(pieces)

    def count_before(self, offset: int) -> int:
        """Counts the tokens that lie before this offset in the whole file, which must not be inside a range."""
        return int(self._edges[self._starts.searchsorted(offset)])


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Selection(TokenFile):
    """Some documents of a token file, as a file of their own."""

    excerpts: _Excerpts

    @functools.cached_property
    def inputs(self) -> list[tuple[str, int, int]]:
        """The whole file's raw files. They keep their fingerprints, by which a later run knows that they were read."""
        count_before = self.excerpts.count_before
        return [(name, count_before(start), count_before(stop)) for name, start, stop in self.excerpts.file.inputs]


def _select(file: TokenFile, documents: np.ndarray) -> TokenFile:
    """Returns a view of the file that has only the documents of these ascending indices."""
    whole = file.indexed
    firsts = whole.documents[documents]  # These and `stops` count sequences.
    stops = whole.documents[documents + 1]
    counts = stops - firsts
    new_firsts = np.append(0, np.cumsum(counts))
    sequences = np.arange(new_firsts[-1]) + np.repeat(firsts - new_firsts[:-1], counts)
    lengths = whole.lengths[sequences]
    excerpts = _Excerpts(file, whole.offsets(firsts), whole.offsets(stops))
    indexed = Indexed(
        tokens=cast(np.ndarray, excerpts),
        lengths=lengths,
        pointers=(np.cumsum(lengths, dtype=np.int64) - lengths) * excerpts.itemsize,
        documents=new_firsts,
        modes=None if whole.modes is None else whole.modes[sequences],
    )
    digest = hashlib.blake2s(documents.astype("<i8").data, digest_size=8).hexdigest()
    fields = {field.name: getattr(file, field.name) for field in dataclasses.fields(TokenFile)}
    fields |= {"indexed": indexed, "fingerprint": f"{file.fingerprint} {digest}", "stamp": f"{file.stamp} {digest}"}
    fields["input_ends"] = [excerpts.count_before(end) for end in file.input_ends]
    return _Selection(**fields, excerpts=excerpts)
