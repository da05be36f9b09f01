"""Shuffles of `range(size)` in constant memory, from which any one entry can be computed on its own.

The data loader shuffles each epoch's rows with these, where Megatron stores a shuffle index. The string `key` is the
seed. A Feistel network permutes all numbers of an even bit width. If a result is not below `size`, the network is
applied to it again until it is (cycle walking), which gives a permutation of the smaller range.

No shuffle is saved: a resumed run computes it again. So any change to the results, even of `_ROUNDS`, changes the
samples of runs in progress. `permute` and `permute_many` must also agree, since `positions.py` uses both.
"""

import functools
import hashlib

import numpy as np

_ROUNDS = 4


def _half_bits(size: int) -> int:
    """Returns the number of bits in each of the two halves into which the network splits a number below `size`."""
    return max(((size - 1).bit_length() + 1) // 2, 2)


def _scrambled(key: str, round_number: int, value: int, half: int) -> int:
    """The Feistel round function: hashes `value` into a number of `half` bits."""
    digest = hashlib.blake2s(f"{key}:{round_number}:{value}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) & ((1 << half) - 1)


def permute(index: int, size: int, key: str) -> int:
    """Returns the entry at `index` of the permutation of `range(size)` that `key` selects."""
    half = _half_bits(size)
    while True:
        left, right = divmod(index, 1 << half)
        for round_number in range(_ROUNDS):
            left, right = right, left ^ _scrambled(key, round_number, right, half)
        index = left << half | right
        if index < size:
            return index


@functools.lru_cache(maxsize=256)
def _round_tables(key: str, half: int) -> np.ndarray:
    """Tabulates the round function as [round, value]."""
    values = range(1 << half)
    tables = [[_scrambled(key, round_number, value, half) for value in values] for round_number in range(_ROUNDS)]
    return np.array(tables, np.uint32)


def permute_many(indices: np.ndarray, size: int, key: str, *, inverse: bool = False) -> np.ndarray:
    """Returns `permute` of each index or, with `inverse`, the index at which each value stands."""
    half = _half_bits(size)
    tables = _round_tables(key, half)
    values = indices.astype(np.int64)
    walking = np.ones(len(values), bool)
    while walking.any():
        left, right = np.divmod(values[walking], 1 << half)
        if inverse:
            for table in tables[::-1]:
                left, right = right ^ table[left], left
        else:
            for table in tables:
                left, right = right, left ^ table[right]
        values[walking] = left << half | right
        walking = values >= size
    return values
