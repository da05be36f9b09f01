"""The recipes that choose the scales of FP8 matmuls' operands: current, delayed and blockwise scaling.

They are those of Transformer Engine. `scaling.py` has the casts themselves. The FP8 dense and expert matmuls cast their
operands with a `Recipe`.
"""

import dataclasses
from typing import Self

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from mxla.config.precision import Fp8Config
from mxla.errors import InputError
from mxla.kernels.fp8 import cast_triton
from mxla.kernels.fp8.scaling import BLOCK, E4M3, E5M2, Operand, by_block, by_tensor, exponent, scale_for
from mxla.kernels.hopper import chip_of
from mxla.kernels.target import Target

INPUT, WEIGHT, GRADIENT = range(3)  # The roles of a matmul's operands.
# The shape of one matmul's amax history under delayed scaling: [role, float32 exponent]. An entry is the number of
# steps for which an amax with that exponent is still remembered, so the last nonzero entry gives the window's maximum.
# New amaxes leave the backward pass disguised as the history's gradient, which counts the tensors that had each
# exponent. Unlike a maximum, such counts add up over microbatches and devices as real gradients do.
HISTORY = (3, 256)
_GUESSES = (132, 127, 121)  # Each role's biased exponent while its history is empty: 2**5, 2**0 and 2**-6.


def update_history(history: Array, counts: Array, steps: int) -> Array:
    """Returns the history one step later. Each exponent in `counts` is remembered for `steps` steps from now.

    `counts` is the history's summed "gradient". Exponent 0, that of an all-zero tensor, is ignored, since it says
    nothing about the next tensor's range.
    """
    return jnp.where((counts > 0) & (jnp.arange(HISTORY[1]) > 0), steps, jnp.maximum(history - 1, 0))


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How a matmul's operands are scaled and cast to FP8."""

    name: str = "current"  # Or "delayed" or "blockwise".
    backward: str = "e5m2"  # The format of output gradients.
    margin: int = 0  # Powers of two that delayed scaling leaves free above its history.
    target: Target = Target()  # The device that the matmul is compiled for.

    @classmethod
    def of(cls, config: Fp8Config, target: Target, *, keeps_amax_history: bool) -> Self:
        """Returns the recipe that the settings ask for, or raises InputError if the target cannot run it.

        `keeps_amax_history` says whether the caller keeps amax histories, as only training does. If not, `delayed`
        becomes `current`.
        """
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
        name = "current" if config.recipe == "delayed" and not keeps_amax_history else config.recipe
        return cls(name, config.backward or ("e4m3" if blockwise else "e5m2"), config.margin, target)

    def check_experts(self, backend: str) -> None:
        """Raises InputError if this `kernels.moe` backend would not use the FP8 tensor cores under this recipe."""
        if backend == "xla" and self.name == "blockwise" and self.target.gpu:
            raise InputError(
                "The experts' xla kernel would widen blockwise FP8: use kernels.moe=pallas, or another recipe."
            )

    def dtype(self, role: int) -> DTypeLike:
        """Returns the FP8 type of an operand whose `role` is INPUT, WEIGHT or GRADIENT."""
        return E5M2 if role == GRADIENT and self.backward == "e5m2" else E4M3

    def operand(
        self, x: Array, role: int, history: Array | None, block: int = BLOCK, *, used_rows: Array | None = None
    ) -> Operand:
        """Casts a matrix whose `role` is INPUT, WEIGHT or GRADIENT. Any rows from `used_rows` on count as zeros.

        The scale follows `history` if there is one, and otherwise the matrix itself. Under the blockwise recipe,
        `block` is the block size of the transposed form. The experts lower it so that no block spans two tiles of rows.
        """
        dtype = self.dtype(role)
        square = role == WEIGHT
        used = x if used_rows is None else jnp.where(jnp.arange(len(x))[:, None] < used_rows, x, 0)
        if self.name == "blockwise":
            scale = None
        elif history is None:
            scale = scale_for(exponent(used), dtype)
        else:
            highest = jnp.where(history[role] > 0, jnp.arange(HISTORY[1]), 0).max()
            scale = scale_for(jnp.where(highest > 0, highest, _GUESSES[role]) + self.margin, dtype)
        if self.target.hopper and block == BLOCK and cast_triton.takes(x):
            return cast_triton.operand(x, scale, used_rows, dtype=dtype, square=square, chip=chip_of(self.target))
        if scale is not None:
            return by_tensor(used, scale, dtype)
        return Operand(by_block(used, dtype, square=square), by_block(used.mT, dtype, square=square, size=block), None)


def counts(history: Array | None, *operands: Operand) -> Array | None:
    """Returns the gradient of a history: the one-hot exponents of the input, the weight and the output's gradient.

    The `operands` must come in that order, which is that of the roles.
    """
    if history is None:
        return None
    return jnp.stack([jnp.arange(HISTORY[1]) == x.exponent for x in operands]).astype(history.dtype)
