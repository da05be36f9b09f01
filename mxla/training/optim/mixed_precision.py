"""What the optimizer needs for training in 16 bits: split master weights, rounded moments and loss scaling.

A bfloat16 is the upper half of a float32. So a master weight needs only its lower half, the remainder, beside the
bfloat16 weight that the model computes with, like `store_param_remainders` in Transformer Engine's FusedAdam. Adam's
moments, if stored in bfloat16, are rounded by dithering.

Dynamic loss scaling keeps float16's gradients in range. The scale moves as in Megatron's `DynamicGradScaler`.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxla.config.precision import LossScaleConfig
from mxla.runtime.blocks import Arrays

_GOLDEN_RATIO = np.uint32(0x9E3779B9)  # 0.618... x 2**32, whose multiples spread evenly modulo 2**32.


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def _upper_half(bits: Array) -> Array:
    return lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)


def split_masters(masters: Arrays, keys: set[str]) -> tuple[Arrays, Arrays]:
    """Splits the float32 masters named in `keys` into bfloat16 weights and remainders. The others stay whole.

    A weight is the nearest bfloat16 (a tie goes away from zero), and its remainder is the master's lower 16 bits.
    """
    # Adding half of the lower half's range, 0x8000, turns the truncation into rounding.
    weights = {key: _upper_half(_bits(master) + 0x8000) if key in keys else master for key, master in masters.items()}
    remainders = {key: _bits(master).astype(jnp.uint16) for key, master in masters.items() if key in keys}
    return weights, remainders


def join_masters(weights: Arrays, remainders: Arrays) -> Arrays:
    """Restores the float32 master weights, as the exact inverse of `split_masters`."""

    def join(weight: Array, remainder: Array) -> Array:
        # The remainder's top bit tells whether the weight was rounded up.
        upper = lax.bitcast_convert_type(weight, jnp.uint16) - (remainder >> 15)
        return lax.bitcast_convert_type(upper.astype(jnp.uint32) << 16 | remainder, jnp.float32)

    return {key: join(weight, remainders[key]) if key in remainders else weight for key, weight in weights.items()}


def round_dithered(x: Array, step: Array) -> Array:
    """Rounds float32 to bfloat16 by a threshold that moves evenly with the step, like stochastic rounding.

    Rounded to the nearest, a moment would stand still under a decay such as 0.999.
    """
    return _upper_half(_bits(x) + (step.astype(jnp.uint32) * _GOLDEN_RATIO >> 16))


def initial_loss_scale(config: LossScaleConfig) -> dict[str, np.ndarray]:
    """Returns the loss scale's state at a run's start. Its three names are also those in a checkpoint.

    `scale` multiplies the loss. `calm` counts the good steps since an overflow or a doubling, and `overflows` counts
    the overflows since a doubling.
    """
    return {
        "scale": np.array(config.initial, np.float32),
        "calm": np.zeros((), np.int32),
        "overflows": np.zeros((), np.int32),
    }


def loss_scale_may_fall(config: LossScaleConfig, state: Arrays) -> Array:
    """Whether a lower scale is still allowed. If not, a gradient that is not finite is divergence, not overflow."""
    return (state["scale"] > config.min) & config.dynamic


def update_loss_scale(config: LossScaleConfig, state: Arrays, *, overflow: Array, taken: Array) -> Arrays:
    """Returns the loss scale's state after a step. `taken` says that the step updated the weights.

    A step with neither `overflow` nor `taken` was skipped for another reason, and changes nothing. The scale doubles
    after `window` good steps in a row. It halves on each overflow from the `hysteresis`-th since the last doubling.

    The caller must set `overflow` only if `loss_scale_may_fall`, since nothing here keeps a static scale from halving.
    """
    good_steps = jnp.where(overflow, 0, state["calm"] + taken)
    overflows = state["overflows"] + overflow
    grows = taken & (good_steps >= config.window) & config.dynamic
    halved = jnp.maximum(state["scale"] / 2, config.min)
    shrinks = overflow & (overflows >= config.hysteresis)
    growth = 1 + grows  # 2 or 1. The flag is traced, so this cannot be an `if`.
    scale = jnp.where(shrinks, halved, state["scale"] * growth)
    return {"scale": scale, "calm": jnp.where(grows, 0, good_steps), "overflows": jnp.where(grows, 0, overflows)}
