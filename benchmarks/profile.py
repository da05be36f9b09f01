"""A step's time on the device, summed by kernel."""

import collections
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from benchmarks.measure import alone
from mxla.cluster.timers import ANNOTATION
from mxla.monitoring.timeline import WINDOW, read_spans

_STEPS = 2


def by_kernel(step: Callable[[], Any]) -> dict[str, float]:
    """Milliseconds a step, longest first. Kernels whose names differ only in XLA's numbering count as one."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(step())  # The first step under the profiler pays for its start.
            with alone(60), jax.profiler.TraceAnnotation(ANNOTATION + WINDOW):
                jax.block_until_ready([step() for _ in range(_STEPS)])
        spans = read_spans(jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb")))).planes)
    totals: collections.Counter[str] = collections.Counter()
    for span in spans:
        if span.kind != "host":
            totals[re.sub(r"([._]\d+)+$|_mosaic_gpu_kernel.*", "", span.name)[:100]] += (span.stop - span.start) / 1e3
    if not totals:
        raise RuntimeError("the profile holds no kernel: JAX's profiler needs CUPTI")
    return {name: round(total / _STEPS, 4) for name, total in totals.most_common()}
