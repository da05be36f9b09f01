"""Estimates the time of a train step from the GPU's peak rates, its links and its kernels.

A block's time is the sum of its matmuls, its attention or scan, its memory traffic, and the communication that no
compute hides. Times are in seconds, and cover the forward and the backward pass. No constant was measured with mxla.

The layout search of `mxla plan` calls `step_time`. A *block* is one module of a layer, such as attention or an MLP, and
its `spec` gives its sizes and FLOPs. `shapes.table` is the block that stands for the embedding and the LM head.
`device` is no JAX device, but one GPU's part of the model under the layout: its weights, stages, tokens and kernel
backends. `gpu` has the data sheet's rates, in GB/s: `peer_gbps` to the GPUs of its node, and `network_gbps` to others.
A transfer is *exposed* as far as no compute hides it.

A group's *stride* is the distance between its ranks. The strides assume the order of `AXES` in sharding/layout.py:
tensor-parallel ranks are neighbours, and then come context, FSDP, data, pipeline and site (the data centre).
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from mxla.cluster.gpus import Gpu
from mxla.config.blocks.spec import KERNEL_TILE, ParamShape
from mxla.kernels.attention import xla as xla_attention
from mxla.kernels.attention.backends import AttentionShape
from mxla.kernels.attention.cudnn import MOST_MASK_ENTRIES
from mxla.kernels.moe import xla as xla_experts
from mxla.planning import links, rates
from mxla.planning.memory import layer_saved_bytes
from mxla.planning.per_device import PerDeviceShapes
from mxla.planning.post_training import passes_per_step, rollout_seconds
from mxla.planning.shapes import Layer, PlannedBlock

# The fractions of the hardware's peak rates that are reached, beside those in `rates.py` and `links.py`.
_MASKED_ATTENTION_EFFICIENCY = 0.35  # cuDNN's for packed documents, where it reads the mask as a bias.
_AMPERE_ATTENTION_ON_B200 = 0.15  # The Pallas kernel's tiles are too small to keep a B200's tensor cores busy.
_SCAN_EFFICIENCY = 0.05
_FLOAT32_SLOWDOWN = 15  # Against the 16-bit peak of the tensor cores.
_HALF_SPEED_SIZE = 200  # A matmul with so few rows or columns runs at half its speed.

# Bytes that the `xla` kernels move. Attention's are fitted to steps compiled for an A100.
_SCORE_BYTES = 38  # For each attention score of a tile.
_CHANNEL_BYTES = 118  # For each channel of a tile's queries.
_EXPERT_BYTES = 12  # For each expert weight and tile of rows: two reads, and a sum into the float32 gradient.
_SCAN_BYTES = 20  # For each of the chunk x chunk weights within a chunk of Mamba's scan.

# Memory traffic outside the matmuls and kernels. A sweep reads or writes as many bytes as the array has.
_ACTIVATION_SWEEPS = 6  # Of norms, activation functions and casts, over the activations that a block saves.
_FP8_SWEEPS = 3  # Further ones, to quantize.
_LOGIT_SWEEPS = 5  # Of the cross-entropy, over the logits.
_GRADIENT_SWEEPS = 5  # To accumulate a 16-bit gradient: it is read, and its float32 sum is read and written.
_TABLE_BYTES = 14  # For each parameter of the vocabulary table, to accumulate its gradient.
_FP8_WEIGHT_BYTES = 8  # For each weight, to quantize it.
_UPDATE_BYTES = 20  # For each parameter in the optimizer's update, besides its moments: the weight and its gradient.

_MIN_EXPOSED = 0.15  # The fraction of a transfer's time that counts even when there is enough compute to hide it.
# The next six are fitted to compiled schedules. A block gathers and scatters in each pass, and gathers its input once
# more for a weight's gradient. Left to itself, XLA hides one and a half of those five.
_EXPOSED_TENSOR_COLLECTIVES = 3.5
_EXPOSED_BACKWARD_COLLECTIVES = 0.5  # With `tensor_overlap`, only a layer's first gather has nothing beside it.
_HIDDEN_BY_PARTS = 0.55  # The most of the experts' exchange that `expert_overlap` hides.
_EXPERT_WEIGHTS_COVER = 0.6  # The share of an MoE block's compute that hides FSDP's transfers of its weights.
_COMBINED_COVER = 0.65  # The share of two combined passes' compute that hides their collectives,
_COMBINED_MIN_EXPOSED = 0.08  # and the share of those that it never hides.
_RECOMPUTED_MATMULS = 0.75  # The share of a forward pass's, since a layer's last matmul is not recomputed.
_BLOCK_LAUNCH_SECONDS = 1e-4  # To launch all kernels of a block.


class StepTime(NamedTuple):
    """The seconds of one step, in three parts that add up to it."""

    compute: float
    communication: float  # What no compute hides, transfers to the host included.
    bubble: float  # What a pipeline's ranks spend idle.


class _Cost(NamedTuple):
    """The seconds of a piece of work."""

    compute: float
    communication: float  # What no compute hides.
    transfer: float = 0  # The whole time of the collectives within the layers, hidden or not.


def _exposed(transfer: float, compute: float) -> float:
    """Returns the seconds that a transfer adds when it overlaps with so much compute."""
    return max(_MIN_EXPOSED * transfer, transfer - compute)


def _total(*costs: _Cost) -> _Cost:
    return _Cost(*map(sum, zip(*costs, strict=True)))


class _CostModel:
    """Prices the parts of a step, for one layout, GPU, microbatch size and value of `train.recompute`."""

    def __init__(self, device: PerDeviceShapes, gpu: Gpu, micro_batch_size: int, recompute: str) -> None:
        config = device.config
        precision = config.precision
        self.device = device
        self.gpu = gpu
        self.micro_batch_size = micro_batch_size
        self.tokens = device.tokens(micro_batch_size)
        self.recompute = recompute
        # "selective" runs the matmuls again too. Only "full" also repeats attention or the scan, which `_block` adds.
        self.extra_forward_passes = 0 if recompute == "none" else 1
        self.peak_flops = gpu.tflops * 1e12 / (_FLOAT32_SLOWDOWN if precision.compute == "float32" else 1)
        # Hopper's persistent kernels are slower by the SMs that they leave to NCCL.
        self.kernel_share = 1 - device.layout.nccl_sms / gpu.multiprocessors if gpu.capability == 9 else 1
        self.fp8_fraction = 0.0  # The fraction of the layers that run in FP8.
        if precision.compute == "fp8":
            self.fp8_fraction = 1 - (precision.fp8.first_layers + precision.fp8.last_layers) / config.model.layers
        # An itemsize is the bytes of one element. This is a weight's as it is all-gathered.
        self.gather_itemsize = 1 if precision.fp8.gather else device.itemsize
        # The bytes of a weight's gradient as its matmul writes it, and as it is sent. LoRA freezes the weights.
        self.gradient_itemsize = 0 if config.lora else device.itemsize
        self.reduce_itemsize = 0 if config.lora else device.reduce_itemsize

    def _memory_seconds(self, size: float) -> float:
        """Returns the time to read or write so many bytes of the GPU's memory."""
        return size / (rates.MEMORY * self.gpu.memory_gbps * 1e9)

    def _host_seconds(self, size: float) -> float:
        """Returns the time to copy so many bytes to or from the host."""
        return size / (links.EFFICIENCY * self.gpu.host_gbps * 1e9)

    def _in_node(self, group: int, stride: int) -> int:
        """Counts how many of a group's GPUs share a node, if their ranks are `stride` apart."""
        return min(group, max(self.gpu.node // stride, 1))

    def _ring_seconds(self, size: float, group: int, stride: int) -> float:
        """Returns the time to all-gather or reduce-scatter `size` bytes among `group` GPUs that are `stride` apart."""
        return links.ring_seconds(self.gpu, size, group, self._in_node(group, stride))

    def _all_to_all_seconds(self, size: float, group: int) -> float:
        """Returns the time for each of `group` neighbouring GPUs to deal out `size` bytes, on both kinds of link."""
        return links.all_to_all_seconds(self.gpu, size, group, self._in_node(group, stride=1))

    def _matmul_seconds(self, block: PlannedBlock) -> float:
        """Returns the time of a block's matmuls with weights."""
        device = self.device
        is_table = block is device.shapes.table
        fp8 = 0 if is_table else self.fp8_fraction
        dense_rate = self.peak_flops * rates.MATMUL / (fp8 / rates.FP8_SPEEDUP + 1 - fp8)
        passes = 3.0 if device.trains(block) else 2.0  # Forward, the input's gradient and the weight's gradient.
        if not is_table:
            passes += _RECOMPUTED_MATMULS * self.extra_forward_passes
        # The rows that an MoE block's experts get on this GPU under an even load. Other blocks have 0.
        dispatched_rows = block.spec.dispatched_rows(device.microbatch(self.micro_batch_size))
        total = 0.0
        for weight in block.matrices:
            shape = device.local_shape(weight)
            params = math.prod(shape)
            rate = dense_rate
            if not weight.expert:
                # A weight that tensor parallelism does not split sees only its rank's part of the sequence.
                rows = self.tokens / (device.layout.tensor if weight.tensor_dim is None else 1)
                rows_at_once = rows
            elif device.kernels["moe"] == "xla":  # A loop over tiles. On average an expert's last tile is half empty.
                experts = shape[0]
                rows_at_once = xla_experts.tile_size(round(dispatched_rows / experts))
                rows = dispatched_rows / experts + rows_at_once / 2
                tile_overhead = experts * rates.HOST_WAIT_SECONDS + self._memory_seconds(_EXPERT_BYTES * params)
                total += rows / rows_at_once * tile_overhead
            else:  # One grouped matmul, with the same padding.
                rows = dispatched_rows / shape[0] + device.layout.expert_overlap * KERNEL_TILE / 2
                rows_at_once = rows
                rate *= self.kernel_share * rates.GROUPED_MATMUL / rates.MATMUL
            matrix_shape = shape[1:] if weight.expert else shape
            narrowest = min(matrix_shape[0], math.prod(matrix_shape) / matrix_shape[0])
            slowdown = 1 + _HALF_SPEED_SIZE / rows_at_once + _HALF_SPEED_SIZE / narrowest
            weight_passes = passes + 1 if weight in device.adapted_experts else passes
            total += 2 * weight_passes * rows * params * slowdown / rate
        return total

    def _mixing_seconds(self, block: PlannedBlock) -> float:
        """Returns the time of a block's token mixing, such as attention, in the kernel that this GPU gets."""
        device = self.device
        flops = block.spec.mixing_flops(device.shapes.length) * self.tokens / device.layout.tensor
        if block.spec.kernel == "attention":
            if device.kernels["attention"] == "xla":
                return self._xla_attention_seconds(device.kernel_shape(block), flops)
            return self._fused_attention_seconds(device.kernel_shape(block), flops)
        # Any other mixer is bound by memory as the scan is, and is priced at the scan's rate.
        seconds = flops / (self.peak_flops * _SCAN_EFFICIENCY)
        if block.spec.kernel == "mamba" and device.kernels["mamba"] == "xla":
            scan = device.kernel_shape(block)
            seconds += self._memory_seconds(_SCAN_BYTES * self.tokens * scan.heads * scan.chunk)
        return seconds

    def _attention_compute_seconds(self, shape: AttentionShape, flops: float) -> float:
        """Returns the time of attention's matmuls. The model's `flops` count six, and the backward pass repeats one."""
        return 7 / 6 * flops / (self.peak_flops * rates.attention(shape.key_size))

    def _fused_attention_seconds(self, shape: AttentionShape, flops: float) -> float:
        """Returns the time of the Pallas or cuDNN kernel, which is bound by compute."""
        backend = self.device.kernels["attention"]
        if backend == "pallas" and int(self.gpu.capability) == 10:
            return flops / (self.peak_flops * _AMPERE_ATTENTION_ON_B200)
        if backend == "pallas" and self.gpu.capability != 9:
            flops *= 9 / 7  # Beyond Hopper, dq has a kernel of its own, which repeats two more matmuls.
        if backend == "pallas":
            flops /= self.kernel_share
        if backend != "cudnn" or not shape.packed:
            return self._attention_compute_seconds(shape, flops)
        if self.micro_batch_size * shape.length**2 > MOST_MASK_ENTRIES:
            flops *= 4 / 3  # A mask this large is made in pieces, and then the forward pass runs twice.
        return flops / (self.peak_flops * _MASKED_ATTENTION_EFFICIENCY)

    def _xla_attention_seconds(self, shape: AttentionShape, flops: float) -> float:
        """Returns the time of XLA's loop over tiles of scores, each of which passes through the GPU's memory."""
        seq_len = self.device.shapes.length
        tile = xla_attention.tile_size(shape.length)
        keys_per_query = (seq_len + tile) / 2 if shape.causal else seq_len
        if shape.window:
            keys_per_query = min(shape.window, keys_per_query)
        tiles = shape.length * max(keys_per_query / tile, 1) / tile
        bytes_per_query = _SCORE_BYTES * tile + _CHANNEL_BYTES * shape.key_size
        traffic = tiles * self.micro_batch_size * shape.heads * tile * bytes_per_query
        seconds = max(self._memory_seconds(traffic), self._attention_compute_seconds(shape, flops))
        return seconds + 2 * tiles * rates.HOST_WAIT_SECONDS  # Both passes loop over the tiles.

    def _elementwise_bytes(self, block: PlannedBlock) -> float:
        """Returns the memory traffic of a block's norms, activation functions, casts and gradient accumulation."""
        device = self.device
        # `params.whole` counts the block's weights on one GPU while it runs, and `params.resident` its FSDP shard.
        params = device.block_params[block]
        if block is device.shapes.table:
            logits = _LOGIT_SWEEPS * device.itemsize * self.tokens * params.whole / device.shapes.model.width
            traffic = logits + _TABLE_BYTES * params.whole
        else:
            activations = sum(device.saved_bytes(block, self.micro_batch_size))
            activations += device.hidden_state_bytes(self.micro_batch_size)
            sweeps = _ACTIVATION_SWEEPS + self.extra_forward_passes + _FP8_SWEEPS * self.fp8_fraction
            accumulation = _GRADIENT_SWEEPS * self.gradient_itemsize * params.resident
            quantization = _FP8_WEIGHT_BYTES * self.fp8_fraction * params.whole
            traffic = sweeps * activations + accumulation + quantization
        if device.layout.fsdp > 1 and self.reduce_itemsize > self.gradient_itemsize:
            traffic += (self.gradient_itemsize + self.reduce_itemsize) * params.whole  # Widened before it is sent.
        return traffic

    def _tensor_cost(self, block: PlannedBlock, matmul_seconds: float) -> _Cost:
        """Prices the collectives with which tensor parallelism gathers a block's input and scatters its output."""
        layout = self.device.layout
        if not block.spec.gathers_stream():
            return _Cost(0, 0)
        size = self.tokens * self.device.shapes.model.width * self.device.itemsize
        ring = self._ring_seconds(size, layout.tensor, stride=1)
        transfer = (5 + self.extra_forward_passes) * ring
        pieces = layout.tensor_overlap
        if pieces == 1:
            return _Cost(0, (_EXPOSED_TENSOR_COLLECTIVES + self.extra_forward_passes) * ring, transfer)
        # In a forward pass, all pieces but one have another's matmul beside them.
        forward_matmuls = matmul_seconds / (3 + _RECOMPUTED_MATMULS * self.extra_forward_passes)
        in_pieces = 2 * pieces * self._ring_seconds(size / pieces, layout.tensor, stride=1)
        forward = in_pieces - (1 - 1 / pieces) * min(in_pieces, forward_matmuls)
        backward = max(_EXPOSED_BACKWARD_COLLECTIVES * ring, 3 * ring - 2 * forward_matmuls)
        return _Cost(0, (1 + self.extra_forward_passes / 2) * forward + backward, transfer)

    def _expert_cost(self, block: PlannedBlock, matmul_seconds: float) -> _Cost:
        """Prices the exchange of an MoE block's tokens: a dispatch and a combine in each pass."""
        device = self.device
        layout = device.layout
        rows = block.spec.dispatched_rows(device.microbatch(self.micro_batch_size))
        group = layout.expert * layout.expert_tensor
        if not rows or group == 1:
            return _Cost(0, 0)
        row_bytes = block.spec.dispatched_width * device.itemsize
        dispatches = 2 + self.extra_forward_passes
        if layout.has_two_hops:
            nodes = group // layout.experts_per_host
            across = self.tokens / layout.tensor * layout.hosts_per_token * row_bytes
            combine = links.all_to_all_seconds(self.gpu, across, nodes, in_node=1)
            combine += self._all_to_all_seconds(rows * layout.expert_buffer * row_bytes, layout.experts_per_host)
            dispatch = combine * (1 - self.fp8_fraction / 2)
            # The forwarder copies the rows once more.
            compute = (dispatches + 2) * self._memory_seconds(2 * rows * row_bytes)
        else:
            combine = dispatch = self._all_to_all_seconds(rows * row_bytes, group)
            compute = 0
        transfer = dispatches * dispatch + 2 * combine
        hidden = min(combine, matmul_seconds / 3)  # The weights' gradients run beside the last combine.
        if layout.expert_overlap > 1:
            hidden = max(hidden, min(_HIDDEN_BY_PARTS * transfer, 0.75 * matmul_seconds))
        return _Cost(compute, transfer - hidden, transfer)

    def _context_cost(self, block: PlannedBlock, mixing_seconds: float) -> _Cost:
        """Prices the keys and values that context parallelism sends in both passes, and their gradients."""
        device = self.device
        layout = device.layout
        # `context_channels` counts the key and value channels of a token.
        keys_and_values = layout.context * self.tokens * block.spec.context_channels() / layout.tensor
        if not keys_and_values:
            return _Cost(0, 0)
        rounds = 3 + self.extra_forward_passes
        transfer = rounds * self._ring_seconds(keys_and_values * device.itemsize, layout.context, layout.tensor)
        # Hopper's persistent attention kernel waits for a send that holds any of the SMs that it needs.
        needs_every_sm = device.kernels["attention"] == "pallas" and self.gpu.capability == 9 and not layout.nccl_sms
        overlaps = layout.cp_comm_type == "ring" and not needs_every_sm
        return _Cost(0, _exposed(transfer, mixing_seconds) if overlaps else transfer, transfer)

    def _fsdp_seconds(self, weight: ParamShape) -> float:
        """Returns the time for FSDP to gather a weight for both passes, and to reduce-scatter its gradient."""
        layout = self.device.layout
        size = math.prod(self.device.local_shape(weight)) * (2 * self.gather_itemsize + self.reduce_itemsize)
        group = self.device.expert_fsdp if weight.expert else layout.fsdp
        return self._ring_seconds(size, group, stride=layout.tensor * layout.context * layout.fsdp // group)

    def _fsdp_cost(self, block: PlannedBlock, compute: float) -> _Cost:
        """Prices FSDP's transfers for a block. In a pipeline, only combined passes hide them."""
        layout = self.device.layout
        transfer = sum(self._fsdp_seconds(weight) for weight in block.matrices)
        if layout.expert > 1 and any(weight.expert for weight in block.matrices):
            compute *= _EXPERT_WEIGHTS_COVER  # Collectives run one at a time, and the tokens need theirs too.
        return _Cost(0, transfer if layout.pipeline > 1 else _exposed(transfer, compute), transfer)

    def _block(self, block: PlannedBlock) -> _Cost:
        """Prices one block for one microbatch. The vocabulary table stands for the LM head."""
        mixing = self._mixing_seconds(block)
        if self.recompute == "full":
            mixing *= 1 + 1 / 3  # The forward pass, a third of the work, runs again.
        matmuls = self._matmul_seconds(block)
        compute = matmuls + mixing + self._memory_seconds(self._elementwise_bytes(block)) + _BLOCK_LAUNCH_SECONDS
        return _total(
            _Cost(compute, 0),
            self._tensor_cost(block, matmuls),
            self._expert_cost(block, matmuls),
            self._context_cost(block, mixing),
            self._fsdp_cost(block, compute),
        )

    def _layer(self, layer: Layer, block_costs: Mapping[PlannedBlock, _Cost]) -> _Cost:
        """Prices a layer for one microbatch: its blocks, and its offloaded activations' way to the host and back."""
        compute, communication, transfer = _total(*(block_costs[block] for block in layer))
        if offloaded := self.device.config.offload.activations:
            saved = layer_saved_bytes(self.device, layer, self.micro_batch_size, self.recompute)
            communication += _exposed(self._host_seconds(2 * sum(saved[name] for name in offloaded)), compute)
        return _Cost(compute, communication, transfer)

    def _saved_by_combining(self, layer: _Cost) -> float:
        """Returns the exposed seconds of a layer of the main loop that combined passes hide, in the mean microbatch."""
        layout = self.device.layout
        if not layout.combined_passes:
            return 0.0
        exposed = max(_COMBINED_MIN_EXPOSED * layer.transfer, layer.transfer - _COMBINED_COVER * layer.compute)
        # While the pipeline fills and drains, a pass has no partner.
        combined_share = max(1 - layout.pipeline / self.device.microbatches(self.micro_batch_size), 0)
        return combined_share * max(layer.communication - exposed, 0)

    def _pipeline_send_seconds(self) -> float:
        """Returns the time to send a microbatch's hidden states to the next stage, and their gradient back."""
        layout = self.device.layout
        if layout.pipeline == 1:
            return 0.0
        size = self.device.hidden_state_bytes(self.micro_batch_size)
        return 2 * links.send_seconds(self.gpu, size, leaves_node=layout.size() > self.gpu.node)

    def stages(self) -> list[_Cost]:
        """Prices each pipeline stage for one microbatch. Without a pipeline, the whole model is one stage."""
        device = self.device
        block_costs = {block: self._block(block) for block in device.block_counts}
        layers = {layer: self._layer(layer, block_costs) for layer in set().union(*device.stages)}
        send = self._pipeline_send_seconds()
        # Only the main loop runs combined passes. It has the layers that the most stages have in common.
        main = device.main_stage
        saved_by_combining = sum(self._saved_by_combining(layers[layer]) * count for layer, count in main.items())
        costs = []
        for stage in device.stages:  # Each counts how often it has each distinct layer.
            compute = sum(layers[layer].compute * count for layer, count in stage.items())
            communication = sum(layers[layer].communication * count for layer, count in stage.items())
            if stage >= main:
                communication -= saved_by_combining
            if stage is device.stages[-1]:
                head = block_costs[device.shapes.table]
                compute += head.compute * (1 + device.config.model.mtp_layers)  # MTP runs the head again.
                communication += head.communication
            costs.append(_Cost(compute, communication + send))
        return costs

    def _data_parallel_seconds(self) -> float:
        """Returns the time to gather the weights from the optimizer's shards, and to reduce-scatter the gradients."""
        device = self.device
        layout = device.layout
        seconds = 0.0
        for block, count in device.block_counts.items():
            for weight in block.matrices:
                params = count * math.prod(device.local_shape(weight))
                if weight.expert:
                    params /= device.expert_fsdp
                    group = device.expert_data
                    stride = layout.expert * layout.expert_tensor * device.expert_fsdp
                else:
                    params /= layout.fsdp
                    group = layout.data * layout.context
                    stride = layout.tensor * layout.fsdp
                size = params * (self.gather_itemsize + self.reduce_itemsize)
                seconds += self._ring_seconds(size, group * layout.site, stride)
        return seconds

    def update(self, microbatch_seconds: float) -> _Cost:
        """Prices what happens once a step: the optimizer, and collectives that overlap with one microbatch."""
        config = self.device.config
        if config.lora:  # The adapters are too small to count.
            return _Cost(compute=0, communication=0)
        params = self.device.stored_params  # This GPU's shard of the optimizer's parameters.
        state_itemsize = 4 if config.precision.moments == "bfloat16" else 8  # Both moments.
        if config.precision.master == "remainder":
            state_itemsize += 2  # The low 16 bits of the master weight.
        compute = self._memory_seconds(params * (2 * state_itemsize + _UPDATE_BYTES))
        if config.optimizer.name == "muon":
            newton_schulz_flops = params * 5 * config.optimizer.muon.iterations * config.model.width
            compute += newton_schulz_flops / (self.peak_flops * rates.MATMUL)
        layout = self.device.layout
        communication = self._data_parallel_seconds()
        if layout.pipeline == 1 or layout.pipeline_data_overlap:
            communication = _exposed(communication, microbatch_seconds / layout.pipeline)
        if config.offload.optimizer:
            communication += self._host_seconds(2 * state_itemsize * params)
        return _Cost(compute, communication)


def _schedule_ticks(device: PerDeviceShapes, microbatches: int) -> float:
    """Counts the ticks of a step. In a tick, a rank runs one stage's forward and backward pass, or is idle."""
    ranks = device.layout.pipeline
    chunks = len(device.stages) // ranks
    missing_microbatches = -microbatches % ranks  # The interleaved schedule takes them in groups of `ranks`.
    fill_and_drain = (ranks - 1) / (2 if device.config.parallel.pipeline_schedule == "zero_bubble" else 1)
    return microbatches * chunks + missing_microbatches * (chunks - 1) + fill_and_drain


def step_time(device: PerDeviceShapes, gpu: Gpu, micro_batch_size: int, recompute: str) -> StepTime:
    """Estimates the time of a step, with its parts averaged over the GPUs.

    In a pipeline all ranks keep the pace of a tick's slowest stage, and what they lose counts as bubble.
    """
    costs = _CostModel(device, gpu, micro_batch_size, recompute)
    stages = costs.stages()
    ranks = device.layout.pipeline
    microbatches = device.microbatches(micro_batch_size)
    microbatch_seconds = sum(stage.compute for stage in stages)
    compute = microbatches * microbatch_seconds / ranks
    communication = microbatches * sum(stage.communication for stage in stages) / ranks
    # A stage runs in one of every `chunks` ticks. At worst, each of the slowest stages sets the pace of other ticks.
    chunks = len(stages) // ranks
    tick_seconds = sum(sorted(stage.compute + stage.communication for stage in stages)[-chunks:]) / chunks
    bubble = max(_schedule_ticks(device, microbatches) * tick_seconds - compute - communication, 0)
    update = costs.update(microbatch_seconds)
    count = passes_per_step(device.config)
    compute = count * compute + update.compute + rollout_seconds(device, gpu)
    return StepTime(compute, count * communication + update.communication, count * bubble)
