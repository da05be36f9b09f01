"""The tables of backends agree with the settings, and a name finds the entry that suits the chip."""

import dataclasses
import json
import typing

import jax.numpy as jnp
import pytest

from mxla.config.machine import KernelsConfig
from mxla.errors import InputError
from mxla.kernels import select, trials
from mxla.kernels.choice import KernelChoice
from mxla.kernels.fp8 import backends as fp8_backends
from mxla.kernels.mamba import backends as mamba_backends
from mxla.kernels.operations import DECODE_OPERATIONS, OPERATIONS
from mxla.kernels.table import Backend, backend_names
from mxla.kernels.target import FUSIONS, NOT_CHOSEN, Kernels, Target

H100 = Target("NVIDIA H100", gpu=True, capability=9.0, multiprocessors=132)
B200 = Target("NVIDIA B200", gpu=True, capability=10.0, multiprocessors=148)
A100 = Target("NVIDIA A100", gpu=True, capability=8.0, multiprocessors=108)
AUTO = dict(KernelsConfig())


def test_every_setting_has_an_operation_and_a_field_of_kernels():
    unchosen = dataclasses.asdict(Kernels.chosen(Target(), {}))
    fields = {name for name, backend in unchosen.items() if backend == NOT_CHOSEN}
    assert KernelsConfig.model_fields.keys() == OPERATIONS.keys() == fields | set(FUSIONS)
    assert {unchosen[name] for name in FUSIONS} == {"xla"}


@pytest.mark.parametrize("operation", [*OPERATIONS.values(), *DECODE_OPERATIONS.values()], ids=lambda x: x.name)
def test_a_table_has_exactly_the_choices_of_its_setting_and_ends_in_xla(operation):
    choices = typing.get_args(KernelsConfig.model_fields[operation.name].annotation)
    assert set(choices) == {"auto", *operation.backends}
    assert operation.backends[-1] == "xla"
    assert [operation.skip_reason("xla", [operation.small], target) for target in (Target(), A100, H100)] == [None] * 3


def test_every_backend_of_the_experts_has_fp8_matmuls():
    assert backend_names(fp8_backends.BACKENDS) == OPERATIONS["moe"].backends


def test_one_more_entry_gives_pallas_to_another_gpu_generation(monkeypatch):
    blackwell = Backend(
        "pallas",
        call=lambda operands, chunk, target: jnp.float32(200),
        unsupported_device=lambda target: None if target.capability == 10 else "it needs a B200",
    )
    hopper, _, xla = mamba_backends.BACKENDS
    hopper = dataclasses.replace(hopper, call=lambda operands, chunk, target: jnp.float32(100))
    monkeypatch.setattr(mamba_backends, "BACKENDS", (hopper, blackwell, xla))
    operation = dataclasses.replace(OPERATIONS["mamba"], table=mamba_backends.BACKENDS)

    chosen = [operation.choose("auto", [operation.small], gpu, trial=False).backend for gpu in (H100, B200, A100)]
    assert chosen == ["pallas", "pallas", "xla"]
    assert [mamba_backends.scan(backend="pallas", target=gpu, chunk=1) for gpu in (H100, B200)] == [100, 200]
    with pytest.raises(InputError, match="it needs a B200"):
        operation.choose("pallas", [operation.small], A100)


def test_an_operation_without_a_shape_is_an_error_and_not_xla():
    kernels = select.select_without_trial({"moe": [OPERATIONS["moe"].small]}, AUTO, H100)
    assert kernels.moe == "pallas"
    with pytest.raises(LookupError, match="no kernel was chosen"):
        mamba_backends.scan(backend=kernels.mamba, target=H100, chunk=1)


@pytest.mark.parametrize("backend", ["cudnn", "cudnn_packed"])
def test_the_engine_refuses_cudnn(backend):
    shapes = {"attention": [DECODE_OPERATIONS["attention"].small]}
    with pytest.raises(InputError, match="it cannot read a paged cache"):
        select.select_for_decoding(shapes, AUTO | {"attention": backend}, H100, trial=False)


def test_a_record_is_matched_and_written_by_these_keys(tmp_path):
    target = {"kind": "cpu", "gpu": False, "capability": 0.0, "multiprocessors": 0, "deterministic": False}
    shape = {"width": 128, "hidden": 128, "parts": 2, "activation": "swiglu", "dtype": "bfloat16", "fp8": False}
    case = {"asked": "auto"} | trials.software() | target | shape
    shapes = {"moe": [OPERATIONS["moe"].small]}
    record = tmp_path / "kernels.json"

    select.select(shapes, AUTO, Target(), record=record)
    assert json.loads(record.read_text()) == [{"case": case, "moe": {"backend": "xla", "reason": "no GPU"}}]
    record.write_text(json.dumps([{"case": case, "moe": {"backend": "pallas", "reason": "stored"}}]))
    assert select.select(shapes, AUTO, Target(), record=record) == {"moe": KernelChoice("pallas", "stored")}


@pytest.mark.parametrize(
    ("recipe", "experts", "is_checked"),
    [("blockwise", "xla", True), ("current", "pallas", True), ("current", "xla", False), (None, "pallas", False)],
)
def test_a_wrong_fp8_kernel_stops_only_a_job_that_uses_it(recipe, experts, is_checked, monkeypatch):
    monkeypatch.setattr(select.fp8_check, "cast_error", lambda chip: 0.0)
    monkeypatch.setattr(select.fp8_check, "error", lambda matmuls: 0.5)

    def choose():
        return select.select({"moe": [OPERATIONS["moe"].small]}, {"moe": experts}, H100, fp8_recipe=recipe)

    if is_checked:
        with pytest.raises(InputError, match=r"The FP8 kernel does not work on this GPU \(WRONG by 0.5\)"):
            choose()
    else:
        assert choose()["moe"].backend == experts


def test_a_wrong_cast_kernel_stops_every_fp8_job_on_hopper(monkeypatch):
    monkeypatch.setattr(select.fp8_check, "cast_error", lambda chip: 1.0)
    assert select.select({}, {}, H100) == {}
    with pytest.raises(InputError, match=r"FP8 cast kernel does not work.*bfloat16"):
        select.select({}, {}, H100, fp8_recipe="current")
