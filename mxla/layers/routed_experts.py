"""The weights of an MoE block's routed experts, applied through expert parallelism.

With `mix_experts`, which moves the tokens, this is Megatron's `GroupedMLP` and its token dispatcher. The router gives
each token its *choices* (expert numbers) and *gates* (routing probabilities). `MoeSpec` in `config/blocks/mlp.py` lists
the same parameter names and shapes, and must change with them.

In array names B is the batch, S the sequence, T the flattened tokens, D the hidden size, K a token's choices, E the
experts, F an expert's hidden units, P the parts of the up projection (2 in SwiGLU), and N either D or K.

A `Layout` has the parallel sizes and their collectives, like Megatron's `parallel_state`.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from mxla.config.blocks.mlp import MoeSpec
from mxla.kernels.moe.grouped import TILE
from mxla.kernels.moe.rows import Experts
from mxla.kernels.target import Kernels
from mxla.layers.adapters import ExpertAdapters, adapted
from mxla.layers.linear import Fp8Scaling, normal
from mxla.sharding.context import cp_shard
from mxla.sharding.experts import mix_experts
from mxla.sharding.layout import TENSOR, Layout
from mxla.sharding.tensor import sp_shard


class RoutedExperts(nnx.Module):
    """Sends each token to its chosen experts, and sums their outputs weighted by the gates."""

    scaling: Fp8Scaling | None = None  # Set when the model is converted to FP8.
    adapter: ExpertAdapters | None = None  # Set by `layers/lora.py`.

    def __init__(self, spec: MoeSpec, rngs: nnx.Rngs) -> None:
        self.activation = spec.activation
        self.float64 = spec.moe.precision == "float64"
        self.num_experts = experts = spec.moe.experts
        parts = spec.up_parts
        width = spec.dispatched_width
        # `expert` shards dimension 0 by expert parallelism, `tensor_dim` is split by expert tensor parallelism, and
        # `fused` has the dimension along which the parts are joined and where each further part begins, so that the
        # Muon optimizer can treat each as a matrix of its own.
        expert_param = functools.partial(nnx.Param, expert=True)
        up_EDPF = normal(rngs, (experts, width, parts, spec.ffn_dim), spec.init_std)
        self.up = expert_param(up_EDPF, role="matrix", tensor_dim=3, fused=(2, range(1, parts)))
        down_EFD = normal(rngs, (experts, spec.ffn_dim, width), spec.output_std)
        self.down = expert_param(down_EFD, role="matrix", tensor_dim=1)
        self.up_bias = (
            expert_param(jnp.zeros((experts, parts, spec.ffn_dim)), role="bias", tensor_dim=2) if spec.bias else None
        )
        # This is no expert parameter: it is added on the token's own device, which needs it for all experts.
        self.down_bias = nnx.Param(jnp.zeros((experts, width)), role="bias") if spec.bias else None

    def __call__(self, x_BSD: Array, choices_BSK: Array, gates_BSK: Array, layout: Layout, kernels: Kernels) -> Array:
        """Returns the experts' weighted sum for `x_BSD`, which is this device's part of the residual stream.

        The choices and gates are those of whole sequences, from which `cp_shard` takes this context-parallel rank's
        tokens, and `sp_shard` this device's share of those. A choice of -1 sends the token to no expert.
        """
        tensor_ranks_have_own_tokens = layout.sequence or layout.tensor == 1
        if tensor_ranks_have_own_tokens:
            local = (x_BSD, sp_shard(choices_BSK, layout), sp_shard(gates_BSK, layout))
            x_TD, choices_TK, gates_TK = (array.reshape(-1, array.shape[2]) for array in local)
            return self._apply(x_TD, choices_TK, gates_TK, layout, kernels).reshape(x_BSD.shape)

        # Without sequence parallelism every tensor-parallel rank has every token, so each takes a slice of them.
        tokens = math.prod(x_BSD.shape[:2])
        choices_BSK = cp_shard(choices_BSK, layout)
        gates_BSK = cp_shard(gates_BSK, layout)

        def local_slice(x_BSN: Array, fill: int) -> Array:
            """Returns this tensor-parallel rank's share of the tokens, after padding them with `fill`."""
            x_TN = jnp.pad(x_BSN.reshape(tokens, -1), [(0, -tokens % layout.tensor), (0, 0)], constant_values=fill)
            return x_TN.reshape(layout.tensor, -1, x_TN.shape[1])[layout.index(TENSOR)]

        x_TD = local_slice(x_BSD, fill=0)
        y_TD = self._apply(x_TD, local_slice(choices_BSK, fill=-1), local_slice(gates_BSK, fill=0), layout, kernels)
        return layout.all_gather(y_TD, TENSOR, dim=0)[:tokens].reshape(x_BSD.shape)

    def _weights(self) -> Experts:
        """Returns this device's weights. The kernels fuse the activation, so LoRA's update goes into the weights.

        The sums are not kept for the backward pass, which computes them again.
        """
        if self.adapter is None:
            return Experts(self.up[...], self.down[...])
        return Experts(adapted(self.up, self.adapter.up), adapted(self.down, self.adapter.down))

    def _apply(self, x_TD: Array, choices_TK: Array, gates_TK: Array, layout: Layout, kernels: Kernels) -> Array:
        """Dispatches this device's tokens, runs the experts and combines their outputs."""
        experts = self._weights()
        options: dict[str, Any] = {"float64": self.float64}
        if self.scaling is not None:
            options |= {"fp8": self.scaling.recipe, "amax_histories": self.scaling.histories}
        if self.up_bias is None or self.down_bias is None:
            return mix_experts(x_TD, choices_TK, gates_TK, experts, self.activation, layout, kernels, **options)

        # The kernels have no biases. The up bias becomes the weight of an input channel that is always 1. What the down
        # bias adds depends only on the gates, so it is added here.
        # On a GPU the channels are filled up to whole tiles, as the kernels would do anyway.
        width = x_TD.shape[1]
        added = TILE - width % TILE if kernels.target.gpu else 1
        bias_EDPF = jnp.pad(self.up_bias[...][:, None], [(0, 0), (0, added - 1), (0, 0), (0, 0)])
        up_EDPF = jnp.concatenate([experts.up_EDPF, bias_EDPF], axis=1)
        experts = Experts(up_EDPF, jnp.pad(experts.down_EFD, [(0, 0), (0, 0), (0, added)]))
        x_TD = jnp.pad(x_TD, [(0, 0), (0, added)], constant_values=1)
        y_TD = mix_experts(x_TD, choices_TK, gates_TK, experts, self.activation, layout, kernels, **options)
        gates_TE = (gates_TK[..., None] * (choices_TK[..., None] == jnp.arange(self.num_experts))).sum(axis=1)
        return y_TD[:, :width] + gates_TE.astype(y_TD.dtype) @ self.down_bias[...]
