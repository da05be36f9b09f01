"""From logits to tokens and log probabilities, on the device. Work that no row asks for is skipped."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

ALTERNATIVES = 20  # The most that a request can ask for.


class Draws(NamedTuple):
    """Each row's settings."""

    temperature_B: Any  # 0 is greedy.
    top_k_B: Any  # 0 keeps all tokens.
    top_p_B: Any
    key_B2: Any
    min_p_B: Any
    penalty_B: Any  # For tokens that the sequence has already. 1 is none.


class Scores(NamedTuple):
    """Log probabilities are the model's own, before the temperature and any cut."""

    token_B: Any
    logprob_B: Any
    top_tokens_BN: Any
    top_logprobs_BN: Any


def draw(logits_BW: Array, draws: Draws, position_B: Array) -> Array:
    """A row's token depends only on its logits, settings and position. Top-k cuts first, and ties survive a cut."""

    def random() -> Array:
        hot_B, x_BW = draws.temperature_B > 0, logits_BW - logits_BW.max(axis=1, keepdims=True)
        temperature_B1 = jnp.where(hot_B, draws.temperature_B, 1)[:, None]
        x_BW = _cut(x_BW, jnp.ones_like, draws.top_k_B, hot_B & (draws.top_k_B > 0))
        x_BW = _cut(x_BW, lambda x: jax.nn.softmax(x / temperature_B1), draws.top_p_B, hot_B & (draws.top_p_B < 1))
        x_BW = jnp.where(x_BW / temperature_B1 < jnp.log(draws.min_p_B)[:, None], -jnp.inf, x_BW)
        keys_B = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(draws.key_B2, impl="threefry2x32"), position_B)
        noise_BW = jax.vmap(lambda key: jax.random.gumbel(key, x_BW.shape[1:]))(keys_B)
        return jnp.where(hot_B[:, None], x_BW / temperature_B1 + noise_BW, logits_BW).argmax(axis=1)

    return lax.cond((draws.temperature_B > 0).any(), random, lambda: logits_BW.argmax(axis=1))


def penalized(logits_BW: Array, seen_BV: Array, penalty_B: Array) -> Array:
    """Divides the positive logits of the tokens that were seen by the penalty, and multiplies the negative ones."""
    seen_BW = jnp.pad(seen_BV, [(0, 0), (0, logits_BW.shape[1] - seen_BV.shape[1])])
    lowered_BW = jnp.where(logits_BW > 0, logits_BW / penalty_B[:, None], logits_BW * penalty_B[:, None])
    return jnp.where(seen_BW, lowered_BW, logits_BW)


def _cut(x_BW: Array, weigh: Callable[[Array], Array], least_B: Array, asked_B: Array) -> Array:
    """Keeps the fewest largest entries, all at most 0, that weigh `least`.

    It finds the threshold bit by bit, which is exact and far quicker than sorting the vocabulary.
    """

    def cut() -> Array:
        weights_BW = weigh(x_BW)
        depth_BW = lax.bitcast_convert_type(jnp.abs(x_BW), jnp.int32)  # These order as their floats do.

        def settle(number: Array, depth_B: Array) -> Array:
            trial_B = depth_B | 1 << (30 - number)
            enough_B = jnp.where(depth_BW < trial_B[:, None], weights_BW, 0).sum(axis=1) >= least_B
            return jnp.where(enough_B, depth_B, trial_B)

        depth_B = lax.fori_loop(0, 31, settle, jnp.zeros(len(x_BW), jnp.int32))
        return jnp.where(asked_B[:, None] & (depth_BW > depth_B[:, None]), -jnp.inf, x_BW)

    return lax.cond(asked_B.any(), cut, lambda: x_BW)


def score(logits_BW: Array, token_B: Array, alternatives: Array) -> Scores:
    """Without `alternatives`, the likeliest tokens are left as zeros."""
    rows, count = len(logits_BW), min(ALTERNATIVES, logits_BW.shape[1])
    top_BN, top_tokens_BN = lax.cond(
        alternatives,
        lambda: tuple(lax.top_k(logits_BW, count)),
        lambda: (jnp.zeros((rows, count), logits_BW.dtype), jnp.zeros((rows, count), jnp.int32)),
    )
    total_B1 = jax.nn.logsumexp(logits_BW, axis=1, keepdims=True)
    logprob_B1 = jnp.take_along_axis(logits_BW, token_B[:, None], axis=1, mode="clip") - total_B1
    return Scores(token_B, logprob_B1[:, 0], top_tokens_BN, top_BN - total_B1)
