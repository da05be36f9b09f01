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
# A block gathers and scatters in each pass, and gathers its input once more for a weight's gradient. In the compiled
# schedule, the backward pass's matmuls hide one and a half of those five.
_EXPOSED_TENSOR_COLLECTIVES = 3.5
_HIDDEN_BY_PIECES = 0.3  # The most of those that `parallel.tensor_overlap` hides there.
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


def _exposed(transfer: float, compute: float) -> float:
    """Returns the seconds that a transfer adds when it overlaps with so much compute."""
    return max(_MIN_EXPOSED * transfer, transfer - compute)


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
        if self.extra_forward_passes and not is_table:
            passes += 0.75  # Not a whole forward pass, since a layer's last matmul is not recomputed.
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
                rows = dispatched_rows / shape[0] + KERNEL_TILE / 2
                rows_at_once = rows
                rate *= rates.GROUPED_MATMUL / rates.MATMUL
            matrix_shape = shape[1:] if weight.expert else shape
            narrowest = min(matrix_shape[0], math.prod(matrix_shape) / matrix_shape[0])
            slowdown = 1 + _HALF_SPEED_SIZE / rows_at_once + _HALF_SPEED_SIZE / narrowest
            total += 2 * passes * rows * params * slowdown / rate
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

    def _activation_exchange_seconds(self, block: PlannedBlock, mixing_seconds: float) -> float:
        """Returns the exposed time of a block's tensor-, expert- and context-parallel collectives."""
        device = self.device
        layout = device.layout
        width = device.shapes.model.width
        seconds = 0.0
        if block.spec.gathers_stream():  # Tensor parallelism all-gathers its input and reduce-scatters its output.
            collectives = _EXPOSED_TENSOR_COLLECTIVES + self.extra_forward_passes
            ring = self._ring_seconds(self.tokens * width * device.itemsize, layout.tensor, stride=1)
            seconds = collectives * ring * (1 - _HIDDEN_BY_PIECES * (1 - 1 / layout.tensor_overlap))
        if rows := block.spec.dispatched_rows(device.microbatch(self.micro_batch_size)):
            exchanges = 4 + self.extra_forward_passes  # A dispatch and a combine in each pass.
            group = layout.expert * layout.expert_tensor
            seconds += exchanges * self._all_to_all_seconds(rows * width * device.itemsize, group)
        # `context_channels` counts the key and value channels of a token, which context parallelism sends.
        if block.spec.context_channels() and layout.context > 1:
            rounds = 3 + self.extra_forward_passes  # Keys and values travel in both passes, and their gradients once.
            keys_and_values = layout.context * self.tokens * block.spec.context_channels() / layout.tensor
            transfer = rounds * self._ring_seconds(keys_and_values * device.itemsize, layout.context, layout.tensor)
            # Hopper's persistent attention kernel needs every SM, and so waits for a send that holds any.
            is_persistent = device.kernels["attention"] == "pallas" and self.gpu.capability == 9
            overlaps = layout.cp_comm_type == "ring" and not is_persistent
            seconds += _exposed(transfer, mixing_seconds) if overlaps else transfer
        return seconds

    def _fsdp_seconds(self, weight: ParamShape) -> float:
        """Returns the time for FSDP to gather a weight for both passes, and to reduce-scatter its gradient."""
        layout = self.device.layout
        size = math.prod(self.device.local_shape(weight)) * (2 * self.gather_itemsize + self.reduce_itemsize)
        group = self.device.expert_fsdp if weight.expert else layout.fsdp
        return self._ring_seconds(size, group, stride=layout.tensor * layout.context * layout.fsdp // group)

    def _exposed_weight_transfer(self, transfer: float, compute: float) -> float:
        """Returns the exposed time of gathering weights and reducing gradients. A pipeline overlaps neither."""
        return transfer if self.device.layout.pipeline > 1 else _exposed(transfer, compute)

    def _block(self, block: PlannedBlock) -> _Cost:
        """Prices one block for one microbatch. The vocabulary table stands for the LM head."""
        mixing = self._mixing_seconds(block)
        if self.recompute == "full":
            mixing *= 1 + 1 / 3  # The forward pass, a third of the work, runs again.
        elementwise = self._memory_seconds(self._elementwise_bytes(block))
        compute = self._matmul_seconds(block) + mixing + elementwise + _BLOCK_LAUNCH_SECONDS
        communication = self._activation_exchange_seconds(block, mixing)
        if self.device.layout.fsdp > 1:
            transfer = sum(self._fsdp_seconds(weight) for weight in block.matrices)
            # Collectives run one at a time, so the exchange of tokens, and with it the experts, waits for the weights.
            exchanges_tokens = self.device.layout.expert > 1 and any(weight.expert for weight in block.matrices)
            communication += self._exposed_weight_transfer(transfer, 0 if exchanges_tokens else compute)
        return _Cost(compute, communication)

    def _layer(self, layer: Layer, block_costs: Mapping[PlannedBlock, _Cost]) -> _Cost:
        """Prices a layer for one microbatch: its blocks, and its offloaded activations' way to the host and back."""
        compute = sum(block_costs[block].compute for block in layer)
        communication = sum(block_costs[block].communication for block in layer)
        if offloaded := self.device.config.offload.activations:
            saved = layer_saved_bytes(self.device, layer, self.micro_batch_size, self.recompute)
            communication += _exposed(self._host_seconds(2 * sum(saved[name] for name in offloaded)), compute)
        return _Cost(compute, communication)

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
        costs = []
        for stage in device.stages:  # Each counts how often it has each distinct layer.
            compute = sum(layers[layer].compute * count for layer, count in stage.items())
            communication = sum(layers[layer].communication * count for layer, count in stage.items())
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
        communication = self._exposed_weight_transfer(self._data_parallel_seconds(), microbatch_seconds)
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

    In a pipeline all ranks keep the slowest stage's pace, and what they lose by that counts as bubble.
    """
    costs = _CostModel(device, gpu, micro_batch_size, recompute)
    stages = costs.stages()
    ranks = device.layout.pipeline
    microbatches = device.microbatches(micro_batch_size)
    microbatch_seconds = sum(stage.compute for stage in stages)
    compute = microbatches * microbatch_seconds / ranks
    communication = microbatches * sum(stage.communication for stage in stages) / ranks
    tick_seconds = max(sum(stage) for stage in stages)
    bubble = max(_schedule_ticks(device, microbatches) * tick_seconds - compute - communication, 0)
    update = costs.update(microbatch_seconds)
    return StepTime(compute + update.compute, communication + update.communication, bubble)
