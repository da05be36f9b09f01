"""Tuned tables reach the kernels and the compiler, and the gate sees what it must."""

import dataclasses
import json
import re

import jax
import pytest

from benchmarks.gpu import gate, kernel_cases
from benchmarks.gpu.kernel_list import SWEEPS, is_triton
from mxla.kernels import tuning
from mxla.kernels.choice import worst_error
from mxla.kernels.hopper import INTERPRETER, Chip, chip_of
from mxla.kernels.target import Target
from mxla.runtime.xla_options import compiler_options
from mxla.sharding.layout import Layout
from tests.kernels import compile_report
from tests.support import needs_cuda_wheels, small

H100 = Target("NVIDIA H100 80GB HBM3", True, 9.0, 132)
UNSWEPT = ["attention_fused_gradients/128x128", "deltanet_chunks"]  # They take parameters, but no others fit an H100.
TUNABLE = [name for name, candidates in SWEEPS.items() if candidates] + UNSWEPT


@pytest.fixture
def table(monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "TABLES", tmp_path)
    return lambda **sections: (tmp_path / "H100.json").write_text(
        json.dumps({"kernels": {}, "xla_options": {}} | sections)
    )


def traced(name, chip):
    case = kernel_cases.build(name, chip, toy=True)
    return str(jax.make_jaxpr(case.run)(*jax.eval_shape(case.draw)[0]))


@pytest.mark.parametrize("name", {x.partition("/")[0]: x for x in TUNABLE}.values())
def test_a_kernel_reads_its_gpus_table(name, table):
    if name.startswith(("norm_", "qknorm_", "loss_")):  # These have no pipeline stages.
        table(kernels={name: {"warps": 1} if name.startswith("loss_") else SWEEPS[name][0]})
        assert traced(name, chip_of(H100)) != traced(name, Chip())
    else:
        table(kernels={name: {"stages": 7}})
        assert re.search(r"[{[]7,|num_stages=7", traced(name, chip_of(H100)))
    assert chip_of(dataclasses.replace(H100, kind="NVIDIA H200")) == Chip(132)


def test_a_misspelt_parameter_is_an_error():
    with pytest.raises(ValueError, match="moe_product the unknown parameters"):
        traced("moe_product", Chip().with_tuning({"moe_product": {"stage": 3}}))


def test_options_hold_for_the_jax_that_measured_them_and_yield_to_a_layouts_needs(table):
    options = {"xla_gpu_enable_triton_gemm": True, "xla_gpu_dot_merger_threshold_mb": 9}
    table(xla_options={jax.__version__: options, "0.1.0": {"xla_gone": True}})
    found = compiler_options(small(), Layout(tensor=2, tensor_overlap=2), H100)
    assert (
        found["xla_gpu_enable_triton_gemm"]
        and found["xla_gpu_dot_merger_threshold_mb"] == 0
        and "xla_gone" not in found
    )


def test_committed_tables_name_only_kernels_and_candidates_of_the_sweep():
    chosen = [item for path in tuning.TABLES.glob("*.json") for item in tuning.read_table(path).kernels.items()]
    assert [(name, parameters) for name, parameters in chosen if parameters not in SWEEPS[name]] == []


@pytest.mark.parametrize(
    ("registers", "spilled", "note", "fault"),
    [
        (168, 0, "", None),
        (160, 0, "", "k would hang: it has 160 registers, and needs 168"),
        (168, 524, "", "k spills 524 bytes"),
        (
            168,
            0,
            "ptxas info    : (C7510) Potential Performance Loss: wgmma is serialized\n",
            "k has serialized matmuls",
        ),
    ],
)
def test_the_gate_reads_spills_serialized_matmuls_and_too_few_registers(registers, spilled, note, fault):
    dump = (
        ".visible .entry k_mosaic_gpu_kernel(\n)\n.maxntid 384, 1, 1\n{\n"
        "\tsetmaxnreg.inc.sync.aligned.u32 240;\n\tsetmaxnreg.dec.sync.aligned.u32 24;\n}\n"
        f"{note}ptxas info    : Compiling entry function 'k_mosaic_gpu_kernel' for 'sm_90a'\n"
        f"    0 bytes stack frame, {spilled} bytes spill stores, 0 bytes spill loads\n"
        f"ptxas info    : Used {registers} registers, used 16 barriers\n"
    )
    (report,) = gate.read_reports(dump)
    assert report.faults == ([fault] if fault else [])


@pytest.mark.slow
@needs_cuda_wheels
def test_the_gate_catches_a_real_spill():
    twice_the_tile = {"streamed": 128, "stages": 1}  # Its accumulators cannot fit in the registers.
    _, faults = compile_report.faults("swept", [("attention_key_gradients/128x128", twice_the_tile)])
    assert "spills" in str(faults)


@pytest.mark.exhaustive
@needs_cuda_wheels
@pytest.mark.parametrize("name", SWEEPS)
def test_every_candidate_of_the_sweep_passes_the_three_gates(name):
    candidates = [{}, *SWEEPS[name]]
    if not is_triton(name):  # test_moe_ampere.py and test_fusions_compile.py compile those, for their own GPUs.
        assert compile_report.faults("swept", [(name, x) for x in candidates])[1] == {}
    for parameters in candidates:
        chip = dataclasses.replace(INTERPRETER, detect_races=True).with_tuning({name: parameters})
        case = kernel_cases.build(name, chip, toy=True)
        inputs, wanted = case.draw()
        assert worst_error(*map(jax.tree.leaves, (case.run(*inputs), wanted))) < 0.008, parameters
