"""The shapes that a model gives each operation with a choice of kernels. The planner reads them, so Flax stays out."""

import dataclasses
import math
from typing import Any

from mxla.config.hybrid import BLOCKS
from mxla.config.model import ModelConfig
from mxla.kernels.attention.backends import AttentionShape as AttentionProblem
from mxla.kernels.mamba.backends import MambaShape as ScanProblem
from mxla.kernels.moe.backends import MoeShape as ExpertProblem
from mxla.models.flops import encoder_sizes
from mxla.sharding.layout import CONTEXT, TILES, Layout


def kernel_problems(
    config: ModelConfig, layout: Layout, *, batch: int, length: int, dtype: str, packed: bool, training: bool
) -> dict[str, Any]:
    """What one device computes, for each operation that the model has."""
    tensor, mamba, chunks = layout.tensor, config.mamba, 1 + (layout.cp_size > 1)
    by_head = layout.cp_size if layout.cp_comm_type == "all_to_all" else 1
    attention = AttentionProblem(
        batch=batch,
        length=length * by_head // layout.cp_size,
        heads=config.heads // tensor // by_head,
        groups=math.lcm(config.groups // tensor, by_head) // by_head,
        key_size=config.key_size,
        value_size=config.value_size,
        dtype=dtype,
        window=config.window,
        packed=packed or bool(config.bert),
        dropout=training and config.attention_dropout > 0,
        in_parts=layout.cp_size > by_head,
        causal=not config.bert,
        biased=config.positions == "relative",
    )
    hidden, heads = config.expert_width // layout.expert_tensor, mamba.head_count(config.width) // tensor
    rows = batch * chunks, length // layout.cp_size // chunks
    problems = {
        "*": attention,
        "E": ExpertProblem(config.width, hidden, 1 + config.gated, config.activation, dtype),
        "M": ScanProblem(*rows, heads, mamba.groups // tensor, mamba.head_size, mamba.state, mamba.chunk, dtype),
    }
    found = {BLOCKS[letter]: problem for letter, problem in problems.items() if letter in config.blocks}
    if vision := config.vision:
        heads, size = vision.heads // layout.vision, vision.width // vision.heads
        tiles = -(-batch * vision.slots // layout.size((CONTEXT, TILES)))
        found["encoder"] = AttentionProblem(tiles, vision.length, heads, heads, size, size, dtype, causal=False)
    elif config.crossed_layers:
        tokens, own = encoder_sizes(config, length)
        shape = {"batch": max(batch * tokens // own, 1), "length": own}
        found["encoder"] = dataclasses.replace(attention, **shape, window=None, packed=True, causal=False)  # type: ignore[arg-type]
    return found
