"""What the objectives of post-training add to the planner's estimates: a reference, a teacher, or engines that sample.

`device` describes one GPU's part of the model that is trained.
"""

import functools

from mxla.config import Config
from mxla.models.flops import flops_per_token
from mxla.planning.per_device import PerDeviceShapes
from mxla.planning.shapes import Shapes

_FORWARD_SHARE = 1 / 3  # Of the time of a forward and a backward pass.
_FLOAT32_LOGITS_BYTES = 2**31  # What these losses hold of a chunk's logits, beyond the cross-entropy.
_ENGINE_WEIGHT_BYTES = 24 * 2**30  # About the most that `grpo.tensor`'s default leaves on a GPU.
_ENGINE_SCRATCH_BYTES = 4 * 2**30  # With a small KV cache. It takes more only where there is room.


@functools.lru_cache(4)
def _teacher(name: str, seq_len: int) -> Shapes:
    from mxla.training.objectives.distillation import teacher_settings  # Here, since it imports Flax.

    return Shapes(teacher_settings(name).model, seq_len)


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
        weights = device.itemsize * device.shapes.parameters
        shard = weights / config.grpo.tensor if config.grpo.tensor else min(weights, _ENGINE_WEIGHT_BYTES)
        parts["rollouts"] = max(shard + _ENGINE_SCRATCH_BYTES - freed_bytes, 0)
    return parts


def passes_per_step(config: Config) -> float:
    """Returns a step's time in units of its forward and backward pass. It leaves out GRPO's sampling."""
    count = 1 + _FORWARD_SHARE * config.has_reference
    if config.distill.teacher:
        length = config.train.seq_len
        teacher_flops = flops_per_token(_teacher(config.distill.teacher, length).model, length)
        count += _FORWARD_SHARE * teacher_flops / flops_per_token(config.model, length)
    return count * config.grpo.iterations
