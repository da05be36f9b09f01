"""The data that a saved model is evaluated or calibrated on."""

from collections.abc import Mapping, Sequence
from typing import Any

from mxla.config import Config
from mxla.config.run import DataConfig
from mxla.data.readers.files import Purpose
from mxla.data.sampling.cutting import cut_into_rows
from mxla.data.sampling.rows import Samples, left_out_of
from mxla.data.store.overlaps import refuse_overlaps
from mxla.data.store.sources import find, open_source, pieces_of
from mxla.data.store.stream import Stream
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError

_OF_TRAINING = ("weights", "validation", "split", "order", "samples", "added_tokens")
OF_READING = tuple(f"data.{name}" for name in DataConfig.model_fields if not name.startswith(_OF_TRAINING))
# Data of one's own is read whole, whichever way the run drew its samples.
WHOLE: dict[str, Any] = {"weights": [], "order": "native", "samples": None, "mask_end_loss": False}


def require_one_choice_of_data(paths: Sequence[str], given: Mapping[str, Any]) -> None:
    if paths and "data.paths" in given:
        raise InputError("Both --data and data.paths are given: leave one out.")


def streams_of_files(config: Config, tokenizer: Tokenizer, purpose: Purpose = "evaluating") -> dict[str, Stream]:
    """Of a folder with splits, evaluating takes the validation split, or else the test split."""
    data = config.data
    # A typing error must not wait for the sources before it to be tokenized.
    located = {path: find(path, data, purpose=purpose) for path in data.paths}
    if purpose == "evaluating" and data.reader_version > 1:
        refuse_overlaps([piece for path, found in located.items() for piece in pieces_of(path, found, data)])
    for found in located.values():
        found.report()
    return {path: open_source(path, found, config, tokenizer) for path, found in located.items()}


def rows_of(streams: Mapping[str, Stream], config: Config, *, all_of_them: bool = True) -> dict[str, Samples]:
    """Unless `all_of_them` must have some, the sources without rows are left out."""
    found = {name: cut_into_rows(stream, config, partial=True) for name, stream in streams.items()}
    for name in (name for name, rows in found.items() if all_of_them and not rows.size):
        limits = [f"no example fits in {x.setting}={x.limit}" for x in left_out_of(found[name])]
        raise InputError(f"{name} has no token to score: {limits[0] if limits else 'it is too short'}.")
    if not any(rows.size for rows in found.values()):
        raise InputError("The run held out no validation data: give --data.")
    return {name: rows for name, rows in found.items() if rows.size}
