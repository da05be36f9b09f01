"""Runs a mixture of experts under expert parallelism, without dropping tokens and in bounded memory.

XLA needs fixed shapes, but how many tokens a device's experts get is known only when the step runs. So the tokens reach
their experts through a buffer of fixed size, in as many *rounds* as the busiest device needs. The first round saves
what its backward pass needs. Further rounds, which only an uneven load brings, are recomputed in the backward pass.

With `layout.expert_overlap`, the tokens are dealt into *parts*, each with its own plan and buffer. One part's exchange
can then run under another's matmuls, and `runtime/overlap.py` puts them in that order.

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

from mxla.config.activation import Activation
from mxla.kernels.fp8.experts import Fp8Experts, in_fp8
from mxla.kernels.fp8.recipe import GRADIENT, Recipe
from mxla.kernels.moe.backends import ExpertKernels, expert_kernels
from mxla.kernels.moe.rows import ExpertRows, Experts
from mxla.kernels.remat import save_matmul_output
from mxla.kernels.target import Kernels
from mxla.sharding.exchange import Exchange
from mxla.sharding.layout import EXPERTS, Layout
from mxla.sharding.node_dispatcher import OncePerNodeDispatcher, fits_two_hops
from mxla.sharding.token_dispatcher import (
    AllGatherDispatcher,
    AllToAllDispatcher,
    Dispatcher,
    DispatchPlan,
    OncePerDeviceDispatcher,
    make_dispatch_plan,
)

# By the value of `parallel.dispatcher`.
_DISPATCHERS: dict[str, type[Dispatcher]] = {
    "all_gather": AllGatherDispatcher,
    "all_to_all": AllToAllDispatcher,
    "once_per_device": OncePerDeviceDispatcher,
    "once_per_node": AllToAllDispatcher,  # Only the first round takes two hops.
}


def mix_experts(
    x_TD: Array,
    choices_TK: Array,
    gates_TK: Array,
    experts: Experts,
    activation: Activation,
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
    parts = math.gcd(layout.expert_overlap, len(x_TD))
    tokens = len(x_TD) // parts
    top_k = choices_TK.shape[1]
    local_experts = len(experts.up_EDPF)
    devices = layout.size(EXPERTS)
    choices_TK, gates_TK = _choose_all_shards(choices_TK, gates_TK, local_experts, layout.expert_tensor)
    if devices > 1:
        # Collectives run one at a time, so the gather of the weights must end before the exchange of tokens begins.
        choices_TK, _ = lax.optimization_barrier((choices_TK, lax.stop_gradient(experts)))

    even_load = choices_TK.size // parts  # The rows of a part that each device gets if all get equally many.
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
        exchange=Exchange(layout, backend.tile, capacity, backend.gather_sum, fp8, has_ragged_all_to_all),
        backend=backend,
        # A single device exchanges nothing, and the all-gather dispatcher then only permutes its tokens.
        dispatcher_type=_DISPATCHERS[layout.dispatcher if devices > 1 else "all_gather"],
        one_is_enough=rows == worst_load and not layout.has_two_hops,
    )
    # The parts take turns at the tokens, so that they have like loads. A plan says on which device, and in which row
    # there, each choice is computed.
    dealt = []
    for number in range(parts):
        x, gates, choices = (lax.slice_in_dim(array, number, None, parts) for array in (x_TD, gates_TK, choices_TK))
        dealt.append(_Part(x, gates, make_dispatch_plan(choices, local_experts, backend.tile, layout)))
    outputs = _mix_in_rounds(rounds, dealt, weights)
    return outputs[0] if parts == 1 else jnp.stack(outputs, axis=1).reshape(x_TD.shape)


def _choose_all_shards(choices_TK: Array, gates_TK: Array, local_experts: int, shards: int) -> tuple[Array, Array]:
    """Turns each choice into one for each of the expert's tensor-parallel shards, with the same gate.

    An expert's output is the sum of its shards' outputs, so a shard can be treated as an expert of its own. The new
    choices are numbered `device * local_experts + expert`, and are -1 where there was no choice.
    """
    devices_TKN = (choices_TK // local_experts * shards)[..., None] + jnp.arange(shards)
    no_choice_TK1 = choices_TK[..., None] < 0
    choices_TKN = jnp.where(no_choice_TK1, -1, devices_TKN * local_experts + choices_TK[..., None] % local_experts)
    return choices_TKN.reshape(len(choices_TK), -1), gates_TK.repeat(shards, axis=1)


class _Part(NamedTuple):
    """Some of this device's tokens, with their gates and the plan of their dispatch."""

    x_TD: Array
    gates_TK: Array
    plan: DispatchPlan


class _Saved(NamedTuple):
    """What a part's round leaves for its backward pass."""

    work: ExpertRows
    up_RF: Array


@dataclasses.dataclass(frozen=True, eq=False)
class _Rounds:
    """Runs the rounds of one layer. It holds only what is static."""

    exchange: Exchange
    backend: ExpertKernels  # The kernels for the grouped matmuls.
    dispatcher_type: type[Dispatcher]
    one_is_enough: bool  # The buffer holds the worst load, so that no further round is compiled.

    def count(self, parts: list[_Part]) -> Array:
        """Returns the rounds that the busiest device needs. All devices know all loads from the plans, and so agree."""
        # The last column has the tiles of rows that each device computes.
        max_tiles = jnp.stack([part.plan.edges_GL1[:, -1] for part in parts]).max()
        return -(-max_tiles * self.exchange.tile // self.exchange.capacity)  # Rounded up.

    def first(self, parts: list[_Part]) -> tuple[list[Dispatcher], Array | int]:
        """Returns each part's dispatcher for the first round, and the number of the round that is to follow."""
        if not self.exchange.layout.has_two_hops:
            return [self.dispatcher_type(self.exchange, part.plan, 0) for part in parts], 1
        # If a forwarder would overflow, this round is an empty one past the last, and the further rounds do it all.
        fits = jnp.stack([fits_two_hops(self.exchange, part.plan) for part in parts]).all()
        number = jnp.where(fits, 0, self.count(parts))
        return [OncePerNodeDispatcher(self.exchange, part.plan, number) for part in parts], fits.astype(jnp.int32)

    def forward(self, dispatcher: Dispatcher, part: _Part, experts: Experts) -> tuple[Array, _Saved]:
        """Dispatches one round's tokens, runs the experts on them, and combines their outputs."""
        # The rows sorted by expert, their gates, and the tile at which each expert's rows begin.
        work = ExpertRows(dispatcher.dispatch(part.x_TD), dispatcher.dispatch_gates(part.gates_TK), dispatcher.edges_L1)
        y_RD, up_RF = self.backend.forward(work, experts)
        return dispatcher.combine(y_RD), _Saved(work, up_RF)

    def backward(
        self, dispatchers: list[Dispatcher], saved: list[_Saved], experts: Experts, cotangents: list[Array]
    ) -> tuple[list[tuple[Array, Array]], list[Experts]]:
        """Returns one round's gradients of each part: of its tokens and gates, and of the experts' weights."""
        by_part = []
        of_weights = []
        for dispatcher, (work, up_RF), dy_TD in zip(dispatchers, saved, cotangents, strict=True):
            dy_RD = dispatcher.dispatch(dy_TD, GRADIENT)
            dx_RD, d_gates_R, d_experts = self.backend.backward(work, experts, up_RF, dy_RD)
            by_part.append((dispatcher.combine(dx_RD), dispatcher.combine_gates(d_gates_R)))
            of_weights.append(d_experts)
        return by_part, of_weights

    def add_further_rounds[T](
        self, parts: list[_Part], start: Array | int, first_result: T, run_round: Callable[[list[Dispatcher]], T]
    ) -> T:
        """Adds to the first round's result those of the rounds from `start` on."""
        if self.one_is_enough:
            return first_result

        def add_round(number: Array, total: T) -> T:
            dispatchers = [self.dispatcher_type(self.exchange, part.plan, number) for part in parts]
            return jax.tree.map(jnp.add, total, run_round(dispatchers))

        count = self.count(parts)
        with jax.named_scope("further_rounds"):  # The planner finds the loop by this name in the HLO.
            return lax.fori_loop(start, count, add_round, first_result)


def _sum[T](trees: list[T]) -> T:
    return jax.tree.map(lambda *terms: functools.reduce(jnp.add, terms), *trees)


type _Residuals = tuple[list[_Part], Experts, list[_Saved]]  # The inputs, and the first round's activations.


def _forward(rounds: _Rounds, parts: list[_Part], experts: Experts) -> tuple[list[Array], _Residuals]:
    """Runs all rounds, and saves the activations of the first."""

    def run_round(dispatchers: list[Dispatcher]) -> tuple[list[Array], list[_Saved]]:
        results = [
            rounds.forward(dispatcher, part, experts) for dispatcher, part in zip(dispatchers, parts, strict=True)
        ]
        return [y_TD for y_TD, _ in results], [saved for _, saved in results]

    # Activation checkpointing keeps the values that are marked like this wherever it keeps the matmuls' outputs.
    parts = [part._replace(plan=jax.tree.map(save_matmul_output, part.plan)) for part in parts]
    dispatchers, start = rounds.first(parts)
    outputs, saved = run_round(dispatchers)
    outputs = rounds.add_further_rounds(parts, start, outputs, lambda dispatchers: run_round(dispatchers)[0])
    return outputs, (parts, experts, jax.tree.map(save_matmul_output, saved))


def _backward(rounds: _Rounds, residuals: _Residuals, cotangents: list[Array]) -> tuple:
    """Returns the gradients of the tokens, the gates and the experts' weights, summed over all rounds."""
    parts, experts, first_saved = residuals

    def recompute_round(dispatchers: list[Dispatcher]) -> tuple:
        saved = [
            rounds.forward(dispatcher, part, experts)[1] for dispatcher, part in zip(dispatchers, parts, strict=True)
        ]
        by_part, of_weights = rounds.backward(dispatchers, saved, experts, cotangents)
        return by_part, _sum(of_weights)

    dispatchers, start = rounds.first(parts)
    by_part, (d_experts, *of_other_parts) = rounds.backward(dispatchers, first_saved, experts, cotangents)
    by_part, d_experts = rounds.add_further_rounds(parts, start, (by_part, d_experts), recompute_round)
    d_experts = _sum([d_experts, *of_other_parts])  # After the loop, this sum fuses with the gradients' accumulation.
    no_gradient: Any = None  # A plan has none.
    return [_Part(dx_TD, d_gates_TK, no_gradient) for dx_TD, d_gates_TK in by_part], d_experts


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mix_in_rounds(rounds: _Rounds, parts: list[_Part], experts: Experts) -> list[Array]:
    """Returns each part's output. Its backward pass is written out, since JAX cannot differentiate the rounds' loop."""
    outputs, _ = _forward(rounds, parts, experts)
    return outputs


_mix_in_rounds.defvjp(_forward, _backward)
