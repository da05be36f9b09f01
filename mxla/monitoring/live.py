"""A plot of the loss that updates itself in a notebook while a run trains."""

import importlib
import time
from typing import Any

from mxla.monitoring.plot import Rows, losses

_MIN_REDRAW_SECONDS = 1.0


class LivePlot:
    """Collects rows of metrics, starting with a resumed run's `earlier` ones, and shows their losses in IPython."""

    def __init__(self, earlier: Rows) -> None:
        self._rows = list(earlier)
        self._display_handle: Any = None
        self._next_draw_time = 0.0

    def add(self, row: dict[str, Any]) -> None:
        self._rows.append(row)

    def draw(self, status: str, *, last: bool = False) -> None:
        """Redraws the plot with the title `status`, if a redraw is due or this is the `last`.

        Redraws are spaced so that they take at most a hundredth of the time, however long the run.
        """
        start = time.monotonic()
        if start < self._next_draw_time and not last:
            return
        if plot := losses(status, self._rows):
            if self._display_handle is None:
                self._display_handle = importlib.import_module("IPython.display").display(plot, display_id=True)
            else:
                self._display_handle.update(plot)
        draw_seconds = time.monotonic() - start
        self._next_draw_time = start + max(_MIN_REDRAW_SECONDS, 100 * draw_seconds)
