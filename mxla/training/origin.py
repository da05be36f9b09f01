"""Keeps a new run from repeating the samples of its origin, the saved model that it starts from (`--from`).

A source is one of `data.paths`. If the origin is a run that has read some of the same sources, each of those goes on
after the origin's last sample. How depends on `data.order`. The `native` order, mxla's own shuffle, keeps a position
for each source. The `megatron` order does not, so there a run that would repeat samples can only be refused.

A `SavedModel` is a model on disk in any format. Only one in mxla's own format is also a `Checkpoint`.
"""

import logging
import os

from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.source import SavedModel
from mxla.config import Config
from mxla.data.sampling.datasets import Datasets, DataSplits
from mxla.data.sampling.positions import Position
from mxla.data.sampling.splits import fingerprint
from mxla.data.tokenizers.restoring import restore_tokenizer
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.models.table import sample_builder
from mxla.training.resume import data_change

_RESTART_HINT = "data.keep_positions=false begins every source at its start"
_log = logging.getLogger(__name__)


def continue_origins_data(
    datasets: Datasets, config: Config, origin: SavedModel, tokenizer: Tokenizer, *, first_sample: int
) -> None:
    """Makes the run continue each source that it shares with `origin` after the last sample that the origin read.

    It changes `datasets` in place. It raises an `InputError` if Megatron's order would repeat samples, or if the
    origin's place in a blend cannot be worked out. It neither continues nor checks anything if `data.keep_positions` is
    false, or if the origin has no record of its data.

    `first_sample` is the index of the run's own first sample: 0, unless it takes over the origin's step count.
    """
    blends = datasets.blends  # The sampler of the native order, or None if the run reads in Megatron's order.
    # An imported model, or a run that was given its batches, has no record of its data.
    origin_data = origin.record["data"] if isinstance(origin, Checkpoint) else None
    if not (origin_data and config.data.keep_positions):
        if blends:
            blends.start_afresh(first_sample)
        return
    assert isinstance(origin, Checkpoint)
    old = origin.config
    # The record's `tokens` is a digest of the origin's training data, not a count.
    same_tokens = origin_data["tokens"] == fingerprint(datasets.sources)
    shares_sources = same_tokens or bool(_absolute_paths(config) & _absolute_paths(old))
    if blends is None:
        if shares_sources and old.data.order == "megatron":
            _require_megatrons_next_samples(datasets, config, origin)
        return

    positions = []  # How far the origin has read each of its sources.
    generation = 0  # How often its order has begun anew. A source that needs a new shuffle gets its seed from this.
    if saved_order := origin_data.get("order"):
        positions = [Position.from_record(position) for position in saved_order["positions"]]
        generation = saved_order["generation"]
    elif shares_sources and old.data.order == "native":
        positions = _recomputed_positions(origin, datasets, tokenizer, same_tokens=same_tokens)
    blends.continue_from(positions, first_sample=first_sample, generation=generation, source_names=old.data.paths)
    for name in blends.continued_sources():
        _log.info("data: %s goes on from where %s has got to", name, origin.path)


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
    # `data.weights` are the blend's. With `take_over=weights`, only parameters are loaded, and samples count from 0.
    same_order = old.data.weights == config.data.weights and not data_change(origin, datasets.record)
    if not same_order or config.checkpoint.take_over == "weights":
        raise InputError(
            f"In Megatron's order this run would repeat samples of {origin.path}. To go on after them, set "
            f"checkpoint.take_over=position and keep the sources, weights and data.samples. {_RESTART_HINT}."
        )


def _recomputed_positions(
    origin: Checkpoint, datasets: Datasets, tokenizer: Tokenizer, *, same_tokens: bool
) -> list[Position]:
    """Works out the positions of a checkpoint of mxla 0.1, which holds only the count of samples.

    They follow from that run's datasets, which are built again here. If its data has changed since, a lone source
    counts as a new one, and a blend is refused. `same_tokens` says that both runs train on the very same tokens.
    """
    old = origin.config
    samples = origin.record["samples"]
    splits: DataSplits | None = None
    if same_tokens and len(datasets.sources) == len(old.data.paths):
        splits = datasets.sources, []  # The training sources are open already, and validation ones are not needed.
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
