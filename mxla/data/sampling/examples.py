"""Rows of one supervised example each, where the example's first sequence is a prefix that the decoder does not read.

For T5 the prefix is the encoder's text. For a vision-language model it is a header that lists the example's image
files, so that the tokenized files hold all of an example.

The files are Megatron's .bin and .idx, in which an example is a document of several *sequences*, or runs of tokens. A
`StreamPart` is a range of one such file's tokens.
"""

import abc
from typing import NamedTuple

import numpy as np

from mxla.config import Config
from mxla.data.sampling.rows import Sample, overlong
from mxla.data.store.stream import Stream, StreamPart


class LengthLimit(NamedTuple):
    """A setting that bounds a length, with the length that each example needs."""

    setting: str
    limit: int
    sizes: np.ndarray


def example_edges(part: StreamPart) -> np.ndarray:
    """Returns token offsets [example, 3] in the part's file: each example's start, its prefix's stop, and its stop."""
    indexed = part.file.indexed
    firsts = indexed.documents[:-1]  # The index of each document's first sequence.
    edges = np.stack([indexed.offsets(sequences) for sequences in (firsts, firsts + 1, indexed.documents[1:])], axis=1)
    return edges[(edges[:, 0] >= part.start) & (edges[:, 0] < part.stop)]


class PrefixedExamples(abc.ABC):
    """A map-style dataset with `size` rows, one for each example of the part.

    `data.overlong` says whether an example that exceeds a limit is refused, dropped or truncated. `left_out` summarizes
    the dropped and the truncated ones, for the log.
    """

    def __init__(self, part: StreamPart, config: Config) -> None:
        self._file = part.file
        self._config = config
        self._whole = Stream.of([part.file])  # The whole file, which subclasses read at the offsets in `_edges`.
        policy = config.data.overlong
        edges = example_edges(part)
        self.left_out = []
        kept = np.ones(len(edges), bool)
        for setting, limit, sizes in self._limits(edges):
            too_long = kept & (sizes > limit)
            kept[too_long] = [
                policy == "truncate" and self._can_truncate(start, stop) for start, stop in edges[too_long, 1:].tolist()
            ]
            truncated = int(kept[too_long].sum())
            # Under the policy "refuse", `overlong` raises an error if any example is too long.
            self.left_out += overlong(part.file.name, setting, limit, sizes[too_long], policy, truncated)
        self._edges = edges[kept]
        self.size = len(self._edges)

    @abc.abstractmethod
    def _limits(self, edges: np.ndarray) -> list[LengthLimit]:
        """Returns the limits that the examples at these `example_edges` must stay within."""

    def _can_truncate(self, start: int, stop: int) -> bool:
        """Whether an example may be truncated, given the token offsets of what follows its prefix."""
        return True

    @abc.abstractmethod
    def row(self, index: int) -> Sample:
        """Returns the sample of the example at `self._edges[index]`, truncated if it is too long."""
