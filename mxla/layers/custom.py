"""Runs the blocks that users add with `mxla.register_block`: plain Flax modules, with whole sequences and weights.

A block is one entry of `model.pattern`, like attention or an MLP. The user's module stands in the usual residual
form, `x + dropout(module(norm(x)))`, and need not know of any parallelism. In array names B is the batch, S the
sequence and D the hidden size.

The module may also return named *token values*, of which training reports the means over the global batch's live
tokens. The mean of the one named `loss` is added to the training loss.

A `Context` is what each block is called with: the microbatch, the dropout key, the mode, the parallel layout and the
chosen kernels.
"""

import difflib
import functools
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from mxla.config.blocks.attention import CrossAttentionSpec
from mxla.config.blocks.custom import CustomSpec
from mxla.config.hybrid import BLOCK_NAMES, is_block_name
from mxla.errors import InputError
from mxla.kernels.remat import save_matmul_output
from mxla.layers.dropout import row_keys
from mxla.layers.residual import Residual
from mxla.runtime.blocks import Arrays, Context, Output
from mxla.runtime.statistics import LIVE_WEIGHTS, mean_name
from mxla.sharding.context import cp_all_gather
from mxla.sharding.tensor import sequence_ranks, sp_all_gather, sp_shard

type Factory = Callable[..., nnx.Module]  # A module's class, or a function that makes a module.

_RESERVED_NAMES = (*BLOCK_NAMES.values(), CrossAttentionSpec.name)
_FACTORY_ARGUMENTS = ("width", "config", "rngs")
# These stand for the state of a module's `nnx.Rngs`, which is not stored but made afresh for each sequence.
_RNG_KEY = "<key>"
_RNG_COUNT = "<count>"
_LOSS = "loss"  # The token value that is trained on.
_factories: dict[str, Factory] = {}


def register_block(name: str, module: Factory) -> None:
    """Makes `name` a kind of block for `model.pattern`. A later call with the same name replaces it.

    `module` is given those of `width`, `config` (the `model` section) and `rngs` that it has parameters for. A first
    parameter of another name gets the width.

    A call of the module returns its output, or a pair of that and a dictionary of values [batch, sequence]. Their means
    over the live tokens are logged as `name/key`, and that of the key `loss` is added to the training loss.
    """
    if not (isinstance(name, str) and is_block_name(name)) or name in _RESERVED_NAMES:
        raise InputError(
            f"{name!r} cannot name a block: use two or more lower-case letters, digits and underscores, "
            f"and none of {', '.join(_RESERVED_NAMES)}."
        )
    if isinstance(module, nnx.Module) or not callable(module):
        raise InputError(f"The block {name} needs a module's class, or a function that makes one, not an instance.")
    _arguments(name, module)  # Refuses a signature that cannot be served.
    _factories[name] = module


def _arguments(name: str, factory: Factory) -> dict[str, str]:
    """Maps each parameter of a factory that mxla must fill to the one of `_FACTORY_ARGUMENTS` that it gets."""
    bound = factory if isinstance(factory, functools.partial) else functools.partial(factory)
    function = bound.func
    if isinstance(function, type):  # Flax's metaclass hides the signature.
        function = functools.partial(function.__init__, None)  # type: ignore[misc]
    signature = inspect.signature(functools.partial(function, *bound.args, **bound.keywords))
    arguments = {}
    for parameter in signature.parameters.values():
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if parameter.name in _FACTORY_ARGUMENTS and parameter.name not in bound.keywords:
            arguments[parameter.name] = parameter.name
        elif parameter.default is parameter.empty and not is_variadic:
            if arguments:
                raise InputError(
                    f"The block {name} needs `{parameter.name}`, but is given only {', '.join(_FACTORY_ARGUMENTS)}: "
                    "rename it, or fix it with functools.partial."
                )
            arguments[parameter.name] = "width"
    return arguments


def _import_plugins(plugins: Sequence[str]) -> None:
    for plugin in plugins:
        try:
            importlib.import_module(plugin)
        except (ImportError, TypeError, ValueError) as error:
            raise InputError(
                f"Cannot import {plugin} (model.plugins): {error}. Install it, or put its folder on PYTHONPATH."
            ) from None


def _registered_factory(name: str, plugins: Sequence[str]) -> Factory:
    """Returns the factory of a block. The plugins are imported only if the name is not yet registered."""
    if name not in _factories:
        _import_plugins(plugins)
    if name not in _factories:
        hint = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, _factories, n=1))
        raise InputError(
            f"model.pattern has the block {name}, which is not registered.{hint} "
            "Call mxla.register_block first, or name the module that does in model.plugins."
        )
    return _factories[name]


class _Constant(nnx.Variable):
    """Holds a bare array outside its module's calls. Flax would take a traced array for a static value."""


def _convert_attributes(module: nnx.Module, of_type: Any, convert: Callable[[Any], Any]) -> None:
    """Replaces each attribute of this type, in a module and in all its submodules, by `convert(attribute)`."""
    for _, node in list(nnx.iter_graph(module)):
        if not isinstance(node, nnx.Module):
            continue
        for name, value in list(vars(node).items()):
            if isinstance(value, of_type):
                setattr(node, name, nnx.data(convert(value)))


def _output_and_values(name: str, returned: Any, x_1SD: Array) -> tuple[Array, Arrays]:
    """Checks what the block `name` returned for one sequence, and gives its output [S, D] and token values [S]."""
    y_1SD, values = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, {})
    if getattr(y_1SD, "shape", None) != x_1SD.shape:
        found = getattr(y_1SD, "shape", type(y_1SD).__name__)
        raise InputError(
            f"The block {name} must return its input's shape {x_1SD.shape}, not {found}: return y, or a pair such as "
            "`y, {'loss': values}`."
        )
    if not isinstance(values, Mapping):
        raise InputError(
            f"The block {name} must return a dictionary beside its output, not {type(values).__name__}: "
            "name the values, as in `y, {'loss': values}`."
        )
    shape = x_1SD.shape[:2]
    return y_1SD[0].astype(x_1SD.dtype), {key: _by_token(name, key, value, shape) for key, value in values.items()}


def _by_token(name: str, key: Any, value: Any, shape_1S: tuple[int, ...]) -> Array:
    """Checks the value that the block `name` returned under `key`, and gives it as a float32 for each token."""
    if not (isinstance(key, str) and key.isidentifier()):
        raise InputError(f"The block {name} returns a value named {key!r}: name it as you would a Python variable.")
    if not isinstance(value, Array | np.ndarray | np.number | int | float) or jnp.iscomplexobj(value):
        found = getattr(value, "dtype", type(value).__name__)
        raise InputError(f"The block {name} must return an array of real numbers as {key!r}, not {found}.")
    if jnp.shape(value) not in (shape_1S, (1,), ()):
        raise InputError(
            f"The block {name} returns {key!r} with the shape {jnp.shape(value)}: give one value for each token "
            f"{shape_1S}, or one for the whole sequence."
        )
    return jnp.broadcast_to(jnp.asarray(value, jnp.float32), shape_1S)[0]


class CustomBlock(Residual):
    """Runs a user's module on one whole sequence at a time, with random numbers that belong to that sequence.

    No layout can therefore change what the module computes. Its variables are kept in `self.module` by their dotted
    paths, and the module is put together again from them for each call.
    """

    spec: CustomSpec

    @classmethod
    def builder(cls, spec: CustomSpec) -> Callable[[nnx.Rngs], Residual]:
        """Returns a function that builds the block with fresh weights.

        The factory is looked up at once, so that a later `register_block` does not change a model that exists.
        """
        return functools.partial(cls, spec, _registered_factory(spec.registered_name, spec.model.plugins))

    def __init__(self, spec: CustomSpec, factory: Factory, rngs: nnx.Rngs) -> None:
        super().__init__(spec)
        name = spec.registered_name
        available = {"width": spec.width, "config": spec.model, "rngs": rngs}
        module = factory(**{parameter: available[what] for parameter, what in _arguments(name, factory).items()})
        if not (isinstance(module, nnx.Module) and callable(module)):
            raise InputError(f"The block {name} is a {type(module).__name__}, but must be an nnx.Module with __call__.")
        _convert_attributes(module, (Array, np.ndarray), lambda array: _Constant(jnp.asarray(array)))
        graph, state = nnx.split(module)
        leaves, tree = jax.tree.flatten(state)
        # The variables are stored under flat names. `structure` and `leaf_names` let `_merged` rebuild the module.
        self.structure = nnx.static((graph, tree))
        self.module: nnx.Dict[nnx.Variable] = nnx.Dict({})
        leaf_names = []
        for (path, variable), value in zip(nnx.to_flat_state(state), leaves, strict=True):
            leaf_name = ".".join(map(str, path))
            if isinstance(variable, nnx.BatchStat):
                raise InputError(
                    f"The block {name} keeps statistics of its batches ({leaf_name}), which depend on the layout."
                )
            if isinstance(variable, nnx.RngState):
                leaf_name = _RNG_KEY if isinstance(variable, nnx.RngKey) else _RNG_COUNT
            elif isinstance(variable, nnx.Param):
                # `any_shape` lets FSDP replicate a matrix that it cannot divide, instead of refusing it.
                self.module[leaf_name] = nnx.Param(value, any_shape=True)
            else:
                self.module[leaf_name] = nnx.Variable(value)
            leaf_names.append(leaf_name)
        self.leaf_names = tuple(leaf_names)

    def _merged(self, arrays: Arrays, key: Array) -> Any:
        """Puts the user's module together from its stored arrays, with random streams that are derived from `key`."""
        graph, tree = self.structure
        leaves = []
        for number, name in enumerate(self.leaf_names):
            rng_state = {_RNG_KEY: jax.random.fold_in(key, number), _RNG_COUNT: jnp.uint32(0)}
            leaves.append((arrays | rng_state)[name])
        return nnx.merge(graph, jax.tree.unflatten(tree, leaves))

    def __call__(self, carry: Arrays, context: Context) -> Output:
        """Adds the module's output to this device's part of the residual stream.

        In training it also returns this device's share of the means of the token values, not yet summed.
        """
        x_BSD, carry = self.normalise(carry, context)
        y_BSD, values = self._run_module(x_BSD, context)
        carry = self.add_residual(carry, y_BSD, context)
        if context.mode != "train" or not values:
            return Output(carry)
        # The runtime sums over all devices, and the tensor- and context-parallel ranks have equal values.
        weights_BS = context.inputs[LIVE_WEIGHTS] / sequence_ranks(context.layout)
        # A value need not be finite at a token that does not count, such as padding.
        means = {key: jnp.sum(weights_BS * value_BS, where=weights_BS > 0) for key, value_BS in values.items()}
        statistics = {mean_name(self.spec.registered_name, key): mean for key, mean in means.items()}
        return Output(carry, means.get(_LOSS, 0.0), statistics)

    def _run_module(self, x_BSD: Array, context: Context) -> tuple[Array, Arrays]:
        """Applies the user's module to the normalised hidden states.

        Returns this device's part of the output, and the token values [B, S] of whole sequences. The module also gets
        `positions` and `documents` (each token's document within its sequence) if its `__call__` has parameters of
        those names.
        """
        inputs = context.inputs
        layout = context.layout
        arrays = {name: variable[...] for name, variable in self.module.items()}
        extras = {"positions": inputs["positions"], "documents": inputs.get("documents", 0 * inputs["tokens"])}

        def run_sequence(x_SD: Array, extras: Arrays, key: Array) -> tuple[Array, Arrays]:
            module = self._merged(arrays, key)
            if context.key is None:  # Only training has a random key.
                module.eval()
            else:
                module.train()
            _convert_attributes(module, _Constant, lambda constant: constant[...])
            accepted = inspect.signature(module.__call__).parameters
            x_1SD = x_SD[None]
            returned = module(x_1SD, **{name: row[None] for name, row in extras.items() if name in accepted})
            return _output_and_values(self.spec.registered_name, returned, x_1SD)

        # Every tensor- and context-parallel rank runs the whole sequences, and keeps its own part of the output.
        whole_BSD = cp_all_gather(sp_all_gather(x_BSD, layout), layout)
        y_BSD, values = jax.vmap(run_sequence)(whole_BSD, extras, row_keys(len(x_BSD), context))
        # Activation checkpointing keeps this output wherever it keeps those of matmuls.
        return save_matmul_output(sp_shard(y_BSD, layout)), values
