"""The token dispatchers of expert parallelism: the ways to take tokens to their experts, and the results back.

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

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mxla.kernels.fp8.recipe import INPUT
from mxla.sharding.exchange import Exchange, RaggedSlices, exclusive_cumsum, invert, number_marked, take
from mxla.sharding.layout import EXPERTS, Layout


class DispatchPlan(NamedTuple):
    """Where every choice is computed. A layer makes it once, for all rounds and for the backward pass."""

    choices_TK: Array  # This device's choices, as `device * local_experts + expert`.
    positions_TK: Array  # The choice's row in that device's stream.
    sorted_index_TK: Array  # The choice's index once this device's choices are sorted by expert.
    arrivals_GTK: Array  # The row of each sender's choices in this device's stream, or -1 if they go elsewhere.
    counts_GGL: Array  # The number of choices by sender, receiver and the receiver's expert.
    edges_GL1: Array  # The tile at which each expert begins in each device's stream, and at last the stream's end.
    # The rest is for `once_per_node` alone.
    rail_2NTK: Array | None = None  # The choices and the positions of the devices with this one's place in a node.
    most_nodes: Array | None = None  # The most nodes that any token's choices lie on.


def make_dispatch_plan(choices_TK: Array, local_experts: int, tile: int, layout: Layout) -> DispatchPlan:
    """Lays out the streams of all devices. A choice is given as `device * local_experts + expert`, or as -1."""
    devices = layout.size(EXPERTS)
    all_experts = devices * local_experts
    my_device = layout.index(*EXPERTS)
    no_choice_TK = choices_TK < 0

    # Sort this device's choices by expert, with the missing ones last, and tell all devices the counts.
    sort_keys_N = jnp.where(no_choice_TK, all_experts, choices_TK).ravel()
    sorted_index_TK = invert(jnp.argsort(sort_keys_N, stable=True), len(sort_keys_N)).reshape(choices_TK.shape)
    counts_E = (sort_keys_N[:, None] == jnp.arange(all_experts)).sum(axis=0, dtype=jnp.int32)
    counts_GGL = layout.all_gather(counts_E.reshape(1, devices, local_experts), EXPERTS, dim=0)
    tiles_GL = -(-counts_GGL.sum(axis=0) // tile)  # Rounded up.
    edges_GL1 = jnp.pad(tiles_GL.cumsum(axis=1), [(0, 0), (1, 0)])

    # This device's choices of one expert are consecutive both in its sorted order and in the receiver's stream.
    shifts_E = _stream_starts(counts_GGL, edges_GL1, tile)[my_device].ravel() - exclusive_cumsum(counts_E)
    positions_TK = jnp.where(no_choice_TK, -1, sorted_index_TK + shifts_E[choices_TK])

    gathered_2GTK = layout.all_gather(jnp.stack([choices_TK, positions_TK])[:, None], EXPERTS, dim=1)
    choices_GTK, positions_GTK = gathered_2GTK
    arrivals_GTK = jnp.where(choices_GTK // local_experts == my_device, positions_GTK, -1)
    plan = DispatchPlan(choices_TK, positions_TK, sorted_index_TK, arrivals_GTK, counts_GGL, edges_GL1)
    if not layout.has_two_hops:
        return plan
    per_node = layout.experts_per_host
    rail_2NTK = gathered_2GTK.reshape(2, -1, per_node, *choices_TK.shape)[:, :, my_device % per_node]
    nodes_GTK1 = choices_GTK[..., None] // (per_node * local_experts)
    most_nodes = (nodes_GTK1 == jnp.arange(devices // per_node)).any(axis=2).sum(axis=2).max()
    return plan._replace(rail_2NTK=rail_2NTK, most_nodes=most_nodes)


def _stream_starts(counts_GGL: Array, edges_GL1: Array, tile: int) -> Array:
    """Returns by sender, receiver and expert the row of the receiver's stream at which those choices begin."""
    return edges_GL1[:, :-1] * tile + exclusive_cumsum(counts_GGL, axis=0)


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
        self.choices_R = invert(self.rows_GTK, self.capacity)
        _, top_k = plan.positions_TK.shape
        self.tokens_R = self.choices_R // top_k  # Division rounds down, so -1 stays -1.

    def padding_rows(self) -> Array:
        """Returns the rows of the experts' last tiles that no token fills, among -1s."""
        starts_L, stops_L = self.edges_L1[:-1], self.edges_L1[1:]
        tile = self.exchange.tile
        rows_LN = (stops_L[:, None] - 1) * tile + jnp.arange(tile)
        is_padding_LN = (stops_L > starts_L)[:, None] & (self.choices_R[rows_LN] < 0)
        return jnp.where(is_padding_LN, rows_LN, -1).ravel()

    def row_in_round(self, positions: Array) -> Array:
        """Turns rows of a stream into rows of this round's buffer, or -1 if they belong to another round."""
        in_round = (positions >= self.first_row) & (positions < self.first_row + self.capacity)
        return jnp.where(in_round, positions - self.first_row, -1)

    def dispatch_gates(self, gates_TK: Array) -> Array:
        """Returns the gate of each row of this round's buffer, or 0 for padding."""
        return take(self.layout.all_gather(gates_TK, EXPERTS, dim=0).ravel(), self.choices_R, fill=0)

    def combine_gates(self, gates_R: Array) -> Array:
        """Returns each row's value to the choice that it came from, as [T, K]. Choices of other rounds get 0."""
        return self.layout.reduce_scatter(take(gates_R, self.rows_GTK, fill=0), EXPERTS, dim=0)[0]

    def dispatch(self, x_TD: Array, role: int = INPUT) -> Array:
        """Takes this device's tokens, and returns this round's buffer [R, D] for its experts.

        The rows that pad an expert's last tile are zero, and the tiles after the last expert's may be uninitialised.
        `role` says whether FP8 matmuls would take the tokens as an INPUT or as a GRADIENT.
        """
        raise NotImplementedError

    def combine(self, y_RD: Array) -> Array:
        """Takes this round's results of this device's experts. Returns the sum of each of its tokens' rows, [T, D]."""
        raise NotImplementedError


class AllGatherDispatcher(Dispatcher):
    """Gives every device all tokens, from which it picks those of its experts. A single device only picks."""

    def dispatch(self, x_TD: Array, role: int = INPUT) -> Array:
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
        sorted_starts_GGL = exclusive_cumsum(counts_GGL.reshape(len(counts_GGL), -1)).reshape(counts_GGL.shape)
        sizes_GGL = (starts_GGL + counts_GGL).clip(0, self.capacity) - targets_GGL
        already_sent_GGL = (targets_GGL - starts_GGL).clip(0, counts_GGL)
        self.slices = RaggedSlices(sorted_starts_GGL + already_sent_GGL, sizes_GGL, targets_GGL)
        # The row of each choice in the send buffer, or -1 if it belongs to another round.
        self.send_rows_TK = jnp.where(self.row_in_round(plan.positions_TK) < 0, -1, plan.sorted_index_TK)

    def dispatch(self, x_TD: Array, role: int = INPUT) -> Array:
        tokens_N = invert(self.send_rows_TK, self.send_rows_TK.size) // self.send_rows_TK.shape[1]
        sorted_ND = self.gather_sum(x_TD, tokens_N[:, None])
        return self.exchange.ragged_all_to_all(sorted_ND, self.slices, self.capacity, self.padding_rows())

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
        local_experts = plan.counts_GGL.shape[2]
        self.send_size = tokens * min(top_k, devices)
        self.receive_size = min(self.capacity, devices * tokens)

        receivers_TK = jnp.where(self.row_in_round(plan.positions_TK) < 0, -1, plan.choices_TK // local_experts)
        is_sent_GT = (receivers_TK == jnp.arange(devices)[:, None, None]).any(axis=2)  # By receiver.
        is_received_GT = (self.rows_GTK >= 0).any(axis=2)  # By sender.
        sizes_GG = self.layout.all_gather(is_sent_GT.sum(axis=1, dtype=jnp.int32)[None], EXPERTS, dim=0)
        self.slices = RaggedSlices.packed(sizes_GG)

        # Each token's row in the two buffers, or -1, with [G, T] flattened.
        send_rows_N = number_marked(is_sent_GT)
        self.receive_rows_N = number_marked(is_received_GT)
        # Of a token's choices on one device, only the first gets its row, so that the reply is counted once.
        send_rows_GT = send_rows_N.reshape(devices, tokens)
        is_repeat_TK = jnp.tril(receivers_TK[:, :, None] == receivers_TK[:, None, :], -1).any(axis=2)
        has_no_row_TK = (receivers_TK < 0) | is_repeat_TK
        self.send_rows_TK = jnp.where(has_no_row_TK, -1, jnp.take_along_axis(send_rows_GT.T, receivers_TK, axis=1))

    def dispatch(self, x_TD: Array, role: int = INPUT) -> Array:
        tokens_N = invert(self.send_rows_TK, self.send_size) // self.send_rows_TK.shape[1]
        sent_ND = self.gather_sum(x_TD, tokens_N[:, None])
        received_MD = self.exchange.ragged_all_to_all(sent_ND, self.slices, self.receive_size)
        return self.gather_sum(received_MD, take(self.receive_rows_N, self.tokens_R, fill=-1)[:, None])

    def combine(self, y_RD: Array) -> Array:
        rows_NK = self.rows_GTK.reshape(len(self.receive_rows_N), -1)
        received_tokens_M = invert(self.receive_rows_N, self.receive_size)
        sums_MD = self.gather_sum(y_RD, take(rows_NK, received_tokens_M, fill=-1))
        replies_ND = self.exchange.ragged_all_to_all(sums_MD, self.slices.reversed(), self.send_size)
        return self.gather_sum(replies_ND, self.send_rows_TK)
