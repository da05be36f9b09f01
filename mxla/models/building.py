"""Turns the settings into an `Architecture`: the family's blocks, then freezing, LoRA and FP8 on top of them.

An `Architecture` lists a model's blocks (embedding, attention, MLP, head) as functions that build them, so it holds no
weights yet. A family is a kind of model: decoder, BERT, T5, RETRO or vision-language. Training and the loading of saved
models both build their model here, where Megatron would call a `model_provider`.

A `Layout` has the parallel sizes and their collectives, like Megatron's `parallel_state`.
"""

from mxla.config import Config
from mxla.config.model import ModelConfig
from mxla.kernels.fp8.recipe import Recipe
from mxla.kernels.target import Target
from mxla.layers.fp8 import in_fp8
from mxla.layers.lora import freeze_and_adapt
from mxla.models.table import model_family
from mxla.runtime.blocks import Architecture
from mxla.sharding.layout import Layout


def architecture_of(config: ModelConfig, layout: Layout) -> Architecture:
    """Returns the blocks of a model of any family. It refuses a layout that does not divide the model's sizes."""
    return model_family(config).architecture(layout)


def with_freezing_lora_and_fp8(
    blocks: Architecture, config: Config, target: Target, *, trains: bool, keeps_amax_history: bool
) -> Architecture:
    """Returns the architecture with the config's frozen parts, LoRA adapters and FP8 matmuls applied.

    A *part* is a model's "encoder", "projector", "cross_attention" or "decoder". Nothing trains in the parts that
    `train.frozen` lists. Without LoRA, the other parts train in full. With it, their weights are frozen too, and only
    their adapters and the kinds of weight in `lora.unfrozen` train. A projector gets no adapters, and trains in full.

    `target` describes the device to compile for. With `trains=False` all weights are frozen, and so are stored in the
    compute dtype. A model with LoRA ignores `trains`, and is built as for training. `keeps_amax_history` says whether
    the caller keeps the amax history of delayed FP8 scaling. If it does not, current scaling is used instead.
    """
    precision = config.precision
    if config.lora or config.train.frozen or not trains:
        # None freezes every part. LoRA needs the list even outside training, since only the other parts get adapters.
        frozen_parts = config.train.frozen if trains or config.lora else None
        dtype = precision.compute_type(target.default_dtype)
        blocks = freeze_and_adapt(blocks, config.model, dtype, config.lora, frozen_parts)
    if precision.compute == "fp8":
        recipe = Recipe.of(precision.fp8, target, keeps_amax_history=keeps_amax_history)
        # It needs the number of layers, since the settings may keep the first and the last ones out of FP8.
        blocks = in_fp8(blocks, precision.fp8, recipe, config.model.layers)
    return blocks
