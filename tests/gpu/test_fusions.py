"""The fusions' kernels on a real GPU."""

import functools

import jax
import numpy as np
import pytest

from mxla.kernels.fusions import loss, mlp, norm, qk_norm
from mxla.kernels.fusions.loss import LossShape
from mxla.kernels.fusions.mlp import MlpShape
from mxla.kernels.fusions.norm import NormShape
from mxla.kernels.fusions.qk_norm import QkNormShape
from mxla.kernels.target import Target

pytestmark = pytest.mark.gpu

CASES = {
    "wide_norm": (norm, norm.NORM, NormShape(7168, False, "bfloat16")),
    "ragged_norm": (norm, norm.NORM, NormShape(100, True, "float16")),
    "qk_norm": (qk_norm, qk_norm.QK_NORM, QkNormShape(2, 7, 64, "bfloat16")),
    "mlp": (mlp, mlp.MLP, MlpShape(768, 3072, "gelu_tanh", "bfloat16")),
    "loss": (loss, loss.LOSS, LossShape(151665, 151680, "bfloat16")),
}


@pytest.mark.parametrize("name", CASES)
def test_a_fusion_matches_float32_and_repeats_bit_for_bit(name):
    fusion, operation, shape = CASES[name]
    target = Target.of(jax.devices()[0])
    outcome = operation.attempt("pallas", shape, target)
    assert outcome.error < 0.008, outcome
    run = jax.jit(functools.partial(fusion.with_gradients, "pallas", target, shape))
    inputs = fusion.sample(shape, 4099)
    first = run(*inputs)
    for _ in range(5):
        assert all(np.array_equal(a, b) for a, b in zip(run(*inputs), first, strict=True))
