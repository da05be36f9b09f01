"""Reads the batches on which post-training quantization is calibrated and then evaluated."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mxla.checkpoint.source import SavedModel
from mxla.data.sampling.evaluation_data import READ_WHOLE, rows_of, streams_of_files
from mxla.data.sampling.native_order import ConcatSamples
from mxla.data.sampling.rows import Batch, Sample, as_batch
from mxla.formats.loading import settings_of, tokenizer_of
from mxla.models.table import sample_builder

_MAX_SEQ_LEN = 512  # Unless the user sets train.seq_len.
_BATCH_SIZE = 4
_log = logging.getLogger(__name__)


def calibration_batches(
    source: SavedModel, paths: Sequence[str], num_samples: int, user_settings: Mapping[str, Any]
) -> tuple[list[Batch], list[Batch]]:
    """Returns the calibration batches and the held-out batches, from samples spread evenly over the data.

    Every third sample is held out. The data is `paths`, or else the model's own training data, or else the demo text.
    """
    data = settings_of(source, user_settings).data
    paths = paths or data.paths
    if not paths:
        _log.warning("calibrating on Python's standard library: give --data with text like what the model will see")
    defaults: dict[str, Any] = {"train.seq_len": min(source.config.train.seq_len, _MAX_SEQ_LEN), "train.rampup": None}
    if data.reader_version > 1:
        defaults["data.overlong"] = "truncate"
    config = settings_of(source, defaults, {"data": READ_WHOLE | {"paths": paths or ["demo"]}}, user_settings)

    builder = sample_builder(config)
    streams = streams_of_files(builder, tokenizer_of(source, config, user_settings), "converting")
    dataset = ConcatSamples(list(rows_of(streams, builder).values()))
    indices = np.linspace(0, dataset.size, min(num_samples, dataset.size), endpoint=False, dtype=np.int64)
    samples = [dataset.row(index) for index in indices.tolist()]
    calibration = [sample for index, sample in enumerate(samples) if index % 3 != 1]
    held_out = samples[1::3]
    if len(samples) < num_samples:
        _log.warning("the data has only %d samples of %d tokens", len(samples), config.train.seq_len)
    if not held_out:
        _log.warning("the perplexity is measured on the one sample that the scales are fitted to")
    batch_size = min(_BATCH_SIZE, len(calibration))

    def as_batches(samples: Sequence[Any]) -> list[Batch]:
        """Pads the last batch with empty samples, so that only one shape is compiled."""
        empty = Sample(*(field[:0] for field in samples[0][:4]))
        batches = []
        for group in itertools.batched(samples, batch_size):
            padding = [empty] * (batch_size - len(group))
            batches.append(as_batch([*group, *padding], config.train.seq_len, config.data))
        return batches

    return as_batches(calibration), as_batches(held_out or calibration)
