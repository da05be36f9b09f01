"""The factor that keeps float16's gradients in range. It moves as Megatron's does."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from mxla.config.precision import LossScaleConfig
from mxla.runtime.blocks import Arrays


def initial(config: LossScaleConfig) -> dict[str, np.ndarray]:
    return {"scale": np.array(config.initial, np.float32), **{x: np.zeros((), np.int32) for x in ("calm", "overflows")}}


def may_fall(config: LossScaleConfig, state: Arrays) -> Array:
    return (state["scale"] > config.min) & config.dynamic


def update_loss_scale(config: LossScaleConfig, state: Arrays, *, overflow: Array, taken: Array) -> Arrays:
    """`calm` counts the steps taken since an overflow or a doubling, and `overflows` those since a doubling."""
    calm, overflows = jnp.where(overflow, 0, state["calm"] + taken), state["overflows"] + overflow
    grows = taken & (calm >= config.window) & config.dynamic
    halved = jnp.maximum(state["scale"] / 2, config.min)
    scale = jnp.where(overflow & (overflows >= config.hysteresis), halved, state["scale"] * (1 + grows))
    return {"scale": scale, "calm": jnp.where(grows, 0, calm), "overflows": jnp.where(grows, 0, overflows)}
