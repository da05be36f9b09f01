"""Between arrays as a mesh stores them and as a checkpoint does: one a layer, without padding."""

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


def slot_of(path: Any, leaf: Any, slots: Mapping[str, ParamSpec]) -> ParamSpec | None:
    """The slot that a leaf mirrors, as a weight or an optimizer's moment does."""
    slot = slots.get(getattr(path[-1], "key", "")) if path else None
    return slot if slot and slot.stored.shape == leaf.shape else None


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


class Leaf(NamedTuple):
    array: Any
    names: Sequence[str]  # An empty one is padding.
    logical_shape: tuple[int, ...]
    stacked: bool

    def locate(self, index: Box) -> tuple[range, Box]:
        """A shard's layers, and its box within each."""
        box = tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, self.array.shape, strict=True))
        return (range(box[0].start, box[0].stop), box[1:]) if self.stacked else (range(1), box)

    def real(self, box: Box) -> Box:
        return tuple(slice(min(x.start, n), min(x.stop, n)) for x, n in zip(box, self.logical_shape, strict=True))


def _leaves(tree: Any, slots: Mapping[str, ParamSpec]) -> Iterator[Leaf]:
    for path, array in jax.tree.leaves_with_path(tree):
        parts = [jax.tree_util.keystr((key,), simple=True) for key in path]
        if slot := slot_of(path, array, slots):
            yield Leaf(
                array, [name and ".".join([*parts[:-1], name]) for name in slot.names], slot.logical_shape, slot.stacked
            )
        else:
            yield Leaf(array, [".".join(parts) or "state"], array.shape, False)


def to_logical(
    tree: Any, slots: Mapping[str, ParamSpec], buffers: dict[Any, np.ndarray] | None = None
) -> dict[str, np.ndarray]:
    """Copies the arrays to the host: of several processes, each its own pieces. The copies outlive a donation.

    With `buffers` they are only to be read, and only until the next call with those.
    """

    def copied(data: Array, place: tuple[Any, ...]) -> np.ndarray:
        if buffers is None:
            return np.array(data)
        if (x := np.asarray(data)).flags.owndata:
            return x
        # A view of a CPU device's memory. Fresh pages would take several times as long to fill.
        np.copyto(buffer := buffers.setdefault((*place, x.shape, x.dtype), np.empty_like(x)), x)
        return buffer

    def pieces(number: int, leaf: Leaf) -> dict[str, np.ndarray]:
        array, found = leaf.array, {}
        shards = [(shard.index, shard.data) for shard in array.addressable_shards if shard.replica_id == 0]
        for index, data in [(whole(array.shape), array)] if array.is_fully_addressable else shards:
            rows, box = leaf.locate(index)
            real = leaf.real(box)
            for row, layer in zip(
                rows, copied(data, (number, rows, box)).reshape(len(rows), *lengths(box)), strict=True
            ):
                if leaf.names[row] and all(lengths(real)):
                    name = piece_name(leaf.names[row], real, leaf.logical_shape)
                    found[name] = np.asarray(layer[whole(lengths(real))])
        return found

    leaves = _leaves(jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else x, tree), slots)
    with ThreadPoolExecutor() as pool:
        return {name: x for found in pool.map(pieces, itertools.count(), leaves) for name, x in found.items()}


def assemble(leaf: Leaf, read: Callable[[str, Box], np.ndarray], readers: int = 1) -> Array:
    """Reads only what this process's devices hold. The host holds one layer a reader and pipeline rank at a time."""
    like, stacked = leaf.array, leaf.stacked
    on_device = like.sharding.with_memory_kind("device")
    depth = like.sharding.shard_shape(like.shape)[0] if stacked else 1
    shape = (len(leaf.names) // depth, *like.shape[1:]) if stacked else like.shape

    def layers(place: int) -> Array:
        """The layer at this place of each rank's stack."""
        part = Leaf(like.update(shape=shape), leaf.names[place::depth], leaf.logical_shape, stacked)
        located = set(map(part.locate, like.sharding.addressable_devices_indices_map(shape).values()))
        shards: dict[tuple[range, Box], np.ndarray] = {}
        for own in {rows for rows, _ in located}:
            boxes = [box for rows, box in located if rows == own]
            hull = tuple(
                slice(min(x.start for x in side), max(x.stop for x in side)) for side in zip(*boxes, strict=True)
            )
            layer: Any = np.zeros(lengths(hull), like.dtype)
            if name := part.names[own.start]:
                layer[whole(lengths(leaf.real(hull)))] = read(name, leaf.real(hull))
            shards |= {(own, box): layer[(*within(box, hull), ...)] for box in boxes}
        return jax.make_array_from_callback(
            shape, on_device, lambda index: shards[part.locate(index or ())][(None,) * stacked]
        ).block_until_ready()

    with ThreadPoolExecutor(readers) as pool:
        parts = list(pool.map(layers, range(depth)))
    whole_stack = _stacker(on_device)(*parts) if depth > 1 else parts[0]
    return jax.device_put(whole_stack, like.sharding).block_until_ready()


@functools.cache
def _stacker(sharding: NamedSharding) -> Callable[..., Array]:
    specs: Any = {"mesh": sharding.mesh, "in_specs": sharding.spec, "out_specs": sharding.spec}
    return jax.jit(jax.shard_map(lambda *layers: jnp.concatenate(layers), **specs))


def from_logical(arrays: Mapping[str, Any], like: Any, slots: Mapping[str, ParamSpec]) -> Any:
    """Places the arrays as `like` describes. Each must be there, fit and be used.

    Moments may change between float32 and bfloat16.
    """
    plain = jax.tree.map(
        lambda x: jax.eval_shape(jax.random.key_data, x).update(sharding=x.sharding) if _is_key(x) else x, like
    )
    leaves = list(_leaves(plain, slots))
    wanted = {name: (leaf.logical_shape, leaf.array.dtype.name) for leaf in leaves for name in leaf.names if name}
    found = {name: (array.shape, array.dtype.name) for name, array in arrays.items()}
    for name in wanted | found:
        pair = wanted.get(name, ((), "")), found.get(name, ((), ""))
        if pair[0] != pair[1] and (pair[0][0] != pair[1][0] or {x[1] for x in pair} != {"float32", "bfloat16"}):
            raise InputError(
                f"The checkpoint holds {name} as {found.get(name, 'nothing')}, "
                f"but this run needs {wanted.get(name, 'nothing')}. Use the model and optimizer that it was saved with."
            )
    placed = [assemble(leaf, lambda name, box: arrays[name][box], readers=8) for leaf in leaves]
    tree = jax.tree.unflatten(jax.tree.structure(like), placed)
    return jax.tree.map(lambda x, wanted: jax.random.wrap_key_data(x) if _is_key(wanted) else x, tree, like)
