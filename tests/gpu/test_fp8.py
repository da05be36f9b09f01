"""The FP8 kernel on a real GPU."""

import jax
import pytest

from mxla.kernels.fp8.backends import matmuls_of
from mxla.kernels.fp8.check import error
from mxla.kernels.target import Target

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]


@pytest.mark.parametrize(("width", "hidden"), [(70, 300), (384, 512), (7168, 4096)])  # The last has many tiles a block.
def test_the_kernel_matches_float32(width, hidden):
    assert error(matmuls_of("pallas", Target.of(jax.devices()[0])), width, hidden) < 0.005
