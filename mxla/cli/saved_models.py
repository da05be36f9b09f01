"""The commands that take a saved model: `mxla eval`, `export` and `average`.

A command's docstring and the `help` of its options are what `--help` shows. A command imports the library inside its
function, so that `--help` does not wait for JAX. `main.py` registers the functions with Typer.

`model` is a run folder, a Hugging Face or Megatron folder, or a Hub name. `settings` are the `section.key=value`
arguments, and `overrides` adds any `--tokenizer` to them.

Where an option defaults to None, the library chooses the value, and the `[default: ...]` in its help only repeats that
choice: see `inference/quantizer.py` for the sizes of `export`.
"""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from mxla.cli.options import AsJson, ModelName, Settings, TokenizerName, overrides
from mxla.errors import InputError

# The columns of `mxla eval`'s table: each one's key in the result, with its heading and its width.
_SCORE_COLUMNS = {
    "loss": ("loss", 8),
    "perplexity": ("perplexity", 12),
    "bits_per_byte": ("bits/byte", 10),
    "accuracy": ("accuracy", 10),
}


def evaluate(
    model: ModelName,
    settings: Settings = None,
    data: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="A dataset to evaluate in full. Repeatable.  [default: the run's validation data]"),
    ] = None,
    tasks: Annotated[
        list[str] | None,
        Option(metavar="NAME,...", help="Tasks of lm-evaluation-harness to score, as names or YAML files."),
    ] = None,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="The most examples of each task.")] = None,
    tokenizer: TokenizerName = None,
    as_json: AsJson = False,
) -> None:
    """Print a model's loss, perplexity and bits per byte, and on conversations the share of answers it gets right."""
    from mxla.api import evaluation
    from mxla.monitoring.progress import showing_log

    if (tasks and data) or (limit and not tasks):
        raise InputError("Give --data, or --tasks with any --limit: the two are scored apart.")
    # The harness and its tasks may print, and standard output is for the result alone.
    with showing_log(), contextlib.redirect_stdout(sys.stderr):
        if tasks:
            names = [name.strip() for listed in tasks for name in listed.split(",")]
            result = evaluation.evaluate_tasks(model, names, limit, overrides(settings, tokenizer))
        else:
            result = evaluation.evaluate(model, data or [], overrides(settings, tokenizer))
    if as_json:
        print(json.dumps(result))
    elif tasks:
        for task, metrics in result["tasks"].items():
            for metric, value in metrics.items():
                print(f"{value:12.4f}  {task} {metric}")
    else:
        _print_scores(result)


def _print_scores(result: dict[str, Any]) -> None:
    """Prints a row for each dataset and, if there are several, one for all together.

    `result` is what `--json` prints: `tokens` and the scores over all datasets, and under `sources` the same for each
    dataset, with its name as `source`.
    """
    from mxla.data.sampling.show import printable

    columns = dict(_SCORE_COLUMNS)
    if "accuracy" not in result:
        del columns["accuracy"]
    rows = list(result["sources"])
    if len(rows) > 1:
        rows.append(result | {"source": "all"})

    headings = [heading.rjust(width) for heading, width in columns.values()]
    print(f"{' '.join(headings)} {'tokens':>14}  source")
    for row in rows:
        cells = []
        for key, (_, width) in columns.items():
            cell = "-" if row.get(key) is None else f"{row[key]:.4f}"
            cells.append(cell.rjust(width))
        print(f"{' '.join(cells)} {row['tokens']:>14,}  {printable(row['source'])}")


def export(
    model: ModelName,
    folder: Annotated[Path, Argument(metavar="DIR", help="The output folder, which must be new or empty.")],
    settings: Settings = None,
    form: Annotated[
        Literal["hf", "megatron", "peft"],
        Option("--format", help="The format: Hugging Face, Megatron, or only the LoRA adapters for PEFT."),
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
    """Export a model for transformers, serving engines or Megatron, with any LoRA adapters merged, or those alone."""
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


def average(
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help="The models. RUN/checkpoints/STEP names one step of a run.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The output folder, which must be new or empty.")],
    running: Annotated[
        bool, Option("--running", help="Take each run's moving average (optimizer.average_decay) as its weights.")
    ] = False,
) -> None:
    """Average the weights of several models or checkpoints, into a model that every command opens."""
    from mxla.formats import averaging
    from mxla.formats.opening import open_model
    from mxla.monitoring.progress import showing_log

    if len(models) == 1 and not running:
        raise InputError("An average needs two models, such as RUN/checkpoints/*, or --running.")
    with showing_log():
        averaging.average(list(map(open_model, models)), out.expanduser(), running=running)
