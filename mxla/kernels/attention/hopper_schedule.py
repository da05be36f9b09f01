"""The persistent tile scheduler of the Hopper attention kernels, which deals tiles to the SMs by their real work.

A kernel launches at most one thread block for each SM. A block works through a list of *items*. An item is one head's
*held* tile, the tokens that stay in shared memory. Its work is a *step* for each *streamed* tile, which are the tiles
of the other side of attention that its mask touches. With packed documents, some items have many times the steps of
others. So XLA makes the lists from the mask, before the kernel runs.

There are two ways to deal the items:

- *In pairs*: a head's n-th tile from the end of the sequence, and its n-th from the start. Under a plain causal mask
  all pairs cost the same, and neighbouring blocks stream the same tiles, which they share in L2.
- *Longest first*, back and forth over the blocks. That balances any mask, but shares less in L2.

Array names end in their dimensions: T tokens, N held tiles, M blocks, and I the items of one block.

`Intervals` is the mask, as each held token's range of positions on the other side. A `Tiling` has the tile sizes, and a
`TileRange` the streamed tiles of one held tile. A `Ring` is a TMA pipeline of shared-memory stages, a `Ref` is a
pointer in a kernel, and a `Chip` has the GPU's number of SMs.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from mxla.kernels import hopper
from mxla.kernels.attention.hopper_tiles import Tiling
from mxla.kernels.attention.mask import Intervals
from mxla.kernels.attention.tiles import TileRange, by_falling_steps
from mxla.kernels.hopper import Chip, Ref, Ring, Turns

# Takes (head, held tile, its streamed tiles, tiles done, steps done), and returns the number of steps that it took.
type TileWork = Callable[[Array, Array, TileRange, Array, Array], Array]

_ITEM_STEPS = 0.5  # What an item's prologue and epilogue cost, in steps.


class Deal(NamedTuple):
    """Each block's items, in the order in which it runs them."""

    head_MI: Array
    tile_MI: Array
    is_item_MI: Array  # False where a list is padded, which is at its end.

    def loads(self, steps_N: Array) -> Array:
        """Returns each block's work in steps, given those of each held tile."""
        return jnp.where(self.is_item_MI, steps_N[self.tile_MI] + _ITEM_STEPS, 0).sum(axis=1)


class WorkTable(NamedTuple):
    """The mask and the blocks' items, as a kernel reads them."""

    start_T: Ref
    stop_T: Ref
    # An item's head, its held tile and the fields of its `TileRange`. In one row, no load waits for another's result.
    items_MI6: Ref
    count_M: Ref  # The number of each block's items.

    def intervals(self, rows: pl.Slice) -> tuple[Ref, Ref]:
        """Returns the starts and the stops of these held tokens' intervals."""
        return self.start_T.at[rows], self.stop_T.at[rows]

    def reload(self, tiles_done: Array, steps: Array) -> tuple[Array, Array]:
        """Loads an item's head and held tile again after its `steps`, so that no register holds them meanwhile."""
        index = hopper.unhoisted(tiles_done, steps)
        block = lax.axis_index("block")
        return self.items_MI6[block, index, 0], self.items_MI6[block, index, 1]

    def run(self, work: TileWork) -> None:
        """Calls `work` on each of this block's items. Its "steps done" is the sum of what it has returned so far."""
        block = lax.axis_index("block")

        def body(tiles_done: Array, steps_done: Array) -> Array:
            head, tile, *fields = (self.items_MI6[block, tiles_done, field] for field in range(6))
            return steps_done + work(head, tile, TileRange(*fields), tiles_done, steps_done)

        lax.fori_loop(0, self.count_M[block], body, jnp.int32(0))

    def run_specialized(
        self,
        consumers: int,
        rings: Sequence[Ring],
        load: TileWork,
        compute: Callable[..., Array],
        turns: Turns | None = None,
    ) -> None:
        """Runs this block's items with `load` in the producer warpgroup, and with `compute` in each consumer.

        `compute` gets the consumer's number as its first argument, and may take `turns`.
        """

        def consume(warpgroup: Array) -> None:
            work = functools.partial(self.run, functools.partial(compute, warpgroup))
            if turns is None:
                work()
            else:
                turns.around(warpgroup, work)

        hopper.specialize(consumers, rings, lambda: self.run(load), consume)


@dataclasses.dataclass(frozen=True)
class TileSchedule:
    """Deals the held tiles of all heads to the thread blocks."""

    heads: int
    tiles: int  # Held tiles in the sequence: an even number.
    chip: Chip

    @property
    def pairs(self) -> int:
        return self.heads * self.tiles // 2

    @property
    def blocks(self) -> int:
        return min(self.pairs, self.chip.multiprocessors)

    @property
    def rounds(self) -> int:
        """The most pairs that a block gets."""
        return -(-self.pairs // self.blocks)

    @property
    def occupancy(self) -> float:
        """The fraction of the SMs' time that has work, if all pairs cost the same."""
        return self.pairs / (self.rounds * self.chip.multiprocessors)

    def table(self, intervals: Intervals, tiling: Tiling) -> WorkTable:
        """Returns the kernel's table for this mask."""
        ranges = TileRange.of(intervals, tiling.held, tiling.streamed)
        head_MI, tile_MI, is_item_MI = self.deal(ranges.steps, tiling.sort_gain)
        items_MI6 = jnp.stack([head_MI, tile_MI, *(field_N[tile_MI] for field_N in ranges)], axis=2)
        return WorkTable(intervals.start, intervals.stop, items_MI6, is_item_MI.sum(axis=1, dtype=jnp.int32))

    def deal(self, steps_N: Array, sort_gain: float) -> Deal:
        """Deals in pairs, or longest first if the busiest block would have `sort_gain` times as much work in pairs."""
        in_pairs = self._in_pairs()
        longest_first = self._longest_first(steps_N)
        sorting_pays = in_pairs.loads(steps_N).max() > sort_gain * longest_first.loads(steps_N).max()
        return jax.tree.map(functools.partial(jnp.where, sorting_pays), longest_first, in_pairs)

    def _places(self) -> Sequence[Array]:
        """Returns the block and the index in its list, for each entry [M, I] of a deal."""
        return jnp.meshgrid(*(jnp.arange(n, dtype=jnp.int32) for n in (self.blocks, 2 * self.rounds)), indexing="ij")

    def _in_pairs(self) -> Deal:
        block_MI, index_MI = self._places()
        pair_MI = block_MI + index_MI // 2 * self.blocks
        head_MI, early_MI = jnp.divmod(pair_MI, self.tiles // 2)
        tile_MI = jnp.where(index_MI % 2 == 0, self.tiles - 1 - early_MI, early_MI)
        return Deal(head_MI, tile_MI, pair_MI < self.pairs)

    def _longest_first(self, steps_N: Array) -> Deal:
        block_MI, index_MI = self._places()
        item_MI = index_MI * self.blocks + jnp.where(index_MI % 2 == 0, block_MI, self.blocks - 1 - block_MI)
        # A tile's heads go out together, since those of one key/value head stream the same keys.
        rank_MI, head_MI = jnp.divmod(item_MI, self.heads)
        tile_MI = by_falling_steps(steps_N).take(rank_MI, mode="clip")
        return Deal(head_MI, tile_MI, rank_MI < self.tiles)
