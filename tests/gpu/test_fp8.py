"""The FP8 kernel on a real GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mxla.kernels.fp8 import cast_triton
from mxla.kernels.fp8.backends import matmuls_of
from mxla.kernels.fp8.check import cast_error, error
from mxla.kernels.fp8.scaling import E4M3
from mxla.kernels.hopper import chip_of
from mxla.kernels.target import Target

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]


@pytest.mark.parametrize(("width", "hidden"), [(70, 300), (384, 512), (7168, 4096)])  # The last has many tiles a block.
def test_the_kernel_matches_float32(width, hidden):
    assert error(matmuls_of("pallas", Target.of(jax.devices()[0])), width, hidden) < 0.005


def test_the_cast_kernel_gives_the_bits_of_plain_jax():
    assert cast_error(chip_of(Target.of(jax.devices()[0])), 4096, 1408) == 0


def test_the_cast_kernel_hides_no_fault():
    x = jnp.ones((128, 128), jnp.bfloat16).at[0, :3].set(jnp.array([jnp.inf, jnp.nan, 1e30], jnp.bfloat16))
    chip = chip_of(Target.of(jax.devices()[0]))
    plain, transposed, exponent = cast_triton.operand(x, jnp.float32(1), None, dtype=E4M3, square=False, chip=chip)
    for values in (plain.values[0, :4], transposed.values[:4, 0]):
        np.testing.assert_array_equal(np.asarray(values).astype(float), [np.nan, np.nan, 448, 1])
    assert exponent == 255
