"""The Hopper kernels as one differentiable scan."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mxla.kernels.hopper import Chip, call
from mxla.kernels.mamba.chunks import chunked, decays
from mxla.kernels.mamba.hopper_chunks import Direction, outputs, query_gradients
from mxla.kernels.mamba.hopper_states import CHANNELS, CHUNK, states
from mxla.kernels.remat import save_matmul_output

LARGEST_STATE = 128


class _Operands(NamedTuple):
    x_THP: Array
    b_TGN: Array
    c_TGN: Array
    sums_HT: Array
    entering_HT: Array
    leaving_HT: Array
    across_HC: Array


def scan(x_BSHP: Array, log_decay_BSH: Array, b_BSGN: Array, c_BSGN: Array, starts_BS: Array, *, chip: Chip) -> Array:
    """The batch runs as one sequence. A head is padded, or cut into several, to have 64 channels."""
    batch, length, heads, channels = x_BSHP.shape
    count, pieces = batch * length, -(-channels // CHANNELS)

    def flat(x_BS: Array) -> Array:
        x_1CQ = chunked(x_BS.reshape(1, count, *x_BS.shape[2:]), CHUNK)
        return jnp.pad(x_1CQ.reshape(-1, *x_BS.shape[2:]), [(0, 0), (0, 0), (0, -x_BS.shape[3] % CHANNELS)])

    starts_1T = (starts_BS | (jnp.arange(length) == 0)).reshape(1, count)
    found = decays(log_decay_BSH.reshape(1, count, heads).repeat(pieces, axis=2), starts_1T, CHUNK)
    # Only differences of the sums count, and around zero float32 keeps more of them.
    sums_BCHQ = (found.coarse_BCHQ - found.coarse_BCHQ.min(axis=-1, keepdims=True) / 2) + found.fine_BCHQ
    vectors = sums_BCHQ, found.entering_BCHQ, found.leaving_BCHQ, found.entering_BCHQ[..., -1]
    operands = _Operands(
        flat(x_BSHP).reshape(-1, heads * pieces, CHANNELS),
        flat(b_BSGN),
        flat(c_BSGN),
        *(x[0].swapaxes(0, 1).reshape(heads * pieces, -1) for x in vectors),
    )
    y_THP = _scan(chip, 1 if length % CHUNK else batch, operands, found.sees_BCQQ[0].astype(x_BSHP.dtype))
    return y_THP[:count].reshape(batch, length, heads, -1)[..., :channels]


def _directions(given: _Operands, sees_CQQ: Array, states: Array, d_states: Array | None = None) -> list[Direction]:
    sums_HT = given.sums_HT * math.log2(math.e)
    return [
        Direction(given.c_TGN, given.b_TGN, sees_CQQ.reshape(-1, CHUNK), states, sums_HT, given.entering_HT),
        Direction(given.b_TGN, given.c_TGN, sees_CQQ.mT.reshape(-1, CHUNK), d_states, -sums_HT, given.leaving_HT),
    ]


def _forward(chip: Chip, rows: int, given: _Operands, sees_CQQ: Array) -> tuple[Array, tuple]:
    inputs = given.x_THP, given.b_TGN, given.leaving_HT, given.across_HC
    states_CHPN = save_matmul_output(call(states, chip, *inputs, rows=rows, reverse=False))
    onward, _ = _directions(given, sees_CQQ, states_CHPN)
    return call(outputs, chip, onward, given.x_THP), (given, sees_CQQ, states_CHPN)


def _backward(chip: Chip, rows: int, saved: tuple, dy_THP: Array) -> tuple[_Operands, None]:
    given, sees_CQQ, states_CHPN = saved
    d_states_CHPN = call(states, chip, dy_THP, given.c_TGN, given.entering_HT, given.across_HC, rows=rows, reverse=True)
    onward, back = _directions(given, sees_CQQ, states_CHPN, d_states_CHPN)
    dc_TGN, d_entering_HT, at_i_HT = call(query_gradients, chip, onward, given.x_THP, dy_THP)
    db_TGN, d_leaving_HT, at_j_HT = call(query_gradients, chip, back, dy_THP, given.x_THP)
    d_across_HC = (states_CHPN.astype(jnp.float32) * d_states_CHPN).sum(axis=(2, 3)).T
    dx_THP = call(outputs, chip, back, dy_THP)
    return _Operands(dx_THP, db_TGN, dc_TGN, at_i_HT - at_j_HT, d_entering_HT, d_leaving_HT, d_across_HC), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _scan(chip: Chip, rows: int, given: _Operands, sees_CQQ: Array) -> Array:
    return _forward(chip, rows, given, sees_CQQ)[0]


_scan.defvjp(_forward, _backward)
