"""Imports the vision encoders (ViTs) of CLIP, SigLIP and RADIO, for use in a vision-language model.

`TOWERS` has a `Tower` for each transformers class, which consists of tables. `fields` maps each field of config.json to
mxla's setting and transformers' default. `neutral_values` lists fields that must have the given value.

`tensors` maps each mxla weight or module (`{}` is the layer) to a `Transform` that names transformers' tensors and
converts their layout. For a module, `.weight` or `.bias` is appended to the names on both sides. An entry for which the
model has no weight is ignored, so SigLIP can share CLIP's table.

Of the transforms, `Same` copies, `Transposed` transposes an `nn.Linear`, `QueryKeyValue` and `Stacked` make the fused
QKV, `Patches` flattens a convolution, `OneRow` adds an axis, `InABatch` drops one, and `OfEncoder` applies another
transform with the ViT's sizes.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mxla.checkpoint.source import Weights, weight_shapes
from mxla.config.families import CLIP_MEAN, CLIP_STD, RESAMPLES
from mxla.config.model import ModelConfig
from mxla.errors import InputError
from mxla.formats.huggingface.architecture import HfArchitecture, LengthField
from mxla.formats.huggingface.folder import Folder, WeightSource
from mxla.formats.huggingface.weight_transforms import (
    InABatch,
    OfEncoder,
    OneRow,
    Patches,
    QueryKeyValue,
    Same,
    Stacked,
    Transform,
    Transposed,
)


class Tower(HfArchitecture):
    """The mapping for a vision encoder, which transformers calls a tower.

    Its `fields` and `fixed_settings` name settings of `model.vision`. There, `form` is the variant of ViT, and `fit`
    says how an image is made square. The weight `leading` holds the class and register tokens.
    """

    def canonical_name(self, name: str) -> str | None:
        """Returns a saved tensor's name without its prefixes, or None for a tensor that is not imported.

        Those include the final norm, the pooling heads and the text tower, which serve contrastive training.
        """
        name = name.removeprefix("vision_model.").removeprefix("radio_model.").removeprefix("model.")
        unused = (
            r"(post_layernorm|head|text_model|(text|visual)_projection|input_conditioner)\..*|logit_.*|summary_idxs"
        )
        return None if re.fullmatch(rf"{unused}|.*\.position_ids|.*\.video_embedder\.weight", name) else name

    def is_past_layer(self, name: str, layers: int) -> bool:
        """Whether a tensor belongs to a layer after the first `layers`, whose output is not used."""
        match = re.search(r"(?:layers|blocks)\.(\d+)\.", name)
        return match is not None and int(match[1]) >= layers


def _layer_tensors(
    hf_prefix: str, attention_norm: str, mlp_norm: str, qkv: Transform, out: str
) -> dict[str, Transform]:
    """Returns the table of tensors for a ViT layer, from transformers' names for its modules."""
    return {
        "vision.layers.{}.attention.norm": Same(hf_prefix + attention_norm),
        "vision.layers.{}.attention.qkv": OfEncoder(qkv),
        "vision.layers.{}.attention.out": Transposed(hf_prefix + out),
        "vision.layers.{}.mlp.norm": Same(hf_prefix + mlp_norm),
        "vision.layers.{}.mlp.up": Transposed(hf_prefix + "mlp.fc1"),
        "vision.layers.{}.mlp.down": Transposed(hf_prefix + "mlp.fc2"),
    }


def _size_fields(*, width: int, layers: int, heads: int, patch: int, epsilon: float) -> dict[str, tuple[str, Any]]:
    """Returns the config fields that all towers share, with these defaults."""
    return {
        "hidden_size": ("width", width),
        "num_hidden_layers": ("layers", layers),
        "num_attention_heads": ("heads", heads),
        "image_size": ("image_size", 224),
        "patch_size": ("patch", patch),
        "layer_norm_eps": ("norm_epsilon", epsilon),
    }


_LAYER = "encoder.layers.{}."
_ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "quick_gelu": "quick_gelu"}
_QKV = QueryKeyValue(*(f"{_LAYER}self_attn.{part}_proj" for part in "qkv"))
_CLIP = Tower(
    "CLIPVisionModel",
    base_prefix="",
    tensors={
        "vision.embedding.patches": Patches("embeddings.patch_embedding"),
        "vision.embedding.leading": OneRow("embeddings.class_embedding"),
        "vision.embedding.positions": Same("embeddings.position_embedding.weight"),
        "vision.embedding.norm": Same("pre_layrnorm"),  # The misspelling is transformers'.
        **_layer_tensors(_LAYER, "layer_norm1", "layer_norm2", _QKV, "self_attn.out_proj"),
    },
    fields=_size_fields(width=768, layers=12, heads=12, patch=32, epsilon=1e-5)
    | {"intermediate_size": ("mlp_width", 3072)},
    fixed_settings={"form": "clip", "mean": CLIP_MEAN, "std": CLIP_STD},
    activation_field="hidden_act",
    activations={"quick_gelu": "quick_gelu"} | _ACTIVATIONS,  # The first is the class's default.
    max_length_field=LengthField("image_size", default=224),
    neutral_values={"num_channels": 3},
)
# By `model_type`. On export, `llava.py` finds a tower by the key FORM_vision_model, where FORM is its `form`.
TOWERS = {
    "clip_vision_model": _CLIP,
    "siglip_vision_model": dataclasses.replace(
        _CLIP,
        class_name="SiglipVisionModel",
        fields=_size_fields(width=768, layers=12, heads=12, patch=16, epsilon=1e-6)
        | {"intermediate_size": ("mlp_width", 3072)},
        fixed_settings={"form": "siglip", "mean": (0.5,) * 3, "std": (0.5,) * 3, "fit": "stretch"},
        activations={"gelu_pytorch_tanh": "gelu_tanh"} | _ACTIVATIONS,
    ),
    "radio": dataclasses.replace(
        _CLIP,
        class_name="RadioModel",
        tensors={
            "vision.embedding.patches": Transposed("patch_generator.embedder"),
            "vision.embedding.leading": Same("patch_generator.cls_token.token"),
            "vision.embedding.positions": InABatch("patch_generator.pos_embed"),
            **_layer_tensors("blocks.{}.", "norm1", "norm2", Stacked("blocks.{}.attn.qkv"), "attn.proj"),
        },
        fields=_size_fields(width=1280, layers=32, heads=16, patch=16, epsilon=1e-6)
        | {"norm_mean": ("mean", CLIP_MEAN), "norm_std": ("std", CLIP_STD)},
        fixed_settings={"form": "radio", "fit": "stretch"},
        activations=_ACTIVATIONS,
        neutral_values={"num_channels": 3, "use_swiglu_ffn": False, "qkv_bias": True, "layerscale_value": 1},
    ),
}


def read_tower(fields: Mapping[str, Any], folder: Folder) -> tuple[Tower, dict[str, Any]]:
    """Returns a vision encoder's mapping and its `model.vision` settings, from its config's fields.

    The settings count all of its layers. They include the image preprocessing, which comes from the folder's processor
    or, for RADIO, from `fields`. An unsupported class or field raises `InputError`.
    """
    model_type = fields.get("model_type")
    tower = TOWERS.get(str(model_type))
    if tower is None:
        raise InputError(f"the vision encoder {model_type} is not supported. These are: {', '.join(TOWERS)}.")
    activation = fields.get(tower.activation_field, next(iter(tower.activations)))
    unsupported = [name for name, neutral in tower.neutral_values.items() if fields.get(name, neutral) != neutral]
    if activation not in tower.activations:
        unsupported.append(tower.activation_field)
    if unsupported:
        name = unsupported[0]
        raise InputError(f"the vision encoder's {name}={fields[name]} changes the mathematics, and is not supported.")
    settings = {**tower.fixed_settings, "activation": tower.activations[activation]}
    settings |= {setting: fields.get(field, default) for field, (setting, default) in tower.fields.items()}
    # `grid` is the side of the square of learned positions. RADIO learns them for its largest image.
    if model_type == "radio":
        return tower, settings | {
            "mlp_width": int(settings["width"] * fields.get("mlp_ratio", 4)),
            "registers": fields.get("num_cls_tokens", 3) + fields.get("num_registers", 7),
            "grid": fields.get("max_img_size", 2048) // settings["patch"],
        }
    settings |= _preprocessing_settings(folder)
    return tower, settings | {"grid": settings["image_size"] // settings["patch"]}


def _preprocessing_settings(folder: Folder) -> dict[str, Any]:
    """Returns the `model.vision` settings for normalizing and resizing that the folder's image processor states."""
    processor = folder.optional_json("processor_config.json").get("image_processor")
    if not processor:
        processor = folder.optional_json("preprocessor_config.json")
    settings = {name: processor[f"image_{name}"] for name in ("mean", "std") if processor.get(f"image_{name}")}
    if processor.get("do_normalize") is False:
        settings |= {"mean": (0,) * 3, "std": (1,) * 3}
    if "size" in processor:
        if processor.get("do_pad"):
            settings["fit"] = "pad"
        elif isinstance(processor["size"], dict) and "height" in processor["size"]:
            settings["fit"] = "stretch"
        else:
            settings["fit"] = "crop"
    resample = processor.get("resample")
    if resample is not None:
        if resample not in range(len(RESAMPLES)):
            raise InputError(f"the image processor's resample={resample} is none of Pillow's filters.")
        settings["resample"] = RESAMPLES[resample]
    return settings


class Vit:
    """A pretrained vision encoder, from its own folder or from that of a whole CLIP or SigLIP model.

    `settings` holds its `model.vision` settings, which leave out the last layer of a CLIP or SigLIP.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        fields = folder.fields
        with folder.reading_config():
            if fields.get("model_type") in ("clip", "siglip"):
                fields = (fields.get("vision_config") or {}) | {"model_type": f"{fields['model_type']}_vision_model"}
            self._tower, self.settings = read_tower(fields, folder)
            # As in LLaVA, the last layer is dropped: it was trained only for its pooled token.
            if self.settings["form"] != "radio":
                self.settings["layers"] = max(self.settings["layers"] - 1, 1)

    def weights(self, model: ModelConfig) -> Weights:
        """Returns the `vision.*` weights for as many layers as `model` uses."""
        tower = self._tower
        layers = model.encoder_model.layers
        saved = self._folder.tensors(tower.canonical_name)
        tensors = {name: tensor for name, tensor in saved.items() if not tower.is_past_layer(name, layers)}
        # These are LayerScale's factors. mxla's ViT has none, so they must all be 1.
        for name in [name for name in tensors if name.endswith(".lambda1")]:
            if not np.all(tensors.pop(name).read() == 1):
                raise InputError(f"{self._folder.name} scales its layers' outputs ({name}), which is not supported.")
        shapes = {name: shape for name, shape in weight_shapes(model).items() if name.startswith("vision.")}
        sources = {name: WeightSource(shape, *tower.transform_and_names(name, model)) for name, shape in shapes.items()}
        return self._folder.weights(sources, tensors, model)
