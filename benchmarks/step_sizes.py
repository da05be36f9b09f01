"""The batches of the step benchmarks, and the memory that they take."""

from typing import NamedTuple


class Size(NamedTuple):
    micro: int
    microbatches: int
    # GiB of the GPU's memory, estimated from the buffers.
    warm_up_gib: float  # While PyTorch compiles, on one layer.
    gib: float  # While either side runs.


SIZES = {"llama3.2-1b": Size(4, 1, 14, 64), "gpt2-124m": Size(32, 4, 10, 22), "demo-long": Size(16, 1, 2, 2)}
OPTIONS_GIB = 30  # For four layers of Llama, after four of GPT-2.
