"""The settings that a run inherits from its own checkpoint, or from the model that it starts from.

Throughout, `given` holds the settings that the user has set, by dotted name. Those are never overridden.
A *resume* is a run's restart from its own checkpoint. A setting's *marker* is the `OnResume` value in its type, which
`resume_rule` looks up: "inherited" means that a resume takes the checkpoint's value if the user gives none.
A new run "takes over a position" if `checkpoint.take_over` makes it go on from another run's step and sample count.

A `SavedModel` is a model on disk in any format. Only one in mxla's own format is also a `Checkpoint`.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.source import SavedModel
from mxla.config import Config
from mxla.config.on_resume import OnResume
from mxla.config.root import flatten, resume_rule
from mxla.config.training import LENGTH_SETTINGS
from mxla.models.table import is_same_family

FINE_TUNING_LR = 2e-5
LORA_LR = 2e-4
# For DPO and GRPO, which undo a model's training at the rates above.
PREFERENCE_LR = 1e-6
PREFERENCE_LORA_LR = 1e-5
WARMUP_SHARE = 0.03  # The fraction of a fine-tune's steps that warm up.

# A new run that takes over another's position inherits the settings whose names start with one of these.
_SCHEDULE_PREFIXES = ("optimizer.", "train.steps", "train.batch_size", "train.rampup", "train.z_loss", "train.spike_")


def given_in(config: Config) -> dict[str, Any]:
    """Returns the settings that were set explicitly, even to their default, by dotted name."""
    return flatten(config.model_dump(exclude_unset=True))


def has_length(given: Collection[str]) -> bool:
    """Whether the run's length is given, in steps, epochs or tokens."""
    return any(name in given for name in LENGTH_SETTINGS)


def _not_given(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that the user has neither given nor turned off.

    A section that is given as a whole, such as `train.rampup=null`, counts for its settings, and the reverse.
    """

    def is_given(name: str) -> bool:
        if name == "train.steps":
            return has_length(given)
        return any(name == key or name.startswith(f"{key}.") or key.startswith(f"{name}.") for key in given)

    turned_off = _turned_off(given)
    return {name: value for name, value in settings.items() if not name.startswith(turned_off) and not is_given(name)}


def _turned_off(given: Mapping[str, Any]) -> tuple[str, ...]:
    """Returns the prefixes of the settings that the given ones leave without effect.

    Inheriting those would fail validation, which refuses a setting that differs from its default but has no effect.
    For example, `optimizer.name=adamw` turns off `optimizer.muon.`. A given value may still be unparsed text. Each
    default of `given.get` is one under which nothing is turned off.
    """
    off = {
        "optimizer.initial_lr": str(given.get("optimizer.warmup_steps")) in ("0", "0.0"),
        "optimizer.wsd_": given.get("optimizer.schedule", "wsd") != "wsd",
        "optimizer.weight_decay_": given.get("optimizer.final_weight_decay", 0) is None,
        "optimizer.embedding_min_lr": given.get("optimizer.embedding_lr", 0) is None,
        "optimizer.qk_clip_alpha": given.get("optimizer.qk_clip", 0) is None,
        "optimizer.muon.": given.get("optimizer.name", "muon") != "muon",
    }
    return tuple(prefix for prefix, is_off in off.items() if is_off)


def _is_inherited(name: str, saved: Config, given: Collection[str]) -> bool:
    """Whether a resume takes this setting from the `saved` config if it is left out, according to its marker."""
    match resume_rule(name):
        case (
            OnResume.INHERITED
            | OnResume.INHERITED_AND_FIXED
            | OnResume.INHERITED_AND_FIXED_IN_MEGATRON_ORDER
            | OnResume.INHERITED_AND_FIXED_IF_TRUNCATING
        ):
            return True
        case OnResume.FIXED_AND_INHERITED_WITH_LORA:  # Inheritance alone must never turn LoRA on.
            return any(key.startswith("lora.") for key in given)
        case OnResume.INHERITED_IF_FINE_TUNING_DEFAULT:
            # This marks `train.micro_batch_size`, for which 1 is a fine-tune's default with long sequences.
            return bool(saved.checkpoint.start_from) and saved.train.micro_batch_size == 1
        case OnResume.FREE | OnResume.SAME_DATA | OnResume.FIXED | OnResume.FIXED_IF_GIVEN | None:
            return False


def settings_kept_on_resume(checkpoint: Checkpoint, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the checkpoint's settings that a resume keeps, because the user has not given them again.

    Each setting's `OnResume` marker says whether it is one of them. That way neither a flag that is left out nor a
    default that has changed alters the schedules, the samples or the precision of the gradient's reduction.
    """
    saved = checkpoint.requested
    settings = flatten(saved.model_dump())
    inherited = {name: value for name, value in settings.items() if _is_inherited(name, saved, given)}
    return _not_given(inherited, given)


def settings_kept_on_take_over(saved_model: SavedModel, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the optimizer settings, schedules and batch size for a run that takes over a saved position."""
    settings = flatten(saved_model.config.model_dump())
    schedules = {name: value for name, value in settings.items() if name.startswith(_SCHEDULE_PREFIXES)}
    return _not_given(schedules, given)


def fine_tuning_rates(
    config: Config, saved_model: SavedModel, given: Collection[str], *, warms_up: bool
) -> dict[str, Any]:
    """Returns the default learning rate, weight decay and warm-up of a fine-tune. `train.steps` must be known.

    A model that gains an encoder or experts has those still to learn, and keeps the learning rate and weight decay of
    pretraining. `warms_up` is false if the run has no set length, of which the warm-up would be a fraction.
    """
    old_model = saved_model.config.model
    settings: dict[str, Any] = {}
    if is_same_family(old_model, config.model) and bool(old_model.moe) == bool(config.model.moe):
        settings["optimizer.lr"] = LORA_LR if config.lora else FINE_TUNING_LR
        if config.train.objective in ("dpo", "grpo"):
            settings["optimizer.lr"] = PREFERENCE_LORA_LR if config.lora else PREFERENCE_LR
        settings["optimizer.weight_decay"] = 0.0
    lr = config.optimizer.lr
    if "optimizer.lr" not in given:
        lr = settings.get("optimizer.lr", lr)
    steps = config.train.steps
    if warms_up and steps > 1 and config.optimizer.schedule != "constant" and "optimizer.warmup_steps" not in given:
        warmup = math.ceil(WARMUP_SHARE * steps)
        settings["optimizer.warmup_steps"] = warmup
        settings["optimizer.initial_lr"] = lr / (warmup + 1)  # A short run has no step to spare for a rate of 0.
    return {name: value for name, value in settings.items() if name not in given}
