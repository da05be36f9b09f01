"""Opens the data on which a saved model is evaluated, or calibrated for quantization, and cuts it into rows.

A *source* is one entry of `data.paths`, a `Stream` is its tokens, and a *row* is one sequence of a batch. The
`SampleBuilder` holds the settings and the model's rules for cutting rows.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from mxla.config.run import DataConfig
from mxla.data.readers.files import Purpose
from mxla.data.sampling.builder import SampleBuilder
from mxla.data.sampling.rows import Samples, left_out_of
from mxla.data.store.overlaps import refuse_overlaps
from mxla.data.store.sources import find, open_source, source_parts
from mxla.data.store.stream import Stream
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError

# The `data` settings whose names start with one of these apply only to training.
_TRAINING_ONLY = ("weights", "validation", "split", "order", "samples", "added_tokens")
# The settings that say how files are read, which an evaluation may override.
READING_SETTINGS = tuple(f"data.{name}" for name in DataConfig.model_fields if not name.startswith(_TRAINING_ONLY))
# Overrides of the `data` section under which the user's files are read whole, whichever way the run drew its samples.
# `native` is mxla's own sample order, as opposed to Megatron's.
READ_WHOLE: dict[str, Any] = {"weights": [], "order": "native", "samples": None, "phases": [], "mask_end_loss": False}


def require_one_choice_of_data(paths: Sequence[str], given: Mapping[str, Any]) -> None:
    """Refuses `--data` paths together with a `data.paths` among the `given` settings."""
    if paths and "data.paths" in given:
        raise InputError("Both --data and data.paths are given: leave one out.")


def streams_of_files(
    builder: SampleBuilder, tokenizer: Tokenizer, purpose: Purpose = "evaluating"
) -> dict[str, Stream]:
    """Opens each of `data.paths` as a token stream, tokenizing raw text if needed.

    Of a folder with splits, the purpose "evaluating" takes the first there is of validation, test and train.
    "converting", which calibration gives, takes the train split or the only one.
    """
    data = builder.config.data
    # A typing error must not wait for the sources before it to be tokenized.
    located = {path: find(path, data, purpose=purpose) for path in data.paths}
    as_in_mxla_0_1 = data.reader_version == 1  # That release allowed sources that share documents.
    if purpose == "evaluating" and not as_in_mxla_0_1:
        refuse_overlaps([part for path, files in located.items() for part in source_parts(path, files, data)])
    for files in located.values():
        files.report()  # Logs which files are read and which are left out.
    return {path: open_source(path, files, builder, tokenizer) for path, files in located.items()}


def rows_of(streams: Mapping[str, Stream], builder: SampleBuilder, *, all_of_them: bool = True) -> dict[str, Samples]:
    """Cuts each stream into rows. A source without rows is an error if `all_of_them`, and else is left out.

    The result is never empty: if no source has a row, that is an `InputError` either way.
    """
    # `partial` keeps a last row that is not full.
    rows_by_source = {name: builder.cut_into_rows(stream, partial=True) for name, stream in streams.items()}
    for name, rows in rows_by_source.items():
        if all_of_them and not rows.size:
            limits = [f"no example fits in {left_out.setting}={left_out.limit}" for left_out in left_out_of(rows)]
            raise InputError(f"{name} has no token to score: {limits[0] if limits else 'it is too short'}.")
    if not any(rows.size for rows in rows_by_source.values()):
        # Only a run's own validation data comes without `all_of_them`.
        raise InputError("The run held out no validation data: give --data.")
    return {name: rows for name, rows in rows_by_source.items() if rows.size}
