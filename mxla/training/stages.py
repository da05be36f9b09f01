"""Prepares a stage of a run, carries the schedules over its edge, and checks the later stages before the first step.

A stage begins as a resume does, from the checkpoint of the step before it. So a run that passes an edge and one that
was killed there go on alike. `config/stages.py` explains the *requested* config and a *stage's* config.
"""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import optax

from mxla.checkpoint.saved import Checkpoint
from mxla.cluster.devices import memory_limit
from mxla.cluster.distributed import Job
from mxla.cluster.timers import StartupTimer
from mxla.config import Config, schedules, stages
from mxla.config.on_resume import OnResume
from mxla.config.root import resume_rule
from mxla.config.stage_entries import is_stage_setting
from mxla.data.sampling.datasets import Datasets, DataSplits
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.models.table import sample_builder
from mxla.training import resume
from mxla.training.compiler import Compiler
from mxla.training.kernels import untried_kernels
from mxla.training.memory_check import check_state_fits
from mxla.training.objectives.custom import LossFunction
from mxla.training.optional_paths import without_failed_paths
from mxla.training.resolving import Resolved
from mxla.training.resume import Counters
from mxla.training.train_step import TrainStep

_log = logging.getLogger(__name__)


class StageBuilder(NamedTuple):
    """Builds the train step and the datasets of any stage of a run. Every process must make the same calls."""

    resolved: Resolved  # Its config is the requested one.
    job: Job
    devices: Sequence[Any]
    optimizer: optax.GradientTransformation | None
    loss: LossFunction | None

    def train_step(self, config: Config) -> TrainStep:
        """Returns a stage's train step, and refuses a kernel that cannot run and a state that does not fit."""
        config = without_failed_paths(config, self.devices, self.job.group)
        train_step = TrainStep(config, self.devices, self.optimizer, loss=self.loss)
        untried_kernels(train_step)
        check_state_fits(train_step)
        return train_step

    def datasets(self, start: Counters) -> Datasets | None:
        """Returns the datasets of the stage that follows `start`, with every source still at its beginning."""
        requested, tokenizer, open_data, _ = self.resolved
        if not (open_data and tokenizer):
            return None
        return stage_datasets(requested, start, tokenizer, open_data(stages.config_after(requested, start.steps)))

    def check_later_stages(self, start: Counters) -> None:
        """Refuses a later stage whose layout is invalid or whose step does not fit. Call it before the weights exist.

        Where the devices' memory has a limit, each stage's step is compiled, which the compilation cache remembers.
        """
        current, *later = stages.remaining(self.resolved.config, start.steps, start.samples)
        checked = [_without_data(current.config)]
        for stage in later:
            if _without_data(stage.config) in checked:
                continue
            checked.append(_without_data(stage.config))
            try:
                train_step = self.train_step(stage.config)
                if memory_limit(train_step.mesh.local_devices) < math.inf:
                    _log.info("compiling the stage after step %d, to see that it fits", stage.after)
                    Compiler(train_step, self.job, StartupTimer(), out=None).train(train_step.microbatches)
            except InputError as error:
                raise stages.in_stage(stage.after, error) from None

    def check_later_data(self, datasets: Datasets, start: Counters) -> None:
        """Opens each later stage's data, and refuses one that cannot go on from where the stage before will end."""
        before, *later = stages.remaining(self.resolved.config, start.steps, start.samples)
        for stage in later:
            record = datasets.record_after(stage.first_sample)
            try:
                following = self.datasets(Counters(stage.after, stage.first_sample))
                assert following is not None
                following.resume(record, before.config, stage.first_sample)
                following.warn_of_repeats()
            except InputError as error:
                raise stages.in_stage(stage.after, error) from None
            before, datasets = stage, following


def stage_datasets(
    requested: Config, start: Counters, tokenizer: Tokenizer, splits: DataSplits | None = None
) -> Datasets:
    """Builds the datasets of the stage that follows `start`. Pass `splits` if its sources are open already."""
    stage, *later = stages.remaining(requested, start.steps, start.samples)
    # Megatron's order is shuffled once, for the whole run.
    samples = later[-1].end_sample if later and requested.data.order == "megatron" else stage.end_sample
    return Datasets(
        sample_builder(stage.config),
        tokenizer,
        samples,
        splits,
        longest=stages.longest_later(requested, start.steps),
        phase=stages.phase_samples(requested, start.steps),
    )


def _without_data(config: Config) -> dict[str, Any]:
    return config.model_dump(exclude={"data"})


def changes(before: Config, after: Config) -> dict[str, tuple[Any, Any]]:
    """Returns the old and the new value of each setting that a stage may set, and that differs."""
    return {name: change for name, change in resume.changed_settings(before, after).items() if is_stage_setting(name)}


def describe_stage(checkpoint: Checkpoint, requested: Config) -> str | None:
    """Says what the stage that begins at this checkpoint changes, or returns None if none begins there.

    A resume on another layout begins no stage, unless `stages` has one there.
    """
    step = checkpoint.record["step"]
    changed = changes(checkpoint.config, stages.config_after(requested, step))
    is_listed = any(stage["after"] == step for stage in requested.stages)
    if not is_listed and all(map(_is_layout, changed)):
        return None
    return ", ".join(f"{name}={new}" for name, (_, new) in changed.items()) or "no change"


def _is_layout(name: str) -> bool:
    return resume_rule(name) in (OnResume.FREE, OnResume.INHERITED_IF_FINE_TUNING_DEFAULT)


def refuse_hidden_changes(checkpoint: Checkpoint, requested: Config) -> None:
    """Refuses a changed top-level setting that would have no effect, because a stage that has begun sets it too.

    For a setting of the layout, which the planner may have chosen anew, it only says so. It also refuses a list of
    stages that leaves out one that has begun.
    """
    step = checkpoint.record["step"]
    config = stages.config_after(requested, step)
    listed = {stage["after"] for stage in requested.stages}
    reached = min(step, requested.checkpoint.resume_step or step)
    dropped = [stage["after"] for stage in checkpoint.requested.stages if stage["after"] not in listed]
    if dropped and dropped[0] < reached and not all(map(_is_layout, changes(checkpoint.config, config))):
        raise InputError(
            f"`stages` lacks the stage after step {dropped[0]}, which has begun and would be undone. "
            "List all stages, as the run's config.yaml does."
        )
    hidden = changes(requested, config).keys() & changes(checkpoint.requested, requested).keys()
    for name in sorted(hidden - changes(checkpoint.config, config).keys()):
        after = [stage["after"] for stage in requested.stages if stage["after"] <= step and name in stage]
        text = f"{name} is set by the stage after step {max(after, default=step)}"
        if not _is_layout(name):
            raise InputError(f"{text}, so the new top-level value has no effect: change it there, or add a stage.")
        _log.info("%s, whose value holds", text)


def with_length_in_tokens(config: Config, checkpoint: Checkpoint) -> Config:
    """Gives a run whose length was set in tokens that length again, unless it is now given another."""
    tokens = checkpoint.record.get("length_in_tokens")
    train = config.train
    keeps_steps = "steps" not in train.model_fields_set or train.steps == checkpoint.config.train.steps
    if tokens and keeps_steps and not (train.tokens or train.epochs):
        return config.override({"train.tokens": tokens})
    return config


def resumed_counters(checkpoint: Checkpoint, config: Config, tokens: int | None) -> Counters:
    """Returns the counters with which a stage goes on from a checkpoint, with a clock under which no schedule jumps.

    `tokens` is the run's length if it was given in tokens. If another batch makes that length another number of steps,
    the rest of each schedule is spread over those.
    """
    start = resume.counters(checkpoint, resumes=True)
    if resume.replans_batches(checkpoint, config):
        return start  # The schedules go on counting samples.
    stages.check_change(checkpoint.config, config, start.samples)
    old, new = checkpoint.config.train, config.train
    time = start.schedule_time(old)
    pace = start.clock.pace if start.clock else old.batch_size
    is_rescaled = False
    if tokens and old.steps != new.steps and min(old.steps, new.steps) > start.steps:
        old_steps = stages.steps_for_tokens(checkpoint.requested, tokens - start.tokens, start.steps, start.samples)
        is_rescaled = old_steps == old.steps
    if is_rescaled:
        pace = (time.total_samples - time.samples) / (new.steps - start.steps)
    elif (old.batch_size, old.rampup) == (new.batch_size, new.rampup):
        return start
    return start._replace(clock=schedules.Clock(start.steps, time.samples, pace, time.batch_size))
