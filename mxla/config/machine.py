"""How the work is laid on the devices."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from mxla.config.section import Count, Natural, OneOrMany, Positive, Section

_OF_THE_SPLIT = ("pipeline_split", "first_stage_layers", "last_stage_layers")


class ParallelConfig(Section):
    data: Count | None = None
    """Data parallelism, with master weights and optimizer state sharded. Default: the devices left."""
    fsdp: Count = 1
    """Data parallelism with weights and gradients sharded too."""
    tensor: Count = 1
    """Tensor parallelism over heads, MLP width and vocabulary."""
    sequence: bool = True
    """Split the residual stream's sequence among the tensor-parallel devices."""
    tensor_overlap: Count = 1
    """Pieces into which each projection is cut, so that one's communication runs under another's matmul."""
    vision_tensor: Count | None = None
    """Tensor parallelism in the ViT and the projector. The rest of `tensor` splits the tiles. Default: `tensor`."""
    context: Count = 1
    """Context parallelism: splits each sequence, in attention and Mamba too."""
    context_exchange: Literal["ring", "all_gather", "all_to_all"] | None = None
    """How attention reaches the rest of the sequence. Default: `ring`, or in a pipeline `all_gather`."""
    pipeline: Count = 1
    """Pipeline parallelism: splits the layers."""
    pipeline_chunks: Count = 1
    """Stages on each pipeline rank. More than 1 interleaves them, which shortens the bubble."""
    pipeline_schedule: Literal["1f1b", "zero_bubble"] = "1f1b"
    """`zero_bubble` puts off the weights' gradients to fill idle time, and takes more memory."""
    pipeline_split: Literal["flops", "even", "even_with_ends"] = "flops"
    """Gives the stages equal FLOPs, equal layers, or equal layers with the embedding and the head as one each."""
    first_stage_layers: Count | None = None
    """Layers of the first pipeline rank, over all its chunks. The ranks between share the rest equally."""
    last_stage_layers: Count | None = None
    """The same for the last rank."""
    stage_layers: Annotated[tuple[Natural, ...], OneOrMany] = ()
    """The layers of every stage, in the model's order."""
    pipeline_overlap: bool = False
    """On GPUs, sends run under the opposite pass. Off by default, since it is untried with NCCL."""
    expert: Count = 1
    """Expert parallelism. It folds onto the devices of the other axes, and adds none."""
    expert_tensor: Count | None = None
    """Tensor parallelism within each expert, folded likewise. Default: 1 with `expert`, else `tensor`."""
    dispatcher: Literal["all_to_all", "all_gather", "once_per_device"] = "all_to_all"
    """How tokens reach their experts."""
    expert_buffer: Positive = 1.25
    """Rows that a device's experts take in one round, as a multiple of an even load. More take further rounds."""
    gather_bucket_mib: Natural = 1024
    """On GPUs, gathers that can run together are merged up to this size."""
    reduce_bucket_mib: Natural = 1024
    """The same for reductions."""
    sites: Count = 1
    """Data centres, each with an equal share of the devices."""
    across_sites: Literal["data", "pipeline"] = "data"
    """The one axis that crosses them."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        of_pipeline = ("pipeline_chunks", "pipeline_schedule", "pipeline_overlap", "stage_layers", *_OF_THE_SPLIT)
        self._only_with(self.pipeline > 1, "pipeline", *of_pipeline)
        self._only_with(self.context > 1, "context", "context_exchange")
        self._only_with(self.tensor > 1 and self.sequence, "tensor and sequence", "tensor_overlap")
        self._only_with(self.sites > 1, "sites", "across_sites")
        if self.tensor % (self.vision_tensor or 1):
            raise ValueError(f"vision_tensor={self.vision_tensor} must divide tensor={self.tensor}")
        ends = self.first_stage_layers or self.last_stage_layers
        if sum(map(bool, (self.stage_layers, ends, self.pipeline_split != "flops"))) > 1:
            raise ValueError("set only one of pipeline_split, stage_layers, and the first and last stages' layers")
        if self.pipeline > 1 and self.context_exchange == "ring":
            raise ValueError(
                "a ring needs all ranks in step, and pipeline stages are not: "
                "use context_exchange=all_gather or all_to_all"
            )
        if (size := getattr(self, self.across_sites)) and size % self.sites:
            raise ValueError(f"{self.across_sites}={size} crosses the sites, so it must divide by sites={self.sites}")
        return self


class ClusterConfig(Section):
    join_seconds: Positive = Field(default=300, le=1e6)
    """Longest wait for all processes to start."""
    wait_seconds: Positive = Field(default=3600, le=1e6)
    """Deadline of each phase of the start-up, an evaluation and a save. One process alone prepares data without any."""
    step_seconds: Positive | None = None
    """Deadline of each step after the second. Default: ten times the longest so far, and at least 300."""
    probe_every: Natural = 200
    """Steps between timings of a matmul on each device, which find a slow one. 0 turns them off."""


class KernelsConfig(Section):
    attention: Literal["auto", "pallas", "cudnn", "cudnn_packed", "xla"] = "auto"
    """`auto` takes the fastest one that gives the right values and gradients."""
    encoder: Literal["auto", "pallas", "cudnn", "xla"] = "auto"
    """The same for cross-attention, and for attention in the encoders of T5, RETRO and vision-language models."""
    moe: Literal["auto", "pallas", "xla"] = "auto"
    """The same for the experts' grouped matmuls and the permutation of their rows."""
    mamba: Literal["auto", "pallas", "xla"] = "auto"
    """The same for Mamba's scan."""
