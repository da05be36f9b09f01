"""Estimates what the compiled step needs of one GPU's memory, by part."""

import collections

from mxla.config.training import KEPT
from mxla.kernels.attention.cudnn import MOST_MASK_ENTRIES
from mxla.kernels.attention.xla import tile_size
from mxla.planning.per_device import PerDeviceShapes
from mxla.planning.shapes import Layer

_LOGITS_AT_ONCE = 2**29


def memory_by_part(share: PerDeviceShapes, micro: int, recompute: str) -> dict[str, float]:
    """In GiB."""
    config, layout, size = share.config, share.layout, share.bytes
    precision, microbatches = config.precision, share.microbatches(micro)
    stored, resident = share.total("stored"), share.total("resident")
    tables = _trained_tables(share, "resident")
    packed = precision.fp8.gather
    halved = precision.master == "remainder"
    gathered = stored < resident * 0.99
    copies = resident * gathered + stored * (not halved and size == 2) * (not gathered or layout.pipeline == 1)
    parts = {
        "weights": stored * (2 if halved else 4) + copies * (1 if packed else size) + tables * packed,
        "optimizer": _state(share) * (not config.offload.optimizer),
        # A fully sharded microbatch's gradient, and the last one's reduction, go into stacks of their own.
        "gradients": 4 * resident
        + (layout.pipeline == 1 and microbatches > 1) * max(size * resident * (layout.fsdp > 1), 4 * stored * gathered),
    }
    if config.lora:
        adapters, masters = _adapters(share), _trained_tables(share, "stored")
        parts |= {"weights": size * resident + 6 * adapters + 4 * masters, "gradients": 4 * (adapters + tables)}
    parts |= {"activations": _activations(share, micro, recompute), "scratch": _scratch(share, micro)}
    return {name: x / 2**30 for name, x in parts.items()}


def host_memory(share: PerDeviceShapes, micro: int, recompute: str) -> float:
    """The GiB that one GPU offloads."""
    offload = share.config.offload
    total = _state(share) if offload.optimizer else 0.0
    if offload.activations:
        for layer, count in _in_flight(share, micro)[0].items():
            total += count * sum(layer_bytes(share, layer, micro, recompute)[name] for name in offload.activations)
    return total / 2**30


def _adapters(share: PerDeviceShapes) -> int:
    model, lora = share.config.model, share.config.lora
    return 4 * lora.rank * model.width * len(lora.targets) * len(share.shapes.layers) if lora else 0


def _trained_tables(share: PerDeviceShapes, what: str) -> float:
    table = share.shapes.table
    return share.most[table] * getattr(share.held[table], what) if share.trains(table) else 0


def _state(share: PerDeviceShapes) -> float:
    """The bytes of the moments and remainders."""
    config, precision = share.config, share.config.precision
    trained = _adapters(share) + _trained_tables(share, "stored") if config.lora else share.total("stored")
    moments = 2 - (config.optimizer.name == "muon") * (1 - _trained_tables(share, "resident") / share.total("resident"))
    return trained * (2 * (precision.master == "remainder") + moments * (2 if precision.moments == "bfloat16" else 4))


def layer_bytes(share: PerDeviceShapes, layer: Layer, micro: int, recompute: str) -> dict[str, float]:
    """What a layer keeps for its backward pass, by the names of `offload.activations`."""
    saved = [share.saved_bytes(kind, micro) for kind in layer]
    stream = share.stream(micro)
    sizes = {
        "inputs": stream,
        "projections": sum(block.projections for block in saved) + stream * (len(layer) - 1),
        "mixers": sum(block.mixers for block in saved),
    }
    return {name: sizes[name] for name in KEPT[recompute]}


def _in_flight(share: PerDeviceShapes, micro: int) -> tuple[dict[Layer, float], float]:
    """The most passes of each kind of layer that await their backward pass on a rank, and those of the embedding."""
    ranks, stages = share.layout.pipeline, share.stages
    microbatches = share.microbatches(micro)
    chunks, pools = len(stages) // ranks, collections.defaultdict[Layer, list[float]](lambda: [0.0] * ranks)
    waiting = [min((2 * (len(stages) - 1 - stage) + 1) / chunks, microbatches) for stage in range(len(stages))]
    for stage, layers in enumerate(stages):
        for layer, count in layers.items():
            pools[layer][stage % ranks] += count * waiting[stage]
    return {layer: max(counts) for layer, counts in pools.items()}, waiting[0] * (ranks > 1)


def _activations(share: PerDeviceShapes, micro: int, recompute: str) -> float:
    config, (layers, embeddings) = share.config, _in_flight(share, micro)
    total = 1.5 * share.stream(micro) * share.layout.tensor * embeddings
    unrolled = config.train.scan_layers is False or (config.train.scan_layers is None and share.layout.size() == 1)
    for layer, count in layers.items():
        sizes = layer_bytes(share, layer, micro, recompute)
        own = sum(x for name, x in sizes.items() if name not in config.offload.activations)
        if unrolled and recompute == "none" and not config.offload.activations:
            own *= 1.45  # XLA keeps the norms' and activations' outputs too.
        if config.parallel.pipeline_schedule == "zero_bubble":
            own += 1.5 * sum(layer_bytes(share, layer, micro, "none").values())
        total += count * own
    return total


def _attention_scratch(share: PerDeviceShapes, micro: int) -> float:
    """cuDNN's mask, or three float32 tiles of XLA's scores."""
    backend, problem = share.kernels.get("attention"), share.kernel_shapes.get("attention")
    if problem and backend == "xla":
        return 12 * micro * problem.heads * tile_size(problem.length) ** 2
    if problem and backend == "cudnn" and problem.packed:
        return 2 * min(micro * problem.length**2, MOST_MASK_ENTRIES)
    return 0


def _scratch(share: PerDeviceShapes, micro: int) -> float:
    """The most that the head or one layer needs while it runs."""
    layout, shapes, table = share.layout, share.shapes, share.held[share.shapes.table].whole
    logits = min(share.tokens(micro) * table / shapes.model.width, _LOGITS_AT_ONCE)
    head = share.bytes * logits + 4 * table
    layer = 2 * max(sum(layer_bytes(share, x, micro, "none").values()) for x in set(shapes.layers))
    layer += _attention_scratch(share, micro)
    # Under `fsdp` a whole period's weights are gathered at once, with the next one's, and so are their gradients.
    groups, copies = (shapes.periods, 4) if layout.fsdp > 1 and layout.pipeline == 1 else (set(shapes.layers), 1)
    layer += copies * share.bytes * max(sum(share.held[kind].whole for kind in x) for x in groups)
    if layout.pipeline > 1:
        return head + layer + 6 * table * shapes.model.mtp_layers
    total = max(head, layer) + (layout.fsdp > 1) * share.bytes * table * 2 + 4 * table * shapes.model.tied_head
    if layout.fsdp > 1 and not share.config.lora:  # One layer's gradients are on their way, in their wider type.
        largest = max(sum(share.held[kind].whole for kind in x) for x in set(shapes.layers))
        total += max(share.reduce_bytes - share.bytes, 0) * largest
    return total
