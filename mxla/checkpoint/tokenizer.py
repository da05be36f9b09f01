"""Loads the tokenizer that goes with a saved model, and refuses one that would give other token ids.

The `source` is the saved model: a run's checkpoint, or an imported Hugging Face or Megatron model. It keeps a copy of
its tokenizer as a *description*, which is the whole tokenizer as one JSON object and is called `saved` here. A
tokenizer `accepts` another's `fingerprint` if that one's ids mean the same in it. Given a description as its second
argument, `load_tokenizer` builds from that and does not read the tokenizer's files.

A `SavedModel` is a model on disk in any format. Only one in mxla's own format is also a `Checkpoint`.
"""

import logging
from pathlib import PurePath
from typing import Any

from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.source import SavedModel
from mxla.config import Config
from mxla.config.run import DataConfig
from mxla.data.tokenizers.loading import load_tokenizer
from mxla.data.tokenizers.restoring import restore_tokenizer
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.models.tokenization import with_special_tokens

_log = logging.getLogger(__name__)
# The settings of the `data` section that define the tokenizer.
TOKENIZER_SETTINGS = (
    *("tokenizer", "end_token", "added_tokens", "chat_template"),
    *("token_pattern", "tiktoken_size", "tiktoken_reserved", "tiktoken_special"),
)


def saved_tokenizer_if_readable(source: SavedModel | None) -> dict[str, Any] | None:
    """Returns the description of the source's tokenizer, or None if it has none that mxla can read.

    A tokenizer of an unsupported kind is no error here, because `--tokenizer` can replace it.
    """
    try:
        return source.tokenizer if source else None
    except InputError:
        return None


def _is_tokenizer_of(source: SavedModel, name: str) -> bool:
    """Whether the source names this tokenizer: in its config or, if it is Megatron's, in its saved arguments."""
    names = source.config.data.tokenizer, getattr(source, "original_tokenizer", None)
    return any(known and PurePath(known) == PurePath(name) for known in names)


def _was_read_by_older_rules(source: SavedModel, saved: dict[str, Any], tokenizer: Tokenizer, data: DataConfig) -> bool:
    """Whether the source was trained with the ids that mxla 0.1 made of the same tokenizer files.

    `data.reader_version=1` selects that release's rules for reading them. Such a model must keep the ids that it was
    trained with, so its saved copy of the tokenizer is used.
    """
    if not isinstance(source, Checkpoint) or saved == tokenizer.description:
        return False
    saved_tokenizer = restore_tokenizer(saved)
    if saved_tokenizer.accepts(tokenizer.fingerprint):
        return False
    older_reading = load_tokenizer(data.model_copy(update={"reader_version": 1}))
    return saved_tokenizer.accepts(older_reading.fingerprint)


def tokenizer_for(config: Config, source: SavedModel | None, *, may_extend: bool = False) -> Tokenizer:
    """Loads the tokenizer that the settings name, and adds the special tokens that the model needs.

    If loading raises any `InputError`, as for a deleted file, and the source names the same tokenizer, the source's
    saved copy is used. It is also used if the files are unchanged, but the source had special tokens added or was
    trained under older rules for reading them.

    Refuses a tokenizer whose ids differ from the source's. With `may_extend`, one that only appends tokens is allowed.
    Nothing is compared if the source has no tokenizer that mxla can read.
    """
    data = config.data
    saved = saved_tokenizer_if_readable(source)
    try:
        tokenizer = load_tokenizer(data)
        if source and saved and _was_read_by_older_rules(source, saved, tokenizer, data):
            tokenizer = load_tokenizer(data, saved)
        # Special tokens that were added for the model, such as `<image>`, must keep their ids. `extends[0]` is the
        # fingerprint from before they were added, when the tokenizer had only the first `added_before` entries of
        # `data.added_tokens`. If the files still give that fingerprint, the saved copy is used.
        if saved and "extends" in saved:
            before_extension = data.model_copy(update={"added_tokens": data.added_tokens[: saved["added_before"]]})
            if load_tokenizer(before_extension).fingerprint == saved["extends"][0]:
                tokenizer = load_tokenizer(data, saved)
    except InputError:
        if not (source and saved and _is_tokenizer_of(source, data.tokenizer)):
            raise
        # The saved copy holds the chat template too, whose file may be gone as well.
        has_same_template = source.config.data.chat_template == data.chat_template
        update = {"chat_template": None} if has_same_template else {}
        tokenizer = load_tokenizer(data.model_copy(update=update), saved)
        _log.warning("cannot read the tokenizer %s, so the checkpoint's copy is used", data.tokenizer)
    tokenizer = with_special_tokens(tokenizer, config)
    if source and saved and saved != tokenizer.description:
        _require_same_ids(tokenizer, source, saved, may_extend=may_extend)
    return tokenizer


def _require_same_ids(tokenizer: Tokenizer, source: SavedModel, saved: dict[str, Any], *, may_extend: bool) -> None:
    """Refuses a tokenizer with other ids than the saved one, and warns of another chat template or end token."""
    original = restore_tokenizer(saved)
    only_adds = may_extend and original.vocabulary and original.vocabulary.items() < tokenizer.vocabulary.items()
    if not tokenizer.accepts(original.fingerprint) and not only_adds:
        saved_data = source.config.data
        added = f" and data.added_tokens={list(saved_data.added_tokens)}" if saved_data.added_tokens else ""
        alternative = ", or one that adds tokens after those." if may_extend else ""
        raise InputError(
            f"{source.path} was trained with another tokenizer ({saved_data.tokenizer}{added}): "
            f"use that one{alternative}"
        )
    for name in ("chat_template", "end_token"):
        if saved.get(name) != tokenizer.description.get(name):
            _log.warning("the tokenizer's %s is not the one that %s has", name, source.path)
