"""The settings that a run takes from its own checkpoint, or from the model that it starts from, unless given."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.source import SavedModel
from mxla.config import Config
from mxla.config.root import flatten
from mxla.config.training import LENGTHS

FINE_TUNING_LR, LORA_LR = 2e-5, 2e-4
WARMUP_SHARE = 0.03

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
    """The settings that do not have their value by default."""
    return flatten(config.model_dump(exclude_unset=True))


def has_length(given: Collection[str]) -> bool:
    return any(name in given for name in LENGTHS)


def _not_given(settings: dict[str, Any], prefixes: tuple[str, ...], given: Mapping[str, Any]) -> dict[str, Any]:
    """A section that is given as a whole, such as `train.rampup=null`, counts for its settings, and the reverse."""

    def is_given(name: str) -> bool:
        if name == "train.steps":
            return has_length(given)
        return any(name == x or name.startswith(f"{x}.") or x.startswith(f"{name}.") for x in given)

    prefixes_off = _turned_off(given)
    kept = [name for name in settings if name.startswith(prefixes) and not name.startswith(prefixes_off)]
    return {name: settings[name] for name in kept if not is_given(name)}


def _turned_off(given: Mapping[str, Any]) -> tuple[str, ...]:
    """The prefixes of the settings that the given ones leave without effect. A given value may still be text."""
    off = {
        "optimizer.initial_lr": str(given.get("optimizer.warmup_steps")) in ("0", "0.0"),
        "optimizer.wsd_": given.get("optimizer.schedule", "wsd") != "wsd",
        "optimizer.weight_decay_": given.get("optimizer.final_weight_decay", 0) is None,
        "optimizer.embedding_min_lr": given.get("optimizer.embedding_lr", 0) is None,
        "optimizer.muon.": given.get("optimizer.name", "muon") != "muon",
    }
    return tuple(prefix for prefix, is_off in off.items() if is_off)


def kept_on_resume(checkpoint: Checkpoint, given: Mapping[str, Any]) -> dict[str, Any]:
    """So that a flag which is left out, or a default which has changed, alters no schedule, sample or sum."""
    saved = checkpoint.config
    prefixes: tuple[str, ...] = _KEPT_ON_RESUME
    if any(name.startswith("lora.") for name in given):
        prefixes += ("lora.unfrozen",)
    if saved.checkpoint.start_from and saved.train.micro_batch_size == 1:  # As long fine-tuning rows get.
        prefixes += ("train.micro_batch_size",)
    return _not_given(flatten(saved.model_dump()), prefixes, given)


def kept_on_take_over(source: SavedModel, given: Mapping[str, Any]) -> dict[str, Any]:
    """A run that takes over another's position goes on with its optimizer's settings, schedules and batch size."""
    return _not_given(flatten(source.config.model_dump()), _OF_SCHEDULES, given)


def fine_tuning_rates(config: Config, source: SavedModel, given: Collection[str], *, warms_up: bool) -> dict[str, Any]:
    """The optimizer's settings for a run that starts from trained weights. `train.steps` must be known.

    A model that gains an encoder or experts has those still to learn, and keeps the rate of pretraining.
    """
    old, new = source.config.model, config.model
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
