"""Every form of the scan against a float64 recurrence, and the Pallas kernels' three gates."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mxla.cluster.gpus import GPUS
from mxla.kernels.ampere import head_splits
from mxla.kernels.choice import KernelChoice, as_busy_as_at
from mxla.kernels.hopper import Chip, chip_of
from mxla.kernels.mamba import choice, fused, reference, xla
from mxla.kernels.mamba.backends import ampere_kernels, hopper_kernels
from mxla.kernels.scan_trial import with_gradients
from mxla.kernels.target import Target
from tests.kernels import compile_report, real_shapes
from tests.kernels.recurrence import Case, assert_matches
from tests.kernels.triton_gate import spills
from tests.support import compile_gate, exhaustive, needs_cuda_wheels

PALLAS = functools.partial(fused.scan, kernels=hopper_kernels(Chip(2, interpreted=True, detect_races=True)))
AMPERE = functools.partial(fused.scan, kernels=ampere_kernels(Chip(1, interpreted=True)))
WIDE_HEADS = 2, 4000, 24, 2, 128, 64  # Batch, length, heads, groups, head size, state.


def chunked(chunk):
    return lambda *operands: xla.scan(*operands, chunk=chunk)[0]


@pytest.mark.parametrize(
    "scan", [reference.scan, chunked(1), chunked(16), chunked(256)], ids=["step", "1", "16", "256"]
)
@pytest.mark.parametrize(
    "case",
    [Case(3, 75, starts=(15, 16, 17, 48, 74)), Case(2, 300, extreme=True), Case(2, 75, forgetful=True)],
    ids=str,
)
def test_the_recurrent_step_and_the_chunked_scan_match_float64(scan, case):
    assert_matches(scan, case, jnp.float32, 1e-5 if case.extreme else 2e-6)


@pytest.mark.parametrize(
    ("case", "dtype", "tolerance"),
    [
        (Case(2, 150, heads=2, groups=2, starts=(127, 128, 129)), jnp.float32, 2e-5),
        (Case(2, 256, heads=3, groups=1, head_size=64, state=128, starts=(200,)), jnp.bfloat16, 6e-3),
        (Case(1, 530, heads=1, groups=1, head_size=70, extreme=True), jnp.bfloat16, 6e-3),
        (Case(1, 200, heads=3, groups=1, forgetful=True), jnp.bfloat16, 6e-3),
    ],
    ids=str,
)
@pytest.mark.parametrize("scan", [PALLAS, AMPERE], ids=["hopper", "ampere"])
def test_the_kernels_match_float64_without_a_race(scan, case, dtype, tolerance):
    assert_matches(scan, case, dtype, tolerance)


def test_a_scan_in_two_parts_passes_its_state_on():
    _, *operands = Case(2, 50, starts=(9,)).arrays(jnp.float32)
    head, state = xla.scan(*(x[:, :21] for x in operands), chunk=8)
    tail, _ = xla.scan(*(x[:, 21:] for x in operands), chunk=8, state_BHPN=state)
    np.testing.assert_allclose(np.concatenate([head, tail], axis=1), reference.scan(*operands), atol=2e-5)


def test_the_check_of_a_backend_sees_a_wrong_gradient():
    def flawed(x, log_decay, *others):
        return chunked(128)(x, 1.1 * log_decay - jax.lax.stop_gradient(0.1 * log_decay), *others)

    runs = (jax.jit(functools.partial(with_gradients, scan)) for scan in (chunked(128), flawed))
    right, wrong = (choice.TRIAL.error(run, choice.MAMBA.small) for run in runs)
    assert right < 0.01 and wrong > 0.05


def test_the_kernels_lower_for_cuda():
    function, arrays = compile_report.mamba(3, 77, 6, 2, 5, 7)
    assert "mosaic_gpu" in jax.jit(function).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()


@compile_gate
@needs_cuda_wheels
def test_the_kernels_compile_without_spills_or_serialized_matmuls():
    compile_report.assert_clean("mamba", [*real_shapes.scan(), WIDE_HEADS], ["states", "outputs", "query_gradients"])


@needs_cuda_wheels
@pytest.mark.parametrize(
    ("gpu", "every_shape"), [("L40S", False), *(exhaustive(gpu, True) for gpu in ("A100", "L40S", "B200", "RTX-5090"))]
)
def test_the_kernels_for_ampere_compile_without_spills(gpu, every_shape):
    shapes = [*real_shapes.scan(), WIDE_HEADS] if every_shape else [(1, 8192, 64, 8, 64, 128)]
    kernels = ampere_kernels(Chip(108))
    assert [shape for shape in shapes if spills(*compile_report.mamba(*shape, kernels), gpu)] == []


@pytest.mark.parametrize(("xla_seconds", "backend"), [(3.0, "pallas"), (1.0, "xla"), (None, "pallas")])
def test_auto_takes_the_faster_scan_for_good_and_without_a_warning(xla_seconds, backend):
    def measure(backend, shape, target):
        if backend == "xla" and xla_seconds is None:
            raise MemoryError("out of memory")
        return 0.001, lambda: 2.0 if backend == "pallas" else xla_seconds

    a100 = Target.planned(GPUS["A100"])
    chosen = dataclasses.replace(choice.MAMBA, measure=measure).choose("auto", [choice.MAMBA.small], a100)
    chosen = KernelChoice.from_json(chosen.to_json())
    assert (chosen.backend, chosen.is_final, chosen.is_slow("mamba", a100)) == (backend, True, False)


def test_a_check_on_shortened_rows_gives_a_block_about_as_many_heads_as_the_job_does():
    def heads_per_block(length, target):
        return 128 // head_splits(heads=128, groups=8, tiles=length // 64, chip=chip_of(target))

    a100 = Target.planned(GPUS["A100"])
    assert heads_per_block(640, as_busy_as_at(8192, 640, a100)) == heads_per_block(8192, a100) == 16
    assert as_busy_as_at(512, 640, a100) == a100
