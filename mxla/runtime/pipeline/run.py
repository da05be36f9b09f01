"""Follows a schedule.

Between its forward and its backward pass a layer's residuals lie in a pool, which the schedule bounds whatever the
number of microbatches. Sends stay outside the stages' conditions, since every rank must reach them.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from mxla.runtime.blocks import Arrays, Context, Statistics
from mxla.runtime.fp8_weights import moved
from mxla.runtime.pipeline.layers import LayerPasses
from mxla.runtime.pipeline.schedule import Schedule, last_tick, lend_places
from mxla.runtime.pipeline.stages import Kind, PipelinedModel
from mxla.runtime.pullbacks import SplitBackward
from mxla.sharding.layout import AXES, DATA, PIPELINE

type Pools = dict[int, list[Array]]  # By the first layer of each kind.


class _State(NamedTuple):
    carry: Arrays
    statistics: Statistics
    cotangent: Arrays
    gradients: Arrays
    residuals: Pools
    operands: Pools  # Of the weight gradients that were put off.


type Visit = Callable[[Kind, Array, Array, _State], _State]  # With the layer and the microbatch.


def _zeros(shapes: Any, *leading: int) -> Any:
    def zeros(like: Any) -> Array:
        x = jnp.zeros((*leading, *like.shape), like.dtype)
        return x if (space := jax.typeof(like).memory_space) == jax.memory.Space.Device else jax.device_put(x, space)

    return jax.tree.map(zeros, shapes)


class _Pool:
    """Keeps arrays from the jobs of one table until those of another."""

    def __init__(self, stages: PipelinedModel, fills: np.ndarray, frees: np.ndarray) -> None:
        kinds: list[Hashable] = [layer.kind for layer in stages.layers]
        self._places, self._sizes = lend_places(fills, frees, stages.stages, kinds)
        self._key = kinds.index

    def empty(self, shapes: dict[Kind, Any]) -> Pools:
        return {self._key(kind): _zeros(own, self._sizes[kind]) for kind, own in shapes.items()}

    def put(self, pools: Pools, kind: Kind, layer: Array, microbatch: Array, arrays: list[Array]) -> Pools:
        place, key = jnp.asarray(self._places)[microbatch, layer], self._key(kind)
        put = functools.partial(lax.dynamic_update_index_in_dim, index=place, axis=0)
        return pools | {key: jax.tree.map(put, pools[key], arrays)}

    def take(self, pools: Pools, kind: Kind, layer: Array, microbatch: Array) -> list[Array]:
        return [pool[jnp.asarray(self._places)[microbatch, layer]] for pool in pools[self._key(kind)]]


class Pipeline:
    """One batch on a device's stored shards. `count` may be traced, and then be less than the schedule's."""

    def __init__(
        self,
        stages: PipelinedModel,
        plan: Schedule,
        arrays: Arrays,
        microbatch: Callable[[Any], Context],
        count: int | Array,
    ) -> None:
        self._stages, self._plan, self._microbatch, self._count = stages, plan, microbatch, count
        self._resident = self._by_layer(
            lambda slot, x: moved(x, lambda x: slot.gather(slot.gather(x, PIPELINE), DATA)), stages.packed(arrays)
        )
        self._context = context = microbatch(0)
        self._training = context.mode == "train"
        # The first layer of each kind stands for all.
        self._examples = {x.kind: n for n, x in enumerate(stages.layers) if self._training or not x.in_training}
        self._passes = {kind: LayerPasses(stages, kind, self._resident) for kind in self._examples}
        first = self._passes[stages.layers[0].kind]
        self._carry = carry = _zeros(jax.eval_shape(lambda: first.apply(0, {}, first.given(0, context))[0][0]))
        self._shapes = {
            kind: jax.eval_shape(functools.partial(self._passes[kind].forward, layer), carry, context)
            for kind, layer in self._examples.items()
        }

    def statistics(self) -> Statistics:
        """Of the forward passes alone."""

        def forward(kind: Kind, layer: Array, microbatch: Array, state: _State) -> _State:
            return self._forward(kind, layer, microbatch, state)[0]

        def tick(number: Array, state: _State) -> _State:
            state = self._do(self._jobs(self._plan.forward, number)[0], forward, state)
            return state._replace(carry=self._send(state.carry, 1))

        return self._stages.layout.all_reduce(self._run(tick, self._start(), self._plan.forward).statistics, AXES)

    def gradients(self, wire: DTypeLike, *, overlap: bool) -> tuple[Arrays, Statistics]:
        """Float32 gradients, sharded as the weights are stored, and statistics."""
        stages, plan, passes = self._stages, self._plan, self._passes
        kept, waiting = _Pool(stages, plan.forward, plan.backward), _Pool(stages, plan.backward, plan.weights)
        halves, operands = self._halves() if plan.weights.size else ({}, {})

        def forward(kind: Kind, layer: Array, microbatch: Array, state: _State) -> _State:
            state, residuals = self._forward(kind, layer, microbatch, state)
            return state._replace(residuals=kept.put(state.residuals, kind, layer, microbatch, residuals))

        def backward(kind: Kind, layer: Array, microbatch: Array, state: _State) -> _State:
            own, residuals = passes[kind], kept.take(state.residuals, kind, layer, microbatch)
            arguments = residuals, own.given(layer, self._microbatch(microbatch)), state.cotangent
            if halves:
                cotangent, found, rest = halves[kind].early(*arguments)
                state = state._replace(operands=waiting.put(state.operands, kind, layer, microbatch, rest))
            else:
                cotangent, found = own.backward(*arguments)
            return state._replace(cotangent=cotangent, gradients=own.add_gradients(state.gradients, layer, found, wire))

        def weights(kind: Kind, layer: Array, microbatch: Array, state: _State) -> _State:
            found = halves[kind].late(waiting.take(state.operands, kind, layer, microbatch))
            return state._replace(gradients=passes[kind].add_gradients(state.gradients, layer, found, wire))

        def tick(number: Array, state: _State) -> _State:
            (onward,), (back,), later = (self._jobs(table, number) for table in plan)
            # With overlap each send spans the opposite pass. Otherwise both end the tick, one after the other.
            cotangent = self._send(state.cotangent, -1) if overlap else state.cotangent
            state = self._do(onward, forward, state)
            carry, cotangent = lax.optimization_barrier((state.carry, cotangent))
            carry = self._send(carry, 1) if overlap else carry
            cotangent = jax.tree.map(lambda x: jnp.where(back[1] == len(stages.stages) - 1, 0, x), cotangent)
            state = self._do(back, backward, state._replace(cotangent=cotangent), reverse=True)
            if halves:
                jobs = (later[:, 0] >= 0).sum()
                state = lax.fori_loop(0, jobs, lambda n, state: self._do(later[n], weights, state), state)
            if overlap:
                return state._replace(carry=carry)
            carry, cotangent, state = lax.optimization_barrier((carry, state.cotangent, state._replace(cotangent={})))
            carry, cotangent = lax.optimization_barrier((self._send(carry, 1), cotangent))
            return state._replace(carry=carry, cotangent=self._send(cotangent, -1))

        state = self._start()._replace(
            cotangent=self._carry,
            gradients={
                key: jnp.zeros(x.shape, jnp.float32) for key, x in stages.differentiated(self._resident).items()
            },
            residuals=kept.empty({kind: shapes[2] for kind, shapes in self._shapes.items()}),
            operands=waiting.empty(operands),
        )
        state = self._run(tick, state, plan.weights if halves else plan.backward)

        def reduced(slot: Any, x: Array) -> Array:
            return slot.sum_copies(slot.scatter(slot.scatter(x, DATA, wire), PIPELINE, wire), wire)

        return self._by_layer(reduced, state.gradients), stages.layout.all_reduce(state.statistics, AXES)

    def _by_layer(self, function: Callable[[Any, Array], Array], arrays: Arrays) -> Arrays:
        slots = self._stages.slots
        own = {key: functools.partial(function, slots[key]) for key in arrays}
        return {key: (jax.vmap(own[key]) if slots[key].stacked else own[key])(x) for key, x in arrays.items()}

    def _halves(self) -> tuple[dict[Kind, SplitBackward], dict[Kind, Any]]:
        halves, operands = {}, {}
        for kind, layer in self._examples.items():
            passes = self._passes[kind]
            arguments = self._shapes[kind][2], passes.given(layer, self._context), self._carry
            halves[kind] = SplitBackward(passes.backward, *arguments)
            operands[kind] = jax.eval_shape(halves[kind].early, *arguments)[2]
        return halves, operands

    def _start(self) -> _State:
        layers = {member.label: (len(member.names),) * (len(member.names) > 1) for member in self._stages.blocks}
        found = {label: own for _, statistics, _ in self._shapes.values() for label, own in statistics.items()}
        statistics = {label: _zeros(own, *layers[label]) for label, own in found.items()}
        return _State(self._carry, statistics, {}, {}, {}, {})

    def _forward(self, kind: Kind, layer: Array, microbatch: Array, state: _State) -> tuple[_State, list[Array]]:
        carry, found, residuals = self._passes[kind].forward(layer, state.carry, self._microbatch(microbatch))
        return state._replace(
            carry=carry, statistics=self._passes[kind].add_statistics(state.statistics, layer, found)
        ), residuals

    def _jobs(self, table: np.ndarray, tick: Array) -> Array:
        return jnp.asarray(table)[tick, self._stages.layout.index(PIPELINE)]

    def _do(self, job: Array, visit: Visit, state: _State, *, reverse: bool = False) -> _State:
        """Visits a stage's layers."""
        (microbatch, stage), step = job, -1 if reverse else 1

        def run(places: list[tuple[int, Kind]], layers_RP: Array, state: _State) -> _State:
            def repeat(state: _State, layers_P: Array) -> tuple[_State, None]:
                for place, kind in places[::step]:
                    state = visit(kind, layers_P[place], microbatch, state)
                return state, None

            return lax.scan(repeat, state, layers_RP, reverse=reverse)[0]

        for number, loop in list(enumerate(self._stages.loops))[::step]:
            if places := [(n, kind) for n, kind in enumerate(loop.period) if self._training or not loop.in_training[n]]:
                layers_RP = jnp.asarray(loop.layers_SRP)[stage]
                due = (microbatch >= 0) & (microbatch < self._count) & (layers_RP[0, 0] >= 0)
                with jax.named_scope(f"stage_loop_{number}"):
                    state = lax.cond(due, functools.partial(run, places, layers_RP), lambda state: state, state)
        return state

    def _send(self, x: Arrays, direction: int) -> Arrays:
        ranks = self._stages.layout.pipeline
        pairs = [(rank, (rank + 1) % ranks) for rank in range(min(ranks, len(self._stages.stages) - 1))]
        return lax.ppermute(x, PIPELINE, [pair[::direction] for pair in pairs])

    def _run(self, tick: Callable[[Array, _State], _State], state: _State, last: np.ndarray) -> _State:
        if isinstance(self._count, int):
            return lax.fori_loop(0, last_tick(last, self._count), tick, state)
        ends = [last_tick(last, count) for count in range(last[..., 0].max() + 2)]
        return lax.fori_loop(0, jnp.asarray(ends)[self._count], tick, state)
