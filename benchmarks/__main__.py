"""Runs each case in a process of its own, with a time limit, and writes the results as JSON and as a chart."""

import argparse
import datetime
import functools
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import (
    attention,
    chart,
    compiled,
    cpu,
    data,
    deltanet,
    experts,
    generation,
    gpu_step,
    mamba,
    planner,
    post_training,
    roofline,
    scaled,
    serving,
)
from benchmarks.measure import Row
from mxla.cluster.caches import use_compilation_cache
from mxla.cluster.devices import find_devices, installed, nvidia_gpus
from mxla.cluster.gpus import GPUS


class Case(NamedTuple):
    device: str
    seconds: int  # The time limit.
    rows: Callable[..., Iterator[Row]]


CASES = {
    "attention": Case("gpu", 120, attention.against_cudnn),
    "grouped-matmul": Case("gpu", 60, experts.grouped_matmul),
    "moe-layer": Case("gpu", 120, experts.layer),
    "scan": Case("gpu", 60, mamba.against_xla),
    "deltanet": Case("gpu", 60, deltanet.against_xla),
    "gpt2": Case("gpu", 300, functools.partial(gpu_step.against_pytorch, "gpt2-124m", packed=False)),
    "llama": Case("gpu", 300, functools.partial(gpu_step.against_pytorch, "llama3.2-1b", packed=False)),
    "llama-packed": Case("gpu", 300, functools.partial(gpu_step.against_pytorch, "llama3.2-1b", packed=True)),
    "llama-fp8": Case("gpu", 400, gpu_step.fp8_against_bfloat16),
    "decode": Case("gpu", 150, generation.against_memory),
    "cuda-graphs": Case("gpu", 200, gpu_step.cuda_graphs),
    "dpo-gpu": Case("gpu", 300, functools.partial(post_training.against_cross_entropy, "dpo")),
    "distillation-gpu": Case("gpu", 300, functools.partial(post_training.against_cross_entropy, "distill")),
    "grpo-gpu": Case("gpu", 400, post_training.grpo_phases),
    "cpu-step": Case("cpu", 600, cpu.against_transformers),
    "generation": Case("cpu", 1200, generation.against_transformers),
    "engine-host": Case("cpu", 300, generation.host_time),
    "prefix-cache": Case("cpu", 1200, serving.prefix_cache),
    "json-schema": Case("cpu", 600, serving.json_schema),
    "speculation": Case("cpu", 900, serving.speculation),
    "dpo": Case("cpu", 600, post_training.dpo),
    "distillation": Case("cpu", 600, post_training.distillation),
    "grpo": Case("cpu", 1200, post_training.grpo),
    "experts": Case("cpu", 600, experts.more_experts),
    "lengths": Case("cpu", 600, mamba.lengths),
    "loop": Case("cpu", 900, cpu.whole_loop),
    "checkpoint": Case("cpu", 600, cpu.checkpoint),
    "prepare": Case("cpu", 1200, data.prepare),
    "indices": Case("cpu", 900, data.indices),
    "packing": Case("cpu", 600, data.packing),
    "compiled": Case("cpu", 900, compiled.for_h100s),
    "compiled-post-training": Case("cpu", 900, post_training.for_h100s),
    "scaled": Case("cpu", 900, scaled.for_many_h100s),
    "roofline": Case("cpu", 900, roofline.against_targets),
    "plan-memory": Case("cpu", 2400, planner.memory),
    "plan-speed": Case("cpu", 60, planner.speed),
}


def measure(name: str, report: Path, gpu: str | None) -> None:
    device = find_devices()[0]
    use_compilation_cache()
    rows = []
    for row in CASES[name].rows(GPUS[gpu]) if gpu else CASES[name].rows():
        print(row, flush=True)
        rows.append(row.as_json())
        report.write_text(json.dumps({"device": device.device_kind, "rows": rows}))


def run(name: str, seconds: float, gpu: str | None = None) -> dict[str, Any]:
    """A case that fails or hangs keeps the rows that it has finished."""
    # PyTorch shares the GPU, so JAX takes memory as it needs it.
    memory = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.92"}
    environment = os.environ | (
        memory if CASES[name].device == "gpu" else {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    )
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        start = time.monotonic()
        command = [sys.executable, "-m", "benchmarks", name, "--in-process", "--out", report]
        if gpu:
            command += ["--gpu", gpu]
        try:
            status = subprocess.run(command, env=environment, timeout=seconds, check=False).returncode
            error = f"exit status {status}" if status else None
        except subprocess.TimeoutExpired:
            error = f"no result in {seconds:.0f} s"
        print(f"[{name}: {error or 'done'}, {time.monotonic() - start:.0f} s]", flush=True)
        return (json.loads(report.read_text()) if report.exists() else {}) | {"error": error}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "cases", nargs="*", help=f"{', '.join(CASES)}; default: the GPU's if there is one, else the CPU's"
    )
    parser.add_argument("--out", type=Path, default=Path("results/benchmarks.json"))
    parser.add_argument("--seconds", type=float, default=float("inf"), help="time limit of all cases together")
    parser.add_argument("--gpu", choices=GPUS, help="the GPU that `roofline` compiles for; default: H100")
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no case {', '.join(unknown)}: choose from {', '.join(CASES)}")
    if arguments.gpu and arguments.cases != ["roofline"]:
        parser.error("--gpu is only for the case roofline, named alone")
    if arguments.in_process:
        measure(arguments.cases[0], arguments.out, arguments.gpu)
        return 0
    names = arguments.cases or [name for name, case in CASES.items() if (case.device == "gpu") == bool(nvidia_gpus())]
    if not nvidia_gpus() and (impossible := [name for name in names if CASES[name].device == "gpu"]):
        parser.error(f"there is no NVIDIA GPU for {', '.join(impossible)}")
    versions = installed(r"jax|flax|optax|orbax-checkpoint|torch|transformers|nvidia-(cudnn|cublas).*")
    results: dict[str, Any] = {
        "date": datetime.date.today().isoformat(),
        "cores": os.cpu_count(),
        "versions": {"python": platform.python_version(), **versions},
        "cases": {},
    }
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + arguments.seconds
    for name in names:
        results["cases"][name] = run(name, max(min(CASES[name].seconds, deadline - time.monotonic()), 0), arguments.gpu)
        arguments.out.write_text(json.dumps(results, indent=1) + "\n")
        arguments.out.with_suffix(".svg").write_text(chart.draw(results), encoding="utf-8")
    return int(any(case["error"] for case in results["cases"].values()))


if __name__ == "__main__":
    sys.exit(main())
