"""Updates optimizer state that is offloaded to the host, with one layer of one weight on the device at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax
from jax import Array, lax
from jax.sharding import PartitionSpec

from mxla.runtime.blocks import Arrays
from mxla.runtime.param_specs import ParamSpec

# Several dictionaries of arrays by the weight's key, such as (weights, gradients) or (mu, nu, remainders).
type Trees = tuple[Arrays, ...]
# `rule(inputs, state, numbers) -> (outputs, new state)`. It acts on each element alone, `numbers` are scalars, and
# the outputs are shaped like `inputs[0]`.
type Rule = Callable[[Trees, Trees, Any], tuple[Arrays, Trees]]


def apply_offloaded(
    rule: Rule, param_specs: Mapping[str, ParamSpec], apply_update: Array, inputs: Trees, state: Trees, numbers: Any
) -> tuple[Arrays, Trees]:
    """Computes `rule(inputs, state, numbers)` for a `state` in the host's memory, a piece at a time.

    The new state is on the host too, and equals the old one unless `apply_update` is true.
    """

    def visit(inputs: Trees, state: Trees, numbers: Any, apply_update: Array) -> tuple[Arrays, Trees]:
        """Fetches a piece of the state, applies the rule, and sends the piece back."""
        state = jax.device_put(state, jax.memory.Space.Device)
        outputs, new_state = rule(inputs, state, numbers)
        return outputs, jax.device_put(optax.tree.where(apply_update, new_state, state), jax.memory.Space.Host)

    def by_layer(inputs: Trees, state: Trees, numbers: Any, apply_update: Array) -> tuple[Arrays, Trees]:
        """Visits a stack of layers one by one. The outputs overwrite `inputs[0]`, so no further stack is needed."""

        def layer(index: Array, stacks: tuple[Arrays, Trees]) -> tuple[Arrays, Trees]:
            output_stack, state_stack = stacks
            layer_inputs, layer_state = jax.tree.map(
                lambda stack: lax.dynamic_index_in_dim(stack, index), ((output_stack, *inputs[1:]), state_stack)
            )
            updated = visit(layer_inputs, layer_state, numbers, apply_update)
            return jax.tree.map(
                lambda stack, new: lax.dynamic_update_index_in_dim(stack, new, index, 0), stacks, updated
            )

        layers = len(jax.tree.leaves(inputs)[0])
        return lax.fori_loop(0, layers, layer, (inputs[0], state))

    outputs: Arrays = {}
    new_state: Trees = tuple({} for _ in state)
    latest_output: Arrays = {}
    for key in inputs[0]:
        # Ties this weight to the one before, or XLA could fetch every weight's state at the start of the step.
        (key_inputs, key_state), latest_output = lax.optimization_barrier(
            ((_of_key(inputs, key), _of_key(state, key)), latest_output)
        )
        outputs |= latest_output
        spec = param_specs[key].spec
        replicated = PartitionSpec()
        update: Any = by_layer if param_specs[key].stacked else visit
        run = jax.shard_map(update, in_specs=(spec, spec, replicated, replicated), out_specs=spec, check_vma=False)
        latest_output, key_state = run(key_inputs, key_state, numbers, apply_update)
        new_state = tuple(tree | part for tree, part in zip(new_state, key_state, strict=True))
    return outputs | latest_output, new_state


def _of_key(trees: Trees, key: str) -> Trees:
    """Narrows each dictionary to one weight. One that lacks the weight becomes empty."""
    return tuple({key: tree[key]} if key in tree else {} for tree in trees)
