"""What one layout gives each GPU: its weights, its stages, its tokens and its kernels."""

import collections
import functools
import math
from typing import Any, NamedTuple

from mxla.config import Config
from mxla.config.blocks.spec import Microbatch, ParamShape, SavedBytes
from mxla.kernels.operations import expected_backends
from mxla.kernels.target import Target
from mxla.models.kernel_shapes import model_kernel_shapes
from mxla.planning.shapes import BlockKind, Layer, Shapes, blocks_of
from mxla.sharding.layout import EXPERT_DATA, EXPERT_FSDP, Layout


class Held(NamedTuple):
    """Parameters of one block."""

    whole: float  # While it runs.
    resident: float  # Through a step.
    stored: float  # Between steps.


class PerDeviceShapes:
    """`split` is the layers of each stage."""

    def __init__(self, config: Config, shapes: Shapes, layout: Layout, split: tuple[int, ...], target: Target) -> None:
        self.config, self.shapes, self.layout = config, shapes, layout
        self.kernel_shapes: dict[str, Any] = model_kernel_shapes(
            config.model,
            layout,
            batch=1,
            length=shapes.length,
            dtype=config.precision.compute_type(target.default_dtype),
            packed=config.data.isolate_documents,
            training=True,
        )
        self.kernels = expected_backends(dict(config.kernels), self.kernel_shapes, target)
        self.ranks = layout.site * layout.data * layout.fsdp
        self.stages, self.most, self.staged = _stages(shapes, layout.pipeline, split)
        self.expert_fsdp, self.expert_data = (
            layout.size(x) if layout.has_experts else 1 for x in (EXPERT_FSDP, EXPERT_DATA)
        )
        self.held = {
            kind: Held(*map(sum, zip(*(self._held(x, kind) for x in kind.matrices), strict=True)))
            for kind in shapes.counts
        }
        self.bytes = 4 if config.precision.compute == "float32" else 2
        self.reduce_bytes = {"float32": 4, "bfloat16": 2, None: self.bytes}[config.precision.reduce]

    def local(self, weight: ParamShape) -> list[float]:
        """Its shape while it runs."""
        layout, shape = self.layout, list[float](weight.shape)
        if weight.tensor_dim is not None:
            shape[weight.tensor_dim] /= layout.expert_tensor if weight.expert else layout.tensor
        shape[0] /= layout.expert if weight.expert else 1
        return shape

    def _held(self, weight: ParamShape, kind: BlockKind) -> Held:
        layout, shape = self.layout, self.local(weight)
        fsdp, data = (
            (self.expert_fsdp, self.expert_data) if weight.expert else (layout.fsdp, layout.data * layout.context)
        )
        wanted = [fsdp * data * layout.pipeline] * (kind not in self.staged) + [fsdp * data]
        shards = next((n for n in wanted if any(size % n == 0 for size in shape)), fsdp)
        size = math.prod(shape)
        return Held(size, size / fsdp, size / (shards if self.trains(kind) else fsdp))

    def trains(self, kind: BlockKind) -> bool:
        return not self.config.lora or (kind is self.shapes.table and "embedding" in self.config.lora.unfrozen)

    def total(self, what: str) -> float:
        return sum(count * getattr(self.held[kind], what) for kind, count in self.most.items())

    def microbatches(self, micro: int) -> int:
        return self.config.train.batch_size // (micro * self.ranks)

    def tokens(self, micro: int) -> float:
        return micro * self.shapes.length / self.layout.context

    def stream(self, micro: int) -> float:
        """The bytes of the residual stream."""
        split = self.layout.tensor if self.layout.sequence else 1
        return self.tokens(micro) / split * self.shapes.model.width * self.bytes

    def microbatch(self, micro: int) -> Microbatch:
        """Describes a microbatch of `micro` sequences to a spec."""
        layout = self.layout
        return Microbatch(
            sequences=micro,
            seq_len=self.shapes.length,
            itemsize=self.bytes,
            tensor=layout.tensor,
            context=layout.context,
            expert=layout.expert,
            expert_tensor=layout.expert_tensor,
            expert_buffer=layout.expert_buffer,
        )

    def saved_bytes(self, kind: BlockKind, micro: int) -> SavedBytes:
        """Returns what a block saves for its backward pass besides its input, if nothing is recomputed."""
        return kind.spec.saved_bytes(self.microbatch(micro))


@functools.lru_cache(maxsize=256)
def _stages(
    shapes: Shapes, ranks: int, split: tuple[int, ...]
) -> tuple[list[collections.Counter[Layer]], dict[BlockKind, int], set[BlockKind]]:
    """Returns each stage's layers, the most blocks of each kind on one rank, and the kinds that several ranks have."""
    layers = iter(shapes.layers)
    stages = [collections.Counter(next(layers) for _ in range(count)) for count in split]
    stages[-1].update(shapes.mtp_layers)
    by_rank = [collections.Counter[BlockKind]() for _ in range(ranks)]
    for number, stage in enumerate(stages):
        by_rank[number % ranks].update(blocks_of(stage.elements()))
    # The vocabulary tables are in no stage, and every rank has them.
    most = {kind: max(blocks[kind] for blocks in by_rank) or count for kind, count in shapes.counts.items()}
    return stages, most, {kind for kind, count in shapes.counts.items() if most[kind] < count}
