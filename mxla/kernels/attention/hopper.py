"""The Hopper attention kernels as one differentiable function, with their tile sizes."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mxla.kernels import hopper
from mxla.kernels.attention.hopper_forward import forward
from mxla.kernels.attention.hopper_keys import key_gradients
from mxla.kernels.attention.hopper_queries import query_gradients
from mxla.kernels.attention.hopper_tiles import LOG2_E, Saved, Tiling
from mxla.kernels.attention.mask import Intervals, Mask
from mxla.kernels.hopper import Chip
from mxla.kernels.remat import name_attention_residuals


class Tuning(NamedTuple):
    forward: Tiling
    queries: Tiling
    keys: Tiling
    fused: Tiling | None  # All three gradients in one kernel, where the registers allow it.


# The defaults, by key and value size. Other heads are padded with zeros to the next row that holds them.
TUNINGS = {
    (64, 64): Tuning(Tiling(128, 3, 2), Tiling(128, 3, 2), Tiling(128, 3, 2), None),
    (128, 128): Tuning(
        Tiling(128, 2), Tiling(128, 2), Tiling(64, 3, order="early"), Tiling(64, 2, order="early", lag=1)
    ),
    (192, 128): Tuning(Tiling(64, 3), Tiling(64, 3), Tiling(64, 2, order="serial"), None),
}


def padded_sizes(key_size: int, value_size: int) -> tuple[int, int] | None:
    return next((sizes for sizes in TUNINGS if sizes[0] >= key_size and sizes[1] >= value_size), None)


def tuning_of(sizes: tuple[int, int], chip: Chip) -> Tuning:
    """A tuned table names each kernel with its head sizes, as in `attention_forward/128x128`."""

    def tuned(kernel: str, default: Tiling) -> Tiling:
        return Tiling(**chip.tuned(f"attention_{kernel}/{sizes[0]}x{sizes[1]}", **dataclasses.asdict(default)))

    defaults = TUNINGS[sizes]
    return Tuning(
        forward=tuned("forward", defaults.forward),
        queries=tuned("query_gradients", defaults.queries),
        keys=tuned("key_gradients", defaults.keys),
        fused=defaults.fused and tuned("fused_gradients", defaults.fused),
    )


def attention(
    q_BSHK: Array,
    k_BSGK: Array,
    v_BSGV: Array,
    mask: Mask,
    scale: float,
    known: tuple[Array, Array] | None = None,
    *,
    chip: Chip,
    deterministic: bool = False,
) -> tuple[Array, Array]:
    """Returns the output [B, S, H, V] and the scores' log-sum-exp [B, H, S]."""
    batch, length, heads, key_size = q_BSHK.shape
    value_size, count = v_BSGV.shape[-1], batch * length
    sizes = padded_sizes(key_size, value_size)
    assert sizes is not None, "the backend's choice rules out larger heads"
    tuning = tuning_of(sizes, chip)
    if deterministic:
        tuning = tuning._replace(fused=None)
    total = batch * max(length, k_BSGK.shape[1])  # The kernels take as many keys as queries.
    total += -total % math.lcm(*(math.lcm(2 * tiling.held, tiling.streamed) for tiling in tuning if tiling))

    def flat(x_BSHK: Array, size: int) -> Array:
        x_THK = x_BSHK.reshape(-1, *x_BSHK.shape[2:])
        return jnp.pad(x_THK, [(0, total - len(x_THK)), (0, 0), (0, size - x_THK.shape[-1])])

    def flat_intervals(intervals: Intervals, among: int) -> Intervals:
        offset_B1, ends = among * jnp.arange(batch, dtype=jnp.int32)[:, None], (0, total - intervals.start.size)
        return Intervals(*(jnp.pad((x + offset_B1).ravel(), ends, constant_values=batch * among) for x in intervals))

    if known:
        lse_HT = jnp.pad(known[1].swapaxes(0, 1).reshape(heads, count), [(0, 0), (0, total - count)])
        known = flat(known[0], sizes[1]), lse_HT * LOG2_E
    out_THV, lse_HT = _flash(
        flat(q_BSHK, sizes[0]),
        flat(k_BSGK, sizes[0]),
        flat(v_BSGV, sizes[1]),
        flat_intervals(mask.keys, k_BSGK.shape[1]),
        flat_intervals(mask.queries, length),
        known,
        _Options(scale, tuning, chip),
    )
    out_BSHV = out_THV[:count, :, :value_size].reshape(batch, length, heads, value_size)
    return out_BSHV, lse_HT[:, :count].reshape(heads, batch, length).swapaxes(0, 1)


class _Options(NamedTuple):
    scale: float
    tuning: Tuning
    chip: Chip


def _forward(
    q: Array, k: Array, v: Array, keys: Intervals, queries: Intervals, known: tuple | None, options: _Options
) -> tuple[tuple[Array, Array], tuple]:
    scale, tuning, chip = options
    out, lse = known or hopper.call(forward, chip, q, k, v, keys, scale=scale, tiling=tuning.forward)
    q, k, v, out, lse = name_attention_residuals(q, k, v, out, lse)
    return (out, lse / LOG2_E), (q, k, v, out, lse, keys, queries)


def _backward(options: _Options, residuals: tuple, cotangents: tuple[Array, Array]) -> tuple:
    scale, tuning, chip = options
    q, k, v, out, lse, keys, queries = residuals
    do, dlse = cotangents
    saved = Saved(q, k, v, do, lse, jnp.sum(out.astype(jnp.float32) * do, axis=-1).T - dlse)
    tiling, fused = tuning.fused or tuning.keys, bool(tuning.fused)
    dq, dk, dv = hopper.call(key_gradients, chip, saved, queries, scale=scale, tiling=tiling, with_queries=fused)
    if dq is None:
        dq = hopper.call(query_gradients, chip, saved, keys, scale=scale, tiling=tuning.queries)
    return dq, dk, dv, None, None, None


_flash = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(6,))
_flash.defvjp(_forward, _backward)
