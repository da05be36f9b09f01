"""From Megatron's arguments to all the settings of a run."""

import math
from typing import Any

from mxla.config import Config, schedules
from mxla.config.root import flatten
from mxla.config.training import OptimizerConfig
from mxla.errors import InputError
from mxla.formats.megatron.flags import Arguments, as_list, flag_of
from mxla.formats.megatron.model import model_refusals, model_settings
from mxla.formats.megatron.rules import Settings, at_most_one, chosen, copied, require, within

_STYLES = {"inverse-square-root": "inverse_sqrt", "WSD": "wsd"}
_POSITIVE = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size", "micro_batch_size"),
    *("expert_model_parallel_size", "expert_tensor_parallel_size", "global_batch_size", "train_iters", "train_samples"),
    *("num_layers_per_virtual_pipeline_stage", "make_vocab_size_divisible_by", "vocab_size", "moe_layer_freq"),
)


def refusals(args: Arguments) -> dict[str, str]:
    found = args.refusals() | model_refusals(args)
    if args.exp_avg_dtype != args.exp_avg_sq_dtype:
        found.setdefault("--exp-avg-sq-dtype", "Both of Adam's moments must have one type, fp32 or bf16.")
    if args.vocab_size and args.null_tokenizer_eod_id not in (None, args.vocab_size - 1):
        found.setdefault("--null-tokenizer-eod-id", "Only the last id, --vocab-size less one, can end a document.")
    if args.fp8 and not args.bf16:
        found.setdefault("--fp8-format", "FP8 needs --bf16 for the rest.")
    return found


def check_counts(args: Arguments) -> None:
    for name in _POSITIVE:
        if isinstance(value := getattr(args, name), int) and value < 1:
            raise InputError(f"{flag_of(name)} must be at least 1, not {value}.")


def fewest_gpus(args: Arguments) -> int:
    tensor, experts = args.tensor_model_parallel_size, args.expert_model_parallel_size
    of_experts = experts * (args.expert_tensor_parallel_size or tensor) if args.num_experts else 1
    return math.lcm(tensor * args.context_parallel_size, of_experts) * args.pipeline_model_parallel_size


def job_config(args: Arguments, gpus: int, scheduler: dict[str, Any] | None, *others: Settings) -> Config:
    """`scheduler` is a checkpoint's, which the flags must match, override or defer to."""
    if gpus % fewest_gpus(args):
        sizes = (f"{x} {n}" for x, n in args.given.items() if x.endswith("-parallel-size") and n > 1)
        raise InputError(f"{', '.join(sizes)} need a multiple of {fewest_gpus(args)} devices, but there are {gpus}.")
    model = model_settings(args)
    replicas = gpus // args.tensor_model_parallel_size // args.context_parallel_size
    replicas //= args.pipeline_model_parallel_size
    config = Config.from_settings(
        model, _batches(args, replicas), _layout(args, replicas), _precision(args), _intervals(args), *others
    )
    batch = config.train.batch_size
    if args.train_samples:
        steps = schedules.steps_for(config.train, args.train_samples + 1) - 1
        if not steps:
            raise InputError(f"--train-samples {args.train_samples} is less than one --global-batch-size of {batch}.")
    else:
        steps = args.train_iters
    length = {"train.steps": steps, "data.samples": args.train_samples or steps * batch}
    skipped = {"train.skip_steps": [done + 1 for done in args.iterations_to_skip]}
    return config.override(length | skipped | _optimizer(args, _scheduler(args, batch, scheduler), batch))


def _batches(args: Arguments, replicas: int) -> Settings:
    args.seq_length = args.seq_length or args.encoder_seq_length
    require(args, "seq_length", "micro_batch_size", "lr")
    if args.seq_length > (args.max_position_embeddings or args.seq_length):
        raise InputError(
            f"--seq-length {args.seq_length} exceeds --max-position-embeddings {args.max_position_embeddings}."
        )
    if not (args.train_iters or args.train_samples):
        raise InputError("The job needs --train-iters or --train-samples.")
    settings = copied(args, "train", "seed seq_len micro_batch_size deterministic rerun_suspects") | within(
        "train",
        batch_size=args.global_batch_size or args.micro_batch_size * replicas,
        loss_average="token" if args.calculate_per_token_loss else "microbatch",
    )
    if (ramp := args.rampup_batch_size) and ramp[0] != settings["train.batch_size"]:
        settings |= within("train.rampup", start=ramp[0], increment=ramp[1], samples=ramp[2])
    else:
        settings["train.rampup"] = None
    return settings | ({"train.max_skipped": 1} if args.check_for_nan_in_loss_and_grad and not args.fp16 else {})


def _scheduler(args: Arguments, batch: int, saved: dict[str, Any] | None) -> dict[str, Any]:
    """In samples, and by the names under which Megatron saves it."""
    at_most_one(args, "train_iters", "train_samples")
    unit, other, size = ("iters", "samples", batch) if args.train_iters else ("samples", "iters", 1)
    for name in ("lr_decay", "lr_warmup", "lr_wsd_decay"):
        at_most_one(args, f"train_{unit}", f"{name}_{other}")
    at_most_one(args, "lr_warmup_fraction", f"lr_warmup_{unit}")
    at_most_one(args, "override_opt_param_scheduler", "use_checkpoint_opt_param_scheduler")
    whole, decay, warmup, last = (
        size * (getattr(args, f"{name}_{unit}") or 0) for name in ("train", "lr_decay", "lr_warmup", "lr_wsd_decay")
    )
    if args.lr_decay_style == "WSD":
        require(args, f"lr_wsd_decay_{unit}", because="--lr-decay-style WSD")
    if moves := args.weight_decay_incr_style != "constant":
        require(args, "start_weight_decay", "end_weight_decay", because="--weight-decay-incr-style")
    elif args.start_weight_decay is not None or args.end_weight_decay is not None:
        raise InputError("--start-weight-decay and --end-weight-decay contradict --weight-decay-incr-style constant.")
    ours = {
        "max_lr": args.lr,
        "min_lr": args.min_lr,
        "lr_warmup_steps": warmup or (args.lr_warmup_fraction or 0) * (decay or whole),
        "lr_decay_steps": decay or whole,
        "lr_decay_style": args.lr_decay_style,
        "start_wd": args.start_weight_decay if moves else args.weight_decay,
        "end_wd": args.end_weight_decay if moves else args.weight_decay,
        "wd_incr_steps": whole,
        "wd_incr_style": args.weight_decay_incr_style,
    }
    differing = {name: x for name, x in (saved or {}).items() if name in ours and not _same(x, ours[name])}
    if differing and args.use_checkpoint_opt_param_scheduler:
        ours |= differing
    elif differing and not args.override_opt_param_scheduler:
        changes = ", ".join(f"{name} is {old} there and {ours[name]} here" for name, old in differing.items())
        raise InputError(
            f"The checkpoint's schedule, which counts samples, disagrees with the flags: {changes}. "
            "Choose with --override-opt_param-scheduler or --use-checkpoint-opt_param-scheduler."
        )
    if ours["lr_warmup_steps"] >= ours["lr_decay_steps"]:
        raise InputError(
            f"The warm-up (--lr-warmup-{unit}) must be shorter than the decay (--lr-decay-{unit}, or --train-{unit})."
        )
    return ours | {"wsd_decay_steps": last}


def _same(one: Any, other: Any) -> bool:
    return one == other or (isinstance(one, float) and math.isclose(one, other))


def scheduler_of(config: Config) -> dict[str, Any]:
    """A run's, as Megatron would have saved it."""
    own, batch, whole = config.optimizer, config.train.batch_size, schedules.run_samples(config.train)
    moves = own.final_weight_decay is not None
    return {
        "max_lr": own.lr,
        "min_lr": own.floor,
        "lr_warmup_steps": own.warmup_steps * batch,
        "lr_decay_steps": (own.decay_steps or 0) * batch or whole,
        "lr_decay_style": chosen(own.schedule, {ours: theirs for theirs, ours in _STYLES.items()}),
        "start_wd": own.weight_decay,
        "end_wd": own.final_weight_decay if moves else own.weight_decay,
        "wd_incr_style": own.weight_decay_shape if moves else "constant",
    } | ({"wd_incr_steps": (own.weight_decay_steps or 0) * batch or whole} if moves else {})


def in_steps(samples: float, batch: int) -> float:
    return samples / batch if samples % batch else int(samples // batch)


def _optimizer(args: Arguments, scheduler: dict[str, Any], batch: int) -> Settings:
    def steps(name: str) -> float:
        return in_steps(scheduler[name], batch)

    # Every setting is given, so that a run inherits none from the checkpoint that it starts from.
    settings = flatten({"optimizer": OptimizerConfig().model_dump()})
    settings |= copied(args, "optimizer", "beta1 beta2 epsilon") | within(
        "optimizer",
        lr=scheduler["max_lr"],
        min_lr=scheduler["min_lr"],
        warmup_steps=steps("lr_warmup_steps"),
        decay_steps=steps("lr_decay_steps"),
        schedule=chosen(scheduler["lr_decay_style"], _STYLES),
        clip_norm=args.clip_grad or None,
        weight_decay=scheduler["start_wd"],
    )
    settings |= copied(args, "optimizer", "embedding_lr embedding_min_lr") if args.decoupled_lr is not None else {}
    settings |= copied(args, "optimizer", "initial_lr") if scheduler["lr_warmup_steps"] else {}
    if scheduler["lr_decay_style"] == "WSD":
        settings |= copied(args, "optimizer", "wsd_shape") | {"optimizer.wsd_steps": steps("wsd_decay_steps")}
    if (shape := scheduler["wd_incr_style"]) != "constant":
        ending = {"final_weight_decay": scheduler["end_wd"], "weight_decay_steps": steps("wd_incr_steps")}
        settings |= within("optimizer", weight_decay_shape=shape, **ending)
    return settings


def _layout(args: Arguments, replicas: int) -> Settings:
    settings = copied(args, "parallel", "tensor pipeline context")
    own = args.use_custom_fsdp or args.use_megatron_fsdp
    if args.use_torch_fsdp2 or (own and args.data_parallel_sharding_strategy == "optim_grads_params"):
        settings["parallel.fsdp"] = replicas
    if args.tensor_model_parallel_size > 1:
        settings["parallel.sequence"] = args.sequence_parallel
        settings["parallel.tensor_overlap"] = 2 if args.tp_comm_overlap and args.sequence_parallel else 1
    if args.context_parallel_size > 1:
        exchanges = {"a2a": "all_to_all", "allgather": "all_gather", "all_gather": "all_gather"}
        settings["parallel.context_exchange"] = exchanges.get(args.cp_comm_type[0])
    if args.num_experts:
        dispatchers = {"allgather": "all_gather", "flex": "once_per_device"}
        settings |= copied(args, "parallel", "expert")
        settings["parallel.expert_tensor"] = args.expert_tensor_parallel_size or args.tensor_model_parallel_size
        if args.expert_model_parallel_size > 1:
            settings["parallel.dispatcher"] = dispatchers.get(args.moe_token_dispatcher_type, "all_to_all")
    elif args.expert_model_parallel_size > 1:
        require(args, "num_experts", because="--expert-model-parallel-size")
    return settings | (_pipeline(args) if args.pipeline_model_parallel_size > 1 else {})


def _pipeline(args: Arguments) -> Settings:
    at_most_one(args, "num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank")
    settings = copied(args, "parallel", "first_stage_layers last_stage_layers")
    ends = args.account_for_embedding_in_pipeline_split + args.account_for_loss_in_pipeline_split
    if not (settings or args.decoder_seq_length) and not (args.num_layers + ends) % args.pipeline_model_parallel_size:
        settings["parallel.pipeline_split"] = ("even", "flops", "even_with_ends")[ends]
    if size := args.num_layers_per_virtual_pipeline_stage:
        chunks, rest = divmod(args.num_layers + ends, size * args.pipeline_model_parallel_size)
        if rest:
            raise InputError(
                f"--num-layers {args.num_layers} does not divide by --num-layers-per-virtual-pipeline-stage {size} "
                f"times --pipeline-model-parallel-size {args.pipeline_model_parallel_size}."
            )
        settings["parallel.pipeline_chunks"] = chunks
    return settings | copied(args, "parallel", "pipeline_chunks")


def _precision(args: Arguments) -> Settings:
    at_most_one(args, "fp16", "bf16")
    # By default Megatron's selective form recomputes only attention's scores, which no kernel here ever stores.
    modules = set(as_list(args.recompute_modules)) - {"core_attn"} if args.recompute_granularity else None
    some = "selective" if modules or args.moe_layer_recompute else "none"
    settings = copied(args, "offload", "optimizer") | {
        "precision.compute": "fp8" if args.fp8 else "bfloat16" if args.bf16 else "float16" if args.fp16 else "float32",
        # As in Megatron, --grad-reduce-in-bf16 needs --bf16, and overrules --accumulate-allreduce-grads-in-fp32.
        "precision.reduce": "bfloat16" if args.grad_reduce_in_bf16 and args.bf16 else "float32",
        "precision.moments": "bfloat16" if args.exp_avg_dtype == "bf16" else "float32",
        "train.recompute": "full" if args.recompute_granularity == "full" else some,
        "offload.activations": ["inputs"] * bool(args.cpu_offloading_num_layers),
    }
    if args.fp16:
        fixed = within("precision.loss_scale", initial=args.loss_scale, dynamic=False)
        settings |= fixed if args.loss_scale else copied(args, "precision.loss_scale", "initial min window hysteresis")
    if args.fp8:
        recipe, backward = chosen(args.fp8_recipe, {"tensorwise": "current"}), chosen(args.fp8, {"hybrid": "e5m2"})
        settings |= within("precision.fp8", recipe=recipe, backward=backward)
        settings |= copied(args, "precision.fp8", "gather" * (recipe != "blockwise"))
        settings |= copied(args, "precision.fp8", "first_layers last_layers" * args.first_last_layers_bf16)
        if recipe == "delayed":
            settings |= copied(args, "precision.fp8", "margin history")
            settings |= {"precision.fp8.history": 1} if args.fp8_amax_compute_algo == "most_recent" else {}
    return settings


def _intervals(args: Arguments) -> Settings:
    """Megatron keeps every checkpoint, unless it is told otherwise."""
    kept = args.save_retain_interval or args.save_interval
    every = args.non_persistent_save_interval or args.save_interval or 0
    settings = within("checkpoint", every=every, keep_every=kept or None, keep=1 if kept else 3)
    settings |= copied(args, "eval", "every batches") if args.eval_iters else {"eval.every": 0}
    settings |= copied(args, "log", "every") | copied(args, "train", "time_limit_minutes stop_every")
    steps = [f"{args.profile_step_start + 1}-{args.profile_step_end}"] * args.profile
    wandb = args.wandb_project or None
    return settings | within("log", tensorboard=bool(args.tensorboard_dir), wandb=wandb, profile_steps=steps)
