"""The batch sizes of the GPU step benchmarks, and the memory that each must find free before it starts."""

from typing import NamedTuple


class Size(NamedTuple):
    """One preset's batch, and its GiB of the GPU's memory as estimated from the buffers."""

    micro: int  # Sequences in a microbatch.
    microbatches: int
    warm_up_gib: float  # While PyTorch compiles, on one layer.
    gib: float  # While either mxla's step or PyTorch's runs.


SIZES = {
    "llama3.2-1b": Size(micro=4, microbatches=1, warm_up_gib=14, gib=64),
    "gpt2-124m": Size(micro=32, microbatches=4, warm_up_gib=10, gib=22),
    "demo-long": Size(micro=16, microbatches=1, warm_up_gib=2, gib=2),
}
OPTIONS_GIB = 30  # For the trials of XLA's options, which run four layers of Llama after four of GPT-2.
