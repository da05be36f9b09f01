"""The part of BERT's and T5's `SampleBuilder` that they share: how sentences are read, split and ordered.

It corresponds to Megatron's `MaskedWordPieceDataset`. `Datasets` calls the builder's methods as it opens, splits and
batches the data. A `Stream` is token files read as one run of tokens. It is `supervised` if it holds fine-tuning
examples, which are not masked.

There are two sample orders. mxla's own, the native order, cuts documents into `Passages` and masks each as it is read.
Megatron's order (`data.order=megatron`) takes finished samples from `Sentences`.
"""

import abc
import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence

from mxla.config import Config
from mxla.data.readers.files import File
from mxla.data.sampling.builder import SampleBuilder, SampleTransform
from mxla.data.sampling.megatron_order import split_bounds
from mxla.data.sampling.rows import Samples
from mxla.data.store.documents import Reading
from mxla.data.store.stream import Stream
from mxla.data.tokenizers.special_tokens import END, START
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.models.masking.masker import Masker
from mxla.models.masking.orders import Passages, Sentences

_log = logging.getLogger(__name__)


def megatron_special_tokens(config: Config) -> list[str]:
    """Names the tokens that Megatron adds to BERT's and T5's tokenizers, if the run reads in Megatron's order."""
    return [START, END] if config.data.order == "megatron" else []


class MaskedSampleBuilder(SampleBuilder, abc.ABC):
    """Makes samples by masking runs of sentences. A sample never holds text of two documents."""

    reads_sentences = True  # Each sequence of a token file is a sentence, and documents need no end token.
    masks_text = True  # A sample differs from its text, so the run's log shows the first one.
    scores_running_text = False  # The loss is not that of the whole text, so there are no bits per byte.
    fits_length_to_text = False  # A fine-tune on text keeps the starting model's `train.seq_len`.
    packs_all_examples = False  # `data.pack_tokens` does not decide the number of rows.

    @abc.abstractmethod
    def room(self) -> int:
        """Returns how many tokens of text fit in a sample, beside the special tokens."""

    @abc.abstractmethod
    def masker(self, tokenizer: Tokenizer) -> Masker:
        """Returns the model's `Masker`, which turns a list of sentences into a masked sample."""

    def adapt_reading(self, reading: Reading, path: str, raw: Sequence[File]) -> Reading:
        """Returns the options for tokenizing raw text: sentence by sentence, and without start or end tokens."""
        return dataclasses.replace(reading, add_start=False, add_end=False, split_sentences=True)

    def split(self, stream: Stream, shares: Sequence[float]) -> list[Stream]:
        """Splits the stream into a training and a validation part, by the first two `shares`.

        Under `data.split` or Megatron's order, text is split between documents, as Megatron does for these models.
        Other text holds out its last tokens. Fine-tuning examples are always kept whole.
        """
        if stream.supervised or not self.splits_as_megatron:
            return super().split(stream, shares)
        first_sentences = stream.document_sequences().tolist()
        training, validation, _test = split_bounds(shares, len(first_sentences) - 1)  # Ranges of documents.
        bounds = (training, validation)
        return [stream.cut_at_sequences(first_sentences[first], first_sentences[stop]) for first, stop in bounds]

    def cut_into_rows(self, stream: Stream, *, partial: bool) -> Samples:
        """Returns the native order's unshuffled, unmasked rows. A short last passage is kept even without `partial`."""
        if stream.supervised:
            return super().cut_into_rows(stream, partial=partial)
        return Passages(stream, self.room())

    def packs_text(self, stream: Stream) -> bool:
        """Returns False: rows are not windows of `train.seq_len` tokens that run across documents."""
        return False

    def megatron_dataset(self, tokenizer: Tokenizer) -> Callable[..., Sentences]:
        """Returns the function `(stream, samples)` that builds one source's dataset in Megatron's order."""
        return functools.partial(Sentences, config=self.config, masker=self.masker(tokenizer))

    def megatron_epoch_size(self, name: str, stream: Stream, dataset: Sentences) -> float:
        """Returns the mean number of samples in an epoch of the source `name`, and warns of unused documents."""
        if dataset.unused:
            # The 512 is `_LONGEST_SENTENCE` in orders.py.
            text = "%s: Megatron's order leaves out %d documents, for too few sentences or one of over 512 tokens"
            _log.warning(text, name, dataset.unused)
        return dataset.size / dataset.epochs

    def sample_transform(self, tokenizer: Tokenizer) -> SampleTransform:
        """Returns the function that masks a passage of the native order, given the row and its sample index.

        Any other row is finished already. It is known by having `extra_inputs`, such as token types.
        """
        masker = self.masker(tokenizer)
        return lambda row, index: row if row.extra_inputs else masker.of_passage(row, index)
