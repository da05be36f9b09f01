"""Reads the coming batches in the background and sends them to the devices."""

from concurrent.futures import Future, ThreadPoolExecutor

from mxla.config import schedules
from mxla.data.sampling.datasets import Datasets
from mxla.runtime.blocks import Arrays
from mxla.training.batches import validate_and_fill_batch
from mxla.training.train_step import TrainStep

_AHEAD = 2


class Loader:
    """A batch depends only on the samples before it, so reading ahead leaves nothing to save."""

    def __init__(self, data: Datasets, program: TrainStep) -> None:
        self._data, self._program = data, program
        self._reader = ThreadPoolExecutor(1, "loader")
        self._coming: dict[int, Future[Arrays]] = {}

    def look_ahead(self, samples: int) -> None:
        """Starts on the batches that follow so many samples."""
        for _ in range(_AHEAD):
            if samples not in self._coming:
                self._coming[samples] = self._reader.submit(self._read, samples)
            samples += schedules.batch_size(self._program.config.train, samples)

    def take(self, samples: int) -> Arrays:
        """A fault in a batch is raised here, at its own step."""
        self.look_ahead(samples)
        self._coming = {first: batch for first, batch in self._coming.items() if first >= samples}  # After a skip.
        inputs = self._coming.pop(samples).result()
        self.look_ahead(samples + schedules.batch_size(self._program.config.train, samples))
        return inputs

    def _read(self, samples: int) -> Arrays:
        program = self._program
        own = program.own_rows[program.own_rows < schedules.batch_size(program.config.train, samples)]
        return program.place_own(
            validate_and_fill_batch(self._data.batch(samples + int(row) for row in own), program.config, None)
        )
