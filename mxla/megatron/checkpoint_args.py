"""Implements Megatron's --use-checkpoint-args: which arguments a checkpoint supplies, and which it overrules.

It corresponds to Megatron's `load_args_from_checkpoint`, but the checkpoint (`source`) may also be mxla's or Hugging
Face's. A *typed* flag is one that stands on the command line. `table()` has a row for each of Megatron's flags,
with its `kind`: "model" marks those that describe the model. The sets below hold attribute names of Megatron's `args`.
"""

import logging
from pathlib import Path
from typing import Any

from mxla.checkpoint.source import SavedModel
from mxla.config import Config
from mxla.config.equivalence import architecture_settings
from mxla.config.families import INPUT_SETTINGS
from mxla.config.model import ModelConfig
from mxla.config.moe import TRAINING_ONLY_SETTINGS
from mxla.config.root import flatten
from mxla.config.run import DataConfig
from mxla.formats.megatron.flags import Arguments, parse, table
from mxla.formats.megatron.model import flags_of
from mxla.formats.megatron.rules import Settings
from mxla.formats.megatron.saved import MegatronCheckpoint
from mxla.formats.megatron.tokenizers import TIKTOKEN
from mxla.megatron.null_tokenizer import NULL, null_tokenizer_size

# The checkpoint decides these even where a flag is typed: Megatron forces them, or the weights' shapes do.
_FORCED = {
    *("num_layers", "encoder_num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "kv_channels"),
    *("group_query_attention", "num_query_groups", "add_bias_linear", "add_qkv_bias", "squared_relu", "swiglu"),
    *("position_embedding_type", "add_position_embedding", "use_rotary_position_embeddings"),
    *("rotary_base", "rotary_percent", "rotary_interleaved", "normalization", "layernorm_zero_centered_gamma"),
    *("untie_embeddings_and_output_weights", "mtp_num_layers", "spec"),
    *("num_experts", "moe_layer_freq", "moe_ffn_hidden_size", "moe_shared_expert_intermediate_size"),
    *("moe_router_topk", "moe_router_pre_softmax", "moe_router_score_function", "moe_router_enable_expert_bias"),
    *("moe_router_topk_scaling_factor", "mamba_state_dim", "mamba_head_dim", "mamba_num_groups", "mamba_num_heads"),
}
_DROPOUTS = {"hidden_dropout", "attention_dropout"}
_BALANCING = {"moe_router_load_balancing_type", "moe_aux_loss_coeff"}
_PARALLEL_SIZES = {"tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_model_parallel_size"}
_PIPELINE_SPLIT = {
    *("num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank"),
    *("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"),
    *("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"),
}
# The `model` settings that affect training but not the architecture, so that a resumed job may change them.
_TRAINING_SETTINGS = (
    *("model.dropout", "model.attention_dropout", "model.mtp_loss"),
    *(f"model.moe.{name}" for name in TRAINING_ONLY_SETTINGS),
    # Those of a model family, such as T5 or a vision-language model, that shape only its inputs.
    *(f"model.{family}.{name}" for family, names in INPUT_SETTINGS.items() for name in names),
)
_log = logging.getLogger(__name__)


def take_arguments(args: Arguments, source: SavedModel, *, resuming: bool) -> None:
    """Copies the checkpoint's model into `args`, and its tokenizer and parallel sizes if the flags ask for it.

    An argument that the checkpoint leaves unset stays as it is, and so does a typed flag that Megatron does not force.
    `resuming` says that the checkpoint is the run's own. It then overrules the other typed model flags as well, except
    --init-method-std, --max-position-embeddings and --mtp-loss-scaling-factor. An unset sequence length or padded
    vocabulary size is also taken from the checkpoint.
    """
    if isinstance(source, MegatronCheckpoint):
        saved = source.saved_arguments
        trained_by_megatron = "train_iters" in saved  # As opposed to written by a converter.
    else:
        saved = _as_arguments(source.config)
        trained_by_megatron = False
    saved = {name: value for name, value in Arguments.renamed(saved).items() if value is not None}
    typed = {table()[flag].name: flag for flag in args.given}  # Each typed flag, by its name in `args`.

    # The checkpoint's value wins for the arguments in `forced`, and only replaces a default for `unless_typed`.
    # `init_method_std` is never taken: it only scales fresh weights, and does not describe the saved ones.
    model_names = {flag.name for flag in table().values() if flag.kind == "model"} - {"init_method_std"}
    forced = set(_FORCED)
    unless_typed = set(model_names)
    if trained_by_megatron or resuming:
        forced |= _DROPOUTS
    if resuming:
        forced |= model_names - {"max_position_embeddings", "mtp_loss_scaling_factor"}
    if not typed.keys() & _BALANCING:  # The types and their coefficients go together, so both are taken or neither.
        unless_typed |= _BALANCING
    if args.use_mp_args_from_checkpoint_args:
        forced |= _PARALLEL_SIZES
        if not typed.keys() & _PIPELINE_SPLIT:
            unless_typed |= _PIPELINE_SPLIT
    names = (forced | (unless_typed - typed.keys())) & saved.keys()
    if not source.config.model.moe:  # These flags then describe the experts that upcycling adds.
        names = {name for name in names if not name.startswith("moe_")}

    for name in sorted(names):
        if name in typed and getattr(args, name) != saved[name]:
            _log.info("--use-checkpoint-args overrules %s: %s is %s", typed[name], name, saved[name])
        setattr(args, name, saved[name])
    args.is_hybrid_model = source.config.model.hybrid
    args.seq_length = args.seq_length or source.config.train.seq_len
    args.padded_vocab_size = args.padded_vocab_size or source.config.model.vocabulary
    if args.use_tokenizer_model_from_checkpoint_args:
        if resuming or source.tokenizer:
            saved |= _tokenizer_arguments(source.config.data)
        _take_tokenizer(args, saved)


def settings_beyond_flags(model: ModelConfig, args: Arguments) -> Settings:
    """Returns those of the checkpoint's settings that no flag can express, such as Llama 3.2's factor for RoPE."""
    rotary = model.rotary
    settings: Settings = {"model.attention_scale": model.attention_scale} if model.attention_scale else {}
    if model.activation == "gelu_tanh":
        settings["model.activation"] = model.activation  # The flags give it only to a model with biases.
    if rotary.scaling == "llama3" and args.use_rope_scaling:
        names = "factor", "original_positions", "low_frequency_factor", "high_frequency_factor"
        settings |= {f"model.rotary.{name}": getattr(rotary, name) for name in names}
    if rotary.scaling == "yarn" and model.latent and args.rope_type != "rope" and args.rotary_scaling_factor != 1:
        settings |= {f"model.rotary.{name}": getattr(rotary, name) for name in ("beta_fast", "beta_slow")}
    return settings


def honoured_rope_factor(model: ModelConfig, args: Arguments) -> Settings:
    """Returns `--rope-scaling-factor` if the checkpoint was trained with it. Megatron ignores it before 0.21."""
    is_honoured = args.use_rope_scaling and args.given.get("--rope-scaling-factor") == model.rotary.factor
    return {"model.rotary.factor": model.rotary.factor} if is_honoured and model.rotary.scaling == "llama3" else {}


def with_saved_model_settings(saved: Config, config: Config) -> Config:
    """Returns `config` with the `model` section as `saved` has it, if both describe the same model.

    Flags spell out values that a run may have left to their defaults, which a resume would take for a change.
    The settings that only affect training, such as dropout, keep their values from `config`.
    """
    if architecture_settings(saved.model) != architecture_settings(config.model):
        return config
    old = flatten(saved.model_dump())
    new = flatten(config.model_dump())
    changes = {name: new[name] for name in _TRAINING_SETTINGS if name in new and new[name] != old[name]}
    return config.model_copy(update={"model": saved.override(changes).model})


def _as_arguments(config: Config) -> dict[str, Any]:
    """Returns the `args` that Megatron would have saved with this mxla run."""
    saved = vars(parse(flags_of(config.model)))
    parallel = config.parallel
    saved["tensor_model_parallel_size"] = parallel.tensor
    saved["pipeline_model_parallel_size"] = parallel.pipeline
    saved["expert_model_parallel_size"] = parallel.expert
    if config.model.latent and config.model.rotary.scaling == "yarn":
        saved["original_max_position_embeddings"] = config.model.rotary.original_positions
    if moe := config.model.moe:
        coefficients = {"aux_loss": moe.balance_loss, "seq_aux_loss": moe.sequence_balance_loss}
        if moe.global_balance_loss:
            coefficients["global_aux_loss"] = moe.global_balance_loss
        if moe.score == "sinkhorn":
            coefficients["sinkhorn"] = 0.0
        saved |= {
            "moe_router_load_balancing_type": list(coefficients),
            "moe_aux_loss_coeff": list(coefficients.values()),
        }
    return saved


def _tokenizer_arguments(data: DataConfig) -> dict[str, Any]:
    """Returns Megatron's arguments for the tokenizer of mxla's `data` settings."""
    if count := null_tokenizer_size(data.tokenizer):
        return {"tokenizer_type": NULL, "vocab_size": count}
    if data.token_pattern in ("megatron_v1", "megatron_v2"):
        return {
            "tokenizer_type": TIKTOKEN,
            "tokenizer_model": data.tokenizer,
            "tiktoken_pattern": data.token_pattern.removeprefix("megatron_"),
            "tiktoken_num_special_tokens": data.tiktoken_reserved,
            "vocab_size": data.tiktoken_size,
            "special_tokens": list(data.tiktoken_special),
        }
    # mxla opens any other tokenizer file under this type.
    return {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": data.tokenizer}


def _take_tokenizer(args: Arguments, saved: dict[str, Any]) -> None:
    """Copies the checkpoint's tokenizer into `args`, unless its files are missing and the flags name another.

    In that case, a `--tokenizer-model` that is typed without a `--tokenizer-type` still gets the checkpoint's type.
    """
    saved_type = saved.get("tokenizer_type")
    tokenizer_model = saved.get("tokenizer_model")
    if saved_type is None:
        return
    file = tokenizer_model or saved.get("vocab_file")
    # The saved path may be another machine's.
    is_elsewhere = file is not None and not Path(file).expanduser().exists()
    flags_name_one = args.tokenizer_model or args.vocab_file or args.tokenizer_type == NULL
    if is_elsewhere and flags_name_one:
        args.tokenizer_type = args.tokenizer_type or (saved_type if args.tokenizer_model else None)
        return
    if args.tokenizer_type not in (None, saved_type):
        _log.info(
            "--use-checkpoint-args overrules --tokenizer-type: the tokenizer is %s", tokenizer_model or saved_type
        )
    args.tokenizer_type = saved_type
    args.tokenizer_model = tokenizer_model or args.tokenizer_model
    for name in ("vocab_file", "merge_file", "vocab_size", "special_tokens", "tiktoken_special_tokens"):
        setattr(args, name, getattr(args, name) or saved.get(name))
    for name in ("tiktoken_pattern", "tiktoken_num_special_tokens"):
        setattr(args, name, saved.get(name) or getattr(args, name))
