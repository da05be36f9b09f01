"""The backends behind one call, and what each of them cannot do."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from mxla.kernels.hopper import chip_of
from mxla.kernels.hopper import obstacle as hopper_obstacle
from mxla.kernels.paged import hopper, xla
from mxla.kernels.paged.pages import KVRange, Pages
from mxla.kernels.target import Target


@dataclasses.dataclass(frozen=True)
class PagedShape:
    """One device's heads."""

    heads: int
    groups: int
    key_size: int
    value_size: int
    dtype: str
    latent: bool = False  # The values are the keys' first channels.

    def empty(self, count: int, size: int, backend: str) -> Pages:
        """`count` pages of `size` tokens."""
        sizes, step = (self.key_size, self.value_size)[: 2 - self.latent], hopper.CHANNELS if backend == "pallas" else 1
        return Pages(*(jnp.zeros((count, self.groups, size, n + -n % step), self.dtype) for n in sizes))


def obstacle(backend: str, problem: PagedShape, target: Target) -> str | None:
    if backend != "pallas":
        return "it cannot read a paged cache" if backend.startswith("cudnn") else None
    keys, values = problem.key_size, problem.value_size
    fits = max(keys, values) <= hopper.WIDEST or (problem.latent and values in (384, 512) and keys <= 576)
    wide = "its heads have at most 256 channels, or a latent of 384 or 512 with 64 more"
    return hopper_obstacle(target, problem.dtype) or (None if fits else wide)


def attention(
    q_BSHK: Array, pages: Pages, reach: KVRange, scale: float, value_size: int, *, backend: str, target: Target
) -> Array:
    """softmax(scale q k) v within each query's reach, as [B, S, H, V]."""
    if backend == "pallas":
        return hopper.attention(q_BSHK, pages, reach, scale, value_size, chip=chip_of(target))
    if target.gpu:  # It pays for each round of a loop, and a CPU for each page past a row's end.
        return xla.attention(q_BSHK, pages, reach, scale, value_size, at_once=8)
    rows = jax.tree.map(lambda x: x[:, None], (q_BSHK, reach))
    return lax.map(lambda row: xla.attention(row[0], pages, row[1], scale, value_size, at_once=1)[0], rows)
