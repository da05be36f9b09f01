"""The Hopper kernel for the only sequential part of Mamba-2's scan: the state at each chunk's edge.

For each head, starting from a state of zeros:

    states[c + 1] = across[c] * states[c] + the sum over the tokens j of chunk c of weights[j] * outer(v[j], k[j])

`across` is the decay over a whole chunk. Forward in time, v is Mamba's x, k is its b, and `weights` is the decay from a
token to its chunk's end. Run backward in time, with v = dy, k = c and the decay from the chunk's start to a token, the
same recurrence gives the states' gradients.

A thread block takes one head of one sequence. Its producer warpgroup loads the chunks by TMA, and its one consumer
warpgroup keeps the state in float32 registers.

Array names end in their dimensions: T tokens of the flattened batch, C chunks, Q a chunk's tokens, R half of those
(ROWS = 64), H heads, G groups of heads that share k, P a head's channels, and N the state's size.

Shared parts, from kernels/hopper.py:
    Ring: a TMA pipeline of shared-memory stages, like CUTLASS's PipelineTmaAsync. The producer calls `fill`, and each
        consumer `wait` and then `release`. Their first argument counts the earlier fills, and so selects the stage.
    product(chip, a, b, start): start + a @ b, as a wgmma that is waited for.
    store(value, staging, target): an asynchronous TMA store, through the shared-memory buffer `staging`.
    load_tile, load_rows: load a consumer's tile, or one value for each of its rows, into registers.
    by_row: broadcasts a vector that has one value for each row over a tile.
    specialize: runs its first function in the producer warpgroup, and its second in each consumer warpgroup.
    Ref: a pointer to global or shared memory. Chip: the GPU's SM count and tuned sizes, or the CPU interpreter.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mxla.kernels import hopper
from mxla.kernels.hopper import ROWS, Chip, Ref, Ring, tile_slice
from mxla.kernels.mamba.fused import CHANNELS, CHUNK


@functools.partial(jax.jit, static_argnames=("rows", "reverse", "chip"))
def states(
    v_THP: Array, k_TGN: Array, weights_HT: Array, across_HC: Array, *, rows: int, reverse: bool, chip: Chip
) -> Array:
    """Returns the state before each chunk, as [C, H, P, N].

    A chunk multiplies the state by its `across`, and adds outer(weight * v, k) for each of its tokens. The chunks form
    `rows` independent sequences of equal length. `reverse` goes from a sequence's last chunk to its first.

    T must be a multiple of `CHUNK`, and P must be `CHANNELS`. The caller, `mamba/fused.py`, pads and cuts to get
    that. It passes the batch size as `rows` if each sample is whole chunks, and else 1.
    """
    heads, chunks = across_HC.shape
    _, groups, state_size = k_TGN.shape
    dtype = v_THP.dtype
    steps = chunks // rows  # The chunks of one sequence.

    def mamba_states(
        v: Ref, k: Ref, weights: Ref, across: Ref, out: Ref, ring: Ring, weighted_v: Ref, staging: Ref
    ) -> None:
        sequence, head = hopper.divide(lax.axis_index("block"), heads)

        def chunk(step: Array) -> Array:
            """Returns the number of the chunk that this block takes at this step."""
            return sequence * steps + (steps - 1 - step if reverse else step)

        def load(step: Array) -> None:
            tokens = tile_slice(chunk(step), CHUNK)
            group = hopper.quotient(head, heads // groups)
            ring.fill(step, v.at[tokens, head], k.at[tokens, group], weights.at[head, tokens])

        def advance(step: Array, state_PN: Array) -> Array:
            """Writes out the state before this step's chunk, and returns the state after it."""
            decay = across[head, chunk(step)]
            # The store's fence also ends the previous step's reads of `weighted_v`.
            hopper.store(state_PN, staging, out.at[chunk(step), head])
            v_QP, k_QN, weights_Q = ring.wait(step)
            for half in (tile_slice(0, ROWS), tile_slice(1, ROWS)):
                v_RP = hopper.load_tile(v_QP.at[half])
                weighted_v[half] = (v_RP * hopper.by_row(hopper.load_rows(weights_Q.at[half]), v_RP)).astype(dtype)
            plgpu.commit_smem()  # Makes the writes to `weighted_v` visible to the wgmma.
            state_PN = hopper.product(chip, weighted_v.transpose((1, 0)), k_QN, start=state_PN * decay)
            ring.release(step)
            return state_PN

        def consume(_: Array) -> None:
            lax.fori_loop(0, steps, advance, hopper.zeros(columns=state_size))

        hopper.specialize(consumers=1, rings=[ring], produce=lambda: pl.loop(0, steps)(load), consume=consume)

    tiles = ((CHUNK, CHANNELS), dtype), ((CHUNK, state_size), dtype), ((CHUNK,), jnp.float32)  # v, k, weights.
    return hopper.launch(
        chip,
        mamba_states,
        blocks=rows * heads,
        warpgroups=2,  # The consumer and the producer.
        out_type=jax.ShapeDtypeStruct((chunks, heads, CHANNELS, state_size), dtype),
        scratch_types=(
            Ring.of(*tiles, **chip.tuned("mamba_states", stages=3), consumers=1),
            plgpu.SMEM((CHUNK, CHANNELS), dtype),  # weighted_v.
            plgpu.SMEM((CHANNELS, state_size), dtype),  # staging.
        ),
    )(v_THP, k_TGN, weights_HT, across_HC)
