"""Every form of paged attention against float64, and the Pallas kernel's three gates."""

import functools

import jax
import pytest

from mxla.kernels.choice import TOLERANCE
from mxla.kernels.hopper import INTERPRETER, Chip
from mxla.kernels.paged import ampere, backends, choice, hopper, one_token, reference, xla
from mxla.kernels.rope import Rotation
from mxla.kernels.target import Target
from tests.kernels import compile_report, real_shapes
from tests.kernels.paging import CASES, STEPS, Case, assert_matches, assert_step_matches
from tests.kernels.triton_gate import spills
from tests.support import compile_gate, exhaustive_except, needs_cuda_wheels

# Batch, queries a row, heads, groups, key size, value size.
ONE_SEQUENCE, A_PROMPT = (1, 1, 32, 8, 128, 128), (1, 512, 8, 4, 256, 256)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_reference_and_the_loop_match_float64(case):
    def exact(*arguments, **options):
        return reference.attention(*arguments, length=max(case.lengths), **options)

    for attend in (exact, functools.partial(xla.attention, at_once=1 + len(case.lengths) % 3)):
        assert_matches(attend, "xla", case, "float32", 2e-6)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_kernel_matches_float64_without_a_race(case):
    attend = functools.partial(hopper.attention, chip=Chip(2, interpreted=True, detect_races=True))
    assert_matches(attend, "pallas", case, *(("bfloat16", 8e-3) if case.key_size % 64 == 0 else ("float32", 2e-6)))


@pytest.mark.parametrize("case", [*CASES, Case((150,), key_size=192, value_size=128)], ids=str)
def test_the_kernel_for_ampere_matches_float64(case):
    attend = functools.partial(ampere.attention, chip=INTERPRETER)
    assert_matches(attend, "pallas", case, *(("float16", 1e-3) if case.key_size == 128 else ("float32", 2e-6)))


@pytest.mark.parametrize("step", STEPS, ids=str)
def test_the_kernel_for_one_token_matches_float64(step):
    chip = Chip(len(step.lengths) if step.window else 16, interpreted=True)  # With one or two splits, or many.
    assert_step_matches(step, chip, *(("bfloat16", 8e-3) if step.size == 128 else ("float32", 2e-6)))


@pytest.mark.slow
def test_the_check_of_a_backend_sees_a_cache_that_the_fused_kernel_has_not_written(monkeypatch):
    def error():
        return choice.PAGED.measure("pallas", choice.PAGED.small, Target())[0]

    whole = one_token.append_and_attend
    monkeypatch.setattr(choice, "attention", lambda *x, **y: backends.attention(*x, **y | {"backend": "xla"}))
    right = error()
    monkeypatch.setattr(one_token, "append_and_attend", lambda x, pages, *y, **z: (whole(x, pages, *y, **z)[0], pages))
    assert right < TOLERANCE < error()


def test_the_check_of_a_backend_sees_a_key_too_few(monkeypatch):
    def error():
        return choice.PAGED.measure("xla", choice.PAGED.small, Target())[0]

    right, whole = error(), choice.attention

    def flawed(q, pages, reach, **options):
        return whole(q, pages, reach._replace(stop_BS=reach.stop_BS - 1), **options)

    monkeypatch.setattr(choice, "attention", flawed)
    assert right < 0.01 and error() > 0.05


@pytest.mark.parametrize("sizes", [(3, 7, 6, 2, 20, 12), (2, 1, 4, 1, 192, 128), (1, 1, 4, 1, 448, 384)], ids=str)
def test_the_kernel_lowers_for_cuda(sizes):
    function, arrays = compile_report.paged(*sizes)
    assert "mosaic_gpu" in jax.jit(function).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()


@compile_gate
@needs_cuda_wheels
def test_the_kernel_compiles_without_spills_or_serialized_matmuls():
    compile_report.assert_clean(
        "paged", [*real_shapes.paged(), ONE_SEQUENCE, A_PROMPT, (*A_PROMPT, 50.0)], ["attention"]
    )


@needs_cuda_wheels
@pytest.mark.parametrize("gpu", exhaustive_except(["A100", "L40S", "B200", "RTX-5090"], "L40S"))
def test_the_kernel_for_ampere_compiles_without_spills(gpu):
    def spills_at(shape):
        attend = functools.partial(ampere.attention, scale=0.1, value_size=shape[-1], chip=Chip())
        return spills(attend, compile_report.paged(*shape)[1], gpu)

    shapes = [ONE_SEQUENCE, A_PROMPT, (1, 512, 32, 8, 128, 128), (64, 1, 32, 8, 64, 64), (64, 1, 128, 1, 576, 512)]
    assert list(filter(spills_at, shapes)) == []


@needs_cuda_wheels
@pytest.mark.parametrize("gpu", exhaustive_except(["H100", "A100", "L40S", "B200", "RTX-5090"], "H100"))
def test_the_kernel_for_one_token_compiles_without_spills(gpu):
    def attend(*arrays):
        qkv, pages, reach, rotation, sinks = arrays
        options = {"rotation": rotation, "softcap": 50.0, "sinks_H": sinks}
        return one_token.append_and_attend(qkv, pages, reach, 0.1, chip=Chip(), **options)

    def spills_at(batch, size):
        _, pages, reach = compile_report.paged(batch, 1, 32, 8, size, size)[1]
        qkv, table = (
            jax.ShapeDtypeStruct((batch, 8, 6, size), "bfloat16"),
            jax.ShapeDtypeStruct((batch, 1, 32), "float32"),
        )
        return spills(attend, [qkv, pages, reach, Rotation(table, table), jax.ShapeDtypeStruct((32,), "float32")], gpu)

    assert not spills_at(1, 128) and not spills_at(64, 64)
