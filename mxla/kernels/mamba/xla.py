"""Mamba-2's chunked scan (SSD) in plain XLA: matmuls within chunks, and a recurrence from chunk to chunk.

It is the `xla` backend of `kernels.mamba`, which runs on any device, and the Mamba layer also calls it for prefill.
It does the job of mamba_ssm's `mamba_chunk_scan_combined`, with x already multiplied by dt, and log_decay = A * dt.

The scan is state = exp(log_decay) * state + outer(x, b), and y = state @ c. The state is zero before a token that
`starts` a document. `decays` gives each chunk's causal mask (`sees`), the running sums of its log decays (`coarse` plus
`fine`), and the decays from the chunk's start to a token (`entering`) and from a token to the chunk's end (`leaving`).

Array names end in their dimensions: B batch, S sequence, C chunks, Q a chunk's tokens, H heads, G groups of heads that
share b and c, R the heads of a group, P a head's channels, and N the state's size.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from mxla.kernels.mamba.chunks import between, chunked, decays

_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def scan(
    x_BSHP: Array,
    log_decay_BSH: Array,
    b_BSGN: Array,
    c_BSGN: Array,
    starts_BS: Array,
    *,
    chunk: int,
    state_BHPN: Array | None = None,
) -> tuple[Array, Array]:
    """Returns y [B, S, H, P], and the float32 state after the last token. `state_BHPN` is the initial state.

    `chunk` is the number of tokens in a chunk.
    """
    batch, length, heads, channels = x_BSHP.shape
    groups, state_size = b_BSGN.shape[2:]
    dtype = x_BSHP.dtype
    chunk = min(chunk, length)
    sees_BCQQ, *vectors = decays(log_decay_BSH, starts_BS, chunk)
    # Each is [B, C, G, R, Q]. They come in the order of the fields of `Decays`.
    coarse, fine, entering, leaving = (x.reshape(batch, -1, groups, heads // groups, chunk) for x in vectors)
    x_BCGRQP = jnp.moveaxis(chunked(x_BSHP.reshape(batch, length, groups, -1, channels), chunk), 2, 4)
    b_BCQGN = chunked(b_BSGN, chunk)
    c_BCQGN = chunked(c_BSGN, chunk)

    # What each token gets from the earlier tokens of its own chunk.
    scores_BCG1QQ = _einsum("bcign,bcjgn->bcgij", c_BCQGN, b_BCQGN)[:, :, :, None]
    weights_BCGRQQ = (scores_BCG1QQ * between(sees_BCQQ[:, :, None, None], coarse, fine)).astype(dtype)
    y_BCGRQP = _einsum("bcgrij,bcgrjp->bcgrip", weights_BCGRQQ, x_BCGRQP)

    def advance(state_BGRPN: Array, one_chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        """Returns the state after one chunk, and the state before it as the scan's output."""
        decay_BGR, added_BGRPN = one_chunk
        return decay_BGR[..., None, None] * state_BGRPN + added_BGRPN, state_BGRPN.astype(dtype)

    # What each token gets from the state before its chunk.
    added_CBGRPN = _einsum("bcgrjp,bcjgn->cbgrpn", (x_BCGRQP * leaving[..., None]).astype(dtype), b_BCQGN)
    first = jnp.zeros_like(added_CBGRPN[0]) if state_BHPN is None else state_BHPN.reshape(added_CBGRPN.shape[1:])
    across_CBGR = entering[..., -1].swapaxes(0, 1)  # The decay over each whole chunk.
    last, states_CBGRPN = lax.scan(advance, first, (across_CBGR, added_CBGRPN))
    y_BCGRQP += entering[..., None] * _einsum("cbgrpn,bcign->bcgrip", states_CBGRPN, c_BCQGN)
    y_BSHP = jnp.moveaxis(y_BCGRQP.astype(dtype), 4, 2).reshape(batch, -1, heads, channels)[:, :length]
    return y_BSHP, last.reshape(batch, heads, channels, state_size)
