"""Flash attention in plain XLA, for any device. It holds one tile of scores at a time."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mxla.kernels.attention.mask import Intervals, Mask
from mxla.kernels.remat import name_attention_residuals

_NO_PEAK = -1e30
_dot = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class Dropout(NamedTuple):
    """A weight's draw follows its row's and head's key, and the places of its two tokens in the whole sequence."""

    rate: float
    keys_BH: Array
    places: tuple[Array, Array] | None = None  # Of the queries and of the keys. Default: 0, 1, ...


class _Draws(NamedTuple):
    keys_BH: Array
    queries_NR: Array
    keys_NC: Array


def tile_size(length: int) -> int:
    return min(length, 128 if length <= 1024 else 1024)


def attention(
    q_BSHK: Array,
    k_BSGK: Array,
    v_BSGV: Array,
    mask: Mask,
    scale: float,
    dropout: Dropout | None = None,
    known: tuple[Array, Array] | None = None,
    bias_HN: Array | None = None,
) -> tuple[Array, Array]:
    """Returns the output [B, S, H, V] and the scores' log-sum-exp [B, H, S].

    A bias has an entry for each distance from a query to a key, from 1 - S to S - 1.
    """
    batch, length, heads, _ = q_BSHK.shape
    groups = k_BSGK.shape[2]

    def tiled(x_BS: Array) -> Array:
        """[B, S, ...] as [tiles, B, size, ...]. Padding queries get empty intervals."""
        size = tile_size(x_BS.shape[1])
        x_BS = jnp.pad(x_BS, [(0, 0), (0, -x_BS.shape[1] % size)] + [(0, 0)] * (x_BS.ndim - 2))
        return x_BS.reshape(len(x_BS), -1, size, *x_BS.shape[2:]).swapaxes(0, 1)

    def by_query(x_BSH: Array) -> Array:
        """[tiles, B, G, Q, size, ...]. Q counts the query heads of a group."""
        return jnp.moveaxis(tiled(x_BSH.reshape(batch, length, groups, heads // groups, *x_BSH.shape[3:])), 2, 4)

    k_NBGCK, v_NBGCV = (tiled(x).swapaxes(2, 3) for x in (k_BSGK, v_BSGV))
    rate, draws = 0.0, None
    if dropout:
        places = dropout.places or (jnp.arange(length), jnp.arange(k_BSGK.shape[1]))
        rate, draws = dropout.rate, _Draws(dropout.keys_BH, *(tiled(x[None])[:, 0] for x in places))
    visible, known = Intervals(*map(tiled, mask.keys)), known and (by_query(known[0]), by_query(known[1].mT))
    bias_GQN = None
    if bias_HN is not None:
        padding = -length % k_NBGCK.shape[3]
        bias_GQN = jnp.pad(bias_HN, [(0, 0), (padding, padding)]).reshape(groups, heads // groups, -1)
    out_NBGQRV, lse_NBGQR = _flash(by_query(q_BSHK), k_NBGCK, v_NBGCV, bias_GQN, visible, draws, known, scale, rate)
    out_BSHV = out_NBGQRV.transpose(1, 0, 4, 2, 3, 5).reshape(batch, -1, heads, v_BSGV.shape[-1])
    return out_BSHV[:, :length], jnp.moveaxis(lse_NBGQR, 0, 3).reshape(batch, heads, -1)[..., :length]


def _over_keys[T](rows: Intervals, k_NBGCK: Array, step: Callable[[Array, T], T], start: T) -> T:
    """Folds `step` over the tiles of keys that any of these queries sees."""
    tiles, size = len(k_NBGCK), k_NBGCK.shape[3]
    if tiles == 1:
        return step(jnp.int32(0), start)
    first = jnp.min(rows.start, where=rows.stop > 0, initial=tiles * size) // size
    return lax.fori_loop(first, -(-rows.stop.max() // size), step, start)


def _tile_of_bias(bias_GQN: Array, ahead: Array, size: int) -> Array:
    """For keys that are so many tiles ahead. Rows one shorter than a period each start one place earlier in it."""
    window_GQN = lax.dynamic_slice_in_dim(bias_GQN, bias_GQN.shape[2] // 2 + (ahead - 1) * size + 1, 2 * size - 1, 2)
    periods_GQN = jnp.tile(jnp.pad(window_GQN, [(0, 0), (0, 0), (0, 1)]), size)[..., :-size]
    return periods_GQN.reshape(*bias_GQN.shape[:2], size, -1)[..., size - 1 :]


def _scores(
    q_BGQRK: Array, k_BGCK: Array, bias_GQN: Array | None, rows: Intervals, row: Array, column: Array, scale: float
) -> Array:
    key_C = column * k_BGCK.shape[2] + jnp.arange(k_BGCK.shape[2])
    start, stop = (x[:, None, None, :, None] for x in rows)
    s_BGQRC = scale * _dot("bgqrk,bgck->bgqrc", q_BGQRK, k_BGCK)
    if bias_GQN is not None:
        s_BGQRC += _tile_of_bias(bias_GQN, column - row, len(key_C))
    return jnp.where((start <= key_C) & (key_C < stop), s_BGQRC, -jnp.inf)


def _drop(x_BGQRC: Array, draws: _Draws | None, row: Array, column: Array, rate: float) -> Array:
    if draws is None:
        return x_BGQRC
    keys = draws.keys_BH.ravel()
    for places in (draws.queries_NR[row], draws.keys_NC[column]):
        keys = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)), (0, None))(keys, places).ravel()
    kept_BGQRC = jax.random.key_data(keys)[:, 0].reshape(x_BGQRC.shape) >= jnp.uint32(int(rate * 2**32))
    return jnp.where(kept_BGQRC, x_BGQRC / (1 - rate), 0)


def _forward(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    visible: Intervals,
    draws: _Draws | None,
    known: tuple | None,
    scale: float,
    rate: float,
) -> tuple[tuple[Array, Array], tuple]:
    def attend(inputs: tuple[Array, Array, Intervals]) -> tuple[Array, Array]:
        row, q_BGQRK, rows = inputs

        def step(column: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            out, old_peak, total = carry
            s = _scores(q_BGQRK, k[column], bias, rows, row, column, scale)
            peak = jnp.maximum(old_peak, s.max(-1, keepdims=True))
            p, decay = jnp.exp(s - peak), jnp.exp(old_peak - peak)
            kept = _drop(p, draws, row, column, rate).astype(v.dtype)
            out = out * decay + _dot("bgqrc,bgcv->bgqrv", kept, v[column])
            return out, peak, total * decay + p.sum(-1, keepdims=True)

        zeros = jnp.zeros((*q_BGQRK.shape[:-1], 1), jnp.float32)
        start: tuple[Array, ...] = (zeros.repeat(v.shape[-1], axis=-1), zeros + _NO_PEAK, zeros)
        out, peak, total = _over_keys(rows, k, step, start)
        total = jnp.maximum(total, 1e-30)  # Padding rows meet no key.
        return (out / total).astype(v.dtype), (peak + jnp.log(total))[..., 0]

    out, lse = known or lax.map(attend, (jnp.arange(len(q)), q, visible))
    q, k, v, out, lse = name_attention_residuals(q, k, v, out, lse)
    return (out, lse), (q, k, v, bias, out, lse, visible, draws)


def _backward(scale: float, rate: float, saved: tuple, cotangents: tuple[Array, Array]) -> tuple:
    q, k, v, bias, out, lse, visible, draws = saved
    do, dlse = cotangents
    delta = jnp.sum(out.astype(jnp.float32) * do, axis=-1) - dlse

    def visit(totals: tuple, inputs: tuple) -> tuple[tuple, Array]:
        row, q_BGQRK, do_BGQRV, lse_BGQR, delta_BGQR, rows = inputs

        def step(column: Array, carry: tuple) -> tuple:
            dq, dk, dv, d_bias = carry
            p = jnp.exp(_scores(q_BGQRK, k[column], bias, rows, row, column, scale) - lse_BGQR[..., None])
            dp = _drop(_dot("bgqrv,bgcv->bgqrc", do_BGQRV, v[column]), draws, row, column, rate)
            ds = (scale * p * (dp - delta_BGQR[..., None])).astype(q.dtype)
            if bias is not None:
                tile = functools.partial(_tile_of_bias, ahead=column - row, size=k.shape[3])
                d_bias += jax.vjp(tile, bias)[1]((p * (dp - delta_BGQR[..., None])).sum(axis=0))[0]
            kept = _drop(p, draws, row, column, rate).astype(v.dtype)
            return (
                dq + _dot("bgqrc,bgck->bgqrk", ds, k[column]),
                _add_to_tile(dk, column, _dot("bgqrc,bgqrk->bgck", ds, q_BGQRK)),
                _add_to_tile(dv, column, _dot("bgqrc,bgqrv->bgcv", kept, do_BGQRV)),
                d_bias,
            )

        start: tuple[Array, ...] = (jnp.zeros(q_BGQRK.shape, jnp.float32), *totals)
        dq, *others = _over_keys(rows, k, step, start)
        return tuple(others), dq.astype(q.dtype)

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), (k, v, bias))
    (dk, dv, d_bias), dq = lax.scan(visit, zeros, (jnp.arange(len(q)), q, do, lse, delta, visible))
    return dq, dk.astype(k.dtype), dv.astype(v.dtype), d_bias, None, None, None


def _add_to_tile(tiles: Array, index: Array, tile: Array) -> Array:
    return lax.dynamic_update_index_in_dim(tiles, tiles[index] + tile, index, 0)


_flash = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(7, 8))
_flash.defvjp(_forward, _backward)
