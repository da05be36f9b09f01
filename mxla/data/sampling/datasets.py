"""A run's training and validation batches, built from its config.

It takes the place of Megatron's `BlendedMegatronDatasetBuilder`. A source is one of `data.paths`, and its `stream` is
its tokens. A row is one sample of a batch. `data.order` chooses between two sample orders:

- The *native* order (`Blends`) is mxla's own. It is endless, and does not depend on the run's length. It blends *row
  sets*, which are rows that are shuffled together, usually those of one source.
- *Megatron's* order (`MegatronOrder`) reproduces its samples. It is shuffled for a fixed number of them.
"""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NotRequired, TypedDict

from mxla.config import Config
from mxla.data.sampling.blends import Blends, OrderRecord, too_short
from mxla.data.sampling.builder import SampleBuilder, SampleTransform
from mxla.data.sampling.fim import FillInTheMiddle
from mxla.data.sampling.megatron_order import GptDatasetOptions, MegatronOrder
from mxla.data.sampling.native_order import ConcatSamples
from mxla.data.sampling.positions import Position
from mxla.data.sampling.rows import Batch, Samples, report_overlong
from mxla.data.sampling.splits import DataSource, fingerprint, open_splits
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError

type DataSplits = tuple[list[DataSource], list[DataSource]]  # The training sources and the validation sources.

_log = logging.getLogger(__name__)


class DataRecord(TypedDict):
    """What a checkpoint stores in JSON about the run's training data."""

    tokens: str  # The fingerprint of the sources' tokens.
    # In Megatron's order: the number of samples that it was shuffled for and, for each source, the resulting epochs and
    # whether the last one is shuffled apart.
    samples: NotRequired[int]
    shuffles: NotRequired[list[list[int]]]
    phase_start: NotRequired[int]  # With `data.phases`: the samples that came before Megatron's order began afresh.
    order: NotRequired[OrderRecord]  # In the native order: how far each source has been read. mxla 0.1 did not save it.


class Datasets:
    """Gives a run's batches by sample index, in the native order or in Megatron's.

    `builder` makes the samples for the kind of model (decoder, BERT, T5 and so on), and holds the run's config.
    `samples` is the number of samples that the run consumes. Pass `splits` if the config's sources are open already.
    Otherwise they are opened here, which tokenizes any raw files that are not yet in the token cache.
    `longest` is the longest `train.seq_len` of any later stage, for which unread text is kept in one piece.
    `phase` has the indices of the samples that Megatron's order is built for, if the run has `data.phases`.
    """

    def __init__(
        self,
        builder: SampleBuilder,
        tokenizer: Tokenizer,
        samples: int,
        splits: DataSplits | None = None,
        *,
        longest: int = 0,
        phase: range | None = None,
    ) -> None:
        data = builder.config.data
        self._builder = builder
        self._config = builder.config
        self._samples = samples
        self._tokenizer = tokenizer
        self._shuffled_for = data.samples or samples  # Megatron's shuffle depends on this number.
        self._phase = phase
        if phase is not None:
            self._samples = min(samples, phase.stop) - phase.start
            self._shuffled_for = len(phase)
        self.sources, self.validation_sources = splits or open_splits(builder, tokenizer)
        self._transform = builder.sample_transform(tokenizer)
        if data.fim and self.supervised:
            raise InputError("data.fim is for plain text, and the data has conversations: set data.fim=null.")
        self._training_transform = FillInTheMiddle(self._config, tokenizer) if data.fim else self._transform
        # The native order, or None in Megatron's.
        self.blends = Blends(builder, self.sources, longest) if data.order == "native" else None
        # The samples in one epoch of each source.
        self._per_epoch: list[float] = [row_set.rows.size for row_set in self.blends.sets] if self.blends else []
        self._train: Blends | MegatronOrder = self.blends or self._megatron_training()
        # With `partial`, a source's last row is kept even if it is not full.
        self._validation = [builder.cut_into_rows(source.stream, partial=True) for source in self.validation_sources]
        self.has_validation = any(rows.size for rows in self._validation)
        training = [row_set.rows for row_set in self.blends.sets] if self.blends else []
        for rows in training + self._validation:
            report_overlong(rows)

    @property
    def has_foreign_tokens(self) -> bool:
        """Whether some training file was seen to hold ids that the run's tokenizer lacks.

        False does not prove that the run's tokenizer made the files: another one's ids may be in its range.
        """
        return any(part.file.foreign for source in self.sources for part in source.stream.parts)

    @property
    def supervised(self) -> bool:
        """Whether some training source holds fine-tuning examples, which have a loss mask."""
        return any(source.stream.supervised for source in self.sources)

    def _megatron_training(self) -> MegatronOrder:
        """Builds Megatron's training order, and checks that it has enough samples for the run."""
        for source in self.sources + self.validation_sources:
            if source.stream.supervised:
                raise InputError(f"{source.name} holds conversations, which need data.order=native.")
            if not len(source.stream):
                raise too_short(source.name, source.stream, self._config)
        order = self._megatron_order(self.sources, self._shuffled_for)
        self._per_epoch = [
            self._builder.megatron_epoch_size(source.name, source.stream, dataset)
            for source, dataset in zip(self.sources, order.sets, strict=True)
        ]
        if order.size < self._samples:
            remedy = (
                "raise data.samples"
                if self._shuffled_for < self._samples
                else "give data.weights, so that sources repeat"
            )
            raise InputError(
                f"The run needs {self._samples:,} samples, but Megatron's order has {order.size:,}: "
                f"{remedy}, or lower train.steps."
            )
        return order

    def _megatron_order(self, sources: Sequence[DataSource], samples: int) -> MegatronOrder:
        """Builds Megatron's order over these sources, for this number of requested samples."""
        config = self._config
        weights = [source.weight for source in sources if source.weight]
        if len(sources) == 1 and config.data.validation_paths:
            weights = []  # Megatron then ignores the source's weight.
        options = GptDatasetOptions(config.train.seq_len, config.train.seed, config.data.mask_end_loss)
        make_dataset = self._builder.megatron_dataset(self._tokenizer)  # None means Megatron's `GPTDataset`.
        streams = [source.stream for source in sources]
        return MegatronOrder(streams, weights or None, samples, options, make_dataset)

    def batch(self, indices: Iterable[int]) -> Batch:
        """Returns the training samples of these indices as a batch."""
        return self._batch(self._train, map(self._index_in_order, indices), self._training_transform)

    def _index_in_order(self, index: int) -> int:
        """Returns the place in the sample order of the run's sample `index`. Each phase's order counts from 0."""
        if self._phase is None:
            return index
        if index not in self._phase:
            raise InputError(
                f"Sample {index:,} lies in another phase (data.phases): save the run, and resume it with that data."
            )
        return index - self._phase.start

    def _batch(self, rows: Samples, indices: Iterable[int], transform: SampleTransform) -> Batch:
        """Returns these samples of `rows` as a batch. Only Megatron's order can end before an index."""
        indices = list(indices)
        if max(indices, default=0) >= rows.size:
            raise InputError(f"Megatron's order ends after {rows.size:,} samples: raise train.steps or data.samples.")
        return self._builder.batch(rows, indices, transform)

    def row_as_text(self, batch: Batch, row: int) -> list[str]:
        """Decodes one row of a batch for a person to read: a text for each example, with its trained tokens marked."""
        return self._builder.row_as_text(batch, row, self._tokenizer)

    def source_name(self, index: int) -> str | None:
        """Returns the name of a training sample's source, or None if its row set joins several."""
        if isinstance(self._train, MegatronOrder):
            source_index, _ = self._train.locate(self._index_in_order(index))
            return self.sources[source_index].name
        sources = self._train.sources_of(index)
        return sources[0].name if len(sources) == 1 else None

    def validation(self, step: int) -> Iterator[Batch]:
        """Returns the batches of the evaluation that follows this step. Call it only if `has_validation`.

        The native order gives the same rows at every step, in about `eval.batches` batches or fewer, and the last batch
        may be short. In Megatron's order, each evaluation takes the rows after those of the one before.
        """
        return self._in_batches(*self._validation_rows(step))

    def validation_by_source(self, step: int) -> dict[str, Iterator[Batch]]:
        """Returns the rows of `validation` in batches that each have one source, by the source's name."""
        rows, indices = self._validation_rows(step)
        sources = self._megatron_validation_sources if isinstance(rows, MegatronOrder) else self.validation_sources
        by_source: dict[str, list[int]] = {}
        for index in indices:
            by_source.setdefault(sources[rows.locate(index)[0]].name, []).append(index)
        return {name: self._in_batches(rows, own) for name, own in by_source.items()}

    def _validation_rows(self, step: int) -> tuple[ConcatSamples | MegatronOrder, list[int]]:
        if self._config.data.order == "megatron":
            return self._megatron_validation(step)
        return self._evenly_spaced_validation()

    def _in_batches(self, rows: Samples, indices: list[int]) -> Iterator[Batch]:
        batches = itertools.batched(indices, self._config.train.batch_size)
        return (self._batch(rows, batch, self._transform) for batch in batches)

    def _evenly_spaced_validation(self) -> tuple[ConcatSamples, list[int]]:
        """Picks the same validation rows at every step: all or, if too many, evenly spaced ones of each source."""
        most = self._config.eval.batches * self._config.train.batch_size
        first = 0
        indices = []
        sizes = [rows.size for rows in self._validation]
        weights = [source.weight or size for source, size in zip(self.validation_sources, sizes, strict=True)]
        for size, weight in zip(sizes, weights, strict=True):
            # Rounding first keeps a floating-point error from lifting a whole number to the next.
            count = min(size, math.ceil(round(most * weight / sum(weights), 6)))
            indices += [first + index * size // count for index in range(count)]
            first += size
        return ConcatSamples(self._validation), indices

    @property
    def _megatron_validation_sources(self) -> list[DataSource]:
        """A source without a weight is read for one epoch, so it is left out if it is too short for one sample."""
        seq_len = self._config.train.seq_len
        return [source for source in self.validation_sources if source.weight or len(source.stream) > seq_len]

    def _megatron_validation(self, step: int) -> tuple[ConcatSamples | MegatronOrder, list[int]]:
        """Picks validation rows as Megatron does: each evaluation takes those after the previous one's."""
        config = self._config
        count = config.eval.batches * config.train.batch_size
        every = config.eval.every or config.train.steps + 1  # Without an interval, every step gets the first rows.
        sources = self._megatron_validation_sources
        if not sources:
            return self._evenly_spaced_validation()
        evaluations = config.train.steps // every + 1  # As Megatron counts them, on which its shuffle depends.
        order = self._megatron_order(sources, samples=evaluations * count)
        first = max(step - 1, 0) // every * count
        return order, [index % order.size for index in range(first, first + count)]

    @property
    def record(self) -> DataRecord:
        """The facts about the data that a resumed run must agree with."""
        record = DataRecord(tokens=fingerprint(self.sources))
        if isinstance(self._train, MegatronOrder):
            record["samples"] = self._shuffled_for
            record["shuffles"] = [list(shuffle) for shuffle in self._train.shuffles]
        if self._phase and self._phase.start:
            record["phase_start"] = self._phase.start
        return record

    def record_after(self, samples: int) -> DataRecord:
        """Returns `record` and, in the native order, each source's position after `samples` samples."""
        record = self.record
        if self.blends:
            record["order"] = self.blends.record(samples)
        return record

    def resume(self, record: DataRecord, saved: Config, samples: int) -> None:
        """Goes on after `samples` samples, for which `record_after` gave `record` under the settings `saved`.

        With other sources or another sequence length, each source goes on past what has been read of it.
        Megatron's order needs nothing, since it follows from the count of samples.
        """
        if not self.blends:
            return
        order = record.get("order")
        is_same_cut = saved.train.seq_len == self._config.train.seq_len
        if is_same_cut and record["tokens"] == self.record["tokens"]:
            self.blends.resume(order, saved.data.weights, samples)
        elif order is None:
            raise InputError(
                "This checkpoint of mxla 0.1 does not say how far each source has been read: resume it as it is for "
                "a step, and then change data.paths or train.seq_len."
            )
        else:
            positions = list(map(Position.from_record, order["positions"]))
            known = {file for position in positions for file in position.fingerprints}
            for source in (source for row_set in self.blends.sets for source in row_set.sources):
                files = {file for file, _, _ in source.stream.inputs()}
                if source.name in saved.data.paths and not files <= known:
                    raise InputError(f"{source.name} has changed since the checkpoint: undo that, or rename it.")
            self.blends.continue_from(positions, first_sample=samples, generation=order["generation"])

    def warn_of_repeats(self) -> None:
        """Warns of each source that has too few unread rows, because it was read at another sequence length."""
        for name in self.blends.repeating_early(self._samples) if self.blends else ():
            _log.warning(
                "data: %s has too few unread stretches of %d tokens, so it will begin a new epoch and repeat text. "
                "A run whose `stages` have the longer length from its start keeps its unread text in one piece.",
                name,
                self._config.train.seq_len,
            )

    def report(self) -> None:
        """Logs each source's share of the samples and its number of epochs, under the present blend weights.

        It also warns if the settings ask for evaluation, but the data has no validation sample.
        """
        counts = self._train.counts(self._samples)
        if self.blends:
            names = [", ".join(source.name for source in row_set.sources) for row_set in self.blends.sets]
            shares: Sequence[float] = [row_set.weight for row_set in self.blends.sets]
        else:
            names = [source.name for source in self.sources]
            shares = counts
        for name, share, count, size in zip(names, shares, counts, self._per_epoch, strict=True):
            _log.info("data: %s: %.4g%% of the run, %.3g epochs", name, 100 * share / sum(shares), count / size)
        self.warn_of_repeats()
        data = self._config.data
        split = data.split_shares or (0, data.validation_fraction)  # Training's share, and then validation's.
        wants_validation = data.validation_paths or (len(split) > 1 and split[1] > 0)
        if wants_validation and self._config.eval.every and not self.has_validation:
            _log.warning("there is no validation sample, so nothing is evaluated")
