"""`Model`: a sharded model with its weights, as a Flax module that users call and differentiate.

Loading a saved model and a trainer both hand one out. A `ScannedModel` holds the model's blocks and their sharding, but
no weights, and `Model` pairs it with the arrays. A *block* is the embedding, one attention or MLP, or the head. Blocks
pass on a *carry*, the dictionary that holds the hidden states. A *family* is a kind of model, such as BERT or T5.

A `Context` is what each block is called with: the microbatch, the dropout key, the mode, the parallel layout and the
chosen kernels. `check_vma=False` turns off `shard_map`'s check of which values differ between devices, since the
collectives are written by hand.

Array names end in their dimensions: B batch, S sequence and D the model's width.
"""

import fnmatch
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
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
from mxla.models.fusion_shapes import fusion_shapes
from mxla.models.kernel_shapes import CallInput, model_kernel_shapes
from mxla.models.table import model_family
from mxla.models.vision.architecture import all_tiles
from mxla.runtime.blocks import Arrays, Context
from mxla.runtime.param_specs import ParamSpec
from mxla.runtime.scanned_model import ScannedModel
from mxla.sharding.layout import BATCH, with_auto_axes

# The inputs that every family takes, each [batch, sequence].
_BY_TOKEN = ("tokens", "positions", "documents", "padding")
# Writes a model to a folder, with its tokenizer. `formats/saving.py` has the one that is used.
type Saver = Callable[[Path, Config, Arrays, Mapping[str, ParamSpec]], None]


class Model(nnx.Module):
    """`model(tokens)` gives float32 logits [batch, sequence, vocabulary], without dropout."""

    def __init__(self, config: Config, sharded_model: ScannedModel, arrays: Arrays, saver: Saver | None = None) -> None:
        self.config = config
        self._saver = saver
        self._sharded_model = sharded_model
        # On a mesh with automatic axes, the caller's own array code needs no shardings.
        mesh = with_auto_axes(sharded_model.mesh)
        weights = {}
        for key, param in sharded_model.param_specs.items():
            variable_type = nnx.Param if param.trained else nnx.Variable
            weights[key] = variable_type(jax.device_put(arrays[key], NamedSharding(mesh, param.spec)))
        self.weights = nnx.Dict(weights)

    def __call__(
        self,
        tokens: ArrayLike,
        *,
        positions: ArrayLike | None = None,
        documents: ArrayLike | None = None,
        padding: ArrayLike | None = None,
        **others: ArrayLike,
    ) -> Array:
        """Returns the logits of `tokens` [batch, sequence], as one global array with all rows and the whole vocabulary.

        `positions` default to 0, 1, ... `documents` has an id for each token, and a run of equal ids attends only to
        itself. `padding` is true at the tokens that a bidirectional model such as BERT must not attend to. `others` are
        the family's further inputs, such as T5's `encoder_tokens`.
        """
        inputs = {"tokens": tokens, "positions": positions, "documents": documents, "padding": padding}
        return self._outputs(("logits",), inputs | others)["logits"]

    def activations(self, tokens: ArrayLike, names: str | Sequence[str] = "*", **inputs: ArrayLike) -> Arrays:
        """Returns the output of each block whose name matches, such as `layers.*.mlp`, in order of execution.

        An output is the residual stream after the block: the encoder's for an encoder's block, and for `head` the
        hidden states after the final norm. `inputs` are those of `__call__`. A name with no match raises `InputError`.
        """
        patterns = [names] if isinstance(names, str) else names
        known = self._sharded_model.block_names
        for pattern in patterns:
            if not fnmatch.filter(known, pattern):
                raise InputError(f"No block matches {pattern!r}. They are: {', '.join(known)}.")
        wanted = tuple(name for name in known if any(fnmatch.fnmatch(name, pattern) for pattern in patterns))
        outputs = self._outputs(wanted, {"tokens": tokens, **inputs})
        return {name: outputs[name] for name in wanted}  # jit has sorted the keys.

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the present weights, with the settings and the tokenizer, as a model that every command opens.

        The folder must be new or empty. Returns its absolute path.
        """
        if "://" in os.fspath(path):
            raise InputError(f"Model.save writes to a local folder, and {path} is an address: save it, then copy it.")
        assert self._saver is not None
        param_specs = self._sharded_model.param_specs
        arrays = {key: jnp.asarray(self.weights[key][...]) for key in param_specs}
        for key, param in param_specs.items():
            if arrays[key].shape != param.stored.shape:
                raise InputError(f"The weight {key} has the shape {arrays[key].shape}, and not {param.stored.shape}.")
        folder = Path(path).expanduser().absolute()
        self._saver(folder, self.config, arrays, param_specs)
        return folder

    def _outputs(self, names: tuple[str, ...], arguments: Mapping[str, Any]) -> Arrays:
        """Validates the inputs, runs the model, and returns the named outputs.

        A name is a block's, or an entry of the last block's carry, such as "logits".
        """
        inputs = {
            name: value if isinstance(value, Array) else np.asarray(value)
            for name, value in arguments.items()
            if value is not None
        }
        family = model_family(self.config.model)
        shape = inputs["tokens"].shape
        shapes = [x.shape for name, x in inputs.items() if name in _BY_TOKEN]
        if len(shape) != 2 or 0 in shape or set(shapes) != {shape}:
            raise InputError(f"Inputs must share one shape [batch, sequence], but are {shapes}.")
        # Without `training_shapes`, an input such as the encoder's tokens need not have the size that it has in
        # training.
        extra_inputs = family.extra_inputs(inputs, training_shapes=False)
        accepted = [*_BY_TOKEN, *extra_inputs]
        if unknown := inputs.keys() - set(accepted):
            raise InputError(f"This model takes {', '.join(accepted)}, and no {', '.join(unknown)}.")
        inputs = {"positions": np.broadcast_to(np.arange(shape[1]), shape)} | inputs | extra_inputs
        # Under the caller's `jax.jit`, an input is a tracer, which has no values to check.
        concrete = {name: np.asarray(x) for name, x in inputs.items() if not isinstance(x, jax.core.Tracer)}
        family.check_values(concrete)
        arrays = {key: self.weights[key][...] for key in self._sharded_model.param_specs}
        dtypes = {name: spec.dtype for name, spec in family.input_specs(shape[1]).items()}
        placed = {name: jnp.asarray(x, dtypes.get(name, jnp.int32)) for name, x in inputs.items()}
        return _predicted(self.config, self._sharded_model, names, arrays, placed)


def prediction_kernels(config: Config, sharded_model: ScannedModel, *, packed: bool) -> Kernels:
    """Chooses the kernels of a forward pass outside training. `packed` says whether rows hold several documents."""
    target = Target.of(sharded_model.mesh.devices.flat[0], deterministic=config.train.deterministic)
    shapes = model_kernel_shapes(
        config.model,
        sharded_model.layout.unsplit,
        CallInput(
            sequences=1,
            seq_len=1024,  # The backends are compared once at this length, and the choice serves all inputs.
            dtype=sharded_model.dtype.name,
            packed=packed,
            training=False,
            fp8=config.precision.compute == "fp8",
        ),
    )
    settings = dict(config.kernels)
    # A fusion's kernel has no forward-mode derivative, so a model that users transform gets only those asked for.
    for name, calls in fusion_shapes(config, sharded_model.layout.unsplit, target).items():
        if settings[name] != "auto" and name != "loss":
            shapes[name] = calls
    return select_for_prediction(shapes, settings, target)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _predicted(
    config: Config, sharded_model: ScannedModel, names: tuple[str, ...], arrays: Arrays, inputs: Arrays
) -> Arrays:
    """Runs the forward pass on all devices of the model's mesh, and returns the named outputs."""
    layout = sharded_model.layout.unsplit  # Without sequence and context parallelism, so that any length will do.
    batch = len(inputs["tokens"])
    kernels = prediction_kernels(config, sharded_model, packed="documents" in inputs)
    by_rows = layout.spec(BATCH)
    # Layers that are scanned together share a stacked module, in which each has an index.
    locations = {name: (module, index) for module in sharded_model.blocks for index, name in enumerate(module.names)}
    # With `captures`, the forward pass also returns every block's carry.
    captures = any(name in locations for name in names)

    @jax.shard_map(
        mesh=with_auto_axes(sharded_model.mesh),
        in_specs=(sharded_model.specs, by_rows),
        out_specs=by_rows,
        check_vma=False,
    )
    def run(arrays: Arrays, inputs: Arrays) -> Arrays:
        context = Context(inputs, key=None, mode="predict", layout=layout, kernels=kernels, captures=captures)
        last_carry, carries = sharded_model.forward(arrays, context)

        def output_of(name: str) -> Array:
            """Returns a block's hidden states. A ViT's image tiles are spread over devices, and are all-gathered."""
            module, index = locations[name]
            stack = carries[module.label]["encoded" if part_of(name) == "encoder" else "hidden"]
            x_BSD = stack[index] if len(module.names) > 1 else stack
            return all_tiles(x_BSD, inputs, layout) if name.startswith("vision.") else x_BSD

        return {name: output_of(name) if name in locations else last_carry[name] for name in names}

    extra_rows = -batch % layout.size(BATCH)  # The batch must divide among the data-parallel devices.
    with sharded_model.matmul_precision():
        padded = {name: jnp.pad(x, [(0, extra_rows)] + [(0, 0)] * (x.ndim - 1)) for name, x in inputs.items()}
        outputs = run(arrays, padded)
    # An output may have several entries for each row, such as an image's tiles, so it is cut in proportion.
    return {name: x[: len(x) * batch // (batch + extra_rows)] for name, x in outputs.items()}
