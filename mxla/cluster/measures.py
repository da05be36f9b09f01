"""Measures the network, and the devices' speed and memory."""

import contextlib
import functools
import os
import subprocess
import timeit
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from mxla.cluster.environment import query_gpus, visible_gpus

_REPEATS = 10


def bandwidths(devices: Sequence[Any], group: int) -> Iterator[tuple[str, float]]:
    """The GB/s that each device sends, with all groups of so many neighbours at work at once."""
    mesh, axis = Mesh(np.reshape(devices, (-1, group)), ("groups", "group")), "group"
    columns, part = (2**22 if devices[0].platform == "cpu" else 2**28) // 4 // group, (group - 1) / group
    ring = [(rank, (rank + 1) % group) for rank in range(group)]
    collectives: dict[str, tuple[Callable[[Array], Array], int, float]] = {  # With its input's rows and what it sends.
        "all-gather": (functools.partial(lax.all_gather, axis_name=axis, tiled=True), 1, part),
        "reduce-scatter": (functools.partial(lax.psum_scatter, axis_name=axis, tiled=True), group, part),
        "all-to-all": (lambda x: lax.all_to_all(x, axis, 0, 0, tiled=True), group, part),
        "send": (lambda x: lax.ppermute(x, axis, ring), group, 1),
    }

    def compiled(function: Callable[..., Array]) -> Callable[..., Array]:
        own = PartitionSpec(mesh.axis_names)
        return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=own, out_specs=own, check_vma=False))

    for name, (collective, rows, sent) in collectives.items():
        x, run = compiled(functools.partial(jnp.ones, (rows, columns)))(), compiled(collective)
        seconds = timeit.repeat(lambda: run(x).block_until_ready(), number=1, repeat=_REPEATS)  # noqa: B023
        yield name, sent * group * columns * 4 / float(np.median(seconds)) / 1e9


@functools.partial(jax.jit, static_argnums=(1, 2))
def _matmuls(seed: Array, size: int, dtype: str) -> Array:
    x = jnp.sin(seed + jnp.arange(size * size, dtype=jnp.float32)).reshape(size, size).astype(dtype) / size**0.5
    return lax.fori_loop(0, 16, lambda _, y: jnp.sin(x @ y), x)[0, 0]


def matmul_seconds(device: Any) -> float:
    """The best of three. It takes 0.1 GB on a GPU."""
    sizes = (256, "float32") if device.platform == "cpu" else (4096, "bfloat16")
    seed = jax.device_put(np.float32(1), device)
    return min(timeit.repeat(lambda: _matmuls(seed, *sizes).block_until_ready(), number=1, repeat=3))


def peak_bytes(devices: Sequence[Any]) -> int | None:
    return max((found["peak_bytes_in_use"] for device in devices if (found := device.memory_stats())), default=None)


def bytes_outside_xla(devices: Sequence[Any]) -> int | None:
    """The most on any of these GPUs: the CUDA context, NCCL's buffers and other programs."""
    if devices[0].platform == "cpu" or not (names := visible_gpus(os.environ)):
        return None

    with contextlib.suppress(OSError, subprocess.SubprocessError, LookupError, ValueError):  # MIG, for one, hides it.
        used = {uuid: mib for uuid, mib in query_gpus("uuid", "memory.used")}
        return max(int(used[names[x.local_hardware_id]]) * 2**20 - x.memory_stats()["pool_bytes"] for x in devices)
    return None
