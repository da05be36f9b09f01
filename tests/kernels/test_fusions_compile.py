"""The second and third gates of the fusions' kernels: they compile for each GPU generation, without spills."""

import dataclasses
import functools

import jax
import pytest

from benchmarks.gpu import kernel_cases
from benchmarks.gpu.kernel_list import SWEEPS
from mxla.cluster.gpus import GPUS
from mxla.kernels.fusions import loss, norm, qk_norm
from mxla.kernels.fusions.loss import LossShape
from mxla.kernels.fusions.norm import NormShape
from mxla.kernels.fusions.qk_norm import QkNormShape
from mxla.kernels.hopper import Chip
from mxla.kernels.target import Target
from tests.kernels.triton_gate import lowered, spills
from tests.support import exhaustive, exhaustive_except, needs_cuda_wheels

pytestmark = needs_cuda_wheels

FUSIONS = {NormShape: norm, LossShape: loss, QkNormShape: qk_norm}
# The shapes that need the most registers.
LARGEST = [
    NormShape(8192, True, "bfloat16"),
    LossShape(128256, 128256, "bfloat16"),
    QkNormShape(4, 8, 128, "bfloat16"),
    QkNormShape(2, 8, 256, "bfloat16", pairs=32, gated=True),
]
OTHERS = [
    *(NormShape(width, False, "bfloat16") for width in (64, 2048, 4096, 7168)),
    NormShape(768, True, "float16"),
    NormShape(8192, True, "float32"),
    LossShape(257, 264, "float32"),
    LossShape(50257, 50304, "float16"),
    LossShape(256000, 256000, "bfloat16", softcap=30.0),
    QkNormShape(8, 2, 32, "float32"),
    QkNormShape(2, 4, 256, "float16"),
]


def shape_spills(shape, gpu):
    fusion = FUSIONS[type(shape)]
    target = Target.planned(GPUS[gpu])
    if fusion is norm and norm.NORM.unsupported_reason("pallas", shape, target):
        shape = dataclasses.replace(shape, width=4096)  # The widest that Ampere and Ada get.
        assert not norm.NORM.unsupported_reason("pallas", shape, target)
    function = functools.partial(fusion.with_gradients, "pallas", target, shape)
    return spills(function, jax.eval_shape(lambda: fusion.sample(shape, 4096)), gpu)


@pytest.mark.parametrize("gpu", exhaustive_except(["H100", "A100", "L40S", "B200", "RTX-5090"], "H100"))
@pytest.mark.parametrize("shapes", [LARGEST, exhaustive(OTHERS)], ids=["each_variant", "other_shapes"])
def test_the_kernels_compile_without_spills(shapes, gpu):
    assert [shape for shape in shapes if shape_spills(shape, gpu)] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in SWEEPS if name.startswith(("norm_", "qknorm_", "loss_"))])
def test_every_candidate_compiles_without_spills(name):
    cases = [(x, kernel_cases.build(name, Chip().with_tuning({name: x}), toy=False)) for x in [{}, *SWEEPS[name]]]
    assert [x for x, case in cases if spills(case.run, jax.eval_shape(case.draw)[0], "H100")] == []


def test_the_loss_is_timed_without_a_copy_of_the_logits():
    shape = LossShape(128256, 128256, "bfloat16")
    function = functools.partial(loss.with_gradients, "pallas", Target.planned(GPUS["H100"]), shape)
    sizes = lowered(function, jax.eval_shape(lambda: loss.sample(shape, loss._timed_tokens(shape))), "H100").compile()
    assert sizes.memory_analysis().temp_size_in_bytes < sizes.memory_analysis().output_size_in_bytes / 2
