"""What one parallel layout gives each GPU: its weights, its pipeline stages, its tokens and its kernels.

The planner's estimates of memory and speed read these counts, and nothing is built for them. A `Layout` has the size of
each kind of parallelism. `Shapes` lists the model's layers, each a tuple of blocks such as attention and an MLP. Equal
blocks are one `PlannedBlock`, which *repeats* once per layer that has it. Its `spec` has its sizes, and its `matrices`
are its matmul weights. `shapes.table` stands for the embedding and the LM head. The `target` is the kind of GPU.
"""

import collections
import functools
import itertools
import math
from typing import Any, NamedTuple

from mxla.config import Config
from mxla.config.blocks.spec import Microbatch, ParamShape, ResidualSpec, SavedBytes
from mxla.config.lora_targets import AdapterTarget, chosen_targets
from mxla.kernels.operations import expected_backends
from mxla.kernels.target import Target
from mxla.models.fusion_shapes import fusion_shapes
from mxla.models.kernel_shapes import CallInput, block_kernel_shape, model_kernel_shapes
from mxla.planning.shapes import Layer, PlannedBlock, Shapes, blocks_of
from mxla.sharding.layout import EXPERT_DATA, EXPERT_FSDP, Layout


class ParamCounts(NamedTuple):
    """How many parameters one GPU holds of some weights, in each of the three forms that weights take in a step."""

    whole: float  # While their block runs: split by tensor and expert parallelism only.
    resident: float  # Throughout a step: also sharded by FSDP.
    stored: float  # Between steps, as the optimizer sees them: also sharded as by Megatron's distributed optimizer.


class PerDeviceShapes:
    """One GPU's part of a model under one layout. In a pipeline, each count is that of the rank with the most.

    Only the weights of matmuls are counted. `split` is the number of layers in each stage, virtual stages included.
    """

    def __init__(self, config: Config, shapes: Shapes, layout: Layout, split: tuple[int, ...], target: Target) -> None:
        self.config = config
        self.shapes = shapes
        self.layout = layout
        self._one_sequence = CallInput(
            sequences=1,
            seq_len=shapes.length,
            dtype=config.precision.compute_type(target.default_dtype),
            packed=config.data.isolate_documents,
            training=True,
            fp8=config.precision.compute == "fp8",
        )
        self.kernel_shapes = model_kernel_shapes(config.model, layout, self._one_sequence)
        self.kernel_shapes |= fusion_shapes(config, layout, target)
        self.kernels = expected_backends(dict(config.kernels), self.kernel_shapes, target)  # By operation.
        self.data_parallel_size = layout.site * layout.data * layout.fsdp  # `site` counts data centres.
        # The FSDP and data-parallel sizes for the experts' weights: what expert parallelism leaves of the devices.
        self.expert_fsdp = layout.size(EXPERT_FSDP) if layout.has_experts else 1
        self.expert_data = layout.size(EXPERT_DATA) if layout.has_experts else 1
        self.itemsize = 4 if config.precision.compute == "float32" else 2  # Of activations, and of weights in use.
        # The bytes per element in which gradients are reduced.
        self.reduce_itemsize = {"float32": 4, "bfloat16": 2, None: self.itemsize}[config.precision.reduce]

        placement = _place_layers(shapes, layout.pipeline, split)
        self.stages = placement.stages
        self.main_stage = placement.main_stage
        self.block_counts = placement.block_counts
        self._staged_blocks = placement.staged_blocks
        self.block_params = {block: self._count_block(block) for block in shapes.counts}  # Of one repeat.
        self.resident_params = sum(n * self.block_params[block].resident for block, n in self.block_counts.items())
        self.stored_params = sum(n * self.block_params[block].stored for block, n in self.block_counts.items())

    def kernel_shape(self, block: PlannedBlock) -> Any:
        """Returns the shape with which the block calls its kernel on one sequence."""
        assert isinstance(block.spec, ResidualSpec)
        return block_kernel_shape(block.spec, self.layout, self._one_sequence)

    def local_shape(self, weight: ParamShape) -> list[float]:
        """Returns a weight's shape while its block runs, after the tensor- and expert-parallel splits."""
        layout = self.layout
        shape = list[float](weight.shape)
        if weight.tensor_dim is not None:
            shape[weight.tensor_dim] /= layout.expert_tensor if weight.expert else layout.tensor
        if weight.expert:
            shape[0] /= layout.expert
        return shape

    def _count_block(self, block: PlannedBlock) -> ParamCounts:
        weights = [self._count_weight(weight, block) for weight in block.matrices]
        return ParamCounts(
            whole=sum(weight.whole for weight in weights),
            resident=sum(weight.resident for weight in weights),
            stored=sum(weight.stored for weight in weights),
        )

    def _count_weight(self, weight: ParamShape, block: PlannedBlock) -> ParamCounts:
        """Counts one GPU's parameters of a weight, in each of its three forms.

        This must follow `runtime/param_specs.py`: a weight is stored sharded over the most axes whose product divides
        one of its dimensions. These include the pipeline ranks, unless the block's repeats are spread over them.
        """
        layout = self.layout
        shape = self.local_shape(weight)
        fsdp = self.expert_fsdp if weight.expert else layout.fsdp
        data = self.expert_data if weight.expert else layout.data * layout.context
        if not self.trains(block):
            shard_counts = []  # A frozen weight has no optimizer state to spread.
        elif block in self._staged_blocks:
            shard_counts = [fsdp * data]
        else:
            shard_counts = [fsdp * data * layout.pipeline, fsdp * data]
        shards = next((count for count in shard_counts if any(dim % count == 0 for dim in shape)), fsdp)
        size = math.prod(shape)
        return ParamCounts(whole=size, resident=size / fsdp, stored=size / shards)

    def adapted_weights(self, block: PlannedBlock) -> list[tuple[ParamShape, list[AdapterTarget]]]:
        """Returns the block's weights that have LoRA adapters, each with what its adapters change."""
        lora = self.config.lora
        if lora is None or not isinstance(block.spec, ResidualSpec):
            return []
        weights = [
            (weight, chosen_targets(f"{block.spec.label}.{name}", weight.shape, self.shapes.model, lora.targets))
            for name, weight in block.spec.params().items()
        ]
        return [(weight, targets) for weight, targets in weights if targets]

    @functools.cached_property
    def adapter_params(self) -> float:
        """The parameters of LoRA's adapters that are resident on one GPU."""
        rank = self.config.lora.rank if self.config.lora else 0
        total = 0.0
        for block, count in self.block_counts.items():
            for weight, targets in self.adapted_weights(block):
                fsdp = self.expert_fsdp if weight.expert else self.layout.fsdp
                for target in targets:
                    shape = self.local_shape(weight._replace(shape=target.shape(weight.shape)))
                    experts, inputs, *outputs = shape if weight.expert else (1, *shape)
                    total += count * experts * rank * (inputs + math.prod(outputs)) / fsdp
        return total

    @functools.cached_property
    def adapted_experts(self) -> set[ParamShape]:
        """The routed experts' weights to which LoRA adds an update. Their full gradients are computed."""
        return {weight for block in self.block_counts for weight, _ in self.adapted_weights(block) if weight.expert}

    def trains(self, block: PlannedBlock) -> bool:
        """Returns whether a block's own weights are trained. LoRA freezes all, unless it unfreezes the embedding."""
        return not self.config.lora or (block is self.shapes.table and "embedding" in self.config.lora.unfrozen)

    def microbatches(self, micro_batch_size: int) -> int:
        """Counts the microbatches of a step, which is the number of gradient accumulation steps."""
        return self.config.train.batch_size // (micro_batch_size * self.data_parallel_size)

    def tokens(self, micro_batch_size: int) -> float:
        """Counts a microbatch's tokens on one context-parallel rank."""
        return micro_batch_size * self.shapes.length / self.layout.context

    def hidden_state_bytes(self, micro_batch_size: int) -> float:
        """Returns one GPU's bytes of the hidden states between two blocks, which sequence parallelism splits."""
        shards = self.layout.tensor if self.layout.sequence else 1
        return self.tokens(micro_batch_size) / shards * self.shapes.model.width * self.itemsize

    def microbatch(self, micro_batch_size: int) -> Microbatch:
        """Returns a microbatch's size and parallel sizes, from which a block's spec estimates its activations."""
        layout = self.layout
        return Microbatch(
            sequences=micro_batch_size,
            seq_len=self.shapes.length,
            itemsize=self.itemsize,
            tensor=layout.tensor,
            context=layout.context,
            expert=layout.expert,
            expert_tensor=layout.expert_tensor,
            expert_buffer=layout.expert_buffer,
        )

    def saved_bytes(self, block: PlannedBlock, micro_batch_size: int) -> SavedBytes:
        """Returns what a block saves for its backward pass besides its input, if nothing is recomputed."""
        return block.spec.saved_bytes(self.microbatch(micro_batch_size))


class _Placement(NamedTuple):
    """Where a pipeline puts the layers."""

    stages: list[collections.Counter[Layer]]  # How often each distinct layer occurs in each stage.
    main_stage: collections.Counter[Layer]  # The stage whose layers, in all stages that have them, are the most.
    block_counts: dict[PlannedBlock, int]  # The most repeats of each block on one rank.
    staged_blocks: set[PlannedBlock]  # The blocks whose repeats are spread over several ranks.


@functools.lru_cache(maxsize=256)
def _place_layers(shapes: Shapes, ranks: int, split: tuple[int, ...]) -> _Placement:
    """Gives stage s the next `split[s]` layers, and deals the stages out to the ranks in turn."""
    layers = iter(shapes.layers)
    stages = [collections.Counter(itertools.islice(layers, count)) for count in split]
    stages[-1].update(shapes.mtp_layers)
    by_rank = [collections.Counter[PlannedBlock]() for _ in range(ranks)]
    for number, stage in enumerate(stages):
        by_rank[number % ranks].update(blocks_of(stage.elements()))
    # The vocabulary tables are in no stage, and every rank has them.
    block_counts = {block: max(blocks[block] for blocks in by_rank) or count for block, count in shapes.counts.items()}
    staged_blocks = {block for block, count in shapes.counts.items() if block_counts[block] < count}
    distinct = {frozenset(stage.items()): stage for stage in stages}.values()
    main_stage = max(distinct, key=lambda main: main.total() * sum(stage >= main for stage in stages))
    return _Placement(stages, main_stage, block_counts, staged_blocks)
