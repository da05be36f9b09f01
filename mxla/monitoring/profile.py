"""Profiles a stretch of steps on every rank."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from mxla.cluster.process_group import ProcessGroup
from mxla.cluster.timers import ANNOTATION
from mxla.monitoring.timeline import WINDOW, Span, read_spans, summary, write_timeline

_MERGED = 16  # Ranks in the timeline, evenly spread. Perfetto holds a whole trace in the browser's memory.


@contextlib.contextmanager
def profiling(folder: Path, group: ProcessGroup) -> Iterator[list[dict[str, float]]]:
    """Afterwards, on the first process, the list holds each rank's summary."""
    own, options, summaries = folder / f"rank-{group.rank}", jax.profiler.ProfileOptions(), list[dict[str, float]]()
    options.python_tracer_level = 0
    shutil.rmtree(own, ignore_errors=True)  # A resume may take these steps again.
    with jax.profiler.trace(own, profiler_options=options):
        group.gather("the start of the profile")  # Hosts' clocks differ, so each counts from here.
        with jax.profiler.TraceAnnotation(ANNOTATION + WINDOW):
            yield summaries
    spans = read_spans(jax.profiler.ProfileData.from_file(str(next(own.rglob("*.xplane.pb")))).planes)
    merged = np.unique(np.linspace(0, group.size - 1, _MERGED).round().astype(int)).tolist()
    if group.rank in merged:
        (own / "spans.json").write_text(json.dumps(spans))
    summaries += group.gather("the reading of the profile", summary(spans))
    if group.rank == 0:
        files = {rank: folder / f"rank-{rank}" / "spans.json" for rank in merged}
        write_timeline(
            folder / "timeline.json.gz",
            {rank: (Span(*span) for span in json.loads(file.read_text())) for rank, file in files.items()},
        )
        for file in files.values():
            file.unlink()
