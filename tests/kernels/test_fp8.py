"""FP8 casts and products against NumPy, and the Pallas kernel's three gates."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mxla.kernels.fp8 import cast_triton, dense, experts, scaling
from mxla.kernels.fp8.backends import hopper_matmuls
from mxla.kernels.fp8.check import cast_error, error
from mxla.kernels.fp8.recipe import GRADIENT, HISTORY, INPUT, WEIGHT, Recipe, counts, update_history
from mxla.kernels.fp8.scaling import E4M3, E5M2
from mxla.kernels.hopper import INTERPRETER, Chip
from mxla.kernels.moe import choice
from mxla.kernels.moe.backends import MoeShape, expert_kernels
from mxla.kernels.target import Target
from tests.kernels import compile_report, real_shapes
from tests.kernels.triton_gate import spills
from tests.support import compile_gate, needs_cuda_wheels


def rounded(x, dtype, height=None, width=None):
    """In float64, block by block."""
    x, out = np.asarray(x, np.float64), np.zeros(x.shape)
    height, width = height or x.shape[0], width or x.shape[1]
    for row in range(0, x.shape[0], height):
        for column in range(0, x.shape[1], width):
            block = np.s_[row : row + height, column : column + width]
            scale = 2.0 ** (np.frexp(np.abs(x[block]).max())[1] - np.floor(np.log2(float(ml_dtypes.finfo(dtype).max))))
            out[block] = (x[block] / scale).astype(dtype).astype(np.float64) * scale
    return out


@pytest.mark.parametrize(("name", "backward"), [("current", "e5m2"), ("current", "e4m3"), ("blockwise", "e4m3")])
def test_a_matmul_and_its_gradients_are_those_of_the_rounded_operands(name, backward):
    generator = np.random.default_rng(0)
    x, w, dy = (  # So wide a range that the size of a block shows.
        (generator.normal(size=shape) * 2.0 ** generator.integers(-20, 3, shape)).astype(np.float32)
        for shape in ((150, 260), (260, 140), (150, 140))
    )
    x[:, 128:] *= 2.0**-12
    y, pullback = jax.vjp(lambda x, w: dense.matmul(Recipe(name, backward), x, w, None), x, w)
    rows, square = ((1, 128), (128, 128)) if name == "blockwise" else ((), ())
    of_dy, weight = E5M2 if backward == "e5m2" else E4M3, rounded(w, E4M3, *square)
    wanted = (
        rounded(x, E4M3, *rows) @ weight,
        rounded(dy, of_dy, *rows) @ weight.T,
        rounded(x.T, E4M3, *rows) @ rounded(dy.T, of_dy, *rows).T,
    )
    for found, exact in zip((y, *pullback(dy)), wanted, strict=True):
        assert (np.abs(found - exact).max(axis=1) <= 1e-5 * np.abs(exact).max(axis=1)).all()


@pytest.mark.parametrize(("dtype", "most"), [(E4M3, 448), (E5M2, 57344)])
def test_a_cast_saturates_but_hides_no_fault(dtype, most):
    found = scaling.cast(jnp.array([1e30, -1e6, 2, jnp.inf, jnp.nan]), jnp.float32(0.5), dtype)
    np.testing.assert_array_equal(found.astype(jnp.float32), [most, -most, 4, np.nan, np.nan])


def test_zeros_give_zeros():
    for name in ("current", "blockwise"):
        y = dense.matmul(Recipe(name), jnp.zeros((3, 5)), jnp.zeros((5, 2)), None)
        np.testing.assert_array_equal(y, np.zeros((3, 2)))


@given(st.lists(st.integers(-30, 30), min_size=1, max_size=8), st.integers(1, 4), st.integers(0, 2))
def test_a_delayed_scale_fits_the_largest_value_of_the_window(powers, window, margin):
    recipe, history = Recipe("delayed", margin=margin), jnp.zeros(HISTORY)
    for power in powers:
        seen = recipe.operand(jnp.array([[1.5 * 2.0**power]]), INPUT, history)
        history = update_history(history, counts(history, seen, seen, seen), window)
    scale = recipe.operand(jnp.ones((1, 1)), INPUT, history).plain.scales
    assert 1.5 * 2.0 ** max(powers[-window:]) / float(scale) == 192 / 2**margin


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize(("name", "role"), [("current", INPUT), ("blockwise", INPUT), ("blockwise", WEIGHT)])
def test_the_cast_kernel_gives_the_bits_of_plain_jax(name, role, dtype):
    generator = np.random.default_rng(0)
    shape, used_rows = ((2, 128, 256), None) if role == WEIGHT else ((384, 256), jnp.int32(256))
    x = jnp.asarray(generator.normal(size=shape) * 2.0 ** generator.integers(-20, 3, shape), jnp.bfloat16)
    if name == "blockwise":
        x = x.at[..., 3, 5].set(jnp.inf).at[..., 100, 200].set(jnp.nan)
    x = x.at[..., 300:, :].set(jnp.nan)
    role = GRADIENT if role == INPUT and dtype == E5M2 else role
    recipe = Recipe(name, "e5m2")
    wanted = recipe.operand(x, role, None, used_rows=used_rows)
    scale = wanted.plain.scales if name == "current" else None
    options = {"dtype": recipe.dtype(role), "square": role == WEIGHT, "chip": INTERPRETER}
    found = cast_triton.operand(x, scale, used_rows, **options)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_array_equal(ours.astype(jnp.float32), theirs.astype(jnp.float32), strict=True)


def test_the_check_of_the_cast_kernel_sees_a_wrong_one(monkeypatch):
    assert cast_error(INTERPRETER, 256, 128) == 0
    right = cast_triton.operand
    monkeypatch.setattr(cast_triton, "operand", lambda x, scale, used_rows, **more: right(x, scale, None, **more))
    assert cast_error(INTERPRETER, 256, 128) == 1


@needs_cuda_wheels
@pytest.mark.parametrize(("name", "role"), [("current", GRADIENT), ("blockwise", INPUT), ("blockwise", WEIGHT)])
def test_the_cast_kernel_compiles_without_spills(name, role):
    def operand(x, used_rows):
        return Recipe(name, target=compile_report.TARGET).operand(x, role, None, used_rows=used_rows)

    arrays = jax.ShapeDtypeStruct((4096, 7168), jnp.bfloat16), jax.ShapeDtypeStruct((), jnp.int32)
    assert not spills(operand, arrays, "H100")


def mixture(name, recipe):
    backend = expert_kernels(name, Target(), "swiglu", 256, "float32")
    backend = experts.in_fp8(backend, name, recipe, "swiglu")
    given = choice.sample(MoeShape(70, 130, 2, "swiglu", "float32"), backend.tile, (130, 0, 1))
    results = jax.jit(lambda x: choice.with_gradients(backend, x))(
        given._replace(experts=experts.Fp8Experts(*given.experts, None))
    )
    return results[:-1], given


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [Recipe("current"), Recipe("blockwise", "e4m3")], ids=lambda x: x.name)
def test_the_experts_are_near_the_reference_and_the_kernel_equals_their_emulation(recipe):
    (emulated, given), (interpreted, _) = mixture("xla", recipe), mixture("pallas", recipe)
    assert 0.02 < choice.error(emulated, given, "swiglu") < 0.12
    for found, wanted in zip(interpreted, emulated, strict=True):
        assert np.linalg.norm(found - wanted) < 1e-3 * np.linalg.norm(wanted)


def test_the_kernel_matches_float32_without_a_race():
    assert error(hopper_matmuls(Chip(2, interpreted=True, detect_races=True)), 256, 256) < 0.003


def test_the_kernel_lowers_for_cuda():
    function, arrays = compile_report.fp8(256, 3, 72, 130)
    assert "mosaic_gpu" in jax.jit(function).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()


@compile_gate
@needs_cuda_wheels
@pytest.mark.parametrize("part", real_shapes.PARTS)
def test_the_kernel_compiles_without_spills_or_serialized_matmuls(part):
    def variant(rows, experts, width, hidden):
        return width % 256 == 0, hidden % 256 == 0

    shapes = real_shapes.part(part, [*real_shapes.fp8(), (32768, 4, 7168, 1408)], variant)
    compile_report.assert_clean("fp8", shapes, ["product"])
