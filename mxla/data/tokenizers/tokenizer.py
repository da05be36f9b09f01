"""Tokenizers. Each is made from a description, a JSON value that a checkpoint keeps."""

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

type Spans = Sequence[tuple[int, int]]


def any_of(names: Collection[str]) -> str:
    """A regular expression that matches the longest of the names."""
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"


def _within(places: Sequence[int], start: int, stop: int) -> bool:
    return bisect.bisect_left(places, start) < bisect.bisect_left(places, stop)


class Tokenizer:
    """UTF-8 bytes, and 256 to end a document."""

    size, end = 257, 256
    start: tuple[int, ...] = ()  # What the tokenizer itself puts before a text.
    vocabulary: Mapping[str, int] = {}  # Empty, or only the special tokens, where tokens are bytes.

    def __init__(self, description: dict[str, Any] | None = None) -> None:
        self.description = description or {"kind": "bytes", "chat_template": PLAIN_TEMPLATE}
        self._added: dict[str, int] = self.description.get("added", {})
        self.special = {"<|endoftext|>": self.end} | self._added
        self.size, self.end_token = self.size + len(self._added), "<|endoftext|>"

    def encode(self, texts: Sequence[str]) -> list[Sequence[int]]:
        """Adds no special token."""
        return [self._spelt(text, self._added) if self._added else self._run(text, first=True) for text in texts]

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        """Ids that the tokenizer lacks are left out or, with `special`, shown as numbers."""
        names, parts = {index: name for name, index in self.special.items()}, []
        for plain, run in itertools.groupby(map(int, ids), lambda index: index not in names and index < self.size):
            part = list(run)
            parts += [self._decode(part)] if plain else [names.get(n, f"<{n}>") * special for n in part]
        return "".join(parts)

    def _decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def encode_spans(self, text: str, spans: Sequence[tuple[int, int]]) -> tuple[list[int], list[tuple[int, int]]]:
        """Encodes text that spells out its special tokens, and turns spans of characters into spans of tokens."""

        def encode(part: str) -> list[int]:
            return self._spelt(part, {self.end_token: self.end} | self.special)

        def shared(place: int) -> int:
            head = encode(text[:place])
            return next((n for n, (a, b) in enumerate(zip(head, ids, strict=False)) if a != b), len(head))

        ids = encode(text)
        return ids, [(shared(start), shared(stop)) for start, stop in spans]

    @property
    def whole_tokens(self) -> Mapping[str, int]:
        """Those that are found in a text before it is split: the special ones, and other added ones."""
        return self.special

    def encode_chat(
        self, text: str, spans: Spans, quoted: Sequence[int], control: Mapping[str, int]
    ) -> tuple[list[int], list[tuple[int, int]]]:
        """As `encode_spans`, but a `control` token is text if it has one of the `quoted` characters, or is misspelt.

        `quoted` are places in ascending order.
        """
        whole, forbidden = {**self.special, **control}, set(control.values())
        places, counts = sorted({place for span in spans for place in span}), dict[int, int]()
        ids: list[int] = []
        done = 0
        tokens = re.finditer(any_of(whole), text)
        for token in [*(x for x in tokens if not (x[0] in control and _within(quoted, *x.span()))), None]:
            stop, after = token.span() if token else (len(text), len(text) + 1)
            run, previous, count = text[done:stop], 0, 0
            own = self._as_text(run, forbidden, first=not done)
            for place in places[bisect.bisect_left(places, done) : bisect.bisect_left(places, after)]:
                if place < stop:
                    count += self._count(run, previous, place - done, forbidden, first=not done)
                counts[place], previous = len(ids) + (count if place < stop else len(own)), place - done
            ids += [*own, whole[token[0]]] if token else own
            done = after
        return ids, [(counts[start], counts[stop]) for start, stop in spans]

    def _as_text(self, text: str, forbidden: Collection[int], *, first: bool) -> Sequence[int]:
        """Text between special tokens, in ids that are not forbidden."""
        return self._run(text, first=first)

    def _count(self, run: str, start: int, stop: int, forbidden: Collection[int], *, first: bool) -> int:
        """How many of a run's tokens end after `start` and by `stop`. Only the text near these is encoded."""
        left = max(start - _CONTEXT, 0)

        def encode(end: int) -> Sequence[int]:
            return self._as_text(run[left:end], forbidden, first=first)

        def before(place: int) -> int:
            head = encode(place)
            return next((n for n, (a, b) in enumerate(zip(head, ids, strict=False)) if a != b), len(head))

        ids = encode(stop + _CONTEXT)
        return before(stop) - before(start)

    def _spelt(self, text: str, special: Mapping[str, int]) -> list[int]:
        parts = re.split(f"({any_of(special)})", text)
        runs = ([special[part]] if n % 2 else self._run(part, first=not n) for n, part in enumerate(parts))
        return list(itertools.chain.from_iterable(runs))

    def _run(self, text: str, *, first: bool) -> Sequence[int]:
        """Text between special tokens."""
        return memoryview(text.encode())

    def _tables(self) -> Any:
        model, marks = self.description.get("model"), sorted(self.special.items())
        return [model, marks] if "extends" in self.description else model

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of how text becomes ids. It depends neither on how the files were saved nor on the end token."""
        return hashlib.sha256(json.dumps([self._tables(), list(self.encode([_PROBE])[0])]).encode()).hexdigest()

    def accepts(self, fingerprint: str) -> bool:
        """Whether that tokenizer's ids mean the same here."""
        return fingerprint in (self.fingerprint, *self.description.get("extends", ()))

    def _choose_end(self, vocabulary: dict[str, int], default: str | None = None) -> None:
        usual = (token for token in _USUAL_END_TOKENS if token in vocabulary)
        token = self.description.get("end_token") or default or next(usual, None)
        if token is None or token not in vocabulary:
            raise InputError(
                f"The tokenizer has no {token or 'end-of-document token'}: name one with --end-token (data.end_token)."
            )
        self.size, self.end, self.end_token = max(vocabulary.values()) + 1, vocabulary[token], token
        self.vocabulary = vocabulary


def _with_spans(encoding: tokenizers.Encoding, spans: Spans) -> tuple[list[int], list[tuple[int, int]]]:
    starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T.copy()
    return encoding.ids, [(int(stops.searchsorted(a, "right")), int(starts.searchsorted(b))) for a, b in spans]


def _with_secret_names(inner: tokenizers.Tokenizer, names: dict[int, str]) -> tuple[Any, dict[int, str]]:
    """A copy in which no text gives these tokens, as added ones or from the vocabulary, and their new names."""
    secret = {index: f"<{secrets.randbelow(10**24)}>" for index in names}
    new, definition = {names[index]: name for index, name in secret.items()}, json.loads(inner.to_str())
    model = definition["model"]
    if isinstance(model["vocab"], list):
        model["vocab"] = [[new.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {new.get(piece, piece): index for piece, index in model["vocab"].items()}
    if model.get("unk_token"):
        model["unk_token"] = new.get(model["unk_token"], model["unk_token"])
    if "merges" in model:
        model["merges"] = [pair for pair in model["merges"] if new.keys().isdisjoint([*pair, "".join(pair)])]
    for token in definition["added_tokens"]:
        token["content"] = new.get(token["content"], token["content"])
    copy = tokenizers.Tokenizer.from_str(json.dumps(definition))
    added = {token["content"] for token in definition["added_tokens"]}
    copy.add_special_tokens([name for name in secret.values() if name not in added])
    return copy, secret


class _Library(Tokenizer):
    _renamed: tuple[dict[int, str], Any, dict[int, str]] | None = None

    def __init__(self, description: dict[str, Any]) -> None:
        self.description = description
        self._inner = inner = tokenizers.Tokenizer.from_str(json.dumps(description["definition"]))
        inner.no_truncation()
        inner.no_padding()
        self._choose_end(inner.get_vocab())
        self.special = {
            token.content: index for index, token in inner.get_added_tokens_decoder().items() if token.special
        }
        sample = inner.encode(self.end_token)
        self.start = tuple(sample.ids[: sample.sequence_ids.index(0)]) if 0 in sample.sequence_ids else ()
        inner.post_processor = None  # It would trim offsets.
        if getattr(inner.model, "dropout", None):  # The same text must give the same tokens.
            inner.model.dropout = None

    def encode(self, texts: Sequence[str]) -> list[Sequence[int]]:
        return [row.ids for row in self._inner.encode_batch_fast(list(texts), add_special_tokens=False)]

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        runs = itertools.groupby(map(int, ids), lambda index: index < self.size)
        return "".join(
            self._inner.decode(list(run), not special) if known else "".join(f"<{n}>" * special for n in run)
            for known, run in runs
        )

    def encode_spans(self, text: str, spans: Sequence[tuple[int, int]]) -> tuple[list[int], list[tuple[int, int]]]:
        return _with_spans(self._inner.encode(text, add_special_tokens=False), spans)

    @functools.cached_property
    def whole_tokens(self) -> Mapping[str, int]:
        return {token.content: index for index, token in self._inner.get_added_tokens_decoder().items()}

    def encode_chat(
        self, text: str, spans: Spans, quoted: Sequence[int], control: Mapping[str, int]
    ) -> tuple[list[int], list[tuple[int, int]]]:
        encoding, names = self._inner.encode(text, add_special_tokens=False), {n: x for x, n in control.items()}
        tokens = zip(encoding.ids, encoding.offsets, strict=True)
        found = [(n, text.find(names[n], *span)) for n, span in tokens if n in names]
        found = [(n, place) for n, place in found if place >= 0 or n != self._unknown]  # It stands for any text.
        real = [(n, place) for n, place in found if place >= 0 and not _within(quoted, place, place + len(names[n]))]
        if len(real) == len(found):
            return _with_spans(encoding, spans)
        # The real ones take secret names, in a copy of the tokenizer that knows control tokens by no others.
        if self._renamed is None or self._renamed[0] != names:
            self._renamed = names, *_with_secret_names(self._inner, names)
        _, inner, secret = self._renamed
        parts, ends, shifts = [], [0], [0]
        for index, place in real:
            parts += [text[ends[-1] : place], secret[index]]
            ends.append(place + len(names[index]))
            shifts.append(shifts[-1] + len(secret[index]) - len(names[index]))

        def moved(place: int) -> int:
            return place + shifts[bisect.bisect_right(ends, place) - 1]

        encoding = inner.encode("".join(parts) + text[ends[-1] :], add_special_tokens=False)
        return _with_spans(encoding, [(moved(a), moved(b)) for a, b in spans])

    @functools.cached_property
    def _unknown(self) -> int:
        model = self.description["definition"]["model"]
        index = self.vocabulary.get(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        return -1 if index is None else index

    def _tables(self) -> Any:
        merges = self.description["definition"]["model"].get("merges", [])
        return [sorted(self._inner.get_vocab().items()), [m if isinstance(m, str) else " ".join(m) for m in merges]]


class _SentencePiece(Tokenizer):
    def __init__(self, description: dict[str, Any]) -> None:
        self.description = description
        library, model = _extra("sentencepiece"), base64.b64decode(description["model"])
        # As in transformers, only the beginning of a text gets a space. A field added to a protobuf overrides it.
        unspaced = b"" if description.get("legacy") else _NO_DUMMY_PREFIX
        inner, self._later = (library.SentencePieceProcessor(model_proto=model + more) for more in (b"", unspaced))
        pieces = {inner.id_to_piece(index): index for index in range(inner.get_piece_size())}
        self._inner, self._added = inner, {x: n for x, n in description.get("added", {}).items() if x not in pieces}
        self._choose_end(pieces | self._added, inner.id_to_piece(inner.eos_id()) if inner.eos_id() >= 0 else None)
        self.special = {piece: index for piece, index in pieces.items() if inner.is_control(index)} | self._added
        self.start = (inner.bos_id(),) if description.get("adds_start") and inner.bos_id() >= 0 else ()

    def _run(self, text: str, *, first: bool) -> Sequence[int]:
        # A model that trims its input would lose the space after a token. Its own prefix then stands for that.
        trimmed = text.startswith(" ") and not self._later.encode(" ")
        return (self._inner if first or trimmed else self._later).encode(text)

    @functools.cached_property
    def whole_tokens(self) -> Mapping[str, int]:
        """With the model's own symbols in brackets, such as Gemma's `<start_of_turn>`."""
        inner, bracketed = self._inner, re.compile(r"<\S+>|\[\S+\]")
        symbols = {x: n for x, n in self.vocabulary.items() if x not in self._added and bracketed.fullmatch(x)}
        return {x: n for x, n in symbols.items() if n in inner.encode(x) and not inner.get_score(n)} | self.special

    def _as_text(self, text: str, forbidden: Collection[int], *, first: bool) -> Sequence[int]:
        """The model finds its own symbols in any text, so such a one is spelt again, letter by letter."""
        ids: list[int] = []
        for index in self._run(text, first=first):
            if index in forbidden:
                letters = self._unspaced.encode(list(self._inner.id_to_piece(index)))
                ids += itertools.chain.from_iterable(letters)
            else:
                ids.append(index)
        return ids

    @functools.cached_property
    def _unspaced(self) -> Any:
        model = base64.b64decode(self.description["model"])
        return _extra("sentencepiece").SentencePieceProcessor(model_proto=model + _NO_DUMMY_PREFIX)

    def _decode(self, ids: list[int]) -> str:
        return self._inner.decode(ids)


class _Tiktoken(Tokenizer):
    def __init__(self, description: dict[str, Any]) -> None:
        self.description, self.special = description, description["special"]
        lines = map(str.split, description["model"].splitlines())
        ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
        self._inner = _extra("tiktoken").Encoding(
            "file", pat_str=description["pattern"], mergeable_ranks=ranks, special_tokens=self.special
        )
        self._choose_end(self.special)
        self.size, self._known = description["size"], set(ranks.values())

    def encode(self, texts: Sequence[str]) -> list[Sequence[int]]:
        return [self._inner.encode(text, allowed_special="all") for text in texts]

    def _run(self, text: str, *, first: bool) -> Sequence[int]:
        return self._inner.encode_ordinary(text)

    def _decode(self, ids: list[int]) -> str:
        return self._inner.decode([index for index in ids if index in self._known])


class _Numbers(Tokenizer):
    """Text is ids with spaces between. The last id ends a document."""

    def __init__(self, description: dict[str, Any]) -> None:
        self.description, self.size, self.end = description, description["size"], description["size"] - 1
        self.special, self.end_token = {}, str(self.end)

    def encode(self, texts: Sequence[str]) -> list[Sequence[int]]:
        for word in (word for text in texts for word in text.split()):
            if not (word.isdecimal() and len(word) < 12 and int(word) < self.size):
                raise InputError(
                    f"The tokenizer numbers:{self.size} takes ids from 0 to {self.end}, not {word[:40]!r}."
                )
        return [list(map(int, text.split())) for text in texts]

    def _run(self, text: str, *, first: bool) -> Sequence[int]:
        return self.encode([text])[0]

    def _decode(self, ids: list[int]) -> str:
        return "".join(f" {index}" for index in ids)

    @functools.cached_property
    def fingerprint(self) -> str:
        return "numbers"

    def accepts(self, fingerprint: str) -> bool:
        return True


def _extra(name: str) -> Any:
    return import_extra(name, name, "This tokenizer")


def restore_tokenizer(description: dict[str, Any]) -> Tokenizer:
    kinds = {
        "bytes": Tokenizer,
        "tokenizers": _Library,
        "sentencepiece": _SentencePiece,
        "tiktoken": _Tiktoken,
        "numbers": _Numbers,
    }
    return kinds[description["kind"]](description)
