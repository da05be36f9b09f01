"""Where each of a token's choices is computed, and three ways to take it there and back.

The choices that a device's experts get form one stream, ordered by expert and then by sender, in which each expert
begins at a multiple of the tile. A round moves one window of every stream.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mxla.sharding.layout import EXPERTS, Layout

type GatherSum = Callable[[Array, Array], Array]


class DispatchPlan(NamedTuple):
    """G is the devices that share the experts, and L the experts on each. A choice that is none has -1."""

    devices_TK: Array
    places_TK: Array  # In that device's stream.
    ranks_TK: Array  # Among this device's choices, sorted by expert.
    arrivals_GTK: Array  # Every sender's places in this device's stream.
    counts_GGL: Array  # By sender, receiver and expert.
    edges_GL1: Array  # Of the experts in each stream, in tiles.


def plan(choices_TK: Array, local: int, tile: int, layout: Layout) -> DispatchPlan:
    """A choice is `device * local + expert`."""
    devices, me, none = layout.size(EXPERTS), layout.index(*EXPERTS), choices_TK < 0
    keys_N = jnp.where(none, devices * local, choices_TK).ravel()
    ranks_TK = inverse(jnp.argsort(keys_N, stable=True), len(keys_N)).reshape(choices_TK.shape)
    counts_E = (keys_N[:, None] == jnp.arange(devices * local)).sum(axis=0, dtype=jnp.int32)
    counts_GGL = layout.all_gather(counts_E.reshape(1, devices, local), EXPERTS, 0)
    edges_GL1 = jnp.pad((-(-counts_GGL.sum(axis=0) // tile)).cumsum(axis=1), [(0, 0), (1, 0)])
    shifts_E = _starts(counts_GGL, edges_GL1, tile)[me].ravel() - _before(counts_E)
    places_TK = jnp.where(none, -1, ranks_TK + shifts_E[choices_TK])
    devices_TK = jnp.where(none, -1, choices_TK // local)
    to_GTK, places_GTK = layout.all_gather(jnp.stack([devices_TK, places_TK])[:, None], EXPERTS, 1)
    return DispatchPlan(devices_TK, places_TK, ranks_TK, jnp.where(to_GTK == me, places_GTK, -1), counts_GGL, edges_GL1)


def _before(counts: Array, axis: int = -1) -> Array:
    return counts.cumsum(axis=axis) - counts


def _starts(counts_GGL: Array, edges_GL1: Array, tile: int) -> Array:
    return edges_GL1[:, :-1] * tile + _before(counts_GGL, 0)


def inverse(places: Array, size: int) -> Array:
    """For each place, which entry names it, or -1. No place is named twice."""
    targets_N = jnp.where(places.ravel() < 0, size + jnp.arange(places.size), places.ravel())
    return jnp.full(size, -1, jnp.int32).at[targets_N].set(jnp.arange(places.size), mode="drop", unique_indices=True)


def _take(x: Array, index: Array, otherwise: int) -> Array:
    return jnp.where(index.reshape(index.shape + (1,) * (x.ndim - 1)) < 0, otherwise, x[index])


class RaggedSlices(NamedTuple):
    """Runs of rows, by [sender, receiver, piece]."""

    starts: Array
    sizes: Array
    targets: Array

    def reversed(self) -> "RaggedSlices":
        return RaggedSlices(*(x.swapaxes(0, 1) for x in (self.targets, self.sizes, self.starts)))


@dataclasses.dataclass(frozen=True)
class Exchange:
    """What does not change from round to round."""

    layout: Layout
    tile: int
    capacity: int  # Rows of a round.
    gather_sum: GatherSum
    native: bool  # Whether the device has a ragged all-to-all. A CPU has none.

    def move(self, rows_ND: Array, pieces: RaggedSlices, size: int) -> Array:
        """Rows that no piece reaches are zero."""
        layout, out_MD = self.layout, jnp.zeros((size, rows_ND.shape[1]), rows_ND.dtype)
        me = layout.index(*EXPERTS)
        if self.native:
            tables = (x.ravel() for x in (pieces.starts[me], pieces.sizes[me], pieces.targets[me], pieces.sizes[:, me]))
            return lax.ragged_all_to_all(rows_ND, out_MD, *tables, axis_name=layout.active_axes(EXPERTS))
        starts_P, sizes_P, targets_P = (x[:, me].ravel() for x in pieces)
        starts_P += jnp.arange(layout.size(EXPERTS)).repeat(pieces.sizes.shape[2]) * len(rows_ND)
        offsets_MP = jnp.arange(size)[:, None] - targets_P
        sources_M = jnp.where((offsets_MP >= 0) & (offsets_MP < sizes_P), starts_P + offsets_MP, -1).max(axis=1)
        return _take(layout.all_gather(rows_ND, EXPERTS, 0), sources_M, 0)


class AllGather:
    """Every device gets every token, and picks out its own. On one device that is all there is to do."""

    def __init__(self, exchange: Exchange, plan: DispatchPlan, number: Array | int) -> None:
        self.exchange, self.plan, self.first = exchange, plan, number * exchange.capacity
        self.layout, self.gather_sum, self.capacity = exchange.layout, exchange.gather_sum, exchange.capacity
        tiles = self.capacity // exchange.tile
        self.edges_L1 = (plan.edges_GL1[self.layout.index(*EXPERTS)] - number * tiles).clip(0, tiles)
        self.rows_GTK = self.window(plan.arrivals_GTK)
        self.sources_R = inverse(self.rows_GTK, self.capacity)
        self.tokens_R = self.sources_R // plan.places_TK.shape[1]  # Over all senders.

    def window(self, places: Array) -> Array:
        return jnp.where((places >= self.first) & (places < self.first + self.capacity), places - self.first, -1)

    def dispatch_gates(self, gates_TK: Array) -> Array:
        return _take(self.layout.all_gather(gates_TK, EXPERTS, 0).ravel(), self.sources_R, 0)

    def combine_gates(self, gates_R: Array) -> Array:
        return self.layout.reduce_scatter(_take(gates_R, self.rows_GTK, 0), EXPERTS, 0)[0]

    def dispatch(self, x_TD: Array) -> Array:
        """This round's rows of this device's experts."""
        return self.gather_sum(self.layout.all_gather(x_TD, EXPERTS, 0), self.tokens_R[:, None])

    def combine(self, y_RD: Array) -> Array:
        """The transpose of `send`: for each token, the sum of its rows."""
        rows_NK = self.rows_GTK.reshape(-1, self.rows_GTK.shape[2])
        return self.layout.reduce_scatter(self.gather_sum(y_RD, rows_NK), EXPERTS, 0)


class AllToAll(AllGather):
    """A row for each choice, which arrives in its place."""

    def __init__(self, exchange: Exchange, plan: DispatchPlan, number: Array | int) -> None:
        super().__init__(exchange, plan, number)
        counts_GGL = plan.counts_GGL
        starts_GGL = _starts(counts_GGL, plan.edges_GL1, exchange.tile) - self.first
        targets_GGL = starts_GGL.clip(0, self.capacity)
        sorted_GGL = _before(counts_GGL.reshape(len(counts_GGL), -1)).reshape(counts_GGL.shape)
        sizes_GGL = (starts_GGL + counts_GGL).clip(0, self.capacity) - targets_GGL
        self.pieces = RaggedSlices(sorted_GGL + (targets_GGL - starts_GGL).clip(0, counts_GGL), sizes_GGL, targets_GGL)
        self.ranks_TK = jnp.where(self.window(plan.places_TK) < 0, -1, plan.ranks_TK)

    def dispatch(self, x_TD: Array) -> Array:
        tokens_N = inverse(self.ranks_TK, self.ranks_TK.size) // self.ranks_TK.shape[1]
        return self.exchange.move(self.gather_sum(x_TD, tokens_N[:, None]), self.pieces, self.capacity)

    def combine(self, y_RD: Array) -> Array:
        return self.gather_sum(self.exchange.move(y_RD, self.pieces.reversed(), self.ranks_TK.size), self.ranks_TK)


class OncePerDevice(AllGather):
    """A token travels once to each device that wants it, and its rows are summed there, as in DeepEP."""

    def __init__(self, exchange: Exchange, plan: DispatchPlan, number: Array | int) -> None:
        super().__init__(exchange, plan, number)
        devices, tokens, top_k = self.rows_GTK.shape
        to_TK = jnp.where(self.window(plan.places_TK) < 0, -1, plan.devices_TK)
        sent_GT, got_GT = (to_TK == jnp.arange(devices)[:, None, None]).any(axis=2), (self.rows_GTK >= 0).any(axis=2)
        sizes_GG1 = self.layout.all_gather(sent_GT.sum(axis=1, dtype=jnp.int32)[None, :, None], EXPERTS, 0)
        self.pieces = RaggedSlices(_before(sizes_GG1, 1), sizes_GG1, _before(sizes_GG1, 0))
        self.sent, self.got = tokens * min(top_k, devices), min(self.capacity, devices * tokens)
        self.sent_GT, self.got_N = (jnp.where(x.ravel(), _before(x.ravel()), -1) for x in (sent_GT, got_GT))
        self.sent_GT = self.sent_GT.reshape(devices, tokens)
        again_TK = jnp.tril(to_TK[:, :, None] == to_TK[:, None, :], -1).any(axis=2)
        self.replies_TK = jnp.where((to_TK < 0) | again_TK, -1, jnp.take_along_axis(self.sent_GT.T, to_TK, axis=1))

    def dispatch(self, x_TD: Array) -> Array:
        tokens_N = inverse(self.replies_TK, self.sent) // self.replies_TK.shape[1]
        got_ND = self.exchange.move(self.gather_sum(x_TD, tokens_N[:, None]), self.pieces, self.got)
        return self.gather_sum(got_ND, _take(self.got_N, self.tokens_R, -1)[:, None])

    def combine(self, y_RD: Array) -> Array:
        rows_NK = _take(self.rows_GTK.reshape(len(self.got_N), -1), inverse(self.got_N, self.got), -1)
        sums_ND = self.exchange.move(self.gather_sum(y_RD, rows_NK), self.pieces.reversed(), self.sent)
        return self.gather_sum(sums_ND, self.replies_TK)


DISPATCHERS = {"all_gather": AllGather, "all_to_all": AllToAll, "once_per_device": OncePerDevice}
