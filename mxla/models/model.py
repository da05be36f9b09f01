"""A network with its weights, as a Flax module."""

import fnmatch
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from mxla.config import Config
from mxla.config.families import part_of
from mxla.errors import InputError
from mxla.kernels.select import select_for_prediction
from mxla.kernels.target import Kernels, Target
from mxla.models.inputs import check_values, own_inputs
from mxla.models.problems import kernel_problems
from mxla.models.vision import all_tiles
from mxla.runtime.blocks import Arrays, Context
from mxla.runtime.scanned_model import ScannedModel
from mxla.sharding.layout import BATCH, automatic

_BY_TOKEN = ("tokens", "positions", "documents", "padding")


class Model(nnx.Module):
    """`model(tokens)` gives float32 logits [batch, sequence, vocabulary], without dropout."""

    def __init__(self, config: Config, network: ScannedModel, arrays: Arrays) -> None:
        self.config, self._network = config, network
        # On a mesh with automatic axes, the caller's own array code needs no shardings.
        mesh = automatic(network.mesh)
        self.weights = nnx.Dict(
            {
                key: (nnx.Param if slot.trained else nnx.Variable)(
                    jax.device_put(arrays[key], NamedSharding(mesh, slot.spec))
                )
                for key, slot in network.slots.items()
            }
        )

    def __call__(
        self,
        tokens: ArrayLike,
        *,
        positions: ArrayLike | None = None,
        documents: ArrayLike | None = None,
        padding: ArrayLike | None = None,
        **others: ArrayLike,
    ) -> Array:
        """A run of equal `documents` ids attends only to itself. `positions` default to 0, 1, ...

        `padding` is true where BERT is not to look. `others` are the inputs of the model's family.
        """
        given = {"tokens": tokens, "positions": positions, "documents": documents, "padding": padding}
        return self._outputs(("logits",), given | others)["logits"]

    def activations(self, tokens: ArrayLike, names: str | Sequence[str] = "*", **inputs: ArrayLike) -> Arrays:
        """What leaves each block whose name matches, such as `layers.*.mlp`, in the order in which they run."""
        patterns, known = [names] if isinstance(names, str) else names, self._network.block_names
        for pattern in patterns:
            if not fnmatch.filter(known, pattern):
                raise InputError(f"No block matches {pattern!r}. They are: {', '.join(known)}.")
        wanted = tuple(name for name in known if any(fnmatch.fnmatch(name, pattern) for pattern in patterns))
        found = self._outputs(wanted, {"tokens": tokens, **inputs})
        return {name: found[name] for name in wanted}

    def _outputs(self, names: tuple[str, ...], given: Mapping[str, Any]) -> Arrays:
        """Each name is a block's, or an entry of the last carry."""
        inputs = {name: x if isinstance(x, Array) else np.asarray(x) for name, x in given.items() if x is not None}
        model, shape = self.config.model, inputs["tokens"].shape
        shapes = [x.shape for name, x in inputs.items() if name in _BY_TOKEN]
        if len(shape) != 2 or 0 in shape or set(shapes) != {shape}:
            raise InputError(f"Inputs must share one shape [batch, sequence], but are {shapes}.")
        own = own_inputs(inputs, model, fixed=False)
        if unknown := inputs.keys() - {*_BY_TOKEN, *own}:
            raise InputError(f"This model takes {', '.join([*_BY_TOKEN, *own])}, and no {', '.join(unknown)}.")
        inputs = {"positions": np.broadcast_to(np.arange(shape[1]), shape)} | inputs | own
        check_values({name: np.asarray(x) for name, x in inputs.items() if not isinstance(x, jax.core.Tracer)}, model)
        arrays = {key: self.weights[key][...] for key in self._network.slots}
        placed = {name: jnp.asarray(x, None if name == "images" else jnp.int32) for name, x in inputs.items()}
        return _predicted(self.config, self._network, names, arrays, placed)


def prediction_kernels(config: Config, network: ScannedModel, *, packed: bool) -> Kernels:
    target = Target.of(network.mesh.devices.flat[0], deterministic=config.train.deterministic)
    shapes = kernel_problems(
        config.model,
        network.layout.unsplit,
        batch=1,
        length=1024,  # One trial serves every input's shape.
        dtype=network.dtype.name,
        packed=packed,
        training=False,
    )
    return select_for_prediction(shapes, dict(config.kernels), target)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _predicted(config: Config, network: ScannedModel, names: tuple[str, ...], arrays: Arrays, inputs: Arrays) -> Arrays:
    layout, batch = network.layout.unsplit, len(inputs["tokens"])
    kernels, rows = prediction_kernels(config, network, packed="documents" in inputs), layout.spec(BATCH)
    places = {name: (member, row) for member in network.blocks for row, name in enumerate(member.names)}

    @jax.shard_map(mesh=automatic(network.mesh), in_specs=(network.specs, rows), out_specs=rows, check_vma=False)
    def run(arrays: Arrays, inputs: Arrays) -> Arrays:
        context = Context(inputs, None, "predict", layout, kernels, captures=not places.keys().isdisjoint(names))
        last, carries = network.forward(arrays, context)

        def left_by(name: str) -> Array:
            member, row = places[name]
            stack = carries[member.label]["encoded" if part_of(name) == "encoder" else "hidden"]
            x_BSD = stack[row] if len(member.names) > 1 else stack
            return all_tiles(x_BSD, inputs, layout) if name.startswith("vision.") else x_BSD

        return {name: left_by(name) if name in places else last[name] for name in names}

    ends = (0, -batch % layout.size(BATCH))
    with network.matmul_precision():
        found = run(arrays, {name: jnp.pad(x, [ends] + [(0, 0)] * (x.ndim - 1)) for name, x in inputs.items()})
    return {name: x[: len(x) * batch // (batch + ends[1])] for name, x in found.items()}
