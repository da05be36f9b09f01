"""From Megatron's arguments to a model, and back."""

from typing import Any

from mxla.config.hybrid import names_in
from mxla.config.model import ModelConfig
from mxla.errors import InputError
from mxla.formats.megatron.flags import Arguments, as_list, flag_of, table
from mxla.formats.megatron.rules import SOURCES, Settings, at_most_one, copy_settings, require, translate_value, within

_MAMBA_SPECS = "mamba_stack_spec", "hybrid_stack_spec"
_BLOCKS = {"mamba", "attention", "mlp", "moe"}  # The kinds of block in a pattern of Megatron's.
_LOSSES = {"aux_loss": "balance_loss", "seq_aux_loss": "sequence_balance_loss"}


def pattern_of(args: Arguments) -> str | None:
    """Without its cuts between pipeline stages."""
    pattern = args.hybrid_layer_pattern or args.hybrid_override_pattern
    return pattern and pattern.replace("|", "")


def is_hybrid(args: Arguments) -> bool:
    signs = args.is_hybrid_model, pattern_of(args), args.hybrid_attention_ratio, args.hybrid_mlp_ratio
    return any(signs) or any(word in _MAMBA_SPECS for word in as_list(args.spec))


def _has_mamba(args: Arguments) -> bool:
    """Returns whether a hybrid's pattern, or else its ratios, leave any Mamba blocks."""
    if pattern := pattern_of(args):
        return "mamba" in names_in(pattern)
    return args.hybrid_attention_ratio + args.hybrid_mlp_ratio < 1


def model_refusals(args: Arguments) -> dict[str, str]:
    """Of flags that are honoured, but not with these values or these others."""
    spec, pattern, latent = as_list(args.spec), pattern_of(args) or "", args.multi_latent_attention
    which = "--hybrid-layer-pattern" if args.hybrid_layer_pattern else "--hybrid-override-pattern"
    rules = {
        "--spec": (spec and spec[-1] not in (*_MAMBA_SPECS, "local"), "Of layer specs, only Mamba's stack is known."),
        which: (set(names_in(pattern)) - _BLOCKS, "A pattern can have only M, *, - and E."),
        "--window-size": (args.window_size and args.window_size[1], "A window cannot reach ahead."),
        "--rotary-percent": (latent and args.rotary_percent != 1, "Latent attention turns all its rotary channels."),
        "--rotary-seq-len-interpolation-factor": (
            args.rotary_seq_len_interpolation_factor and args.use_rope_scaling,
            "It cannot be combined with --use-rope-scaling.",
        ),
        "--norm-epsilon": (
            is_hybrid(args) and (not pattern or "mamba" in names_in(pattern)) and args.layernorm_epsilon != 1e-5,
            "Megatron keeps 1e-5 within a Mamba block, and mxla has one epsilon for all norms.",
        ),
    }
    return {flag: why for flag, (broken, why) in rules.items() if broken}


def model_settings(args: Arguments) -> Settings:
    """All but the vocabulary."""
    pattern = pattern_of(args)
    args.num_layers = args.num_layers or args.encoder_num_layers or (pattern and len(pattern))
    require(args, "num_layers", "hidden_size", "num_attention_heads")
    at_most_one(args, "swiglu", "squared_relu")
    if pattern and len(pattern) != args.num_layers:
        raise InputError(f"--num-layers is {args.num_layers}, but the hybrid pattern has {len(pattern)} blocks.")
    # The kernel that fuses GELU with a bias computes its tanh form.
    gelu = "gelu_tanh" if args.bias_gelu_fusion and args.add_bias_linear else "gelu"
    settings = copy_settings(args, "model", "layers width heads head_size norm_epsilon zero_centered_norm qk_norm bias")
    settings |= copy_settings(args, "model", "qkv_bias dropout attention_dropout init_std") | within(
        "model",
        kv_heads=args.num_query_groups if args.group_query_attention else None,
        mlp_width=args.ffn_hidden_size or (args.hidden_size // 24 * 64 if args.swiglu else None),
        norm=translate_value(args.normalization, {"LayerNorm": "layer", "RMSNorm": "rms"}),
        activation="swiglu" if args.swiglu else "squared_relu" if args.squared_relu else gelu,
        tied_head=not args.untie_embeddings_and_output_weights,
        window=args.window_size[0] + 1 if args.window_size and args.window_size[0] >= 0 else None,
    )
    settings |= copy_settings(args, "model", "mtp_layers mtp_loss") if args.mtp_num_layers else {}
    settings |= _latent(args) if args.multi_latent_attention else _positions(args)
    if is_hybrid(args):
        settings |= {"model.pattern": pattern} if pattern else copy_settings(args, "model", "attention_ratio mlp_ratio")
        if _has_mamba(args):
            settings |= copy_settings(args, "model.mamba", "heads head_size groups state") | {"model.mamba.bias": False}
    return settings | (_mixture(args) if args.num_experts else {})


def _positions(args: Arguments) -> Settings:
    kind = "rope" if args.use_rotary_position_embeddings else args.position_embedding_type
    if not args.add_position_embedding and kind != "rope":
        raise InputError(f"--no-position-embedding contradicts --position-embedding-type {kind}: leave it out.")
    if kind == "learned_absolute":
        require(args, "max_position_embeddings")
        return {"model.positions": "learned"} | copy_settings(args, "model", "max_positions")
    if kind in ("none", "relative"):
        return {"model.positions": kind}
    settings = copy_settings(args, "model.rotary", "base fraction interleaved")
    if factor := args.rotary_seq_len_interpolation_factor:
        settings |= within("model.rotary", scaling="linear", factor=factor)
    return settings | (within("model.rotary", scaling="llama3", factor=8) if args.use_rope_scaling else {})


def _latent(args: Arguments) -> Settings:
    for name in ("group_query_attention", "rotary_interleaved", "add_qkv_bias"):
        at_most_one(args, "multi_latent_attention", name)
    if args.add_bias_linear:
        raise InputError("--multi-latent-attention needs --disable-bias-linear.")
    settings = copy_settings(args, "model.latent", "kv_rank q_rank rotary_size value_size")
    settings |= {"model.head_size": args.qk_head_dim} | within("model.rotary", base=args.rotary_base, interleaved=True)
    if args.rope_type != "rope" and args.rotary_scaling_factor != 1:
        settings |= copy_settings(args, "model.rotary", "factor mscale mscale_all_dim")
        settings |= within("model.rotary", scaling="yarn", original_positions=4096)
    return settings


def _mixture(args: Arguments) -> Settings:
    if args.moe_shared_expert_intermediate_size and args.add_bias_linear:
        raise InputError("Megatron's shared experts have no biases: they need --disable-bias-linear.")
    settings = copy_settings(
        args, "model.moe", "experts top_k width score scale shared_width bias z_loss jitter capacity"
    )
    settings |= copy_settings(
        args, "model.moe", "random_routing" + " shared_gate" * ("model.moe.shared_width" in settings)
    )
    settings |= copy_settings(args, "model.moe", "bias_rate") if args.moe_router_enable_expert_bias else {}
    settings["model.moe.precision"] = "float64" if args.moe_router_dtype == "fp64" else "float32"
    if args.moe_expert_capacity_factor is not None:
        settings["model.moe.drop"] = translate_value(args.moe_token_drop_policy, {"probs": "weight"})
    if args.moe_router_group_topk:
        require(args, "moe_router_num_groups", because="--moe-router-group-topk")
        settings |= copy_settings(args, "model.moe", "groups top_groups")
    if not is_hybrid(args):
        every = args.moe_layer_freq
        if isinstance(every, list) and len(every) != args.num_layers:
            raise InputError(f"--moe-layer-freq lists {len(every)} layers, but --num-layers is {args.num_layers}.")
        settings["model.moe.pattern"] = every if isinstance(every, list) else [1] + [0] * min(every - 1, 4096)
    kinds, weights = as_list(args.moe_router_load_balancing_type), as_list(args.moe_aux_loss_coeff)
    if len(kinds) != len(weights):
        raise InputError("--moe-router-load-balancing-type and --moe-aux-loss-coeff need equally many values.")
    settings |= {f"model.moe.{_LOSSES[x]}": weight for x, weight in zip(kinds, weights, strict=True) if x in _LOSSES}
    if "sinkhorn" in kinds:
        settings["model.moe.score"] = "sinkhorn"
    elif args.moe_router_score_function == "softmax":
        if args.moe_router_topk == 1 and not args.moe_router_pre_softmax:
            raise InputError("--moe-router-topk 1 needs --moe-router-pre-softmax, or every gate would be 1.")
        settings["model.moe.normalize"] = not args.moe_router_pre_softmax
    return settings


def flags_of(model: ModelConfig) -> list[str]:
    """The nearest that Megatron has. Whoever needs the same model must read them back and compare."""
    ours, rotary, moe = model.architecture_fields(), model.rotary, model.moe
    values: dict[str, Any] = {SOURCES[f"model.{key}"]: x for key, x in ours.items() if f"model.{key}" in SOURCES}
    grouped, factor = model.num_kv_heads != model.heads, values.pop("rotary_scaling_factor", 1)
    values |= {
        "num_attention_heads": model.heads or 1,
        "group_query_attention": grouped,
        "num_query_groups": model.num_kv_heads if grouped else None,
        "ffn_hidden_size": model.ffn_dim,
        "normalization": "LayerNorm" if model.norm == "layer" else "RMSNorm",
        "add_bias_linear": (biased := bool(ours["bias"] or ours.get("mlp_bias"))),
        "add_qkv_bias": ours.get("qkv_bias") and not biased,
        "swiglu": model.activation == "swiglu",
        "squared_relu": model.activation == "squared_relu",
        "bias_gelu_fusion": model.activation == "gelu_tanh",
        "untie_embeddings_and_output_weights": not model.tied_head,
        "position_embedding_type": translate_value(
            ours["positions"], {"rotary": "rope", "learned": "learned_absolute"}
        ),
        "window_size": model.window and f"{model.window - 1},0",
        "rotary_base": int(rotary.base),
        "use_rope_scaling": rotary.scaling == "llama3",
        "rotary_seq_len_interpolation_factor": int(factor) if rotary.scaling == "linear" else None,
        "mtp_num_layers": model.mtp_layers or None,
        "mtp_loss_scaling_factor": model.mtp_loss if model.mtp_layers else None,
        "hidden_dropout": model.dropout,
        "attention_dropout": model.attention_dropout,
    }
    if model.latent:
        values |= {"multi_latent_attention": True, "qk_head_dim": model.nope_dim, "rotary_interleaved": False}
        values |= {"rope_type": "yarn", "rotary_scaling_factor": factor} if rotary.scaling == "yarn" else {}
    if moe:
        mixed = not model.hybrid and not all(model.routed_layers)
        values |= {
            "moe_layer_freq": str(list(map(int, model.routed_layers))).replace(" ", "") if mixed else None,
            "moe_router_pre_softmax": moe.score == "softmax" and not moe.normalizes,
            "moe_router_score_function": translate_value(moe.score, {"sinkhorn": None}),
            "moe_router_load_balancing_type": "sinkhorn" if moe.score == "sinkhorn" else None,
            "moe_router_topk_scaling_factor": None if moe.scale == 1 else moe.scale,
        }
        values |= dict.fromkeys(["moe_router_num_groups", "moe_router_group_topk"] * (moe.groups == 1))
    words = ["--spec", "megatron.core.models.mamba.mamba_layer_specs", _MAMBA_SPECS[0]] * model.hybrid
    for name, value in values.items():
        flag = table()[flag_of(name)]
        if value is not None and value != flag.default:
            words.append(flag.flag if flag.values == "0" else f"{flag.flag}={value}")
    return words
