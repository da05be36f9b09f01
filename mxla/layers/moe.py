"""The mixture-of-experts (MoE) block: the router, the routed experts and an optional shared expert.

Its counterpart is Megatron's `MoELayer`, with the input norm and the residual sum. A block takes and returns the
*carry*, a dictionary whose `hidden` is the residual stream. Its `context` has the mode, the microbatch's `inputs` and
the `layout` of parallel sizes. *Gates* are the routing weights, and *choices* the chosen experts, with -1 for padding
and dropped tokens. `save_matmul_output` marks a value that activation checkpointing may keep.

Array names end in their dimensions: B batch, S sequence, D hidden size, E experts, K a token's top-k choices, and N
groups of `context.aux_loss_group` consecutive sequences, each of which has its own auxiliary losses.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from mxla.config.blocks.mlp import MoeSpec
from mxla.kernels.remat import save_matmul_output
from mxla.layers import router
from mxla.layers.dropout import jitter, noise
from mxla.layers.linear import Linear, normal
from mxla.layers.mlp import FeedForward
from mxla.layers.residual import Residual
from mxla.layers.routed_experts import RoutedExperts
from mxla.runtime.blocks import Arrays, Context, Output
from mxla.runtime.scanned_model import ScannedModel
from mxla.sharding.context import cp_all_gather
from mxla.sharding.layout import Layout
from mxla.sharding.tensor import is_first_sequence_rank, sequence_ranks, sp_all_gather

# The experts that were chosen while sampling. In decoding a block returns them, [B, S, K], in place of a cache. As an
# input they are [B, S, layer, K], with -1 for one that is unknown, and `ROUTE_IDS` has each layer's block id.
ROUTES = "routes"
ROUTE_IDS = "route_ids"


class Moe(Residual):
    """An MoE block.

    The router's logits are all-gathered over the tensor- and context-parallel ranks, so every device routes whole
    sequences. The parallel layout therefore changes no choice, no loss and no dropped token.
    """

    spec: MoeSpec

    def __init__(self, spec: MoeSpec, rngs: nnx.Rngs) -> None:
        super().__init__(spec)
        moe = spec.moe
        self.router = nnx.Param(normal(rngs, (spec.width, moe.experts), spec.init_std), role="matrix")
        self.logit_bias = nnx.Param(jnp.zeros(moe.experts), role="bias") if moe.logit_bias else None
        self.router_bias = nnx.Variable(jnp.zeros(moe.experts)) if moe.bias else None
        self.experts = RoutedExperts(spec, rngs)
        self.shared = FeedForward(spec, spec.shared_dim, rngs) if spec.shared_dim else None
        self.shared_gate = Linear(spec.width, 1, std=spec.init_std, rngs=rngs) if moe.shared_gate else None
        latent = moe.latent_width
        linear = functools.partial(Linear, bias=spec.bias, rngs=rngs)
        self.latent_down = linear(spec.width, latent, std=spec.init_std) if latent else None
        self.latent_up = linear(latent, spec.width, std=spec.output_std) if latent else None
        self.needs_totals = moe.global_balance_loss > 0

    def __call__(self, carry: Arrays, context: Context) -> Output:
        """Adds the experts' output to this device's part of the residual stream.

        In training it also returns this device's share of the auxiliary loss and statistics, not yet summed.
        """
        moe = self.spec.moe
        layout = context.layout
        x_BSD, carry = self.normalise(carry, context)
        bias_E = None if self.router_bias is None else self.router_bias[...]
        # True at the tokens that are not padding.
        real_BS = context.inputs.get("padding", jnp.zeros_like(context.inputs["tokens"])) == 0

        training = context.mode in ("train", "count")
        route: Any = functools.partial(self._route, layout, context.aux_loss_group, training)
        if moe.precision == "float64":
            route = _in_float64(route)
        # Only the router sees the jitter. The noise is for `random_routing`, and takes the place of the logits.
        noisy_BSD = jitter(x_BSD, moe.jitter, context)
        noise_BSE = noise(moe.experts, context) if moe.random_routing else None
        floats = noisy_BSD, self.router[...], None if self.logit_bias is None else self.logit_bias[...]
        constants = real_BS, bias_E, noise_BSE, _replayed(context)
        (gates_BSK, losses, mass_NE), (choices_BSK, counts_NE) = route(floats, constants)

        y_BSD = x_BSD if self.latent_down is None else save_matmul_output(self.latent_down(x_BSD))
        y_BSD = self.experts(y_BSD, choices_BSK, gates_BSK, layout, context.kernels)
        if self.latent_up is not None:
            y_BSD = self.latent_up(save_matmul_output(y_BSD))
        if self.shared is not None:  # It needs nothing of the routed experts, so it can run during their all-to-all.
            shared_BSD = self.shared.feed(x_BSD, layout)
            if self.shared_gate is not None:
                gate_BS1 = jax.nn.sigmoid(save_matmul_output(self.shared_gate(x_BSD)).astype(jnp.float32))
                shared_BSD = (save_matmul_output(shared_BSD) * gate_BS1).astype(y_BSD.dtype)
            y_BSD += shared_BSD
        carry = self.add_residual(carry, y_BSD, context)
        if context.mode == "count":
            once = jnp.int32(is_first_sequence_rank(layout))
            counted = {"tokens": counts_NE.sum(axis=0), "loss_weight": context.inputs["loss_weights"].sum()}
            return Output(carry, statistics={name: value * once for name, value in counted.items()})
        if not training:
            return Output(carry, cache={ROUTES: choices_BSK} if context.reports_routes else {})
        loss, statistics = self._loss_and_statistics(losses, mass_NE, choices_BSK, real_BS, context)
        return Output(carry, loss, statistics)

    def _route(
        self, layout: Layout, group_size: int, training: bool, floats: tuple, constants: tuple
    ) -> tuple[tuple, tuple]:
        """Routes whole sequences, in groups of `group_size` that each have their own losses and capacity.

        Returns the gates with each group's losses and probability mass, and then the chosen experts with each group's
        counts. All are those of whole sequences, though the input has only this device's tokens. The arguments are
        split as `_in_float64` needs them: `floats`, the input and the router's weights, get gradients, and `constants`
        get none.
        """
        x_BSD, weight_DE, logit_bias_E = floats
        real_BS, bias_E, noise_BSE, replayed_BSK = constants
        logits_BSE = router.project(x_BSD, weight_DE)
        if logit_bias_E is not None:
            logits_BSE += logit_bias_E
        if noise_BSE is not None:  # The noise replaces the logits, and the gradient passes straight through.
            logits_BSE = noise_BSE + (logits_BSE - jax.lax.stop_gradient(logits_BSE))
        logits_BSE = save_matmul_output(cp_all_gather(sp_all_gather(logits_BSE, layout), layout))

        def in_groups(array: Array) -> Array:
            return array.reshape(-1, group_size, *array.shape[1:])

        def route_group(logits_BSE: Array, real_BS: Array, replayed_BSK: Array | None) -> router.Routing:
            moe = self.spec.moe
            return router.route(logits_BSE, real_BS, bias_E, moe, training=training, replayed_BSK=replayed_BSK)

        routing = jax.vmap(route_group)(*jax.tree.map(in_groups, (logits_BSE, real_BS, replayed_BSK)))
        choices_BSK = routing.choices_BSK.reshape(*real_BS.shape, -1)
        gates_BSK = routing.gates_BSK.reshape(*real_BS.shape, -1)
        load = routing.load
        return (gates_BSK, routing.losses, load.get("mass")), (choices_BSK.astype(jnp.int32), load.get("tokens"))

    def _loss_and_statistics(
        self, losses: Arrays, mass_NE: Array, choices_BSK: Array, real_BS: Array, context: Context
    ) -> tuple[Array | float, Arrays]:
        """Returns this device's share of the auxiliary loss and of the routing statistics."""
        moe = self.spec.moe
        # A group's auxiliary losses get the total weight that its tokens have in the cross-entropy. The runtime sums
        # over all devices, so that is divided among the tensor- and context-parallel ranks, which have equal losses.
        loss_weights_N = context.inputs["loss_weights"].reshape(len(real_BS) // context.aux_loss_group, -1).sum(axis=1)
        loss_weights_N /= sequence_ranks(context.layout)
        statistics = {name: (losses_N * loss_weights_N).sum() for name, losses_N in losses.items()}
        if self.needs_totals:  # It gets the weight of the whole batch, whose counts are known from a first pass.
            share = router.global_balance_share(context.totals["tokens"], mass_NE.sum(axis=0), moe)
            statistics["global_balance_loss"] = share * context.totals["loss_weight"] / sequence_ranks(context.layout)
        # Each loss is named after the setting that holds its coefficient, such as `balance_loss` or `z_loss`.
        loss = sum(getattr(moe, name) * term for name, term in statistics.items())
        once = jnp.int32(is_first_sequence_rank(context.layout))  # 1 or 0, since all those ranks count the same.
        statistics["expert_tokens"] = router.tokens_per_expert(choices_BSK, moe.experts).sum(axis=0) * once
        if moe.capacity:
            statistics["dropped_tokens"] = ((choices_BSK < 0) & real_BS[..., None]).sum() * once
        return loss, statistics

    def after_step(self, statistics: Mapping[str, Array]) -> None:
        """Moves the expert bias of auxiliary-loss-free balancing, from the whole step's load.

        `statistics` are those of `_loss_and_statistics`, summed over the microbatches and the devices.
        """
        if self.router_bias is not None:
            bias_E = self.router_bias[...]
            self.router_bias[...] = router.moved_bias(bias_E, statistics["expert_tokens"], self.spec.moe.bias_rate)


def route_ids(model: ScannedModel) -> np.ndarray:
    """Returns `ROUTE_IDS`: the id of each MoE block that sampling runs, in order of execution."""
    ids = {
        name: block_id
        for module in model.blocks
        if isinstance(module.definition.abstract, Moe)
        for name, block_id in zip(module.names, np.ravel(module.ids), strict=True)
    }
    return np.array([ids[name] for name in model.block_names if name in ids], np.uint32)


def _replayed(context: Context) -> Array | None:
    """Returns this block's part of `ROUTES`, if the batch has them. A block that sampling does not run gets -1."""
    if ROUTES not in context.inputs:
        return None
    is_own_L = context.inputs[ROUTE_IDS] == context.block_id
    return jnp.where(is_own_L.any(), context.inputs[ROUTES][:, :, is_own_L.argmax()], -1)


def _in_float64(function: Callable[[Any, Any], tuple]) -> Callable[[Any, Any], tuple]:
    """Makes `function(floats, constants) -> (results, others)` compute in float64, with float32 `results`.

    JAX allows float64 only inside a context manager, so the forward and the backward pass must each enter it.
    """

    def wide(floats: Any, constants: Any) -> tuple:
        results, others = function(jax.tree.map(lambda x: x.astype(jnp.float64), floats), constants)
        return jax.tree.map(lambda x: x.astype(jnp.float32), results), others

    @jax.jit  # As one call, so that no pipeline schedule stores a float64 value from within.
    def backward(arguments: tuple, d_results: Any) -> tuple:
        floats, constants = arguments
        with jax.enable_x64():
            # Only `results`, the first of the pair, has a gradient.
            _, pullback = jax.vjp(lambda floats: wide(floats, constants)[0], floats)
            (d_floats,) = pullback(d_results)
        return d_floats, None

    @jax.custom_vjp
    def wrapped(floats: Any, constants: Any) -> tuple:
        with jax.enable_x64():
            return wide(floats, constants)

    def forward(floats: Any, constants: Any) -> tuple:
        return wrapped(floats, constants), (floats, constants)

    wrapped.defvjp(forward, lambda arguments, cotangents: backward(arguments, cotangents[0]))
    return wrapped
