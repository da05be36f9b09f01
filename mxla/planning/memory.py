"""Estimates the memory that the compiled train step needs on one GPU, and what it offloads to the host.

The planner calls it for each layout that it tries. The formulas and their factors were derived from the buffers of
steps compiled for H100s. `docs/planning.md` compares the estimates with those buffers.

`device` describes one GPU's part of the model under a layout, and its `itemsize` is the bytes of the compute dtype. A
*block* is one attention, MLP or Mamba module, and a `Layer` is a tuple of blocks. A *table* is the embedding's or the
LM head's matrix, and `recompute` is a value of `train.recompute`. `device.block_params[block]` counts the parameters of
one such block, and `device.block_counts[block]` how many such blocks the GPU has. Parameters have three forms:

- *Whole*, while their block runs: split only by tensor and expert parallelism.
- *Resident*, throughout a step: also sharded by FSDP.
- *Stored*, as the optimizer holds them: also sharded over data-parallel ranks, as by Megatron's distributed optimizer.
"""

import collections
import math

from mxla.config.training import SAVED_ACTIVATIONS
from mxla.kernels.attention.backends import AttentionShape
from mxla.kernels.attention.cudnn import MOST_MASK_ENTRIES
from mxla.kernels.attention.xla import tile_size
from mxla.planning.per_device import ParamCounts, PerDeviceShapes
from mxla.planning.post_training import extra_bytes
from mxla.planning.shapes import Layer

_GIB = 2**30
_FLOAT32, _BFLOAT16, _FP8 = 4, 2, 1  # Bytes of one number.
_LOGITS_AT_ONCE = 2**29  # The LM head's chunk. `layers/vocabulary.py` has the same constant, but imports Flax.
_UNROLLED_FACTOR = 1.45  # Without a scan over the layers, XLA also keeps the outputs of norms and activation functions.
_ZERO_BUBBLE_FACTOR = 1.5  # What waits for a deferred weight gradient, in units of a layer's saved activations.
_EMBEDDING_FACTOR = 1.5  # What a pipeline keeps for the embedding's backward pass, in units of its output.


def memory_by_part(device: PerDeviceShapes, micro_batch_size: int, recompute: str) -> dict[str, float]:
    """Returns the GiB of weights, optimizer state, gradients, saved activations and scratch space on one GPU."""
    parts = {
        "weights": _weight_bytes(device),
        "optimizer": (0 if device.config.offload.optimizer else _optimizer_bytes(device)) + _average_bytes(device),
        "gradients": _gradient_bytes(device, micro_batch_size),
        "activations": _activation_bytes(device, micro_batch_size, recompute),
        "scratch": _scratch_bytes(device, micro_batch_size),
    }
    changing_params = _trained_tables(device).stored if device.config.lora else device.stored_params
    parts |= extra_bytes(device, changing_params, parts["gradients"] + parts["activations"] + parts["scratch"])
    return {name: size / _GIB for name, size in parts.items()}


def host_memory(device: PerDeviceShapes, micro_batch_size: int, recompute: str) -> float:
    """Returns the GiB of optimizer state and activations that one GPU offloads to the host."""
    offload = device.config.offload
    total = _optimizer_bytes(device) if offload.optimizer else 0.0
    if offload.activations:
        for layer, count in _layers_in_flight(device, micro_batch_size).items():
            saved = layer_saved_bytes(device, layer, micro_batch_size, recompute)
            total += count * sum(saved[name] for name in offload.activations)
    return total / _GIB


def _trained_tables(device: PerDeviceShapes) -> ParamCounts:
    """Counts the parameters of the tables together, or none if they are frozen."""
    table = device.shapes.table
    num_tables = device.block_counts[table] if device.trains(table) else 0
    return ParamCounts(*(num_tables * count for count in device.block_params[table]))


def _gathers_every_step(device: PerDeviceShapes) -> bool:
    """Returns whether the optimizer's shards are smaller than what a step works on, as in ZeRO-1."""
    return device.stored_params < device.resident_params * 0.99


def _weight_bytes(device: PerDeviceShapes) -> float:
    """Returns the bytes of the master weights and of their copies in the compute dtype."""
    precision = device.config.precision
    tables = _trained_tables(device)
    if device.config.lora:
        frozen = device.itemsize * device.resident_params
        return frozen + (_FLOAT32 + _BFLOAT16) * device.adapter_params + _FLOAT32 * tables.stored

    # With remainders, the master weight is the bfloat16 weight. Its lower 16 bits count as optimizer state.
    has_remainders = precision.master == "remainder"
    masters = device.stored_params * (_BFLOAT16 if has_remainders else _FLOAT32)
    gathers = _gathers_every_step(device)
    copied_params = device.resident_params if gathers else 0.0
    needs_cast = not has_remainders and device.itemsize == _BFLOAT16
    if needs_cast and (not gathers or device.layout.pipeline == 1):  # The cast shard lives through the step.
        copied_params += device.stored_params
    if precision.fp8.gather:
        return masters + copied_params * _FP8 + tables.resident  # The tables stay in 16 bits, which is one byte more.
    return masters + copied_params * device.itemsize


def _trained_params(device: PerDeviceShapes) -> float:
    return device.adapter_params + _trained_tables(device).stored if device.config.lora else device.stored_params


def _average_bytes(device: PerDeviceShapes) -> float:
    """Returns the bytes of the weights' moving average, which is never offloaded."""
    return _trained_params(device) * _FLOAT32 if device.config.optimizer.average_decay else 0


def _optimizer_bytes(device: PerDeviceShapes) -> float:
    """Returns the bytes of the optimizer's moments and of the master weights' remainders."""
    config = device.config
    tables = _trained_tables(device)
    moments: float = 2
    if config.optimizer.name == "muon":  # Muon has one moment, but leaves the tables to AdamW.
        moments -= 1 - tables.resident / device.resident_params
    moment_itemsize = _BFLOAT16 if config.precision.moments == "bfloat16" else _FLOAT32
    remainder_itemsize = _BFLOAT16 if config.precision.master == "remainder" else 0
    return _trained_params(device) * (remainder_itemsize + moments * moment_itemsize)


def _gradient_bytes(device: PerDeviceShapes, micro_batch_size: int) -> float:
    """Returns the bytes of the float32 sums of the gradients, and of what is kept beside them."""
    if device.config.lora:
        return _FLOAT32 * (device.adapter_params + _trained_tables(device).resident)
    sums = _FLOAT32 * device.resident_params
    if device.layout.pipeline > 1 or device.microbatches(micro_batch_size) <= 1:
        return sums
    # Gradient accumulation needs one more buffer: for a microbatch's gradient under FSDP, or for the result of the
    # final reduce-scatter. The larger one counts.
    fsdp_microbatch_gradient = device.itemsize * device.resident_params if device.layout.fsdp > 1 else 0
    last_reduction = _FLOAT32 * device.stored_params if _gathers_every_step(device) else 0
    return sums + max(fsdp_microbatch_gradient, last_reduction)


def layer_saved_bytes(device: PerDeviceShapes, layer: Layer, micro_batch_size: int, recompute: str) -> dict[str, float]:
    """Returns the bytes that a layer keeps for one microbatch's backward pass, by kind of activation.

    The kinds are those of `offload.activations`: the layer's `inputs`, the outputs of its matmuls (`projections`), and
    the outputs of attention and of Mamba's scan (`mixers`).
    """
    saved_by_block = [device.saved_bytes(block, micro_batch_size) for block in layer]
    hidden_states = device.hidden_state_bytes(micro_batch_size)
    between_blocks = hidden_states * (len(layer) - 1)
    sizes = {
        "inputs": hidden_states,
        "projections": sum(saved.projections for saved in saved_by_block) + between_blocks,
        "mixers": sum(saved.mixers for saved in saved_by_block),
    }
    return {name: sizes[name] for name in SAVED_ACTIVATIONS[recompute]}


def _microbatches_in_flight(device: PerDeviceShapes, stage: int, micro_batch_size: int) -> float:
    """Counts the most microbatches that have passed a stage and await its backward pass. Without a pipeline it is 1."""
    chunks = len(device.stages) // device.layout.pipeline  # The virtual pipeline size: stages per rank.
    later_stages = len(device.stages) - 1 - stage
    # The schedule's time steps to the last stage and back. A stage takes a new microbatch in one of every `chunks`.
    round_trip = 2 * later_stages + 1 + device.layout.combined_passes
    return min(round_trip / chunks, device.microbatches(micro_batch_size))


def _layers_in_flight(device: PerDeviceShapes, micro_batch_size: int) -> dict[Layer, float]:
    """Counts, for each distinct layer, the most forward passes on one rank that await their backward pass."""
    ranks = device.layout.pipeline
    by_rank = collections.defaultdict[Layer, list[float]](lambda: [0.0] * ranks)
    for stage, layers in enumerate(device.stages):  # A stage holds the count of each distinct layer.
        microbatches = _microbatches_in_flight(device, stage, micro_batch_size)
        for layer, count in layers.items():
            by_rank[layer][stage % ranks] += count * microbatches
    return {layer: max(counts) for layer, counts in by_rank.items()}


def _activation_bytes(device: PerDeviceShapes, micro_batch_size: int, recompute: str) -> float:
    """Returns the bytes of the activations that wait on the GPU for the backward pass."""
    config = device.config
    offloaded = config.offload.activations
    # With `not offloaded` below, this mirrors the default of `train.scan_layers` on GPUs in `training/train_step.py`.
    scans = device.layout.size() > 1 if config.train.scan_layers is None else config.train.scan_layers
    unrolled = not scans and device.layout.pipeline == 1  # A pipeline stage always scans its layers.
    total = 0.0
    if device.layout.pipeline > 1:
        embedding = _EMBEDDING_FACTOR * device.hidden_state_bytes(micro_batch_size) * device.layout.tensor
        total = embedding * _microbatches_in_flight(device, stage=0, micro_batch_size=micro_batch_size)
    for layer, count in _layers_in_flight(device, micro_batch_size).items():
        saved = layer_saved_bytes(device, layer, micro_batch_size, recompute)
        on_gpu = sum(size for name, size in saved.items() if name not in offloaded)
        if unrolled and recompute == "none" and not offloaded:
            on_gpu *= _UNROLLED_FACTOR
        if config.parallel.pipeline_schedule == "zero_bubble":
            on_gpu += _ZERO_BUBBLE_FACTOR * _all_saved_bytes(device, layer, micro_batch_size)
        total += count * on_gpu
    return total


def _all_saved_bytes(device: PerDeviceShapes, layer: Layer, micro_batch_size: int) -> float:
    """Returns all that a layer's backward pass needs of its forward pass, whether it was kept or recomputed."""
    return sum(layer_saved_bytes(device, layer, micro_batch_size, recompute="none").values())


def _scratch_bytes(device: PerDeviceShapes, micro_batch_size: int) -> float:
    """Returns the most temporary memory that the LM head and a layer need while they run."""
    layout = device.layout
    model = device.shapes.model
    table_params = device.block_params[device.shapes.table].whole
    table_gradient = _FLOAT32 * table_params
    logits = min(device.tokens(micro_batch_size) * table_params / model.width, _LOGITS_AT_ONCE)
    head = device.itemsize * logits + table_gradient
    layer = _layer_scratch_bytes(device, micro_batch_size)
    if layout.pipeline > 1:  # The head and the layers run in one loop, and do not share their buffers.
        # Each head keeps its table's gradient for the backward pass, and with combined passes that of two microbatches.
        saved_tables = device.itemsize * table_params * (1 + model.mtp_layers) * (1 + layout.combined_passes)
        return head + layer + saved_tables

    total = max(head, layer)
    if layout.fsdp > 1:
        total += device.itemsize * table_params * 2  # Two gathered copies of a table.
    if model.tied_head:
        total += table_gradient  # The head's gradient waits for the embedding's.
    if layout.fsdp > 1 and not device.config.lora:  # One layer's gradients are being reduced, in their wider dtype.
        extra_itemsize = max(device.reduce_itemsize - device.itemsize, 0)
        total += extra_itemsize * _most_params(device, set(device.shapes.layers))
    return total


def _layer_scratch_bytes(device: PerDeviceShapes, micro_batch_size: int) -> float:
    """Returns the most temporary memory of a layer's backward pass: activations, their gradients, and weights."""
    layers = set(device.shapes.layers)
    total = 2 * max(_all_saved_bytes(device, layer, micro_batch_size) for layer in layers)
    total += _attention_scratch_bytes(device, micro_batch_size)
    # With LoRA, each of these has an updated copy and a gradient.
    total += 2 * device.itemsize * sum(math.prod(device.local_shape(weight)) for weight in device.adapted_experts)
    if device.layout.fsdp > 1 and device.layout.pipeline == 1:
        # A period is the repeating pattern of layers that one iteration of the loop over the layers runs. FSDP gathers
        # a whole period at once, and prefetches the next. Both have gradients too, which makes four copies.
        return total + 4 * device.itemsize * _most_params(device, device.shapes.periods)
    return total + device.itemsize * _most_params(device, layers)


def _most_params(device: PerDeviceShapes, groups: set[Layer]) -> float:
    """Counts the gathered parameters of the largest of these groups of blocks."""
    return max(sum(device.block_params[block].whole for block in group) for group in groups)


def _attention_scratch_bytes(device: PerDeviceShapes, micro_batch_size: int) -> float:
    """Returns the bytes of three float32 tiles of XLA's scores, or of cuDNN's mask for packed documents."""
    backend = device.kernels.get("attention")

    def scratch_bytes(shape: AttentionShape) -> float:
        if backend == "xla":
            return 3 * _FLOAT32 * micro_batch_size * shape.heads * tile_size(shape.length) ** 2
        if backend == "cudnn" and shape.packed:
            return _BFLOAT16 * min(micro_batch_size * shape.length**2, MOST_MASK_ENTRIES)
        return 0

    return max(map(scratch_bytes, device.kernel_shapes.get("attention", ())), default=0)
