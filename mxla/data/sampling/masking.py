"""Makes a sample of BERT or T5 out of sentences, with the random draws of Megatron Core's masked WordPiece datasets."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.random import RandomState

from mxla.config import Config
from mxla.data.sampling.rows import Sample
from mxla.data.tokenizers.special_tokens import id_of, sentinels, target_end
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError


def room(config: Config) -> int:
    """Returns how many tokens of text fit in a sample, beside the special tokens."""
    encoder = config.model.encoder
    if encoder:
        name, length, reserved = "model.encoder.seq_len", encoder.seq_len, 2
    else:
        name, length, reserved = "train.seq_len", config.train.seq_len, 3
    share = config.data.masking.probability
    if (length - reserved) * share < 1:
        raise InputError(
            f"{name}={length} leaves no room for text: beside {reserved} special tokens, "
            f"data.masking.probability={share} would mask none. Raise either."
        )
    return length - reserved


def translation(source: Sequence[int], target: Sequence[int], config: Config) -> Sample:
    """Builds a T5 sample in which the encoder reads `source` and the decoder predicts `target`."""
    encoder = config.model.encoder
    assert encoder is not None
    tokens = np.array([encoder.start_token, *target[:-1]])
    everywhere = np.ones(len(target), bool)
    others = {
        "encoder_tokens": np.pad(np.array(source, np.int32), (0, encoder.seq_len - len(source))),
        "encoder_padding": np.arange(encoder.seq_len) >= len(source),
    }
    return Sample(tokens, np.array(target), everywhere, ~everywhere, others)


class Masker:
    """Masks sentences into a sample: masked language modelling for BERT, span corruption for T5.

    The order of the random draws is Megatron's, and must not change.
    """

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self._config = config
        self._masking = config.data.masking
        self._vocab_size = tokenizer.size
        self.room = room(config)
        self._cls, self._sep, self._mask = (id_of(tokenizer, f"{name}_token") for name in ("cls", "sep", "mask"))
        self._sentinels = sentinels(tokenizer)
        self._end = target_end(tokenizer)
        self._not_text = [
            token for token in (self._cls, self._sep, tokenizer.end, *tokenizer.start) if token is not None
        ]
        pieces = tokenizer.vocabulary.items() if self._masking.whole_words else ()
        self._word_continuations = frozenset(index for piece, index in pieces if piece.startswith("##"))
        self._longest_span = self._masking.longest_span or (3 if config.model.bert else 10)
        shares = 1 / np.arange(1, self._longest_span + 1)
        self._span_length_cdf = (shares.cumsum() / shares.sum()).tolist()[:-1]
        self.pairs = bool(config.model.bert and config.model.bert.sentence_order)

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

    def __call__(self, sentences: Sequence[list[int]], target: int, rng: RandomState) -> Sample:
        """Makes a masked sample out of at most `target` tokens of these sentences."""
        if self._config.model.bert:
            return self._for_bert(sentences, target, rng)
        return self._for_t5(sentences, target, rng)

    def _for_bert(self, sentences: Sequence[list[int]], target: int, rng: RandomState) -> Sample:
        """Builds `[CLS] A [SEP] B [SEP]`. Of the chosen tokens 80% become `[MASK]`, 10% random, and 10% stay."""
        paired = self.pairs and len(sentences) > 1
        cut = len(sentences)
        if paired:
            cut = rng.randint(1, cut) if cut > 2 else 1
        first, second = (list(itertools.chain(*part)) for part in (sentences[:cut], sentences[cut:]))
        swapped = paired and rng.random() < 0.5
        if swapped:
            first, second = second, first
        while len(first) + len(second) > target:
            longer = first if len(first) > len(second) else second
            longer.pop(0 if rng.random() < 0.5 else -1)
        text = [self._cls, *first, self._sep]
        if second:
            text += [*second, self._sep]
        tokens = np.array(text)
        loss_mask = np.zeros(len(text), bool)
        for position in itertools.chain.from_iterable(self._spans(text, target, rng)):
            loss_mask[position] = True
            if rng.random() < 0.8:
                tokens[position] = self._mask
            elif rng.random() >= 0.5:
                tokens[position] = rng.randint(self._vocab_size)
        positions = np.arange(self._config.train.seq_len)
        others = {"token_types": ((positions >= len(first) + 2) & (positions < len(text))).astype(np.int32)}
        if self.pairs:
            others |= {"swapped": np.array(swapped), "order_mask": np.array(paired)}
        return Sample(tokens, np.array(text), loss_mask, np.zeros_like(loss_mask), others)

    def _for_t5(self, sentences: Sequence[list[int]], target: int, rng: RandomState) -> Sample:
        """Replaces spans with sentinels, and makes the decoder predict each sentinel and its span.

        Where Megatron would fail for lack of sentinels or of room in the decoder, the last spans stay unmasked.
        """
        text = list(itertools.chain(*sentences))[:target]
        source: list[int] = []
        answer: list[int] = []
        done = 0  # Tokens of the text that `source` covers.
        for sentinel, span in zip(self._sentinels, sorted(self._spans(text, target, rng)), strict=False):
            if len(answer) + len(span) + 2 > self._config.train.seq_len:
                break
            source += [*text[done : span[0]], sentinel]
            done = span[-1] + 1
            answer += [sentinel, *(text[position] for position in span)]
        ending = [self._end] if self._config.data.order == "native" else []
        return translation([*source, *text[done:], *ending], [*answer, self._end], self._config)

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
            if self._config.model.bert:
                count = 1 + bisect.bisect(self._span_length_cdf, rng.random())
            else:
                count = rng.geometric(0.2)
            span: list[int] = []
            for word in words[first : first + min(count, self._longest_span)]:
                if len(masked) + len(span) + len(word) > budget:
                    break
                span += word
            if span and masked.isdisjoint(span):
                masked.update(span)
                yield span
