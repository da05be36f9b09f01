"""Maps files into memory without keeping them open. It replaces `np.memmap` for token files and sample indices.

A blend can have thousands of files, and a process is often limited to 1,024 open ones.
"""

import os

import numpy as np

# A file of fewer bytes is read and not mapped, since Linux by default also limits a process to 65,530 memory maps.
_WORTH_A_MAP = 2**16


def map_bytes(path: str) -> np.ndarray:
    """Returns the file's bytes as a read-only array."""
    if os.path.getsize(path) < _WORTH_A_MAP:
        with open(path, "rb") as file:
            return np.frombuffer(file.read(), np.uint8)
    import pyarrow as pa

    # Before Python 3.13, `mmap` and `np.memmap` keep a file descriptor open. Arrow's map stays valid after closing it.
    with pa.memory_map(path) as mapped:
        return np.frombuffer(mapped.read_buffer(), np.uint8)


def map_array(path: str) -> np.ndarray:
    """Returns the array of an .npy file, read-only."""
    header = np.load(path, mmap_mode="r")  # Only for the shape, dtype and offset. This map closes on return.
    return np.ndarray(header.shape, header.dtype, map_bytes(path), header.offset, header.strides)
