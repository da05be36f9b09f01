"""Builds a tokenizer from its description, the JSON object that a checkpoint stores in place of a tokenizer's files.

The two smallest kinds, tiktoken and plain numbers, are defined here. Their methods keep the contracts of the base
class, `Tokenizer`. A *run* is the text between two special tokens.
"""

import base64
import functools
from collections.abc import Sequence

from mxla.data.tokenizers.huggingface import HuggingFaceTokenizer
from mxla.data.tokenizers.sentencepiece import SentencePieceTokenizer
from mxla.data.tokenizers.tokenizer import Tokenizer, TokenizerDescription
from mxla.errors import InputError, import_extra


class _Tiktoken(Tokenizer):
    """A tiktoken file of byte-pair ranks, with the pattern that splits text and the special tokens."""

    def __init__(self, description: TokenizerDescription) -> None:
        self.description = description
        self.special = description["special"]
        lines = map(str.split, description["model"].splitlines())
        ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
        self._inner = import_extra("tiktoken", "tiktoken", "This tokenizer").Encoding(
            "file", pat_str=description["pattern"], mergeable_ranks=ranks, special_tokens=self.special
        )
        self._choose_end(self.special)
        self.size = description["size"]
        self._known = set(ranks.values())

    def encode(self, texts: Sequence[str]) -> list[Sequence[int]]:
        """Returns each text's ids, adding no start or end token. A special token that it spells out becomes its id."""
        return [self._inner.encode(text, allowed_special="all") for text in texts]

    def _encode_run(self, text: str, *, first: bool) -> Sequence[int]:
        return self._inner.encode_ordinary(text)

    def _decode(self, ids: list[int]) -> str:
        return self._inner.decode([index for index in ids if index in self._known])

    def _partial_bytes(self, index: int) -> bytes:
        return self._inner.decode_single_token_bytes(index)


class _Numbers(Tokenizer):
    """The `numbers:N` tokenizer, like Megatron's NullTokenizer: text is ids with spaces, and the last id is EOS."""

    def __init__(self, description: TokenizerDescription) -> None:
        self.description = description
        self.size = description["size"]
        self.end = self.size - 1
        self.end_token = str(self.end)
        self.special = {}

    def encode(self, texts: Sequence[str]) -> list[Sequence[int]]:
        """Returns the ids that each text lists, or raises `InputError` for a word that is no id of the vocabulary."""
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


def restore_tokenizer(description: TokenizerDescription) -> Tokenizer:
    """Builds a tokenizer from its description, with the class that the description's `kind` names."""
    classes = {
        "bytes": Tokenizer,
        "tokenizers": HuggingFaceTokenizer,
        "sentencepiece": SentencePieceTokenizer,
        "tiktoken": _Tiktoken,
        "numbers": _Numbers,
    }
    return classes[description["kind"]](description)
