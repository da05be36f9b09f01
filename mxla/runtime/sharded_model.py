"""An architecture's arrays on a mesh: where they lie, their initial values, and how blocks run on them."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mxla.kernels import remat
from mxla.runtime.blocks import Architecture, Arrays, Context, Statistics
from mxla.runtime.fp8_weights import Fp8Weight, moved, unpacked
from mxla.runtime.stacked_modules import AbstractModule, StackedModule
from mxla.sharding.layout import FSDP, Layout, automatic

HOST = "pinned_host"


class ShardedModel:
    """One flat dictionary of arrays, with a `ParamSpec` for each. A subclass decides which blocks share a stack."""

    def __init__(
        self, architecture: Architecture, layout: Layout, mesh: Mesh, dtype: str, recompute: str, offload: Sequence[str]
    ) -> None:
        self.layout, self.mesh, self.dtype = layout, mesh, jnp.dtype(dtype)
        self._recompute, self._offload = recompute, offload
        self.shared = {
            name: StackedModule.of(name, indices, AbstractModule(build), layout)
            for name, build, indices in architecture.shared
        }
        # Blocks of one builder share their template, and so are traced once.
        self.template, self.runner = functools.cache(AbstractModule), functools.cache(self._runner)

    def _store(self, blocks: Iterable[StackedModule]) -> None:
        self.blocks = list(blocks)
        self.members = [*self.shared.values(), *self.blocks]
        self.slots = {key: slot for member in self.members for key, slot in member.slots.items()}
        self.specs = {key: slot.spec for key, slot in self.slots.items()}

    def by_layer(self, statistics: Statistics) -> Arrays:
        """Each statistic, stacked over the blocks that have it in the order in which they run."""
        raise NotImplementedError

    def _runner(self, templates: Sequence[AbstractModule], looped: bool) -> Callable[..., Any]:
        def run_blocks(arrays: list[list[Array]], shared: Any, carry: Arrays, ids: Any, context: Context) -> Any:
            loss, statistics = jnp.float32(0), list[Arrays]()
            for first in range(0, len(templates), 2):  # Each pair is recomputed on its own, however long the period.
                pair = slice(first, first + 2)
                own = dataclasses.replace(context, side=context.side[pair], cache=context.cache and context.cache[pair])
                (carry, term), found = self._pair(templates[pair], looped)(arrays[pair], shared, carry, ids[pair], own)
                loss, statistics = loss + term, statistics + found
            return (carry, loss), statistics

        return jax.jit(run_blocks)

    def _pair(self, templates: Sequence[AbstractModule], looped: bool) -> Callable[..., Any]:
        def run(arrays: list[list[Array]], shared: Any, carry: Arrays, ids: Any, context: Context) -> Any:
            loss, statistics = jnp.float32(0), []
            if "inputs" in self._offload:
                carry = jax.tree.map(remat.name_input, carry)
            caches = context.cache or [None] * len(templates)
            for template, own, block_id, side, cache in zip(templates, arrays, ids, context.side, caches, strict=True):
                block = template.filled(own)
                modules = {name: self.shared[name].template.filled(shared[name]) for name in block.shares}
                key = None if context.key is None else jax.random.fold_in(context.key, block_id)
                with jax.named_scope(type(block).__name__):
                    output = block(carry, dataclasses.replace(context, key=key, side=side, shared=modules, cache=cache))
                carry, loss = output.carry, loss + output.loss
                found = carry if context.captures else output.cache if context.mode == "decode" else output.statistics
                statistics.append(dict(found))
            return (carry, loss), statistics

        if all(template.abstract.recomputable for template in templates):
            # Outside a loop, XLA would merge what is recomputed with the forward pass.
            # Under `none` that is welcome: it keeps the norms' and activations' outputs too.
            apart = not looped and (self._recompute != "none" or bool(self._offload))
            run = jax.checkpoint(run, policy=remat.policy(self._recompute, self._offload), prevent_cse=apart)
        return run

    @property
    def parameters(self) -> int:
        return sum(slot.parameters for slot in self.slots.values() if slot.role)

    def matmul_precision(self) -> AbstractContextManager[None]:
        """In this context float32 means float32: a GPU would otherwise round operands to TF32."""
        return jax.default_matmul_precision("highest" if self.dtype == jnp.float32 else "default")

    def sharding(self, spec: PartitionSpec) -> NamedSharding:
        return NamedSharding(self.mesh, spec)

    def on_host(self, spec: PartitionSpec) -> NamedSharding:
        sharding = NamedSharding(self.mesh, spec, memory_kind=HOST)
        # Devices that are only described have no memories, and JAX then drops the kind.
        return sharding if sharding.memory_kind else NamedSharding(self.mesh.abstract_mesh, spec, memory_kind=HOST)

    def abstract(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {key: slot.stored.update(sharding=self.sharding(slot.spec)) for key, slot in self.slots.items()}

    def trained[T](self, arrays: Mapping[str, T]) -> dict[str, T]:
        """Those of these arrays that the optimizer moves."""
        return {key: array for key, array in arrays.items() if self.slots[key].trained}

    def fp8_meta[T](self, arrays: Mapping[str, T]) -> dict[str, T]:
        return {key: array for key, array in arrays.items() if self.slots[key].fp8_meta}

    def differentiated[T](self, arrays: Mapping[str, T]) -> dict[str, T]:
        return self.trained(arrays) | self.fp8_meta(arrays)

    def initialize(self, seed: int, only: Collection[str] | None = None) -> Arrays:
        """Each device draws only its own shards; their values do not depend on the layout."""
        # On an explicit mesh every device would draw whole weights and then drop most of them.
        mesh = automatic(self.mesh)
        # A CPU would spend longer on optimising the generator than on running it.
        options = {"xla_backend_optimization_level": 1} if mesh.devices.flat[0].platform == "cpu" else {}

        @functools.cache
        def initializer(template: AbstractModule, stacked: bool, specs: tuple[PartitionSpec | None, ...]) -> Any:
            def draw(seed: Array, block_id: Array) -> list[Array]:
                values = template.initial(jax.random.fold_in(jax.random.key(seed), block_id))
                values = [jnp.where(block_id == 0, 0, value).astype(value.dtype) for value in values]  # Padding.
                return [value for value, spec in zip(values, specs, strict=True) if spec is not None]

            shardings = [NamedSharding(mesh, spec) for spec in specs if spec is not None]
            return jax.jit(
                jax.vmap(draw, (None, 0)) if stacked else draw, out_shardings=shardings, compiler_options=options
            )

        arrays: Arrays = {}
        for member in self.members:
            if specs := {key: self.specs[key] for key in member.slots if only is None or key in only}:
                draw = initializer(member.template, len(member.names) > 1, tuple(map(specs.get, member.slots)))
                arrays |= zip(specs, draw(np.uint32(seed), member.ids), strict=True)
        return {key: jax.device_put(array, self.sharding(self.specs[key])) for key, array in arrays.items()}

    def cast(self, arrays: Arrays) -> Arrays:
        kept = {key for key, slot in self.slots.items() if slot.float32 or not slot.role}
        return {key: array if key in kept else array.astype(self.dtype) for key, array in arrays.items()}

    def packed(self, arrays: Arrays) -> dict[str, Any]:
        """Cast for a step that differentiates the whole weights, not these."""
        packs = {key for key, slot in self.slots.items() if slot.packed and slot.trained}
        return {key: Fp8Weight.of(x, self.slots[key]) if key in packs else x for key, x in self.cast(arrays).items()}

    def gather(self, arrays: Arrays, *axes: str) -> Arrays:
        """Takes one layer's arrays. `fsdp` is the last axis, after which they are ready for use."""

        def gathered(key: str, x: Any) -> Array:
            x = moved(x, functools.partial(functools.reduce, self.slots[key].gather, axes))
            return unpacked(x, self.dtype) if FSDP in axes else x

        return {key: gathered(key, array) for key, array in arrays.items()}

    def after_step(self, arrays: Arrays, statistics: Statistics) -> Arrays:
        """The new values of all state without gradients."""

        def update(template: AbstractModule, state: list[Array | None], found: dict[str, Array]) -> list[Array]:
            block = template.filled(state)
            block.after_step(found)
            return jax.tree.leaves(nnx.state(block))

        changed: Arrays = {}
        for member in self.blocks:
            if keys := [key for key, slot in member.slots.items() if not slot.role]:
                apply = functools.partial(update, member.template)
                state = [arrays[key] if key in keys else None for key in member.slots]
                values = (jax.vmap(apply) if len(member.names) > 1 else apply)(state, statistics.get(member.label, {}))
                changed |= zip(keys, values, strict=True)
        return changed

    def restacked(self, arrays: Arrays, other: "ShardedModel") -> Arrays:
        """A copy of the arrays, as another storage of the same architecture holds them."""
        places = {name: (key, row) for key, slot in self.slots.items() for row, name in enumerate(slot.names)}

        def restack(arrays: Arrays) -> Arrays:
            def layer(key: str, row: int) -> Array:
                return arrays[key][row] if self.slots[key].stacked else arrays[key]

            return {
                key: jnp.stack([layer(*places[name]) for name in slot.names]).reshape(slot.stored.shape)
                for key, slot in other.slots.items()
            }

        with jax.set_mesh(self.mesh):
            return jax.jit(jax.sharding.auto_axes(restack, out_sharding=other.specs))(arrays)
