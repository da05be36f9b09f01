"""Fills in the settings that a run's checkpoint, starting model, tokenizer and data decide."""

import functools
import logging
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.source import Source
from mxla.config import Config, schedules
from mxla.config.settling import settle
from mxla.data.cutting import cut_into_rows, longest_example
from mxla.data.datasets import Splits
from mxla.data.marks import marked_settings
from mxla.data.sources import find
from mxla.data.splits import open_splits
from mxla.data.tokenizers import Tokenizer
from mxla.errors import InputError
from mxla.training import inheritance, resume
from mxla.training.extending import without_a_jump
from mxla.training.fine_tuning import learning_chat_tokens

_LENGTH_STEP = 64  # A fitted length is a multiple of this.
_LONGEST_FOR_TEXT = 8192  # Text can be cut anywhere, and so need not pay for a context of millions.
_ONE_ROW_AT_A_TIME = 4096  # From this fitted length on.
_log = logging.getLogger(__name__)


class Resolved(NamedTuple):
    config: Config  # With `train.steps` as its length.
    tokenizer: Tokenizer | None
    open_data: Callable[[], Splits] | None  # Opens the files once, and as late as the settings allow.


def resolve(config: Config, source: Source | None, *, resumes: bool, reads_files: bool) -> Resolved:
    """`source` is the checkpoint that the run `resumes`, or else the model that it starts from."""
    given = inheritance.given_in(config)
    fine_tunes = source is not None and not resumes and config.checkpoint.take_over == "weights"
    if isinstance(source, Checkpoint) and resumes:
        config = config.override(inheritance.kept_on_resume(source, given))
    elif source:
        config = _with_source_defaults(config, source, given)

    inherits = bool(config.checkpoint.start_from and resume.readable_tokenizer(source))  # Even with `batches`.
    tokenizer = None
    if reads_files or config.model.vocab_size is None or inherits:
        tokenizer = resume.tokenizer_for(config, source, may_extend=not resumes)
        config = config.override(marked_settings(config, tokenizer))
    unsettled = config
    config = settle(config, tokenizer.size if tokenizer else 1, grow=inherits)

    if config.train.epochs and not reads_files:
        raise InputError("train.epochs needs data files, since `batches` has no known end: set train.steps.")
    open_data = None
    if tokenizer and reads_files:
        named = source is not None or "data.tokenizer" in given
        open_data = functools.cache(functools.partial(_open_data, config, tokenizer, named=named))
    splits = open_data() if open_data and (fine_tunes or config.train.epochs) else None
    if source and fine_tunes and tokenizer and splits:
        if "train.seq_len" not in given:
            config = settle(unsettled.override(_fitted_length(config, source, splits)), tokenizer.size, grow=inherits)
        if not inheritance.has_length(given):
            examples = all(x.stream.supervised for x in splits[0])
            config = config.override({"train.epochs": 3 if examples else 1})
        config = learning_chat_tokens(config, source, tokenizer, [x.stream for x in splits[0]], given)

    config = _with_steps(config, splits, resume.counters(source if not fine_tunes else None, resumes=resumes))
    if fine_tunes:
        has_end = reads_files or inheritance.has_length(given)
        config = config.override(inheritance.fine_tuning_rates(config, given, warms_up=has_end))
    elif isinstance(source, Checkpoint) and not resumes:
        config = without_a_jump(source, config)
    return Resolved(config, tokenizer, open_data)


def _open_data(config: Config, tokenizer: Tokenizer, *, named: bool) -> Splits:
    """Refuses to train a model with a real vocabulary on bytes, unless that tokenizer was `named`."""
    if named or 10 * tokenizer.size >= config.model.vocabulary:
        return open_splits(config, tokenizer)
    if not any(find(path).raw for path in config.data.paths):
        splits = open_splits(config, tokenizer)
        if not any(part.file.prepared for source in splits[0] for part in source.stream.parts):
            return splits  # Megatron's files, or `mock`, whose ids are the model's own.
    raise InputError(
        f"The model has {config.model.vocabulary:,} tokens, but no tokenizer is named, so it would train on raw bytes. "
        "Give the model's own as --tokenizer (data.tokenizer), or `bytes` if you mean that."
    )


def _with_source_defaults(config: Config, source: Source, given: Collection[str]) -> Config:
    settings: dict[str, Any] = {}
    if "train.seq_len" not in given:
        settings["train.seq_len"] = source.config.train.seq_len
    if config.checkpoint.take_over != "weights" and isinstance(source, Checkpoint):
        settings |= inheritance.kept_on_take_over(source, given)
    return config.override(settings)


def length_for(needed: int, config: Config, source: Source) -> int:
    """A `train.seq_len` of at least `needed` that the layout can split, or else the model's context."""
    context = config.model.max_positions or source.published.context
    multiple = math.lcm(_LENGTH_STEP, 2 * config.parallel.context * config.parallel.tensor)
    length = min(multiple * max(math.ceil(needed / multiple), 1), context)
    _log.info("train.seq_len is %d, to fit the data; the model's context is %d", length, context)
    return length


def _fitted_length(config: Config, source: Source, splits: Splits) -> dict[str, int]:
    """The length in which every example fits, up to the model's context.

    Text keeps a run's length, and so do examples that the run has read, whose position would be lost with it.
    """
    streams = [x.stream for x in splits[0]]
    needed = max(longest_example(x.stream, config) for split in splits for x in split)
    text = sum(len(stream) for stream in streams if not stream.supervised)
    if isinstance(source, Checkpoint):
        keeps = bool(text) or bool(set(config.data.paths) & set(source.config.data.paths))
    else:
        keeps = bool(text) and config.model.family not in ("decoder", "vision")
        if text and not keeps:
            needed = max(needed, min(text // config.train.batch_size, _LONGEST_FOR_TEXT), 1)
    if keeps and needed <= config.train.seq_len:
        return {}
    settings = {"train.seq_len": length_for(needed, config, source)}
    if settings["train.seq_len"] >= _ONE_ROW_AT_A_TIME and config.train.micro_batch_size is None:
        settings["train.micro_batch_size"] = 1
    return settings


def _with_steps(config: Config, splits: Splits | None, counters: resume.Counters) -> Config:
    """Replaces `train.epochs` or `train.tokens` by the fewest steps that consume so much."""
    train = config.train
    if train.tokens:
        samples = counters.samples - (counters.tokens - train.tokens) // train.seq_len
    elif train.epochs and splits:
        partial = len(splits[0]) > 1
        rows = sum(cut_into_rows(x.stream, config, partial=partial).size for x in splits[0])
        samples = counters.first_sample + math.ceil(train.epochs * rows)
    else:
        return config
    return config.override({"train.steps": max(schedules.steps_for(train, samples), 1)})
