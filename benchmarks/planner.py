"""The planner's estimates, beside compiled memory and published speeds."""

from collections.abc import Iterator

import jax

import mxla
from benchmarks.measure import Row
from mxla import Config
from mxla.cluster.gpus import GPUS
from mxla.planning.aot_compile import compile_for
from mxla.planning.search import estimate_own_layout
from mxla.training.memory_check import memory_bytes

# A preset, a number of H100s and overrides. The benchmarks `compiled` and `scaled` add six more.
LAYOUTS = [
    ("llama3.2-1b", 1, ""),
    ("gpt2-124m", 8, ""),
    ("llama2-7b", 8, ""),
    ("llama3-8b", 8, "parallel.tensor=4"),
    ("llama3-8b", 8, "parallel.pipeline=4"),
    ("llama3-8b", 16, "parallel.fsdp=8 train.recompute=selective train.micro_batch_size=2"),
    ("qwen3-8b", 16, "parallel.context=2 parallel.fsdp=8 train.seq_len=32768 train.recompute=full"),
    ("nemotron4-15b", 16, "parallel.tensor=2 parallel.fsdp=8"),
    ("llama3-70b", 64, "parallel.pipeline=4 parallel.tensor=8 parallel.pipeline_chunks=4"),
    ("llama3-70b", 64, "parallel.fsdp=64 train.recompute=full"),
    ("mixtral-8x7b", 64, "parallel.pipeline=4 parallel.expert=8"),
    ("qwen3-30b-a3b", 32, "parallel.fsdp=32 parallel.expert=8"),
    ("qwen3-30b-a3b", 32, "parallel.tensor=2 parallel.expert=16 train.recompute=selective"),
    ("mamba2-370m", 8, ""),
    ("nemotron-h-8b", 8, "parallel.tensor=4"),
    *(
        ("llama3-8b", 8, f"parallel.fsdp=8 {saver}")
        for saver in (
            "precision.moments=bfloat16",
            "precision.master=remainder",
            "offload.optimizer=true",
            "offload.activations=projections",
            "optimizer.name=muon",
            "precision.compute=fp8 precision.fp8.gather=true",
        )
    ),
]
# A preset, a number of H100s, the precision, who published the speed, its key in a plan's layout, and its value.
PUBLISHED = [
    ("llama2-7b", 8, "bfloat16", "MaxText", "tokens_per_second_per_gpu", 11361),
    ("llama3-8b", 8, "fp8", "Megatron-Bridge", "tokens_per_second_per_gpu", 14451),
    ("mixtral-8x7b", 64, "bfloat16", "Megatron Core 0.9", "tflops_per_gpu", 468),
    ("deepseek-v3", 1024, "fp8", "Megatron-Bridge", "tokens_per_second_per_gpu", 1297),
]


def estimate_row(name: str, config: Config, gpus: int, compiled: jax.stages.Compiled) -> Row:
    """Compares the estimated memory of a config's layout with that of its step compiled for H100s."""
    estimate = estimate_own_layout(config, gpus, GPUS["H100"]).memory_gib
    return Row(f"{name}, estimated memory", "GiB", estimate, "compiled", memory_bytes(compiled) / 2**30)


def memory() -> Iterator[Row]:
    """Compiles each of `LAYOUTS`, and yields its estimated memory beside the compiled one."""
    for preset, gpus, overrides in LAYOUTS:
        config = Config.load(preset, overrides.split())
        _, compiled = compile_for(config, gpus)
        yield estimate_row(f"{preset} on {gpus} {overrides}".strip(), config, gpus, compiled)
        jax.clear_caches()


def speed() -> Iterator[Row]:
    """Yields the estimated speed of the planner's best layout beside each of `PUBLISHED`."""
    for preset, gpus, compute, framework, figure, published in PUBLISHED:
        best = mxla.plan(preset, gpus=f"{gpus}xH100", overrides={"precision.compute": compute})["layouts"][0]
        unit = "TFLOP/s" if figure == "tflops_per_gpu" else "tokens/s"
        name = f"{preset} in {compute} on {gpus}, estimated"
        yield Row(name, unit, best[figure], framework, published, details={"layout": " ".join(best["overrides"])})
