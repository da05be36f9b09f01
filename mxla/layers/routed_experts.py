"""The weights of an MoE block's routed experts, applied through expert parallelism."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from mxla.kernels.moe.rows import Experts
from mxla.kernels.target import Kernels
from mxla.layers.linear import Fp8Scaling, normal
from mxla.sharding.context import cp_shard
from mxla.sharding.experts import mix
from mxla.sharding.layout import TENSOR, Layout
from mxla.sharding.tensor import sp_shard


class RoutedExperts(nnx.Module):
    """Takes the residual stream, and the choices (or -1) and their weights for whole sequences."""

    scaling: Fp8Scaling | None = None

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
            own = (x_BSD, sp_shard(choices_BSK, layout), sp_shard(gates_BSK, layout))
            x_TD, choices_TK, gates_TK = (x.reshape(-1, x.shape[2]) for x in own)
            return self._mix(x_TD, choices_TK, gates_TK, layout, kernels).reshape(x_BSD.shape)
        # Every tensor-parallel device has every token, and takes a share of them.
        tokens = math.prod(x_BSD.shape[:2])
        choices_BSK, gates_BSK = cp_shard(choices_BSK, layout), cp_shard(gates_BSK, layout)

        def share(x_BSN: Array, fill: int) -> Array:
            x_TN = jnp.pad(x_BSN.reshape(tokens, -1), [(0, -tokens % layout.tensor), (0, 0)], constant_values=fill)
            return x_TN.reshape(layout.tensor, -1, x_TN.shape[1])[layout.index(TENSOR)]

        y_TD = self._mix(share(x_BSD, 0), share(choices_BSK, -1), share(gates_BSK, 0), layout, kernels)
        return layout.all_gather(y_TD, TENSOR, 0)[:tokens].reshape(x_BSD.shape)

    def _mix(self, x_TD: Array, choices_TK: Array, gates_TK: Array, layout: Layout, kernels: Kernels) -> Array:
        experts = Experts(self.up[...], self.down[...])
        options: dict[str, Any] = {"float64": self.float64}
        if self.scaling is not None:
            options |= {"fp8": self.scaling.recipe, "amax_histories": self.scaling.histories}
        if self.up_bias is None or self.down_bias is None:
            return mix(x_TD, choices_TK, gates_TK, experts, self.activation, layout, kernels, **options)
        # The first bias is the weight of an input that is always 1. The second needs no expert.
        up_EDPF = jnp.concatenate([experts.up_EDPF, self.up_bias[...][:, None]], axis=1)
        experts = Experts(up_EDPF, jnp.pad(experts.down_EFD, [(0, 0), (0, 0), (0, 1)]))
        x_TD = jnp.pad(x_TD, [(0, 0), (0, 1)], constant_values=1)
        y_TD = mix(x_TD, choices_TK, gates_TK, experts, self.activation, layout, kernels, **options)
        weights_TE = (gates_TK[..., None] * (choices_TK[..., None] == jnp.arange(self.experts))).sum(axis=1)
        return y_TD[:, :-1] + weights_TE.astype(y_TD.dtype) @ self.down_bias[...]
