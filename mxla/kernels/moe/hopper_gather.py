"""The Hopper kernel that permutes tokens into experts' rows, and sums the rows back into tokens.

These are Megatron's `permute` and `unpermute`, written in Pallas (Mosaic GPU) and called by the token dispatchers. Both
are gathers, and each is the other's gradient, so nothing is scattered.

    out[m] = the sum over k of x[index[m, k]], leaving out negative indices

To permute, `index` has one column: each row's token. To combine, it has a column for each of a token's top-k rows.
A thread block is one warpgroup. It loops over output rows with the grid's stride, and uses no shared memory.

Array names end in their dimensions: N input rows, M output rows, K terms of a sum, D the model's width, and C the
columns that a block moves at once. A `Ref` points to global memory, and `Chip` gives the GPU's number of SMs.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from mxla.kernels import hopper
from mxla.kernels.hopper import Chip, Ref

_BLOCKS_PER_SM = 12
_MOST_COLUMNS = 2048  # The most that a block moves at once: 16 for each CUDA thread.


@functools.partial(jax.jit, static_argnames="chip")
def gather_sum(x_ND: Array, index_MK: Array, *, chip: Chip) -> Array:
    """Returns [M, D], whose row m is the sum of the rows `x[index[m]]`. A negative index is left out.

    The sum is taken in float32, and stored in the dtype of `x`. D must be a multiple of 128, a warpgroup's threads.
    The caller in `moe/backends.py` pads it.
    """
    rows, terms = index_MK.shape
    width = x_ND.shape[1]
    # `chip.interpreted` means that the kernel runs on a CPU, in Pallas's interpreter.
    blocks = min(rows, chip.multiprocessors * (1 if chip.interpreted else _BLOCKS_PER_SM))
    # A multiple of 1,024 gives each thread loads of 16 bytes.
    chunk_size = next(n for n in (_MOST_COLUMNS, 1024, 512, 256, 128) if width % n == 0)

    def moe_gather_sum(x: Ref, index: Ref, out: Ref) -> None:
        @pl.loop(lax.axis_index("block"), rows, step=blocks)
        def _(row: Array) -> None:
            sources = [index[row, term] for term in range(terms)]

            @pl.loop(0, width // chunk_size, unroll=terms == 1)
            def _(chunk: Array) -> None:
                columns = pl.ds(chunk * chunk_size, chunk_size)
                # A negative index loads row 0, which is then replaced by zeros.
                loads = [x[jnp.maximum(source, 0), columns].astype(jnp.float32) for source in sources]
                summands = [
                    jnp.where(jnp.full(chunk_size, source) < 0, 0.0, x_C)
                    for source, x_C in zip(sources, loads, strict=True)
                ]
                out[row, columns] = sum(summands[1:], summands[0]).astype(out.dtype)

    out_type = jax.ShapeDtypeStruct((rows, width), x_ND.dtype)
    return hopper.launch(chip, moe_gather_sum, blocks=blocks, warpgroups=1, out_type=out_type)(x_ND, index_MK)
