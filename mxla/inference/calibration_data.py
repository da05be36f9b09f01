"""The batches that post-training quantization calibrates on and measures with."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mxla.checkpoint.source import SavedModel
from mxla.data.sampling.evaluation_data import WHOLE, rows_of, streams_of_files
from mxla.data.sampling.native_order import Chain
from mxla.data.sampling.rows import Batch, Sample, as_batch
from mxla.formats.loading import settings_of, tokenizer_of

_log = logging.getLogger(__name__)
_LONGEST = 512  # Tokens of a sample, unless train.seq_len is given.
_AT_ONCE = 4


def calibration_batches(
    source: SavedModel, paths: Sequence[str], count: int, given: Mapping[str, Any]
) -> tuple[list[Batch], list[Batch]]:
    """Spread evenly over the data. Every third is held out."""
    data = settings_of(source, given).data
    if not (paths := paths or data.paths):
        _log.warning("calibrating on Python's standard library: give --data with text like what the model will see")
    length: dict[str, Any] = {"train.seq_len": min(source.config.train.seq_len, _LONGEST), "train.rampup": None}
    if data.reader_version > 1:
        length["data.overlong"] = "truncate"
    config = settings_of(source, length, {"data": WHOLE | {"paths": paths or ["demo"]}}, given)
    streams = streams_of_files(config, tokenizer_of(source, config, given), "converting")
    chain = Chain(list(rows_of(streams, config).values()))
    numbers = np.linspace(0, chain.size, min(count, chain.size), endpoint=False, dtype=np.int64)
    rows = list(map(chain.row, numbers.tolist()))
    fitting, held_out = [x for n, x in enumerate(rows) if n % 3 != 1], rows[1::3]
    if len(rows) < count:
        _log.warning("the data has only %d samples of %d tokens", len(rows), config.train.seq_len)
    if not held_out:
        _log.warning("the perplexity is measured on the one sample that the scales are fitted to")

    def batches(rows: Sequence[Any]) -> list[Batch]:
        size = min(_AT_ONCE, len(fitting))
        empty = Sample(*(x[:0] for x in rows[0][:4]))
        parts = ([*part, *[empty] * (size - len(part))] for part in itertools.batched(rows, size))
        return [as_batch(part, config.train.seq_len, config.data) for part in parts]

    return batches(fitting), batches(held_out or fitting)
