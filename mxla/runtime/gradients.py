"""The gradient of a whole batch, with its communication placed layer by layer.

The backward pass is written out over the blocks' own pullbacks. That lets it gather fully
sharded weights again rather than keep them, add into the gradient in place, and put the `data`
gathers in the first microbatch and the `data` reductions in the last, under their matmuls.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from mxla.runtime.blocks import Arrays, Context, Statistics
from mxla.runtime.pullbacks import leave_out
from mxla.runtime.scanned_model import ScannedModel, Segment
from mxla.sharding.layout import AXES, DATA, EXPERT_DATA, EXPERT_FSDP, FSDP, REPLICAS


class _Totals(NamedTuple):
    gradients: Arrays
    statistics: Statistics


def batch_gradients(
    network: ScannedModel, arrays: Arrays, microbatch: Callable[[Any], Context], count: int | Array, wire: DTypeLike
) -> tuple[Arrays, Statistics]:
    """Float32 gradients, sharded as the weights are stored, and statistics, over all microbatches.

    `count` may be traced, but must then be at least 2 if the `data` axis is in use.
    """
    arrays = network.packed(arrays)

    def sweep(index: Any, arrays: Arrays, totals: _Totals | None, **when: bool) -> tuple[Arrays, _Totals]:
        return _MicrobatchPass(network, wire, **when).run(arrays, microbatch(index), totals)

    def accumulate(start: int, stop: int | Array, arrays: Arrays, totals: _Totals) -> _Totals:
        if isinstance(stop, int) and stop <= start:
            return totals
        if network.layout.size(REPLICAS) > 1:
            # Given the count, XLA would pipeline this loop's gathers too, and compile its body twice.
            stop = lax.optimization_barrier(jnp.int32(stop))
        return lax.fori_loop(start, stop, lambda index, totals: sweep(index, arrays, totals)[1], totals)

    if isinstance(count, int) and count == 1:
        _, totals = sweep(0, arrays, None, first=True, last=True)
    elif not network.layout.has_resident_weights:
        shapes = jax.eval_shape(lambda: sweep(0, arrays, None)[1])
        totals = accumulate(0, count, arrays, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes))
    else:
        resident, totals = sweep(0, arrays, None, first=True)
        # XLA would run the last forward pass before the other backward passes, and hold the activations of both.
        resident, totals = lax.optimization_barrier((resident, accumulate(1, count - 1, resident, totals)))
        _, totals = sweep(count - 1, resident, totals, last=True)
    gradients = {key: network.slots[key].sum_copies(x, wire) for key, x in totals.gradients.items()}
    return gradients, network.layout.all_reduce(totals.statistics, AXES)


class _Tape(NamedTuple):
    """What a segment's forward pass leaves for its backward pass."""

    resident: Arrays
    residuals: list[Array]
    pullback: Callable[[list[Array], Any], Any]


@dataclasses.dataclass(frozen=True)
class _MicrobatchPass:
    """One microbatch, forward and backward."""

    network: ScannedModel
    wire: DTypeLike
    first: bool = False  # The arrays come as stored, and are gathered over `data` on the way.
    last: bool = False  # The gradients leave as stored, reduced over `data` on the way.

    def run(self, arrays: Arrays, context: Context, totals: _Totals | None) -> tuple[Arrays, _Totals]:
        """Returns the resident arrays and the new totals."""
        network = self.network
        resident = self._resident({key: arrays[key] for member in network.shared.values() for key in member.slots})
        whole = network.gather(resident, FSDP)
        shared = {name: member.pick(whole) for name, member in network.shared.items()}
        contexts = network.contexts(context)

        carry: Arrays = {}
        statistics: Statistics = {}
        tapes = []
        for segment, own in zip(network.segments, contexts, strict=True):
            carry, tape, found = self._forward(segment, arrays, shared, carry, own)
            tapes.append(tape)
            resident |= tape.resident
            statistics |= found

        old = totals.gradients if totals else None
        gradients: Arrays = {}
        cotangent = earlier = jax.tree.map(jnp.zeros_like, carry)
        d_shared: Arrays = {}
        for segment, own, tape in reversed(list(zip(network.segments, contexts, tapes, strict=True))):
            if network.layout.fsdp > 1 and segment.repeats == 1 and segment is not network.segments[-1]:
                # Outside a loop XLA would reuse the forward pass's gather, and so keep the whole
                # model. Tied to an earlier cotangent, the gather can start one layer ahead.
                tape = tape._replace(resident=lax.optimization_barrier((tape.resident, earlier))[0])
            earlier = cotangent
            cotangent, d_shared, found_gradients = self._backward(
                segment, tape, (shared, own), cotangent, d_shared, old
            )
            gradients |= found_gradients
        gradients |= self._collect(network.differentiated(d_shared), old)
        if totals:
            statistics = jax.tree.map(jnp.add, totals.statistics, statistics)
        return resident, _Totals(gradients, statistics)

    def _resident(self, arrays: Arrays) -> Arrays:
        return self.network.gather(arrays, DATA) if self.first else arrays

    def _collect(self, gradients: Arrays, totals: Arrays | None) -> Arrays:
        """Adds one layer's whole gradients to its totals."""
        collected = {}
        for key, gradient in gradients.items():
            slot = self.network.slots[key]
            gradient = slot.scatter(gradient, FSDP, self.wire)
            if totals is not None:
                gradient += totals[key]
            collected[key] = slot.scatter(gradient, DATA, self.wire) if self.last else gradient
        return collected

    def _forward(
        self, segment: Segment, arrays: Arrays, shared: Any, carry: Arrays, context: Context
    ) -> tuple[Arrays, _Tape, Statistics]:
        network, pullbacks = self.network, []
        gathers = self.first and network.layout.has_resident_weights
        experts_travel = network.layout.active_axes([EXPERT_FSDP, *[EXPERT_DATA] * self.first])
        late = [key for key, slot in segment.slots.items() if slot.expert and experts_travel]

        def advance(carry: Arrays, layer: Any) -> tuple[Arrays, Any]:
            stored, ids = layer
            if late:
                # XLA would prefetch these at the end of the layer before, where only the exchange is left to run
                # beside them. Tied to the layer's input, they travel under its attention.
                stored = stored | lax.optimization_barrier(({key: stored[key] for key in late}, carry))[0]
            resident = self._resident(stored)
            whole = network.gather(resident, FSDP)

            def apply(weights: Arrays, shared: Any, carry: Arrays) -> Any:
                return segment(whole | weights, shared, carry, ids, context)

            (carry, _), pullback, statistics = jax.vjp(
                apply, network.differentiated(whole), shared, carry, has_aux=True
            )
            residuals, restore = leave_out(pullback, (whole, shared, context))
            pullbacks.append(restore)
            return carry, (resident if gathers else {}, residuals, statistics)

        stored = {key: arrays[key] for key in segment.slots}
        carry, (resident, residuals, statistics) = segment.loop(
            advance, carry, (stored, [member.ids for member in segment.members])
        )
        return carry, _Tape(stored | resident, residuals, pullbacks[-1]), statistics

    def _backward(
        self,
        segment: Segment,
        tape: _Tape,
        constants: tuple,
        cotangent: Arrays,
        d_shared: Arrays,
        totals: Arrays | None,
    ) -> tuple[Arrays, Arrays, Arrays]:
        """Returns the carry's cotangent, the shared weights' gradients so far, and the new totals."""
        network = self.network
        used = {name for member in segment.members for name in member.template.abstract.shares}
        for name in sorted(used):
            for key, array in zip(network.shared[name].slots, constants[0][name], strict=True):
                d_shared = {key: jnp.zeros(array.shape, jnp.float32)} | d_shared
        own = None if totals is None else {key: totals[key] for key in network.differentiated(segment.slots)}
        adds_in_loop = own is not None and segment.repeats > 1 and not self.last
        # XLA moves a reduction under the next layer only if its result goes straight into a stack.
        afterwards = adds_in_loop and network.layout.fsdp > 1
        in_place = adds_in_loop and not afterwards

        def backward_layer(state: Any, layer: Any) -> tuple[Any, Arrays]:
            cotangent, d_shared, stacks = state
            index, resident, residuals, layer_totals = layer
            pullback = tape.pullback(residuals, (network.gather(resident, FSDP), *constants))
            gradients, by_name, cotangent = pullback((cotangent, jnp.float32(1)))
            if segment.repeats == 1:
                # XLA would put off the weight gradients to the end, and hold every layer's operands till then.
                cotangent, gradients = lax.optimization_barrier((cotangent, gradients))
            for name in used:
                pairs = zip(network.shared[name].slots, by_name[name], strict=True)
                d_shared = d_shared | {key: d_shared[key] + gradient for key, gradient in pairs}
            if not in_place:
                return (cotangent, d_shared, None), self._collect(gradients, layer_totals)
            sums = self._collect(gradients, {key: stack[index] for key, stack in stacks.items()})
            stacks = {key: lax.dynamic_update_index_in_dim(stacks[key], x, index, 0) for key, x in sums.items()}
            return (cotangent, d_shared, stacks), {}

        layers = jnp.arange(segment.repeats), tape.resident, tape.residuals, None if adds_in_loop else own
        state = cotangent, d_shared, own if in_place else None
        (cotangent, d_shared, stacks), gradients = segment.loop(backward_layer, state, layers, reverse=True)
        return cotangent, d_shared, jax.tree.map(jnp.add, own, gradients) if afterwards else stacks or gradients
