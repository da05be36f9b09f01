"""The table of model families, which are mxla's kinds of model: decoder, BERT, T5, RETRO and vision-language.

Where Megatron has a `pretrain_*.py` script for each, mxla has a `ModelFamily`, which tells training, generation and
export how to build the model and what inputs it takes. This module imports no Flax, so it is cheap to import.
"""

from mxla.config import Config
from mxla.config.families import Family
from mxla.config.model import ModelConfig
from mxla.data.sampling.builder import SampleBuilder
from mxla.models.bert.family import Bert
from mxla.models.decoder.family import Decoder
from mxla.models.family import ModelFamily
from mxla.models.retro.family import Retro
from mxla.models.t5.family import T5
from mxla.models.vision.family import VisionLanguage

# A key other than "decoder" is the section of `model.*` whose presence selects the family.
FAMILIES: dict[Family, type[ModelFamily]] = {
    "decoder": Decoder,
    "bert": Bert,
    "encoder": T5,
    "retro": Retro,
    "vision": VisionLanguage,
}


def model_family(model: ModelConfig) -> ModelFamily:
    """Returns the family of a model with these settings."""
    return FAMILIES[model.family](model)


def sample_builder(config: Config) -> SampleBuilder:
    """Returns the object that turns a run's data into samples for its family of model.

    Callers pass it to `mxla.data`, which does not import the models.
    """
    return model_family(config.model).samples(config)


def is_same_family(first: ModelConfig, second: ModelConfig) -> bool:
    """Whether two models are of one family, such as both T5. Their sizes, blocks and optional heads may differ."""
    return first.family == second.family
