"""Megatron's blend: sample j comes from the source that lags most behind its share, `w * max(j, 1) - count`.

The rule is sequential, but it forgets: from counts that are slightly wrong it soon reaches the right ones. So the
samples are cut into lanes that NumPy steps through together, each from guessed counts. A lane that did not start where
the one before it ended is run again from there, until all join. The result is exact, whatever the guesses were.
"""

import numpy as np

_LANE = 512  # Samples in a lane.
_RUN_UP = 32  # Steps run before a lane's start, in which guessed counts settle.
_CELLS = 2**15  # Sources times lanes at a time, to stay in the processor's cache.


def greedy_blend(weights: np.ndarray, size: int, limits: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Returns each sample's source and its number within that source. A source stops at its limit."""
    firsts = np.arange(0, size, _LANE)
    sources = np.empty((len(firsts), _LANE), np.min_scalar_type(len(weights)))
    numbers = np.empty((len(firsts), _LANE), np.min_scalar_type(size + _LANE))
    width = max(_CELLS // len(weights), 64)  # Lanes at a time.
    carried = np.zeros(len(weights))  # The exact counts at the start of these lanes.
    for group in range(0, len(firsts), width):
        places = firsts[group : group + width]
        early = np.maximum(places - _RUN_UP, 0)
        starts = _run(weights, limits, _guess(weights, early), early, _RUN_UP)[0]
        starts[:, 0] = carried
        ends = np.empty_like(starts)
        lanes = np.arange(len(places))  # Those that have to be run.
        while len(lanes):
            ends[:, lanes], chosen, counted = _run(weights, limits, starts[:, lanes], places[lanes], _LANE)
            sources[group + lanes], numbers[group + lanes] = chosen.T, counted.T
            lanes = 1 + np.flatnonzero((starts[:, 1:] != ends[:, :-1]).any(axis=0))
            starts[:, lanes] = ends[:, lanes - 1]
        carried = ends[:, -1]
    return sources.ravel()[:size], numbers.ravel()[:size]


def _guess(weights: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Guesses counts [source, lane] that sum to each place: the shares, with the largest remainders rounded up."""
    remainders, counts = np.modf(weights[:, None] * places)
    ranks = np.argsort(np.argsort(-remainders, axis=0), axis=0)
    return counts + (ranks < places - counts.sum(axis=0))


def _run(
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
