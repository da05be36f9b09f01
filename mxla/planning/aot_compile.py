"""Compiles for GPUs that are not there. Needs JAX's CUDA wheels, but no driver."""

from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

from mxla.cluster.devices import installed
from mxla.cluster.gpus import GPUS, Gpu
from mxla.config import Config
from mxla.errors import InputError
from mxla.planning.hlo import HloStats, census
from mxla.training.kernels import untried_kernels
from mxla.training.train_step import TrainStep

_SHARED_BYTES = {8.0: 166912, 8.9: 101376, 9.0: 232448, 10.0: 232448, 12.0: 101376}  # Of a block, by capability.
_DEVICELESS = {
    # Sorts would otherwise ask a device for the size of their scratch space.
    "xla_gpu_deviceless_cub_mode": "DEVICELESS_CUB_DISABLED",
    # A tuned table may turn these on. With no device to time them, XLA would take them for every matmul.
    "xla_gpu_enable_triton_gemm": False,
}


def described_gpus(count: int, gpu: Gpu = GPUS["H100"]) -> list[Any]:
    if not installed(r"jax-cuda\d+-plugin"):
        raise InputError(
            "Compiling for GPUs needs no GPU, but JAX's CUDA wheels, on Linux: pip install 'mxla[cuda13]'."
        )
    shared, (major, minor) = _SHARED_BYTES[gpu.capability], divmod(round(10 * gpu.capability), 10)
    description = (Path(__file__).with_name("gpu.textproto").read_text()) % {
        **gpu._asdict(),
        "major": major,
        "minor": minor,
        "features": "ACCELERATED_FEATURES" if major > 8 else "NONE",
        "memory": round(gpu.memory_gib * 2**30),
        "bandwidth": gpu.memory_gbps * 10**9,
        "shared": shared,
        "shared_a_core": shared + 1024,
    }
    topology = f"{-(-count // gpu.node)}x1x{min(count, gpu.node)}"
    return topologies.get_topology_desc(platform="cuda", target_config=description, topology=topology).devices[:count]


def compile_for(config: Config, count: int, gpu: Gpu = GPUS["H100"]) -> tuple[TrainStep, jax.stages.Compiled]:
    """The real train step, with the options of a real run. XLA's attention stands in for cuDNN's, which needs a GPU."""
    program = TrainStep(config, described_gpus(count, gpu))
    kernels = untried_kernels(program).using(stand_ins(program))
    return program, program.lower_train(kernels, program.microbatches).compile(program.compiler_options | _DEVICELESS)


def stand_ins(program: TrainStep) -> dict[str, str]:
    """The operations whose kernels only a GPU can compile, with the backend that takes their place."""
    kernels = untried_kernels(program)
    return {name: "xla" for name in program.kernel_shapes if getattr(kernels, name).startswith("cudnn")}


def hlo_stats(program: TrainStep, hlo: str) -> HloStats:
    """For the mean device."""
    count, layout = program.microbatches, program.layout
    stages = [(loop.layers_SRP[:, 0, 0] >= 0).sum() for loop in getattr(program.network, "loops", ())]
    open_trips = count - 2 if layout.has_resident_weights else count
    return census(hlo, open_trips, [count * n / layout.pipeline for n in stages])
