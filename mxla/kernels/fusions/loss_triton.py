"""Cross-entropy as one kernel, which overwrites the logits with their gradient.

A thread block takes one token. It reads the token's logits in tiles for their log-sum-exp, as an online softmax does.
It then reads them again from the last tile to the first, while they should still be in L2, and writes
`weight * (softmax - one_hot(label))` over them. So the logits come from memory once, and go back once.

A tile is a few *vectors*, and each *lane* of a vector keeps a maximum and a sum of its own. So the threads meet only
once, between the two passes.

The kernel is written in Pallas for its Triton backend. Array names end in their dimensions: T tokens, W the padded
vocabulary, and C a vector's lanes. A `Ref` points to global memory, and a `Chip` has the GPU's tuned sizes.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from mxla.kernels.ampere import launch, load
from mxla.kernels.attention.tiles import LOG2_E
from mxla.kernels.hopper import Chip, Ref

_COLUMNS_PER_WARP = 256  # Of a vector. That is one load of 16 bytes for each thread.
_LONG_ROW = 2**16
_LOWEST = -1e30  # The first running maximum. Finite, so that a lane of padding gives exp(-inf) and not NaN.
_LAST_USE = "evict_first"  # Lets L2 drop these lines before the logits that are still to be read again.


def _exp(x: Array) -> Array:
    return jnp.exp2(x * LOG2_E)  # In base 2, it is one instruction.


@functools.partial(jax.jit, static_argnames=("vocab_size", "softcap", "z_loss", "chip"))
def cross_entropy(
    logits_TW: Array,
    labels_T: Array,
    label_logit_T: Array,
    weights_T: Array,
    *,
    vocab_size: int,
    softcap: float | None = None,
    z_loss: float = 0.0,
    chip: Chip,
) -> tuple[Array, Array]:
    """Returns each token's unweighted float32 loss, and the gradient of the weighted sum by the logits.

    The columns from `vocab_size` on are padding, and get a gradient of zero. `label_logit_T` is each label's logit.
    With a `softcap`, the loss is that of softcap * tanh(logit / softcap). The gradient includes that of `z_loss`
    times the square of the log-sum-exp, and the returned loss does not.
    """
    tokens, width = logits_TW.shape
    tuned = chip.tuned("loss_cross_entropy", warps=16, vectors=3 if softcap else 4)  # A tanh needs registers too.
    # Longer rows get larger blocks, so that fewer tokens are in flight and their logits stay in L2.
    warps = tuned["warps"] * (2 if width > _LONG_ROW else 1)
    warps = min(warps, pl.cdiv(pl.next_power_of_2(width), _COLUMNS_PER_WARP))
    columns = warps * _COLUMNS_PER_WARP
    tile_columns = tuned["vectors"] * columns
    whole_tiles = vocab_size // tile_columns
    last_starts = range(whole_tiles * tile_columns, width, columns)  # Of the vectors after the whole tiles.

    def capped(logit: Array) -> Array:
        return softcap * jnp.tanh(logit * (1 / softcap)) if softcap else logit

    def loss_cross_entropy(logits: Ref, labels: Ref, label_logits: Ref, weights: Ref, losses: Ref, out: Ref) -> None:
        token = pl.program_id(0)

        lane_C = jnp.arange(columns)

        def starts_of(tile: Array) -> list[Array]:
            return [tile * tile_columns + offset for offset in range(0, tile_columns, columns)]

        def load_logits(start: Array | int, policy: str | None = None) -> Array:
            """Returns the vector from this column on, with -inf for the padding. A whole tile's have none."""
            if not isinstance(start, int) or start + columns <= vocab_size:
                return capped(triton.load(logits.at[token, start + lane_C], eviction_policy=policy).astype(jnp.float32))
            # The load's mask ends at an aligned column, unlike the vocabulary, so that loads stay 16 bytes wide.
            logit_C = capped(load(logits, (token, start + lane_C), start + lane_C < width))
            return jnp.where(start + lane_C < vocab_size, logit_C, -jnp.inf)

        def add(starts: Sequence[Array | int], carry: tuple[Array, Array]) -> tuple[Array, Array]:
            """Updates each lane's largest logit so far, and its sum of exp(logit - largest)."""
            old_max_C, total_C = carry
            vectors = [load_logits(start) for start in starts]
            max_C = functools.reduce(jnp.maximum, vectors, old_max_C)
            return max_C, sum((_exp(x_C - max_C) for x_C in vectors), total_C * _exp(old_max_C - max_C))

        carry = jnp.full(columns, _LOWEST, jnp.float32), jnp.zeros(columns, jnp.float32)
        carry = lax.fori_loop(0, whole_tiles, lambda tile, carry: add(starts_of(tile), carry), carry)
        max_C, total_C = add(last_starts, carry)
        largest = max_C.max()
        total = (total_C * _exp(max_C - largest)).sum()
        losses[token] = (largest - capped(label_logits[token])) + jnp.log(total)
        label = labels[token]
        weight = weights[token]
        factor = weight / total
        if z_loss:
            factor *= 1 + 2 * z_loss * (largest + jnp.log(total))

        def write_gradients(starts: Sequence[Array | int]) -> None:
            vectors = [load_logits(start, _LAST_USE) for start in starts]  # All loads go out before the first store.
            for start, logit_C in zip(starts, vectors, strict=True):
                gradient_C = _exp(logit_C - largest) * factor
                gradient_C = jnp.where(lane_C == label - start, gradient_C - weight, gradient_C)
                if softcap:  # The maximum keeps the padding's -inf from making a NaN.
                    gradient_C *= jnp.maximum(1 - jnp.square(logit_C * (1 / softcap)), 0.0)
                mask_C = start + lane_C < width if isinstance(start, int) else None
                target = out.at[token, start + lane_C]
                triton.store(target, gradient_C.astype(out.dtype), mask=mask_C, eviction_policy=_LAST_USE)

        write_gradients(last_starts)
        pl.loop(0, whole_tiles)(lambda step: write_gradients(starts_of(whole_tiles - 1 - step)))

    outputs = jax.ShapeDtypeStruct((tokens,), jnp.float32), jax.ShapeDtypeStruct(logits_TW.shape, logits_TW.dtype)
    kernel = launch(chip, loss_cross_entropy, outputs, blocks=tokens, warps=warps, input_output_aliases={0: 1})
    return kernel(logits_TW, labels_T, label_logit_T, weights_T)
