"""`mxla export`: writes a saved model in Hugging Face's or Megatron's format, or its adapters in PEFT's."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mxla.config.root import Overrides
from mxla.data.sampling.evaluation_data import READING_SETTINGS, require_one_choice_of_data
from mxla.errors import InputError
from mxla.formats.huggingface.compressed import QuantizedDtype
from mxla.formats.huggingface.export import export
from mxla.formats.huggingface.peft_export import export as export_adapters
from mxla.formats.loading import parse_allowed_overrides, settings_of, tokenizer_of
from mxla.formats.megatron.export import export as export_for_megatron
from mxla.formats.opening import open_model
from mxla.inference.quantizer import Quantizer
from mxla.models.table import model_family


def export_model(
    model: str | os.PathLike[str],
    folder: Path,
    *,
    form: str = "hf",
    dtype: str | None = None,
    quantize: QuantizedDtype | None = None,
    paths: Sequence[str] = (),
    samples: int | None = None,
    overrides: Overrides = (),
) -> dict[str, Any]:
    """Writes `model` to `folder`, which must be new or empty, in the format `form`: "hf", "megatron" or "peft".

    `model` is a run folder, a Hugging Face or Megatron folder, or a Hub name. `dtype` is the type of the written
    weights. With `quantize` ("fp8" or "int8"), the scales are calibrated on `samples` samples of the data at `paths`.
    `overrides` may replace the tokenizer and, with `quantize`, say how that data is read.

    Returns a report with the folder and, after quantizing, the perplexity before and after.
    """
    if not quantize and (paths or samples):
        raise InputError("--data and --samples are for calibration, and need --quantize.")
    if quantize and form != "hf":
        raise InputError(f"--quantize writes a Hugging Face folder: leave out --format {form}.")
    # After the command's name, for its error message, come the only settings that may be overridden.
    if quantize:
        user_settings = parse_allowed_overrides(overrides, "export --quantize", *READING_SETTINGS, "train.seq_len")
    elif form == "peft":
        user_settings = parse_allowed_overrides(overrides, "export --format peft", "checkpoint.start_from")
    else:
        user_settings = parse_allowed_overrides(overrides, "export", "data.tokenizer")

    source = open_model(model)
    if source.config.model.has_custom_blocks:
        raise InputError("No other library has a block of your own, so this model has no export.")
    family = model_family(source.config.model)  # The kind of model: decoder, BERT, T5, RETRO or vision-language.
    if (quantize and not family.supports_quantization) or (form == "megatron" and not family.supports_megatron_export):
        raise InputError(f"Only a decoder can be quantized or written for Megatron, and this is {family.title}.")
    require_one_choice_of_data(paths, user_settings)
    new_tokenizer = None
    if "data.tokenizer" in user_settings:
        new_tokenizer = tokenizer_of(source, settings_of(source, user_settings), user_settings)

    report: dict[str, Any] = {"folder": str(folder)}
    if quantize:
        quantizer = Quantizer(source, quantize, paths, samples, user_settings)
        export(source, folder, dtype, new_tokenizer, quantizer)
        report |= quantizer.report
    elif form == "hf":
        export(source, folder, dtype, new_tokenizer)
    elif form == "peft":
        export_adapters(source, folder, dtype, user_settings.get("checkpoint.start_from"))
    else:
        export_for_megatron(source, folder, dtype, new_tokenizer)
    return report
