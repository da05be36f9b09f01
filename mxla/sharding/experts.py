"""Runs a mixture of experts under expert parallelism, without dropping tokens and in bounded memory.

XLA needs fixed shapes, but how many tokens a device's experts get is known only when the step runs. So the tokens reach
their experts through a buffer of fixed size, in as many *rounds* as the busiest device needs. The first round saves
what its backward pass needs. Further rounds, which only an uneven load brings, are recomputed in the backward pass.

`mix_experts` is the dispatch, the grouped matmuls and the combine of Megatron's `MoELayer`, after the router. `EXPERTS`
names the expert-parallel and expert-tensor-parallel axes together. A *tile* is the rows that the grouped matmul takes
at once, and a `Dispatcher` (`token_dispatcher.py`) moves one round's tokens to their experts and back.

In array names T is this device's tokens, K a token's chosen experts, R the rows of a round's buffer, D the model's
width, F an expert's hidden units, E or L this device's experts, G the devices of `EXPERTS`, P the parts of the up
projection (gate and value), and N an expert's tensor-parallel shards. L1 is L + 1.

A `Layout` has the parallel sizes and their collectives, like Megatron's `parallel_state`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mxla.kernels.fp8.experts import Fp8Experts, in_fp8
from mxla.kernels.fp8.scaling import Recipe
from mxla.kernels.moe.backends import ExpertKernels, expert_kernels
from mxla.kernels.moe.rows import ExpertRows, Experts
from mxla.kernels.remat import save_matmul_output
from mxla.kernels.target import Kernels
from mxla.sharding.layout import EXPERTS, Layout
from mxla.sharding.token_dispatcher import DISPATCHERS, Dispatcher, DispatchPlan, Exchange, make_dispatch_plan


def mix_experts(
    x_TD: Array,
    choices_TK: Array,
    gates_TK: Array,
    experts: Experts,
    activation: str,
    layout: Layout,
    kernels: Kernels,
    *,
    float64: bool = False,
    fp8: Recipe | None = None,
    amax_histories: Array | None = None,
) -> Array:
    """Returns for each token the sum of its chosen experts' outputs, each times its gate (routing probability).

    `choices_TK` numbers the experts of the whole model, and a negative entry is no choice. `experts` are this device's
    weights. With `float64`, each token's outputs are summed in that type. With `fp8`, the matmuls follow that recipe,
    and delayed scaling reads `amax_histories`. `kernels` has the chosen backends and describes the device.
    """
    tokens, top_k = choices_TK.shape
    local_experts = len(experts.up_EDPF)
    devices = layout.size(EXPERTS)
    choices_TK, gates_TK = _choose_all_shards(choices_TK, gates_TK, local_experts, layout.expert_tensor)
    if devices > 1:
        # Collectives run one at a time, so the gather of the weights must end before the exchange of tokens begins.
        choices_TK, _ = lax.optimization_barrier((choices_TK, lax.stop_gradient(experts)))

    even_load = choices_TK.size  # The rows that each device gets if all get equally many.
    rows_per_expert = even_load // local_experts  # The `xla` backend derives its tile size from this.
    backend = expert_kernels(kernels.moe, kernels.target, activation, rows_per_expert, x_TD.dtype, float64=float64)
    weights: Any = experts
    if fp8 is not None:
        backend = in_fp8(backend, kernels.moe, fp8, activation)
        weights = Fp8Experts(*experts, amax_histories)

    # The buffer holds `parallel.expert_buffer` times the even load. With `expert` at 1 every device gets every choice,
    # so the even load is also the worst. The planner's estimate, `MoeSpec.saved_bytes`, repeats this sizing.
    worst_load = devices * tokens * min(top_k, local_experts)
    rows = worst_load if layout.expert == 1 else min(math.ceil(layout.expert_buffer * even_load), worst_load)
    # Each expert's rows begin at a multiple of the tile, so each may need almost a tile of padding.
    max_padding = min(local_experts, rows) * (backend.tile - 1)
    capacity = (rows + max_padding) // backend.tile * backend.tile
    has_ragged_all_to_all = kernels.target.gpu and kernels.ragged_all_to_all
    rounds = _Rounds(
        exchange=Exchange(layout, backend.tile, capacity, backend.gather_sum, has_ragged_all_to_all),
        backend=backend,
        # A single device exchanges nothing, and the all-gather dispatcher then only permutes its tokens.
        dispatcher_type=DISPATCHERS[layout.dispatcher if devices > 1 else "all_gather"],
        one_is_enough=rows == worst_load,
    )
    # The plan says on which device, and in which row there, each choice is computed.
    plan = make_dispatch_plan(choices_TK, local_experts, backend.tile, layout)
    return _mix_in_rounds(rounds, x_TD, gates_TK, weights, plan)


def _choose_all_shards(choices_TK: Array, gates_TK: Array, local_experts: int, shards: int) -> tuple[Array, Array]:
    """Turns each choice into one for each of the expert's tensor-parallel shards, with the same gate.

    An expert's output is the sum of its shards' outputs, so a shard can be treated as an expert of its own. The new
    choices are numbered `device * local_experts + expert`, and are -1 where there was no choice.
    """
    devices_TKN = (choices_TK // local_experts * shards)[..., None] + jnp.arange(shards)
    no_choice_TK1 = choices_TK[..., None] < 0
    choices_TKN = jnp.where(no_choice_TK1, -1, devices_TKN * local_experts + choices_TK[..., None] % local_experts)
    return choices_TKN.reshape(len(choices_TK), -1), gates_TK.repeat(shards, axis=1)


@dataclasses.dataclass(frozen=True, eq=False)
class _Rounds:
    """Runs the rounds of one layer. It holds only what is static."""

    exchange: Exchange
    backend: ExpertKernels  # The kernels for the grouped matmuls.
    dispatcher_type: type[Dispatcher]
    one_is_enough: bool  # The buffer holds the worst load, so that no further round is compiled.

    def dispatcher(self, plan: DispatchPlan, number: Array | int) -> Dispatcher:
        """Returns the dispatcher of the round with this number."""
        return self.dispatcher_type(self.exchange, plan, number)

    def forward(
        self, dispatcher: Dispatcher, x_TD: Array, gates_TK: Array, experts: Experts
    ) -> tuple[Array, ExpertRows, Array]:
        """Dispatches one round's tokens and runs the experts on them.

        Returns the outputs, not yet combined, and for `backward` the experts' inputs and their up projections.
        """
        # The rows sorted by expert, their gates, and the tile at which each expert's rows begin.
        work = ExpertRows(dispatcher.dispatch(x_TD), dispatcher.dispatch_gates(gates_TK), dispatcher.edges_L1)
        y_RD, up_RF = self.backend.forward(work, experts)
        return y_RD, work, up_RF

    def backward(self, dispatcher: Dispatcher, work: ExpertRows, up_RF: Array, experts: Experts, dy_TD: Array) -> tuple:
        """Returns one round's part of the gradients of the tokens, the gates and the experts' weights."""
        dx_RD, d_gates_R, d_experts = self.backend.backward(work, experts, up_RF, dispatcher.dispatch(dy_TD))
        return dispatcher.combine(dx_RD), dispatcher.combine_gates(d_gates_R), d_experts

    def add_further_rounds[T](self, plan: DispatchPlan, first_result: T, run_round: Callable[[Dispatcher], T]) -> T:
        """Adds to the first round's result those of as many further rounds as the busiest device needs.

        All devices that share the experts know all loads from the plan, and so take the same number of rounds.
        """
        if self.one_is_enough:
            return first_result

        def add_round(number: Array, total: T) -> T:
            return jax.tree.map(jnp.add, total, run_round(self.dispatcher(plan, number)))

        max_tiles = plan.edges_GL1[:, -1].max()  # The last column has the tiles of rows that each device computes.
        round_count = -(-max_tiles * self.exchange.tile // self.exchange.capacity)  # Rounded up.
        with jax.named_scope("further_rounds"):  # The planner finds the loop by this name in the HLO.
            return lax.fori_loop(1, round_count, add_round, first_result)


class _Residuals(NamedTuple):
    """What the forward pass saves for the backward pass: its inputs, and the first round's activations."""

    x_TD: Array
    gates_TK: Array
    experts: Experts
    plan: DispatchPlan
    work: ExpertRows
    up_RF: Array


def _forward(
    rounds: _Rounds, x_TD: Array, gates_TK: Array, experts: Experts, plan: DispatchPlan
) -> tuple[Array, _Residuals]:
    """Runs all rounds, and saves the activations of the first."""

    def run_round(dispatcher: Dispatcher) -> Array:
        y_RD, _, _ = rounds.forward(dispatcher, x_TD, gates_TK, experts)
        return dispatcher.combine(y_RD)

    # Activation checkpointing keeps the values that are marked like this wherever it keeps the matmuls' outputs.
    plan = jax.tree.map(save_matmul_output, plan)
    dispatcher = rounds.dispatcher(plan, 0)
    y_RD, work, up_RF = rounds.forward(dispatcher, x_TD, gates_TK, experts)
    y_TD = rounds.add_further_rounds(plan, dispatcher.combine(y_RD), run_round)
    work, up_RF = jax.tree.map(save_matmul_output, (work, up_RF))
    return y_TD, _Residuals(x_TD, gates_TK, experts, plan, work, up_RF)


def _backward(rounds: _Rounds, residuals: _Residuals, dy_TD: Array) -> tuple:
    """Returns the gradients of the tokens, the gates and the experts' weights, summed over all rounds."""
    x_TD, gates_TK, experts, plan, first_work, first_up_RF = residuals

    def recompute_round(dispatcher: Dispatcher) -> tuple:
        _, work, up_RF = rounds.forward(dispatcher, x_TD, gates_TK, experts)
        return rounds.backward(dispatcher, work, up_RF, experts, dy_TD)

    first_gradients = rounds.backward(rounds.dispatcher(plan, 0), first_work, first_up_RF, experts, dy_TD)
    dx_TD, d_gates_TK, d_experts = rounds.add_further_rounds(plan, first_gradients, recompute_round)
    return dx_TD, d_gates_TK, d_experts, None  # The plan has no gradient.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mix_in_rounds(rounds: _Rounds, x_TD: Array, gates_TK: Array, experts: Experts, plan: DispatchPlan) -> Array:
    """Runs all rounds. Its backward pass is written out, since JAX cannot differentiate a loop of unknown length."""
    y_TD, _ = _forward(rounds, x_TD, gates_TK, experts, plan)
    return y_TD


_mix_in_rounds.defvjp(_forward, _backward)
