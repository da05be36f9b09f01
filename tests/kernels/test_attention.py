"""Every backend against float64 NumPy. For Pallas this is the first gate: interpreted, with race detection."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mxla.kernels import hopper as hopper_parts
from mxla.kernels.attention import ampere, hopper, reference, xla
from mxla.kernels.attention.mask import make_mask
from mxla.kernels.interpreter import interpret
from tests.kernels import planted
from tests.kernels.oracle import ACROSS, CASES, Case, allowed, assert_attends_across, assert_matches, with_kernels

CHECKED = dataclasses.replace(hopper_parts.INTERPRETER, detect_races=True)
BACKENDS = {
    "reference": reference.attention,
    "xla": xla.attention,
    "pallas": with_kernels(hopper, CHECKED),
    "pallas_deterministic": with_kernels(hopper, CHECKED, deterministic=True),
    "ampere": with_kernels(ampere, hopper_parts.INTERPRETER),
}


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
def test_values_lse_and_gradients_match_float64(backend, case):
    assert_matches(BACKENDS[backend], case, jnp.float32, 5e-6)


@pytest.mark.parametrize("backend", ["xla", "pallas", "ampere"])
def test_bfloat16_is_right_to_its_rounding(backend):
    assert_matches(BACKENDS[backend], CASES[1], jnp.bfloat16, 6e-3)


@pytest.mark.parametrize("backend", ["xla", "pallas", "ampere"])
def test_huge_scores_stay_finite_and_right(backend):
    assert_matches(BACKENDS[backend], Case(1, 200, boundaries=(130,)), jnp.float32, 2e-3, spread=30.0)


@pytest.mark.parametrize("sizes", ACROSS, ids=str)
@pytest.mark.parametrize("backend", ["xla", "pallas", "ampere"])
def test_cross_attention_matches_float64(backend, sizes):
    assert_attends_across(BACKENDS[backend], *sizes, jnp.float32, 5e-6)


def test_a_bias_by_distance_acts_and_learns_across_tiles():
    q, k, v, *_ = Case(2, 300, heads=4, groups=2, key_size=8, value_size=6).arrays(jnp.float32, 1.0)
    bias, mask = jax.random.normal(jax.random.key(0), (4, 599)), make_mask(2, 300, causal=False)

    def explicit(q, bias):
        scores = (
            0.3 * jnp.einsum("bqhk,bchk->bhqc", q, k.repeat(2, 2))
            + bias[:, 299 - np.subtract.outer(*[np.arange(300)] * 2)]
        )
        return jnp.einsum("bhqc,bchv->bqhv", jax.nn.softmax(scores), v.repeat(2, 2))

    def gradients(attend):
        return jax.jit(jax.grad(lambda *x: jnp.sin(attend(*x)).sum(), (0, 1)))(q, bias)

    found = gradients(lambda q, bias: xla.attention(q, k, v, mask, 0.3, bias_HN=bias)[0])
    for x, wanted in zip(found, gradients(explicit), strict=True):
        np.testing.assert_allclose(x, wanted, atol=2e-5)


def test_the_race_detector_sees_a_tile_released_too_early():
    tiles = np.ones((2, 64, 64), np.float32)
    with pytest.raises(RuntimeError, match="RACE DETECTED"):
        interpret(functools.partial(planted.squares, chip=CHECKED, early=True), tiles)
    assert (interpret(functools.partial(planted.squares, chip=CHECKED, early=False), tiles) == 64).all()


@given(st.lists(st.integers(0, 2), min_size=12, max_size=12), st.booleans(), st.none() | st.integers(1, 14))
def test_intervals_are_the_mask_and_its_transpose(documents, causal, window):
    documents = np.array([documents])
    mask, place = make_mask(1, 12, causal=causal, window=window, documents_BS=documents), np.arange(12)
    wanted = allowed(documents, causal, window)[0]
    for (start, stop), matrix in ((mask.keys, wanted), (mask.queries, wanted.T)):
        np.testing.assert_array_equal((place >= start.T) & (place < stop.T), matrix)


def test_attention_dropout_drops_weights_and_has_their_gradient():
    case = Case(2, 150, heads=4, groups=2, key_size=8, value_size=150)
    q, k, v, *_ = case.arrays(jnp.float32, 1.0)
    mask, dropout = make_mask(2, 150), xla.Dropout(0.25, jax.random.split(jax.random.key(0), (2, 4)))
    identity = jnp.broadcast_to(jnp.eye(150)[:, None], v.shape)  # Makes the output the weights themselves.
    weights = reference.attention(q, k, identity, mask, 0.3)[0]
    kept = xla.attention(q, k, identity, mask, 0.3, dropout)[0] > 0
    assert kept.sum() / (weights > 0).sum() == pytest.approx(0.75, abs=0.01)
    assert (kept[0, :, 0] != kept[0, :, 1]).any() and (kept[0] != kept[1]).any()

    def explicit(q, k, v):
        dropped = reference.attention(q, k, identity, mask, 0.3)[0] * kept / 0.75
        return jnp.einsum("bqhc,bchv->bqhv", dropped, v.repeat(2, axis=2))

    def gradients(attend):
        return jax.grad(lambda *x: jnp.sin(attend(*x)).sum(), (0, 1, 2))(q, k, v)

    for found, wanted in zip(
        gradients(lambda *x: xla.attention(*x, mask, 0.3, dropout)[0]), gradients(explicit), strict=True
    ):
        np.testing.assert_allclose(found, wanted, atol=5e-5)


def test_the_xla_path_holds_no_score_matrix():
    q = jax.ShapeDtypeStruct((1, 16384, 1, 16), jnp.float32)
    gradient = jax.jit(jax.grad(lambda *x: xla.attention(*x, make_mask(1, 16384), 1.0)[0].sum(), (0, 1, 2)))
    assert gradient.lower(q, q, q).compile().memory_analysis().temp_size_in_bytes < 4 * 16384**2 / 20
