"""The scan's only sequential part: the state at each chunk's edge. Run backwards, it gives the state's gradient."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxla.kernels import hopper
from mxla.kernels.hopper import ROWS, Chip, Ref, Ring, span

CHUNK, CHANNELS = 2 * ROWS, ROWS


@functools.partial(jax.jit, static_argnames=("rows", "reverse", "chip"))
def states(
    v_THP: Array, k_TGN: Array, weights_HT: Array, across_HC: Array, *, rows: int, reverse: bool, chip: Chip
) -> Array:
    """[C, H, P, N]: the state before each chunk. A block takes one head of one of the `rows` equal runs of chunks."""
    (heads, chunks), (_, groups, size), dtype = across_HC.shape, k_TGN.shape, v_THP.dtype
    steps = chunks // rows

    def mamba_states(
        v: Ref, k: Ref, weights: Ref, across: Ref, out: Ref, ring: Ring, scaled: Ref, staging: Ref
    ) -> None:
        row, head = hopper.divide(lax.axis_index("block"), heads)

        def chunk(step: Array) -> Array:
            return row * steps + (steps - 1 - step if reverse else step)

        def load(step: Array) -> None:
            tokens, group = span(chunk(step), CHUNK), hopper.quotient(head, heads // groups)
            ring.fill(step, v.at[tokens, head], k.at[tokens, group], weights.at[head, tokens])

        def advance(step: Array, state_PN: Array) -> Array:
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
            lax.fori_loop(0, steps, advance, hopper.zeros(size))

        hopper.specialize(1, [ring], lambda: pl.loop(0, steps)(load), consume)

    tiles = ((CHUNK, CHANNELS), dtype), ((CHUNK, size), dtype), ((CHUNK,), jnp.float32)
    return hopper.launch(
        chip,
        mamba_states,
        blocks=rows * heads,
        warpgroups=2,
        out_type=jax.ShapeDtypeStruct((chunks, heads, CHANNELS, size), dtype),
        scratch_types=(
            Ring.of(*tiles, **chip.tuned("mamba_states", stages=3), consumers=1),
            plgpu.SMEM((CHUNK, CHANNELS), dtype),
            plgpu.SMEM((CHANNELS, size), dtype),
        ),
    )(v_THP, k_TGN, weights_HT, across_HC)
