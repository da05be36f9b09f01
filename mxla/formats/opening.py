"""Opens a saved model in any format by the name that the user gives, and loads its weights onto the devices.

Training, evaluation, generation and export all begin with `open_model`, whose `SavedModel` has the model's settings
and reads its weights on demand. `start_from` then does what `load_state_dict` does in PyTorch.
"""

import functools
import logging
import os
import re
from pathlib import Path

import numpy as np

from mxla.checkpoint.megatron_folders import is_megatron_folder
from mxla.checkpoint.run_folder import has_own_config
from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.source import SavedModel, Weight, Weights, place
from mxla.checkpoint.store import latest_checkpoint
from mxla.config.families import part_of
from mxla.config.model import ModelConfig
from mxla.config.root import presets
from mxla.data.hub import download
from mxla.errors import InputError
from mxla.formats.huggingface.folder import ADAPTER, Folder, fetch_small_files, has_weights
from mxla.formats.huggingface.peft_import import ADAPTER_WEIGHTS, Adapted, adapter_fields
from mxla.formats.huggingface.pretrained import Pretrained
from mxla.formats.huggingface.towers import Vit
from mxla.formats.lora_base import LoraCheckpoint
from mxla.formats.megatron.saved import MegatronCheckpoint
from mxla.formats.upcycling import upcycled
from mxla.runtime.blocks import Arrays
from mxla.runtime.sharded_model import ShardedModel

_log = logging.getLogger(__name__)


def is_hub_name(name: str) -> bool:
    """Whether the name is taken for a Hugging Face Hub id.

    It is not if its first part exists on disk: `runs/typo` is then a wrong path.
    """
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not Path(name.partition("/")[0]).exists()


def open_model(model: str | os.PathLike[str], *, config_only: bool = False, revision: str | None = None) -> SavedModel:
    """Opens a run folder, one of its steps, a Hugging Face, PEFT or Megatron folder, or a Hub name.

    A folder with several checkpoints gives its latest. Raises `InputError` if no saved model is there. With
    `config_only`, a Hugging Face model's weights need not be there, and may not be asked for. `revision` is for a
    Hub name.
    """
    name = os.fspath(model)
    path = Path(name).expanduser().absolute()
    if name in presets() and not path.exists():
        raise InputError(f"{name} is a preset, which has no weights: train it with --model, or name a saved model.")
    if "://" in name:  # A remote address can only be an mxla run.
        return with_base(latest_checkpoint(name))
    if revision or is_hub_name(name):
        return _open_huggingface(name, fetch_small_files(name, revision), on_hub=True, config_only=config_only)
    if not name or not path.is_dir():
        what = "is a file: give its folder" if name and path.exists() else "does not exist"
        raise InputError(f"The model {name!r} {what}. A model is a run folder, a Hugging Face folder or a Hub name.")
    if is_megatron_folder(path):
        return MegatronCheckpoint(path)
    # A launch script may have put a config.json of its own into a run folder.
    is_huggingface = (path / "config.json").exists() and (has_weights(path) or not has_own_config(path))
    if is_huggingface or (path / ADAPTER).exists():
        return _open_huggingface(str(path), path, on_hub=False, config_only=config_only)
    return with_base(latest_checkpoint(path))


def with_base(checkpoint: Checkpoint, moved_to: str | None = None) -> Checkpoint:
    """Returns the checkpoint, able to read the frozen weights of any LoRA base. `moved_to` is the base's new place."""
    return LoraCheckpoint(checkpoint.path, open_model, moved_to) if "base" in checkpoint.record else checkpoint


def _open_huggingface(name: str, path: Path, *, on_hub: bool, config_only: bool) -> Pretrained:
    """Opens a Hugging Face model, or a PEFT adapter with the model that it names."""
    is_whole = (path / "config.json").exists() and (on_hub or has_weights(path))
    if is_whole or not (path / ADAPTER).exists():
        return Pretrained(name, path, on_hub=on_hub, config_only=config_only)
    fields = adapter_fields(path)
    base_name = fields["base_model_name_or_path"]
    base_path = Path(base_name).expanduser().absolute()
    remedy = f"{'download the adapter, and ' if on_hub else ''}correct base_model_name_or_path in {name}/{ADAPTER}."
    if is_hub_name(base_name):
        try:
            base_path = fetch_small_files(base_name, fields.get("revision"))
        except InputError as error:
            raise InputError(f"The adapter's base {error} If the base has moved, {remedy}") from None
    elif not (base_path / "config.json").exists():
        raise InputError(f"The base {base_name} is no Hugging Face model: {remedy}")
    base = Pretrained(base_name, base_path, on_hub=is_hub_name(base_name), config_only=config_only)
    if on_hub and not config_only:
        download(name, [ADAPTER_WEIGHTS], revision=path.name)
    return Adapted(base, name, path, fields)


def open_vit(model: str) -> Vit:
    """Opens the pretrained vision encoder that `checkpoint.vision_from` names."""
    path = Path(model).expanduser().absolute()
    if not (is_hub_name(model) or (path / "config.json").exists()):
        raise InputError(f"checkpoint.vision_from={model} is no Hugging Face folder or Hub name.")
    return Vit(Folder(model, fetch_small_files(model), on_hub=True) if is_hub_name(model) else Folder(model, path))


def start_from(
    source: SavedModel | None,
    model: ModelConfig,
    sharded_model: ShardedModel,
    seed: int = 0,
    *,
    completes: bool = False,
    vit: Weights | None = None,
) -> Arrays:
    """Loads the source's weights as the parameters of `model`, which may have parts that the source lacks.

    `model` holds the settings of the model to load into, and `sharded_model` is that model built without weights.
    Returns its sharded arrays. Without a `source`, all but the weights in `vit` are initialized from `seed`.

    A dense source is upcycled if `model` has experts. LoRA adapters and added multi-token prediction (MTP) depths are
    initialized from `seed`. With `completes`, so are missing BERT heads and the parts that RETRO or a vision-language
    model adds to a decoder; without it, those are refused. If only the source has such a part or an MTP depth, it is
    dropped. `vit` replaces the source's vision encoder.

    A source's smaller vocabulary is extended. Any other weight that is missing, left over or of another shape raises
    `InputError`.
    """
    weights = source.weights() if source else {}
    saved = source.config.model if source else model
    if source and model.moe and not saved.moe:
        weights = upcycled(weights, saved, model, seed)
    # Each weight's `ParamSpec`, by its name in checkpoints. An empty name is a layer that only pads a pipeline stage.
    specs = {name: spec for spec in sharded_model.param_specs.values() for name in spec.names if name}
    common_depths = tuple(f"mtp.{depth}." for depth in range(min(model.mtp_layers, saved.mtp_layers)))

    def is_extra_mtp(name: str) -> bool:
        """Whether the weight belongs to an MTP depth that only one of the two models has."""
        return name.startswith("mtp.") and not name.startswith(common_depths)

    def is_optional(name: str) -> bool:
        """Whether the weight belongs to a part that may be added to the source or dropped from it."""
        if model.bert:
            return name.startswith(("head.dense", "head.bias", "head.pooler", "head.order"))
        # `part_of` gives "decoder", or what another family adds to one: "encoder", "projector" or "cross_attention".
        is_addition = part_of(name) != "decoder"
        # RETRO and a vision-language model are a decoder plus additions. T5, which has `model.encoder`, is not.
        return is_addition and "decoder" in (saved.family, model.family) and not model.encoder

    weights = {
        name: weight
        for name, weight in weights.items()
        if not is_extra_mtp(name) and (name in specs or not is_optional(name))
    }
    weights |= vit or {}
    # No source holds LoRA adapters or FP8's scaling state.
    missing = [
        name for name, spec in specs.items() if name not in weights and spec.role != "adapter" and not spec.fp8_meta
    ]
    added = [name for name in missing if source is None or is_optional(name)]
    if added and source:
        part_names = [".".join(name.split(".")[:2]) if model.bert else part_of(name) for name in added]
        parts = ", ".join(dict.fromkeys(part_names))
        if not completes:
            raise InputError(f"{source.path} has no {parts}: `mxla train --from` can start those afresh.")
        if sharded_model.trained(sharded_model.param_specs):  # The model has weights to train.
            if frozen := [name for name in added if specs[name].frozen]:
                raise InputError(
                    f"{frozen[0]} would stay random: the source lacks it, and train.frozen or LoRA holds it."
                )
            _log.warning("%s has no %s, which start afresh", source.path, parts)
        for name in added:
            # Cross-attention starts with no output, so that RETRO starts as the decoder that it is made from.
            if name.startswith("layers.") and ".cross.out." in name:
                shape = specs[name].logical_shape
                weights[name] = Weight(shape, functools.partial(np.zeros, shape, np.float32))
    # `place` initializes the `fresh` weights from the seed, and refuses any other that is missing.
    fresh = {name for name, spec in specs.items() if spec.role == "adapter" or is_extra_mtp(name)}
    fresh |= set(added) - set(weights)
    origin = source.path if source else Path("checkpoint.vision_from")  # Only for error messages.
    return place(weights, sharded_model, origin, fresh, seed)
