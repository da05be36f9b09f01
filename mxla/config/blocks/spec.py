"""The base classes of block specs, and the small types that they use.

A block is one module in a model's sequence, such as attention, an MLP or the embedding. Its spec holds all that is
known of it without building it: sizes, parameter shapes, FLOPs and activation memory. Unlike Megatron's `ModuleSpec`,
it names no class. The module is built from the spec alone. The FLOP count, the checks of the parallel sizes (the
layout) and the planner, which estimates memory and speed, read the same spec.

Specs are frozen and hashable, and blocks with equal specs are compiled as one loop (`lax.scan`). `docs/extending.md`
shows how to add one.
"""

import abc
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self

from mxla.config.model import ModelConfig

# Rows of an expert's tile, and tokens of a scan's chunk, for the estimates. The kernels do not read it: it must equal
# `TILE` in kernels/moe/grouped.py and `CHUNK` in kernels/mamba/hopper_states.py.
KERNEL_TILE = 128
FLOPS_PER_WEIGHT = 6  # A multiplication and an addition, once in the forward pass and twice in the backward pass.


class ParamShape(NamedTuple):
    """The shape of a whole parameter, as a checkpoint stores it, and how devices share it."""

    shape: tuple[int, ...]
    tensor_dim: int | None = None  # The dimension that tensor parallelism splits.
    matmul: bool = False  # It is the weight of a matmul. The planner neglects all other parameters, which are small.
    expert: bool = False  # Expert parallelism splits its first dimension.

    @property
    def size(self) -> int:
        return math.prod(self.shape)


type Params = dict[str, ParamShape]  # By the parameter's path in the module, such as `up.weight`.


def prefixed(prefix: str, params: Params) -> Params:
    """Returns a submodule's parameters under the names that they have in its parent."""
    return {f"{prefix}.{name}": shape for name, shape in params.items()}


def linear_params(name: str, inputs: int, outputs: int, *, bias: bool = False) -> Params:
    """Returns the parameters of a `Linear`, which every device holds whole."""
    params = {f"{name}.weight": ParamShape((inputs, outputs), matmul=True)}
    if bias:
        params[f"{name}.bias"] = ParamShape((outputs,))
    return params


def column_params(name: str, width: int, features: tuple[int, ...], *, split: int, bias: bool) -> Params:
    """Returns the parameters of a `ColumnLinear`, which tensor parallelism splits along `features[split]`.

    It is Megatron's `ColumnParallelLinear`, with an output of the shape `features`, such as (heads, head size).
    """
    params = {f"{name}.weight": ParamShape((width, *features), tensor_dim=1 + split, matmul=True)}
    if bias:
        params[f"{name}.bias"] = ParamShape(features, tensor_dim=split)
    return params


def row_params(name: str, features: int, width: int, *, bias: bool) -> Params:
    """Returns the parameters of a `RowLinear`, which tensor parallelism splits along its input."""
    params = {f"{name}.weight": ParamShape((features, width), tensor_dim=0, matmul=True)}
    if bias:
        params[f"{name}.bias"] = ParamShape((width,))
    return params


# `all_to_all` is tensor and context parallelism together, where the latter deals out the heads as in Ulysses.
type Parallelism = Literal["expert", "expert_tensor", "tensor", "vision_tensor", "all_to_all"]


class ShardedSize(NamedTuple):
    """A size that must divide by the degree of a parallelism. An error names the `setting` that it comes from."""

    setting: str
    size: int
    by: Parallelism = "tensor"


class Microbatch(NamedTuple):
    """A microbatch, and the degrees of the parallelisms among which its activations are divided."""

    sequences: int
    seq_len: int
    itemsize: int  # Bytes of one activation.
    tensor: int
    context: int
    expert: int
    expert_tensor: int
    expert_buffer: float  # The size of a device's MoE dispatch buffer, as a multiple of a balanced load.

    @property
    def tokens(self) -> float:
        """The number of tokens on one context-parallel rank."""
        return self.sequences * self.seq_len / self.context

    def bytes_of(self, channels: float) -> float:
        """Returns one device's bytes of an activation with `channels` per token, split by tensor parallelism."""
        return self.tokens / self.tensor * self.itemsize * channels


class CacheSpec(NamedTuple):
    """The size of the caches for decoding.

    In decoding, `inputs["slots"]` gives each sequence's index into the fixed-size states, and `inputs["table"]` is the
    block table, which lists each sequence's pages of the KV cache.
    """

    slots: int  # Sequences that can hold state of a fixed size, such as Mamba's, at once.
    pages: int  # Pages in the KV cache.
    page: int  # Tokens in a page.
    # If only some layers have a sliding window, those hold only so many pages, and read `inputs["window_table"]`.
    window_pages: int | None = None


class SavedBytes(NamedTuple):
    """What a block saves on one device for its backward pass, besides its input, if nothing is recomputed."""

    projections: float  # Outputs of matmuls, which the layer marks with `save_matmul_output`.
    mixers: float = 0.0  # Outputs of the attention or scan kernel.


@dataclass(frozen=True, kw_only=True)
class NormSpec:
    """RMSNorm or LayerNorm, for any number of channels."""

    kind: Literal["rms", "layer"]
    epsilon: float
    zero_centered: bool = False  # The norm scales by 1 + weight.

    @classmethod
    def of(cls, model: ModelConfig) -> Self:
        """Returns the norm that the model's layers use."""
        return cls(kind=model.norm, epsilon=model.norm_epsilon, zero_centered=model.zero_centered_norm)

    def params(self, name: str, channels: int) -> Params:
        """Returns the shapes of `name.weight` and, for a LayerNorm, of `name.bias`."""
        params = {f"{name}.weight": ParamShape((channels,))}
        if self.kind == "layer":
            params[f"{name}.bias"] = ParamShape((channels,))
        return params


@dataclass(frozen=True, kw_only=True)
class BlockSpec(abc.ABC):
    """The facts of one block. FLOPs are those of one token, forward and backward, in Megatron's convention."""

    # The operation in `mxla.kernels` that the block calls, by the name of its `kernels.*` setting. It needs an entry
    # in `models/kernel_shapes.py`.
    kernel: ClassVar[str | None] = None

    width: int  # The hidden size.
    init_std: float

    @abc.abstractmethod
    def params(self) -> Params:
        """Returns every `nnx.Param` of the block. A test compares them with the built module's."""

    def parameters(self) -> int:
        """Counts the block's parameters."""
        return sum(param.size for param in self.params().values())

    def active_parameters(self) -> int:
        """Counts the parameters that one token uses."""
        return self.parameters()

    def matmul_flops(self) -> int:
        """Counts the FLOPs of the matmuls with weights. By default every token passes through every such weight."""
        return FLOPS_PER_WEIGHT * sum(param.size for param in self.params().values() if param.matmul)

    def mixing_flops(self, seq_len: int) -> float:
        """Counts the FLOPs that mix tokens, such as attention's scores or Mamba's scan."""
        return 0

    def flops(self, seq_len: int) -> float:
        """Counts all FLOPs of one token in a sequence of this length."""
        return self.matmul_flops() + self.mixing_flops(seq_len)

    def sharded_sizes(self) -> list[ShardedSize]:
        """Returns the sizes that a layout must divide."""
        return []

    def fsdp_sizes(self) -> list[int]:
        """Returns sizes such that each of the block's matrices has one of them as a dimension.

        An FSDP degree that divides them all can therefore shard every matrix.
        """
        return [self.width]

    def saved_bytes(self, batch: Microbatch) -> SavedBytes:
        """Estimates the activation memory. There is no default, so a block without it cannot be planned."""
        raise NotImplementedError(f"{type(self).__name__} has no estimate of its activation memory")

    def gathers_stream(self) -> bool:
        """Returns whether tensor parallelism all-gathers the block's input and reduce-scatters its output."""
        return True

    def context_channels(self) -> int:
        """Counts the channels of each token that context parallelism sends to every other rank."""
        return 0

    def dispatched_rows(self, batch: Microbatch) -> float:
        """Counts the token copies that expert parallelism dispatches to one device, if the load is even."""
        return 0

    @property
    def dispatched_width(self) -> int:
        """The channels of each of the `dispatched_rows`."""
        return self.width

    def kv_cache_tokens(self, seq_len: int) -> int:
        """Counts the tokens of a sequence that decoding keeps in the paged KV cache. A state of fixed size has none."""
        return 0

    def recurrent_state(self) -> int:
        """Counts the float32 values that decoding keeps of a sequence, however long it is."""
        return 0

    def cache_expiry(self) -> int | None:
        """Returns the length past which a sequence's earlier tokens give other results, and must be decoded again."""
        return None


@dataclass(frozen=True, kw_only=True)
class ResidualSpec(BlockSpec):
    """A block of a layer, which computes `x + dropout(branch(norm(x)))`, or has its norms elsewhere."""

    name: ClassVar[str]  # Names the block in checkpoints, as in `layers.3.attention`, and in `model.pattern`.
    # Whether the block is right when a device holds only two chunks of each sequence. That is so if it treats each
    # token alone, or fetches what it needs from the other chunks. Without this, `parallel.context` > 1 is refused.
    supports_context_parallel: ClassVar[bool] = False

    norm: NormSpec
    dropout: float = 0.0
    post_norm: bool = False  # The sum starts from `norm(x)` instead of `x`, as in the original BERT.
    output_scale: float = 1  # Scales the initial weights of the output projection.
    input_norm: bool = True
    output_norm: bool = False  # A norm on the branch's output, before the sum.
    residual_scale: float = 1  # Multiplies what is added to the residual stream.

    def in_layer(self, model: ModelConfig, layer: int) -> Self:
        """Returns the spec as it is in the layer of this index. Only a block that differs by layer overrides this."""
        return self

    @property
    def output_norm_channels(self) -> int:
        """The channels of a token that the block saves for the backward pass of any output norm."""
        return self.width * self.output_norm

    @property
    def label(self) -> str:
        """The last part of the block's name in a checkpoint."""
        return self.name

    @property
    def output_std(self) -> float:
        """The standard deviation of the output projection's initial weights."""
        return self.init_std * self.output_scale

    @abc.abstractmethod
    def branch_params(self) -> Params:
        """Returns all parameters but those of the input and output norms."""

    def params(self) -> Params:
        before = self.norm.params("norm", self.width) if self.input_norm else {}
        after = self.norm.params("output_norm", self.width) if self.output_norm else {}
        return before | after | self.branch_params()


def residual_fields(model: ModelConfig) -> dict[str, Any]:
    """Returns the fields that all `ResidualSpec`s of a model's layers have in common."""
    num_blocks = sum(len(names) for names in model.block_names)
    return {
        "width": model.width,
        "init_std": model.matrix_std,
        "norm": NormSpec.of(model),
        "dropout": model.dropout,
        "post_norm": model.bert is not None and model.bert.post_norm,
        "output_scale": num_blocks**-0.5 if model.scaled_init else 1,
        "input_norm": model.block_norms != "output",
        "output_norm": model.block_norms != "input",
        "residual_scale": model.residual_scale,
    }
