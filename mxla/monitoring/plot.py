"""A chart of runs' metrics, as a picture of its own."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from mxla.errors import InputError
from mxla.monitoring import charts

type Rows = Sequence[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Plot:
    svg: str = dataclasses.field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        if Path(path).suffix.lower() != ".svg":
            raise InputError(f"A plot is saved as SVG, and {path} does not end in .svg.")
        Path(path).expanduser().write_text(self.svg, encoding="utf-8")

    def _repr_svg_(self) -> str:
        return self.svg


@functools.cache
def _template() -> jinja2.Template:
    return jinja2.Template(Path(__file__).with_suffix(".svg").read_text(), autoescape=True)


def plot(title: str, lines: Mapping[str, tuple[Rows, str]]) -> Plot | None:
    """Each line is a field of some rows. None if none has a value."""
    rows = [{"step": row["step"], f"={x}": row.get(field)} for x, (own, field) in lines.items() for row in own]
    chart = charts.chart(title, rows, {f"={label}": label for label in lines})
    return chart and Plot(_template().render(chart=chart, width=charts.WIDTH, height=charts.HEIGHT))


def losses(title: str, rows: Rows) -> Plot | None:
    return plot(title, {"training": (rows, "loss"), "validation": (rows, "eval_loss")})
