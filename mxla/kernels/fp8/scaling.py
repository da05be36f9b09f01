"""Casts to FP8 in plain JAX, with a scale for the whole tensor or for each block. `recipe.py` chooses the scales.

Every scale is a power of two, so an amax (a tensor's largest absolute value) is kept only as its float32 exponent,
which is biased by 127. A scale multiplies the FP8 values to restore the tensor, like Transformer Engine's `scale_inv`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

BLOCK = 128  # Values that share a scale in the blockwise recipe.
E4M3 = jnp.float8_e4m3fn
E5M2 = jnp.float8_e5m2


class Scaled(NamedTuple):
    """An operand whose last dimension is contracted. It stands for `values` times `scales`."""

    values: Array
    # A scalar, or [..., rows, blocks] with the last dimension padded to whole blocks. Square blocks have one row of
    # scales for each BLOCK rows.
    scales: Array

    @property
    def varies_by_row(self) -> bool:
        """Whether each row has scales of its own. If not, each BLOCK rows share theirs."""
        return self.scales.ndim > 0 and self.scales.shape[-2] == self.values.shape[-2]

    @property
    def row_scales(self) -> Array:
        """The scales as a scalar, or with a row for each row of the values."""
        if self.scales.ndim == 0 or self.varies_by_row:
            return self.scales
        return self.scales.repeat(BLOCK, axis=-2)[..., : self.values.shape[-2], :]

    @property
    def restored(self) -> Array:
        """The operand in float32, with its scales applied."""
        values = self.values.astype(jnp.float32)
        if self.scales.ndim == 0:
            return values * self.scales
        block_size = self.values.shape[-1] // self.scales.shape[-1]
        return values * self.row_scales.repeat(block_size, axis=-1)


class Operand(NamedTuple):
    """A matrix, cast for either of its dimensions to be contracted."""

    plain: Scaled
    transposed: Scaled
    exponent: Array | None  # That of its largest value, for the history. The blockwise recipe has none.


def exponent(x: Array, axis: int | tuple[int, ...] | None = None) -> Array:
    """Returns the exponent of the largest absolute value (the amax), with float32's bias."""
    amax = jnp.abs(x).max(axis=axis).astype(jnp.float32)
    return lax.bitcast_convert_type(amax, jnp.int32) >> 23 & 255  # The 8 bits above float32's mantissa.


def scale_for(exponents: Array, dtype: DTypeLike) -> Array:
    """Returns the scale that puts values with this biased exponent just under the type's highest power of two."""
    # Such values are under 2**(exponent + 1), and the type's highest power of two is 2**(maxexp - 1): hence the 2.
    # Shifted into float32's exponent field, which starts at bit 23. The clip keeps the scale and its inverse normal.
    return lax.bitcast_convert_type(jnp.clip(exponents + 2 - jnp.finfo(dtype).maxexp, 1, 253) << 23, jnp.float32)


def _widened(x: Array) -> Array:
    """Returns x in float32. A bfloat16 x is widened by its bits, which XLA cannot cancel against an earlier rounding.

    Otherwise an activation would wait in memory as float32 between the kernel that finds its amax and its cast.
    """
    if x.dtype != jnp.bfloat16:
        return x.astype(jnp.float32)
    return lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.uint32) << 16, jnp.float32)


def cast(x: Array, scales: Array, dtype: DTypeLike) -> Array:
    """Returns `x / scales` in an FP8 type, saturating at the type's largest value.

    `scales` must be powers of two. Infinity becomes NaN, since saturating it would hide a fault.
    """
    x = _widened(x)
    largest = float(jnp.finfo(dtype).max)
    # The reciprocal of a power of two, exactly: its exponent is negated.
    inverse = lax.bitcast_convert_type((254 << 23) - lax.bitcast_convert_type(scales, jnp.int32), jnp.float32)
    return jnp.where(jnp.abs(x) < jnp.inf, jnp.clip(x * inverse, -largest, largest), jnp.nan).astype(dtype)


def by_block(x: Array, dtype: DTypeLike, *, square: bool = False, size: int = BLOCK) -> Scaled:
    """Casts `x` with one scale for each run of `size` values in a row or, if `square`, for each BLOCK such runs.

    The result's last dimension is padded with zeros to whole blocks.
    """
    *leading, rows, columns = x.shape
    height = min(BLOCK, rows) if square else 1
    width = min(size, columns)
    x = jnp.pad(x, [(0, 0)] * len(leading) + [(0, -rows % height), (0, -columns % width)])
    blocks = x.reshape(*leading, -1, height, x.shape[-1] // width, width)
    scales = scale_for(exponent(blocks, axis=(-3, -1)), dtype)
    values = cast(blocks, scales[..., None, :, None], dtype).reshape(x.shape)
    return Scaled(values[..., :rows, :], scales)


def by_tensor(x: Array, scale: Array, dtype: DTypeLike) -> Operand:
    """Casts `x` with one scale for all its values."""
    values = cast(x, scale, dtype)
    return Operand(Scaled(values, scale), Scaled(values.mT, scale), exponent(x))
