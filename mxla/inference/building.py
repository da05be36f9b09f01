"""Chooses an engine's kernels and the size of its cache."""

import dataclasses
import math

import jax

from mxla.cluster.devices import memory_limit
from mxla.config import Config
from mxla.errors import InputError
from mxla.inference.limits import Limits
from mxla.inference.step import DecodeStep
from mxla.kernels.moe.choice import MOE
from mxla.kernels.paged.choice import PAGED
from mxla.kernels.target import Kernels, Target
from mxla.layers.attention import cached_heads
from mxla.models.model import chosen_backend
from mxla.models.problems import kernel_problems
from mxla.runtime.blocks import CacheSpec
from mxla.runtime.scanned_model import ScannedModel

_ON_A_CPU = 2**31  # Bytes of pages, unless more are asked for.
_SCRATCH = 2**31  # Bytes that a GPU keeps free, besides those for logits.


def kernels_for(config: Config, network: ScannedModel, *, trial: bool = True) -> Kernels:
    """Without a trial, no device is touched."""
    target, layout, dtype = Target.of(network.mesh.devices.flat[0]), network.layout.unsplit, network.dtype.name
    has = kernel_problems(config.model, layout, batch=1, length=1, dtype=dtype, packed=False, training=False)
    has |= {"attention": cached_heads(config.model, layout, dtype)} if "attention" in has else {}
    asked = {x.name: (x, getattr(config.kernels, x.name), has[x.name]) for x in (PAGED, MOE) if x.name in has}
    return Kernels(target).using({name: chosen_backend(*x, target, trial=trial) for name, x in asked.items()})


def limits_for(
    config: Config, target: Target, length: int, slots: int | None = None, chunk: int | None = None
) -> Limits:
    """With pages for every slot. A GPU hardly feels a few rows of padding, so it gets fewer shapes."""
    reach = min(config.model.window or length, length) * ("*" in config.model.blocks)
    slots, chunk = slots or (64 if target.gpu else 32), chunk or (512 if target.gpu else 128)
    limits = Limits(slots, length, chunk, reach, growth=4 if target.gpu else 2)
    return dataclasses.replace(limits, pages=slots * limits.columns)


def fitted(config: Config, network: ScannedModel, kernels: Kernels, limits: Limits, tokens: int | None) -> DecodeStep:
    """With a cache of so many `tokens`, or what the memory allows. It may then hold less than one whole sequence."""

    def cache_bytes(slots: int, pages: int) -> int:
        caches = jax.eval_shape(lambda: network.empty_caches(CacheSpec(slots, pages, limits.page), kernels))
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(caches))

    weights = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in network.abstract().values())
    logits = 16 * max(limits.chunk, limits.slots) * config.model.vocabulary + limits.slots * limits.penalized
    fixed, page = weights + cache_bytes(limits.slots, 0) + logits + _SCRATCH, cache_bytes(0, 1)
    free = memory_limit(network.mesh.local_devices) - fixed
    affordable = (free if free < math.inf else _ON_A_CPU) // max(page, 1)
    pages = min(limits.pages, max(int(affordable), 1) if tokens is None else -(-tokens // limits.page))
    if pages * page > free:
        raise InputError(
            f"The model needs {fixed / 2**30:.3g} GiB of each device with {limits.slots} slots, and "
            f"{pages * limits.page:,} cached tokens {pages * page / 2**30:.3g} more, but a device has "
            f"{(free + fixed) / 2**30:.3g}. Raise parallel.tensor, or ask for fewer tokens or slots."
        )
    length = limits.length if pages >= limits.columns else pages * limits.page
    return DecodeStep(network, kernels, dataclasses.replace(limits, pages=pages, length=length))
