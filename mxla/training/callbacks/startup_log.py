"""What a run logs as it starts: its model, layout and data, doubtful settings, and the time that start-up took.

It corresponds to the arguments and sizes that Megatron prints before training. A `trainer` holds the run's state and
data, and its `train_step` the model and the `layout`, which is the size of each kind of parallelism. `layout.size()` is
the number of devices, and `layout.size(AXIS)` the size along one axis. In the warnings, `changed` names the `parallel`
settings that differ from their defaults.
"""

import logging
from collections.abc import Iterator
from typing import Any

import jax

from mxla.config.equivalence import architecture_settings
from mxla.config.lora_targets import ALL_LINEAR, possible_targets
from mxla.config.training import LoraConfig
from mxla.data.sampling.show import LEGEND, shortened
from mxla.models.table import model_family, sample_builder
from mxla.runtime.pipeline.schedule import schedule
from mxla.runtime.pipeline.stages import PipelinedModel
from mxla.sharding.layout import CONTEXT, EXPERTS, FSDP, PIPELINE, TENSOR
from mxla.training.callbacks import Callback, Step
from mxla.training.optional_paths import PATHS
from mxla.training.train_step import TrainStep
from mxla.training.trainer import Trainer

_EXAMPLE_CHARACTERS = 1200  # A longer first example is shown without its middle.
_log = logging.getLogger(__name__)


class StartupTimes(Callback):
    """Waits for the first step, and then logs how long each phase of the start-up took."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def after_step(self, step: Step) -> bool:
        """Logs the start-up times after this process's first step. Returns False, so the loop does not pause."""
        if step.is_first:
            trainer = self._trainer
            with trainer.job.timers("device"):
                jax.block_until_ready(step.result)
            trainer.startup_timer.end("first step")
            text, phases = trainer.startup_timer.report(trainer.job.group)
            trainer.events.log("start-up", step.number, f"start-up: {text}", phases=phases)
        return False


def describe(trainer: Trainer) -> None:
    """Logs what is about to be trained, and how. Every process must call it, since it may evaluate the model."""
    config = trainer.config
    train = config.train
    _describe_model(trainer.train_step)
    _log.info("devices: %s", _devices(trainer))
    _describe_parallelism(trainer.train_step)
    if trainer.datasets:
        trainer.datasets.report()
    _log.info(
        "run: %d steps of %d x %d tokens in microbatches of %d",
        train.steps,
        train.batch_size,
        train.seq_len,
        trainer.train_step.micro_batch_size,
    )
    if trainer.train_step.has_builtin_optimizer:
        optimizer = config.optimizer
        text = "optimizer: %s at a peak rate of %g, %s after %g steps of warm-up, with a weight decay of %g"
        _log.info(
            text, optimizer.name, optimizer.lr, optimizer.schedule, optimizer.warmup_steps, optimizer.weight_decay
        )
    _log.info("FLOPs are counted as in Megatron: causal attention halved, recomputation left out")
    _log.info("tokenizer: %s", config.data.tokenizer)
    for warning in config_warnings(trainer):
        _log.warning("%s", warning)
    if not trainer.steps_done:
        _show_first_example(trainer)


def _describe_model(train_step: TrainStep) -> None:
    """Logs the parameter count and the precision and, where they apply, the FP8 layers, hybrid pattern and LoRA."""
    config = train_step.config
    sharded_model = train_step.sharded_model
    _log.info("model: %s parameters, computed in %s", f"{sharded_model.parameters:,}", sharded_model.dtype.name)
    if config.precision.compute == "fp8":
        fp8 = config.precision.fp8
        last_layer = config.model.layers - fp8.last_layers - 1
        remark = "" if train_step.target.gpu else ", emulated: a CPU rounds as a GPU does, and gains no speed"
        _log.info("FP8: %s scaling in layers %d to %d%s", fp8.recipe, fp8.first_layers, last_layer, remark)
    if config.model.hybrid:
        _log.info("blocks: %s", architecture_settings(config.model)["pattern"])
    if lora := config.lora:
        trained = sum(spec.parameters for spec in sharded_model.trained(sharded_model.param_specs).values())
        _log.info(
            "LoRA of rank %d on %s: %s parameters are trained", lora.rank, ", ".join(lora.targets), f"{trained:,}"
        )


def _describe_parallelism(train_step: TrainStep) -> None:
    """Logs how context, pipeline and expert parallelism are carried out, where they are in use."""
    config = train_step.config
    layout = train_step.layout
    if layout.cp_comm_type and config.model.has_block("attention"):
        _log.info("context: attention by %s", layout.cp_comm_type)
    if isinstance(train_step.sharded_model, PipelinedModel):
        _log.info(
            "pipeline: stages of %s layers; %d microbatches by %s, with a bubble of %.0f%% of the step",
            train_step.sharded_model.split,
            train_step.microbatches,
            config.parallel.pipeline_schedule,
            100 * _bubble(train_step),
        )
    if layout.has_experts:
        dispatch = f", by {layout.dispatcher}" if layout.size(EXPERTS) > 1 else ""
        _log.info("experts: expert %d, expert_tensor %d%s", layout.expert, layout.expert_tensor, dispatch)
    used = {path.setting: value for path in PATHS if (value := path.value_in(train_step.config, layout))}
    overlaps = [f"{name}={str(value).lower()}" for name, value in used.items() if not isinstance(value, str)]
    if overlaps:
        _log.info("overlap: %s", ", ".join(overlaps))


def _devices(trainer: Trainer) -> str:
    """Describes the devices and their mesh, such as `8 x cpu (data 2, fsdp 2, tensor 2) in 2 processes`."""
    layout = trainer.train_step.layout
    # A site is a data centre. `layout.data` is the data-parallel size within one.
    sizes = {"data": layout.site * layout.data, FSDP: layout.size(FSDP), TENSOR: layout.size(TENSOR)}
    sizes |= {axis: layout.size(axis) for axis in (CONTEXT, PIPELINE) if layout.size(axis) > 1}
    axes = ", ".join(f"{axis} {size}" for axis, size in sizes.items())
    text = f"{layout.size()} x {trainer.train_step.target.kind} ({axes})"
    if trainer.job.group.size > 1:
        text += f" in {trainer.job.group.size} processes"
    if trainer.config.parallel.sites > 1:
        text += f" at {trainer.config.parallel.sites} sites"
    return text


def _bubble(train_step: TrainStep) -> float:
    """Returns the share of a step for which the pipeline's schedule leaves a stage idle."""
    parallel = train_step.config.parallel
    if parallel.pipeline == 1:
        return 0.0
    table = schedule(parallel.pipeline, parallel.pipeline_chunks, train_step.microbatches, parallel.pipeline_schedule)
    return table.bubble


def speed_facts(trainer: Trainer) -> dict[str, Any]:
    """Returns the fields of the `start` event, from which `mxla report` explains the run's speed.

    `Event` in `monitoring/event_log.py` declares these keys, and `monitoring/advice.py` reads them. If the kernels have
    not been chosen yet, this call chooses them, so every process must make it.
    """
    train_step = trainer.train_step
    return {
        "devices": _devices(trainer),
        "gpu": train_step.target.gpu,
        "microbatch_tokens": train_step.micro_batch_size * trainer.config.train.seq_len // train_step.layout.cp_size,
        "bubble": _bubble(train_step),
        "kernels": {
            name: choice.to_json() | {"slow": choice.is_slow(name, train_step.target)}
            for name, choice in trainer.compiler.kernel_choices.items()
        },
    }


def _show_first_example(trainer: Trainer) -> None:
    """Logs the first example of a fine-tune or a masked model and, for trained weights, the starting loss.

    A wrong chat template, loss mask or tokenizer shows here, before it has cost anything.
    """
    config = trainer.config
    datasets = trainer.datasets
    if trainer.validator.rollouts and trainer.tokenizer:
        ids = trainer.validator.rollouts.prompts.training[0].ids[-_EXAMPLE_CHARACTERS // 4 :]
        _log.info("the first prompt:\n%s", trainer.tokenizer.decode(ids.tolist(), special=True))
        if config.eval.every and trainer.validator.has_data:
            _log.info("starting reward: %.4f on the held-out prompts", trainer.evaluate())
    if not (datasets and trainer.tokenizer):
        return
    # `start_from` is `--from`, supervised data has its own loss masks, and BERT and T5 mask their text.
    if not (config.checkpoint.start_from or datasets.supervised or sample_builder(config).masks_text):
        return
    batch = datasets.batch([trainer.counters.samples])
    examples = datasets.row_as_text(batch, row=0)  # A packed row holds several.
    _log.info("the first example. %s\n%s", LEGEND, shortened(examples[0], _EXAMPLE_CHARACTERS))
    if config.checkpoint.start_from and batch["loss_mask"].any():
        validation = ""
        if config.eval.every and datasets.has_validation:
            validation = f", {trainer.evaluate():.4f} on the validation data"
        _log.info("starting loss: %.4f on the first batch%s", trainer.evaluate([batch]), validation)


def config_warnings(trainer: Trainer) -> Iterator[str]:
    """Yields a warning for each setting that is valid, but has no effect or is probably not what was meant."""
    yield from _model_warnings(trainer)
    yield from _schedule_warnings(trainer)
    yield from _moe_warnings(trainer.train_step)
    yield from _frozen_weight_warnings(trainer.train_step)
    yield from _layout_warnings(trainer)


def _model_warnings(trainer: Trainer) -> Iterator[str]:
    """Yields warnings about the model's settings and its tokenizer, and those that its kind (such as T5) adds."""
    config = trainer.config
    model = config.model
    if unused := [f"model.{name}" for name in model.model_dump(exclude_defaults=True) if name in model.unused_fields]:
        yield f"no block of the pattern uses {', '.join(unused)}"
    if config.kernels.mamba == "pallas" and model.mamba.chunk != 128:  # `CHUNK` in kernels/mamba/fused.py.
        yield "model.mamba.chunk has no effect on the pallas scan, whose chunk is 128"
    if trainer.tokenizer and config.data.paths != ("mock",) and 2 * trainer.tokenizer.size < model.vocabulary:
        ids = trainer.tokenizer.size
        yield f"the tokenizer uses only {ids} of the model's {model.vocabulary} ids: is --tokenizer missing?"
    reads_plain_text = trainer.datasets is not None and not trainer.datasets.supervised
    yield from model_family(model).config_warnings(config, reads_plain_text=reads_plain_text)


def _schedule_warnings(trainer: Trainer) -> Iterator[str]:
    optimizer = trainer.config.optimizer
    steps = trainer.config.train.steps
    if optimizer.warmup_steps > steps:
        yield f"the run ends before its warm-up of {optimizer.warmup_steps} steps does"
    steps_after_warmup = (optimizer.decay_steps or steps) - optimizer.warmup_steps
    if optimizer.wsd_steps is not None and optimizer.wsd_steps > steps_after_warmup:
        yield "optimizer.wsd_steps reaches into the warm-up, so the rate drops as that ends"
    if optimizer.schedule == "constant" and (optimizer.min_lr is not None or optimizer.decay_steps is not None):
        yield "optimizer.min_lr and decay_steps have no effect on a constant schedule"
    profiled = [text.split("-") for text in trainer.config.log.profile_steps]  # Each is "FIRST-LAST" or one step.
    if profiled and not any(trainer.steps_done < int(ends[-1]) and int(ends[0]) <= steps for ends in profiled):
        yield "log.profile_steps names no step that is left"


def _moe_warnings(train_step: TrainStep) -> Iterator[str]:
    config = train_step.config
    layout = train_step.layout
    changed = config.parallel.model_dump(exclude_defaults=True).keys()
    if layout.size(EXPERTS) == 1 and {"dispatcher", "expert_buffer"} & changed:
        yield "parallel.dispatcher and expert_buffer have no effect while each device has all experts"
    if layout.expert == 1 and layout.expert_tensor > 1 and "expert_buffer" in changed:
        yield "parallel.expert_buffer has no effect without parallel.expert"
    moe = config.model.moe
    if not moe:
        return
    if moe.top_k == 1 and moe.normalizes:
        yield "with top_k=1 a normalised weight is always 1, so the main loss does not train the router"
    if len(moe.pattern) > config.model.layers:
        yield "model.moe.pattern is longer than the model"
    if moe.group_score and moe.top_groups == moe.groups:
        yield "model.moe.group_score has no effect while top_groups is all groups"
    if not (moe.balance_loss or moe.sequence_balance_loss or moe.bias or moe.score == "sinkhorn" or config.lora):
        yield "nothing balances the experts: set model.moe.balance_loss, sequence_balance_loss or bias"


def _frozen_weight_warnings(train_step: TrainStep) -> Iterator[str]:
    """Yields warnings about what is frozen. A weight's role is its kind, such as "embedding" or "norm"."""
    config = train_step.config
    roles = {spec.role for spec in train_step.sharded_model.param_specs.values()}
    if config.lora and set(config.lora.unfrozen) - roles:
        yield "lora.unfrozen names a role that no weight of this model has"
    if config.lora and config.lora.targets != LoraConfig.model_fields["targets"].default:
        known = {ALL_LINEAR}
        for spec in train_step.sharded_model.param_specs.values():
            for target in possible_targets(max(spec.names), spec.shape, config.model):  # A name of padding is "".
                known.update(target.names)
        if unknown := [name for name in config.lora.targets if name not in known]:
            yield f"this model has no {', '.join(unknown)}, which lora.targets names"
    # `vision_from` loads a pretrained ViT, which `train.frozen` calls "encoder".
    pretrained = {"encoder"} if config.checkpoint.vision_from else set()
    if set(config.train.frozen) - pretrained and not config.checkpoint.start_from:
        yield "train.frozen holds weights that are random: give --from, or checkpoint.vision_from"


def _layout_warnings(trainer: Trainer) -> Iterator[str]:
    config = trainer.config
    layout = trainer.train_step.layout
    changed = config.parallel.model_dump(exclude_defaults=True).keys()
    hosts = len(set(trainer.job.group.hosts))
    if config.precision.reduce == "bfloat16" and layout.size() == layout.tensor:
        yield "precision.reduce has no effect while no gradient travels"
    if hosts > 1 and (layout.size() // hosts) % layout.tensor:
        yield "tensor parallelism crosses hosts, where it is slow: keep parallel.tensor within a node"
    if "sequence" in changed and layout.tensor == 1:
        yield "parallel.sequence has no effect without parallel.tensor"
    if config.train.scan_layers is False and layout.pipeline > 1:
        yield "train.scan_layers has no effect in a pipeline"
    on_several_gpus = trainer.train_step.target.gpu and layout.size() > 1
    if {"gather_bucket_mib", "reduce_bucket_mib"} & changed and not on_several_gpus:
        yield "bucket sizes have no effect but on several GPUs"
