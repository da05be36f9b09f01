"""What a run takes over from the model that it starts from."""

import dataclasses
import logging
from collections.abc import Collection, Sequence

import numpy as np

from mxla.checkpoint.source import ExportMetadata, SavedModel
from mxla.checkpoint.tokenizer import readable_tokenizer
from mxla.config import Config
from mxla.data.chat.conversations import ChatFormat
from mxla.data.store.stream import Stream
from mxla.data.tokenizers.special_tokens import target_end
from mxla.data.tokenizers.tokenizer import Tokenizer, restore_tokenizer
from mxla.errors import InputError

_SAMPLED_TOKENS = 2**20  # Of each source.
# A distance between two rows, as a share of a typical row's length. SmolLM2's `<|im_end|>` is at 0.015 from its
# nearest in the base model, and at 0.145 in the instruction model.
_SAME_ROW = 0.06
_log = logging.getLogger(__name__)


def check_start(config: Config, source: SavedModel | None, tokenizer: Tokenizer | None) -> None:
    if source is None:
        if config.lora:
            raise InputError("LoRA would freeze random weights: give --from a model, or drop the lora settings.")
        return
    old, new = source.config.model.architecture_fields(), config.model.architecture_fields()
    if config.lora and new["mtp_layers"] > old["mtp_layers"]:
        raise InputError(
            f"LoRA would freeze a new prediction layer's random weights: set model.mtp_layers={old['mtp_layers']}."
        )
    upcycles = config.model.moe and not source.config.model.moe
    for name in sorted((old.keys() & new.keys()) - {"vocab_size", "mtp_layers"}):
        if old[name] != new[name] and not (name in ("mlp_width", "pattern") and upcycles):
            _log.warning("model.%s is %s, but the weights were trained with %s", name, new[name], old[name])
    added = 0
    if tokenizer and (saved := readable_tokenizer(source)) and saved != tokenizer.description:
        added = tokenizer.size - restore_tokenizer(saved).size
    # The row of `<image>` is never read.
    added = max(added, new["vocab_size"] - old["vocab_size"]) > bool(
        config.model.vision and not source.config.model.vision
    )
    if config.lora and "embedding" not in config.lora.unfrozen and added:
        raise InputError("Added tokens cannot be learnt while LoRA freezes the embedding: set lora.unfrozen=embedding.")


def learning_chat_tokens(
    config: Config, source: SavedModel, tokenizer: Tokenizer, streams: Sequence[Stream], given: Collection[str]
) -> Config:
    """Under LoRA, unfreezes the embedding and the head if the replies have special tokens that were never trained.

    Base models often have their chat tokens as rows that equal those of other unused tokens. No adapter can tell
    such rows apart, so the model could never learn to end its turn.
    """
    if not config.lora or "embedding" in config.lora.unfrozen:
        return config
    targets = [x.read(0, _SAMPLED_TOKENS)[x.trained(0, _SAMPLED_TOKENS)] for x in streams if x.supervised]
    used = {int(token) for sample in targets for token in np.unique(sample)}
    special = {token: name for name, token in tokenizer.special.items() if token in used}
    untrained = ", ".join(special[token] for token in _untrained(source, sorted(special)))
    if not untrained:
        return config
    if "lora.unfrozen" in given:
        raise InputError(
            f"{source.path} has never learned {untrained}, and LoRA cannot while it freezes their rows: "
            "add embedding to lora.unfrozen, or start from the instruction model."
        )
    _log.info("the model has never learned %s, so its embedding and head are trained too (lora.unfrozen)", untrained)
    return config.override({"lora.unfrozen": "embedding"})


def _untrained(source: SavedModel, tokens: Sequence[int]) -> list[int]:
    """Those whose row in the head is nearly another token's."""
    if not tokens:
        return []
    weights = source.weights()
    table = weights.get("head.tokens.weight", weights["embedding.tokens.weight"]).read().astype(np.float32, copy=False)
    squares = np.einsum("vd,vd->v", table, table)
    near = _SAME_ROW**2 * np.median(squares)

    def twins(token: int) -> int:
        distances = squares - 2 * (table @ table[token]) + squares[token]
        return int((distances < near).sum()) - 1

    return [token for token in tokens if token < len(table) and twins(token) > 0]


def export_metadata(
    config: Config, source: SavedModel | None, tokenizer: Tokenizer | None, dtype: str, *, chats: bool
) -> ExportMetadata:
    """Generation must also stop at the tokens with which this run ends its documents and replies."""
    before = source.published if source else ExportMetadata()
    learnt = [target_end(tokenizer) if config.model.encoder else tokenizer.end] if tokenizer else []
    if tokenizer and chats and not config.model.encoder and tokenizer.description.get("chat_template"):
        learnt.append(ChatFormat(tokenizer).stop)  # type: ignore[arg-type]
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")) | before.token_ids
    if tokenizer and tokenizer.start and ids["bos_token_id"] is None:
        ids["bos_token_id"] = tokenizer.start[0]
    generation = {name: value for name, value in ids.items() if value is not None} | before.generation
    if (stops := list(dict.fromkeys(n for n in before.stops + learnt if n is not None))) != before.stops:
        ids["eos_token_id"] = generation["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    context = max(before.context, config.train.seq_len)
    return dataclasses.replace(before, context=context, dtype=dtype, token_ids=ids, generation=generation)
