"""Plots runs' metrics as a standalone SVG image, for `Run.plot` and for notebooks."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from mxla.errors import InputError
from mxla.monitoring import charts

type Rows = Sequence[Mapping[str, Any]]  # Rows of metrics.jsonl.


@dataclasses.dataclass(frozen=True)
class Plot:
    """An SVG image. A notebook shows it, and `save` writes it to a file."""

    svg: str = dataclasses.field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the image to `path`, which must end in .svg."""
        if Path(path).suffix.lower() != ".svg":
            raise InputError(f"A plot is saved as SVG, and {path} does not end in .svg.")
        Path(path).expanduser().write_text(self.svg, encoding="utf-8")

    def _repr_svg_(self) -> str:
        return self.svg


@functools.cache
def _template() -> jinja2.Template:
    return jinja2.Template(Path(__file__).with_suffix(".svg").read_text(), autoescape=True)


def plot(title: str, lines: Mapping[str, tuple[Rows, str]]) -> Plot | None:
    """Plots lines against the step. `lines` maps a label to rows and their field. Returns None if all are empty."""
    all_rows = []
    labels = {}
    for label, (rows, field) in lines.items():
        key = f"={label}"  # The prefix keeps a line that is labelled "step" apart from the step itself.
        labels[key] = label
        all_rows += [{"step": row["step"], key: row.get(field)} for row in rows]
    chart = charts.chart(title, all_rows, labels)
    if chart is None:
        return None
    return Plot(_template().render(chart=chart, width=charts.WIDTH, height=charts.HEIGHT))


def losses(title: str, rows: Rows) -> Plot | None:
    """Plots one run's training and validation loss. Returns None if it has neither yet."""
    return plot(title, {"training": (rows, "loss"), "validation": (rows, "eval_loss")})
