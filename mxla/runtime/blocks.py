"""The block protocol: all that the trainer knows of a model.

A model is a sequence of blocks. Each runs inside one fully manual `shard_map`, on local shards.
Every device differentiates its own share of the objective; gradients and statistics are then
summed over the devices. A value that several devices compute alike is split between them.

Weights are `nnx.Param`s, with optional metadata: `role` (which decides weight decay),
`tensor_dim` (the dimension split by tensor parallelism), `rows` (how many leading rows are
real, where the rest pad for the layout), `expert` (the first dimension is experts), `fused` (a dimension,
and the places along it where another matrix begins), `frozen`, `float32` (it is never cast) and `packed`
(it travels in FP8). Other variables are state without gradients, but a `fp8_meta` one is differentiated too.

A block weighs its loss by `inputs["loss_weights"]`, which carry float16's loss scale. That scale is taken
out of the statistics whose names end in `_loss`.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import jax
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from mxla.kernels.target import Kernels
from mxla.sharding.layout import Layout

type Arrays = dict[str, Array]
type Statistics = dict[str, Arrays]  # By block; stacked over layers as its weights are.
type Mode = Literal["train", "evaluate", "grade", "predict", "decode"]  # To grade is to count right answers too.


class CacheSpec(NamedTuple):
    """The size of the caches. In decoding, the inputs `slots` and `table` say which parts are each row's."""

    slots: int  # For state of a fixed size.
    pages: int
    page: int  # Tokens in one.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """What a block gets besides its weights and the carry."""

    inputs: Arrays  # The microbatch: whole sequences, batch first.
    key: Array | None  # Differs by step and block; None turns dropout off.
    mode: Mode = jax.tree.static()
    layout: Layout = jax.tree.static()
    kernels: Kernels = jax.tree.static()
    scope: int = jax.tree.static(default=1)  # Consecutive sequences that share their auxiliary terms.
    captures: bool = jax.tree.static(default=False)  # Each block's carry takes the place of its statistics.
    side: Any = None  # What the block's `prepare` returned.
    shared: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # The modules in `shares`.
    cache: Any = None  # In decoding: what the block has kept, of all sequences.


class Output(NamedTuple):
    carry: Arrays
    loss: Array | float = 0.0  # This device's share of the block's term in the objective.
    statistics: Mapping[str, Array] = {}  # Summed over devices and microbatches.
    cache: Mapping[str, Array] = {}  # In decoding: the cache with these positions added.


class Block(nnx.Module):
    """Maps the carry to the next, of the same shape. The first block gets an empty one."""

    recomputable: ClassVar[bool] = True
    of_vision: ClassVar[bool] = False  # Its weights are split as `Layout.of_vision` has it.
    shares: tuple[str, ...] = ()
    frozen = False  # With the whole of its part of the model.

    def prepare(self, inputs: Arrays, layout: Layout) -> Any:
        """Side inputs, computed once a microbatch for all repeats of the block. Uses no weights."""
        return None

    def empty_cache(self, room: CacheSpec, layout: Layout, kernels: Kernels, dtype: DTypeLike) -> Arrays:
        """This device's cache for decoding. Uses no weights."""
        return {}

    def __call__(self, carry: Arrays, context: Context) -> Output:
        raise NotImplementedError

    def after_step(self, statistics: Mapping[str, Array]) -> None:
        """Updates the state without gradients from the whole step's statistics. Uses no weights."""


class BlockStack(NamedTuple):
    """A module, built afresh for each index. `name` has a `{}` for the index, if there are any."""

    name: str
    build: Callable[[nnx.Rngs], nnx.Module]
    indices: Sequence[int] = (0,)


class Architecture(NamedTuple):
    """Each stretch runs its blocks in order, once for each of their indices.

    Neighbours with the same indices make one layer, which no pipeline cuts.
    """

    scan_groups: Sequence[Sequence[BlockStack]]
    shared: Sequence[BlockStack] = ()
    in_training: Sequence[Sequence[BlockStack]] = ()  # Further stretches, which only add to the objective.
