"""Decides where in its data sources a new run begins, if its origin, the run that it starts from, has read them too."""

import logging
import os

from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.source import SavedModel
from mxla.config import Config
from mxla.data.sampling.datasets import Datasets, DataSplits
from mxla.data.sampling.positions import Position
from mxla.data.sampling.splits import fingerprint
from mxla.data.tokenizers.tokenizer import Tokenizer, restore_tokenizer
from mxla.errors import InputError
from mxla.models.table import sample_builder
from mxla.training.resume import data_change

_RESTART_HINT = "data.keep_positions=false begins every source at its start"
_log = logging.getLogger(__name__)


def follow_origin(
    datasets: Datasets, config: Config, origin: SavedModel, tokenizer: Tokenizer, first_sample: int
) -> None:
    """Makes the run continue each source that it shares with `origin` after the last sample that the origin read.

    `first_sample` is the index of the run's own first sample: 0, unless it takes over the origin's position.
    """
    if not (isinstance(origin, Checkpoint) and origin.record["data"] and config.data.keep_positions):
        if datasets.blends:
            datasets.blends.follow(first_sample, [], 0, ())
        return
    old = origin.config
    saved = origin.record["data"]
    same_tokens = saved["tokens"] == fingerprint(datasets.sources)
    shares_sources = same_tokens or bool(_absolute_paths(config) & _absolute_paths(old))
    if datasets.blends is None:  # The run reads in Megatron's order.
        if shares_sources and old.data.order == "megatron":
            _require_megatrons_next_samples(datasets, config, origin)
        return
    if "order" in saved:
        positions = list(map(Position.restored, saved["order"]["positions"]))
    elif shares_sources and old.data.order == "native":
        positions = _positions_of_format_1(origin, datasets, tokenizer, same_tokens=same_tokens)
    else:
        positions = []
    datasets.blends.follow(first_sample, positions, saved.get("order", {}).get("generation", 0), old.data.paths)
    for dataset, start in zip(datasets.blends.sets, datasets.blends.phases[-1].starts, strict=True):
        if start.place or start.earlier:
            _log.info("data: %s goes on from where %s has got to", dataset.sources[0].name, origin.path)


def _absolute_paths(config: Config) -> set[str]:
    return {os.path.abspath(os.path.expanduser(path)) for path in config.data.paths}


def _require_megatrons_next_samples(datasets: Datasets, config: Config, origin: Checkpoint) -> None:
    """Refuses a run that would repeat the origin's samples in Megatron's order.

    That order has no position in each source, but only the index of the blend's next sample. Under another seed or
    sequence length the samples differ anyway.
    """
    old = origin.config
    if (old.train.seed, old.train.seq_len) != (config.train.seed, config.train.seq_len):
        return
    same_order = old.data.weights == config.data.weights and not data_change(origin, datasets.record)
    if not same_order or config.checkpoint.take_over == "weights":
        raise InputError(
            f"In Megatron's order this run would repeat samples of {origin.path}. To go on after them, set "
            f"checkpoint.take_over=position and keep the sources, weights and data.samples. {_RESTART_HINT}."
        )


def _positions_of_format_1(
    origin: Checkpoint, datasets: Datasets, tokenizer: Tokenizer, *, same_tokens: bool
) -> list[Position]:
    """Works out the positions of a checkpoint of mxla 0.1, which holds only the count of samples.

    They follow from that run's datasets, which are built again here.
    """
    old = origin.config
    samples = origin.record["samples"]
    splits: DataSplits | None = None
    if same_tokens and len(datasets.sources) == len(old.data.paths):
        splits = datasets.sources, []
    try:
        old_tokenizer = restore_tokenizer(origin.tokenizer) if origin.tokenizer else tokenizer
        old_datasets = Datasets(sample_builder(old), old_tokenizer, samples, splits)
        change = data_change(origin, old_datasets.record)
    except InputError as error:
        change = str(error).removesuffix(".")
    if change and len(old.data.paths) > 1:
        raise InputError(f"It is not known how far {origin.path} has read its sources: {change}. {_RESTART_HINT}.")
    if change:
        return []
    assert old_datasets.blends
    return old_datasets.blends.positions(samples)
