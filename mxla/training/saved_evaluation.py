"""Scores a saved model on every token of some files, or of the validation data that its run held out.

This is the work of `mxla eval`. A *source* is one data path, a `Stream` is a source's tokens, and the model's
`SampleBuilder` cuts a stream into rows. `given` holds the settings from the command line, by dotted name.

A `SavedModel` is a model on disk in any format. Only one in mxla's own format is also a `Checkpoint`.
"""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.source import SavedModel
from mxla.checkpoint.tokenizer import tokenizer_for
from mxla.cluster.caches import use_compilation_cache
from mxla.cluster.devices import find_devices
from mxla.config import Config
from mxla.data.sampling.builder import SampleBuilder
from mxla.data.sampling.evaluation_data import READ_WHOLE, rows_of, streams_of_files
from mxla.data.sampling.rows import report_overlong
from mxla.data.sampling.splits import fingerprint, open_splits
from mxla.data.store.stream import Stream
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.formats.loading import AS_NEW_DATA, on_these_devices, settings_of, tokenizer_of
from mxla.formats.opening import start_from
from mxla.models.table import sample_builder
from mxla.models.tokenization import resolve_with_tokenizer
from mxla.monitoring.progress import progress_bar
from mxla.sharding.layout import BATCH, make_mesh
from mxla.training.evaluation import score
from mxla.training.kernels import choose_kernels
from mxla.training.resolving import length_for
from mxla.training.train_step import TrainStep

_MICROBATCH_TOKENS = 8192  # The default size of a microbatch, on each data-parallel rank.


def evaluate_saved_model(saved_model: SavedModel, paths: Sequence[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the loss, perplexity and other figures of all data sources together, and under `sources` those of each.

    It scores the files at `paths`. Without any, `saved_model` must be a run's checkpoint, and is scored on the data
    that the run held out. The result's `seq_len` is the length used, which for `paths` may have grown to fit them.
    """
    config, tokenizer = _config_and_tokenizer(saved_model, paths, given)

    builder = sample_builder(config)
    if paths:
        streams = streams_of_files(builder, tokenizer)
    else:
        assert isinstance(saved_model, Checkpoint)
        streams = _validation(builder, tokenizer, saved_model)
    # The sequence length grows to fit the longest example of new files. Held-out data keeps the run's length.
    longest = max(map(builder.longest_example, streams.values()), default=0)
    if paths and "train.seq_len" not in given and longest > config.train.seq_len:
        config = config.override({"train.seq_len": length_for(longest, config, saved_model)})
    # A source without rows is an error if the user named it. One that the run held out is skipped.
    samples_by_source = rows_of(streams, sample_builder(config), all_of_them=bool(paths))
    for samples in samples_by_source.values():
        report_overlong(samples)
    sizes = [samples.size for samples in samples_by_source.values()]

    use_compilation_cache()
    train_step = TrainStep(_with_batch(config, given, max(sizes)), find_devices(local=True), trains=False)
    weights = start_from(saved_model, config.model, train_step.sharded_model)
    kernels = choose_kernels(train_step, record=None)  # No kernels.json keeps the choices.
    # In this mode the step returns a batch's summed loss and its number of right replies, as `score` expects.
    compiled = train_step.lower_evaluate(kernels, mode="accuracy").compile(train_step.compiler_options)
    evaluate_batch = functools.partial(compiled, weights)
    with progress_bar("evaluating", sum(sizes)) as advance:
        scores = {
            name: score(samples, tokenizer, train_step, evaluate_batch, advance, replies=streams[name].supervised)
            for name, samples in samples_by_source.items()
        }
    total = functools.reduce(operator.add, scores.values())
    reports = [{"source": name, **source_score.report()} for name, source_score in scores.items()]
    return total.report() | {"seq_len": config.train.seq_len, "sources": reports}


def _config_and_tokenizer(
    saved_model: SavedModel, paths: Sequence[str], given: Mapping[str, Any]
) -> tuple[Config, Tokenizer]:
    """Adapts the model's settings to this machine's devices and to the files, if any, which are read whole."""
    # New files are tokenized by the current rules, even if the model's run read its own by older ones.
    data = {"data": READ_WHOLE | AS_NEW_DATA["data"] | {"paths": paths}} if paths else {}
    has_layout = any(name.startswith("parallel.") for name in given)
    layout = {} if has_layout else {"parallel": on_these_devices(saved_model.config).parallel.model_dump()}
    # A ramp-up is dropped, since `_with_batch` replaces the batch size that it leads to.
    config = settings_of(saved_model, layout, {"train.rampup": None}, data, given)
    # If a run saved no copy of its tokenizer, its held-out data is scored with the one that its settings name.
    uses_saved_tokenizer = paths or saved_model.tokenizer
    tokenizer = tokenizer_of(saved_model, config, given) if uses_saved_tokenizer else tokenizer_for(config, None)
    # The saved weights fix the vocabulary, so it is kept even if the tokenizer has more ids.
    return resolve_with_tokenizer(config, tokenizer, if_larger="keep"), tokenizer


def _validation(builder: SampleBuilder, tokenizer: Tokenizer, run: Checkpoint) -> dict[str, Stream]:
    """Opens the data that a run held out, by source.

    If it was split off the training files, a change to those or to the split is refused. Files of its own
    (`data.validation_paths`) are read as they are now.
    """
    # The checkpoint records the run's data, with a fingerprint of its training tokens under "tokens".
    if run.record["data"] is None:
        raise InputError("The run was given its batches, so it has no validation data: give --data.")
    if (objective := run.config.train.objective) in ("dpo", "grpo"):
        raise InputError(
            f"mxla eval scores text and examples, and this run held out data for {objective}: give --data or --tasks. "
            "In Python, mxla.Run(folder).evaluate() repeats the run's own validation."
        )
    training, held_out = open_splits(builder, tokenizer)
    if not builder.config.data.validation_paths and fingerprint(training) != run.record["data"]["tokens"]:
        raise InputError("The run's data or its split has changed, so what was held out is not known: give --data.")
    return {part.name: part.stream for part in held_out}


def _with_batch(config: Config, given: Mapping[str, Any], rows: int) -> Config:
    """Sets the global batch to one microbatch on each data-parallel rank.

    Unless the user gives its size, a microbatch is no larger than needed for `rows`, the rows of the largest source.
    """
    layout, _ = make_mesh(config, find_devices(local=True))
    ranks = layout.size(BATCH)
    if "train.micro_batch_size" in given and config.train.micro_batch_size:
        micro_batch_size = config.train.micro_batch_size
    else:
        micro_batch_size = min(max(_MICROBATCH_TOKENS // config.train.seq_len, 1), math.ceil(rows / ranks))
    return config.override({"train.micro_batch_size": micro_batch_size, "train.batch_size": micro_batch_size * ranks})
