"""From what a user calls a model to its source, and from there to weights on a mesh."""

import functools
import logging
import os
import re
from pathlib import Path

import numpy as np

from mxla.checkpoint.megatron_folders import is_megatrons
from mxla.checkpoint.source import SavedModel, Weight, Weights, place
from mxla.checkpoint.store import latest_checkpoint
from mxla.config.families import part_of
from mxla.config.model import ModelConfig
from mxla.config.root import presets
from mxla.errors import InputError
from mxla.formats.huggingface.folder import Folder, refuse_adapter
from mxla.formats.huggingface.pretrained import Pretrained
from mxla.formats.huggingface.towers import Vit
from mxla.formats.megatron.saved import MegatronCheckpoint
from mxla.formats.upcycling import upcycled
from mxla.runtime.blocks import Arrays
from mxla.runtime.sharded_model import ShardedModel

_log = logging.getLogger(__name__)


def is_hub_name(name: str) -> bool:
    """Not if its first part is here: `runs/typo` is then a wrong path."""
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not Path(name.partition("/")[0]).exists()


def open_model(model: str | os.PathLike[str]) -> SavedModel:
    """Takes a run folder, one of its steps, a Hugging Face or Megatron folder, or a Hub name."""
    name = os.fspath(model)
    path = Path(name).expanduser().absolute()
    if name in presets() and not path.exists():
        raise InputError(f"{name} is a preset, which has no weights: train it with --model, or name a saved model.")
    if "://" in name:
        return latest_checkpoint(name)
    if is_hub_name(name):
        return Pretrained(name, None)
    if not name or not path.is_dir():
        what = "is a file: give its folder" if name and path.exists() else "does not exist"
        raise InputError(f"The model {name!r} {what}. A model is a run folder, a Hugging Face folder or a Hub name.")
    if is_megatrons(path):
        return MegatronCheckpoint(path)
    if (path / "config.json").exists():
        return Pretrained(str(path), path)
    refuse_adapter(str(path), path)
    return latest_checkpoint(path)


def open_vit(model: str) -> Vit:
    path = Path(model).expanduser().absolute()
    if not (is_hub_name(model) or (path / "config.json").exists()):
        raise InputError(f"checkpoint.vision_from={model} is no Hugging Face folder or Hub name.")
    return Vit(Folder(model, None if is_hub_name(model) else path))


def start_from(
    source: SavedModel | None,
    model: ModelConfig,
    network: ShardedModel,
    seed: int = 0,
    *,
    completes: bool = False,
    vit: Weights | None = None,
) -> Arrays:
    """The source's weights as `model` has them. Adapters and further depths of prediction start afresh.

    If it `completes`, so do BERT's heads and the parts that a decoder lacks. `vit` replaces the source's.
    """
    weights, saved = (source.weights(), source.config.model) if source else ({}, model)
    if source and model.moe and not saved.moe:
        weights = upcycled(weights, saved, model, seed)
    slots = {name: slot for slot in network.slots.values() for name in slot.names if name}
    depths = tuple(f"mtp.{depth}." for depth in range(min(model.mtp_layers, saved.mtp_layers)))

    def further(name: str) -> bool:
        return name.startswith("mtp.") and not name.startswith(depths)

    def addable(name: str) -> bool:
        if model.bert:
            return name.startswith(("head.dense", "head.bias", "head.pooler", "head.order"))
        return part_of(name) != "decoder" and "decoder" in (saved.family, model.family) and not model.encoder

    weights = {name: x for name, x in weights.items() if not further(name) and (name in slots or not addable(name))}
    weights |= vit or {}
    new = [name for name, slot in slots.items() if name not in weights and slot.role != "adapter" and not slot.fp8_meta]
    new = [name for name in new if source is None or addable(name)]
    if new and source:
        what = ", ".join(dict.fromkeys(".".join(x.split(".")[:2]) if model.bert else part_of(x) for x in new))
        if not completes:
            raise InputError(f"{source.path} has no {what}: `mxla train --from` can start those afresh.")
        if network.trained(network.slots):
            if stuck := [name for name in new if slots[name].frozen]:
                raise InputError(
                    f"{stuck[0]} would stay random: the source lacks it, and train.frozen or LoRA holds it."
                )
            _log.warning("%s has no %s, which start afresh", source.path, what)
    for name in new if source else ():
        if name.startswith("layers.") and ".cross.out." in name:  # So that RETRO starts as the decoder that it was.
            weights[name] = Weight(shape := slots[name].logical_shape, functools.partial(np.zeros, shape, np.float32))
    fresh = {name for name, slot in slots.items() if slot.role == "adapter" or further(name)} | (
        set(new) - set(weights)
    )
    return place(weights, network, source.path if source else Path("checkpoint.vision_from"), fresh, seed)
