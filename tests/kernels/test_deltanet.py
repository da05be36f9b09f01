"""Every form of the gated delta rule against a float64 recurrence, and the Pallas kernels' three gates."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mxla.kernels.deltanet import choice, fused, reference, xla
from mxla.kernels.deltanet.backends import ampere_kernels, hopper_kernels
from mxla.kernels.hopper import Chip
from mxla.kernels.scan_trial import with_gradients
from tests.kernels import compile_report
from tests.kernels.triton_gate import spills
from tests.support import compile_gate, exhaustive, needs_cuda_wheels

HOPPER = functools.partial(fused.scan, run=hopper_kernels(Chip(2, interpreted=True, detect_races=True)))
AMPERE = functools.partial(fused.scan, run=ampere_kernels(Chip(1, interpreted=True)))
# Batch, length, value heads, key heads, key size and value size: Qwen3-Next's, alone and under context parallelism.
REAL_SHAPES = [(1, 8192, 32, 16, 128, 128), (2, 2304, 8, 4, 128, 256), (4, 1000, 48, 16, 64, 64)]


class Case(NamedTuple):
    batch: int
    length: int
    heads: int = 6
    groups: int = 2
    key_size: int = 7
    value_size: int = 5
    starts: tuple[int, ...] = ()  # Of documents, in the last row.
    extreme: bool = False  # Tokens that forget or overwrite everything, among tokens that do neither.
    repeated: bool = False  # One key throughout with a beta near 1, for which a series for the inverse diverges.
    forgetful: bool = False  # Log decays down to -15, as at initialization. Their gradients are nearly zero.

    def arrays(self, dtype):
        generator, rows = np.random.default_rng(0), (self.batch, self.length)
        do, v = generator.standard_normal((2, *rows, self.heads, self.value_size))
        q, k = generator.standard_normal((2, *rows, self.groups, self.key_size))
        log_decay = -generator.exponential(np.geomspace(0.005, 2, self.heads), (*rows, self.heads))
        logit = 2 * generator.standard_normal(log_decay.shape)
        if self.extreme:
            log_decay *= generator.choice([0, 1, 1e4, 1e30], log_decay.shape, p=[0.3, 0.5, 0.1, 0.1])
            logit *= generator.choice([1, 100], logit.shape)
        if self.forgetful:
            log_decay -= np.linspace(1, 15, self.heads)
        if self.repeated:
            k, logit = 0.3 * k + 1, logit + 5
        k /= np.linalg.norm(k, axis=-1, keepdims=True)
        starts = np.zeros(rows, bool)
        starts[-1, list(self.starts)] = True
        gates = (jnp.asarray(x, jnp.float32) for x in (log_decay, -np.logaddexp(0, -logit)))
        return *(jnp.asarray(x, dtype) for x in (do, q, k, v)), *gates, jnp.asarray(starts)


def exact(*arrays):
    """The paper's form, with matrices: state = decay (I - beta k k') state + beta k v'."""

    def recurrence(q, k, v, log_decay, log_beta):
        q, k = (x.repeat(v.shape[2] // x.shape[2], axis=2) for x in (q, k))
        decay, beta = jnp.exp(log_decay) * (1 - starts[..., None]), jnp.exp(log_beta)

        def advance(state, t):
            erasing = jnp.eye(k.shape[3]) - jnp.einsum("bh,bhi,bhj->bhij", beta[:, t], k[:, t], k[:, t])
            written = jnp.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], v[:, t])
            state = decay[:, t, :, None, None] * (erasing @ state) + written
            return state, jnp.einsum("bhk,bhkv->bhv", q[:, t], state)

        empty = jnp.zeros((len(v), *k.shape[2:], v.shape[3]))
        return jax.lax.scan(advance, empty, jnp.arange(v.shape[1]))[1].swapaxes(0, 1)

    with jax.enable_x64():
        do, *floats, starts = (jnp.asarray(np.asarray(x, np.float64)) for x in arrays)
        o, pullback = jax.vjp(jax.jit(recurrence), *floats)
        return [np.asarray(x) for x in (o, *pullback(do))]


def assert_matches(scan, case, dtype, tolerance):
    """For each head, so that a slow one cannot hide a fast one's error."""
    arrays = case.arrays(dtype)
    results = jax.jit(functools.partial(with_gradients, scan))(*arrays)
    names = "o", "dq", "dk", "dv", "d log decay", "d log beta"
    for name, found, wanted in zip(names, results, exact(*arrays), strict=True):
        error, size = (
            np.sqrt((x**2).swapaxes(0, 2).reshape(x.shape[2], -1).sum(1))
            for x in (np.asarray(found, float) - wanted, wanted)
        )
        assert (error < tolerance * size).all(), (name, error / size)


def chunked(*operands):
    return xla.scan(*operands)[0]


def test_the_chunked_form_in_bfloat16_is_right_to_its_rounding():
    assert_matches(chunked, Case(12, 300, heads=12, groups=4, starts=(7,)), jnp.bfloat16, 1e-2)


@pytest.mark.parametrize("scan", [reference.scan, chunked], ids=["step", "chunked"])
@pytest.mark.parametrize(
    "case",
    [
        Case(3, 150, starts=(15, 63, 64, 65, 149)),
        Case(2, 11),
        Case(2, 200, extreme=True),
        Case(2, 200, forgetful=True),
    ],
    ids=str,
)
def test_the_recurrent_step_and_the_chunked_form_match_float64(scan, case):
    assert_matches(scan, case, jnp.float32, 1e-5)


@pytest.mark.parametrize(
    ("case", "dtype", "tolerance"),
    [
        (Case(2, 70, heads=2, groups=2, starts=(63, 64, 65)), jnp.float32, 2e-5),
        (Case(1, 192, heads=2, groups=1, key_size=128, value_size=70, starts=(150,), extreme=True), jnp.bfloat16, 1e-2),
        (Case(1, 128, heads=1, groups=1, key_size=64, value_size=64, repeated=True), jnp.bfloat16, 2e-2),
        (Case(1, 100, heads=3, groups=1, forgetful=True), jnp.float32, 2e-5),
    ],
    ids=str,
)
@pytest.mark.parametrize("scan", [HOPPER, AMPERE], ids=["hopper", "ampere"])
def test_the_kernels_match_float64_without_a_race(scan, case, dtype, tolerance):
    assert_matches(scan, case, dtype, tolerance)


def test_a_scan_in_two_parts_passes_its_state_on():
    _, *operands = Case(2, 100, starts=(9,)).arrays(jnp.float32)
    head, state = xla.scan(*(x[:, :21] for x in operands))
    tail, _ = xla.scan(*(x[:, 21:] for x in operands), state_BHKV=state)
    np.testing.assert_allclose(np.concatenate([head, tail], axis=1), reference.scan(*operands), atol=2e-5)


def test_the_check_of_a_backend_sees_a_wrong_gradient():
    def flawed(q, k, v, log_decay, log_beta, starts):
        return chunked(q, k, v, log_decay, 1.1 * log_beta - jax.lax.stop_gradient(0.1 * log_beta), starts)

    runs = (jax.jit(functools.partial(with_gradients, scan)) for scan in (chunked, flawed))
    right, wrong = (choice.TRIAL.error(run, choice.DELTANET.small) for run in runs)
    assert right < 0.01 and wrong > 0.05


def test_the_kernels_lower_for_cuda():
    function, arrays = compile_report.deltanet(3, 77, 6, 2, 7, 5)
    assert "mosaic_gpu" in jax.jit(function).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()


@compile_gate
@needs_cuda_wheels
@pytest.mark.parametrize("shapes", [REAL_SHAPES[:1], exhaustive(REAL_SHAPES[1:])])
def test_the_kernels_compile_without_spills_or_serialized_matmuls(shapes):
    compile_report.assert_clean("deltanet", shapes, ["matrices", "forward", "backward", "gradients"])


@needs_cuda_wheels
@pytest.mark.parametrize(
    ("gpu", "every_shape"), [("L40S", False), *(exhaustive(gpu, True) for gpu in ("A100", "L40S", "B200", "RTX-5090"))]
)
def test_the_kernels_for_ampere_compile_without_spills(gpu, every_shape):
    kernels = ampere_kernels(Chip(108))
    shapes = REAL_SHAPES if every_shape else REAL_SHAPES[:1]
    assert [shape for shape in shapes if spills(*compile_report.deltanet(*shape, kernels), gpu)] == []
