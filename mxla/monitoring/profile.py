"""Profiles a range of training steps on every rank, and merges the traces into one timeline.

`log.profile_steps` turns it on, as `--profile` does in Megatron. A *span* is one timed event of a trace, such as a
kernel. `group.gather(what, value)` is a barrier that also collects the values on rank 0.
"""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from mxla.cluster.process_group import ProcessGroup
from mxla.cluster.timers import ANNOTATION
from mxla.monitoring.timeline import WINDOW, TraceSpan, read_spans, summary, write_timeline

# The merged timeline has an evenly spaced sample of the ranks: Perfetto holds a whole trace in the browser's memory.
_MAX_TIMELINE_RANKS = 16


@contextlib.contextmanager
def profiling(folder: Path, group: ProcessGroup) -> Iterator[list[dict[str, float]]]:
    """Traces the body of a `with` block, which every rank must enter.

    Each rank's trace goes to `folder/rank-N`, and the merged timeline to `folder/timeline.json.gz`. The list that is
    yielded starts empty. After the block, on rank 0, it holds each rank's seconds by activity: compute, exposed
    communication, data wait and idle. All ranks must see the same `folder`, since rank 0 reads their spans from it.

    An earlier trace in `folder/rank-N` is deleted. If the block raises, the list stays empty and nothing is merged.
    """
    rank_folder = folder / f"rank-{group.rank}"
    shutil.rmtree(rank_folder, ignore_errors=True)  # A resumed run may profile the same steps again.
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    summaries: list[dict[str, float]] = []
    with jax.profiler.trace(rank_folder, profiler_options=options):
        group.gather("the start of the profile")  # Hosts' clocks differ, so each counts its times from here.
        with jax.profiler.TraceAnnotation(ANNOTATION + WINDOW):  # Marks the part of the trace that is read.
            yield summaries

    trace_file = next(rank_folder.rglob("*.xplane.pb"))
    spans = read_spans(jax.profiler.ProfileData.from_file(str(trace_file)).planes)
    timeline_ranks = np.unique(np.linspace(0, group.size - 1, _MAX_TIMELINE_RANKS).round().astype(int)).tolist()
    if group.rank in timeline_ranks:
        (rank_folder / "spans.json").write_text(json.dumps(spans))
    summaries += group.gather("the reading of the profile", summary(spans))
    if group.rank == 0:
        _merge_timeline(folder, timeline_ranks)


def _merge_timeline(folder: Path, ranks: list[int]) -> None:
    """Joins these ranks' `spans.json` into one timeline, and deletes them."""
    files = {rank: folder / f"rank-{rank}" / "spans.json" for rank in ranks}
    spans = {rank: (TraceSpan(*fields) for fields in json.loads(file.read_text())) for rank, file in files.items()}
    write_timeline(folder / "timeline.json.gz", spans)
    for file in files.values():
        file.unlink()
