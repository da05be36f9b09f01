"""Measures the network's bandwidth, and the devices' speed and memory.

`mxla doctor --cluster` times the collectives, much as nccl-tests does. Training times a chain of matmuls to find slow
devices, and logs the memory figures.

`check_vma=False` turns off `shard_map`'s check of which values differ between devices, since the collectives are
written by hand.
"""

import contextlib
import functools
import os
import subprocess
import timeit
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from mxla.cluster.environment import query_gpus, visible_gpus

_REPEATS = 10


class _Collective(NamedTuple):
    """A collective whose bandwidth is measured."""

    run: Callable[[Array], Array]
    input_rows: int  # The rows of one device's input. The full buffer has a row for each device of the group.
    sent_share: float  # The part of the full buffer that each device sends.


def bandwidths(devices: Sequence[Any], group_size: int) -> Iterator[tuple[str, float]]:
    """Yields each collective's name and the GB/s that a device sends in it, among groups of neighbouring devices.

    All groups work at once, as they do in training.
    """
    axis = "group"
    mesh = Mesh(np.reshape(devices, (-1, group_size)), ("groups", axis))
    buffer_bytes = 2**22 if devices[0].platform == "cpu" else 2**28
    columns = buffer_bytes // 4 // group_size  # A float32 has 4 bytes.
    to_others = (group_size - 1) / group_size
    ring = [(rank, (rank + 1) % group_size) for rank in range(group_size)]
    collectives = {
        "all-gather": _Collective(lambda x: lax.all_gather(x, axis, tiled=True), 1, to_others),
        "reduce-scatter": _Collective(lambda x: lax.psum_scatter(x, axis, tiled=True), group_size, to_others),
        "all-to-all": _Collective(
            lambda x: lax.all_to_all(x, axis, split_axis=0, concat_axis=0, tiled=True), group_size, to_others
        ),
        "send": _Collective(lambda x: lax.ppermute(x, axis, ring), group_size, 1),
    }

    def on_each_device(function: Callable[..., Array]) -> Callable[..., Array]:
        spec = PartitionSpec(mesh.axis_names)
        return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))

    def median_seconds(collective: _Collective) -> float:
        buffer = on_each_device(functools.partial(jnp.ones, (collective.input_rows, columns)))()
        run = on_each_device(collective.run)
        return float(np.median(timeit.repeat(lambda: run(buffer).block_until_ready(), number=1, repeat=_REPEATS)))

    for name, collective in collectives.items():
        sent_bytes = collective.sent_share * group_size * columns * 4
        yield name, sent_bytes / median_seconds(collective) / 1e9


@functools.partial(jax.jit, static_argnums=(1, 2))
def _matmuls(seed: Array, size: int, dtype: str) -> Array:
    """Runs a chain of 16 square matmuls on the device that holds `seed`."""
    x = jnp.sin(seed + jnp.arange(size * size, dtype=jnp.float32)).reshape(size, size).astype(dtype) / size**0.5
    return lax.fori_loop(0, 16, lambda _, y: jnp.sin(x @ y), x)[0, 0]


def matmul_seconds(device: Any) -> float:
    """Times a fixed chain of matmuls on an idle device, and returns the best of three. It takes 0.1 GB on a GPU."""
    size, dtype = (256, "float32") if device.platform == "cpu" else (4096, "bfloat16")
    seed = jax.device_put(np.float32(1), device)
    return min(timeit.repeat(lambda: _matmuls(seed, size, dtype).block_until_ready(), number=1, repeat=3))


def peak_bytes(devices: Sequence[Any]) -> int | None:
    """Returns the most memory that XLA has used on any of these devices, or None if they do not say, as CPUs do not."""
    statistics = [device.memory_stats() for device in devices]
    return max((of_device["peak_bytes_in_use"] for of_device in statistics if of_device), default=None)


def bytes_outside_xla(devices: Sequence[Any]) -> int | None:
    """Returns the most memory that any of these GPUs uses outside XLA's pool, or None if that is not known.

    That memory holds the CUDA context, NCCL's buffers and other programs.
    """
    if devices[0].platform == "cpu" or not (names := visible_gpus(os.environ)):
        return None

    # nvidia-smi may not report the memory in use, for example under MIG.
    with contextlib.suppress(OSError, subprocess.SubprocessError, LookupError, ValueError):
        used_mib = {uuid: mib for uuid, mib in query_gpus("uuid", "memory.used")}
        return max(
            int(used_mib[names[gpu.local_hardware_id]]) * 2**20 - gpu.memory_stats()["pool_bytes"] for gpu in devices
        )
    return None
