"""A run's native order over its whole length: one blend after another, each going on from the one before."""

import bisect
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mxla.config import Config
from mxla.data.sampling.cutting import cut_into_rows, packs_text
from mxla.data.sampling.native_order import Chain, NativeOrder
from mxla.data.sampling.positions import LostPositionError, Position, continued, remembered
from mxla.data.sampling.rows import Sample, Samples, left_out_of
from mxla.data.sampling.splits import DataSource
from mxla.data.store.stream import Stream
from mxla.errors import InputError


class RowSet(NamedTuple):
    """Rows that are shuffled together."""

    sources: Sequence[DataSource]
    rows: Samples
    weight: float


class Phase(NamedTuple):
    """The samples from `first` on, until `data.weights` changes."""

    first: int
    weights: tuple[float, ...]
    starts: list[Position]


def too_short(name: str, stream: Stream, config: Config) -> InputError:
    return InputError(
        f"{name} has {len(stream)} training tokens, but one sample needs {config.train.seq_len + 1}: "
        "add data, hold out less, or lower train.seq_len."
    )


class Blends:
    """Rows by their index in the run. It begins as a new run does, at the start of every source."""

    size = NativeOrder.size

    def __init__(self, config: Config, sources: Sequence[DataSource]) -> None:
        self._config, self._sources = config, sources
        self._sets = functools.cache(self._cut)
        self._order = functools.cache(self._blend)
        self._idle: list[Position] = []  # In files that only earlier runs have read.
        self._generation = 0  # The blends before this one, in this run and in those that it started from.
        self.phases = [self._first_phase(config.data.weights)]

    @property
    def sets(self) -> list[RowSet]:
        """Those of the latest blend."""
        return self._sets(self.phases[-1].weights)

    def row(self, index: int) -> Sample:
        number = self._phase_of(index)
        return self._order(number).row(index - self.phases[number].first)

    def sources_of(self, index: int) -> Sequence[DataSource]:
        number = self._phase_of(index)
        first, weights, _ = self.phases[number]
        return self._sets(weights)[self._order(number).locate(index - first)[0]].sources

    def counts(self, samples: int) -> list[int]:
        """The samples that each of `sets` gives from the start of the latest blend until so many are consumed."""
        return self._order(len(self.phases) - 1).counts(max(samples - self.phases[-1].first, 0))

    def positions(self, samples: int) -> list[Position]:
        """Where every source that this run or an earlier one has read stands after so many samples."""
        now = self._order(len(self.phases) - 1).positions(samples - self.phases[-1].first)
        return remembered(self._idle, now)

    def record(self, samples: int) -> dict[str, Any]:
        """What `resume` and a later run's `follow` need."""
        phases = [{**x._asdict(), "starts": list(map(dataclasses.asdict, x.starts))} for x in self.phases]
        positions = list(map(dataclasses.asdict, self.positions(samples)))
        return {"phases": phases, "positions": positions, "generation": self._generation}

    def resume(self, record: Mapping[str, Any] | None, weights: tuple[float, ...], samples: int) -> None:
        """Goes on after so many samples of a checkpoint with these weights. mxla 0.1's have no record."""
        self._order.cache_clear()
        self._idle, self._generation = [], 0
        self.phases = [self._first_phase(weights)]
        if record:
            self._idle = list(map(Position.restored, record["positions"]))
            self._generation = record["generation"]
            self.phases = [
                Phase(x["first"], tuple(x["weights"]), list(map(Position.restored, x["starts"])))
                for x in record["phases"]
            ]
        if weights != self._config.data.weights:
            self._begin(samples, self.positions(samples), self._generation + 1, ())

    def follow(self, first: int, before: Sequence[Position], generation: int, names: Sequence[str]) -> None:
        """Begins at the sample `first`, from another run's positions in its sources, which had these names."""
        self._order.cache_clear()
        self.phases = []
        self._begin(first, before, generation + 1, names)

    def _begin(self, first: int, before: Sequence[Position], generation: int, names: Sequence[str]) -> None:
        weights, salt = self._config.data.weights, f"+{generation}"
        fresh = self._first_phase(weights).starts
        try:
            starts = continued(fresh, before, salt)
        except LostPositionError as error:
            name = self._sets(weights)[error.number].sources[0].name
            raise InputError(
                f"{name} has been read in part ({error.old.place:,} of {error.old.size:,} rows), and is now cut into "
                "other rows, so samples would repeat. Keep train.seq_len, the packing, the validation split and its "
                "files as they were, or start a run with data.keep_positions=false, which accepts that."
            ) from None
        for number, own in enumerate(self._sets(weights)):
            # A source that was edited is a new one, but the old shuffle would bring much the same rows again.
            if starts[number] is fresh[number] and any(source.name in names for source in own.sources):
                starts[number] = dataclasses.replace(fresh[number], key=fresh[number].key + salt)
        self._idle, self._generation = list(before), generation
        self.phases.append(Phase(first, weights, starts))

    def _phase_of(self, index: int) -> int:
        if index < self.phases[0].first:
            raise InputError(f"Sample {index:,} was taken by the run that this one started from: look in that run.")
        return bisect.bisect_right(self.phases, index, key=lambda phase: phase.first) - 1

    def _blend(self, number: int) -> NativeOrder:
        _, weights, starts = self.phases[number]
        sets = self._sets(weights)
        return NativeOrder([x.rows for x in sets], [x.weight for x in sets], starts)

    def _first_phase(self, weights: tuple[float, ...]) -> Phase:
        config, starts = self._config, []
        for number, (sources, rows, _) in enumerate(self._sets(weights)):
            files = Stream.joined(source.stream for source in sources).inputs()
            window = config.train.seq_len if packs_text(sources[0].stream, config) else None
            cut = f"{config.model.family} {config.train.seq_len} {config.data.packing}"
            if sources[-1].stream.supervised:
                cut += f" {config.data.pack_tokens}"
            starts.append(Position(files, cut, window, rows.size, f"{config.train.seed}:{number}"))
        return Phase(0, weights, starts)

    def _cut(self, weights: tuple[float, ...]) -> list[RowSet]:
        sources = self._sources
        if weights or len(sources) == 1:
            shares = weights or (1,)
            return [RowSet([x], self._whole_rows(x.name, [x]), share) for x, share in zip(sources, shares, strict=True)]
        if self._config.data.reader_version == 1:
            return [self._one_corpus()]
        # A padded last row, so that many small sources lose no more text than one large one.
        found = [(x, cut_into_rows(x.stream, self._config, partial=True)) for x in sources]
        if not any(rows.size for _, rows in found):
            self._whole_rows(sources[0].name, sources[:1])  # It says why.
        return [RowSet([source], rows, rows.size) for source, rows in found if rows.size]

    def _one_corpus(self) -> RowSet:
        """mxla 0.1 joined sources without weights: all the text, and then all the conversations."""
        kinds = [[x for x in self._sources if x.stream.supervised == kind] for kind in (False, True)]
        rows = Chain([self._whole_rows("The data", kind) for kind in kinds if kind])
        return RowSet(kinds[0] + kinds[1], rows, 1)

    def _whole_rows(self, name: str, sources: Sequence[DataSource]) -> Samples:
        stream = Stream.joined(source.stream for source in sources)
        rows = cut_into_rows(stream, self._config, partial=False)
        if rows.size:
            return rows
        for facts in left_out_of(rows):
            raise InputError(
                f"{name} has no example that fits in {facts.setting}={facts.limit}: the longest needs {facts.longest}."
            )
        raise too_short(name, stream, self._config)
