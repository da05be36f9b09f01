"""What a layout needs of the model's sizes and of the batch."""

import math

from mxla.config import Config
from mxla.config.model import ModelConfig
from mxla.errors import InputError
from mxla.sharding.layout import BATCH, Layout


def require_divisible(name: str, size: int, by_name: str, by: int) -> None:
    if size % by:
        options = " or ".join(str(n) for n in (size // by * by, (size // by + 1) * by) if n)
        divisors = [n for n in range(1, min(size, 2 * by) + 1) if size % n == 0]
        raise InputError(
            f"{name}={size} does not divide by {by_name}={by}. Make that one of {divisors} or, "
            f"unless saved weights fix it, use {name}={options}."
        )


def check_model(config: ModelConfig, layout: Layout) -> None:
    split = {
        "*": ("model.kv_heads" if config.kv_heads else "model.heads", config.groups),
        "-": ("model.mlp_width", config.hidden),
        "M": ("model.mamba.groups", config.mamba.groups),
    }
    sizes = dict(named for letter, named in split.items() if letter in config.blocks)
    if moe := config.moe:
        sizes["model.moe.shared_width"] = moe.shared_width or 0
        require_divisible("model.moe.experts", moe.experts, "parallel.expert", layout.expert)
        require_divisible("model.moe.width", config.expert_width, "parallel.expert_tensor", layout.expert_tensor)
    for name, size in sizes.items():
        require_divisible(name, size, "parallel.tensor", layout.tensor)
    if config.vision:
        for name, size in (("heads", config.of_encoder.heads), ("mlp_width", config.of_encoder.hidden)):
            require_divisible(f"model.vision.{name}", size, "parallel.vision_tensor", layout.vision)
        require_divisible("model.width", config.width, "parallel.vision_tensor", layout.vision)
    if layout.cp_comm_type == "all_to_all":  # It deals out the heads.
        require_divisible(
            "model.heads", config.heads, "(parallel.tensor x parallel.context)", layout.tensor * layout.cp_size
        )


def micro_batch_size(config: Config, layout: Layout) -> int:
    train, ranks = config.train, layout.size(BATCH)
    split = {
        "parallel.tensor": layout.tensor if layout.sequence else 1,
        "parallel.tensor_overlap": layout.tensor_overlap,
    }
    split |= {"parallel.context": layout.cp_size}
    split |= {
        "2": 2 if layout.cp_size > 1 and math.prod(split.values()) // layout.cp_size % 2 else 1
    }  # Two chunks a rank.
    if names := [name for name, size in split.items() if size > 1]:
        by = f"({' x '.join(names)})" if len(names) > 1 else names[0]
        encoder, retro = config.model.encoder, config.model.retro
        lengths = {"train.seq_len": train.seq_len, "model.encoder.seq_len": encoder.seq_len if encoder else 0}
        for name, length in (lengths | {"2 x model.retro.chunk": 2 * retro.chunk if retro else 0}).items():
            require_divisible(name, length, by, math.prod(split.values()))
    sizes = {"train.batch_size": train.batch_size}
    if train.rampup:
        sizes |= {"train.rampup.start": train.rampup.start, "train.rampup.increment": train.rampup.increment}
    unit = "train.micro_batch_size x " * bool(train.micro_batch_size) + "parallel.data x parallel.fsdp"
    for name, size in sizes.items():
        require_divisible(name, size, f"({unit})", ranks * (train.micro_batch_size or 1))
    share = math.gcd(*sizes.values()) // ranks
    # Four microbatches for each pipeline rank keep the bubble under a fifth.
    most = share if layout.pipeline == 1 else max(train.batch_size // ranks // (4 * layout.pipeline), 1)
    return train.micro_batch_size or next(size for size in range(most, 0, -1) if share % size == 0)
