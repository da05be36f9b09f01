"""Where a trainer's batches come from: the data files of its settings, or an iterator of the user's.

GRPO's come from its rollouts, in `rollouts/batches.py`.

The trainer asks its source for one global batch per step, as Megatron's loop does its data iterator. `Counters` has the
steps and samples that the run has consumed, and a *row* is one sequence of a batch. `TrainStep` knows which rows belong
to this process, and puts them on its devices.
"""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

from mxla.checkpoint.saved import checksum
from mxla.cluster.process_group import ProcessGroup
from mxla.config import schedules
from mxla.data.sampling.datasets import DataRecord, Datasets
from mxla.data.sampling.rows import Batch
from mxla.errors import InputError
from mxla.runtime.blocks import Arrays
from mxla.training.batches import validate_and_fill_batch
from mxla.training.resume import Counters
from mxla.training.train_step import TrainStep

_PREFETCHED_BATCHES = 2
_COMPARE_EVERY = 100  # Steps between two checks that all processes got the same batch from the user.


class StepInputs(NamedTuple):
    """One step's batch."""

    inputs: Arrays  # On the devices, and as microbatches.
    microbatches: int | None = None  # How many of them hold anything, if that is fewer than the batch size says.
    metrics: Mapping[str, Any] = {}


class BatchSource(Protocol):
    """Gives a trainer the input of each step."""

    def next_inputs(self, counters: Counters, weights: Arrays) -> StepInputs:
        """Returns the batch that follows what the run has consumed. `weights` are the model's, for sampling."""

    def skip(self) -> None:
        """Passes over the batch of a step that is not taken (`train.skip_steps`)."""

    def data_record(self, counters: Counters) -> DataRecord | None:
        """Returns what a checkpoint must record about the data, as JSON."""


class FileBatches:
    """Reads this process's rows of the coming batches in a background thread, and sends them to the devices.

    A batch depends only on the number of samples before it, so prefetching leaves nothing to save.
    """

    def __init__(self, datasets: Datasets, train_step: TrainStep) -> None:
        self._datasets = datasets
        self._train_step = train_step
        self._reader = ThreadPoolExecutor(1, "loader")
        self._prefetched: dict[int, Future[Arrays]] = {}  # By the index of the batch's first sample.

    def prefetch(self, first_sample: int) -> None:
        """Starts to read the batches from this sample on."""
        for _ in range(_PREFETCHED_BATCHES):
            if first_sample not in self._prefetched:
                self._prefetched[first_sample] = self._reader.submit(self._read, first_sample)
            first_sample += self._batch_size(first_sample)

    def next_inputs(self, counters: Counters, weights: Arrays) -> StepInputs:
        """Returns the batch that begins at sample `counters.samples`, and starts to read those after it.

        An error in a prefetched batch is raised here, at the step that needs the batch.
        """
        samples = counters.samples
        self.prefetch(samples)
        # Drops the batches of skipped steps.
        self._prefetched = {first: batch for first, batch in self._prefetched.items() if first >= samples}
        inputs = self._prefetched.pop(samples).result()
        self.prefetch(samples + self._batch_size(samples))
        return StepInputs(inputs)

    def skip(self) -> None:
        """Does nothing, since the counters alone decide the next batch."""

    def data_record(self, counters: Counters) -> DataRecord | None:
        """Returns what a checkpoint records about the data: its fingerprint and, in mxla's own order, its position."""
        return self._datasets.record_after(counters.samples)

    def _batch_size(self, first_sample: int) -> int:
        """Returns the size of the global batch that begins at this sample, which varies during a ramp-up."""
        return schedules.batch_size(self._train_step.config.train, first_sample)

    def _read(self, first_sample: int) -> Arrays:
        """Reads this process's rows of the batch that begins at this sample, and puts them on its devices."""
        train_step = self._train_step
        # `local_rows` are those of a full batch, and one in a ramp-up has fewer.
        rows = train_step.local_rows[train_step.local_rows < self._batch_size(first_sample)]
        batch = self._datasets.batch(first_sample + int(row) for row in rows)
        return train_step.place_local(validate_and_fill_batch(batch, train_step.config, None, train_step.objective))


class IteratorBatches:
    """Takes whole global batches from the user's iterable, which must give every process the same ones."""

    def __init__(self, batches: Iterable[Any], train_step: TrainStep, group: ProcessGroup) -> None:
        self._batches = iter(batches)
        self._train_step = train_step
        self._group = group
        self._has_compared = False

    def next_inputs(self, counters: Counters, weights: Arrays) -> StepInputs:
        """Takes and checks the user's next global batch, and puts this process's rows on its devices."""
        config = self._train_step.config
        rows = schedules.batch_size(config.train, counters.samples)
        try:
            batch = validate_and_fill_batch(next(self._batches), config, rows, self._train_step.objective)
        except StopIteration:
            raise InputError(
                f"The batches ran out after step {counters.steps}: give more, or take fewer steps."
            ) from None
        if not self._has_compared or counters.steps % _COMPARE_EVERY == 0:
            assert_same_batch(batch, self._group)
            self._has_compared = True
        return StepInputs(self._train_step.place(batch))

    def skip(self) -> None:
        """Discards the user's next batch, if there is one, for a step that is not taken (`train.skip_steps`)."""
        next(self._batches, None)

    def data_record(self, counters: Counters) -> None:
        """Records nothing: after a resume, the user must skip the batches that were consumed."""


def assert_same_batch(batch: Batch, group: ProcessGroup) -> None:
    """Raises an `InputError` on a process whose batch differs from rank 0's. Every process must call it.

    With different batches, pipeline stages would pair inputs with the wrong labels.
    """
    if group.size > 1:
        checksums = {f"the checksum of the batch's {name}": checksum(array) for name, array in batch.items()}
        group.assert_same("the reading of a batch", checksums, "Give every process the same whole batches.")
