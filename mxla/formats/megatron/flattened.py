"""Reads the state of Megatron's distributed optimizer in release 0.12's default form, `fully_sharded_model_space`.

That form has a tensor for each weight, but of another shape. The weight is cut into a grid of equal *blocks*, one for
each layer and tensor-parallel rank. The stored tensor has the grid's axes, and a last one for a block's values.
"""

import itertools
import math

import numpy as np

from mxla.checkpoint.pieces import Box, lengths, overlap, within
from mxla.formats.megatron.shards import Shards


def is_flattened(stored: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether a tensor of the shape `stored` is this form of one of `shape`."""
    if len(stored) != len(shape) + 1 or math.prod(stored) != math.prod(shape):
        return False
    return all(size % blocks == 0 for size, blocks in zip(shape, stored, strict=False))


def read_flattened(shards: Shards, key: str, shape: tuple[int, ...], box: Box) -> np.ndarray:
    """Reads a box of the tensor of `shape` that is stored under `key`, from only the blocks that overlap it."""
    *grid, values = shards.shapes[key]
    block = [size // blocks for size, blocks in zip(shape, grid, strict=True)]
    touched = [range(cut.start // size, -(-cut.stop // size)) for cut, size in zip(box, block, strict=True)]
    result = np.empty(lengths(box), np.float32)
    for place in itertools.product(*touched):
        covered = tuple(slice(index * size, (index + 1) * size) for index, size in zip(place, block, strict=True))
        if (common := overlap(covered, box)) is not None:
            flat = shards.read(key, (*(slice(index, index + 1) for index in place), slice(0, values)))
            result[within(common, box)] = flat.reshape(block)[within(common, covered)]
    return result
