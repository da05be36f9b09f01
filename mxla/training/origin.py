"""Where in its sources a new run begins, if the run that it starts from has read them too."""

import logging
import os

from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.source import SavedModel
from mxla.config import Config
from mxla.data.sampling.datasets import Datasets, Splits
from mxla.data.sampling.positions import Position
from mxla.data.sampling.splits import fingerprint
from mxla.data.tokenizers.tokenizer import Tokenizer, restore_tokenizer
from mxla.errors import InputError
from mxla.training.resume import data_change

_AFRESH = "data.keep_positions=false begins every source at its start"
_log = logging.getLogger(__name__)


def follow_origin(data: Datasets, config: Config, origin: SavedModel, tokenizer: Tokenizer, first: int) -> None:
    """Makes the run's first sample, which has the index `first`, follow the origin's last in each shared source."""
    if not (isinstance(origin, Checkpoint) and origin.record["data"] and config.data.keep_positions):
        if data.blends:
            data.blends.follow(first, [], 0, ())
        return
    old, saved = origin.config, origin.record["data"]
    same_tokens = saved["tokens"] == fingerprint(data.sources)
    shares = same_tokens or bool(_places(config) & _places(old))
    if data.blends is None:
        if shares and old.data.order == "megatron":
            _require_megatrons_next_samples(data, config, origin)
        return
    if "order" in saved:
        positions = list(map(Position.restored, saved["order"]["positions"]))
    elif shares and old.data.order == "native":
        positions = _positions_of_format_1(origin, data, tokenizer, same_tokens=same_tokens)
    else:
        positions = []
    data.blends.follow(first, positions, saved.get("order", {}).get("generation", 0), old.data.paths)
    for own, start in zip(data.blends.sets, data.blends.phases[-1].starts, strict=True):
        if start.place or start.earlier:
            _log.info("data: %s goes on from where %s has got to", own.sources[0].name, origin.path)


def _places(config: Config) -> set[str]:
    return {os.path.abspath(os.path.expanduser(path)) for path in config.data.paths}


def _require_megatrons_next_samples(data: Datasets, config: Config, origin: Checkpoint) -> None:
    """Megatron's order has no position in a source, but only the index of the blend's next sample."""
    old = origin.config
    if (old.train.seed, old.train.seq_len) != (config.train.seed, config.train.seq_len):
        return
    same_order = old.data.weights == config.data.weights and not data_change(origin, data.record)
    if not same_order or config.checkpoint.take_over == "weights":
        raise InputError(
            f"In Megatron's order this run would repeat samples of {origin.path}. To go on after them, set "
            f"checkpoint.take_over=position and keep the sources, weights and data.samples. {_AFRESH}."
        )


def _positions_of_format_1(
    origin: Checkpoint, data: Datasets, tokenizer: Tokenizer, *, same_tokens: bool
) -> list[Position]:
    """mxla 0.1 stored only the count of samples, so the positions follow from that run's sources."""
    old, samples = origin.config, origin.record["samples"]
    splits: Splits | None = None
    if same_tokens and len(data.sources) == len(old.data.paths):
        splits = data.sources, []
    try:
        then = Datasets(old, restore_tokenizer(origin.tokenizer) if origin.tokenizer else tokenizer, samples, splits)
        change = data_change(origin, then.record)
    except InputError as error:
        change = str(error).removesuffix(".")
    if change and len(old.data.paths) > 1:
        raise InputError(f"It is not known how far {origin.path} has read its sources: {change}. {_AFRESH}.")
    if change:
        return []
    assert then.blends
    return then.blends.positions(samples)
