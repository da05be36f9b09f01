"""Frozen weights, and LoRA's (Hu et al., 2021) low-rank update of each projection, as changes to any architecture."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from flax import nnx

from mxla.config.families import part_of
from mxla.config.training import LoraConfig
from mxla.layers.linear import LoraAdapter, Projection
from mxla.runtime.blocks import Architecture, BlockStack

_TARGETS: dict[Any, str] = dict.fromkeys(("q", "kv", "q_up", "kv_up"), "qkv")  # Of latent and cross-attention.


def freeze_and_adapt(
    architecture: Architecture, dtype: str, lora: LoraConfig | None = None, parts: Collection[str] | None = None
) -> Architecture:
    """Freezes these parts, by default all, and with LoRA adapts the others but the projector.

    A frozen weight has no master copy: it is stored in the type of the computation.
    """

    def build(original: Callable[[nnx.Rngs], nnx.Module], lora: LoraConfig | None, rngs: nnx.Rngs) -> nnx.Module:
        block: Any = original(rngs)
        block.frozen = lora is None
        for path, node in list(nnx.iter_graph(block)):
            if isinstance(node, nnx.Param) and not (lora and node.get_metadata().get("role") in lora.unfrozen):
                node.set_value(node[...].astype("float32" if node.get_metadata().get("float32") else dtype))
                node.set_metadata(frozen=True)
            elif isinstance(node, Projection) and lora and _TARGETS.get(path[-1], path[-1]) in lora.targets:
                node.adapter = nnx.data(LoraAdapter(node.weight, lora.rank, lora.scale, rngs))
        return block

    builder = functools.cache(functools.partial(functools.partial, build))  # Blocks of one kind stay so.

    def changed(block: BlockStack) -> BlockStack:
        whole = parts is None or part_of(block.name) in parts
        if not whole and (not lora or part_of(block.name) == "projector"):
            return block
        return block._replace(build=builder(block.build, None if whole else lora))

    always, further = (
        [list(map(changed, stretch)) for stretch in x] for x in (architecture.scan_groups, architecture.in_training)
    )
    return Architecture(always, list(map(changed, architecture.shared)), further)


def merged_weight(arrays: Mapping[str, Any], name: str, scale: float) -> np.ndarray:
    """A logical weight with its adapter's update."""
    down, up = (arrays.get(name.removesuffix("weight") + f"adapter.{part}") for part in ("a", "b"))
    if down is None or up is None:
        return np.asarray(arrays[name])
    return np.asarray(arrays[name], np.float32) + scale * np.tensordot(np.asarray(down), np.asarray(up), 1)
