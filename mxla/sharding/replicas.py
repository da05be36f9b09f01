"""Counts a value once that all context- and tensor-parallel ranks compute alike.

Losses and statistics are summed over all devices. A block that computes one from whole sequences would count it once
for each such rank, so it either divides by their number or keeps the first rank's.
"""

from jax import Array

from mxla.sharding.layout import CONTEXT, TENSOR, Layout


def sequence_ranks(layout: Layout) -> int:
    """Returns the number of devices that work on the same sequences."""
    return layout.size((CONTEXT, TENSOR))


def is_first_sequence_rank(layout: Layout) -> Array | bool:
    """Returns whether this device is the first of those that work on its sequences. That one has their first token."""
    return layout.index(CONTEXT, TENSOR) == 0
