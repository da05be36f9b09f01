"""The parts of the kernels that serve every NVIDIA GPU from Ampere on: launch, masked loads and stores, products.

The fusions use them, and so do the other operations' kernels beyond Hopper. They are written in Pallas for its
Triton backend. A thread block works on tiles whose sizes are powers of two, and a mask leaves out any part that lies
outside its array. A `Ref` points to a whole array in global memory. A `Chip` has the GPU's number of SMs and its tuned
sizes, or says that the kernel runs in the interpreter, on a CPU.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from mxla.kernels.hopper import Chip, Ref
from mxla.kernels.target import Target

_BLOCKS_PER_SM = 8  # With fewer blocks than this, the longest would run on while most SMs stand idle.

type Index = tuple[Array | int, ...]  # For each dimension of an array: a number, or positions that broadcast together.


def needs_ampere(target: Target) -> str | None:
    """Returns why this device will not do, or None if it is an NVIDIA GPU from Ampere on."""
    return "it needs an NVIDIA GPU from Ampere on" if target.capability < 8 else None


def needs_ampere_or_cpu(target: Target) -> str | None:
    """Like `needs_ampere`, for a kernel that a CPU runs in the interpreter."""
    return needs_ampere(target) if target.gpu else None


def needs_16_bits(dtype: str) -> str | None:
    """Returns why a kernel for the 16-bit tensor cores cannot take this dtype, or None if it can."""
    return "it needs precision.compute=bfloat16 or float16" if dtype == "float32" else None


def launch(
    chip: Chip, body: Callable[..., None], outputs: Any, *, blocks: int, warps: int, stages: int = 1, **options: Any
) -> Callable[..., Any]:
    """Returns a function that runs `body` in each of the `blocks`, on references to its inputs and then its outputs."""
    return pl.pallas_call(
        body,
        outputs,
        grid=(blocks,),
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=stages),
        interpret=chip.interpreted,
        name=body.__name__,
        **options,
    )


def head_splits(heads: int, groups: int, tiles: int, chip: Chip) -> int:
    """Returns into how many equal parts to cut the heads, if a thread block takes one part of one of the `tiles`.

    A part lies within one of the `groups`. It returns the fewest that give the SMs enough blocks, or else `heads`.
    """
    enough = _BLOCKS_PER_SM * chip.multiprocessors / tiles
    return next((splits for splits in range(groups, heads, groups) if heads % splits == 0 and splits >= enough), heads)


def load(ref: Ref, index: Index, mask: Array) -> Array:
    """Returns `ref[index]` as float32, with zeros where the mask is false."""
    return triton.load(ref.at[index], mask=mask, other=0).astype(jnp.float32)


def store(ref: Ref, index: Index, mask: Array, value: Array) -> None:
    """Rounds `value` to the array's dtype, and writes it to `ref[index]` where the mask is true."""
    triton.store(ref.at[index], value.astype(ref.dtype), mask=mask)


def dot(a: Array, b: Array) -> Array:
    """Returns `a @ b` in float32, from the tensor cores."""
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


def dot_transposed(a: Array, b: Array) -> Array:
    """Returns `a @ b.T` in float32, from the tensor cores."""
    return lax.dot_general(a, b, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)


def row_sum(x_RC: Array) -> Array:
    """Returns the sum of each row of a tile, as a column."""
    return x_RC.sum(axis=1)[:, None]
