"""Ways to store float32 numbers in 16 bits: master weights as bfloat16 plus a remainder, and moments by dithering.

A bfloat16 is the upper half of a float32. So a master weight needs only its lower half, the remainder, beside the
bfloat16 weight that the model computes with.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mxla.runtime.blocks import Arrays

_GOLDEN_RATIO = np.uint32(0x9E3779B9)  # Its fraction times 2**32. The multiples of that spread evenly.


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def _upper_half(bits: Array) -> Array:
    return lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)


def split_masters(masters: Arrays, keys: set[str]) -> tuple[Arrays, Arrays]:
    """Returns the weights and the remainders. Only the masters of these keys are split, and the others stay whole.

    A weight is the nearest bfloat16 (a tie goes away from zero), and its remainder is the master's lower 16 bits.
    """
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
