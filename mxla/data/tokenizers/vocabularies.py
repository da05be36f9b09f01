"""Builds a tokenizer that has no tokenizer.json, by the rule that transformers has for its class.

A vocabulary file, such as vocab.json or tokenizer.model, does not say how text is normalized and split. The tokenizer
class in transformers does, and that is its *rule*. `loading.py` calls these builders, and a class whose rule is not
here is refused.

`hf_class` is that class without its suffix: "Llama" for `LlamaTokenizer`. `hf_config` is the content of Hugging Face's
tokenizer_config.json. A `definition` is the content of a tokenizer.json. A *role* is the purpose of a special token,
such as `eos_token`. A *fingerprint* is a digest of a tokenizer, which mxla stores beside the token files that it makes.
"""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError, import_extra

# Pieces of the regular expressions that split text before BPE. `LEAD` is the one symbol or space allowed before a word.
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN = rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
_QWEN_SIZE = 151643  # The tokens in Qwen's vocab.json.
GENERIC = "generic"  # An `hf_class` without a rule of its own. A SentencePiece model then splits text itself.
_END = "<|endoftext|>"
_SPACE = "\u2581"  # SentencePiece's symbol for a space.
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# By class: the special tokens that it has unless `hf_config` names others, in the order of `_ROLES`. Every class
# that `byte_pairs` or `sentence_pieces` accepts needs an entry.
_CLASS_TOKENS: dict[str, tuple[str | None, ...]] = {
    "GPT2": (_END, _END, _END),
    "GPTNeoX": (_END, _END, _END, None, "<|padding|>"),
    "Qwen2": (None, _END, _END, None, _END),
    "Roberta": ("<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"),
    "Bert": (None, None, "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"),
    "Llama": ("<s>", "</s>", "<unk>"),
    "Gemma": ("<bos>", "<eos>", "<unk>", None, "<pad>", None, "<mask>"),
    "T5": (None, "</s>", "<unk>", None, "<pad>"),
}
# Classes that split text as another does.
_SAME_AS = {
    **dict.fromkeys(("Bart", "Longformer"), "Roberta"),
    **dict.fromkeys(("DistilBert", "Electra", "MobileBert"), "Bert"),
    **dict.fromkeys(("PreTrained", "TokenizersBackend"), GENERIC),
    "MT5": "T5",
}
# By config.json's `model_type`: the class to use if the files name none.
_DEFAULT_CLASS = {
    **dict.fromkeys(("gpt2", "gpt_neo", "gptj", "opt", "phi", "starcoder2"), "GPT2"),
    **dict.fromkeys(("gpt_neox", "mamba", "mamba2", "mpt"), "GPTNeoX"),
    **dict.fromkeys(("qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"), "Qwen2"),
    **dict.fromkeys(("roberta", "bart", "longformer"), "Roberta"),
    **dict.fromkeys(("bert", "megatron-bert", "distilbert", "electra"), "Bert"),
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), "Gemma"),
    **dict.fromkeys(("t5", "mt5"), "T5"),
    **dict.fromkeys(("llama", "nemotron_h", "deepseek_v3"), GENERIC),
}
# By `model_type`: the class that AutoTokenizer uses even if the files name another.
_FORCED_CLASS = {
    "qwen2": "Qwen2",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), "Qwen3_5"),
    **dict.fromkeys(("mistral", "mixtral", "llava", "nemotron", "phi3", "jamba"), GENERIC),
}
# The ASCII tokens that GPT-2's rule can produce. In the byte-level alphabet, U+0120 is a space and U+010A a newline.
_GPT2_PIECE = re.compile(r"\u0120?([A-Za-z]+|[0-9]+|[^A-Za-z0-9\u010a\u0120]+)|[\u0109-\u010d\u0120]+|'[a-z]{1,2}")
_ASCII = re.compile(r"[!-~\u010a\u0120]+")


def class_of(folder: Path, hf_config: Mapping[str, Any]) -> str | None:
    """Returns the class that AutoTokenizer would take, without its `Tokenizer` suffix, or None if nothing names one.

    For custom code or an unknown `model_type`, it returns a phrase that matches no rule and reads well in an error.
    """
    model = json.loads((folder / "config.json").read_bytes()) if (folder / "config.json").exists() else {}
    model_type = model.get("model_type")
    stated = hf_config.get("tokenizer_class") or model.get("tokenizer_class")
    if "auto_map" in hf_config and "AutoTokenizer" in str(hf_config["auto_map"]):
        return f"{stated or 'its own'} (with code of its own)"
    if model_type in _FORCED_CLASS:
        return _FORCED_CLASS[model_type]
    if not stated:
        return _DEFAULT_CLASS.get(model_type, f"that of {model_type}") if model_type else None
    hf_class = stated.removesuffix("Fast").removesuffix("Tokenizer")
    return _SAME_AS.get(hf_class, hf_class)


def accepts_tokens(tokenizer: Tokenizer, fingerprint: str) -> bool:
    """Whether the tokenizer may read token files that were made with this fingerprint.

    A tokenizer that was converted from a SentencePiece model also accepts the files of that model itself, whose
    fingerprint is the `converted_from` of its `TokenizerDescription`.
    """
    return tokenizer.accepts(fingerprint) or fingerprint == tokenizer.description.get("converted_from")


def unknown_class(file: Path, hf_class: str) -> InputError:
    """Returns the error for a tokenizer class whose rule is not in this module."""
    return InputError(
        f"{file} has no tokenizer.json beside it, and mxla does not know how its class, {hf_class}, splits text. "
        "Open it with transformers' AutoTokenizer and call save_pretrained, which writes that file."
    )


def class_by_vocabulary(file: Path, size: int, merges: list[tuple[str, str]]) -> str | None:
    """Guesses the class of a vocab.json for which nothing names one. None means that GPT-2's rule suits."""
    if size == _QWEN_SIZE:
        return "Qwen2"
    merged = map("".join, merges)
    foreign = [token for token in merged if _ASCII.fullmatch(token) and not _GPT2_PIECE.fullmatch(token)]
    if foreign:
        raise InputError(
            f"{file} has tokens such as {foreign[0]!r}, which GPT-2's way of splitting text never makes, and nothing "
            "beside it names another. Give the model's tokenizer.json, or its whole folder."
        )
    return None


def byte_pairs(
    file: Path, vocabulary: dict[str, int], merges: list[tuple[str, str]], hf_class: str, hf_config: Mapping[str, Any]
) -> tokenizers.Tokenizer:
    """Builds a byte-level BPE tokenizer by the rule of `hf_class`."""
    if hf_class not in ("GPT2", "GPTNeoX", "Roberta", "Qwen2"):
        raise unknown_class(file, hf_class)
    inner = tokenizers.Tokenizer(models.BPE(vocabulary, merges))
    add_prefix_space = bool(hf_config.get("add_prefix_space"))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    inner.decoder = decoders.ByteLevel()
    if hf_class not in ("GPT2", "Roberta"):
        inner.normalizer = normalizers.NFC()
    if hf_class == "Qwen2":
        split = pre_tokenizers.Split(tokenizers.Regex(QWEN), "isolated")
        inner.pre_tokenizer = pre_tokenizers.Sequence(
            [split, pre_tokenizers.ByteLevel(add_prefix_space, use_regex=False)]
        )
    return inner


def word_piece_options(hf_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `BertWordPieceTokenizer` that `hf_config` gives, except `lowercase`."""
    # BERT has no BOS and no EOS, which are the first two roles.
    return {role: _spelling(hf_config[role]) for role in _ROLES[2:] if hf_config.get(role)} | {
        "handle_chinese_chars": hf_config.get("tokenize_chinese_chars", True),
        "strip_accents": hf_config.get("strip_accents"),
    }


def sentence_pieces(file: Path, hf_class: str, hf_config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """Builds a tokenizer from a SentencePiece model's pieces, which `hf_class` splits by its own rule."""
    if hf_class not in ("Llama", "Gemma", "T5"):
        raise unknown_class(file, hf_class)
    model = sentencepiece_model(file.read_bytes())
    if hf_class == "T5":
        extra = [f"<extra_id_{n}>" for n in reversed(range(hf_config.get("extra_ids", 100)))]
        scores = [(piece.piece, piece.score) for piece in model.pieces] + [(token, 0.0) for token in extra]
        inner = tokenizers.Tokenizer(models.Unigram(scores, unk_id=2, byte_fallback=False))
        if table := model.normalizer_spec.precompiled_charsmap:
            inner.normalizer = normalizers.Precompiled(table)
        inner.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
        inner.decoder = decoders.Metaspace()
        inner.add_special_tokens([piece.piece for piece in model.pieces if piece.type == piece.CONTROL] + extra)
        return inner
    vocabulary = {piece.piece: index for index, piece in enumerate(model.pieces)}
    unknown = "<unk>" if hf_class == "Gemma" else None
    inner = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges_of(vocabulary), unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if hf_class == "Gemma":
        inner.normalizer = normalizers.Replace(" ", _SPACE)
    else:
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=llamas_spaces(hf_config), split=False)
        if llamas_spaces(hf_config) != "never":
            steps.append(decoders.Strip(" ", left=1))
    inner.decoder = decoders.Sequence(steps)
    symbols = [piece for piece in model.pieces if piece.type in (piece.CONTROL, piece.USER_DEFINED)]
    inner.add_tokens(
        [
            tokenizers.AddedToken(symbol.piece, special=symbol.type == symbol.CONTROL, normalized=False)
            for symbol in symbols
        ]
    )
    return inner


def sentencepiece_model(content: bytes) -> Any:
    """Parses a SentencePiece model's protobuf."""
    messages = import_extra("sentencepiece.sentencepiece_model_pb2", "sentencepiece", "This tokenizer")
    return messages.ModelProto.FromString(content)


def llamas_spaces(hf_config: Mapping[str, Any]) -> str:
    """Returns Llama's `prepend_scheme`: which runs of text between special tokens get a space before them."""
    if hf_config.get("add_prefix_space") is False:
        return "never"
    return "always" if hf_config.get("legacy") else "first"


def merges_of(ranks: Mapping[str, int]) -> list[tuple[str, str]]:
    """Derives BPE merges from ranks: two tokens merge if they spell a third, with that token's rank."""
    halves = ((word[:cut], word[cut:]) for word in sorted(ranks, key=ranks.__getitem__) for cut in range(1, len(word)))
    return [(left, right) for left, right in halves if left in ranks and right in ranks]


def with_class_tokens(
    definition: dict[str, Any], hf_class: str, hf_config: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Adds to a definition the special tokens that the class or `hf_config` names, so that they are never split.

    Returns the new definition, and the text of those tokens by role. A default of the class counts only if the
    vocabulary has it. The definition puts a start token before each text for RoBERTa, or if `add_bos_token` is set.
    """
    inner = tokenizers.Tokenizer.from_str(json.dumps(definition))
    defaults = zip(_ROLES, _CLASS_TOKENS[hf_class], strict=False)
    class_defaults = {role: token for role, token in defaults if token and inner.token_to_id(token) is not None}
    roles = {role: token for role in _ROLES if (token := hf_config.get(role, class_defaults.get(role)))}
    extra_tokens: Iterable[Any] = (
        hf_config.get("extra_special_tokens") or hf_config.get("additional_special_tokens") or ()
    )
    known = {token.content for token in inner.get_added_tokens_decoder().values()}
    for token in [*roles.values(), *(extra_tokens.values() if isinstance(extra_tokens, dict) else extra_tokens)]:
        fields: dict[str, Any] = {"content": token} if isinstance(token, str) else token
        if fields["content"] not in known:
            flags = {key: value for key, value in fields.items() if key not in ("__type", "special")}
            inner.add_tokens([tokenizers.AddedToken(**flags, special=True)])
    named = {role: _spelling(token) for role, token in roles.items()}
    start = named.get("cls_token" if hf_class == "Roberta" else "bos_token")
    if start and (hf_class == "Roberta" or hf_config.get("add_bos_token")):
        # The templates for one text ($A) and for a pair ($A and $B, whose token type is 1).
        inner.post_processor = processors.TemplateProcessing(
            [start, "$A"], [start, "$A", start, "$B:1"], [(start, inner.token_to_id(start))]
        )
    return json.loads(inner.to_str()), named


def _spelling(token: str | dict[str, Any]) -> str:
    """Returns the text of a token, which `hf_config` gives as a string or as the fields of an `AddedToken`."""
    return token["content"] if isinstance(token, dict) else token
