"""`mxla export`: writes a saved model for other libraries, and can quantize it."""

import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from mxla.cli.options import AsJson, ModelName, Settings, TokenizerName, overrides


def export(
    model: ModelName,
    folder: Annotated[Path, Argument(metavar="DIR", help="The output folder, which must be new or empty.")],
    settings: Settings = None,
    form: Annotated[
        Literal["hf", "megatron"], Option("--format", help="The checkpoint format: Hugging Face or Megatron.")
    ] = "hf",
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        Option(help="The weights' type.  [default: a run's compute type, or the type that an import was stored in]"),
    ] = None,
    quantize: Annotated[
        Literal["fp8", "int8"] | None,
        Option(help="Quantize weights and activations to FP8, or only the weights to INT8."),
    ] = None,
    data: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="Calibration data for --quantize.  [default: a run's own data, else `demo`]"),
    ] = None,
    samples: Annotated[
        int | None,
        Option(min=2, max=2**16, metavar="N", help="Calibration samples. A third is held out.  [default: 48]"),
    ] = None,
    tokenizer: TokenizerName = None,
    as_json: AsJson = False,
) -> None:
    """Export a model for transformers, serving engines or Megatron. Any LoRA adapters are merged into the weights."""
    from mxla.api.exporting import export_model
    from mxla.monitoring.progress import showing_log

    with showing_log():
        report = export_model(
            model,
            folder.expanduser(),
            form=form,
            dtype=dtype,
            quantize=quantize,
            paths=data or (),
            samples=samples,
            overrides=overrides(settings, tokenizer),
        )
    if as_json:
        print(json.dumps(report))
    elif quantize:
        before = report["perplexity_before"]
        after = report["perplexity_after"]
        change = f"{after / before - 1:+.2%}, on {report['tokens']:,} tokens"
        print(f"perplexity {before:.4f} before, {after:.4f} after ({change})")
