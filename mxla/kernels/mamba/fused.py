"""One GPU generation's kernels for Mamba-2's scan as one differentiable function, like `mamba_chunk_scan_combined`.

The scan is state = exp(log_decay) * state + outer(x, b), and y = state @ c. It runs in chunks of 128 tokens: the
`states` kernel carries the state from chunk to chunk, and `outputs` then computes all chunks in parallel, as linear
attention with q = c, k = b and v = x. The backward pass is the same scan backward in time, with b and c swapped.

Array names end in their dimensions: B batch, S sequence, T tokens of the flattened batch, C chunks, Q a chunk's tokens,
H heads, G groups of heads that share b and c, P a head's channels, and N the state's size. `sees_CQQ` is 1 where token
j is at or before token i in the same document. `rows` is the number of equal parts of the T tokens that share no
state, and so are scanned in parallel. A `Ref` is an array or, in a kernel, a pointer to it.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mxla.kernels.hopper import Ref
from mxla.kernels.mamba.chunks import chunked, decays
from mxla.kernels.remat import save_matmul_output

CHUNK = 128  # Tokens in a chunk.
CHANNELS = 64  # Channels of a head.
LARGEST_STATE = 128  # The largest N that the kernels take.


class ScanKernels(NamedTuple):
    """One GPU generation's three kernels, bound to a chip."""

    states: Callable[..., Array]  # Gives the state before each chunk.
    outputs: Callable[..., Array]  # Gives y for a `Direction` and its values.
    query_gradients: Callable[..., tuple[Array, ...]]  # Gives the gradients of its q, `edge` and `sums`, and dy . v.


class Direction(NamedTuple):
    """The scan's operands as linear attention, in one direction of time.

    Forward in time, q is Mamba's c and k is its b. Backward they swap, and the states are the states' gradients.
    """

    q_TGN: Ref
    k_TGN: Ref
    sees_TQ: Ref  # The mask within each chunk, as 1 or 0.
    states_CHPN: Ref  # The state that enters each chunk.
    sums_HT: Ref  # Running sums of the log decay in base 2: the decay from j to i is exp2(sum at i - sum at j).
    edge_HT: Ref  # The decay from the entering state to a token.


class _Operands(NamedTuple):
    """What the kernels read, with the batch joined into one sequence of T tokens."""

    x_THP: Array
    b_TGN: Array
    c_TGN: Array
    sums_HT: Array  # Running sums of the log decay within each chunk.
    entering_HT: Array  # The decay from before the chunk to a token.
    leaving_HT: Array  # The decay from a token to the chunk's end.
    across_HC: Array  # The decay over a whole chunk.


def scan(
    x_BSHP: Array, log_decay_BSH: Array, b_BSGN: Array, c_BSGN: Array, starts_BS: Array, *, kernels: ScanKernels
) -> Array:
    """Runs the scan over a batch, and returns y [B, S, H, P]. The state is reset where `starts_BS` is true.

    The batch runs as one sequence, in which each of its sequences starts a document. A head is padded, or cut into
    several pieces, to have 64 channels.
    """
    batch, length, heads, channels = x_BSHP.shape
    tokens = batch * length
    pieces = -(-channels // CHANNELS)  # Of one head. The kernels take each piece as a head of its own.

    def flat(x_BS: Array) -> Array:
        """Joins the batch into one sequence of whole chunks, and pads the last dimension to a multiple of 64."""
        x_1CQ = chunked(x_BS.reshape(1, tokens, *x_BS.shape[2:]), CHUNK)
        return jnp.pad(x_1CQ.reshape(-1, *x_BS.shape[2:]), [(0, 0), (0, 0), (0, -x_BS.shape[3] % CHANNELS)])

    starts_1T = (starts_BS | (jnp.arange(length) == 0)).reshape(1, tokens)
    decay = decays(log_decay_BSH.reshape(1, tokens, heads).repeat(pieces, axis=2), starts_1T, CHUNK)
    # The running sums of the log decay come in two parts: an exact coarse one, and the fine rest. Only their
    # differences matter, so they are centred on zero, where float32 is most precise.
    sums_BCHQ = (decay.coarse_BCHQ - decay.coarse_BCHQ.min(axis=-1, keepdims=True) / 2) + decay.fine_BCHQ
    vectors = sums_BCHQ, decay.entering_BCHQ, decay.leaving_BCHQ, decay.entering_BCHQ[..., -1]
    operands = _Operands(
        flat(x_BSHP).reshape(-1, heads * pieces, CHANNELS),
        flat(b_BSGN),
        flat(c_BSGN),
        # Each of `vectors` drops its batch of one, and becomes [H, T] or, for the last, [H, C].
        *(x[0].swapaxes(0, 1).reshape(heads * pieces, -1) for x in vectors),
    )
    rows = 1 if length % CHUNK else batch  # Sequences of whole chunks can carry their states in parallel.
    y_THP = _scan(kernels, rows, operands, decay.sees_BCQQ[0].astype(x_BSHP.dtype))
    return y_THP[:tokens].reshape(batch, length, heads, -1)[..., :channels]


def _directions(operands: _Operands, sees_CQQ: Array, states: Array, d_states: Array | None = None) -> list[Direction]:
    """Returns the chunk kernels' operands for the scan forward in time, and for its transpose, backward in time.

    The latter carries `d_states`, the states' gradients. The sums are converted to base 2, in which the kernels work.
    """
    sums_HT = operands.sums_HT * math.log2(math.e)
    return [
        Direction(
            q_TGN=operands.c_TGN,
            k_TGN=operands.b_TGN,
            sees_TQ=sees_CQQ.reshape(-1, CHUNK),
            states_CHPN=states,
            sums_HT=sums_HT,
            edge_HT=operands.entering_HT,
        ),
        Direction(
            q_TGN=operands.b_TGN,
            k_TGN=operands.c_TGN,
            sees_TQ=sees_CQQ.mT.reshape(-1, CHUNK),
            states_CHPN=d_states,
            sums_HT=-sums_HT,
            edge_HT=operands.leaving_HT,
        ),
    ]


def _forward(kernels: ScanKernels, rows: int, operands: _Operands, sees_CQQ: Array) -> tuple[Array, tuple]:
    """Computes the state at each chunk's edge, and from those all chunks' outputs in parallel.

    Returns y, and what `_backward` needs, as the `forward` of a `torch.autograd.Function` would save it.
    """
    states_CHPN = kernels.states(
        operands.x_THP, operands.b_TGN, operands.leaving_HT, operands.across_HC, rows=rows, reverse=False
    )
    states_CHPN = save_matmul_output(states_CHPN)  # Selective activation recomputation keeps these.
    forward_in_time, _ = _directions(operands, sees_CQQ, states_CHPN)
    return kernels.outputs(forward_in_time, operands.x_THP), (operands, sees_CQQ, states_CHPN)


def _query_gradients(
    kernels: ScanKernels, direction: Direction, v_THP: Array, dy_THP: Array
) -> tuple[Array, Array, Array]:
    """Returns the gradients of q, `edge` and `sums` in one direction of time.

    A token's decay to itself is a constant, for the reason in `chunks.between`. So the kernel gets a mask without its
    diagonal, and the diagonal's part of dq is added here.
    """
    length, groups, _ = direction.k_TGN.shape
    sees_CQQ = direction.sees_TQ.reshape(-1, CHUNK, CHUNK)
    others = direction._replace(sees_TQ=jnp.where(jnp.eye(CHUNK, dtype=bool), 0, sees_CQQ).reshape(-1, CHUNK))
    dq_TGN, d_edge_HT, d_sums_HT, dy_dot_v_HT = kernels.query_gradients(others, v_THP, dy_THP)
    dy_dot_v_TG1 = dy_dot_v_HT.reshape(groups, -1, length).sum(axis=1).T[..., None]
    return (dq_TGN + dy_dot_v_TG1 * direction.k_TGN).astype(dq_TGN.dtype), d_edge_HT, d_sums_HT


def _backward(kernels: ScanKernels, rows: int, saved: tuple, dy_THP: Array) -> tuple[_Operands, None]:
    """Computes the states' gradients backward in time, and from those all chunks' gradients in parallel."""
    operands, sees_CQQ, states_CHPN = saved
    d_states_CHPN = kernels.states(
        dy_THP, operands.c_TGN, operands.entering_HT, operands.across_HC, rows=rows, reverse=True
    )
    forward_in_time, backward_in_time = _directions(operands, sees_CQQ, states_CHPN, d_states_CHPN)
    dc_TGN, d_entering_HT, d_sums_at_i_HT = _query_gradients(kernels, forward_in_time, operands.x_THP, dy_THP)
    db_TGN, d_leaving_HT, d_sums_at_j_HT = _query_gradients(kernels, backward_in_time, dy_THP, operands.x_THP)
    d_across_HC = (states_CHPN.astype(jnp.float32) * d_states_CHPN).sum(axis=(2, 3)).T
    dx_THP = kernels.outputs(backward_in_time, dy_THP)
    # The decay from j to i is exp(sums[i] - sums[j]), so the sums' gradient has a term for each.
    return _Operands(
        dx_THP, db_TGN, dc_TGN, d_sums_at_i_HT - d_sums_at_j_HT, d_entering_HT, d_leaving_HT, d_across_HC
    ), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _scan(kernels: ScanKernels, rows: int, operands: _Operands, sees_CQQ: Array) -> Array:
    y_THP, _ = _forward(kernels, rows, operands, sees_CQQ)
    return y_THP


_scan.defvjp(_forward, _backward)
