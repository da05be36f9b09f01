"""The tokenizer of a tokenizer.json, through the Hugging Face `tokenizers` library.

The methods keep the contracts of their base class, `Tokenizer`. A *place* is the index of a character in a text.
*Control* tokens are those with which a chat template marks turns, such as `<|im_start|>`. One is *real* if the template
printed it, and *quoted* if a message only spells it out, in which case it must stay ordinary text.
"""

import bisect
import functools
import itertools
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from mxla.data.tokenizers import definitions
from mxla.data.tokenizers.definitions import Definition
from mxla.data.tokenizers.tokenizer import TextSpan, Tokenizer, TokenizerDescription, any_of, any_within

_CONTEXT = 128  # Characters before a place that can change how the text after it is spelled. No token is longer.


class _Encoder:
    """A compiled definition that also finds where spans of characters lie among the tokens.

    The library gives no offsets from its release 1.0 on. A token's *length* is that of its spelling in the vocabulary,
    and the lengths of a text's tokens add up to the same sum however the text is split. So the sum for the text up to
    a place says where that place lies among the tokens of the whole text, whatever the normalizer does.
    """

    def __init__(self, definition: Definition) -> None:
        self.inner = definitions.compiled(definition)
        model = definition["model"]
        self._prefix = model.get("continuing_subword_prefix") or ""
        self._suffix = model.get("end_of_word_suffix") or ""

    @functools.cached_property
    def _lengths(self) -> dict[int, int]:
        return {
            index: len(token.removeprefix(self._prefix).removesuffix(self._suffix))
            for token, index in self.inner.get_vocab().items()
        }

    def encode(self, text: str) -> list[int]:
        return self.inner.encode(text, add_special_tokens=False).ids

    def token_spans(self, text: str, ids: Sequence[int], spans: Sequence[TextSpan]) -> list[TextSpan]:
        """Returns for each span of characters the span of the tokens that touch it. `ids` are those of `text`."""
        edges = [0, *itertools.accumulate(map(self._lengths.__getitem__, ids))]
        lengths = {0: 0}  # The length of the text before each place.
        inside = sorted({place for span in spans for place in span if 0 < place < len(text)})
        for previous, place in itertools.pairwise([0, *inside]):
            left = max(previous - _CONTEXT, 0)
            before = self._length(text[left:previous]) if left else lengths[previous]
            lengths[place] = lengths[previous] + self._length(text[left:place]) - before
        lengths[len(text)] = edges[-1]
        return [
            (bisect.bisect_right(edges, lengths[start]) - 1, bisect.bisect_left(edges, lengths[stop], hi=len(ids)))
            for start, stop in spans
        ]

    def _length(self, text: str) -> int:
        return sum(map(self._lengths.__getitem__, self.encode(text)))


def _with_secret_names(definition: Definition, names: dict[int, str]) -> tuple[_Encoder, dict[int, str]]:
    """Copies a tokenizer, giving these tokens random names so that no user's text can produce them.

    Returns the copy, and the new name of each id.
    """
    secret = {index: f"<{secrets.randbelow(10**24)}>" for index in names}
    renamed = {names[index]: name for index, name in secret.items()}
    model = dict(definition["model"])
    if isinstance(model["vocab"], list):  # A Unigram model.
        model["vocab"] = [[renamed.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {renamed.get(piece, piece): index for piece, index in model["vocab"].items()}
    if model.get("unk_token"):
        model["unk_token"] = renamed.get(model["unk_token"], model["unk_token"])
    if "merges" in model:
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [pair for pair in pairs if renamed.keys().isdisjoint([*pair, "".join(pair)])]
    added = [
        token | {"content": renamed.get(token["content"], token["content"])}
        for token in definition.get("added_tokens", [])
    ]
    known = {token["content"] for token in added}
    copy = definition | {"model": model, "added_tokens": added, "post_processor": None}
    return _Encoder(definitions.with_special(copy, [name for name in secret.values() if name not in known])), secret


class HuggingFaceTokenizer(Tokenizer):
    """A tokenizer of the Hugging Face `tokenizers` library, as in a tokenizer.json."""

    # The control tokens by id, and what `_with_secret_names` last made of them.
    _renamed: tuple[dict[int, str], _Encoder, dict[int, str]] | None = None

    def __init__(self, description: TokenizerDescription) -> None:
        self.description = description
        self._definition = definition = description["definition"] | {"truncation": None, "padding": None}
        if definition["model"].get("dropout"):  # The same text must give the same tokens.
            definition["model"] = definition["model"] | {"dropout": None}
        self._encoder = _Encoder(definition)
        self._inner = inner = self._encoder.inner
        self._choose_end(inner.get_vocab())
        self._added_tokens = definitions.added_tokens(inner)
        self.special = {token.content: index for index, token in self._added_tokens.items() if token.special}
        # The start tokens are whatever the post-processor puts before a text.
        sample = f"{self.end_token} a"
        bare = self._encoder.encode(sample)
        whole = inner.encode(sample).ids
        self.start = tuple(whole[: next(n for n in range(len(whole) + 1) if whole[n : n + len(bare)] == bare)])

    def encode(self, texts: Sequence[str]) -> list[Sequence[int]]:
        """Returns each text's ids, adding no start or end token. A special token that it spells out becomes its id."""
        return definitions.encode_batch(self._inner, texts)

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        """Returns the text of these ids. Special tokens, and unknown ids as `<ID>`, appear only with `special`."""
        ids = list(map(int, ids))
        if max(ids, default=self.size) < self.size:  # The usual case, which the engine meets for each new token.
            return self._inner.decode(ids, skip_special_tokens=not special)
        parts = []
        for known, run in itertools.groupby(ids, lambda index: index < self.size):
            if known:
                parts.append(self._inner.decode(list(run), skip_special_tokens=not special))
            elif special:
                parts += [f"<{index}>" for index in run]
        return "".join(parts)

    def _partial_bytes(self, index: int) -> bytes:
        return definitions.piece_bytes(self._inner.id_to_token(index))

    def encode_spans(self, text: str, spans: Sequence[TextSpan]) -> tuple[list[int], list[TextSpan]]:
        """Encodes a text as `encode` does, and turns each span of characters into that of the tokens that touch it."""
        ids = self._encoder.encode(text)
        return ids, self._encoder.token_spans(text, ids, spans)

    @functools.cached_property
    def whole_tokens(self) -> Mapping[str, int]:
        return {token.content: index for index, token in self._added_tokens.items()}

    def encode_chat(
        self, text: str, spans: Sequence[TextSpan], quoted: Sequence[int], control: Mapping[str, int]
    ) -> tuple[list[int], list[TextSpan]]:
        """Returns a rendered chat's ids, and its `spans` in tokens. `control` tokens at `quoted` places stay text.

        The library matches control tokens anywhere in a text. If it may have matched a quoted one, the text is encoded
        by a copy of the tokenizer in which only the real ones can match.
        """
        names = {index: name for name, index in control.items()}
        whole = any_of({*control, *self.whole_tokens})
        spelled = [match for match in re.finditer(whole, text) if match[0] in control]
        real = [(control[match[0]], match.start()) for match in spelled if not any_within(quoted, *match.span())]
        ids = self._encoder.encode(text)
        # A normalizer or a merge can make a control token of other text too. The unknown token stands for any text.
        encoded = [index for index in ids if index in names and index != self._unknown]
        if len(real) == len(spelled) and encoded == [index for index, _ in real if index != self._unknown]:
            return ids, self._encoder.token_spans(text, ids, spans)
        # The real ones take secret names, in a copy of the tokenizer that knows control tokens by no others.
        if self._renamed is None or self._renamed[0] != names:
            self._renamed = names, *_with_secret_names(self._definition, names)
        _, encoder, secret = self._renamed
        parts = []
        ends = [0]  # Where each real control token ends in the text.
        shifts = [0]  # How much longer the new text is by then.
        for index, place in real:
            parts += [text[ends[-1] : place], secret[index]]
            ends.append(place + len(names[index]))
            shifts.append(shifts[-1] + len(secret[index]) - len(names[index]))

        def moved(place: int) -> int:
            return place + shifts[bisect.bisect_right(ends, place) - 1]

        renamed_text = "".join(parts) + text[ends[-1] :]
        ids = encoder.encode(renamed_text)
        return ids, encoder.token_spans(renamed_text, ids, [(moved(start), moved(stop)) for start, stop in spans])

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
