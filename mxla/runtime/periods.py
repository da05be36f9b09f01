"""Finds what repeats in a list of layers, so that each stretch of repeats compiles as one loop."""

from collections.abc import Iterator, Sequence


def periods(kinds: Sequence[object], longest: int = 128) -> Iterator[list[range]]:
    """Stretches with the fewest layers to compile, each as the layers at each place of its period."""
    count = len(kinds)
    alike = dict.fromkeys(range(1, min(longest, count // 2) + 1), 0)  # Layers from here on that a period repeats.
    best = {count: (0, 0, 0, 0)}  # By start: layers to compile, stretches, and the first one's period and stop.
    for start in reversed(range(count)):
        options = [(1, start + 1)]
        for period in alike:
            repeats = start + period < count and kinds[start] == kinds[start + period]
            alike[period] = alike[period] + 1 if repeats else 0
            if alike[period] >= period:
                options.append((period, start + (alike[period] // period + 1) * period))
        best[start] = min((period + best[stop][0], 1 + best[stop][1], period, stop) for period, stop in options)
    start = 0
    while start < count:
        *_, period, stop = best[start]
        yield [range(start + place, stop, period) for place in range(period)]
        start = stop
