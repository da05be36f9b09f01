"""Maps files into memory without keeping them open, since a process may often have only 1,024 open files."""

import os

import numpy as np

_WORTH_A_MAP = 2**16  # Bytes. A process may also have only 65,530 maps, so smaller files are read.


def map_bytes(path: str) -> np.ndarray:
    """Returns the file's bytes as a read-only array."""
    if os.path.getsize(path) < _WORTH_A_MAP:
        with open(path, "rb") as file:
            return np.frombuffer(file.read(), np.uint8)
    import pyarrow as pa

    # Before Python 3.13, a map of the standard library or NumPy holds a descriptor. Arrow's outlives its file.
    with pa.memory_map(path) as mapped:
        return np.frombuffer(mapped.read_buffer(), np.uint8)


def map_array(path: str) -> np.ndarray:
    """Returns the array of an .npy file, read-only."""
    header = np.load(path, mmap_mode="r")
    return np.ndarray(header.shape, header.dtype, map_bytes(path), header.offset, header.strides)
