"""Plots runs' metrics as an SVG image: for `Run.plot`, and as a notebook's live plot of the loss during training."""

import dataclasses
import functools
import importlib
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from mxla.errors import InputError
from mxla.monitoring import charts

type Rows = Sequence[Mapping[str, Any]]  # Rows of metrics.jsonl.

_MIN_REDRAW_SECONDS = 1.0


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


class LivePlot:
    """Collects rows of metrics, starting with a resumed run's `earlier` ones, and shows their losses in IPython."""

    def __init__(self, earlier: Rows) -> None:
        self._rows = list(earlier)
        self._display_handle: Any = None
        self._next_draw_time = 0.0

    def add(self, row: dict[str, Any]) -> None:
        """Keeps a row of metrics for the next `draw`."""
        self._rows.append(row)

    def draw(self, status: str, *, last: bool = False) -> None:
        """Redraws the plot with the title `status`, if a redraw is due or this is the `last`.

        Redraws are spaced so that they take at most a hundredth of the time, however long the run.
        """
        start = time.monotonic()
        if start < self._next_draw_time and not last:
            return
        if image := losses(status, self._rows):
            if self._display_handle is None:
                self._display_handle = importlib.import_module("IPython.display").display(image, display_id=True)
            else:
                self._display_handle.update(image)
        draw_seconds = time.monotonic() - start
        self._next_draw_time = start + max(_MIN_REDRAW_SECONDS, 100 * draw_seconds)
