"""What the fusions' kernels share: their launch, masked loads and stores, and sums across a row.

They are written in Pallas for its Triton backend. They wait for memory and use no tensor cores, so one source serves
every NVIDIA GPU from Ampere on. A thread block works on tiles whose sizes are powers of two, and a mask leaves out the
part of a tile that lies outside its array. A `Ref` points to a whole array in global memory. A `Chip` has the GPU's
number of SMs and its tuned sizes, or says that the kernel runs in the interpreter, on a CPU.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from mxla.kernels.hopper import Chip, Ref
from mxla.kernels.target import Target

type Index = tuple[Array | int, ...]  # For each dimension of an array: a number, or positions that broadcast together.


def needs_ampere(target: Target) -> str | None:
    """Returns why these kernels do not run on this device, or None if they do. A CPU interprets them."""
    return "it needs an NVIDIA GPU from Ampere on" if target.gpu and target.capability < 8 else None


def launch(
    chip: Chip, body: Callable[..., None], outputs: Any, *, blocks: int, warps: int, **options: Any
) -> Callable[..., Any]:
    """Returns a function that runs `body` in each of the `blocks`, on references to its inputs and then its outputs."""
    return pl.pallas_call(
        body,
        outputs,
        grid=(blocks,),
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=1),
        interpret=chip.interpreted,
        name=body.__name__,
        **options,
    )


def load(ref: Ref, index: Index, mask: Array) -> Array:
    """Returns `ref[index]` as float32, with zeros where the mask is false."""
    return triton.load(ref.at[index], mask=mask, other=0).astype(jnp.float32)


def store(ref: Ref, index: Index, mask: Array, value: Array) -> None:
    """Rounds `value` to the array's dtype, and writes it to `ref[index]` where the mask is true."""
    triton.store(ref.at[index], value.astype(ref.dtype), mask=mask)


def row_sum(x_RC: Array) -> Array:
    """Returns the sum of each row of a tile, as a column."""
    return x_RC.sum(axis=1)[:, None]
