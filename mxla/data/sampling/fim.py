"""Fill-in-the-middle: moves a random middle of a row's documents to their end, as Megatron's `GPTFIMDataset` does.

A document, or the part of one that a row holds, is cut at two random characters. It becomes
`<prefix> P <suffix> S <middle> M` (PSM) or `<prefix> <suffix> S <middle> P M` (SPM). The row keeps its length, so the
added tokens push a few off its end. The random choices depend only on the seed and the sample's index.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from mxla.config import Config
from mxla.data.sampling.rows import Sample, window
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError


class FillInTheMiddle:
    """A transform of rows of plain text. Making it refuses a tokenizer that lacks one of the tokens."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        assert config.data.fim is not None
        self._config = config
        self._fim = config.data.fim
        self._tokenizer = tokenizer
        self._prefix, self._middle, self._suffix = (
            self._id_of(f"{part}_token") for part in ("prefix", "middle", "suffix")
        )
        self._split = None if self._fim.split_token is None else self._id_of("split_token")

    def _id_of(self, setting: str) -> int:
        token = getattr(self._fim, setting)
        if token in self._tokenizer.vocabulary:
            return self._tokenizer.vocabulary[token]
        (ids,) = self._tokenizer.encode([token])
        if len(ids) != 1:
            raise InputError(
                f"data.fim.{setting}={token} is not one token of the tokenizer: name one that is, or add it with "
                "data.added_tokens (--tokenizer-special-tokens)."
            )
        return ids[0]

    def __call__(self, row: Sample, index: int) -> Sample:
        return self.rearranged(row, np.random.RandomState([self._config.train.seed, *divmod(index, 2**32)]))

    def rearranged(self, row: Sample, generator: np.random.RandomState) -> Sample:
        """Returns the row with each of its documents rearranged at the set rate. Start and end tokens stay put."""
        tokenizer = self._tokenizer
        old = [*row.tokens.tolist(), *row.labels[len(row.tokens) - 1 :].tolist()]
        stops = (np.flatnonzero(row.ends) + 1).tolist()
        ids: list[int] = []
        ends: list[bool] = []
        for start, stop in itertools.pairwise([0, *stops, len(old)]):
            document = old[start:stop]
            first = len(tokenizer.start) if tuple(document[: len(tokenizer.start)]) == tokenizer.start else 0
            last = len(document) - (document[-1:] == [tokenizer.end])
            if first < last:
                document[first:last] = self._document(document[first:last], generator)
            ids += document
            ends += [place == len(document) - 1 for place in range(len(document))]
        length = min(self._config.train.seq_len, len(ids) - 1)  # One more id is the last token's label.
        return window(np.array(ids[: length + 1]), np.array(ends), length, self._config.data.mask_end_loss)

    def _document(self, ids: list[int], generator: np.random.RandomState) -> list[int]:
        if not generator.binomial(1, self._fim.rate):
            return ids
        if self._split not in ids:
            return self._moved(ids, generator)
        result: list[int] = []
        for is_split, run in itertools.groupby(ids, lambda token: token == self._split):
            fragment = list(run)
            is_kept = is_split or not generator.binomial(1, self._fim.fragment_rate)
            result += fragment if is_kept else self._moved(fragment, generator)
        return result

    def _moved(self, ids: list[int], generator: np.random.RandomState) -> list[int]:
        text = self._tokenizer.decode(ids, special=True)
        if self._fim.skip_prefix and text.startswith(self._fim.skip_prefix):
            return ids
        prefix, middle, suffix = self._cut_at_characters(ids, text, generator) or _cut(ids, generator)
        if generator.binomial(1, self._fim.spm_rate):
            return [self._prefix, self._suffix, *suffix, self._middle, *prefix, *middle]
        return [self._prefix, *prefix, self._suffix, *suffix, self._middle, *middle]

    def _cut_at_characters(
        self, ids: list[int], text: str, generator: np.random.RandomState
    ) -> list[Sequence[int]] | None:
        """Cuts the text in three and encodes each piece, or returns None if the pieces would not spell the same.

        They do not if a row begins or ends within a character, if a cut falls within a special token, or if the
        tokenizer puts a space before each text.
        """
        if "\ufffd" in text or not all(token < self._tokenizer.size for token in ids):
            return None
        pieces = self._tokenizer.encode(_cut(text, generator))
        joined = list(itertools.chain.from_iterable(pieces))
        specials = [[token for token in each if not self._tokenizer.is_plain(token)] for each in (ids, joined)]
        return pieces if specials[0] == specials[1] and self._tokenizer.decode(joined, special=True) == text else None


def _cut[T: (str, list[int])](whole: T, generator: np.random.RandomState) -> list[T]:
    """Cuts at two random places. Any of the three pieces may be empty."""
    first, second = sorted(generator.randint(0, len(whole) + 1, size=2))
    return [whole[:first], whole[first:second], whole[second:]]
