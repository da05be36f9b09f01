"""Builds the parts of a trainer: joins the job, resolves the settings, opens the data and makes the first state.

The cheap checks come first, so that a mistake is refused before the data is indexed or a weight is read.

`set_up` covers what Megatron's `initialize_megatron`, `setup_model_and_optimizer` and dataset building do. A *job* is
the processes that train together now, and a *run* is a training run with its folder, which several jobs may continue.
The *origin* is the saved model that the weights come from. `timer.end(name)` closes a phase of the start-up's timing.

A `SavedModel` is a model on disk in any format. Only one in mxla's own format is also a `Checkpoint`.
"""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from mxla.checkpoint.base import BaseRecord
from mxla.checkpoint.run_folder import check_run_folder, check_shared
from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.source import ExportMetadata, SavedModel
from mxla.checkpoint.store import Store
from mxla.cluster.distributed import Job, init_distributed, open_devices
from mxla.cluster.timers import StartupTimer
from mxla.config import Config, stages
from mxla.config.root import flatten
from mxla.config.training import TrainConfig
from mxla.data.sampling.datasets import DataRecord, Datasets
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.formats.opening import open_model, open_vit, start_from
from mxla.inference.tasks import Tasks
from mxla.monitoring.event_log import EventLog
from mxla.training import resume
from mxla.training.batch_sources import BatchSource, FileBatches, IteratorBatches
from mxla.training.compiler import Compiler
from mxla.training.evaluation import Validator
from mxla.training.extending import require_no_jump
from mxla.training.fine_tuning import check_start, export_metadata
from mxla.training.frozen_base import base_of_run, opened_for_resume
from mxla.training.objectives.custom import LossFunction
from mxla.training.origin import continue_origins_data
from mxla.training.resolving import resolve
from mxla.training.resume import Counters
from mxla.training.rollouts.batches import RolloutBatches
from mxla.training.rollouts.rewards import Rewards
from mxla.training.stages import (
    StageBuilder,
    describe_stage,
    refuse_hidden_changes,
    resumed_counters,
    with_length_in_tokens,
)
from mxla.training.state import TrainState
from mxla.training.teacher import Teacher, open_teacher
from mxla.training.train_step import TrainStep

_log = logging.getLogger(__name__)


class Start(NamedTuple):
    """The point from which a trainer takes its first step."""

    state: TrainState
    counters: Counters  # The steps, samples and tokens consumed so far.
    has_scales: bool = False  # Whether the FP8 histories and the loss scale were restored from a checkpoint.
    unused_tensors: Mapping[str, np.ndarray] = {}  # On rank 0: the origin's, which each checkpoint passes on.
    new_stage: str | None = None  # What has changed, if a stage begins here.
    base: BaseRecord | None = None  # With LoRA: the model to which checkpoints leave the frozen weights.


class Parts(NamedTuple):
    """All that a trainer is made of."""

    requested: Config  # Resolved: with the vocabulary size, `train.steps` and inherited settings filled in.
    config: Config  # That of the stage that holds now.
    length_in_tokens: int | None  # `train.tokens`, if the steps were counted from that.
    job: Job
    out: Path | None  # The run folder.
    store: Store | None  # The run's checkpoints.
    events: EventLog
    startup_timer: StartupTimer
    train_step: TrainStep
    compiler: Compiler  # Compiles `train_step`'s programs.
    tokenizer: Tokenizer | None
    tasks: Tasks | None
    datasets: Datasets | None  # None if the user gives the batches, and under GRPO.
    teacher: Teacher | None
    validator: Validator
    source: BatchSource  # Gives each step its batch.
    start: Start
    saved_tokenizer: Tokenizer | None  # The one to save in checkpoints. None if another tokenizer made the data's ids.
    export_metadata: ExportMetadata  # What an export needs besides the weights, such as the dtype and the stop tokens.


class _Stage(NamedTuple):
    """What is built for the stage in which a trainer begins."""

    builder: StageBuilder
    config: Config
    train_step: TrainStep
    datasets: Datasets | None

    def going_back_to(self, counters: Counters, tokens: int | None) -> "_Stage":
        """Returns the stage that follows an earlier checkpoint. `tokens` is the run's length, if it was given so."""
        requested = self.builder.resolved.config
        if tokens:  # The tokens that are left count from that checkpoint.
            steps = stages.steps_for_tokens(requested, tokens - counters.tokens, counters.steps, counters.samples)
            requested = requested.override({"train.steps": max(steps, 1)})
        builder = self.builder._replace(resolved=self.builder.resolved._replace(config=requested))
        config = stages.config_after(requested, counters.steps)
        train_step = self.train_step if config == self.config else builder.train_step(config)
        return _Stage(builder, config, train_step, builder.datasets(counters))


def set_up(
    config: Config,
    *,
    optimizer: optax.GradientTransformation | None = None,
    batches: Iterable[Any] | None = None,
    loss: LossFunction | None = None,
    out: str | os.PathLike[str] | None = None,
    read_only: bool = False,
) -> Parts:
    """Builds a trainer's parts, resuming the run in `out` if it has a checkpoint. Every process must call it.

    `optimizer` replaces the built-in one, `batches` the data files and `loss` the objective. With `read_only`, the
    folder is not checked for being this run's to write, and a damaged latest checkpoint is an error instead of being
    set aside.
    """
    job = init_distributed(config.cluster)
    timer = StartupTimer()
    devices = _open_devices(config, job, timer)
    group = job.group

    folder = None if out is None else Path(out).expanduser().absolute()
    if folder:
        check_run_folder(folder)  # Refuses a folder in which the run would overwrite a file of the user's.
        check_shared(folder, group)  # Refuses a folder that some rank cannot see.
    job = job.with_run_folder(folder)
    events = EventLog(folder if group.rank == 0 else None)
    store = Store(folder, config.checkpoint, group) if folder else None
    resume.require_checkpoint_if_expected(store, config)
    resumed = None
    if store:
        resumed = store.latest_record()  # The checkpoint to resume from, or None.
        store.claim(resumed, reading=read_only)

    # The saved model that the weights come from: the run's own checkpoint, or else the one that `--from` names.
    origin: SavedModel | None = resumed
    if not resumed and config.checkpoint.start_from is not None:
        origin = open_model(config.checkpoint.start_from)
    if resumed:
        if resumed.record.get("has_own_loss") and loss is None:
            raise InputError(
                f"The run in {folder} trains with a loss of your own: open it with mxla.Trainer(config, loss=...), or "
                "start a new run --from it."
            )
        config = with_length_in_tokens(config, resumed)
    length = config.train  # As the user gave it, which may be in tokens or epochs.
    resolved = resolve(config, origin, resumes=bool(resumed), reads_files=batches is None)
    requested, tokenizer, _, prompts = resolved
    _check_stages_can_run(requested, has_folder=bool(folder), reads_files=batches is None)
    takes_position = resumed or requested.checkpoint.take_over != "weights"
    counters = resume.counters(origin if takes_position else None, resumes=bool(resumed))
    config = stages.config_after(requested, counters.steps)
    if resumed:
        refuse_hidden_changes(resumed, requested)
    else:
        # Refuses LoRA on untrained weights, and warns if the architecture differs from the origin's.
        check_start(config, origin, tokenizer)
    tasks = None if read_only else _load_tasks(config, tokenizer)
    rewards = Rewards(config, job.group) if prompts else None
    builder = StageBuilder(resolved, job, devices, optimizer, loss)
    train_step = builder.train_step(config)
    saved_teacher = open_teacher(train_step, tokenizer) if config.distill.teacher else None
    if resumed and saved_teacher:
        _require_same_teacher(resumed, config, saved_teacher)
    builder.check_later_stages(counters)
    timer.end("mesh")

    datasets = builder.datasets(counters)
    timer.end("data index")
    fingerprints = {
        "the tokenizer": tokenizer.fingerprint if tokenizer else None,
        "the data": datasets.record if datasets else prompts and prompts.record,
        "the checkpoint": resumed.path.name if resumed else None,
        "the weights' fingerprint": origin.fingerprint if origin and group.size > 1 else None,
    }
    group.assert_same("the preparing of the data", fingerprints, "Give all the same files.")
    timer.end(None)  # The wait for the other ranks counts for no phase.

    with job.watchdog.deadline("the loading of the weights", config.cluster.wait_seconds):

        def with_origin(start: Start, saved: SavedModel | None, train_step: TrainStep) -> Start:
            """Adds what the run's checkpoints take from `saved`: its unused tensors, and any LoRA base."""
            if store is None or read_only:
                return start
            specs = train_step.sharded_model.param_specs
            base = base_of_run(saved, train_step.config, specs, group, resumes=bool(resumed))
            tensors = saved.unused_tensors() if saved and group.rank == 0 else {}
            return start._replace(unused_tensors={name: tensor.read() for name, tensor in tensors.items()}, base=base)

        def restore(checkpoint: Checkpoint) -> tuple[_Stage, Start]:
            checkpoint = opened_for_resume(checkpoint, config)
            own = resume.counters(checkpoint, resumes=True)
            stage = latest if own.steps == counters.steps else latest.going_back_to(own, length.tokens)
            data = stage.datasets or prompts
            start = _restore(checkpoint, stage.train_step, stage.datasets, data.record if data else None, length)
            start = start._replace(new_stage=describe_stage(checkpoint, stage.builder.resolved.config))
            return stage, with_origin(start, checkpoint, stage.train_step)

        latest = _Stage(builder, config, train_step, datasets)
        if store and resumed and read_only:
            stage, start = restore(next(store.checkpoints()))
        elif store and resumed:
            # This falls back to an older checkpoint if the latest is damaged.
            stage, start = resume.recover(store, config, group, events, restore)
        else:
            stage = latest
            start = with_origin(start_new_run(origin, train_step, datasets, tokenizer), origin, train_step)
            jax.block_until_ready(start.state)
        teacher = Teacher(saved_teacher, stage.train_step, group) if saved_teacher else None
    builder, config, train_step, datasets = stage
    timer.end("restore" if resumed else "init")
    if datasets:
        builder.check_later_data(datasets, start.counters)
    timer.end("data index")

    saved_tokenizer = None if datasets and datasets.has_foreign_tokens else tokenizer
    has_chats = bool(datasets and datasets.supervised) or bool(prompts and prompts.has_chats)
    metadata = export_metadata(config, origin, saved_tokenizer, train_step.sharded_model.dtype.name, chats=has_chats)
    if tasks:
        tasks.require_context(config.model.max_positions or metadata.context)
    source: BatchSource
    rollouts = None
    if prompts and rewards:
        source = rollouts = RolloutBatches(prompts, rewards, train_step, job, metadata.stops)
    elif batches is None:
        assert datasets is not None
        source = FileBatches(datasets, train_step)
        source.prefetch(start.counters.samples)
    else:
        source = IteratorBatches(batches, train_step, group)
    compiler = Compiler(train_step, job, timer, folder)
    return Parts(
        requested=builder.resolved.config,
        length_in_tokens=length.tokens,
        config=config,
        job=job,
        out=folder,
        store=store,
        events=events,
        startup_timer=timer,
        train_step=train_step,
        compiler=compiler,
        teacher=teacher,
        validator=Validator(compiler, job, datasets, teacher, rollouts),
        tokenizer=tokenizer,
        tasks=tasks,
        datasets=datasets,
        source=source,
        start=start,
        saved_tokenizer=saved_tokenizer,
        export_metadata=metadata,
    )


def _open_devices(config: Config, job: Job, timer: StartupTimer) -> list[Any]:
    """Checks that all processes have the same settings, and returns the devices of the whole job."""
    timer.seconds["rendezvous"] = job.group.rendezvous_seconds
    settings = flatten(config.model_dump(mode="json"))
    job.group.assert_same("the reading of the settings", settings, "Give all the same settings.")
    with job.watchdog.deadline("the opening of the devices", config.cluster.wait_seconds):
        devices = open_devices(job.group, config.parallel.sites)
    timer.end("rendezvous")
    return devices


def _check_stages_can_run(requested: Config, *, has_folder: bool, reads_files: bool) -> None:
    """Refuses stages without a run folder, and stages that choose data if the user gives the batches."""
    if requested.stages and not has_folder:
        raise InputError("A stage begins from a checkpoint, so `stages` need a run folder: pass out=.")
    if requested.train.objective == "grpo" and any("data.paths" in stage for stage in requested.stages):
        raise InputError("GRPO keeps its prompts through all `stages`: start a new run --from this one for others.")
    if not reads_files and any(name.startswith("data.") for stage in requested.stages for name in stage):
        raise InputError("A stage's `data` settings have no effect on `batches` of your own: leave them out.")


def _require_same_teacher(checkpoint: Checkpoint, config: Config, teacher: SavedModel) -> None:
    """Refuses other weights under the teacher's old name, as when its run has gone on. Another name is a choice."""
    has_same_name = checkpoint.config.distill.teacher == config.distill.teacher
    if has_same_name and checkpoint.record.get("teacher") != teacher.fingerprint:
        raise InputError(
            f"Cannot resume {checkpoint.path}: the teacher {config.distill.teacher} has changed. Set distill.teacher "
            "to the one that was meant, such as RUN/checkpoints/STEP."
        )


def _load_tasks(config: Config, tokenizer: Tokenizer | None) -> Tasks | None:
    """Loads `eval.tasks` now, so that a mistake does not wait for the first evaluation."""
    if not config.eval.tasks:
        return None
    if tokenizer is None or config.model.has_custom_blocks:
        raise InputError("eval.tasks needs a tokenizer, and a model without blocks of your own.")
    return Tasks(config.eval.tasks, config.eval.task_limit)


def _restore(
    checkpoint: Checkpoint,
    train_step: TrainStep,
    datasets: Datasets | None,
    data_record: DataRecord | None,
    length: TrainConfig,
) -> Start:
    """Reads the run's own checkpoint, and moves the datasets to its position. Refuses settings that may not change.

    `length` has the run's length as the user gave it.
    """
    resume.check_resume(checkpoint, train_step.config, data_record)
    if length.epochs and resume.data_change(checkpoint, data_record):
        raise InputError("A run whose data.paths changes has no length in epochs: give train.steps or train.tokens.")
    counters = resumed_counters(checkpoint, train_step.config, length.tokens)
    if train_step.has_builtin_optimizer:
        # A new length of the run must not move the present learning rate or weight decay.
        require_no_jump(checkpoint, train_step.config, counters)
    if datasets:
        resume.restore_data_position(datasets, checkpoint)
    _log.info("resuming from %s", checkpoint.path)
    state, has_scales = resume.restored_state(checkpoint, train_step)
    return Start(state, counters, has_scales)


def start_new_run(
    origin: SavedModel | None, train_step: TrainStep, datasets: Datasets | None, tokenizer: Tokenizer | None
) -> Start:
    """Makes a new run's state: random weights, or as much of `origin` as `checkpoint.take_over` asks for.

    That is its "weights" (Megatron's `--finetune`), also its "position" (the step and the place in the data), or also
    its "optimizer" state. `checkpoint.vision_from` names a pretrained ViT for a vision-language model.
    """
    config = train_step.config
    sharded_model = train_step.sharded_model
    vision_from = config.checkpoint.vision_from
    if origin is None and vision_from is None:
        return Start(train_step.state_manager.start(sharded_model.initialize(config.train.seed)), Counters())
    paths = [origin.path if origin else None, vision_from]
    _log.info("starting from the weights of %s", " and ".join(str(path) for path in paths if path))
    takes_position = config.checkpoint.take_over != "weights"
    counters = resume.counters(origin, resumes=False) if takes_position else Counters()
    if origin and datasets and tokenizer:
        # A data source that the origin also read continues after the last sample that it read.
        continue_origins_data(datasets, config, origin, tokenizer, first_sample=counters.samples)
    if origin is not None and takes_position:
        return Start(resume.warm_start(origin, train_step), counters)
    vit = open_vit(vision_from).weights(config.model) if vision_from else None
    # With `completes`, the parts that the origin lacks, such as a projector, are initialized from the seed.
    weights = start_from(origin, config.model, sharded_model, config.train.seed, completes=True, vit=vit)
    return Start(train_step.state_manager.start(weights), counters)
