"""Translates Megatron's arguments for batches, schedules, the optimizer, parallelism, precision and logging.

`mxla megatron` calls `job_config`, which joins these with the model's and the data's settings into a run's config.

`args` is Megatron's parsed `args`, and `args.given` has the flags that were typed. A flag that `flags.tsv` lists as
without effect is no attribute of `args`. `Settings` are mxla's settings by dotted name.

`copy_settings(args, section, "a b")` returns `section.a` and `section.b` from the flags that they simply equal, without
those that are None. It finds those flags in `ARGUMENT_OF_SETTING` in `formats/megatron/rules.py`, so a new setting must
be added there. `within(section, a=1)` returns `{"section.a": 1}`. `require` refuses missing flags, and `at_most_one`
flags that contradict each other. `translate_value` looks a value up in a table, and keeps one that is not listed.
"""

import math
from typing import Any, NotRequired, TypedDict, cast

from mxla.config import Config, schedules
from mxla.config.root import flatten
from mxla.config.training import OptimizerConfig, TrainConfig
from mxla.errors import InputError
from mxla.formats.megatron.flags import Arguments, as_list, flag_of
from mxla.formats.megatron.model import model_refusals, model_settings
from mxla.formats.megatron.rules import Settings, at_most_one, copy_settings, require, translate_value, within
from mxla.megatron.batches import batch_size_settings
from mxla.megatron.muon import muon_refusals, muon_settings

# mxla's `optimizer.schedule` for each --lr-decay-style that is spelled differently.
_DECAY_STYLES = {"inverse-square-root": "inverse_sqrt", "WSD": "wsd"}
# The arguments that must be at least 1.
_POSITIVE = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size", "micro_batch_size"),
    *("expert_model_parallel_size", "expert_tensor_parallel_size", "global_batch_size", "train_iters", "train_samples"),
    *("num_layers_per_virtual_pipeline_stage", "make_vocab_size_divisible_by", "vocab_size", "moe_layer_freq"),
)


class SchedulerState(TypedDict):
    """The schedules of learning rate and weight decay, as Megatron's OptimizerParamScheduler saves them.

    All lengths count samples, although their names say steps.
    """

    max_lr: float
    min_lr: float
    lr_warmup_steps: float
    lr_decay_steps: float
    lr_decay_style: str  # As --lr-decay-style.
    start_wd: float
    end_wd: float
    wd_incr_style: str  # As --weight-decay-incr-style.
    wd_incr_steps: NotRequired[float]
    num_steps: NotRequired[int]  # How far the schedule has come. Only Megatron's checkpoints have it.
    wsd_decay_steps: NotRequired[float]  # The last phase of the WSD schedule. It always comes from the flags.


def refusals(args: Arguments) -> dict[str, str]:
    """Returns each flag that is unsupported, by itself or together with others, and the reason."""
    reasons = args.refusals() | model_refusals(args) | muon_refusals(args)
    if args.exp_avg_dtype != args.exp_avg_sq_dtype:
        reasons.setdefault("--exp-avg-sq-dtype", "Both of Adam's moments must have one type, fp32 or bf16.")
    if args.vocab_size and args.null_tokenizer_eod_id not in (None, args.vocab_size - 1):
        reasons.setdefault("--null-tokenizer-eod-id", "Only the last id, --vocab-size less one, can end a document.")
    if args.fp8 and not args.bf16:
        reasons.setdefault("--fp8-format", "FP8 needs --bf16 for the rest.")
    return reasons


def check_counts(args: Arguments) -> None:
    """Refuses a size or a count below 1, before anything divides by it."""
    for name in _POSITIVE:
        value = getattr(args, name)
        if isinstance(value, int) and value < 1:
            raise InputError(f"{flag_of(name)} must be at least 1, not {value}.")


def fewest_gpus(args: Arguments) -> int:
    """Returns the smallest world size that the parallel sizes allow. Any valid world size is a multiple of it."""
    tensor = args.tensor_model_parallel_size
    experts = args.expert_model_parallel_size
    expert_gpus = experts * (args.expert_tensor_parallel_size or tensor) if args.num_experts else 1
    return math.lcm(tensor * args.context_parallel_size, expert_gpus) * args.pipeline_model_parallel_size


def job_config(args: Arguments, gpus: int, scheduler: SchedulerState | None, *others: Settings) -> Config:
    """Returns the config of the run that the flags describe on `gpus` devices, without the vocabulary's size.

    `others` are further settings, such as the data's. They win over the flags, except for the run's length, its skipped
    steps and the optimizer. `scheduler` is the state of a checkpoint's scheduler, which the flags must match, override
    or defer to. Missing or contradictory flags raise `InputError`. An unset `args.num_layers` or `args.seq_length` is
    filled in from other flags.
    """
    if gpus % fewest_gpus(args):
        sizes = (f"{flag} {size}" for flag, size in args.given.items() if flag.endswith("-parallel-size") and size > 1)
        raise InputError(f"{', '.join(sizes)} need a multiple of {fewest_gpus(args)} devices, but there are {gpus}.")
    model = model_settings(args)
    data_parallel = gpus // args.tensor_model_parallel_size // args.context_parallel_size
    data_parallel //= args.pipeline_model_parallel_size
    config = Config.from_settings(
        model,
        _batch_settings(args, data_parallel),
        _parallel_settings(args, data_parallel),
        _precision_settings(args),
        _interval_settings(args),
        *others,
    )
    batch = config.train.batch_size
    if args.train_samples:
        # The most whole steps within --train-samples: one fewer than it takes to exceed them.
        steps = schedules.steps_for(config.train, args.train_samples + 1) - 1
        if not steps:
            raise InputError(f"--train-samples {args.train_samples} is less than one --global-batch-size of {batch}.")
    else:
        steps = args.train_iters
    # `data.samples` is the size for which Megatron builds its datasets, and so decides their shuffle.
    length = {"train.steps": steps, "data.samples": args.train_samples or _samples_in(args, config.train, steps)}
    # Megatron names an iteration by the number of steps before it, and mxla counts steps from 1.
    skipped = {"train.skip_steps": [done + 1 for done in args.iterations_to_skip]}
    return config.override(
        length | skipped | _optimizer_settings(args, _scheduler_from_flags(args, config.train, scheduler), batch)
    )


def _batch_settings(args: Arguments, data_parallel: int) -> Settings:
    """Returns the `train` settings for the sequence length, the batches, the seed and the checks of each step.

    It also refuses a job without a length or a learning rate, and fills in `args.seq_length` if that is not set.
    """
    args.seq_length = args.seq_length or args.encoder_seq_length
    require(args, "seq_length", "micro_batch_size", "lr")
    if args.seq_length > (args.max_position_embeddings or args.seq_length):
        raise InputError(
            f"--seq-length {args.seq_length} exceeds --max-position-embeddings {args.max_position_embeddings}."
        )
    if not (args.train_iters or args.train_samples):
        raise InputError("The job needs --train-iters or --train-samples.")
    settings = copy_settings(args, "train", "seed seq_len micro_batch_size deterministic rerun_suspects")
    settings |= batch_size_settings(args, data_parallel)
    settings["train.loss_average"] = "token" if args.calculate_per_token_loss else "microbatch"
    if args.check_for_nan_in_loss_and_grad and not args.fp16:
        settings["train.max_skipped"] = 1  # Stops at the first step that is not finite.
    return settings


def _samples_in(args: Arguments, train: TrainConfig, iterations: Any) -> Any:
    """Converts the run's first `iterations`, which may be fractional, into samples as Megatron does.

    It follows --step-batch-size-schedule, but counts full batches under --rampup-batch-size.
    """
    if not args.step_batch_size_schedule:
        return iterations * train.batch_size
    samples = schedules.run_samples(train, int(iterations))
    return samples + iterations % 1 * schedules.batch_size(train, samples)


def _scheduler_from_flags(args: Arguments, train: TrainConfig, saved: SchedulerState | None) -> SchedulerState:
    """Returns the learning-rate and weight-decay schedule that the flags give, for the batch sizes of `train`.

    `saved` is a checkpoint's schedule: if that differs, the flags must say which of the two holds.
    """
    at_most_one(args, "train_iters", "train_samples")
    unit, other_unit = ("iters", "samples") if args.train_iters else ("samples", "iters")
    for name in ("lr_decay", "lr_warmup", "lr_wsd_decay"):  # All lengths must be in the unit of the run's own.
        at_most_one(args, f"train_{unit}", f"{name}_{other_unit}")
    at_most_one(args, "lr_warmup_fraction", f"lr_warmup_{unit}")
    at_most_one(args, "override_opt_param_scheduler", "use_checkpoint_opt_param_scheduler")

    def length(name: str) -> int:
        return getattr(args, f"{name}_{unit}") or 0

    def in_samples(count: float) -> float:
        return _samples_in(args, train, count) if args.train_iters else count

    total = length("train")
    decay = length("lr_decay") or total
    warmup = length("lr_warmup") or (args.lr_warmup_fraction or 0) * decay
    if args.lr_decay_style == "WSD":
        require(args, f"lr_wsd_decay_{unit}", because="--lr-decay-style WSD")
    varies_weight_decay = args.weight_decay_incr_style != "constant"
    if varies_weight_decay:
        require(args, "start_weight_decay", "end_weight_decay", because="--weight-decay-incr-style")
    elif args.start_weight_decay is not None or args.end_weight_decay is not None:
        raise InputError("--start-weight-decay and --end-weight-decay contradict --weight-decay-incr-style constant.")
    schedule: dict[str, Any] = {
        "max_lr": args.lr,
        "min_lr": args.min_lr,
        "lr_warmup_steps": in_samples(warmup),
        "lr_decay_steps": in_samples(decay),
        "lr_decay_style": args.lr_decay_style,
        "start_wd": args.start_weight_decay if varies_weight_decay else args.weight_decay,
        "end_wd": args.end_weight_decay if varies_weight_decay else args.weight_decay,
        "wd_incr_steps": in_samples(total),
        "wd_incr_style": args.weight_decay_incr_style,
    }
    differing = {
        name: value
        for name, value in (saved or {}).items()
        if name in schedule and not _is_close(value, schedule[name])
    }
    if differing and args.use_checkpoint_opt_param_scheduler:
        schedule |= differing
    elif differing and not args.override_opt_param_scheduler:
        changes = ", ".join(f"{name} is {old} there and {schedule[name]} here" for name, old in differing.items())
        raise InputError(
            f"The checkpoint's schedule, which counts samples, disagrees with the flags: {changes}. "
            "Choose with --override-opt_param-scheduler or --use-checkpoint-opt_param-scheduler."
        )
    if schedule["lr_warmup_steps"] >= schedule["lr_decay_steps"]:
        raise InputError(
            f"The warm-up (--lr-warmup-{unit}) must be shorter than the decay (--lr-decay-{unit}, or --train-{unit})."
        )
    annealing = in_samples(decay) - in_samples(decay - length("lr_wsd_decay"))  # It is the decay's last part.
    return cast(SchedulerState, schedule | {"wsd_decay_steps": annealing})


def _is_close(one: Any, other: Any) -> bool:
    return one == other or (isinstance(one, float) and math.isclose(one, other))


def scheduler_of(config: Config) -> SchedulerState:
    """Returns an mxla run's schedule as Megatron's OptimizerParamScheduler would have saved it."""
    optimizer = config.optimizer
    batch = config.train.batch_size
    total = schedules.run_samples(config.train)
    final_weight_decay = optimizer.final_weight_decay
    varies_weight_decay = final_weight_decay is not None
    megatron_styles = {schedule: style for style, schedule in _DECAY_STYLES.items()}
    scheduler: SchedulerState = {
        "max_lr": optimizer.lr,
        "min_lr": optimizer.floor,  # `optimizer.min_lr`, with its default filled in.
        "lr_warmup_steps": optimizer.warmup_steps * batch,
        "lr_decay_steps": (optimizer.decay_steps or 0) * batch or total,
        "lr_decay_style": translate_value(optimizer.schedule, megatron_styles),
        "start_wd": optimizer.weight_decay,
        "end_wd": optimizer.weight_decay if final_weight_decay is None else final_weight_decay,
        "wd_incr_style": optimizer.weight_decay_shape if varies_weight_decay else "constant",
    }
    if varies_weight_decay:
        scheduler["wd_incr_steps"] = (optimizer.weight_decay_steps or 0) * batch or total
    return scheduler


def in_steps(samples: float, batch: int) -> float:
    """Converts samples to steps: an integer if they fill whole batches, and otherwise a fraction."""
    return samples / batch if samples % batch else int(samples // batch)


def _optimizer_settings(args: Arguments, scheduler: SchedulerState, batch: int) -> Settings:
    """Returns all `optimizer` settings, from the flags and the schedule that `_scheduler_from_flags` returned."""

    # Every setting is given, so that a run inherits none from the checkpoint that it starts from.
    settings = flatten({"optimizer": OptimizerConfig().model_dump()}) | muon_settings(args)
    settings |= copy_settings(args, "optimizer", "beta1 beta2 epsilon") | within(
        "optimizer",
        lr=scheduler["max_lr"],
        min_lr=scheduler["min_lr"],
        warmup_steps=in_steps(scheduler["lr_warmup_steps"], batch),
        decay_steps=in_steps(scheduler["lr_decay_steps"], batch),
        schedule=translate_value(scheduler["lr_decay_style"], _DECAY_STYLES),
        clip_norm=args.clip_grad or None,
        weight_decay=scheduler["start_wd"],
    )
    if args.decoupled_lr is not None:
        settings |= copy_settings(args, "optimizer", "embedding_lr embedding_min_lr")
    if scheduler["lr_warmup_steps"]:
        settings |= copy_settings(args, "optimizer", "initial_lr")
    if scheduler["lr_decay_style"] == "WSD":
        settings |= copy_settings(args, "optimizer", "wsd_shape") | {
            "optimizer.wsd_steps": in_steps(scheduler["wsd_decay_steps"], batch)
        }
    shape = scheduler["wd_incr_style"]
    if shape != "constant":
        ending = {
            "final_weight_decay": scheduler["end_wd"],
            "weight_decay_steps": in_steps(scheduler["wd_incr_steps"], batch),
        }
        settings |= within("optimizer", weight_decay_shape=shape, **ending)
    return settings


def _parallel_settings(args: Arguments, data_parallel: int) -> Settings:
    """Returns the `parallel` settings. Either of Megatron's FSDPs shards over all data-parallel ranks."""
    settings = copy_settings(args, "parallel", "tensor pipeline context")
    uses_megatron_fsdp = args.use_custom_fsdp or args.use_megatron_fsdp
    if args.use_torch_fsdp2 or (uses_megatron_fsdp and args.data_parallel_sharding_strategy == "optim_grads_params"):
        settings["parallel.fsdp"] = data_parallel
    if args.tensor_model_parallel_size > 1:
        settings["parallel.sequence"] = args.sequence_parallel
        if args.tp_comm_overlap and args.sequence_parallel:  # Without the flag, the layout decides.
            settings["parallel.tensor_overlap"] = 2
    if args.context_parallel_size > 1:
        exchanges = {"a2a": "all_to_all", "allgather": "all_gather", "all_gather": "all_gather"}
        # Any other type, such as p2p, gives None: mxla's default, which is a ring, or all-gather in a pipeline.
        # Megatron takes a type for each layer. The first one holds for all layers here.
        settings["parallel.context_exchange"] = exchanges.get(args.cp_comm_type[0])
    if args.num_experts:
        # The flexible dispatcher is DeepEP's. Any other type gives None, with which the layout decides.
        dispatchers = {"allgather": "all_gather", "flex": "once_per_node"}
        settings |= copy_settings(args, "parallel", "expert")
        settings["parallel.expert_tensor"] = args.expert_tensor_parallel_size or args.tensor_model_parallel_size
        if args.expert_model_parallel_size > 1:
            settings["parallel.dispatcher"] = dispatchers.get(args.moe_token_dispatcher_type)
    elif args.expert_model_parallel_size > 1:
        require(args, "num_experts", because="--expert-model-parallel-size")
    if args.pipeline_model_parallel_size > 1:
        settings |= _pipeline_settings(args)
    return settings


def _pipeline_settings(args: Arguments) -> Settings:
    """Returns the settings that split the layers over pipeline stages and virtual stages."""
    at_most_one(args, "num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank")
    settings = copy_settings(args, "parallel", "first_stage_layers last_stage_layers")
    # How many of the embedding and the loss count as a layer in the split.
    ends = sum([args.account_for_embedding_in_pipeline_split, args.account_for_loss_in_pipeline_split])
    # Stages follow Megatron's even split unless their sizes are given or the model is a T5. mxla can count both ends as
    # layers or neither, so with just one it balances the stages by FLOPs, which is also its default.
    if not settings and not args.decoder_seq_length:
        divides_evenly = (args.num_layers + ends) % args.pipeline_model_parallel_size == 0
        if divides_evenly:
            settings["parallel.pipeline_split"] = {0: "even", 1: "flops", 2: "even_with_ends"}[ends]
    if size := args.num_layers_per_virtual_pipeline_stage:
        chunks, rest = divmod(args.num_layers + ends, size * args.pipeline_model_parallel_size)
        if rest:
            raise InputError(
                f"--num-layers {args.num_layers} does not divide by --num-layers-per-virtual-pipeline-stage {size} "
                f"times --pipeline-model-parallel-size {args.pipeline_model_parallel_size}."
            )
        settings["parallel.pipeline_chunks"] = chunks  # Virtual stages per pipeline rank.
    return settings | copy_settings(args, "parallel", "pipeline_chunks")


def _precision_settings(args: Arguments) -> Settings:
    """Returns the settings for dtypes, loss scaling, FP8, activation recomputation and offloading."""
    at_most_one(args, "fp16", "bf16")
    settings = copy_settings(args, "offload", "optimizer") | {
        "precision.compute": _compute_dtype(args),
        # As in Megatron, --grad-reduce-in-bf16 needs --bf16, and overrules --accumulate-allreduce-grads-in-fp32.
        "precision.reduce": "bfloat16" if args.grad_reduce_in_bf16 and args.bf16 else "float32",
        "precision.moments": "bfloat16" if args.exp_avg_dtype == "bf16" else "float32",
        "train.recompute": _recompute(args),
        "offload.activations": ["inputs"] if args.cpu_offloading_num_layers else [],
    }
    if args.fp16 and args.loss_scale:
        settings |= within("precision.loss_scale", initial=args.loss_scale, dynamic=False)
    elif args.fp16:
        settings |= copy_settings(args, "precision.loss_scale", "initial min window hysteresis")
    if args.fp8:
        settings |= _fp8_settings(args)
    return settings


def _compute_dtype(args: Arguments) -> str:
    if args.fp8:
        return "fp8"
    if args.bf16:
        return "bfloat16"
    return "float16" if args.fp16 else "float32"


def _recompute(args: Arguments) -> str:
    """Returns `train.recompute` for Megatron's flags of activation recomputation."""
    if args.recompute_granularity == "full":
        return "full"
    # By default Megatron's selective form recomputes only attention's scores, which no kernel here ever stores.
    modules = set(as_list(args.recompute_modules)) - {"core_attn"} if args.recompute_granularity else None
    return "selective" if modules or args.moe_layer_recompute else "none"


def _fp8_settings(args: Arguments) -> Settings:
    """Returns the `precision.fp8` settings that apply to the chosen recipe."""
    recipe = translate_value(args.fp8_recipe, {"tensorwise": "current"})
    backward = translate_value(args.fp8, {"hybrid": "e5m2"})
    settings = within("precision.fp8", recipe=recipe, backward=backward)
    if recipe != "blockwise":
        settings |= copy_settings(args, "precision.fp8", "gather")
    if args.first_last_layers_bf16:
        settings |= copy_settings(args, "precision.fp8", "first_layers last_layers")
    if recipe == "delayed":
        settings |= copy_settings(args, "precision.fp8", "margin history")
        if args.fp8_amax_compute_algo == "most_recent":
            settings["precision.fp8.history"] = 1
    return settings


def _interval_settings(args: Arguments) -> Settings:
    """Returns the settings for when to save, evaluate, log, profile and stop."""
    # Megatron keeps every checkpoint, unless --save-retain-interval says otherwise.
    keep_every = args.save_retain_interval or args.save_interval
    every = args.non_persistent_save_interval or args.save_interval or 0
    # `keep_every` marks checkpoints that are never removed, and `keep` counts the recent ones that stay. The 3 repeats
    # the default of `checkpoint.keep` in `config/run.py`.
    settings = within("checkpoint", every=every, keep_every=keep_every or None, keep=1 if keep_every else 3)
    settings |= copy_settings(args, "eval", "every batches") if args.eval_iters else {"eval.every": 0}
    settings |= copy_settings(args, "log", "every attention_logits")
    settings |= copy_settings(args, "train", "time_limit_minutes stop_every")
    profile_steps = [f"{args.profile_step_start + 1}-{args.profile_step_end}"] if args.profile else []
    wandb = args.wandb_project or None
    return settings | within("log", tensorboard=bool(args.tensorboard_dir), wandb=wandb, profile_steps=profile_steps)
