"""The GPUs that mxla can plan for, from NVIDIA's data sheets, and the share of their memory that XLA gets."""

import os
import re
from typing import NamedTuple

from mxla.errors import InputError

NODE = 8
XLA_SHARE = 0.91  # Of a GPU's memory. The rest is for NCCL's buffers and the CUDA context.
HOST_GIB = 200  # That one GPU may pin, of a DGX node's 2 TB.
SHARE_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"


class Gpu(NamedTuple):
    name: str
    capability: float
    multiprocessors: int
    memory_gib: float
    tflops: float  # Dense, in 16 bits with float32 sums. FP8 has twice as many.
    memory_gbps: float
    peer_gbps: float  # Within a node, by NVLink or PCIe. Each way, as are the next two.
    network_gbps: float
    host_gbps: float
    dollars: float  # An hour's rent: a round figure, and no quote.
    node: int = NODE  # GPUs in one.

    @property
    def budget_gib(self) -> float:
        return XLA_SHARE * self.memory_gib

    def within(self, limit: float) -> "Gpu":
        """With the bytes that XLA really has, if they are fewer."""
        return self._replace(memory_gib=min(self.memory_gib, limit / 2**30 / XLA_SHARE))


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("H100", 9.0, 132, 79.12, 989, 3350, 450, 50, 64, 3.0),
        Gpu("H200", 9.0, 132, 139.8, 989, 4800, 450, 50, 64, 3.5),
        Gpu("A100", 8.0, 108, 79.2, 312, 2039, 300, 25, 32, 1.5),
        Gpu("B200", 10.0, 148, 178.3, 2250, 8000, 900, 50, 64, 5.5),
        Gpu("GH200", 9.0, 132, 94.5, 989, 4000, 450, 50, 450, 2.5, node=1),
        Gpu("A100-40GB", 8.0, 108, 39.4, 312, 1555, 300, 25, 32, 1.2),
        Gpu("L40S", 8.9, 142, 44.4, 362, 864, 32, 12.5, 32, 1.0),
        Gpu("RTX-4090", 8.9, 128, 23.5, 165.2, 1008, 32, 1.25, 32, 0.5),
        Gpu("RTX-5090", 12.0, 170, 31.4, 209.5, 1792, 64, 1.25, 64, 0.8),
    )
}
_SLOWER_FORMS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "4090 D": 147}
_PARTS = {"LAPTOP", "MIG"}  # They bear a whole GPU's name.


def claim_memory_share() -> None:
    """JAX would leave a quarter of each GPU unused. It reads the share once, when it first opens the devices."""
    if not {SHARE_VARIABLE, "XLA_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ[SHARE_VARIABLE] = str(XLA_SHARE)


def _words(name: str) -> list[str]:
    return re.findall(r"[A-Z\d]+", name.upper())


def row_of(kind: str) -> Gpu | None:
    """By a device's name, such as `NVIDIA H100 80GB HBM3`. The row that shares the most words with it wins."""
    words = set(_words(kind))
    if words & _PARTS:
        return None
    rows = [gpu for gpu in GPUS.values() if words.issuperset(_words(gpu.name))]
    return max(rows, key=lambda gpu: len(gpu.name), default=None)


def peak_tflops(kind: str, dtype: str) -> float | None:
    """What MFU is held against. With FP8 matmuls it is still the 16-bit peak."""
    gpu = row_of(kind) if dtype != "float32" else None
    return gpu and next((peak for name, peak in _SLOWER_FORMS.items() if name in kind), gpu.tflops)


def parse_gpus(text: str) -> tuple[int, Gpu]:
    """Such as `64xH100`. Case, spaces and hyphens in the name do not count."""
    count, times, name = str(text).strip().upper().replace("\N{MULTIPLICATION SIGN}", "X").partition("X")
    count, name = (count.strip(), name.strip()) if times and count.strip().isdecimal() else ("", count + times + name)
    by_name = {key.replace("-", ""): gpu for key, gpu in GPUS.items()} | {"A10080GB": GPUS["A100"]}
    if (gpu := by_name.get(re.sub(r"(?<=\w)[\s_-]", "", name))) is None:
        raise InputError(f"Unknown GPU in {text!r}: write a count and one of {', '.join(GPUS)}, such as 64xH100.")
    if len(count) > 5 or not 0 < int(count or 1) <= 2**16:
        raise InputError(f"{text!r}: a plan is for 1 to 65,536 GPUs.")
    return int(count or 1), gpu
