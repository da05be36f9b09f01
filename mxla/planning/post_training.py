"""What the objectives of post-training add to the planner's estimates: a reference, a teacher, or engines that sample.

`device` describes one GPU's part of the model that is trained. Its config has been through `with_engine_tensor`.
"""

import functools
import math

from mxla.cluster.gpus import Gpu
from mxla.config import Config
from mxla.config.blocks.attention import SelfAttentionSpec
from mxla.config.post_training import MOST_ROLLOUT_SLOTS
from mxla.errors import InputError
from mxla.models.flops import flops_per_token
from mxla.planning import links, rates
from mxla.planning.per_device import PerDeviceShapes
from mxla.planning.shapes import Shapes
from mxla.sharding.sizes import engine_tensor

_FORWARD_SHARE = 1 / 3  # Of the time of a forward and a backward pass.
_FLOAT32_LOGITS_BYTES = 2**31  # What these losses hold of a chunk's logits, beyond the cross-entropy.
_ENGINE_SCRATCH_BYTES = 4 * 2**30  # With a small KV cache. It takes more only where there is room.
_CACHE_SHARE = 0.4  # Of a GPU's memory, which an engine is taken to have for its KV cache.
_DECODING_EFFICIENCY = (
    0.53  # The share of the memory's bandwidth that `python -m benchmarks decode` reaches on an H100.
)
_HOST_SECONDS = 1.5e-5  # For each new token. `python -m benchmarks engine-host` gives less on an idle host.


@functools.lru_cache(4)
def _teacher(name: str, seq_len: int) -> Shapes:
    from mxla.training.objectives.distillation import teacher_settings  # Here, since it imports Flax.

    return Shapes(teacher_settings(name).model, seq_len)


def with_engine_tensor(config: Config, shapes: Shapes, gpus: int, gpu: Gpu) -> Config:
    """Returns the config with `grpo.tensor` as a run would choose it. Refuses engines that a run would refuse."""
    if config.train.objective != "grpo":
        return config
    grpo = config.grpo
    if grpo.max_new_tokens > shapes.length:
        raise InputError(f"grpo.max_new_tokens={grpo.max_new_tokens} leaves no room in train.seq_len={shapes.length}.")
    weight_bytes = (4 if config.precision.compute == "float32" else 2) * shapes.parameters
    tensor = engine_tensor(config, gpus, gpu.budget_gib * 2**30, lambda tensor: weight_bytes / tensor)
    return config.model_copy(update={"grpo": grpo.model_copy(update={"tensor": tensor})})


def extra_bytes(device: PerDeviceShapes, changing_params: float, freed_bytes: float) -> dict[str, float]:
    """Returns the objective's further parts of a GPU's memory.

    `changing_params` are this GPU's stored parameters that train and are no adapters. `freed_bytes` is what only the
    train step needs, and so is free while the engines sample.
    """
    config = device.config
    train = config.train
    layout = device.layout
    parts = {} if train.objective == "cross_entropy" else {"logits": float(_FLOAT32_LOGITS_BYTES)}
    if config.has_reference:
        parts["reference"] = device.itemsize * changing_params
    if config.distill.teacher:
        teacher = _teacher(config.distill.teacher, train.seq_len)
        shards = (
            config.distill.fsdp * (config.distill.tensor or layout.tensor) if config.distill.fsdp else layout.size()
        )
        tokens = train.batch_size * train.seq_len * layout.pipeline / layout.size()
        handed_over = (tokens + config.model.vocabulary / layout.tensor) * teacher.model.width
        parts["teacher"] = device.itemsize * (teacher.parameters / shards + handed_over)
    if train.objective == "grpo":
        shard = device.itemsize * device.shapes.parameters / (config.grpo.tensor or 1)
        parts["rollouts"] = max(shard + _ENGINE_SCRATCH_BYTES - freed_bytes, 0)
    return parts


def passes_per_step(config: Config) -> float:
    """Returns the time of a step's updates, in units of one forward and backward pass."""
    count = 1 + _FORWARD_SHARE * config.has_reference
    if config.distill.teacher:
        length = config.train.seq_len
        teacher_flops = flops_per_token(_teacher(config.distill.teacher, length).model, length)
        count += _FORWARD_SHARE * teacher_flops / flops_per_token(config.model, length)
    return count * config.grpo.iterations


def rollout_seconds(device: PerDeviceShapes, gpu: Gpu) -> float:
    """Returns the time of a step's sampling, if its prompts and completions are as long as they may be. 0 without GRPO.

    Each pass of an engine reads its weights and its KV cache once, and reads and writes any recurrent states.
    With `grpo.tensor` it also waits for an all-reduce after each block. The host prepares the next pass meanwhile.
    """
    config = device.config
    if config.train.objective != "grpo":
        return 0
    shapes = device.shapes
    grpo = config.grpo
    tensor = grpo.tensor or 1
    prompts = math.ceil(config.train.batch_size / grpo.group_size * tensor / device.layout.size())  # Of one engine.
    completions = prompts * grpo.group_size
    prompt_length = max(shapes.length - grpo.max_new_tokens, 1)
    prefill_flops = prompts * prompt_length * _FORWARD_SHARE * flops_per_token(config.model, prompt_length)
    prefill = prefill_flops / (tensor * gpu.tflops * 1e12 * rates.MATMUL)
    prefill += _all_reduce_seconds(device, gpu, tokens=prompts * prompt_length)

    cache_bytes = _cache_bytes(device, tensor, length=(prompt_length + shapes.length) // 2)
    state_bytes = 4 * sum(count * block.spec.recurrent_state() for block, count in shapes.counts.items()) / tensor
    cache_share = (cache_bytes + state_bytes) / (_CACHE_SHARE * gpu.budget_gib * 2**30)  # Of one completion.
    rounds = math.ceil(completions * max(1 / MOST_ROLLOUT_SLOTS, cache_share))
    read_parameters = min(shapes.parameters, shapes.active_parameters * completions / rounds)
    read_bytes = rounds * device.itemsize * read_parameters / tensor + completions * (cache_bytes + 2 * state_bytes)
    on_gpu = read_bytes / (_DECODING_EFFICIENCY * gpu.memory_gbps * 1e9)
    on_gpu += rounds * _all_reduce_seconds(device, gpu, tokens=completions / rounds)
    return prefill + grpo.max_new_tokens * max(on_gpu, completions * _HOST_SECONDS)


def _all_reduce_seconds(device: PerDeviceShapes, gpu: Gpu, tokens: float) -> float:
    """Returns the time of the all-reduces in an engine's pass. Each moves twice the bytes of an all-gather."""
    tensor = device.config.grpo.tensor or 1
    size = 2 * device.itemsize * tokens * device.config.model.width
    return sum(map(len, device.shapes.layers)) * links.ring_seconds(gpu, size, tensor, min(tensor, gpu.node))


def _cache_bytes(device: PerDeviceShapes, tensor: int, length: int) -> float:
    """Returns what one of an engine's `tensor` GPUs keeps of a sequence in its KV cache."""
    elements = 0
    for block, count in device.shapes.counts.items():
        if isinstance(spec := block.spec, SelfAttentionSpec):
            token = spec.cached_token(tensor)
            channels = max(token.kv_heads, 1) * (token.key_dim + (0 if token.latent else token.value_dim))
            elements += count * spec.kv_cache_tokens(length) * channels
    return device.itemsize * elements
