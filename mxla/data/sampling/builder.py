"""`SampleBuilder`: the steps from a run's files to its batches that depend on the model family.

The class itself makes a decoder's samples. BERT, T5, RETRO and vision-language models each have a subclass in
`mxla.models`, and whoever opens the data passes the right one in, so that nothing here imports a model.

The steps are: open each *source* (one of `data.paths`), split its tokens (a `Stream`) into training and validation, cut
those into *rows* of a batch, and make a finished sample of each row, as by masking. A stream is plain text or, if
`supervised`, SFT *examples*. A stream's *sequences* are the entries of Megatron's .idx file, and not rows. `data.order`
is "native" for mxla's own shuffle of the rows, or "megatron" for exactly the samples of Megatron's datasets.
"""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mxla.config import Config
from mxla.config.families import FAMILY_NAMES
from mxla.data.readers.files import File
from mxla.data.sampling.held_out import split_by_sample
from mxla.data.sampling.megatron_order import split_bounds
from mxla.data.sampling.native_order import ConcatSamples
from mxla.data.sampling.rows import Batch, PackedExamples, PackedText, Sample, Samples, as_batch
from mxla.data.sampling.show import marked_documents
from mxla.data.store.documents import Reading
from mxla.data.store.stream import Stream, StreamPart, TokenFile
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError

type SampleTransform = Callable[[Sample, int], Sample]  # (a row, its index in the sample order) -> the finished sample.


class OpenedSource(NamedTuple):
    """One of `data.paths`, with its token files open. They hold either all text or all conversations."""

    path: str
    files: list[TokenFile]
    prefixes: list[Path]  # Where each of `files` lies on disk.
    raw: Sequence[File]  # The files that were tokenized for it. There are none if `path` named token files.

    @property
    def has_conversations(self) -> bool:
        """Whether the files hold supervised examples, and not plain text. Only those have `modes` in their .idx."""
        return any(file.indexed.modes is not None for file in self.files)


class SampleBuilder:
    """Makes samples for next-token prediction, from packed text or from supervised examples with a loss mask."""

    reads_sentences = False  # Text is stored sentence by sentence, and needs no end tokens.
    masks_text = False  # A sample differs from its text, so a run's log shows the first one.
    scores_running_text = True  # The loss is that of the whole text and nothing else, so bits per byte have a meaning.
    fits_length_to_text = True  # A fine-tune on text may choose another `train.seq_len` than its starting model's.
    packs_all_examples = True  # Any supervised example can share a row, so `data.pack_tokens` decides the row count.

    def __init__(self, config: Config) -> None:
        self.config = config

    # Opening a source.

    def adapt_reading(self, reading: Reading, path: str, raw: Sequence[File]) -> Reading:
        """Returns the settings with which the `raw` files at `path` are tokenized.

        `reading` is what the `data` section alone gives. A subclass changes it, as BERT does to split sentences.
        """
        return reading

    def adapt_files(self, source: OpenedSource) -> list[TokenFile]:
        """Returns a source's token files with what the family adds, such as RETRO's neighbours, or refuses them."""
        return source.files

    def adapt_mock_file(self, file: TokenFile) -> TokenFile:
        """Does what `adapt_files` does, for the generated token file of the `mock` data."""
        return file

    def refuse_conversations(self, source: OpenedSource, remedy: str) -> None:
        """Raises an `InputError` if the source holds conversations. It is for a model that cannot learn from them."""
        if source.has_conversations:
            name = source.files[-1].name
            model = FAMILY_NAMES[self.config.model.family]
            raise InputError(f"{name} holds conversations, which {model} cannot learn from: {remedy}.")

    # Splitting a source.

    def split(self, stream: Stream, shares: Sequence[float]) -> list[Stream]:
        """Splits a stream into its training part and its validation part.

        `shares` are the fractions for training, validation and perhaps test, as in Megatron's `--split`.
        Examples are split by a sample that `data.validation_seed` draws, or in order if that is None. Under
        `data.split` or Megatron's order, text is split as in Megatron, between sequences. Other text holds out its
        last tokens.
        """
        if stream.supervised:
            seed = self.config.data.validation_seed
            return split_between_documents(stream, shares) if seed is None else split_by_sample(stream, shares, seed)
        if self.splits_as_megatron:
            training, validation, _ = split_bounds(shares, stream.sequences)
            return [stream.cut_at_sequences(*training), stream.cut_at_sequences(*validation)]
        held_out = max(round(len(stream) * shares[1]), 2) if shares[1] else 0  # One label needs two tokens.
        cut = max(len(stream) - held_out, 0)
        return [stream.cut_at_tokens(0, cut), stream.cut_at_tokens(cut, len(stream))]

    @property
    def splits_as_megatron(self) -> bool:
        """Whether text must be split into training and validation where Megatron would split it."""
        return bool(self.config.data.split) or self.config.data.order == "megatron"

    # Cutting a stream into rows, for the native order and for evaluation.

    def cut_into_rows(self, stream: Stream, *, partial: bool) -> Samples:
        """Cuts the stream into unshuffled rows. Packed text drops a last row that is not full, unless `partial`.

        Without `data.packing`, each document has rows of its own. An example is never spread over rows: one that is too
        long raises `InputError`, or is dropped or truncated, as `data.overlong` says.
        """
        seq_len = self.config.train.seq_len
        if stream.supervised:
            return ConcatSamples(self.example_rows(stream.parts))
        if self.packs_text(stream):
            return PackedText(stream, seq_len, self.config.data.mask_end_loss, partial=partial)
        return PackedExamples(stream, seq_len, fill=1)  # With `fill` 1, no two documents share a row.

    def packs_text(self, stream: Stream) -> bool:
        """Whether the stream's rows are windows of `train.seq_len` tokens."""
        return self.config.data.packing and not stream.supervised

    def example_rows(self, parts: Sequence[StreamPart]) -> list[Samples]:
        """Returns the rows of the supervised examples in these parts of files, as datasets to be concatenated."""
        if not parts:
            return []
        data = self.config.data
        seq_len = self.config.train.seq_len
        # Examples share a row until it has `fill` tokens, so with 1 each has a row of its own.
        fill = min(data.pack_tokens or seq_len, seq_len) if data.packing else 1
        return [PackedExamples(Stream(parts), seq_len, fill=fill, policy=data.overlong)]

    def example_sizes(self, part: StreamPart) -> np.ndarray:
        """Returns the `train.seq_len` that each of the part's supervised examples needs."""
        # The inputs and the labels are each one token shorter than the example.
        return np.diff(Stream([part]).document_edges()) - 1

    def longest_example(self, stream: Stream) -> int:
        """Returns the smallest `train.seq_len` in which all of the stream's examples fit, or 0 for plain text."""
        if not stream.supervised:
            return 0
        return max((int(self.example_sizes(part).max(initial=0)) for part in stream.parts), default=0)

    # Megatron's order.

    def megatron_dataset(self, tokenizer: Tokenizer) -> Callable[..., Any] | None:
        """Returns a constructor of one source's dataset in Megatron's order, or None to sample as `GPTDataset` does.

        It becomes the `order_source` of `MegatronOrder`, which says how it is called and what the dataset must have.
        """
        return None

    def megatron_epoch_size(self, name: str, stream: Stream, dataset: Any) -> float:
        """Returns the number of samples in one epoch of the source `name` in Megatron's order.

        A subclass may count them from its own `dataset`, and warn of text that the dataset leaves unused.
        """
        return len(stream) / self.config.train.seq_len

    # Batches.

    def sample_transform(self, tokenizer: Tokenizer) -> SampleTransform:
        """Returns the function that makes a finished sample of a row."""
        return lambda row, index: row

    def batch(self, rows: Samples, indices: Iterable[int], transform: SampleTransform) -> Batch:
        """Reads these rows, passes each with its index through `transform`, and stacks them into a batch."""
        samples = self.read_samples(lambda index: transform(rows.row(index), index), indices)
        return as_batch(samples, self.config.train.seq_len, self.config.data)

    def read_samples(self, read: Callable[[int], Sample], indices: Iterable[int]) -> list[Sample]:
        """Returns the result of `read` for each index, in order. A subclass may read them in parallel."""
        return [read(index) for index in indices]

    def row_as_text(self, batch: Batch, row: int, tokenizer: Tokenizer) -> list[str]:
        """Decodes one row of a batch for a person to read: a text for each example, with its trained tokens marked."""
        return marked_documents(batch, row, tokenizer)


def split_between_documents(stream: Stream, shares: Sequence[float]) -> list[Stream]:
    """Splits a stream into a training part and a validation part, which get these shares of its documents."""
    edges = stream.document_edges().tolist()
    training, validation, _ = split_bounds(shares, len(edges) - 1)
    return [stream.cut_at_tokens(edges[first], edges[stop]) for first, stop in (training, validation)]
