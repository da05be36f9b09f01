"""Blocks apart from their arrays, so that the arrays can be stacked and sharded."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from mxla.runtime.param_specs import ParamSpec
from mxla.sharding.layout import Layout

_OF_SLOTS = ("tensor_dim", "rows", "frozen", "expert", "float32", "fused", "packed", "fp8_meta", "any_shape")


class AbstractModule:
    """A module without its arrays."""

    def __init__(self, build: Callable[[nnx.Rngs], nnx.Module]) -> None:
        self._build = build
        self.abstract: Any = nnx.eval_shape(lambda: build(nnx.Rngs(0)))
        self._graph, state = nnx.split(self.abstract)
        self._tree = jax.tree.structure(state)
        self.variables = {".".join(map(str, path)): variable for path, variable in nnx.to_flat_state(state)}

    def initial(self, key: Array) -> list[Array]:
        return jax.tree.leaves(nnx.state(self._build(nnx.Rngs(key))))

    def filled(self, arrays: Sequence[Any]) -> Any:
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, arrays))


@dataclasses.dataclass(frozen=True)
class StackedModule:
    """Blocks of one kind, or a shared module, with their stored arrays."""

    label: str
    names: tuple[str, ...]
    template: AbstractModule
    slots: dict[str, ParamSpec]

    @classmethod
    def of(cls, name: str, indices: Sequence[int], template: AbstractModule, layout: Layout) -> "StackedModule":
        label = name.format(f"{indices[0]}-{indices[-1]}" if len(indices) > 1 else indices[0])
        return cls.named(label, tuple(name.format(index) for index in indices), template, layout)

    @classmethod
    def named(
        cls, label: str, names: tuple[str, ...], template: AbstractModule, layout: Layout, *, staged: bool = False
    ) -> "StackedModule":
        slots = {}
        for path, variable in template.variables.items():
            value, metadata = variable.get_value(), variable.get_metadata()
            role = metadata.get("role", "matrix" if value.ndim > 1 else "bias")
            slots[f"{label}.{path}"] = ParamSpec(
                tuple(block and f"{block}.{path}" for block in names),
                value.shape,
                value.dtype,
                layout,
                role if isinstance(variable, nnx.Param) else None,
                staged=staged,
                vision=getattr(template.abstract, "of_vision", False),
                **{name: metadata[name] for name in _OF_SLOTS if name in metadata},
            )
        return cls(label, names, template, slots)

    @property
    def ids(self) -> np.ndarray:
        """Random streams follow a block's name, so neither the layout nor scanning moves them."""
        ids = np.array([zlib.crc32(name.encode()) for name in self.names], np.uint32)
        return ids if len(ids) > 1 else ids[0]

    def pick[T](self, arrays: Mapping[str, T]) -> list[T]:
        return [arrays[key] for key in self.slots]
