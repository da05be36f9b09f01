"""The device that kernels are built for, and the kernels chosen for it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from mxla.cluster.gpus import Gpu


@dataclasses.dataclass(frozen=True)
class Target:
    kind: str = "cpu"
    gpu: bool = False
    capability: float = 0.0  # NVIDIA's compute capability; 0 for other devices.
    multiprocessors: int = 0
    deterministic: bool = False

    @classmethod
    def of(cls, device: Any, *, deterministic: bool = False) -> Self:
        """Takes a real device, or one that is only described."""
        if device.platform == "cpu":
            return cls(deterministic=deterministic)
        # The name does not tell the maker: a T4 is a "Tesla T4". AMD's capabilities begin with "gfx".
        nvidia = getattr(device, "compute_capability", "")[:1].isdecimal()
        capability = float(device.compute_capability.rstrip("af")) if nvidia else 0.0
        return cls(device.device_kind, True, capability, getattr(device, "core_count", 0), deterministic)

    @classmethod
    def planned(cls, gpu: Gpu, *, deterministic: bool = False) -> Self:
        """A GPU that is known only by its row."""
        return cls(f"NVIDIA {gpu.name}", True, gpu.capability, gpu.multiprocessors, deterministic)

    @property
    def hopper(self) -> bool:
        return self.capability == 9.0

    @property
    def has_nvlink(self) -> bool:
        """Whether the GPUs of a host reach each other's memory by NVLink: the data-centre ones, but for PCIe cards."""
        of_data_centres = self.capability in (8.0, 9.0) or int(self.capability) == 10
        return of_data_centres and not {"PCIE", "NVL"} & set(self.kind.upper().replace("-", " ").split())

    @property
    def default_dtype(self) -> str:
        """The type that matmuls use unless one is asked for. Volta and Turing have tensor cores for float16 alone."""
        if not self.gpu or 0 < self.capability < 7:
            return "float32"
        return "float16" if 0 < self.capability < 8 else "bfloat16"


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The backend of each operation."""

    target: Target = Target()
    attention: str = "xla"
    moe: str = "xla"
    mamba: str = "xla"
    encoder: str = "xla"
    ragged_all_to_all: bool = True  # Whether GPUs send tokens to their experts with it, or gather all of them.

    def using(self, backends: Mapping[str, Any]) -> Self:
        """With these backends, by the names of their operations."""
        return dataclasses.replace(self, **backends)
