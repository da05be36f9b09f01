"""The Hopper attention kernels as one differentiable function, with their tile sizes.

These are flash attention kernels for H100 and H200, written in Pallas, and the `pallas` backend of `kernels.attention`.
A `Chip` is the GPU that they are built for, with its table of tuned tile sizes.

This file pads the operands, joins the batch's rows into one sequence, and ties the kernels together by a custom VJP.
Each kernel keeps one tile of tokens in shared memory (the held tile), and loops over the tiles of the other side of
attention (the streamed tiles). A `Tiling` gives their sizes and pipeline stages. A mask is stored as `Intervals`: for
each token, the positions start <= p < stop that it meets on the other side. `mask.keys` has the keys that each query
sees, and `mask.queries` the queries that see each key.

Array names end in their dimensions: B batch, S sequence, T tokens of the flattened batch, H query heads, G key/value
heads, K key size and V value size. `lse` is the log-sum-exp of a query's scores, and `do` the output's gradient.
"""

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
from mxla.kernels.remat import save_attention_residuals


class Tuning(NamedTuple):
    """The tile sizes of each attention kernel, for one size of head."""

    forward: Tiling
    queries: Tiling  # The kernel for dq.
    keys: Tiling  # The kernel for dk and dv.
    fused: Tiling | None  # All three gradients in one kernel, where the registers allow it.


# The defaults, by key and value size. Other heads are padded with zeros to the first entry that is large enough, so
# the entries must be in rising order. A message of `_hopper_limits` in backends.py spells out the largest.
# `stages` and `held_stages` count the streamed and the held tiles in shared memory. `order` says when the matmul for dv
# starts, which trades overlap for registers. With `lag=1`, a step's dq is added one step later.
TUNINGS = {
    (64, 64): Tuning(
        forward=Tiling(streamed=128, stages=3, held_stages=2),
        queries=Tiling(streamed=128, stages=3, held_stages=2),
        keys=Tiling(streamed=128, stages=3, held_stages=2),
        # Shared memory has no room for more stages or a lag, and CUDA 12 spills registers with any other order.
        fused=Tiling(streamed=128, stages=2, order="serial"),
    ),
    (128, 128): Tuning(
        forward=Tiling(streamed=128, stages=2),
        queries=Tiling(streamed=128, stages=2),
        keys=Tiling(streamed=64, stages=3, order="early"),
        fused=Tiling(streamed=64, stages=2, order="early", lag=1),
    ),
    (192, 128): Tuning(
        forward=Tiling(streamed=64, stages=3),
        queries=Tiling(streamed=64, stages=3),
        keys=Tiling(streamed=64, stages=2, order="serial"),
        fused=None,
    ),
}


def padded_sizes(key_size: int, value_size: int) -> tuple[int, int] | None:
    """Returns the smallest key and value sizes with kernels that hold this head, or None if it is too large."""
    return next((sizes for sizes in TUNINGS if sizes[0] >= key_size and sizes[1] >= value_size), None)


def tuning_of(sizes: tuple[int, int], chip: Chip) -> Tuning:
    """Returns the default tile sizes for heads of these sizes, overridden by the chip's tuned table.

    The table names each kernel with its head sizes, as in `attention_forward/128x128`.
    """

    def tuned(kernel: str, default: Tiling) -> Tiling:
        return Tiling(**chip.tuned(f"attention_{kernel}/{sizes[0]}x{sizes[1]}", **dataclasses.asdict(default)))

    defaults = TUNINGS[sizes]
    return Tuning(
        forward=tuned("forward", defaults.forward),
        queries=tuned("query_gradients", defaults.queries),
        keys=tuned("key_gradients", defaults.keys),
        fused=tuned("fused_gradients", defaults.fused) if defaults.fused else None,
    )


def attention(
    q_BSHK: Array,
    k_BSGK: Array,
    v_BSGV: Array,
    mask: Mask,
    scale: float,
    merged: tuple[Array, Array] | None = None,
    *,
    chip: Chip,
    deterministic: bool = False,
) -> tuple[Array, Array]:
    """Returns the output [B, S, H, V] and the scores' log-sum-exp [B, H, S].

    The batch runs as one long sequence, whose intervals keep the rows apart.

    Context parallelism passes `merged` in its backward pass: the output and log-sum-exp over all ranks' keys. The
    forward kernel is then skipped and they are returned as they are. The gradient is the part that is due to the keys
    given here.
    """
    batch, length, heads, key_size = q_BSHK.shape
    value_size = v_BSGV.shape[-1]
    tokens = batch * length
    sizes = padded_sizes(key_size, value_size)
    assert sizes is not None, "the backend's choice rules out larger heads"
    padded_key_size, padded_value_size = sizes
    tuning = tuning_of(sizes, chip)
    if deterministic:  # The fused kernel sums dq in no fixed order.
        tuning = tuning._replace(fused=None)
    padded_tokens = batch * max(length, k_BSGK.shape[1])  # The kernels take as many keys as queries.
    # Every kernel needs whole streamed tiles, and whole pairs of held tiles.
    multiple = math.lcm(*(math.lcm(2 * tiling.held, tiling.streamed) for tiling in tuning if tiling))
    padded_tokens += -padded_tokens % multiple

    def flat(x_BSHK: Array, size: int) -> Array:
        """Joins the batch's rows into one sequence, and pads its tokens and its channels."""
        x_THK = x_BSHK.reshape(-1, *x_BSHK.shape[2:])
        return jnp.pad(x_THK, [(0, padded_tokens - len(x_THK)), (0, 0), (0, size - x_THK.shape[-1])])

    def flat_intervals(intervals: Intervals, other_length: int) -> Intervals:
        """Shifts the intervals into the joined sequence of the other side. Padding gets empty ones."""
        offset_B1 = other_length * jnp.arange(batch, dtype=jnp.int32)[:, None]
        padding = (0, padded_tokens - intervals.start.size)
        end = batch * other_length
        start_T, stop_T = (jnp.pad((x + offset_B1).ravel(), padding, constant_values=end) for x in intervals)
        return Intervals(start_T, stop_T)

    if merged:
        merged_out_BSHV, merged_lse_BHS = merged
        lse_HT = jnp.pad(merged_lse_BHS.swapaxes(0, 1).reshape(heads, tokens), [(0, 0), (0, padded_tokens - tokens)])
        merged = flat(merged_out_BSHV, padded_value_size), lse_HT * LOG2_E
    out_THV, lse_HT = _flash(
        flat(q_BSHK, padded_key_size),
        flat(k_BSGK, padded_key_size),
        flat(v_BSGV, padded_value_size),
        flat_intervals(mask.keys, other_length=k_BSGK.shape[1]),
        flat_intervals(mask.queries, other_length=length),
        merged,
        _Options(scale, tuning, chip),
    )
    out_BSHV = out_THV[:tokens, :, :value_size].reshape(batch, length, heads, value_size)
    return out_BSHV, lse_HT[:, :tokens].reshape(heads, batch, length).swapaxes(0, 1)


class _Options(NamedTuple):
    """The static arguments of both passes."""

    scale: float
    tuning: Tuning
    chip: Chip


def _forward(
    q: Array, k: Array, v: Array, keys: Intervals, queries: Intervals, merged: tuple | None, options: _Options
) -> tuple[tuple[Array, Array], tuple]:
    """Runs the forward kernel, unless `merged` has its results. Returns them and what the backward pass needs.

    The kernels keep the log-sum-exp in base 2, and the caller gets it in base e.
    """
    scale, tuning, chip = options
    out, lse = merged or hopper.call(forward, chip, q, k, v, keys, scale=scale, tiling=tuning.forward)
    q, k, v, out, lse = save_attention_residuals(q, k, v, out, lse)  # Marks them, so that recomputation can keep them.
    return (out, lse / LOG2_E), (q, k, v, out, lse, keys, queries)


def _backward(options: _Options, residuals: tuple, cotangents: tuple[Array, Array]) -> tuple:
    """Runs the fused kernel for all three gradients if there is one, and otherwise one for dk and dv and one for dq."""
    scale, tuning, chip = options
    q, k, v, out, lse, keys, queries = residuals
    do, dlse = cotangents
    # A score's gradient is p * (dp - delta). The gradient of `lse` adds p * dlse to that, so it folds into delta.
    delta_HT = jnp.sum(out.astype(jnp.float32) * do, axis=-1).T - dlse
    saved = Saved(q, k, v, do, lse, delta_HT)
    tiling = tuning.fused or tuning.keys
    fused = bool(tuning.fused)
    dq, dk, dv = hopper.call(key_gradients, chip, saved, queries, scale=scale, tiling=tiling, with_queries=fused)
    if dq is None:
        dq = hopper.call(query_gradients, chip, saved, keys, scale=scale, tiling=tuning.queries)
    return dq, dk, dv, None, None, None  # The two intervals and `merged` have no gradient.


# Like a `torch.autograd.Function`, which returns `_forward`'s (out, lse). Argument 6 is `options`.
_flash = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(6,))
_flash.defvjp(_forward, _backward)
