"""Averages saved models, one array at a time, and writes the result as a checkpoint that has only weights."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.source import SavedModel, Weight, Weights
from mxla.config.equivalence import architecture_settings
from mxla.data.tokenizers.restoring import restore_tokenizer
from mxla.data.tokenizers.tokenizer import TokenizerDescription
from mxla.errors import InputError
from mxla.formats.loading import settings_of
from mxla.formats.saving import one_by_one, record_of_weights, write_weights

_log = logging.getLogger(__name__)


def average(models: Sequence[SavedModel], folder: Path, *, running: bool = False) -> None:
    """Writes the mean of the models' weights to `folder`, which must be new or empty.

    With `running`, each checkpoint's moving average takes the place of its weights. Any LoRA adapters are merged first.
    The settings, the tokenizer and the place in the data are the last model's, or of checkpoints the latest's.
    Models that differ in their architecture or their tokenizer raise `InputError` before anything is written.
    """
    for model in models:
        if isinstance(model, Checkpoint) and model.path.name.startswith(("abandoned-", "damaged-")):
            raise InputError(f"{model.path} was set aside by its run: leave it out, or copy it under another name.")
    checkpoints = [model for model in models if isinstance(model, Checkpoint)]
    if len(checkpoints) == len(models):  # A shell sorts step 10 before step 8.
        models = sorted(checkpoints, key=lambda checkpoint: checkpoint.record["step"])
    _log.info("averaging %s", ", ".join(str(model.path) for model in models))
    last = models[-1]
    for model in models[:-1]:
        _require_alike(model, last)
    weights = [_running_average(model) if running else model.weights() for model in models]

    def mean(name: str) -> np.ndarray:
        total = np.zeros(weights[-1][name].shape, np.float64)
        for model, of_model in zip(models, weights, strict=True):
            array = of_model[name].read()
            if not np.isfinite(array).all():
                raise InputError(f"{name} is not finite in {model.path}: leave that model out.")
            total += array
        return (total / len(models)).astype(np.float32)

    means = {name: Weight(weight.shape, functools.partial(mean, name)) for name, weight in weights[-1].items()}
    _write_model(folder, last, means)


def _running_average(model: SavedModel) -> Weights:
    if not isinstance(model, Checkpoint):
        raise InputError(f"{model.path} is no checkpoint of a run, so it has no running average.")
    return model.weights(averaged=True)


def _require_alike(model: SavedModel, other: SavedModel) -> None:
    """Refuses two models whose weights do not mean the same."""
    problem = f"{model.path} and {other.path} cannot be averaged"
    ours, theirs = (architecture_settings(each.config.model) for each in (model, other))
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise InputError(f"{problem}: model.{name} is {ours.get(name)} in one and {theirs.get(name)} in the other.")
    first, second = model.tokenizer, other.tokenizer
    if first and second and first != second and _tokens(first) != _tokens(second):
        raise InputError(f"{problem}: they have different tokenizers.")


def _tokens(description: TokenizerDescription) -> list[str]:
    """Returns each id's text. Unlike a fingerprint, it is the same for a tokenizer and for its export."""
    tokenizer = restore_tokenizer(description)
    return [tokenizer.decode([index], special=True) for index in range(tokenizer.size)]


def _write_model(folder: Path, like: SavedModel, weights: Weights) -> None:
    """Writes these weights, and all else that `like` has besides its training state."""
    record = record_of_weights(settings_of(like), like.tokenizer, like.export_metadata)
    if isinstance(like, Checkpoint):
        record["config"] = like.config.override({"lora": None}).model_dump(mode="json")
        record["step"], record["samples"], record["tokens"] = (
            like.record[key] for key in ("step", "samples", "tokens")
        )
        record["data"] = like.record["data"]
    write_weights(folder, record, one_by_one(weights), like.unused_tensors())
