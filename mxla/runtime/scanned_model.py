"""A model without pipeline stages, in which every device runs every block, and its forward pass.

Repeated layers have their weights stacked and run as one `lax.scan`, so that XLA compiles the layer only once.

A *block* is one step of the model, such as attention or an MLP. It maps the *carry*, a dictionary that holds the hidden
states, to the next carry, and may report *statistics*, such as the tokens per expert. A *scan group* is a pattern of
blocks that repeats, typically one layer. It arrives as one `BlockStack` per block: a function that builds the block,
and the `indices` of the layers that have it. A `StackedModule` describes one block of the pattern over all repeats: its
`definition` is the module without values, and its `label`, such as "layers.0-11.mlp", keys its statistics and caches.

Weights are *stored* sharded, and are all-gathered (*whole*) just before their layer runs, as in FSDP. They are passed
in as `arrays`, one flat dictionary with the keys of `param_specs`, from which `module.pick` takes one module's.

A `Layout` has the parallel sizes and their collectives, like Megatron's `parallel_state`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from mxla.config.blocks.spec import CacheSpec
from mxla.kernels.target import Kernels
from mxla.runtime.blocks import Architecture, Arrays, BlockStack, Context, Statistics
from mxla.runtime.overlap import overlapped
from mxla.runtime.param_specs import ParamSpec
from mxla.runtime.sharded_model import BlockRunner, ShardedModel, SharedArrays
from mxla.runtime.stacked_modules import AbstractModule, StackedModule
from mxla.sharding.layout import DATA, FSDP, PIPELINE, Layout


@dataclasses.dataclass(frozen=True)
class Segment:
    """Blocks that run in order, `repeats` times over stacked arrays.

    A scanned group is one segment. An unrolled group has a segment of one repeat for each of its layers.
    """

    modules: tuple[StackedModule, ...]  # One for each block of a repeat.
    run: BlockRunner  # Runs one repeat. Unrolled layers share this function, so it is traced once.

    @property
    def repeats(self) -> int:
        return len(self.modules[0].names)

    @property
    def param_specs(self) -> dict[str, ParamSpec]:
        """The specs of all its arrays, by key."""
        return {key: param for module in self.modules for key, param in module.param_specs.items()}

    @property
    def ids(self) -> list[Any]:
        """Each block's id, which is folded into the random key for its dropout, stacked over the repeats."""
        return [module.ids for module in self.modules]

    def loop[C](
        self, body: Callable[[C, Any], tuple[C, Any]], carry: C, stacks: Any, *, reverse: bool = False
    ) -> tuple[C, Any]:
        """Runs `body(carry, one repeat's slice of stacks)` for each repeat, and returns what `lax.scan` does.

        A single repeat has no stacked dimension, so `body` is just called.
        """
        if self.repeats == 1:
            return body(carry, stacks)
        return lax.scan(body, carry, stacks, reverse=reverse)

    def __call__(
        self, arrays: Arrays, shared: SharedArrays, carry: Arrays, ids: Any, context: Context
    ) -> tuple[tuple[Arrays, Array], Statistics]:
        """Runs one repeat on gathered arrays. Returns the carry and the loss, then the statistics or new caches.

        The loss and the statistics are this device's shares, not yet summed over devices. `shared` has the arrays of
        the modules that several blocks use, such as a tied embedding.
        """
        block_arrays = [module.pick(arrays) for module in self.modules]
        carry_and_loss, by_block = self.run(block_arrays, shared, carry, ids, context)
        labelled = zip(self.modules, by_block, strict=True)
        return carry_and_loss, {module.label: statistics for module, statistics in labelled if statistics}


class ScannedModel(ShardedModel):
    """A model as a list of segments, with a stack of arrays for each block of each segment.

    With `scan=False` every layer is a segment of its own. A `pipeline` axis only shards the stored weights further.

    The base class provides `definition_of` and `runner`, which are cached so that equal blocks are traced once, and
    `_register`, which fills `param_specs`.
    """

    def __init__(
        self,
        architecture: Architecture,
        layout: Layout,
        mesh: Mesh,
        *,
        dtype: str,
        scan: bool = True,
        recompute: str = "none",
        offload: Sequence[str] = (),
    ) -> None:
        super().__init__(architecture, layout, mesh, dtype, recompute, offload)
        self._forward_segments = list(self._make_segments(architecture.scan_groups, scan))
        # `forward` leaves out the segments that only add to the training objective.
        self.segments = [*self._forward_segments, *self._make_segments(architecture.in_training, scan)]
        self._register(module for segment in self.segments for module in segment.modules)

    def _make_segments(self, scan_groups: Sequence[Sequence[BlockStack]], scan: bool) -> Iterator[Segment]:
        """Yields a segment for each group if it is scanned, and one for each of its repeats if not."""
        for group in scan_groups:
            repeats = len(group[0].indices)
            in_loop = scan and repeats > 1
            definitions = tuple(self.definition_of(stack.build) for stack in group)
            parts = [slice(None)] if in_loop else [slice(index, index + 1) for index in range(repeats)]
            for part in parts:
                modules = tuple(
                    StackedModule.of(stack.name, stack.indices[part], definition, self.layout)
                    for stack, definition in zip(group, definitions, strict=True)
                )
                yield Segment(modules, self.runner(definitions, in_loop))

    @property
    def block_names(self) -> list[str]:
        """The names of the blocks of a forward pass, in the order in which they run."""
        names = []
        for segment in self._forward_segments:
            for repeat in range(segment.repeats):
                names += [module.names[repeat] for module in segment.modules]
        return names

    def contexts(self, context: Context) -> list[Context]:
        """Returns a copy of `context` for each segment, with what its blocks' `prepare` computes, such as their masks.

        `context` holds the microbatch. `prepare` runs once per definition, so all layers share its result.
        """

        @functools.cache
        def prepare(definition: AbstractModule) -> Any:
            return definition.abstract.prepare(context.inputs, context.layout)

        return [
            dataclasses.replace(context, prepared=[prepare(module.definition) for module in segment.modules])
            for segment in self.segments
        ]

    def empty_caches(self, cache_spec: CacheSpec, kernels: Kernels, part: slice) -> Statistics:
        """Returns this device's empty caches of these segments, by label, stacked as the blocks' weights are."""
        caches = {}
        for segment in self.segments[part]:
            for module in segment.modules:
                cache = module.definition.abstract.empty_cache(cache_spec, self.layout, kernels, self.dtype)
                if cache:
                    caches[module.label] = {
                        name: jnp.broadcast_to(array, module.stack_shape + array.shape) for name, array in cache.items()
                    }
        return caches

    def forward(
        self,
        arrays: Arrays,
        context: Context,
        caches: Statistics | None = None,
        *,
        part: slice = slice(None),
        carry: Arrays | None = None,
    ) -> tuple[Arrays, Statistics]:
        """Runs the model on a device's stored shards, inside a `shard_map`. JAX can differentiate it.

        Returns the last carry and this device's statistics or, in decoding, the new caches. It casts the weights to the
        compute dtype, skips the blocks that only training runs (multi-token prediction), and drops the blocks' loss
        terms. `part` selects the segments to run, and `carry` is then what the segments before them returned.
        Decoding must give it, and may select those of multi-token prediction too.
        """
        arrays = self.cast(arrays)
        if context.mode in ("predict", "decode"):  # The first may be differentiated, and the second has few tokens.
            context = dataclasses.replace(context, layout=context.layout.without_overlaps)
        shared = {}
        for name, module in self.shared.items():
            shards = {key: arrays[key] for key in module.param_specs}
            shared[name] = module.pick(self.gather(shards, PIPELINE, DATA, FSDP))

        def forward_layer(segment: Segment, context: Context, carry: Arrays, layer: Any) -> tuple[Arrays, Statistics]:
            stored, ids, layer_caches = layer
            whole = self.gather(stored, PIPELINE, DATA, FSDP)
            context = dataclasses.replace(context, cache=layer_caches)
            run = functools.partial(segment, whole, shared, carry, ids, context)
            (carry, _), statistics = (run if context.mode == "train" else overlapped(run, context.layout))()
            return carry, statistics

        carry = carry or {}
        caches = caches or {}
        statistics: Statistics = {}
        # The contexts of the training-only segments come last, and are dropped with them.
        segments = self.segments if context.mode in ("count", "decode") else self._forward_segments
        with_contexts = list(zip(segments, self.contexts(context), strict=False))
        for segment, segment_context in with_contexts[part]:
            stored = {key: arrays[key] for key in segment.param_specs}
            segment_caches = [caches.get(module.label) for module in segment.modules]
            body = functools.partial(forward_layer, segment, segment_context)
            carry, segment_statistics = segment.loop(body, carry, (stored, segment.ids, segment_caches))
            statistics |= segment_statistics
        return carry, statistics

    def by_layer(self, statistics: Statistics) -> Arrays:
        """Returns each statistic stacked over the blocks that report it, in the order in which they run."""
        parts: dict[str, list[Array]] = {}
        for segment in self.segments:
            by_block = [statistics.get(module.label, {}) for module in segment.modules]
            # Stacked as [repeat, block] and then flattened, the values are in the order in which the blocks run.
            block_axis = 1 if segment.repeats > 1 else 0
            for name in sorted({name for reported in by_block for name in reported}):
                stack = jnp.stack([reported[name] for reported in by_block if name in reported], axis=block_axis)
                parts.setdefault(name, []).append(stack.reshape(-1, *stack.shape[block_axis + 1 :]))
        return {name: jnp.concatenate(stacks) for name, stacks in parts.items()}
