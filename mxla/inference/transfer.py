"""Joins a tree of small arrays into one int32 vector, so that it crosses between the host and a GPU in one copy.

A copy takes the host about 0.1 ms whatever its size, and a step of decoding has some twenty inputs and outputs.
"""

import math
from typing import Any

import jax
import numpy as np


def joined(tree: Any) -> Any:
    """Returns the bits of all arrays, which are NumPy's or JAX's, and have 32-bit or Boolean elements."""
    leaves = jax.tree.leaves(tree)
    words = [(x.astype(np.int32) if x.dtype == bool else x.view(np.int32)).ravel() for x in leaves]
    return leaves[0].__array_namespace__().concat(words)


def split[T](words: Any, like: T) -> T:
    """Undoes `joined`, for a tree with the shapes and dtypes of `like`."""
    likes, structure = jax.tree.flatten(like)
    leaves = []
    start = 0
    for x in likes:
        stop = start + math.prod(x.shape)
        own = words[start:stop].reshape(x.shape)
        leaves.append(own != 0 if x.dtype == bool else own.view(x.dtype))
        start = stop
    return jax.tree.unflatten(structure, leaves)
