"""Learning rate, weight decay and batch size, as functions of the samples consumed.

They replace Megatron's `OptimizerParamScheduler` and its batch size ramp-up, but keep no state: the trainer evaluates
them on the host for each step. As in Megatron, a schedule's step is `train.batch_size` samples, also while the batch
ramps up, and an update uses the value from before its own batch. Once a stage has changed the batch, a `Clock`
turns steps into the samples that the schedules count, so that no value jumps.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from mxla.config.training import OptimizerConfig, TrainConfig

# By shape, the fraction of a decay that remains when the fraction `progress` of its time has passed.
_REMAINING: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "exponential": lambda progress: 2 * 0.5**progress - 1,
    "minus_sqrt": lambda progress: 1 - math.sqrt(progress),
}


class Time(NamedTuple):
    """Where the schedules stand, as the last arguments of `learning_rate` and `weight_decay`."""

    samples: float
    batch_size: int  # The samples in one step of a schedule.
    total_samples: float


class Clock(NamedTuple):
    """The schedules' time in a run whose batch has changed. The field names are keys in checkpoints."""

    step: int  # The steps done at the latest change.
    samples: float  # Where the schedules stood then.
    pace: float  # How far each later step takes them.
    batch_size: int  # The first stage's `train.batch_size`.


def time_after(config: TrainConfig, clock: Clock | None, step: int, samples: int) -> Time:
    """Returns the schedules' time once `step` steps have consumed `samples` samples."""
    if clock is None:
        return Time(samples, config.batch_size, run_samples(config))
    now, end = (clock.samples + (steps - clock.step) * clock.pace for steps in (step, config.steps))
    return Time(now, clock.batch_size, end)


def _since_start(config: OptimizerConfig, samples: float, batch_size: int, total_samples: float) -> tuple[float, float]:
    """Returns the samples so far and those of the whole run, both counted from `optimizer.start_step`."""
    before_start = round(config.start_step * batch_size)
    return max(samples - before_start, 0), max(total_samples - before_start, 1)


def learning_rate(config: OptimizerConfig, samples: float, batch_size: int, total_samples: float) -> float:
    """Returns the learning rate after `samples` of the run's `total_samples`. `batch_size` is `train.batch_size`."""
    samples, total_samples = _since_start(config, samples, batch_size, total_samples)
    step = samples / batch_size
    warmup = config.warmup_steps
    decay_end = config.decay_steps or total_samples / batch_size
    min_lr = config.floor  # `optimizer.min_lr`, which defaults to a tenth of `lr`.
    if warmup and step <= warmup:
        return config.initial_lr + (config.lr - config.initial_lr) * step / warmup
    if config.schedule == "constant":
        return config.lr
    if step > decay_end:
        return min_lr
    if config.schedule == "inverse_sqrt":
        return max(min_lr, config.lr * math.sqrt(max(warmup * batch_size, 1) / max(samples, 1)))
    if config.schedule == "wsd":  # Warmup-stable-decay. By default the decay takes the last fifth.
        remaining = _REMAINING[config.wsd_shape]
        decay_start = decay_end - (config.wsd_steps or decay_end / 5)
    else:
        remaining = _REMAINING[config.schedule]
        decay_start = warmup
    progress = max(step - decay_start, 0) / (decay_end - decay_start)
    return min_lr + (config.lr - min_lr) * remaining(progress)


def weight_decay(config: OptimizerConfig, samples: float, batch_size: int, total_samples: float) -> float:
    """Returns the weight decay after `samples` of the run's `total_samples`. `batch_size` is `train.batch_size`."""
    final = config.final_weight_decay
    if final is None:
        return config.weight_decay
    samples, total_samples = _since_start(config, samples, batch_size, total_samples)
    schedule_samples = config.weight_decay_steps * batch_size if config.weight_decay_steps else total_samples
    progress = min(1, samples / schedule_samples)
    return final + (config.weight_decay - final) * _REMAINING[config.weight_decay_shape](progress)


def batch_size(config: TrainConfig, samples: int) -> int:
    """Returns the global batch size of the step that follows `samples` consumed samples."""
    return config.rampup.batch_size(samples, config.batch_size) if config.rampup else config.batch_size


@functools.lru_cache(maxsize=16)  # The trainer asks in every step, and the answer walks the whole ramp-up.
def run_samples(config: TrainConfig, steps: int | None = None) -> int:
    """Returns the number of samples that the first `steps` steps consume, with any batch size ramp-up.

    The default is `train.steps`, so a run's length in epochs or tokens must have been converted to steps already.
    """
    return samples_after(config, config.steps if steps is None else steps)


def samples_after(config: TrainConfig, steps: int, samples: int = 0) -> int:
    """Returns the count of consumed samples `steps` steps after it was `samples`."""
    while steps > 0 and (size := batch_size(config, samples)) < config.batch_size:
        steps -= 1
        samples += size
    return samples + steps * config.batch_size


def steps_for(config: TrainConfig, wanted: int, samples: int = 0) -> int:
    """Returns the fewest steps that take the count of consumed samples from `samples` to at least `wanted`."""
    ramp_steps = 0
    while samples < wanted and (size := batch_size(config, samples)) < config.batch_size:
        ramp_steps += 1
        samples += size
    return ramp_steps - (samples - wanted) // config.batch_size  # Rounded up, in exact integers.
