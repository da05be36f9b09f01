"""The options that XLA compiles each step with, by device, layout and JAX version.

They are passed to each compilation as `compiler_options`, and not through `XLA_FLAGS`, where an unknown flag aborts the
process. They do the work of Megatron's flags for overlapping communication, bucket sizes and CUDA graphs.

A `Target` describes the device, and a `Layout` has the parallel sizes. `REPLICAS` are the data, FSDP and context axes,
along which weights are gathered. `EXPERTS` are the axes along which an MoE exchanges tokens.
"""

from typing import Any

import jax

from mxla.cluster.gpus import XLA_SHARE
from mxla.config import Config
from mxla.kernels.target import Target
from mxla.kernels.tuning import table_for
from mxla.sharding.layout import EXPERTS, REPLICAS, Layout

_PIPELINING_ON = "COLLECTIVE_PIPELINING_MODE_ON"
_LOOP_PASSES = "loop-double-buffer-transformer,collective-pipeliner-forward,collective-pipeliner-backward"
_CUDA_GRAPH_OPERATIONS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL"  # XLA calls a CUDA graph a command buffer.
# A CPU computes 16-bit types in float32. It must round them as written, whichever way it fuses.
_CPU_OPTIONS = {"xla_allow_excess_precision": False}


def compiler_options(config: Config, layout: Layout, target: Target) -> dict[str, Any]:
    """Returns the options of the train and evaluation steps."""
    if not target.gpu:
        return dict(_CPU_OPTIONS)
    parallel = config.parallel
    options: dict[str, Any] = {
        # cuBLAS is as fast on large matmuls, and needs no minutes of autotuning.
        "xla_gpu_enable_triton_gemm": False,
        # train.recompute decides what is recomputed. XLA's own pass overestimates memory and acts on steps that fit.
        "xla_disable_hlo_passes": "rematerialization",
        "xla_gpu_enable_command_buffer": _CUDA_GRAPH_OPERATIONS if config.train.cuda_graphs else "",
    }
    options |= table_for(target).xla_options  # Those that were tuned for this kind of GPU, if any.
    if layout.size() > 1:
        # The number of shards that a typical reduce-scatter cuts a gradient into.
        shards = layout.fsdp if layout.fsdp > 1 else layout.size(REPLICAS)
        options |= {
            "xla_gpu_enable_latency_hiding_scheduler": True,
            # It overlaps nothing past this percentage of four fifths of the GPU's memory.
            "xla_gpu_memory_limit_slop_factor": round(100 * XLA_SHARE / 0.8),
            # Processes would share the autotuning, and wait forever for one that finds the step in its compile cache.
            "xla_gpu_shard_autotuning": False,
            # XLA merges small collectives up to these sizes, which act like the bucket size of Megatron's DDP.
            "xla_gpu_all_gather_combine_threshold_bytes": parallel.gather_bucket_mib * 2**20,
            # XLA counts a reduce-scatter's result, which is one shard.
            "xla_gpu_reduce_scatter_combine_threshold_bytes": parallel.reduce_bucket_mib * 2**20 // shards,
            "xla_gpu_all_reduce_combine_threshold_bytes": parallel.reduce_bucket_mib * 2**20,
        }
    if layout.size(REPLICAS) > 1 and layout.pipeline == 1:
        # Together these move a layer's gather and reduction under its neighbours' matmuls.
        # In a pipeline they would make each stage copy the arrays of the layers that it skips.
        options |= {
            "xla_gpu_pipeline_all_gather": _PIPELINING_ON,
            "xla_gpu_pipeline_reduce_scatter": _PIPELINING_ON,
            "xla_gpu_enable_while_loop_double_buffering": True,
        }
    if config.offload.optimizer or config.offload.activations:  # To overlap the copies to and from the host.
        options["xla_gpu_enable_latency_hiding_scheduler"] = True
    if layout.overlaps:
        # The matmuls are cut into pieces to overlap with their collectives. XLA's dot merger would rejoin them.
        options["xla_gpu_dot_merger_threshold_mb"] = 0
    if layout.overlaps and layout.pipeline > 1:
        # The scheduler's estimate counts twice what a branch updates in place, and so would overlap nothing. The
        # windows of `overlap.py` limit how far it moves anything.
        options["xla_gpu_memory_limit_slop_factor"] = 1000
    if layout.size(EXPERTS) > 1:
        # In a step with a ragged all-to-all, only this level has the scheduler model the kernels' times. Otherwise it
        # takes each for 1 ms and each collective for 5. The level also turns on passes that a pipeline must not have.
        options["optimization_level"] = "O1"
        if "xla_gpu_pipeline_all_gather" not in options:
            options["xla_disable_hlo_passes"] += f",{_LOOP_PASSES}"
    if layout.nccl_sms:  # Each of NCCL's channels is one thread block, and holds one SM.
        options["xla_gpu_nccl_collective_max_nchannels"] = layout.nccl_sms
        options["xla_gpu_nccl_p2p_max_nchannels"] = layout.nccl_sms
    if parallel.pipeline_overlap:
        # XLA needs both options to run the forward sends under the backward computation, and the reverse. The second
        # limits the collectives in flight: 8 is enough in the compiled schedule, and is not tuned.
        options["xla_disable_hlo_passes"] += ",collective-permute-motion"
        options["xla_gpu_experimental_parallel_collective_overlap_limit"] = 8
    options |= exchange_options(layout, target)
    if config.train.deterministic:
        options["xla_gpu_deterministic_ops"] = True
    if jax.__version_info__ < (0, 12):
        # XLA's dynamic-slice fusion clones each call whose output is saved for the backward pass.
        options["xla_gpu_enable_dynamic_slice_fusion"] = False
        if layout.fsdp > 1 and layout.pipeline == 1 and not layout.overlaps:
            # It would copy saved activations out of their stacks asynchronously, and its scheduler would then leave no
            # matmul beside a layer's reduce-scatter. The head's finds one only if two collectives may be in flight.
            options["xla_disable_hlo_passes"] += ",dynamic-slice-copy-fusion-async-wrapper"
            options["xla_gpu_experimental_parallel_collective_overlap_limit"] = 2
    return options


def exchange_options(layout: Layout, target: Target) -> dict[str, Any]:
    """Returns the options for the ragged all-to-all that takes tokens to their experts.

    A wrong choice here still compiles, and shows only when the step runs.
    """
    if not target.gpu or layout.size(EXPERTS) == 1:
        return {}
    options = {
        # Across hosts, XLA would turn the exchange into an all-gather of every sender's whole buffer.
        "xla_gpu_unsupported_enable_ragged_all_to_all_multi_host_decomposer": False,
        # GPUs that cannot write to each other's memory then need NCCL's send and receive, which XLA forbids by default.
        "xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback": True,
    }
    if not target.has_nvlink or layout.experts_per_host < layout.size(EXPERTS):
        # XLA's own kernel and its barrier need NVLink. With the barrier left on, send and receive hang in jax 0.11.2.
        options["xla_gpu_unsupported_use_ragged_all_to_all_one_shot_kernel"] = False
        options["xla_gpu_experimental_ragged_all_to_all_use_barrier_with_nccl"] = False
    return options


def decoding_options(target: Target) -> dict[str, Any]:
    """Returns the options of the inference engine's step.

    Branches, loops and collectives join the CUDA graph, so that a step is one launch.
    """
    if not target.gpu:
        return dict(_CPU_OPTIONS)
    graph_operations = f"{_CUDA_GRAPH_OPERATIONS},CONDITIONAL,WHILE,COLLECTIVES"
    if jax.__version_info__ >= (0, 12):
        graph_operations += ",COLLECTIVES_KERNEL"
    return {
        "xla_gpu_enable_triton_gemm": False,
        "xla_gpu_enable_command_buffer": graph_operations,
        "xla_gpu_enable_dynamic_slice_fusion": False,  # Such a fusion cannot join a graph.
        # CUB's sort cannot join a graph. A branch that holds one makes the host wait at every step, taken or not.
        "xla_gpu_enable_cub_radix_sort": False,
        # For one token, XLA would replace a matmul by its own reduction, which takes cuBLAS's time two or three times.
        "xla_disable_hlo_passes": "dot-strength-reduction",
    }
