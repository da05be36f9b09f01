"""`mxla data show`: prints the batch of one step of a run as text."""

from collections.abc import Iterator
from pathlib import Path

from mxla.api.run import Run
from mxla.training.batch_display import step_as_text


def batch_as_text(path: Path, step: int) -> Iterator[str]:
    """Yields the lines that show the batch of `step` in the run folder `path`. Steps count from 1.

    Each sequence is decoded, with its data source and with the tokens that count in the loss marked.
    """
    run = Run(path)
    yield from step_as_text(run.path, run.config, step)
