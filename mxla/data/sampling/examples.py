"""Rows of one supervised example each, where the example's first sequence is a prefix that the decoder does not read.

For T5 the prefix is the encoder's text. For a vision-language model it is a header that lists the example's image
files, so that the token cache holds all of an example.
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
    """Returns token offsets [example, 3]: each example's start, its prefix's stop, and its own stop."""
    indexed = part.file.indexed
    firsts = indexed.documents[:-1]
    edges = np.stack([indexed.offsets(sequences) for sequences in (firsts, firsts + 1, indexed.documents[1:])], axis=1)
    return edges[(edges[:, 0] >= part.start) & (edges[:, 0] < part.stop)]


class PrefixedExamples(abc.ABC):
    """One row for each example of the part. `data.overlong` decides about those that do not fit."""

    def __init__(self, part: StreamPart, config: Config) -> None:
        self._file = part.file
        self._config = config
        self._whole = Stream.of([part.file])
        policy = config.data.overlong
        edges = example_edges(part)
        self.left_out = []
        kept = np.ones(len(edges), bool)
        for setting, limit, sizes in self._limits(edges):
            long = kept & (sizes > limit)
            kept[long] = [
                policy == "truncate" and self._can_truncate(start, stop) for start, stop in edges[long, 1:].tolist()
            ]
            self.left_out += overlong(part.file.name, setting, limit, sizes[long], policy, int(kept[long].sum()))
        self._edges = edges[kept]
        self.size = len(self._edges)

    @abc.abstractmethod
    def _limits(self, edges: np.ndarray) -> list[LengthLimit]:
        """Returns the limits that the examples at these `example_edges` must keep."""

    def _can_truncate(self, start: int, stop: int) -> bool:
        """Whether an example may be truncated, given the token offsets of what follows its prefix."""
        return True

    @abc.abstractmethod
    def row(self, index: int) -> Sample:
        """Returns the sample of the example at `self._edges[index]`, truncated if it is too long."""
