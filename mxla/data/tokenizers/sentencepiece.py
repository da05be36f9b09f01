"""The tokenizer of a SentencePiece .model file, which gives the same ids as transformers does.

The methods keep the contracts of their base class, `Tokenizer`. A *run* is the text between two special tokens, and
`first` says that it begins the text.
"""

import base64
import functools
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mxla.data.tokenizers.definitions import piece_bytes
from mxla.data.tokenizers.tokenizer import Tokenizer, TokenizerDescription
from mxla.errors import import_extra

_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"  # In a SentencePiece model: normalizer_spec.add_dummy_prefix = 0


class SentencePieceTokenizer(Tokenizer):
    """A SentencePiece model, with any added tokens after its pieces."""

    def __init__(self, description: TokenizerDescription) -> None:
        self.description = description
        self._library = library = import_extra("sentencepiece", "sentencepiece", "This tokenizer")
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
        return self._library.SentencePieceProcessor(model_proto=model + _NO_DUMMY_PREFIX)

    def _decode(self, ids: list[int]) -> str:
        return self._inner.decode(ids)

    def _partial_bytes(self, index: int) -> bytes:
        return piece_bytes(self._inner.id_to_piece(index))
