"""Writes a checkpoint that has only weights, for `Model.save` and `mxla average`. Every command opens it."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import jax
import numpy as np

from mxla.checkpoint.logical import to_logical
from mxla.checkpoint.pieces import write_in_turn
from mxla.checkpoint.saved import StepRecord, checksum, sealed_record
from mxla.checkpoint.source import ExportMetadata, Weights
from mxla.config import Config
from mxla.data.tokenizers.tokenizer import TokenizerDescription
from mxla.errors import InputError
from mxla.formats.exporting import atomic_directory
from mxla.runtime.blocks import Arrays
from mxla.runtime.param_specs import ParamSpec

type _Groups = Iterable[dict[str, np.ndarray]]  # Logical arrays by name, a few at a time.


@dataclasses.dataclass(frozen=True, eq=False)
class ModelSaver:
    """What a saved model has besides its settings and weights. The functions are called only for a save."""

    tokenizer: Callable[[], TokenizerDescription | None]
    export_metadata: ExportMetadata
    unused_tensors: Callable[[], Weights]

    def __call__(self, folder: Path, config: Config, arrays: Arrays, param_specs: Mapping[str, ParamSpec]) -> None:
        if jax.process_count() > 1:
            raise InputError("Model.save needs a single process. In a job of several, use Trainer.save.")
        alone = config.override({"checkpoint": {"start_from": None, "vision_from": None, "take_over": "weights"}})
        record = record_of_weights(alone, self.tokenizer(), self.export_metadata)
        groups = (to_logical({key: array}, param_specs) for key, array in arrays.items())
        write_weights(folder, record, groups, self.unused_tensors())


def record_of_weights(config: Config, tokenizer: TokenizerDescription | None, metadata: ExportMetadata) -> StepRecord:
    """Returns the record of a model that is at no step of a run.

    Settings that were never given stay out, so that fine-tuning applies its own defaults. The model's are all
    stored, and so are those whose absence would mean a checkpoint of mxla 0.1.
    """
    settings = config.model_dump(mode="json", exclude_unset=True)
    settings["model"] = config.model.model_dump(mode="json")
    always_stored = config.data.model_dump(include={"reader_version", "overlong", "validation_seed"})
    settings["data"] = settings.get("data", {}) | always_stored
    return {
        "step": 0,
        "samples": 0,
        "tokens": 0,
        "only_weights": True,
        "config": settings,
        "tokenizer": tokenizer,
        "published": dataclasses.asdict(metadata),
        "data": None,
    }


def one_by_one(weights: Weights) -> _Groups:
    return ({name: weight.read()} for name, weight in weights.items())


def write_weights(folder: Path, record: StepRecord, weights: _Groups, unused: Weights) -> None:
    """Writes the checkpoint to `folder`, which must be new or empty. Only one group is in memory at a time."""
    checksums: dict[str, dict[str, int]] = {}

    def summed(item: str, groups: _Groups) -> Iterator[dict[str, np.ndarray]]:
        for group in groups:
            checksums.setdefault(item, {}).update({name: checksum(array) for name, array in group.items()})
            yield group

    with atomic_directory(folder, last="record") as draft:
        write_in_turn(draft / "weights", summed("weights", weights))
        if unused:
            write_in_turn(draft / "unused", summed("unused", one_by_one(unused)))
        (draft / "record").mkdir()
        (draft / "record" / "metadata").write_text(json.dumps(sealed_record(record, checksums)))
