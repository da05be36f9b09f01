"""The spec of a Gated DeltaNet block: its sizes, parameter shapes, FLOPs and activation memory.

`layers/deltanet.py` builds the block from it, and the planner and the FLOP count read it. Megatron's counterpart of the
block is `GatedDeltaNet`. z is the output gate, b gives the delta rule's step size, and a gives the state's decay.
"""

import math
from dataclasses import dataclass
from typing import Self

from mxla.config.blocks.spec import (
    FLOPS_PER_WEIGHT,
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

CHUNK = 64  # Tokens in a chunk of the delta rule, in every backend.


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(ResidualSpec):
    """A Gated DeltaNet block. A group is one key head with its value heads, and tensor parallelism splits by group."""

    name = "deltanet"
    kernel = "deltanet"
    supports_context_parallel = True

    num_groups: int
    num_heads: int  # Value heads.
    key_dim: int
    value_dim: int
    conv_width: int

    @classmethod
    def of(cls, model: ModelConfig) -> Self:
        """Returns the spec that all the model's Gated DeltaNet blocks have."""
        deltanet = model.deltanet
        return cls(
            **residual_fields(model),
            num_groups=deltanet.key_heads,
            num_heads=deltanet.value_heads,
            key_dim=deltanet.key_size,
            value_dim=deltanet.value_size,
            conv_width=deltanet.conv_width,
        )

    @property
    def group_sizes(self) -> tuple[int, ...]:
        """The channels that one group has of q, k, v, z, b and a, in the order of the input projection's features."""
        heads = self.num_heads // self.num_groups
        return self.key_dim, self.key_dim, heads * self.value_dim, heads * self.value_dim, heads, heads

    @property
    def conv_dim(self) -> int:
        """The channels of one group that pass through the convolution: q, k and v."""
        return sum(self.group_sizes[:3])

    @property
    def up_features(self) -> tuple[int, int]:
        """The output shape of the input projection."""
        return self.num_groups, sum(self.group_sizes)

    def branch_params(self) -> Params:
        """Returns the shapes of all parameters but the block's norms'. `gain` is the gated RMSNorm's weight."""
        params = column_params("up", self.width, self.up_features, split=0, bias=False)
        params["conv"] = ParamShape((self.conv_width, self.num_groups, self.conv_dim), tensor_dim=1)
        params |= dict.fromkeys(("dt_bias", "a_log"), ParamShape((self.num_heads,), tensor_dim=0))
        params["gain"] = ParamShape((self.value_dim,))
        return params | row_params("down", self.num_heads * self.value_dim, self.width, bias=False)

    def recurrent_state(self) -> int:
        return self.num_heads * self.key_dim * self.value_dim

    def mixing_flops(self, seq_len: int) -> float:
        """Counts the convolution, and as Megatron does four multiply-adds for each element of the state."""
        state = self.num_heads * self.key_dim * self.value_dim
        return FLOPS_PER_WEIGHT * (self.conv_width * self.num_groups * self.conv_dim + 4 * state)

    def sharded_sizes(self) -> list[ShardedSize]:
        """Returns the size that the tensor-parallel size must divide."""
        return [ShardedSize("model.deltanet.key_heads", self.num_groups)]

    def saved_bytes(self, batch: Microbatch) -> SavedBytes:
        """Estimates the bytes that one device saves for the backward pass: of the projections, and of the kernel."""
        # For each head the kernel saves its corrected values, two matrices within each chunk, and a state per chunk.
        kernel = self.num_heads * (self.value_dim + 2 * CHUNK + self.key_dim * self.value_dim / CHUNK)
        if batch.context > 1:  # The state's dependence on its first value is scanned beside it.
            kernel *= 1 + self.key_dim / self.value_dim
        projected = math.prod(self.up_features) + self.output_norm_channels
        return SavedBytes(batch.bytes_of(projected + kernel), mixers=batch.bytes_of(self.num_heads * self.value_dim))
