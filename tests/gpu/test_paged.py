"""Paged attention on a real GPU."""

import functools

import jax
import pytest

from mxla.kernels.hopper import chip_of
from mxla.kernels.paged.backends import attention
from mxla.kernels.target import Target
from tests.kernels.paging import CASES, STEPS, Case, Step, assert_matches, assert_step_matches

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("backend", ["pallas", "xla"])
@pytest.mark.parametrize("case", [*CASES, Case(tuple(range(1, 1400, 35)), heads=32, groups=8)], ids=str)
def test_paged_attention_matches_float64(backend, case):
    attend = functools.partial(attention, backend=backend, target=Target.of(jax.devices()[0]))
    assert_matches(attend, backend, case, "bfloat16", 1e-2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_kernel_for_one_token_matches_float64(dtype):
    for step in [*STEPS, Step(tuple(range(1, 1400, 35)), heads=32, groups=8, rotated=64)]:
        assert_step_matches(step, chip_of(Target.of(jax.devices()[0])), dtype, 1e-2)
