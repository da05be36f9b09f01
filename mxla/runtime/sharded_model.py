"""A model's arrays on a device mesh: their sharding, initial values, casts and gathers, and how blocks run on them.

This is what `ScannedModel` and `PipelinedModel` have in common. It does the work of Megatron's mixed-precision and FSDP
wrappers and of activation checkpointing. The terms are these:

- A *block* is one step of the model, such as attention or an MLP. It maps the *carry*, a dictionary that holds the
  hidden states, to the next carry. It also returns a loss term, and *statistics* such as the tokens per expert.
- A block's *definition* (`AbstractModule`) is its module without values, as on PyTorch's meta device. `filled` makes
  a callable module of it. A *shared* module, such as a tied embedding, is used by the blocks that list it in `shares`.
- A *stack* (`StackedModule`) is the blocks of one definition, whose arrays are stacked along a first axis of layers.
- The *mesh* is the grid of devices, whose named axes are like Megatron's process groups. The `Layout` has their sizes.
- An array is *stored* as the optimizer shards it, and is *whole* once it is gathered over the axes `pipeline`, `data`
  and `fsdp`, which leaves only its model-parallel split.
- A `ParamSpec` (`param`) describes a stored array, and its `spec` is JAX's `PartitionSpec`. Its `role` is the kind of
  weight, such as "matrix", or None for state without gradients, like a PyTorch buffer.
- A block's *id* is a checksum of its name, which seeds its initial weights and its dropout.

A `Context` is what each block is called with: the microbatch, the dropout key, the mode, the parallel layout and the
chosen kernels.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from mxla.kernels import remat
from mxla.kernels.fp8 import scaling
from mxla.runtime.blocks import Architecture, Arrays, Context, Statistics
from mxla.runtime.param_specs import ParamSpec
from mxla.runtime.restacking import Restacker
from mxla.runtime.stacked_modules import AbstractModule, StackedModule
from mxla.sharding.layout import FOLDED, FSDP, PIPELINE, Layout, with_auto_axes

HOST = "pinned_host"  # JAX's name for the memory that arrays are offloaded to.

type SharedArrays = dict[str, list[Array]]  # The whole arrays of each shared module, by its name.
# The carry and the loss, and then each block's statistics: the form that `jax.vjp(has_aux=True)` takes. The loss and
# the statistics are this device's shares, not yet summed over devices.
type BlockResults = tuple[tuple[Arrays, Array], list[Arrays]]
# Runs some blocks in order, as `runner(arrays, shared, carry, ids, context)`. The whole `arrays`, the `ids` of the
# random streams, and the context's prepared inputs and caches are lists with an entry for each block.
type BlockRunner = Callable[[list[list[Array]], SharedArrays, Arrays, Any, Context], BlockResults]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fp8Weight:
    """A weight that is held and gathered in FP8, like Megatron's `--fp8-param-gather`, and widened for each use.

    It is one layer's weight or a stack of them, with a scale for each layer, and is indexed by layer like an array.
    """

    bits: Array  # E4M3 values as uint8, which no backend widens for a collective.
    scale: Array

    @classmethod
    def quantize(cls, shard: Array, param: ParamSpec) -> Self:
        """Quantizes a device's stored shard. All shards of a layer get the scale of its largest value."""
        layer_dims = tuple(range(1 if param.stacked else 0, shard.ndim))
        exponents = scaling.exponent(shard, layer_dims)
        # `FOLDED` is all devices of a pipeline stage. Of a `staged` stack, other pipeline ranks hold other layers.
        axes = param.layout.active_axes(FOLDED if param.staged else (*FOLDED, PIPELINE))
        if axes:
            exponents = lax.pmax(exponents, axes)
        scale = scaling.scale_for(exponents, scaling.E4M3)
        values = scaling.cast(shard, jnp.expand_dims(scale, layer_dims), scaling.E4M3)
        return cls(lax.bitcast_convert_type(values, jnp.uint8), scale)

    def dequantize(self, dtype: DTypeLike) -> Array:
        """Widens one layer's weight. That is exact, since the scale is a power of two."""
        values = lax.bitcast_convert_type(self.bits, scaling.E4M3)
        return (values.astype(jnp.float32) * self.scale).astype(dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.bits.shape

    def __len__(self) -> int:
        return len(self.bits)

    def __getitem__(self, row: Any) -> Self:
        return type(self)(self.bits[row], self.scale[row])


class Totals(NamedTuple):
    """The counted statistics of all blocks that set `needs_totals`, which must report the same ones."""

    ids: Array
    statistics: Arrays  # Each has a row for each id.

    def of(self, block_id: Array) -> Arrays:
        """Returns one block's."""
        row = jnp.argmax(self.ids == block_id)
        return {name: values[row] for name, values in self.statistics.items()}


def gather_weight(param: ParamSpec, weight: Any, axes: Sequence[str]) -> Any:
    """All-gathers one layer's array or `Fp8Weight` over each of these axes in turn."""
    if isinstance(weight, Fp8Weight):
        return Fp8Weight(gather_weight(param, weight.bits, axes), weight.scale)
    for axis in axes:
        weight = param.gather(weight, axis)
    return weight


def run_blocks(
    checkpointed: Callable[[slice], BlockRunner],
    arrays: list[list[Array]],
    shared: SharedArrays,
    carry: Arrays,
    ids: Any,
    context: Context,
) -> BlockResults:
    """Runs blocks in order, two at a time. `checkpointed` gives the runner for a slice of them.

    Each pair, typically attention and an MLP, is recomputed on its own, however many blocks there are.
    Do not rename this function: `SplitBackward` looks for its name in traced programs.
    """
    loss = jnp.float32(0)
    statistics: list[Arrays] = []
    for first in range(0, len(arrays), 2):
        pair = slice(first, first + 2)
        caches = context.cache[pair] if context.cache else None
        pair_context = dataclasses.replace(context, prepared=context.prepared[pair], cache=caches)
        (carry, pair_loss), pair_statistics = checkpointed(pair)(arrays[pair], shared, carry, ids[pair], pair_context)
        loss = loss + pair_loss
        statistics += pair_statistics
    return (carry, loss), statistics


class ShardedModel:
    """Describes a model as one flat dictionary of sharded arrays, with a `ParamSpec` for each key.

    It holds no values: its methods take and return the dictionary. A subclass decides which blocks share a stack, and
    passes the stacks to `_register`.
    """

    def __init__(
        self, architecture: Architecture, layout: Layout, mesh: Mesh, dtype: str, recompute: str, offload: Sequence[str]
    ) -> None:
        """Sets up the shared modules.

        `recompute` is the setting `train.recompute`, and `offload` names the kinds of saved activation that go to the
        host.
        """
        self.layout = layout
        self.mesh = mesh
        self.dtype = jnp.dtype(dtype)  # The compute dtype.
        self._recompute = recompute
        self._offload = offload
        self.shared = {
            name: StackedModule.of(name, indices, AbstractModule(build), layout)
            for name, build, indices in architecture.shared
        }
        # Blocks with the same builder get the same definition and the same runner, so JAX traces them once.
        self.definition_of = functools.cache(AbstractModule)
        self.runner = functools.cache(self._make_runner)

    def _register(self, blocks: Iterable[StackedModule]) -> None:
        """Completes the model with its stacks of blocks, and lists all their arrays in `param_specs` and `specs`."""
        self.blocks = list(blocks)  # Each entry is a whole stack, and not one block.
        self._modules = [*self.shared.values(), *self.blocks]
        self.param_specs = {key: param for module in self._modules for key, param in module.param_specs.items()}
        self.specs = {key: param.spec for key, param in self.param_specs.items()}

    def by_layer(self, statistics: Statistics) -> Arrays:
        """Returns each statistic stacked over the blocks that report it, in the order in which they run."""
        raise NotImplementedError

    @property
    def needs_totals(self) -> bool:
        """Whether a train step must first run all microbatches in the mode "count"."""
        return any(module.definition.abstract.needs_totals for module in self.blocks)

    def totals(self, statistics: Statistics) -> Totals:
        """Arranges the summed statistics of that pass as the `totals` that the blocks' runner takes in its context."""
        counted = [
            jax.tree.map(lambda x: x if module.stacked else x[None], (module.ids, statistics[module.label]))  # noqa: B023
            for module in self.blocks
            if module.definition.abstract.needs_totals
        ]
        return Totals(*jax.tree.map(lambda *rows: jnp.concatenate(rows), *counted))

    def _make_runner(self, definitions: Sequence[AbstractModule], in_loop: bool) -> BlockRunner:
        """Returns the jitted function that runs these blocks. `in_loop` says whether a scan will call it."""

        def checkpointed(pair: slice) -> BlockRunner:
            return self._checkpointed_runner(definitions[pair], in_loop)

        return jax.jit(functools.partial(run_blocks, checkpointed))

    def _checkpointed_runner(self, definitions: Sequence[AbstractModule], in_loop: bool) -> BlockRunner:
        """Returns a function that runs these blocks as one unit of activation checkpointing and offloading.

        If any of them is not `recomputable`, such as the LM head, none of them is recomputed or offloaded.
        """

        def run(
            arrays: list[list[Array]], shared: SharedArrays, carry: Arrays, ids: Any, context: Context
        ) -> BlockResults:
            loss = jnp.float32(0)
            statistics = []
            if "inputs" in self._offload:
                carry = jax.tree.map(remat.save_layer_input, carry)
            caches = context.cache or [None] * len(definitions)
            blocks = zip(definitions, arrays, ids, context.prepared, caches, strict=True)
            for definition, block_arrays, block_id, prepared, cache in blocks:
                block = definition.filled(block_arrays)
                modules = {name: self.shared[name].definition.filled(shared[name]) for name in block.shares}
                key = None if context.key is None else jax.random.fold_in(context.key, block_id)
                totals = context.totals.of(block_id) if context.totals and block.needs_totals else None
                block_context = dataclasses.replace(
                    context, key=key, block_id=block_id, prepared=prepared, shared=modules, cache=cache, totals=totals
                )
                with jax.named_scope(type(block).__name__):
                    output = block(carry, block_context)
                carry = output.carry
                loss = loss + output.loss
                # In place of statistics, a block's entry holds its output if that is captured, or its new cache.
                if context.captures:
                    statistics.append(dict(carry))
                elif context.mode == "decode":
                    statistics.append(dict(output.cache))
                else:
                    statistics.append(dict(output.statistics))
            return (carry, loss), statistics

        if not all(definition.abstract.recomputable for definition in definitions):
            return run
        # Outside a loop, XLA would merge what is recomputed with the forward pass, unless `prevent_cse` stops it.
        # With recompute="none" that is welcome: it keeps the outputs of the norms and activation functions too.
        saves_memory = self._recompute != "none" or bool(self._offload)
        policy = remat.policy(self._recompute, self._offload)
        return jax.checkpoint(run, policy=policy, prevent_cse=saves_memory and not in_loop)

    @property
    def parameters(self) -> int:
        """The number of parameters of the whole model, frozen ones included and padding left out."""
        return sum(param.parameters for param in self.param_specs.values() if param.role)

    def matmul_precision(self) -> AbstractContextManager[None]:
        """Returns a context in which a float32 model computes in float32. A GPU would otherwise round to TF32."""
        return jax.default_matmul_precision("highest" if self.dtype == jnp.float32 else "default")

    def sharding(self, spec: PartitionSpec) -> NamedSharding:
        """Returns the sharding with this spec on the model's mesh."""
        return NamedSharding(self.mesh, spec)

    def on_host(self, spec: PartitionSpec) -> NamedSharding:
        """Returns the sharding with this spec in the hosts' pinned memory, for offloading."""
        sharding = NamedSharding(self.mesh, spec, memory_kind=HOST)
        if sharding.memory_kind:
            return sharding
        # Devices that are only described, to compile without a GPU, have no memories, and JAX then drops the kind.
        return NamedSharding(self.mesh.abstract_mesh, spec, memory_kind=HOST)

    def abstract(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the global shape, the dtype and the sharding of every stored array."""
        return {key: param.stored.update(sharding=self.sharding(param.spec)) for key, param in self.param_specs.items()}

    def trained[T](self, arrays: Mapping[str, T]) -> dict[str, T]:
        """Selects the entries that the optimizer updates."""
        return {key: array for key, array in arrays.items() if self.param_specs[key].trained}

    def fp8_meta[T](self, arrays: Mapping[str, T]) -> dict[str, T]:
        """Selects the entries that are state of FP8's delayed scaling."""
        return {key: array for key, array in arrays.items() if self.param_specs[key].fp8_meta}

    def differentiated[T](self, arrays: Mapping[str, T]) -> dict[str, T]:
        """Selects the entries that get a gradient: trained weights, and FP8 amax histories, whose update it is."""
        return self.trained(arrays) | self.fp8_meta(arrays)

    def initialize(self, seed: int, only: Collection[str] | None = None) -> Arrays:
        """Draws the initial stored arrays, or `only` those with these keys.

        They are global arrays, of which each device draws only its own shards. The values do not depend on the layout.
        """
        # On an explicit mesh every device would draw whole weights and then drop most of them.
        mesh = with_auto_axes(self.mesh)
        # A CPU would spend longer on optimising the generator than on running it.
        options = {"xla_backend_optimization_level": 1} if mesh.devices.flat[0].platform == "cpu" else {}

        @functools.cache
        def initializer(definition: AbstractModule, stacked: bool, specs: tuple[PartitionSpec | None, ...]) -> Any:
            """Returns a jitted function that draws the variables whose spec is not None."""

            def draw(seed: Array, block_id: Array) -> list[Array]:
                values = definition.initial(jax.random.fold_in(jax.random.key(seed), block_id))
                # A block that only pads a pipeline stage has the id 0, and is all zeros.
                values = [jnp.where(block_id == 0, 0, value).astype(value.dtype) for value in values]
                return [value for value, spec in zip(values, specs, strict=True) if spec is not None]

            shardings = [NamedSharding(mesh, spec) for spec in specs if spec is not None]
            draw_all = jax.vmap(draw, (None, 0)) if stacked else draw
            return jax.jit(draw_all, out_shardings=shardings, compiler_options=options)

        arrays: Arrays = {}
        for module in self._modules:
            wanted = {key: self.specs[key] for key in module.param_specs if only is None or key in only}
            if wanted:
                draw = initializer(
                    module.definition, module.stacked, tuple(wanted.get(key) for key in module.param_specs)
                )
                arrays |= zip(wanted, draw(np.uint32(seed), module.ids), strict=True)
        return {key: jax.device_put(array, self.sharding(self.specs[key])) for key, array in arrays.items()}

    def cast(self, arrays: Arrays) -> Arrays:
        """Casts the weights to the compute dtype. Those marked `float32` and state without gradients keep theirs."""
        kept = {key for key, param in self.param_specs.items() if param.float32 or not param.role}
        return {key: array if key in kept else array.astype(self.dtype) for key, array in arrays.items()}

    def cast_and_quantize(self, arrays: Arrays) -> dict[str, Any]:
        """Casts the stored shards as `cast` does, and turns trained weights marked `fp8_gather` into `Fp8Weight`s.

        No gradient passes through the quantization, so the caller must differentiate by the gathered weights.
        """
        weights: dict[str, Any] = {}
        for key, array in self.cast(arrays).items():
            param = self.param_specs[key]
            weights[key] = Fp8Weight.quantize(array, param) if param.fp8_gather and param.trained else array
        return weights

    def gather(self, arrays: Arrays, *axes: str) -> Arrays:
        """All-gathers one layer's arrays over these axes, which the caller must give in the order pipeline, data, fsdp.

        The gather over `fsdp` makes them whole and ready for use, so it also widens the FP8 weights.
        """
        gathered = {}
        for key, array in arrays.items():
            weight = gather_weight(self.param_specs[key], array, axes)
            if FSDP in axes and isinstance(weight, Fp8Weight):
                weight = weight.dequantize(self.dtype)
            gathered[key] = weight
        return gathered

    def after_step(self, arrays: Arrays, statistics: Statistics) -> Arrays:
        """Calls each block's `after_step`, and returns the new values of the blocks' state without gradients.

        It runs outside `shard_map`, on global arrays and on the step's `statistics` summed over microbatches and
        devices. An MoE block, for example, moves its router's expert bias by them.
        """

        def update(definition: AbstractModule, state: list[Array | None], statistics: Arrays) -> list[Array]:
            block = definition.filled(state)
            block.after_step(statistics)
            return jax.tree.leaves(nnx.state(block))  # The weights are None, and so are no leaves.

        updated: Arrays = {}
        for module in self.blocks:
            state_keys = [key for key, param in module.param_specs.items() if not param.role]
            if not state_keys:
                continue
            update_module: Callable[..., list[Array]] = functools.partial(update, module.definition)
            if module.stacked:
                update_module = jax.vmap(update_module)
            state = [arrays[key] if key in state_keys else None for key in module.param_specs]
            updated |= zip(state_keys, update_module(state, statistics.get(module.label, {})), strict=True)
        return updated

    def restacked(self, arrays: Arrays, other: "ShardedModel") -> Arrays:
        """Returns a copy of the global arrays for `other`, the same architecture on any mesh, without stages."""
        return self.restacker(other)(arrays)

    def restacker(self, other: "ShardedModel") -> Callable[[Arrays], Arrays]:
        """Returns `restacked` as a function of the arrays, which compiles only in its first call."""
        return Restacker(self.param_specs, self.mesh, other.param_specs, other.mesh)


def device_bytes(arrays: Any) -> int:
    """Returns the bytes that a tree of sharded arrays, or of their descriptions, takes of one device's memory."""
    on_device = [leaf for leaf in jax.tree.leaves(arrays) if leaf.sharding.memory_kind != HOST]
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in on_device)
