"""LayerNorm and RMSNorm as one kernel for each pass, of which the backward one also adds the residual's gradient.

With n = (x - mean) / std and y = n * scale + bias, the backward kernel reads x, dy and the residual's gradient once:

    g = dy * scale,  dx = d_residual + (g - mean(g) - n * mean(g * n)) / std
    d_scale = the sum of dy * n over the tokens,  d_bias = the sum of dy

An RMSNorm leaves out the mean of x, the mean of g and the bias. The statistics are computed again from x, in float32.
Each block sums its own rows of d_scale and d_bias, and XLA sums the blocks', so results repeat bit for bit.

The kernels are written in Pallas for its Triton backend. Array names end in their dimensions: T tokens, D channels, R a
tile's rows, and C its columns, which are D rounded up to a power of two. A `Ref` points to global memory, and a `Chip`
has the GPU's number of SMs and its tuned sizes.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.experimental import pallas as pl

from mxla.kernels.ampere import Index, launch, load, row_sum, store
from mxla.kernels.hopper import Chip, Ref

LARGEST_WIDTH = 8192  # The backward kernel holds a row of five arrays in registers.
_ELEMENTS_PER_WARP = 512  # Of a tile. That is 16 for each thread.


class _Tiles(NamedTuple):
    """How an array [T, D] is cut into tiles of whole rows."""

    tokens: int
    width: int
    rows: int
    columns: int

    @classmethod
    def of(cls, x_TD: Array, elements: int) -> "_Tiles":
        """Returns tiles of this many elements, or of one row if that has more."""
        tokens, width = x_TD.shape
        columns = pl.next_power_of_2(width)
        return cls(tokens, width, max(elements // columns, 1), columns)

    @property
    def number(self) -> int:
        return pl.cdiv(self.tokens, self.rows)

    @property
    def warps(self) -> int:
        return self.rows * self.columns // _ELEMENTS_PER_WARP

    def channels(self) -> tuple[Array, Array]:
        """Returns a tile's columns [C], and whether each is a channel."""
        column_C = jnp.arange(self.columns)
        return column_C, column_C < self.width

    def place(self, tile: Array) -> tuple[Index, Array]:
        """Returns the index of the tile with this number, and the mask of its part inside the array."""
        row_R1 = (tile * self.rows + jnp.arange(self.rows))[:, None]
        column_C, is_channel_C = self.channels()
        return (row_R1, column_C[None]), (row_R1 < self.tokens) & is_channel_C[None]

    def load_channels(self, ref: Ref) -> Array:
        """Loads a vector with a value for each channel, as a row [1, C]."""
        column_C, is_channel_C = self.channels()
        return load(ref, (column_C,), is_channel_C)[None]

    def normalise(self, x_RC: Array, mask_RC: Array, epsilon: float, *, centered: bool) -> tuple[Array, Array]:
        """Returns the normalised tile, which is zero outside the mask, and each row's 1 / std."""
        if centered:
            x_RC = jnp.where(mask_RC, x_RC - row_sum(x_RC) / self.width, 0.0)
        inverse_std_R1 = lax.rsqrt(row_sum(x_RC * x_RC) / self.width + epsilon)
        return jnp.where(mask_RC, x_RC * inverse_std_R1, 0.0), inverse_std_R1


@functools.partial(jax.jit, static_argnames=("epsilon", "chip"))
def forward(x_TD: Array, scale_D: Array, bias_D: Array | None, *, epsilon: float, chip: Chip) -> Array:
    """Returns the norm of each row. With a bias it is a LayerNorm, and without an RMSNorm."""
    tiles = _Tiles.of(x_TD, **chip.tuned("norm_forward", elements=2048))

    def norm_forward(x: Ref, scale: Ref, bias: Ref | None, y: Ref) -> None:
        index, mask_RC = tiles.place(pl.program_id(0))
        n_RC, _ = tiles.normalise(load(x, index, mask_RC), mask_RC, epsilon, centered=bias is not None)
        y_RC = n_RC * tiles.load_channels(scale)
        if bias is not None:
            y_RC += tiles.load_channels(bias)
        store(y, index, mask_RC, y_RC)

    output = jax.ShapeDtypeStruct(x_TD.shape, x_TD.dtype)
    return launch(chip, norm_forward, output, blocks=tiles.number, warps=tiles.warps)(x_TD, scale_D, bias_D)


@functools.partial(jax.jit, static_argnames=("epsilon", "centered", "chip"))
def gradients(
    x_TD: Array,
    scale_D: Array,
    dy_TD: Array,
    d_residual_TD: Array | None,
    *,
    epsilon: float,
    centered: bool,
    chip: Chip,
) -> tuple[Array, Array, Array | None]:
    """Returns x's gradient with any `d_residual_TD` added, and the float32 gradients of the scale and of any bias."""
    tuned = chip.tuned("norm_gradients", elements=2048, warps_per_sm=16)
    tiles = _Tiles.of(x_TD, tuned["elements"])
    blocks = min(tiles.number, chip.multiprocessors * max(tuned["warps_per_sm"] // tiles.warps, 1))

    def norm_gradients(x: Ref, scale: Ref, dy: Ref, d_residual: Ref | None, dx: Ref, shares: tuple[Ref, ...]) -> None:
        block = pl.program_id(0)

        def add_tile(step: Array, sums: list[Array]) -> list[Array]:
            """Writes one tile of dx, and adds its terms to the sums for the scale and the bias."""
            index, mask_RC = tiles.place(block + step * blocks)
            x_RC = load(x, index, mask_RC)
            dy_RC = load(dy, index, mask_RC)
            dx_RC = 0.0 if d_residual is None else load(d_residual, index, mask_RC)
            n_RC, inverse_std_R1 = tiles.normalise(x_RC, mask_RC, epsilon, centered=centered)
            g_RC = dy_RC * tiles.load_channels(scale)
            dn_RC = g_RC - n_RC * (row_sum(g_RC * n_RC) / tiles.width)
            if centered:
                dn_RC -= row_sum(g_RC) / tiles.width
            store(dx, index, mask_RC, dx_RC + dn_RC * inverse_std_R1)
            terms = [dy_RC * n_RC, dy_RC] if centered else [dy_RC * n_RC]
            return [total + term for total, term in zip(sums, terms, strict=True)]

        zeros = [jnp.zeros((tiles.rows, tiles.columns), jnp.float32) for _ in shares]
        sums = lax.fori_loop(0, pl.cdiv(tiles.number, blocks), add_tile, zeros)
        column_C, is_channel_C = tiles.channels()
        for share, sum_RC in zip(shares, sums, strict=True):
            store(share, (block, column_C), is_channel_C, sum_RC.sum(axis=0))

    share = jax.ShapeDtypeStruct((blocks, tiles.width), jnp.float32)
    outputs = jax.ShapeDtypeStruct(x_TD.shape, x_TD.dtype), (share, share) if centered else (share,)
    kernel = launch(chip, norm_gradients, outputs, blocks=blocks, warps=tiles.warps)
    dx_TD, shares = kernel(x_TD, scale_D, dy_TD, d_residual_TD)
    return dx_TD, shares[0].sum(axis=0), shares[1].sum(axis=0) if centered else None


def _norm(x_TD: Array, scale_D: Array, bias_D: Array | None, epsilon: float, chip: Chip) -> tuple[Array, Array]:
    return forward(x_TD, scale_D, bias_D, epsilon=epsilon, chip=chip), x_TD


def _norm_forward(x: Any, scale: Any, bias: Any, epsilon: float, chip: Chip) -> tuple[tuple[Array, Array], tuple]:
    # With `symbolic_zeros`, JAX passes the arrays wrapped.
    x_TD, scale_D, bias_D = custom_vjp_primal_tree_values((x, scale, bias))
    return _norm(x_TD, scale_D, bias_D, epsilon, chip), (x_TD, scale_D, bias_D)


def _norm_backward(epsilon: float, chip: Chip, saved: tuple, cotangents: tuple) -> tuple[Array, Array, Array | None]:
    x_TD, scale_D, bias_D = saved
    dy_TD, d_residual_TD = (None if isinstance(d, SymbolicZero) else d for d in cotangents)  # None if it is unused.
    if dy_TD is None:
        dy_TD = jnp.zeros_like(x_TD)
    return gradients(x_TD, scale_D, dy_TD, d_residual_TD, epsilon=epsilon, centered=bias_D is not None, chip=chip)


# `norm(x, scale, bias, epsilon, chip)` returns the norm of x, and x. It is like a `torch.autograd.Function`.
norm = jax.custom_vjp(_norm, nondiff_argnums=(3, 4))
norm.defvjp(_norm_forward, _norm_backward, symbolic_zeros=True)
