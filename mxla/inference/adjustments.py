"""What changes the logits before a token is sampled: `logit_bias`, the three penalties, and a mask of allowed tokens.

They apply in that order, as in vLLM. A sequence has three *tables* with an entry for each token id. Its *counts* are
twice the times that a token was generated, plus 1 if the prompt has it. Its *mask* has a bit for each token, in words
of 32 bits. Array names end in their dimensions: B rows, W logits of a row, M words of a mask.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mxla.inference.requests import Request

GENERATED = 2  # What each generated token adds to its count.
_ALWAYS = 2**31 - 1


class Adjustments(NamedTuple):
    """The parameters of each row of a batch. The defaults change nothing."""

    repetition_B: Any = np.float32(1)
    presence_B: Any = np.float32(0)
    frequency_B: Any = np.float32(0)
    has_tables_B: Any = np.False_  # Whether the row's counts and biases apply.
    masked_until_B: Any = np.int32(0)  # The mask applies to new tokens before this position.

    @classmethod
    def of(cls, request: Request) -> "Adjustments":
        """Returns one request's parameters, as scalars."""
        penalties = request.repetition_penalty, request.presence_penalty, request.frequency_penalty
        masked_until = len(request.prompt) + request.min_tokens if request.min_tokens else 0
        return cls(
            np.float32(min(max(request.repetition_penalty, 1e-6), 1e6)),  # The logits must stay finite.
            np.float32(request.presence_penalty),
            np.float32(request.frequency_penalty),
            np.bool_(penalties != (1, 0, 0) or bool(request.logit_bias)),
            np.int32(_ALWAYS if request.grammar else masked_until),
        )


def counts_and_biases(request: Request, tokens: Sequence[int], vocabulary: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns those two tables of a sequence whose `tokens` are its prompt and what it has generated so far."""
    counts_W = GENERATED * np.bincount(np.array(tokens[len(request.prompt) :], int), minlength=vocabulary)
    counts_W[list(request.prompt)] += 1  # Once for each token, however often it occurs.
    biases_W = np.zeros(vocabulary, np.float32)
    biases_W[list(request.logit_bias)] = list(request.logit_bias.values())
    return counts_W.astype(np.int32), biases_W


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // 32)


def mask_of(tokens: Collection[int], vocabulary: int) -> np.ndarray:
    """Returns the mask that allows just these tokens."""
    bits = np.zeros(32 * mask_words(vocabulary), bool)
    bits[[token for token in tokens if token < vocabulary]] = True
    return np.packbits(bits, bitorder="little").view(np.uint32)


def adjusted(
    logits_BW: Array, params: Adjustments, counts_BW: Array, biases_BW: Array, mask_BM: Array, position_B: Array
) -> Array:
    """Returns the logits from which each row samples its token at `position_B`.

    The repetition penalty is transformers', and covers the prompt too. The other two are OpenAI's, and do not.
    """
    repetition_B1, presence_B1, frequency_B1, has_tables_B1, masked_until_B1 = (x[:, None] for x in params)
    changed_BW = logits_BW + biases_BW
    lowered_BW = jnp.where(changed_BW > 0, changed_BW / repetition_B1, changed_BW * repetition_B1)
    generated_BW = counts_BW // GENERATED
    changed_BW = jnp.where(counts_BW > 0, lowered_BW, changed_BW)
    changed_BW -= frequency_B1 * generated_BW + presence_B1 * (generated_BW > 0)
    bits_BW = (mask_BM[..., None] >> jnp.arange(32, dtype=jnp.uint32) & 1).reshape(len(mask_BM), -1)
    is_banned_BW = (bits_BW[:, : logits_BW.shape[1]] == 0) & (position_B[:, None] < masked_until_B1)
    return jnp.where(is_banned_BW, -jnp.inf, jnp.where(has_tables_B1, changed_BW, logits_BW))
