"""The native order. A sample is computed from its index, so nothing grows with the run's length."""

import bisect
import fractions
import itertools
import math
from collections.abc import Sequence

from mxla.data.sampling.positions import Position, Reader
from mxla.data.sampling.rows import Sample, Samples, left_out_of


class Chain:
    """The rows of several sets, one after another."""

    def __init__(self, sets: Sequence[Samples]) -> None:
        self._sets, self._starts = sets, [0, *itertools.accumulate(rows.size for rows in sets)]
        self.size = self._starts[-1]
        self.left_out = [facts for rows in sets for facts in left_out_of(rows)]

    def row(self, index: int) -> Sample:
        which = bisect.bisect_right(self._starts, index) - 1
        return self._sets[which].row(index - self._starts[which])


class NativeOrder:
    """An endless blend of sets, each read on from its position in `starts`."""

    size = 2**63

    def __init__(self, sets: Sequence[Samples], weights: Sequence[float], starts: Sequence[Position]) -> None:
        self._sets = sets
        self._readers = list(map(Reader, starts))
        exact = [fractions.Fraction(weight) for weight in weights]
        scale = math.lcm(*(weight.denominator for weight in exact))
        self._sums = [0, *itertools.accumulate(int(weight * scale) for weight in exact)]

    def _left(self, count: int, low: int, high: int) -> int:
        """How many of the first `count` samples of sets `low` to `high` come from their first half."""
        left, whole = (self._sums[edge] - self._sums[low] for edge in ((low + high) // 2, high))
        return (2 * count * left + whole) // (2 * whole)

    def locate(self, index: int) -> tuple[int, int]:
        """The set, and how many samples it has given before."""
        low, high = 0, len(self._sets)
        while high - low > 1:
            left, middle = self._left(index, low, high), (low + high) // 2
            goes_left = self._left(index + 1, low, high) > left
            index, low, high = (left, low, middle) if goes_left else (index - left, middle, high)
        return low, index

    def counts(self, samples: int) -> list[int]:
        """How many of the first samples each set gives."""

        def within(count: int, low: int, high: int) -> list[int]:
            if high - low == 1:
                return [count]
            left, middle = self._left(count, low, high), (low + high) // 2
            return within(left, low, middle) + within(count - left, middle, high)

        return within(samples, 0, len(self._sets))

    def row(self, index: int) -> Sample:
        which, taken = self.locate(index)
        return self._sets[which].row(self._readers[which].row(taken))

    def positions(self, samples: int) -> list[Position]:
        """Where each set stands after so many samples."""
        return [reader.position(count) for reader, count in zip(self._readers, self.counts(samples), strict=True)]
