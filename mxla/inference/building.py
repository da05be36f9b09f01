"""Prepares an inference engine: its kernels, its batch limits and the size of its KV cache.

`generator.py` calls the functions in order. A *slot* is the place of one running request, a *page* is a block of
the KV cache, and the `Target` is the device. `ScannedModel` is the sharded model without pipeline parallelism.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax

from mxla.cluster.devices import memory_limit
from mxla.config import Config
from mxla.config.blocks.layers import cache_expiries, kv_cache_tokens
from mxla.config.blocks.spec import CacheSpec
from mxla.config.model import ModelConfig
from mxla.errors import InputError
from mxla.inference.limits import Limits
from mxla.inference.step import DecodeStep
from mxla.kernels.select import select_for_decoding
from mxla.kernels.target import Kernels, Target
from mxla.models.kernel_shapes import CallInput, model_kernel_shapes, paged_shapes
from mxla.runtime.scanned_model import ScannedModel
from mxla.runtime.sharded_model import device_bytes

_CPU_CACHE_BYTES = 2**31  # The KV cache on a CPU, unless a larger one is asked for.
_SCRATCH_BYTES = 2**31  # What a GPU keeps free, besides the room for logits.
_BYTES_PER_LOGIT = 16  # Room for four float32 arrays of the logits' shape.
_BYTES_PER_TABLE_ENTRY = 8  # A slot's count and bias of one token.


def kernels_for(config: Config, model: ScannedModel, *, trial: bool = True) -> Kernels:
    """Chooses the kernels of the engine's decode step.

    With `trial`, the candidates for `auto` are checked and timed on the device. Without it, no device is touched.
    """
    target = Target.of(model.mesh.devices.flat[0])
    layout = model.layout.unsplit  # Decoding uses neither sequence nor context parallelism.
    dtype = model.dtype.name
    fp8 = config.precision.compute == "fp8"
    one_token = CallInput(sequences=1, seq_len=1, dtype=dtype, packed=False, training=False, fp8=fp8)
    shapes = model_kernel_shapes(config.model, layout, one_token)
    if "attention" in shapes:  # In decoding, attention is another operation, which reads the paged KV cache.
        shapes["attention"] = paged_shapes(config.model, layout, dtype)
    return select_for_decoding(shapes, dict(config.kernels), target, trial=trial)


def is_recurrent(model: ModelConfig) -> bool:
    """Whether the model has a state that sums up its past, and so cannot go back to an earlier position."""
    return model.has_block("mamba") or model.has_block("deltanet")


def limits_for(
    config: Config, target: Target, length: int, slots: int | None = None, chunk: int | None = None
) -> Limits:
    """Returns the engine's limits, with enough pages for every slot to hold a sequence of `length` tokens.

    `slots` is the number of requests that run at once, and `chunk` the tokens in a step of chunked prefill.
    """
    span, window, *_ = *kv_cache_tokens(config.model, length), 0, 0
    # `mxla serve --help` repeats these defaults (`cli/generating.py`).
    slots = slots or (64 if target.gpu else 32)
    chunk = chunk or (512 if target.gpu else 128)
    # The ratio between compiled batch sizes. A GPU hardly feels a few rows of padding, so it compiles fewer shapes.
    growth = 4 if target.gpu else 2
    expiries = cache_expiries(config.model)
    keeps_all_positions = span == length and not (window or expiries or is_recurrent(config.model))
    limits = Limits(
        slots,
        length,
        chunk,
        span,
        growth=growth,
        vocabulary=config.model.vocabulary,
        window=window,
        expiries=expiries,
        prefix_cache=keeps_all_positions,
    )
    return dataclasses.replace(
        limits, pages=slots * limits.max_pages_per_sequence, window_pages=slots * limits.window_pages_per_sequence
    )


def _shrunk(limits: Limits, budget: float, *, page_cost: float, window_page_cost: float) -> Limits:
    """Returns the limits with as many of their pages as the budget pays for, and the `length` that those can hold.

    A window page exists in all layers, and any other only in those without a window. One whole sequence is paid for
    first. Then each kind gets half of the budget, or what the other leaves.
    """
    ring = limits.window_pages_per_sequence
    other_pages = limits.pages - limits.window_pages
    kept_for_others = min(other_pages * page_cost, max(budget / 2, (limits.max_pages_per_sequence - ring) * page_cost))
    share = max(ring, (budget - kept_for_others) // window_page_cost)
    window_pages = int(min(share, limits.window_pages, budget // window_page_cost))
    affordable = 0 if window_pages < ring else int((budget - window_pages * window_page_cost) // page_cost)
    other_pages = min(other_pages, affordable)
    longest = min(window_pages, ring) + other_pages
    return dataclasses.replace(
        limits,
        pages=window_pages + other_pages,
        window_pages=window_pages,
        length=limits.length if longest >= limits.max_pages_per_sequence else longest * limits.page,
    )


def fitted_to_memory(
    limits: Limits, steps: Sequence[DecodeStep], tokens: int | None, *, available: float | None = None
) -> Limits:
    """Returns the limits with a KV cache of `tokens` tokens or, with None, as many as the memory allows.

    `steps` are those of the models that share the devices and the pages: the model itself, and any draft model. The
    cache never gets more than `limits.pages`, which is all that the slots can use. If it holds less than one whole
    sequence, `length` is lowered to match. Raises InputError if the weights and the cache do not fit a device,
    or the `available` bytes that others leave of it.
    """

    def cache_bytes(slots: int, pages: int, window_pages: int = 0) -> int:
        cache_spec = CacheSpec(slots, pages, limits.page, window_pages if limits.window else None)
        caches = jax.eval_shape(lambda: [step.empty_caches(cache_spec) for step in steps])
        return sum(cache.size * cache.dtype.itemsize for cache in jax.tree.leaves(caches))

    weight_bytes = device_bytes([step.sharded_model.abstract() for step in steps])
    table_bytes = len(steps) * _BYTES_PER_TABLE_ENTRY * limits.slots * limits.vocabulary
    logit_bytes = _BYTES_PER_LOGIT * max(limits.chunk, limits.slots) * limits.vocabulary + table_bytes
    fixed_bytes = weight_bytes + cache_bytes(slots=limits.slots, pages=0) + logit_bytes + _SCRATCH_BYTES
    page_bytes = max(cache_bytes(slots=0, pages=1), 1)
    window_page_bytes = max(cache_bytes(slots=0, pages=1, window_pages=1), 1)
    if available is None:
        available = memory_limit(steps[0].sharded_model.mesh.local_devices)  # Infinite on a CPU.
    free_bytes = available - fixed_bytes

    if tokens is None:
        budget = free_bytes if free_bytes < math.inf else _CPU_CACHE_BYTES
        budget = max(budget, window_page_bytes)
        limits = _shrunk(limits, budget, page_cost=page_bytes, window_page_cost=window_page_bytes)
    else:
        limits = _shrunk(limits, -(-tokens // limits.page), page_cost=1, window_page_cost=1)
    paged_bytes = cache_bytes(0, limits.pages, limits.window_pages)
    if paged_bytes > free_bytes:
        raise InputError(
            f"The model needs {fixed_bytes / 2**30:.3g} GiB of each device with {limits.slots} slots, and "
            f"{limits.pages * limits.page:,} cached tokens {paged_bytes / 2**30:.3g} more, but a device has "
            f"{(free_bytes + fixed_bytes) / 2**30:.3g}. Raise parallel.tensor, or ask for fewer tokens or slots."
        )
    return limits


def build_decode_step(model: ScannedModel, kernels: Kernels, limits: Limits, tokens: int | None) -> DecodeStep:
    """Builds the step of an engine without speculation. `fitted_to_memory` says how large its KV cache is."""
    return DecodeStep(model, kernels, fitted_to_memory(limits, [DecodeStep(model, kernels, limits)], tokens))
