"""What `mxla export` does."""

import itertools
import logging
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mxla.api.loading import only_settings, settings_of, tokenizer_of
from mxla.api.reading import OF_READING, WHOLE, require_one_choice_of_data, rows_of, streams_of_files
from mxla.checkpoint.huggingface.compressed import Kind, Quantization
from mxla.checkpoint.huggingface.export import export
from mxla.checkpoint.opening import open_model
from mxla.checkpoint.source import Source, Weights
from mxla.cluster.caches import use_compilation_cache
from mxla.cluster.devices import find_devices
from mxla.config.families import NAMES
from mxla.config.model import ModelConfig
from mxla.config.root import Overrides
from mxla.data.native_order import Chain
from mxla.data.rows import Batch, Row, as_batch
from mxla.errors import InputError
from mxla.inference.calibration import calibrate
from mxla.megatron.export import export as export_for_megatron
from mxla.monitoring.progress import counting

SAMPLES = 48
_LONGEST = 512  # Tokens of a sample, unless train.seq_len is given.
_AT_ONCE = 4
_log = logging.getLogger(__name__)


def export_model(
    model: str | os.PathLike[str],
    folder: Path,
    *,
    form: str = "hf",
    dtype: str | None = None,
    quantize: Kind | None = None,
    paths: Sequence[str] = (),
    samples: int | None = None,
    overrides: Overrides = (),
) -> dict[str, Any]:
    """The folder and, after quantizing, the perplexities."""
    if not quantize and (paths or samples):
        raise InputError("--data and --samples are for calibration, and need --quantize.")
    if quantize and form != "hf":
        raise InputError("--quantize writes a Hugging Face folder: leave out --format megatron.")
    command, allowed = (
        ("export --quantize", (*OF_READING, "train.seq_len")) if quantize else ("export", ["data.tokenizer"])
    )
    given, source = only_settings(overrides, command, *allowed), open_model(model)
    if source.config.model.has_own_blocks:
        raise InputError("No other library has a block of your own, so this model has no export.")
    if (quantize or form != "hf") and (family := source.config.model.family) != "decoder":
        raise InputError(f"Only a decoder can be quantized or written for Megatron, and this is {NAMES[family]}.")
    require_one_choice_of_data(paths, given)
    other = tokenizer_of(source, settings_of(source, given), given) if "data.tokenizer" in given else None
    report: dict[str, Any] = {"folder": str(folder)}

    def quantized(weights: Weights, exported: ModelConfig, family: str, dtype: str) -> Quantization:
        assert quantize
        # transformers cannot build its Mamba-2 class with that matrix packed.
        spared = ["mamba.down.weight"] * ((family, quantize) == ("mamba2", "int8"))
        fitting, held_out = _samples(source, paths, samples or SAMPLES, given)
        find_devices(local=True)
        use_compilation_cache()
        with counting("calibrating", len(exported.blocks) + 2) as advance:
            found = calibrate(
                weights,
                exported,
                dtype,
                kind=quantize,
                spared=spared,
                samples=fitting,
                held_out=held_out,
                advance=advance,
            )
        if not (found.before < 700 and found.after < 700):
            raise InputError(f"The loss is {found.before}, and {found.after} once quantized: the weights are damaged.")
        report.update(
            quantization=quantize,
            perplexity_before=math.exp(found.before),
            perplexity_after=math.exp(found.after),
            tokens=sum(int(batch["loss_mask"].sum()) for batch in held_out),
        )
        if found.after - found.before > math.log(1.05):
            _log.warning("the perplexity rises by more than 5%%: consider more --samples, or the other format")
        return found.quantization

    if form == "hf":
        export(source, folder, dtype, other, quantized if quantize else None)
    else:
        export_for_megatron(source, folder, dtype, other)
    return report


def _samples(
    source: Source, paths: Sequence[str], count: int, given: Mapping[str, Any]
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
        empty = Row(*(x[:0] for x in rows[0][:4]))
        parts = ([*part, *[empty] * (size - len(part))] for part in itertools.batched(rows, size))
        return [as_batch(part, config.train.seq_len, config.data) for part in parts]

    return batches(fitting), batches(held_out or fitting)
