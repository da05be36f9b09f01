"""Caches sample indices on disk, for later runs and for the other processes of this one.

A sample index is a few NumPy arrays that say which tokens make up each sample. Megatron keeps its document, sample and
shuffle indices under `--data-cache-path` in the same way.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable

import numpy as np

from mxla.cluster.caches import cache_folder
from mxla.data.store.memory_maps import map_array
from mxla.data.store.record import locked

type IndexArrays = tuple[np.ndarray, ...]


def cached(key: object, count: int, build: Callable[[], IndexArrays]) -> IndexArrays:
    """Returns the `count` arrays that `build` gives, memory-mapped from the cache entry of the JSON value `key`.

    `key` must hold all that the arrays depend on. No version of mxla is added to it, so a `build` that is changed to
    give other arrays needs another key. A missing or unreadable entry is built anew. When several processes start at
    once, one builds and the others wait for it.
    """
    stem = cache_folder("indices") / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
    paths = [f"{stem}.{index}.npy" for index in range(count)]

    def load() -> IndexArrays:
        return tuple(map(map_array, paths))

    with contextlib.suppress(OSError, ValueError, EOFError):
        return load()
    with locked(stem):
        # Another process may have built the entry while this one waited for the lock.
        with contextlib.suppress(OSError, ValueError, EOFError):
            return load()
        for path, array in zip(paths, build(), strict=True):
            with open(f"{path}.tmp", "wb") as stream:
                np.save(stream, array)
            os.replace(f"{path}.tmp", path)
        return load()
