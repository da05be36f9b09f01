"""Converts between sharded device arrays and the logical arrays that a checkpoint stores.

On the devices, the layers of a scan are stacked into one array, and the vocabulary and the pipeline stages are padded.
A logical array is one layer's weight without padding, so it is the same under every parallel layout. A box is a tuple
of slices, one for each axis.

Saving calls `to_logical`, and loading calls `from_logical` or `assemble`. They do the job of `sharded_state_dict` in
Megatron's distributed checkpoints. `param_specs` has a `ParamSpec` for each key of the model's dictionary of device
arrays, which gives the names of that array's layers and their shape without padding.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from mxla.checkpoint.pieces import Box, lengths, piece_name, whole, within
from mxla.errors import InputError
from mxla.runtime.param_specs import ParamSpec


def param_spec_of(path: Any, leaf: Any, param_specs: Mapping[str, ParamSpec]) -> ParamSpec | None:
    """Returns the spec of the parameter that the leaf at this pytree `path` belongs to, or None if there is none.

    A leaf belongs to a parameter if it has its dictionary key and shape, as a weight and its Adam moments do.
    """
    spec = param_specs.get(getattr(path[-1], "key", "")) if path else None
    return spec if spec and spec.stored.shape == leaf.shape else None


def _is_random_key(array: Any) -> bool:
    """Whether the array holds JAX random keys, which are stored as their raw integers."""
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


class Leaf(NamedTuple):
    """A sharded array, or its abstract value, with the logical arrays that it holds."""

    array: Any
    names: Sequence[str]  # The logical name of each layer. An empty name marks a layer that is only padding.
    logical_shape: tuple[int, ...]  # One layer's shape, without padding.
    stacked: bool  # Whether the first axis runs over layers.

    def locate(self, index: Box) -> tuple[range, Box]:
        """Returns the layers that the shard at `index` holds, and its box within each of them."""
        box = tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, self.array.shape, strict=True))
        if self.stacked:
            return range(box[0].start, box[0].stop), box[1:]
        return range(1), box

    def unpadded(self, box: Box) -> Box:
        """Clips a box within one layer to the logical shape."""
        return tuple(
            slice(min(part.start, size), min(part.stop, size))
            for part, size in zip(box, self.logical_shape, strict=True)
        )


def _leaves(tree: Any, param_specs: Mapping[str, ParamSpec]) -> Iterator[Leaf]:
    """Yields each array of the tree with its logical names, under which checkpoints store it.

    A name is the array's path in the tree, joined by dots. For a parameter or its moment, each layer's name takes the
    place of the path's last part. So renaming a field of the optimizer's state makes old checkpoints unreadable.
    """
    for path, array in jax.tree.leaves_with_path(tree):
        parts = [jax.tree_util.keystr((key,), simple=True) for key in path]
        if spec := param_spec_of(path, array, param_specs):
            names = [".".join([*parts[:-1], name]) if name else "" for name in spec.names]
            yield Leaf(array, names, spec.logical_shape, spec.stacked)
        else:
            yield Leaf(array, [".".join(parts) or "state"], array.shape, stacked=False)


def to_logical(
    tree: Any, param_specs: Mapping[str, ParamSpec], buffers: dict[Any, np.ndarray] | None = None
) -> dict[str, np.ndarray]:
    """Copies a tree of sharded arrays to the host as logical arrays, by name.

    With several processes, each gets only the pieces that its devices hold, under names such as `name@0:32,64:128`.
    The copies stay valid after the device arrays are donated, which lets the next step overwrite them. `buffers` is
    host memory to reuse from call to call: the results are then read-only, and valid only until the next call with the
    same `buffers`.
    """

    def to_host(data: Array, buffer_key: tuple[Any, ...]) -> np.ndarray:
        if buffers is None:
            return np.array(data)
        host = np.asarray(data)
        if host.flags.owndata:
            return host
        # This is a view of a CPU device's memory. Fresh pages would take several times as long to fill as a buffer.
        buffer = buffers.setdefault((*buffer_key, host.shape, host.dtype), np.empty_like(host))
        np.copyto(buffer, host)
        return buffer

    def pieces_of(leaf_index: int, leaf: Leaf) -> dict[str, np.ndarray]:
        """Returns this process's pieces of the leaf's logical arrays. Only the first replica of a shard is taken."""
        array = leaf.array
        if array.is_fully_addressable:
            shards = [(whole(array.shape), array)]
        else:
            shards = [(shard.index, shard.data) for shard in array.addressable_shards if shard.replica_id == 0]
        pieces = {}
        for index, data in shards:
            rows, box = leaf.locate(index)
            unpadded = leaf.unpadded(box)
            layers = to_host(data, (leaf_index, rows, box)).reshape(len(rows), *lengths(box))
            for row, layer in zip(rows, layers, strict=True):
                if leaf.names[row] and all(lengths(unpadded)):
                    name = piece_name(leaf.names[row], unpadded, leaf.logical_shape)
                    pieces[name] = np.asarray(layer[whole(lengths(unpadded))])
        return pieces

    plain = jax.tree.map(lambda array: jax.random.key_data(array) if _is_random_key(array) else array, tree)
    logical: dict[str, np.ndarray] = {}
    with ThreadPoolExecutor() as pool:
        for pieces in pool.map(pieces_of, itertools.count(), _leaves(plain, param_specs)):
            logical |= pieces
    return logical


def _bounding_box(boxes: Sequence[Box]) -> Box:
    """Returns the smallest box that contains all of these."""
    axes = zip(*boxes, strict=True)
    return tuple(slice(min(part.start for part in axis), max(part.stop for part in axis)) for axis in axes)


def assemble(leaf: Leaf, read: Callable[[str, Box], np.ndarray], readers: int = 1) -> Array:
    """Builds the sharded array that `leaf` describes, with `read(name, box)` giving parts of logical arrays.

    Only what this process's devices hold is read, and padding is filled with zeros. At any time the host holds one
    layer for each of the `readers` threads and each pipeline rank.
    """
    like = leaf.array
    on_device = like.sharding.with_memory_kind("device")  # An offloaded array moves to host memory only at the end.
    if leaf.stacked:
        layers_per_rank = like.sharding.shard_shape(like.shape)[0]
        shape = (len(leaf.names) // layers_per_rank, *like.shape[1:])  # One layer of each pipeline rank.
    else:
        layers_per_rank = 1
        shape = like.shape

    def load_layers(position: int) -> Array:
        """Loads the layer at this position of each pipeline rank's stack. A "row" below is an index along the layers.

        Each layer is read once, as the box that bounds all local devices' shards, and is then cut into those shards.
        """
        names = leaf.names[position::layers_per_rank]
        thin_leaf = Leaf(like.update(shape=shape), names, leaf.logical_shape, leaf.stacked)
        located = set(map(thin_leaf.locate, like.sharding.addressable_devices_indices_map(shape).values()))
        shards: dict[tuple[range, Box], np.ndarray] = {}
        for rank_rows in {rows for rows, _ in located}:
            boxes = [box for rows, box in located if rows == rank_rows]
            bounds = _bounding_box(boxes)
            layer: Any = np.zeros(lengths(bounds), like.dtype)
            if name := thin_leaf.names[rank_rows.start]:
                unpadded = leaf.unpadded(bounds)
                layer[whole(lengths(unpadded))] = read(name, unpadded)
            for box in boxes:
                shards[rank_rows, box] = layer[(*within(box, bounds), ...)]

        def shard_at(index: Box | None) -> np.ndarray:
            shard = shards[thin_leaf.locate(index or ())]
            return shard[None] if leaf.stacked else shard[()]

        return jax.make_array_from_callback(shape, on_device, shard_at).block_until_ready()

    with ThreadPoolExecutor(readers) as pool:
        by_position = list(pool.map(load_layers, range(layers_per_rank)))
    stack = _stacker(on_device)(*by_position) if layers_per_rank > 1 else by_position[0]
    return jax.device_put(stack, like.sharding).block_until_ready()


@functools.cache
def _stacker(sharding: NamedSharding) -> Callable[..., Array]:
    """Returns a function that concatenates layers on each device, without any communication."""
    specs: Any = {"mesh": sharding.mesh, "in_specs": sharding.spec, "out_specs": sharding.spec}
    return jax.jit(jax.shard_map(lambda *layers: jnp.concatenate(layers), **specs))


def from_logical(arrays: Mapping[str, Any], like: Any, param_specs: Mapping[str, ParamSpec]) -> Any:
    """Places logical arrays on the devices, as a tree with the shapes, dtypes and shardings of `like`.

    The names and shapes must match exactly, with no array missing or left over. So must the dtypes, except that an
    array, such as an Adam moment, may change between float32 and bfloat16.
    """

    def without_keys(array: Any) -> Any:
        """Replaces an array of random keys by the abstract array of the integers that it is stored as."""
        if _is_random_key(array):
            return jax.eval_shape(jax.random.key_data, array).update(sharding=array.sharding)
        return array

    leaves = list(_leaves(jax.tree.map(without_keys, like), param_specs))
    needed = {name: (leaf.logical_shape, leaf.array.dtype.name) for leaf in leaves for name in leaf.names if name}
    stored = {name: (array.shape, array.dtype.name) for name, array in arrays.items()}
    for name in needed | stored:
        needed_shape, needed_dtype = needed.get(name, ((), ""))
        stored_shape, stored_dtype = stored.get(name, ((), ""))
        dtype_fits = needed_dtype == stored_dtype or {needed_dtype, stored_dtype} == {"float32", "bfloat16"}
        if needed_shape != stored_shape or not dtype_fits:
            raise InputError(
                f"The checkpoint holds {name} as {stored.get(name, 'nothing')}, "
                f"but this run needs {needed.get(name, 'nothing')}. Use the model and optimizer that it was saved with."
            )
    placed = [assemble(leaf, lambda name, box: arrays[name][box], readers=8) for leaf in leaves]
    tree = jax.tree.unflatten(jax.tree.structure(like), placed)
    return jax.tree.map(
        lambda array, wanted: jax.random.wrap_key_data(array) if _is_random_key(wanted) else array, tree, like
    )
