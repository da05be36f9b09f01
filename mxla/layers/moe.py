"""The mixture-of-experts block."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mxla.config.model import ModelConfig
from mxla.kernels.remat import save_matmul_output
from mxla.layers import router
from mxla.layers.dropout import jitter, noise
from mxla.layers.linear import Linear, normal
from mxla.layers.mlp import FeedForward
from mxla.layers.residual import Residual
from mxla.layers.routed_experts import RoutedExperts
from mxla.runtime.blocks import Arrays, Context, Output
from mxla.sharding.context import cp_all_gather
from mxla.sharding.layout import CONTEXT, TENSOR, Layout
from mxla.sharding.tensor import sp_all_gather


class Moe(Residual):
    """Every device routes whole sequences, so no layout changes a choice, a loss or a drop."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config)
        assert config.moe is not None
        self.moe = moe = config.moe
        self.router = nnx.Param(normal(rngs, (config.width, moe.experts), config.init_std), role="matrix")
        self.router_bias = nnx.Variable(jnp.zeros(moe.experts)) if moe.bias else None
        self.experts = RoutedExperts(
            (moe.experts, config.width, 1 + config.gated, config.expert_width),
            config.activation,
            bias=config.biased_mlp,
            stds=(config.init_std, self.output_std),
            float64=moe.precision == "float64",
            rngs=rngs,
        )
        self.shared = FeedForward(config, moe.shared_width, self.output_std, rngs) if moe.shared_width else None
        self.shared_gate = Linear(config.width, 1, std=config.init_std, rngs=rngs) if moe.shared_gate else None

    def __call__(self, carry: Arrays, context: Context) -> Output:
        x_BSD, layout = self.norm(carry["hidden"]), context.layout
        bias_E = None if self.router_bias is None else self.router_bias[...]
        real_BS = context.inputs.get("padding", jnp.zeros_like(context.inputs["tokens"])) == 0
        route: Any = functools.partial(self._route, layout, context.scope, context.mode == "train")
        route = _in_float64(route) if self.moe.precision == "float64" else route
        noisy_BSD = jitter(x_BSD, self.moe.jitter, context)
        noise_BSE = noise(self.moe.experts, context) if self.moe.random_routing else None
        (gates_BSK, losses), choices_BSK = route((noisy_BSD, self.router[...]), (real_BS, bias_E, noise_BSE))
        y_BSD = self.experts(x_BSD, choices_BSK, gates_BSK, layout, context.kernels)
        if self.shared is not None:  # It needs nothing of the routed experts, so it can run during their exchange.
            shared_BSD = self.shared.feed(x_BSD, layout)
            if self.shared_gate is not None:
                gate_BS1 = jax.nn.sigmoid(save_matmul_output(self.shared_gate(x_BSD)).astype(jnp.float32))
                shared_BSD = (save_matmul_output(shared_BSD) * gate_BS1).astype(y_BSD.dtype)
            y_BSD += shared_BSD
        carry = self.added(carry, y_BSD, context)
        if context.mode != "train":
            return Output(carry)
        # A microbatch's terms weigh what its targets do in the loss.
        shares_N = context.inputs["loss_weights"].reshape(len(x_BSD) // context.scope, -1).sum(axis=1)
        shares_N /= layout.size((CONTEXT, TENSOR))
        statistics = {name: (losses_N * shares_N).sum() for name, losses_N in losses.items()}
        loss = sum(getattr(self.moe, name) * term for name, term in statistics.items())
        once = jnp.int32(layout.index(CONTEXT, TENSOR) == 0)
        statistics["expert_tokens"] = router.counts(choices_BSK, self.moe.experts).sum(axis=0) * once
        if self.moe.capacity:
            statistics["dropped_tokens"] = ((choices_BSK < 0) & real_BS[..., None]).sum() * once
        return Output(carry, loss, statistics)

    def _route(self, layout: Layout, scope: int, training: bool, floats: tuple[Array, Array], fixed: tuple) -> tuple:
        (x_BSD, weight_DE), (real_BS, bias_E, noise_BSE) = floats, fixed
        dtype = jnp.promote_types(x_BSD.dtype, jnp.float32)
        logits_BSE = jnp.einsum("bsd,de->bse", x_BSD, weight_DE, preferred_element_type=dtype)
        if noise_BSE is not None:  # The gradient passes straight through.
            logits_BSE = noise_BSE + (logits_BSE - jax.lax.stop_gradient(logits_BSE))
        logits_BSE = save_matmul_output(cp_all_gather(sp_all_gather(logits_BSE, layout), layout))
        groups = (x.reshape(-1, scope, *x.shape[1:]) for x in (logits_BSE, real_BS))
        found = jax.vmap(lambda logits, real: router.route(logits, real, bias_E, self.moe, training=training))(*groups)
        choices_BSK, gates_BSK = (x.reshape(*real_BS.shape, -1) for x in found[:2])
        return (gates_BSK, found.losses), choices_BSK.astype(jnp.int32)

    def after_step(self, statistics: Mapping[str, Array]) -> None:
        if self.router_bias is not None:
            bias_E = self.router_bias[...]
            self.router_bias[...] = router.moved_bias(bias_E, statistics["expert_tokens"], self.moe.bias_rate)


def _in_float64(function: Callable[[Any, Any], tuple]) -> Callable[[Any, Any], tuple]:
    """`(floats, others) -> (float32 results, others)`. JAX allows float64 only in a context, which each pass enters."""

    def wide(floats: Any, fixed: Any) -> tuple:
        results, others = function(jax.tree.map(lambda x: x.astype(jnp.float64), floats), fixed)
        return jax.tree.map(lambda x: x.astype(jnp.float32), results), others

    @jax.jit  # As one call, so that no schedule stores a float64 value from within.
    def backward(saved: tuple, cotangents: tuple) -> tuple:
        with jax.enable_x64():
            return jax.vjp(lambda floats: wide(floats, saved[1])[0], saved[0])[1](cotangents[0])[0], None

    @jax.custom_vjp
    def wrapped(floats: Any, fixed: Any) -> tuple:
        with jax.enable_x64():
            return wide(floats, fixed)

    wrapped.defvjp(lambda *arguments: (wrapped(*arguments), arguments), lambda saved, d: backward(saved, d[:1]))
    return wrapped
