"""What the log says before the first step."""

import dataclasses
import logging
from typing import Any

from mxla.config import schedules
from mxla.data.sampling.show import LEGEND, marked_documents
from mxla.runtime.pipeline.schedule import schedule
from mxla.runtime.pipeline.stages import PipelinedModel
from mxla.sharding.layout import CONTEXT, EXPERTS, FSDP, PIPELINE, TENSOR
from mxla.training.trainer import Trainer

_SHOWN = 1200  # Characters of the example.
_log = logging.getLogger(__name__)


def describe(trainer: Trainer) -> None:
    train, program = trainer.config.train, trainer._program
    layout, network = program.layout, program.network
    _log.info("model: %s parameters, computed in %s", f"{network.parameters:,}", network.dtype.name)
    if trainer.config.precision.compute == "fp8":
        fp8, layers = trainer.config.precision.fp8, trainer.config.model.layers
        _log.info(
            "FP8: %s scaling in layers %d to %d%s",
            *(fp8.recipe, fp8.first_layers, layers - fp8.last_layers - 1),
            "" if program.target.gpu else ", emulated: a CPU rounds as a GPU does, and gains no speed",
        )
    if trainer.config.model.hybrid:
        _log.info("blocks: %s", trainer.config.model.architecture_fields()["pattern"])
    if lora := trainer.config.lora:
        trained = sum(slot.parameters for slot in network.trained(network.slots).values())
        _log.info(
            "LoRA of rank %d on %s: %s parameters are trained", lora.rank, ", ".join(lora.targets), f"{trained:,}"
        )
    _log.info("devices: %s", _devices(trainer))
    if layout.cp_comm_type and "*" in trainer.config.model.blocks:
        _log.info("context: attention by %s", layout.cp_comm_type)
    if isinstance(network, PipelinedModel):
        parallel, count = trainer.config.parallel, program.microbatches
        _log.info(
            "pipeline: stages of %s layers; %d microbatches by %s, with a bubble of %.0f%% of the step",
            *(network.split, count, parallel.pipeline_schedule, 100 * _bubble(trainer)),
        )
    if layout.routed:
        how = f", by {layout.dispatcher}" * (layout.size(EXPERTS) > 1)
        _log.info("experts: expert %d, expert_tensor %d%s", layout.expert, layout.expert_tensor, how)
    if trainer._data:
        trainer._data.report()
    _log.info(
        "run: %d steps of %d x %d tokens in microbatches of %d",
        train.steps,
        train.batch_size,
        train.seq_len,
        program.micro,
    )
    if program.own_optimizer:
        rates = trainer.config.optimizer
        text = "optimizer: %s at a peak rate of %g, %s after %g steps of warm-up, with a weight decay of %g"
        _log.info(text, rates.name, rates.lr, rates.schedule, rates.warmup_steps, rates.weight_decay)
    _log.info("FLOPs are counted as in Megatron: causal attention halved, recomputation left out")
    _log.info("tokenizer: %s", trainer.config.data.tokenizer)
    for doubt in _doubts(trainer):
        _log.warning("%s", doubt)
    if not trainer.steps_done:
        _show_start(trainer)


def _devices(trainer: Trainer) -> str:
    layout, group, sites = trainer._program.layout, trainer._group, trainer.config.parallel.sites
    sizes = {"data": layout.site * layout.data} | {axis: layout.size(axis) for axis in (FSDP, TENSOR)}
    sizes |= {axis: layout.size(axis) for axis in (CONTEXT, PIPELINE) if layout.size(axis) > 1}
    where = f" in {group.size} processes" * (group.size > 1) + f" at {sites} sites" * (sites > 1)
    axes = ", ".join(f"{axis} {size}" for axis, size in sizes.items())
    return f"{layout.size()} x {trainer._program.target.kind} ({axes}){where}"


def _bubble(trainer: Trainer) -> float:
    program, parallel = trainer._program, trainer.config.parallel
    count = program.microbatches
    plan = parallel.pipeline > 1 and schedule(
        parallel.pipeline, parallel.pipeline_chunks, count, parallel.pipeline_schedule
    )
    return plan.bubble if plan else 0.0


def speed_facts(trainer: Trainer) -> dict[str, Any]:
    """What the report needs to explain this start's speed."""
    program = trainer._program
    return {
        "devices": _devices(trainer),
        "gpu": program.target.gpu,
        "microbatch_tokens": program.micro * trainer.config.train.seq_len // program.layout.cp_size,
        "bubble": _bubble(trainer),
        "kernels": {
            name: dataclasses.asdict(verdict) | {"slow": verdict.is_slow(program.target)}
            for name, verdict in trainer._compiler.verdicts.items()
        },
    }


def _show_start(trainer: Trainer) -> None:
    """A wrong template, mask or tokenizer shows here, before it has cost anything."""
    config, data, tokenizer = trainer.config, trainer._data, trainer._tokenizer
    if not (data and tokenizer and (config.checkpoint.start_from or data.supervised or config.model.masked)):
        return
    batch = data.batch(range(schedules.batch_size(config.train, 0)))
    text = marked_documents(batch, 0, tokenizer)[0]
    if len(text) > _SHOWN:
        text = f"{text[: _SHOWN // 2]} [...] {text[-_SHOWN // 2 :]}"
    _log.info("the first example. %s\n%s", LEGEND, text)
    if config.checkpoint.start_from and batch["loss_mask"].any():
        held_out = f", {trainer.evaluate():.4f} on the validation data" if config.eval.every and data.validates else ""
        _log.info("starting loss: %.4f on the first batch%s", trainer.evaluate([batch]), held_out)


def _doubts(trainer: Trainer) -> list[str]:
    """Settings that are valid, but without effect or probably not what was meant."""
    config, program = trainer.config, trainer._program
    rates, steps, vocabulary = config.optimizer, config.train.steps, config.model.vocabulary
    ids = trainer._tokenizer.size if trainer._tokenizer and config.data.paths != ("mock",) else vocabulary
    changed, moe = config.parallel.model_dump(exclude_defaults=True).keys(), config.model.moe
    buckets = {"gather_bucket_mib", "reduce_bucket_mib"} & changed
    idle = [f"model.{name}" for name in config.model.model_dump(exclude_defaults=True) if name in config.model.idle]
    hosts = set(trainer._group.hosts)
    doubts = {
        f"no block of the pattern uses {', '.join(idle)}": idle,
        "model.mamba.chunk has no effect on the pallas scan, whose chunk is 128": (
            config.kernels.mamba == "pallas" and config.model.mamba.chunk != 128
        ),
        f"the tokenizer uses only {ids} of the model's {vocabulary} ids: is --tokenizer missing?": 2 * ids < vocabulary,
        f"the run ends before its warm-up of {rates.warmup_steps} steps does": rates.warmup_steps > steps,
        "optimizer.wsd_steps reaches into the warm-up, so the rate drops as that ends": (
            rates.wsd_steps is not None and rates.wsd_steps > (rates.decay_steps or steps) - rates.warmup_steps
        ),
        "optimizer.min_lr and decay_steps have no effect on a constant schedule": (
            rates.schedule == "constant" and (rates.min_lr, rates.decay_steps) != (None, None)
        ),
        "parallel.dispatcher and expert_buffer have no effect while each device has all experts": (
            program.layout.size(EXPERTS) == 1 and {"dispatcher", "expert_buffer"} & changed
        ),
        "parallel.expert_buffer has no effect without parallel.expert": (
            program.layout.expert == 1 < program.layout.expert_tensor and "expert_buffer" in changed
        ),
        "with top_k=1 a normalised weight is always 1, so the main loss does not train the router": (
            moe and moe.top_k == 1 and moe.normalizes
        ),
        "model.moe.pattern is longer than the model": moe and len(moe.pattern) > config.model.layers,
        "model.moe.group_score has no effect while top_groups is all groups": (
            moe and moe.group_score and moe.top_groups == moe.groups
        ),
        "log.profile_steps names no step that is left": config.log.profile_steps
        and not any(
            trainer.steps_done < int(x.split("-")[-1]) and int(x.split("-")[0]) <= steps
            for x in config.log.profile_steps
        ),
        "nothing balances the experts: set model.moe.balance_loss, sequence_balance_loss or bias": (
            moe
            and not (
                moe.balance_loss or moe.sequence_balance_loss or moe.bias or moe.score == "sinkhorn" or config.lora
            )
        ),
        "lora.unfrozen names a role that no weight of this model has": config.lora
        and set(config.lora.unfrozen) - {slot.role for slot in program.network.slots.values()},
        "precision.reduce has no effect while no gradient travels": config.precision.reduce == "bfloat16"
        and program.layout.size() == program.layout.tensor,
        "tensor parallelism crosses hosts, where it is slow: keep parallel.tensor within a node": (
            len(hosts) > 1 and program.layout.size() // len(hosts) % program.layout.tensor
        ),
        "train.frozen holds weights that are random: give --from, or checkpoint.vision_from": (
            set(config.train.frozen) - ({"encoder"} if config.checkpoint.vision_from else set())
            and not config.checkpoint.start_from
        ),
        "train.seq_len is too short for T5's masked spans, so the last ones stay unmasked": (
            config.model.encoder
            and trainer._data
            and not trainer._data.supervised
            and config.train.seq_len < 1.25 * config.data.masking.probability * config.model.encoder.seq_len
        ),
        "parallel.sequence has no effect without parallel.tensor": "sequence" in changed and program.layout.tensor == 1,
        "train.scan_layers has no effect in a pipeline": config.train.scan_layers is False
        and program.layout.pipeline > 1,
        "bucket sizes have no effect but on several GPUs": buckets
        and not (program.target.gpu and program.layout.size() > 1),
    }
    return [doubt for doubt, holds in doubts.items() if holds]
