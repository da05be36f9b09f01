"""`mxla doctor --cluster`: checks on a job's devices that each kind of parallelism gives one device's gradients.

Each check runs one train step of a tiny model on all devices, and again on one. The `Job` holds this process's process
group and its watchdog, which ends all processes if a `deadline` passes. A *site* is a data centre, and a `Finding` is
one line of the report: a subject, whether it passed, and the details.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec

from mxla.checkpoint.logical import to_logical
from mxla.cluster.distributed import Job, init_distributed, open_devices
from mxla.cluster.measures import bandwidths, bytes_outside_xla
from mxla.cluster.process_group import ProcessGroup
from mxla.config import Config
from mxla.config.machine import ClusterConfig
from mxla.diagnostics.installation import Finding
from mxla.diagnostics.layout_check import layout_findings
from mxla.diagnostics.probe_step import DEADLINE_SECONDS, TOLERANCES, ProbeStep, worst_error
from mxla.kernels.operations import OPERATIONS
from mxla.kernels.target import FUSIONS, Target

_MAX_STAGES = 5  # The model's four layers and its head fill at most this many pipeline stages.


class Case(NamedTuple):
    """One check: two configs whose first step must give the same gradients."""

    name: str
    config: Config  # For all the job's devices.
    reference: Config  # For one device.


def join_for_checks() -> Job:
    """Joins the other processes of the job, with the checks' own timeout."""
    return init_distributed(ClusterConfig(wait_seconds=DEADLINE_SECONDS))


def cluster_findings(job: Job, run: Config | None = None) -> Iterator[Finding]:
    """Yields the cluster's size, the checks' results and the memory outside XLA. All ranks run it.

    With the config of a `run`, it checks that run's layout, and otherwise every kind of layout.
    """
    group = job.group
    sites = len({site for site, _ in group.hosts})
    devices = open_devices(group, run.parallel.sites if run else sites)
    count = len(devices)
    hosts = max(len(set(group.hosts)), 1)
    yield Finding("cluster", ok=True, detail=f"{count} devices, {group.size} processes, {hosts} hosts")
    if run:
        yield from layout_findings(run, devices, job)
    else:
        yield from _general_findings(devices, job, hosts, sites)

    by_rank = group.gather("the measuring of memory", bytes_outside_xla(jax.local_devices()))
    known = [size for size in by_rank if size is not None]
    yield Finding(
        "outside XLA", ok=True, detail=f"up to {max(known) / 2**30:.1f} GiB a GPU" if known else "needs NVIDIA GPUs"
    )


def _general_findings(devices: Sequence[Any], job: Job, hosts: int, sites: int) -> Iterator[Finding]:
    """Yields the collectives' bandwidths, and the result of each of the `cases`."""
    count = len(devices)
    # Within a host, within a site, and across the whole job.
    for size in sorted({count // hosts, count // max(sites, 1), count} - {1}):
        if count % size == 0:
            with job.watchdog.deadline("the measuring of bandwidth", DEADLINE_SECONDS):
                speeds = ", ".join(f"{name} {speed:.3g}" for name, speed in bandwidths(devices, size))
            yield Finding(f"GB/s among {size}", ok=True, detail=speeds)

    @functools.cache
    def on_one_device(config: Config) -> dict[str, np.ndarray]:
        # Each process computes this alone, so it waits for no other. A hang still ends the whole job.
        return _gradients(config, jax.local_devices()[:1], job._replace(group=ProcessGroup()))

    for name, config, reference in cases(count, Target.of(devices[0])):
        expected = on_one_device(reference)
        actual = _gradients(config, devices, job, name)
        yield _compare(name, actual, expected, limit=TOLERANCES[config.precision.compute or ""])


def _compare(name: str, actual: dict[str, np.ndarray], expected: dict[str, np.ndarray], limit: float) -> Finding:
    """Judges a case by the weight whose gradient has the largest relative error."""
    errors = {key: np.linalg.norm(actual[key] - array) / np.linalg.norm(array) for key, array in expected.items()}
    worst = worst_error(errors)
    detail = f"gradients within {errors[worst]:.1e} of one device's"
    if errors[worst] < limit:
        return Finding(name, ok=True, detail=detail)
    return Finding(name, ok=False, detail=f"{detail}, in {worst}")


def cases(count: int, target: Target) -> Iterator[Case]:
    """Yields the checks for `count` devices: each parallel layout in float32, then each kernel in bfloat16.

    Data parallelism takes the devices that a layout leaves over.
    """
    # The size of the axis under test: 4 if that divides the devices, and else their smallest factor.
    size = next((factor for factor in (4, *range(2, count + 1)) if count % factor == 0), 1)
    wide_size = max(size, math.gcd(count, 16))  # For FSDP and experts, which go beyond a host.
    # The encoder's kernels are attention's, and the fusions have no part in any communication.
    operations = {name: operation for name, operation in OPERATIONS.items() if name not in ("encoder", *FUSIONS)}
    # The pattern gives one layer of each kind: Mamba (M), Gated DeltaNet (G), attention (*), MLP (-) and MoE (E). The
    # sizes grow with the axes that must divide them. The vocabulary is odd, so that tensor parallelism has to pad it.
    # The scans have many heads, since the gradient of one head's decay may be too near zero to compare.
    in_float32 = Config.from_settings(
        {
            "model": {"layers": 5, "pattern": "MG*-E", "width": 16 * wide_size, "heads": 2 * size, "head_size": 64},
            "model.mamba": {"heads": 8 * size, "head_size": 16, "groups": size, "state": 16},
            "model.deltanet": {"key_heads": size, "value_heads": 8 * size, "key_size": 16, "value_size": 16},
            "model.moe": {"experts": 2 * wide_size, "top_k": 2, "width": 32 * size, "balance_loss": 0.01},
        },
        {"model": {"mlp_width": 32 * wide_size, "vocab_size": 257}, "precision.compute": "float32"},
        {"train": {"seq_len": 32 * size, "batch_size": 2 * count, "micro_batch_size": 1, "scan_layers": True}},
        {"kernels": dict.fromkeys([*operations, "norm", "mlp", "loss"], "xla")},
    )
    layouts = _layouts(count, size, wide_size)
    if count > 1:
        for name, layout in layouts.items():
            yield Case(name, in_float32.override({"parallel": layout}), in_float32)

    # In bfloat16, rounding could send a token to another expert, so every token visits all of them.
    all_experts = in_float32.override({"model.moe.top_k": 2 * wide_size})
    for name, operation in operations.items():
        for backend in operation.backends:
            if (not target.gpu and backend != "xla") or operation.skip_reason(backend, [operation.small], target):
                continue
            parallel: dict[str, Any] = {"expert": wide_size} if name == "moe" else {"context": size}
            if name != "moe" and backend == "cudnn" and size > 1:  # cuDNN cannot take the keys in parts, as in a ring.
                parallel["context_exchange"] = "all_to_all"
            settings = {f"kernels.{name}": backend, "precision.compute": "bfloat16", "parallel": parallel}
            yield Case(f"{backend} {name}", all_experts.override(settings), all_experts)

    if 1 < size <= _MAX_STAGES:  # Last, since it is the one that could hang.
        overlapped = layouts["pipeline"] | {"pipeline_overlap": True}
        yield Case("pipeline_overlap", in_float32.override({"parallel": overlapped}), in_float32)


def _layouts(count: int, size: int, wide_size: int) -> dict[str, dict[str, Any]]:
    """Returns the `parallel` settings of each layout that `count` devices allow, by its name.

    `size` is the size of the axis under test, and `wide_size` takes its place for FSDP and expert parallelism.
    """
    layouts: dict[str, dict[str, Any]] = {
        "data": {},
        "fsdp": {"fsdp": wide_size},
        "tensor": {"tensor": size},
        "tensor_overlap": {"tensor": size, "tensor_overlap": 2},
    }
    for exchange in ("ring", "all_gather", "all_to_all"):
        layouts[f"context {exchange}"] = {"context": size, "context_exchange": exchange}
    # A buffer of half the balanced load is meant to overflow, so that the dispatchers' further rounds are checked too.
    for dispatcher in ("all_to_all", "all_gather", "once_per_device"):
        layouts[f"expert {dispatcher}"] = {"expert": wide_size, "dispatcher": dispatcher, "expert_buffer": 0.5}
    layouts["expert once_per_node"] = {"expert": wide_size, "dispatcher": "once_per_node", "expert_overlap": 2}
    if size <= _MAX_STAGES:
        layouts["pipeline"] = {"pipeline": size, "expert": math.gcd(count // size, wide_size)}
        layouts["zero_bubble"] = layouts["pipeline"] | {"pipeline_schedule": "zero_bubble"}
    if count % 2 == 0:
        layouts["interleaved"] = {"pipeline": 2, "pipeline_chunks": 2}
        layouts["sites"] = {"sites": 2}
    if count % 4 == 0:
        for axis in ("tensor", "context", "fsdp"):  # Their collectives run within a stage's conditionals.
            layouts[f"pipeline and {axis}"] = {"pipeline": 2, axis: 2}
        overlaps = {"pipeline_combined": True, "pipeline_data_overlap": True}
        layouts["pipeline_combined"] = {"pipeline": 2, "expert": 2, **overlaps}
    return layouts


def _gradients(config: Config, devices: Sequence[Any], job: Job, name: str = "") -> dict[str, np.ndarray]:
    """Runs one real train step, and returns every weight's whole gradient. `name` is the case's."""
    step = ProbeStep(config, devices, job, name)
    gradients, _ = step.run()
    sharded_model = step.train_step.sharded_model
    with job.watchdog.deadline(f"the gathering of the gradients of {name}", DEADLINE_SECONDS):
        replicated = jax.jit(lambda tree: tree, out_shardings=sharded_model.sharding(PartitionSpec()))(gradients)
        # `to_logical` names the arrays as checkpoints do, so that they can be compared across layouts.
        return to_logical(
            {key: array.addressable_data(0) for key, array in replicated.items()}, sharded_model.param_specs
        )
