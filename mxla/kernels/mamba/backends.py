"""The scan's backends behind one call, and what each of them cannot do."""

import dataclasses

from jax import Array

from mxla.kernels.hopper import chip_of
from mxla.kernels.hopper import obstacle as hopper_obstacle
from mxla.kernels.mamba import hopper, xla
from mxla.kernels.remat import name_mixed
from mxla.kernels.target import Target

BACKENDS = ("pallas", "xla")


@dataclasses.dataclass(frozen=True)
class MambaShape:
    """The scan that one device computes in one call."""

    batch: int
    length: int
    heads: int
    groups: int
    head_size: int
    state: int
    chunk: int
    dtype: str


def obstacle(backend: str, problem: MambaShape, target: Target) -> str | None:
    if backend == "pallas" and problem.state > hopper.LARGEST_STATE:
        return f"model.mamba.state must be at most {hopper.LARGEST_STATE}"
    return hopper_obstacle(target, problem.dtype) if backend == "pallas" else None


def scan(*operands: Array, backend: str, target: Target, chunk: int) -> Array:
    """y [B, S, H, P] from x, the log decay [B, S, H], b, c and the starts [B, S]. The kernels have their own chunk."""
    return name_mixed(
        xla.scan(*operands, chunk=chunk)[0] if backend == "xla" else hopper.scan(*operands, chip=chip_of(target))
    )
