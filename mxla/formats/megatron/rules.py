"""Pairs mxla's settings with Megatron's arguments, and holds the helpers that translate the one into the other.

They serve the code that reads a Megatron command line (`mxla.megatron`) or a Megatron checkpoint's saved `args`. A
setting is a field of mxla's config, and `args` is the namespace that Megatron's `parse_args` returns.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from mxla.errors import InputError
from mxla.formats.megatron.flags import Arguments, flag_of

type Settings = dict[str, Any]  # mxla's settings by dotted name, such as "model.width".

# For each mxla setting, the attribute of Megatron's `args` that it comes from. The two need not have the same value:
# `tied_head` is the opposite of its argument, for example. Such pairs are listed so that errors can name the flag.
ARGUMENT_OF_SETTING = {
    "model.layers": "num_layers",
    "model.pattern": "hybrid_override_pattern",
    "model.attention_ratio": "hybrid_attention_ratio",
    "model.mlp_ratio": "hybrid_mlp_ratio",
    "model.width": "hidden_size",
    "model.heads": "num_attention_heads",
    "model.kv_heads": "num_query_groups",
    "model.head_size": "kv_channels",
    "model.mlp_width": "ffn_hidden_size",
    "model.norm": "normalization",
    "model.norm_epsilon": "layernorm_epsilon",
    "model.zero_centered_norm": "layernorm_zero_centered_gamma",
    "model.qk_norm": "qk_layernorm",
    "model.bias": "add_bias_linear",
    "model.qkv_bias": "add_qkv_bias",
    "model.tied_head": "untie_embeddings_and_output_weights",
    "model.positions": "position_embedding_type",
    "model.max_positions": "max_position_embeddings",
    "model.window": "window_size",
    "model.window_pattern": "window_attn_skip_freq",
    "model.rotary_pattern": "no_rope_freq",
    "model.mixers": "linear_attention_freq",
    "model.qk_norm_type": "qk_l2_norm",
    "model.attention_gate": "attention_output_gate",
    "model.attention_sinks": "softmax_type",
    "model.swiglu_limit": "activation_func_clamp_value",
    "model.swiglu_offset": "glu_linear_offset",
    "model.swiglu_alpha": "quick_geglu",
    "model.dropout": "hidden_dropout",
    "model.attention_dropout": "attention_dropout",
    "model.init_std": "init_method_std",
    "model.mtp_layers": "mtp_num_layers",
    "model.mtp_loss": "mtp_loss_scaling_factor",
    "model.rotary.base": "rotary_base",
    "model.rotary.fraction": "rotary_percent",
    "model.rotary.interleaved": "rotary_interleaved",
    "model.rotary.factor": "rotary_scaling_factor",
    "model.rotary.mscale": "mscale",
    "model.rotary.mscale_all_dim": "mscale_all_dim",
    "model.rotary.original_positions": "yarn_original_max_position_embeddings",
    "model.rotary.beta_fast": "yarn_beta_fast",
    "model.rotary.beta_slow": "yarn_beta_slow",
    "model.rotary.truncate": "yarn_correction_range_round_to_int",
    "model.latent.kv_rank": "kv_lora_rank",
    "model.latent.q_rank": "q_lora_rank",
    "model.latent.rotary_size": "qk_pos_emb_head_dim",
    "model.latent.value_size": "v_head_dim",
    "model.mamba.heads": "mamba_num_heads",
    "model.mamba.head_size": "mamba_head_dim",
    "model.mamba.groups": "mamba_num_groups",
    "model.mamba.state": "mamba_state_dim",
    "model.deltanet.key_heads": "linear_num_key_heads",
    "model.deltanet.value_heads": "linear_num_value_heads",
    "model.deltanet.key_size": "linear_key_head_dim",
    "model.deltanet.value_size": "linear_value_head_dim",
    "model.deltanet.conv_width": "linear_conv_kernel_dim",
    "model.moe.latent_width": "moe_latent_size",
    "model.moe.experts": "num_experts",
    "model.moe.top_k": "moe_router_topk",
    "model.moe.width": "moe_ffn_hidden_size",
    "model.moe.pattern": "moe_layer_freq",
    "model.moe.score": "moe_router_score_function",
    "model.moe.normalize": "moe_router_pre_softmax",
    "model.moe.scale": "moe_router_topk_scaling_factor",
    "model.moe.groups": "moe_router_num_groups",
    "model.moe.top_groups": "moe_router_group_topk",
    "model.moe.shared_width": "moe_shared_expert_intermediate_size",
    "model.moe.shared_gate": "moe_shared_expert_gate",
    "model.moe.bias": "moe_router_enable_expert_bias",
    "model.moe.bias_rate": "moe_router_bias_update_rate",
    "model.moe.z_loss": "moe_z_loss_coeff",
    "model.moe.jitter": "moe_input_jitter_eps",
    "model.moe.capacity": "moe_expert_capacity_factor",
    "model.moe.random_routing": "moe_router_force_load_balancing",
    "data.split": "split",
    "data.phases": "phase_transition_iterations",
    **{f"data.fim.{name}": f"fim_{name}" for name in ("rate", "spm_rate", "fragment_rate")},
    **{f"data.fim.{part}_token": f"fim_{part}_token" for part in ("prefix", "middle", "suffix")},
    "data.fim.split_token": "fim_split_sample",
    "data.fim.skip_prefix": "fim_no_prefix",
    "data.mask_end_loss": "eod_mask_loss",
    "train.steps": "train_iters",
    "train.seed": "seed",
    "train.seq_len": "seq_length",
    "train.batch_size": "global_batch_size",
    "train.micro_batch_size": "micro_batch_size",
    **{f"train.rampup{part}": "rampup_batch_size" for part in ("", ".start", ".increment", ".samples")},
    "train.rampup.sizes": "step_batch_size_schedule",
    "train.deterministic": "deterministic_mode",
    "train.time_limit_minutes": "exit_duration_in_mins",
    "train.stop_every": "exit_interval",
    "train.rerun_suspects": "check_for_spiky_loss",
    "optimizer.lr": "lr",
    "optimizer.min_lr": "min_lr",
    "optimizer.embedding_lr": "decoupled_lr",
    "optimizer.embedding_min_lr": "decoupled_min_lr",
    "optimizer.initial_lr": "lr_warmup_init",
    "optimizer.wsd_shape": "lr_wsd_decay_style",
    "optimizer.beta1": "adam_beta1",
    "optimizer.beta2": "adam_beta2",
    "optimizer.epsilon": "adam_eps",
    "optimizer.clip_norm": "clip_grad",
    "optimizer.qk_clip": "qk_clip_threshold",
    "optimizer.qk_clip_alpha": "qk_clip_alpha",
    "optimizer.muon.momentum": "muon_momentum",
    "optimizer.muon.nesterov": "muon_nesterov",
    "optimizer.muon.iterations": "muon_num_ns_steps",
    "optimizer.muon.rms": "muon_extra_scale_factor",
    "optimizer.muon.scale": "muon_scale_mode",
    "optimizer.muon.coefficients": "muon_coefficient_type",
    "parallel.tensor": "tensor_model_parallel_size",
    "parallel.pipeline": "pipeline_model_parallel_size",
    "parallel.context": "context_parallel_size",
    "parallel.expert": "expert_model_parallel_size",
    "parallel.expert_tensor": "expert_tensor_parallel_size",
    "parallel.pipeline_chunks": "num_virtual_stages_per_pipeline_rank",
    "parallel.first_stage_layers": "decoder_first_pipeline_num_layers",
    "parallel.last_stage_layers": "decoder_last_pipeline_num_layers",
    "precision.loss_scale.initial": "initial_loss_scale",
    "precision.loss_scale.min": "min_loss_scale",
    "precision.loss_scale.window": "loss_scale_window",
    "precision.loss_scale.hysteresis": "hysteresis",
    "precision.fp8.margin": "fp8_margin",
    "precision.fp8.history": "fp8_amax_history_len",
    "precision.fp8.gather": "fp8_param_gather",
    "precision.fp8.first_layers": "num_layers_at_start_in_bf16",
    "precision.fp8.last_layers": "num_layers_at_end_in_bf16",
    "offload.optimizer": "optimizer_cpu_offload",
    "checkpoint.every": "save_interval",
    "eval.every": "eval_interval",
    "eval.batches": "eval_iters",
    "log.every": "log_interval",
    "log.attention_logits": "log_max_attention_logit",
    "log.profile_steps": "profile_step_end",
    "log.wandb": "wandb_project",
}


def copy_settings(args: Arguments, section: str, keys: str) -> Settings:
    """Returns settings that simply equal their flags' values.

    `keys` holds their names within `section`, separated by spaces, as in `copy_settings(args, "model", "width heads")`.
    A flag that Megatron leaves at None is left out, so that its setting keeps mxla's default.
    """
    names = [f"{section}.{key}" for key in keys.split()]
    values = {name: getattr(args, ARGUMENT_OF_SETTING[name]) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def within(section: str, **settings: Any) -> Settings:
    """Returns the keyword arguments as settings of `section`: `within("train", seed=1)` is `{"train.seed": 1}`."""
    return {f"{section}.{key}": value for key, value in settings.items()}


def require(args: Arguments, *names: str, because: str = "The job") -> None:
    """Raises `InputError` if any of these attributes of `args` is None. `because` names what needs them."""
    if missing := [flag_of(name) for name in names if getattr(args, name) is None]:
        raise InputError(f"{because} needs {' and '.join(missing)}.")


def at_most_one(args: Arguments, *names: str) -> None:
    """Raises `InputError` if more than one of these attributes of `args` is set to a truthy value."""
    flags = [flag_of(name) for name in names if getattr(args, name)]
    if len(flags) > 1:
        raise InputError(f"{' and '.join(flags)} contradict each other: leave one out.")


def translate_value(value: Any, meanings: Mapping[Any, Any]) -> Any:
    """Translates a value by the table `meanings`. A value that is not in it is the same on both sides."""
    return meanings.get(value, value)


@contextlib.contextmanager
def naming_flags() -> Iterator[None]:
    """Extends an `InputError` from the `with` block by the Megatron flag of each mxla setting that it mentions."""
    try:
        yield
    except InputError as error:
        message = str(error)
        # A line such as "model: heads must ..." begins with a section, and names its settings without that prefix.
        sections = re.findall(r"^([\w.]+): ", message, re.MULTILINE)
        flags = {}
        for word in re.findall(r"(?<![\w.-])[a-z](?:\w|\.[a-z])*", message):  # Without the index of a list's item.
            for name in (word, *(f"{section}.{word}" for section in sections)):
                if name in ARGUMENT_OF_SETTING:
                    flags[word] = flag_of(ARGUMENT_OF_SETTING[name])
        legend = ", ".join(f"{word} is {flag}" for word, flag in flags.items())
        raise InputError(f"{message}\n(Here {legend}.)" if flags else message) from None
