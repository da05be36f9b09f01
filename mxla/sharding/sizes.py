"""Checks that a layout suits the model, the sequence length and the batch, and chooses the microbatch size.

These are the divisibility checks of Megatron's `validate_args` and `TransformerConfig`. A `Layout` holds the size of
each kind of parallelism. A block is a part of a layer, such as attention or an MLP, and its spec holds its sizes.
"""

import contextlib
import math
from collections.abc import Callable

from mxla.config import Config
from mxla.config.blocks.encoder import encoder_spec, image_specs, sequence_lengths
from mxla.config.blocks.layers import distinct_specs
from mxla.config.blocks.spec import BlockSpec, Parallelism
from mxla.config.machine import ParallelConfig
from mxla.config.model import ModelConfig
from mxla.errors import InputError
from mxla.sharding.layout import BATCH, Layout, make_layout

_ROLLOUT_TOKENS = 4096  # The most in a microbatch of GRPO, by default.


def require_divisible(name: str, size: int, by_name: str, by: int) -> None:
    """Refuses a setting `name` that does not divide by the setting `by_name`, and suggests values for both."""
    if size % by == 0:
        return
    below = size // by * by
    options = " or ".join(str(multiple) for multiple in (below, below + by) if multiple)
    divisors = [n for n in range(1, min(size, 2 * by) + 1) if size % n == 0]
    raise InputError(
        f"{name}={size} does not divide by {by_name}={by}. Make that one of {divisors} or, "
        f"unless saved weights fix it, use {name}={options}."
    )


def check_model(config: ModelConfig, layout: Layout) -> None:
    """Refuses a layout that one of the model's blocks does not support, or that does not divide a size it shards."""
    _check_context_parallel(config, layout)
    specs: list[BlockSpec] = list(distinct_specs(config))
    if encoder := encoder_spec(config):
        specs += [encoder, *image_specs(config)]
    # All-to-all context parallelism (Ulysses) splits the heads further, on top of tensor parallelism.
    head_ranks = layout.tensor * layout.cp_size if layout.cp_comm_type == "all_to_all" else 1
    # Each parallelism's name in a message and its degree, in the order in which they are checked.
    degrees: dict[Parallelism, tuple[str, int]] = {
        "expert": ("parallel.expert", layout.expert),
        "expert_tensor": ("parallel.expert_tensor", layout.expert_tensor),
        "tensor": ("parallel.tensor", layout.tensor),
        "vision_tensor": ("parallel.vision_tensor", layout.vision),
        "all_to_all": ("(parallel.tensor x parallel.context)", head_ranks),
    }
    sizes = [size for spec in specs for size in spec.sharded_sizes()]
    for sharded in sorted(sizes, key=lambda size: list(degrees).index(size.by)):
        by_name, degree = degrees[sharded.by]
        require_divisible(sharded.setting, sharded.size, by_name, degree)


def engine_tensor(config: Config, devices: int, limit: float, weight_bytes: Callable[[int], float]) -> int:
    """Returns the devices of each of GRPO's engines, and refuses a `grpo.tensor` that is impossible.

    The default is the fewest with which `weight_bytes` gives a third of a device's memory, `limit`, or else the most.
    """

    def check(tensor: int) -> None:
        alone = config.model_copy(update={"parallel": ParallelConfig(data=1, tensor=tensor)})
        check_model(config.model, make_layout(alone, tensor))

    if given := config.grpo.tensor:
        if devices % given:
            raise InputError(f"grpo.tensor={given} must divide the {devices} devices.")
        try:
            check(given)
        except InputError as error:
            raise InputError(f"grpo.tensor={given} does not suit the model: {error}") from None
        return given
    best = 1
    for tensor in (n for n in range(1, devices + 1) if devices % n == 0):
        with contextlib.suppress(InputError):
            check(tensor)
            size = weight_bytes(tensor)
            best = tensor
            if size <= limit / 3:
                break
    return best


def _check_context_parallel(config: ModelConfig, layout: Layout) -> None:
    """Refuses context parallelism if a block does not support it.

    Such a block would mistake the two chunks that a rank holds of a sequence for the whole sequence.
    """
    if layout.cp_size == 1:
        return
    for spec in distinct_specs(config):
        if not spec.supports_context_parallel:
            raise InputError(
                f"The block {spec.name} does not support parallel.context={layout.cp_size}. Use parallel.context=1 or, "
                f"once its layer is right on split sequences, set supports_context_parallel in {type(spec).__name__}."
            )


def micro_batch_size(config: Config, layout: Layout) -> int:
    """Returns the sequences in one rank's microbatch, or raises InputError if a length or batch does not divide.

    Without `train.micro_batch_size`, it is the largest size that divides a rank's share of every batch of the run and,
    in a pipeline, leaves four microbatches for each pipeline rank if it can.
    """
    _check_sequence_lengths(config, layout)
    train = config.train
    ranks = layout.size(BATCH)  # The data-parallel size, FSDP included.
    batch_sizes = {"train.batch_size": train.batch_size}
    if train.rampup:
        batch_sizes |= train.rampup.units
    unit = "parallel.data x parallel.fsdp"
    if train.micro_batch_size:
        unit = f"train.micro_batch_size x {unit}"
    for name, size in batch_sizes.items():
        require_divisible(name, size, f"({unit})", ranks * (train.micro_batch_size or 1))
    if train.micro_batch_size:
        return train.micro_batch_size
    per_rank = math.gcd(*batch_sizes.values()) // ranks
    # Four microbatches for each pipeline rank keep the bubble under a fifth.
    largest = max(train.batch_size // ranks // (4 * layout.pipeline), 1) if layout.pipeline > 1 else per_rank
    if train.objective == "grpo":  # A step runs only the microbatches that its packed rollouts fill.
        largest = max(min(largest, per_rank // 4, _ROLLOUT_TOKENS // train.seq_len), 1)
    return next(size for size in range(largest, 0, -1) if per_rank % size == 0)


def _check_sequence_lengths(config: Config, layout: Layout) -> None:
    """Refuses a sequence length, the decoder's or an encoder's, that the layout cannot cut evenly.

    It is cut by context parallelism, by sequence parallelism, and into the `tensor_overlap` pieces in which
    tensor-parallel communication overlaps the matmuls.
    """
    sequence_ranks = layout.tensor if layout.sequence else 1
    factors = {
        "parallel.tensor": sequence_ranks,
        "parallel.tensor_overlap": layout.tensor_overlap,
        "parallel.context": layout.cp_size,
    }
    if layout.cp_size > 1 and (sequence_ranks * layout.tensor_overlap) % 2:
        factors["2"] = 2  # A context-parallel rank has two chunks, so its tokens must be even in number.
    names = [name for name, factor in factors.items() if factor > 1]
    if not names:
        return
    by_name = f"({' x '.join(names)})" if len(names) > 1 else names[0]
    for name, length in sequence_lengths(config.model, config.train.seq_len).items():
        require_divisible(name, length, by_name, math.prod(factors.values()))
