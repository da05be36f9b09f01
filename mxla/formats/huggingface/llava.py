"""LlavaForConditionalGeneration: a decoder's class and a ViT's, each under a prefix, and a projector."""

import dataclasses
import re
from typing import Any

import numpy as np

from mxla.config import Config
from mxla.config.families import RESAMPLES
from mxla.config.model import ModelConfig
from mxla.errors import InputError
from mxla.formats.huggingface.configs import Fields, family_of, read_model, write_model
from mxla.formats.huggingface.families import FAMILIES
from mxla.formats.huggingface.family import HfArchitecture
from mxla.formats.huggingface.folder import Folder
from mxla.formats.huggingface.towers import TOWERS, Tower, read_tower
from mxla.formats.huggingface.weight_transforms import Linear, Same

ARCHITECTURE = "LlavaForConditionalGeneration"
_TEXT, _VIT, _PROJECTOR = "language_model.", "vision_tower.vision_model.", "multi_modal_projector."
# Published files leave out the sizes that equal transformers' defaults.
_SEVEN_B = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 32000}
_TEXT_DEFAULTS = {"llama": _SEVEN_B | {"intermediate_size": 11008}, "mistral": _SEVEN_B | {"intermediate_size": 14336}}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llava(HfArchitecture):
    text: HfArchitecture
    tower: Tower
    layers: int  # Of the ViT, that are used.

    @classmethod
    def around(cls, text: HfArchitecture, tower: Tower, layers: int) -> "Llava":
        tensors = {"projector.up": Linear(_PROJECTOR + "linear_1"), "projector.down": Linear(_PROJECTOR + "linear_2")}
        own = {"architecture": ARCHITECTURE, "tensors": tensors, "of": "vision"}
        return cls(**vars(text) | own, text=text, tower=tower, layers=layers)  # type: ignore[arg-type]

    def spelling(self, name: str) -> str | None:
        part, _, rest = name.removeprefix("model.").partition(".")
        if part == "vision_tower":
            own = self.tower.spelling(rest)
            return _VIT + own if own and not self.tower.beyond(own, self.layers) else None
        if part in ("language_model", "lm_head"):
            return (own := self.text.spelling(name if part == "lm_head" else rest)) and _TEXT + own
        return name.removeprefix("model.")

    def form(self, weight: str, model: ModelConfig) -> tuple[Same, list[str]]:
        if weight.startswith("projector."):
            return super().form(weight, model)
        family, prefix = (self.tower, _VIT) if weight.startswith("vision.") else (self.text, _TEXT)
        form, names = family.form(weight, model)
        return form, [prefix + name for name in names]

    def fillers(self, model: ModelConfig) -> dict[str, np.ndarray]:
        width = model.of_encoder.width
        return {f"{_VIT}post_layernorm.weight": np.ones(width), f"{_VIT}post_layernorm.bias": np.zeros(width)}


def read_llava(folder: Folder) -> tuple[HfArchitecture, ModelConfig, Fields]:
    """Also the decoder's fields."""
    fields = folder.fields
    if fields.get("architectures") not in (None, [], [ARCHITECTURE]):
        raise InputError(f"the architecture {fields['architectures']} is not supported. Of LLaVA, {ARCHITECTURE} is.")
    text = {"model_type": "llama"} | (fields.get("text_config") or {})
    text = (
        _TEXT_DEFAULTS.get(text["model_type"], {}) | text | {"quantization_config": fields.get("quantization_config")}
    )
    text["tie_word_embeddings"] = bool(fields.get("tie_word_embeddings") or text.get("tie_word_embeddings"))
    text |= {name: x for name, x in fields.items() if re.fullmatch("(bos|eos|pad)_token_id", name) and x is not None}
    family = family_of(text)
    tower, vision = read_tower({"model_type": "clip_vision_model"} | (fields.get("vision_config") or {}), folder)
    taken, strategy = fields.get("vision_feature_layer", -2), fields.get("vision_feature_select_strategy", "default")
    if not (isinstance(taken, int) and taken and abs(taken) <= vision["layers"]):
        raise InputError(f"vision_feature_layer={taken} is not supported: the output of one layer is.")
    if (activation := fields.get("projector_hidden_act", "gelu")) != "gelu" or strategy not in ("default", "full"):
        raise InputError(f"projector_hidden_act={activation} with the strategy {strategy} is not supported.")
    if family.trunk != "model." or vision["form"] == "radio":
        raise InputError(f"LLaVA with {family.architecture} and {tower.architecture} is not supported.")
    vision |= {
        "layers": taken % (vision["layers"] + 1),
        "dropped_tokens": int(strategy == "default"),
        "projector_bias": fields.get("multimodal_projector_bias", True),
        "image_token": fields.get("image_token_id", fields.get("image_token_index", 32000)),
    }
    decoder = read_model(text, family).model_dump()
    model = Config.from_settings({"model": decoder | {"mtp_layers": 0}}, {"model.vision": vision}).model
    return Llava.around(family, tower, vision["layers"]), model, text


def faults(model: ModelConfig, kind: str) -> dict[str, Any]:
    """The settings that the class cannot have, with a decoder of this kind."""
    vision = model.vision
    assert vision is not None
    broken = {
        "vision.form": vision.form == "radio",
        "vision.pixel_shuffle": vision.pixel_shuffle,
        "vision.tiles": vision.tiles > 1,
        "vision.tile_tags": vision.tile_tags,
        "vision.dropped_tokens": vision.dropped > 1,
        "vision.grid": vision.grid not in (None, vision.side),
    }
    found = {name: getattr(vision, name.removeprefix("vision.")) for name, holds in broken.items() if holds}
    if FAMILIES[kind].trunk != "model.":
        found |= {"pattern": model.blocks} if model.hybrid else {"positions": model.positions}
    return found


def write_llava(model: ModelConfig, kind: str, text: Fields) -> tuple[HfArchitecture, dict[str, Fields]]:
    """Its config.json, around the decoder's further fields, and the files of its processor."""
    vision = model.vision
    assert vision is not None
    tower, strategy = TOWERS[f"{vision.form}_vision_model"], "default" if vision.dropped else "full"
    sizes = dict(vision) | {"mlp_width": model.of_encoder.hidden}
    vit = {field: sizes[setting] for field, (setting, _) in tower.fields.items()}
    vit[tower.activation] = next(theirs for theirs, ours in tower.activations.items() if ours == vision.activation)
    square = {"height": vision.image_size, "width": vision.image_size}
    files: dict[str, Fields] = {
        "config.json": {
            "architectures": [ARCHITECTURE],
            "model_type": "llava",
            "text_config": write_model(model, kind) | text,
            "vision_config": vit | {"model_type": f"{vision.form}_vision_model", "vision_use_head": False},
            "vision_feature_layer": -1,
            "vision_feature_select_strategy": strategy,
            "multimodal_projector_bias": vision.projector_bias,
            "image_token_index": vision.image_token,
            "image_seq_length": vision.tile_tokens,
            "tie_word_embeddings": model.tied_head,
        },
        "processor_config.json": {
            "processor_class": "LlavaProcessor",
            "patch_size": vision.patch,
            "vision_feature_select_strategy": strategy,
            "num_additional_image_tokens": vision.leading,
        },
        "preprocessor_config.json": {
            "image_processor_type": "LlavaImageProcessor",
            "size": square if vision.fit == "stretch" else {"shortest_edge": vision.image_size},
            "crop_size": square,
            "do_pad": vision.fit == "pad",
            "resample": RESAMPLES.index(vision.resample),
            "image_mean": vision.mean,
            "image_std": vision.std,
        },
    }
    return Llava.around(FAMILIES[kind], tower, vision.layers), files
