"""Opens a saved model."""

import os

from jax.typing import DTypeLike

from mxla.cluster.gpus import claim_memory_share
from mxla.config.root import Overrides, parse_overrides
from mxla.formats.loading import (
    AS_NEW_DATA,
    network_for,
    settings_of,
    type_name,
)
from mxla.formats.opening import open_model, start_from
from mxla.models.model import Model


def load_model(source: str | os.PathLike[str], *, dtype: DTypeLike | None = None, overrides: Overrides = ()) -> Model:
    """A run folder's, Hugging Face folder's or Hub name's model, on one device unless `overrides` set `parallel.*`.

    `dtype` is the type of the computation; the weights stay float32.
    """
    claim_memory_share()
    saved, given = open_model(source), parse_overrides(overrides)
    compute = type_name(dtype)
    own = {"precision.compute": compute, "checkpoint.start_from": saved.path}
    config = settings_of(saved, own, AS_NEW_DATA, given)
    network = network_for(config, given, trains=True)
    return Model(config, network, start_from(saved, config.model, network, config.train.seed))
