"""The tables that `make gpu-tune` measures: one JSON file for each GPU model, in `tuned/`.

A table holds the kernel parameters and XLA options that beat the defaults in the source. Without one, those defaults
apply. The Pallas kernels and the choice of compiler options read it for their `Target`, the device to compile for.

A file has the form `{"kernels": {KERNEL: {PARAMETER: value}}, "xla_options": {JAX_VERSION: {OPTION: value}}}`.
"""

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from mxla.cluster.gpus import find_gpu
from mxla.kernels.target import Target

TABLES = Path(__file__).with_name("tuned")


class TuningTable(NamedTuple):
    """What was measured to be fastest on one GPU model."""

    kernels: Mapping[str, Mapping[str, Any]] = {}  # The parameters of each kernel, by its name.
    xla_options: Mapping[str, Any] = {}


def table_path(kind: str) -> Path:
    """Returns the table's file for JAX's `device_kind`. Variants such as H100 SXM and PCIe share one."""
    known_gpu = find_gpu(kind)
    name = known_gpu.name if known_gpu else "-".join(re.findall(r"\w+", kind.removeprefix("NVIDIA ")))
    return TABLES / f"{name}.json"


def table_for(target: Target) -> TuningTable:
    """Returns the target's tuned table, which is empty for a CPU or a GPU that has none."""
    return read_table(table_path(target.kind)) if target.gpu else TuningTable()


@functools.cache
def read_table(path: Path) -> TuningTable:
    """Reads a table, with only the XLA options that were measured on the installed JAX."""
    if not path.exists():
        return TuningTable()
    stored = json.loads(path.read_text())
    # XLA refuses an option that it does not know, so options hold only for the JAX that they were measured with.
    return TuningTable(stored["kernels"], stored["xla_options"].get(jax.__version__, {}))
