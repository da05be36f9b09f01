"""Loads a tokenizer: finds its files by a path or a Hub name, and turns them into a description (a JSON value)."""

import base64
import json
import re
from pathlib import Path
from typing import Any

import tokenizers

from mxla.config.run import DataConfig
from mxla.data.hub import download
from mxla.data.tokenizers import vocabularies
from mxla.data.tokenizers.chat_templates import TEMPLATE_FILES, read_templates, with_chosen_template
from mxla.data.tokenizers.tokenizer import Tokenizer, restore_tokenizer
from mxla.data.tokenizers.vocabularies import CONTRACTION, GENERIC, LEAD, QWEN, SPACES
from mxla.errors import InputError

# A tokenizer's main files. In a folder, the first that is there counts.
_FILES = ("tokenizer.json", "vocab.json", "encoder.json", "vocab.txt", "*.model", "*.tiktoken")
_COMPANIONS = (
    "merges.txt",
    "vocab.bpe",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
)
TOKENIZER_FILES = (*_FILES, *_COMPANIONS, *TEMPLATE_FILES)
# The entries of tokenizer_config.json that are kept for an export.
_OPTIONS = ("model_max_length", "padding_side", "truncation_side", "additional_special_tokens", "extra_special_tokens")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PATTERNS = {
    "gpt2": r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    "cl100k": rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}",
    "qwen": QWEN,
    "o200k": rf"{LEAD}{_UPPER}*{_LOWER}+{CONTRACTION}?|{LEAD}{_UPPER}+{_LOWER}*{CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}",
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
# By that count too: the further tokens that the model's conversations are made of.
_CHAT_TOKENS = {
    128000: {
        "<|begin_of_text|>": 128000,
        "<|start_header_id|>": 128006,
        "<|end_header_id|>": 128007,
        "<|eom_id|>": 128008,
        "<|eot_id|>": 128009,
        "<|python_tag|>": 128010,
    },
    151643: {"<|im_start|>": 151644, "<|im_end|>": 151645},
}


def load_tokenizer(config: DataConfig, copy: dict[str, Any] | None = None) -> Tokenizer:
    """Loads `data.tokenizer`, with the settings' end token, chat template and added tokens applied.

    `copy` is a stored description that stands in for the tokenizer's files.
    """
    name = config.tokenizer
    try:
        if copy:
            description = copy | ({"end_token": config.end_token} if config.end_token else {})
        elif count := re.fullmatch(r"numbers:([1-9][0-9]{0,8})", name):
            description = {"kind": "numbers", "size": int(count[1])}
        elif name == "bytes":
            description = Tokenizer().description
        else:
            file, in_folder = _locate(name)
            description = _describe(file, in_folder, config)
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
    """Whether the folder holds a tokenizer's main file."""
    return any(any(folder.glob(pattern)) for pattern in _FILES)


def _with_added_tokens(description: dict[str, Any], config: DataConfig) -> dict[str, Any]:
    """Returns the description's tokenizer.json with `data.added_tokens` appended."""
    if description["kind"] != "tokenizers":
        raise InputError(
            f"data.added_tokens needs a tokenizer.json or a vocabulary, and {config.tokenizer} is neither."
        )
    inner = tokenizers.Tokenizer.from_str(json.dumps(description["definition"]))
    known = {token.content for token in inner.get_added_tokens_decoder().values()}
    new = [text for text in config.added_tokens if text not in known]
    # A token that ends documents or stands in the template is special, and so no part of a decoded reply.
    structure = [config.end_token or "", description.get("chat_template") or ""]
    for text in new:
        is_special = any(text in source for source in structure)
        inner.add_tokens([tokenizers.AddedToken(text, special=is_special, normalized=False)])
        if "\ufffd" in inner.decode([inner.token_to_id(text) or 0], False):
            raise InputError(
                f"data.added_tokens: a byte-level tokenizer cannot spell {text!r} again. Use ASCII letters."
            )
    return json.loads(inner.to_str())


def _read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")


def _locate(name: str) -> tuple[Path, bool]:
    """Returns the tokenizer's main file, downloaded if needed, and whether `name` named its folder."""
    path = Path(name).expanduser()
    if not path.exists():
        if name.endswith((".json", ".txt", ".model", ".tiktoken")) or name.startswith((".", "/", "~")):
            raise FileNotFoundError("no such file or folder")
        path = download(name, TOKENIZER_FILES)
    if not path.is_dir():
        return path, False
    for pattern in _FILES:
        if matches := sorted(path.glob(pattern)):
            return matches[0], True
    raise FileNotFoundError(f"it has none of {', '.join(_FILES)}")


def _describe(file: Path, in_folder: bool, config: DataConfig) -> dict[str, Any]:
    """Builds the description of the tokenizer whose main file this is, with the settings that lie beside it."""
    settings: dict[str, Any] = {}
    for companion in ("special_tokens_map.json", "tokenizer_config.json", "chat_template.json"):
        if file.with_name(companion).exists():
            settings |= json.loads(_read_text(file.with_name(companion)))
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
    content = file.read_bytes()
    added = _added_tokens(file, settings, named)
    if re.match(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/]+=* \d+\r?\n", content):
        return common | _describe_tiktoken(file, config, common["end_token"], added)
    suffix = file.suffix.lower()
    definition = json.loads(content) if suffix == ".json" else {}
    if isinstance(definition.get("model"), dict):
        return common | {"kind": "tokenizers", "definition": _as_configured(definition, added, settings)}
    # A SentencePiece file that is named by itself has its own rule, as in Megatron. A vocabulary has none.
    has_class = config.reader_version > 1 and (in_folder or file.name in ("vocab.json", "vocab.txt"))
    name = vocabularies.class_of(file.parent, settings) if has_class else None
    class_entries: dict[str, Any] = {}
    if suffix == ".txt":
        definition = _wordpiece_definition(file, name, settings, config.reader_version)
    elif suffix == ".json":
        merges = _read_merges(file)
        if name is None and config.reader_version > 1:
            name = vocabularies.class_by_vocabulary(file, len(definition), merges)
        definition = _bpe_definition(file, definition, merges, name, settings)
    else:
        plain = common | _describe_sentencepiece(content, added, settings, legacy=name == GENERIC)
        if name is None or name == GENERIC:
            return plain
        inner = vocabularies.sentence_pieces(file, name, settings)
        if any(inner.token_to_id(token["content"]) not in (index, None) for index, token in added.items()):
            return plain  # The class would give its added tokens other ids than the model knows them by.
        definition = json.loads(inner.to_str())
        class_entries["converted_from"] = restore_tokenizer(plain).fingerprint
    definition = _as_configured(definition, added, settings)
    if name:
        definition, usual = vocabularies.with_class_tokens(definition, name, settings)
        class_entries |= {"named_tokens": usual | named, "end_token": common["end_token"] or usual.get("eos_token")}
    return common | class_entries | {"kind": "tokenizers", "definition": definition}


def _added_tokens(file: Path, settings: dict[str, Any], named: dict[str, str]) -> dict[int, Any]:
    """Returns the added tokens by id, from the settings and from an added_tokens.json beside `file`."""
    added = {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()}
    path = file.with_name("added_tokens.json")
    if not path.exists():
        return added
    special = json.dumps([named, settings.get("additional_special_tokens")], ensure_ascii=False)
    listed = json.loads(_read_text(path))
    return {index: {"content": text, "special": f'"{text}"' in special} for text, index in listed.items()} | added


def _describe_sentencepiece(
    content: bytes, added: dict[int, Any], settings: dict[str, Any], *, legacy: bool
) -> dict[str, Any]:
    """Describes a SentencePiece model. `legacy` is the default if the settings do not give it."""
    return {
        "kind": "sentencepiece",
        "model": base64.b64encode(content).decode(),
        "added": {token["content"]: index for index, token in added.items()},
        "adds_start": settings.get("add_bos_token", False),
        "legacy": settings.get("legacy", legacy),
    }


def _as_configured(definition: dict[str, Any], added: dict[int, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Applies to a tokenizer.json what transformers takes from the files beside it.

    That is further added tokens, and where Llama 2's tokenizer puts its spaces.
    """
    steps = [step.get("type") for step in (definition.get("normalizer") or {}).get("normalizers", [])]
    if str(settings.get("tokenizer_class")).startswith("LlamaTokenizer") and steps == ["Prepend", "Replace"]:
        where = vocabularies.llamas_spaces(settings)
        spaces = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": where, "split": False}
        definition = definition | {"normalizer": None, "pre_tokenizer": spaces}
    known = {token["content"] for token in definition.get("added_tokens", [])}
    new = {index: token for index, token in sorted(added.items()) if token["content"] not in known}
    if not new:
        return definition
    inner = tokenizers.Tokenizer.from_str(json.dumps(definition))
    for index, token in new.items():
        inner.add_tokens([tokenizers.AddedToken(**{key: value for key, value in token.items() if key != "__type"})])
        if inner.token_to_id(token["content"]) != index:
            raise ValueError(f"its added token {token['content']} has the id {index}, which is not the next free one")
    return json.loads(inner.to_str())


def _wordpiece_definition(file: Path, name: str | None, settings: dict[str, Any], version: int) -> dict[str, Any]:
    """Builds a tokenizer.json from BERT's vocab.txt. `name` is the transformers class, if known."""
    if name not in (None, "Bert"):
        raise vocabularies.unknown_class(file, str(name))
    words = _read_text(file).rstrip("\n").split("\n")
    if (lowercase := settings.get("do_lower_case")) is None:
        capitals = (word.isascii() and word != word.lower() for word in words if word[:1] not in ("[", "<"))
        lowercase = name == "Bert" or not any(capitals)
    inner = tokenizers.BertWordPieceTokenizer(
        {word: index for index, word in enumerate(words)},
        lowercase=lowercase,
        **(vocabularies.word_piece_options(settings) if version > 1 else {}),
    )
    return json.loads(inner.to_str()) | {"post_processor": None}  # [CLS] belongs to a sample, not to a document.


def merges_beside(vocabulary: Path) -> Path | None:
    """Returns the file of BPE merges that goes with a vocab.json, or None."""
    names = re.sub(r"vocab.json$", "merges.txt", vocabulary.name), "merges.txt", "vocab.bpe"
    return next((path for name in names if (path := vocabulary.with_name(name)) != vocabulary and path.exists()), None)


def _read_merges(file: Path) -> list[tuple[str, str]]:
    merges = merges_beside(file)
    if merges is None:
        raise FileNotFoundError("it is no tokenizer.json, and a vocabulary needs its merges.txt beside it")
    lines = [line for line in _read_text(merges).split("\n") if line.strip() and not line.startswith("#version")]
    return [(a, b) for a, b in map(str.split, lines)]


def _bpe_definition(
    file: Path, vocabulary: dict[str, int], pairs: list[tuple[str, str]], name: str | None, settings: dict[str, Any]
) -> dict[str, Any]:
    """Builds a tokenizer.json from a vocabulary and its merges, by the rule of the class `name`.

    Without a class the rule is GPT-2's, with the special tokens that such vocabularies usually have.
    """
    if name:
        return json.loads(vocabularies.byte_pairs(file, vocabulary, pairs, name, settings).to_str())
    added = settings.get("added_tokens_decoder", {})
    vocabulary = vocabulary | {token["content"]: int(index) for index, token in added.items()}
    inner = tokenizers.ByteLevelBPETokenizer(
        vocabulary, pairs, add_prefix_space=settings.get("add_prefix_space", False)
    )
    usual = [token for token in ("<|endoftext|>", "<s>", "</s>", "<pad>") if token in vocabulary]
    inner.add_special_tokens(usual + [token["content"] for token in added.values()])
    return json.loads(inner.to_str())


def _describe_tiktoken(file: Path, config: DataConfig, end_token: str | None, added: dict[int, Any]) -> dict[str, Any]:
    """Describes a tiktoken file, whose pattern and special tokens come from the settings or `_PUBLISHED`."""
    lines = [line for line in _read_text(file).splitlines() if line.strip()]
    next_id = max(int(line.split()[1]) for line in lines) + 1
    usual_pattern, token, end, size = _PUBLISHED.get(
        len(lines), ("cl100k", end_token or "<|endoftext|>", next_id, next_id + 1)
    )
    pattern = config.token_pattern or usual_pattern
    special = {token: end}
    if config.reader_version > 1:
        merges_bytes = len(lines) > 256  # Otherwise every rule gives the same ids.
        if merges_bytes and len(lines) not in _PUBLISHED and not config.token_pattern:
            raise InputError(
                f"{file} does not say how text is split, and mxla knows no tiktoken file of {len(lines):,} tokens. "
                f"Give the model's regular expression, or one of {', '.join(PATTERNS)}, as --token-pattern "
                "(data.token_pattern); or give its tokenizer.json."
            )
        special = {entry["content"]: index for index, entry in added.items()} or special | _CHAT_TOKENS.get(
            len(lines), {}
        )
        if token not in special and end_token not in special:
            special[token] = max(end, max(special.values()) + 1)
        size = max(size, max(special.values()) + 1)
    if pattern.isalnum() and pattern not in PATTERNS:
        raise InputError(f"data.token_pattern={pattern}: give a regular expression, or one of {', '.join(PATTERNS)}.")
    return {
        "kind": "tiktoken",
        "model": "\n".join(lines),
        "pattern": PATTERNS.get(pattern, pattern),
        "special": special,
        "size": size,
    }
