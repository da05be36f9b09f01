"""Attention's kernels for Ampere, Ada and Blackwell on a real GPU. They run on Hopper too."""

import jax
import jax.numpy as jnp
import pytest

from mxla.kernels.attention import ampere
from mxla.kernels.hopper import chip_of
from mxla.kernels.target import Target
from tests.kernels.oracle import ACROSS, CASES, Case, assert_attends_across, assert_matches, with_kernels

pytestmark = pytest.mark.gpu


def attend():
    return with_kernels(ampere, chip_of(Target.of(jax.devices()[0])))


@pytest.mark.parametrize("case", [*CASES[1:5], Case(1, 300, heads=2, key_size=256, value_size=256)], ids=str)
def test_the_kernels_match_float64(case):
    assert_matches(attend(), case, jnp.bfloat16, 6e-3)


def test_cross_attention_in_float16_matches_float64():
    assert_attends_across(attend(), *ACROSS[0], jnp.float16, 1e-3)
