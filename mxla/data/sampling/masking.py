"""Makes a sample of BERT or T5 out of sentences, with the draws of Megatron Core's masked WordPiece datasets."""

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
    """Tokens of text in a sample. The rest is kept for special ones."""
    encoder = config.model.encoder
    name, length, kept = (
        ("model.encoder.seq_len", encoder.seq_len, 2) if encoder else ("train.seq_len", config.train.seq_len, 3)
    )
    if (length - kept) * (share := config.data.masking.probability) < 1:
        raise InputError(
            f"{name}={length} leaves no room for text: beside {kept} special tokens, "
            f"data.masking.probability={share} would mask none. Raise either."
        )
    return length - kept


def translation(source: Sequence[int], target: Sequence[int], config: Config) -> Sample:
    """A row of T5."""
    encoder = config.model.encoder
    assert encoder is not None
    tokens, everywhere = np.array([encoder.start_token, *target[:-1]]), np.ones(len(target), bool)
    others = {
        "encoder_tokens": np.pad(np.array(source, np.int32), (0, encoder.seq_len - len(source))),
        "encoder_padding": np.arange(encoder.seq_len) >= len(source),
    }
    return Sample(tokens, np.array(target), everywhere, ~everywhere, others)


class Masker:
    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self._config, self._masking, self._size, self.room = config, config.data.masking, tokenizer.size, room(config)
        self._cls, self._sep, self._mask = (id_of(tokenizer, f"{name}_token") for name in ("cls", "sep", "mask"))
        self._sentinels, self._end = sentinels(tokenizer), target_end(tokenizer)
        self._not_text = [n for n in (self._cls, self._sep, tokenizer.end, *tokenizer.start) if n is not None]
        pieces = tokenizer.vocabulary.items() if self._masking.whole_words else ()
        self._continuing = frozenset(index for piece, index in pieces if piece.startswith("##"))
        self._longest = self._masking.longest_span or (3 if config.model.bert else 10)
        shares = 1 / np.arange(1, self._longest + 1)
        self._below = (shares.cumsum() / shares.sum()).tolist()[:-1]
        self.pairs = bool(config.model.bert and config.model.bert.sentence_order)

    def of_passage(self, row: Sample, index: int) -> Sample:
        """For the native order: the draws follow the sample's number, so each epoch has other masks."""
        draws = RandomState([self._config.train.seed, *divmod(index, 2**32)])
        parts = np.split(row.tokens, np.flatnonzero(row.ends) + 1)
        sentences = [text for part in parts if (text := part[~np.isin(part, self._not_text)].tolist())] or [[]]
        if self.pairs and len(sentences) == 1 and (half := len(sentences[0]) // 2):
            sentences = [sentences[0][:half], sentences[0][half:]]
        short = draws.random() < self._masking.short_probability
        return self(sentences, draws.randint(2, self.room + 1) if short else self.room, draws)

    def __call__(self, sentences: Sequence[list[int]], target: int, draws: RandomState) -> Sample:
        """`target` is the most tokens of them to take."""
        return (self._for_bert if self._config.model.bert else self._for_t5)(sentences, target, draws)

    def _for_bert(self, sentences: Sequence[list[int]], target: int, draws: RandomState) -> Sample:
        paired, cut = self.pairs and len(sentences) > 1, len(sentences)
        if paired:
            cut = draws.randint(1, cut) if cut > 2 else 1
        first, second = (list(itertools.chain(*part)) for part in (sentences[:cut], sentences[cut:]))
        if swapped := paired and draws.random() < 0.5:
            first, second = second, first
        while len(first) + len(second) > target:
            (first if len(first) > len(second) else second).pop(0 if draws.random() < 0.5 else -1)
        text = [self._cls, *first, self._sep, *second, *[self._sep] * bool(second)]
        tokens, live = np.array(text), np.zeros(len(text), bool)
        for place in itertools.chain.from_iterable(self._spans(text, target, draws)):
            live[place] = True
            if draws.random() < 0.8:
                tokens[place] = self._mask
            elif draws.random() >= 0.5:
                tokens[place] = draws.randint(self._size)
        places = np.arange(self._config.train.seq_len)
        others = {"token_types": ((places >= len(first) + 2) & (places < len(text))).astype(np.int32)}
        others |= {"swapped": np.array(swapped), "order_mask": np.array(paired)} if self.pairs else {}
        return Sample(tokens, np.array(text), live, np.zeros_like(live), others)

    def _for_t5(self, sentences: Sequence[list[int]], target: int, draws: RandomState) -> Sample:
        """Where Megatron would fail for lack of sentinels or of room in the decoder, the last spans stay unmasked."""
        text, source, answer, done = list(itertools.chain(*sentences))[:target], list[int](), list[int](), 0
        for sentinel, span in zip(self._sentinels, sorted(self._spans(text, target, draws)), strict=False):
            if len(answer) + len(span) + 2 > self._config.train.seq_len:
                break
            source, done = [*source, *text[done : span[0]], sentinel], span[-1] + 1
            answer += [sentinel, *(text[place] for place in span)]
        ending = [self._end] * (self._config.data.order == "native")
        return translation([*source, *text[done:], *ending], [*answer, self._end], self._config)

    def _spans(self, text: Sequence[int | None], target: int, draws: RandomState) -> Iterator[list[int]]:
        """The places of each span to mask. The caller may draw between two of them."""
        words: list[list[int]] = []
        for place, token in enumerate(text):
            if token in self._continuing and words:
                words[-1].append(place)
            elif token not in (self._cls, self._sep):
                words.append([place])
        share, masked = self._masking.probability, set[int]()
        budget = min(share * target, max(1, round(share * len(text))))
        for first in draws.permutation(len(words)).tolist():
            if len(masked) >= budget:
                return
            count = 1 + bisect.bisect(self._below, draws.random()) if self._config.model.bert else draws.geometric(0.2)
            span: list[int] = []
            for word in words[first : first + min(count, self._longest)]:
                if len(masked) + len(span) + len(word) > budget:
                    break
                span += word
            if span and masked.isdisjoint(span):
                masked.update(span)
                yield span
