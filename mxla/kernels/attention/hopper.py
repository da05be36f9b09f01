"""The Hopper attention kernels with their tile sizes, in the form that `flash.attention` takes.

These are flash attention kernels for H100 and H200, written in Pallas, and the `pallas` backend of `kernels.attention`.
A `Chip` is the GPU that they are built for, with its table of tuned tile sizes.

Each kernel keeps one tile of tokens in shared memory (the held tile), and loops over the tiles of the other side of
attention (the streamed tiles). A `Tiling` gives their sizes and pipeline stages. A mask is stored as `Intervals`: for
each token, the positions start <= p < stop that it meets on the other side. `Saved` is what the backward pass reads.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

from jax import Array

from mxla.kernels import hopper
from mxla.kernels.attention.flash import FlashKernels
from mxla.kernels.attention.hopper_forward import forward
from mxla.kernels.attention.hopper_keys import key_gradients
from mxla.kernels.attention.hopper_queries import query_gradients
from mxla.kernels.attention.hopper_tiles import Tiling
from mxla.kernels.attention.hopper_wide import wide_key_gradients
from mxla.kernels.attention.mask import Intervals
from mxla.kernels.attention.tiles import Saved
from mxla.kernels.hopper import Chip


class Tuning(NamedTuple):
    """The tile sizes of each attention kernel, for one size of head."""

    forward: Tiling
    queries: Tiling  # The kernel for dq.
    keys: Tiling  # The kernel for dk and dv.
    fused: Tiling | None  # All three gradients in one kernel, where the registers allow it.


# The defaults, by key and value size. Other heads are padded with zeros to the first entry that is large enough, so
# the entries must be in rising order.
# `stages` and `held_stages` count the streamed and the held tiles in shared memory. `order` says when the matmul for dv
# starts, which trades overlap for registers.
TUNINGS = {
    (64, 64): Tuning(
        forward=Tiling(streamed=128, stages=3, held_stages=2),
        queries=Tiling(streamed=128, stages=3, held_stages=2),
        keys=Tiling(streamed=128, stages=3, held_stages=2),
        fused=Tiling(streamed=128, stages=2, order="rounded"),  # Shared memory has no room for more stages.
    ),
    (128, 128): Tuning(
        forward=Tiling(streamed=128, stages=2, held_stages=2),
        queries=Tiling(streamed=64, stages=3, held_stages=2),
        keys=Tiling(streamed=64, stages=3, order="early"),
        fused=Tiling(streamed=64, stages=2, order="early"),
    ),
    (192, 128): Tuning(
        forward=Tiling(streamed=64, stages=3),
        queries=Tiling(streamed=64, stages=3),
        keys=Tiling(streamed=64, stages=2, order="serial"),
        fused=None,
    ),
    # Shared memory holds only 64 tokens of the backward pass's held operands. dk and dv come from `hopper_wide.py`.
    (256, 256): Tuning(
        forward=Tiling(streamed=64, stages=2),
        queries=Tiling(streamed=64, stages=2, consumers=1),
        keys=Tiling(streamed=64, stages=2, consumers=1),
        fused=None,
    ),
}
WIDE = (256, 256)
# The backward pass of a soft-cap also keeps the squashed scores in registers, so it takes fewer at a time.
_CAPPED_BACKWARD = {"queries": Tiling(streamed=64, stages=3), "keys": Tiling(streamed=64, stages=3, order="serial")}


def padded_sizes(key_size: int, value_size: int) -> tuple[int, int] | None:
    """Returns the smallest key and value sizes with kernels that hold this head, or None if it is too large."""
    return next((sizes for sizes in TUNINGS if sizes[0] >= key_size and sizes[1] >= value_size), None)


def tuning_of(sizes: tuple[int, int], chip: Chip) -> Tuning:
    """Returns the default tile sizes for heads of these sizes, overridden by the chip's tuned table.

    The table names each kernel with its head sizes, as in `attention_forward/128x128`.
    """

    def tuned(kernel: str, default: Tiling) -> Tiling:
        return Tiling(**chip.tuned(f"attention_{kernel}/{sizes[0]}x{sizes[1]}", **dataclasses.asdict(default)))

    defaults = TUNINGS[sizes]
    return Tuning(
        forward=tuned("forward", defaults.forward),
        queries=tuned("query_gradients", defaults.queries),
        keys=tuned("key_gradients", defaults.keys),
        fused=tuned("fused_gradients", defaults.fused) if defaults.fused else None,
    )


def kernels(key_size: int, value_size: int, chip: Chip, *, deterministic: bool = False) -> FlashKernels:
    """Returns the kernels for heads of these sizes."""
    sizes = padded_sizes(key_size, value_size)
    assert sizes is not None, "the caller rules out larger heads"
    tuning = tuning_of(sizes, chip)
    if deterministic:  # The fused kernel sums dq in no fixed order.
        tuning = tuning._replace(fused=None)

    def backward(saved: Saved, keys: Intervals, queries: Intervals, **scoring: Any) -> tuple[Array, ...]:
        """Runs the fused kernel for all three gradients if there is one, or else one for dk and dv and one for dq."""
        own = tuning._replace(fused=None, **_CAPPED_BACKWARD) if scoring.get("softcap") and sizes[0] <= 128 else tuning
        tiling = own.fused or own.keys
        fused = bool(own.fused)
        if sizes == WIDE:
            dq = None
            dk, dv = hopper.call(wide_key_gradients, chip, saved, queries, **scoring, tiling=tiling)
        else:
            dq, dk, dv = hopper.call(key_gradients, chip, saved, queries, **scoring, tiling=tiling, with_queries=fused)
        if dq is None:
            dq = hopper.call(query_gradients, chip, saved, keys, **scoring, tiling=own.queries)
        return dq, dk, dv

    # Every kernel needs whole streamed tiles, and whole pairs of held tiles.
    multiple = math.lcm(*(math.lcm(2 * tiling.held, tiling.streamed) for tiling in tuning if tiling))
    run_forward = functools.partial(hopper.call, forward, chip, tiling=tuning.forward)
    return FlashKernels(*sizes, multiple, run_forward, backward)
