"""Learning rate, weight decay and batch size, as functions of the samples consumed.

As in Megatron, a schedule's step is `train.batch_size` samples, also while the batch ramps up,
and an update uses the value from before its own batch.
"""

import math
from collections.abc import Callable

from mxla.config.training import OptimizerConfig, TrainConfig

# What is left of the decaying range when a share of its time has passed.
_REMAINING: dict[str, Callable[[float], float]] = {
    "linear": lambda share: 1 - share,
    "cosine": lambda share: (1 + math.cos(math.pi * share)) / 2,
    "exponential": lambda share: 2 * 0.5**share - 1,
    "minus_sqrt": lambda share: 1 - math.sqrt(share),
}


def _since_start(config: OptimizerConfig, samples: int, batch_size: int, total_samples: int) -> tuple[int, int]:
    """The samples so far and those of the whole run, counted from `optimizer.start_step`."""
    before = round(config.start_step * batch_size)
    return max(samples - before, 0), max(total_samples - before, 1)


def learning_rate(config: OptimizerConfig, samples: int, batch_size: int, total_samples: int) -> float:
    samples, total_samples = _since_start(config, samples, batch_size, total_samples)
    step, run_steps = samples / batch_size, total_samples / batch_size
    warmup, end = config.warmup_steps, config.decay_steps or run_steps
    floor = config.floor
    if warmup and step <= warmup:
        return config.initial_lr + (config.lr - config.initial_lr) * step / warmup
    if config.schedule == "constant":
        return config.lr
    if step > end:
        return floor
    if config.schedule == "inverse_sqrt":
        return max(floor, config.lr * math.sqrt(max(warmup * batch_size, 1) / max(samples, 1)))
    shape: str = config.schedule
    start: float = warmup
    if shape == "wsd":
        shape, start = config.wsd_shape, end - (config.wsd_steps or end / 5)
    return floor + (config.lr - floor) * _REMAINING[shape](max(step - start, 0) / (end - start))


def weight_decay(config: OptimizerConfig, samples: int, batch_size: int, total_samples: int) -> float:
    if (final := config.final_weight_decay) is None:
        return config.weight_decay
    samples, total_samples = _since_start(config, samples, batch_size, total_samples)
    share = min(1, samples / (config.weight_decay_steps * batch_size if config.weight_decay_steps else total_samples))
    return final + (config.weight_decay - final) * _REMAINING[config.weight_decay_shape](share)


def batch_size(config: TrainConfig, samples: int) -> int:
    ramp = config.rampup
    if ramp is None or samples > ramp.samples:
        return config.batch_size
    rises = (config.batch_size - ramp.start) // ramp.increment
    return ramp.start + ramp.increment * int(samples / (ramp.samples / rises))


def run_samples(config: TrainConfig, steps: int | None = None) -> int:
    """The samples that so many steps consume; by default, the whole run."""
    steps = config.steps if steps is None else steps
    step = samples = 0
    while step < steps and (size := batch_size(config, samples)) < config.batch_size:
        step, samples = step + 1, samples + size
    return samples + (steps - step) * config.batch_size


def steps_for(config: TrainConfig, wanted: int) -> int:
    """The fewest steps that consume so many samples."""
    step = samples = 0
    while samples < wanted and (size := batch_size(config, samples)) < config.batch_size:
        step, samples = step + 1, samples + size
    return step + max(-((samples - wanted) // config.batch_size), 0)
