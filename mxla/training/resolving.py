"""Fills in the settings that a run's checkpoint, starting model, tokenizer and data decide."""

import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.source import SavedModel
from mxla.checkpoint.tokenizer import readable_tokenizer, tokenizer_for
from mxla.config import Config, schedules
from mxla.config.settling import resolve_vocabulary
from mxla.data.sampling.cutting import cut_into_rows, longest_example
from mxla.data.sampling.datasets import Splits
from mxla.data.sampling.splits import open_splits
from mxla.data.store.sources import find
from mxla.data.tokenizers.special_tokens import special_token_settings
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.training import inheritance, resume
from mxla.training.extending import without_a_jump
from mxla.training.fine_tuning import learning_chat_tokens

_LENGTH_STEP = 64  # A fitted length is a multiple of this.
_LONGEST_FOR_TEXT = 8192  # Text can be cut anywhere, and so need not pay for a context of millions.
_USUAL_FOR_TEXT = 1024
_ENOUGH_STEPS = 100  # A fine-tune's rows are made no larger than leaves it so many.
_ONE_ROW_AT_A_TIME = 4096  # From this fitted length on.
_log = logging.getLogger(__name__)


class Resolved(NamedTuple):
    config: Config  # With `train.steps` as its length.
    tokenizer: Tokenizer | None
    open_data: Callable[[], Splits] | None  # Opens the files once, and as late as the settings allow.


def resolve(config: Config, source: SavedModel | None, *, resumes: bool, reads_files: bool) -> Resolved:
    """`source` is the checkpoint that the run `resumes`, or else the model that it starts from."""
    given = inheritance.given_in(config)
    fine_tunes = source is not None and not resumes and config.checkpoint.take_over == "weights"
    if isinstance(source, Checkpoint) and resumes:
        config = config.override(inheritance.kept_on_resume(source, given))
    elif source:
        config = _with_source_defaults(config, source, given)

    inherits = bool(config.checkpoint.start_from and readable_tokenizer(source))  # Even with `batches`.
    tokenizer = None
    if reads_files or config.model.vocab_size is None or inherits:
        tokenizer = tokenizer_for(config, source, may_extend=not resumes)
        config = config.override(special_token_settings(config, tokenizer))
    unsettled = config
    config = resolve_vocabulary(config, tokenizer.size if tokenizer else 1, grow=inherits)

    if config.train.epochs and not reads_files:
        raise InputError("train.epochs needs data files, since `batches` has no known end: set train.steps.")
    open_data = None
    if tokenizer and reads_files:
        named = source is not None or "data.tokenizer" in given
        open_data = functools.cache(functools.partial(_open_data, config, tokenizer, named=named))
    splits = open_data() if open_data and (fine_tunes or config.train.epochs) else None
    if source and fine_tunes and tokenizer and splits:
        if "train.seq_len" not in given:
            config = resolve_vocabulary(
                unsettled.override(_fitted_length(config, source, splits)), tokenizer.size, grow=inherits
            )
        if not inheritance.has_length(given):
            examples = all(x.stream.supervised for x in splits[0])
            config = config.override({"train.epochs": 3 if examples else 1})
        if "data.pack_tokens" not in given:
            config = config.override(_lighter_packing(config, source, splits))
        config = learning_chat_tokens(config, source, tokenizer, [x.stream for x in splits[0]], given)

    config = _with_steps(config, splits, resume.counters(source if not fine_tunes else None, resumes=resumes))
    if source and fine_tunes:
        has_end = reads_files or inheritance.has_length(given)
        config = config.override(inheritance.fine_tuning_rates(config, source, given, warms_up=has_end))
    elif isinstance(source, Checkpoint) and not resumes:
        config = without_a_jump(source, config, given)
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


def _with_source_defaults(config: Config, source: SavedModel, given: Mapping[str, Any]) -> Config:
    settings: dict[str, Any] = {}
    if "train.seq_len" not in given:
        settings["train.seq_len"] = source.config.train.seq_len
    if config.checkpoint.take_over != "weights" and isinstance(source, Checkpoint):
        settings |= inheritance.kept_on_take_over(source, given)
    return config.override(settings)


def length_for(needed: int, config: Config, source: SavedModel) -> int:
    """A `train.seq_len` of at least `needed` that the layout can split, or else the model's context."""
    context = config.model.max_positions or source.published.context
    multiple = math.lcm(_LENGTH_STEP, 2 * config.parallel.context * config.parallel.tensor)
    length = min(multiple * max(math.ceil(needed / multiple), 1), context)
    _log.info("train.seq_len is %d, to fit the data; the model's context is %d", length, context)
    return length


def _shares_sources(config: Config, source: SavedModel) -> bool:
    return isinstance(source, Checkpoint) and bool(set(config.data.paths) & set(source.config.data.paths))


def _has_read_text(source: SavedModel) -> bool:
    """Whether it is a run whose `train.seq_len` was chosen for text, and not fitted to examples."""
    if not isinstance(source, Checkpoint):
        return False
    order = (source.record["data"] or {}).get("order")
    if not (order and source.config.checkpoint.start_from):
        return True
    return any(start["window"] for start in order["phases"][0]["starts"])


def _text_length(config: Config, lengths: Sequence[int]) -> int:
    """As long as leaves an epoch of sources of these lengths enough steps, and gives each weighted one a row."""
    per_row = sum(lengths) // config.train.batch_size
    length = min(max(per_row // _ENOUGH_STEPS, min(per_row, _USUAL_FOR_TEXT)), _LONGEST_FOR_TEXT)
    if config.data.weights:
        length = min(length, min(lengths) - 1)
    return length - length % _LENGTH_STEP


def _fitted_length(config: Config, source: SavedModel, splits: Splits) -> dict[str, int]:
    """The length in which every example fits, up to the model's context.

    A run's length stays if it is enough, for text and for sources that the run has read.
    """
    needed = max(longest_example(x.stream, config) for split in splits for x in split)
    texts = [len(x.stream) for x in splits[0] if not x.stream.supervised]
    is_decoder = config.model.family in ("decoder", "vision")
    stays = _shares_sources(config, source) or (texts and (_has_read_text(source) or not is_decoder))
    if stays and needed <= config.train.seq_len:
        return {}
    if texts and not stays:
        needed = max(needed, _text_length(config, texts))
    settings = {"train.seq_len": length_for(needed, config, source)}
    if settings["train.seq_len"] >= _ONE_ROW_AT_A_TIME and config.train.micro_batch_size is None:
        settings["train.micro_batch_size"] = 1
    return settings


def _lighter_packing(config: Config, source: SavedModel, splits: Splits) -> dict[str, int | None]:
    """Few examples in full rows would make a run of a step or two, so their rows are filled less."""
    if not config.data.packing or config.model.family != "decoder":
        return {}
    if _shares_sources(config, source):  # The same rows keep their position.
        return {"data.pack_tokens": source.config.data.pack_tokens}
    if not config.train.epochs or not all(x.stream.supervised for x in splits[0]):
        return {}
    tokens = config.train.epochs * sum(len(x.stream) for x in splits[0])
    fill = math.ceil(tokens / (_ENOUGH_STEPS * config.train.batch_size))
    return {"data.pack_tokens": fill} if fill < config.train.seq_len else {}


def _with_steps(config: Config, splits: Splits | None, counters: resume.Counters) -> Config:
    """Replaces `train.epochs` or `train.tokens` by the fewest steps that consume so much."""
    train = config.train
    if train.tokens:
        samples = counters.samples - (counters.tokens - train.tokens) // train.seq_len
    elif train.epochs and splits:
        partial = len(splits[0]) > 1 and config.data.order == "native"
        rows = sum(cut_into_rows(x.stream, config, partial=partial).size for x in splits[0])
        samples = counters.first_sample + math.ceil(train.epochs * rows)
        if config.data.order == "megatron" and len(splits[0]) > 1 and not config.data.weights:
            samples -= samples % train.batch_size  # That blend ends with its first epoch.
    else:
        return config
    return config.override({"train.steps": max(schedules.steps_for(train, samples), 1)})
