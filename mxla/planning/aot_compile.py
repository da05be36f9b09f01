"""Compiles the train step ahead of time for GPUs that are not there. It needs JAX's CUDA wheels, but no driver.

`mxla plan --compile` uses it to read a layout's real memory use and collectives from XLA's compiled program (HLO). A
`Gpu` is one GPU model's figures from its data sheet.
"""

import math
import statistics
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

from mxla.cluster.devices import installed
from mxla.cluster.gpus import GPUS, Gpu
from mxla.config import Config
from mxla.config.blocks.attention import SelfAttentionSpec
from mxla.config.blocks.layers import trained_blocks
from mxla.errors import InputError
from mxla.kernels.moe.grouped import TILE
from mxla.kernels.operations import OPERATIONS
from mxla.planning.exposure import Exposure, exposure
from mxla.planning.hlo import HloStats, Loops, read_hlo
from mxla.planning.launches import KernelTimes, Workload
from mxla.runtime.pipeline.branches import mean_runs
from mxla.runtime.pipeline.stages import PipelinedModel
from mxla.training.kernels import untried_kernels
from mxla.training.train_step import TrainStep

# The most bytes of shared memory that a thread block can have, by compute capability.
_SHARED_MEMORY_BYTES = {8.0: 166912, 8.9: 101376, 9.0: 232448, 10.0: 232448, 12.0: 101376}
# Pallas's Triton backend finds an absent GPU's compute capability by a name in its description. It knows these.
_NAME_FOR_TRITON = {8.9: "NVIDIA L40", 12.0: "NVIDIA RTX PRO 6000"}
_RESERVED_SHARED_BYTES = 1024  # What CUDA keeps of a multiprocessor's shared memory.
_ATTENTION_TILE = 128
DEVICELESS_OPTIONS = {
    # Sorts would otherwise ask a device for the size of their scratch space.
    "xla_gpu_deviceless_cub_mode": "DEVICELESS_CUB_DISABLED",
    # A tuned table may turn these on. With no device to time them, XLA would take them for every matmul.
    "xla_gpu_enable_triton_gemm": False,
}


def described_gpus(count: int, gpu: Gpu = GPUS["H100"]) -> list[Any]:
    """Returns JAX devices that are only descriptions of GPUs. A program can be compiled for them, but not run."""
    if not installed(r"jax-cuda\d+-plugin"):
        raise InputError(
            "Compiling for GPUs needs no GPU, but JAX's CUDA wheels, on Linux: pip install 'mxla[cuda13]'."
        )
    shared_bytes = _SHARED_MEMORY_BYTES[gpu.capability]
    major, minor = divmod(round(10 * gpu.capability), 10)
    name = f"{gpu.name} (as {_NAME_FOR_TRITON[gpu.capability]})" if gpu.capability in _NAME_FOR_TRITON else gpu.name
    # The template is XLA's description of a device. Its `%(name)s` places are the fields of `Gpu` and the keys below.
    template = Path(__file__).with_name("gpu.textproto").read_text()
    description = template % {
        **gpu._asdict(),
        "name": name,
        "major": major,
        "minor": minor,
        "features": "ACCELERATED_FEATURES" if major > 8 else "NONE",
        "memory": round(gpu.memory_gib * 2**30),
        "bandwidth": gpu.memory_gbps * 10**9,
        "shared_per_block": shared_bytes,
        "shared_per_core": shared_bytes + _RESERVED_SHARED_BYTES,
    }
    nodes = math.ceil(count / gpu.node)
    topology = f"{nodes}x1x{min(count, gpu.node)}"  # `gpu.node` is the number of GPUs in one node.
    return topologies.get_topology_desc(platform="cuda", target_config=description, topology=topology).devices[:count]


def compile_for(config: Config, count: int, gpu: Gpu = GPUS["H100"]) -> tuple[TrainStep, jax.stages.Compiled]:
    """Compiles the real train step for `count` GPUs, with the options of a real run.

    Another backend's attention stands in for cuDNN's, which cannot be compiled without a GPU.
    """
    train_step = TrainStep(config, described_gpus(count, gpu))
    # `untried_kernels` takes the first backend that suits each operation, since none can be timed without a GPU.
    kernels = untried_kernels(train_step).using(stand_ins(train_step))
    lowered = train_step.lower_train(kernels, train_step.microbatches)
    return train_step, lowered.compile(train_step.compiler_options | DEVICELESS_OPTIONS)


def stand_ins(train_step: TrainStep) -> dict[str, str]:
    """Returns the operations whose kernels only a GPU can compile, each with the backend that takes their place."""
    kernels = untried_kernels(train_step)
    return {
        name: "xla" if OPERATIONS[name].skip_reason("pallas", shapes, train_step.target) else "pallas"
        for name, shapes in train_step.kernel_shapes.items()
        if getattr(kernels, name).startswith("cudnn")
    }


def hlo_stats(train_step: TrainStep, hlo: str) -> HloStats:
    """Counts what the average device does in one step, from `hlo`, the text of the compiled `train_step`."""
    return read_hlo(hlo, _loops(train_step))


def modelled_exposure(train_step: TrainStep, hlo: str, gpu: Gpu = GPUS["H100"]) -> Exposure:
    """Models how long the average device waits for communication in one step, from the text of the compiled step."""
    return exposure(KernelTimes(hlo, gpu, workload(train_step)), _loops(train_step))


def workload(train_step: TrainStep) -> Workload:
    """Returns the work of the step's Pallas kernels on one device, for whole rows and an even load on the experts."""
    model = train_step.config.model
    layout = train_step.layout
    length = train_step.config.train.seq_len
    # All calls of the kernel are priced alike, at the mean over the layers. So are an encoder's.
    by_layer = [
        spec.keys_per_query(length) + spec.causal * _ATTENTION_TILE / 2  # A tile on the mask's edge is computed whole.
        for spec in trained_blocks(model)
        if isinstance(spec, SelfAttentionSpec)
    ]
    keys_per_query = statistics.fmean(by_layer or [length])
    if layout.cp_comm_type != "all_to_all":  # Each rank's keys get a call of their own.
        keys_per_query /= layout.cp_size
    expert_rows = 0
    if model.moe:
        tokens = train_step.micro_batch_size * length // (layout.cp_size * layout.tensor * layout.expert_overlap)
        padding = model.moe.experts // layout.expert * TILE // 2  # An expert's last tile is half empty on average.
        expert_rows = tokens * model.moe.top_k * layout.expert_tensor + padding
    return Workload(keys_per_query, expert_rows, layout.nccl_sms)


def _loops(train_step: TrainStep) -> Loops:
    """Works out how often the step's loops run, since the compiled text has each loop's body once."""
    microbatches = train_step.microbatches
    layout = train_step.layout
    stage_loop_runs = {}
    if isinstance(train_step.sharded_model, PipelinedModel):
        stage_loop_runs = mean_runs(train_step.sharded_model, train_step.pipeline_schedule(microbatches), microbatches)
    # Resident weights are all-gathered once per step, as by Megatron's distributed optimizer. The first and the last
    # microbatch are then outside the loop, to overlap with that all-gather and with the gradients' reduce-scatter.
    # This must match `batch_gradients` in `runtime/gradients.py`.
    looped_microbatches = microbatches - 2 if layout.has_resident_weights else microbatches
    return Loops(looped_microbatches, stage_loop_runs)
