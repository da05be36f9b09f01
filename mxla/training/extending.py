"""A schedule that ends with the run moves when the run gets another length. That must not happen unasked."""

import logging
import math
from collections.abc import Collection, Iterable, Mapping

from mxla.checkpoint.saved import Checkpoint
from mxla.config import Config, schedules
from mxla.config.training import TrainConfig
from mxla.errors import InputError

_log = logging.getLogger(__name__)


def require_no_jump(checkpoint: Checkpoint, config: Config) -> None:
    """Refuses a resume whose new length would move the present learning rate or weight decay."""
    moved = _moved(checkpoint, config)
    if not moved or config.train.steps <= checkpoint.record["step"]:
        return
    old = checkpoint.config.train
    name, (before, after) = next(iter(moved.items()))
    raise InputError(
        f"Cannot resume {checkpoint.path}: train.steps was {old.steps} and is now {config.train.steps}, which would "
        f"move the {name} from {before:.3g} to {after:.3g} in one step. "
        f"To keep the schedule, add {_as_text(_ends(moved, config, old))}. "
        "For a new one, with a warm-up, start a run in another --out with --from this one. "
        f"{_as_text(_ends(moved, config, config.train))} accepts the jump."
    )


def without_a_jump(origin: Checkpoint, config: Config, given: Collection[str]) -> Config:
    """For a run that takes over the origin's position: schedules that would move keep the origin's end.

    A run that is given a rate or a schedule of its own follows that to its own end.
    """
    step = origin.record["step"]
    if config.train.steps <= step:
        raise InputError(
            f"{origin.path} has taken {step:,} steps, and with checkpoint.take_over they count: "
            f"set train.steps above {step:,}."
        )
    if "optimizer.lr" in given or "optimizer.schedule" in given:
        return config
    ends = _ends(_moved(origin, config), config, origin.config.train)
    if ends:
        _log.info("%s, so that the schedule goes on from where it stands", _as_text(ends))
    return config.override(ends)


def _moved(checkpoint: Checkpoint, config: Config) -> dict[str, tuple[float, float]]:
    """The next step's scheduled values that depend on the length: under the checkpoint's, and under the config's."""
    rates, samples, batch = config.optimizer, checkpoint.record["samples"], config.train.batch_size
    old, new = schedules.run_samples(checkpoint.config.train), schedules.run_samples(config.train)
    values = {
        name: (schedule(own, samples, batch, old), schedule(own, samples, batch, new))
        for name, schedule, own in (
            ("learning rate", schedules.learning_rate, rates),
            ("embeddings' learning rate", schedules.learning_rate, rates.of_embeddings or rates),
            ("weight decay", schedules.weight_decay, rates),
        )
    }
    return {name: pair for name, pair in values.items() if not math.isclose(*pair)}


def _ends(names: Iterable[str], config: Config, train: TrainConfig) -> dict[str, float]:
    """The settings that end these schedules where a run of this length ends."""
    end = schedules.run_samples(train) / train.batch_size - config.optimizer.start_step
    settings = {"optimizer.weight_decay_steps" if name == "weight decay" else "optimizer.decay_steps" for name in names}
    return dict.fromkeys(sorted(settings), int(end) if end.is_integer() else end)


def _as_text(settings: Mapping[str, float]) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())
