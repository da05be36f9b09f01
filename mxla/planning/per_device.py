"""What one layout gives each GPU: its weights, its stages, its tokens and its kernels."""

import collections
import functools
import math
from typing import Any, NamedTuple

from mxla.config import Config
from mxla.kernels.operations import expected_backends
from mxla.kernels.target import Target
from mxla.models.problems import kernel_problems
from mxla.planning.shapes import Shapes, WeightShape
from mxla.sharding.layout import EXPERT_DATA, EXPERT_FSDP, Layout

TILE = 128  # Rows of an expert's tile, and tokens of a scan's chunk, in the Pallas kernels.


class Held(NamedTuple):
    """Parameters of one block."""

    whole: float  # While it runs.
    resident: float  # Through a step.
    stored: float  # Between steps.


class PerDeviceShapes:
    """`split` is the layers of each stage."""

    def __init__(self, config: Config, shapes: Shapes, layout: Layout, split: tuple[int, ...], target: Target) -> None:
        self.config, self.shapes, self.layout = config, shapes, layout
        self.problems: dict[str, Any] = kernel_problems(
            config.model,
            layout,
            batch=1,
            length=shapes.length,
            dtype=config.precision.compute_type(target.default_dtype),
            packed=config.data.isolate_documents,
            training=True,
        )
        self.kernels = expected_backends(dict(config.kernels), self.problems, target)
        self.ranks = layout.site * layout.data * layout.fsdp
        self.stages, self.most, self.staged = _stages(shapes, layout.pipeline, split)
        self.expert_fsdp, self.expert_data = (
            layout.size(x) if layout.routed else 1 for x in (EXPERT_FSDP, EXPERT_DATA)
        )
        self.held = {
            kind: Held(*map(sum, zip(*(self._held(x, kind) for x in matrices), strict=True)))
            for kind, matrices in shapes.matrices.items()
        }
        self.bytes = 4 if config.precision.compute == "float32" else 2
        self.reduce_bytes = {"float32": 4, "bfloat16": 2, None: self.bytes}[config.precision.reduce]

    def local(self, weight: WeightShape) -> list[float]:
        """Its shape while it runs."""
        layout, shape = self.layout, list[float](weight.shape)
        if weight.split is not None:
            shape[weight.split] /= layout.expert_tensor if weight.expert else layout.tensor
        shape[0] /= layout.expert if weight.expert else 1
        return shape

    def _held(self, weight: WeightShape, kind: str) -> Held:
        layout, shape = self.layout, self.local(weight)
        fsdp, data = (
            (self.expert_fsdp, self.expert_data) if weight.expert else (layout.fsdp, layout.data * layout.context)
        )
        wanted = [fsdp * data * layout.pipeline] * (kind not in self.staged) + [fsdp * data]
        shards = next((n for n in wanted if any(size % n == 0 for size in shape)), fsdp)
        size = math.prod(shape)
        return Held(size, size / fsdp, size / (shards if self.trains(kind) else fsdp))

    def trains(self, kind: str) -> bool:
        return not self.config.lora or (kind == "V" and "embedding" in self.config.lora.unfrozen)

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

    def choices(self, micro: int) -> float:
        """The rows that this GPU's experts get under an even load."""
        moe = self.shapes.model.moe
        return self.tokens(micro) / self.layout.tensor * moe.top_k * self.layout.expert_tensor if moe else 0

    def kept(self, kind: str, micro: int) -> dict[str, float]:
        """The bytes that a block leaves for its backward pass besides its input, if nothing is computed again."""
        model, layout, matrices = self.shapes.model, self.layout, self.shapes.matrices[kind]
        moe, latent, each = model.moe, model.latent, self.tokens(micro) / layout.tensor * self.bytes
        projections, mixers = each * math.prod(matrices[0].shape[1:]), 0.0
        if kind == "*":
            projections *= model.qk_norm and not latent
            projections += each * (model.heads * model.key_size + model.groups * (model.key_size + model.value_size))
            projections += each * (latent.kv_rank + latent.rotary_size + (latent.q_rank or 0)) if latent else 0
            mixers = each * model.heads * (model.value_size + 2)
        elif kind == "M":
            mixers = each * matrices[1].shape[0] * (1 + model.mamba.state / TILE)
        elif kind == "E" and moe:
            local, parts = moe.experts // layout.expert, 1 + model.gated
            most = self.choices(micro) * layout.expert * min(1, local / moe.top_k)
            rows = min(self.choices(micro) * layout.expert_buffer, most) + local * TILE
            projections = rows * (model.width + parts * model.expert_width / layout.expert_tensor) * self.bytes
            projections += each * parts * (moe.shared_width or 0) + 4 * micro * self.shapes.length * moe.experts
        return {"projections": projections, "mixers": mixers}


@functools.lru_cache(maxsize=256)
def _stages(
    shapes: Shapes, ranks: int, split: tuple[int, ...]
) -> tuple[list[collections.Counter], dict[str, int], set]:
    """Each stage's layers, the most blocks of each kind that a rank has, and the kinds that several ranks have."""
    layers = iter(shapes.layers)
    stages = [collections.Counter(next(layers) for _ in range(count)) for count in split]
    stages[-1].update(["J", shapes.layers[-1]] * shapes.model.mtp_layers)
    blocks = ["".join("".join(stage.elements()) for stage in stages[rank::ranks]) for rank in range(ranks)]
    most = {kind: max(own.count(kind) for own in blocks) or count for kind, count in shapes.counts.items()}
    return stages, most, {kind for kind, count in shapes.counts.items() if most[kind] < count}
