"""The tokenizers: bytes, Hugging Face `tokenizers`, SentencePiece, tiktoken, and plain numbers.

Each is built from its description, a JSON object that holds the whole tokenizer, so that a checkpoint can store it and
needs none of the original files. `TokenizerDescription` lists its keys.

A *place* is the index of a character in a text, and a *run* is the text between two special tokens. *Control* tokens
are those with which a chat template marks turns, such as `<|im_start|>`. One is *real* if the template printed it, and
*quoted* if a message only spells it out, in which case it must stay ordinary text.
"""

import base64
import bisect
import functools
import hashlib
import itertools
import json
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers

from mxla.errors import InputError, import_extra

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ':\\n' + message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
# Tells apart tokenizers that share a vocabulary but normalise or split otherwise. Stored fingerprints depend on it.
_PROBE = " The QUICK fox's 1234567.89  caf\u00e9 cafe\u0301 \ufb01n,\tI'LL\r\n\n    go_on(x)=> \u4f60\u597d \U0001f642 "
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"  # In a SentencePiece model: normalizer_spec.add_dummy_prefix = 0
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

These keys are optional:

    end_token        The text of the token that ends a document (EOS). Without one, a usual token is looked for.
    named_tokens     The text of each special token by its Hugging Face role, such as `bos_token`.
    options          Entries of tokenizer_config.json that mxla only passes on to an export, such as `padding_side`.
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


def _any_within(places: Sequence[int], start: int, stop: int) -> bool:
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
        """Returns the ids of each text, without adding a start or end token."""
        return [
            self._encode_with_special(text, self._added) if self._added else self._encode_run(text, first=True)
            for text in texts
        ]

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        """Returns the text of these ids.

        Special tokens, and ids that the tokenizer lacks, are left out. With `special`, the former appear as their text
        and the latter as `<ID>`.
        """
        names = {index: name for name, index in self.special.items()}
        parts = []
        for plain, run in itertools.groupby(map(int, ids), lambda index: index not in names and index < self.size):
            if plain:
                parts.append(self._decode(list(run)))
            elif special:
                parts += [names.get(index, f"<{index}>") for index in run]
        return "".join(parts)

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
        real = [match for match in matches if not (match[0] in control and _any_within(quoted, *match.span()))]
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


def _with_spans(encoding: tokenizers.Encoding, spans: Sequence[TextSpan]) -> tuple[list[int], list[TextSpan]]:
    """Returns an encoding's ids, and for each span of characters the span of the tokens that touch it."""
    starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T.copy()
    return encoding.ids, [
        (int(stops.searchsorted(start, "right")), int(starts.searchsorted(stop))) for start, stop in spans
    ]


def _with_secret_names(inner: tokenizers.Tokenizer, names: dict[int, str]) -> tuple[Any, dict[int, str]]:
    """Copies a tokenizer, giving these tokens random names so that no user's text can produce them.

    Returns the copy, and the new name of each id.
    """
    secret = {index: f"<{secrets.randbelow(10**24)}>" for index in names}
    renamed = {names[index]: name for index, name in secret.items()}
    definition = json.loads(inner.to_str())
    model = definition["model"]
    if isinstance(model["vocab"], list):  # A Unigram model.
        model["vocab"] = [[renamed.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {renamed.get(piece, piece): index for piece, index in model["vocab"].items()}
    if model.get("unk_token"):
        model["unk_token"] = renamed.get(model["unk_token"], model["unk_token"])
    if "merges" in model:
        model["merges"] = [pair for pair in model["merges"] if renamed.keys().isdisjoint([*pair, "".join(pair)])]
    for token in definition["added_tokens"]:
        token["content"] = renamed.get(token["content"], token["content"])
    copy = tokenizers.Tokenizer.from_str(json.dumps(definition))
    added = {token["content"] for token in definition["added_tokens"]}
    copy.add_special_tokens([name for name in secret.values() if name not in added])
    return copy, secret


class _HuggingFace(Tokenizer):
    """A tokenizer of the Hugging Face `tokenizers` library, as in a tokenizer.json."""

    # The control tokens by id, and what `_with_secret_names` last made of them.
    _renamed: tuple[dict[int, str], Any, dict[int, str]] | None = None

    def __init__(self, description: TokenizerDescription) -> None:
        self.description = description
        self._inner = inner = tokenizers.Tokenizer.from_str(json.dumps(description["definition"]))
        inner.no_truncation()
        inner.no_padding()
        self._choose_end(inner.get_vocab())
        self.special = {
            token.content: index for index, token in inner.get_added_tokens_decoder().items() if token.special
        }
        # The start tokens are whatever the post-processor puts before a text.
        sample = inner.encode(self.end_token)
        self.start = tuple(sample.ids[: sample.sequence_ids.index(0)]) if 0 in sample.sequence_ids else ()
        inner.post_processor = None  # It would trim spaces off the tokens' character offsets.
        if getattr(inner.model, "dropout", None):  # The same text must give the same tokens.
            inner.model.dropout = None

    def encode(self, texts: Sequence[str]) -> list[Sequence[int]]:
        return [row.ids for row in self._inner.encode_batch_fast(list(texts), add_special_tokens=False)]

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        parts = []
        for known, run in itertools.groupby(map(int, ids), lambda index: index < self.size):
            if known:
                parts.append(self._inner.decode(list(run), skip_special_tokens=not special))
            elif special:
                parts += [f"<{index}>" for index in run]
        return "".join(parts)

    def encode_spans(self, text: str, spans: Sequence[TextSpan]) -> tuple[list[int], list[TextSpan]]:
        return _with_spans(self._inner.encode(text, add_special_tokens=False), spans)

    @functools.cached_property
    def whole_tokens(self) -> Mapping[str, int]:
        return {token.content: index for index, token in self._inner.get_added_tokens_decoder().items()}

    def encode_chat(
        self, text: str, spans: Sequence[TextSpan], quoted: Sequence[int], control: Mapping[str, int]
    ) -> tuple[list[int], list[TextSpan]]:
        """Encodes a chat as `Tokenizer.encode_chat` says.

        The library matches control tokens anywhere in a text. If it has matched a quoted one, the text is encoded a
        second time, by a copy of the tokenizer in which only the real ones can match.
        """
        encoding = self._inner.encode(text, add_special_tokens=False)
        names = {index: name for name, index in control.items()}
        encoded = []  # Each control token of the encoding, and where the text spells its name, or -1.
        for index, span in zip(encoding.ids, encoding.offsets, strict=True):
            if index in names:
                place = text.find(names[index], *span)
                if place >= 0 or index != self._unknown:  # The unknown token stands for any text.
                    encoded.append((index, place))
        real = [
            (index, place)
            for index, place in encoded
            if place >= 0 and not _any_within(quoted, place, place + len(names[index]))
        ]
        if len(real) == len(encoded):
            return _with_spans(encoding, spans)
        # The real ones take secret names, in a copy of the tokenizer that knows control tokens by no others.
        if self._renamed is None or self._renamed[0] != names:
            self._renamed = names, *_with_secret_names(self._inner, names)
        _, inner, secret = self._renamed
        parts = []
        ends = [0]  # Where each real control token ends in the text.
        shifts = [0]  # How much longer the new text is by then.
        for index, place in real:
            parts += [text[ends[-1] : place], secret[index]]
            ends.append(place + len(names[index]))
            shifts.append(shifts[-1] + len(secret[index]) - len(names[index]))

        def moved(place: int) -> int:
            return place + shifts[bisect.bisect_right(ends, place) - 1]

        encoding = inner.encode("".join(parts) + text[ends[-1] :], add_special_tokens=False)
        return _with_spans(encoding, [(moved(start), moved(stop)) for start, stop in spans])

    @functools.cached_property
    def _unknown(self) -> int:
        """The id of the unknown token, or -1 if there is none."""
        model = self.description["definition"]["model"]
        index = self.vocabulary.get(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        return -1 if index is None else index

    def _tables(self) -> Any:
        merges = self.description["definition"]["model"].get("merges", [])
        return [
            sorted(self._inner.get_vocab().items()),
            [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        ]


class _SentencePiece(Tokenizer):
    """A SentencePiece model, with any added tokens after its pieces."""

    def __init__(self, description: TokenizerDescription) -> None:
        self.description = description
        library = _extra("sentencepiece")
        model = base64.b64decode(description["model"])
        # As in transformers, only the beginning of a text gets a space. A protobuf takes a field's last value, so
        # appending `_NO_DUMMY_PREFIX` gives a model that adds none, for the runs after a special token.
        unspaced = b"" if description.get("legacy") else _NO_DUMMY_PREFIX
        self._inner = inner = library.SentencePieceProcessor(model_proto=model)
        self._after_special = library.SentencePieceProcessor(model_proto=model + unspaced)
        pieces = {inner.id_to_piece(index): index for index in range(inner.get_piece_size())}
        self._added = {name: index for name, index in description.get("added", {}).items() if name not in pieces}
        self._choose_end(pieces | self._added, inner.id_to_piece(inner.eos_id()) if inner.eos_id() >= 0 else None)
        self.special = {piece: index for piece, index in pieces.items() if inner.is_control(index)} | self._added
        self.start = (inner.bos_id(),) if description.get("adds_start") and inner.bos_id() >= 0 else ()

    def _encode_run(self, text: str, *, first: bool) -> Sequence[int]:
        # A model that trims its input would lose the space after a token. Its own prefix then stands for that.
        trimmed = text.startswith(" ") and not self._after_special.encode(" ")
        return (self._inner if first or trimmed else self._after_special).encode(text)

    @functools.cached_property
    def whole_tokens(self) -> Mapping[str, int]:
        """The special tokens, and the model's own symbols in brackets, like Gemma's `<start_of_turn>`."""
        bracketed = re.compile(r"<\S+>|\[\S+\]")
        symbols = {}
        for piece, index in self.vocabulary.items():
            if piece in self._added or not bracketed.fullmatch(piece):
                continue
            # A user-defined symbol has the score 0, and is matched whole.
            if index in self._inner.encode(piece) and not self._inner.get_score(index):
                symbols[piece] = index
        return symbols | self.special

    def _encode_without(self, text: str, forbidden: Collection[int], *, first: bool) -> Sequence[int]:
        """Spells forbidden tokens letter by letter, since the model finds its symbols in any text."""
        ids: list[int] = []
        for index in self._encode_run(text, first=first):
            if index in forbidden:
                letters = self._unspaced.encode(list(self._inner.id_to_piece(index)))
                ids += itertools.chain.from_iterable(letters)
            else:
                ids.append(index)
        return ids

    @functools.cached_property
    def _unspaced(self) -> Any:
        """The same model, but without the space that it puts before a text."""
        model = base64.b64decode(self.description["model"])
        return _extra("sentencepiece").SentencePieceProcessor(model_proto=model + _NO_DUMMY_PREFIX)

    def _decode(self, ids: list[int]) -> str:
        return self._inner.decode(ids)


class _Tiktoken(Tokenizer):
    """A tiktoken file of byte-pair ranks, with the pattern that splits text and the special tokens."""

    def __init__(self, description: TokenizerDescription) -> None:
        self.description = description
        self.special = description["special"]
        lines = map(str.split, description["model"].splitlines())
        ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
        self._inner = _extra("tiktoken").Encoding(
            "file", pat_str=description["pattern"], mergeable_ranks=ranks, special_tokens=self.special
        )
        self._choose_end(self.special)
        self.size = description["size"]
        self._known = set(ranks.values())

    def encode(self, texts: Sequence[str]) -> list[Sequence[int]]:
        return [self._inner.encode(text, allowed_special="all") for text in texts]

    def _encode_run(self, text: str, *, first: bool) -> Sequence[int]:
        return self._inner.encode_ordinary(text)

    def _decode(self, ids: list[int]) -> str:
        return self._inner.decode([index for index in ids if index in self._known])


class _Numbers(Tokenizer):
    """The `numbers:N` tokenizer, like Megatron's NullTokenizer: text is ids with spaces, and the last id is EOS."""

    def __init__(self, description: TokenizerDescription) -> None:
        self.description = description
        self.size = description["size"]
        self.end = self.size - 1
        self.end_token = str(self.end)
        self.special = {}

    def encode(self, texts: Sequence[str]) -> list[Sequence[int]]:
        for word in (word for text in texts for word in text.split()):
            if not (word.isdecimal() and len(word) < 12 and int(word) < self.size):
                raise InputError(
                    f"The tokenizer numbers:{self.size} takes ids from 0 to {self.end}, not {word[:40]!r}."
                )
        return [list(map(int, text.split())) for text in texts]

    def _encode_run(self, text: str, *, first: bool) -> Sequence[int]:
        return self.encode([text])[0]

    def _decode(self, ids: list[int]) -> str:
        return "".join(f" {index}" for index in ids)

    @functools.cached_property
    def fingerprint(self) -> str:
        return "numbers"

    def accepts(self, fingerprint: str) -> bool:
        """Accepts the token files of any tokenizer, since this one gives ids no meaning."""
        return True


def _extra(name: str) -> Any:
    """Imports an optional library, or raises an error that says how to install it."""
    return import_extra(name, name, "This tokenizer")


def restore_tokenizer(description: TokenizerDescription) -> Tokenizer:
    """Builds a tokenizer from its description, with the class that the description's `kind` names."""
    classes = {
        "bytes": Tokenizer,
        "tokenizers": _HuggingFace,
        "sentencepiece": _SentencePiece,
        "tiktoken": _Tiktoken,
        "numbers": _Numbers,
    }
    return classes[description["kind"]](description)
