"""What a command shows on standard error while it works: the log, progress bars and the status of training."""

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

_MIN_SHOWN_DATA_WAIT = 0.05  # As a fraction of the step's time.
_log = logging.getLogger(__name__)


class _StderrHandler(logging.Handler):
    """Prints each message as it is, and marks warnings."""

    def emit(self, record: logging.LogRecord) -> None:
        """Prints a record on standard error, with the prefix "warning: " at that level or above."""
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        say(prefix + record.getMessage())


@contextlib.contextmanager
def showing_log() -> Iterator[None]:
    """Prints the logger `mxla` on standard error within the block, unless that logger already has a handler."""
    logger = logging.getLogger("mxla")
    previous_level = logger.level
    previous_propagate = logger.propagate
    handler = _StderrHandler()
    if not logger.handlers:
        logger.addHandler(handler)
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate


@contextlib.contextmanager
def progress_bar(name: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows a progress bar if standard error is a terminal. Yields a function that advances the bar by a count."""
    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, redirect_stdout=False)
    with bar if console.is_terminal else contextlib.nullcontext():
        yield functools.partial(bar.advance, bar.add_task(name, total=total))


class ProgressLine:
    """A context manager that shows the progress of a run of `steps` steps.

    A terminal gets one line that updates itself. A notebook gets a plot of the loss, which starts with the rows in the
    file `metrics`. Any other output gets a line for each logged step.
    """

    def __init__(self, steps: int, metrics: Path) -> None:
        console = Console(stderr=True)
        self._plot = None
        if console.is_jupyter:
            # Imported here, so that commands such as `mxla data prepare` need not wait for Jinja.
            from mxla.monitoring.metrics import read_metrics
            from mxla.monitoring.plot import LivePlot

            self._plot = LivePlot(read_metrics(metrics))
        self._shows_bar = console.is_terminal and _log.isEnabledFor(logging.WARNING)  # Only rank 0 logs.
        self._steps = steps
        self._status = ""  # Updated after every step.
        self._details = ""  # Updated after every logged step.
        self._bar = Progress(
            BarColumn(bar_width=16),
            TextColumn("{task.description}", markup=False),
            console=console,
            disable=not self._shows_bar,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("compiling", total=steps)

    def __enter__(self) -> Self:
        if self._shows_bar:
            with contextlib.suppress(OSError):  # The terminal may have been closed.
                self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._shows_bar:
            with contextlib.suppress(OSError):
                self._bar.stop()
        if self._plot:
            self._plot.draw(self._status, last=True)

    def update(self, step: int, loss: float, tokens_per_second: float, step_seconds: float) -> None:
        """Updates the status. Call it after every step."""
        eta = datetime.timedelta(seconds=round((self._steps - step) * step_seconds))
        self._status = f"step {step}/{self._steps}  loss {loss:.3f}  {tokens_per_second:,.0f} tokens/s  ETA {eta}"
        self._bar.update(self._task, completed=step, description=self._status + self._details)

    def log(self, row: dict[str, Any]) -> None:
        """Shows a row of metrics. Call it after `update`, on the steps that are logged."""
        # `live_fraction` is the fraction of the batch's tokens that count in the loss or, for BERT, are not padding.
        self._details = f"  live {row['live_fraction']:.0%}"
        for name, label in (("reward", "reward"), ("completion_length", "length"), ("reward_accuracy", "accuracy")):
            if row.get(name) is not None:
                self._details += f"  {label} {row[name]:.3g}"
        if row["mfu"]:
            self._details += f"  MFU {row['mfu']:.1%}"
        data_wait = row["data_wait_seconds"] / row["step_seconds"]
        if data_wait >= _MIN_SHOWN_DATA_WAIT:
            self._details += f"  waiting for data {min(data_wait, 1):.0%}"

        if self._plot:
            self._plot.add(row)
            self._plot.draw(self._status)
        elif not self._shows_bar:
            _log.info("%s%s", self._status, self._details)
        if row.get("eval_reward") is not None:
            _log.info("step %d  held-out reward %.3f", row["step"], row["eval_reward"])
        if "eval_loss" in row:
            eval_loss = math.nan if row["eval_loss"] is None else row["eval_loss"]  # None stands for "not finite".
            _log.info("step %d  validation loss %.3f", row["step"], eval_loss)
