"""The tables that `make gpu-tune` measures: one JSON file for each GPU model, in `tuned/`.

A table holds only what beat the defaults in the kernels' source. Without one, those defaults apply.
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
    """Returns the table's file for a device kind. Variants of a model, such as H100 SXM and PCIe, share one."""
    row = find_gpu(kind)
    name = row.name if row else "-".join(re.findall(r"\w+", kind.removeprefix("NVIDIA ")))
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
