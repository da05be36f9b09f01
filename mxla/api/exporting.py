"""What `mxla export` does."""

import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mxla.checkpoint.source import Weights
from mxla.cluster.caches import use_compilation_cache
from mxla.cluster.devices import find_devices
from mxla.config.families import NAMES
from mxla.config.model import ModelConfig
from mxla.config.root import Overrides
from mxla.data.sampling.evaluation_data import OF_READING, require_one_choice_of_data
from mxla.errors import InputError
from mxla.formats.huggingface.compressed import Kind, Quantization
from mxla.formats.huggingface.export import export
from mxla.formats.loading import only_settings, settings_of, tokenizer_of
from mxla.formats.megatron.export import export as export_for_megatron
from mxla.formats.opening import open_model
from mxla.inference.calibration import calibrate
from mxla.inference.calibration_data import calibration_batches
from mxla.monitoring.progress import counting

SAMPLES = 48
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
        fitting, held_out = calibration_batches(source, paths, samples or SAMPLES, given)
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
