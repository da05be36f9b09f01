"""The token dispatcher `once_per_node`, which sends a token over the network once for each node, as DeepEP does.

A token travels in two hops. The first takes it to each node that has any of its experts, to the *forwarder* there: the
device with the sender's place in that node. The devices with one place form a *rail*. The second hop, over NVLink,
takes a copy for each choice from the forwarder straight into its row of the receiver's buffer. On the way back the
forwarder sums a token's rows, so one row crosses the network. If the experts compute in FP8, tokens and their gradients
go to them in FP8. What comes back stays in the compute dtype.

`token_dispatcher.py` explains choices, streams and rounds. An index of -1 means "none". In array names N is the nodes,
and so a rail's devices, P a node's devices, L a device's experts, T a device's tokens, K a token's choices, D the
model's width, R the rows of a round, and M any count.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from mxla.kernels.fp8.packing import pack_rows, unpack_rows
from mxla.kernels.fp8.recipe import INPUT
from mxla.sharding.exchange import Exchange, RaggedSlices, exclusive_cumsum, invert, number_marked, take
from mxla.sharding.layout import EXPERTS
from mxla.sharding.token_dispatcher import AllToAllDispatcher, DispatchPlan

# A forwarder's buffer, in rounds' buffers. It serves a whole rail, whose load varies more than a round's limit allows.
_FORWARDED = 1.25


def _forward_size(exchange: Exchange, plan: DispatchPlan) -> int:
    """Returns the rows that a forwarder can pass on in a round."""
    nodes = exchange.layout.size(EXPERTS) // exchange.layout.experts_per_host
    return min(math.ceil(_FORWARDED * exchange.capacity), nodes * plan.choices_TK.size)


def fits_two_hops(exchange: Exchange, plan: DispatchPlan) -> Array:
    """Returns whether the first round fits the buffers of both hops. All devices find the same answer."""
    layout = exchange.layout
    per_node = layout.experts_per_host
    nodes = layout.size(EXPERTS) // per_node
    assert plan.most_nodes is not None
    sizes_GG = AllToAllDispatcher(exchange, plan, 0).slices.sizes.sum(axis=2)
    forwarded_PN = sizes_GG.reshape(nodes, per_node, nodes, per_node).sum(axis=(0, 3))
    return (forwarded_PN.max() <= _forward_size(exchange, plan)) & (plan.most_nodes <= layout.hosts_per_token)


class OncePerNodeDispatcher(AllToAllDispatcher):
    """Moves a round in two hops. The round must be empty, or the first one of a plan for which `fits_two_hops`."""

    def __init__(self, exchange: Exchange, plan: DispatchPlan, number: Array | int) -> None:
        super().__init__(exchange, plan, number)
        assert plan.rail_2NTK is not None
        choices_NTK, positions_NTK = plan.rail_2NTK
        nodes, tokens, _ = choices_NTK.shape
        per_node = self.layout.experts_per_host
        local_experts = plan.counts_GGL.shape[2]
        my_node, my_place = divmod(self.layout.index(*EXPERTS), per_node)
        ranks_NP = np.arange(nodes * per_node).reshape(nodes, per_node)
        self.forward_size = _forward_size(exchange, plan)
        self.send_size = tokens * self.layout.hosts_per_token
        self.receive_size = min(nodes * tokens, self.forward_size)

        # The first hop. Both buffers are ordered by the other side's node, and then by token.
        rows_NTK = self.row_in_round(positions_NTK)
        nodes_NTK = jnp.where(rows_NTK < 0, -1, choices_NTK // (per_node * local_experts))
        is_sent_NNT = (nodes_NTK[:, None] == jnp.arange(nodes)[:, None, None]).any(axis=3)  # By sender and receiver.
        self.across = RaggedSlices.packed(is_sent_NNT.sum(axis=2, dtype=jnp.int32), ranks_NP.T)
        send_rows_M = number_marked(is_sent_NNT[my_node])
        self.sent_tokens_M = take(jnp.tile(jnp.arange(tokens), nodes), invert(send_rows_M, self.send_size), fill=-1)
        self.send_rows_TN = send_rows_M.reshape(nodes, tokens).T
        receive_rows_M = number_marked(is_sent_NNT[:, my_node])

        # The second hop has the runs that `all_to_all` would send to this node, each from its sender's forwarder.
        def by_forwarder(table_GGL: Array) -> Array:
            table_NPPL = table_GGL.reshape(nodes, per_node, nodes, per_node, local_experts)[:, :, my_node]
            return table_NPPL.transpose(1, 2, 0, 3).reshape(per_node, per_node, nodes * local_experts)

        sizes_PPM = by_forwarder(self.slices.sizes)
        targets_PPM = by_forwarder(self.slices.targets)
        starts_PPM = exclusive_cumsum(sizes_PPM.reshape(per_node, -1)).reshape(sizes_PPM.shape)
        self.within = RaggedSlices(starts_PPM, sizes_PPM, targets_PPM, ranks_NP)
        # A choice lies as far into its run in the forwarder's buffer as in the receiver's.
        shifts_PNL = (starts_PPM - targets_PPM)[my_place].reshape(per_node, nodes, local_experts)
        devices_NTK, experts_NTK = divmod(choices_NTK, local_experts)
        shifts_NTK = shifts_PNL[devices_NTK % per_node, jnp.arange(nodes)[:, None, None], experts_NTK]
        forward_rows_MK = jnp.where(nodes_NTK == my_node, rows_NTK + shifts_NTK, -1).reshape(nodes * tokens, -1)
        # For each row that the forwarder receives: its copies in the forwarder's buffer. And the reverse.
        self.copies_MK = take(forward_rows_MK, invert(receive_rows_M, self.receive_size), fill=-1)
        self.originals_M = invert(self.copies_MK, self.forward_size) // self.copies_MK.shape[1]

    def dispatch(self, x_TD: Array, role: int = INPUT) -> Array:
        recipe = self.exchange.fp8
        if recipe is None:
            return self._carry(x_TD, lambda rows_MD, index_M: self.gather_sum(rows_MD, index_M[:, None]))
        dtype = recipe.dtype(role)
        # Bytes must not pass through the sums of `gather_sum`.
        packed_RM = self._carry(pack_rows(x_TD, dtype), lambda rows_MM, index_M: rows_MM[index_M])
        return unpack_rows(packed_RM, dtype, x_TD.shape[1]).astype(x_TD.dtype)

    def _carry(self, x_TD: Array, permute: Callable[[Array, Array], Array]) -> Array:
        """Takes rows over both hops. What `permute(rows, index)` gives for an index of -1 is not sent."""
        send = self.exchange.ragged_all_to_all
        received_MD = send(permute(x_TD, self.sent_tokens_M), self.across, self.receive_size)
        return send(permute(received_MD, self.originals_M), self.within, self.capacity, self.padding_rows())

    def combine(self, y_RD: Array) -> Array:
        send = self.exchange.ragged_all_to_all
        copies_MD = send(y_RD, self.within.reversed(), self.forward_size)
        replies_MD = send(self.gather_sum(copies_MD, self.copies_MK), self.across.reversed(), self.send_size)
        return self.gather_sum(replies_MD, self.send_rows_TN)
