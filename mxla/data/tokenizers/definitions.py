"""Builds, edits and compiles a *definition*, which is the content of a tokenizer.json.

Definitions are written here as JSON, in the file's version 1.0, and never by the `tokenizers` library. From its release
1.0 on, the library writes version 2.0, which its earlier releases and transformers cannot read, whereas every release
reads version 1.0. So checkpoints and exports do not depend on the release that is installed.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tokenizers

type Definition = dict[str, Any]
type Component = dict[str, Any]  # A model, a normalizer, a pre-tokenizer, a post-processor or a decoder.

SPACE = "\u2581"  # SentencePiece's symbol for a space.
# In a byte-level vocabulary a visible byte stands for itself, and the others take the characters from 256 on.
_INVISIBLE = [*range(33), *range(127, 161), 173]
BYTE_LETTERS = [chr(256 + _INVISIBLE.index(byte) if byte in _INVISIBLE else byte) for byte in range(256)]


def piece_bytes(piece: str) -> bytes:
    """Returns the bytes of a vocabulary's entry, which is a byte like `<0xE4>`, is in `BYTE_LETTERS`, or is text."""
    if match := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(match[1])
    if all(letter in BYTE_LETTERS for letter in piece):
        return bytes(map(BYTE_LETTERS.index, piece))
    return piece.replace(SPACE, " ").encode()


def compiled(definition: Definition) -> Any:
    """Returns the library's object that encodes and decodes by this definition."""
    inner: Any = tokenizers.Tokenizer.from_str(json.dumps(definition))
    return inner.compile() if hasattr(inner, "compile") else inner


def encode_batch(inner: Any, texts: Sequence[str]) -> list[Sequence[int]]:
    """Returns the ids that a compiled definition gives each text, without the post-processor's tokens."""
    encode = getattr(inner, "encode_batch_fast", inner.encode_batch)  # Before 1.0, `encode_batch` also finds offsets.
    return [row.ids for row in encode(list(texts), add_special_tokens=False)]


def added_tokens(inner: Any) -> dict[int, Any]:
    """Returns the `AddedToken`s of a compiled definition by id."""
    return inner.added_tokens if hasattr(inner, "added_tokens") else inner.get_added_tokens_decoder()


def define(model: Component, **components: Component | None) -> Definition:
    """Returns a definition with this model and these other components, by their keys in the file."""
    absent = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor", "decoder", "truncation", "padding"))
    return {"version": "1.0", "added_tokens": [], **absent, **components, "model": model}


def bpe(vocabulary: Mapping[str, int], merges: Iterable[Sequence[str]], **options: Any) -> Component:
    """Returns a byte-pair model. `options` replace the defaults of its other fields."""
    unset = dict.fromkeys(("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix"))
    off = dict.fromkeys(("fuse_unk", "byte_fallback", "ignore_merges"), False)
    return {"type": "BPE", **unset, **off, **options, "vocab": dict(vocabulary), "merges": list(map(list, merges))}


def byte_level(*, add_prefix_space: bool = True, use_regex: bool = True) -> Component:
    """Returns GPT-2's pre-tokenizer, which is also its decoder. `use_regex` splits words by GPT-2's expression."""
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}


def split_into_bytes(pattern: str | None, *, add_prefix_space: bool = False) -> Component:
    """Returns a byte-level pre-tokenizer that first splits words by this regular expression, if there is one."""
    steps = [byte_level(add_prefix_space=add_prefix_space, use_regex=False)]
    if pattern is not None:
        steps.insert(0, {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False})
    return {"type": "Sequence", "pretokenizers": steps}


def metaspace(prepend_scheme: str = "always", *, split: bool = True) -> Component:
    """Returns the pre-tokenizer or decoder that marks spaces as SentencePiece does."""
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": prepend_scheme, "split": split}


def replace(text: str, by: str) -> Component:
    """Returns the normalizer or decoder that replaces one text with another."""
    return {"type": "Replace", "pattern": {"String": text}, "content": by}


def with_template(
    definition: Definition, single: Sequence[str], pair: Sequence[str], ids: Mapping[str, int]
) -> Definition:
    """Returns the definition with a post-processor that puts special tokens around one text and around two.

    In a template `$A` and `$B` are the texts, and any other entry is a token of `ids`. A suffix `:1` is a token type.
    """

    def piece(entry: str) -> dict[str, Any]:
        name, token_type = (entry, "0") if entry in ids or ":" not in entry else entry.rsplit(":", 1)
        if definition.get("version") == "2.0":
            return ({"ids": [ids[name]]} if name in ids else {"seq": name[1:]}) | {"type_id": int(token_type)}
        kind, name = ("SpecialToken", name) if name in ids else ("Sequence", name[1:])
        return {kind: {"id": name, "type_id": int(token_type)}}

    processor = {"type": "TemplateProcessing", "single": list(map(piece, single)), "pair": list(map(piece, pair))}
    if definition.get("version") == "2.0":
        return definition | {"post_processor": processor}
    tokens = {name: {"id": name, "ids": [index], "tokens": [name]} for name, index in ids.items()}
    return definition | {"post_processor": processor | {"special_tokens": tokens}}


def token_ids(definition: Definition) -> dict[str, int]:
    """Returns the id of every token by its text, the added ones included."""
    vocabulary = definition["model"]["vocab"]
    if isinstance(vocabulary, list):  # A Unigram model lists pieces and their scores.
        vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    return vocabulary | {token["content"]: token["id"] for token in definition.get("added_tokens", [])}


def with_added(definition: Definition, tokens: Iterable[Mapping[str, Any]]) -> Definition:
    """Returns the definition with these added tokens, each given as its `content` and the flags of an `AddedToken`.

    A token that the definition has keeps its id and takes the new flags. The others get the next free ids.
    """
    ids = token_ids(definition)
    added = {token["content"]: token for token in definition.get("added_tokens", [])}
    free = max([len(definition["model"]["vocab"]), *(token["id"] + 1 for token in added.values())])
    for token in tokens:
        content = token["content"]
        if not content:
            continue
        if content not in ids:
            ids[content] = free
            free += 1
        defaults = dict.fromkeys(("single_word", "lstrip", "rstrip", "special"), False)
        defaults["normalized"] = not token.get("special")
        flags = {flag: token.get(flag, default) for flag, default in defaults.items()}
        added[content] = {"id": ids[content], "content": content, **flags}
    return definition | {"added_tokens": sorted(added.values(), key=lambda token: token["id"])}


def with_special(definition: Definition, names: Iterable[str]) -> Definition:
    """Returns the definition with these special tokens, by the rule of `with_added`."""
    return with_added(definition, ({"content": name, "special": True} for name in names))
