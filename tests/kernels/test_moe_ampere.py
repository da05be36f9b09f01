"""The three gates of the experts' kernels for Ampere, Ada and Blackwell."""

import functools

import jax
import jax.numpy as jnp
import pytest

from benchmarks.gpu import kernel_cases
from benchmarks.gpu.kernel_list import SWEEPS
from mxla.cluster.gpus import GPUS
from mxla.kernels.hopper import INTERPRETER, Chip, chip_of
from mxla.kernels.moe import choice
from mxla.kernels.moe.backends import MoeShape, ampere_kernels, expert_kernels
from mxla.kernels.target import Target
from tests.kernels import compile_report, real_shapes
from tests.kernels.triton_gate import spills
from tests.support import exhaustive, needs_cuda_wheels

QWEN3 = 4096, 8, 128, 2048, 768, "swiglu"


def experts_spill(shape, gpu, dtype="bfloat16", **tuning):
    """Under `tuning`, or else the GPU's committed table."""
    _, arrays = compile_report.moe(*shape)
    arrays = jax.tree.map(lambda x: x.update(dtype=dtype) if x.dtype == "bfloat16" else x, arrays)
    chip = Chip().with_tuning(tuning) if tuning else chip_of(Target.planned(GPUS[gpu]))
    kernels = ampere_kernels(chip, compile_report.activation_of(shape[-1]))
    return spills(functools.partial(choice.with_gradients, kernels), arrays, gpu)


@pytest.mark.parametrize(
    ("shape", "counts", "tolerance"),
    [
        (MoeShape(256, 256, 2, "swiglu", "bfloat16"), (130, 0, 1), 0.008),
        (MoeShape(128, 128, 2, "geglu", "float16"), (1100, 3), 0.001),  # More rows of tiles than a band has.
        (MoeShape(70, 300, 1, "gelu_tanh", "float32"), (0, 128, 5, 0), 2e-6),
    ],
)
def test_the_kernels_match_the_reference(shape, counts, tolerance):
    backend = ampere_kernels(INTERPRETER, shape.activation)
    inputs = choice.sample(shape, backend.tile, counts)
    results = jax.jit(functools.partial(choice.with_gradients, backend))(inputs)
    assert choice.error(results, inputs, shape.activation) < tolerance


@pytest.mark.parametrize(
    ("capability", "dtype", "fp8", "backend"),
    [
        (8.0, "bfloat16", False, "pallas"),
        (12.0, "float16", False, "pallas"),
        (8.0, "float32", False, "xla"),
        (8.9, "bfloat16", True, "xla"),
        (9.0, "bfloat16", True, "pallas"),
        (9.0, "float16", False, "pallas"),
        (9.0, "float32", False, "xla"),
        (7.5, "float16", False, "xla"),
    ],
)
def test_what_the_kernels_cannot_take_gets_the_next_backend(capability, dtype, fp8, backend):
    target = Target("NVIDIA", gpu=True, capability=capability)
    chosen = choice.MOE.choose("auto", [MoeShape(128, 128, 2, "swiglu", dtype, fp8)], target, trial=False)
    assert chosen.backend == backend and (backend == "pallas" or "it needs" in chosen.reason)


@pytest.mark.parametrize(("dtype", "takes_them"), [("float16", True), ("bfloat16", False)])
def test_hopper_takes_these_kernels_for_float16(dtype, takes_them):
    shape = MoeShape(128, 128, 2, "swiglu", dtype)
    backend = expert_kernels("pallas", Target.planned(GPUS["H100"]), shape.activation, 128, jnp.dtype(dtype))
    traced = jax.make_jaxpr(functools.partial(choice.with_gradients, backend))(choice.sample(shape, 128, (5, 0)))
    assert ("num_warps" in str(traced)) == takes_them


@needs_cuda_wheels
@pytest.mark.parametrize(
    ("gpu", "dtype"), [("A100", "bfloat16"), ("L40S", "float16"), ("B200", "bfloat16"), exhaustive("H100", "bfloat16")]
)
def test_the_kernels_compile_without_spills(gpu, dtype):
    assert not experts_spill(QWEN3, gpu, dtype)


@pytest.mark.exhaustive
@needs_cuda_wheels
def test_the_gate_catches_a_spill_and_too_much_shared_memory():
    assert experts_spill(QWEN3, "L40S", ampere_hidden_gradients={"columns": 128, "warps": 2})
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?i)shared memory"):
        experts_spill(QWEN3, "L40S", ampere_hidden_gradients={"depth": 128, "stages": 5})


@pytest.mark.exhaustive
@needs_cuda_wheels
@pytest.mark.parametrize("gpu", ["A100", "L40S", "B200", "RTX-5090"])
def test_every_real_shape_and_every_candidate_compiles_without_spills(gpu):
    shapes = [*real_shapes.moe(), (4096, 4, 60, 2048, 1408, "geglu"), (4096, 1, 16, 1024, 4096, "squared_relu")]
    faults = [shape for shape in shapes if experts_spill(shape, gpu)]
    for name in (name for name in SWEEPS if name.startswith("ampere_")):
        for parameters in SWEEPS[name]:
            case = kernel_cases.build(name, Chip().with_tuning({name: parameters}), toy=False)
            if spills(case.run, jax.eval_shape(case.draw)[0], gpu):
                faults.append((name, parameters))
    assert faults == []
