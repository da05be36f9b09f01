"""Checks and times the backends of paged attention, so that `kernels.attention=auto` can choose one for inference.

Each backend runs on random inputs, and is compared with `reference.py`. A `Target` is the device that it runs on.

Array names end in their dimensions: B batch, S new tokens, H query heads, G key/value heads, K key size, V value size,
N pages, C tokens in a page (`PAGE`), and P entries in a sequence's page table.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxla.kernels import choice
from mxla.kernels.attention.choice import checked_options
from mxla.kernels.hopper import chip_of
from mxla.kernels.paged import one_token, reference
from mxla.kernels.paged.backends import BACKENDS, PagedShape, attention
from mxla.kernels.paged.pages import PAGE, KVRange, Pages, pad_channels, write_tokens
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
    The fused kernel for one token is checked too, if the backend uses it at this shape.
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
    if shape.fuses_one_token(backend):
        error = jnp.maximum(error, _one_token_error(shape, target, exact, *decode))
    return float(error), lambda: choice.median_seconds(attend, *decode)


def _one_token_error(
    shape: PagedShape, target: Target, exact: Callable[..., Array], q_BSHK: Array, pages: Pages, kv_range: KVRange
) -> float:
    """Returns the fused kernel's error in its output or its cache. Some of the queries serve as new keys and values."""
    q_BGQK = np.asarray(q_BSHK).reshape(len(q_BSHK), shape.groups, -1, shape.key_size)
    k_BGK, v_BGK = q_BGQK[:, :, 0, ::-1], q_BGQK[::-1, :, -1]
    qkv_BGQK = np.concatenate([q_BGQK, k_BGK[:, :, None], v_BGK[:, :, None]], axis=2)
    options = {"scale": shape.key_size**-0.5, "chip": chip_of(target)} | checked_options(shape, shape.heads)
    fused = jax.jit(functools.partial(one_token.append_and_attend, **options))
    out_BSHV, found = choice.compile_and_run(fused, qkv_BGQK, pages, kv_range)
    write = jax.jit(write_tokens)
    wanted = Pages(*(write(old, new[:, None], kv_range) for old, new in zip(pages, (k_BGK, v_BGK), strict=True)))
    return float(choice.worst_error([out_BSHV, *found], jax.tree.leaves((exact(q_BSHK, wanted, kv_range), wanted))))


# The shape at which `mxla doctor` checks the installation.
_SMALL = PagedShape(heads=2, groups=1, key_size=64, value_size=64, dtype="bfloat16")
# "attention" names the setting, `kernels.attention`, which decoding shares with training.
PAGED = choice.Operation("attention", BACKENDS, _measure, small=_SMALL)
