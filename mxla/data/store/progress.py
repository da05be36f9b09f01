"""Shows how far tokenizing has come."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

_QUIET_SECONDS = 10
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def preparing(name: str) -> Iterator[Callable[[int, int, int], None]]:
    """A live line in a terminal; elsewhere, a line of the log now and then."""
    console, shown = Console(stderr=True), time.monotonic()
    columns = BarColumn(16), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    bar = Progress(*columns, TextColumn("{task.description}"), console=console, transient=True, redirect_stdout=False)
    task = bar.add_task("", total=None)

    def update(read: int, size: int, tokens: int) -> None:
        nonlocal shown
        bar.update(task, completed=read, total=size, description=f"{tokens:,} tokens")
        if not console.is_terminal and time.monotonic() - shown >= _QUIET_SECONDS:
            _log.info("tokenizing %s: %.0f%%, %s tokens", name, 100 * read / max(size, 1), f"{tokens:,}")
            shown = time.monotonic()

    with bar if console.is_terminal and _log.isEnabledFor(logging.WARNING) else contextlib.nullcontext():
        yield update
