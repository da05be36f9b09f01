"""Estimates the time of a step from the GPU's peaks, links and kernels. No constant here was measured with mxla."""

import math
from typing import NamedTuple

from mxla.cluster.gpus import Gpu
from mxla.config.blocks.spec import KERNEL_TILE
from mxla.kernels.attention import xla as xla_attention
from mxla.kernels.attention.cudnn import MOST_MASK_ENTRIES
from mxla.kernels.moe import xla as xla_experts
from mxla.planning.memory import layer_bytes
from mxla.planning.per_device import PerDeviceShapes
from mxla.planning.shapes import BlockKind

# Shares of a peak.
_MATMUL, _FP8_MATMUL, _GROUPED = 0.75, 0.65, 0.85  # The last is of the first two.
_ATTENTION, _SCAN, _MEMORY, _LINK = 0.42, 0.05, 0.8, 0.75
_MASKED_ATTENTION = 0.35  # cuDNN's, which reads the mask as a bias.
# Bytes that the `xla` kernels move, forward and backward. Attention's are fitted to steps compiled for an A100.
_SCORE_BYTES, _CHANNEL_BYTES = 38, 118  # For each score of a tile, and for each channel of its queries.
_EXPERT_BYTES = 12  # For each weight and tile: two reads, and a sum into the float32 gradient.
_SCAN_BYTES = 20  # For each of a chunk's chunk x chunk weights.
_HOST_WAIT = 2e-5  # Of each round of a loop whose length only the device knows.
_HALF_SPEED = 200  # A matmul with so few rows or columns runs at half its speed.
_PASSES, _FP8_PASSES = 6, 3  # Of norms, activations and casts, over what a layer keeps.
_EXPOSED = 0.15  # Of a transfer that runs beside enough work.
_LATENCY, _BLOCK_SECONDS = 2e-5, 1e-4  # Of a collective, and of launching a block's kernels.


class Time(NamedTuple):
    """Seconds of one step."""

    compute: float
    communication: float  # What no work hides, transfers to the host included.
    bubble: float


class _Clock:
    def __init__(self, share: PerDeviceShapes, gpu: Gpu, micro: int, recompute: str) -> None:
        self.share, self.gpu, self.micro, self.recompute = share, gpu, micro, recompute
        self.again, precision = recompute != "none", share.config.precision
        excluded = precision.fp8.first_layers + precision.fp8.last_layers
        self.fp8 = (precision.compute == "fp8") * (1 - excluded / share.config.model.layers)  # A share of the layers.
        self.peak = gpu.tflops * 1e12 / (15 if precision.compute == "float32" else 1)
        self.weight_bytes = 1 if precision.fp8.gather else share.bytes
        # A gradient's, as its matmul writes it and as it travels.
        self.gradient_bytes, self.reduce_bytes = (0, 0) if share.config.lora else (share.bytes, share.reduce_bytes)

    def memory(self, size: float) -> float:
        return size / (_MEMORY * self.gpu.memory_gbps * 1e9)

    def ring(self, size: float, group: int, stride: int) -> float:
        """Gathers or scatters so many bytes among GPUs that are `stride` apart."""
        near = min(group, max(self.gpu.node // stride, 1))
        rate = self.gpu.peer_gbps if near == group else min(self.gpu.peer_gbps, near * self.gpu.network_gbps)
        return (size * (1 - 1 / group) / (_LINK * rate * 1e9) + _LATENCY * math.sqrt(group / near)) * (group > 1)

    def all_to_all(self, size: float, group: int, stride: int) -> float:
        near = min(group, max(self.gpu.node // stride, 1))
        seconds = max((near - 1) / self.gpu.peer_gbps, (group - near) / self.gpu.network_gbps) / group
        return (size * seconds / (_LINK * 1e9) + 2 * _LATENCY) * (group > 1)

    def matmuls(self, kind: BlockKind) -> float:
        share, total = self.share, 0.0
        is_table = kind is share.shapes.table
        fp8 = 0 if is_table else self.fp8
        passes = 3.0 if share.trains(kind) else 2.0
        if self.again and not is_table:
            passes += 0.75
        dispatched_rows = kind.spec.dispatched_rows(share.microbatch(self.micro))
        for weight in kind.matrices:
            shape, rows = (
                share.local(weight),
                share.tokens(self.micro) / (share.layout.tensor if weight.tensor_dim is None else 1),
            )
            rate = self.peak / (fp8 / (2 * _FP8_MATMUL) + (1 - fp8) / _MATMUL)
            at_once = rows
            if weight.expert and share.kernels["moe"] == "xla":
                at_once = xla_experts.tile_size(round(dispatched_rows / shape[0]))
                rows = dispatched_rows / shape[0] + at_once / 2
                total += rows / at_once * (shape[0] * _HOST_WAIT + self.memory(_EXPERT_BYTES * math.prod(shape)))
            elif weight.expert:
                rows = at_once = dispatched_rows / shape[0] + KERNEL_TILE / 2
                rate *= _GROUPED
            inputs = shape[weight.expert]
            narrowest = min(inputs, math.prod(shape[weight.expert :]) / inputs)
            total += 2 * passes * rows * math.prod(shape) * (1 + _HALF_SPEED / at_once + _HALF_SPEED / narrowest) / rate
        return total

    def mixing(self, kind: BlockKind) -> float:
        """Returns the seconds of a block's token mixing, forward and backward, in the kernel that this GPU gets."""
        share = self.share
        flops = kind.spec.mixing_flops(share.shapes.length) * share.tokens(self.micro) / share.layout.tensor
        if kind.spec.kernel == "attention":
            return self._attention(flops)
        # Any other mixer is bound by memory as the scan is, and is priced at the scan's rate.
        seconds = flops / (self.peak * _SCAN)
        if kind.spec.kernel == "mamba" and share.kernels["mamba"] == "xla":
            scan = share.kernel_shapes["mamba"]
            seconds += self.memory(_SCAN_BYTES * share.tokens(self.micro) * scan.heads * scan.chunk)
        return seconds

    def _attention(self, flops: float) -> float:
        share = self.share
        backend, problem = share.kernels["attention"], share.kernel_shapes["attention"]
        if backend != "xla":
            masked = backend == "cudnn" and problem.packed
            if masked and self.micro * problem.length**2 > MOST_MASK_ENTRIES:
                flops *= 4 / 3  # In pieces, the forward pass runs twice.
            return flops / (self.peak * (_MASKED_ATTENTION if masked else _ATTENTION))
        size = xla_attention.tile_size(problem.length)
        keys = min(
            problem.window or math.inf, (share.shapes.length + size) / 2 if problem.causal else share.shapes.length
        )
        tiles = problem.length * max(keys / size, 1) / size
        moved = tiles * self.micro * problem.heads * size * (_SCORE_BYTES * size + _CHANNEL_BYTES * problem.key_size)
        return max(self.memory(moved), flops / (self.peak * _ATTENTION)) + 2 * tiles * _HOST_WAIT

    def block(self, kind: BlockKind) -> tuple[float, float]:
        """One microbatch's work, and its exposed communication."""
        share, layout, model, micro = self.share, self.share.layout, self.share.shapes.model, self.micro
        tokens, held = share.tokens(micro), share.held[kind]
        mixing = self.mixing(kind) * (1 + (self.recompute == "full") / 3)
        if kind is share.shapes.table:
            moved = 5 * share.bytes * tokens * held.whole / model.width + 14 * held.whole
        else:
            kept = sum(share.saved_bytes(kind, micro)) + share.stream(micro)
            passes = _PASSES + self.again + _FP8_PASSES * self.fp8
            moved = passes * kept + 5 * self.gradient_bytes * held.resident + 8 * self.fp8 * held.whole
        if layout.fsdp > 1 and self.reduce_bytes > self.gradient_bytes:  # Each gradient is widened before it travels.
            moved += (self.gradient_bytes + self.reduce_bytes) * held.whole
        work = self.matmuls(kind) + mixing + self.memory(moved) + _BLOCK_SECONDS

        stream, inner = tokens * model.width * share.bytes, layout.tensor * layout.context
        exposed = 0.0
        if kind.spec.gathers_stream():
            exposed = (5 + self.again) * self.ring(stream, layout.tensor, 1) / layout.tensor_overlap
        if dispatched_rows := kind.spec.dispatched_rows(share.microbatch(micro)):
            rows, group = dispatched_rows * model.width * share.bytes, layout.expert * layout.expert_tensor
            exposed += (4 + self.again) * self.all_to_all(rows, group, 1)
        if kind.spec.context_channels() and layout.context > 1:
            keys = layout.context * tokens * kind.spec.context_channels() / layout.tensor
            sent = (3 + self.again) * self.ring(keys * share.bytes, layout.context, layout.tensor)
            exposed += _beside(sent, mixing) if layout.cp_comm_type == "ring" else sent
        sent = sum(
            self.ring(
                math.prod(share.local(x)) * (2 * self.weight_bytes + self.reduce_bytes),
                *((share.expert_fsdp, inner * layout.fsdp // share.expert_fsdp) if x.expert else (layout.fsdp, inner)),
            )
            for x in kind.matrices * (layout.fsdp > 1)
        )
        return work, exposed + (sent if layout.pipeline > 1 else _beside(sent, work))

    def once(self, microbatch: float) -> tuple[float, float]:
        """The optimizer's work, and the communication of resident weights and of offloaded state."""
        share, layout, config = self.share, self.share.layout, self.share.config
        if config.lora:
            return 0, 0
        stored, stride, sent = share.total("stored"), layout.tensor * layout.fsdp, 0.0
        for kind, count in share.most.items():
            for weight in kind.matrices:
                size = count * math.prod(share.local(weight)) / (share.expert_fsdp if weight.expert else layout.fsdp)
                group = share.expert_data if weight.expert else layout.data * layout.context
                apart = layout.expert * layout.expert_tensor * share.expert_fsdp if weight.expert else stride
                sent += self.ring(size * (self.weight_bytes + self.reduce_bytes), group * layout.site, apart)
        state = (4 if config.precision.moments == "bfloat16" else 8) + 2 * (config.precision.master == "remainder")
        work = self.memory(stored * (2 * state + 20))
        if config.optimizer.name == "muon":
            work += stored * 5 * config.optimizer.muon.iterations * config.model.width / (self.peak * _MATMUL)
        hosted = config.offload.optimizer * 2 * state * stored / (_LINK * self.gpu.host_gbps * 1e9)
        return work, (sent if layout.pipeline > 1 else _beside(sent, microbatch)) + hosted


def _beside(transfer: float, work: float) -> float:
    return max(_EXPOSED * transfer, transfer - work)


def step_time(share: PerDeviceShapes, gpu: Gpu, micro: int, recompute: str) -> Time:
    """In a pipeline all ranks keep the slowest stage's pace, and what they lose by that counts as bubble."""
    clock, config, ranks = _Clock(share, gpu, micro, recompute), share.config, share.layout.pipeline
    blocks, layers = {kind: clock.block(kind) for kind in share.most}, {}
    for layer in {layer for stage in share.stages for layer in stage}:
        work, exposed = (sum(blocks[kind][n] for kind in layer) for n in (0, 1))
        kept = layer_bytes(share, layer, micro, recompute) if config.offload.activations else {}
        hosted = 2 * sum(kept[name] for name in config.offload.activations) / (_LINK * gpu.host_gbps * 1e9)
        layers[layer] = work, exposed + _beside(hosted, work)
    works, waits = ([sum(layers[x][n] * count for x, count in stage.items()) for stage in share.stages] for n in (0, 1))
    works[-1] += blocks[share.shapes.table][0] * (1 + config.model.mtp_layers)
    waits[-1] += blocks[share.shapes.table][1]
    far = share.layout.size() > gpu.node
    send = 2 * (share.stream(micro) / (_LINK * 1e9 * (gpu.network_gbps if far else gpu.peer_gbps)) + 5 * _LATENCY)
    waits = [x + send * (ranks > 1) for x in waits]

    count, chunks = share.microbatches(micro), len(share.stages) // ranks
    idle = (ranks - 1) / (2 if config.parallel.pipeline_schedule == "zero_bubble" else 1)
    ticks = count * chunks + -count % ranks * (chunks - 1) + idle
    work, wait = count * sum(works) / ranks, count * sum(waits) / ranks
    update, resident = clock.once(sum(works))
    return Time(
        work + update, wait + resident, max(ticks * max(map(sum, zip(works, waits, strict=True))) - work - wait, 0)
    )
