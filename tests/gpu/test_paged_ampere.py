"""Paged attention's kernel for Ampere, Ada and Blackwell on a real GPU. It runs on Hopper too."""

import functools

import jax
import pytest

from mxla.kernels.hopper import chip_of
from mxla.kernels.paged import ampere
from mxla.kernels.target import Target
from tests.kernels.paging import CASES, assert_matches

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_kernel_matches_float64(case):
    attend = functools.partial(ampere.attention, chip=chip_of(Target.of(jax.devices()[0])))
    assert_matches(attend, "pallas", case, "bfloat16", 1e-2)
