"""BERT's training samples: one or two segments of text in which some tokens are masked.

This is Megatron's `BERTMaskedWordPieceDataset`, with its random draws in the same order. The base classes, which T5
shares, read the sentences and choose the spans of words to mask. `target` is the length that a sample aims for, never
a label. The names of a sample's `extra_inputs` must match those in `family.py`, which declares them.
"""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.random import RandomState

from mxla.config import Config
from mxla.data.sampling.builder import OpenedSource
from mxla.data.sampling.rows import Batch, Sample
from mxla.data.sampling.show import printable
from mxla.data.store.stream import TokenFile
from mxla.data.tokenizers.special_tokens import id_of
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.models.masking.masker import Masker, room_for_text
from mxla.models.masking.samples import MaskedSampleBuilder


class BertSampleBuilder(MaskedSampleBuilder):
    """Makes samples for masked language modelling, from plain text only."""

    def room(self) -> int:
        """Returns how many tokens of text fit in a sample, beside one `[CLS]` and two `[SEP]`."""
        return room_for_text(self.config, "train.seq_len", self.config.train.seq_len, reserved=3)

    def masker(self, tokenizer: Tokenizer) -> Masker:
        """Returns the function that turns a sample's sentences into its masked tokens and labels."""
        return BertMasker(self.config, tokenizer, self.room())

    def adapt_files(self, source: OpenedSource) -> list[TokenFile]:
        """Returns the token files of one of `data.paths`, and refuses them if they hold conversations."""
        self.refuse_conversations(source, "give it plain text")
        return source.files

    def row_as_text(self, batch: Batch, row: int, tokenizer: Tokenizer) -> list[str]:
        """Decodes one row for a person to read, with the original tokens in ⟦ ⟧ after each masked span."""
        tokens = batch["tokens"][row][~batch["padding"][row]]
        labels = batch["labels"][row]
        loss_mask = batch["loss_mask"][row]
        parts = []
        for masked, group in itertools.groupby(range(len(tokens)), lambda position: loss_mask[position] > 0):
            positions = list(group)
            seen = tokenizer.decode([int(tokens[position]) for position in positions], special=True)
            hidden = tokenizer.decode([int(labels[position]) for position in positions], special=True)
            parts.append(f"{seen}⟦{hidden}⟧" if masked else seen)
        separator = " " if tokenizer.vocabulary else ""  # Only a tokenizer of bytes, which has none, keeps spaces.
        return [printable(separator.join(parts))]


class BertMasker(Masker):
    """Masks tokens where they stand. With `model.bert.sentence_order`, it swaps the two segments half of the time.

    `room` is the most tokens of text in a sample. A masked span has up to three words by default.
    """

    def __init__(self, config: Config, tokenizer: Tokenizer, room: int) -> None:
        super().__init__(config, tokenizer, room, longest_span=3)
        assert config.model.bert is not None
        self.pairs = config.model.bert.sentence_order
        self._vocab_size = tokenizer.size
        self._mask = id_of(tokenizer, "mask_token")
        odds = 1 / np.arange(1, self._longest_span + 1)  # A span of n words is drawn in proportion to 1 / n.
        self._span_length_cdf = (odds.cumsum() / odds.sum()).tolist()[:-1]

    def _draw_span_length(self, rng: RandomState) -> int:
        return 1 + bisect.bisect(self._span_length_cdf, rng.random())

    def __call__(self, sentences: Sequence[list[int]], target: int, rng: RandomState) -> Sample:
        """Builds the sample `[CLS] A [SEP] B [SEP]` from these sentences, cut to at most `target` tokens of text.

        Of the tokens chosen for prediction, 80% become `[MASK]`, 10% become random and 10% stay. `order_mask` says
        whether the sample has two segments, and so counts in the sentence-order loss.
        """
        paired = self.pairs and len(sentences) > 1
        cut = len(sentences)  # The number of sentences in the first segment.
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
        # `_spans` draws the positions to predict, in whole words. Their number is at most a share of `target`.
        for position in itertools.chain.from_iterable(self._spans(text, target, rng)):
            loss_mask[position] = True
            if rng.random() < 0.8:
                tokens[position] = self._mask
            elif rng.random() >= 0.5:  # Half of the other 20%.
                tokens[position] = rng.randint(self._vocab_size)
        positions = np.arange(self._config.train.seq_len)
        # The second segment has type 1. It begins after `[CLS]`, the first segment and `[SEP]`.
        extra_inputs = {"token_types": ((positions >= len(first) + 2) & (positions < len(text))).astype(np.int32)}
        if self.pairs:
            extra_inputs |= {"swapped": np.array(swapped), "order_mask": np.array(paired)}
        # The loader pads the tokens to `train.seq_len`. `ends` marks the ends of documents, of which there are none.
        return Sample(tokens, np.array(text), loss_mask, ends=np.zeros_like(loss_mask), extra_inputs=extra_inputs)
