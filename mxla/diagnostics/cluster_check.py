"""`mxla doctor --cluster`: each way to split the work, against one device, on the devices of a real job."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec

from mxla.checkpoint.logical import to_logical
from mxla.cluster.distributed import init_distributed, open_devices
from mxla.cluster.measures import bandwidths, bytes_outside_xla
from mxla.cluster.process_group import ProcessGroup
from mxla.cluster.watchdog import watchdog
from mxla.config import Config
from mxla.config.machine import ClusterConfig
from mxla.diagnostics.installation import Finding
from mxla.kernels.operations import OPERATIONS
from mxla.kernels.target import Target
from mxla.training.batches import validate_and_fill_batch
from mxla.training.kernels import untried_kernels
from mxla.training.state import Scalars
from mxla.training.train_step import TrainStep

_SECONDS = 600
_LIMITS = {"float32": 1e-3, "bfloat16": 0.1}  # On the distance from one device's gradient, relative to its norm.


def join_for_checks() -> ProcessGroup:
    return init_distributed(ClusterConfig(wait_seconds=_SECONDS))


def cluster_findings(group: ProcessGroup) -> Iterator[Finding]:
    devices = open_devices(group, len({site for site, _ in group.hosts}))
    count, hosts = len(devices), max(len(set(group.hosts)), 1)
    yield Finding("cluster", True, f"{count} devices, {group.size} processes, {hosts} hosts")
    for size in sorted({count // hosts, count // max(len({site for site, _ in group.hosts}), 1), count} - {1}):
        if count % size == 0:
            with watchdog().expect("the measuring of bandwidth", _SECONDS):
                speeds = ", ".join(f"{name} {speed:.3g}" for name, speed in bandwidths(devices, size))
            yield Finding(f"GB/s among {size}", True, speeds)
    alone = functools.cache(lambda config: _gradients(config, jax.local_devices()[:1], ProcessGroup()))
    for name, config, plain in cases(count, Target.of(devices[0])):
        wanted, found = alone(plain), _gradients(config, devices, group, name)
        errors = {key: np.linalg.norm(found[key] - x) / np.linalg.norm(x) for key, x in wanted.items()}
        worst = max(errors, key=lambda key: np.nan_to_num(errors[key], nan=np.inf))
        right = bool(errors[worst] < _LIMITS[config.precision.compute or ""])
        yield Finding(
            name, right, f"gradients within {errors[worst]:.1e} of one device's" + f", in {worst}" * (not right)
        )
    held = [x for x in group.gather("the measuring of memory", bytes_outside_xla(jax.local_devices())) if x is not None]
    yield Finding("outside XLA", True, f"up to {max(held) / 2**30:.1f} GiB a GPU" if held else "needs NVIDIA GPUs")


def cases(count: int, target: Target) -> Iterator[tuple[str, Config, Config]]:
    """Each with its name, and its settings for one device. `data` takes the devices that are left."""
    size = next((n for n in (4, *range(2, count + 1)) if count % n == 0), 1)
    wide = max(size, math.gcd(count, 16))  # Experts go beyond a host.
    operations = {name: x for name, x in OPERATIONS.items() if name != "encoder"}  # It has attention's kernels.
    exact = Config.from_settings(
        {
            "model": {"layers": 4, "pattern": "M*-E", "width": 16 * wide, "heads": 2 * size, "head_size": 64},
            "model.mamba": {"heads": size, "groups": size, "state": 16},
            "model.moe": {"experts": 2 * wide, "top_k": 2, "width": 32 * size, "balance_loss": 0.01},
        },
        {"model": {"mlp_width": 32 * wide, "vocab_size": 257}, "precision.compute": "float32"},
        {"train": {"seq_len": 32 * size, "batch_size": 2 * count, "micro_batch_size": 1, "scan_layers": True}},
        {"kernels": dict.fromkeys(operations, "xla")},
    )
    layouts: dict[str, dict[str, Any]] = {"data": {}, "fsdp": {"fsdp": wide}}
    layouts |= {"tensor": {"tensor": size}, "tensor_overlap": {"tensor": size, "tensor_overlap": 2}}
    for way in ("ring", "all_gather", "all_to_all"):
        layouts[f"context {way}"] = {"context": size, "context_exchange": way}
    for way in ("all_to_all", "all_gather", "once_per_device"):
        layouts[f"expert {way}"] = {"expert": wide, "dispatcher": way, "expert_buffer": 0.5}
    if size <= 5:
        layouts["pipeline"] = {"pipeline": size, "expert": math.gcd(count // size, wide)}
        layouts["zero_bubble"] = layouts["pipeline"] | {"pipeline_schedule": "zero_bubble"}
    if count % 2 == 0:
        layouts |= {"interleaved": {"pipeline": 2, "pipeline_chunks": 2}, "sites": {"sites": 2}}
    for axis in ("tensor", "context", "fsdp") * (count % 4 == 0):  # Their collectives run within a stage's conditions.
        layouts[f"pipeline and {axis}"] = {"pipeline": 2, axis: 2}
    if count > 1:
        yield from ((name, exact.override({"parallel": layout}), exact) for name, layout in layouts.items())
    # In bfloat16 a token's choice could tip, so each takes all experts.
    smooth = exact.override({"model.moe.top_k": 2 * wide})
    for name, operation in operations.items():
        for backend in operation.backends:
            if (target.gpu or backend == "xla") and not operation.objection(backend, operation.small, target):
                exchange = {"context_exchange": "all_to_all"} if backend == "cudnn" and size > 1 else {}
                parallel = {"expert": wide} if name == "moe" else {"context": size} | exchange
                settings = {f"kernels.{name}": backend, "precision.compute": "bfloat16", "parallel": parallel}
                yield f"{backend} {name}", smooth.override(settings), smooth
    if 1 < size <= 5:  # Last, since it is the one that could hang.
        yield "pipeline_overlap", exact.override({"parallel": layouts["pipeline"] | {"pipeline_overlap": True}}), exact


def _gradients(config: Config, devices: Sequence[Any], group: ProcessGroup, name: str = "") -> dict[str, np.ndarray]:
    """Those of one real train step, kept as the state of an optimizer that changes nothing."""
    zeros = functools.partial(jax.tree.map, jnp.zeros_like)
    state_manager = optax.GradientTransformation(
        zeros, lambda gradients, state, params=None: (zeros(gradients), gradients)
    )
    program, train = TrainStep(config, devices, state_manager), config.train
    microbatches, network = train.batch_size // program.ranks, program.network
    step = program.lower_train(untried_kernels(program), microbatches).compile(program.compiler_options)
    generator, shape = np.random.default_rng(0), (train.batch_size, train.seq_len)
    tokens, labels = generator.integers(config.model.vocabulary, size=(2, *shape))
    batch = {"tokens": tokens, "labels": labels, "loss_mask": generator.random(shape) < 0.8}
    batch["documents"] = (generator.random(shape) < 0.03).cumsum(axis=1)
    scalars = Scalars(np.uint32(0), np.int32(microbatches), np.float32(0), np.float32(0))
    group.gather(f"the compiling of {name}")
    with watchdog().expect(f"the step of {name}", _SECONDS), watchdog().timers("device"):
        state, _ = step(
            program.state_manager.start(network.initialize(0)),
            program.place(validate_and_fill_batch(batch, config, None)),
            scalars,
        )
        whole = jax.jit(lambda tree: tree, out_shardings=network.sharding(PartitionSpec()))(state.optimizer)
        return to_logical({key: x.addressable_data(0) for key, x in whole.items()}, network.slots)
