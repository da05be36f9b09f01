"""`mxla eval`: scores a saved model on a dataset."""

import json
from typing import Annotated, Any

from typer import Option

from mxla.cli.options import AsJson, ModelName, Settings, TokenizerName, overrides

# The table's columns of scores: each one's key in the result, with its heading and its width.
_COLUMNS = {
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
    tokenizer: TokenizerName = None,
    as_json: AsJson = False,
) -> None:
    """Print a model's loss, perplexity and bits per byte, and on conversations the share of answers it gets right."""
    from mxla.api import evaluation
    from mxla.monitoring.progress import showing_log

    with showing_log():
        result = evaluation.evaluate(model, data or [], overrides(settings, tokenizer))
    if as_json:
        print(json.dumps(result))
    else:
        _print_table(result)


def _print_table(result: dict[str, Any]) -> None:
    """Prints a row for each dataset and, if there are several, one for all together."""
    from mxla.data.sampling.show import printable

    columns = dict(_COLUMNS)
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
