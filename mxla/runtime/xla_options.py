"""XLA's options, by device, layout and JAX version."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mxla.cluster.gpus import NODE
from mxla.config import Config
from mxla.kernels.target import Target
from mxla.kernels.tuning import table_for
from mxla.sharding.layout import EXPERTS, REPLICAS, Layout

_ON = "COLLECTIVE_PIPELINING_MODE_ON"
_GRAPHS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL"
# A CPU computes 16-bit types in float32. It must round them as written, whichever way it fuses.
_ON_A_CPU = {"xla_allow_excess_precision": False}


def compiler_options(config: Config, layout: Layout, target: Target, host: int = NODE) -> dict[str, Any]:
    """Those of the train and evaluation steps, with `host` GPUs on each host."""
    if not target.gpu:
        return dict(_ON_A_CPU)
    parallel, shards = config.parallel, layout.fsdp if layout.fsdp > 1 else layout.size(REPLICAS)
    options: dict[str, Any] = {
        # cuBLAS is as fast on large matmuls, and needs no minutes of autotuning.
        "xla_gpu_enable_triton_gemm": False,
        # train.recompute decides. XLA's own pass overestimates memory and acts on steps that fit.
        "xla_disable_hlo_passes": "rematerialization",
        "xla_gpu_enable_command_buffer": _GRAPHS if config.train.cuda_graphs else "",
    }
    options |= table_for(target).xla_options
    if layout.size() > 1:
        options |= {
            "xla_gpu_enable_latency_hiding_scheduler": True,
            # Processes would wait for each other's share, which one that finds the step in its cache never gives.
            "xla_gpu_shard_autotuning": False,
            "xla_gpu_all_gather_combine_threshold_bytes": parallel.gather_bucket_mib * 2**20,
            # XLA counts a reduce-scatter's result, which is one shard.
            "xla_gpu_reduce_scatter_combine_threshold_bytes": parallel.reduce_bucket_mib * 2**20 // shards,
            "xla_gpu_all_reduce_combine_threshold_bytes": parallel.reduce_bucket_mib * 2**20,
        }
    if layout.size(REPLICAS) > 1 and layout.pipeline == 1:
        # Together these move a layer's gather and reduction under its neighbours' matmuls.
        # In a pipeline they would make each stage copy the arrays of the layers that it skips.
        options |= {
            "xla_gpu_pipeline_all_gather": _ON,
            "xla_gpu_pipeline_reduce_scatter": _ON,
            "xla_gpu_enable_while_loop_double_buffering": True,
        }
    if config.offload.optimizer or config.offload.activations:
        options["xla_gpu_enable_latency_hiding_scheduler"] = True
    if layout.tensor_overlap > 1:
        options["xla_gpu_dot_merger_threshold_mb"] = 0  # It would join the pieces again.
    if parallel.pipeline_overlap:
        options["xla_disable_hlo_passes"] += ",collective-permute-motion"
        options["xla_gpu_experimental_parallel_collective_overlap_limit"] = 8
    options |= exchange_options(layout, target, host)
    if config.train.deterministic:
        options["xla_gpu_deterministic_ops"] = True
    if jax.__version_info__ < (0, 12):
        # This pass clones each call whose output is saved for the backward pass.
        options["xla_gpu_enable_dynamic_slice_fusion"] = False
    return options


def gpus_per_host(devices: Sequence[Any]) -> int:
    """XLA gives one host's GPUs the same `slice_index`, whichever processes hold them. Described ones all have 0."""
    hosts = [getattr(device, "slice_index", device.process_index) for device in devices]
    return min(hosts.count(hosts[0]), NODE)


def _experts_span_hosts(layout: Layout, host: int) -> bool:
    hosts = (np.arange(layout.size()) // host).reshape(*layout.mesh_axes.values())
    axes = tuple(list(layout.mesh_axes).index(name) for name in layout.active_axes(EXPERTS))
    return bool(np.ptp(hosts, axis=axes).any())


def exchange_options(layout: Layout, target: Target, host: int = NODE) -> dict[str, Any]:
    """For the ragged all-to-all that takes tokens to their experts. A wrong one shows only when the step runs."""
    if not target.gpu or layout.size(EXPERTS) == 1:
        return {}
    options = {
        # Across hosts, XLA would turn the exchange into an all-gather of every sender's whole buffer.
        "xla_gpu_unsupported_enable_ragged_all_to_all_multi_host_decomposer": False,
        # That leaves NCCL's send and receive for GPUs that cannot write to each other's memory, and XLA forbids it.
        "xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback": True,
    }
    if not target.has_nvlink or _experts_span_hosts(layout, host):
        # XLA's own kernel and its barrier need NVLink. With the barrier left on, send and receive hang in jax 0.11.2.
        options["xla_gpu_unsupported_use_ragged_all_to_all_one_shot_kernel"] = False
        options["xla_gpu_experimental_ragged_all_to_all_use_barrier_with_nccl"] = False
    return options


def decoding_options(target: Target) -> dict[str, Any]:
    """Branches, loops and collectives join the CUDA graph, so that a step is one launch."""
    kinds = f"{_GRAPHS},CONDITIONAL,WHILE,COLLECTIVES" + ",COLLECTIVES_KERNEL" * (jax.__version_info__ >= (0, 12))
    graph = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_enable_command_buffer": kinds}
    return graph if target.gpu else dict(_ON_A_CPU)
