"""`mxla eval`."""

import json
from typing import Annotated

from typer import Option

from mxla.cli.options import AsJson, ModelName, Settings, TokenizerName, overrides


def evaluate(
    model: ModelName,
    settings: Settings = None,
    data: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="A source to score whole. Repeatable.  [default: the run's validation data]"),
    ] = None,
    tokenizer: TokenizerName = None,
    as_json: AsJson = False,
) -> None:
    """Print a model's loss, perplexity, bits per byte and, on conversations, its share of right answers."""
    from mxla.api import evaluation
    from mxla.data.sampling.show import printable
    from mxla.monitoring.progress import showing_log

    with showing_log():
        result = evaluation.evaluate(model, data or [], overrides(settings, tokenizer))
    if as_json:
        print(json.dumps(result))
        return
    graded = "accuracy" in result
    print(f"{'loss':>8} {'perplexity':>12} {'bits/byte':>10}{'   accuracy' * graded} {'tokens':>14}  source")
    for row in result["sources"] + [result | {"source": "all"}] * (len(result["sources"]) > 1):
        names = "loss", "perplexity", "bits_per_byte", "accuracy"
        loss, perplexity, bits, accuracy = ("-" if row.get(name) is None else f"{row[name]:.4f}" for name in names)
        figures = f"{loss:>8} {perplexity:>12} {bits:>10}" + f" {accuracy:>10}" * graded
        print(f"{figures} {row['tokens']:>14,}  {printable(row['source'])}")
