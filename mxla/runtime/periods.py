"""Finds the repeating patterns in a list of layers, so that each run of repeats compiles as one loop.

Compile time grows with the number of layers that XLA sees, and a `lax.scan` over a repeating pattern shows it only one
repeat. Such a run of repeats is a *scan group*, and the length of its pattern is its *period*.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

LONGEST_FSDP_PERIOD = 32  # In layers. FSDP all-gathers the weights of a whole period at once.


class _Grouping(NamedTuple):
    """A way to group the layers from some start to the end. As a tuple, the smaller one is the better."""

    compiled_layers: int
    groups: int
    first_period: int
    first_stop: int


def periods(kinds: Sequence[object], longest: int = 128) -> Iterator[list[range]]:
    """Cuts layers into scan groups that each repeat one pattern, with the fewest layers to compile in all.

    Each group is yielded as one range of layer numbers for each position in its pattern. The kinds `"DABAB"` give
    `[range(0, 1)]` and then `[range(1, 5, 2), range(2, 5, 2)]`. `kinds` has one value per layer, and layers with equal
    values can share compiled code. No pattern is longer than `longest` layers.
    """
    count = len(kinds)
    # By period: how many consecutive layers from `start` on equal the layer that comes one period later.
    matching = dict.fromkeys(range(1, min(longest, count // 2) + 1), 0)
    # The best grouping from each start. It is filled from the end, by dynamic programming.
    best = {count: _Grouping(compiled_layers=0, groups=0, first_period=0, first_stop=0)}
    for start in reversed(range(count)):
        first_groups = [(1, start + 1)]  # The candidates for the group at `start`, as (period, stop).
        for period in matching:
            if start + period < count and kinds[start] == kinds[start + period]:
                matching[period] += 1
            else:
                matching[period] = 0
            if matching[period] >= period:
                repeats = matching[period] // period + 1
                first_groups.append((period, start + repeats * period))
        best[start] = min(
            _Grouping(period + best[stop].compiled_layers, 1 + best[stop].groups, period, stop)
            for period, stop in first_groups
        )

    start = 0
    while start < count:
        period = best[start].first_period
        stop = best[start].first_stop
        yield [range(start + position, stop, period) for position in range(period)]
        start = stop
