"""Casts to FP8, and where their scales come from."""

import dataclasses
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from mxla.config.precision import Fp8Config
from mxla.errors import InputError
from mxla.kernels.target import Target

BLOCK = 128
E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
INPUT, WEIGHT, GRADIENT = range(3)
# For each operand and float32 exponent, the steps for which it still counts as seen. The "gradient" of a history
# counts the tensors whose largest value had each exponent: unlike a maximum, that adds up as gradients do.
HISTORY = (3, 256)
_GUESSES = (132, 127, 121)  # Exponents for an empty history.


class Scaled(NamedTuple):
    """An operand whose last dimension is contracted. It stands for `values` times `scales`."""

    values: Array
    scales: Array  # One, or [..., rows, blocks] with the last dimension padded to whole blocks.

    @property
    def restored(self) -> Array:
        size = self.values.shape[-1] // self.scales.shape[-1] if self.scales.ndim else 0
        return self.values.astype(jnp.float32) * (self.scales.repeat(size, axis=-1) if size else self.scales)


def exponent(x: Array, axis: int | tuple[int, ...] | None = None) -> Array:
    """Of the largest value, with float32's bias."""
    return lax.bitcast_convert_type(jnp.abs(x).max(axis=axis).astype(jnp.float32), jnp.int32) >> 23 & 255


def scale_for(exponents: Array, dtype: DTypeLike) -> Array:
    """Puts values with this exponent just under the type's highest power of two."""
    return lax.bitcast_convert_type(jnp.clip(exponents + 2 - jnp.finfo(dtype).maxexp, 1, 253) << 23, jnp.float32)


def cast(x: Array, scales: Array, dtype: DTypeLike) -> Array:
    """Saturates. What was not finite stays so, or a fault would pass for a large value."""
    x, most = x.astype(jnp.float32), float(jnp.finfo(dtype).max)
    inverse = lax.bitcast_convert_type((254 << 23) - lax.bitcast_convert_type(scales, jnp.int32), jnp.float32)
    return jnp.where(jnp.isinf(x), jnp.nan, jnp.clip(x * inverse, -most, most)).astype(dtype)


def by_block(x: Array, dtype: DTypeLike, *, square: bool = False, size: int = BLOCK) -> Scaled:
    """A scale for each run of `size` in a row or, if `square`, in as many rows."""
    *leading, rows, columns = x.shape
    height, width = min(size, rows) if square else 1, min(size, columns)
    x = jnp.pad(x, [(0, 0)] * len(leading) + [(0, -rows % height), (0, -columns % width)])
    blocks = x.reshape(*leading, -1, height, x.shape[-1] // width, width)
    scales = scale_for(exponent(blocks, (-3, -1)), dtype)
    values = cast(blocks, scales[..., None, :, None], dtype).reshape(x.shape)
    return Scaled(values[..., :rows, :], scales.repeat(height, axis=-2)[..., :rows, :])


def aged(history: Array, counts: Array, steps: int) -> Array:
    """The history after a step. A tensor of zeros says nothing of the next."""
    return jnp.where((counts > 0) & (jnp.arange(HISTORY[1]) > 0), steps, jnp.maximum(history - 1, 0))


@dataclasses.dataclass(frozen=True)
class Recipe:
    name: str = "current"
    backward: str = "e5m2"
    margin: int = 0
    target: Target = Target()

    @classmethod
    def of(cls, config: Fp8Config, target: Target, *, history: bool) -> Self:
        """Where no history is kept, `delayed` is `current`."""
        if target.gpu and target.capability < 8.9:
            raise InputError(
                f"precision.compute=fp8 needs an NVIDIA GPU from Ada or Hopper on, and {target.kind} has no such "
                "FP8 tensor cores. Use precision.compute=bfloat16."
            )
        blockwise = config.recipe == "blockwise"
        if blockwise and target.gpu and not target.hopper:
            raise InputError(
                f"precision.fp8.recipe=blockwise has a kernel only for Hopper (H100, H200), not for {target.kind}. "
                "Use precision.fp8.recipe=current."
            )
        name = "current" if config.recipe == "delayed" and not history else config.recipe
        return cls(name, config.backward or ("e4m3" if blockwise else "e5m2"), config.margin, target)

    def check_experts(self, backend: str) -> None:
        if backend == "xla" and self.name == "blockwise" and self.target.gpu:
            raise InputError(
                "The experts' xla kernel would widen blockwise FP8: use kernels.moe=pallas, or another recipe."
            )

    def operand(self, x: Array, kind: int, history: Array | None, block: int = BLOCK) -> "Operand":
        dtype = E5M2 if kind == GRADIENT and self.backward == "e5m2" else E4M3
        if self.name == "blockwise":
            square = kind == WEIGHT
            return Operand(by_block(x, dtype, square=square), by_block(x.mT, dtype, square=square, size=block), None)
        own = wanted = exponent(x)
        if history is not None:
            highest = jnp.where(history[kind] > 0, jnp.arange(HISTORY[1]), 0).max()
            wanted = jnp.where(highest > 0, highest, _GUESSES[kind]) + self.margin
        values = cast(x, scale := scale_for(wanted, dtype), dtype)
        return Operand(Scaled(values, scale), Scaled(values.mT, scale), own)


class Operand(NamedTuple):
    """A matrix, cast for either of its dimensions to be contracted. XLA drops the form that is not used."""

    plain: Scaled
    transposed: Scaled
    exponent: Array | None


def counts(history: Array | None, *operands: Operand) -> Array | None:
    """The gradient of a history, from the input, the weight and the output's gradient."""
    if history is None:
        return None
    return jnp.stack([jnp.arange(HISTORY[1]) == x.exponent for x in operands]).astype(history.dtype)
