"""The live progress line, and the log on standard error."""

import contextlib
import datetime
import functools
import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from mxla.cluster.output import say

_NOTABLE_WAIT = 0.05
_log = logging.getLogger(__name__)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        say(prefix + record.getMessage())


@contextlib.contextmanager
def showing_log() -> Iterator[None]:
    """Prints mxla's log, unless the program has given that logger a handler."""
    logger, handler = logging.getLogger("mxla"), _Handler()
    before = logger.level, logger.propagate
    if not logger.handlers:
        logger.addHandler(handler)
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]


@contextlib.contextmanager
def counting(name: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar in a terminal, and a function that advances it."""
    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, redirect_stdout=False)
    with bar if console.is_terminal else contextlib.nullcontext():
        yield functools.partial(bar.advance, bar.add_task(name, total=total))


class ProgressLine:
    """One line that updates itself in a terminal, a plot in a notebook, and elsewhere a line for each logged step."""

    def __init__(self, steps: int, metrics: Path) -> None:
        console = Console(stderr=True)
        self._plot = None
        if console.is_jupyter:
            from mxla.monitoring.live import LivePlot  # Here, so that preparing data need not wait for Jinja.
            from mxla.monitoring.metrics import read_metrics

            self._plot = LivePlot(read_metrics(metrics))
        self._live = console.is_terminal and _log.isEnabledFor(logging.WARNING)  # Only the first process logs.
        self._steps, self._status, self._details = steps, "", ""
        columns = BarColumn(bar_width=16), TextColumn("{task.description}", markup=False)
        self._progress = Progress(
            *columns, console=console, disable=not self._live, redirect_stdout=False, refresh_per_second=4
        )
        self._task = self._progress.add_task("compiling", total=steps)

    def __enter__(self) -> Self:
        if self._live:
            with contextlib.suppress(OSError):  # The terminal may have gone.
                self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self._progress.stop()
        if self._plot:
            self._plot.draw(self._status, last=True)

    def update(self, step: int, loss: float, tokens_per_second: float, step_seconds: float) -> None:
        left = datetime.timedelta(seconds=round((self._steps - step) * step_seconds))
        self._status = f"step {step}/{self._steps}  loss {loss:.3f}  {tokens_per_second:,.0f} tokens/s  ETA {left}"
        self._progress.update(self._task, completed=step, description=self._status + self._details)

    def log(self, row: dict[str, Any]) -> None:
        waiting = row["data_wait_seconds"] / row["step_seconds"]
        self._details = (
            f"  live {row['live_fraction']:.0%}"
            + (f"  MFU {row['mfu']:.1%}" if row["mfu"] else "")
            + (f"  waiting for data {min(waiting, 1):.0%}" if waiting >= _NOTABLE_WAIT else "")
        )
        if self._plot:
            self._plot.add(row)
            self._plot.draw(self._status)
        elif not self._live:
            _log.info("%s%s", self._status, self._details)
        if "eval_loss" in row:
            _log.info(
                "step %d  validation loss %.3f", row["step"], math.nan if row["eval_loss"] is None else row["eval_loss"]
            )
