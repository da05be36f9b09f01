"""Resolves a run's config: fills in the settings that its checkpoint, starting model, tokenizer and data decide.

The trainer's set-up calls `resolve` before it builds the model. Throughout, `given` holds the settings that the user
has set, and `splits` is (training sources, validation sources). A *source* is one data path, and its `Stream` is its
tokens: plain text or, if `supervised`, SFT examples. A *row* is one sequence of a batch. `sample_builder(config)` is
the object that cuts streams into rows for this kind of model.

A `SavedModel` is a model on disk in any format: Hugging Face's, Megatron's or mxla's. Only mxla's is also a
`Checkpoint`, which alone records a run's settings and its place in the data.

`checkpoint.take_over` says what a new run takes from its starting model. With "weights" it is a *fine-tune*, as with
Megatron's `--finetune`. Otherwise it also takes the *position*, which is the step and the place in the data.
`data.order` is "native" for mxla's own shuffle, or "megatron" for exactly Megatron's order of samples.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.source import SavedModel
from mxla.checkpoint.tokenizer import saved_tokenizer_if_readable, tokenizer_for
from mxla.config import Config, schedules, stages
from mxla.data.sampling.datasets import DataSplits
from mxla.data.sampling.splits import open_splits
from mxla.data.store.sources import find
from mxla.data.store.stream import Stream
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.formats.loading import with_fused_targets
from mxla.models.table import sample_builder
from mxla.models.tokenization import IfLarger, resolve_with_tokenizer
from mxla.training import inheritance, resume
from mxla.training.extending import without_a_jump
from mxla.training.fine_tuning import unfreeze_untrained_tokens
from mxla.training.rollouts.prompts import PromptData

# These bound the `train.seq_len` that is fitted to a fine-tune's data.
_LENGTH_STEP = 64  # A fitted length is a multiple of this.
_LONGEST_FOR_TEXT = 8192  # Text can be cut anywhere, and so need not pay for a context of millions.
_USUAL_FOR_TEXT = 1024
_ENOUGH_STEPS = 100  # Rows are kept small enough for the data to last this many steps.
# From this fitted length on, the default microbatch is one row, to save memory.
_ONE_ROW_AT_A_TIME = 4096
_log = logging.getLogger(__name__)


class Resolved(NamedTuple):
    """A config with nothing left to fill in, and what had to be opened on the way."""

    config: Config  # The run's length is in `train.steps`, even if it was given in epochs or tokens.
    tokenizer: Tokenizer | None
    # Opens the data of a stage's config, once for the same settings. None if the user gives the batches.
    open_data: Callable[[Config], DataSplits] | None
    prompts: PromptData | None  # Under GRPO they take the place of that data.


def resolve(config: Config, saved_model: SavedModel | None, *, resumes: bool, reads_files: bool) -> Resolved:
    """Fills in the settings that the user has not given. In order, they are:

    1. From the saved model: for a resume, its length, schedules and data settings. For a new run, its `train.seq_len`
       and, with its position, its `optimizer.*`, batch size and length.
    2. From the tokenizer: `model.vocab_size` and the ids of special tokens.
    3. From a fine-tune's data: `train.seq_len`, `train.epochs`, `data.pack_tokens` and `lora.unfrozen`.
    4. `train.steps`, from `train.epochs` or `train.tokens`.
    5. From `train.steps`: a fine-tune's learning rate, weight decay and warm-up. A run that takes over a checkpoint's
       position instead keeps that run's schedule ends, if the new length would make those rates jump.

    `saved_model` is the checkpoint that the run `resumes`, or else the model that it starts from, if any.
    `reads_files` is false if the user gives the batches.
    """
    given = inheritance.given_in(config)
    fine_tunes = saved_model is not None and not resumes and config.checkpoint.take_over == "weights"
    if isinstance(saved_model, Checkpoint) and resumes:
        config = config.override(inheritance.settings_kept_on_resume(saved_model, given))
    elif saved_model:
        config = _with_starting_models_defaults(config, saved_model, given)
    if saved_model:
        config = with_fused_targets(config, saved_model)

    # The starting model's tokenizer is passed on even if the user gives the batches.
    inherits_tokenizer = bool(config.checkpoint.start_from and saved_tokenizer_if_readable(saved_model))
    tokenizer = None
    if reads_files or config.model.vocab_size is None or inherits_tokenizer:
        tokenizer = tokenizer_for(config, saved_model, may_extend=not resumes)
    # If the tokenizer has more ids than the model, only a starting model's vocabulary may grow to fit.
    if_larger: IfLarger = "grow" if inherits_tokenizer else "refuse"
    without_vocabulary = config
    config = resolve_with_tokenizer(config, tokenizer, if_larger=if_larger)

    if config.train.epochs and not reads_files:
        raise InputError("train.epochs needs data files, since `batches` has no known end: set train.steps.")
    open_data = None
    prompts = None
    if config.grpo.reward and not reads_files:
        raise InputError("grpo.reward has no effect on `batches` of your own, which bring their advantages.")
    if tokenizer and reads_files and config.train.objective == "grpo":
        prompts = PromptData.read(config, tokenizer)
        if saved_model and fine_tunes:
            fitted = without_vocabulary.override(_grpo_defaults(config, saved_model, prompts, given))
            config = resolve_with_tokenizer(fitted, tokenizer, if_larger=if_larger)
        prompts = prompts.fitting(config)
    elif tokenizer and reads_files:
        is_named = saved_model is not None or "data.tokenizer" in given
        open_data = _data_opener(tokenizer, is_named=is_named)
    splits = open_data(config) if open_data and (fine_tunes or config.train.epochs) else None
    if saved_model and fine_tunes and tokenizer and splits:
        if "train.seq_len" not in given:
            # This is resolved again, because `model.max_positions` defaults to the sequence length.
            fitted = without_vocabulary.override(_fitted_length(config, saved_model, splits))
            config = resolve_with_tokenizer(fitted, tokenizer, if_larger=if_larger)
        config = _with_fine_tuning_defaults(config, saved_model, tokenizer, splits, given)

    if config.train.epochs:
        _require_one_kind_of_epoch(config, saved_model if resumes else None)
    config = _with_steps(
        config, prompts or splits, resume.counters(None if fine_tunes else saved_model, resumes=resumes)
    )
    stages.check_stages(config)
    if saved_model and fine_tunes:
        has_end = reads_files or inheritance.has_length(given)  # A warm-up is a share of the run's length.
        config = config.override(inheritance.fine_tuning_rates(config, saved_model, given, warms_up=has_end))
    elif isinstance(saved_model, Checkpoint) and not resumes:
        # If a new length would make the learning rate or the weight decay jump, they keep the starting run's schedule.
        config = without_a_jump(saved_model, config, given)
    return Resolved(config, tokenizer, open_data, prompts)


def _training_streams(splits: DataSplits) -> list[Stream]:
    training_sources, _ = splits
    return [data_source.stream for data_source in training_sources]


def _with_fine_tuning_defaults(
    config: Config, saved_model: SavedModel, tokenizer: Tokenizer, splits: DataSplits, given: Mapping[str, Any]
) -> Config:
    """Fills in `train.epochs`, `data.pack_tokens` and `lora.unfrozen` from a fine-tune's data.

    The last makes LoRA train the embedding too, if the replies have special tokens that the model has never learned.
    """
    streams = _training_streams(splits)
    if not inheritance.has_length(given):
        is_supervised = all(stream.supervised for stream in streams)
        config = config.override({"train.epochs": 3 if is_supervised else 1})
    if "data.pack_tokens" not in given:
        config = config.override(_lighter_packing(config, saved_model, streams))
    return unfreeze_untrained_tokens(config, saved_model, tokenizer, streams, given)


def _grpo_defaults(
    config: Config, saved_model: SavedModel, prompts: PromptData, given: Mapping[str, Any]
) -> dict[str, int]:
    """Returns the run's length, and a sequence that holds the longest prompt with its completion, unless given."""
    settings = {} if inheritance.has_length(given) else {"train.epochs": 3}
    if "train.seq_len" not in given:
        settings["train.seq_len"] = length_for(prompts.longest + config.grpo.max_new_tokens - 1, config, saved_model)
    return settings


def _data_opener(tokenizer: Tokenizer, *, is_named: bool) -> Callable[[Config], DataSplits]:
    """Returns `_open_data` as a function of the config, which opens each blend of sources only once."""
    opened: dict[tuple[Any, ...], DataSplits] = {}

    def open_data(config: Config) -> DataSplits:
        blend = config.data.paths, config.data.weights
        if blend not in opened:
            opened[blend] = _open_data(config, tokenizer, is_named=is_named)
        return opened[blend]

    return open_data


def _open_data(config: Config, tokenizer: Tokenizer, *, is_named: bool) -> DataSplits:
    """Opens the data files. Refuses to train a model with a real vocabulary on bytes, unless that was asked for.

    `is_named` says whether the user or a saved model chose the tokenizer. If not, it is the default one of bytes, and a
    vocabulary of over ten times its size counts as real.
    """
    builder = sample_builder(config)
    if is_named or 10 * tokenizer.size >= config.model.vocabulary:
        return open_splits(builder, tokenizer)
    # `raw` files still need tokenizing, and `prepared` ones were tokenized by mxla. Both would hold bytes.
    if not any(find(path).raw for path in config.data.paths):
        splits = open_splits(builder, tokenizer)
        if not any(part.file.prepared for stream in _training_streams(splits) for part in stream.parts):
            return splits  # Megatron's files, or `mock`, whose ids are the model's own.
    raise InputError(
        f"The model has {config.model.vocabulary:,} tokens, but no tokenizer is named, so it would train on raw bytes. "
        "Give the model's own as --tokenizer (data.tokenizer), or `bytes` if you mean that."
    )


def _with_starting_models_defaults(config: Config, saved_model: SavedModel, given: Mapping[str, Any]) -> Config:
    """Takes the starting model's sequence length and, if the run takes over its position, its schedules.

    A run that shares a source with it also holds out the same examples.
    """
    settings: dict[str, Any] = {}
    splits_shared_source = _shares_sources(config, saved_model) and not config.data.validation_paths
    if splits_shared_source and "data.validation_seed" not in given:
        settings["data.validation_seed"] = saved_model.config.data.validation_seed
    if "train.seq_len" not in given:
        settings["train.seq_len"] = saved_model.config.train.seq_len
    if config.checkpoint.take_over != "weights" and isinstance(saved_model, Checkpoint):
        settings |= inheritance.settings_kept_on_take_over(saved_model, given)
    return config.override(settings)


def length_for(needed: int, config: Config, saved_model: SavedModel) -> int:
    """Returns a `train.seq_len` of at least `needed` that the layout can split, or the model's longest if less."""
    # A model with learned positions has a hard limit. Any other only has the context length that its maker states.
    max_length = config.model.max_positions or saved_model.export_metadata.context
    if config.train.objective == "dpo" and not config.model.max_positions:
        max_length *= 2  # A row holds both answers, each with positions of its own.
    # Context parallelism cuts a sequence into two chunks per rank, and sequence parallelism splits it further.
    multiple = math.lcm(_LENGTH_STEP, 2 * config.parallel.context * config.parallel.tensor)
    length = min(multiple * max(math.ceil(needed / multiple), 1), max_length)
    _log.info("train.seq_len is %d, to fit the data; the model's context is %d", length, max_length)
    return length


def _shares_sources(config: Config, saved_model: SavedModel) -> bool:
    """Whether `saved_model` is a run that has read one of this run's data paths."""
    return isinstance(saved_model, Checkpoint) and bool(set(config.data.paths) & set(saved_model.config.data.paths))


def _length_suits_text(saved_model: SavedModel) -> bool:
    """Whether the saved model's `train.seq_len` may be kept for running text.

    That holds for any mxla run but one that is known to be a fine-tune on examples alone, whose length was fitted to
    those. It does not hold for an imported model, whose length is only a default.
    """
    if not isinstance(saved_model, Checkpoint):
        return False
    data_record = saved_model.record["data"]
    order = data_record.get("order") if data_record else None
    if not (order and saved_model.config.checkpoint.start_from):
        return True  # Only a fine-tune has its length fitted, and only the native order records what its rows were.
    # The record has a "phase" for each blend of sources that the run used, with each source's position at its start.
    first_positions = order["phases"][0]["starts"]
    # A position's "window" is the length into which its source's text was cut, or None if the source has examples.
    return any(position["window"] for position in first_positions)


def _text_length(config: Config, source_tokens: Sequence[int]) -> int:
    """Chooses a fine-tune's sequence length for plain text, given each source's number of tokens.

    It is the longest with which an epoch lasts `_ENOUGH_STEPS`, up to `_LONGEST_FOR_TEXT`. It is at least
    `_USUAL_FOR_TEXT`, unless the text is too short for one such batch. Each source of a weighted blend must fill a row.
    """
    length_for_one_step = sum(source_tokens) // config.train.batch_size
    length = max(length_for_one_step // _ENOUGH_STEPS, min(length_for_one_step, _USUAL_FOR_TEXT))
    length = min(length, _LONGEST_FOR_TEXT)
    if config.data.weights:
        length = min(length, min(source_tokens) - 1)  # A row takes one more token, for its last label.
    return length - length % _LENGTH_STEP


def _fitted_length(config: Config, saved_model: SavedModel, splits: DataSplits) -> dict[str, int]:
    """Returns the settings of a sequence length in which every example fits, up to the model's context.

    The result is empty if every example fits the starting model's length and there is a reason to keep it:

    - the starting run read one of these sources, and its place in them holds only for rows of the same length; or
    - there is plain text, and the length already suits text.
    """
    builder = sample_builder(config)
    needed = max(builder.longest_example(data_source.stream) for split in splits for data_source in split)
    text_sizes = [len(stream) for stream in _training_streams(splits) if not stream.supervised]
    keeps_length = _shares_sources(config, saved_model)
    if text_sizes and not keeps_length:
        # The length suits text already, or the model is a BERT, a T5 or a RETRO, which keep theirs for text.
        keeps_length = _length_suits_text(saved_model) or not builder.fits_length_to_text
    if keeps_length and needed <= config.train.seq_len:
        return {}
    if text_sizes and not keeps_length:
        needed = max(needed, _text_length(config, text_sizes))
    settings = {"train.seq_len": length_for(needed, config, saved_model)}
    if settings["train.seq_len"] >= _ONE_ROW_AT_A_TIME and config.train.micro_batch_size is None:
        settings["train.micro_batch_size"] = 1
    return settings


def _lighter_packing(config: Config, saved_model: SavedModel, streams: Sequence[Stream]) -> dict[str, int | None]:
    """Returns a `data.pack_tokens` that fills rows less, if full rows would use up the examples in too few steps."""
    # `data.pack_tokens` is the most tokens of examples that are packed into one row.
    # Some kinds of model, such as one that reads images, have examples that cannot share a row.
    if not config.data.packing or not sample_builder(config).packs_all_examples:
        return {}
    if _shares_sources(config, saved_model):  # Only with the same rows does the position in the source still hold.
        return {"data.pack_tokens": saved_model.config.data.pack_tokens}
    if not config.train.epochs or not all(stream.supervised for stream in streams):
        return {}
    tokens = config.train.epochs * sum(len(stream) for stream in streams)
    tokens_per_row = math.ceil(tokens / (_ENOUGH_STEPS * config.train.batch_size))
    return {"data.pack_tokens": tokens_per_row} if tokens_per_row < config.train.seq_len else {}


def _require_one_kind_of_epoch(config: Config, resumed: SavedModel | None) -> None:
    """Refuses a length in epochs if stages change the rows that an epoch has, or how many of them a step takes."""
    staged = {name for stage in config.stages for name in stage}
    if isinstance(resumed, Checkpoint) and resumed.config.train.seq_len != config.train.seq_len:
        staged.add("train.seq_len")
    if changed := staged & {"data.paths", "train.seq_len", "train.batch_size"}:
        raise InputError(
            f"A run whose {min(changed)} changes has no length in epochs: give train.steps or train.tokens."
        )


def _with_steps(config: Config, splits: DataSplits | PromptData | None, counters: resume.Counters) -> Config:
    """Sets `train.steps` to the fewest steps that consume `train.epochs` or `train.tokens`, if either is set.

    `counters` holds the samples and tokens consumed so far, and the index of the run's own first sample.
    """
    train = config.train
    if train.tokens:
        steps = stages.steps_for_tokens(config, train.tokens - counters.tokens, counters.steps, counters.samples)
    elif train.epochs and isinstance(splits, PromptData):
        samples = counters.first_sample + math.ceil(train.epochs * len(splits.training)) * config.grpo.group_size
        steps = counters.steps + schedules.steps_for(train, samples, counters.samples)
    elif train.epochs and isinstance(splits, tuple):
        streams = _training_streams(splits)
        is_blend = len(streams) > 1
        # In the native order, a source of a blend keeps its last row even if that is not full.
        partial = is_blend and config.data.order == "native"
        builder = sample_builder(config)
        rows = sum(builder.cut_into_rows(stream, partial=partial).size for stream in streams)
        samples = counters.first_sample + math.ceil(train.epochs * rows)
        if config.data.order == "megatron" and is_blend and not config.data.weights:
            samples -= samples % train.batch_size  # Megatron's unweighted blend has only one epoch, so round down.
        steps = counters.steps + schedules.steps_for(train, samples, counters.samples)
    else:
        return config
    return config.override({"train.steps": max(steps, 1)})
