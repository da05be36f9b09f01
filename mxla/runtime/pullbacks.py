"""Takes a block's backward pass apart, for schedules that store it or run it in two halves."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import Literal, primitives


def leave_out(pullback: Any, known: Any) -> tuple[list[Array], Callable[[list[Array], Any], Any]]:
    """The pullback's residuals without those in `known`, and a function that puts it together."""
    leaves, tree = jax.tree.flatten(pullback)
    places = {id(leaf): place for place, leaf in enumerate(jax.tree.leaves(known))}
    sources = [places.get(id(leaf)) for leaf in leaves]

    def restore(residuals: list[Array], known: Any) -> Any:
        kept, given = iter(residuals), jax.tree.leaves(known)
        return jax.tree.unflatten(tree, [next(kept) if place is None else given[place] for place in sources])

    return [leaf for leaf, place in zip(leaves, sources, strict=True) if place is None], restore


class _Step(NamedTuple):
    equation: Any
    inputs: list[Hashable]
    outputs: list[Hashable]


class SplitBackward:
    """A function `(...) -> (cotangent, gradients)`, with the matmuls that the cotangent does not need put off."""

    def __init__(self, function: Callable[..., tuple[Any, dict[str, Array]]], *arguments: Any) -> None:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        self._steps: list[_Step] = []
        self._constants: dict[Hashable, Any] = {}
        self._inputs: list[Hashable] = [object() for _ in traced.in_avals]
        results = self._inline(traced, self._inputs)
        self._cotangent, gradients = jax.tree.unflatten(jax.tree.structure(shapes), results)
        urgent = {name for step in self._needed(jax.tree.leaves(self._cotangent)) for name in step.outputs}
        made_late: set[Hashable] = set()
        self._early, self._late = list[_Step](), list[_Step]()
        for step in self._needed(results):
            spare = step.equation.primitive is primitives.dot_general_p and step.outputs[0] not in urgent
            if late := spare or not made_late.isdisjoint(step.inputs):
                made_late.update(step.outputs)
            (self._late if late else self._early).append(step)
        read = dict.fromkeys(name for step in self._late for name in step.inputs)
        self._operands = [name for name in read if name not in made_late and name not in self._constants]
        self._early_gradients, self._late_gradients = (
            {key: name for key, name in gradients.items() if (name in made_late) == late} for late in (False, True)
        )

    def early(self, *arguments: Any) -> tuple[Any, dict[str, Array], list[Array]]:
        """The cotangent, the gradients that need no such matmul, and the operands of the others."""
        values = self._run(self._early, self._inputs, jax.tree.leaves(arguments))
        return jax.tree.map(values.__getitem__, (self._cotangent, self._early_gradients, self._operands))

    def late(self, operands: Sequence[Array]) -> dict[str, Array]:
        return jax.tree.map(self._run(self._late, self._operands, operands).__getitem__, self._late_gradients)

    def _inline(self, traced: Any, inputs: Sequence[Hashable]) -> list[Hashable]:
        """Appends its equations, with those of recomputed blocks in their places."""
        jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())

        def constant(value: Any) -> Hashable:
            self._constants[name := object()] = value
            return name

        def named(atoms: Iterable[Any]) -> list[Hashable]:
            return [constant(atom.val) if isinstance(atom, Literal) else names[atom] for atom in atoms]

        names = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(constant, constants), *inputs], strict=True))
        for equation in jaxpr.eqns:
            if equation.primitive is primitives.remat_p or equation.params.get("name") == "run_blocks":
                outputs = self._inline(equation.params["jaxpr"], named(equation.invars))
            else:
                outputs = [object() for _ in equation.outvars]
                self._steps.append(_Step(equation, named(equation.invars), outputs))
            names.update(zip(equation.outvars, outputs, strict=True))
        return named(jaxpr.outvars)

    def _needed(self, results: Iterable[Hashable]) -> list[_Step]:
        wanted, steps = set(results), []
        for step in reversed(self._steps):
            if not wanted.isdisjoint(step.outputs):
                wanted.update(step.inputs)
                steps.append(step)
        return steps[::-1]

    def _run(self, steps: Iterable[_Step], names: Sequence[Hashable], given: Sequence[Any]) -> dict[Hashable, Any]:
        values = self._constants | dict(zip(names, given, strict=True))
        for equation, inputs, outputs in steps:
            primitive = equation.primitive
            with equation.ctx.manager:
                found = primitive.bind(*map(values.__getitem__, inputs), **primitive.get_bind_params(equation.params))
            values.update(zip(outputs, found if primitive.multiple_results else [found], strict=True))
        return values
