"""The mappings between mxla and transformers' classes for BERT, Megatron-BERT and T5.

These are the models that train on masked text. Import and export both read them from `architecture_table.py`.
An entry maps mxla's weights to the class's tensors (`tensors`, where `{}` is the layer's index and each value converts
the layout), and config.json's fields to mxla's `model` settings (`fields`, each with transformers' default).
`fixed_settings` are those that the class has no field for. `neutral_values` are fields that mxla accepts only with
that value. The subclasses override methods for what the tables cannot say.

A key of `tensors` that is a whole weight's name, such as "embedding.positions", maps to a whole tensor's name. Any
other key names a module, and `.weight` or `.bias` is appended on both sides. `activations` gives mxla's name for each
value of the field `activation_field`, and its first entry is the default.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mxla.config.model import ModelConfig
from mxla.formats.huggingface.architecture import (
    REQUIRED,
    SIZE_FIELDS,
    UNGATED_ACTIVATIONS,
    HfArchitecture,
    LengthField,
)
from mxla.formats.huggingface.weight_transforms import (
    ByHead,
    GateAndValue,
    QueryKeyValue,
    Repeated,
    Same,
    Transform,
    Transposed,
)

_LAYER = "bert.encoder.layer.{}."
_HEAD = "cls.predictions."


class _Bert(HfArchitecture):
    """BERT's mapping. The first of `other_classes` is the pretraining class, which has the sentence-order head too."""

    def canonical_name(self, name: str) -> str | None:
        """Returns a saved tensor's name as the table spells it, or None if the tensor is not needed.

        Early files call a norm's parameters `gamma` and `beta`.
        """
        name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
        if name.endswith(".position_ids"):
            return None
        return name if name.startswith("cls.") else super().canonical_name(name)

    def transform_and_names(self, weight: str, model: ModelConfig) -> tuple[Transform, list[str]]:
        """Returns the transform of the mxla weight with this name, and the names of the tensors that hold it.

        With post-norm, the norm that begins an mxla layer is the one that ends the previous layer in transformers.
        """
        norm = re.fullmatch(r"(?:layers\.(\d+)\.attention|head)\.norm\.(\w+)", weight)
        if norm and model.bert and model.bert.post_norm:
            layer, weight_or_bias = norm.groups()  # `layer` is None for the head, which follows the last layer.
            previous = int(layer or model.layers) - 1
            owner = _LAYER.format(previous) + "output." if previous >= 0 else "bert.embeddings."
            return Same(), [f"{owner}LayerNorm.{weight_or_bias}"]
        if weight == "head.bias" and not model.tied_head:
            names = [f"{_HEAD}bias", f"{_HEAD}decoder.bias"]
            return Repeated(*names), names
        return super().transform_and_names(weight, model)

    def tied_copies(self, model: ModelConfig) -> dict[str, str]:
        """Maps each tensor that only repeats another, here a tied head's weight and bias, to its original."""
        return super().tied_copies(model) | ({f"{_HEAD}decoder.bias": f"{_HEAD}bias"} if model.tied_head else {})

    def settings_from(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the setting that config.json implies: only the pretraining class has the sentence-order head."""
        return {"bert.sentence_order": fields.get("architectures") == [self.other_classes[0]]}

    def fields_for(self, model: ModelConfig) -> dict[str, Any]:
        """Returns the fields of an exported config.json that the table does not give."""
        assert model.bert is not None
        class_name = self.other_classes[0] if model.bert.sentence_order else self.class_name
        return {"architectures": [class_name], "type_vocab_size": max(model.bert.token_types, 1)}

    def settings_from_tensors(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Tells from the saved tensors whether the model has the sentence-order head."""
        return {"bert.sentence_order": "cls.seq_relationship.weight" in tensors}


BERT = _Bert(
    "BertForMaskedLM",
    base_prefix="bert.",
    tensors={
        "embedding.tokens": Same("bert.embeddings.word_embeddings"),
        "embedding.positions": Same("bert.embeddings.position_embeddings.weight"),
        "embedding.types": Same("bert.embeddings.token_type_embeddings.weight"),
        "layers.{}.attention.qkv": QueryKeyValue(
            *(f"{_LAYER}attention.self.{part}" for part in ("query", "key", "value"))
        ),
        "layers.{}.attention.out": Transposed(_LAYER + "attention.output.dense"),
        # With post-norm, the norm after attention begins the MLP. `transform_and_names` has the other such norms.
        "layers.{}.mlp.norm": Same(_LAYER + "attention.output.LayerNorm"),
        "layers.{}.mlp.up": Transposed(_LAYER + "intermediate.dense"),
        "layers.{}.mlp.down": Transposed(_LAYER + "output.dense"),
        "head.dense": Transposed(_HEAD + "transform.dense"),
        "head.dense_norm": Same(_HEAD + "transform.LayerNorm"),
        "head.tokens": Same(_HEAD + "decoder"),
        "head.bias": Same(_HEAD + "bias"),
        "head.pooler": Transposed("bert.pooler.dense"),
        "head.order": Transposed("cls.seq_relationship"),
    },
    fields={
        field: meaning for field, meaning in SIZE_FIELDS.items() if field not in ("num_key_value_heads", "head_dim")
    }
    | {
        "tie_word_embeddings": ("tied_head", True),
        "layer_norm_eps": ("norm_epsilon", 1e-12),
        "max_position_embeddings": ("max_positions", 512),
        "type_vocab_size": ("bert.token_types", 2),
    },
    fixed_settings={"norm": "layer", "bias": True, "positions": "learned", "head_bias": True, "bert.post_norm": True},
    activation_field="hidden_act",
    activations={"gelu": "gelu"} | UNGATED_ACTIVATIONS | {"relu": "relu"},
    max_length_field=LengthField("max_position_embeddings", default=512),
    dropouts={"hidden_dropout_prob": "dropout", "attention_probs_dropout_prob": "attention_dropout"},
    family="bert",
    other_classes=("BertForPreTraining", "BertModel"),
    neutral_values={"is_decoder": False, "is_causal": False, "position_embedding_type": "absolute"},
)
MEGATRON_BERT = dataclasses.replace(
    BERT,
    class_name="MegatronBertForMaskedLM",
    tensors={
        **BERT.tensors,
        "layers.{}.attention.norm": Same(_LAYER + "attention.ln"),
        "layers.{}.mlp.norm": Same(_LAYER + "ln"),
        "head.norm": Same("bert.encoder.ln"),
    },
    fixed_settings={**BERT.fixed_settings, "bert.post_norm": False},
    other_classes=("MegatronBertForPreTraining", "MegatronBertModel"),
)


class _T5(HfArchitecture):
    """T5's mapping, for both the original MLP and the gated one of T5 1.1."""

    def canonical_name(self, name: str) -> str | None:
        """Returns a saved tensor's name unchanged, or None for the cross-attention's relative position bias."""
        return None if "EncDecAttention.relative_attention_bias" in name else name  # Early files have it, unused.

    def transform_and_names(self, weight: str, model: ModelConfig) -> tuple[Transform, list[str]]:
        """Returns an mxla weight's transform and tensor names. A gated MLP has `wi_0` and `wi_1` in place of `wi`."""
        transform, names = super().transform_and_names(weight, model)
        if model.gated and weight.endswith("mlp.up.weight"):
            return GateAndValue(), [names[0].replace(".wi.", f".wi_{half}.") for half in (0, 1)]
        return transform, names

    def tied_copies(self, model: ModelConfig) -> dict[str, str]:
        """Maps each tensor that only repeats another to its original. Both stacks' embeddings repeat `shared`."""
        embeddings = {f"{stack}.embed_tokens.weight": "shared.weight" for stack in ("encoder", "decoder")}
        return super().tied_copies(model) | embeddings

    def settings_from(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the decoder's depth and the factor on the LM head's input, which the table cannot give.

        The original T5, whose head is tied, scales by 1 / sqrt(d_model). T5 1.1 does not scale.
        """
        scaled = fields.get("scale_decoder_outputs", fields.get("tie_word_embeddings") is not False)
        return {
            "layers": fields.get("num_decoder_layers") or fields["num_layers"],
            "head_scale": fields["d_model"] ** -0.5 if scaled else 1,
        }

    def fields_for(self, model: ModelConfig) -> dict[str, Any]:
        """Returns the fields of an exported config.json that the table does not give."""
        return {"num_decoder_layers": model.layers, "is_encoder_decoder": True}

    def settings_from_tensors(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Tells from the tensors whether the LM head is tied.

        Recent versions of transformers call every T5 tied, and still use a separate head if the file has one.
        """
        head = tensors.get("lm_head.weight")
        embedding = tensors.get("shared.weight")
        return {"tied_head": not (head and embedding) or np.array_equal(head.read(), embedding.read())}


def _stack_tensors(prefix: str, hf_prefix: str, mlp_index: int) -> dict[str, Transform]:
    """Returns the table of tensors for T5's encoder or decoder, without cross-attention.

    `prefix` and `hf_prefix` name the stack on each side, and `mlp_index` is the MLP's place in a transformers block.
    """
    layer = hf_prefix + ".block.{}.layer."
    first_attention = f"{hf_prefix}.block.0.layer.0.SelfAttention."
    return {
        # The relative position bias, which all layers of a stack share. transformers keeps it in the first.
        prefix + "distances": Same(first_attention + "relative_attention_bias"),
        prefix + "layers.{}.attention.norm": Same(layer + "0.layer_norm"),
        prefix + "layers.{}.attention.qkv": QueryKeyValue(*(f"{layer}0.SelfAttention.{part}" for part in "qkv")),
        prefix + "layers.{}.attention.out": Transposed(layer + "0.SelfAttention.o"),
        prefix + "layers.{}.mlp.norm": Same(f"{layer}{mlp_index}.layer_norm"),
        prefix + "layers.{}.mlp.up": Transposed(f"{layer}{mlp_index}.DenseReluDense.wi"),
        prefix + "layers.{}.mlp.down": Transposed(f"{layer}{mlp_index}.DenseReluDense.wo"),
    }


_CROSS = "decoder.block.{}.layer.1."
T5 = _T5(
    "T5ForConditionalGeneration",
    base_prefix="",
    tensors={
        "embedding.tokens": Same("shared"),
        **_stack_tensors("encoder.", "encoder", mlp_index=1),
        "encoder.end.norm": Same("encoder.final_layer_norm"),
        **_stack_tensors("", "decoder", mlp_index=2),
        "layers.{}.cross.norm": Same(_CROSS + "layer_norm"),
        "layers.{}.cross.q": ByHead(_CROSS + "EncDecAttention.q"),
        "layers.{}.cross.kv": ByHead(_CROSS + "EncDecAttention.k", _CROSS + "EncDecAttention.v"),
        "layers.{}.cross.out": Transposed(_CROSS + "EncDecAttention.o"),
        "head.norm": Same("decoder.final_layer_norm"),
        "head.tokens": Same("lm_head"),
    },
    fields={
        "vocab_size": ("vocab_size", REQUIRED),
        "d_model": ("width", REQUIRED),
        "d_kv": ("head_size", 64),
        "d_ff": ("mlp_width", REQUIRED),
        "num_heads": ("heads", REQUIRED),
        "num_layers": ("encoder.layers", REQUIRED),
        "relative_attention_num_buckets": ("encoder.buckets", 32),
        "relative_attention_max_distance": ("encoder.max_distance", 128),
        "decoder_start_token_id": ("encoder.start_token", 0),
        "layer_norm_epsilon": ("norm_epsilon", 1e-6),
        "tie_word_embeddings": ("tied_head", True),
    },
    fixed_settings={"positions": "relative", "attention_scale": 1},
    activation_field="feed_forward_proj",
    activations={"relu": "relu", "gated-gelu": "geglu_tanh", "gated-silu": "swiglu"} | UNGATED_ACTIVATIONS,
    max_length_field=LengthField("n_positions", default=512),
    dropouts={"dropout_rate": "dropout"},
    family="encoder",  # mxla's name for encoder-decoder models.
    other_classes=("T5WithLMHeadModel",),
    neutral_values={"is_encoder_decoder": True},
)
