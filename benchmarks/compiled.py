"""Figures read from steps compiled for H100s, on a machine that has none."""

import time
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from benchmarks.measure import Row
from benchmarks.planner import estimate_row
from mxla import Config
from mxla.cluster.gpus import GPUS, NODE
from mxla.config.blocks.layers import trained_blocks
from mxla.config.blocks.mlp import MoeSpec
from mxla.kernels.moe.grouped import TILE
from mxla.models.flops import matmul_flops
from mxla.planning.aot_compile import compile_for, hlo_stats, modelled_exposure
from mxla.planning.exposure import first_group
from mxla.planning.hlo import Collective, HloStats
from mxla.planning.search import estimate_own_layout
from mxla.sharding.layout import EXPERTS, Layout
from mxla.training.memory_check import memory_bytes
from mxla.training.train_step import TrainStep

_MOST_CHOICES = 16
# The share of each kind of traffic that must have a matmul beside it, and its name in a row.
HIDDEN = {
    "weights": (0.7, "weights and gradients"),
    "tensor": (0.7, "tensor parallelism's traffic"),
    "exchange": (0.6, "the exchange of tokens"),
    "ring": (0.7, "the ring's sends"),
}


def _filled_share(collective: Collective, routed_rows: float) -> float:
    """Returns how much of its buffer a collective sends. Both buffers of a forwarder's exchange have spare rows."""
    return min(routed_rows / collective.buffers[0].shape[0], 1) if collective.kind == "ragged-all-to-all" else 1


def _traffic_kind(collective: Collective, layout: Layout) -> str | None:
    """Returns a key of `HIDDEN`, or None for a pipeline's sends and for the routers' small collectives."""
    if collective.kind == "ragged-all-to-all":
        return "exchange"
    if collective.kind == "collective-permute":
        return "ring" if layout.cp_comm_type == "ring" else None
    if list(first_group(collective.text)) == list(range(layout.tensor)):
        return "tensor"
    # A router's collectives carry integers, or a gate for each of a token's choices.
    is_routers = all(buffer.dtype == "s32" or buffer.shape[-1:] <= (_MOST_CHOICES,) for buffer in collective.buffers)
    return None if layout.has_experts and is_routers else "weights"


def _hidden_rows(name: str, layout: Layout, stats: HloStats) -> dict[str, Row]:
    """Returns for each kind of traffic that the step has how much of it runs under a matmul."""
    rows = {}
    for kind, (target, words) in HIDDEN.items():
        collectives = [collective for collective in stats.collectives if _traffic_kind(collective, layout) == kind]
        if all_gb := sum(collective.bytes for collective in collectives) / 1e9:
            hidden_gb = sum(collective.bytes for collective in collectives if collective.overlapped) / 1e9
            if kind == "weights" and layout.fsdp > 1 and not layout.has_experts:
                target = 0.9
            rows[kind] = Row(f"{name}, {words} under a matmul", "GB", hidden_gb, "all", all_gb, target)
    return rows


def _between_nodes_row(name: str, train_step: TrainStep, stats: HloStats) -> Row:
    """Compares the tokens' bytes that leave a node with those of one copy for each chosen expert."""
    config = train_step.config
    assert config.model.moe is not None
    layout = train_step.layout

    def share_leaving(ranks: Sequence[int]) -> float:
        return sum(rank >= NODE for rank in ranks) / len(ranks)

    exchanges = [collective for collective in stats.collectives if collective.kind == "ragged-all-to-all"]
    sent = sum(collective.bytes * share_leaving(first_group(collective.text)) for collective in exchanges)
    layers = sum(isinstance(spec, MoeSpec) for spec in trained_blocks(config.model))
    rows = config.train.batch_size * config.train.seq_len / layout.size() * layers * config.model.moe.top_k
    passes = 4 if config.train.recompute == "none" else 5
    plain = passes * rows * 2 * config.model.width * share_leaving(range(layout.size(EXPERTS)))
    return Row(f"{name}, tokens between nodes", "GB", sent / 1e9, "all_to_all", plain / 1e9, 0.6, at_most=True)


def step_rows(
    name: str, train_step: TrainStep, compiled: jax.stages.Compiled, stats: HloStats, least_bytes: float
) -> dict[str, Row]:
    """Compares a compiled step's memory, matmuls and traffic with their targets, for the mean device.

    `least_bytes` is the traffic that the layout cannot avoid. The load on any experts is taken to be even.
    """
    config = train_step.config
    model = config.model
    layout = train_step.layout
    gpus = layout.size()
    tokens = config.train.batch_size * config.train.seq_len / gpus
    needed = matmul_flops(model) * tokens
    executed = stats.matmul_flops
    routed_rows = 0.0  # Those of one part of a microbatch on one device.
    if model.moe:
        routed_rows = tokens * layout.pipeline / train_step.microbatches / layout.expert_overlap * model.moe.top_k
        padding_rows = model.moe.experts // layout.expert * (TILE - 1)  # Each expert may leave a tile all but empty.
        executed += stats.expert_flops * (routed_rows + padding_rows)
    moved_gb = sum(collective.bytes * _filled_share(collective, routed_rows) for collective in stats.collectives) / 1e9
    exposure = modelled_exposure(train_step, compiled.as_text())
    estimate = estimate_own_layout(config, gpus, GPUS["H100"]).time
    estimated_share = estimate.communication / (estimate.compute + estimate.communication)
    rows = _hidden_rows(name, layout, stats)
    if layout.has_two_hops:
        rows["between nodes"] = _between_nodes_row(name, train_step, stats)
    return rows | {
        "exposed": Row(
            f"{name}, exposed communication, modelled",
            "%",
            100 * exposure.share,
            "the planner's estimate",
            100 * estimated_share,
            details={"compute s": exposure.compute, "estimated compute s": estimate.compute} | exposure.exposed,
        ),
        "memory": Row(f"{name}, memory", "GiB", memory_bytes(compiled) / 2**30, "budget", 72, 1, at_most=True),
        "estimate": estimate_row(name, config, gpus, compiled),
        "flops": Row(f"{name}, matmuls", "PFLOP", executed / 1e15, "model's count", needed / 1e15, 1.1, at_most=True),
        "bytes": Row(f"{name}, collectives", "GB", moved_gb, "analytic minimum", least_bytes / 1e9, 1.1, at_most=True),
    }


def _least_bytes(train_step: TrainStep) -> int:
    """Returns what a device must move in a bfloat16 step whose only axes are `data` or `fsdp`, and `expert`.

    Every weight is gathered in bfloat16, and its gradient scattered in `precision.reduce`. That happens once a step,
    or under FSDP once a microbatch, with one more gather for a layer's backward pass.
    """
    model = train_step.config.model
    layout = train_step.layout
    gradient_itemsize = jnp.dtype(train_step.grad_reduce_dtype).itemsize
    total = 0
    for key, param in train_step.sharded_model.param_specs.items():
        gathers = 2 if layout.fsdp > 1 and key.startswith("layers.") else 1
        local_parameters = param.parameters // (layout.expert if param.expert else 1)
        total += local_parameters * (2 * gathers + gradient_itemsize)
    if layout.fsdp > 1:
        total *= train_step.microbatches
    if model.moe:  # Each routed token is dispatched and combined, in the forward and in the backward pass.
        routed_rows = train_step.micro_batch_size * train_step.config.train.seq_len * model.moe.top_k
        moe_layers = sum(isinstance(spec, MoeSpec) for spec in trained_blocks(model))
        total += train_step.microbatches * moe_layers * 4 * routed_rows * model.width * 2
    return total


def read_step(preset: str, gpus: int, overrides: dict) -> tuple[dict[str, Row], HloStats]:
    """Compiles a step and returns its figures, for a layout with one data-parallel axis and over two microbatches."""
    train_step, compiled = compile_for(Config.load(preset, overrides), gpus)
    stats = hlo_stats(train_step, compiled.as_text())
    layout = train_step.layout
    name = f"{preset}, {'fsdp' if layout.fsdp > 1 else 'data'} {gpus}"
    if layout.expert > 1:
        name += f", expert {layout.expert}"
    return step_rows(name, train_step, compiled, stats, _least_bytes(train_step)), stats


def for_h100s() -> Iterator[Row]:
    """Yields the figures of a dense, a hybrid and two MoE models under FSDP, and the time to compile."""
    jax.config.update("jax_enable_compilation_cache", False)
    jobs = ("llama3-8b", 8, 1), ("nemotron-h-8b", 8, 1), ("mixtral-8x7b", 32, 8), ("qwen3-30b-a3b", 16, 8)
    for preset, gpus, expert in jobs:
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
