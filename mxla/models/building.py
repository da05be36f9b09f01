"""From the settings to the blocks that run."""

from collections.abc import Callable

from mxla.config import Config
from mxla.config.model import ModelConfig
from mxla.kernels.fp8.scaling import Recipe
from mxla.kernels.target import Target
from mxla.layers.fp8 import in_fp8
from mxla.layers.lora import freeze_and_adapt
from mxla.models.bert import bert
from mxla.models.decoder import decoder
from mxla.models.retro import retro
from mxla.models.t5 import t5
from mxla.models.vision import vision_language
from mxla.runtime.blocks import Architecture
from mxla.sharding.layout import Layout


def architecture_of(config: ModelConfig, layout: Layout) -> Architecture:
    builders: dict[str, Callable[[ModelConfig, Layout], Architecture]]
    builders = {"decoder": decoder, "bert": bert, "encoder": t5, "retro": retro, "vision": vision_language}
    return builders[config.family](config, layout)


def as_configured(blocks: Architecture, config: Config, target: Target, *, trains: bool, history: bool) -> Architecture:
    """With adapters, frozen weights and FP8. `history` says whether a trainer keeps FP8's."""
    precision = config.precision
    if config.lora or config.train.frozen or not trains:
        parts = config.train.frozen if trains or config.lora else None
        blocks = freeze_and_adapt(blocks, precision.compute_type(target.default_dtype), config.lora, parts)
    if precision.compute == "fp8":
        blocks = in_fp8(blocks, precision.fp8, Recipe.of(precision.fp8, target, history=history), config.model.layers)
    return blocks
