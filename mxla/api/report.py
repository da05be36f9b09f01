"""`mxla report`: summarizes a run from the files in its folder."""

from pathlib import Path

from mxla.api.run import Run
from mxla.checkpoint.run_folder import is_locked
from mxla.checkpoint.store import Store
from mxla.monitoring.report import Report


def report_of(path: Path) -> Report:
    """Reads the run folder at `path`: its settings, metrics, events and the steps of its checkpoints.

    The run may still be training. It then holds the folder's lock, and the report is marked as `live`.
    """
    run = Run(path)
    return Report(run.path, run.config, live=is_locked(run.path), checkpoints=Store(run.path).steps())
