"""Loads a tokenizer: finds its files by a path or a Hub name, and turns them into a description.

A description is one JSON object that holds the whole tokenizer, and that checkpoints store. Its `kind` names the
implementation: "bytes", "numbers" (Megatron's NullTokenizer), "tiktoken", "sentencepiece", or "tokenizers" for the
Hugging Face library of that name, whose tokenizer.json is then the `definition`. `TokenizerDescription`, in
tokenizer.py, lists all keys. `load_tokenizer` is the counterpart of Megatron's `build_tokenizer`.

In this file, `config` is mxla's `data` settings. `hf_config` is Hugging Face's tokenizer_config.json, merged with
special_tokens_map.json and chat_template.json. `hf_class` is the transformers tokenizer class without its suffix:
"Llama" for `LlamaTokenizer`. It is `GENERIC` for a class without a rule of its own for splitting text.

A run that began under mxla 0.1 has `data.reader_version` 1, and must keep getting the token ids that it got then. The
`as_in_mxla_0_1` branches serve those runs alone.
"""

import base64
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from mxla.config.run import DataConfig
from mxla.data.hub import download
from mxla.data.tokenizers import definitions, vocabularies
from mxla.data.tokenizers.chat_templates import TEMPLATE_FILES, read_templates, with_chosen_template
from mxla.data.tokenizers.megatron_tiktoken import describe_ranks
from mxla.data.tokenizers.restoring import restore_tokenizer
from mxla.data.tokenizers.tokenizer import Tokenizer, TokenizerDescription
from mxla.data.tokenizers.vocabularies import CONTRACTION, GENERIC, LEAD, QWEN, SPACES
from mxla.errors import InputError

# A tokenizer's main files. In a folder, the first that is there counts.
_FILES = ("tokenizer.json", "vocab.json", "encoder.json", "vocab.txt", "*.model", "*.tiktoken")
# The files beside the main one that are read too.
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
_OPTIONS = (
    *("model_max_length", "padding_side", "truncation_side", "additional_special_tokens", "extra_special_tokens"),
    "response_template",  # The server reads it too.
)
_TIKTOKEN_LINE = re.compile(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/]+=* \d+\r?\n")  # A token in base64, and its rank.
# Tokens by id, as in Hugging Face's `added_tokens_decoder`: each has its text as `content`, and flags like `special`.
type _AddedTokens = dict[int, dict[str, Any]]
# The regular expressions that split text for a tiktoken file, by the names that `data.token_pattern` takes.
# `CONTRACTION` matches 's, 'll and so on, `LEAD` an optional space or mark before a word, and `SPACES` white space.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PATTERNS = {
    "gpt2": r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    "cl100k": rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}",
    "qwen": QWEN,
    "o200k": rf"{LEAD}{_UPPER}*{_LOWER}+{CONTRACTION}?|{LEAD}{_UPPER}+{_LOWER}*{CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}",
    "megatron_v1": r"[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    "megatron_v2": rf"{LEAD}{_UPPER}*{_LOWER}+|{LEAD}{_UPPER}+{_LOWER}*"
    rf"|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}",
}


class _TiktokenFacts(NamedTuple):
    """What a tiktoken file does not say, since it holds only the tokens' ranks."""

    pattern: str  # A key of `PATTERNS`.
    end_token: str
    end_id: int
    vocabulary_size: int


# The tiktoken files of published models, which are recognized by their number of tokens.
_PUBLISHED = {
    50256: _TiktokenFacts("gpt2", "<|endoftext|>", end_id=50256, vocabulary_size=50257),  # GPT-2.
    50280: _TiktokenFacts("gpt2", "<|endoftext|>", end_id=50256, vocabulary_size=50281),  # p50k_base.
    100256: _TiktokenFacts("cl100k", "<|endoftext|>", end_id=100257, vocabulary_size=100277),
    128000: _TiktokenFacts("cl100k", "<|end_of_text|>", end_id=128001, vocabulary_size=128256),  # Llama 3.
    151643: _TiktokenFacts("qwen", "<|endoftext|>", end_id=151643, vocabulary_size=151851),
    199998: _TiktokenFacts("o200k", "<|endoftext|>", end_id=199999, vocabulary_size=200019),
}
# The further special tokens that a model's chat template uses, by the same key: Llama 3's, then Qwen's.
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


def load_tokenizer(config: DataConfig, saved: TokenizerDescription | None = None) -> Tokenizer:
    """Loads `data.tokenizer`, with the settings' end token, chat template and added tokens applied.

    `saved` is a checkpoint's description, which stands in for the tokenizer's files. Without it, a name that is neither
    built in nor a local path is downloaded from the Hugging Face Hub. Every failure is raised as an `InputError`.
    """
    name = config.tokenizer
    try:
        if saved:
            description: TokenizerDescription = saved | ({"end_token": config.end_token} if config.end_token else {})
        elif count := re.fullmatch(r"numbers:([1-9][0-9]{0,8})", name):
            description = {"kind": "numbers", "size": int(count[1])}
        elif name == "bytes":
            description = Tokenizer().description  # The base class is the byte tokenizer.
        else:
            file, in_folder = _locate(name)
            description = _describe(file, config, in_folder=in_folder)
        if description["kind"] in ("bytes", "numbers") and config.end_token is not None:
            raise InputError(f"The `{name}` tokenizer has an end token of its own: drop data.end_token.")
        if config.token_pattern and description["kind"] != "tiktoken":
            raise InputError(f"data.token_pattern is for tiktoken files, and {name} is none: drop it.")
        is_megatrons = description.get("special_first")
        if (config.tiktoken_size or config.tiktoken_reserved or config.tiktoken_special) and not is_megatrons:
            raise InputError(f"The data.tiktoken_* settings are for Megatron's TikTokenizer, and {name} is none.")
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


def _with_added_tokens(description: TokenizerDescription, config: DataConfig) -> dict[str, Any]:
    """Returns the description's tokenizer.json with `data.added_tokens` appended."""
    if description["kind"] != "tokenizers":
        raise InputError(
            f"data.added_tokens needs a tokenizer.json or a vocabulary, and {config.tokenizer} is neither."
        )
    known = {token["content"] for token in description["definition"].get("added_tokens", [])}
    new = [text for text in config.added_tokens if text not in known]
    # A token that ends documents or stands in the template is special, and so no part of a decoded reply.
    structure = [config.end_token or "", description.get("chat_template") or ""]
    definition = definitions.with_added(
        description["definition"],
        [{"content": text, "special": any(text in part for part in structure), "normalized": False} for text in new],
    )
    is_byte_level = '"ByteLevel"' in json.dumps(definition.get("decoder"))
    for text in new:
        # transformers would decode such a token as the bytes that its letters stand for.
        if is_byte_level and not text.isascii() and set(text) <= set(definitions.BYTE_LETTERS):
            raise InputError(
                f"data.added_tokens: a byte-level tokenizer cannot spell {text!r} again. Use ASCII letters."
            )
    return definition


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


def _describe(file: Path, config: DataConfig, *, in_folder: bool) -> TokenizerDescription:
    """Builds the description of the tokenizer whose main file this is, with the config files that lie beside it.

    `in_folder` says that the user named the file's folder, and not the file itself.
    """
    as_in_mxla_0_1 = config.reader_version == 1
    hf_config: dict[str, Any] = {}
    for companion in ("special_tokens_map.json", "tokenizer_config.json", "chat_template.json"):
        if file.with_name(companion).exists():
            hf_config |= json.loads(_read_text(file.with_name(companion)))
    tokens_by_role = {  # Such as {"eos_token": "</s>"}.
        key: value["content"] if isinstance(value, dict) else value
        for key, value in hf_config.items()
        if key.endswith("_token") and isinstance(value, dict | str)
    }
    common: TokenizerDescription = {  # The keys that every kind of tokenizer has.
        "end_token": config.end_token or tokens_by_role.get("eos_token"),
        "named_tokens": tokens_by_role,
        **read_templates(file.parent, hf_config),
        "options": {key: hf_config[key] for key in _OPTIONS if key in hf_config},
    }
    content = file.read_bytes()
    added = _added_tokens(file, hf_config, tokens_by_role)
    if _TIKTOKEN_LINE.match(content):
        return common | _describe_tiktoken(file, config, common["end_token"], added)
    suffix = file.suffix.lower()
    definition = json.loads(content) if suffix == ".json" else {}
    if isinstance(definition, list):
        return (
            common | describe_ranks(definition, config) | {"pattern": _pattern(config.token_pattern or "megatron_v2")}
        )
    if isinstance(definition.get("model"), dict):  # The file is a tokenizer.json.
        return common | {"kind": "tokenizers", "definition": _as_configured(definition, added, hf_config)}

    # What is left is a bare vocabulary or a SentencePiece model, for which the class says how text is split. As in
    # Megatron, a SentencePiece file that is named by itself splits by its own rule. mxla 0.1 never looked for a class.
    hf_class = None
    if not as_in_mxla_0_1 and (in_folder or file.name in ("vocab.json", "vocab.txt")):
        hf_class = vocabularies.class_of(file.parent, hf_config)
    class_entries: TokenizerDescription = {}
    if suffix == ".txt":
        definition = _wordpiece_definition(file, hf_class, hf_config, as_in_mxla_0_1=as_in_mxla_0_1)
    elif suffix == ".json":
        merges = _read_merges(file)
        if hf_class is None and not as_in_mxla_0_1:
            hf_class = vocabularies.class_by_vocabulary(file, len(definition), merges)
        definition = _bpe_definition(file, definition, merges, hf_class, hf_config)
    else:
        unconverted = common | _describe_sentencepiece(content, added, hf_config, legacy=hf_class == GENERIC)
        if hf_class is None or hf_class == GENERIC:  # No class has a rule that overrides the model's own.
            return unconverted
        definition = vocabularies.sentence_pieces(file, hf_class, hf_config)
        ids = definitions.token_ids(definition)
        if any(ids.get(token["content"]) not in (index, None) for index, token in added.items()):
            return unconverted  # The class would give its added tokens other ids than the model knows them by.
        # The fingerprint identifies the SentencePiece model from which this definition was built.
        class_entries["converted_from"] = restore_tokenizer(unconverted).fingerprint
    definition = _as_configured(definition, added, hf_config)
    if hf_class:
        definition, class_tokens = vocabularies.with_class_tokens(definition, hf_class, hf_config)
        class_entries["named_tokens"] = class_tokens | tokens_by_role
        class_entries["end_token"] = common["end_token"] or class_tokens.get("eos_token")
    return common | class_entries | {"kind": "tokenizers", "definition": definition}


def _added_tokens(file: Path, hf_config: dict[str, Any], tokens_by_role: dict[str, str]) -> _AddedTokens:
    """Returns the added tokens by id, from `hf_config` and from an added_tokens.json beside `file`."""
    added = {int(index): token for index, token in hf_config.get("added_tokens_decoder", {}).items()}
    path = file.with_name("added_tokens.json")
    if not path.exists():
        return added
    # A token is special if it is named in either of these. They are searched as JSON text, whatever their nesting.
    special = json.dumps([tokens_by_role, hf_config.get("additional_special_tokens")], ensure_ascii=False)
    listed = json.loads(_read_text(path))
    return {index: {"content": text, "special": f'"{text}"' in special} for text, index in listed.items()} | added


def _describe_sentencepiece(
    content: bytes, added: _AddedTokens, hf_config: dict[str, Any], *, legacy: bool
) -> TokenizerDescription:
    """Describes a SentencePiece model from its file's `content`.

    `legacy` is the default for `hf_config`'s option of that name, under which text after a special token gets a leading
    space too.
    """
    return {
        "kind": "sentencepiece",
        "model": base64.b64encode(content).decode(),
        "added": {token["content"]: index for index, token in added.items()},
        "adds_start": hf_config.get("add_bos_token", False),
        "legacy": hf_config.get("legacy", legacy),
    }


def _as_configured(definition: dict[str, Any], added: _AddedTokens, hf_config: dict[str, Any]) -> dict[str, Any]:
    """Applies to a tokenizer.json what transformers takes from the files beside it.

    These are further added tokens and, for Llama 2's tokenizer, the rule for where a leading space is put.
    """
    steps = [step.get("type") for step in (definition.get("normalizer") or {}).get("normalizers", [])]
    # These two normalizers are Llama 2's old way to mark spaces, which transformers replaces with a pre-tokenizer.
    if str(hf_config.get("tokenizer_class")).startswith("LlamaTokenizer") and steps == ["Prepend", "Replace"]:
        spaces = definitions.metaspace(vocabularies.llamas_spaces(hf_config), split=False)
        definition = definition | {"normalizer": None, "pre_tokenizer": spaces}
    known = {token["content"] for token in definition.get("added_tokens", [])}
    new = {index: token for index, token in sorted(added.items()) if token["content"] not in known}
    if not new:
        return definition
    definition = definitions.with_added(definition, new.values())
    ids = definitions.token_ids(definition)
    for index, token in new.items():
        if ids.get(token["content"]) != index:
            raise ValueError(f"its added token {token['content']} has the id {index}, which is not the next free one")
    return definition


def _wordpiece_definition(
    file: Path, hf_class: str | None, hf_config: dict[str, Any], *, as_in_mxla_0_1: bool
) -> dict[str, Any]:
    """Builds a tokenizer.json from BERT's vocab.txt. mxla 0.1 took only `do_lower_case` from `hf_config`."""
    if hf_class not in (None, "Bert"):
        raise vocabularies.unknown_class(file, str(hf_class))
    words = _read_text(file).rstrip("\n").split("\n")
    if (lowercase := hf_config.get("do_lower_case")) is None:
        # Without the option, BERT's class lowercases. With no class, a vocabulary without capitals is taken as uncased.
        capitals = (word.isascii() and word != word.lower() for word in words if word[:1] not in ("[", "<"))
        lowercase = hf_class == "Bert" or not any(capitals)
    return vocabularies.word_pieces(words, {} if as_in_mxla_0_1 else hf_config, lowercase=lowercase)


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
    file: Path,
    vocabulary: dict[str, int],
    merges: list[tuple[str, str]],
    hf_class: str | None,
    hf_config: dict[str, Any],
) -> dict[str, Any]:
    """Builds a tokenizer.json from a vocabulary and its merges, by the rule of `hf_class`.

    Without a class the rule is GPT-2's, with the special tokens that such vocabularies usually have.
    """
    if hf_class:
        return vocabularies.byte_pairs(file, vocabulary, merges, hf_class, hf_config)
    added = hf_config.get("added_tokens_decoder", {})
    vocabulary = vocabulary | {token["content"]: int(index) for index, token in added.items()}
    definition = definitions.define(
        definitions.bpe(vocabulary, merges, continuing_subword_prefix="", end_of_word_suffix=""),
        pre_tokenizer=definitions.byte_level(add_prefix_space=hf_config.get("add_prefix_space", False)),
        post_processor=definitions.byte_level() | {"trim_offsets": False},
        decoder=definitions.byte_level(),
    )
    usual = [token for token in ("<|endoftext|>", "<s>", "</s>", "<pad>") if token in vocabulary]
    return definitions.with_special(definition, usual + [token["content"] for token in added.values()])


def _describe_tiktoken(
    file: Path, config: DataConfig, end_token: str | None, added: _AddedTokens
) -> TokenizerDescription:
    """Describes a tiktoken file, whose pattern and special tokens come from the arguments or from `_PUBLISHED`."""
    lines = [line for line in _read_text(file).splitlines() if line.strip()]
    next_id = max(int(line.split()[1]) for line in lines) + 1
    guessed = _TiktokenFacts("cl100k", end_token or "<|endoftext|>", end_id=next_id, vocabulary_size=next_id + 1)
    facts = _PUBLISHED.get(len(lines), guessed)  # Each line is one token.
    pattern = config.token_pattern or facts.pattern
    special = {facts.end_token: facts.end_id}
    size = facts.vocabulary_size
    as_in_mxla_0_1 = config.reader_version == 1  # That release guessed the pattern, and knew only the end token.
    if not as_in_mxla_0_1:
        has_merges = len(lines) > 256  # With single bytes alone, every pattern gives the same ids.
        if has_merges and len(lines) not in _PUBLISHED and not config.token_pattern:
            raise InputError(
                f"{file} does not say how text is split, and mxla knows no tiktoken file of {len(lines):,} tokens. "
                f"Give the model's regular expression, or one of {', '.join(PATTERNS)}, as --token-pattern "
                "(data.token_pattern); or give its tokenizer.json."
            )
        if added:
            special = {token["content"]: index for index, token in added.items()}
        else:
            special |= _CHAT_TOKENS.get(len(lines), {})
        if facts.end_token not in special and end_token not in special:  # The added tokens lack an end token.
            special[facts.end_token] = max(facts.end_id, max(special.values()) + 1)
        size = max(size, max(special.values()) + 1)
    return {
        "kind": "tiktoken",
        "model": "\n".join(lines),
        "pattern": _pattern(pattern),
        "special": special,
        "size": size,
    }


def _pattern(pattern: str) -> str:
    """Returns the regular expression for a value of `data.token_pattern`."""
    if pattern.replace("_", "").isalnum() and pattern not in PATTERNS:  # A bare word is a misspelt name.
        raise InputError(f"data.token_pattern={pattern}: give a regular expression, or one of {', '.join(PATTERNS)}.")
    return PATTERNS.get(pattern, pattern)
