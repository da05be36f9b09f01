"""Translates Megatron's arguments into mxla's `model` settings, and a model back into Megatron's flags.

`mxla megatron` and the import of a Megatron checkpoint call `model_settings`, and the export calls `flags_of`.

`args` is Megatron's parsed `args`, and `Settings` are mxla's settings by dotted name.
`copy_settings(args, section, "a b")` returns `section.a` and `section.b` from the flags that they simply equal, without
those that are None. `ARGUMENT_OF_SETTING` in `rules.py` says which flag that is, so a copied setting needs an entry
there. `within(section, a=1)` returns `{"section.a": 1}`. `require` refuses missing flags, and `at_most_one` flags that
contradict each other. `translate_value` looks a value up in a table, and keeps one that is not listed.
"""

from collections.abc import Sequence
from typing import Any

from mxla.config.equivalence import architecture_settings
from mxla.config.hybrid import letters_of, names_in
from mxla.config.model import ModelConfig
from mxla.errors import InputError
from mxla.formats.megatron.flags import Arguments, as_list, flag_of, table
from mxla.formats.megatron.rules import (
    ARGUMENT_OF_SETTING,
    Settings,
    at_most_one,
    copy_settings,
    require,
    translate_value,
    within,
)

_MAMBA_SPECS = "mamba_stack_spec", "hybrid_stack_spec"  # The names in --spec that make a model a hybrid.
_BLOCKS = {
    "mamba",
    "deltanet",
    "attention",
    "mlp",
    "moe",
}  # mxla's names for M, G, *, - and E in Megatron's hybrid pattern.
# For each --moe-router-load-balancing-type that is a loss: the setting in `model.moe` that holds its weight.
_BALANCE_LOSSES = {
    "aux_loss": "balance_loss",
    "seq_aux_loss": "sequence_balance_loss",
    "global_aux_loss": "global_balance_loss",
}
_SINKS = {"vanilla": "none", "off-by-one": "zero", "learnable": "learned"}  # By --softmax-type.
_QUICK_GELU = 1.702  # Quick GELU is x * sigmoid(1.702 x).
_YARN_LENGTH = 4096  # Megatron's default for the original context.
_MAX_LAYERS = 4096  # The most that `model.layers` allows. It bounds the list that --moe-layer-freq builds.


def _hybrid_pattern(args: Arguments) -> str | None:
    """Returns the hybrid pattern, if there is one, without the `|` that mark the cuts between pipeline stages."""
    pattern = args.hybrid_layer_pattern or args.hybrid_override_pattern
    return pattern.replace("|", "") if pattern else pattern


def is_hybrid(args: Arguments) -> bool:
    """Returns whether the arguments describe a Mamba or hybrid model, in which each layer is a single block."""
    if args.is_hybrid_model or _hybrid_pattern(args) or args.hybrid_attention_ratio or args.hybrid_mlp_ratio:
        return True
    return any(word in _MAMBA_SPECS for word in as_list(args.spec))


def has_mamba(args: Arguments) -> bool:
    """Returns whether the model is a hybrid whose pattern, or else whose ratios, leave any Mamba blocks."""
    if not is_hybrid(args):
        return False
    if pattern := _hybrid_pattern(args):
        return "mamba" in names_in(pattern)
    return args.hybrid_attention_ratio + args.hybrid_mlp_ratio < 1


def _has_deltanet(args: Arguments) -> bool:
    return "deltanet" in names_in(_hybrid_pattern(args) or "") or args.experimental_attention_variant is not None


def model_refusals(args: Arguments) -> dict[str, str]:
    """Returns each model flag whose value, or combination with other flags, mxla does not support, and the reason."""
    refusals = {}
    spec = as_list(args.spec)
    if spec and spec[-1] not in (*_MAMBA_SPECS, "local"):
        refusals["--spec"] = "Of layer specs, only Mamba's stack is known."
    pattern_blocks = set(names_in(_hybrid_pattern(args) or ""))
    if pattern_blocks - _BLOCKS:
        flag = "--hybrid-layer-pattern" if args.hybrid_layer_pattern else "--hybrid-override-pattern"
        refusals[flag] = "A pattern can have only M, G, *, - and E."
    if args.window_size and args.window_size[1]:  # The window is (keys before the query, keys after it).
        refusals["--window-size"] = "A window cannot reach ahead."
    if args.multi_latent_attention and args.rotary_percent != 1:
        refusals["--rotary-percent"] = "Latent attention turns all its rotary channels."
    if args.multi_latent_attention and args.attention_latent_norm_epsilon not in (None, args.layernorm_epsilon):
        refusals["--attention-latent-norm-epsilon"] = "It must equal --norm-epsilon: mxla has one for all norms."
    if args.rotary_seq_len_interpolation_factor and args.use_rope_scaling:
        refusals["--rotary-seq-len-interpolation-factor"] = "It cannot be combined with --use-rope-scaling."
    if args.position_embedding_type == "yarn" and (args.rotary_seq_len_interpolation_factor or args.use_rope_scaling):
        refusals["--position-embedding-type"] = "YaRN cannot be combined with another scaling of RoPE."
    if _has_deltanet(args) and not (args.swiglu and args.normalization == "RMSNorm"):
        flag = "--experimental-attention-variant" if args.experimental_attention_variant else "--hybrid-layer-pattern"
        refusals[flag] = "Gated DeltaNet needs --swiglu and RMSNorm, whose activation and norm Megatron gives it."
    if args.mtp_num_layers and is_hybrid(args):
        refusals["--mtp-num-layers"] = "A hybrid's prediction layers need a pattern of their own, which is not read."
    may_have_mamba = is_hybrid(args) and (not pattern_blocks or "mamba" in pattern_blocks)
    if may_have_mamba and args.layernorm_epsilon != 1e-5:
        refusals["--norm-epsilon"] = "Megatron keeps 1e-5 within a Mamba block, and mxla has one epsilon for all norms."
    return refusals


def model_settings(args: Arguments) -> Settings:
    """Returns all `model` settings that the arguments give, except the size of the vocabulary.

    If `args.num_layers` is unset, this fills it in from --encoder-num-layers or from the hybrid pattern. Missing or
    contradictory flags raise `InputError`. Unsupported ones do not, so the caller must check `model_refusals`.
    """
    pattern = _hybrid_pattern(args)
    if not args.num_layers:
        pattern_length = len(pattern) if pattern else pattern
        args.num_layers = args.encoder_num_layers or pattern_length
    require(args, "num_layers", "hidden_size", "num_attention_heads")
    at_most_one(args, "swiglu", "squared_relu", "quick_geglu")
    if pattern and len(pattern) != args.num_layers:
        raise InputError(f"--num-layers is {args.num_layers}, but the hybrid pattern has {len(pattern)} blocks.")

    settings = copy_settings(args, "model", "layers width heads head_size norm_epsilon zero_centered_norm qk_norm bias")
    settings |= copy_settings(args, "model", "qkv_bias dropout attention_dropout init_std")
    settings |= within(
        "model",
        kv_heads=args.num_query_groups if args.group_query_attention else None,
        mlp_width=_mlp_width(args),
        norm=translate_value(args.normalization, {"LayerNorm": "layer", "RMSNorm": "rms"}),
        activation=_activation(args),
        tied_head=not args.untie_embeddings_and_output_weights,
        window=_window(args),
    )
    settings |= _attention_variant_settings(args)
    if args.swiglu or args.quick_geglu:
        settings |= copy_settings(args, "model", "swiglu_limit swiglu_offset")
        settings["model.swiglu_alpha"] = _QUICK_GELU if args.quick_geglu else 1.0
    elif args.activation_func_clamp_value is not None or args.glu_linear_offset:
        raise InputError("--activation-func-clamp-value and --glu-linear-offset need --swiglu or --quick-geglu.")
    if args.mtp_num_layers:
        settings |= copy_settings(args, "model", "mtp_layers mtp_loss")
    if args.multi_latent_attention:
        settings |= _mla_settings(args)
    else:
        settings |= _position_settings(args)
    if is_hybrid(args):
        settings |= _hybrid_settings(args)
    if args.num_experts:
        settings |= _moe_settings(args)
    return settings


def _every_nth(args: Arguments, name: str) -> list[bool]:
    """Returns a flag for each layer, from a list of them or from a number N, which flags all but every Nth layer."""
    value = getattr(args, name)
    if isinstance(value, list):
        if len(value) != args.num_layers:
            raise InputError(f"{flag_of(name)} lists {len(value)} layers, but --num-layers is {args.num_layers}.")
        return [bool(flag) for flag in value]
    if value < 1:
        raise InputError(f"{flag_of(name)} must be at least 1.")
    return [(layer + 1) % value != 0 for layer in range(min(value, _MAX_LAYERS))]


def _attention_variant_settings(args: Arguments) -> Settings:
    """Returns the settings of attention's options, of the layers that differ, and of Gated DeltaNet."""
    settings = copy_settings(args, "model", "attention_gate")
    settings["model.attention_sinks"] = _SINKS[args.softmax_type]
    if args.qk_l2_norm:
        settings |= within("model", qk_norm=True, qk_norm_type="l2")
    if _window(args) and args.window_attn_skip_freq is not None:
        flags = _every_nth(args, "window_attn_skip_freq")
        settings |= within("model", window_pattern=flags) if any(flags) else within("model", window=None)
    if args.no_rope_freq:
        flags = _every_nth(args, "no_rope_freq")  # In this flag's list, a 1 is a layer without RoPE.
        settings["model.rotary_pattern"] = (
            [not flag for flag in flags] if isinstance(args.no_rope_freq, list) else flags
        )
    has_deltanet = _has_deltanet(args)
    if args.experimental_attention_variant and not is_hybrid(args):
        require(args, "linear_attention_freq", because="--experimental-attention-variant")
        flags = _every_nth(args, "linear_attention_freq")
        settings["model.mixers"] = letters_of("deltanet" if flag else "attention" for flag in flags)
        has_deltanet = any(flags)
    elif args.linear_attention_freq is not None:
        raise InputError("--linear-attention-freq needs --experimental-attention-variant, and no hybrid pattern.")
    if has_deltanet:
        settings |= copy_settings(args, "model.deltanet", "key_heads value_heads key_size value_size conv_width")
    return settings


def _mlp_width(args: Arguments) -> int | None:
    """Returns the MLP's hidden size, or None for the default of 4 x the model's width that both sides share."""
    if args.ffn_hidden_size:
        return args.ffn_hidden_size
    if args.swiglu:  # Megatron's default is then 8/3 of the width, rounded down to a multiple of 64.
        return args.hidden_size // 24 * 64
    return None


def _activation(args: Arguments) -> str:
    if args.swiglu or args.quick_geglu:
        return "swiglu"
    if args.squared_relu:
        return "squared_relu"
    # The kernel that fuses GELU with a bias computes its tanh form.
    return "gelu_tanh" if args.bias_gelu_fusion and args.add_bias_linear else "gelu"


def _window(args: Arguments) -> int | None:
    """Returns how many keys a query attends to, or None for all. --window-size does not count the query's own."""
    if not args.window_size:
        return None
    earlier_keys = args.window_size[0]
    return earlier_keys + 1 if earlier_keys >= 0 else None


def _position_settings(args: Arguments) -> Settings:
    """Returns the settings of the position embeddings, for a model without multi-latent attention."""
    embedding_type = "rope" if args.use_rotary_position_embeddings else args.position_embedding_type
    if not args.add_position_embedding and embedding_type != "rope":
        raise InputError(
            f"--no-position-embedding contradicts --position-embedding-type {embedding_type}: leave it out."
        )
    if embedding_type == "learned_absolute":
        require(args, "max_position_embeddings")
        return {"model.positions": "learned"} | copy_settings(args, "model", "max_positions")
    if embedding_type in ("none", "relative"):
        return {"model.positions": embedding_type}
    settings = copy_settings(args, "model.rotary", "base fraction interleaved")
    if factor := args.rotary_seq_len_interpolation_factor:
        settings |= within("model.rotary", scaling="linear", factor=factor)
    if args.use_rope_scaling:
        settings |= within("model.rotary", scaling="llama3", factor=8)  # Megatron ignores --rope-scaling-factor.
    if embedding_type == "yarn":
        settings |= within("model.rotary", scaling="yarn", original_positions=_YARN_LENGTH)
        settings |= copy_settings(args, "model.rotary", "factor mscale mscale_all_dim")
        settings |= copy_settings(args, "model.rotary", "original_positions beta_fast beta_slow truncate")
    return settings


def _mla_settings(args: Arguments) -> Settings:
    """Returns the settings of multi-latent attention (MLA) and of its RoPE."""
    for name in ("group_query_attention", "rotary_interleaved", "add_qkv_bias"):
        at_most_one(args, "multi_latent_attention", name)
    if args.add_bias_linear:
        raise InputError("--multi-latent-attention needs --disable-bias-linear.")
    settings = copy_settings(args, "model.latent", "kv_rank q_rank rotary_size value_size")
    settings["model.head_size"] = args.qk_head_dim
    # Megatron's MLA always pairs adjacent channels, although it does not accept --rotary-interleaved.
    settings |= within("model.rotary", base=args.rotary_base, interleaved=True)
    if args.rope_type != "rope" and args.rotary_scaling_factor != 1:
        settings |= copy_settings(args, "model.rotary", "factor mscale mscale_all_dim")
        settings |= within("model.rotary", scaling="yarn", original_positions=args.original_max_position_embeddings)
    return settings


def _hybrid_settings(args: Arguments) -> Settings:
    """Returns the settings of a hybrid's block pattern and of its Mamba blocks."""
    settings: Settings = {}
    if pattern := _hybrid_pattern(args):
        settings["model.pattern"] = pattern
    else:
        settings |= copy_settings(args, "model", "attention_ratio mlp_ratio")
    if has_mamba(args):
        settings |= copy_settings(args, "model.mamba", "heads head_size groups state")
        settings["model.mamba.bias"] = False
    return settings


def _moe_settings(args: Arguments) -> Settings:
    """Returns the `model.moe` settings."""
    if args.moe_shared_expert_intermediate_size and args.add_bias_linear:
        raise InputError("Megatron's shared experts have no biases: they need --disable-bias-linear.")
    settings = copy_settings(args, "model.moe", "experts top_k width score scale shared_width latent_width")
    settings["model.moe.logit_bias"] = args.add_bias_linear
    settings |= copy_settings(args, "model.moe", "bias z_loss jitter capacity random_routing")
    if "model.moe.shared_width" in settings:
        settings |= copy_settings(args, "model.moe", "shared_gate")
    if args.moe_router_enable_expert_bias:
        settings |= copy_settings(args, "model.moe", "bias_rate")
    settings["model.moe.precision"] = "float64" if args.moe_router_dtype == "fp64" else "float32"
    if args.moe_expert_capacity_factor is not None:
        settings["model.moe.drop"] = translate_value(args.moe_token_drop_policy, {"probs": "weight"})
    if args.moe_router_group_topk:
        require(args, "moe_router_num_groups", because="--moe-router-group-topk")
        settings |= copy_settings(args, "model.moe", "groups top_groups")
    if not is_hybrid(args):  # A hybrid's block pattern already says where the experts are.
        settings["model.moe.pattern"] = _moe_layer_pattern(args)

    balancing_types = as_list(args.moe_router_load_balancing_type)
    coefficients = as_list(args.moe_aux_loss_coeff)
    if len(balancing_types) != len(coefficients):
        raise InputError("--moe-router-load-balancing-type and --moe-aux-loss-coeff need equally many values.")
    for balancing_type, coefficient in zip(balancing_types, coefficients, strict=True):
        if balancing_type in _BALANCE_LOSSES:
            settings[f"model.moe.{_BALANCE_LOSSES[balancing_type]}"] = coefficient
    if "sinkhorn" in balancing_types:
        settings["model.moe.score"] = "sinkhorn"
    elif args.moe_router_score_function == "softmax":
        if args.moe_router_topk == 1 and not args.moe_router_pre_softmax:
            raise InputError("--moe-router-topk 1 needs --moe-router-pre-softmax, or every gate would be 1.")
        settings["model.moe.normalize"] = not args.moe_router_pre_softmax
    return settings


def _moe_layer_pattern(args: Arguments) -> list[int]:
    """Returns --moe-layer-freq as a list that repeats over the layers, with 1 for experts and 0 for a dense MLP."""
    frequency = args.moe_layer_freq
    if not isinstance(frequency, list):  # A number N gives experts to every Nth layer, from the first on.
        return [1] + [0] * min(frequency - 1, _MAX_LAYERS)
    if len(frequency) != args.num_layers:
        raise InputError(f"--moe-layer-freq lists {len(frequency)} layers, but --num-layers is {args.num_layers}.")
    return frequency


def flags_of(model: ModelConfig) -> list[str]:
    """Returns the Megatron command line that comes nearest to the model, without the flags that have their default.

    It need not describe the same model: a caller that needs the same must read the flags back and compare.
    """
    words = []
    if model.hybrid:
        words += ["--spec", "megatron.core.models.mamba.mamba_layer_specs", _MAMBA_SPECS[0]]
    if model.swiglu_alpha == 1 and (model.swiglu_limit or model.swiglu_offset):
        words.append("--no-bias-swiglu-fusion")  # Megatron's fused SwiGLU has neither.
    for name, value in _argument_values(model).items():
        # Its row in the table of all Megatron's flags. A switch may have one row for each of its values.
        rows = [flag for flag in table().values() if flag.name == name]
        flag = next((row for row in rows if row.type == ("on" if value else "off")), rows[0])
        if value is not None and value != flag.default:
            is_switch = flag.values == "0"  # `values` is argparse's `nargs`.
            words.append(flag.flag if is_switch else f"{flag.flag}={value}")
    return words


def _argument_values(model: ModelConfig) -> dict[str, Any]:
    """Returns the model's values for the attributes of Megatron's `args`. None leaves one at its default."""
    # These are the settings that decide what the weights compute, with their defaults filled in. Dropout is not one.
    settings = architecture_settings(model)
    rotary = model.rotary
    # Every setting that has an argument is copied first. Those that Megatron spells differently are then replaced.
    dotted = within("model", **settings)
    values = {ARGUMENT_OF_SETTING[name]: value for name, value in dotted.items() if name in ARGUMENT_OF_SETTING}
    # Only MLA's YaRN takes this flag. Linear scaling has another, so the value is set aside for both.
    rope_factor = values.pop("rotary_scaling_factor", 1)
    has_mtp = model.mtp_layers and not model.hybrid
    has_gqa = model.num_kv_heads != model.heads
    has_bias = bool(settings["bias"] or settings.get("mlp_bias"))
    values |= {
        "num_attention_heads": model.heads or 1,  # The flag is required even of a model without attention.
        "group_query_attention": has_gqa,
        "num_query_groups": model.num_kv_heads if has_gqa else None,
        "ffn_hidden_size": model.ffn_dim,
        "normalization": "LayerNorm" if model.norm == "layer" else "RMSNorm",
        "add_bias_linear": has_bias,
        "add_qkv_bias": settings.get("qkv_bias") and not has_bias,
        "swiglu": model.activation == "swiglu" and model.swiglu_alpha != _QUICK_GELU,
        "quick_geglu": model.swiglu_alpha == _QUICK_GELU,
        "squared_relu": model.activation == "squared_relu",
        "bias_gelu_fusion": model.activation == "gelu_tanh",
        "untie_embeddings_and_output_weights": not model.tied_head,
        "position_embedding_type": translate_value(
            settings["positions"], {"rotary": "rope", "learned": "learned_absolute"}
        ),
        "window_size": f"{model.window - 1},0" if model.window else None,
        "rotary_base": int(rotary.base),
        "use_rope_scaling": rotary.scaling == "llama3",
        "rotary_seq_len_interpolation_factor": int(rope_factor) if rotary.scaling == "linear" else None,
        "mtp_num_layers": model.mtp_layers if has_mtp else None,
        "mtp_loss_scaling_factor": model.mtp_loss if has_mtp else None,
        "hidden_dropout": model.dropout,
        "attention_dropout": model.attention_dropout,
    }
    values |= _attention_variant_values(model)
    if rotary.scaling == "yarn" and not model.latent:
        values |= {"position_embedding_type": "yarn", "rotary_scaling_factor": rope_factor}
    else:
        values = {name: value for name, value in values.items() if not name.startswith("yarn_")}
    if model.latent:  # MLA. `nope_dim` is the channels of a query or key head that RoPE does not rotate.
        values |= {"multi_latent_attention": True, "qk_head_dim": model.nope_dim, "rotary_interleaved": False}
        if rotary.scaling == "yarn":
            values |= {"rope_type": "yarn", "rotary_scaling_factor": rope_factor}
    if moe := model.moe:
        values |= {
            "moe_layer_freq": None if model.hybrid or all(model.routed_layers) else _as_list(model.routed_layers),
            "moe_router_pre_softmax": moe.score == "softmax" and not moe.normalizes,
            "moe_router_score_function": None if moe.score == "sinkhorn" else moe.score,
            "moe_router_load_balancing_type": "sinkhorn" if moe.score == "sinkhorn" else None,
            "moe_router_topk_scaling_factor": None if moe.scale == 1 else moe.scale,
        }
        if moe.groups == 1:
            values |= {"moe_router_num_groups": None, "moe_router_group_topk": None}
    return values


def _attention_variant_values(model: ModelConfig) -> dict[str, Any]:
    """Returns the values from which `_attention_variant_settings` gets the model's."""
    layers = range(model.layers)
    is_linear = [names[0] == "deltanet" for names in model.block_names]
    has_window = [model.window_of(layer) is not None for layer in layers]
    lacks_rope = [model.positions == "rotary" and model.rotary_of(layer) is None for layer in layers]
    has_variant = any(is_linear) and not model.hybrid
    return {
        "qk_layernorm": model.qk_norm and model.qk_norm_type != "l2",
        "qk_l2_norm": model.qk_norm_type == "l2",
        "softmax_type": next(name for name, sinks in _SINKS.items() if sinks == model.attention_sinks),
        "window_attn_skip_freq": _as_list(has_window) if model.window and not all(has_window) else None,
        "no_rope_freq": _as_list(lacks_rope) if any(lacks_rope) else None,
        "experimental_attention_variant": "gated_delta_net" if has_variant else None,
        "linear_attention_freq": _as_list(is_linear) if has_variant else None,
    }


def _as_list(flags: Sequence[bool]) -> str:
    """Writes a flag for each layer as Megatron reads it, such as "[0,1,1]"."""
    return f"[{','.join(str(int(flag)) for flag in flags)}]"
