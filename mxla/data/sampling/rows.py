"""A sample is a row of at most `seq_len` targets. Here a stream is cut into rows, and rows become a batch."""

import bisect
import collections
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from mxla.config.run import DataConfig
from mxla.data.store.index_cache import Arrays, cached
from mxla.data.store.stream import Stream
from mxla.errors import InputError

type Batch = dict[str, np.ndarray]

_log = logging.getLogger(__name__)


class Sample(NamedTuple):
    tokens: np.ndarray
    labels: np.ndarray
    live: np.ndarray  # Whether a label counts.
    ends: np.ndarray  # Whether a token is the last of its document.
    others: Mapping[str, Any] = {}  # The inputs of the model's family, whole.


class Samples(Protocol):
    @property
    def size(self) -> int: ...

    def row(self, index: int) -> Sample: ...


def as_batch(rows: Sequence[Sample], length: int, config: DataConfig) -> Batch:
    """Short rows are filled with zeros, which are masked by their position."""
    tokens, labels = np.zeros((2, len(rows), length), np.int32)
    live, ends = np.zeros((2, len(rows), length), bool)
    for index, row in enumerate(rows):
        for whole, part in zip((tokens, labels, live, ends), row[:4], strict=True):
            whole[index, : len(part)] = part
    opens, places = np.pad(ends[:, :-1], [(0, 0), (1, 0)]), np.arange(length, dtype=np.int32)
    resets = opens & (config.isolate_documents if config.reset_positions is None else config.reset_positions)
    positions = places - np.maximum.accumulate(resets * places, axis=1)
    batch: Batch = {"tokens": tokens, "labels": labels, "loss_mask": live.astype(np.float32), "positions": positions}
    batch["padding"] = places >= np.array([len(row.tokens) for row in rows], np.int32)[:, None]
    batch |= {name: np.stack([row.others[name] for row in rows]) for name in (rows[0].others if rows else ())}
    return batch | ({"documents": opens.cumsum(axis=1, dtype=np.int32)} if config.isolate_documents else {})


def window(ids: np.ndarray, ends: np.ndarray, length: int, mask_end_loss: bool) -> Sample:
    """Each token's label is the next, also across documents."""
    tokens, ends = ids[:length], ends[:length]
    live = np.arange(len(tokens)) < len(ids) - 1
    return Sample(tokens, ids[1:], live & ~ends if mask_end_loss else live, ends)


class PackedText:
    """Text packed without gaps: the stream cut into windows of `length + 1` tokens that overlap by one."""

    def __init__(self, stream: Stream, length: int, mask_end_loss: bool, *, partial: bool) -> None:
        self._stream, self._length, self._mask_end_loss = stream, length, mask_end_loss
        self.size = (max(len(stream) - 1, 0) + (length - 1) * partial) // length

    def row(self, index: int) -> Sample:
        span = index * self._length, (index + 1) * self._length + 1
        ids, ends = self._stream.read(*span), self._stream.ends(*span, by_index=True)
        return window(ids, ends, self._length, self._mask_end_loss)


class Overlong(NamedTuple):
    """Examples that are too long for a setting."""

    name: str
    examples: int
    setting: str
    limit: int
    longest: int
    truncated: int  # Of those examples. The others are left out.


def overlong(name: str, setting: str, limit: int, sizes: np.ndarray, policy: str, truncated: int = 0) -> list[Overlong]:
    """The facts of the examples of these sizes, if there are any. Raises if `data.overlong` does not allow them."""
    if not len(sizes):
        return []
    if policy == "refuse":
        raise InputError(
            f"{name} has {len(sizes):,} examples that do not fit in {setting}={limit}; the longest needs "
            f"{sizes.max()}. Raise {setting} if the model allows it, or set data.overlong to drop or truncate."
        )
    return [Overlong(name, len(sizes), setting, limit, int(sizes.max()), truncated)]


def left_out_of(rows: Samples) -> list[Overlong]:
    """Only rows of whole examples have any that do not fit."""
    return getattr(rows, "left_out", [])


def report_overlong(rows: Samples) -> None:
    for name, examples, setting, limit, longest, truncated in left_out_of(rows):
        fate = f"{truncated} are truncated, and the others left out" if truncated else "are left out"
        fate = "are truncated" if truncated == examples else fate
        text = "%s: %d examples do not fit in %s=%d and %s; the longest needs %d"
        _log.warning(text, name, examples, setting, limit, fate, longest)


class Chunks:
    """Documents cut into chunks of a size, of which each document's last may be shorter."""

    def __init__(self, edges: np.ndarray, size: int) -> None:
        self.edges, self._size = edges, size
        self.firsts = np.append(0, (-(-np.diff(edges) // size)).cumsum())  # By document, and then their count.
        self.count = int(self.firsts[-1])

    def documents(self, numbers: Any) -> Any:
        return self.firsts.searchsorted(numbers, "right") - 1

    def spans(self, numbers: Any, reach: int) -> tuple[Any, Any]:
        """Where each starts, and where `reach` tokens from there stop, or its document does."""
        documents = self.documents(numbers)
        starts = self.edges[documents] + (numbers - self.firsts[documents]) * self._size
        return starts, np.minimum(starts + reach, self.edges[documents + 1])


class PackedExamples:
    """Rows of whole examples, or of one document each. A long document takes several rows; an example cannot."""

    def __init__(self, stream: Stream, length: int, *, fill: int, policy: str = "refuse") -> None:
        """Pieces share a row up to `fill` tokens, so with 1 each has its own."""
        self._stream = stream
        truncate = policy == "truncate"
        key = ["pieces by fill", stream.identity(by_content=False), length, fill, truncate]
        self._spans, self._rows, long, kept = cached(key, 4, lambda: _pieces(stream, length, fill, truncate))
        self.size = len(self._rows) - 1
        name = stream.parts[0].file.name if stream.parts else ""
        self.left_out = overlong(name, "train.seq_len", length, long, policy, int(kept.sum()))

    def row(self, index: int) -> Sample:
        pieces = []
        for start, stop in self._spans[self._rows[index] : self._rows[index + 1]].tolist():
            ids = self._stream.read(start, stop)
            pieces.append(
                (ids[:-1], ids[1:], self._stream.trained(start + 1, stop), np.arange(start + 2, stop + 1) == stop)
            )
        tokens, labels, live, ends = map(np.concatenate, zip(*pieces, strict=True))
        return Sample(tokens, labels, live, ends)


def _pieces(stream: Stream, length: int, fill: int, truncate: bool) -> Arrays:
    """The spans of tokens, each row's first span, the sizes of the examples that are too long, and which are kept."""
    edges = stream.document_edges()
    starts, targets = edges[:-1], np.diff(edges) - 1
    long = (targets > length) & stream.supervised
    counts = np.where(long, 0, -(-targets // length))
    if truncate:  # An example is still left out if its first trained token lies past the cut.
        counts[long] = [stream.trained(start + 1, start + 1 + length).any() for start in starts[long].tolist()]
    within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    starts = np.repeat(starts, counts) + within * length
    spans = np.stack([starts, np.minimum(starts + length + 1, np.repeat(edges[1:], counts))], axis=1)
    sizes = np.minimum(spans[:, 1] - spans[:, 0] - 1, fill)
    rows = best_fit(sizes, fill) if fill > 1 else np.arange(len(spans))
    firsts = np.append(0, np.bincount(rows).cumsum())
    return spans[np.argsort(rows, kind="stable")], firsts, targets[long], counts[long]


def best_fit(sizes: np.ndarray, length: int) -> np.ndarray:
    """A row for each size: from the largest down, the fullest row that has room."""
    mixed = np.random.RandomState(0).permutation(len(sizes))  # So that a file's neighbours do not share rows.
    order = mixed[np.argsort(-sizes[mixed], kind="stable")]
    rooms: list[int] = []  # The amounts of room that some row has, sorted.
    having: dict[int, list[int]] = collections.defaultdict(list)
    rows, count = np.empty(len(sizes), np.int64), 0
    for index, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        if (place := bisect.bisect_left(rooms, size)) == len(rooms):
            row, room, count = count, length, count + 1
        else:
            row = having[room := rooms[place]].pop()
            if not having[room]:
                del rooms[place]
        rows[index] = row
        if not having[room - size]:
            bisect.insort(rooms, room - size)
        having[room - size].append(row)
    return rows
