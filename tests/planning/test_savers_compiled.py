"""FP8 and the memory savers, in steps compiled for H100s."""

import functools

import pytest

from mxla import Config
from mxla.planning.aot_compile import compile_for, hlo_stats
from mxla.training.memory_check import memory_bytes
from tests.support import exhaustive, needs_cuda_wheels

pytestmark = needs_cuda_wheels

MATMUL, FP8, FP8_KERNEL = "__cublas$lt$matmul", "__cublas$lt$matmul$f8", "mosaic_gpu_v2$f8"
NARROW = "model.layers=8 model.width=1024 model.heads=8 model.mlp_width=4096 model.vocab_size=4096 train.seq_len=4096"
ROUTED = "model.layers=4 model.pattern=M*-E model.moe.experts=4 model.kv_heads=null model.latent.kv_rank=256"


@functools.cache
def compiled(gpus, overrides=""):
    base = f"{NARROW} train.batch_size={gpus} train.scan_layers=true"
    train_step, step = compile_for(Config.load("llama3-8b", f"{base} {overrides}".split()), gpus)
    return hlo_stats(train_step, step.as_text()), memory_bytes(step), train_step.sharded_model.parameters


@pytest.mark.exhaustive
def test_fp8_reaches_all_three_matmuls_of_the_chosen_layers_and_the_gathers():
    fp8 = " ".join(f"precision.fp8.{x}" for x in ("recipe=delayed", "gather=true", "first_layers=1", "last_layers=2"))
    stats, *_ = compiled(2, f"parallel.fsdp=2 precision.compute=fp8 {fp8}")
    assert (stats.calls[FP8], stats.calls[MATMUL]) == (5 * 12, 3 * 12 + 3)  # A layer has four, and the head one.
    gathered = sum(c.times * x.bytes for c in stats.collectives for x in c.buffers if x.dtype == "u8")
    assert gathered == 2 * 5 * 16 * 2**20  # Twice for each layer, of 16 Mi weights.


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", ["blockwise", "current"])
def test_latent_attention_mamba_and_experts_are_fp8_too(recipe):
    stats, *_ = compiled(1, f"{ROUTED} precision.compute=fp8 precision.fp8.recipe={recipe}")
    dense, grouped = 3 * (2 + 4 + 2), 6
    assert stats.calls[MATMUL] == 3 + 3 + 2  # The head's, the router's, and the sums of Mamba's decay.
    joined = 2  # XLA joins the projections to the queries and to the latent, and likewise their weights' gradients.
    assert (stats.calls[FP8], stats.calls[FP8_KERNEL]) == (
        (0, dense + grouped) if recipe == "blockwise" else (dense - joined, grouped)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saver", "bytes_a_weight"),
    [
        exhaustive("precision.moments=bfloat16 precision.master=remainder", 4 + 2),
        ("offload.optimizer=true", 8),
        exhaustive("offload.activations=[inputs,projections,mixers]", 6),
    ],
)
def test_a_saver_shows_in_the_compiled_memory(saver, bytes_a_weight):
    (_, plain, parameters), (_, saved, _) = compiled(1), compiled(1, saver)
    assert plain - saved > 0.85 * bytes_a_weight * parameters


@pytest.mark.exhaustive
def test_data_parallelism_holds_the_activations_of_one_microbatch():
    sizes = [compiled(2, f"train.seq_len=16384 model.layers=16 train.batch_size={n}")[1] for n in (2, 4)]
    assert sizes[1] < 1.2 * sizes[0]
