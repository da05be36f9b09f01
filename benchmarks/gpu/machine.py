"""What the jobs will run on, and why one of them cannot. Run as a program, it prints JAX's view of the device."""

import dataclasses
import hashlib
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import Any

from benchmarks.gpu.jobs import Job
from benchmarks.gpu.wheels import ROOT
from mxla.cluster.environment import query_gpus, visible_gpus
from mxla.errors import InputError

_BUSY = 10  # Percent of the time that other programs' kernels run.
_LEAST_CAPABILITY = {"ampere": (8.0, "Ampere"), "fp8": (8.9, "Ada")}


@dataclasses.dataclass(frozen=True)
class Machine:
    kind: str
    gpu: bool
    capability: float
    versions: Mapping[str, str]
    total_gib: float = math.inf
    free_gib: float = math.inf
    utilization: float = 0  # By other programs.

    def skip_reason(self, job: Job) -> str | None:
        """Why the job cannot run here, or None if it can."""
        if missing := [name for name in job.modules if importlib.util.find_spec(name) is None]:
            return f"{missing[0]} is not installed"
        if not self.gpu:
            return "it needs a GPU" if job.gpu == "real" else None
        least, generation = _LEAST_CAPABILITY.get(job.gpu, (0, ""))
        if job.gpu == "hopper" and self.capability != 9:
            return "it needs a Hopper GPU (H100, H200)"
        if self.capability < least:
            return f"the GPU is too old: it needs NVIDIA's {generation} or later"
        if job.most_gib > self.total_gib:
            return f"the GPU is too small: it needs {job.most_gib:g} GiB of {self.total_gib:.0f}"
        if job.most_gib > self.free_gib:
            return f"the GPU is busy: it needs {job.most_gib:g} GiB, and other programs leave {self.free_gib:.0f}"
        if job.benchmark and self.utilization > _BUSY:
            return f"the GPU is busy: other programs use {self.utilization:.0f}% of its time"
        return None

    def setup(self, command: str) -> dict[str, Any]:
        """What results depend on. A later call with the same setup goes on from them."""
        paths = (path for folder in ("mxla", "benchmarks", "tests/gpu") for path in (ROOT / folder).rglob("*"))
        # The tuned tables are what `tune` writes, and none of its inputs.
        suffixes = (".py", ".yaml") if command == "tune" else (".py", ".yaml", ".json")
        source = b"".join(path.read_bytes() for path in sorted(paths) if path.suffix in suffixes)
        return {"device": self.kind, "versions": dict(self.versions), "source": hashlib.sha256(source).hexdigest()[:12]}


def first_gpu() -> dict[str, str]:
    """The variables that show a job the first GPU alone, of which JAX takes only what it needs."""
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if names := visible_gpus():
        variables["CUDA_VISIBLE_DEVICES"] = names[0]
    return variables


def probe(environment: Mapping[str, str]) -> Machine:
    """Opens the device in another process, so that this one holds none of its memory."""
    load = _load(environment.get("CUDA_VISIBLE_DEVICES"))
    try:
        command = [sys.executable, "-m", __name__]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)
    except subprocess.TimeoutExpired:
        raise InputError("JAX did not open the device within 120 s. Check it with `nvidia-smi`.") from None
    if result.returncode:
        raise InputError(f"No job can run, since JAX cannot start on the device:\n{result.stderr[-2000:]}")
    found = json.loads(result.stdout.splitlines()[-1])
    return Machine(**found, **(load if found["gpu"] else {}))


def _load(uuid: str | None) -> dict[str, float]:
    """The median of three looks. MIG and some virtual GPUs hide the figures."""
    looks = []
    for _ in range(3):
        rows = query_gpus("uuid", "memory.total", "memory.free", "utilization.gpu")
        looks += [row[1:] for row in rows if uuid and row[0].startswith(uuid)]
        time.sleep(0.2 if looks else 0)
    fields = zip(("total_gib", "free_gib", "utilization"), (1024, 1024, 1), zip(*looks, strict=True), strict=False)
    return {name: statistics.median(map(int, x)) / unit for name, unit, x in fields if all(map(str.isdecimal, x))}


def _describe() -> None:
    import platform

    from mxla.cluster.devices import find_devices, installed
    from mxla.kernels.target import Target

    target = Target.of(find_devices()[0])
    versions = {"python": platform.python_version()}
    versions |= installed(r"jax|flax|optax|orbax-checkpoint|torch|nvidia-(cudnn|cublas|cuda-nvcc).*")
    if drivers := query_gpus("driver_version"):
        versions["driver"] = drivers[0][0]
    print(json.dumps({"kind": target.kind, "gpu": target.gpu, "capability": target.capability, "versions": versions}))


def slots() -> int:
    """Jobs at a time. Two cores are left for the compilers' threads."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores - 2, 2), 16)


if __name__ == "__main__":
    try:
        _describe()
    except (InputError, ImportError) as error:
        sys.exit(str(error))
