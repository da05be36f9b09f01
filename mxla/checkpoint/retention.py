"""Which checkpoints may be removed: old ones that the run's own settings would make again."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any, Self

from mxla.config import Config, schedules
from mxla.config.root import flatten
from mxla.config.run import CheckpointConfig
from mxla.config.training import covers

# These change how a run is carried out or watched, and its weights at most by rounding.
_INCIDENTAL = (
    *(f"{section}." for section in ("checkpoint", "cluster", "eval", "kernels", "log", "offload", "parallel")),
    *(f"train.{name}" for name in ("micro_batch_size", "recompute", "scan_layers", "cuda_graphs", "deterministic")),
    *(f"train.{name}" for name in ("time_limit_minutes", "stop_every", "max_skipped", "rerun_")),
)


def decay_start(config: Config) -> int | None:
    """The step after which a WSD schedule decays. A longer run branches off there."""
    train, optimizer = config.train, config.optimizer
    if optimizer.schedule != "wsd":
        return None
    length = optimizer.decay_steps or schedules.run_samples(train) / train.batch_size - optimizer.start_step
    start = optimizer.start_step + length - (optimizer.wsd_steps or length / 5)
    samples = math.floor(round(start * train.batch_size, 6))
    step = schedules.steps_for(train, samples + 1) - 1
    while covers(train.skip_steps, step):
        step -= 1
    return step


@dataclasses.dataclass(frozen=True)
class Terms:
    """What matters here of the settings that a checkpoint was saved under."""

    policy: CheckpointConfig
    last_step: int
    decay_start: int | None
    recipe: dict[str, Any]

    @classmethod
    def of(cls, config: Config) -> Self:
        settings = flatten(config.model_dump(mode="json"))
        recipe = {name: value for name, value in settings.items() if not name.startswith(_INCIDENTAL)}
        return cls(config.checkpoint, config.train.steps, decay_start(config), recipe)


def removable(saved: Mapping[int, Terms]) -> list[int]:
    """The steps that may go, of these checkpoints of one run. The latest has the policy that holds now."""
    steps = sorted(saved)
    policy = saved[steps[-1]].policy
    kept = {*steps[-policy.keep :], *(terms.policy.resume_step for terms in saved.values())}
    for step, following in itertools.pairwise(steps):
        own, later = saved[step], saved[following]
        is_milestone = any(every and step % every == 0 for every in (policy.keep_every, own.policy.keep_every))
        precedes_decay = any(x is not None and step <= x < following for x in (own.decay_start, later.decay_start))
        ends_a_stage = step == own.last_step or own.recipe != later.recipe
        if is_milestone or precedes_decay or ends_a_stage:
            kept.add(step)
    return [step for step in steps if step not in kept]
