"""T5's training samples: text with corrupted spans, or a prompt for the encoder and a completion for the decoder.

Span corruption is the counterpart of Megatron's `T5MaskedWordPieceDataset`. In this file `train.seq_len` is the
decoder's sequence length, and `model.encoder.seq_len` is the encoder's. The *edges* of a supervised example are three
token offsets: where it starts, where its prompt stops, and where its completion stops. A `StreamPart` is a range of
one token file. A *sentinel* is one of the tokens `<extra_id_N>`, which stands for a masked span.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.random import RandomState

from mxla.config import Config
from mxla.config.families import EncoderConfig
from mxla.data.readers.files import File
from mxla.data.sampling.builder import OpenedSource
from mxla.data.sampling.examples import LengthLimit, PrefixedExamples, example_edges
from mxla.data.sampling.rows import Batch, Sample, Samples
from mxla.data.sampling.show import marked_runs, printable
from mxla.data.store.documents import Reading
from mxla.data.store.stream import StreamPart, TokenFile
from mxla.data.tokenizers.special_tokens import id_of, target_end
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.models.masking.masker import Masker, room_for_text
from mxla.models.masking.samples import MaskedSampleBuilder


class T5SampleBuilder(MaskedSampleBuilder):
    """Makes samples by span corruption from plain text, and one sample from each prompt and its completion."""

    def room(self) -> int:
        """Returns how many tokens of text fit in the encoder. Two positions are reserved, as in Megatron."""
        return room_for_text(self.config, "model.encoder.seq_len", _encoder_of(self.config).seq_len, reserved=2)

    def masker(self, tokenizer: Tokenizer) -> Masker:
        """Returns the function that turns a sample's sentences into the encoder's input and the decoder's labels."""
        return SpanCorrupter(self.config, tokenizer, self.room())

    def adapt_reading(self, reading: Reading, path: str, raw: Sequence[File]) -> Reading:
        """Returns tokenization settings under which a prompt and its completion are tokenized as two texts."""
        return dataclasses.replace(super().adapt_reading(reading, path, raw), pairs_apart=True)

    def adapt_files(self, source: OpenedSource) -> list[TokenFile]:
        """Returns the source's token files, and refuses conversations that were tokenized before this run.

        Such files do not keep a prompt apart from its completion.
        """
        if not source.raw:  # The source was given as token files, and not as text.
            self.refuse_conversations(source, "give the prompts and completions themselves")
        return source.files

    def example_rows(self, parts: Sequence[StreamPart]) -> list[Samples]:
        """Returns a dataset of prompts and completions for each of these ranges of a token file."""
        return [TextPairs(part, self.config) for part in parts]

    def example_sizes(self, part: StreamPart) -> np.ndarray:
        """Returns the decoder length that each of the part's supervised examples needs."""
        return _completion_sizes(example_edges(part))

    def row_as_text(self, batch: Batch, row: int, tokenizer: Tokenizer) -> list[str]:
        """Decodes one row of a batch for a person to read: the encoder's text, and then the decoder's."""
        decoder_texts = marked_runs(batch["tokens"][row], batch["labels"][row], batch["loss_mask"][row], tokenizer)
        encoder_ids = batch["encoder_tokens"][row][~batch["encoder_padding"][row]]
        encoder_text = printable(tokenizer.decode(encoder_ids.tolist(), special=True))
        return [f"{encoder_text}\n--- decoder\n{decoder_texts[0]}"]


class SpanCorrupter(Masker):
    """Masks text as T5's pretraining does: the encoder sees one sentinel in place of each span."""

    def __init__(self, config: Config, tokenizer: Tokenizer, room: int) -> None:
        super().__init__(config, tokenizer, room, longest_span=10)  # In words, as in Megatron.
        self._sentinels = sentinels(tokenizer)
        self._end = target_end(tokenizer)

    def _draw_span_length(self, rng: RandomState) -> int:
        """Draws the number of words in a span, from Megatron's geometric distribution with a mean of 5."""
        return rng.geometric(0.2)

    def __call__(self, sentences: Sequence[list[int]], target: int, rng: RandomState) -> Sample:
        """Replaces spans with sentinels, and makes the decoder predict each sentinel and its span.

        `target` is the most tokens of text to use. Where Megatron would fail for lack of sentinels or of room in the
        decoder, the last spans stay unmasked.
        """
        text = list(itertools.chain(*sentences))[:target]
        encoder_ids: list[int] = []
        labels: list[int] = []
        done = 0  # Tokens of the text that `encoder_ids` covers.
        # `_spans` draws the spans, each as the list of its positions in the text.
        for sentinel, span in zip(self._sentinels, sorted(self._spans(text, target, rng)), strict=False):
            if len(labels) + len(span) + 2 > self._config.train.seq_len:  # The 2 are the sentinel and the end token.
                break
            encoder_ids += [*text[done : span[0]], sentinel]
            done = span[-1] + 1
            labels += [sentinel, *(text[position] for position in span)]
        # "native" is mxla's own order of samples. With `data.order=megatron` the samples must equal Megatron's, whose
        # encoder text has no end token.
        ending = [self._end] if self._config.data.order == "native" else []
        return _sample([*encoder_ids, *text[done:], *ending], [*labels, self._end], self._config)


class TextPairs(PrefixedExamples):
    """One row for each supervised example. The encoder reads its prompt, and the decoder predicts its completion.

    The base class keeps the edges of the examples in `_edges`, and the token file that they point into in `_whole`.
    """

    def _limits(self, edges: np.ndarray) -> list[LengthLimit]:
        """Returns the limits on the examples' lengths: the decoder's for completions, and the encoder's for prompts."""
        return [
            LengthLimit("train.seq_len", self._config.train.seq_len, _completion_sizes(edges)),
            LengthLimit("model.encoder.seq_len", _encoder_of(self._config).seq_len, edges[:, 1] - edges[:, 0]),
        ]

    def row(self, index: int) -> Sample:
        """Returns the sample of one example, with its prompt and its completion truncated to fit."""
        start, prompt_stop, stop = self._edges[index].tolist()
        stop = min(stop, prompt_stop + self._config.train.seq_len)
        prompt = self._whole.read(start, prompt_stop).tolist()
        completion = self._whole.read(prompt_stop, stop).tolist()
        del prompt[_encoder_of(self._config).seq_len - 1 : -1]  # A truncated prompt keeps its end token.
        return _sample(prompt, completion, self._config)


def sentinels(tokenizer: Tokenizer) -> list[int]:
    """Returns the ids of T5's sentinels `<extra_id_0>`, `<extra_id_1>` and so on, as far as the tokenizer has them."""
    ids: list[int] = []
    while (token_id := id_of(tokenizer, f"<extra_id_{len(ids)}>")) is not None:
        ids.append(token_id)
    return ids


def _encoder_of(config: Config) -> EncoderConfig:
    assert config.model.encoder is not None
    return config.model.encoder


def _completion_sizes(edges: np.ndarray) -> np.ndarray:
    """Counts the labels of the examples at these `example_edges`. The decoder also predicts its first token."""
    return edges[:, 2] - edges[:, 1]


def _sample(encoder_ids: Sequence[int], labels: Sequence[int], config: Config) -> Sample:
    """Builds a T5 sample in which the encoder reads `encoder_ids` and the decoder predicts `labels`."""
    encoder = _encoder_of(config)
    tokens = np.array([encoder.start_token, *labels[:-1]])
    everywhere = np.ones(len(labels), bool)
    extra_inputs = {
        "encoder_tokens": np.pad(np.array(encoder_ids, np.int32), (0, encoder.seq_len - len(encoder_ids))),
        "encoder_padding": np.arange(encoder.seq_len) >= len(encoder_ids),
    }
    # Every label counts in the loss, and no document ends within the row (`ends`).
    return Sample(tokens, np.array(labels), loss_mask=everywhere, ends=~everywhere, extra_inputs=extra_inputs)
