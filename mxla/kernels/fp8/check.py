"""Holds the FP8 kernel against the same products in float32."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from mxla.kernels.choice import launched, worst_error
from mxla.kernels.fp8 import hopper, xla
from mxla.kernels.fp8.scaling import BLOCK, E4M3, E5M2, by_block
from mxla.kernels.hopper import Chip


def error(chip: Chip, width: int = 384, hidden: int = 512) -> float:
    return float(launched(jax.jit(functools.partial(_error, chip, width, hidden))))


def _error(chip: Chip, width: int, hidden: int) -> Array:
    """For experts of two tiles, none and one, and an unused tile. No two neighbouring blocks share a scale."""
    keys, edges_E1 = iter(jax.random.split(jax.random.key(0), 3)), jnp.array([0, 2, 2, 3], jnp.int32)

    def uneven(*shape: int) -> Array:
        rows, columns = jnp.arange(shape[-2])[:, None], jnp.arange(shape[-1])
        powers = rows % 3 + columns % 5 + rows // BLOCK + columns // BLOCK % 2
        return jax.random.normal(next(keys), shape) * 2.0**powers

    x_RD, w_EFD, dy_RF = uneven(4 * BLOCK, width), uneven(3, hidden, width), uneven(4 * BLOCK, hidden)
    rows = by_block(x_RD, E4M3), by_block(w_EFD, E4M3, square=True), edges_E1
    experts = by_block(x_RD.T, E4M3), by_block(dy_RF.T, E5M2), edges_E1
    found = hopper.by_rows(*rows, jnp.bfloat16, chip=chip), hopper.by_experts(*experts, jnp.bfloat16, chip=chip)
    wanted = xla.by_rows(*rows, jnp.float32, tile=BLOCK), xla.by_experts(*experts, jnp.float32, tile=BLOCK)
    return worst_error(*((y_RF[: 3 * BLOCK], dw_EDF) for y_RF, dw_EDF in (found, wanted)))
