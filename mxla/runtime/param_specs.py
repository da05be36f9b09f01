"""Where each array is stored, and how it travels to its block and its gradient back.

A float32 master weight is split over `fsdp`, `data` with `context`, and `pipeline`, but never over sites. Gathered over
`pipeline` and `data` it is *resident* for the step; gathered over `fsdp` too it is *whole*, but for the tensor-parallel
split. A *staged* stack is split over `pipeline` by layer instead, and never travels along it.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from mxla.errors import InputError
from mxla.sharding.layout import (
    AXES,
    CONTEXT,
    DATA,
    EXPERT,
    EXPERT_DATA,
    EXPERT_FSDP,
    EXPERT_TENSOR,
    FSDP,
    PIPELINE,
    SITE,
    TENSOR,
    VISION,
    Layout,
)

_OF_EXPERTS = {DATA: (EXPERT_DATA,), FSDP: (EXPERT_FSDP,), TENSOR: (EXPERT_TENSOR,)}
_OF_OTHERS = {DATA: (DATA, CONTEXT)}
_OF_VISION = _OF_OTHERS | {TENSOR: (VISION,)}


@dataclasses.dataclass(frozen=True)
class ParamSpec:
    """One stored array: a block's weight or state, or a stack of them over layers."""

    names: tuple[str, ...]  # In checkpoints: one for each layer. An empty one pads a stage, and stays zero.
    shape: tuple[int, ...]  # Of one layer, with padding.
    dtype: DTypeLike
    layout: Layout
    role: str | None  # None for state without gradients.
    tensor_dim: int | None = None
    rows: int | None = None
    frozen: bool = False
    expert: bool = False  # Its first dimension is experts, and it lies along their axes.
    float32: bool = False  # It is used as stored, whatever the type of the computation.
    staged: bool = False
    fused: tuple[int, Sequence[int]] = (0, ())
    packed: bool = False
    fp8_meta: bool = False
    any_shape: bool = False  # It stays whole where `fsdp` divides none of its dimensions.
    vision: bool = False  # It is split by the ViT's tensor parallelism.

    def __post_init__(self) -> None:
        if (
            self.role == "matrix"
            and not self.any_shape
            and self.layout.size(self._own(FSDP)) > 1
            and FSDP not in self._split[1]
        ):
            raise InputError(
                f"No dimension of {self.names[0]} {self.shape} divides by parallel.fsdp={self.layout.fsdp}. "
                "Use a size that divides model.width, or parallel.data in its place."
            )

    @property
    def trained(self) -> bool:
        return bool(self.role) and not self.frozen

    @property
    def stacked(self) -> bool:
        return len(self.names) > 1

    @property
    def logical_shape(self) -> tuple[int, ...]:
        return self.shape if self.rows is None else (self.rows, *self.shape[1:])

    @property
    def parameters(self) -> int:
        return sum(map(bool, self.names)) * math.prod(self.logical_shape)

    @property
    def stored(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(self.names),) * self.stacked + self.shape, self.dtype)

    def _own(self, *axes: str) -> tuple[str, ...]:
        meanings = _OF_EXPERTS if self.expert else _OF_VISION if self.vision else _OF_OTHERS
        return tuple(own for axis in axes for own in meanings.get(axis, (axis,)))

    def _model_axes(self, dim: int) -> tuple[str, ...]:
        return (EXPERT,) * (self.expert and dim == 0) + self._own(TENSOR) * (dim == self.tensor_dim)

    @functools.cached_property
    def _split(self) -> tuple[int, tuple[str, ...]]:
        """The first dimension that the data-parallel axes divide, and those axes."""
        local = [size // self.layout.size(self._model_axes(dim)) for dim, size in enumerate(self.shape)]
        # A frozen weight never changes, so it stays resident.
        for inner in [(FSDP, DATA)] * self.trained + [(FSDP,)] * bool(self.role):
            for axes in [(*inner, PIPELINE)] * (not self.staged) + [inner]:
                for dim, size in enumerate(local):
                    if size % self.layout.size(self._own(*axes)) == 0:
                        return dim, axes
        return 0, ()

    @property
    def _axes(self) -> list[tuple[str, ...]]:
        split_dim, axes = self._split
        return [self._model_axes(dim) + self._own(*axes) * (dim == split_dim) for dim in range(len(self.shape))]

    @property
    def spec(self) -> PartitionSpec:
        return self.layout.spec(*[(PIPELINE,) * self.staged] * self.stacked, *self._axes)

    @property
    def splits(self) -> dict[int, tuple[str, ...]]:
        """The dimensions of a layer that are cut, and by which axes of the mesh."""
        return {dim: live for dim, axes in enumerate(self._axes) if (live := self.layout.active_axes(axes))}

    def gather(self, x: Array, axis: str) -> Array:
        """Takes one layer's array."""
        dim, axes = self._split
        return self.layout.all_gather(x, self._own(axis), dim) if axis in axes else x

    def scatter(self, gradient: Array, axis: str, wire: DTypeLike) -> Array:
        """The transpose of `gather`: sums in the type `wire`, and returns float32."""
        dim, axes = self._split
        if axis in axes and self.layout.active_axes(self._own(axis)):
            gradient = self.layout.reduce_scatter(gradient.astype(wire), self._own(axis), dim)
        return gradient.astype(jnp.float32)

    def sum_copies(self, gradient: Array, wire: DTypeLike) -> Array:
        """Sums over the axes that hold copies of the stored array: within a site first, and then across."""
        used = self.layout.active_axes(
            [SITE, *[PIPELINE] * self.staged, *(axis for axes in self._axes for axis in axes)]
        )
        if copies := tuple(name for name in self.layout.active_axes(AXES) if name not in used):
            gradient = lax.psum(gradient, copies)
        if self.layout.site > 1:  # Without the barrier XLA would fold the two sums into one.
            gradient = lax.psum(lax.optimization_barrier(gradient).astype(wire), SITE).astype(jnp.float32)
        return gradient
