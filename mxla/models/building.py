"""Turns the settings into an `Architecture`: the family's blocks, then freezing, LoRA and FP8 on top of them."""

from mxla.config import Config
from mxla.config.model import ModelConfig
from mxla.kernels.fp8.scaling import Recipe
from mxla.kernels.target import Target
from mxla.layers.fp8 import in_fp8
from mxla.layers.lora import freeze_and_adapt
from mxla.models.table import model_family
from mxla.runtime.blocks import Architecture
from mxla.sharding.layout import Layout


def architecture_of(config: ModelConfig, layout: Layout) -> Architecture:
    """Returns the blocks of a model of any family. It refuses a layout that does not divide the model's sizes."""
    return model_family(config).architecture(layout)


def as_configured(blocks: Architecture, config: Config, target: Target, *, trains: bool, history: bool) -> Architecture:
    """Applies the config's frozen parts, LoRA and FP8 to an architecture.

    If the caller never `trains`, all weights are frozen, and so are stored in the type of the computation. `history`
    says whether a trainer keeps the amax history of delayed FP8 scaling.
    """
    precision = config.precision
    if config.lora or config.train.frozen or not trains:
        frozen_parts = config.train.frozen if trains or config.lora else None  # None is all of them.
        blocks = freeze_and_adapt(blocks, precision.compute_type(target.default_dtype), config.lora, frozen_parts)
    if precision.compute == "fp8":
        recipe = Recipe.of(precision.fp8, target, history=history)
        blocks = in_fp8(blocks, precision.fp8, recipe, config.model.layers)
    return blocks
