"""A sample is a row of at most `seq_len` targets. Here a stream is cut into rows, and rows become a batch."""

import bisect
import collections
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from mxla.config.run import DataConfig
from mxla.data.index_cache import Arrays, cached
from mxla.data.stream import Stream

type Batch = dict[str, np.ndarray]

_log = logging.getLogger(__name__)


class Row(NamedTuple):
    tokens: np.ndarray
    labels: np.ndarray
    live: np.ndarray  # Whether a label counts.
    ends: np.ndarray  # Whether a token is the last of its document.
    others: Mapping[str, Any] = {}  # The inputs of the model's family, whole.


class Rows(Protocol):
    @property
    def size(self) -> int: ...

    def row(self, index: int) -> Row: ...


def as_batch(rows: Sequence[Row], length: int, config: DataConfig) -> Batch:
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


def window(ids: np.ndarray, ends: np.ndarray, length: int, mask_end_loss: bool) -> Row:
    """Each token's label is the next, also across documents."""
    tokens, ends = ids[:length], ends[:length]
    live = np.arange(len(tokens)) < len(ids) - 1
    return Row(tokens, ids[1:], live & ~ends if mask_end_loss else live, ends)


class Windows:
    """Text packed without gaps: the stream cut into windows of `length + 1` tokens that overlap by one."""

    def __init__(self, stream: Stream, length: int, mask_end_loss: bool, *, partial: bool) -> None:
        self._stream, self._length, self._mask_end_loss = stream, length, mask_end_loss
        self.size = (max(len(stream) - 1, 0) + (length - 1) * partial) // length

    def row(self, index: int) -> Row:
        span = index * self._length, (index + 1) * self._length + 1
        ids, ends = self._stream.read(*span), self._stream.ends(*span, by_index=True)
        return window(ids, ends, self._length, self._mask_end_loss)


class LeftOut(NamedTuple):
    """Examples that are too long for a setting."""

    examples: int
    setting: str
    limit: int
    longest: int


def left_out(name: str, setting: str, limit: int, sizes: np.ndarray) -> list[LeftOut]:
    found = [LeftOut(len(sizes), setting, limit, int(sizes.max()))] if len(sizes) else []
    for facts in found:
        _log.warning("%s: %d examples do not fit in %s=%d and are left out; the longest needs %d", name, *facts)
    return found


def left_out_of(rows: Rows) -> list[LeftOut]:
    """Only rows of whole examples leave any out."""
    return getattr(rows, "left_out", [])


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


class Pieces:
    """Rows of whole examples, or of one document each. A long document takes several rows; an example cannot."""

    def __init__(self, stream: Stream, length: int, *, packing: bool) -> None:
        self._stream = stream
        key = ["pieces", stream.identity(by_content=False), length, packing]
        self._spans, self._rows, long = cached(key, 3, lambda: _pieces(stream, length, packing))
        self.size = len(self._rows) - 1
        self.left_out = left_out(stream.parts[0].file.name if stream.parts else "", "train.seq_len", length, long)

    def row(self, index: int) -> Row:
        pieces = []
        for start, stop in self._spans[self._rows[index] : self._rows[index + 1]].tolist():
            ids = self._stream.read(start, stop)
            pieces.append(
                (ids[:-1], ids[1:], self._stream.trained(start + 1, stop), np.arange(start + 2, stop + 1) == stop)
            )
        tokens, labels, live, ends = map(np.concatenate, zip(*pieces, strict=True))
        return Row(tokens, labels, live, ends)


def _pieces(stream: Stream, length: int, packing: bool) -> Arrays:
    """The spans of tokens, each row's first span, and the sizes of the examples that are too long."""
    edges = stream.document_edges()
    starts, targets = edges[:-1], np.diff(edges) - 1
    long = (targets > length) & stream.supervised
    counts = np.where(long, 0, -(-targets // length))
    within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    starts = np.repeat(starts, counts) + within * length
    spans = np.stack([starts, np.minimum(starts + length + 1, np.repeat(edges[1:], counts))], axis=1)
    rows = best_fit(spans[:, 1] - spans[:, 0] - 1, length) if packing else np.arange(len(spans))
    return spans[np.argsort(rows, kind="stable")], np.append(0, np.bincount(rows).cumsum()), targets[long]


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
