"""Updates state that lies in the host's memory, with one layer of one weight on the device at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax
from jax import Array, lax
from jax.sharding import PartitionSpec

from mxla.runtime.blocks import Arrays
from mxla.runtime.param_specs import ParamSpec

type Groups = tuple[Arrays, ...]
type Rule = Callable[[Groups, Groups, Any], tuple[Arrays, Groups]]


def streamed(
    rule: Rule, slots: Mapping[str, ParamSpec], keep: Array, given: Groups, held: Groups, numbers: Any
) -> tuple[Arrays, Groups]:
    """`rule(given, held, numbers)`, which acts on each element alone, and returns the new `given[0]` and `held`.

    Only `held` is on the host, and it changes only if `keep`.
    """

    def visit(given: Groups, held: Groups, numbers: Any, keep: Array) -> tuple[Arrays, Groups]:
        held = jax.device_put(held, jax.memory.Space.Device)
        result, new = rule(given, held, numbers)
        return result, jax.device_put(optax.tree.where(keep, new, held), jax.memory.Space.Host)

    def by_layer(given: Groups, held: Groups, *others: Any) -> tuple[Arrays, Groups]:
        def layer(row: Array, stacks: tuple[Arrays, Groups]) -> tuple[Arrays, Groups]:
            own = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, row), ((stacks[0], *given[1:]), stacks[1]))
            return jax.tree.map(
                lambda *pair: lax.dynamic_update_index_in_dim(*pair, row, 0), stacks, visit(*own, *others)
            )

        return lax.fori_loop(0, len(jax.tree.leaves(given)[0]), layer, (given[0], held))

    results: Arrays = {}
    updated: Groups = tuple({} for _ in held)
    result: Arrays = {}
    for key in given[0]:
        own = tuple(tuple({key: x[key]} if key in x else {} for x in groups) for groups in (given, held))
        # Otherwise XLA could fetch every weight's state at the start of the step.
        own, result = lax.optimization_barrier((own, result))
        results |= result
        spec, everywhere = slots[key].spec, PartitionSpec()
        function: Any = by_layer if slots[key].stacked else visit
        run = jax.shard_map(function, in_specs=(spec, spec, everywhere, everywhere), out_specs=spec, check_vma=False)
        result, new = run(*own, numbers, keep)
        updated = tuple(old | part for old, part in zip(updated, new, strict=True))
    return results | result, updated
