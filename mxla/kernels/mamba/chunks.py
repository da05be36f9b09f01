"""How far the state of Mamba's scan decays within each chunk and across its edges, in float32.

The chunked scan (Mamba-2's SSD algorithm) cuts a sequence into chunks, computes within each chunk by matmuls, and
passes a state from chunk to chunk. Its backends take their decay factors from here. A token's log decay is dt x A.

Array names end in their dimensions: B batch, S sequence, C chunks, Q a chunk's tokens, and H heads.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# A decay below exp(this) adds nothing in float32, and would only cost the sums their precision.
_MIN_LOG_DECAY = -30.0


class Decays(NamedTuple):
    """The decays of the state within each chunk, and across its edges.

    From token j to token i, the decay is exp(sum at i - sum at j), where a sum is the running total of log decays. Each
    sum is kept in two parts. The coarse one is exact, so a large sum does not drown a small difference.
    """

    sees_BCQQ: Array  # At [i, j]: whether token j is at or before token i, in the same document.
    coarse_BCHQ: Array  # The running sum of the log decays, each rounded to a sixteenth.
    fine_BCHQ: Array  # The running sum of what that rounding left.
    entering_BCHQ: Array  # The decay from before the chunk to each token. The last token's spans the whole chunk.
    leaving_BCHQ: Array  # The decay from each token to the chunk's end.


def chunked(x_BS: Array, size: int) -> Array:
    """Reshapes [B, S, ...] to [B, C, Q, ...]. The zeros that fill the last chunk leave the state as it is."""
    x_BS = jnp.pad(x_BS, [(0, 0), (0, -x_BS.shape[1] % size), *[(0, 0)] * (x_BS.ndim - 2)])
    return x_BS.reshape(len(x_BS), -1, size, *x_BS.shape[2:])


def decays(log_decay_BSH: Array, starts_BS: Array, size: int) -> Decays:
    """Returns the decays for chunks of `size` tokens.

    `starts_BS` is true at each document's first token. The decay from one document to another is zero. The sums begin
    afresh in each document, so not even their rounding depends on another document.
    """
    # Each token's document, counted within its chunk. Document 0 is the one that goes on from the previous chunk.
    documents_BCQ = chunked(starts_BS, size).cumsum(axis=-1)
    sees_BCQQ = jnp.tril(documents_BCQ[..., None] == documents_BCQ[..., None, :])
    # A document's first token has no state to decay.
    log_BCQH = chunked(jnp.where(starts_BS[..., None], 0, jnp.maximum(log_decay_BSH, _MIN_LOG_DECAY)), size)
    coarse_BCQH = lax.stop_gradient(jnp.round(16 * log_BCQH) / 16)
    coarse_BCHQ, fine_BCHQ = (
        jnp.einsum("bcjh,bcij->bchi", part, sees_BCQQ.astype(jnp.float32), precision="highest")
        for part in (coarse_BCQH, log_BCQH - coarse_BCQH)
    )
    to_end_BCHQ = (coarse_BCHQ[..., -1:] - coarse_BCHQ) + (fine_BCHQ[..., -1:] - fine_BCHQ)
    to_end_BCHQ = jnp.where(np.arange(size) == size - 1, 0, to_end_BCHQ)  # A constant, for the reason in `between`.
    entering_BCHQ = exp_where(documents_BCQ[:, :, None] == 0, coarse_BCHQ + fine_BCHQ)
    return Decays(sees_BCQQ, coarse_BCHQ, fine_BCHQ, entering_BCHQ, exp_where(sees_BCQQ[:, :, -1:], to_end_BCHQ))


def between(sees_QQ: Array, coarse_Q: Array, fine_Q: Array) -> Array:
    """Returns the decay from token j to token i at [i, j], or zero where i does not see j. Leading axes broadcast.

    The diagonal is a constant. As a sum minus itself, it would add two large terms to that sum's gradient, and their
    rounding would drown the true gradient of a head that forgets quickly.
    """
    log_QQ = (coarse_Q[..., None] - coarse_Q[..., None, :]) + (fine_Q[..., None] - fine_Q[..., None, :])
    return exp_where(sees_QQ, jnp.where(jnp.eye(coarse_Q.shape[-1], dtype=bool), 0, log_QQ))


def exp_where(valid: Array, x: Array) -> Array:
    """Returns exp(x) where `valid`, and zero elsewhere.

    It masks before the exp: an overflow that was masked afterwards would still make the gradient NaN.
    """
    return jnp.exp(jnp.where(valid, x, -jnp.inf))
