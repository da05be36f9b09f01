"""Blocks of a user's own: plain Flax modules, which get whole sequences and whole weights."""

import difflib
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from mxla.config.hybrid import BLOCKS, is_block_name
from mxla.config.model import ModelConfig
from mxla.errors import InputError
from mxla.kernels.remat import save_matmul_output
from mxla.layers.dropout import row_keys
from mxla.layers.residual import Residual
from mxla.runtime.blocks import Context
from mxla.sharding.context import cp_all_gather
from mxla.sharding.tensor import sp_all_gather, sp_shard

type Maker = Callable[..., nnx.Module]

_TAKEN = (*BLOCKS.values(), "cross")
_GIVEN = ("width", "config", "rngs")
_makers: dict[str, Maker] = {}


def register_block(name: str, module: Maker) -> None:
    """Makes `name` a kind of block for `model.pattern`. A later call with the same name replaces it.

    `module` is given those of `width`, `config` (the `model` section) and `rngs` that it has parameters for. A first
    parameter of another name gets the width.
    """
    if not (isinstance(name, str) and is_block_name(name)) or name in _TAKEN:
        raise InputError(
            f"{name!r} cannot name a block: use two or more lower-case letters, digits and underscores, "
            f"and none of {', '.join(_TAKEN)}."
        )
    if isinstance(module, nnx.Module) or not callable(module):
        raise InputError(f"The block {name} needs a module's class, or a function that makes one, not an instance.")
    _arguments(name, module)
    _makers[name] = module


def _arguments(name: str, maker: Maker) -> dict[str, str]:
    """What each of its parameters is given."""
    function, fixed = (maker.func, maker) if isinstance(maker, functools.partial) else (maker, functools.partial(maker))
    if isinstance(function, type):  # Flax's metaclass hides the signature.
        function = functools.partial(function.__init__, None)  # type: ignore[misc]
    found = {}
    for x in inspect.signature(functools.partial(function, *fixed.args, **fixed.keywords)).parameters.values():
        if x.name in _GIVEN and x.name not in fixed.keywords:
            found[x.name] = x.name
        elif x.default is x.empty and x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL):
            if found:
                raise InputError(
                    f"The block {name} needs `{x.name}`, but is given only {', '.join(_GIVEN)}: "
                    "rename it, or fix it with functools.partial."
                )
            found[x.name] = "width"
    return found


def maker_of(name: str, config: ModelConfig) -> Maker:
    for plugin in config.plugins if name not in _makers else ():
        try:
            importlib.import_module(plugin)
        except (ImportError, TypeError, ValueError) as error:
            raise InputError(
                f"Cannot import {plugin} (model.plugins): {error}. Install it, or put its folder on PYTHONPATH."
            ) from None
    if name not in _makers:
        near = "".join(f" Did you mean {x}?" for x in difflib.get_close_matches(name, _makers, 1))
        raise InputError(
            f"model.pattern has the block {name}, which is not registered.{near} "
            "Call mxla.register_block first, or name the module that does in model.plugins."
        )
    return _makers[name]


class _Constant(nnx.Variable):
    """Holds a bare array outside its module's calls. Flax would take a traced one for a static value."""


def _change(module: nnx.Module, kind: Any, change: Callable[[Any], Any]) -> None:
    for _, node in list(nnx.iter_graph(module)):
        for name, value in list(vars(node).items()) if isinstance(node, nnx.Module) else ():
            if isinstance(value, kind):
                setattr(node, name, nnx.data(change(value)))


class CustomBlock(Residual):
    """The module sees one sequence at a time, with random numbers of its own, so no layout changes what it does."""

    def __init__(self, config: ModelConfig, name: str, maker: Maker, rngs: nnx.Rngs) -> None:
        super().__init__(config)
        given = {"width": config.width, "config": config, "rngs": rngs}
        module = maker(**{key: given[what] for key, what in _arguments(name, maker).items()})
        if not (isinstance(module, nnx.Module) and callable(module)):
            raise InputError(f"The block {name} is a {type(module).__name__}, but must be an nnx.Module with __call__.")
        _change(module, (Array, np.ndarray), lambda x: _Constant(jnp.asarray(x)))
        graph, state = nnx.split(module)
        leaves, tree = jax.tree.flatten(state)
        self.name, self.form = name, nnx.static((graph, tree))
        self.module: nnx.Dict[nnx.Variable] = nnx.Dict({})
        kinds = []
        for (path, variable), value in zip(nnx.to_flat_state(state), leaves, strict=True):
            key = ".".join(map(str, path))
            if isinstance(variable, nnx.BatchStat):
                raise InputError(
                    f"The block {name} keeps statistics of its batches ({key}), which depend on the layout."
                )
            if isinstance(variable, nnx.RngState):
                key = "<key>" if isinstance(variable, nnx.RngKey) else "<count>"
            else:
                self.module[key] = (
                    nnx.Param(value, any_shape=True) if isinstance(variable, nnx.Param) else nnx.Variable(value)
                )
            kinds.append(key)
        self.kinds = tuple(kinds)

    def branch(self, x_BSD: Array, context: Context) -> Array:
        inputs, layout, (graph, tree) = context.inputs, context.layout, self.form
        arrays = {name: variable[...] for name, variable in self.module.items()}
        sides = {"positions": inputs["positions"], "documents": inputs.get("documents", 0 * inputs["tokens"])}

        def of_row(x_SD: Array, sides: dict[str, Array], key: Array) -> Array:
            own = ({"<key>": jax.random.fold_in(key, n), "<count>": jnp.uint32(0)} for n in range(len(self.kinds)))
            leaves = [(arrays | random)[name] for name, random in zip(self.kinds, own, strict=True)]
            module = nnx.merge(graph, jax.tree.unflatten(tree, leaves))
            (module.eval if context.key is None else module.train)()
            _change(module, _Constant, lambda x: x[...])
            asked = inspect.signature(module.__call__).parameters
            y_1SD = module(x_SD[None], **{name: x[None] for name, x in sides.items() if name in asked})
            if getattr(y_1SD, "shape", None) != x_SD[None].shape:
                found = getattr(y_1SD, "shape", type(y_1SD).__name__)
                raise InputError(
                    f"The block {self.name} must return its input's shape {x_SD[None].shape}, not {found}."
                )
            return y_1SD[0].astype(x_SD.dtype)

        whole_BSD = cp_all_gather(sp_all_gather(x_BSD, layout), layout)
        return save_matmul_output(sp_shard(jax.vmap(of_row)(whole_BSD, sides, row_keys(len(x_BSD), context)), layout))
