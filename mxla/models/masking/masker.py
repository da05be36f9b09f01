"""Chooses the spans to mask in a run of sentences, with the random draws of Megatron's masked WordPiece datasets.

`Masker` is the base class of BERT's and T5's maskers, like Megatron's `MaskedWordPieceDataset`. Here `room` is the most
tokens of text that a sample can hold, and `target` is the length that one sample aims for, never a label.
"""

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
    """Returns how many tokens of text fit in the `length` that `setting` gives, beside `reserved` special tokens.

    It raises `InputError` if they are so few that `data.masking.probability` would mask none.
    """
    probability = config.data.masking.probability
    if (length - reserved) * probability < 1:
        raise InputError(
            f"{setting}={length} leaves no room for text: beside {reserved} special tokens, "
            f"data.masking.probability={probability} would mask none. Raise either."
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
        # In WordPiece, a token that continues a word begins with ##. Without `whole_words`, each token is a word.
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
        """Turns an unmasked passage into a masked sample, under `data.order=native` (mxla's own shuffle).

        `row.ends` marks the last token of each sentence. `index` numbers the sample and seeds its masks, so each epoch
        has other masks.
        """
        rng = RandomState([self._config.train.seed, *divmod(index, 2**32)])  # A seed is made of 32-bit words.
        parts = np.split(row.tokens, np.flatnonzero(row.ends) + 1)
        texts = (part[~np.isin(part, self._not_text)].tolist() for part in parts)
        sentences = [text for text in texts if text] or [[]]
        half = len(sentences[0]) // 2
        if self.pairs and len(sentences) == 1 and half:  # A single sentence is cut into the two segments.
            sentences = [sentences[0][:half], sentences[0][half:]]
        short = rng.random() < self._masking.short_probability
        return self(sentences, rng.randint(2, self.room + 1) if short else self.room, rng)

    def _spans(self, text: Sequence[int | None], target_length: int, rng: RandomState) -> Iterator[list[int]]:
        """Yields the positions of each span to mask, lazily: BERT draws from `rng` between two spans.

        `text` is the sample's tokens, and `target_length` its `target`.
        """
        words: list[list[int]] = []
        for position, token in enumerate(text):
            if token in self._word_continuations and words:
                words[-1].append(position)
            elif token not in (self._cls, self._sep):
                words.append([position])
        probability = self._masking.probability
        masked: set[int] = set()
        # The most tokens to mask.
        budget = min(probability * target_length, max(1, round(probability * len(text))))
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
