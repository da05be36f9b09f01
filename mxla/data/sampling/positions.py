"""How far a run has read each source, and how a later run or blend goes on from there.

A source's rows are shuffled anew for each epoch, so a position is a place in that endless sequence. A later run that
cuts the source into the same rows takes over the position. One that cuts packed text otherwise, as for another
`train.seq_len`, shuffles its own rows, and in their first epoch passes over those that hold a token read before.
"""

import bisect
import dataclasses
import functools
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from mxla.data.sampling.shuffles import permute, permute_many

_BLOCK = 4096  # Places that are searched for unread rows at a time.


@dataclasses.dataclass(frozen=True)
class Position:
    """A place in the shuffled epochs of a set of rows. Checkpoints store it."""

    files: tuple[tuple[str, int, int], ...]  # In order: each raw file's fingerprint, and the range of its tokens.
    cut: str  # The settings that cut those tokens into rows.
    window: int | None  # A row's length, if the rows are packed text.
    size: int  # Rows in an epoch.
    key: str  # Of the shuffle.
    place: int = 0
    earlier: tuple["Position", ...] = ()  # In other rows of these files. The first epoch leaves out what they read.

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        """Rebuilds a position from the JSON of `dataclasses.asdict`."""
        files = tuple(tuple(file) for file in stored["files"])
        return cls(**{**stored, "files": files, "earlier": tuple(map(cls.restored, stored["earlier"]))})

    @property
    def fingerprints(self) -> set[str]:
        return {fingerprint for fingerprint, _, _ in self.files}

    @property
    def rows(self) -> tuple[Any, ...]:
        """A key that is equal for two positions exactly when they count the same rows."""
        return self.files, self.cut, self.size

    def epoch_key(self, epoch: int) -> str:
        return f"{self.key}:{epoch}"


class LostPositionError(Exception):
    """The row set `number` is cut anew, and cannot skip the rows that the position `old` has read."""

    def __init__(self, number: int, old: Position) -> None:
        self.number = number
        self.old = old


def continued(fresh: Sequence[Position], before: Sequence[Position], salt: str) -> list[Position]:
    """Moves each `fresh` position past what the positions `before` (oldest first) have read of its files.

    `salt` gives rows that are cut anew a shuffle that no earlier run had.
    """
    starts = []
    taken: set[int] = set()  # A source may be named twice, and then has two positions.
    wanted = {position.rows for position in fresh}
    holders: dict[str, list[int]] = {}  # By a file's fingerprint: which of `before` have it.
    for number, old in enumerate(before):
        for fingerprint in old.fingerprints:
            holders.setdefault(fingerprint, []).append(number)
    for position in fresh:
        related = sorted({number for file in position.fingerprints for number in holders.get(file, ())})
        same = next((n for n in related if before[n].rows == position.rows and n not in taken), None)
        if not related:
            starts.append(position)
        elif same is not None and all(before[n].rows in wanted for n in related if n > same):
            taken.add(same)
            starts.append(before[same])
        else:
            for old in (before[n] for n in related):
                if 0 < old.place < old.size and not (old.window and position.window):
                    raise LostPositionError(len(starts), old)
            earlier = _within_an_epoch([before[n] for n in related]) if position.window else ()
            starts.append(dataclasses.replace(position, key=position.key + salt, earlier=earlier))
    return starts


def _within_an_epoch(positions: Sequence[Position]) -> tuple[Position, ...]:
    """Returns the positions in packed text that are in mid-epoch, among these and their `earlier` ones."""
    flattened = []
    for position in positions:
        flattened += [dataclasses.replace(old, earlier=()) for old in (*position.earlier, position)]
    return tuple(dict.fromkeys(old for old in flattened if old.window and old.place % old.size))


def remembered(before: Sequence[Position], now: Sequence[Position]) -> list[Position]:
    """Returns the positions `now`, after those of `before` in files that are not being read.

    A later stage of training may return to such files.
    """
    files = {fingerprint for position in now for fingerprint in position.fingerprints}
    return [*(position for position in before if not position.fingerprints <= files), *now]


class RowOrder:
    """The shuffled, endless order of a set's rows from the position `start` on."""

    def __init__(self, start: Position) -> None:
        self._start = start
        self._unread_before = [0]  # The unread rows before each block of places searched so far.
        self._unread_in = functools.lru_cache(maxsize=4)(self._search_block)
        self._lock = threading.Lock()  # The loader reads ahead while the trainer saves.

    def row(self, taken: int) -> int:
        """Returns the row that comes once `taken` samples have been taken."""
        start = self._start
        epoch, place = divmod(self._place(taken), start.size)
        return permute(place, start.size, start.epoch_key(epoch))

    def position(self, taken: int) -> Position:
        """Returns the position once `taken` samples have been taken."""
        place = self._place(taken)
        earlier = self._start.earlier if place < self._start.size else ()
        return dataclasses.replace(self._start, place=place, earlier=earlier)

    def _place(self, taken: int) -> int:
        """Returns the place of the next row after `taken` samples, skipping rows that earlier runs read."""
        start = self._start
        counts = self._unread_before
        if not start.earlier:
            return start.place + taken
        with self._lock:
            while counts[-1] <= taken and start.place + (len(counts) - 1) * _BLOCK < start.size:
                counts.append(counts[-1] + len(self._unread_in(len(counts) - 1)))
            if taken >= counts[-1]:
                return start.size + taken - counts[-1]
            block = bisect.bisect_right(counts, taken) - 1
            return int(self._unread_in(block)[taken - counts[block]])

    def _search_block(self, block: int) -> np.ndarray:
        """Returns the places in this block of the first epoch whose rows hold no token read before."""
        start = self._start
        first = start.place + block * _BLOCK
        places = np.arange(first, min(first + _BLOCK, start.size))
        rows = permute_many(places, start.size, start.epoch_key(0))
        read = np.zeros(len(rows), bool)
        for old in start.earlier:
            read |= _was_read(rows, start, old)
        return places[~read]


def _was_read(rows: np.ndarray, new: Position, old: Position) -> np.ndarray:
    """Whether each of these rows of `new` overlaps one that `old` has given in its present epoch."""
    assert new.window and old.window
    epoch, rows_read = divmod(old.place, old.size)
    read = np.zeros(len(rows), bool)
    for begin, end, shift in _joined(_common_spans(new, old)):
        low = np.maximum(rows * new.window, begin)
        high = np.minimum((rows + 1) * new.window, end)
        old_rows = (low + shift) // old.window
        last = np.minimum((high - 1 + shift) // old.window, old.size - 1)
        while (undecided := (low < high) & (old_rows <= last) & ~read).any():
            read[undecided] = (
                permute_many(old_rows[undecided], old.size, old.epoch_key(epoch), inverse=True) < rows_read
            )
            old_rows += 1
    return read


def _joined(spans: Iterable[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """Merges the spans of files that follow each other in both row sets."""
    merged: list[tuple[int, int, int]] = []
    for begin, end, shift in spans:
        if merged and merged[-1][1:] == (begin, shift):
            begin = merged.pop()[0]
        merged.append((begin, end, shift))
    return merged


def _common_spans(new: Position, old: Position) -> Iterator[tuple[int, int, int]]:
    """Yields each range of `new`'s tokens that `old` has too, and the shift from `new`'s offsets to `old`'s."""
    in_old = {}
    offset = 0
    for fingerprint, start, stop in old.files:
        in_old[fingerprint] = start, stop, offset - start
        offset += stop - start
    offset = 0
    for fingerprint, start, stop in new.files:
        if fingerprint in in_old:
            old_start, old_stop, old_shift = in_old[fingerprint]
            shift = offset - start
            yield max(start, old_start) + shift, min(stop, old_stop) + shift, old_shift - shift
        offset += stop - start
