"""Routes tokens: turns a router's logits into each token's experts and routing weights, as Megatron's `TopKRouter`.

`layers/moe.py` computes the logits and calls `route`. Array names end in their dimensions: B batch, S sequence, E
experts, K the top k, G groups of experts, and N a group's experts or, in a flat array, all of a microbatch's choices.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mxla.config.moe import MoeConfig
from mxla.kernels.remat import save_routing_choice


class Routing(NamedTuple):
    """Each token's top-k experts and their weights, and the router's auxiliary losses."""

    choices_BSK: Array  # The experts' indices. -1 for padding, and where a token is dropped.
    gates_BSK: Array  # The routing weights (Megatron's `probs`). 0 where the choice is -1.
    losses: dict[str, Array]  # By the name of their coefficient in `MoeConfig`, and not yet multiplied by it.
    # For the global batch's balance loss: each expert's `tokens` by plain top k, and its summed probability, `mass`.
    load: dict[str, Array]


def project(x_BSD: Array, weight_DE: Array) -> Array:
    """Returns the router's logits, in float32 or any wider type of `x_BSD`."""
    return (_project_bfloat16 if x_BSD.dtype == weight_DE.dtype == jnp.bfloat16 else _project)(x_BSD, weight_DE)


def _project(x_BSD: Array, weight_DE: Array) -> Array:
    dtype = jnp.promote_types(x_BSD.dtype, jnp.float32)
    return jnp.einsum("bsd,de->bse", x_BSD, weight_DE, preferred_element_type=dtype)


def _project_backward(operands: tuple[Array, Array], d_logits_BSE: Array) -> tuple[Array, Array]:
    """Takes the float32 gradient as the sum of two bfloat16 ones, so that no float32 copy of the tokens is made."""
    x_BSD, weight_DE = operands
    high_BSE = lax.reduce_precision(d_logits_BSE, exponent_bits=8, mantissa_bits=7)
    halves_BS2E = jnp.stack([high_BSE, d_logits_BSE - high_BSE], axis=2).astype(jnp.bfloat16)
    dx_BSD = halves_BS2E.reshape(*x_BSD.shape[:2], -1) @ jnp.tile(weight_DE, 2).T
    d_weight_D2E = jnp.einsum("bsd,bshe->dhe", x_BSD, halves_BS2E, preferred_element_type=jnp.float32)
    return dx_BSD, d_weight_D2E.sum(axis=1).astype(weight_DE.dtype)


_project_bfloat16 = jax.custom_vjp(_project)
_project_bfloat16.defvjp(lambda *operands: (_project(*operands), operands), _project_backward)


def route(
    logits_BSE: Array,
    real_BS: Array,
    bias_E: Array | None,
    config: MoeConfig,
    *,
    training: bool,
    replayed_BSK: Array | None = None,
) -> Routing:
    """Routes one microbatch. Padding, where `real_BS` is false, goes to no expert and counts in no loss.

    A token's weights are its chosen experts' scores, made to sum to 1 if `config.normalizes`, times `config.scale`.
    `bias_E` is the expert bias of auxiliary-loss-free balancing. It affects which experts are chosen, but not their
    weights. Sinkhorn balancing, the capacity limit and the losses apply only in `training`. Where `replayed_BSK` is
    not negative, it names the experts instead, and their weights still come from the logits.

    It takes whole sequences, and does not communicate. The capacity and the losses are those of these sequences alone,
    and not of the global batch.
    """
    uses_sigmoid = config.score == "sigmoid" or (config.score == "sinkhorn" and config.top_k == 1)
    scores_BSE = jax.nn.sigmoid(logits_BSE) if uses_sigmoid else jax.nn.softmax(logits_BSE)
    softmax_after_top_k = config.normalizes and not uses_sigmoid
    if softmax_after_top_k:  # The logits rank the experts as their softmax would.
        scores_BSE = logits_BSE

    ranking_BSE = lax.stop_gradient(scores_BSE)
    if config.score == "sinkhorn" and training:
        ranking_BSE = _sinkhorn(lax.stop_gradient(logits_BSE), real_BS)
    if bias_E is not None:
        ranking_BSE += bias_E
    choices_BSK = _top_k(ranking_BSE, config)
    if replayed_BSK is not None:
        choices_BSK = jnp.where(replayed_BSK < 0, choices_BSK, replayed_BSK)
    # Activation recomputation keeps what is marked so, since a second pass could round its way to other experts.
    choices_BSK = save_routing_choice(choices_BSK)

    one_hot_BSKE = choices_BSK[..., None] == jnp.arange(config.experts)
    gates_BSK = jnp.where(one_hot_BSKE, scores_BSE[:, :, None], 0).sum(axis=-1)
    if config.normalizes:
        gates_BSK = jax.nn.softmax(gates_BSK) if softmax_after_top_k else _normalized(gates_BSK)

    choices_BSK = jnp.where(real_BS[..., None], choices_BSK, -1)
    if config.capacity and training:
        choices_BSK = save_routing_choice(_drop_over_capacity(choices_BSK, lax.stop_gradient(gates_BSK), config))
    gates_BSK = jnp.where(choices_BSK < 0, 0, config.scale * gates_BSK)

    # The balance losses need each token's distribution over all experts, whatever the routing weights are.
    probs_BSE = _normalized(jax.nn.sigmoid(logits_BSE)) if config.score == "sigmoid" else jax.nn.softmax(logits_BSE)
    losses, load = _auxiliary_losses(logits_BSE, probs_BSE, real_BS, config) if training else ({}, {})
    return Routing(choices_BSK, gates_BSK, losses, load)


def tokens_per_expert(choices_BSK: Array, experts: int) -> Array:
    """Counts the tokens [B, E] that each sequence sends to each expert."""
    return (choices_BSK[..., None] == jnp.arange(experts)).sum(axis=(1, 2), dtype=jnp.int32)


def _normalized(x: Array) -> Array:
    return x / (x.sum(axis=-1, keepdims=True) + 1e-20)


def _top_k(ranking_BSE: Array, config: MoeConfig) -> Array:
    """Returns each token's best experts. With group-limited routing they come from its best groups only."""
    if config.top_groups < config.groups:
        grouped_BSGN = ranking_BSE.reshape(*ranking_BSE.shape[:2], config.groups, -1)
        best_in_group_BSGN, _ = lax.top_k(grouped_BSGN, config.scores_per_group)
        _, best_groups = lax.top_k(best_in_group_BSGN.sum(axis=-1), config.top_groups)
        allowed_BSG = (best_groups[..., None] == jnp.arange(config.groups)).any(axis=2)
        ranking_BSE = jnp.where(allowed_BSG[..., None], grouped_BSGN, -jnp.inf).reshape(ranking_BSE.shape)
    _, choices_BSK = lax.top_k(ranking_BSE, config.top_k)
    return choices_BSK


def _sinkhorn(logits_BSE: Array, real_BS: Array) -> Array:
    """Scales the rows and the columns of exp(logits) in turn, until all experts get equal mass."""
    cost_BSE = jnp.exp(logits_BSE) * real_BS[..., None]
    tokens = jnp.maximum(real_BS.sum(), 1)

    # The tolerance and the epsilon are those of Megatron's `sinkhorn`.
    def is_unfinished(state: tuple[Array, Array, int]) -> Array:
        _, change, iterations = state
        return (change > 1e-4) & (iterations < 1000)

    def step(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        old_E, _, iterations = state
        rows_BS1 = 1 / tokens / ((cost_BSE * old_E).sum(axis=-1, keepdims=True) + 1e-8)
        new_E = 1 / len(old_E) / ((cost_BSE * rows_BS1).sum(axis=(0, 1)) + 1e-8)
        return new_E, jnp.abs(new_E - old_E).mean(), iterations + 1

    start = (jnp.ones_like(cost_BSE[0, 0]), jnp.ones((), cost_BSE.dtype), 0)
    scales_E, _, _ = lax.while_loop(is_unfinished, step, start)
    return cost_BSE * scales_E


def _drop_over_capacity(choices_BSK: Array, gates_BSK: Array, config: MoeConfig) -> Array:
    """Replaces the choices beyond each expert's capacity by -1.

    As in Megatron, a token's position counts along the sequence first and across the microbatch second.
    """
    choices_N = choices_BSK.swapaxes(0, 1).ravel()
    gates_N = gates_BSK.swapaxes(0, 1).ravel()
    capacity_factor = min(config.capacity or 0, config.experts)  # At `experts`, one expert can take every choice.
    capacity = math.ceil(len(choices_N) / config.experts * capacity_factor)
    # Sorts by expert, and within an expert by falling weight or else by position. `lexsort`'s last key counts first.
    order_N = jnp.lexsort([-gates_N, choices_N] if config.drop == "weight" else [choices_N])
    sorted_N = choices_N[order_N]
    # A choice is over capacity if the one `capacity` places before it is of the same expert.
    is_dropped_N = (jnp.arange(len(sorted_N)) >= capacity) & (jnp.roll(sorted_N, capacity) == sorted_N)
    kept_N = choices_N.at[order_N].set(jnp.where(is_dropped_N, -1, sorted_N), unique_indices=True)
    return kept_N.reshape(choices_BSK.swapaxes(0, 1).shape).swapaxes(0, 1)


def _auxiliary_losses(
    logits_BSE: Array, probs_BSE: Array, real_BS: Array, config: MoeConfig
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Returns the losses whose coefficient is not 0, and the `load` of `Routing` if it is needed.

    The balance losses count the plain top k: they ignore the expert bias, groups and capacity.
    """
    _, plain_BSK = lax.top_k(lax.stop_gradient(probs_BSE), config.top_k)
    plain_BSK = save_routing_choice(plain_BSK)
    counts_BE = tokens_per_expert(jnp.where(real_BS[..., None], plain_BSK, -1), config.experts)
    mass_BE = (probs_BSE * real_BS[..., None]).sum(axis=1)
    tokens_B = real_BS.sum(axis=1).astype(probs_BSE.dtype)

    def balance(counts: Array, mass: Array, tokens: Array) -> Array:
        """Returns the Switch Transformer's loss, from each expert's token count and summed probability."""
        return config.experts / config.top_k * (counts * mass).sum(axis=-1) / jnp.maximum(tokens, 1) ** 2

    losses = {
        "balance_loss": balance(counts_BE.sum(axis=0), mass_BE.sum(axis=0), tokens_B.sum()),
        "z_loss": (jax.nn.logsumexp(logits_BSE, axis=-1) ** 2 * real_BS).sum() / jnp.maximum(tokens_B.sum(), 1),
    }
    # This takes the sequences that are nothing but padding out of the mean over the microbatch.
    correction = len(tokens_B) / jnp.maximum((tokens_B > 0).sum(), 1)
    losses["sequence_balance_loss"] = balance(counts_BE, mass_BE, tokens_B).mean() * correction
    load = {"tokens": counts_BE.sum(axis=0), "mass": mass_BE.sum(axis=0)} if config.global_balance_loss else {}
    return {name: loss for name, loss in losses.items() if getattr(config, name)}, load


def global_balance_share(counts_E: Array, mass_E: Array, config: MoeConfig) -> Array:
    """Returns what tokens with this probability mass add to the balance loss of a batch with these counts."""
    counts_E = counts_E.astype(jnp.float32)
    tokens = jnp.maximum(counts_E.sum() / config.top_k, 1)
    return config.experts / config.top_k * (counts_E / tokens * mass_E).sum() / tokens


def moved_bias(bias_E: Array, counts_E: Array, rate: float) -> Array:
    """Raises the bias of each expert with fewer tokens than the mean by `rate`, and lowers it for those with more.

    `counts_E` must already be summed over the global batch. It is compared in integers, which stay exact when large.
    """
    floor_of_mean, remainder = jnp.divmod(counts_E.sum(), len(counts_E))
    direction_E = jnp.where(counts_E == floor_of_mean, remainder > 0, jnp.sign(floor_of_mean - counts_E))
    return bias_E + rate * direction_E
