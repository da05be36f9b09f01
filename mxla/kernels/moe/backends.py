"""The experts' backends behind one interface, and what each of them cannot do."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from mxla.kernels.hopper import chip_of
from mxla.kernels.hopper import obstacle as hopper_obstacle
from mxla.kernels.moe import hopper, xla
from mxla.kernels.moe.hopper_products import TILE
from mxla.kernels.moe.rows import Experts, Gradients, Work
from mxla.kernels.target import Target

BACKENDS = ("pallas", "xla")


@dataclasses.dataclass(frozen=True)
class MoeShape:
    """One device's share of an expert."""

    width: int
    hidden: int
    parts: int
    activation: str
    dtype: str


class Backend(NamedTuple):
    tile: int
    gather_sum: Callable[[Array, Array], Array]
    forward: Callable[[Work, Experts], tuple[Array, Array]]
    backward: Callable[[Work, Experts, Array, Array], Gradients]


def obstacle(backend: str, problem: MoeShape, target: Target) -> str | None:
    return hopper_obstacle(target, problem.dtype) if backend == "pallas" else None


def backend_of(name: str, target: Target, activation: str, rows: int, *, float64: bool = False) -> Backend:
    """`rows` is what one expert can expect. With `float64`, XLA sums each token's rows in that type."""
    gather_sum: Callable[[Array, Array], Array] = functools.partial(xla.gather_sum, float64=float64)
    if name == "xla":
        tile = xla.tile_size(rows)
        passes = (functools.partial(f, activation=activation, tile=tile) for f in (xla.forward, xla.backward))
        return Backend(tile, gather_sum, *passes)  # type: ignore[arg-type]
    chip = chip_of(target)
    passes = (functools.partial(f, activation=activation, chip=chip) for f in (hopper.forward, hopper.backward))
    return Backend(TILE, gather_sum if float64 else functools.partial(hopper.gather_sum, chip=chip), *passes)  # type: ignore[arg-type]
