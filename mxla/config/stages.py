"""A run's stages: the settings that hold after each step, and the steps, samples and tokens of each stage.

The top-level settings are the first stage. Each entry of `stages` holds from the step after its `after`, and keeps
what the stage before it set. These are stages in time, and have nothing to do with a pipeline's stages.

A *requested* config has the top-level settings and all `stages`, as the user writes them. A *stage's* config has the
settings that are in force during one stage, and no `stages`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from mxla.config import schedules
from mxla.config.root import Config
from mxla.config.training import includes_step
from mxla.config.vocabulary import resolve_model_sizes
from mxla.errors import InputError


class Stage(NamedTuple):
    """The steps after `after` up to `last`, and the samples that the run has consumed before and after them."""

    config: Config
    after: int
    last: int
    first_sample: int
    end_sample: int

    @property
    def tokens(self) -> int:
        return (self.end_sample - self.first_sample) * self.config.train.seq_len


def settings_of(stage: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that an entry of `stages` gives, by dotted name."""
    return {name: value for name, value in stage.items() if name != "after"}


def config_after(requested: Config, step: int) -> Config:
    """Returns the config of the stage that holds once `step` steps are done. An invalid one raises `InputError`."""
    if not requested.stages:
        return requested
    config = requested.override({"stages": ()})
    for stage in requested.stages:
        if stage["after"] > step:
            break
        settings = settings_of(stage)
        if "train.batch_size" in settings:
            settings["train.rampup"] = None  # It led to the first stage's batch size.
        try:
            config = config.override(settings)
        except InputError as error:
            raise in_stage(stage["after"], error) from None
    return config


def in_stage(after: int, error: InputError) -> InputError:
    """Returns the error again, with the stage that it is about."""
    return InputError(f"In the stage after step {after}: {error}")


def last_step(requested: Config, step: int) -> int:
    """Returns the last step of the stage that holds once `step` steps are done."""
    return next((stage["after"] for stage in requested.stages if stage["after"] > step), requested.train.steps)


def longest_later(requested: Config, step: int) -> int:
    """Returns the longest `train.seq_len` of the stages that begin later than after `step`, or 0 without any."""
    later = [stage["after"] for stage in requested.stages if stage["after"] > step]
    return max((config_after(requested, after).train.seq_len for after in later), default=0)


def remaining(requested: Config, step: int = 0, samples: int = 0) -> Iterator[Stage]:
    """Yields the stages of a run that has done `step` steps on `samples` samples. The first is cut to begin there."""
    edges = [stage["after"] for stage in requested.stages if stage["after"] > step]
    for last in [*edges, requested.train.steps]:
        config = config_after(requested, step)
        end_sample = schedules.samples_after(config.train, last - step, samples)
        yield Stage(config, step, last, samples, end_sample)
        step, samples = last, end_sample


def phase_samples(config: Config, step: int) -> range | None:
    """Returns the indices of the samples in the phase that holds once `step` steps are done, or None without phases.

    The last phase ends with `data.samples`, as Megatron's does with --train-samples.
    """
    if not config.data.phases:
        return None
    train = config.train
    first = max((edge for edge in config.data.phases if edge <= step), default=0)
    later = [edge * train.batch_size for edge in config.data.phases if edge > step]
    return range(first * train.batch_size, min(later, default=config.data.samples or train.steps * train.batch_size))


def steps_for_tokens(requested: Config, tokens: int, step: int = 0, samples: int = 0) -> int:
    """Returns the step at which a run that has done `step` steps on `samples` samples has read `tokens` more tokens."""
    *earlier, final = remaining(requested, step, samples)
    stage = final
    for candidate in earlier:
        if candidate.tokens >= tokens:
            stage = candidate
            break
        tokens -= candidate.tokens
    train = stage.config.train
    wanted = stage.first_sample - (-tokens // train.seq_len)  # Rounded up, in exact integers.
    return stage.after + schedules.steps_for(train, wanted, stage.first_sample)


def check_stages(requested: Config) -> None:
    """Refuses stages that cannot run, whatever the devices and the data. `train.steps` must be known."""
    train = requested.train
    config = config_after(requested, 0)
    _check_phases(requested)
    for stage in requested.stages:
        after = stage["after"]
        before, config = config, config_after(requested, after)
        if after >= train.steps:
            raise InputError(f"The stage after step {after} never begins, since the run has {train.steps} steps.")
        if includes_step(train.skip_steps, after):
            raise InputError(f"train.skip_steps has step {after}, which ends a stage: move the stage's `after`.")
        try:
            resolve_model_sizes(config, None)  # Refuses a sequence that is longer than the learned positions.
            check_change(before, config, schedules.run_samples(train, after))
        except InputError as error:
            raise in_stage(after, error) from None
        changes_data = (before.data.paths, before.data.weights) != (config.data.paths, config.data.weights)
        if config.data.order == "megatron" and (changes_data or before.train.seq_len != config.train.seq_len):
            raise InputError(
                f"The stage after step {after} changes the sources, their weights or train.seq_len, which in "
                "Megatron's order would repeat samples: use data.order=native."
            )


def _check_phases(requested: Config) -> None:
    train = requested.train
    changes_batch = train.rampup or any("train.batch_size" in stage for stage in requested.stages)
    if requested.data.phases and changes_batch:
        raise InputError("data.phases needs one batch size for the whole run, as in Megatron.")
    for edge in requested.data.phases:
        if edge >= train.steps:
            raise InputError(f"data.phases: the phase after step {edge} never begins in a run of {train.steps} steps.")
        if includes_step(train.skip_steps, edge):
            raise InputError(f"train.skip_steps has step {edge}, which ends a phase: move it in data.phases.")


def check_change(before: Config, after: Config, samples: int) -> None:
    """Refuses a stage that would begin after `samples` samples with another batch, if that is within the ramp-up."""
    old, new = before.train, after.train
    if old.rampup and samples < old.rampup.end and (old.batch_size, old.seq_len) != (new.batch_size, new.seq_len):
        raise InputError(
            f"train.batch_size and train.seq_len cannot change after {samples:,} samples, within train.rampup's "
            f"{old.rampup.end:,}: change them later."
        )
