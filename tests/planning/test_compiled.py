"""Real steps, compiled for H100s, meet the targets for memory, work, traffic and overlap."""

import math

import pytest

from benchmarks.compiled import read_step
from mxla import Config
from mxla.kernels.choice import is_fallback
from mxla.planning.aot_compile import compile_for, modelled_exposure
from mxla.planning.hlo import read_hlo
from mxla.training.kernels import untried_kernels
from mxla.training.memory_check import memory_bytes
from tests.support import exhaustive, needs_cuda_wheels

pytestmark = needs_cuda_wheels

MATMUL, KERNEL = "__cublas$lt$matmul", "mosaic_gpu_v2"
OTHER_OPTIONS = {"train": {"cuda_graphs": False, "deterministic": True}}  # XLA must accept these too.
NARROW = {
    "model": {"layers": 8, "width": 1024, "heads": 8, "mlp_width": 4096, "vocab_size": 4096},
    "train": {"seq_len": 4096},
}


def compiled(gpus, *overrides):
    _, step = compile_for(Config.from_settings(Config.load("llama3-8b").model_dump(), NARROW, *overrides), gpus)
    return read_hlo(step.as_text()), memory_bytes(step)


def types_on_the_wire(stats, least_bytes):
    return {(c.kind, b.dtype) for c in stats.collectives for b in c.buffers if b.bytes > least_bytes}


@pytest.mark.parametrize(
    "layout",
    [
        {"parallel.fsdp": 8},
        exhaustive({"parallel.data": 8, "model.layers": 28, "train.seq_len": 2048, "model.vocab_size": 32000}),
    ],
    ids=["fsdp", "zero1"],
)
def test_llama3_8b_meets_its_targets(layout):
    rows, stats = read_step("llama3-8b", 8, layout)
    assert 1 <= rows["flops"].ratio <= 1.1
    assert 1 <= rows["bytes"].ratio <= 1.1
    assert rows["weights"].ratio >= 0.8 and abs(rows["estimate"].ratio - 1) < 0.15
    assert types_on_the_wire(stats, 4096) == {("all-gather", "bf16"), ("reduce-scatter", "f32")}
    assert stats.calls[KERNEL] == 4 * 16 * layout.get("model.layers", 32)  # Attention's three and the MLP's, 16 times.
    if "parallel.fsdp" in layout:
        exposed = rows["exposed"]
        assert rows["weights"].ratio >= 0.9
        assert exposed.ours < 3 and abs(exposed.ours - exposed.peer) < 3
        assert exposed.details["compute s"] == pytest.approx(exposed.details["estimated compute s"], rel=0.1)
        assert rows["memory"].ours < 72
        assert not [b for b in stats.buffers if b.shape.count(8192) > 1], "a score matrix"
        assert not [b for b in stats.buffers if 128256 in b.shape and math.prod(b.shape) >= 8192 * 128256], (
            "whole logits"
        )


@pytest.mark.exhaustive
def test_mixtral_8x7b_meets_its_targets():
    rows, stats = read_step("mixtral-8x7b", 32, {"parallel": {"fsdp": 32, "expert": 8}})
    assert rows["memory"].ours < 72 and abs(rows["estimate"].ratio - 1) < 0.15 and rows["weights"].ratio >= 0.8
    assert 1 <= rows["flops"].ratio <= 1.1 and 1 <= rows["bytes"].ratio <= 1.1
    assert stats.calls[KERNEL] == (3 + 2 * (6 + 4)) * 32 * 8  # Attention, and each half's matmuls and permutations.
    wanted = {("all-gather", "bf16"), ("ragged-all-to-all", "bf16"), ("reduce-scatter", "f32")}
    assert types_on_the_wire(stats, 2**20) == wanted


@pytest.mark.exhaustive
def test_nemotron_h_8b_meets_its_targets():
    rows, stats = read_step("nemotron-h-8b", 8, {"parallel.fsdp": 8})
    assert rows["memory"].ours < 72 and abs(rows["estimate"].ratio - 1) < 0.15 and rows["weights"].ratio >= 0.9
    assert 1 <= rows["flops"].ratio <= 1.1 and 1 <= rows["bytes"].ratio <= 1.1 and rows["exposed"].ours < 3
    assert stats.calls[KERNEL] == (24 * 6 + 24 + 4 * 3) * 96  # Scans, MLPs and attention in 96 microbatches.


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("preset", "gpus", "layout"),
    [
        ("gpt-oss-20b", 8, {"parallel": {"fsdp": 8, "expert": 8}}),
        ("gemma3-12b", 8, {"parallel.fsdp": 8}),
        ("qwen3-next-80b-a3b", 32, {"parallel": {"pipeline": 4, "expert": 8}, "train.recompute": "selective"}),
    ],
)
def test_todays_models_fit_with_a_fused_kernel_in_every_layer(preset, gpus, layout):
    train_step, step = compile_for(Config.load(preset, layout), gpus)
    kernels = untried_kernels(train_step)
    print(f"{preset}: {memory_bytes(step) / 2**30:.1f} GiB")
    assert memory_bytes(step) < 72 * 2**30
    assert not [name for name in train_step.kernel_shapes if is_fallback(name, getattr(kernels, name))]


@pytest.mark.exhaustive
def test_scratch_does_not_grow_with_the_experts_at_equal_active_work():
    settings = {"model": {"layers": 2, "moe.width": 128}, "train": {"batch_size": 8, "micro_batch_size": 8}}
    (_, few), (_, many) = (compiled(1, settings, {"model.moe.experts": experts}) for experts in (4, 32))
    assert many - few < 18 * 2 * 28 * 3 * 1024 * 128 + 0.05 * few  # The new weights take 18 bytes each.


@pytest.mark.exhaustive
@pytest.mark.parametrize("scan", [True, False])
def test_recomputation_trades_matmuls_and_kernels_for_memory(scan):
    settings = {"train": {"batch_size": 4, "micro_batch_size": 4, "scan_layers": scan}}
    steps = [compiled(1, settings, {"train.recompute": policy}) for policy in ("none", "selective", "full")]
    # A layer has 4 matmuls and a kernel going forward. Its last matmul is never needed again.
    # Going backward, attention has two kernels, and a third does one of the MLP's matmuls.
    assert [(stats.calls[MATMUL], stats.calls[KERNEL]) for stats, _ in steps] == [(91, 32), (115, 32), (115, 40)]
    assert steps[0][1] > steps[1][1] > steps[2][1]


def test_unrolled_layers_gather_fully_sharded_weights_again_rather_than_keep_them():
    stats, _ = compiled(8, {"parallel.fsdp": 8, "train.batch_size": 8, "train.scan_layers": False})
    gathered, scattered = (
        sum(c.bytes for c in stats.collectives if c.kind == kind) / itemsize
        for kind, itemsize in (("all-gather", 2), ("reduce-scatter", 4))
    )
    assert gathered > 1.9 * scattered


@pytest.mark.exhaustive
def test_bucket_sizes_and_the_reduction_type_reach_the_collectives():
    base = {"parallel": {"data": 2, "fsdp": 2, "tensor": 2}, "train": {"batch_size": 4}}
    merged, _ = compiled(8, base)
    apart, _ = compiled(
        8,
        base,
        {"parallel": {"gather_bucket_mib": 0, "reduce_bucket_mib": 0}, "precision.reduce": "bfloat16"},
        OTHER_OPTIONS,
    )
    for kind in ("all-gather", "reduce-scatter"):
        counts = [sum(c.times for c in stats.collectives if c.kind == kind) for stats in (merged, apart)]
        assert 0 < counts[0] < counts[1]
    types = [
        {b.dtype for c in stats.collectives if c.kind == "reduce-scatter" for b in c.buffers}
        for stats in (merged, apart)
    ]
    assert types == [{"bf16", "f32"}, {"bf16"}]  # Activations are scattered too.


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("preset", "settings", "fused"),
    [
        ("bert-large", {"model.layers": 2}, True),
        ("t5-base", {"model": {"layers": 2, "encoder.layers": 2}}, False),
        ("gpt2-124m", {"model": {"layers": 2, "retro.chunk": 64}}, True),
        (
            "gpt2-124m",
            {"model": {"layers": 2, "vision": {"layers": 2, "width": 768, "heads": 12, "image_token": 7}}},
            True,
        ),
    ],
)
def test_the_other_families_compile_for_h100s(preset, settings, fused):
    layout = {"parallel": {"fsdp": 2, "tensor": 2}, "train": {"batch_size": 16, "micro_batch_size": 4}}
    train_step, step = compile_for(Config.load(preset, settings).override(layout), 4)
    stats = read_hlo(step.as_text())
    assert 0 < modelled_exposure(train_step, step.as_text()).share < 1
    assert bool(stats.calls[KERNEL]) == fused and stats.calls[MATMUL]
