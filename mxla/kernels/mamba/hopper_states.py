"""The Hopper kernel for the only sequential part of Mamba's scan: the state at each chunk's edge.

Run backward in time, it gives the state's gradient.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxla.kernels import hopper
from mxla.kernels.hopper import ROWS, Chip, Ref, Ring, span

CHUNK = 2 * ROWS  # Tokens in a chunk.
CHANNELS = ROWS  # Channels of a head.


@functools.partial(jax.jit, static_argnames=("rows", "reverse", "chip"))
def states(
    v_THP: Array, k_TGN: Array, weights_HT: Array, across_HC: Array, *, rows: int, reverse: bool, chip: Chip
) -> Array:
    """Returns the state before each chunk, as [C, H, P, N].

    A chunk multiplies the state by its `across`, and adds outer(weight * v, k) for each of its tokens. The chunks form
    `rows` equal, independent runs, and a block takes one head of one run. `reverse` goes from the last chunk to the
    first.
    """
    heads, chunks = across_HC.shape
    _, groups, state_size = k_TGN.shape
    dtype = v_THP.dtype
    steps = chunks // rows

    def mamba_states(
        v: Ref, k: Ref, weights: Ref, across: Ref, out: Ref, ring: Ring, scaled: Ref, staging: Ref
    ) -> None:
        row, head = hopper.divide(lax.axis_index("block"), heads)

        def chunk(step: Array) -> Array:
            return row * steps + (steps - 1 - step if reverse else step)

        def load(step: Array) -> None:
            tokens = span(chunk(step), CHUNK)
            group = hopper.quotient(head, heads // groups)
            ring.fill(step, v.at[tokens, head], k.at[tokens, group], weights.at[head, tokens])

        def advance(step: Array, state_PN: Array) -> Array:
            """Writes out the state before this step's chunk, and returns the state after it."""
            decay = across[head, chunk(step)]
            hopper.store(state_PN, staging, out.at[chunk(step), head])  # Its fence also ends the reads of `scaled`.
            v_QP, k_QN, weights_Q = ring.wait(step)
            for half in (span(0, ROWS), span(1, ROWS)):
                v_RP = hopper.load_tile(v_QP.at[half])
                scaled[half] = (v_RP * hopper.by_row(hopper.load_rows(weights_Q.at[half]), v_RP)).astype(dtype)
            plgpu.commit_smem()
            state_PN = hopper.product(chip, scaled.transpose((1, 0)), k_QN, state_PN * decay)
            ring.release(step)
            return state_PN

        def consume(_: Array) -> None:
            lax.fori_loop(0, steps, advance, hopper.zeros(state_size))

        hopper.specialize(1, [ring], lambda: pl.loop(0, steps)(load), consume)

    tiles = ((CHUNK, CHANNELS), dtype), ((CHUNK, state_size), dtype), ((CHUNK,), jnp.float32)
    return hopper.launch(
        chip,
        mamba_states,
        blocks=rows * heads,
        warpgroups=2,
        out_type=jax.ShapeDtypeStruct((chunks, heads, CHANNELS, state_size), dtype),
        scratch_types=(
            Ring.of(*tiles, **chip.tuned("mamba_states", stages=3), consumers=1),
            plgpu.SMEM((CHUNK, CHANNELS), dtype),
            plgpu.SMEM((CHANNELS, state_size), dtype),
        ),
    )(v_THP, k_TGN, weights_HT, across_HC)
