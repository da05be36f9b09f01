"""`mxla eval`: scores a saved model on every token of some files, or of its run's validation data."""

import functools
import math
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any

from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.source import SavedModel
from mxla.cluster.caches import use_compilation_cache
from mxla.cluster.devices import find_devices
from mxla.config import Config
from mxla.config.families import OF_SAMPLES
from mxla.config.root import Overrides
from mxla.config.settling import resolve_vocabulary
from mxla.data.sampling.cutting import longest_example
from mxla.data.sampling.evaluation_data import (
    READ_WHOLE,
    READING_SETTINGS,
    require_one_choice_of_data,
    rows_of,
    streams_of_files,
)
from mxla.data.sampling.rows import report_overlong
from mxla.data.sampling.splits import fingerprint, open_splits
from mxla.data.store.stream import Stream
from mxla.data.tokenizers.loading import load_tokenizer
from mxla.data.tokenizers.special_tokens import special_token_settings, with_special_tokens
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.formats.loading import (
    AS_NEW_DATA,
    on_these_devices,
    parse_allowed_overrides,
    require_families,
    settings_of,
    tokenizer_of,
)
from mxla.formats.opening import open_model, start_from
from mxla.monitoring.progress import progress_bar
from mxla.sharding.layout import BATCH, make_mesh
from mxla.training.evaluation import score
from mxla.training.kernels import choose_kernels
from mxla.training.resolving import length_for
from mxla.training.train_step import TrainStep

# The settings that the command accepts. A name that ends in a dot stands for a whole section.
_SETTINGS = (
    "model.rotary.",
    "model.window",
    "parallel.",
    "precision.compute",
    "kernels.",
    *(f"model.{family}.{name}" for family, names in OF_SAMPLES.items() for name in sorted(names)),
    "train.seq_len",
    "train.micro_batch_size",
    *READING_SETTINGS,
)
_TOKENS_AT_ONCE = 8192  # On each data-parallel rank.


def evaluate(model: str | os.PathLike[str], paths: Sequence[str], overrides: Overrides = ()) -> dict[str, Any]:
    """Returns the loss, perplexity and other figures of all data sources together, and under `sources` those of each.

    Without `paths`, the model must be a run, and is scored on the data that it held out.
    """
    source = open_model(model)
    accepted = list(_SETTINGS)
    if source.config.model.masked:
        accepted.append("train.seed")  # It decides which tokens are masked.
    given = parse_allowed_overrides(overrides, "eval", *accepted)
    require_one_choice_of_data(paths, given)
    require_families(given, source)
    if not paths:
        configured_paths = settings_of(source, given).data.paths  # This also refuses a bad setting.
        paths = configured_paths if "data.paths" in given else ()
    if not paths and not isinstance(source, Checkpoint):
        raise InputError(f"{model} is no run, so it has no validation data: give --data.")
    config, tokenizer = _config_and_tokenizer(source, paths, given)

    streams = streams_of_files(config, tokenizer) if paths else _validation(config, tokenizer, source)  # type: ignore[arg-type]
    longest = max((longest_example(stream, config) for stream in streams.values()), default=0)
    if paths and "train.seq_len" not in given and longest > config.train.seq_len:
        config = config.override({"train.seq_len": length_for(longest, config, source)})
    samples_by_source = rows_of(streams, config, all_of_them=bool(paths))
    for samples in samples_by_source.values():
        report_overlong(samples)
    sizes = [samples.size for samples in samples_by_source.values()]

    use_compilation_cache()
    train_step = TrainStep(_with_batch(config, given, max(sizes)), find_devices(local=True), trains=False)
    weights = start_from(source, config.model, train_step.network)
    compiled = train_step.lower_evaluate(choose_kernels(train_step, None), "accuracy").compile(
        train_step.compiler_options
    )
    grade = functools.partial(compiled, weights)
    with progress_bar("evaluating", sum(sizes)) as advance:
        scores = {
            name: score(samples, tokenizer, train_step, grade, advance, replies=streams[name].supervised)
            for name, samples in samples_by_source.items()
        }
    total = functools.reduce(operator.add, scores.values())
    reports = [{"source": name, **source_score.report()} for name, source_score in scores.items()]
    return total.report() | {"seq_len": config.train.seq_len, "sources": reports}


def _config_and_tokenizer(
    source: SavedModel, paths: Sequence[str], given: Mapping[str, Any]
) -> tuple[Config, Tokenizer]:
    """Adapts the model's settings to this machine's devices and to the files, if any, which are read whole."""
    data = {"data": READ_WHOLE | AS_NEW_DATA["data"] | {"paths": paths}} if paths else {}
    has_layout = any(name.startswith("parallel.") for name in given)
    layout = {} if has_layout else {"parallel": on_these_devices(source.config).parallel.model_dump()}
    config = settings_of(source, layout, {"train.rampup": None}, data, given)
    if paths or source.tokenizer:
        tokenizer = tokenizer_of(source, config, given)
    else:
        tokenizer = with_special_tokens(load_tokenizer(config.data), config)
    return resolve_vocabulary(config.override(special_token_settings(config, tokenizer)), 1), tokenizer


def _validation(config: Config, tokenizer: Tokenizer, run: Checkpoint) -> dict[str, Stream]:
    """Opens the data that a run held out, by source. Refuses if that can no longer be told from its training data."""
    if run.record["data"] is None:
        raise InputError("The run was given its batches, so it has no validation data: give --data.")
    training, held_out = open_splits(config, tokenizer)
    if not config.data.validation_paths and fingerprint(training) != run.record["data"]["tokens"]:
        raise InputError("The run's data or its split has changed, so what was held out is not known: give --data.")
    return {source.name: source.stream for source in held_out}


def _with_batch(config: Config, given: Mapping[str, Any], rows: int) -> Config:
    """Sets the batch to one microbatch on each data-parallel rank, by default no larger than `rows` need."""
    layout, _ = make_mesh(config, find_devices(local=True))
    ranks = layout.size(BATCH)
    if "train.micro_batch_size" in given and config.train.micro_batch_size:
        micro_batch_size = config.train.micro_batch_size
    else:
        micro_batch_size = min(max(_TOKENS_AT_ONCE // config.train.seq_len, 1), math.ceil(rows / ranks))
    return config.override({"train.micro_batch_size": micro_batch_size, "train.batch_size": micro_batch_size * ranks})
