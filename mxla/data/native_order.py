"""The native order. A sample is computed from its index, so nothing grows with the run's length."""

import bisect
import fractions
import hashlib
import itertools
import math
from collections.abc import Sequence

from mxla.data.rows import Row, Rows, left_out_of


class Chain:
    """The rows of several sets, one after another."""

    def __init__(self, sets: Sequence[Rows]) -> None:
        self._sets, self._starts = sets, [0, *itertools.accumulate(rows.size for rows in sets)]
        self.size = self._starts[-1]
        self.left_out = [facts for rows in sets for facts in left_out_of(rows)]

    def row(self, index: int) -> Row:
        which = bisect.bisect_right(self._starts, index) - 1
        return self._sets[which].row(index - self._starts[which])


class NativeOrder:
    """An endless blend of sets, each shuffled anew for each of its epochs."""

    size = 2**63

    def __init__(self, sets: Sequence[Rows], weights: Sequence[float], seed: int) -> None:
        self._sets, self._seed = sets, seed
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

    def row(self, index: int) -> Row:
        which, taken = self.locate(index)
        epoch, place = divmod(taken, size := self._sets[which].size)
        return self._sets[which].row(permute(place, size, f"{self._seed}:{which}:{epoch}"))


def permute(index: int, size: int, key: str) -> int:
    """A keyed permutation of `range(size)` in constant memory: a Feistel network, walked until it lands inside."""
    half = max(((size - 1).bit_length() + 1) // 2, 2)
    low = (1 << half) - 1
    while True:
        left, right = index >> half, index & low
        for turn in range(4):
            digest = hashlib.blake2s(f"{key}:{turn}:{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(digest) & low)
        index = left << half | right
        if index < size:
            return index
