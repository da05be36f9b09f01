"""Copies a model's arrays from one layout to another, from device to device.

Two layouts of one model differ in which layers share a stack, in the padding of the vocabulary, in dtypes and in
sharding. They may also use different devices.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mxla.runtime.blocks import Arrays
from mxla.runtime.param_specs import ParamSpec


class Restacker:
    """Turns the stored arrays of the `source` specs into new ones for the `target` specs, which have no stages."""

    def __init__(
        self, source: Mapping[str, ParamSpec], source_mesh: Mesh, target: Mapping[str, ParamSpec], target_mesh: Mesh
    ) -> None:
        self._source, self._source_mesh = source, source_mesh
        self._target, self._target_mesh = target, target_mesh
        self._places = {name: (key, row) for key, param in source.items() for row, name in enumerate(param.names)}
        specs = {
            key: param.spec if target_mesh == source_mesh else self._spec_on_source(param)
            for key, param in target.items()
        }
        self._program = jax.jit(jax.sharding.auto_axes(self._restack, out_sharding=specs))

    def __call__(self, arrays: Arrays) -> Arrays:
        with jax.set_mesh(self._source_mesh):
            arrays = self._program(arrays)
        if self._target_mesh == self._source_mesh:
            return arrays
        # One at a time, so that only one array is held twice.
        return {
            key: jax.device_put(arrays.pop(key), NamedSharding(self._target_mesh, param.spec))
            for key, param in self._target.items()
        }

    def _restack(self, arrays: Arrays) -> Arrays:
        def layer(name: str, target: ParamSpec) -> Array:
            key, row = self._places[name]
            x = arrays[key][row] if self._source[key].stacked else arrays[key]
            if x.shape == target.shape:
                return x
            rows = target.logical_shape[0]
            return jnp.pad(x[:rows], [(0, target.shape[0] - rows)] + [(0, 0)] * (x.ndim - 1))

        return {
            key: jnp.stack([layer(name, param) for name in param.names]).reshape(param.stored.shape).astype(param.dtype)
            for key, param in self._target.items()
        }

    def _spec_on_source(self, target: ParamSpec) -> PartitionSpec:
        """Shards a target's array as its source is, along each dimension that still divides."""
        splits = self._source[self._places[target.names[0]][0]].splits
        by_dim = []
        for dim, size in enumerate(target.shape):
            axes = splits.get(dim, ())
            by_dim.append(axes if axes and size % math.prod(self._source_mesh.shape[x] for x in axes) == 0 else None)
        return PartitionSpec(*[None] * target.stacked, *by_dim)
