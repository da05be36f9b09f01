"""Chooses the spans to mask in a run of sentences, with the random draws of Megatron's masked WordPiece datasets."""

import abc
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.random import RandomState

from mxla.config import Config
from mxla.data.sampling.rows import Sample
from mxla.data.tokenizers.special_tokens import id_of
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError


def room_for_text(config: Config, setting: str, length: int, *, reserved: int) -> int:
    """Returns how many tokens of text fit in the `length` that `setting` gives, beside `reserved` special tokens."""
    share = config.data.masking.probability
    if (length - reserved) * share < 1:
        raise InputError(
            f"{setting}={length} leaves no room for text: beside {reserved} special tokens, "
            f"data.masking.probability={share} would mask none. Raise either."
        )
    return length - reserved


class Masker(abc.ABC):
    """Masks sentences into a sample of at most `room` tokens of text. A subclass lays the sample out.

    `longest_span` is the default of `data.masking.longest_span`, in words. The order of the random draws is
    Megatron's, and must not change.
    """

    pairs = False  # Whether a sample is made of two segments, and so needs two sentences.

    def __init__(self, config: Config, tokenizer: Tokenizer, room: int, *, longest_span: int) -> None:
        self.room = room
        self._config = config
        self._masking = config.data.masking
        self._cls = id_of(tokenizer, "cls_token")
        self._sep = id_of(tokenizer, "sep_token")
        self._not_text = [
            token for token in (self._cls, self._sep, tokenizer.end, *tokenizer.start) if token is not None
        ]
        pieces = tokenizer.vocabulary.items() if self._masking.whole_words else ()
        self._word_continuations = frozenset(index for piece, index in pieces if piece.startswith("##"))
        self._longest_span = self._masking.longest_span or longest_span

    @abc.abstractmethod
    def __call__(self, sentences: Sequence[list[int]], target: int, rng: RandomState) -> Sample:
        """Makes a masked sample out of at most `target` tokens of these sentences."""

    @abc.abstractmethod
    def _draw_span_length(self, rng: RandomState) -> int:
        """Draws the number of words in a span."""

    def of_passage(self, row: Sample, index: int) -> Sample:
        """Masks a row of the native order. The seed is the sample's index, so each epoch has other masks."""
        rng = RandomState([self._config.train.seed, *divmod(index, 2**32)])
        parts = np.split(row.tokens, np.flatnonzero(row.ends) + 1)
        texts = (part[~np.isin(part, self._not_text)].tolist() for part in parts)
        sentences = [text for text in texts if text] or [[]]
        half = len(sentences[0]) // 2
        if self.pairs and len(sentences) == 1 and half:
            sentences = [sentences[0][:half], sentences[0][half:]]
        short = rng.random() < self._masking.short_probability
        return self(sentences, rng.randint(2, self.room + 1) if short else self.room, rng)

    def _spans(self, text: Sequence[int | None], target: int, rng: RandomState) -> Iterator[list[int]]:
        """Yields the positions of each span to mask, lazily: BERT draws from `rng` between two spans."""
        words: list[list[int]] = []
        for position, token in enumerate(text):
            if token in self._word_continuations and words:
                words[-1].append(position)
            elif token not in (self._cls, self._sep):
                words.append([position])
        share = self._masking.probability
        masked: set[int] = set()
        budget = min(share * target, max(1, round(share * len(text))))
        for first in rng.permutation(len(words)).tolist():
            if len(masked) >= budget:
                return
            count = self._draw_span_length(rng)
            span: list[int] = []
            for word in words[first : first + min(count, self._longest_span)]:
                if len(masked) + len(span) + len(word) > budget:
                    break
                span += word
            if span and masked.isdisjoint(span):
                masked.update(span)
                yield span
