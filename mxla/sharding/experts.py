"""Expert parallelism without dropped tokens, in bounded memory.

Rows reach their experts through a buffer of fixed size, in as many rounds as the busiest device needs. The first round
keeps what its backward pass needs. Any others, which only an uneven load brings, are computed again.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from mxla.kernels.fp8.experts import Fp8Experts, in_fp8
from mxla.kernels.fp8.scaling import Recipe
from mxla.kernels.moe.backends import Backend, backend_of
from mxla.kernels.moe.rows import Experts, Work
from mxla.kernels.remat import save_matmul_output
from mxla.kernels.target import Kernels
from mxla.sharding.layout import EXPERTS, Layout
from mxla.sharding.token_dispatcher import DISPATCHERS, AllGather, DispatchPlan, Exchange, plan


def mix(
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
    """The sum of each token's chosen experts, times their gates. `experts` are this device's."""
    (tokens, top_k), local, shards = choices_TK.shape, len(experts.up_EDPF), layout.expert_tensor
    # Each shard of an expert's hidden units is an expert of its own, which the token chooses too.
    devices_TKN = (choices_TK // local * shards)[..., None] + jnp.arange(shards)
    choices_TK = jnp.where(choices_TK[..., None] < 0, -1, devices_TKN * local + choices_TK[..., None] % local)
    choices_TK, gates_TK = choices_TK.reshape(tokens, -1), gates_TK.repeat(shards, axis=1)

    devices, even = layout.size(EXPERTS), choices_TK.size
    if devices > 1:  # Collectives run one at a time, so the weights' gather must end before the exchange begins.
        choices_TK = lax.optimization_barrier((choices_TK, lax.stop_gradient(experts)))[0]
    backend = backend_of(kernels.moe, kernels.target, activation, even // local, float64=float64)
    weights: Any = experts
    if fp8 is not None:
        backend = in_fp8(backend, kernels.moe, fp8, activation)
        weights = Fp8Experts(*experts, amax_histories)
    most = devices * tokens * min(top_k, local)
    rows = most if layout.expert == 1 else min(math.ceil(layout.expert_buffer * even), most)
    tiles = (rows + min(local, rows) * (backend.tile - 1)) // backend.tile
    native = kernels.target.gpu and kernels.ragged_all_to_all
    exchange = Exchange(layout, backend.tile, tiles * backend.tile, backend.gather_sum, native)
    rounds = _Rounds(exchange, backend, DISPATCHERS[layout.dispatcher] if devices > 1 else AllGather, rows == most)
    return _mix(rounds, x_TD, gates_TK, weights, plan(choices_TK, local, backend.tile, layout))


@dataclasses.dataclass(frozen=True, eq=False)
class _Rounds:
    exchange: Exchange
    backend: Backend
    dispatcher: type[AllGather]
    single: bool  # No load can need a second.

    def compute(self, route: AllGather, x_TD: Array, gates_TK: Array, experts: Experts) -> tuple[Array, Work, Array]:
        work = Work(route.dispatch(x_TD), route.dispatch_gates(gates_TK), route.edges_L1)
        y_RD, up_RF = self.backend.forward(work, experts)
        return y_RD, work, up_RF

    def gradients(self, route: AllGather, work: Work, up_RF: Array, experts: Experts, dy_TD: Array) -> tuple:
        dx_RD, d_gates_R, d_experts = self.backend.backward(work, experts, up_RF, route.dispatch(dy_TD))
        return route.combine(dx_RD), route.combine_gates(d_gates_R), d_experts

    def add_others[T](self, plan: DispatchPlan, first: T, visit: Callable[[AllGather], T]) -> T:
        """All devices that share the experts have the same plan, and so take the same number of rounds."""
        if self.single:
            return first

        def add(number: Array, total: T) -> T:
            return jax.tree.map(jnp.add, total, visit(self.dispatcher(self.exchange, plan, number)))

        count = -(-plan.edges_GL1[:, -1].max() * self.exchange.tile // self.exchange.capacity)
        with jax.named_scope("further_rounds"):
            return lax.fori_loop(1, count, add, first)


def _forward(
    rounds: _Rounds, x_TD: Array, gates_TK: Array, experts: Experts, plan: DispatchPlan
) -> tuple[Array, tuple]:
    plan = jax.tree.map(save_matmul_output, plan)
    route = rounds.dispatcher(rounds.exchange, plan, 0)
    y_RD, work, up_RF = rounds.compute(route, x_TD, gates_TK, experts)
    y_TD = rounds.add_others(
        plan, route.combine(y_RD), lambda route: route.combine(rounds.compute(route, x_TD, gates_TK, experts)[0])
    )
    return y_TD, (x_TD, gates_TK, experts, plan, *jax.tree.map(save_matmul_output, (work, up_RF)))


def _backward(rounds: _Rounds, saved: tuple, dy_TD: Array) -> tuple:
    x_TD, gates_TK, experts, plan, work, up_RF = saved

    def again(route: AllGather) -> Any:
        return rounds.gradients(route, *rounds.compute(route, x_TD, gates_TK, experts)[1:], experts, dy_TD)

    first = rounds.gradients(rounds.dispatcher(rounds.exchange, plan, 0), work, up_RF, experts, dy_TD)
    return *rounds.add_others(plan, first, again), None


_mix = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0,))
_mix.defvjp(_forward, _backward)
