"""Samples tokens from logits and computes their log probabilities, on the device.

The inference engine's compiled step calls it, and so does generation without a KV cache. Each row of the batch is a
sequence with its own sampling parameters, and work that no row asks for is skipped. Array names end in their
dimensions: B rows, W logits of a row, N likeliest tokens. The logits must be float32.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

MAX_TOP_LOGPROBS = 20  # The most alternatives that a request can ask for beside each token.
_RUN = 64  # Neighbouring logits of which `_top_k` first takes the largest.


class SamplingParams(NamedTuple):
    """The sampling parameters of each row of a batch."""

    temperature_B: Any  # 0 is greedy.
    top_k_B: Any  # 0 keeps all tokens.
    top_p_B: Any  # 1 keeps all tokens.
    key_B2: Any  # The data of a Threefry random key.
    min_p_B: Any  # Keeps the tokens that are at least this many times as likely as the likeliest. 0 keeps all.


class Scores(NamedTuple):
    """Each row's token and its likeliest tokens, with log probabilities from before any temperature, penalty or cut."""

    token_B: Any
    logprob_B: Any
    top_tokens_BN: Any
    top_logprobs_BN: Any


def sample_tokens(logits_BW: Array, params: SamplingParams, position_B: Array) -> tuple[Array, Array]:
    """Samples a token for each row, and returns it with its log probability under the distribution that it came from.

    A greedy token's is 0. The token depends only on the row's logits, parameters and position, not on the batch.

    Top-k is applied first, then top-p, then min-p. Tokens that tie at a threshold all stay. `position_B` counts along
    each row's sequence, and is folded into its random key, so that every step has new noise.
    """

    def sample() -> tuple[Array, Array]:
        is_random_B = params.temperature_B > 0
        kept_BW = logits_BW - logits_BW.max(axis=1, keepdims=True)
        temperature_B1 = jnp.where(is_random_B, params.temperature_B, 1)[:, None]

        def probabilities(x_BW: Array) -> Array:
            return jax.nn.softmax(x_BW / temperature_B1)

        kept_BW = _keep_top(kept_BW, jnp.ones_like, params.top_k_B, is_random_B & (params.top_k_B > 0))
        kept_BW = _keep_top(kept_BW, probabilities, params.top_p_B, is_random_B & (params.top_p_B < 1))
        kept_BW = jnp.where(kept_BW / temperature_B1 < jnp.log(params.min_p_B)[:, None], -jnp.inf, kept_BW)

        # The Gumbel-max trick: the argmax of logits plus Gumbel noise is a sample from their softmax.
        keys_B = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(params.key_B2, impl="threefry2x32"), position_B)
        noise_BW = jax.vmap(lambda key: jax.random.gumbel(key, kept_BW.shape[1:]))(keys_B)
        scaled_BW = kept_BW / temperature_B1
        token_B = jnp.where(is_random_B[:, None], scaled_BW + noise_BW, logits_BW).argmax(axis=1)
        logprob_B = jnp.take_along_axis(scaled_BW, token_B[:, None], axis=1)[:, 0] - jax.nn.logsumexp(scaled_BW, axis=1)
        return token_B, jnp.where(is_random_B, logprob_B, 0)

    def greedy() -> tuple[Array, Array]:
        return logits_BW.argmax(axis=1), jnp.zeros(len(logits_BW), logits_BW.dtype)

    return lax.cond((params.temperature_B > 0).any(), sample, greedy)


def _keep_top(logits_BW: Array, mass_of: Callable[[Array], Array], min_mass_B: Array, enabled_B: Array) -> Array:
    """Keeps the fewest largest logits whose mass adds up to `min_mass_B`, and sets the others to -inf.

    A token's mass is 1 for top-k, and its probability for top-p. All logits must be at most 0, and rows that are not
    enabled stay as they are. The threshold is found by a binary search over the bits of a float, which is exact and far
    quicker than sorting the vocabulary.
    """

    def mask_below_threshold() -> Array:
        mass_BW = mass_of(logits_BW)
        # Each logit's distance below 0. The bits of non-negative floats, read as integers, sort as the floats do.
        distance_BW = lax.bitcast_convert_type(jnp.abs(logits_BW), jnp.int32)

        def decide_bit(iteration: Array, threshold_B: Array) -> Array:
            trial_B = threshold_B | (1 << (30 - iteration))
            is_enough_B = jnp.where(distance_BW < trial_B[:, None], mass_BW, 0).sum(axis=1) >= min_mass_B
            return jnp.where(is_enough_B, threshold_B, trial_B)

        # One iteration for each of a float32's 31 bits below the sign, from the highest.
        threshold_B = lax.fori_loop(0, 31, decide_bit, jnp.zeros(len(logits_BW), jnp.int32))
        return jnp.where(enabled_B[:, None] & (distance_BW > threshold_B[:, None]), -jnp.inf, logits_BW)

    return lax.cond(enabled_B.any(), mask_below_threshold, lambda: logits_BW)


def _top_k(logits_BW: Array, count: int) -> tuple[Array, Array]:
    """Returns `lax.top_k`'s results. It sorts only the `count` runs of logits whose maxima are largest."""
    rows, width = logits_BW.shape
    runs = jnp.pad(logits_BW, [(0, 0), (0, -width % _RUN)], constant_values=-jnp.inf).reshape(rows, -1, _RUN)
    _, best_runs = lax.top_k(runs.max(axis=2), min(count, runs.shape[1]))
    best_runs = best_runs.sort(axis=1)  # Of equal logits, the lower id must come first.
    top_logits_BN, places_BN = lax.top_k(
        jnp.take_along_axis(runs, best_runs[..., None], axis=1).reshape(rows, -1), count
    )
    return top_logits_BN, jnp.take_along_axis(best_runs, places_BN // _RUN, axis=1) * _RUN + places_BN % _RUN


def score(logits_BW: Array, token_B: Array, wants_top_logprobs: Array) -> Scores:
    """Returns the log probability of each row's token, and the row's likeliest tokens with theirs.

    `wants_top_logprobs` is one flag for the whole batch. If it is false, the `top_` fields hold no meaningful values.
    """
    rows = len(logits_BW)
    count = min(MAX_TOP_LOGPROBS, logits_BW.shape[1])
    top_logits_BN, top_tokens_BN = lax.cond(
        wants_top_logprobs,
        lambda: _top_k(logits_BW, count),
        lambda: (jnp.zeros((rows, count), logits_BW.dtype), jnp.zeros((rows, count), jnp.int32)),
    )
    lse_B1 = jax.nn.logsumexp(logits_BW, axis=1, keepdims=True)
    logprob_B1 = jnp.take_along_axis(logits_BW, token_B[:, None], axis=1, mode="clip") - lse_B1
    return Scores(token_B, logprob_B1[:, 0], top_tokens_BN, top_logits_BN - lse_B1)
