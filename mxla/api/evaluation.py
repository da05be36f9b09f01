"""`mxla eval`: scores a saved model on every token of some files, or of its run's validation data."""

import os
from collections.abc import Sequence
from typing import Any

from mxla.checkpoint.saved import Checkpoint
from mxla.config.families import INPUT_SETTINGS
from mxla.config.root import Overrides
from mxla.data.sampling.evaluation_data import READING_SETTINGS, require_one_choice_of_data
from mxla.errors import InputError
from mxla.formats.loading import parse_allowed_overrides, require_families, settings_of
from mxla.formats.opening import open_model
from mxla.models.table import model_family
from mxla.training.saved_evaluation import evaluate_saved_model

# The settings that the command accepts. A name that ends in a dot stands for a whole section.
_SETTINGS = (
    "model.rotary.",
    "model.window",
    "parallel.",
    "precision.compute",
    "kernels.",
    *(f"model.{section}.{name}" for section, names in INPUT_SETTINGS.items() for name in sorted(names)),
    "train.seq_len",
    "train.micro_batch_size",
    *READING_SETTINGS,
)


def evaluate(model: str | os.PathLike[str], paths: Sequence[str], overrides: Overrides = ()) -> dict[str, Any]:
    """Returns the loss, perplexity and other figures of all data sources together, and under `sources` those of each.

    Without `paths`, the model must be a run, and is scored on the data that it held out.
    """
    source = open_model(model)
    accepted = [*_SETTINGS, *model_family(source.config.model).evaluation_settings]
    given = parse_allowed_overrides(overrides, "eval", *accepted)
    require_one_choice_of_data(paths, given)
    require_families(given, source)
    if not paths:
        configured_paths = settings_of(source, given).data.paths  # This also refuses a bad setting.
        paths = configured_paths if "data.paths" in given else ()
    if not paths and not isinstance(source, Checkpoint):
        raise InputError(f"{model} is no run, so it has no validation data: give --data.")
    return evaluate_saved_model(source, paths, given)
