"""Figures read from steps compiled for many H100s, with pipelines and split sequences."""

import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from benchmarks.measure import Row
from benchmarks.planner import estimate_row
from mxla import Config
from mxla.config.blocks.layers import trained_blocks
from mxla.config.blocks.mlp import MoeSpec
from mxla.kernels.moe.hopper_products import TILE
from mxla.models.flops import matmul_flops
from mxla.planning.aot_compile import compile_for, hlo_stats
from mxla.planning.hlo import HloStats
from mxla.sharding.layout import EXPERT_DATA, REPLICAS
from mxla.training.memory_check import memory_bytes
from mxla.training.train_step import TrainStep

CASES = {
    "llama3-70b": (64, {"parallel": {"pipeline": 4, "tensor": 8}}),
    "deepseek-v3": (1024, {"parallel": {"pipeline": 16, "expert": 64}}),
    "llama3-8b": (32, {"parallel": {"context": 8, "tensor": 4}, "train": {"seq_len": 131072, "batch_size": 8}}),
}


def least_bytes(program: TrainStep, microbatches: int) -> float:
    """What the mean device must move in a bfloat16 step, without `fsdp` and with nothing computed again."""
    model, layout = program.config.model, program.layout
    tokens, blocks = program.micro_batch_size * program.config.train.seq_len // layout.context, trained_blocks(model)
    stream, each = 2 * tokens * model.width, 0.0
    if layout.tensor > 1:
        # A block gathers and scatters the stream each way, and gathers its input again for a weight's gradient.
        each += (5 * len(blocks) + 4) * stream
    # Keys and values go round the ring twice, and their gradients once.
    keys = 2 * tokens * sum(spec.context_channels() for spec in blocks) // layout.tensor
    each += 3 * (layout.context - 1) * keys
    each += 2 * (layout.pipeline * program.config.parallel.pipeline_chunks - 1) * stream / layout.tensor
    if model.moe:  # Each choice travels there and back, forward and backward.
        each += sum(isinstance(spec, MoeSpec) for spec in blocks) * 4 * model.moe.top_k * stream / layout.tensor
    there_and_back = (
        2 + jnp.dtype(program.grad_reduce_dtype).itemsize
    )  # A weight, and its gradient in `precision.reduce`.
    once = sum(
        there_and_back * slot.parameters / (layout.expert if slot.expert else layout.tensor)
        for slot in program.network.param_specs.values()
        if layout.size(EXPERT_DATA if slot.expert else REPLICAS) > 1
    )
    return (microbatches * each + once) / layout.pipeline


def read_layout(preset: str, gpus: int, overrides: dict) -> tuple[dict[str, Row], HloStats]:
    """For the mean device, with an even load on any experts."""
    config = Config.load(preset, overrides)
    program, compiled = compile_for(config, gpus)
    model, layout = config.model, program.layout
    microbatches, found = program.microbatches, hlo_stats(program, compiled.as_text())
    executed, tokens = found.matmul_flops, config.train.batch_size * config.train.seq_len / gpus
    if model.moe:
        rows = tokens * layout.pipeline / microbatches * model.moe.top_k
        executed += found.expert_flops * (rows + model.moe.experts // layout.expert * (TILE - 1))
    moved, least = sum(collective.bytes for collective in found.collectives), least_bytes(program, microbatches)
    name, flops = f"{preset} on {gpus}", matmul_flops(model) * tokens
    return {
        "memory": Row(f"{name}, memory", "GiB", memory_bytes(compiled) / 2**30, "budget", 72, 1, at_most=True),
        "estimate": estimate_row(name, config, gpus, compiled),
        "flops": Row(f"{name}, matmuls", "PFLOP", executed / 1e15, "model's count", flops / 1e15, 1.1, at_most=True),
        "bytes": Row(f"{name}, collectives", "GB", moved / 1e9, "analytic minimum", least / 1e9, 1.1, at_most=True),
    }, found


def for_many_h100s() -> Iterator[Row]:
    jax.config.update("jax_enable_compilation_cache", False)
    for preset, (gpus, overrides) in CASES.items():
        start = time.perf_counter()
        yield from read_layout(preset, gpus, overrides)[0].values()
        yield Row("time to compile that", "s", time.perf_counter() - start, "limit", 300, 1, at_most=True)
