"""What `mxla eval` does."""

import functools
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any

from mxla.checkpoint.saved import Checkpoint
from mxla.cluster.caches import use_compilation_cache
from mxla.cluster.devices import find_devices
from mxla.config import Config
from mxla.config.families import OF_SAMPLES
from mxla.config.root import Overrides
from mxla.config.settling import resolve_vocabulary
from mxla.data.sampling.cutting import longest_example
from mxla.data.sampling.evaluation_data import OF_READING, WHOLE, require_one_choice_of_data, rows_of, streams_of_files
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
    only_settings,
    require_families,
    settings_of,
    tokenizer_of,
)
from mxla.formats.opening import open_model, start_from
from mxla.monitoring.progress import counting
from mxla.sharding.layout import BATCH, make_mesh
from mxla.training.evaluation import score
from mxla.training.kernels import choose_kernels
from mxla.training.resolving import length_for
from mxla.training.train_step import TrainStep

_SETTINGS = (
    *("model.rotary.", "model.window", "parallel.", "precision.compute", "kernels."),
    *(f"model.{family}.{name}" for family, names in OF_SAMPLES.items() for name in sorted(names)),
    *("train.seq_len", "train.micro_batch_size", *OF_READING),
)
_TOKENS_AT_ONCE = 8192  # On each data-parallel rank.


def evaluate(model: str | os.PathLike[str], paths: Sequence[str], overrides: Overrides = ()) -> dict[str, Any]:
    """The figures of all sources together, and under `sources` those of each."""
    source = open_model(model)
    given = only_settings(overrides, "eval", *_SETTINGS, *["train.seed"] * source.config.model.masked)
    require_one_choice_of_data(paths, given)
    require_families(given, source)
    paths = paths or settings_of(source, given).data.paths * ("data.paths" in given)
    if not paths and not isinstance(source, Checkpoint):
        raise InputError(f"{model} is no run, so it has no validation data: give --data.")
    whole = {"data": WHOLE | AS_NEW_DATA["data"] | {"paths": paths}} if paths else {}
    chosen = any(name.startswith("parallel.") for name in given)
    layout = {} if chosen else {"parallel": on_these_devices(source.config).parallel.model_dump()}
    config = settings_of(source, layout, {"train.rampup": None}, whole, given)
    tokenizer = (
        tokenizer_of(source, config, given)
        if paths or source.tokenizer
        else with_special_tokens(load_tokenizer(config.data), config)
    )
    config = resolve_vocabulary(config.override(special_token_settings(config, tokenizer)), 1)
    streams = streams_of_files(config, tokenizer) if paths else _validation(config, tokenizer, source)  # type: ignore[arg-type]
    longest = max((longest_example(stream, config) for stream in streams.values()), default=0)
    if paths and "train.seq_len" not in given and longest > config.train.seq_len:
        config = config.override({"train.seq_len": length_for(longest, config, source)})
    sources = rows_of(streams, config, all_of_them=bool(paths))
    for rows in sources.values():
        report_overlong(rows)

    use_compilation_cache()
    most = max(rows.size for rows in sources.values())
    program = TrainStep(_with_batch(config, given, most), find_devices(local=True), trains=False)
    weights = start_from(source, config.model, program.network)
    step = program.lower_evaluate(choose_kernels(program, None), "grade").compile(program.compiler_options)
    with counting("evaluating", sum(rows.size for rows in sources.values())) as advance:
        how = tokenizer, program, functools.partial(step, weights), advance
        scores = {name: score(rows, *how, replies=streams[name].supervised) for name, rows in sources.items()}
    each = [{"source": name, **found.report()} for name, found in scores.items()]
    return functools.reduce(operator.add, scores.values()).report() | {"seq_len": config.train.seq_len, "sources": each}


def _validation(config: Config, tokenizer: Tokenizer, run: Checkpoint) -> dict[str, Stream]:
    if run.record["data"] is None:
        raise InputError("The run was given its batches, so it has no validation data: give --data.")
    training, held_out = open_splits(config, tokenizer)
    if not config.data.validation_paths and fingerprint(training) != run.record["data"]["tokens"]:
        raise InputError("The run's data or its split has changed, so what was held out is not known: give --data.")
    return {source.name: source.stream for source in held_out}


def _with_batch(config: Config, given: Mapping[str, Any], rows: int) -> Config:
    """One microbatch on each rank, and no larger than the data."""
    ranks = make_mesh(config, find_devices(local=True))[0].size(BATCH)
    micro = min(max(_TOKENS_AT_ONCE // config.train.seq_len, 1), -(-rows // ranks))
    micro = config.train.micro_batch_size or micro if "train.micro_batch_size" in given else micro
    return config.override({"train.micro_batch_size": micro, "train.batch_size": micro * ranks})
