"""Attention masks as intervals: causality, windows and documents in one form.

In place of a dense [queries, keys] mask or FlashAttention's `cu_seqlens`, each query has one range of key positions
that it sees. The attention layers build a `Mask`, and every attention kernel reads it. B is the batch and S the
sequence.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Intervals(NamedTuple):
    """For each query the range of keys that it sees, or for each key the range of queries that see it.

    The range is the positions `start <= p < stop`. Both arrays are [B, S].
    """

    start: Array
    stop: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """An attention mask, as the keys that each query sees and, for the backward pass, the queries that see each key."""

    keys: Intervals
    queries: Intervals
    # The intervals already hold these three. They tell cuDNN which of its built-in masks applies.
    causal: bool = jax.tree.static()
    window: int | None = jax.tree.static()
    packed: bool = jax.tree.static()  # Whether a row may hold several documents, or padding.


def make_mask(
    batch: int,
    length: int,
    *,
    causal: bool = True,
    window: int | None = None,
    documents_BS: Array | None = None,
) -> Mask:
    """Returns the mask in which a query sees the keys of its own document that are fewer than `window` places away.

    If `causal`, it sees no later key.
    A document is a run of equal ids: an id that comes back later starts another document.
    """
    position_BS = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), (batch, length))
    start_BS = jnp.zeros_like(position_BS)
    stop_BS = jnp.full_like(position_BS, length)
    if documents_BS is not None:
        is_first_BS = documents_BS != jnp.roll(documents_BS, 1, axis=1)
        is_last_BS = documents_BS != jnp.roll(documents_BS, -1, axis=1)
        start_BS = lax.cummax(jnp.where(is_first_BS, position_BS, 0), axis=1)
        stop_BS = lax.cummin(jnp.where(is_last_BS, position_BS + 1, length), axis=1, reverse=True)
    if window is not None:
        distance = min(window, length)
        start_BS = jnp.maximum(start_BS, position_BS - distance + 1)
        stop_BS = jnp.minimum(stop_BS, position_BS + distance)
    return Mask(
        keys=Intervals(start_BS, position_BS + 1 if causal else stop_BS),
        queries=Intervals(position_BS if causal else start_BS, stop_BS),
        causal=causal,
        window=window,
        packed=documents_BS is not None,
    )


def cross_attention_mask(queries_BS: Array, keys_BS: Array) -> Mask:
    """Returns a mask in which every real query sees every real key, as in cross-attention with padding.

    The arguments are true at the real tokens and false at padding. In each row, the real tokens must be contiguous.
    """

    def intervals(active_BS: Array, others_BS: Array) -> Intervals:
        start_B1 = others_BS.argmax(axis=1, keepdims=True).astype(jnp.int32)
        stop_B1 = start_B1 + others_BS.sum(axis=1, keepdims=True, dtype=jnp.int32)
        return Intervals(jnp.where(active_BS, start_B1, 0), jnp.where(active_BS, stop_B1, 0))

    return Mask(intervals(queries_BS, keys_BS), intervals(keys_BS, queries_BS), causal=False, window=None, packed=True)
