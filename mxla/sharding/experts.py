"""Expert parallelism without dropped tokens, in bounded memory.

Rows reach their experts through a buffer of fixed size, in as many rounds as the busiest device needs. The first round
keeps what its backward pass needs. Any others, which only an uneven load brings, are computed again.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from mxla.kernels.fp8.experts import Fp8Experts, in_fp8
from mxla.kernels.moe.backends import Backend, backend_of
from mxla.kernels.moe.rows import Experts, Work
from mxla.kernels.residuals import name_projection
from mxla.kernels.target import Kernels
from mxla.sharding.context import own_tokens
from mxla.sharding.exchange import DISPATCHERS, AllGather, Exchange, Plan, plan
from mxla.sharding.layout import EXPERTS, TENSOR, Layout
from mxla.sharding.tensor import Scaling, normal, stream_part


class RoutedExperts(nnx.Module):
    """Takes the residual stream, and the choices (or -1) and their weights for whole sequences."""

    scaling: Scaling | None = None

    def __init__(
        self,
        shape: tuple[int, int, int, int],
        activation: str,
        *,
        bias: bool,
        stds: tuple[float, float],
        float64: bool,
        rngs: nnx.Rngs,
    ) -> None:
        experts, width, parts, hidden = shape
        self.activation, self.float64, self.experts = activation, float64, experts
        split = functools.partial(nnx.Param, expert=True)
        self.up = split(normal(rngs, shape, stds[0]), role="matrix", tensor_dim=3, fused=(2, range(1, parts)))
        self.down = split(normal(rngs, (experts, hidden, width), stds[1]), role="matrix", tensor_dim=1)
        self.up_bias = split(jnp.zeros((experts, parts, hidden)), role="bias", tensor_dim=2) if bias else None
        self.down_bias = nnx.Param(jnp.zeros((experts, width)), role="bias") if bias else None

    def __call__(self, x_BSD: Array, choices_BSK: Array, gates_BSK: Array, layout: Layout, kernels: Kernels) -> Array:
        if layout.sequence or layout.tensor == 1:
            own = (x_BSD, stream_part(choices_BSK, layout), stream_part(gates_BSK, layout))
            x_TD, choices_TK, gates_TK = (x.reshape(-1, x.shape[2]) for x in own)
            return self._mix(x_TD, choices_TK, gates_TK, layout, kernels).reshape(x_BSD.shape)
        # Every tensor-parallel device has every token, and takes a share of them.
        tokens = math.prod(x_BSD.shape[:2])
        choices_BSK, gates_BSK = own_tokens(choices_BSK, layout), own_tokens(gates_BSK, layout)

        def share(x_BSN: Array, fill: int) -> Array:
            x_TN = jnp.pad(x_BSN.reshape(tokens, -1), [(0, -tokens % layout.tensor), (0, 0)], constant_values=fill)
            return x_TN.reshape(layout.tensor, -1, x_TN.shape[1])[layout.index(TENSOR)]

        y_TD = self._mix(share(x_BSD, 0), share(choices_BSK, -1), share(gates_BSK, 0), layout, kernels)
        return layout.gather(y_TD, TENSOR, 0)[:tokens].reshape(x_BSD.shape)

    def _mix(self, x_TD: Array, choices_TK: Array, gates_TK: Array, layout: Layout, kernels: Kernels) -> Array:
        experts = Experts(self.up[...], self.down[...])
        options: dict[str, Any] = {"float64": self.float64, "scaling": self.scaling}
        if self.up_bias is None or self.down_bias is None:
            return mix(x_TD, choices_TK, gates_TK, experts, self.activation, layout, kernels, **options)
        # The first bias is the weight of an input that is always 1. The second needs no expert.
        up_EDPF = jnp.concatenate([experts.up_EDPF, self.up_bias[...][:, None]], axis=1)
        experts = Experts(up_EDPF, jnp.pad(experts.down_EFD, [(0, 0), (0, 0), (0, 1)]))
        x_TD = jnp.pad(x_TD, [(0, 0), (0, 1)], constant_values=1)
        y_TD = mix(x_TD, choices_TK, gates_TK, experts, self.activation, layout, kernels, **options)
        weights_TE = (gates_TK[..., None] * (choices_TK[..., None] == jnp.arange(self.experts))).sum(axis=1)
        return y_TD[:, :-1] + weights_TE.astype(y_TD.dtype) @ self.down_bias[...]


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
    scaling: Scaling | None = None,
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
    if scaling is not None:
        backend, weights = (
            in_fp8(backend, kernels.moe, scaling.recipe, activation),
            Fp8Experts(*experts, scaling.histories),
        )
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
        work = Work(route.send(x_TD), route.send_gates(gates_TK), route.edges_L1)
        y_RD, up_RF = self.backend.forward(work, experts)
        return y_RD, work, up_RF

    def gradients(self, route: AllGather, work: Work, up_RF: Array, experts: Experts, dy_TD: Array) -> tuple:
        dx_RD, d_gates_R, d_experts = self.backend.backward(work, experts, up_RF, route.send(dy_TD))
        return route.bring_back(dx_RD), route.return_gates(d_gates_R), d_experts

    def add_others[T](self, plan: Plan, first: T, visit: Callable[[AllGather], T]) -> T:
        """All devices that share the experts have the same plan, and so take the same number of rounds."""
        if self.single:
            return first

        def add(number: Array, total: T) -> T:
            return jax.tree.map(jnp.add, total, visit(self.dispatcher(self.exchange, plan, number)))

        count = -(-plan.edges_GL1[:, -1].max() * self.exchange.tile // self.exchange.capacity)
        with jax.named_scope("further_rounds"):
            return lax.fori_loop(1, count, add, first)


def _forward(rounds: _Rounds, x_TD: Array, gates_TK: Array, experts: Experts, plan: Plan) -> tuple[Array, tuple]:
    plan = jax.tree.map(name_projection, plan)
    route = rounds.dispatcher(rounds.exchange, plan, 0)
    y_RD, work, up_RF = rounds.compute(route, x_TD, gates_TK, experts)
    y_TD = rounds.add_others(
        plan, route.bring_back(y_RD), lambda route: route.bring_back(rounds.compute(route, x_TD, gates_TK, experts)[0])
    )
    return y_TD, (x_TD, gates_TK, experts, plan, *jax.tree.map(name_projection, (work, up_RF)))


def _backward(rounds: _Rounds, saved: tuple, dy_TD: Array) -> tuple:
    x_TD, gates_TK, experts, plan, work, up_RF = saved

    def again(route: AllGather) -> Any:
        return rounds.gradients(route, *rounds.compute(route, x_TD, gates_TK, experts)[1:], experts, dy_TD)

    first = rounds.gradients(rounds.dispatcher(rounds.exchange, plan, 0), work, up_RF, experts, dy_TD)
    return *rounds.add_others(plan, first, again), None


_mix = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0,))
_mix.defvjp(_forward, _backward)
