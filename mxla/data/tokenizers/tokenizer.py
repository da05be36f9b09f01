"""The base class of the tokenizers, which is itself the tokenizer of bytes.

Each is built from its description, a JSON object that holds the whole tokenizer, so that a checkpoint can store it and
needs none of the original files. `TokenizerDescription` lists its keys.

A *place* is the index of a character in a text, and a *run* is the text between two special tokens. *Control* tokens
are those with which a chat template marks turns, such as `<|im_start|>`. One is *real* if the template printed it, and
*quoted* if a message only spells it out, in which case it must stay ordinary text.
"""

import bisect
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mxla.errors import InputError

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ':\\n' + message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
REPLACEMENT_CHARACTER = "\ufffd"  # What every tokenizer decodes an incomplete UTF-8 character to.
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
# Tells apart tokenizers that share a vocabulary but normalise or split otherwise. Stored fingerprints depend on it.
_PROBE = " The QUICK fox's 1234567.89  caf\u00e9 cafe\u0301 \ufb01n,\tI'LL\r\n\n    go_on(x)=> \u4f60\u597d \U0001f642 "
_CONTEXT = 256  # Characters on either side that can change where a token begins.

type TextSpan = tuple[int, int]  # A start and a stop, in characters or in tokens.

type TokenizerDescription = dict[str, Any]
"""A whole tokenizer as one JSON object, which `loading.py` makes from a model's files.

Checkpoints store it and the token cache's key includes it, so a key's name and its presence must not change.

`kind` names the implementation, and decides which further keys there are:

    "bytes"          added         Optional. The id of each special token after 256, by its text.
    "numbers"        size          The vocabulary size.
    "tokenizers"     definition    The content of a tokenizer.json, for the Hugging Face `tokenizers` library.
    "sentencepiece"  model         The .model file, in base64.
                     added         The id of each token that is added to the model's pieces, by its text.
                     adds_start    Hugging Face's `add_bos_token`.
                     legacy        Hugging Face's `legacy`: text after a special token gets a leading space too.
    "tiktoken"       model         The file's text: a token in base64 and its rank on each line.
                     pattern       The regular expression that splits text before merging.
                     special       The id of each special token, by its text.
                     size          The vocabulary size.
                     special_first Optional. True for Megatron's TikTokenizer, whose special tokens precede the ranks.

These keys are optional:

    end_token        The text of the token that ends a document (EOS). Without one, a usual token is looked for.
    named_tokens     The text of each special token by its Hugging Face role, such as `bos_token`.
    options          Entries of tokenizer_config.json for an export, such as `padding_side`, and `response_template`.
    chat_template    The Jinja source of the default chat template, or None.
    other_templates  The Jinja source of each further chat template by its name, such as `tool_use`.
    template_start   True if mxla must supply the start token (BOS) to the chat template.
    content_tokens   `data.added_tokens`. A chat message may contain those that the template does not print.
    converted_from   The fingerprint of the SentencePiece model from which `definition` was built.
    extends          If a model family has appended special tokens: the fingerprints from before that, oldest first.
    added_before     With `extends`: how many of `data.added_tokens` the oldest of those tokenizers had.
"""


def any_of(names: Collection[str]) -> str:
    """Returns a regular expression that matches the longest of the names, or nothing if there are none."""
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"


def any_within(places: Sequence[int], start: int, stop: int) -> bool:
    """Whether any of the sorted `places` lies in `[start, stop)`."""
    return bisect.bisect_left(places, start) < bisect.bisect_left(places, stop)


def _common_prefix_length(prefix_ids: Sequence[int], ids: Sequence[int]) -> int:
    """Counts the ids of a text's prefix up to the first that differs from those of the whole text."""
    for index, (one, other) in enumerate(zip(prefix_ids, ids, strict=False)):
        if one != other:
            return index
    return len(prefix_ids)


class Tokenizer:
    """The `bytes` tokenizer, and the base class of all others. Ids are UTF-8 bytes, and 256 ends a document.

    No subclass calls this `__init__`. Each sets `description`, `special`, `size`, `end` and `end_token` itself, the
    last three mostly by `_choose_end`. One that keeps the `encode` of this class must also set `_added`.
    """

    size = 257  # The vocabulary size.
    end = 256  # The id that ends a document (EOS).
    start: tuple[int, ...] = ()  # The ids that the tokenizer itself puts before a text (BOS).
    vocabulary: Mapping[str, int] = {}  # Empty, or only the special tokens, where tokens are bytes.

    def __init__(self, description: TokenizerDescription | None = None) -> None:
        self.description = description or {"kind": "bytes", "chat_template": PLAIN_TEMPLATE}
        self._added: dict[str, int] = self.description.get("added", {})
        self.special = {"<|endoftext|>": self.end} | self._added  # The id of each special token, by its text.
        self.size += len(self._added)
        self.end_token = "<|endoftext|>"

    def encode(self, texts: Sequence[str]) -> list[Sequence[int]]:
        """Returns the ids of each text, without adding a start or end token.

        A special token that a text spells out becomes its id. The exceptions are the end token of `bytes` and a
        SentencePiece model's own control pieces, such as `</s>`, which stay ordinary text.
        """
        return [
            self._encode_with_special(text, self._added) if self._added else self._encode_run(text, first=True)
            for text in texts
        ]

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        """Returns the text of these ids.

        Special tokens, and ids that the tokenizer lacks, are left out. With `special`, the former appear as their text
        and the latter as `<ID>`.
        """
        parts = []
        for plain, run in itertools.groupby(map(int, ids), self.is_plain):
            if plain:
                parts.append(self._decode(list(run)))
            elif special:
                parts += [self._special_names.get(index, f"<{index}>") for index in run]
        return "".join(parts)

    def token_text(self, index: int) -> str:
        """Decodes one token as it reads in the middle of a text, with any leading space. A special one is its name."""
        ids, text = self._anchor
        return self.decode([*ids, index], special=True).removeprefix(text)

    def token_bytes(self, index: int) -> bytes:
        """Returns the UTF-8 of `token_text`, or the true bytes of a token that has only a part of a character."""
        text = self.token_text(index)
        return self._partial_bytes(index) if REPLACEMENT_CHARACTER in text else text.encode()

    @functools.cached_property
    def _anchor(self) -> tuple[list[int], str]:
        """Arbitrary tokens to decode before another, since some tokenizers drop the space at the start of a text."""
        ids = list(self.encode(["0"])[0])
        return ids, self.decode(ids, special=True)

    def _partial_bytes(self, index: int) -> bytes:
        return bytes([index])

    def is_plain(self, index: int) -> bool:
        """Whether this id stands for text: it is in the vocabulary, and is no special token."""
        return index < self.size and index not in self._special_names

    @functools.cached_property
    def _special_names(self) -> dict[int, str]:
        return {index: name for name, index in self.special.items()}

    def _decode(self, ids: list[int]) -> str:
        """Returns the text of ids that are all in the vocabulary and not special."""
        return bytes(ids).decode(errors="replace")

    def encode_spans(self, text: str, spans: Sequence[TextSpan]) -> tuple[list[int], list[TextSpan]]:
        """Encodes text that spells out its special tokens, and turns spans of characters into spans of tokens."""

        def encode(part: str) -> list[int]:
            return self._encode_with_special(part, {self.end_token: self.end} | self.special)

        def tokens_before(place: int) -> int:
            return _common_prefix_length(encode(text[:place]), ids)

        ids = encode(text)
        return ids, [(tokens_before(start), tokens_before(stop)) for start, stop in spans]

    @property
    def whole_tokens(self) -> Mapping[str, int]:
        """The tokens that are matched in a text before it is split: the special and other added ones."""
        return self.special

    def encode_chat(
        self, text: str, spans: Sequence[TextSpan], quoted: Sequence[int], control: Mapping[str, int]
    ) -> tuple[list[int], list[TextSpan]]:
        """Encodes a rendered chat like `encode_spans`, keeping as text the control tokens that users wrote.

        A `control` token is encoded as ordinary text if it covers one of the `quoted` character places, which are in
        ascending order, or if the text spells it otherwise than its name. `control` maps each token's text to its id.
        """
        whole = {**self.special, **control}
        forbidden = set(control.values())
        places = sorted({place for span in spans for place in span})
        tokens_before: dict[int, int] = {}  # For each edge of a span, the number of tokens before it.
        matches = re.finditer(any_of(whole), text)
        real = [match for match in matches if not (match[0] in control and any_within(quoted, *match.span()))]
        ids: list[int] = []
        done = 0  # The characters that are encoded so far.
        # Each turn encodes a run of text and the real token after it. The last run has none.
        for token in [*real, None]:
            # The run ends at `stop`, and the token at `after`. The + 1 takes in a span's edge at the text's very end.
            stop, after = token.span() if token else (len(text), len(text) + 1)
            run = text[done:stop]
            run_ids = self._encode_without(run, forbidden, first=not done)
            previous = count = 0  # The last edge's place within the run, and the run's tokens before that edge.
            for place in places[bisect.bisect_left(places, done) : bisect.bisect_left(places, after)]:
                if place < stop:
                    count += self._count_tokens(run, previous, place - done, forbidden, first=not done)
                    tokens_before[place] = len(ids) + count
                else:
                    tokens_before[place] = len(ids) + len(run_ids)
                previous = place - done
            ids += run_ids
            if token:
                ids.append(whole[token[0]])
            done = after
        return ids, [(tokens_before[start], tokens_before[stop]) for start, stop in spans]

    def _encode_without(self, text: str, forbidden: Collection[int], *, first: bool) -> Sequence[int]:
        """Encodes a run of text between special tokens, without using the `forbidden` ids.

        Only SentencePiece overrides this, since it alone finds control tokens in ordinary text.
        """
        return self._encode_run(text, first=first)

    def _count_tokens(self, run: str, start: int, stop: int, forbidden: Collection[int], *, first: bool) -> int:
        """Counts a run's tokens that end after `start` and by `stop`, encoding only the text near them."""
        left = max(start - _CONTEXT, 0)

        def encode(end: int) -> Sequence[int]:
            return self._encode_without(run[left:end], forbidden, first=first)

        ids = encode(stop + _CONTEXT)
        return _common_prefix_length(encode(stop), ids) - _common_prefix_length(encode(start), ids)

    def _encode_with_special(self, text: str, special: Mapping[str, int]) -> list[int]:
        """Encodes a text in which each name of `special` becomes its id."""
        parts = re.split(f"({any_of(special)})", text)
        # `re.split` puts the matches of its group at the odd indices.
        runs = ([special[part]] if n % 2 else self._encode_run(part, first=not n) for n, part in enumerate(parts))
        return list(itertools.chain.from_iterable(runs))

    def _encode_run(self, text: str, *, first: bool) -> Sequence[int]:
        """Encodes a run of text between special tokens. `first` says that the run begins the text."""
        return memoryview(text.encode())

    def _tables(self) -> Any:
        """Returns the JSON value that stands for the vocabulary in the fingerprint, which must stay as it was saved."""
        model = self.description.get("model")
        return [model, sorted(self.special.items())] if "extends" in self.description else model

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of how text becomes ids, independent of how the files were saved and of the end token."""
        return hashlib.sha256(json.dumps([self._tables(), list(self.encode([_PROBE])[0])]).encode()).hexdigest()

    def accepts(self, fingerprint: str) -> bool:
        """Whether the ids of the tokenizer with this fingerprint mean the same in this one."""
        return fingerprint in (self.fingerprint, *self.description.get("extends", ()))

    def _choose_end(self, vocabulary: dict[str, int], default: str | None = None) -> None:
        """Sets the vocabulary, its size and the end token: the description's, or `default`, or a usual one."""
        usual = (token for token in _USUAL_END_TOKENS if token in vocabulary)
        token = self.description.get("end_token") or default or next(usual, None)
        if token is None or token not in vocabulary:
            raise InputError(
                f"The tokenizer has no {token or 'end-of-document token'}: name one with --end-token (data.end_token)."
            )
        self.size = max(vocabulary.values()) + 1
        self.end = vocabulary[token]
        self.end_token = token
        self.vocabulary = vocabulary
