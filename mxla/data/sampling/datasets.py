"""A run's training and validation samples, from its settings."""

import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mxla.config import Config
from mxla.data.sampling.blends import Blends, too_short
from mxla.data.sampling.cutting import cut_into_rows, sample_transform
from mxla.data.sampling.masked_order import Sentences
from mxla.data.sampling.masking import Masker
from mxla.data.sampling.megatron_order import MegatronOrder, Options
from mxla.data.sampling.native_order import Chain
from mxla.data.sampling.rows import Batch, Sample, Samples, as_batch, report_overlong
from mxla.data.sampling.splits import DataSource, fingerprint, open_splits
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError

type Splits = tuple[list[DataSource], list[DataSource]]  # Of training and of validation.

_log = logging.getLogger(__name__)


def batch_of(rows: Samples, indices: Iterable[int], finish: Callable[[Sample, int], Sample], config: Config) -> Batch:
    with ThreadPoolExecutor() as pool:  # Only the decoding of images gains by threads.
        found = list((pool.map if config.model.vision else map)(lambda n: finish(rows.row(n), n), indices))
    return as_batch(found, config.train.seq_len, config.data)


class Datasets:
    """`samples` is the number that the run consumes. `splits` are the config's, if they are open already."""

    def __init__(self, config: Config, tokenizer: Tokenizer, samples: int, splits: Splits | None = None) -> None:
        self._config, self._samples, data = config, samples, config.data
        self.sources, self.validation_sources = splits or open_splits(config, tokenizer)
        self._asked, self._tokenizer, self._finish = (
            data.samples or samples,
            tokenizer,
            sample_transform(config, tokenizer),
        )
        self.blends = Blends(config, self.sources) if data.order == "native" else None
        self._per_epoch: list[float] = [own.rows.size for own in self.blends.sets] if self.blends else []
        self._train: Blends | MegatronOrder = self.blends or self._megatron_training()
        self._validation = [cut_into_rows(source.stream, config, partial=True) for source in self.validation_sources]
        self.validates = any(rows.size for rows in self._validation)
        training = [own.rows for own in self.blends.sets] if self.blends else []
        for rows in training + self._validation:
            report_overlong(rows)

    @property
    def foreign(self) -> bool:
        return any(part.file.foreign for source in self.sources for part in source.stream.parts)

    @property
    def supervised(self) -> bool:
        return any(source.stream.supervised for source in self.sources)

    def _megatron_training(self) -> MegatronOrder:
        for source in self.sources + self.validation_sources:
            if source.stream.supervised:
                raise InputError(f"{source.name} holds conversations, which need data.order=native.")
            if not len(source.stream):
                raise too_short(source.name, source.stream, self._config)
        order = self._megatron(self.sources, self._asked)
        self._per_epoch = [len(source.stream) / self._config.train.seq_len for source in self.sources]
        if self._config.model.masked:
            self._per_epoch = [rows.size / rows.epochs for rows in order.sets]
            for source, rows in zip(self.sources, order.sets, strict=True):
                if rows.unused:
                    text = "Megatron's order leaves out %d documents, for too few sentences or one of over 512 tokens"
                    _log.warning("%s: " + text, source.name, rows.unused)
        if order.size < self._samples:
            remedy = (
                "raise data.samples" if self._asked < self._samples else "give data.weights, so that sources repeat"
            )
            raise InputError(
                f"The run needs {self._samples:,} samples, but Megatron's order has {order.size:,}: "
                f"{remedy}, or lower train.steps."
            )
        return order

    def _megatron(self, sources: Sequence[DataSource], samples: int) -> MegatronOrder:
        config = self._config
        weights = [source.weight for source in sources if source.weight]
        alone = len(sources) == 1 and config.data.validation_paths  # Megatron then ignores its weight.
        options = Options(config.train.seq_len, config.train.seed, config.data.mask_end_loss)
        of = None
        if config.model.masked:
            of = functools.partial(Sentences, config=config, masker=Masker(config, self._tokenizer))
        streams = [source.stream for source in sources]
        return MegatronOrder(streams, None if alone else weights or None, samples, options, of)

    def batch(self, indices: Iterable[int]) -> Batch:
        """These samples of the training order."""
        return self._batch(self._train, indices)

    def _batch(self, rows: Samples, indices: Iterable[int]) -> Batch:
        if max(indices := list(indices), default=0) >= rows.size:
            raise InputError(f"Megatron's order ends after {rows.size:,} samples: raise train.steps or data.samples.")
        return batch_of(rows, indices, self._finish, self._config)

    def origin(self, index: int) -> str | None:
        """The source of a training sample, where it has just one."""
        if isinstance(self._train, MegatronOrder):
            return self.sources[self._train.locate(index)[0]].name
        sources = self._train.sources_of(index)
        return sources[0].name if len(sources) == 1 else None

    def validation(self, step: int) -> Iterator[Batch]:
        """The batches of the evaluation after this step."""
        config = self._config
        size = config.train.batch_size
        rows, indices = (self._next_in_turn if config.data.order == "megatron" else self._spread)(step)
        return (self._batch(rows, indices[first : first + size]) for first in range(0, len(indices), size))

    def _spread(self, step: int) -> tuple[Samples, list[int]]:
        """The same at every step: all rows or, if they are too many, evenly spaced ones from each source."""
        most, first, indices = self._config.eval.batches * self._config.train.batch_size, 0, []
        sizes = [rows.size for rows in self._validation]
        weights = [source.weight or size for source, size in zip(self.validation_sources, sizes, strict=True)]
        for size, weight in zip(sizes, weights, strict=True):
            count = min(size, math.ceil(round(most * weight / sum(weights), 6)))
            indices += [first + index * size // count for index in range(count)]
            first += size
        return Chain(self._validation), indices

    def _next_in_turn(self, step: int) -> tuple[Samples, list[int]]:
        """In Megatron, each evaluation takes the samples after those of the one before."""
        config = self._config
        count, every = config.eval.batches * config.train.batch_size, config.eval.every or config.train.steps + 1
        sources = [s for s in self.validation_sources if s.weight or len(s.stream) > config.train.seq_len]
        if not sources:
            return self._spread(step)
        order = self._megatron(sources, (config.train.steps // every + 1) * count)
        first = max(step - 1, 0) // every * count
        return order, [index % order.size for index in range(first, first + count)]

    @property
    def record(self) -> dict[str, Any]:
        """What a resumed run must agree with."""
        record: dict[str, Any] = {"tokens": fingerprint(self.sources)}
        if isinstance(self._train, MegatronOrder):
            record |= {"samples": self._asked, "shuffles": list(map(list, self._train.shuffles))}
        return record

    def record_after(self, samples: int) -> dict[str, Any]:
        """`record`, and in native order where each source stands after so many samples."""
        return self.record | ({"order": self.blends.record(samples)} if self.blends else {})

    def report(self) -> None:
        """Logs each source's share and epochs under the present weights."""
        counts = self._train.counts(self._samples)
        if self.blends:
            names = [", ".join(source.name for source in own.sources) for own in self.blends.sets]
            shares: Sequence[float] = [own.weight for own in self.blends.sets]
        else:
            names, shares = [source.name for source in self.sources], counts
        for name, share, count, size in zip(names, shares, counts, self._per_epoch, strict=True):
            _log.info("data: %s: %.4g%% of the run, %.3g epochs", name, 100 * share / sum(shares), count / size)
        data = self._config.data
        wanted = data.validation_paths or (data.split_shares or (0, data.validation_fraction))[1:2] > (0,)
        if wanted and self._config.eval.every and not self.validates:
            _log.warning("there is no validation sample, so nothing is evaluated")
