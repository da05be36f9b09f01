"""Freezing and LoRA (Hu et al., 2021) as transforms of any architecture, like PEFT's `get_peft_model`.

An `Architecture` is a recipe for a model, and has no weights yet. It lists `BlockStack`s, each with a name and a
function that builds one block, such as a layer's attention. The transforms wrap those functions. A *part* of a model is
its "encoder", "projector", "cross_attention" or "decoder".
"""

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

# In `lora.targets`, `qkv` also stands for these projections of MLA and of cross-attention. MLA's down projections are
# plain `Linear` layers, and get no adapter.
_TARGET_BY_PROJECTION: dict[Any, str] = dict.fromkeys(("q", "kv", "q_up", "kv_up"), "qkv")


def freeze_and_adapt(
    architecture: Architecture, dtype: str, lora: LoraConfig | None = None, frozen_parts: Collection[str] | None = None
) -> Architecture:
    """Returns the architecture with its `frozen_parts` frozen, by default all of them. These get no adapters.

    With `lora`, each other part gets adapters, and is frozen except for the kinds of weight in `lora.unfrozen`. The
    projector of a vision-language model instead stays as it is, and is trained in full.

    A frozen weight has no float32 master copy: it is stored in the compute `dtype`, unless it is marked `float32`.
    """

    @functools.cache  # Blocks with the same builder must keep the same builder, so that JAX traces it only once.
    def frozen_builder(build: Builder, lora: LoraConfig | None) -> Builder:
        return functools.partial(_build_frozen, build, dtype, lora)

    def convert(stack: BlockStack) -> BlockStack:
        part = part_of(stack.name)
        if frozen_parts is None or part in frozen_parts:
            return stack._replace(build=frozen_builder(stack.build, lora=None))
        if lora and part != "projector":
            return stack._replace(build=frozen_builder(stack.build, lora))
        return stack

    # `scan_groups` are the model's blocks in order, `shared` are modules such as a tied embedding, and `in_training`
    # are blocks that only training runs, such as multi-token prediction.
    return Architecture(
        scan_groups=[[convert(stack) for stack in group] for group in architecture.scan_groups],
        shared=[convert(stack) for stack in architecture.shared],
        in_training=[[convert(stack) for stack in group] for group in architecture.in_training],
    )


def _build_frozen(build: Builder, dtype: str, lora: LoraConfig | None, rngs: nnx.Rngs) -> nnx.Module:
    """Builds a block with frozen weights. With `lora` it gets adapters, and the roles in `lora.unfrozen` train.

    A weight's role, such as "matrix" or "bias", is metadata that its layer gives it. `lora.targets` names projections
    by the attribute that holds them in their module, such as `qkv` or `down`.
    """
    block: Any = build(rngs)
    block.frozen = lora is None  # Tells the block that nothing in it is trained. A ViT then skips its backward pass.
    for path, node in list(nnx.iter_graph(block)):
        if isinstance(node, nnx.Param):
            metadata = node.get_metadata()
            if lora and metadata.get("role") in lora.unfrozen:
                continue
            # A weight that is marked `float32` is never cast to the compute dtype.
            node.set_value(node[...].astype("float32" if metadata.get("float32") else dtype))
            node.set_metadata(frozen=True)
        elif isinstance(node, Projection) and lora and _TARGET_BY_PROJECTION.get(path[-1], path[-1]) in lora.targets:
            node.adapter = nnx.data(LoraAdapter(node.weight, lora.rank, lora.scale, rngs))
    return block


def merged_weight(arrays: Mapping[str, Any], name: str, scale: float) -> np.ndarray:
    """Returns the checkpoint's array `name`, with its LoRA update added in float32 if it has an adapter.

    The adapter of `X.weight` is saved as `X.adapter.a` and `X.adapter.b`, after the attributes of `LoraAdapter`.
    """
    prefix = name.removesuffix("weight")
    down = arrays.get(f"{prefix}adapter.a")
    up = arrays.get(f"{prefix}adapter.b")
    if down is None or up is None:
        return np.asarray(arrays[name])
    return np.asarray(arrays[name], np.float32) + scale * np.tensordot(np.asarray(down), np.asarray(up), 1)
