"""Takes a layer's backward pass apart, for schedules that store it or run it in two parts.

`jax.vjp` returns a *pullback*: the backward function, which is also a pytree whose leaves are the *residuals*, the
values that PyTorch would save for the backward pass. A *cotangent* is the gradient of an activation.

Gradient accumulation and the pipeline use `extract_residuals`. The zero-bubble pipeline schedule uses `SplitBackward`.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import Literal, primitives

from mxla.runtime.sharded_model import run_blocks

type RestorePullback = Callable[[list[Array], Any], Any]


def extract_residuals(pullback: Any, *, without: Any) -> tuple[list[Array], RestorePullback]:
    """Returns a pullback's residuals, except the arrays in `without`, and a function that rebuilds the pullback.

    That function takes the residuals and a pytree like `without`. So what the caller can provide again, such as
    gathered weights, need not be stored. Arrays are recognised by identity.
    """
    leaves, tree = jax.tree.flatten(pullback)
    positions = {id(leaf): position for position, leaf in enumerate(jax.tree.leaves(without))}
    sources = [positions.get(id(leaf)) for leaf in leaves]  # None for a residual that is stored.

    def restore(residuals: list[Array], provided: Any) -> Any:
        stored = iter(residuals)
        provided_leaves = jax.tree.leaves(provided)
        leaves = [next(stored) if source is None else provided_leaves[source] for source in sources]
        return jax.tree.unflatten(tree, leaves)

    return [leaf for leaf, source in zip(leaves, sources, strict=True) if source is None], restore


class _Operation(NamedTuple):
    """One equation of a traced program (a jaxpr), with a unique name for each value that it reads and writes."""

    equation: Any
    inputs: list[Hashable]
    outputs: list[Hashable]


class SplitBackward:
    """A backward pass split into the input's gradient (dgrad) and the weights' gradients (wgrad), for zero bubble.

    `backward(*arguments)` must return `(cotangent, gradients)`. It is traced once into a list of operations. The
    matmuls that the cotangent does not depend on go to `wgrad`, with all that uses their results. The rest is `dgrad`.
    """

    def __init__(self, backward: Callable[..., tuple[Any, dict[str, Array]]], *arguments: Any) -> None:
        # A "name" in this class is a unique `object()` that identifies one value of the traced program.
        traced, shapes = jax.make_jaxpr(backward, return_shape=True)(*arguments)
        self._operations: list[_Operation] = []
        self._constants: dict[Hashable, Any] = {}
        self._inputs: list[Hashable] = [object() for _ in traced.in_avals]
        results = self._inline(traced, self._inputs)
        # These are pytrees of the results' names.
        self._cotangent, gradients = jax.tree.unflatten(jax.tree.structure(shapes), results)

        cotangent_operations = self._needed_for(jax.tree.leaves(self._cotangent))
        feeds_cotangent = {name for operation in cotangent_operations for name in operation.outputs}
        deferred: set[Hashable] = set()  # The values that `wgrad` computes.
        self._dgrad_operations: list[_Operation] = []
        self._wgrad_operations: list[_Operation] = []
        for operation in self._needed_for(results):
            is_matmul = operation.equation.primitive is primitives.dot_general_p
            can_wait = is_matmul and operation.outputs[0] not in feeds_cotangent
            must_wait = not deferred.isdisjoint(operation.inputs)
            if can_wait or must_wait:
                deferred.update(operation.outputs)
                self._wgrad_operations.append(operation)
            else:
                self._dgrad_operations.append(operation)

        read_by_wgrad = dict.fromkeys(name for operation in self._wgrad_operations for name in operation.inputs)
        self._operands = [name for name in read_by_wgrad if name not in deferred and name not in self._constants]
        self._early_gradients = {key: name for key, name in gradients.items() if name not in deferred}
        self._deferred_gradients = {key: name for key, name in gradients.items() if name in deferred}

    def dgrad(self, *arguments: Any) -> tuple[Any, dict[str, Array], list[Array]]:
        """Returns the cotangent, the gradients that need no deferred matmul, and the operands to keep for `wgrad`."""
        values = self._evaluate(self._dgrad_operations, self._inputs, jax.tree.leaves(arguments))
        return jax.tree.map(lambda name: values[name], (self._cotangent, self._early_gradients, self._operands))

    def wgrad(self, operands: Sequence[Array]) -> dict[str, Array]:
        """Returns the remaining weight gradients, from the operands that `dgrad` returned."""
        values = self._evaluate(self._wgrad_operations, self._operands, operands)
        return jax.tree.map(lambda name: values[name], self._deferred_gradients)

    def _inline(self, traced: Any, inputs: Sequence[Hashable]) -> list[Hashable]:
        """Appends a jaxpr's equations to the operations, and returns the names of its results.

        The calls of `jax.checkpoint` and of `run_blocks`, which runs a layer's attention and MLP, are replaced by their
        bodies, since the matmuls are in there.
        """
        # A closed jaxpr comes with the values of its constants. An open one has none.
        jaxpr = getattr(traced, "jaxpr", traced)
        constants = getattr(traced, "consts", ())

        def name_constant(value: Any) -> Hashable:
            name = object()
            self._constants[name] = value
            return name

        def names_of(atoms: Iterable[Any]) -> list[Hashable]:
            return [name_constant(atom.val) if isinstance(atom, Literal) else names[atom] for atom in atoms]

        names = dict(zip(jaxpr.constvars, map(name_constant, constants), strict=True))
        names.update(zip(jaxpr.invars, inputs, strict=True))
        for equation in jaxpr.eqns:
            if equation.primitive is primitives.remat_p or equation.params.get("name") == run_blocks.__name__:
                outputs = self._inline(equation.params["jaxpr"], names_of(equation.invars))
            else:
                outputs = [object() for _ in equation.outvars]
                self._operations.append(_Operation(equation, names_of(equation.invars), outputs))
            names.update(zip(equation.outvars, outputs, strict=True))
        return names_of(jaxpr.outvars)

    def _needed_for(self, results: Iterable[Hashable]) -> list[_Operation]:
        """Returns the operations that these results depend on, in the program's order."""
        wanted = set(results)
        needed = []
        for operation in reversed(self._operations):
            if not wanted.isdisjoint(operation.outputs):
                wanted.update(operation.inputs)
                needed.append(operation)
        return needed[::-1]

    def _evaluate(
        self, operations: Iterable[_Operation], names: Sequence[Hashable], arguments: Sequence[Any]
    ) -> dict[Hashable, Any]:
        """Runs operations on the arguments with these names, and returns all values by name."""
        values = self._constants | dict(zip(names, arguments, strict=True))
        for equation, inputs, outputs in operations:
            primitive = equation.primitive
            operands = [values[name] for name in inputs]
            with equation.ctx.manager:
                result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
            values.update(zip(outputs, result if primitive.multiple_results else [result], strict=True))
        return values
