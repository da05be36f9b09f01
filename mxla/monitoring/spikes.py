"""Detects spikes of the training loss, as opposed to its usual noise.

The metrics callback logs a step whose loss exceeds `SpikeDetector.limit`, and `train.rerun_suspects` runs it again.
"""

import collections
import math
import statistics

_WINDOW = 50  # Steps.
_MIN_STEPS = 20  # With fewer losses, nothing counts as a spike.
# A spike lies this many standard deviations above the median, and is also this many times the median.
_MIN_DEVIATIONS = 6
_MIN_RATIO = 1.1
_MAD_TO_STD = 1.48  # The standard deviation of normal noise, over its median absolute deviation.


class SpikeDetector:
    """Keeps the recent losses, and derives from them the threshold for a spike."""

    def __init__(self) -> None:
        self._losses: collections.deque[float] = collections.deque(maxlen=_WINDOW)

    @property
    def limit(self) -> float:
        """The loss above which the next step is a spike. It uses medians, so that earlier spikes do not raise it."""
        if len(self._losses) < _MIN_STEPS:
            return math.inf
        median = statistics.median(self._losses)
        std = _MAD_TO_STD * statistics.median(abs(loss - median) for loss in self._losses)
        return max(median + _MIN_DEVIATIONS * std, _MIN_RATIO * median)

    def add(self, loss: float) -> None:
        """Records a step's loss, unless it is not finite."""
        if math.isfinite(loss):
            self._losses.append(loss)
