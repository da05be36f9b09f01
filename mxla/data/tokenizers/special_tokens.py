"""The special tokens of BERT, T5 and vision-language models. A tokenizer that lacks one gets it, after its own."""

import itertools
import json
import logging
from collections.abc import Sequence

import tokenizers

from mxla.config import Config
from mxla.data.tokenizers.tokenizer import Tokenizer, restore_tokenizer
from mxla.errors import InputError

IMAGE, START, END = "<image>", "[BOS]", "[EOS]"
OF_BERT = {"cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}
_log = logging.getLogger(__name__)


def id_of(tokenizer: Tokenizer, *names: str) -> int | None:
    """Of the first that it has. `cls_token` and its like mean the token that its files name so."""
    for name in names:
        name = tokenizer.description.get("named_tokens", {}).get(name, OF_BERT.get(name, name))
        if (found := tokenizer.special.get(name, tokenizer.vocabulary.get(name))) is not None:
            return found
    return None


def sentinels(tokenizer: Tokenizer) -> list[int]:
    ids = (id_of(tokenizer, f"<extra_id_{n}>") for n in itertools.count())
    return list(itertools.takewhile(lambda found: found is not None, ids))  # type: ignore[arg-type]


def target_end(tokenizer: Tokenizer) -> int:
    """What ends the text of T5's encoder, and of its decoder."""
    return tokenizer.end if (own := id_of(tokenizer, END)) is None else own


def with_special_tokens(tokenizer: Tokenizer, config: Config) -> Tokenizer:
    """In Megatron's order they are those that Megatron adds, so that they get the same ids."""
    model = config.model
    names = [*OF_BERT] * bool(model.bert) + [START, END] * (model.masked and config.data.order == "megatron")
    if model.encoder:
        start = model.encoder.start_token
        names += [START] * (id_of(tokenizer, "<pad>") is None if start is None else start >= tokenizer.size)
        names += [f"<extra_id_{n}>" for n in range(config.data.masking.sentinels)] * (not sentinels(tokenizer))
    names += [IMAGE] * bool(model.vision)
    lacking = [OF_BERT.get(name, name) for name in dict.fromkeys(names) if id_of(tokenizer, name) is None]
    return _extended(tokenizer, lacking, len(config.data.added_tokens)) if lacking else tokenizer


def special_token_settings(config: Config, tokenizer: Tokenizer) -> dict[str, int | None]:
    """The model's settings that default to one of these tokens."""
    encoder, vision = config.model.encoder, config.model.vision
    if encoder and encoder.start_token is None:
        return {"model.encoder.start_token": id_of(tokenizer, START, "<pad>")}
    return {"model.vision.image_token": id_of(tokenizer, IMAGE)} if vision and vision.image_token is None else {}


def _extended(tokenizer: Tokenizer, names: Sequence[str], added: int) -> Tokenizer:
    """It notes the tokenizers whose ids it keeps, and how many of `data.added_tokens` the first one had."""
    description, new = dict(tokenizer.description), dict(zip(names, itertools.count(tokenizer.size)))
    shown = ", ".join(names if len(names) < 5 else [*names[:3], "...", names[-1]])
    if (kind := description["kind"]) == "numbers":
        raise InputError(
            f"This model needs the tokens {shown}, which a tokenizer of numbers cannot have: give another."
        )
    if kind == "tokenizers":
        inner = tokenizers.Tokenizer.from_str(json.dumps(description["definition"]))
        inner.add_special_tokens(list(names))
        description["definition"] = json.loads(inner.to_str())
    elif kind == "tiktoken":
        description |= {"special": description["special"] | new, "size": tokenizer.size + len(new)}
    else:
        description["added"] = description.get("added", {}) | new
    earlier = [*description.get("extends", ()), tokenizer.fingerprint]
    _log.info("the tokenizer gets %s, from the id %d on", shown, tokenizer.size)
    return restore_tokenizer({"added_before": added} | description | {"extends": earlier})
