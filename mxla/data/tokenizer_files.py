"""From a tokenizer's name or files to its description."""

import base64
import json
import logging
import re
from pathlib import Path
from typing import Any

import tokenizers

from mxla.config.run import DataConfig
from mxla.data.chat_templates import TEMPLATE_FILES, read_templates, with_chosen_template
from mxla.data.hub import download
from mxla.data.tokenizers import Tokenizer, restore_tokenizer
from mxla.errors import InputError

# In a folder, the first that is there counts.
_FILES = ("tokenizer.json", "vocab.json", "encoder.json", "vocab.txt", "*.model", "*.tiktoken")
_COMPANIONS = (
    "merges.txt",
    "vocab.bpe",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
TOKENIZER_FILES = (*_FILES, *_COMPANIONS, *TEMPLATE_FILES)
# Of tokenizer_config.json, kept for an export.
_OPTIONS = ("model_max_length", "padding_side", "truncation_side", "additional_special_tokens", "extra_special_tokens")
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {
    "gpt2": r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    "cl100k": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "qwen": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "o200k": rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
}
# A tiktoken file holds ranks alone. By their count: the pattern, the end token, its id and the vocabulary's size.
_PUBLISHED = {
    50256: ("gpt2", "<|endoftext|>", 50256, 50257),
    50280: ("gpt2", "<|endoftext|>", 50256, 50281),
    100256: ("cl100k", "<|endoftext|>", 100257, 100277),
    128000: ("cl100k", "<|end_of_text|>", 128001, 128256),
    151643: ("qwen", "<|endoftext|>", 151643, 151851),
    199998: ("o200k", "<|endoftext|>", 199999, 200019),
}
_log = logging.getLogger(__name__)


def load_tokenizer(config: DataConfig, copy: dict[str, Any] | None = None) -> Tokenizer:
    """`copy` is a description that stands in for the files."""
    name = config.tokenizer
    try:
        if copy:
            description = copy | ({"end_token": config.end_token} if config.end_token else {})
        elif count := re.fullmatch(r"numbers:([1-9][0-9]{0,8})", name):
            description = {"kind": "numbers", "size": int(count[1])}
        else:
            description = Tokenizer().description if name == "bytes" else _describe(_locate(name), config)
        if description["kind"] in ("bytes", "numbers") and config.end_token is not None:
            raise InputError(f"The `{name}` tokenizer has an end token of its own: drop data.end_token.")
        if config.token_pattern and description["kind"] != "tiktoken":
            raise InputError(f"data.token_pattern is for tiktoken files, and {name} is none: drop it.")
        description = with_chosen_template(description, config)
        if config.added_tokens:
            description["definition"] = _with_added_tokens(description, config)
        return restore_tokenizer(description)
    except InputError:
        raise
    except Exception as error:  # The tokenizers library raises nothing more specific.
        raise InputError(
            f"Cannot read the tokenizer {name}: {error}\nGive `bytes`, a Hub name, a folder, or a tokenizer.json, "
            "vocab.json (beside its merges), vocab.txt, SentencePiece or tiktoken file."
        ) from None


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _FILES)


def _with_added_tokens(description: dict[str, Any], config: DataConfig) -> dict[str, Any]:
    if description["kind"] != "tokenizers":
        raise InputError(
            f"data.added_tokens needs a tokenizer.json or a vocabulary, and {config.tokenizer} is neither."
        )
    inner = tokenizers.Tokenizer.from_str(json.dumps(description["definition"]))
    known = {token.content for token in inner.get_added_tokens_decoder().values()}
    new = [text for text in config.added_tokens if text not in known]
    structure = [config.end_token or "", description.get("chat_template") or ""]  # Such tokens are no part of a reply.
    for text in new:
        inner.add_tokens([tokenizers.AddedToken(text, special=any(text in x for x in structure), normalized=False)])
        if "\ufffd" in inner.decode([inner.token_to_id(text) or 0], False):
            raise InputError(
                f"data.added_tokens: a byte-level tokenizer cannot spell {text!r} again. Use ASCII letters."
            )
    return json.loads(inner.to_str())


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")


def _locate(name: str) -> Path:
    path = Path(name).expanduser()
    if not path.exists():
        if name.endswith((".json", ".txt", ".model", ".tiktoken")) or name.startswith((".", "/", "~")):
            raise FileNotFoundError("no such file or folder")
        path = download(name, TOKENIZER_FILES)
    if not path.is_dir():
        return path
    for pattern in _FILES:
        if found := sorted(path.glob(pattern)):
            return found[0]
    raise FileNotFoundError(f"it has none of {', '.join(_FILES)}")


def _describe(file: Path, config: DataConfig) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json", "chat_template.json"):
        if file.with_name(name).exists():
            settings |= json.loads(_text(file.with_name(name)))
    named = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(value, dict | str)
    }
    common: dict[str, Any] = {
        "end_token": config.end_token or named.get("eos_token"),
        "named_tokens": named,
        **read_templates(file.parent, settings),
        "options": {name: settings[name] for name in _OPTIONS if name in settings},
    }
    content, added = file.read_bytes(), {int(n): x for n, x in settings.get("added_tokens_decoder", {}).items()}
    if (listed := file.with_name("added_tokens.json")).exists():
        special = json.dumps([named, settings.get("additional_special_tokens")], ensure_ascii=False)
        added = {
            n: {"content": x, "special": f'"{x}"' in special} for x, n in json.loads(_text(listed)).items()
        } | added
    if re.match(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/]+=* \d+\r?\n", content):
        return common | _tiktoken(file, config.token_pattern, common["end_token"])
    if file.suffix.lower() == ".txt":
        definition = _word_pieces(file, settings.get("do_lower_case"))
    elif file.suffix.lower() != ".json":
        return common | {
            "kind": "sentencepiece",
            "model": base64.b64encode(content).decode(),
            "added": {token["content"]: index for index, token in added.items()},
            "adds_start": settings.get("add_bos_token", False),
            "legacy": settings.get("legacy", False),
        }
    elif not isinstance((definition := json.loads(content)).get("model"), dict):
        definition = _byte_pairs(file, definition, settings)
    return common | {"kind": "tokenizers", "definition": _as_configured(definition, added, settings)}


def _as_configured(definition: dict[str, Any], added: dict[int, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """With what transformers takes from the files beside it: further tokens, and where Llama 2's gets its spaces."""
    steps = [step.get("type") for step in (definition.get("normalizer") or {}).get("normalizers", [])]
    if str(settings.get("tokenizer_class")).startswith("LlamaTokenizer") and steps == ["Prepend", "Replace"]:
        where = (
            "never" if settings.get("add_prefix_space") is False else "always" if settings.get("legacy") else "first"
        )
        spaces = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": where, "split": False}
        definition = definition | {"normalizer": None, "pre_tokenizer": spaces}
    known = {token["content"] for token in definition.get("added_tokens", [])}
    if not (new := {index: token for index, token in sorted(added.items()) if token["content"] not in known}):
        return definition
    inner = tokenizers.Tokenizer.from_str(json.dumps(definition))
    for index, token in new.items():
        inner.add_tokens([tokenizers.AddedToken(**{key: value for key, value in token.items() if key != "__type"})])
        if inner.token_to_id(token["content"]) != index:
            raise ValueError(f"its added token {token['content']} has the id {index}, which is not the next free one")
    return json.loads(inner.to_str())


def _word_pieces(file: Path, lowercase: bool | None) -> dict[str, Any]:
    words = _text(file).rstrip("\n").split("\n")
    if lowercase is None:
        lowercase = not any(word.isascii() and word != word.lower() for word in words if word[:1] not in ("[", "<"))
    inner = tokenizers.BertWordPieceTokenizer({word: index for index, word in enumerate(words)}, lowercase=lowercase)
    return json.loads(inner.to_str()) | {"post_processor": None}  # [CLS] belongs to a sample, not to a document.


def merges_beside(vocabulary: Path) -> Path | None:
    names = re.sub(r"vocab.json$", "merges.txt", vocabulary.name), "merges.txt", "vocab.bpe"
    return next((path for name in names if (path := vocabulary.with_name(name)) != vocabulary and path.exists()), None)


def _byte_pairs(file: Path, vocabulary: dict[str, int], settings: dict[str, Any]) -> dict[str, Any]:
    merges = merges_beside(file)
    if merges is None:
        raise FileNotFoundError("it is no tokenizer.json, and a vocabulary needs its merges.txt beside it")
    lines = [line for line in _text(merges).split("\n") if line.strip() and not line.startswith("#version")]
    added = settings.get("added_tokens_decoder", {})
    vocabulary = vocabulary | {token["content"]: int(index) for index, token in added.items()}
    inner = tokenizers.ByteLevelBPETokenizer(
        vocabulary, [(a, b) for a, b in map(str.split, lines)], add_prefix_space=settings.get("add_prefix_space", False)
    )
    usual = [token for token in ("<|endoftext|>", "<s>", "</s>", "<pad>") if token in vocabulary]
    inner.add_special_tokens(usual + [token["content"] for token in added.values()])
    return json.loads(inner.to_str())


def _tiktoken(file: Path, pattern: str | None, end_token: str | None) -> dict[str, Any]:
    lines = [line for line in _text(file).splitlines() if line.strip()]
    after = max(int(line.split()[1]) for line in lines) + 1
    usual, token, end, size = _PUBLISHED.get(len(lines), ("cl100k", end_token or "<|endoftext|>", after, after + 1))
    if len(lines) not in _PUBLISHED and not pattern:
        _log.warning("%s does not say how text is split: cl100k is assumed. Set --token-pattern if it is not", file)
    pattern = pattern or usual
    if pattern.isalnum() and pattern not in PATTERNS:
        raise InputError(f"data.token_pattern={pattern}: give a regular expression, or one of {', '.join(PATTERNS)}.")
    return {
        "kind": "tiktoken",
        "model": "\n".join(lines),
        "pattern": PATTERNS.get(pattern, pattern),
        "special": {token: end},
        "size": size,
    }
