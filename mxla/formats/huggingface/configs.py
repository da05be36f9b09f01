"""Translates between transformers' config.json and mxla's `model` settings, in both directions.

Throughout, a "field" is a key of config.json, a "setting" is one of mxla's by its dotted name, and an "architecture"
is the `HfArchitecture` whose tables pair the two for one transformers class. This module handles what those tables
cannot say: RoPE scaling, sliding windows, and which layers have experts. Each `_read_*` function has its inverse in
`write_model`, and the two must change together.
"""

import re
from collections.abc import Mapping
from typing import Any

from mxla.config import Config
from mxla.config.model import ModelConfig
from mxla.config.root import flatten
from mxla.errors import InputError
from mxla.formats.huggingface.architecture import NEUTRAL_VALUES, REQUIRED, HfArchitecture
from mxla.formats.huggingface.architecture_table import HF_ARCHITECTURES
from mxla.formats.huggingface.hybrids import block_fields, with_blocks

type Fields = dict[str, Any]  # The contents of a config.json, or of one of its sections.

_MAX_LAYERS = 4096  # The most that `model.layers` allows. It bounds the lists that a bad config.json can cause.
# transformers' defaults.
_DEFAULT_ROPE_THETA = 10_000.0
_DEFAULT_SLIDING_WINDOW = 4096
_DEFAULT_MAX_WINDOW_LAYERS = 28

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_CONTEXT_EXTENSION = {"factor": "factor", _ORIGINAL_LENGTH: "original_positions"}
_OPTIONAL_YARN_FIELDS = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")
# For each supported `rope_type`: its fields, each with its setting in `model.rotary`.
_ROPE_TYPES = {
    "default": {},
    "linear": {"factor": "factor"},
    "llama3": {
        **_CONTEXT_EXTENSION,
        "low_freq_factor": "low_frequency_factor",
        "high_freq_factor": "high_frequency_factor",
    },
    "yarn": _CONTEXT_EXTENSION | {name: name for name in _OPTIONAL_YARN_FIELDS},
}


def find_architecture(fields: Mapping[str, Any]) -> HfArchitecture:
    """Returns the architecture that config.json names. Refuses a `model_type` or a class that is not supported."""
    model_type = fields.get("model_type")
    classes = fields.get("architectures")
    if isinstance(model_type, str) and model_type in HF_ARCHITECTURES:
        architecture = HF_ARCHITECTURES[model_type]
        base_class = re.sub("(ForCausalLM|LMHeadModel)$", "Model", architecture.class_name)  # Without an LM head.
        accepted = [[name] for name in (architecture.class_name, base_class, *architecture.other_classes)]
        if classes in (None, []) or classes in accepted:
            return architecture
    supported = ", ".join(known.class_name for known in HF_ARCHITECTURES.values())
    raise InputError(
        f"the architecture {classes or 'of this model'} (model_type {model_type}) is not supported. "
        f"These are: {supported}, LlavaForConditionalGeneration."
    )


def _unsupported(field: str, value: Any, detail: str = "") -> InputError:
    """Returns the error for a field's value that mxla cannot honour. `detail` ends the sentence."""
    return InputError(f"{field}={str(value)[:80]} changes the mathematics, and is not supported{detail}.")


def read_model(fields: Mapping[str, Any], architecture: HfArchitecture) -> ModelConfig:
    """Returns the model that config.json describes. Refuses a field that would make mxla compute something else.

    Dropout is left off: it is a choice of training, and on attention it rules out the fused kernels.
    """
    fields = _normalized(fields, architecture)
    settings = dict(architecture.fixed_settings)  # Those that the class implies, and has no field for.
    if "positions" not in architecture.fixed_settings:  # A class that does not fix the type of positions uses RoPE.
        fields, rotary_settings = _read_rotary(fields, architecture)
        settings |= rotary_settings
    _require_neutral(fields, architecture)
    for field, (setting, default) in architecture.fields.items():
        if default is REQUIRED and fields.get(field) is None:
            raise InputError(f"{field} is missing.")
        settings[setting] = fields.get(field, default)
    settings["activation"] = _read_activation(fields, architecture)
    settings["window"] = _read_window(fields, architecture)
    settings |= _read_moe(fields, architecture)
    settings |= architecture.settings_from(fields)
    if architecture.is_hybrid:  # A layer is a single block, such as Mamba or attention, and not attention and an MLP.
        settings = with_blocks(settings, fields, architecture)
    try:
        return Config.from_settings({"model": settings}).model
    except InputError as error:
        raise InputError(_with_field_names(str(error), architecture)) from None


def _fields_by_setting(architecture: HfArchitecture) -> dict[str, str]:
    return {setting: field for field, (setting, _) in architecture.fields.items()}


def _normalized(fields: Mapping[str, Any], architecture: HfArchitecture) -> Fields:
    """Returns the fields under the names that the architecture's table uses, with `architecture.defaults` filled in."""
    # `_read_rotary` fills in rope_theta, because it must see whether config.json gives one.
    normalized = {name: value for name, value in architecture.defaults.items() if name != "rope_theta"}
    normalized.update(fields)
    normalized |= {field: normalized[older] for older, field in architecture.aliases.items() if older in normalized}
    if architecture.moe_layers != "none":
        # Versions of transformers differ in their name for the number of experts.
        counts = [normalized.pop(name) for name in ("num_experts", "num_local_experts") if name in normalized]
        experts_field = _fields_by_setting(architecture)["moe.experts"]
        normalized.setdefault(experts_field, counts[0] if counts else None)
    return normalized


def _require_neutral(fields: Mapping[str, Any], architecture: HfArchitecture) -> None:
    """Refuses a field that changes the mathematics and has no setting, unless its value is one without effect."""
    for field, neutral_value in {**NEUTRAL_VALUES, **architecture.neutral_values}.items():
        if field not in architecture.fields and fields.get(field) not in (None, neutral_value):
            remedy = " (give the unquantized model)" if field.startswith("quant") else ""
            raise _unsupported(field, fields[field], remedy)


def _with_field_names(message: str, architecture: HfArchitecture) -> str:
    """Rewrites each `setting=` in an error message as the `field=` of config.json that the setting came from."""
    by_setting = _fields_by_setting(architecture)
    # The checks of the `moe` section name its settings without the section.
    field_names = {setting.removeprefix("moe."): field for setting, field in by_setting.items()}
    field_names |= by_setting
    field_names |= {"window": "sliding_window", "rotary.base": "rope_theta"}
    return re.sub(r"(?:model\.)?([a-z_.]+)=", lambda match: f"{field_names.get(match[1], match[1])}=", message)


def _read_activation(fields: Mapping[str, Any], architecture: HfArchitecture) -> str:
    """Returns mxla's name for the activation that config.json names."""
    default = next(iter(architecture.activations))  # The table begins with the class's default.
    activation = str(fields.get(architecture.activation_field, default))
    if activation not in architecture.activations:
        raise _unsupported(
            architecture.activation_field, activation, f" (these are: {', '.join(architecture.activations)})"
        )
    return architecture.activations[activation]


def _read_rotary(fields: Mapping[str, Any], architecture: HfArchitecture) -> tuple[Fields, dict[str, Any]]:
    """Reads RoPE from `rope_scaling`, or from its newer spelling `rope_parameters`.

    Returns a copy of the fields that has `rope_theta` and `partial_rotary_factor` at its top level if either spelling
    gives them, and the `rotary` settings of the base and the scaling.
    """
    section = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    section_fields = fields.get(section) or {}
    if not isinstance(section_fields, dict):
        raise _unsupported(section, section_fields)
    has_base = "rope_theta" in section_fields or "rope_theta" in fields
    if section == "rope_scaling" and fields.get("rope_parameters") and not has_base:
        hidden = fields["rope_parameters"]
        raise InputError(f"rope_scaling hides rope_parameters={hidden} and its base: keep just one of the two.")

    rope = {name: value for name, value in section_fields.items() if value is not None}
    older_type = rope.pop("type", "default")
    rope_type = rope.pop("rope_type", older_type)
    if str(rope_type) not in _ROPE_TYPES:
        raise _unsupported(f"{section}.rope_type", rope_type, f" (these are: {', '.join(_ROPE_TYPES)})")
    top_level = dict(fields)
    for name in ("rope_theta", "partial_rotary_factor"):
        if name in rope:
            top_level[name] = rope.pop(name)

    setting_names = _ROPE_TYPES[rope_type]
    if _ORIGINAL_LENGTH in setting_names:
        length_field, default_length = architecture.max_length_field
        max_length = top_level.get(length_field, default_length)
        rope[_ORIGINAL_LENGTH] = top_level.get(_ORIGINAL_LENGTH, rope.get(_ORIGINAL_LENGTH, max_length))
    if rope_type == "yarn":
        rope = _effective_yarn_fields(rope, section, architecture)
    if unknown := list(rope.keys() - setting_names.keys()):
        raise _unsupported(f"{section}.{unknown[0]}", rope[unknown[0]], f" with rope_type {rope_type}")
    if missing := list(setting_names.keys() - rope.keys() - set(_OPTIONAL_YARN_FIELDS)):
        raise InputError(f"{section}.{missing[0]} is missing.")

    settings = {setting_names[name]: value for name, value in rope.items()}
    settings["scaling"] = "none" if rope_type == "default" else rope_type
    settings["base"] = top_level.get("rope_theta", architecture.defaults.get("rope_theta", _DEFAULT_ROPE_THETA))
    return top_level, flatten(settings, "rotary.")


def _effective_yarn_fields(rope: Fields, section: str, architecture: HfArchitecture) -> Fields:
    """Returns YaRN's fields without those that have no effect. `section` is their place in config.json, for errors."""
    rope = {name: value for name, value in rope.items() if name != "finetuned"}
    if rope.get("truncate") is True:  # The default.
        del rope["truncate"]
    has_mla = "kv_lora_rank" in architecture.fields
    if has_mla and rope.get("mscale_all_dim") and not rope.get("mscale"):
        raise _unsupported(f"{section}.mscale_all_dim", rope["mscale_all_dim"], " without mscale")
    if rope.get("mscale") and rope.get("mscale_all_dim"):  # transformers uses both or neither.
        return rope
    return _without_mscale(rope)


def _without_mscale(rope: Fields) -> Fields:
    return {name: value for name, value in rope.items() if not name.startswith("mscale")}


def _read_window(fields: Mapping[str, Any], architecture: HfArchitecture) -> Any:
    """Returns the size of the sliding window, or None. Refuses a window that only some of the layers have.

    `architecture.windows` says when the class has a window: "never", "always", "flagged" (if `use_sliding_window` is
    set) or "switched" (if that is set, in the layers that `layer_types` or `max_window_layers` names).
    """
    if architecture.windows == "never":
        if fields.get("sliding_window") and fields.get("use_sliding_window", True):
            raise _unsupported("sliding_window", fields["sliding_window"], f" in {architecture.class_name}")
        return None
    deciding_field = "layer_types"  # The field that says which layers have the window.
    layer_types = set(map(str, fields.get("layer_types") or ()))
    if architecture.windows != "always" and not fields.get("use_sliding_window"):
        return None
    if architecture.windows == "switched" and not layer_types:
        deciding_field = "max_window_layers"
        first_sliding_layer = fields.get("max_window_layers", _DEFAULT_MAX_WINDOW_LAYERS)
        # If the first and the last layer agree, all do.
        for layer in (0, fields["num_hidden_layers"] - 1):
            layer_types.add("sliding_attention" if layer >= first_sliding_layer else "full_attention")
    window = fields.get("sliding_window", _DEFAULT_SLIDING_WINDOW)
    layers_agree = layer_types in (set(), {"full_attention"}, {"sliding_attention"})
    if window is not None and not layers_agree:
        value = fields.get(deciding_field, _DEFAULT_MAX_WINDOW_LAYERS)
        raise _unsupported(deciding_field, value, " (sliding_window must hold for all layers or none)")
    return None if layer_types == {"full_attention"} else window


def _read_moe(fields: Mapping[str, Any], architecture: HfArchitecture) -> dict[str, Any]:
    """Returns the MoE settings that are not simply one field each, such as which layers have experts."""
    if architecture.moe_layers == "stepped":  # Qwen: every `step`-th layer has experts, unless it is listed as dense.
        step = fields.get("decoder_sparse_step", 1)
        dense_layers = fields.get("mlp_only_layers") or ()
        # The pattern is repeated over the layers, so without exceptions one period is enough.
        length = min(fields["num_hidden_layers"] if dense_layers else step, _MAX_LAYERS)
        return {"moe.pattern": [(layer + 1) % step == 0 and layer not in dense_layers for layer in range(length)]}
    if architecture.moe_layers == "after_dense":  # DeepSeek-V3: only the first layers are dense.
        if fields.get("attention_bias"):
            raise _unsupported("attention_bias", True, f" in {architecture.class_name}")
        shared_width = (fields["n_shared_experts"] or 0) * fields["moe_intermediate_size"]
        return {
            "moe.dense_layers": fields["first_k_dense_replace"],
            "moe.shared_width": shared_width or None,
            # With group-limited routing, a group of experts is ranked by the sum of its two best scores.
            "moe.group_score": 2 if fields.get("n_group", 8) != 1 else None,  # 8 is transformers' default.
        }
    return {}


def write_model(model: ModelConfig, model_type: str) -> Fields:
    """Returns the config.json of this `model_type` that comes nearest to the model.

    It need not describe the same model: to find out, read it back and compare.
    """
    architecture = HF_ARCHITECTURES[model_type]
    settings = model.architecture_settings()  # Despite the name, these are mxla's settings, with defaults filled in.
    # Unless the class knows a bias for the QKV projection alone, all of attention's projections must get one.
    knows_qkv_bias = "qkv_bias" in architecture.fixed_settings or "qkv_bias" in architecture.fields
    if "qkv_bias" in settings and not knows_qkv_bias:
        settings["bias"] = settings["qkv_bias"]
    # `architecture_settings` has no MLP width for a model without a dense MLP, and no chunk size, but config.json does.
    settings["mlp_width"] = model.ffn_dim
    settings["mamba.chunk"] = model.mamba.chunk

    fields: Fields = {"architectures": [architecture.class_name], "model_type": model_type}
    for field, (setting, default) in architecture.fields.items():
        value = settings.get(setting)
        # A null q_lora_rank has a meaning of its own: the queries are not compressed.
        if value is None and setting != "latent.q_rank":
            value = default
        fields[field] = value
    if architecture.is_hybrid:
        fields |= block_fields(model, architecture)
    else:
        fields |= _write_moe(model, architecture)
    fields[architecture.activation_field] = _write_activation(model, architecture)
    fields |= {field: getattr(model, setting) for field, setting in architecture.dropouts.items()}
    if architecture.windows != "never":  # `_read_window` explains these modes.
        fields["sliding_window"] = model.window
    if architecture.windows in ("flagged", "switched"):
        fields["use_sliding_window"] = bool(model.window)
        fields["max_window_layers"] = 0 if model.window else model.layers
    if "positions" not in architecture.fixed_settings:
        fields |= _write_rotary(model)
    return fields | architecture.fields_for(model)


def _write_activation(model: ModelConfig, architecture: HfArchitecture) -> str:
    """Returns transformers' name for the model's activation, or the class's default if it has no such activation."""
    for hf_name, mxla_name in architecture.activations.items():
        if mxla_name == model.activation:
            return hf_name
    return next(iter(architecture.activations))


def _write_rotary(model: ModelConfig) -> Fields:
    """Returns RoPE's fields in the older spelling, which all versions of transformers read."""
    rotary = model.rotary
    setting_names = _ROPE_TYPES.get(rotary.scaling, {})
    scaling = {name: getattr(rotary, setting) for name, setting in setting_names.items()}
    if not rotary.mscale_all_dim:
        scaling = _without_mscale(scaling)
    return {
        "rope_theta": rotary.base,
        "rope_scaling": {"rope_type": rotary.scaling, **scaling} if scaling else None,
    }


def _write_moe(model: ModelConfig, architecture: HfArchitecture) -> Fields:
    """Returns the MoE fields that are not simply one setting each, such as which layers have experts."""
    if architecture.moe_layers == "stepped":
        dense_layers = [layer for layer, has_experts in enumerate(model.routed_layers) if not has_experts]
        return {"decoder_sparse_step": 1, "mlp_only_layers": dense_layers}
    if architecture.moe_layers == "after_dense" and model.moe:
        shared_width = model.moe.shared_width or 0
        return {
            "first_k_dense_replace": model.routed_layers.index(True),
            "n_shared_experts": (shared_width + model.expert_width - 1) // model.expert_width,  # Rounded up.
            "rope_interleave": True,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "moe_layer_freq": 1,
        }
    return {}
