"""Guards the learning rate and the weight decay when a run is given another length.

By default a schedule ends with the run. A new `train.steps` would stretch it, and so make its present value jump.
A resume is therefore refused until the user says where the schedule is to end, much as Megatron refuses one without
`--override-opt_param-scheduler`. A new run can also take over the position (the step and sample count) of its *origin*,
the checkpoint that it starts from. That run keeps the origin's schedule ends instead.

A checkpoint's `record` is its JSON metadata, and its `config` the settings that it was saved with.
"""

import logging
import math
from collections.abc import Collection, Iterable, Mapping

from mxla.checkpoint.saved import Checkpoint
from mxla.config import Config, schedules
from mxla.errors import InputError
from mxla.training.resume import Counters, counters, replans_batches

_log = logging.getLogger(__name__)


def require_no_jump(checkpoint: Checkpoint, config: Config, start: Counters) -> None:
    """Refuses a resume whose new length would move the present learning rate or weight decay.

    `start` has the counters with which it resumes. A run that has no step left passes, since it will use neither.
    """
    old_time, new_time = _times(checkpoint, config, start)
    if replans_batches(checkpoint, config):  # The new schedules count steps of the new final batch.
        old_time = old_time._replace(batch_size=new_time.batch_size)
    jumps = _jumps(config, old_time, new_time)
    if not jumps or config.train.steps <= checkpoint.record["step"]:
        return
    old = checkpoint.config.train
    name, (before, after) = next(iter(jumps.items()))
    raise InputError(
        f"Cannot resume {checkpoint.path}: train.steps was {old.steps} and is now {config.train.steps}, which would "
        f"move the {name} from {before:.3g} to {after:.3g} in one step. "
        f"To keep the schedule, add {_as_text(_end_settings(jumps, config, old_time))}. "
        "For a new one, with a warm-up, start a run in another --out with --from this one. "
        f"{_as_text(_end_settings(jumps, config, new_time))} accepts the jump."
    )


def without_a_jump(origin: Checkpoint, config: Config, given: Collection[str]) -> Config:
    """Pins the schedules' ends to the origin's, for a run that takes over its position and would otherwise jump.

    Returns the config with those ends set. `given` names the settings that the user has set. If they include the
    learning rate or the schedule, the config is returned unchanged, and the schedule ends with the new run. A run whose
    `train.steps` the origin has already reached is refused.
    """
    step = origin.record["step"]
    if config.train.steps <= step:
        raise InputError(
            f"{origin.path} has taken {step:,} steps, and with checkpoint.take_over they count: "
            f"set train.steps above {step:,}."
        )
    if "optimizer.lr" in given or "optimizer.schedule" in given:
        return config
    old_time, new_time = _times(origin, config, counters(origin, resumes=False))
    ends = _end_settings(_jumps(config, old_time, new_time), config, old_time)
    if ends:
        _log.info("%s, so that the schedule goes on from where it stands", _as_text(ends))
    return config.override(ends)


def _times(checkpoint: Checkpoint, config: Config, start: Counters) -> tuple[schedules.Time, schedules.Time]:
    """Returns where the schedules stand at the checkpoint, under its own settings and under `config`."""
    return counters(checkpoint, resumes=True).schedule_time(checkpoint.config.train), start.schedule_time(config.train)


def _jumps(config: Config, old: schedules.Time, new: schedules.Time) -> dict[str, tuple[float, float]]:
    """Returns the scheduled values that the new length moves, by name, each at the next step before and after."""
    optimizer = config.optimizer
    jumps = {}
    for name, schedule, settings in (
        ("learning rate", schedules.learning_rate, optimizer),
        ("embeddings' learning rate", schedules.learning_rate, optimizer.embedding_schedule or optimizer),
        ("weight decay", schedules.weight_decay, optimizer),
    ):
        before = schedule(settings, *old)
        after = schedule(settings, *new)
        if not math.isclose(before, after):
            jumps[name] = before, after
    return jumps


def _end_settings(names: Iterable[str], config: Config, time: schedules.Time) -> dict[str, float]:
    """Returns the settings that end the named schedules at the step where the run ends by `time`.

    `names` are keys of `_jumps`' result. A schedule's length counts from `optimizer.start_step`.
    """
    end = time.total_samples / time.batch_size - config.optimizer.start_step
    settings = {"optimizer.weight_decay_steps" if name == "weight decay" else "optimizer.decay_steps" for name in names}
    return dict.fromkeys(sorted(settings), int(end) if end.is_integer() else end)


def _as_text(settings: Mapping[str, float]) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())
