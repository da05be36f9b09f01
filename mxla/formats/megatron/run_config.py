"""Reads the run_config.yaml with which Megatron Bridge describes a checkpoint, in place of Megatron-LM's `args`.

Its `model` section is a *provider*: the fields of Megatron Core's `TransformerConfig`, most of which are named as in
`args`, and those of `GPTModel`. A class or a function is written as `{_target_: its name}`. None is ever imported.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from mxla.errors import InputError
from mxla.formats.megatron.rules import Settings, within
from mxla.formats.megatron.saved_values import checked_value, checked_values, flags_by_name
from mxla.formats.megatron.shards import unarchived

RUN_CONFIG = "run_config.yaml"
MODEL_KINDS = "model", "routing"  # The kinds of the supported flags that describe a saved model.
_SECTIONS = "model", "tokenizer", "optimizer", "scheduler", "train", "dataset", "ddp", "rng"  # Those that are read.
_TRAIN_STATE = "train_state.pt"
# The providers and layer specs that build Megatron Core's own layers. Others, such as Gemma's, have code of their own.
_PROVIDERS = re.compile(
    r"megatron\.(training\.models\.(gpt|hybrid)|bridge\.models\.("
    r"(gpt|mla|hybrid_mla)_provider|(gpt|hybrid|mamba)\.\w+"
    r"|(llama|qwen|deepseek|kimi|glm|gpt_oss|mistral|nemotron|nemotronh)\.\w+_provider"
    r"))\.(?!Llama4|Qwen.*(VL|Exp))\w+"
)
_LAYER_SPECS = re.compile(
    r"(default|local|transformer_engine(_full)?)_layer_spec|get_(gpt|deepseek)_decoder_block_spec"
    r"|get_gpt_layer_(local|with_transformer_engine)_spec|get_transformer_block_with_experimental_attention_variant_spec"
    r"|(get_default|transformer_engine)_(mamba|hybrid)_stack_spec"
)
# The provider's name of each argument that has another in `args`.
_RENAMED = {
    "num_moe_experts": "num_experts",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "rope_scaling": "use_rope_scaling",
    "seq_length": "max_position_embeddings",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "virtual_pipeline_model_parallel_size": "num_virtual_stages_per_pipeline_rank",
    "yarn_rotary_scaling_factor": "rotary_scaling_factor",
    "yarn_mscale": "mscale",
    "yarn_mscale_all_dim": "mscale_all_dim",
}
# The flag that selects each activation, by the function's name and whether it is gated. GELU needs none.
_ACTIVATIONS = {
    ("silu", True): "swiglu",
    ("quick_gelu", True): "quick_geglu",
    ("squared_relu", False): "squared_relu",
    ("gelu", False): None,
    ("fast_gelu", False): None,  # The tanh form.
}


@contextlib.contextmanager
def reading_sections(file: Path) -> Iterator[dict[str, Any]]:
    """Yields the sections of a run_config.yaml. A fault in them becomes an `InputError` that names the file."""
    try:
        sections = yaml.safe_load(file.read_bytes())
        if not isinstance(sections, dict):
            raise InputError("it is empty, or has no sections such as `model`. Is it damaged?")
        for name in _SECTIONS:
            if not isinstance(sections.get(name), dict | None):
                raise InputError(f"{name} is {sections[name]!r:.60}, but must be a section of keys and values.")
        yield sections
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    except KeyError as error:
        raise InputError(f"{file} is no config of Megatron Bridge's: it lacks {error}. Is it damaged?") from None
    except yaml.YAMLError as error:
        raise InputError(f"{file} is not valid YAML. Is it damaged?\n{error}") from None
    except (TypeError, AttributeError) as error:
        raise InputError(f"{file} is no config of Megatron Bridge's: {error!r}. Is it damaged?") from None


def read_run_config(checkpoint: Path) -> tuple[dict[str, Any], Settings]:
    """Returns the `args` that Megatron-LM would have saved, and the model's settings that no flag can express."""
    with reading_sections(checkpoint / RUN_CONFIG) as sections:
        arguments, settings = read_provider(sections["model"])
        # A kind of tokenizer that mxla does not know must not bar the weights.
        arguments = checked_values(_plain(sections.get("tokenizer") or {}) | arguments, ["data"], choices=False)
        optimizer = _plain(sections.get("optimizer") or {})
        arguments |= {name: value for name, value in optimizer.items() if name.startswith(("optimizer", "muon_"))}
    if (checkpoint / _TRAIN_STATE).exists():
        try:
            state = unarchived((checkpoint / _TRAIN_STATE).read_bytes())
            arguments["consumed_train_samples"] = int(state["consumed_train_samples"])
        except Exception as error:  # A damaged pickle can raise anything.
            raise InputError(f"Cannot read {checkpoint / _TRAIN_STATE}: {error}. Is it damaged?") from None
    return arguments, settings


def settings_beyond_arguments(checkpoint: Path, arguments: dict[str, Any]) -> Settings:
    """Returns the model's settings that no flag can express, for a checkpoint that has `args`.

    From 0.21 on, Megatron-LM saves a run_config.yaml as well, which shows what the model was really built with.
    """
    if not (checkpoint / RUN_CONFIG).exists():
        return _beyond_flags(_plain(arguments))
    with reading_sections(checkpoint / RUN_CONFIG) as sections:
        return _beyond_flags(_plain(arguments) | _plain(model_fields(sections.get("model") or {})))


def model_fields(model: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of the `model` section, in which newer releases nest the `TransformerConfig`."""
    return model.get("transformer", {}) | model


def read_provider(model: dict[str, Any]) -> tuple[dict[str, Any], Settings]:
    """Does what `read_run_config` does for its `model` section, and refuses a model that mxla would compute wrongly."""
    fields = model_fields(model)
    _require_megatrons_layers(fields)
    values = _plain(checked_values(fields, MODEL_KINDS))
    for old in _RENAMED.keys() & values.keys():
        values[old] = checked_value(flags_by_name()[_RENAMED[old]], values[old], key=old)
    arguments = {name: value for name, value in values.items() if name != "vocab_size"}  # That is the tokenizer's.
    arguments |= {new: values[old] for old, new in _RENAMED.items() if old in values}
    function = _name(fields["activation_func"])
    activation = function, values["gated_linear_unit"]
    if activation not in _ACTIVATIONS:
        raise InputError(f"the activation {function}, with gated_linear_unit={activation[1]}, is not supported.")
    arguments |= {flag: key == activation for key, flag in _ACTIVATIONS.items() if flag}
    return arguments | {
        "bias_gelu_fusion": values["bias_activation_fusion"],
        "group_query_attention": values.get("num_query_groups") not in (None, values["num_attention_heads"]),
        "untie_embeddings_and_output_weights": not values["share_embeddings_and_output_weights"],
        "use_rope_scaling": values.get("rope_scaling") or "scale_factor" in values,
        "is_hybrid_model": any(name.endswith("_stack_spec") for name in fields),
    }, _beyond_flags(values) | ({"model.activation": "gelu_tanh"} if function == "fast_gelu" else {})


def _plain(section: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields that are set, without classes and functions."""
    return {name: value for name, value in section.items() if value is not None and not isinstance(value, dict)}


def _name(function: dict[str, Any] | str) -> str:
    return (function if isinstance(function, str) else function["_target_"]).rpartition(".")[2]


def _require_megatrons_layers(fields: dict[str, Any]) -> None:
    remedy = "Export it to Hugging Face's format with Megatron Bridge, and open that."
    if not _PROVIDERS.fullmatch(fields["_target_"]):
        raise InputError(f"the model is built by {fields['_target_']}, whose layers mxla does not know. {remedy}")
    for name, spec in fields.items():
        is_spec = name.endswith(("_layer_spec", "_stack_spec")) and isinstance(spec, dict)
        if is_spec and not _LAYER_SPECS.fullmatch(_name(spec)):
            raise InputError(f"its {name} is {_name(spec)}, whose layers mxla does not know. {remedy}")
    if fields.get("wide_residual"):  # A section of its own, where `args` has a number.
        raise InputError("its wide_residual is not supported.")


def _beyond_flags(values: dict[str, Any]) -> Settings:
    """Returns the settings of the fields that reach the model, although no flag that mxla follows sets them."""
    settings: Settings = {}
    if "softmax_scale" in values and not values.get("multi_latent_attention"):  # Latent attention computes its own.
        settings["model.attention_scale"] = values["softmax_scale"]
    if values.get("rope_scaling"):
        settings["model.rotary.factor"] = values["rope_scaling_factor"]
    if "scale_factor" in values:  # Llama 3.1's provider scales RoPE itself.
        settings |= within(
            "model.rotary",
            factor=values["scale_factor"],
            original_positions=values["old_context_len"],
            low_frequency_factor=values["low_freq_factor"],
            high_frequency_factor=values["high_freq_factor"],
        )
    has_yarn = values.get("rope_type") != "rope" and values.get("rotary_scaling_factor", 1) != 1
    if values.get("multi_latent_attention") and has_yarn:
        settings |= {f"model.rotary.{name}": values[name] for name in ("beta_fast", "beta_slow") if name in values}
    return settings
