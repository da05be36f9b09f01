"""Weights that are held and gathered in FP8, and widened only for their own layer."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from mxla.kernels.fp8.scaling import E4M3, cast, exponent, scale_for
from mxla.runtime.param_specs import ParamSpec
from mxla.sharding.layout import FOLDED, PIPELINE


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fp8Weight:
    """One layer's weight or a stack of them, with a scale for each layer."""

    bits: Array  # As bytes, which no backend widens on the way.
    scale: Array

    @classmethod
    def of(cls, x: Array, slot: ParamSpec) -> Self:
        """Takes a device's shard. All shards get the scale of the whole."""
        own = tuple(range(slot.stacked, x.ndim))
        exponents, axes = exponent(x, own), slot.layout.active_axes([*FOLDED, *[PIPELINE] * (not slot.staged)])
        scale = scale_for(lax.pmax(exponents, axes) if axes else exponents, E4M3)
        return cls(lax.bitcast_convert_type(cast(x, jnp.expand_dims(scale, own), E4M3), jnp.uint8), scale)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.bits.shape

    def __len__(self) -> int:
        return len(self.bits)

    def __getitem__(self, row: Any) -> Self:
        return type(self)(self.bits[row], self.scale[row])


def moved(x: Any, move: Callable[[Array], Array]) -> Any:
    """Takes an array, or a packed one."""
    return Fp8Weight(move(x.bits), x.scale) if isinstance(x, Fp8Weight) else move(x)


def unpacked(x: Any, dtype: Any) -> Array:
    """Takes one layer's. It is exact."""
    if not isinstance(x, Fp8Weight):
        return x
    return (lax.bitcast_convert_type(x.bits, E4M3).astype(jnp.float32) * x.scale).astype(dtype)
