"""Between transformers' config.json and our model settings."""

import re
from collections.abc import Mapping
from typing import Any

from mxla.config import Config
from mxla.config.model import ModelConfig
from mxla.config.root import flatten
from mxla.errors import InputError
from mxla.formats.huggingface.families import HF_ARCHITECTURES
from mxla.formats.huggingface.family import NEUTRAL, REQUIRED, HfArchitecture
from mxla.formats.huggingface.hybrids import block_fields, with_blocks

type Fields = dict[str, Any]

_STRETCH = {"factor": "factor", "original_max_position_embeddings": "original_positions"}
# By `rope_type`: its fields, and our rotary settings.
_SCALINGS = {
    "default": {},
    "linear": {"factor": "factor"},
    "llama3": _STRETCH | {"low_freq_factor": "low_frequency_factor", "high_freq_factor": "high_frequency_factor"},
    "yarn": _STRETCH | {name: name for name in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")},
}


def family_of(fields: Mapping[str, Any]) -> HfArchitecture:
    kind, classes = fields.get("model_type"), fields.get("architectures")
    family = HF_ARCHITECTURES.get(kind) if isinstance(kind, str) else None
    bare = family and re.sub("(ForCausalLM|LMHeadModel)$", "Model", family.architecture)
    if family is None or classes not in (None, [], *([name] for name in (family.architecture, bare, *family.classes))):
        supported = ", ".join(known.architecture for known in HF_ARCHITECTURES.values())
        raise InputError(
            f"the architecture {classes or 'of this model'} (model_type {kind}) is not supported. "
            f"These are: {supported}, LlavaForConditionalGeneration."
        )
    return family


def _unsupported(field: str, value: Any, known: str = "") -> InputError:
    return InputError(f"{field}={str(value)[:80]} changes the mathematics, and is not supported{known}.")


def read_model(fields: Mapping[str, Any], family: HfArchitecture) -> ModelConfig:
    """Dropout is left off: it is a choice of training, and on attention it rules out the fused kernels."""
    settings, origins = dict(family.always), {setting: field for field, (setting, _) in family.fields.items()}
    fields = {name: value for name, value in family.defaults.items() if name != "rope_theta"} | dict(fields)
    fields |= {field: fields[older] for older, field in family.aliases.items() if older in fields}
    if family.routed != "none":  # Versions of transformers differ in this field's name.
        counts = [fields.pop(name) for name in ("num_experts", "num_local_experts") if name in fields]
        fields = {origins["moe.experts"]: next(iter(counts), None)} | fields
    if "positions" not in settings:
        fields, rotary = _read_rotary(fields, family)
        settings |= rotary
    for field, neutral in {**NEUTRAL, **family.neutral}.items():
        if field not in family.fields and fields.get(field) not in (None, neutral):
            raise _unsupported(field, fields[field], " (give the unquantized model)" * field.startswith("quant"))
    for field, (setting, default) in family.fields.items():
        if default is REQUIRED and fields.get(field) is None:
            raise InputError(f"{field} is missing.")
        settings[setting] = fields.get(field, default)
    activation = fields.get(family.activation, next(iter(family.activations)))
    if str(activation) not in family.activations:
        raise _unsupported(family.activation, activation, f" (these are: {', '.join(family.activations)})")
    settings |= {"activation": family.activations[str(activation)], "window": _read_window(fields, family)}
    settings |= _read_mixture(fields, family) | family.settings_from(fields)
    if family.blocks != "pairs":
        settings = with_blocks(settings, fields, family)
    try:
        return Config.from_settings({"model": settings}).model
    except InputError as error:
        origins = {name.removeprefix("moe."): field for name, field in origins.items()} | origins
        origins |= {"window": "sliding_window", "rotary.base": "rope_theta"}
        raise InputError(
            re.sub(r"(?:model\.)?([a-z_.]+)=", lambda m: f"{origins.get(m[1], m[1])}=", str(error))
        ) from None


def _read_rotary(fields: Mapping[str, Any], family: HfArchitecture) -> tuple[Fields, Fields]:
    """The fields, with the rotary fraction at their top level in either spelling, and the other rotary settings."""
    where = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    if not isinstance(given := fields.get(where) or {}, dict):
        raise _unsupported(where, given)
    if (newer := fields.get("rope_parameters")) and where == "rope_scaling" and "rope_theta" not in {**given, **fields}:
        raise InputError(f"rope_scaling hides rope_parameters={newer} and its base: keep just one of the two.")
    rope = {name: value for name, value in given.items() if value is not None}
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    if str(kind) not in _SCALINGS:
        raise _unsupported(f"{where}.rope_type", kind, f" (these are: {', '.join(_SCALINGS)})")
    fields = {**fields, **{name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}}
    names, longest = _SCALINGS[kind], fields.get(*family.context)
    if (original := "original_max_position_embeddings") in names:
        rope[original] = fields.get(original, rope.get(original, longest))
    if kind == "yarn":
        rope.pop("finetuned", None)
        if rope.get("truncate") is True:
            del rope["truncate"]
        if "kv_lora_rank" in family.fields and rope.get("mscale_all_dim") and not rope.get("mscale"):
            raise _unsupported(f"{where}.mscale_all_dim", rope["mscale_all_dim"], " without mscale")
        if not (rope.get("mscale") and rope.get("mscale_all_dim")):  # transformers uses both or neither.
            rope = {name: value for name, value in rope.items() if not name.startswith("mscale")}
    for name in rope.keys() - names.keys():
        raise _unsupported(f"{where}.{name}", rope[name], f" with rope_type {kind}")
    for name in names.keys() - rope.keys() - {"beta_fast", "beta_slow", "mscale", "mscale_all_dim"}:
        raise InputError(f"{where}.{name} is missing.")
    settings = {names[name]: value for name, value in rope.items()}
    settings |= {
        "scaling": "none" if kind == "default" else kind,
        "base": fields.get("rope_theta", family.defaults.get("rope_theta", 10_000.0)),
    }
    return fields, flatten(settings, "rotary.")


def _read_window(fields: Mapping[str, Any], family: HfArchitecture) -> Any:
    if family.windows == "never":
        if fields.get("sliding_window") and fields.get("use_sliding_window", True):
            raise _unsupported("sliding_window", fields["sliding_window"], f" in {family.architecture}")
        return None
    field, kinds = "layer_types", set(map(str, fields.get("layer_types") or ()))
    if family.windows != "always":
        if not fields.get("use_sliding_window"):
            return None
        if family.windows == "switched" and not kinds:
            field, full = "max_window_layers", fields.get("max_window_layers", 28)
            kinds = {
                "sliding_attention" if n >= full else "full_attention" for n in (0, fields["num_hidden_layers"] - 1)
            }
    window = fields.get("sliding_window", 4096)
    if window is not None and kinds not in (set(), {"full_attention"}, {"sliding_attention"}):
        raise _unsupported(field, fields.get(field, 28), " (sliding_window must hold for all layers or none)")
    return None if kinds == {"full_attention"} else window


def _read_mixture(fields: Mapping[str, Any], family: HfArchitecture) -> Fields:
    if family.routed == "stepped":
        step, dense = fields.get("decoder_sparse_step", 1), fields.get("mlp_only_layers") or ()
        layers = range(min(fields["num_hidden_layers"], 4096) if dense else step)
        return {"moe.pattern": [(layer + 1) % step == 0 and layer not in dense for layer in layers]}
    if family.routed == "after_dense":
        if fields.get("attention_bias"):
            raise _unsupported("attention_bias", True, f" in {family.architecture}")
        return {
            "moe.dense_layers": fields["first_k_dense_replace"],
            "moe.shared_width": (fields["n_shared_experts"] or 0) * fields["moe_intermediate_size"] or None,
            "moe.group_score": 2 if fields.get("n_group", 8) != 1 else None,
        }
    return {}


def _write_mixture(model: ModelConfig, family: HfArchitecture) -> Fields:
    routed = model.routed_layers
    if family.routed == "stepped":
        return {"decoder_sparse_step": 1, "mlp_only_layers": [layer for layer, kind in enumerate(routed) if not kind]}
    if family.routed == "after_dense" and model.moe:
        shared = -(-(model.moe.shared_width or 0) // model.expert_width)
        fields = {"first_k_dense_replace": routed.index(True), "n_shared_experts": shared, "rope_interleave": True}
        return fields | {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    return {}


def write_model(model: ModelConfig, kind: str) -> Fields:
    """The nearest that this family comes to the model. Rotary fields get the older spelling, which all read."""
    family, settings = HF_ARCHITECTURES[kind], model.architecture_fields()
    if "qkv_bias" in settings.keys() - {*family.always, *family.fields}:
        settings["bias"] = settings["qkv_bias"]
    settings |= {"mlp_width": model.ffn_dim, "mamba.chunk": model.mamba.chunk}
    fields: Fields = {"architectures": [family.architecture], "model_type": kind}
    for field, (setting, default) in family.fields.items():
        lacking = settings.get(setting) is None and setting != "latent.q_rank"
        fields[field] = default if lacking else settings.get(setting)
    fields |= _write_mixture(model, family) if family.blocks == "pairs" else block_fields(model, family)
    names = [name for name, ours in family.activations.items() if ours == model.activation]
    fields[family.activation] = (names or list(family.activations))[0]
    fields |= {field: getattr(model, setting) for field, setting in family.dropouts.items()}
    if family.windows != "never":
        fields["sliding_window"] = model.window
    if family.windows in ("flagged", "switched"):
        fields |= {"use_sliding_window": bool(model.window), "max_window_layers": 0 if model.window else model.layers}
    if "positions" not in family.always:
        rotary = model.rotary
        scaling = {name: getattr(rotary, setting) for name, setting in _SCALINGS.get(rotary.scaling, {}).items()}
        if not rotary.mscale_all_dim:
            scaling = {name: value for name, value in scaling.items() if not name.startswith("mscale")}
        fields |= {
            "rope_theta": rotary.base,
            "rope_scaling": {"rope_type": rotary.scaling, **scaling} if scaling else None,
        }
    return fields | family.fields_for(model)
