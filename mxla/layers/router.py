"""From a router's logits to each token's experts and their weights, as Megatron Core's `TopKRouter` does it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mxla.config.moe import MoeConfig
from mxla.kernels.remat import name_choice


class Routing(NamedTuple):
    choices_BSK: Array  # -1 for padding, and where a token is dropped.
    gates_BSK: Array
    losses: dict[str, Array]  # By setting, without their coefficients.


def route(logits_BSE: Array, real_BS: Array, bias_E: Array | None, config: MoeConfig, *, training: bool) -> Routing:
    """Takes one microbatch. Padding (not `real`) goes to no expert and counts for nothing."""
    sigmoid = config.score == "sigmoid" or (config.score == "sinkhorn" and config.top_k == 1)
    scores_BSE = jax.nn.sigmoid(logits_BSE) if sigmoid else jax.nn.softmax(logits_BSE)
    after = config.normalizes and not sigmoid  # The softmax follows the choice.
    ranking_BSE = lax.stop_gradient(logits_BSE if after else scores_BSE)
    if config.score == "sinkhorn" and training:
        ranking_BSE = _sinkhorn(lax.stop_gradient(logits_BSE), real_BS)
    choices_BSK = name_choice(_best(ranking_BSE if bias_E is None else ranking_BSE + bias_E, config))
    chosen_BSKE = choices_BSK[..., None] == jnp.arange(config.experts)
    gates_BSK = jnp.where(chosen_BSKE, (logits_BSE if after else scores_BSE)[:, :, None], 0).sum(axis=-1)
    if config.normalizes:
        gates_BSK = jax.nn.softmax(gates_BSK) if after else _normalized(gates_BSK)
    choices_BSK = jnp.where(real_BS[..., None], choices_BSK, -1)
    if config.capacity and training:
        choices_BSK = name_choice(_within_capacity(choices_BSK, lax.stop_gradient(gates_BSK), config))
    gates_BSK = jnp.where(choices_BSK < 0, 0, config.scale * gates_BSK)
    shares_BSE = _normalized(jax.nn.sigmoid(logits_BSE)) if config.score == "sigmoid" else jax.nn.softmax(logits_BSE)
    return Routing(choices_BSK, gates_BSK, _losses(logits_BSE, shares_BSE, real_BS, config) if training else {})


def counts(choices_BSK: Array, experts: int) -> Array:
    """The tokens of each sequence and expert."""
    return (choices_BSK[..., None] == jnp.arange(experts)).sum(axis=(1, 2), dtype=jnp.int32)


def _normalized(x: Array) -> Array:
    return x / (x.sum(axis=-1, keepdims=True) + 1e-20)


def _best(ranking_BSE: Array, config: MoeConfig) -> Array:
    if config.top_groups < config.groups:
        grouped_BSGN = ranking_BSE.reshape(*ranking_BSE.shape[:2], config.groups, -1)
        best_BSK = lax.top_k(lax.top_k(grouped_BSGN, config.scored_by)[0].sum(axis=-1), config.top_groups)[1]
        open_BSG = (best_BSK[..., None] == jnp.arange(config.groups)).any(axis=2)
        ranking_BSE = jnp.where(open_BSG[..., None], grouped_BSGN, -jnp.inf).reshape(ranking_BSE.shape)
    return lax.top_k(ranking_BSE, config.top_k)[1]


def _sinkhorn(logits_BSE: Array, real_BS: Array) -> Array:
    """Scales rows and columns of exp(logits) in turn until the experts get equal mass."""
    cost_BSE, tokens = jnp.exp(logits_BSE) * real_BS[..., None], jnp.maximum(real_BS.sum(), 1)

    def step(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        old_E, _, count = state
        rows_BS1 = 1 / tokens / ((cost_BSE * old_E).sum(axis=-1, keepdims=True) + 1e-8)
        new_E = 1 / len(old_E) / ((cost_BSE * rows_BS1).sum(axis=(0, 1)) + 1e-8)
        return new_E, jnp.abs(new_E - old_E).mean(), count + 1

    start = jnp.ones_like(cost_BSE[0, 0]), jnp.ones((), cost_BSE.dtype), 0
    return cost_BSE * lax.while_loop(lambda state: (state[1] > 1e-4) & (state[2] < 1000), step, start)[0]


def _within_capacity(choices_BSK: Array, gates_BSK: Array, config: MoeConfig) -> Array:
    """As in Megatron, position counts along the sequence first and across the microbatch second."""
    choices_N, gates_N = (x.swapaxes(0, 1).ravel() for x in (choices_BSK, gates_BSK))
    capacity = math.ceil(len(choices_N) / config.experts * min(config.capacity or 0, config.experts))
    order_N = jnp.lexsort([-gates_N, choices_N] if config.drop == "weight" else [choices_N])
    sorted_N = choices_N[order_N]
    late_N = (jnp.arange(len(sorted_N)) >= capacity) & (jnp.roll(sorted_N, capacity) == sorted_N)
    kept_N = choices_N.at[order_N].set(jnp.where(late_N, -1, sorted_N), unique_indices=True)
    return kept_N.reshape(choices_BSK.swapaxes(0, 1).shape).swapaxes(0, 1)


def _losses(logits_BSE: Array, shares_BSE: Array, real_BS: Array, config: MoeConfig) -> dict[str, Array]:
    """The balance losses count the plain top k: they ignore the bias, groups and capacity."""
    plain_BSK = name_choice(lax.top_k(lax.stop_gradient(shares_BSE), config.top_k)[1])
    counts_BE = counts(jnp.where(real_BS[..., None], plain_BSK, -1), config.experts)
    mass_BE, tokens_B = (shares_BSE * real_BS[..., None]).sum(axis=1), real_BS.sum(axis=1).astype(shares_BSE.dtype)

    def balance(counts: Array, mass: Array, tokens: Array) -> Array:
        return config.experts / config.top_k * (counts * mass).sum(axis=-1) / jnp.maximum(tokens, 1) ** 2

    losses = {
        "balance_loss": balance(counts_BE.sum(axis=0), mass_BE.sum(axis=0), tokens_B.sum()),
        "z_loss": (jax.nn.logsumexp(logits_BSE, axis=-1) ** 2 * real_BS).sum() / jnp.maximum(tokens_B.sum(), 1),
    }
    # So that their mean over the microbatch leaves out sequences of nothing but padding.
    present = len(tokens_B) / jnp.maximum((tokens_B > 0).sum(), 1)
    losses["sequence_balance_loss"] = balance(counts_BE, mass_BE, tokens_B).mean() * present
    return {name: loss for name, loss in losses.items() if getattr(config, name)}


def moved_bias(bias_E: Array, counts_E: Array, rate: float) -> Array:
    """Compares in integers, which stay exact in a large batch."""
    mean, rest = jnp.divmod(counts_E.sum(), len(counts_E))
    return bias_E + rate * jnp.where(counts_E == mean, rest > 0, jnp.sign(mean - counts_E))
