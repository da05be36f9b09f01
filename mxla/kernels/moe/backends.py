"""The table of backends for the experts of an MoE layer, and what each of them cannot do.

A backend is one implementation of the experts' grouped matmuls, as Megatron's `GroupedMLP` is: `pallas` has kernels for
Hopper GPUs, and `xla` runs anywhere. A *row* is a token's copy for one expert. `ExpertRows` holds the rows, sorted by
expert, and `Experts` the weights. The `target` is the device that the program is compiled for.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from mxla.kernels import table
from mxla.kernels.hopper import chip_of, needs_bfloat16, needs_hopper
from mxla.kernels.moe import hopper, xla
from mxla.kernels.moe.hopper_products import TILE
from mxla.kernels.moe.rows import ExpertRows, Experts, Gradients
from mxla.kernels.target import Target


@dataclasses.dataclass(frozen=True)
class MoeShape:
    """One device's shard of an expert. The field names are keys in kernels.json."""

    width: int  # The model's hidden size.
    hidden: int  # The expert's FFN size.
    parts: int  # Outputs of the up projection: 2 for a gated activation, else 1.
    activation: str
    dtype: str


class ExpertKernels(NamedTuple):
    """The kernels of one backend, bound to an activation and a device.

    The output is already multiplied by the routing weights. Result rows after the last expert's may be uninitialised.
    """

    tile: int  # Each expert's rows must begin at a multiple of this.
    # Row m of `gather_sum(x, index)` is the sum of `x[index[m]]`. It permutes tokens into rows, and sums rows back.
    gather_sum: Callable[[Array, Array], Array]
    forward: Callable[[ExpertRows, Experts], tuple[Array, Array]]  # Returns the output and the up projection.
    # Takes the arguments of `forward`, the up projection that it returned, and the output's gradient.
    backward: Callable[[ExpertRows, Experts, Array, Array], Gradients]


type Bind = Callable[[Target, str, int], ExpertKernels]  # Takes the target, activation and rows of `expert_kernels`.


def _bind_hopper(target: Target, activation: str, rows: int) -> ExpertKernels:
    chip = chip_of(target)
    return ExpertKernels(
        tile=TILE,
        gather_sum=functools.partial(hopper.gather_sum, chip=chip),
        forward=functools.partial(hopper.forward, activation=activation, chip=chip),
        backward=functools.partial(hopper.backward, activation=activation, chip=chip),
    )


def _bind_xla(target: Target, activation: str, rows: int) -> ExpertKernels:
    tile = xla.tile_size(rows)
    return ExpertKernels(
        tile=tile,
        gather_sum=xla.gather_sum,
        forward=functools.partial(xla.forward, activation=activation, tile=tile),
        backward=functools.partial(xla.backward, activation=activation, tile=tile),
    )


def _hopper_limits(shape: MoeShape, target: Target) -> str | None:
    """Returns why the Hopper kernels cannot take this shape, or None if they can."""
    return needs_bfloat16(shape.dtype, target)


# The likeliest to be fastest comes first, and `xla` last. Each name must also be a value of `kernels.moe`
# (`config/machine.py`) and, for FP8 experts, a backend in `kernels/fp8/backends.py`.
BACKENDS: tuple[table.Backend[MoeShape, Bind], ...] = (
    table.Backend("pallas", _bind_hopper, unsupported_device=needs_hopper, unsupported_shape=_hopper_limits),
    table.Backend("xla", _bind_xla),
)


def expert_kernels(name: str, target: Target, activation: str, rows: int, *, float64: bool = False) -> ExpertKernels:
    """Returns the kernels of the named backend.

    `rows` is the number of rows that one expert can expect, from which `xla` derives its tile size. With `float64`,
    each token's expert outputs are summed in that type, in plain XLA whatever the backend.
    """
    kernels = table.find_backend(BACKENDS, name, target).call(target, activation, rows)
    if float64:
        return kernels._replace(gather_sum=functools.partial(xla.gather_sum, float64=True))
    return kernels
