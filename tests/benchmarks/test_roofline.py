"""The roofline prices a program as its rates say, and the compiled steps move no more bytes than they did."""

import json

import pytest

from benchmarks.roofline import config_of, model_step, summed
from mxla.cluster.gpus import GPUS
from mxla.models.flops import matmul_flops
from mxla.planning.launches import Step, Workload
from tests.support import exhaustive, needs_cuda_wheels

GEMM = json.dumps({"gemm_backend_config": {"dot_dimension_numbers": {"lhs_contracting_dimensions": ["1"]}}})
PROGRAM = f"""
%update (stack: f32[8,1000000], row: bf16[1,1000000], i: s32[]) -> f32[8,1000000] {{
  %stack = f32[8,1000000] parameter(0)
  %row = bf16[1,1000000] parameter(1)
  %i = s32[] parameter(2)
  %wide = f32[1,1000000] convert(%row)
  ROOT %new = f32[8,1000000] dynamic-update-slice(%stack, %wide, %i, %i)
}}
%layer (x: bf16[4096,2048]) -> bf16[4096,4096] {{
  %x = bf16[4096,2048] parameter(0)
  %w = bf16[2048,4096] parameter(1)
  %y = (bf16[4096,4096], s8[999]) custom-call(%x, %w), custom_call_target="__cublas$lt$matmul", backend_config={GEMM}
  ROOT %saved = f32[8,1000000] fusion(%x), kind=kLoop, calls=%update
}}
%tile (x: f32[1000]) -> f32[1000] {{
  %x = f32[1000] parameter(0)
  ROOT %y = f32[1000] copy(%x)
}}
ENTRY %main (x: f32[1000]) -> f32[1000] {{
  %x = f32[1000] parameter(0)
  %layers = f32[1000] while(%x), body=%layer, backend_config={{"known_trip_count":{{"n":"8"}}}}
  ROOT %tiles = f32[1000] while(%layers), body=%tile
}}
"""


@pytest.mark.parametrize(("gpu", "tflops", "gbps"), [("H100", 700, 3000), ("A100", 220.8, 1826)])
def test_a_small_program_costs_what_a_count_by_hand_gives(gpu, tflops, gbps):
    step = Step(PROGRAM, GPUS[gpu], Workload(keys_per_query=1, expert_rows=0))
    matmul, update, copy = step.launches
    assert (matmul.times, matmul.flops) == (8, 8 * 2 * 4096 * 2048 * 4096)
    assert matmul.bytes == 8 * 2 * (2 * 4096 * 2048 + 4096 * 4096)
    assert matmul.seconds == pytest.approx(matmul.flops / (tflops * 1e12) + 8 * 2e-6, rel=1e-3)
    assert update.bytes == 8 * (2 * 10**6 + 4 * 10**6 + 4)  # One row is read, and one is written in place.
    assert update.seconds == pytest.approx(update.bytes / (gbps * 1e9) + 8 * 2e-6, rel=1e-3)
    assert (copy.times, copy.bytes, step.host_loops) == (1, 8000, 1)


# The GB outside matmuls and attention. Lower a figure when a change gains on it.
@needs_cuda_wheels
@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "overrides", "most_gb"),
    [
        exhaustive("gpt2", "model.layers=2", 54.3),
        ("llama", "model.layers=2", 29.6),
        exhaustive("llama", "precision.compute=fp8", 169.7),
        exhaustive("llama", "train.scan_layers=true", 151.6),
        exhaustive("moe", "", 311.5),
    ],
)
def test_a_step_moves_no_more_bytes_than_it_did(case, overrides, most_gb):
    config = config_of(case, overrides.split())
    step = model_step(config)
    moved_gb = sum(launch.bytes for launch in step.launches if not launch.flops) / 1e9
    assert 0.97 * most_gb < moved_gb <= most_gb

    categories = summed(step.launches, lambda launch: launch.category)
    flops = sum(row.flops for name, row in categories.items() if "matmuls" in name)
    assert 1 <= flops / (matmul_flops(config.model) * config.train.batch_size * config.train.seq_len) < 1.05
    microbatches = config.train.batch_size // config.train.micro_batch_size
    assert categories["attention"].times == 3 * config.model.layers * microbatches  # Two of them go backward.
