"""How the Hopper attention kernels cut their work into tiles, and mask them.

The kernels are FlashAttention-style, and written in Pallas, JAX's counterpart of Triton. They see a batch as one long
sequence of T tokens. The mask is one interval start <= p < stop for each token: the keys that a query sees, or the
queries that see a key. The intervals also keep the batch's sequences apart. T must be a multiple of the streamed tile
and of two held tiles, to which `flash.attention` pads it.

A thread block keeps one tile of tokens in shared memory, the *held* tile. Its main loop loads the tiles that those
tokens' intervals touch, the *streamed* tiles, one in each step. The forward and dq kernels hold queries and stream
keys. The dk and dv kernel holds keys and streams queries. Within a block, a *producer* warpgroup loads the tiles, and
the *consumer* warpgroups multiply them. A `TileRange` has the streamed tiles of one held tile.

Array names end in their dimensions: R and C are the rows (held tokens) and columns (streamed tokens) of a tile of
scores.

Shared parts, from kernels/hopper.py:
    Ring: a TMA pipeline of shared-memory stages (slots), like CUTLASS's PipelineTmaAsync.
    ROWS: the 64 rows of one wgmma, which one consumer warpgroup computes.
    load_rows, by_row: load a vector that has one value for each row of a tile, and broadcast it over the tile.
    Ref: a pointer to global or shared memory.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from mxla.kernels import hopper
from mxla.kernels.attention.mask import Intervals
from mxla.kernels.attention.tiles import TileRange
from mxla.kernels.hopper import ROWS, Ref, Ring


@dataclasses.dataclass(frozen=True)
class Tiling:
    """One attention kernel's tile sizes and pipelining. The field names are keys in the tuned tables."""

    streamed: int  # Tokens in a streamed tile.
    stages: int  # Streamed tiles in shared memory.
    held_stages: int = 1  # 2 loads the next held tile while this one is in use.
    consumers: int = 2  # Warpgroups that multiply. Each takes 64 rows of the held tile.
    # For the dk and dv kernel only: when the matmul for dv starts. dp is the gradient of the softmax weights, and ds
    # that of the scores. `early` starts it before dp is read, and `late` after ds is computed. `rounded` is `late` with
    # the softmax weights rounded at once, and `serial` starts dp's matmul only then. Each of the four needs fewer
    # registers than the one before.
    order: Literal["early", "late", "rounded", "serial"] = "late"
    # The held tiles go out longest first if that shortens the busiest SM's work by this factor. The margin is for the
    # L2 hits that are lost when neighbouring tiles no longer run together.
    sort_gain: float = 1.08

    @property
    def held(self) -> int:
        """The tokens in a held tile."""
        return self.consumers * ROWS

    def held_ring(self, dtype: DTypeLike, *widths: int, readers: int | None = None) -> Ring:
        """Returns a ring whose slots hold a held tile of each width, then its intervals' starts and stops.

        `readers` counts the warpgroups that read it, if they are not just the `consumers` that share out its rows.
        """
        matrices = [((self.held, width), dtype) for width in widths]
        bounds = ((self.held,), jnp.int32)
        return Ring.of(*matrices, bounds, bounds, stages=self.held_stages, consumers=readers or self.consumers)

    def streamed_ring(self, dtype: DTypeLike, *widths: int, vectors: int = 0, readers: int | None = None) -> Ring:
        """Returns a ring whose slots hold a streamed tile of each width, then `vectors` float32 vectors."""
        matrices = [((self.streamed, width), dtype) for width in widths]
        float_vectors = [((self.streamed,), jnp.float32)] * vectors
        return Ring.of(*matrices, *float_vectors, stages=self.stages, consumers=readers or self.consumers)


def masked(tiles: TileRange, x_RC: Array, step: Array, intervals: Sequence[Ref], *, fill: float) -> Array:
    """Replaces by `fill` the entries of this step's tile that lie outside their row's interval.

    `intervals` holds the held rows' starts and stops. A tile that lies within all of them is returned as it is.
    """
    tile = tiles.first + step

    def apply() -> Array:
        rows = Intervals(*map(hopper.load_rows, intervals))
        columns_RC = plgpu.broadcasted_iota(jnp.int32, x_RC.shape, dimension=1, layout=plgpu.Layout.WGMMA)
        # Only a column's low three bits differ between threads. Split off, the rest become
        # immediates; whole, the columns would occupy 32 registers throughout the kernel.
        offset_RC = (columns_RC & 7) + hopper.by_row(tile * x_RC.shape[1] - rows.start, x_RC)
        offset_RC = lax.optimization_barrier(offset_RC) + (columns_RC & ~7)
        width_RC = hopper.by_row((rows.stop - rows.start).astype(jnp.uint32), x_RC)
        # One unsigned comparison checks both ends.
        return jnp.where(offset_RC.astype(jnp.uint32) < width_RC, x_RC, fill)

    return lax.cond((tile < tiles.unmasked_start) | (tile >= tiles.unmasked_stop), apply, lambda: x_RC)
