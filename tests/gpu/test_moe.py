"""The experts' kernels on a real GPU."""

import functools

import jax
import numpy as np
import pytest

from mxla.kernels.hopper import chip_of
from mxla.kernels.moe import choice
from mxla.kernels.moe.backends import MoeShape, ampere_kernels, expert_kernels
from mxla.kernels.target import Target

pytestmark = pytest.mark.gpu


CASES = [
    (MoeShape(2048, 1024, 2, "swiglu", "bfloat16"), (0, 4000, 1, 0, 128, 2500, 0)),  # Many tiles a block.
    (MoeShape(384, 1408, 2, "geglu", "bfloat16"), (130, 0, 900)),
    (MoeShape(70, 300, 1, "squared_relu", "bfloat16"), (0, 0, 5)),
]


@pytest.mark.parametrize(
    ("name", "problem", "counts"),
    [
        *((name, *case) for name in ("pallas", "ampere") for case in CASES),
        ("ampere", MoeShape(256, 512, 2, "swiglu", "float16"), (300, 0, 129)),
        ("xla", MoeShape(256, 512, 2, "swiglu", "bfloat16"), (300, 0, 129)),
    ],
    ids=str,
)
def test_the_experts_match_the_reference_and_repeat_bit_for_bit(name, problem, counts):
    target = Target.of(jax.devices()[0])
    if name == "ampere":  # These run on Hopper too, where `pallas` means Hopper's own.
        backend = ampere_kernels(chip_of(target), problem.activation)
    else:
        backend = expert_kernels(name, target, problem.activation, max(counts), problem.dtype)
    run, given = (
        jax.jit(functools.partial(choice.with_gradients, backend)),
        choice.sample(problem, backend.tile, counts),
    )
    first = run(given)
    assert choice.error(first, given, problem.activation) < 8e-3
    for _ in range(10):
        assert all(np.all(a == b) for a, b in zip(run(given), first, strict=True))
