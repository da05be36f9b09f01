"""Checks and times the backends of paged attention, so that `kernels.attention=auto` can choose one for inference.

Each backend runs on random inputs, and is compared with `reference.py`. A `Target` is the device that it runs on.

Array names end in their dimensions: B batch, S new tokens, H query heads, G key/value heads, K key size, V value size,
N pages, C tokens in a page (`PAGE`), and P entries in a sequence's page table.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxla.kernels import choice
from mxla.kernels.attention.choice import checked_options
from mxla.kernels.paged import reference
from mxla.kernels.paged.backends import BACKENDS, PagedShape, attention
from mxla.kernels.paged.pages import PAGE, KVRange, Pages, pad_channels
from mxla.kernels.target import Target

# The cached tokens of each sequence in the checked batch. The first is also the sequence of the prefill case.
_LENGTHS = 1000, 1, 0, 129, 640, 64, 777, 300


def sample(
    shape: PagedShape, backend: str, lengths: Sequence[int], queries: int = 1, window: int | None = None
) -> tuple[Array, Pages, KVRange]:
    """Returns random inputs for paged attention: the queries, a KV cache with shuffled pages, and what each query sees.

    There is one sequence for each of `lengths`, whose last `queries` positions attend under a causal mask and any
    sliding `window`. The cache's channels are padded as `backend` needs.
    """
    generator = np.random.default_rng(0)
    longest = max(lengths)
    # Under a sliding window, a sequence's pages are a ring buffer that holds only the recent tokens.
    pages_per_sequence = -(-min(longest, (window or longest) + queries + PAGE) // PAGE)

    def draw(*sizes: int) -> Array:
        return jnp.asarray(generator.standard_normal(sizes, np.float32).astype(shape.dtype))

    def filled(empty_NGCK: Array, channels: int) -> Array:
        return pad_channels(draw(*empty_NGCK.shape[:3], channels), empty_NGCK.shape[3])

    empty = jax.eval_shape(lambda: shape.empty(len(lengths) * pages_per_sequence, PAGE, backend))
    keys_NGCK = filled(empty.keys_NGCK, shape.key_size)
    values_NGCV = None if shape.latent else filled(empty.values_NGCV, shape.value_size)
    table_BP = generator.permutation(len(lengths) * pages_per_sequence).reshape(-1, pages_per_sequence)
    stop_BS = np.maximum(np.array(lengths)[:, None] + np.arange(1 - queries, 1), 0)
    start_BS = np.maximum(stop_BS - (window or longest), 0)
    q_BSHK = draw(len(lengths), queries, shape.heads, shape.key_size)
    kv_range = KVRange(*(jnp.asarray(x, jnp.int32) for x in (table_BP, start_BS, stop_BS)))
    return q_BSHK, Pages(keys_NGCK, values_NGCV), kv_range


def _measure(backend: str, shape: PagedShape, target: Target) -> tuple[float, choice.Timer]:
    """Returns the backend's error against the reference, and a function that times a decode step.

    Two cases are checked: a decode step, and a chunk of prefill under a sliding window. The larger error counts.
    """
    sizes = {"scale": shape.key_size**-0.5, "value_size": shape.value_size} | checked_options(shape, shape.heads)
    attend = jax.jit(functools.partial(attention, **sizes, backend=backend, target=target))
    exact = jax.jit(
        functools.partial(reference.attention, **sizes, length=max(_LENGTHS)), compiler_options=choice.REFERENCE_OPTIONS
    )
    decode = sample(shape, backend, _LENGTHS)
    prefill = sample(shape, backend, _LENGTHS[:1], queries=100, window=500)
    cases = decode, prefill
    error = choice.worst_error(
        (choice.compile_and_run(attend, *case) for case in cases), (exact(*case) for case in cases)
    )
    return float(error), lambda: choice.median_seconds(attend, *decode)


# The shape at which `mxla doctor` checks the installation.
_SMALL = PagedShape(heads=2, groups=1, key_size=64, value_size=64, dtype="bfloat16")
# "attention" names the setting, `kernels.attention`, which decoding shares with training.
PAGED = choice.Operation("attention", BACKENDS, _measure, small=_SMALL)
