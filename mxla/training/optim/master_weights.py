"""Float32 numbers in 16 bits."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxla.runtime.blocks import Arrays

_GOLDEN = np.uint32(0x9E3779B9)


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def _upper(bits: Array) -> Array:
    return lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)


def split(masters: Arrays, keys: set[str]) -> tuple[Arrays, Arrays]:
    """Those of these keys become the nearest bfloat16 (a tie goes away from zero), and their lower bits."""
    weights = {key: _upper(_bits(x) + 0x8000) if key in keys else x for key, x in masters.items()}
    return weights, {key: _bits(x).astype(jnp.uint16) for key, x in masters.items() if key in keys}


def joined(weights: Arrays, remainders: Arrays) -> Arrays:
    """The exact inverse of `split`."""

    def join(x: Array, lower: Array) -> Array:
        upper = lax.bitcast_convert_type(x, jnp.uint16) - (lower >> 15)
        return lax.bitcast_convert_type(upper.astype(jnp.uint32) << 16 | lower, jnp.float32)

    return {key: join(x, remainders[key]) if key in remainders else x for key, x in weights.items()}


def round_dithered(x: Array, step: Array) -> Array:
    """To bfloat16, by a threshold that moves evenly with the step.

    Rounded to the nearest, a moment would stand still under a decay such as 0.999.
    """
    return _upper(_bits(x) + (step.astype(jnp.uint32) * _GOLDEN >> 16))
