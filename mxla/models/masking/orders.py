"""Chooses the text of each BERT or T5 sample, in the native order and in Megatron's.

`MaskedSampleBuilder` uses `Passages` for mxla's own (native) sample order, and `Sentences` for `data.order=megatron`.
Both are map-style datasets, with `size` and `row(index)` in place of `__len__` and `__getitem__`. The `stream` is the
token files, in which each sequence is a sentence. `room` is the most tokens of text that fit in a sample beside the
special tokens, and a "target" is the number of tokens that a sample aims for.
"""

import array
import bisect
import itertools
from collections.abc import Iterator

import numpy as np

from mxla.config import Config
from mxla.data.sampling.rows import Chunks, Sample
from mxla.data.store.index_cache import IndexArrays, cached
from mxla.data.store.stream import Stream
from mxla.errors import InputError
from mxla.models.masking.masker import Masker

_LONGEST_SENTENCE = 512  # In tokens. Megatron leaves out a document of several sentences if one is longer.


class Passages:
    """The native order's unmasked rows: every document, cut into passages of at most `room` tokens.

    A row's `ends` marks the last token of each sentence.
    """

    def __init__(self, stream: Stream, room: int) -> None:
        self._stream = stream
        self._room = room
        self._chunks = Chunks(stream.document_edges(), room)
        self.size = self._chunks.count

    def row(self, index: int) -> Sample:
        """Returns one passage. Its labels and its empty loss mask are placeholders until it is masked."""
        start, stop = map(int, self._chunks.spans(index, self._room))
        tokens = self._stream.read(start, stop)
        return Sample(tokens, tokens, np.zeros(len(tokens), bool), self._stream.sequence_ends(start, stop))


class Sentences:
    """Megatron's masked samples: shuffled runs of whole sentences, over as many epochs as give `samples`.

    With `samples=None` there is one epoch. `unused` counts the documents that Megatron's rules leave out: those
    with too few sentences, and those with several of which one is too long. If none is left, it raises `InputError`.
    """

    separate = False  # Unlike in GPT's order, the last epoch never has a shuffle of its own.

    def __init__(self, stream: Stream, samples: int | None, config: Config, masker: Masker) -> None:
        self._stream = stream
        self._masker = masker
        self._seed = config.train.seed
        self._samples = samples or 1
        self._short_probability = config.data.masking.short_probability
        # The index is cached on disk under this key, which must hold everything that `_build` depends on.
        key = [
            "sentences",
            stream.identity(by_content=False),
            samples,
            masker.room,
            masker.pairs,
            self._short_probability,
        ]
        self._edges, self.index, totals = cached([*key, self._seed], count=3, build=self._build)
        self.size = len(self.index)
        self.epochs, self.unused = totals.tolist()

    def _build(self) -> IndexArrays:
        """Builds the index as Megatron's `build_mapping` does.

        Returns the token offset of each sentence; each sample's first sentence, stop sentence and target length; and
        the numbers of epochs and of unused documents.
        """
        lengths = self._stream.sequence_lengths()
        documents = self._stream.document_sequences()
        least = 2 if self._masker.pairs else 1  # A sample of two segments needs two sentences.
        counts = np.diff(documents)  # Sentences in each document.
        has_long_sentence = np.diff(np.append(0, (lengths > _LONGEST_SENTENCE).cumsum())[documents]) > 0
        usable = (counts >= least) & ~(has_long_sentence & (counts > 1))
        if not usable.any():
            raise InputError(
                f"{self._stream.parts[0].file.name} has no document of {least} or more sentences, none of them over "
                f"{_LONGEST_SENTENCE} tokens: prepare it with --split-sentences, or use data.order=native."
            )
        edges = np.append(0, lengths.cumsum(dtype=np.int64))
        offsets = memoryview(edges)
        targets = self._target_lengths()
        triples = array.array("q")  # Three numbers per sample: its first sentence, stop sentence and target length.
        epochs = 0
        while len(triples) < 3 * self._samples:
            epochs += 1
            for first, end in zip(documents[:-1][usable].tolist(), documents[1:][usable].tolist(), strict=True):
                while first < end:
                    target = next(targets)
                    # The fewest sentences that reach the target, but no fewer than `least`.
                    stop = max(bisect.bisect_left(offsets, offsets[first] + target, first, end), first + least)
                    if end - stop <= 1:  # A single last sentence joins this sample.
                        stop = end
                    triples.extend((first, stop, target))
                    first = stop
                next(targets)  # Megatron draws once more at a document's end.
        # Fisher-Yates, with the generator of Megatron's C++ helper.
        order = array.array("q", range(len(triples) // 3))
        for last, draw in zip(range(len(order) - 1, 0, -1), _twister(self._seed + 1), strict=False):
            other = draw % (last + 1)
            order[last], order[other] = order[other], order[last]
        dtype = np.min_scalar_type(max(len(lengths), 2**16))  # uint32, unless the sentences' numbers need more.
        index = np.frombuffer(triples, np.int64).reshape(-1, 3).astype(dtype)
        return edges, index[order], np.array([epochs, np.count_nonzero(~usable & (counts > 0))])

    def _target_lengths(self) -> Iterator[int]:
        """Yields each sample's target length: the full room or, with `short_probability`, a random one."""
        room = self._masker.room
        generator = np.random.RandomState(self._seed)
        if not self._short_probability:
            yield from itertools.repeat(room)
        # As in Megatron, one 32-bit draw decides both whether a sample is short and, if so, its length of 2 to `room`.
        while True:
            draws = generator.randint(2**32, size=4096, dtype=np.uint32).astype(np.int64)
            yield from np.where(draws % int(1 / self._short_probability + 0.5), room, 2 + draws % (room - 1)).tolist()

    def row(self, index: int) -> Sample:
        """Returns the masked sample of this index, with Megatron's seed for it."""
        first, stop, target = self.index[index].tolist()
        edges = self._edges[first : stop + 1]
        sentences = np.split(self._stream.read(int(edges[0]), int(edges[-1])), edges[1:-1] - edges[0])
        rng = np.random.RandomState((self._seed + index) % 2**32)
        return self._masker([sentence.tolist() for sentence in sentences], target, rng)


def _twister(seed: int) -> Iterator[int]:
    """Yields the numbers of C++'s `mt19937_64`, which NumPy lacks."""
    words = [seed]
    for n in range(1, 312):
        words.append((6364136223846793005 * (words[-1] ^ words[-1] >> 62) + n) % 2**64)
    state = np.array(words, np.uint64)
    while True:
        for part in np.split(np.arange(312), [156, 311]):  # Each part reads what the one before has written.
            x = state[part] >> 31 << 31 | state[(part + 1) % 312] & 0x7FFFFFFF
            state[part] = state[(part + 156) % 312] ^ x >> 1 ^ (x & 1) * 0xB5026F5AA96619E9
        x = state ^ state >> 29 & 0x5555555555555555
        x ^= x << 17 & 0x71D67FFFEDA60000
        x ^= x << 37 & 0xFFF7EEE000000000
        yield from (x ^ x >> 43).tolist()
