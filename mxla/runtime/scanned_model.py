"""An architecture whose every block runs on every device, and its forward pass."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from mxla.kernels.target import Kernels
from mxla.runtime.blocks import Architecture, Arrays, BlockStack, CacheSpec, Context, Statistics
from mxla.runtime.param_specs import ParamSpec
from mxla.runtime.sharded_model import ShardedModel
from mxla.runtime.stacked_modules import StackedModule
from mxla.sharding.layout import DATA, FSDP, PIPELINE, Layout


@dataclasses.dataclass(frozen=True)
class Segment:
    """Blocks that run in order, `repeats` times over stacked arrays."""

    members: tuple[StackedModule, ...]
    run: Callable[..., Any]  # One repeat. Unrolled layers share it, so it is traced once.

    @property
    def repeats(self) -> int:
        return len(self.members[0].names)

    @property
    def slots(self) -> dict[str, ParamSpec]:
        return {key: slot for member in self.members for key, slot in member.slots.items()}

    def loop[C](
        self, body: Callable[[C, Any], tuple[C, Any]], carry: C, stacks: Any, *, reverse: bool = False
    ) -> tuple[C, Any]:
        return lax.scan(body, carry, stacks, reverse=reverse) if self.repeats > 1 else body(carry, stacks)

    def __call__(
        self, arrays: Arrays, shared: Any, carry: Arrays, ids: Any, context: Context
    ) -> tuple[tuple[Arrays, Array], Statistics]:
        """One repeat on whole arrays. Returns the carry and the loss, then the statistics (in decoding, caches)."""
        result, statistics = self.run([member.pick(arrays) for member in self.members], shared, carry, ids, context)
        return result, {member.label: found for member, found in zip(self.members, statistics, strict=True) if found}


class ScannedModel(ShardedModel):
    """A stack for each place in a stretch of layers. Here `pipeline` only shards the weights further."""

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

        def segments(stretch: Sequence[BlockStack]) -> Iterator[Segment]:
            repeats, templates = len(stretch[0].indices), tuple(self.template(block.build) for block in stretch)
            looped = scan and repeats > 1
            for part in [slice(None)] if looped else [slice(index, index + 1) for index in range(repeats)]:
                members = (StackedModule.of(x.name, x.indices[part], self.template(x.build), layout) for x in stretch)
                yield Segment(tuple(members), self.runner(templates, looped))

        self.segments = [segment for stretch in architecture.scan_groups for segment in segments(stretch)]
        self._always = len(self.segments)
        self.segments += [segment for stretch in architecture.in_training for segment in segments(stretch)]
        self._store(member for segment in self.segments for member in segment.members)

    @property
    def block_names(self) -> list[str]:
        """Of a forward pass, in their order."""
        segments = self.segments[: self._always]
        return [name for x in segments for names in zip(*(m.names for m in x.members), strict=True) for name in names]

    def contexts(self, context: Context) -> list[Context]:
        """For each segment, the context with its blocks' side inputs."""
        prepare = functools.cache(lambda template: template.abstract.prepare(context.inputs, context.layout))
        return [
            dataclasses.replace(context, side=[prepare(member.template) for member in segment.members])
            for segment in self.segments
        ]

    def empty_caches(self, room: CacheSpec, kernels: Kernels) -> Statistics:
        def stacked(member: StackedModule) -> Arrays:
            cache = member.template.abstract.empty_cache(room, self.layout, kernels, self.dtype)
            layers = (len(member.names),) * (len(member.names) > 1)
            return {name: jnp.broadcast_to(x, layers + x.shape) for name, x in cache.items()}

        members = (member for segment in self.segments[: self._always] for member in segment.members)
        return {member.label: cache for member in members if (cache := stacked(member))}

    def forward(
        self,
        arrays: Arrays,
        context: Context,
        caches: Statistics | None = None,
        *,
        part: slice = slice(None),
        carry: Arrays | None = None,
    ) -> tuple[Arrays, Statistics]:
        """The last carry and the statistics (or the new caches), from a device's stored shards. Differentiable.

        Only a `part` of the segments may run, from the `carry` that those before it left.
        """
        arrays = self.cast(arrays)
        shared = {
            name: member.pick(self.gather({key: arrays[key] for key in member.slots}, PIPELINE, DATA, FSDP))
            for name, member in self.shared.items()
        }

        def advance(segment: Segment, context: Context, carry: Arrays, layer: Any) -> tuple[Arrays, Statistics]:
            stored, ids, cache = layer
            context = dataclasses.replace(context, cache=cache)
            (carry, _), statistics = segment(self.gather(stored, PIPELINE, DATA, FSDP), shared, carry, ids, context)
            return carry, statistics

        carry = carry or {}
        statistics: Statistics = {}
        for segment, own in list(zip(self.segments[: self._always], self.contexts(context), strict=False))[part]:
            cache = [(caches or {}).get(member.label) for member in segment.members]
            stacks = {key: arrays[key] for key in segment.slots}, [member.ids for member in segment.members], cache
            carry, found = segment.loop(functools.partial(advance, segment, own), carry, stacks)
            statistics |= found
        return carry, statistics

    def by_layer(self, statistics: Statistics) -> Arrays:
        found: dict[str, list[Array]] = {}
        for segment in self.segments:
            for name in sorted({name for member in segment.members for name in statistics.get(member.label, {})}):
                having = [own[name] for member in segment.members if name in (own := statistics.get(member.label, {}))]
                stack = jnp.stack(having, axis=int(segment.repeats > 1))
                found.setdefault(name, []).append(stack.reshape(-1, *stack.shape[1 + (segment.repeats > 1) :]))
        return {name: jnp.concatenate(parts) for name, parts in found.items()}
