"""Dynamic loss scaling, which keeps float16's gradients in range. The scale moves as Megatron's does.

Its state has three entries, whose names are also those in a checkpoint: `scale`; `calm`, the good steps since an
overflow or a doubling; and `overflows`, those since a doubling.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from mxla.config.precision import LossScaleConfig
from mxla.runtime.blocks import Arrays


def initial(config: LossScaleConfig) -> dict[str, np.ndarray]:
    """Returns the state at a run's start."""
    return {
        "scale": np.array(config.initial, np.float32),
        "calm": np.zeros((), np.int32),
        "overflows": np.zeros((), np.int32),
    }


def may_fall(config: LossScaleConfig, state: Arrays) -> Array:
    """Whether a lower scale is still allowed. If not, a gradient that is not finite counts as a bad step."""
    return (state["scale"] > config.min) & config.dynamic


def update_loss_scale(config: LossScaleConfig, state: Arrays, *, overflow: Array, taken: Array) -> Arrays:
    """Returns the state after a step that overflowed, was `taken`, or was skipped for another reason.

    The scale doubles after `window` good steps in a row, and halves on an overflow once there were `hysteresis`.
    """
    good_steps = jnp.where(overflow, 0, state["calm"] + taken)
    overflows = state["overflows"] + overflow
    grows = taken & (good_steps >= config.window) & config.dynamic
    halved = jnp.maximum(state["scale"] / 2, config.min)
    shrinks = overflow & (overflows >= config.hysteresis)
    growth = 1 + grows  # 2 or 1. The flag is traced, so this cannot be an `if`.
    scale = jnp.where(shrinks, halved, state["scale"] * growth)
    return {"scale": scale, "calm": jnp.where(grows, 0, good_steps), "overflows": jnp.where(grows, 0, overflows)}
