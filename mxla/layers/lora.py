"""Freezing and LoRA (Hu et al., 2021) as transforms of any architecture."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from flax import nnx

from mxla.config.families import part_of
from mxla.config.training import LoraConfig
from mxla.layers.linear import LoraAdapter, Projection
from mxla.runtime.blocks import Architecture, BlockStack

type Builder = Callable[[nnx.Rngs], nnx.Module]

# `lora.targets` calls all input projections of attention `qkv`, also those of MLA and of cross-attention.
_TARGETS: dict[Any, str] = dict.fromkeys(("q", "kv", "q_up", "kv_up"), "qkv")


def freeze_and_adapt(
    architecture: Architecture, dtype: str, lora: LoraConfig | None = None, parts: Collection[str] | None = None
) -> Architecture:
    """Freezes these `parts` of a model, by default all of them.

    With `lora`, the other parts are frozen too but get adapters. A projector is the exception, and is trained whole.
    A frozen weight has no master copy: it is stored in `dtype`, the type of the computation.
    """

    @functools.cache  # Blocks with the same builder must keep the same builder, or they would be traced apart.
    def frozen_builder(build: Builder, lora: LoraConfig | None) -> Builder:
        return functools.partial(_build_frozen, build, dtype, lora)

    def convert(stack: BlockStack) -> BlockStack:
        part = part_of(stack.name)
        if parts is None or part in parts:
            return stack._replace(build=frozen_builder(stack.build, None))
        if lora and part != "projector":
            return stack._replace(build=frozen_builder(stack.build, lora))
        return stack

    return Architecture(
        scan_groups=[[convert(stack) for stack in group] for group in architecture.scan_groups],
        shared=[convert(stack) for stack in architecture.shared],
        in_training=[[convert(stack) for stack in group] for group in architecture.in_training],
    )


def _build_frozen(build: Builder, dtype: str, lora: LoraConfig | None, rngs: nnx.Rngs) -> nnx.Module:
    """Builds a block with frozen weights. With `lora` it gets adapters, and `lora.unfrozen` still trains."""
    block: Any = build(rngs)
    block.frozen = lora is None
    for path, node in list(nnx.iter_graph(block)):
        if isinstance(node, nnx.Param):
            metadata = node.get_metadata()
            if lora and metadata.get("role") in lora.unfrozen:
                continue
            node.set_value(node[...].astype("float32" if metadata.get("float32") else dtype))
            node.set_metadata(frozen=True)
        elif isinstance(node, Projection) and lora and _TARGETS.get(path[-1], path[-1]) in lora.targets:
            node.adapter = nnx.data(LoraAdapter(node.weight, lora.rank, lora.scale, rngs))
    return block


def merged_weight(arrays: Mapping[str, Any], name: str, scale: float) -> np.ndarray:
    """Returns the checkpoint's array `name`, with its LoRA update added in float32 if it has an adapter."""
    prefix = name.removesuffix("weight")
    down = arrays.get(f"{prefix}adapter.a")
    up = arrays.get(f"{prefix}adapter.b")
    if down is None or up is None:
        return np.asarray(arrays[name])
    return np.asarray(arrays[name], np.float32) + scale * np.tensordot(np.asarray(down), np.asarray(up), 1)
