"""Separates Flax modules from their arrays, so that the arrays can be stacked over layers and sharded.

The runtime keeps all arrays in one flat dictionary, like a `state_dict`. It puts a module together from one layer's
arrays only to call it, much as `torch.func.functional_call` does. Stacking equal layers lets one `lax.scan` run them.

A *block* is one module of a model, such as a layer's attention or its MLP. A *shared module*, such as a tied embedding,
is used by several blocks. A `ParamSpec` describes one stored array: its shape, dtype, sharding and checkpoint names.
*Statistics* are the sums that a block reports, such as its tokens per expert.

A `Layout` has the parallel sizes and their collectives, like Megatron's `parallel_state`.
"""

import dataclasses
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

import jax
import numpy as np
from flax import nnx
from jax import Array

from mxla.config.training import Role
from mxla.errors import InputError
from mxla.runtime.param_specs import ParamSpec
from mxla.sharding.layout import Layout

# The metadata of a Flax variable that is copied into the `ParamSpec` field of the same name. These say how the array is
# sharded, cast and trained, and `runtime/blocks.py` explains each. `role` has a default, and is read by `_role_of`.
# Metadata under any other name does not reach the `ParamSpec`, and gives no error.
_SPEC_METADATA = ("tensor_dim", "rows", "frozen", "expert", "float32", "fused", "fp8_gather", "fp8_meta", "any_shape")


def _role_of(variable: nnx.Variable, name: str) -> Role | None:
    """Returns a parameter's role for the optimizer, such as "matrix" or "bias", or None for a buffer.

    The default follows from the number of dimensions. An unknown role is refused, since the optimizer would silently
    give that weight neither decay nor Muon.
    """
    if not isinstance(variable, nnx.Param):
        return None
    default = "matrix" if variable.get_value().ndim > 1 else "bias"
    role: Role = variable.get_metadata().get("role", default)
    if role not in get_args(Role):
        raise InputError(f"The parameter {name} has the unknown role {role!r}: use one of {', '.join(get_args(Role))}.")
    return role


class AbstractModule:
    """The definition of a module: its structure and shapes without any values, like a module on the meta device."""

    def __init__(self, build: Callable[[nnx.Rngs], nnx.Module]) -> None:
        self._build = build
        # An instance with shapes in place of arrays. Methods that use no weights can be called on it.
        self.abstract: Any = nnx.eval_shape(lambda: build(nnx.Rngs(0)))
        self._graph, state = nnx.split(self.abstract)
        self._tree = jax.tree.structure(state)
        # By dotted path, such as "qkv.weight". Lists of the module's arrays are in this order.
        self.variables = {".".join(map(str, path)): variable for path, variable in nnx.to_flat_state(state)}

    def initial(self, key: Array) -> list[Array]:
        """Draws the initial value of each variable."""
        return jax.tree.leaves(nnx.state(self._build(nnx.Rngs(key))))

    def filled(self, arrays: Sequence[Any]) -> Any:
        """Returns a callable module that holds these arrays, one for each of `variables`."""
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, arrays))


@dataclasses.dataclass(frozen=True)
class StackedModule:
    """Blocks of one definition whose arrays are stored stacked, or a single block or shared module."""

    label: str  # The prefix of its keys in the flat dictionary, and the key of its statistics and caches.
    names: tuple[str, ...]  # Each block's name in checkpoints. An empty name is padding for a short pipeline stage.
    definition: AbstractModule
    param_specs: dict[str, ParamSpec]  # By key in the flat dictionary, in the order of the definition's variables.

    @classmethod
    def of(cls, name: str, indices: Sequence[int], definition: AbstractModule, layout: Layout) -> "StackedModule":
        """Stacks the blocks `name.format(index)`, under a label such as "layers.0-11.mlp"."""
        span = f"{indices[0]}-{indices[-1]}" if len(indices) > 1 else indices[0]
        return cls.named(name.format(span), tuple(name.format(index) for index in indices), definition, layout)

    @classmethod
    def named(
        cls, label: str, names: tuple[str, ...], definition: AbstractModule, layout: Layout, *, staged: bool = False
    ) -> "StackedModule":
        """Stacks the blocks with these names. If `staged`, the stack is cut into equal parts, one per pipeline rank."""
        param_specs = {}
        for path, variable in definition.variables.items():
            value = variable.get_value()
            metadata = variable.get_metadata()
            param_specs[f"{label}.{path}"] = ParamSpec(
                names=tuple(f"{name}.{path}" if name else "" for name in names),
                shape=value.shape,
                dtype=value.dtype,
                layout=layout,
                role=_role_of(variable, f"{label}.{path}"),
                staged=staged,
                # A block of the vision encoder follows that encoder's own tensor parallelism.
                vision=getattr(definition.abstract, "of_vision", False),
                **{field: metadata[field] for field in _SPEC_METADATA if field in metadata},
            )
        return cls(label, names, definition, param_specs)

    @property
    def stacked(self) -> bool:
        """Whether its arrays, statistics and caches have a leading dimension of layers."""
        return len(self.names) > 1

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The dimensions that stacking puts in front of one block's arrays."""
        return (len(self.names),) if self.stacked else ()

    @property
    def ids(self) -> np.ndarray:
        """Each block's number for its random streams, which is 0 for padding.

        It is a checksum of the block's name, so neither the layout nor scanning changes initial weights or dropout.
        """
        ids = np.array([zlib.crc32(name.encode()) for name in self.names], np.uint32)
        return ids if self.stacked else ids[0]

    def pick[T](self, arrays: Mapping[str, T]) -> list[T]:
        """Takes this module's arrays from a flat dictionary, in the order that `AbstractModule.filled` expects."""
        return [arrays[key] for key in self.param_specs]
