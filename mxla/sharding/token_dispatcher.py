"""The token dispatchers of expert parallelism: three ways to take tokens to their experts, and the results back.

They are the counterparts of Megatron's `MoETokenDispatcher`s, and `sharding/experts.py` runs one for each round. XLA
needs fixed shapes, so the routing is done with arrays of indices. `EXPERTS` names the expert-parallel and
expert-tensor-parallel axes together. A *gate* is a routing probability, and a *tile* is the number of rows that the
grouped matmul takes at once.

A *choice* is one token's visit to one expert. The choices that a device's experts receive form that device's *stream*,
ordered by expert and then by sender. In it each expert's rows begin at a multiple of the kernel's tile. A stream has no
fixed length, so it is processed in *rounds*, each of which moves the next `capacity` rows of every device's stream.

Throughout, an index of -1 means "none". T is a device's tokens, K a token's choices, D the model's width and R the rows
of a round. G is the devices that share the experts, L the experts on each, and E all of them. M and N are any counts.
L1 is L + 1, for the edges around L experts. Any other 1 is a dimension of size 1.

A `Layout` has the parallel sizes and their collectives, like Megatron's `parallel_state`.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mxla.sharding.layout import EXPERTS, Layout

# Row m of `gather_sum(x_ND, index_MK)` is the sum of the rows `index_MK[m]` of `x_ND`, without those that are -1.
# With one column of indices it is Megatron's `permute`, and with a column for each choice its `unpermute`.
type GatherSum = Callable[[Array, Array], Array]


class DispatchPlan(NamedTuple):
    """Where every choice is computed. A layer makes it once, for all rounds and for the backward pass."""

    devices_TK: Array  # The device that computes each of this device's choices.
    positions_TK: Array  # The choice's row in that device's stream.
    sorted_index_TK: Array  # The choice's index once this device's choices are sorted by expert.
    arrivals_GTK: Array  # The row of each sender's choices in this device's stream, or -1 if they go elsewhere.
    counts_GGL: Array  # The number of choices by sender, receiver and the receiver's expert.
    edges_GL1: Array  # The tile at which each expert begins in each device's stream, and at last the stream's end.


def make_dispatch_plan(choices_TK: Array, local_experts: int, tile: int, layout: Layout) -> DispatchPlan:
    """Lays out the streams of all devices. A choice is given as `device * local_experts + expert`, or as -1."""
    devices = layout.size(EXPERTS)
    all_experts = devices * local_experts
    my_device = layout.index(*EXPERTS)
    no_choice_TK = choices_TK < 0

    # Sort this device's choices by expert, with the missing ones last, and tell all devices the counts.
    sort_keys_N = jnp.where(no_choice_TK, all_experts, choices_TK).ravel()
    sorted_index_TK = _invert(jnp.argsort(sort_keys_N, stable=True), len(sort_keys_N)).reshape(choices_TK.shape)
    counts_E = (sort_keys_N[:, None] == jnp.arange(all_experts)).sum(axis=0, dtype=jnp.int32)
    counts_GGL = layout.all_gather(counts_E.reshape(1, devices, local_experts), EXPERTS, dim=0)
    tiles_GL = -(-counts_GGL.sum(axis=0) // tile)  # Rounded up.
    edges_GL1 = jnp.pad(tiles_GL.cumsum(axis=1), [(0, 0), (1, 0)])

    # This device's choices of one expert are consecutive both in its sorted order and in the receiver's stream.
    shifts_E = _stream_starts(counts_GGL, edges_GL1, tile)[my_device].ravel() - _exclusive_cumsum(counts_E)
    positions_TK = jnp.where(no_choice_TK, -1, sorted_index_TK + shifts_E[choices_TK])
    devices_TK = jnp.where(no_choice_TK, -1, choices_TK // local_experts)

    devices_GTK, positions_GTK = layout.all_gather(jnp.stack([devices_TK, positions_TK])[:, None], EXPERTS, dim=1)
    arrivals_GTK = jnp.where(devices_GTK == my_device, positions_GTK, -1)
    return DispatchPlan(devices_TK, positions_TK, sorted_index_TK, arrivals_GTK, counts_GGL, edges_GL1)


def _exclusive_cumsum(counts: Array, axis: int = -1) -> Array:
    """Returns for each entry the sum of the entries before it."""
    return counts.cumsum(axis=axis) - counts


def _stream_starts(counts_GGL: Array, edges_GL1: Array, tile: int) -> Array:
    """Returns by sender, receiver and expert the row of the receiver's stream at which those choices begin."""
    return edges_GL1[:, :-1] * tile + _exclusive_cumsum(counts_GGL, axis=0)


def _invert(indices: Array, size: int) -> Array:
    """Returns for each number below `size` its position in the flattened `indices`, or -1. No number may repeat."""
    # Each -1 gets a target of its own past the end, where it is dropped, so that the scatter's indices are unique.
    targets_N = jnp.where(indices.ravel() < 0, size + jnp.arange(indices.size), indices.ravel())
    return jnp.full(size, -1, jnp.int32).at[targets_N].set(jnp.arange(indices.size), mode="drop", unique_indices=True)


def _take(x: Array, index: Array, fill: int) -> Array:
    """Returns `x[index]`, with `fill` wherever the index is -1."""
    broadcastable_shape = index.shape + (1,) * (x.ndim - 1)
    return jnp.where(index.reshape(broadcastable_shape) < 0, fill, x[index])


def _number_marked(marks: Array) -> Array:
    """Numbers the true entries of the flattened array from 0 on. The others get -1."""
    return jnp.where(marks.ravel(), _exclusive_cumsum(marks.ravel()), -1)


class RaggedSlices(NamedTuple):
    """The runs of rows that a ragged all-to-all copies. Each array is indexed by [sender, receiver, run]."""

    starts: Array  # The run's first row in the sender's array.
    sizes: Array
    targets: Array  # The run's first row in the receiver's array.

    def reversed(self) -> "RaggedSlices":
        """Returns the slices that copy every row back to where it came from."""
        return RaggedSlices(
            starts=self.targets.swapaxes(0, 1), sizes=self.sizes.swapaxes(0, 1), targets=self.starts.swapaxes(0, 1)
        )


@dataclasses.dataclass(frozen=True)
class Exchange:
    """The sizes and operations that all rounds of a layer share."""

    layout: Layout
    tile: int  # The rows of a tile of the grouped matmul.
    capacity: int  # The rows of a round, which are a multiple of the tile.
    gather_sum: GatherSum
    has_ragged_all_to_all: bool  # Without XLA's ragged all-to-all, as on a CPU, an all-gather emulates it.

    def ragged_all_to_all(self, rows_ND: Array, slices: RaggedSlices, size: int) -> Array:
        """Sends runs of rows, like `all_to_all_single` with split sizes. Returns `size` rows, zero where none came."""
        layout = self.layout
        out_MD = jnp.zeros((size, rows_ND.shape[1]), rows_ND.dtype)
        my_device = layout.index(*EXPERTS)
        if self.has_ragged_all_to_all:
            outgoing = [table[my_device] for table in slices]
            incoming_sizes = slices.sizes[:, my_device]
            starts, sizes, targets = (table.ravel() for table in outgoing)
            return lax.ragged_all_to_all(
                rows_ND, out_MD, starts, sizes, targets, incoming_sizes.ravel(), axis_name=layout.active_axes(EXPERTS)
            )

        # The emulation: gather all devices' rows, and find for each output row which of the P incoming runs covers it.
        starts_P, sizes_P, targets_P = (table[:, my_device].ravel() for table in slices)
        senders_P = jnp.arange(layout.size(EXPERTS)).repeat(slices.sizes.shape[2])
        starts_P += senders_P * len(rows_ND)
        offsets_MP = jnp.arange(size)[:, None] - targets_P
        covers_MP = (offsets_MP >= 0) & (offsets_MP < sizes_P)
        sources_M = jnp.where(covers_MP, starts_P + offsets_MP, -1).max(axis=1)
        return _take(layout.all_gather(rows_ND, EXPERTS, dim=0), sources_M, fill=0)


class Dispatcher:
    """Moves the tokens of the round with this `number` to this device's experts, and the results back.

    `dispatch` and `combine` are each other's transposes, so the backward pass uses them too. The gates are small, and
    are all-gathered whichever way a subclass moves the tokens.
    """

    def __init__(self, exchange: Exchange, plan: DispatchPlan, number: Array | int) -> None:
        self.exchange = exchange
        self.layout = exchange.layout
        self.gather_sum = exchange.gather_sum
        self.capacity = exchange.capacity
        self.first_row = number * self.capacity  # Where in the streams this round begins.
        tiles = self.capacity // exchange.tile
        # The tile at which each of this device's experts begins in the round's buffer.
        self.edges_L1 = (plan.edges_GL1[self.layout.index(*EXPERTS)] - number * tiles).clip(0, tiles)
        # The row of that buffer for each sender's choices.
        self.rows_GTK = self.row_in_round(plan.arrivals_GTK)
        # For each row of the buffer: its choice in the flattened [G, T, K], and its token in the flattened [G, T].
        self.choices_R = _invert(self.rows_GTK, self.capacity)
        _, top_k = plan.positions_TK.shape
        self.tokens_R = self.choices_R // top_k  # Division rounds down, so -1 stays -1.

    def row_in_round(self, positions: Array) -> Array:
        """Turns rows of a stream into rows of this round's buffer, or -1 if they belong to another round."""
        in_round = (positions >= self.first_row) & (positions < self.first_row + self.capacity)
        return jnp.where(in_round, positions - self.first_row, -1)

    def dispatch_gates(self, gates_TK: Array) -> Array:
        """Returns the gate of each row of this round's buffer, or 0 for padding."""
        return _take(self.layout.all_gather(gates_TK, EXPERTS, dim=0).ravel(), self.choices_R, fill=0)

    def combine_gates(self, gates_R: Array) -> Array:
        """Returns each row's value to the choice that it came from, as [T, K]. Choices of other rounds get 0."""
        return self.layout.reduce_scatter(_take(gates_R, self.rows_GTK, fill=0), EXPERTS, dim=0)[0]

    def dispatch(self, x_TD: Array) -> Array:
        """Takes this device's tokens. Returns this round's buffer [R, D] for its experts, with zeros as padding."""
        raise NotImplementedError

    def combine(self, y_RD: Array) -> Array:
        """Takes this round's results of this device's experts. Returns the sum of each of its tokens' rows, [T, D]."""
        raise NotImplementedError


class AllGatherDispatcher(Dispatcher):
    """Gives every device all tokens, from which it picks those of its experts. A single device only picks."""

    def dispatch(self, x_TD: Array) -> Array:
        return self.gather_sum(self.layout.all_gather(x_TD, EXPERTS, dim=0), self.tokens_R[:, None])

    def combine(self, y_RD: Array) -> Array:
        rows_NK = self.rows_GTK.reshape(-1, self.rows_GTK.shape[2])
        return self.layout.reduce_scatter(self.gather_sum(y_RD, rows_NK), EXPERTS, dim=0)


class AllToAllDispatcher(Dispatcher):
    """Sends a copy of the token for each choice, straight into its row of the receiver's buffer.

    The sender sorts its choices by expert, so that it has one run of rows for each expert.
    """

    def __init__(self, exchange: Exchange, plan: DispatchPlan, number: Array | int) -> None:
        super().__init__(exchange, plan, number)
        counts_GGL = plan.counts_GGL
        # Each run is cut down to its part within this round. One that began in an earlier round has a negative start.
        starts_GGL = _stream_starts(counts_GGL, plan.edges_GL1, exchange.tile) - self.first_row
        targets_GGL = starts_GGL.clip(0, self.capacity)
        sorted_starts_GGL = _exclusive_cumsum(counts_GGL.reshape(len(counts_GGL), -1)).reshape(counts_GGL.shape)
        sizes_GGL = (starts_GGL + counts_GGL).clip(0, self.capacity) - targets_GGL
        already_sent_GGL = (targets_GGL - starts_GGL).clip(0, counts_GGL)
        self.slices = RaggedSlices(sorted_starts_GGL + already_sent_GGL, sizes_GGL, targets_GGL)
        # The row of each choice in the send buffer, or -1 if it belongs to another round.
        self.send_rows_TK = jnp.where(self.row_in_round(plan.positions_TK) < 0, -1, plan.sorted_index_TK)

    def dispatch(self, x_TD: Array) -> Array:
        tokens_N = _invert(self.send_rows_TK, self.send_rows_TK.size) // self.send_rows_TK.shape[1]
        sorted_ND = self.gather_sum(x_TD, tokens_N[:, None])
        return self.exchange.ragged_all_to_all(sorted_ND, self.slices, self.capacity)

    def combine(self, y_RD: Array) -> Array:
        sorted_ND = self.exchange.ragged_all_to_all(y_RD, self.slices.reversed(), self.send_rows_TK.size)
        return self.gather_sum(sorted_ND, self.send_rows_TK)


class OncePerDeviceDispatcher(Dispatcher):
    """Sends a token once to each device that has any of its experts, as DeepEP does.

    The receiver copies the token to each of those experts, and sums their results before it sends one row back. The
    send buffer is ordered by receiver and then by token, and the receive buffer by sender and then by token.
    """

    def __init__(self, exchange: Exchange, plan: DispatchPlan, number: Array | int) -> None:
        super().__init__(exchange, plan, number)
        devices, tokens, top_k = self.rows_GTK.shape
        self.send_size = tokens * min(top_k, devices)
        self.receive_size = min(self.capacity, devices * tokens)

        receivers_TK = jnp.where(self.row_in_round(plan.positions_TK) < 0, -1, plan.devices_TK)
        is_sent_GT = (receivers_TK == jnp.arange(devices)[:, None, None]).any(axis=2)  # By receiver.
        is_received_GT = (self.rows_GTK >= 0).any(axis=2)  # By sender.
        sizes_GG1 = self.layout.all_gather(is_sent_GT.sum(axis=1, dtype=jnp.int32)[None, :, None], EXPERTS, dim=0)
        self.slices = RaggedSlices(
            starts=_exclusive_cumsum(sizes_GG1, axis=1), sizes=sizes_GG1, targets=_exclusive_cumsum(sizes_GG1, axis=0)
        )

        # Each token's row in the two buffers, or -1, with [G, T] flattened.
        send_rows_N = _number_marked(is_sent_GT)
        self.receive_rows_N = _number_marked(is_received_GT)
        # Of a token's choices on one device, only the first gets its row, so that the reply is counted once.
        send_rows_GT = send_rows_N.reshape(devices, tokens)
        is_repeat_TK = jnp.tril(receivers_TK[:, :, None] == receivers_TK[:, None, :], -1).any(axis=2)
        has_no_row_TK = (receivers_TK < 0) | is_repeat_TK
        self.send_rows_TK = jnp.where(has_no_row_TK, -1, jnp.take_along_axis(send_rows_GT.T, receivers_TK, axis=1))

    def dispatch(self, x_TD: Array) -> Array:
        tokens_N = _invert(self.send_rows_TK, self.send_size) // self.send_rows_TK.shape[1]
        sent_ND = self.gather_sum(x_TD, tokens_N[:, None])
        received_MD = self.exchange.ragged_all_to_all(sent_ND, self.slices, self.receive_size)
        return self.gather_sum(received_MD, _take(self.receive_rows_N, self.tokens_R, fill=-1)[:, None])

    def combine(self, y_RD: Array) -> Array:
        rows_NK = self.rows_GTK.reshape(len(self.receive_rows_N), -1)
        received_tokens_M = _invert(self.receive_rows_N, self.receive_size)
        sums_MD = self.gather_sum(y_RD, _take(rows_NK, received_tokens_M, fill=-1))
        replies_ND = self.exchange.ragged_all_to_all(sums_MD, self.slices.reversed(), self.send_size)
        return self.gather_sum(replies_ND, self.send_rows_TK)


# By the value of `parallel.dispatcher`.
DISPATCHERS: dict[str, type[Dispatcher]] = {
    "all_gather": AllGatherDispatcher,
    "all_to_all": AllToAllDispatcher,
    "once_per_device": OncePerDeviceDispatcher,
}
