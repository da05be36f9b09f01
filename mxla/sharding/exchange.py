"""The ragged all-to-all that carries tokens between the experts' devices, and the index arithmetic around it.

A ragged all-to-all is `all_to_all_single` with split sizes that only the devices know. `EXPERTS` names the
expert-parallel and expert-tensor-parallel axes together. Throughout, an index of -1 means "none". D is the model's
width, P the runs of rows that a device receives, and M and N are any counts.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxla.kernels.fp8.recipe import Recipe
from mxla.sharding.layout import EXPERTS, Layout

# Row m of `gather_sum(x_ND, index_MK)` is the sum of the rows `index_MK[m]` of `x_ND`, without those that are -1.
# With one column of indices it is Megatron's `permute`, and with a column for each choice its `unpermute`.
type GatherSum = Callable[[Array, Array], Array]


def exclusive_cumsum(counts: Array, axis: int = -1) -> Array:
    """Returns for each entry the sum of the entries before it."""
    return counts.cumsum(axis=axis) - counts


def droppable(indices_N: Array, size: int) -> Array:
    """Gives each -1 an index of its own from `size` on, which a scatter drops. Its indices then stay unique."""
    return jnp.where(indices_N < 0, size + jnp.arange(indices_N.size), indices_N)


def invert(indices: Array, size: int) -> Array:
    """Returns for each number below `size` its position in the flattened `indices`, or -1. No number may repeat."""
    targets_N = droppable(indices.ravel(), size)
    return jnp.full(size, -1, jnp.int32).at[targets_N].set(jnp.arange(indices.size), mode="drop", unique_indices=True)


def take(x: Array, index: Array, fill: int) -> Array:
    """Returns `x[index]`, with `fill` wherever the index is -1."""
    broadcastable_shape = index.shape + (1,) * (x.ndim - 1)
    return jnp.where(index.reshape(broadcastable_shape) < 0, fill, x[index])


def number_marked(marks: Array) -> Array:
    """Numbers the true entries of the flattened array from 0 on. The others get -1."""
    return jnp.where(marks.ravel(), exclusive_cumsum(marks.ravel()), -1)


class RaggedSlices(NamedTuple):
    """The runs of rows that a ragged all-to-all copies. Each array is indexed by [sender, receiver, run]."""

    starts: Array  # The run's first row in the sender's array.
    sizes: Array
    targets: Array  # The run's first row in the receiver's array.
    # If the devices exchange in smaller groups: each group's ranks along `EXPERTS`. The arrays then describe this
    # device's group, and number the devices within it.
    groups: np.ndarray | None = None

    @classmethod
    def packed(cls, sizes_GG: Array, groups: np.ndarray | None = None) -> "RaggedSlices":
        """Returns one run for each sender and receiver, with no gaps. Each side orders its rows by the other's rank."""
        sizes_GG1 = sizes_GG[..., None]
        return cls(exclusive_cumsum(sizes_GG1, axis=1), sizes_GG1, exclusive_cumsum(sizes_GG1, axis=0), groups)

    def reversed(self) -> "RaggedSlices":
        """Returns the slices that copy every row back to where it came from."""
        return self._replace(
            starts=self.targets.swapaxes(0, 1), sizes=self.sizes.swapaxes(0, 1), targets=self.starts.swapaxes(0, 1)
        )


@dataclasses.dataclass(frozen=True)
class Exchange:
    """The sizes and operations that all rounds of a layer share."""

    layout: Layout
    tile: int  # The rows of a tile of the grouped matmul.
    capacity: int  # The rows of a round, which are a multiple of the tile.
    gather_sum: GatherSum
    fp8: Recipe | None  # The recipe of the experts' matmuls, if they run in FP8.
    has_ragged_all_to_all: bool  # Without XLA's ragged all-to-all, as on a CPU, an all-gather emulates it.

    def ragged_all_to_all(self, rows_ND: Array, slices: RaggedSlices, size: int, zeros_M: Array | None = None) -> Array:
        """Sends runs of rows, and returns the `size` rows of this device's receive buffer.

        The rows to which nothing came are uninitialised, except for those that `zeros_M` lists, which are zero.
        """
        layout = self.layout
        axes = layout.active_axes(EXPERTS)
        rank = layout.index(*EXPERTS)
        groups = None
        if slices.groups is not None:
            groups = slices.groups.tolist()
            rank = jnp.asarray(np.argsort(slices.groups.ravel()) % slices.groups.shape[1])[rank]

        shape = size, rows_ND.shape[1]
        if self.has_ragged_all_to_all:
            out_MD = lax.empty(shape, rows_ND.dtype)
        else:  # NaN in every type of row, so that no test passes if such a row is used.
            out_MD = jnp.full(shape, 255 if rows_ND.dtype == jnp.uint8 else jnp.nan, rows_ND.dtype)
        if zeros_M is not None:
            out_MD = out_MD.at[droppable(zeros_M, size)].set(0, mode="drop", unique_indices=True)
        if self.has_ragged_all_to_all:
            starts, sizes, targets = (table[rank].ravel() for table in (slices.starts, slices.sizes, slices.targets))
            incoming_sizes = slices.sizes[:, rank].ravel()
            return lax.ragged_all_to_all(
                rows_ND, out_MD, starts, sizes, targets, incoming_sizes, axis_name=axes, axis_index_groups=groups
            )

        # The emulation: gather all devices' rows, and find for each output row which of the P incoming runs covers it.
        starts_P, sizes_P, targets_P = (
            table[:, rank].ravel() for table in (slices.starts, slices.sizes, slices.targets)
        )
        senders, _, runs = slices.sizes.shape
        starts_P += jnp.arange(senders).repeat(runs) * len(rows_ND)
        offsets_MP = jnp.arange(size)[:, None] - targets_P
        covers_MP = (offsets_MP >= 0) & (offsets_MP < sizes_P)
        sources_M = jnp.where(covers_MP, starts_P + offsets_MP, -1).max(axis=1)
        gathered_ND = lax.all_gather(rows_ND, axes, axis_index_groups=groups, tiled=True)
        return jnp.where(sources_M[:, None] < 0, out_MD, gathered_ND[sources_M])
