"""Freezing and LoRA (Hu et al., 2021) as transforms of any architecture, like PEFT's `get_peft_model`.

An `Architecture` is a recipe for a model, and has no weights yet. It lists `BlockStack`s, each with a name and a
function that builds one block, such as a layer's attention. The transforms wrap those functions. A *part* of a model is
its "encoder", "projector", "cross_attention" or "decoder".
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from mxla.config.families import part_of
from mxla.config.lora_targets import AdapterTarget, chosen_targets, possible_targets
from mxla.config.model import ModelConfig
from mxla.config.training import LoraConfig
from mxla.layers.adapters import Adapter, ExpertAdapters, LoraAdapter, PartAdapters
from mxla.layers.linear import Linear, Projection
from mxla.layers.routed_experts import RoutedExperts
from mxla.runtime.blocks import Architecture, BlockStack

type Builder = Callable[[nnx.Rngs], nnx.Module]


def freeze_and_adapt(
    architecture: Architecture,
    model: ModelConfig,
    dtype: str,
    lora: LoraConfig | None = None,
    frozen_parts: Collection[str] | None = None,
) -> Architecture:
    """Returns the architecture with its `frozen_parts` frozen, by default all of them. These get no adapters.

    With `lora`, each other part gets adapters, and is frozen except for the kinds of weight in `lora.unfrozen`. The
    projector of a vision-language model instead stays as it is, and is trained in full.

    A frozen weight has no float32 master copy: it is stored in the compute `dtype`, unless it is marked `float32`.
    """

    @functools.cache  # Blocks with the same builder must keep the same builder, so that JAX traces it only once.
    def frozen_builder(build: Builder, lora: LoraConfig | None) -> Builder:
        return functools.partial(_build_frozen, build, dtype, lora)

    @functools.cache
    def adapted_builder(build: Builder, lora: LoraConfig, kind: str) -> Builder:
        return functools.partial(_build_adapted, frozen_builder(build, lora), kind, model, lora)

    def convert(stack: BlockStack) -> BlockStack:
        part = part_of(stack.name)
        if frozen_parts is None or part in frozen_parts:
            return stack._replace(build=frozen_builder(stack.build, lora=None))
        if lora and part != "projector":
            return stack._replace(build=adapted_builder(stack.build, lora, kind=stack.name.rpartition(".")[2]))
        return stack

    # `scan_groups` are the model's blocks in order, `shared` are modules such as a tied embedding, and `in_training`
    # are blocks that only training runs, such as multi-token prediction.
    return Architecture(
        scan_groups=[[convert(stack) for stack in group] for group in architecture.scan_groups],
        shared=[convert(stack) for stack in architecture.shared],
        in_training=[[convert(stack) for stack in group] for group in architecture.in_training],
    )


def _build_frozen(build: Builder, dtype: str, lora: LoraConfig | None, rngs: nnx.Rngs) -> nnx.Module:
    """Builds a block with frozen weights, except those whose role, such as "bias", is in `lora.unfrozen`."""
    block: Any = build(rngs)
    block.frozen = lora is None  # Tells the block that nothing in it is trained. A ViT then skips its backward pass.
    for _, node in nnx.iter_graph(block):
        if isinstance(node, nnx.Param):
            metadata = node.get_metadata()
            if lora and metadata.get("role") in lora.unfrozen:
                continue
            # A weight that is marked `float32` is never cast to the compute dtype.
            node.set_value(node[...].astype("float32" if metadata.get("float32") else dtype))
            node.set_metadata(frozen=True)
    return block


def _build_adapted(build: Builder, kind: str, model: ModelConfig, lora: LoraConfig, rngs: nnx.Rngs) -> nnx.Module:
    """Builds a block with the adapters of `lora.targets`. `kind` is the last part of its name, such as "mlp"."""
    block = build(rngs)

    def adapter_for(name: str, weight: nnx.Param) -> Adapter | None:
        targets = chosen_targets(name, weight.shape, model, lora.targets)
        if not targets:
            return None
        if targets[0].span is None:
            return LoraAdapter(weight, targets[0], lora.rank, lora.scale, rngs)
        return PartAdapters(weight, targets, lora.rank, lora.scale, rngs)

    for path, node in list(nnx.iter_graph(block)):
        module = ".".join([kind, *map(str, path)])
        if isinstance(node, RoutedExperts):
            up, down = adapter_for(f"{module}.up", node.up), adapter_for(f"{module}.down", node.down)
            if up or down:
                node.adapter = nnx.data(ExpertAdapters(up, down))
        elif isinstance(node, Projection | Linear) and (adapter := adapter_for(f"{module}.weight", node.weight)):
            node.adapter = nnx.data(adapter)
    return block


class SavedAdapter(NamedTuple):
    """An adapter's arrays in a checkpoint, which are read on demand."""

    target: AdapterTarget
    a: Any
    b: Any

    def padded(self, b: np.ndarray) -> np.ndarray:
        """Extends `b`, or an array like it, with zeros to all outputs of the weight."""
        return np.pad(b, self.target.span.padding(b.ndim)) if self.target.span else b


def saved_adapters(arrays: Mapping[str, Any], name: str, model: ModelConfig) -> list[SavedAdapter]:
    """Returns the adapters that a checkpoint's arrays have for the weight `name`.

    That of `X.weight` is saved as `X.adapter.a` and `X.adapter.b`, and that of `experts.up` as `experts.adapter.up.a`
    and so on. The adapter of a part has the part's name before the last letter.
    """
    module, _, leaf = name.rpartition(".")
    prefix = f"{module}.adapter" if leaf == "weight" else f"{module}.adapter.{leaf}"
    adapters = []
    for target in possible_targets(name, arrays[name].shape, model):
        key = f"{prefix}.{target.names[0]}" if target.span else prefix
        if f"{key}.a" in arrays:
            adapters.append(SavedAdapter(target, arrays[f"{key}.a"], arrays[f"{key}.b"]))
    return adapters


def merged_weight(arrays: Mapping[str, Any], name: str, model: ModelConfig, scale: float) -> np.ndarray:
    """Returns the checkpoint's array `name`, with the updates of any adapters added in float32."""
    weight = np.asarray(arrays[name])
    for adapter in saved_adapters(arrays, name, model):
        a, b = np.asarray(adapter.a), adapter.padded(np.asarray(adapter.b))
        update = a @ b.reshape(*b.shape[: a.ndim - 1], -1)
        weight = weight.astype(np.float32, copy=False) + scale * update.reshape(weight.shape)
    return weight
