"""The block protocol: all that the trainer knows of a model.

A model is a sequence of blocks, such as an embedding, attention, an MLP and a head. Each block maps the *carry*, a
dictionary of arrays that holds the hidden states, to the next carry.

Blocks run inside one fully manual `shard_map`. As in Megatron, the code therefore sees one device's shards, and calls
its collectives itself. Every device differentiates its own share of the objective, and gradients and statistics are
then summed over all devices. A term that several devices compute alike must be divided by their number.

Weights are `nnx.Param`s. Optional metadata, which sets the `ParamSpec` field of the same name, says how they are
sharded and trained:

- `role` is the kind of weight, such as "matrix", "bias" or "norm". It decides weight decay and the use of Muon.
- `tensor_dim` is the dimension that tensor parallelism splits. With `expert`, the first dimension counts experts.
- `rows` is the number of real rows of a padded table, and `fused` says where the parts of a fused matrix begin.
- A `frozen` weight is not trained, a `float32` one is never cast, and an `fp8_gather` one is all-gathered in FP8.
- With `any_shape`, a matrix that FSDP cannot shard evenly is replicated instead of refused.

Other variables are state without gradients, like PyTorch's buffers. The exception is the amax history of FP8's delayed
scaling, marked `fp8_meta`, whose update the backward pass returns as its gradient.

A block multiplies each token's loss by `inputs["loss_weights"]`: the normalised loss mask, times float16's loss scale.
*Statistics* are the other values that a block reports, such as the tokens per expert. The train step divides those
whose names end in `_loss`, and the means that users' blocks report, by the loss scale again.

A `Layout` has the parallel sizes and their collectives, like Megatron's `parallel_state`.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import jax
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from mxla.config.blocks.spec import CacheSpec
from mxla.kernels.target import Kernels
from mxla.sharding.layout import Layout

type Arrays = dict[str, Array]
# Keyed by the label of a stack of blocks, such as "layers.0-11.mlp", and then by the statistic's name. Each array is
# stacked over layers as the block's weights are. A block reports this device's share, which the runtime then sums.
type Statistics = dict[str, Arrays]
# "evaluate" computes the loss without gradients, and "accuracy" also counts correct predictions.
# "predict" computes logits for whole sequences, and "decode" does so for new tokens, with the caches.
# "count" is a forward pass as in training, for the statistics of the blocks that set `needs_totals`.
type Mode = Literal["train", "count", "evaluate", "accuracy", "predict", "decode"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """What a block is called with, besides its weights and the carry."""

    inputs: Arrays  # This data-parallel rank's microbatch: whole sequences, batch first.
    key: Array | None  # The random key, which differs by step and block. None turns dropout off.
    mode: Mode = jax.tree.static()
    layout: Layout = jax.tree.static()  # The parallel sizes and their collectives, like Megatron's `parallel_state`.
    kernels: Kernels = jax.tree.static()  # The backend of each operation, such as cuDNN for attention.
    # How many consecutive sequences one auxiliary loss is computed over.
    aux_loss_group: int = jax.tree.static(default=1)
    z_loss: float = jax.tree.static(default=0.0)  # The weight of the LM head's z-loss.
    # Takes the place of the LM head's cross-entropy: `layers/predictions.py` has its signature.
    head_loss: Callable[..., Any] | None = jax.tree.static(default=None)
    reports_routes: bool = jax.tree.static(default=False)  # In decoding: whether an MoE returns its experts' choices.
    tracks_logits: bool = jax.tree.static(default=False)  # Whether attention reports `MAX_LOGIT`.
    # Whether the runtime returns each block's output carry in place of its statistics, to inspect activations.
    captures: bool = jax.tree.static(default=False)
    block_id: Any = None  # The checksum of the block's name.
    prepared: Any = None  # What the block's `prepare` returned.
    shared: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # The modules that `Block.shares` names.
    cache: Any = None  # In decoding: the block's cache, for all sequences.
    totals: Any = None  # In training: the block's statistics from the mode "count", summed over the global batch.


class Output(NamedTuple):
    """What a block returns."""

    carry: Arrays
    loss: Array | float = 0.0  # This device's share of the block's term in the objective.
    statistics: Mapping[str, Array] = {}  # This device's share. The runtime sums them over devices and microbatches.
    cache: Mapping[str, Array] = {}  # In decoding: the cache, with the new tokens added.


class Block(nnx.Module):
    """One step of a model, which maps the carry to a carry of the same shapes. The first block gets an empty one."""

    recomputable: ClassVar[bool] = True  # Whether activation checkpointing may run the block again.
    of_vision: ClassVar[bool] = False  # Whether its weights follow the vision encoder's tensor parallelism.
    shares: tuple[str, ...] = ()  # The modules of `Architecture.shared` that it uses, such as a tied embedding.
    frozen = False  # Whether the whole part of the model that it belongs to is frozen.
    needs_totals = False  # Whether it reads `Context.totals`, which costs each step another forward pass.

    def prepare(self, inputs: Arrays, layout: Layout) -> Any:
        """Computes what all repeats of the block share in a microbatch, such as masks. It may use no weights."""
        return None

    def empty_cache(self, cache_spec: CacheSpec, layout: Layout, kernels: Kernels, dtype: DTypeLike) -> Arrays:
        """Returns this device's empty cache for decoding. It may use no weights."""
        return {}

    def __call__(self, carry: Arrays, context: Context) -> Output:
        """Runs the block's forward pass on this device's shards. The hidden states are `carry["hidden"]`."""
        raise NotImplementedError

    def after_step(self, statistics: Mapping[str, Array]) -> None:
        """Updates the state without gradients, in place. It may use no weights.

        `statistics` are this block's, already summed over the step's microbatches and all devices.
        """


class BlockStack(NamedTuple):
    """Repeats of one module, such as the MLPs of all layers. It is built once per index, each time with new weights.

    `name` is the module's name in checkpoints, with a `{}` for the index if it is part of a numbered layer, as in
    "layers.{}.mlp". Stacks that share one `build` object are traced once.
    """

    name: str
    build: Callable[[nnx.Rngs], nnx.Module]
    indices: Sequence[int] = (0,)


class Architecture(NamedTuple):
    """A model as the runtime sees it: a sequence of scan groups, each of which can compile as one loop.

    The stacks of a group have equally many indices. The group runs the first block of each stack in order, then the
    second of each, and so on. Neighbouring stacks with the same indices make up a layer, which no pipeline cuts.
    """

    scan_groups: Sequence[Sequence[BlockStack]]
    shared: Sequence[BlockStack] = ()  # Modules that several blocks use.
    in_training: Sequence[Sequence[BlockStack]] = ()  # Groups that run only in training, such as the MTP layers.
