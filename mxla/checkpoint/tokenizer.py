"""Loads the tokenizer that goes with a saved model, and refuses one that would give other token ids."""

import logging
from typing import Any

from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.source import SavedModel
from mxla.config import Config
from mxla.config.run import DataConfig
from mxla.data.tokenizers.loading import load_tokenizer
from mxla.data.tokenizers.special_tokens import with_special_tokens
from mxla.data.tokenizers.tokenizer import Tokenizer, restore_tokenizer
from mxla.errors import InputError

_log = logging.getLogger(__name__)
TOKENIZER_SETTINGS = ("tokenizer", "end_token", "added_tokens", "chat_template", "token_pattern")


def readable_tokenizer(source: SavedModel | None) -> dict[str, Any] | None:
    """The description of the source's tokenizer, unless its files are of a kind that only `--tokenizer` can replace."""
    try:
        return source.tokenizer if source else None
    except InputError:
        return None


def _was_read_by_older_rules(source: SavedModel, saved: dict[str, Any], tokenizer: Tokenizer, data: DataConfig) -> bool:
    """Whether the same files gave the source other ids. A model keeps the ids that it was trained with."""
    if not isinstance(source, Checkpoint) or saved == tokenizer.description:
        return False
    known = restore_tokenizer(saved)
    if known.accepts(tokenizer.fingerprint):
        return False
    then = load_tokenizer(data.model_copy(update={"reader_version": 1}))
    return known.accepts(then.fingerprint)


def tokenizer_for(config: Config, source: SavedModel | None, *, may_extend: bool = False) -> Tokenizer:
    """The tokenizer that the settings name or, if its file is gone, the source's copy of it."""
    data, saved = config.data, readable_tokenizer(source)
    try:
        tokenizer = load_tokenizer(data)
        if source and saved and _was_read_by_older_rules(source, saved, tokenizer, data):
            tokenizer = load_tokenizer(data, saved)
        if saved and "extends" in saved:  # The tokens that a family has added keep their ids.
            first = data.model_copy(update={"added_tokens": data.added_tokens[: saved["added_before"]]})
            if load_tokenizer(first).fingerprint == saved["extends"][0]:
                tokenizer = load_tokenizer(data, saved)
    except InputError:
        if not (source and saved and source.config.data.tokenizer == data.tokenizer):
            raise
        old = source.config.data
        kept = {"chat_template": None} if old.chat_template == data.chat_template else {}
        tokenizer = load_tokenizer(data.model_copy(update=kept), saved)
        _log.warning("cannot read the tokenizer %s, so the checkpoint's copy is used", data.tokenizer)
    tokenizer = with_special_tokens(tokenizer, config)
    if source and saved and saved != tokenizer.description:
        known = restore_tokenizer(saved)
        extends = may_extend and known.vocabulary and known.vocabulary.items() < tokenizer.vocabulary.items()
        if not tokenizer.accepts(known.fingerprint) and not extends:
            old = source.config.data
            added = f" and data.added_tokens={list(old.added_tokens)}" * bool(old.added_tokens)
            raise InputError(
                f"{source.path} was trained with another tokenizer ({old.tokenizer}{added}): use that one"
                + ", or one that adds tokens after those." * may_extend
            )
        for name in ("chat_template", "end_token"):
            if saved.get(name) != tokenizer.description.get(name):
                _log.warning("the tokenizer's %s is not the one that %s has", name, source.path)
    return tokenizer
