"""The modelled time of a collective, from the speeds of a GPU's links. No constant was measured with mxla.

A `Gpu` has the data sheet's rates in GB/s: `peer_gbps` to the GPUs of its node, and `network_gbps` to the others. A
collective runs among a `group` of GPUs, of which `in_node` share a node. The layout search and the model of a compiled
step both take their times from here.
"""

import math

from mxla.cluster.gpus import Gpu

EFFICIENCY = 0.75  # The fraction of a link's rate that is reached.
_LATENCY = 2e-5


def ring_seconds(gpu: Gpu, size: float, group: int, in_node: int) -> float:
    """Returns the time to all-gather or reduce-scatter an array whose whole size is `size` bytes."""
    if group <= 1:
        return 0.0
    gbps = gpu.peer_gbps
    if in_node < group:  # The group's GPUs in a node pool their network links.
        gbps = min(gbps, in_node * gpu.network_gbps)
    return size * (1 - 1 / group) / (EFFICIENCY * gbps * 1e9) + _LATENCY * math.sqrt(group / in_node)


def all_to_all_seconds(gpu: Gpu, size: float, group: int, in_node: int) -> float:
    """Returns the time for each GPU to deal out `size` bytes evenly, on both kinds of link at once."""
    if group <= 1:
        return 0.0
    seconds_per_gb = max((in_node - 1) / gpu.peer_gbps, (group - in_node) / gpu.network_gbps) / group
    return size * seconds_per_gb / (EFFICIENCY * 1e9) + 2 * _LATENCY


def send_seconds(gpu: Gpu, size: float, *, leaves_node: bool) -> float:
    """Returns the time to send `size` bytes to one other GPU."""
    gbps = gpu.network_gbps if leaves_node else gpu.peer_gbps
    return size / (EFFICIENCY * 1e9 * gbps) + 5 * _LATENCY
