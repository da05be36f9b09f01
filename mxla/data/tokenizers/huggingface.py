"""The tokenizer of a tokenizer.json, through the Hugging Face `tokenizers` library.

The methods keep the contracts of their base class, `Tokenizer`. A *place* is the index of a character in a text.
*Control* tokens are those with which a chat template marks turns, such as `<|im_start|>`. One is *real* if the template
printed it, and *quoted* if a message only spells it out, in which case it must stay ordinary text.
"""

import bisect
import functools
import itertools
import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers

from mxla.data.tokenizers.tokenizer import TextSpan, Tokenizer, TokenizerDescription, any_within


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


class HuggingFaceTokenizer(Tokenizer):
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
        """Returns each text's ids, adding no start or end token. A special token that it spells out becomes its id."""
        return [row.ids for row in self._inner.encode_batch_fast(list(texts), add_special_tokens=False)]

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        """Returns the text of these ids. Special tokens, and unknown ids as `<ID>`, appear only with `special`."""
        parts = []
        for known, run in itertools.groupby(map(int, ids), lambda index: index < self.size):
            if known:
                parts.append(self._inner.decode(list(run), skip_special_tokens=not special))
            elif special:
                parts += [f"<{index}>" for index in run]
        return "".join(parts)

    def encode_spans(self, text: str, spans: Sequence[TextSpan]) -> tuple[list[int], list[TextSpan]]:
        """Encodes a text as `encode` does, and turns each span of characters into that of the tokens that touch it."""
        return _with_spans(self._inner.encode(text, add_special_tokens=False), spans)

    @functools.cached_property
    def whole_tokens(self) -> Mapping[str, int]:
        return {token.content: index for index, token in self._inner.get_added_tokens_decoder().items()}

    def encode_chat(
        self, text: str, spans: Sequence[TextSpan], quoted: Sequence[int], control: Mapping[str, int]
    ) -> tuple[list[int], list[TextSpan]]:
        """Returns a rendered chat's ids, and its `spans` in tokens. `control` tokens at `quoted` places stay text.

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
            if place >= 0 and not any_within(quoted, place, place + len(names[index]))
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
