"""The fused attention kernels on a real GPU."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mxla.kernels.attention import choice, cudnn, hopper, xla
from mxla.kernels.attention.backends import AttentionShape, attention
from mxla.kernels.hopper import chip_of
from mxla.kernels.target import Target
from tests.kernels.oracle import ACROSS, CASES, Case, assert_attends_across, assert_matches, with_kernels

pytestmark = pytest.mark.gpu

# These give each block several tiles, so that buffers are reused across them.
MANY_TILES = [
    Case(40, 300, heads=8, groups=4, boundaries=(7, 128, 250)),
    Case(9, 640, heads=16, groups=8, key_size=128, value_size=128, boundaries=(500,)),
]


@pytest.fixture(scope="module")
def target():
    return Target.of(jax.devices()[0])


@pytest.mark.hopper
@pytest.mark.parametrize("case", CASES + MANY_TILES, ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
def test_pallas_matches_float64(case, deterministic, target):
    attend = with_kernels(hopper, chip_of(target), deterministic=deterministic)
    assert_matches(attend, case, jnp.bfloat16, 6e-3)


@pytest.mark.hopper
@pytest.mark.parametrize("sizes", ACROSS, ids=str)
def test_pallas_cross_attention_matches_float64(sizes, target):
    assert_attends_across(with_kernels(hopper, chip_of(target)), *sizes, jnp.bfloat16, 6e-3)


def test_xla_matches_float64():
    assert_matches(xla.attention, CASES[1], jnp.bfloat16, 6e-3)


@pytest.mark.parametrize(
    ("backend", "changes"),
    [
        ("cudnn", {"window": 3}),
        ("cudnn", {"causal": False}),
        ("cudnn", {"packed": True, "length": 1087, "window": 300}),
        ("cudnn", {"packed": True, "causal": False, "key_size": 20, "value_size": 12}),
        ("cudnn", {"packed": True, "dtype": "float16"}),
        ("cudnn", {"packed": True, "key_size": 192}),
        ("cudnn_packed", {"packed": True, "length": 3001}),
        ("cudnn_packed", {"packed": True, "window": 300}),
    ],
    ids=str,
)
def test_cudnn_matches_the_reference(backend, changes, target):
    problem = dataclasses.replace(AttentionShape(2, 1024, 8, 2, 128, 128, "bfloat16"), **changes)
    if why := choice.ATTENTION.unsupported_reason(backend, problem, target):
        pytest.skip(why)
    assert choice.error(functools.partial(attention, backend=backend, target=target), problem) < 8e-3


def test_cudnn_matches_the_reference_with_its_mask_in_pieces(target, monkeypatch):
    monkeypatch.setattr(cudnn, "MOST_MASK_ENTRIES", 2**20)
    attend = functools.partial(attention, backend="cudnn", target=target)
    assert choice.error(attend, AttentionShape(1, 1500, 8, 2, 128, 128, "bfloat16", packed=True)) < 8e-3


@pytest.mark.parametrize("sizes", ACROSS, ids=str)
def test_cudnn_cross_attention_matches_float64(sizes):
    assert_attends_across(lambda *operands: [cudnn.attention(*operands)], *sizes, jnp.bfloat16, 6e-3)


@pytest.mark.hopper
@pytest.mark.parametrize("size", [64, 128])
def test_deterministic_kernels_repeat_bit_for_bit(size):
    attend = functools.partial(attention, backend="pallas", target=Target.of(jax.devices()[0], deterministic=True))
    run = jax.jit(functools.partial(choice.with_gradients, attend))
    arguments = choice.sample(AttentionShape(2, 4096, 16, 4, size, size, "bfloat16", packed=True))
    first = run(*arguments)
    for _ in range(20):
        assert all(np.all(a == b) for a, b in zip(run(*arguments), first, strict=True))
