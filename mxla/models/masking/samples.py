"""The part of BERT's and T5's `SampleBuilder` that they share: how sentences are read, split and ordered."""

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

    reads_sentences = True
    masks_text = True
    scores_running_text = False
    fits_length_to_text = False
    packs_all_examples = False

    @abc.abstractmethod
    def room(self) -> int:
        """Returns how many tokens of text fit in a sample, beside the special tokens."""

    @abc.abstractmethod
    def masker(self, tokenizer: Tokenizer) -> Masker:
        """Returns what makes a sample of sentences."""

    def adapt_reading(self, reading: Reading, path: str, raw: Sequence[File]) -> Reading:
        return dataclasses.replace(reading, add_start=False, add_end=False, split_sentences=True)

    def split(self, stream: Stream, shares: Sequence[float]) -> list[Stream]:
        """A sequence is a sentence here, so Megatron's split is between documents."""
        if stream.supervised or not self.splits_as_megatron:
            return super().split(stream, shares)
        first_sentences = stream.document_sequences().tolist()
        bounds = split_bounds(shares, len(first_sentences) - 1)[:2]
        return [stream.cut_at_sequences(first_sentences[first], first_sentences[stop]) for first, stop in bounds]

    def cut_into_rows(self, stream: Stream, *, partial: bool) -> Samples:
        if stream.supervised:
            return super().cut_into_rows(stream, partial=partial)
        return Passages(stream, self.room())

    def packs_text(self, stream: Stream) -> bool:
        return False

    def megatron_dataset(self, tokenizer: Tokenizer) -> Callable[..., Sentences]:
        return functools.partial(Sentences, config=self.config, masker=self.masker(tokenizer))

    def megatron_epoch_size(self, name: str, stream: Stream, dataset: Sentences) -> float:
        if dataset.unused:
            text = "%s: Megatron's order leaves out %d documents, for too few sentences or one of over 512 tokens"
            _log.warning(text, name, dataset.unused)
        return dataset.size / dataset.epochs

    def sample_transform(self, tokenizer: Tokenizer) -> SampleTransform:
        """Masks a passage of the native order. Any other row is finished already, and has the family's inputs."""
        masker = self.masker(tokenizer)
        return lambda row, index: row if row.others else masker.of_passage(row, index)
