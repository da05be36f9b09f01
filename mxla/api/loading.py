"""`mxla.load_model`: opens a saved model for use from Python."""

import os

from jax.typing import DTypeLike

from mxla.checkpoint.tokenizer import TOKENIZER_SETTINGS
from mxla.cluster.gpus import claim_memory_share
from mxla.config.root import Overrides, parse_overrides
from mxla.data.tokenizers.tokenizer import TokenizerDescription
from mxla.formats.loading import (
    AS_NEW_DATA,
    scanned_model_for,
    settings_of,
    tokenizer_of,
    type_name,
    with_fused_targets,
)
from mxla.formats.opening import open_model, start_from
from mxla.formats.saving import ModelSaver
from mxla.models.model import Model


def load_model(source: str | os.PathLike[str], *, dtype: DTypeLike | None = None, overrides: Overrides = ()) -> Model:
    """Loads a model from a run folder, a Hugging Face or Megatron folder, or a Hub name, like `from_pretrained`.

    The model is placed on one device, unless `overrides` set `parallel.*`. `dtype` is the type of the computation;
    the weights stay float32. The result is a Flax NNX module that maps tokens to logits, and can be differentiated.
    """
    claim_memory_share()  # Sets XLA's share of GPU memory, which must happen before JAX opens the devices.
    saved = open_model(source)
    user_settings = parse_overrides(overrides)
    defaults = {"precision.compute": type_name(dtype), "checkpoint.start_from": saved.path}
    # Later arguments override earlier ones. `AS_NEW_DATA` resets the settings by which the saved run read its files.
    config = with_fused_targets(settings_of(saved, defaults, AS_NEW_DATA, user_settings), saved)
    # This is the model without weights, with its equal layers compiled as one loop. `trains` allows for gradients.
    scanned_model = scanned_model_for(config, user_settings, trains=True)
    weights = start_from(saved, config.model, scanned_model, config.train.seed)

    def tokenizer() -> TokenizerDescription | None:
        is_changed = any(f"data.{name}" in user_settings for name in TOKENIZER_SETTINGS)
        return tokenizer_of(saved, config, user_settings).description if is_changed else saved.tokenizer

    return Model(config, scanned_model, weights, ModelSaver(tokenizer, saved.export_metadata, saved.unused_tensors))
