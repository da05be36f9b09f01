"""Attention over a sequence that is split among the `context` ranks.

`ring` (Liu et al., 2023) and `all_gather` bring each rank's keys to the queries, and join the results by their
log-sum-exps. Neither keeps another rank's keys for the backward pass. `all_to_all` (Jacobs et al., 2023) trades a part
of the sequence for a part of the heads.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from mxla.kernels.attention.backends import attention, attention_with_lse
from mxla.kernels.attention.mask import Intervals, Mask
from mxla.kernels.attention.xla import Dropout
from mxla.kernels.remat import name_attention_residuals, save_matmul_output
from mxla.kernels.target import Kernels
from mxla.sharding.context import by_rank, cp_shard, in_order, tokens_before
from mxla.sharding.layout import CONTEXT, Layout

type Pair = tuple[Array, Array]


def attend(
    q_BSHK: Array,
    k_BSGK: Array,
    v_BSGV: Array,
    mask: Mask,
    dropout: Dropout | None,
    scale: float,
    layout: Layout,
    kernels: Kernels,
    bias_HN: Array | None = None,
) -> Array:
    """Takes this rank's tokens, and the mask of whole sequences. A bias needs them unsplit."""
    whole = functools.partial(attention, backend=kernels.attention, target=kernels.target, scale=scale)
    if layout.cp_size == 1:
        return whole(q_BSHK, k_BSGK, v_BSGV, mask, dropout=dropout, bias_HN=bias_HN)
    if layout.cp_comm_type != "all_to_all":
        rate, keys_BH, _ = dropout or (0.0, None, None)
        return _in_parts(_Parts(layout, kernels, scale, rate), q_BSHK, (k_BSGK, v_BSGV), mask, keys_BH)

    def by_head(x_BSH: Array) -> Array:
        """Ranks that share a group each get a copy of it."""
        x_BSH = x_BSH.repeat(layout.cp_size // math.gcd(layout.cp_size, x_BSH.shape[2]), axis=2)
        return in_order(lax.all_to_all(x_BSH, layout.active_axes(CONTEXT), 2, 1, tiled=True), layout)

    if dropout:
        keys_BCH = dropout.keys_BH.reshape(len(q_BSHK), layout.cp_size, -1)
        dropout = dropout._replace(keys_BH=keys_BCH[:, layout.index(CONTEXT)])
    out_BSHV = whole(by_head(q_BSHK), by_head(k_BSGK), by_head(v_BSGV), mask, dropout=dropout)
    return save_matmul_output(lax.all_to_all(by_rank(out_BSHV, layout), layout.active_axes(CONTEXT), 1, 2, tiled=True))


@dataclasses.dataclass(frozen=True)
class _Parts:
    layout: Layout
    kernels: Kernels
    scale: float
    rate: float

    def visit_all[T](self, own: Array, visit: Callable[[T, Array, Array], tuple[T, Any]], state: T) -> tuple[T, Any]:
        """Calls `visit(state, rank, its keys and values)` for each rank, this one first.

        Also returns the sum of the gradients that all visits to this rank's keys and values gave, if they gave any.
        """
        layout, count = self.layout, self.layout.cp_size
        ranks = [jnp.asarray((layout.index(CONTEXT) - step) % count) for step in range(count)]
        if layout.cp_comm_type == "all_gather":
            (state, first), gathered = lax.optimization_barrier(
                (visit(state, ranks[0], own), layout.all_gather(own[None], CONTEXT, 0))
            )
            gradients = [first]
            for rank in ranks[1:]:
                state, gradient = lax.optimization_barrier(visit(state, rank, gathered[rank]))
                gradients.append(gradient)
            if first is None:
                return state, None
            return state, layout.reduce_scatter(jnp.roll(jnp.stack(gradients[::-1]), ranks[0] + 1, axis=0), CONTEXT, 0)[
                0
            ]

        def shift(x: Array) -> Array:
            return lax.ppermute(x, layout.active_axes(CONTEXT), [(rank, (rank + 1) % count) for rank in range(count)])

        # One send runs under each visit. It takes on the keys and values, and the last visit's gradients behind them.
        current, away = own, None
        for step, rank in enumerate(ranks):
            leaving = [current] * (step < count - 1) + ([] if away is None else [away])
            arrived: Any = shift(jnp.stack(leaving)) if leaving else None
            (state, gradient), arrived = lax.optimization_barrier((visit(state, rank, current), arrived))
            current = arrived[0] if step < count - 1 else current
            if step == 0:
                home = gradient
            else:
                away = gradient if away is None else gradient + arrived[-1]
        return state, None if away is None else home + shift(away)

    def meet(self, q: Array, kv: Array, *, rank: Array, mask: Mask, keys_BH: Any, known: Pair | None = None) -> Pair:
        """Attention to one rank's keys. Both ranks' tokens are in order, so intervals stay intervals."""
        layout, length = self.layout, mask.keys.start.shape[1]
        me = layout.index(CONTEXT)

        def between(intervals: Intervals, of: Array | int, among: Array | int) -> Intervals:
            return Intervals(*(tokens_before(cp_shard(x, layout, of), length, layout, among) for x in intervals))

        mask = dataclasses.replace(mask, keys=between(mask.keys, me, rank), queries=between(mask.queries, rank, me))
        queries_S, keys_S = (cp_shard(jnp.arange(length)[None], layout, whose)[0] for whose in (me, rank))
        dropout = None if keys_BH is None else Dropout(self.rate, keys_BH, (queries_S, keys_S))
        backend, target = self.kernels.attention, self.kernels.target
        k, v = jnp.split(kv, [q.shape[-1]], axis=-1)
        return attention_with_lse(q, k, v, mask, self.scale, dropout, known, backend=backend, target=target)


def _forward(parts: _Parts, q_BSHK: Array, own: Pair, mask: Mask, keys_BH: Array | None) -> tuple[Array, tuple]:
    def add(so_far: Any, rank: Array, kv: Array) -> tuple[Pair, None]:
        more_BSHV, more_BHS = parts.meet(q_BSHK, kv, rank=rank, mask=mask, keys_BH=keys_BH)
        if so_far is None:
            return (more_BSHV, more_BHS), None
        out_BSHV, lse_BHS = so_far
        share_BSH1 = jax.nn.sigmoid(more_BHS - lse_BHS).mT[..., None]
        return (out_BSHV * (1 - share_BSH1) + more_BSHV * share_BSH1, jnp.logaddexp(lse_BHS, more_BHS)), None

    nothing: Any = None
    (out_BSHV, lse_BHS), _ = parts.visit_all(jnp.concatenate(own, axis=-1), add, nothing)
    q_BSHK, k, v, out_BSHV, lse_BHS = name_attention_residuals(q_BSHK, *own, out_BSHV.astype(q_BSHK.dtype), lse_BHS)
    return out_BSHV, (q_BSHK, (k, v), (out_BSHV, lse_BHS), mask, keys_BH)


def _backward(parts: _Parts, saved: tuple, do_BSHV: Array) -> tuple:
    q_BSHK, own, known, mask, keys_BH = saved
    # Tied to the cotangent, the keys travel again. XLA would otherwise keep the forward pass's copies.
    own, do_BSHV = lax.optimization_barrier((own, do_BSHV))

    def add(dq_BSHK: Any, rank: Array, kv: Array) -> Pair:
        meet = functools.partial(parts.meet, rank=rank, mask=mask, keys_BH=keys_BH, known=known)
        share_BSHK, d_kv = jax.vjp(meet, q_BSHK, kv)[1]((do_BSHV, jnp.zeros_like(known[1])))
        return dq_BSHK + share_BSHK, d_kv

    dq_BSHK, d_kv = parts.visit_all(jnp.concatenate(own, axis=-1), add, jnp.zeros((), jnp.float32))
    return dq_BSHK.astype(q_BSHK.dtype), tuple(jnp.split(d_kv, [q_BSHK.shape[-1]], axis=-1)), None, None


_in_parts = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0,))
_in_parts.defvjp(_forward, _backward)
