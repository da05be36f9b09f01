"""The ViTs of CLIP, SigLIP and RADIO."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mxla.checkpoint.source import Weights, weight_shapes
from mxla.config.families import CLIP_MEAN, CLIP_STD, RESAMPLES
from mxla.config.model import ModelConfig
from mxla.errors import InputError
from mxla.formats.huggingface.family import HfArchitecture
from mxla.formats.huggingface.folder import Folder
from mxla.formats.huggingface.weight_transforms import (
    InABatch,
    Linear,
    OfEncoder,
    OneRow,
    Patches,
    QueryKeyValue,
    Same,
    Stacked,
)


class Tower(HfArchitecture):
    """Its settings are those of `model.vision`."""

    def spelling(self, name: str) -> str | None:
        """The last norm, the pooling heads and the text's tower serve only contrastive training."""
        name = name.removeprefix("vision_model.").removeprefix("radio_model.").removeprefix("model.")
        unused = (
            r"(post_layernorm|head|text_model|(text|visual)_projection|input_conditioner)\..*|logit_.*|summary_idxs"
        )
        return None if re.fullmatch(rf"{unused}|.*\.position_ids|.*\.video_embedder\.weight", name) else name

    def beyond(self, name: str, layers: int) -> bool:
        """Whether a tensor is of a layer whose output is not taken."""
        return bool((found := re.search(r"(?:layers|blocks)\.(\d+)\.", name)) and int(found[1]) >= layers)


def _layer(theirs: str, first: str, second: str, qkv: Same, out: str) -> dict[str, Same]:
    return {
        "vision.layers.{}.attention.norm": Same(theirs + first),
        "vision.layers.{}.attention.qkv": OfEncoder(qkv),
        "vision.layers.{}.attention.out": Linear(theirs + out),
        "vision.layers.{}.mlp.norm": Same(theirs + second),
        "vision.layers.{}.mlp.up": Linear(theirs + "mlp.fc1"),
        "vision.layers.{}.mlp.down": Linear(theirs + "mlp.fc2"),
    }


def _sizes(width: int, layers: int, heads: int, patch: int, epsilon: float) -> dict[str, tuple[str, Any]]:
    return {
        "hidden_size": ("width", width),
        "num_hidden_layers": ("layers", layers),
        "num_attention_heads": ("heads", heads),
        "image_size": ("image_size", 224),
        "patch_size": ("patch", patch),
        "layer_norm_eps": ("norm_epsilon", epsilon),
    }


_LAYER, _ACTIVATIONS = (
    "encoder.layers.{}.",
    {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "quick_gelu": "quick_gelu"},
)
_QKV = QueryKeyValue(*(f"{_LAYER}self_attn.{part}_proj" for part in "qkv"))
_CLIP = Tower(
    "CLIPVisionModel",
    trunk="",
    tensors={
        "vision.embedding.patches": Patches("embeddings.patch_embedding"),
        "vision.embedding.leading": OneRow("embeddings.class_embedding"),
        "vision.embedding.positions": Same("embeddings.position_embedding.weight"),
        "vision.embedding.norm": Same("pre_layrnorm"),
        **_layer(_LAYER, "layer_norm1", "layer_norm2", _QKV, "self_attn.out_proj"),
    },
    fields=_sizes(768, 12, 12, 32, 1e-5) | {"intermediate_size": ("mlp_width", 3072)},
    always={"form": "clip", "mean": CLIP_MEAN, "std": CLIP_STD},
    activation="hidden_act",
    activations={"quick_gelu": "quick_gelu"} | _ACTIVATIONS,
    context=("image_size", 224),
    neutral={"num_channels": 3},
)
TOWERS = {
    "clip_vision_model": _CLIP,
    "siglip_vision_model": dataclasses.replace(
        _CLIP,
        architecture="SiglipVisionModel",
        fields=_sizes(768, 12, 12, 16, 1e-6) | {"intermediate_size": ("mlp_width", 3072)},
        always={"form": "siglip", "mean": (0.5,) * 3, "std": (0.5,) * 3, "fit": "stretch"},
        activations={"gelu_pytorch_tanh": "gelu_tanh"} | _ACTIVATIONS,
    ),
    "radio": dataclasses.replace(
        _CLIP,
        architecture="RadioModel",
        tensors={
            "vision.embedding.patches": Linear("patch_generator.embedder"),
            "vision.embedding.leading": Same("patch_generator.cls_token.token"),
            "vision.embedding.positions": InABatch("patch_generator.pos_embed"),
            **_layer("blocks.{}.", "norm1", "norm2", Stacked("blocks.{}.attn.qkv"), "attn.proj"),
        },
        fields=_sizes(1280, 32, 16, 16, 1e-6) | {"norm_mean": ("mean", CLIP_MEAN), "norm_std": ("std", CLIP_STD)},
        always={"form": "radio", "fit": "stretch"},
        activations=_ACTIVATIONS,
        neutral={"num_channels": 3, "use_swiglu_ffn": False, "qkv_bias": True, "layerscale_value": 1},
    ),
}


def read_tower(fields: Mapping[str, Any], folder: Folder) -> tuple[Tower, dict[str, Any]]:
    """With all its layers, and the preparing of images that the folder's processor has."""
    kind = fields.get("model_type")
    if (tower := TOWERS.get(str(kind))) is None:
        raise InputError(f"the vision encoder {kind} is not supported. These are: {', '.join(TOWERS)}.")
    activation = fields.get(tower.activation, next(iter(tower.activations)))
    changed = [name for name, neutral in tower.neutral.items() if fields.get(name, neutral) != neutral]
    for name in changed + [tower.activation] * (activation not in tower.activations):
        raise InputError(f"the vision encoder's {name}={fields[name]} changes the mathematics, and is not supported.")
    own = {**tower.always, "activation": tower.activations[activation]}
    own |= {setting: fields.get(field, default) for field, (setting, default) in tower.fields.items()}
    if kind == "radio":
        return tower, own | {
            "mlp_width": int(own["width"] * fields.get("mlp_ratio", 4)),
            "registers": fields.get("num_cls_tokens", 3) + fields.get("num_registers", 7),
            "grid": fields.get("max_img_size", 2048) // own["patch"],
        }
    steps = folder.optional("processor_config.json").get("image_processor") or folder.optional(
        "preprocessor_config.json"
    )
    own |= {name: steps[f"image_{name}"] for name in ("mean", "std") if steps.get(f"image_{name}")}
    own |= {"mean": (0,) * 3, "std": (1,) * 3} if steps.get("do_normalize") is False else {}
    if "size" in steps:
        square = isinstance(steps["size"], dict) and "height" in steps["size"]
        own["fit"] = "pad" if steps.get("do_pad") else "stretch" if square else "crop"
    if (resample := steps.get("resample")) is not None:
        if resample not in range(len(RESAMPLES)):
            raise InputError(f"the image processor's resample={resample} is none of Pillow's filters.")
        own["resample"] = RESAMPLES[resample]
    return tower, own | {"grid": own["image_size"] // own["patch"]}


class Vit:
    """A vision encoder's own folder, or that of a model with a text encoder too."""

    def __init__(self, folder: Folder) -> None:
        self._folder, fields = folder, folder.fields
        with folder.reading_config():
            if fields.get("model_type") in ("clip", "siglip"):
                fields = (fields.get("vision_config") or {}) | {"model_type": f"{fields['model_type']}_vision_model"}
            self._tower, self.settings = read_tower(fields, folder)
            if self.settings["form"] != "radio":  # As in LLaVA: the last layer was trained only for its pooled token.
                self.settings["layers"] = max(self.settings["layers"] - 1, 1)

    def weights(self, model: ModelConfig) -> Weights:
        tower, layers = self._tower, model.of_encoder.layers
        tensors = {
            name: x for name, x in self._folder.tensors(tower.spelling).items() if not tower.beyond(name, layers)
        }
        for name in [name for name in tensors if name.endswith(".lambda1")]:
            if not np.all(tensors.pop(name).read() == 1):
                raise InputError(f"{self._folder.name} scales its layers' outputs ({name}), which is not supported.")
        shapes = {name: shape for name, shape in weight_shapes(model).items() if name.startswith("vision.")}
        return self._folder.weights({name: (x, *tower.form(name, model)) for name, x in shapes.items()}, tensors, model)
