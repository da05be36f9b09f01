"""Reproduces the samples of Megatron Core's GPTDataset and BlendedDataset, in their order.

`Datasets` uses it under `data.order=megatron`. A source is one dataset of the blend, and its `Stream` is its token
files, read as one run of tokens. As in Megatron's IndexedDataset, a sequence is an entry of the .idx file, which is
usually a document. A window is the tokens of one sample.

In Megatron's blend, sample j comes from the source that lags most behind its share, `weight * max(j, 1) - count`, where
`count` is the number of samples that the source has given. The rule is sequential, but it corrects itself: from counts
that are slightly wrong it soon reaches the right ones. So the samples are cut into lanes (runs of consecutive samples)
that NumPy steps through together, each from guessed counts. A lane that did not start with the counts that the one
before it ended with is run again from those, until all agree. The result is exact, whatever the guesses were.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from mxla.data.sampling.rows import Sample, window
from mxla.data.store.index_cache import IndexArrays, cached
from mxla.data.store.stream import Stream
from mxla.errors import InputError

_SEPARATE_BELOW = 0.8  # As in Megatron, a last epoch of which less than this fraction is used is shuffled apart.
_LANE = 512  # Samples in a lane.
_RUN_UP = 32  # Steps run before a lane's start, in which guessed counts settle.
_CELLS = 2**15  # The limit on sources x lanes that are stepped together, to stay in the processor's cache.


@dataclasses.dataclass(frozen=True)
class GptDatasetOptions:
    """The fields of Megatron's `GPTDatasetConfig` that decide the samples. `length` is the sequence length."""

    length: int
    seed: int
    mask_end_loss: bool = False
    partial: bool = False  # Keeps a last sample that is not full.
    extra: int = 1  # Megatron's `add_extra_token_to_sequence`. With 0, a sample's last token has no label.
    surplus: float = 0.005  # The fraction by which a blend asks its sources for more samples than their share.


def split_bounds(shares: Sequence[float], count: int) -> list[tuple[int, int]]:
    """Splits `count` items into the ranges of training, validation and test, rounded as in Megatron."""
    padded = np.array([*shares, 0, 0][:3], np.float64)
    edges = [round(edge * count) for edge in itertools.accumulate((padded / padded.sum()).tolist(), initial=0.0)]
    return list(itertools.pairwise(edges))


class ShuffledWindows:
    """One source as a GPTDataset: its sequences in shuffled epochs, joined, cut into windows, and shuffled.

    It has as many epochs as give `samples` samples, or one if that is None. `size` is the number that result.
    """

    def __init__(self, stream: Stream, samples: int | None, options: GptDatasetOptions) -> None:
        self._stream = stream
        self._options = options
        tokens = len(stream)
        length = options.length
        extra = options.extra
        self.per_epoch = (tokens - extra) // length
        self.epochs = 1 if samples is None else max(-(-(samples * length + extra) // tokens), 1)
        round_up = length - 1 if options.partial else 0
        self.size = (self.epochs * tokens - extra + round_up) // length
        self._before_last_epoch = ((self.epochs - 1) * tokens - extra) // length  # The samples of the other epochs.
        # Megatron's `separate_final_epoch`: whether the last epoch is shuffled apart from the others.
        used_of_last_epoch = (samples or 0) - self._before_last_epoch
        self.separate = self.epochs > 1 and used_of_last_epoch < int(_SEPARATE_BELOW * self.per_epoch)
        # The arrays are cached on disk under this key and the seed, so it must hold all else that `_build` depends on.
        key = [
            "shuffled",
            stream.identity(by_content=False),
            self.epochs,
            self.separate,
            self.size,
            self._before_last_epoch,
        ]
        self._starts, self.order, self.edges, self.shuffle = cached([*key, options.seed], count=4, build=self._build)

    def _build(self) -> IndexArrays:
        """Builds the arrays that do the work of Megatron's document, sample and shuffle indices.

        Returns each sequence's token offset in the stream; the sequences in their shuffled order; the token offsets of
        their boundaries once they are joined in that order; and the windows in their shuffled order.
        """
        generator = np.random.RandomState(self._options.seed)
        lengths = self._stream.sequence_lengths()
        # NumPy shuffles 64-bit entries fastest, and into the same order as any others.
        order = np.tile(np.arange(len(lengths)), self.epochs)
        shuffle = np.arange(self.size)
        for array, cut in ((order, len(order) - len(lengths)), (shuffle, self._before_last_epoch)):
            parts = np.split(array, [cut]) if self.separate else [array]
            for part in parts:
                generator.shuffle(part)
        edges = np.zeros(len(order) + 1, np.int64)
        np.cumsum(lengths.take(order), dtype=np.int64, out=edges[1:])
        starts = lengths.cumsum(dtype=np.int64) - lengths
        return (
            starts,
            order.astype(np.min_scalar_type(len(lengths))),
            edges,
            shuffle.astype(np.min_scalar_type(self.size)),
        )

    def row(self, index: int) -> Sample:
        """Returns the sample of this index, like `GPTDataset.__getitem__`."""
        options = self._options
        start = int(self.shuffle[index]) * options.length
        stop = min(start + options.length + options.extra, int(self.edges[-1]))
        first, last = int(self.edges.searchsorted(start, "right")) - 1, int(self.edges.searchsorted(stop))
        edges = self.edges[first : last + 1]
        shifts = self._starts[self.order[first:last]] - edges[:-1]  # From the joined sequences to the stream.
        kept = edges.clip(start, stop)
        spans = list(zip((kept[:-1] + shifts).tolist(), (kept[1:] + shifts).tolist(), strict=True))
        ids = np.concatenate([self._stream.read(*span) for span in spans])
        # As in Megatron, only an end-of-document token ends a document, whatever the .idx file says.
        ends = np.concatenate([self._stream.ends(*span, by_index=False) for span in spans])
        return window(ids, ends, options.length, options.mask_end_loss)


class MegatronOrder:
    """A blend of sources in the order of Megatron's BlendedDataset.

    `weights` are the blend weights. With None, each source gives one epoch, or a lone source as many as are needed.
    `samples` is the number of samples asked for, which decides the shuffle; None is one epoch. `size` is the number
    that the blend has, and may differ. `order_source(stream, samples)` builds one source's dataset, and by default is
    `ShuffledWindows`. Any other must also have its `size`, `row`, `epochs` and `separate`.
    """

    def __init__(
        self,
        streams: Sequence[Stream],
        weights: Sequence[float] | None,
        samples: int | None,
        options: GptDatasetOptions,
        order_source: Callable[[Stream, int | None], Any] | None = None,
    ) -> None:
        self.sets: list[Any]  # Each source's samples, as `order_source` returns them.
        order_source = order_source or functools.partial(ShuffledWindows, options=options)
        if weights is None and len(streams) == 1:
            self.sets = [order_source(streams[0], samples)]
            self._blend = None
            self.size = self.sets[0].size
            return
        with ThreadPoolExecutor(4) as pool:
            if weights is None:
                self.sets = list(pool.map(order_source, streams, itertools.repeat(None)))
                sizes = np.array([rows.size for rows in self.sets])
                if not sizes.all():
                    raise InputError(
                        f"{streams[int(sizes.argmin())].parts[0].file.name} has no whole sample of "
                        f"{options.length} tokens: leave it out, or give data.weights."
                    )
                self.size = int(sizes.sum() if samples is None else min(sizes.sum(), samples))
                self._blend = _blend(_normalised(sizes), self.size, limits=sizes if samples is None else None)
            else:
                assert samples is not None
                targets = [math.ceil(samples * weight) for weight in _normalised(weights)]
                asked = [math.ceil(target * (1 + options.surplus)) for target in targets]
                self.size = sum(targets)
                # Megatron normalises in its builder and again in BlendedDataset, which can change the last bits.
                blend = pool.submit(_blend, _normalised(_normalised(weights)), self.size, limits=None)
                self.sets = list(pool.map(order_source, streams, asked))
                self._blend = blend.result()

    @property
    def shuffles(self) -> list[tuple[int, bool]]:
        """Each source's number of epochs, and whether the last is shuffled apart. `samples` decides just these two."""
        return [(rows.epochs, rows.separate) for rows in self.sets]

    def locate(self, index: int) -> tuple[int, int]:
        """Returns the source of this sample, and how many samples that source has given before."""
        if self._blend is None:
            return 0, index
        sources, numbers, _ = self._blend
        return int(sources[index]), int(numbers[index])

    def counts(self, samples: int) -> list[int]:
        """Counts how many of the first `samples` samples each source gives."""
        if self._blend is None:
            return [samples]
        sources, _, totals = self._blend
        return (totals - np.bincount(sources[samples:], minlength=len(totals))).tolist()

    def row(self, index: int) -> Sample:
        """Returns the blend's sample of this index. A source that runs short starts over, where Megatron would fail."""
        source, taken = self.locate(index)
        return self.sets[source].row(taken % self.sets[source].size)


def _normalised(weights: Sequence[float] | np.ndarray) -> np.ndarray:
    return np.array(weights, np.float64) / np.array(weights, np.float64).sum()


def _blend(weights: np.ndarray, size: int, limits: np.ndarray | None) -> IndexArrays:
    """Returns, from the cache, each sample's source, its number within that source, and each source's total."""

    def build() -> IndexArrays:
        sources, numbers = greedy_blend(weights, size, limits)
        totals = np.zeros(len(weights), int)
        for start in range(0, size, 2**16):  # In parts, since `bincount` widens its input to 64 bits.
            totals += np.bincount(sources[start : start + 2**16], minlength=len(weights))
        return sources, numbers, totals

    return cached(["blend", weights.tolist(), size, None if limits is None else limits.tolist()], count=3, build=build)


def greedy_blend(weights: np.ndarray, size: int, limits: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Blends `size` samples by Megatron's rule. Returns each sample's source and its number within that source.

    `weights` sum to 1. `limits`, if given, holds the most samples that each source may give.
    """
    firsts = np.arange(0, size, _LANE)
    sources = np.empty((len(firsts), _LANE), np.min_scalar_type(len(weights)))
    numbers = np.empty((len(firsts), _LANE), np.min_scalar_type(size + _LANE))
    width = max(_CELLS // len(weights), 64)  # Lanes at a time.
    carried = np.zeros(len(weights))  # The exact counts at the start of these lanes.
    for group in range(0, len(firsts), width):
        places = firsts[group : group + width]  # The index of each lane's first sample.
        early = np.maximum(places - _RUN_UP, 0)
        # `starts` and `ends` are the counts [source, lane] before each lane's first sample and after its last.
        starts, _, _ = _run_lanes(weights, limits, _guess_counts(weights, early), early, _RUN_UP)
        starts[:, 0] = carried
        ends = np.empty_like(starts)
        lanes = np.arange(len(places))  # Those that have to be run.
        while len(lanes):
            ends[:, lanes], chosen, counted = _run_lanes(weights, limits, starts[:, lanes], places[lanes], _LANE)
            sources[group + lanes] = chosen.T
            numbers[group + lanes] = counted.T
            lanes = 1 + np.flatnonzero((starts[:, 1:] != ends[:, :-1]).any(axis=0))
            starts[:, lanes] = ends[:, lanes - 1]
        carried = ends[:, -1]
    return sources.ravel()[:size], numbers.ravel()[:size]


def _guess_counts(weights: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Guesses how many samples each source has given before the sample indices `places`, as [source, lane].

    Each count is the source's exact share, rounded down. The largest remainders are rounded up to make the sum right.
    """
    remainders, counts = np.modf(weights[:, None] * places)
    ranks = np.argsort(np.argsort(-remainders, axis=0), axis=0)
    return counts + (ranks < places - counts.sum(axis=0))


def _run_lanes(
    weights: np.ndarray, limits: np.ndarray | None, counts: np.ndarray, places: np.ndarray, steps: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Applies the rule for `steps` samples in every lane, from `counts` [source, lane] at the samples `places`.

    Returns the final counts, and each step's source and number within that source [step, lane].
    """
    source_count, lanes = counts.shape
    counts = np.array(counts, order="C")
    flat = counts.ravel()  # A view.
    lags = np.empty(counts.shape)
    tied = np.empty(counts.shape, bool)
    source_dtype = np.min_scalar_type(source_count)
    sources = np.empty((steps, lanes), source_dtype)
    numbers = np.empty((steps, lanes))
    priorities = np.arange(source_count, 0, -1, dtype=source_dtype)[:, None]
    columns = np.arange(lanes)
    for step in range(steps):
        np.multiply(weights[:, None], np.maximum(places + float(step), 1), out=lags)
        lags -= counts
        if limits is not None:
            np.putmask(lags, counts >= limits[:, None], -np.inf)
        # The first of the largest, which `argmax` finds far more slowly along a short axis.
        np.equal(lags, lags.max(axis=0), out=tied)
        sources[step] = source_count - (tied * priorities).max(axis=0)
        cells = sources[step].astype(np.intp) * lanes + columns
        flat[cells] = flat.take(cells, out=numbers[step]) + 1
    return counts, sources, numbers
