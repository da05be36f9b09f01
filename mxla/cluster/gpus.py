"""The GPUs that mxla can plan for, from NVIDIA's data sheets, and the share of their memory that XLA gets."""

import os
import re
from typing import NamedTuple

from mxla.errors import InputError

NODE = 8  # The GPUs in a usual node.
XLA_SHARE = 0.91  # The fraction of a GPU's memory that XLA preallocates. The rest is for NCCL and the CUDA context.
HOST_GIB = 200  # The host memory that one GPU may pin, out of a DGX node's 2 TB.
SHARE_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"


class Gpu(NamedTuple):
    """One GPU model's figures. Bandwidths are in GB/s."""

    name: str
    capability: float  # CUDA's compute capability.
    multiprocessors: int
    memory_gib: float
    tflops: float  # The dense peak in 16 bits with float32 accumulation. FP8 has twice as many.
    memory_gbps: float
    # The next three are for one GPU, in each direction.
    peer_gbps: float  # To the other GPUs of its node, by NVLink or PCIe.
    network_gbps: float  # To other nodes.
    host_gbps: float  # To the host's memory.
    dollars: float  # A rough price of one GPU for an hour.
    node: int = NODE  # The GPUs in one node.

    @property
    def budget_gib(self) -> float:
        """The memory that XLA may use."""
        return XLA_SHARE * self.memory_gib

    def within(self, limit: float) -> "Gpu":
        """Returns a copy whose budget is at most `limit` bytes, for a device on which XLA has less than usual."""
        return self._replace(memory_gib=min(self.memory_gib, limit / 2**30 / XLA_SHARE))


GPUS = {
    gpu.name: gpu
    for gpu in (
        # name, capability, SMs, GiB, TFLOP/s, then GB/s of memory, peers, network and host, and dollars per hour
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
# The TFLOP/s of the variants that are slower than their entry in `GPUS`, by a part of the device's name.
_SLOWER_FORMS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "4090 D": 147}
# A device with one of these words in its name has only a part of the named GPU, so no entry describes it.
_PARTIAL_GPU_WORDS = {"LAPTOP", "MIG"}


def claim_memory_share() -> None:
    """Raises XLA's share of GPU memory, unless the user has set one. JAX would leave a quarter unused.

    JAX reads the share once, when it first opens the devices, so this must be called before that.
    """
    if not {SHARE_VARIABLE, "XLA_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ[SHARE_VARIABLE] = str(XLA_SHARE)


def _words(name: str) -> list[str]:
    return re.findall(r"[A-Z\d]+", name.upper())


def find_gpu(device_name: str) -> Gpu | None:
    """Finds the entry for a device's name, such as `NVIDIA H100 80GB HBM3`. Of several that match, the longest wins."""
    words = set(_words(device_name))
    if words & _PARTIAL_GPU_WORDS:
        return None
    rows = [gpu for gpu in GPUS.values() if words.issuperset(_words(gpu.name))]
    return max(rows, key=lambda gpu: len(gpu.name), default=None)


def peak_tflops(device_name: str, dtype: str) -> float | None:
    """Returns the peak against which MFU is measured, or None for float32 or an unknown device.

    With FP8 matmuls it is still the 16-bit peak.
    """
    gpu = find_gpu(device_name)
    if gpu is None or dtype == "float32":
        return None
    return next((peak for name, peak in _SLOWER_FORMS.items() if name in device_name), gpu.tflops)


def parse_gpus(text: str) -> tuple[int, Gpu]:
    """Parses text such as `64xH100` into a count and a GPU. Case, spaces and hyphens in the name do not count."""
    normalized = str(text).strip().upper().replace("\N{MULTIPLICATION SIGN}", "X")
    before, separator, after = normalized.partition("X")
    if separator and before.strip().isdecimal():
        count = before.strip()
        name = after.strip()
    else:  # There is no count. Any X belongs to the name, as in RTX-4090.
        count = ""
        name = normalized
    by_name = {key.replace("-", ""): gpu for key, gpu in GPUS.items()} | {"A10080GB": GPUS["A100"]}
    gpu = by_name.get(re.sub(r"(?<=\w)[\s_-]", "", name))
    if gpu is None:
        raise InputError(f"Unknown GPU in {text!r}: write a count and one of {', '.join(GPUS)}, such as 64xH100.")
    if len(count) > 5 or not 0 < int(count or 1) <= 2**16:
        raise InputError(f"{text!r}: a plan is for 1 to 65,536 GPUs.")
    return int(count or 1), gpu
