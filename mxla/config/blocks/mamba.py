"""The spec of a Mamba-2 block: its sizes, parameter shapes, FLOPs and activation memory, known without building it.

`layers/mamba.py` builds the block from it, and the planner and the FLOP count read it. Megatron's counterpart of the
block is `MambaMixer`. The names are the paper's: x is the scan's input, z the output gate, B and C the projections into
and out of the state, and dt the time step. `width` is the model's hidden size.
"""

import math
from dataclasses import dataclass
from typing import Self

from mxla.config.blocks.spec import (
    KERNEL_TILE,
    Microbatch,
    Params,
    ParamShape,
    ResidualSpec,
    SavedBytes,
    ShardedSize,
    column_params,
    residual_fields,
    row_params,
)
from mxla.config.model import ModelConfig

_SCAN_FLOPS = 21  # For each token and each element of the state, in Megatron's count.


@dataclass(frozen=True, kw_only=True)
class MambaSpec(ResidualSpec):
    """A Mamba-2 block. A group is the heads that share one B and one C, and tensor parallelism splits by group."""

    name = "mamba"
    kernel = "mamba"
    supports_context_parallel = True

    num_heads: int
    head_dim: int
    num_groups: int
    state_dim: int
    conv_width: int
    conv_bias: bool
    bias: bool  # Whether the input and output projections have biases.
    chunk: int  # Tokens in a chunk of the scan, if it runs on the `xla` backend.
    dt_min: float  # The initial time steps are drawn between these two.
    dt_max: float

    @classmethod
    def of(cls, model: ModelConfig) -> Self:
        """Returns the spec that all the model's Mamba blocks have."""
        mamba = model.mamba
        return cls(
            **residual_fields(model),
            num_heads=mamba.head_count(model.width),
            head_dim=mamba.head_size,
            num_groups=mamba.groups,
            state_dim=mamba.state,
            conv_width=mamba.conv_width,
            conv_bias=mamba.conv_bias,
            bias=model.biased_mamba,
            chunk=mamba.chunk,
            dt_min=mamba.min_step,
            dt_max=mamba.max_step,
        )

    @property
    def inner_dim(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def group_dim(self) -> int:
        """The channels of one group's z, and of its x."""
        return self.inner_dim // self.num_groups

    @property
    def conv_dim(self) -> int:
        """The channels of one group that pass through the convolution: x, B and C."""
        return self.group_dim + 2 * self.state_dim

    @property
    def up_features(self) -> tuple[int, int]:
        """The output shape of the input projection. A group's features are z, x, B, C and dt.

        `layers/mamba.py` splits them in this order, and `ByGroup` in `formats/huggingface` relies on it too.
        """
        return self.num_groups, self.group_dim + self.conv_dim + self.num_heads // self.num_groups

    def branch_params(self) -> Params:
        """Returns the shapes of all parameters but the input norm's.

        `up` and `down` are the input and output projections, `skip` is the paper's D, and `gain` the gated RMSNorm's
        weight. `split` and `tensor_dim` name the dimension that tensor parallelism splits, which counts groups or
        heads.
        """
        params = column_params("up", self.width, self.up_features, split=0, bias=self.bias)
        params["conv"] = ParamShape((self.conv_width, self.num_groups, self.conv_dim), tensor_dim=1)
        if self.conv_bias:
            params["conv_bias"] = ParamShape((self.num_groups, self.conv_dim), tensor_dim=0)
        params |= dict.fromkeys(("dt_bias", "a_log", "skip"), ParamShape((self.num_heads,), tensor_dim=0))
        params["gain"] = ParamShape((self.inner_dim,), tensor_dim=0)
        return params | row_params("down", self.inner_dim, self.width, bias=self.bias)

    def recurrent_state(self) -> int:
        return self.num_heads * self.head_dim * self.state_dim

    def mixing_flops(self, seq_len: int) -> float:
        """Counts the scan's FLOPs per token, forward and backward."""
        return _SCAN_FLOPS * self.inner_dim * self.state_dim

    def sharded_sizes(self) -> list[ShardedSize]:
        """Returns the sizes that the tensor-parallel size must divide."""
        return [ShardedSize("model.mamba.groups", self.num_groups)]

    def saved_bytes(self, batch: Microbatch) -> SavedBytes:
        """Estimates the bytes that one device saves for the backward pass: of the input projection, and of the scan."""
        # The scan saves its output, and one state per chunk of `KERNEL_TILE` tokens.
        scan_channels = self.inner_dim * (1 + self.state_dim / KERNEL_TILE)
        projected = math.prod(self.up_features) + self.output_norm_channels
        return SavedBytes(projections=batch.bytes_of(projected), mixers=batch.bytes_of(scan_channels))
