"""Runs a batch through the pipeline, as one loop over the ticks of a schedule.

The train step calls it where Megatron calls `forward_backward_pipelining_with_interleaving` or its plain counterpart.
All ranks run the same program. A tick is one time step of the `Schedule`, whose tables `forward`, `backward` and
`weights` (the deferred weight gradients) list the work by tick and rank. A stage is one of Megatron's model chunks, and
*statistics* are the sums that the layers report, such as losses.

In each tick a rank looks up its *jobs*, each a microbatch and a stage: at most one forward pass, at most one backward
pass and, with zero bubble, some deferred weight gradients. It then sends the *carry* (the activations) to the next rank
and the *cotangent* (their gradient) to the previous one. A job runs under a `lax.cond`, which an idle rank skips. The
sends stay outside those conditions, since every rank must reach them.

Between its forward and its backward pass, a layer's *residuals* (saved activations) lie in a preallocated pool. The
schedule bounds its size, whatever the number of microbatches.

Layers are of one *kind* if they are built from the same blocks, as all dense or all MoE layers are. The code of a pass
is traced once for each kind, in a `LayerPasses`, and takes the layer's number as an array. That number indexes
`model.layers`, in which the embedding and the head are layers too.

A `Context` is what each block is called with: the microbatch, the dropout key, the mode, the parallel layout and the
chosen kernels.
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
from mxla.runtime.param_specs import ParamSpec
from mxla.runtime.pipeline.layers import LayerOutputs, LayerPasses
from mxla.runtime.pipeline.schedule import Schedule, assign_pool_rows, ticks_needed
from mxla.runtime.pipeline.stages import LayerKind, PipelinedModel
from mxla.runtime.pullbacks import SplitBackward
from mxla.runtime.sharded_model import gather_weight
from mxla.sharding.layout import AXES, DATA, PIPELINE

# The buffers of a pool, for each kind of layer. The key is the kind's first layer, since JAX must be able to sort keys.
type Buffers = dict[int, list[Array]]


class _State(NamedTuple):
    """What a rank carries from tick to tick. Without gradients, only the first two fields are filled."""

    carry: Arrays  # The input of the next forward pass, or the output of the latest one.
    statistics: Statistics  # This device's totals so far.
    cotangent: Arrays  # The input of the next backward pass, or the output of the latest one.
    gradients: Arrays  # This device's float32 totals so far, reduce-scattered only over `fsdp`.
    residuals: Buffers
    wgrad_operands: Buffers  # With zero bubble: what the deferred weight gradients need.


# Does one layer's part of a job, as `visit(kind, layer, microbatch, state)`.
type LayerVisitor = Callable[[LayerKind, Array, Array, _State], _State]


def _zeros(shapes: Any, *leading: int) -> Any:
    """Returns zeros for a pytree of shapes, with `leading` dimensions added. What is offloaded stays on the host."""

    def zeros_like(like: Any) -> Array:
        zeros = jnp.zeros((*leading, *like.shape), like.dtype)
        space = jax.typeof(like).memory_space
        return zeros if space == jax.memory.Space.Device else jax.device_put(zeros, space)

    return jax.tree.map(zeros_like, shapes)


class _Pool:
    """Keeps a layer's arrays for a microbatch from its job in the table `fills` until its job in the table `frees`.

    The pool itself only knows which row of the buffers each one gets. The buffers are part of the loop's state.
    """

    def __init__(self, model: PipelinedModel, fills: np.ndarray, frees: np.ndarray) -> None:
        self._kinds: list[Hashable] = [layer.kind for layer in model.layers]
        self._rows, self._sizes = assign_pool_rows(fills, frees, model.stages, self._kinds)

    def empty(self, shapes: dict[LayerKind, Any]) -> Buffers:
        """Allocates the buffers, given the shapes of what one layer of each kind keeps."""
        return {self._kinds.index(kind): _zeros(arrays, self._sizes[kind]) for kind, arrays in shapes.items()}

    def put(self, buffers: Buffers, kind: LayerKind, layer: Array, microbatch: Array, arrays: list[Array]) -> Buffers:
        """Returns the buffers with a layer's arrays for a microbatch written into them."""
        key = self._kinds.index(kind)
        write = functools.partial(lax.dynamic_update_index_in_dim, index=self._row(layer, microbatch), axis=0)
        return buffers | {key: jax.tree.map(write, buffers[key], arrays)}

    def take(self, buffers: Buffers, kind: LayerKind, layer: Array, microbatch: Array) -> list[Array]:
        """Reads what `put` wrote for a layer and a microbatch."""
        return [buffer[self._row(layer, microbatch)] for buffer in buffers[self._kinds.index(kind)]]

    def _row(self, layer: Array, microbatch: Array) -> Array:
        return jnp.asarray(self._rows)[microbatch, layer]


class Pipeline:
    """One batch's way through the pipeline, inside a `shard_map`, on a device's stored shards of the weights.

    `microbatch(index)` gives each of this data-parallel rank's `count` microbatches. `count` may be traced, and may
    then be less than the number that the schedule was made for. `arrays` are the weights as the optimizer shards them.
    They are cast to the compute dtype or FP8, all-gathered once here over `pipeline` and `data`, and are then called
    *resident*.
    """

    def __init__(
        self,
        model: PipelinedModel,
        schedule: Schedule,
        arrays: Arrays,
        microbatch: Callable[[Any], Context],
        count: int | Array,
    ) -> None:
        self._model = model
        self._schedule = schedule
        self._microbatch = microbatch
        self._count = count
        # These gathers happen once a step. Only the one over `fsdp` is left for each use of a layer.
        gather = functools.partial(gather_weight, axes=(PIPELINE, DATA))
        self._resident = self._map_layers(gather, model.cast_and_quantize(arrays))
        self._example_context = context = microbatch(0)
        self._training = context.mode == "train"
        # All layers of a kind have the same shapes, so one of them stands for all in tracing. A layer that is marked
        # `in_training`, such as multi-token prediction, runs only in training.
        self._example_layers = {
            layer.kind: number for number, layer in enumerate(model.layers) if self._training or not layer.in_training
        }
        self._passes = {kind: LayerPasses(model, kind, self._resident) for kind in self._example_layers}

        def first_carry() -> Arrays:
            passes = self._passes[model.layers[0].kind]
            (carry, _), _ = passes.apply(0, {}, passes.inputs(0, context))
            return carry

        self._zero_carry = _zeros(jax.eval_shape(first_carry))
        self._output_shapes: dict[LayerKind, LayerOutputs] = {
            kind: jax.eval_shape(functools.partial(self._passes[kind].forward, layer), self._zero_carry, context)
            for kind, layer in self._example_layers.items()
        }

    def statistics(self) -> Statistics:
        """Runs the forward passes alone, and returns the statistics, summed over microbatches and devices."""

        def forward_layer(kind: LayerKind, layer: Array, microbatch: Array, state: _State) -> _State:
            state, _ = self._forward_layer(kind, layer, microbatch, state)
            return state

        def tick(number: Array, state: _State) -> _State:
            job = self._jobs(self._schedule.forward, number)[0]  # A tick has only one.
            state = self._run_job(job, forward_layer, state)
            return state._replace(carry=self._send(state.carry))

        state = self._run_ticks(tick, self._initial_state(), self._schedule.forward)
        return self._model.layout.all_reduce(state.statistics, AXES)

    def gradients(self, reduce_dtype: DTypeLike, *, overlap: bool) -> tuple[Arrays, Statistics]:
        """Returns the gradients of all layers' losses, and the statistics, both summed over microbatches and devices.

        The microbatches must have the mode "train". Nothing is averaged here: their `inputs["loss_weights"]` normalise
        the loss. The gradients are float32, are reduce-scattered in `reduce_dtype`, and end up sharded as the weights
        are stored. Frozen weights and buffers get none, except that an FP8 amax history gets its update as one.

        With `overlap`, the sends run under computation, like Megatron's `overlap_p2p_comm`: the cotangent is sent
        during the next forward pass, and the carry during the backward pass. Without it, both end the tick.
        """
        model = self._model
        schedule = self._schedule
        defers_wgrad = schedule.weights.size > 0
        residual_pool = _Pool(model, schedule.forward, schedule.backward)
        operand_pool = _Pool(model, schedule.backward, schedule.weights)
        split_backwards, operand_shapes = self._split_backwards() if defers_wgrad else ({}, {})

        def forward_layer(kind: LayerKind, layer: Array, microbatch: Array, state: _State) -> _State:
            state, residuals = self._forward_layer(kind, layer, microbatch, state)
            return state._replace(residuals=residual_pool.put(state.residuals, kind, layer, microbatch, residuals))

        def backward_layer(kind: LayerKind, layer: Array, microbatch: Array, state: _State) -> _State:
            passes = self._passes[kind]
            residuals = residual_pool.take(state.residuals, kind, layer, microbatch)
            inputs = passes.inputs(layer, self._microbatch(microbatch))
            if defers_wgrad:
                cotangent, gradients, operands = split_backwards[kind].dgrad(residuals, inputs, state.cotangent)
                buffers = operand_pool.put(state.wgrad_operands, kind, layer, microbatch, operands)
                state = state._replace(wgrad_operands=buffers)
            else:
                cotangent, gradients = passes.backward(residuals, inputs, state.cotangent)
            totals = passes.add_gradients(state.gradients, layer, gradients, reduce_dtype)
            return state._replace(cotangent=cotangent, gradients=totals)

        def wgrad_layer(kind: LayerKind, layer: Array, microbatch: Array, state: _State) -> _State:
            operands = operand_pool.take(state.wgrad_operands, kind, layer, microbatch)
            gradients = split_backwards[kind].wgrad(operands)
            totals = self._passes[kind].add_gradients(state.gradients, layer, gradients, reduce_dtype)
            return state._replace(gradients=totals)

        def tick(number: Array, state: _State) -> _State:
            forward_jobs = self._jobs(schedule.forward, number)
            backward_jobs = self._jobs(schedule.backward, number)
            wgrad_jobs = self._jobs(schedule.weights, number)
            (forward_job,) = forward_jobs
            (backward_job,) = backward_jobs

            cotangent = state.cotangent
            if overlap:
                cotangent = self._send(cotangent, backward=True)
            state = self._run_job(forward_job, forward_layer, state)
            # The barrier makes the forward pass and any send beside it end before the backward pass begins.
            carry, cotangent = lax.optimization_barrier((state.carry, cotangent))
            if overlap:
                carry = self._send(carry)

            # The last stage starts from its loss alone, and ignores the cotangent that its rank has received. A job is
            # (microbatch, stage).
            last_stage = len(model.stages) - 1
            cotangent = jax.tree.map(lambda x: jnp.where(backward_job[1] == last_stage, 0, x), cotangent)
            state = self._run_job(backward_job, backward_layer, state._replace(cotangent=cotangent), reverse=True)
            if defers_wgrad:
                job_count = (wgrad_jobs[:, 0] >= 0).sum()  # This relies on the tick's idle slots coming last.
                state = lax.fori_loop(
                    0, job_count, lambda index, state: self._run_job(wgrad_jobs[index], wgrad_layer, state), state
                )
            if overlap:
                return state._replace(carry=carry)

            # The barriers put the two sends after all of the tick's computation, and one after the other.
            carry, cotangent, state = lax.optimization_barrier((carry, state.cotangent, state._replace(cotangent={})))
            carry, cotangent = lax.optimization_barrier((self._send(carry), cotangent))
            return state._replace(carry=carry, cotangent=self._send(cotangent, backward=True))

        def reduce(param: ParamSpec, gradient: Array) -> Array:
            """Reduce-scatters a gradient to the weight's stored shard, and all-reduces it over that shard's copies."""
            gradient = param.scatter(gradient, DATA, reduce_dtype)
            gradient = param.scatter(gradient, PIPELINE, reduce_dtype)
            return param.sum_copies(gradient, reduce_dtype)

        weights = model.differentiated(self._resident)
        state = self._initial_state()._replace(
            cotangent=self._zero_carry,
            gradients={key: jnp.zeros(weight.shape, jnp.float32) for key, weight in weights.items()},
            residuals=residual_pool.empty({kind: shapes.residuals for kind, shapes in self._output_shapes.items()}),
            wgrad_operands=operand_pool.empty(operand_shapes),
        )
        state = self._run_ticks(tick, state, schedule.weights if defers_wgrad else schedule.backward)
        return self._map_layers(reduce, state.gradients), model.layout.all_reduce(state.statistics, AXES)

    def _map_layers(self, function: Callable[[ParamSpec, Any], Any], arrays: Arrays) -> Arrays:
        """Applies a function of a spec and one layer's array to all arrays, and to all layers of a stack at once."""
        results = {}
        for key, array in arrays.items():
            param = self._model.param_specs[key]
            on_layer = functools.partial(function, param)
            results[key] = jax.vmap(on_layer)(array) if param.stacked else on_layer(array)
        return results

    def _split_backwards(self) -> tuple[dict[LayerKind, SplitBackward], dict[LayerKind, Any]]:
        """Splits each kind's backward pass into dgrad and wgrad. Also returns the shapes that pass between the two."""
        split_backwards = {}
        operand_shapes = {}
        for kind, layer in self._example_layers.items():
            passes = self._passes[kind]
            residuals = self._output_shapes[kind].residuals
            inputs = passes.inputs(layer, self._example_context)
            split = SplitBackward(passes.backward, residuals, inputs, self._zero_carry)
            split_backwards[kind] = split
            _, _, operand_shapes[kind] = jax.eval_shape(split.dgrad, residuals, inputs, self._zero_carry)
        return split_backwards, operand_shapes

    def _initial_state(self) -> _State:
        """Returns the state before the first tick, with only the fields that forward passes need."""
        stack_shapes = {module.label: module.stack_shape for module in self._model.blocks}
        shapes: Statistics = {}
        for outputs in self._output_shapes.values():
            shapes |= outputs.statistics
        statistics = {label: _zeros(by_name, *stack_shapes[label]) for label, by_name in shapes.items()}
        return _State(self._zero_carry, statistics, cotangent={}, gradients={}, residuals={}, wgrad_operands={})

    def _forward_layer(
        self, kind: LayerKind, layer: Array, microbatch: Array, state: _State
    ) -> tuple[_State, list[Array]]:
        """Runs one layer on the state's carry. Returns the new state and the layer's residuals."""
        passes = self._passes[kind]
        outputs = passes.forward(layer, state.carry, self._microbatch(microbatch))
        statistics = passes.add_statistics(state.statistics, layer, outputs.statistics)
        return state._replace(carry=outputs.carry, statistics=statistics), outputs.residuals

    def _jobs(self, table: np.ndarray, tick: Array) -> Array:
        """Returns this rank's jobs in a tick, as rows of (microbatch, stage). A microbatch of -1 is no job."""
        return jnp.asarray(table)[tick, self._model.layout.index(PIPELINE)]

    def _run_job(self, job: Array, visit: LayerVisitor, state: _State, *, reverse: bool = False) -> _State:
        """Calls `visit` on each layer of the job's stage, in order or in reverse. Does nothing if it is no job.

        The program holds the loops of all stages, each under a condition that says whether this stage has it. A loop
        repeats a `period`, which is a pattern of layer kinds. `layers_SRP` gives the layer's number by stage (S),
        repeat (R) and position in the period (P), and is -1 for a stage that skips the loop.
        """
        microbatch, stage = job
        direction = -1 if reverse else 1

        def run_loop(period: list[tuple[int, LayerKind]], layers_RP: Array, state: _State) -> _State:
            def run_repeat(state: _State, layers_P: Array) -> tuple[_State, None]:
                for position, kind in period[::direction]:
                    state = visit(kind, layers_P[position], microbatch, state)
                return state, None

            state, _ = lax.scan(run_repeat, state, layers_RP, reverse=reverse)
            return state

        for number, loop in list(enumerate(self._model.loops))[::direction]:
            period = [
                (position, kind)
                for position, kind in enumerate(loop.period)
                if self._training or not loop.in_training[position]
            ]
            if not period:
                continue
            layers_RP = jnp.asarray(loop.layers_SRP)[stage]
            is_job = (microbatch >= 0) & (microbatch < self._count)
            runs = is_job & (layers_RP[0, 0] >= 0)
            with jax.named_scope(f"stage_loop_{number}"):  # planning/hlo.py finds the loop by this name.
                state = lax.cond(runs, functools.partial(run_loop, period, layers_RP), lambda state: state, state)
        return state

    def _send(self, arrays: Arrays, *, backward: bool = False) -> Arrays:
        """Sends arrays to the next rank, or to the previous one, and returns those that this rank receives."""
        ranks = self._model.layout.pipeline
        # The last rank sends to the first only if each rank has several stages, as in the interleaved schedule.
        senders = min(ranks, len(self._model.stages) - 1)
        pairs = [(rank, (rank + 1) % ranks) for rank in range(senders)]
        if backward:
            pairs = [(receiver, sender) for sender, receiver in pairs]
        return lax.ppermute(arrays, PIPELINE, pairs)

    def _run_ticks(self, tick: Callable[[Array, _State], _State], state: _State, last_table: np.ndarray) -> _State:
        """Loops over the ticks, until the jobs of `last_table` are done for all `count` microbatches."""
        if isinstance(self._count, int):
            return lax.fori_loop(0, ticks_needed(last_table, self._count), tick, state)
        max_count = last_table[..., 0].max() + 1
        ticks_by_count = [ticks_needed(last_table, count) for count in range(max_count + 1)]
        return lax.fori_loop(0, jnp.asarray(ticks_by_count)[self._count], tick, state)
