"""Finds the family that expresses a model, and the exact rewrites of the weights that this takes."""

import functools
import logging
from typing import Any, NamedTuple

import numpy as np

from mxla.checkpoint.source import Weight, Weights, weight_shapes
from mxla.config.families import FAMILY_NAMES
from mxla.config.model import ModelConfig
from mxla.errors import InputError
from mxla.formats.huggingface import llava
from mxla.formats.huggingface.configs import read_model, write_model
from mxla.formats.huggingface.families import HF_ARCHITECTURES
from mxla.formats.huggingface.hybrids import block_faults

_log = logging.getLogger(__name__)


class ArchitectureMatch(NamedTuple):
    kind: str
    model: ModelConfig  # As that family has it.
    faults: dict[str, Any]  # Our settings that it cannot have.
    rewrites: int


def _attempt(model: ModelConfig, kind: str) -> ArchitectureMatch:
    """Writes the config and reads it back, so that what is refused follows from the family's one table."""
    ours, family = model.architecture_fields(), HF_ARCHITECTURES[kind]
    if (family.blocks != "pairs") != model.hybrid or (
        not model.hybrid and (family.routed != "none") != bool(model.moe)
    ):
        return ArchitectureMatch(kind, model, ours, 0)
    try:
        theirs = read_model(write_model(model, kind), family)
    except InputError:
        return ArchitectureMatch(kind, model, ours, 0)
    faults, rewrites = differences(model, theirs)
    faults |= block_faults(model, family)
    if kind == "llama" and model.width % model.heads:  # Its config class insists, even with a head_dim.
        faults["heads"] = model.heads
    return ArchitectureMatch(kind, theirs, faults, rewrites)


def differences(model: ModelConfig, theirs: ModelConfig) -> tuple[dict[str, Any], int]:
    """Our settings that no rewrite of the weights turns into theirs, and the number of all that differ."""
    ours, back = model.architecture_fields(), theirs.architecture_fields()
    changed = {name: back.get(name) for name in ours | back if back.get(name) != ours.get(name)}
    if bool(model.latent) != bool(theirs.latent):
        changed = {name: x for name, x in changed.items() if not name.startswith("latent.")} | {"latent.kv_rank": None}
    if "positions" in changed:
        changed = {name: value for name, value in changed.items() if not name.startswith(("rotary.", "max_positions"))}
    faults = {
        name: ours.get(name)
        for name, value in changed.items()
        if name not in ("rotary.interleaved", "zero_centered_norm", "mtp_layers", "bert.token_types")
        and not (model.encoder and name in ("attention_scale", "head_scale", "encoder.start_token"))
        and not (name.endswith("bias") and value)
        and not (name == "tied_head" and not value)
    }
    return faults, len(changed)


def _attempt_within_llava(model: ModelConfig, kind: str) -> ArchitectureMatch:
    found = _attempt(model.model_copy(update={"vision": None}), kind)
    theirs = found.model.model_copy(update={"vision": model.vision, "mtp_layers": 0})
    return found._replace(model=theirs, faults=found.faults | llava.faults(model, kind))


def match_architecture(model: ModelConfig, preferred: str | None, avoided: str | None = None) -> ArchitectureMatch:
    kinds = [
        kind for kind, family in HF_ARCHITECTURES.items() if family.of == ("decoder" if model.vision else model.family)
    ]
    if not kinds or model.has_custom_blocks:
        raise InputError(
            f"transformers has no class for {'a block of your own' if kinds else FAMILY_NAMES[model.family]}."
        )
    attempts = ((_attempt_within_llava if model.vision else _attempt)(model, kind) for kind in kinds)
    best = min(
        attempts, key=lambda found: (len(found.faults), found.kind == avoided, found.rewrites, found.kind != preferred)
    )
    if best.faults:
        raise InputError(
            f"No transformers class among {', '.join(kinds)} can express this model. The nearest, "
            f"{HF_ARCHITECTURES[best.kind].architecture}{' within LLaVA' * bool(model.vision)}, cannot have "
            f"{' and '.join(f'model.{name}={value}' for name, value in best.faults.items())}."
        )
    return best


def rewritten(weights: Weights, ours: ModelConfig, theirs: ModelConfig) -> Weights:
    """Missing biases are zero, a tied head is copied, norms move their centre, and rotary channels change order.

    T5's scales go into its queries and its last norm.
    """
    of_scores = (ours.attention_scale or ours.key_dim**-0.5) / (theirs.attention_scale or theirs.key_dim**-0.5)
    turning, shift = int(ours.rope_dim * ours.rotary.fraction), ours.zero_centered_norm - theirs.zero_centered_norm
    order = np.r_[0:turning:2, 1:turning:2, turning : ours.rope_dim]
    order = order if ours.rotary.interleaved else np.argsort(order)

    def reordered(array: np.ndarray) -> np.ndarray:
        return np.concatenate([array[..., : -len(order)], array[..., -len(order) :][..., order]], axis=-1)

    def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
        name = "embedding.tokens.weight" if ours.tied_head and name == "head.tokens.weight" else name
        array = weights[name].read() if name in weights else np.zeros(shape, np.float32)
        if name.startswith("vision."):
            return array
        if shift and name.endswith("norm.weight"):
            array = array.astype(np.float32) + shift
        if name == "head.norm.weight" and ours.head_scale != theirs.head_scale:
            array = array.astype(np.float32) * (ours.head_scale / theirs.head_scale)
        if name.endswith((".qkv.weight", ".cross.q.weight")) and of_scores != 1:
            array = array.astype(np.float32) * np.array([of_scores, 1, 1], np.float32)[: shape[2], None]
        if ours.rotary.interleaved == theirs.rotary.interleaved or ".attention." not in name:
            return array
        if ".qkv." in name:
            return np.concatenate([reordered(array[..., :-1, :]), array[..., -1:, :]], axis=-2)
        turns = ("q", "q_up", "kv_down") if ours.latent else ("q_norm", "k_norm")
        return reordered(array) if name.split(".")[-2] in turns else array

    if ours.mtp_layers > theirs.mtp_layers:
        _log.info("the layers of multi-token prediction are left out: only DeepSeek-V3's class has a place for them")
    return {name: Weight(shape, functools.partial(read, name, shape)) for name, shape in weight_shapes(theirs).items()}
