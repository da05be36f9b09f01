"""Checks and adjustments for a run that starts from a saved model, and the metadata that its exports inherit.

The saved model is the one that `--from` names, in any format. `lora.unfrozen` lists the parts that a LoRA run trains in
full besides its adapters. A model's *family* is its kind: decoder, BERT, T5, RETRO or vision-language.
"""

import dataclasses
import logging
from collections.abc import Collection, Sequence

import numpy as np

from mxla.checkpoint.source import ExportMetadata, SavedModel
from mxla.checkpoint.tokenizer import saved_tokenizer_if_readable
from mxla.config import Config
from mxla.config.equivalence import architecture_settings
from mxla.data.store.stream import Stream
from mxla.data.tokenizers.restoring import restore_tokenizer
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.models.table import model_family

_SAMPLED_TOKENS = 2**20  # How much of each source is searched for special tokens.
# Two rows of the LM head count as the same if their distance is under this fraction of a typical row's length.
# SmolLM2's `<|im_end|>` is 0.015 from the nearest other row in the base model, and 0.145 in the instruction model.
_SAME_ROW = 0.06
_log = logging.getLogger(__name__)


def check_start(config: Config, saved_model: SavedModel | None, tokenizer: Tokenizer | None) -> None:
    """Checks a new run's settings against the saved model that it starts from, if any.

    It refuses a run in which LoRA would freeze untrained weights, and warns of changes to the architecture. It is
    silent on those that loading provides for: the vocabulary size, the number of multi-token prediction layers, and
    upcycling to MoE.
    """
    if saved_model is None:
        if config.lora:
            raise InputError("LoRA would freeze random weights: give --from a model, or drop the lora settings.")
        return
    old = architecture_settings(saved_model.config.model)
    new = architecture_settings(config.model)
    if config.lora and new["mtp_layers"] > old["mtp_layers"]:
        raise InputError(
            f"LoRA would freeze a new prediction layer's random weights: set model.mtp_layers={old['mtp_layers']}."
        )
    may_differ = {"vocab_size", "mtp_layers"}
    if config.model.moe and not saved_model.config.model.moe:  # A dense model is upcycled.
        may_differ |= {"mlp_width", "pattern"}
    for name in sorted((old.keys() & new.keys()) - may_differ):
        if old[name] != new[name]:
            _log.warning("model.%s is %s, but the weights were trained with %s", name, new[name], old[name])

    # Tokens may be added by a larger tokenizer or by a larger `vocab_size`. Either way their rows are untrained.
    added_by_tokenizer = 0
    if tokenizer and (saved := saved_tokenizer_if_readable(saved_model)) and saved != tokenizer.description:
        added_by_tokenizer = tokenizer.size - restore_tokenizer(saved).size
    added_tokens = max(added_by_tokenizer, new["vocab_size"] - old["vocab_size"])
    old_placeholders = model_family(saved_model.config.model).placeholder_tokens
    new_placeholders = model_family(config.model).placeholder_tokens
    added_tokens -= max(new_placeholders - old_placeholders, 0)  # The row of a token such as `<image>` is never read.
    if config.lora and "embedding" not in config.lora.unfrozen and added_tokens > 0:
        raise InputError("Added tokens cannot be learnt while LoRA freezes the embedding: set lora.unfrozen=embedding.")


def unfreeze_untrained_tokens(
    config: Config, saved_model: SavedModel, tokenizer: Tokenizer, streams: Sequence[Stream], given: Collection[str]
) -> Config:
    """Under LoRA, unfreezes the embedding and the head if the replies have special tokens that were never trained.

    Base models often have their chat tokens as rows that equal those of other unused tokens. No adapter can tell
    such rows apart, so the model could never learn to end its turn.

    It returns the config to use. `streams` are the tokens of the training sources, and `given` names the settings that
    the user has set. If `lora.unfrozen` is among them, it raises instead of changing it.
    """
    if not config.lora or "embedding" in config.lora.unfrozen:
        return config
    used: set[int] = set()
    for stream in streams:
        if stream.supervised:  # It holds fine-tuning examples, and `trained` is their loss mask.
            labels = stream.read(0, _SAMPLED_TOKENS)[stream.trained(0, _SAMPLED_TOKENS)]
            used.update(np.unique(labels).tolist())
    special = {token: name for name, token in tokenizer.special.items() if token in used}
    untrained = ", ".join(special[token] for token in _untrained(saved_model, sorted(special)))
    if not untrained:
        return config
    if "lora.unfrozen" in given:
        raise InputError(
            f"{saved_model.path} has never learned {untrained}, and LoRA cannot while it freezes their rows: "
            "add embedding to lora.unfrozen, or start from the instruction model."
        )
    _log.info("the model has never learned %s, so its embedding and head are trained too (lora.unfrozen)", untrained)
    return config.override({"lora.unfrozen": "embedding"})


def _untrained(saved_model: SavedModel, tokens: Sequence[int]) -> list[int]:
    """Returns those of `tokens` whose row in the LM head is nearly the same as another token's."""
    if not tokens:
        return []
    weights = saved_model.weights()
    # A tied LM head has no weight of its own.
    table = weights.get("head.tokens.weight", weights["embedding.tokens.weight"]).read().astype(np.float32, copy=False)
    squared_norms = np.einsum("vd,vd->v", table, table)
    threshold = _SAME_ROW**2 * np.median(squared_norms)

    def count_twins(token: int) -> int:
        squared_distances = squared_norms - 2 * (table @ table[token]) + squared_norms[token]
        return int((squared_distances < threshold).sum()) - 1  # Without the token itself.

    return [token for token in tokens if token < len(table) and count_twins(token) > 0]


def export_metadata(
    config: Config, saved_model: SavedModel | None, tokenizer: Tokenizer | None, dtype: str, *, chats: bool
) -> ExportMetadata:
    """Returns what this run's exports say besides the weights: the saved model's metadata, brought up to date.

    The context length is raised to at least `train.seq_len`, and the dtype becomes `dtype`. The special token ids and
    generation_config.json gain, as stop tokens, those with which this run ends its documents and, if it trains on
    `chats`, its replies.
    """
    inherited = saved_model.export_metadata if saved_model else ExportMetadata()
    new_stops = model_family(config.model).stop_tokens(tokenizer, chats=chats) if tokenizer else []
    # `token_ids` goes into config.json, with null for an unknown id, and `generation` into generation_config.json.
    token_ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")) | inherited.token_ids
    if tokenizer and tokenizer.start and token_ids["bos_token_id"] is None:  # `start` is the ids before a text.
        token_ids["bos_token_id"] = tokenizer.start[0]
    generation = {name: value for name, value in token_ids.items() if value is not None} | inherited.generation
    stops = list(dict.fromkeys(token for token in inherited.stops + new_stops if token is not None))
    if stops != inherited.stops:
        token_ids["eos_token_id"] = generation["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    context = max(inherited.context, config.train.seq_len // (2 if config.train.objective == "dpo" else 1))
    return dataclasses.replace(inherited, context=context, dtype=dtype, token_ids=token_ids, generation=generation)
