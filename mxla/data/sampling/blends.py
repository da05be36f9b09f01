"""The native sample order over a whole run: a sequence of blends, each continuing where the one before stopped.

The native order is mxla's own (`data.order=native`), as opposed to Megatron's, and `Datasets` reads its samples from
here. A blend mixes the sources (`data.paths`) by their weights, like Megatron's BlendedDataset. A row is one sample,
and a `Position` says how far a source's endless sequence of shuffled epochs has been read.

A new blend, here also called a phase, begins when a stage changes `data.weights`. A stage that changes the sources or
the sequence length begins the order anew from their positions, as does a run that starts from another run's checkpoint.
"""

import bisect
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from mxla.config import Config
from mxla.data.sampling.builder import SampleBuilder
from mxla.data.sampling.held_out import is_sampled
from mxla.data.sampling.native_order import ConcatSamples, NativeOrder
from mxla.data.sampling.positions import (
    LostPositionError,
    Position,
    PositionRecord,
    continue_positions,
    with_unused_positions,
)
from mxla.data.sampling.rows import Sample, Samples, left_out_of
from mxla.data.sampling.splits import DataSource
from mxla.data.store.stream import Stream
from mxla.errors import InputError


class RowSet(NamedTuple):
    """Rows that are shuffled together, with the sources that they are cut from and their weight in the blend."""

    sources: Sequence[DataSource]
    rows: Samples
    weight: float


class Phase(NamedTuple):
    """One blend: the run's samples from `first` on, until `data.weights` changes."""

    first: int
    weights: tuple[float, ...]
    starts: list[Position]  # Where each row set stands when the phase begins.


class PhaseRecord(TypedDict):
    """A `Phase` as a checkpoint stores it in JSON, with the same fields."""

    first: int
    weights: Sequence[float]
    starts: list[PositionRecord]


class OrderRecord(TypedDict):
    """The state of the native order, as a checkpoint stores it in JSON."""

    phases: list[PhaseRecord]  # This run's blends, oldest first. A resume rebuilds the order from them.
    positions: list[PositionRecord]  # How far each source has been read. A run that starts from this one goes on there.
    generation: int  # How often the order has begun anew: at a change of weights, or at a start from a saved model.


def too_short(name: str, stream: Stream, config: Config) -> InputError:
    """Returns the error for a source that has fewer tokens than one sample needs."""
    return InputError(
        f"{name} has {len(stream)} training tokens, but one sample needs {config.train.seq_len + 1}: "
        "add data, hold out less, or lower train.seq_len."
    )


class Blends:
    """Looks up a run's training rows by their index.

    Every source is at its start, unless `resume` or `continue_from` moves it to where a checkpoint left it.
    `longest` is the longest `train.seq_len` of any later stage.
    """

    size = NativeOrder.size  # The order is endless, so this is only a bound on the index.

    def __init__(self, builder: SampleBuilder, sources: Sequence[DataSource], longest: int = 0) -> None:
        self._builder = builder
        self._longest = longest
        self._config = builder.config
        self._sources = sources
        self._sets_for = functools.cache(self._build_sets)
        self._order_of = functools.cache(self._build_order)
        self._earlier_positions: list[Position] = []  # In files that only earlier runs have read.
        # The number of blends before this one, in this run and in those that it started from. It is added to the seed
        # of a source that needs a new shuffle.
        self._generation = 0
        self.phases = [self._first_phase(self._config.data.weights)]

    @property
    def sets(self) -> list[RowSet]:
        """The row sets of the latest blend."""
        return self._sets_for(self.phases[-1].weights)

    def row(self, index: int) -> Sample:
        """Returns the run's sample of this index, from the blend that was in force there."""
        number = self._phase_of(index)
        return self._order_of(number).row(index - self.phases[number].first)

    def sources_of(self, index: int) -> Sequence[DataSource]:
        """Returns the sources of the row set that gives the sample of this index."""
        number = self._phase_of(index)
        first, weights, _ = self.phases[number]
        set_index, _ = self._order_of(number).locate(index - first)
        return self._sets_for(weights)[set_index].sources

    def counts(self, samples: int) -> list[int]:
        """Counts the samples that each of `sets` gives, from the latest blend's start to the run's `samples`."""
        return self._order_of(len(self.phases) - 1).counts(max(samples - self.phases[-1].first, 0))

    def positions(self, samples: int) -> list[Position]:
        """Returns the position, after `samples` samples, of every source that this run or an earlier one read."""
        now = self._order_of(len(self.phases) - 1).positions(samples - self.phases[-1].first)
        return with_unused_positions(self._earlier_positions, now)

    def record(self, samples: int) -> OrderRecord:
        """Returns what a checkpoint stores after `samples` samples, for `resume` and a later run's `continue_from`."""
        phases = [
            PhaseRecord(first=phase.first, weights=phase.weights, starts=[start.to_record() for start in phase.starts])
            for phase in self.phases
        ]
        positions = [position.to_record() for position in self.positions(samples)]
        return OrderRecord(phases=phases, positions=positions, generation=self._generation)

    def resume(self, record: OrderRecord | None, weights: tuple[float, ...], samples: int) -> None:
        """Continues from a checkpoint that was saved after `samples` samples, when `data.weights` was `weights`.

        If the config has other weights, a new blend begins there. Checkpoints of mxla 0.1 have no `record`.
        """
        self._order_of.cache_clear()
        self._earlier_positions = []
        self._generation = 0
        self.phases = [self._first_phase(weights)]
        if record:
            self._earlier_positions = list(map(Position.from_record, record["positions"]))
            self._generation = record["generation"]
            self.phases = [
                Phase(phase["first"], tuple(phase["weights"]), list(map(Position.from_record, phase["starts"])))
                for phase in record["phases"]
            ]
        if weights != self._config.data.weights:
            self._add_phase(samples, self.positions(samples), generation=self._generation + 1)

    def start_afresh(self, first_sample: int) -> None:
        """Begins a run that starts from a saved model at the index `first_sample`, with every source at its start."""
        self.continue_from(positions=(), first_sample=first_sample)

    def continue_from(
        self, positions: Sequence[Position], *, first_sample: int, generation: int = 0, source_names: Sequence[str] = ()
    ) -> None:
        """Begins a run at the index `first_sample`, with each source past what another run has read of it.

        `positions` and `generation` are those in that run's `OrderRecord`, and `source_names` is its `data.paths`.
        Raises `InputError` if a source that was left within its first epoch is now cut into other rows, unless both
        the old rows and the new are packed text.
        """
        self._order_of.cache_clear()
        self.phases = []
        self._add_phase(first_sample, positions, generation=generation + 1, old_names=source_names)

    def repeating_early(self, samples: int) -> list[str]:
        """Returns the sources that the run's `samples` take into a new epoch, after rows of another cut were read."""
        phase = self.phases[-1]
        if not any(start.earlier for start in phase.starts):
            return []
        ends = self._order_of(len(self.phases) - 1).positions(max(samples - phase.first, 0))
        sets = zip(self.sets, phase.starts, ends, strict=True)
        return [row_set.sources[0].name for row_set, start, end in sets if start.earlier and end.place > end.size]

    def continued_sources(self) -> list[str]:
        """Returns the names of the sources that the latest blend does not read from their start."""
        starts = zip(self.sets, self.phases[-1].starts, strict=True)
        return [row_set.sources[0].name for row_set, start in starts if start.is_past_start]

    def _add_phase(
        self, first: int, before: Sequence[Position], *, generation: int, old_names: Sequence[str] = ()
    ) -> None:
        """Appends a phase that starts at sample `first`, with each row set moved past what `before` has read.

        `old_names` names the sources of the run that the positions `before` come from, if that is another run.
        """
        weights = self._config.data.weights
        salt = f"+{generation}"  # Appended to a shuffle's seed, to get one that no earlier blend had.
        fresh = self._first_phase(weights).starts
        try:
            starts = continue_positions(fresh, before, salt)
        except LostPositionError as error:
            name = self._sets_for(weights)[error.number].sources[0].name
            raise InputError(
                f"{name} has been read in part ({error.old.place:,} of {error.old.size:,} rows), and is now cut into "
                "other rows, so samples would repeat. Keep train.seq_len, the packing, the validation split and its "
                "files as they were, or start a run with data.keep_positions=false, which accepts that."
            ) from None
        for set_index, row_set in enumerate(self._sets_for(weights)):
            # `continue_positions` returns the very object from `fresh` if nobody has read the set's files.
            is_unread = starts[set_index] is fresh[set_index]
            # Unread files under an old name were edited. The old shuffle would bring much the same rows again.
            if is_unread and any(source.name in old_names for source in row_set.sources):
                starts[set_index] = dataclasses.replace(fresh[set_index], key=fresh[set_index].key + salt)
        self._earlier_positions = list(before)
        self._generation = generation
        self.phases.append(Phase(first, weights, starts))

    def _phase_of(self, index: int) -> int:
        """Returns the number of the phase that holds the sample of this index."""
        if index < self.phases[0].first:
            raise InputError(f"Sample {index:,} was taken by the run that this one started from: look in that run.")
        return bisect.bisect_right(self.phases, index, key=lambda phase: phase.first) - 1

    def _build_order(self, number: int) -> NativeOrder:
        """Builds the sample order of the phase of this number."""
        _, weights, starts = self.phases[number]
        sets = self._sets_for(weights)
        return NativeOrder([row_set.rows for row_set in sets], [row_set.weight for row_set in sets], starts)

    def _first_phase(self, weights: tuple[float, ...]) -> Phase:
        """Returns the phase in which every row set is at its start."""
        config = self._config
        starts = []
        for set_index, (sources, rows, _) in enumerate(self._sets_for(weights)):
            files = Stream.joined(source.stream for source in sources).inputs()
            # `window` is a row's length if rows are windows of packed text. `cut` sums up the settings that decide the
            # rows, so that a later run can tell whether it has the same ones. `key` seeds the shuffle. Checkpoints
            # store both strings, so their formats must not change.
            window = config.train.seq_len if self._builder.packs_text(sources[0].stream) else None
            cut = f"{config.model.family} {config.train.seq_len} {config.data.packing}"
            if sources[-1].stream.supervised:
                cut += f" {config.data.pack_tokens}"
            if any(is_sampled(source.stream) for source in sources):
                cut += f" {config.data.validation_seed}"
            key = f"{config.train.seed}:{set_index}"
            group = max(-(-self._longest // window), 1) if window else 1
            starts.append(Position(files=files, cut=cut, window=window, size=rows.size, key=key, group=group))
        return Phase(first=0, weights=weights, starts=starts)

    def _build_sets(self, weights: tuple[float, ...]) -> list[RowSet]:
        """Cuts the sources into row sets. Without weights, each is weighted by its number of rows."""
        sources = self._sources
        if weights or len(sources) == 1:
            shares = weights or (1,)
            return [
                RowSet([source], self._whole_rows(source.name, [source]), share)
                for source, share in zip(sources, shares, strict=True)
            ]
        if self._config.data.reader_version == 1:  # The run began under mxla 0.1, and keeps that release's samples.
            return [self._one_corpus()]
        # `partial` keeps each source's last row, padded, so that many small sources lose no more text than a large one.
        cut_sources = [(source, self._builder.cut_into_rows(source.stream, partial=True)) for source in sources]
        if not any(rows.size for _, rows in cut_sources):
            self._whole_rows(sources[0].name, sources[:1])  # Raises an error that says why.
        return [RowSet([source], rows, rows.size) for source, rows in cut_sources if rows.size]

    def _one_corpus(self) -> RowSet:
        """Joins sources without weights as mxla 0.1 did: all the text, and then all the conversations."""
        text = [source for source in self._sources if not source.stream.supervised]
        conversations = [source for source in self._sources if source.stream.supervised]
        rows = ConcatSamples([self._whole_rows("The data", group) for group in (text, conversations) if group])
        return RowSet(text + conversations, rows, weight=1)

    def _whole_rows(self, name: str, sources: Sequence[DataSource]) -> Samples:
        """Cuts the joined sources into full rows, and raises `InputError` if there is none."""
        stream = Stream.joined(source.stream for source in sources)
        rows = self._builder.cut_into_rows(stream, partial=False)
        if rows.size:
            return rows
        if left_out := left_out_of(rows):
            facts = left_out[0]
            raise InputError(
                f"{name} has no example that fits in {facts.setting}={facts.limit}: the longest needs {facts.longest}."
            )
        raise too_short(name, stream, self._config)
