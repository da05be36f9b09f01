"""The table of backends for paged attention, what each of them cannot do, and the call that layers make.

Paged attention is the attention of decoding, over a KV cache that is stored in pages, as in vLLM. `Pages` is one
layer's cache. `KVRange` has each sequence's page table, and the range of cached positions that each query sees. A
`Target` is the device to compile for. Array names end in their dimensions: B batch, S new tokens, H query heads, K key
size and V value size.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax

from mxla.kernels.ampere import needs_16_bits, needs_ampere
from mxla.kernels.hopper import chip_of, needs_bfloat16, needs_hopper
from mxla.kernels.paged import ampere, hopper, one_token, xla
from mxla.kernels.paged.pages import KVRange, Pages
from mxla.kernels.paged.splits import CHANNELS
from mxla.kernels.table import Backend, find_backend
from mxla.kernels.target import Target


@dataclasses.dataclass(frozen=True)
class PagedShape:
    """One device's attention heads, as its KV cache holds them."""

    heads: int  # Query heads.
    groups: int  # Key/value heads.
    key_size: int
    value_size: int
    dtype: str
    latent: bool = False  # Multi-head latent attention (MLA): the values are the keys' first channels.
    softcap: float | None = None
    sinks: bool = False

    def empty(self, count: int, size: int, backend: str) -> Pages:
        """Returns a zeroed cache of `count` pages of `size` tokens, with the channels padded as the backend needs."""
        # Entries for different devices may share a name, and the cache must suit whichever of them runs.
        multiple = math.lcm(*(entry.call.channel_multiple for entry in BACKENDS if entry.name == backend))

        def zeros(channels: int) -> Array:
            return jnp.zeros((count, self.groups, size, channels + -channels % multiple), self.dtype)

        return Pages(zeros(self.key_size), None if self.latent else zeros(self.value_size))

    def fuses_one_token(self, backend: str) -> bool:
        """Whether rows of one token take the kernel of `one_token.py`, which also writes the cache."""
        heads_fit = self.key_size == self.value_size in one_token.HEAD_SIZES and not self.latent
        return backend == "pallas" and heads_fit and self.heads <= one_token.ROWS * self.groups


class PagedKernel(NamedTuple):
    """A backend's call, with the layout of the cache that it reads."""

    attend: Callable[..., Array]  # Takes the arguments of `attention`.
    channel_multiple: int = 1  # The cache's channels are padded to a multiple of this.


def _call_hopper(
    q_BSHK: Array, pages: Pages, kv_range: KVRange, scale: float, value_size: int, target: Target, **options: Any
) -> Array:
    return hopper.attention(q_BSHK, pages, kv_range, scale, value_size, chip=chip_of(target), **options)


def _call_ampere(
    q_BSHK: Array, pages: Pages, kv_range: KVRange, scale: float, value_size: int, target: Target, **options: Any
) -> Array:
    return ampere.attention(q_BSHK, pages, kv_range, scale, value_size, chip=chip_of(target), **options)


def _call_xla(
    q_BSHK: Array, pages: Pages, kv_range: KVRange, scale: float, value_size: int, target: Target, **options: Any
) -> Array:
    # A GPU pays for each iteration of a loop, so it takes all rows together and several pages at once.
    if target.gpu:
        return xla.attention(q_BSHK, pages, kv_range, scale, value_size, at_once=8, **options)

    # A CPU pays for each page past a row's end, so it takes one row and one page at a time.
    def attend_row(row: tuple[Array, KVRange]) -> Array:
        q_1SHK, row_range = row
        return xla.attention(q_1SHK, pages, row_range, scale, value_size, at_once=1, **options)[0]

    return lax.map(attend_row, jax.tree.map(lambda x: x[:, None], (q_BSHK, kv_range)))


def _call_cudnn(*_: object, **__: object) -> NoReturn:
    raise ValueError("cudnn attention cannot read a paged cache")


def _size_limits(shape: PagedShape) -> str | None:
    """Returns why no Pallas kernel can take heads of this size, or None if they can."""
    heads_fit = max(shape.key_size, shape.value_size) <= hopper.WIDEST
    # Two warpgroups split a wider latent, in whole blocks of channels. 576 is DeepSeek's 512 and its 64 of RoPE.
    latent_fits = shape.latent and shape.value_size in (384, 512) and shape.key_size <= 576
    if heads_fit or latent_fits:
        return None
    return "its heads have at most 256 channels, or a latent of 384 or 512 with 64 more"


def _hopper_limits(shape: PagedShape, target: Target) -> str | None:
    return needs_bfloat16(shape.dtype, target) or _size_limits(shape)


def _ampere_limits(shape: PagedShape, target: Target) -> str | None:
    return needs_16_bits(shape.dtype) or _size_limits(shape)


def _cannot_read_pages(target: Target) -> str:
    return "it cannot read a paged cache"


# An entry has a name, a kernel, and functions that give the reason, if any, why it cannot run on a device or a shape.
# The setting `kernels.attention` serves both training and decoding, so cuDNN has entries that only say why it cannot.
BACKENDS: tuple[Backend[PagedShape, PagedKernel], ...] = (
    Backend("pallas", PagedKernel(_call_hopper, CHANNELS), needs_hopper, _hopper_limits),
    Backend("pallas", PagedKernel(_call_ampere, CHANNELS), needs_ampere, _ampere_limits),
    Backend("cudnn", PagedKernel(_call_cudnn), _cannot_read_pages),
    Backend("cudnn_packed", PagedKernel(_call_cudnn), _cannot_read_pages),
    Backend("xla", PagedKernel(_call_xla)),
)


def attention(
    q_BSHK: Array,
    pages: Pages,
    kv_range: KVRange,
    scale: float,
    value_size: int,
    *,
    backend: str,
    target: Target,
    softcap: float | None = None,
    sinks_H: Array | None = None,
) -> Array:
    """Returns softmax(scale q k) v over each query's range of cached positions, as [B, S, H, V].

    `value_size` is V. The cache cannot tell it, since its channels may be padded or, with MLA, shared with the keys.
    `softcap` and `sinks_H` are as in training's attention.
    """
    kernel = find_backend(BACKENDS, backend, target).call
    return kernel.attend(q_BSHK, pages, kv_range, scale, value_size, target, softcap=softcap, sinks_H=sinks_H)
