"""The jobs of `make gpu-tune`, and the table that their results give."""

import dataclasses
import datetime
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.gpu.check import kernel_job, step_job
from benchmarks.gpu.jobs import PASSED, Job, Results
from benchmarks.gpu.kernel_list import SWEEPS, is_beyond_hopper
from benchmarks.gpu.machine import Machine
from benchmarks.step_sizes import OPTIONS_GIB
from mxla.kernels.tuning import table_path

KERNEL_GAIN, STEP_GAIN = 1.02, 1.01  # A candidate that wins by less may owe it to noise.
DEFAULTS = "defaults"
XLA_OPTIONS: list[dict[str, Any]] = [
    {"xla_gpu_enable_triton_gemm": True},
    {"xla_gpu_experimental_enable_fusion_autotuner": False},
    {"xla_gpu_dot_merger_threshold_mb": 0},
]


def label(parameters: Mapping[str, Any]) -> str:
    return "+".join(f"{name}={value}" for name, value in parameters.items()) or DEFAULTS


def jobs(here: Machine) -> list[Job]:
    """A kernel's candidates wait for its defaults, and are skipped if those are broken. A rehearsal tries only two."""
    sweeps = {name: candidates for name, candidates in SWEEPS.items() if candidates}
    if here.capability == 9:  # A Hopper GPU has kernels of its own.
        sweeps = {name: candidates for name, candidates in sweeps.items() if not is_beyond_hopper(name)}
    if not here.gpu:
        sweeps = {"moe_product": sweeps["moe_product"][:1]}
    found = [kernel_job(f"kernels/{name}/{DEFAULTS}", name, {}) for name in sweeps]
    for name, candidates in sweeps.items():
        for parameters in candidates:
            job = kernel_job(f"kernels/{name}/{label(parameters)}", name, parameters)
            found.append(dataclasses.replace(job, needs=(f"kernels/{name}/{DEFAULTS}",)))
    for options in [{}, *XLA_OPTIONS][: None if here.gpu else 2]:
        job = step_job(here, f"xla/{label(options)}", "benchmarks.gpu_step:with_options", OPTIONS_GIB, options=options)
        needs = tuple(f"{pattern}/{DEFAULTS}" for pattern in job.needs)
        found.append(dataclasses.replace(job, needs=needs))
    return [dataclasses.replace(job, benchmark=True) for job in found]


def write_table(results: Results, here: Machine, out: Path) -> list[str]:
    """Into `out` and, from a real GPU, into the package. What was not measured stays as it was. Returns the changes."""
    path = table_path(here.kind)
    table = json.loads(path.read_text()) if here.gpu and path.exists() else {"kernels": {}, "xla_options": {}}
    lines = []
    gains = table.get("gains", {})
    choices = [(table["kernels"], name, name, _best_parameters(name, results)) for name in SWEEPS]
    choices.append((table["xla_options"], here.versions["jax"], "xla", _best_options(results)))
    for section, key, name, choice in choices:
        if choice is not None:
            parameters, gain = choice
            section.pop(key, None)
            gains.pop(name, None)
            if parameters:
                section[key] = parameters
                gains[name] = round(gain, 3)
            lines.append(
                f"{name}: {label(parameters)}" + (f", {gain:.2f}x the speed of the defaults" if parameters else "")
            )
    if not lines:
        return ["No table is written: no candidate has been compared with its defaults."]
    measured = {"device": here.kind, "date": datetime.date.today().isoformat(), "versions": dict(here.versions)}
    text = json.dumps(table | {"gains": gains, "measured": measured}, indent=1) + "\n"
    (out / path.name).write_text(text)
    if not here.gpu:
        return [*lines, f"The table is {path.name} in the folder below. A rehearsal's does not go into the package."]
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return [f"Wrote mxla/kernels/tuned/{path.name}, and a copy below. docs/gpu-check.md says how to check it.", *lines]


def _rows(name: str, results: Results) -> list[dict[str, Any]]:
    return results[name].rows if results[name].status == PASSED else []


def _best(gains: list[tuple[dict[str, Any], float]], least: float) -> tuple[dict[str, Any], float] | None:
    """None if nothing was compared, and no parameters if the defaults stay."""
    if not gains:
        return None
    best = max(gains, key=lambda pair: pair[1])
    return best if best[1] >= least else ({}, 1.0)


def _best_parameters(name: str, results: Results) -> tuple[dict[str, Any], float] | None:
    gains = [(x, row["gain"]) for x in SWEEPS[name] for row in _rows(f"kernels/{name}/{label(x)}", results)]
    return _best(gains, KERNEL_GAIN)


def _best_options(results: Results) -> tuple[dict[str, Any], float] | None:
    """A candidate counts with the lesser of its gains, and only if its losses and gradient norms are the defaults'."""
    defaults = _rows(f"xla/{DEFAULTS}", results)
    gains = []
    for options in XLA_OPTIONS if defaults else ():
        pairs = list(zip(_rows(f"xla/{label(options)}", results), defaults, strict=False))
        if pairs and all(_agree(*pair) for pair in pairs):
            gains.append((options, min(row["tokens/s"] / default["tokens/s"] for row, default in pairs)))
    return _best(gains, STEP_GAIN)


def _agree(row: Mapping[str, Any], default: Mapping[str, Any]) -> bool:
    limits = {"loss": 2e-3, "grad_norm": 2e-2}
    return all(abs(row[name] - default[name]) <= limit * default[name] for name, limit in limits.items())
