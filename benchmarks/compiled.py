"""Figures read from steps compiled for H100s, on a machine that has none."""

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
from mxla.training.memory_check import memory_bytes


def read_step(preset: str, gpus: int, overrides: dict) -> tuple[dict[str, Row], HloStats]:
    """For a layout of one data-parallel axis, with more than two microbatches, and an even load on any experts."""
    config = Config.load(preset, overrides)
    program, compiled = compile_for(config, gpus)
    model, layout, tokens = config.model, program.layout, program.micro_batch_size * config.train.seq_len
    microbatches, found, sharded = program.microbatches, hlo_stats(program, compiled.as_text()), layout.fsdp > 1

    # Every weight is gathered in bfloat16 and its gradient scattered in `precision.reduce`: once a
    # step, or, fully sharded, once a microbatch, with one more gather for a layer's backward pass.
    least, gradient_bytes = 0, jnp.dtype(program.grad_reduce_dtype).itemsize
    for key, slot in program.network.param_specs.items():
        gathers = 2 if sharded and key.startswith("layers.") else 1
        least += slot.parameters // (layout.expert if slot.expert else 1) * (2 * gathers + gradient_bytes)
    if sharded:
        least *= microbatches
    executed = found.matmul_flops
    if model.moe:
        # Each choice travels there and back, forward and backward. Each expert may leave a tile all but empty.
        rows = tokens * model.moe.top_k
        layers = sum(isinstance(spec, MoeSpec) for spec in trained_blocks(model))
        least += microbatches * layers * 4 * rows * model.width * 2
        executed += found.expert_flops * (rows + model.moe.experts // layout.expert * (TILE - 1))
    moved = sum(collective.bytes for collective in found.collectives)
    of_weights = [collective for collective in found.collectives if collective.kind != "ragged-all-to-all"]
    hidden, whole = (sum(c.bytes for c in of_weights if c.overlapped or every) for every in (False, True))
    flops = matmul_flops(model) * tokens * microbatches
    name = f"{preset}, {'fsdp' if sharded else 'data'} {gpus}" + f", expert {layout.expert}" * (layout.expert > 1)
    return {
        "memory": Row(f"{name}, memory", "GiB", memory_bytes(compiled) / 2**30, "budget", 72, 1, at_most=True),
        "estimate": estimate_row(name, config, gpus, compiled),
        "flops": Row(f"{name}, matmuls", "PFLOP", executed / 1e15, "model's count", flops / 1e15, 1.1, at_most=True),
        "bytes": Row(f"{name}, collectives", "GB", moved / 1e9, "analytic minimum", least / 1e9, 1.1, at_most=True),
        "overlap": Row(f"{name}, weights and gradients under a matmul", "GB", hidden / 1e9, "all", whole / 1e9, 0.8),
    }, found


def for_h100s() -> Iterator[Row]:
    jax.config.update("jax_enable_compilation_cache", False)
    yield from read_step("llama3-8b", 8, {"parallel.fsdp": 8})[0].values()
    for preset, gpus, expert in (("mixtral-8x7b", 32, 8), ("nemotron-h-8b", 8, 1)):
        start = time.perf_counter()
        yield from read_step(preset, gpus, {"parallel": {"fsdp": gpus, "expert": expert}})[0].values()
        yield Row("time to compile that", "s", time.perf_counter() - start, "limit", 300, 1, at_most=True)
    seconds = []
    for layers in (8, 80):
        jax.clear_caches()
        start = time.perf_counter()
        compile_for(Config.load("llama3-8b", {"parallel.fsdp": 8, "model.layers": layers}), 8)
        seconds.append(time.perf_counter() - start)
    yield Row("time to compile 80 layers", "s", seconds[1], "8 layers", seconds[0], 1.5, at_most=True)
