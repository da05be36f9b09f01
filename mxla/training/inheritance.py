"""The settings that a run inherits from its own checkpoint, or from the model that it starts from.

Throughout, `given` holds the settings that the user has set, by dotted name. Those are never overridden.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.source import SavedModel
from mxla.config import Config
from mxla.config.root import flatten
from mxla.config.training import LENGTHS

FINE_TUNING_LR = 2e-5
LORA_LR = 2e-4
WARMUP_SHARE = 0.03  # Of a fine-tune's steps.

# Each entry of these lists is the start of a setting's name.
_OF_SCHEDULES = ("optimizer.", "train.steps", "train.batch_size", "train.rampup")
_KEPT_ON_RESUME = (
    *_OF_SCHEDULES,
    "train.seq_len",
    "data.weights",
    "train.skip_steps",
    "data.pack_tokens",
    "data.overlong",
    "data.reader_version",
    "precision.reduce",
    "checkpoint.every",
    "checkpoint.keep",  # And `keep_every`.
)


def given_in(config: Config) -> dict[str, Any]:
    """Returns the settings that were set explicitly, even to their default, by dotted name."""
    return flatten(config.model_dump(exclude_unset=True))


def has_length(given: Collection[str]) -> bool:
    """Whether the run's length is given, in steps, epochs or tokens."""
    return any(name in given for name in LENGTHS)


def _not_given(settings: dict[str, Any], prefixes: tuple[str, ...], given: Mapping[str, Any]) -> dict[str, Any]:
    """Selects the settings that start with one of `prefixes`, unless the user has given them or turned them off.

    A section that is given as a whole, such as `train.rampup=null`, counts for its settings, and the reverse.
    """

    def is_given(name: str) -> bool:
        if name == "train.steps":
            return has_length(given)
        return any(name == key or name.startswith(f"{key}.") or key.startswith(f"{name}.") for key in given)

    turned_off = _turned_off(given)
    return {
        name: value
        for name, value in settings.items()
        if name.startswith(prefixes) and not name.startswith(turned_off) and not is_given(name)
    }


def _turned_off(given: Mapping[str, Any]) -> tuple[str, ...]:
    """Returns the prefixes of the settings that the given ones leave without effect. A value may still be text."""
    off = {
        "optimizer.initial_lr": str(given.get("optimizer.warmup_steps")) in ("0", "0.0"),
        "optimizer.wsd_": given.get("optimizer.schedule", "wsd") != "wsd",
        "optimizer.weight_decay_": given.get("optimizer.final_weight_decay", 0) is None,
        "optimizer.embedding_min_lr": given.get("optimizer.embedding_lr", 0) is None,
        "optimizer.muon.": given.get("optimizer.name", "muon") != "muon",
    }
    return tuple(prefix for prefix, is_off in off.items() if is_off)


def kept_on_resume(checkpoint: Checkpoint, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the checkpoint's settings that a resume keeps, because the user has not given them again.

    So a flag that is left out, or a default that has changed, alters no schedule, no sample and no order of summing.
    """
    saved = checkpoint.config
    prefixes: tuple[str, ...] = _KEPT_ON_RESUME
    if any(name.startswith("lora.") for name in given):
        prefixes += ("lora.unfrozen",)
    if saved.checkpoint.start_from and saved.train.micro_batch_size == 1:  # The default for a fine-tune's long rows.
        prefixes += ("train.micro_batch_size",)
    return _not_given(flatten(saved.model_dump()), prefixes, given)


def kept_on_take_over(source: SavedModel, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the optimizer settings, schedules and batch size for a run that takes over the source's position."""
    return _not_given(flatten(source.config.model_dump()), _OF_SCHEDULES, given)


def fine_tuning_rates(config: Config, source: SavedModel, given: Collection[str], *, warms_up: bool) -> dict[str, Any]:
    """Returns the default rate, weight decay and warm-up of a fine-tune. `train.steps` must be known.

    A model that gains an encoder or experts has those still to learn, and keeps the rate of pretraining.
    """
    old = source.config.model
    new = config.model
    settings: dict[str, Any] = {}
    if old.family == new.family and bool(old.moe) == bool(new.moe):
        settings = {"optimizer.lr": LORA_LR if config.lora else FINE_TUNING_LR, "optimizer.weight_decay": 0.0}
    lr = config.optimizer.lr if "optimizer.lr" in given else settings.get("optimizer.lr", config.optimizer.lr)
    steps = config.train.steps
    if warms_up and steps > 1 and config.optimizer.schedule != "constant" and "optimizer.warmup_steps" not in given:
        warmup = math.ceil(WARMUP_SHARE * steps)
        settings["optimizer.warmup_steps"] = warmup
        settings["optimizer.initial_lr"] = lr / (warmup + 1)  # A short run has no step to spare for a rate of 0.
    return {name: value for name, value in settings.items() if name not in given}
