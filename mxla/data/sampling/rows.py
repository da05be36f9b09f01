"""Cuts a token stream into rows of at most `seq_len` labels, and stacks rows into a batch.

A *row* is one training sequence, and a `Stream` is the concatenated tokens of some .bin/.idx files. Plain text is cut
into windows, as by Megatron's `GPTDataset`. An *example* is a fine-tuning document with a loss mask of its own, such as
a conversation, and is never spread over rows. Shuffling comes later.
"""

import bisect
import collections
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from mxla.config.run import DataConfig
from mxla.data.store.index_cache import IndexArrays, cached
from mxla.data.store.indexed import REJECTED_MODE, TRAINED_MODE
from mxla.data.store.stream import Stream
from mxla.errors import InputError

# Arrays of shape [rows, sequence length]: `tokens`, `labels`, `loss_mask`, `positions`, `padding` (True past a row's
# end) and, if documents are isolated, `documents` (each token's document within its row). `Sample.extra_inputs` adds
# more.
type Batch = dict[str, np.ndarray]

_log = logging.getLogger(__name__)


class Sample(NamedTuple):
    """One row of a batch, before padding."""

    tokens: np.ndarray
    labels: np.ndarray
    loss_mask: np.ndarray  # Whether each label counts in the loss.
    ends: np.ndarray  # Whether a token is the last of its document.
    extra_inputs: Mapping[str, Any] = {}  # Further inputs, such as T5's encoder tokens or images, already padded.


class Samples(Protocol):
    """A map-style dataset: `size` rows, read by index."""

    @property
    def size(self) -> int: ...

    def row(self, index: int) -> Sample: ...


def as_batch(rows: Sequence[Sample], length: int, config: DataConfig) -> Batch:
    """Stacks rows into a batch of this sequence length. Short rows get zeros, which `padding` marks.

    Positions restart in each document under `reset_positions`, which defaults to `isolate_documents`.
    """
    tokens, labels = np.zeros((2, len(rows), length), np.int32)
    loss_mask, ends = np.zeros((2, len(rows), length), bool)
    for index, row in enumerate(rows):
        parts = row.tokens, row.labels, row.loss_mask, row.ends
        for stacked, part in zip((tokens, labels, loss_mask, ends), parts, strict=True):
            stacked[index, : len(part)] = part
    starts_document = np.pad(ends[:, :-1], [(0, 0), (1, 0)])
    columns = np.arange(length, dtype=np.int32)
    resets = config.isolate_documents if config.reset_positions is None else config.reset_positions
    if resets:
        positions = columns - np.maximum.accumulate(np.where(starts_document, columns, 0), axis=1)
    else:
        positions = np.tile(columns, (len(rows), 1))
    batch: Batch = {
        "tokens": tokens,
        "labels": labels,
        "loss_mask": loss_mask.astype(np.float32),
        "positions": positions,
    }
    batch["padding"] = columns >= np.array([len(row.tokens) for row in rows], np.int32)[:, None]
    if rows:
        for name in rows[0].extra_inputs:
            batch[name] = np.stack([row.extra_inputs[name] for row in rows])
    if config.isolate_documents:
        batch["documents"] = starts_document.cumsum(axis=1, dtype=np.int32)
    return batch


def window(ids: np.ndarray, ends: np.ndarray, length: int, mask_end_loss: bool) -> Sample:
    """Makes a sample of up to `length + 1` ids. Each token's label is the next token, also across documents.

    `ends` marks each document's last token. With `mask_end_loss` (Megatron's `--eod-mask-loss`), the label that follows
    such a token has no loss.
    """
    tokens, ends = ids[:length], ends[:length]
    has_label = np.arange(len(tokens)) < len(ids) - 1
    return Sample(tokens, ids[1:], has_label & ~ends if mask_end_loss else has_label, ends)


class PackedText:
    """Text packed without gaps: the stream cut into windows of `length + 1` tokens that overlap by one.

    A last window that is not full is dropped, unless `partial` is true.
    """

    def __init__(self, stream: Stream, length: int, mask_end_loss: bool, *, partial: bool) -> None:
        self._stream = stream
        self._length = length
        self._mask_end_loss = mask_end_loss
        round_up = length - 1 if partial else 0
        self.size = (max(len(stream) - 1, 0) + round_up) // length

    def row(self, index: int) -> Sample:
        """Returns the sample of the window that starts at token `index * length`."""
        start = index * self._length
        stop = start + self._length + 1
        ids = self._stream.read(start, stop)
        ends = self._stream.ends(start, stop, by_index=True)  # The .idx file's document boundaries count too.
        return window(ids, ends, self._length, self._mask_end_loss)


class Overlong(NamedTuple):
    """A summary of one source's examples that are longer than a setting allows."""

    name: str  # The source's name.
    examples: int  # How many examples are too long.
    setting: str  # The setting that they exceed, such as `train.seq_len`.
    limit: int  # That setting's value.
    longest: int  # The value that the longest example needs.
    truncated: int  # How many of the examples are truncated. The others are left out.


def overlong(name: str, setting: str, limit: int, sizes: np.ndarray, policy: str, truncated: int = 0) -> list[Overlong]:
    """Returns a list of one `Overlong` for too long examples of these `sizes`, or an empty list if there are none.

    `policy` is the setting `data.overlong`. If it is "refuse", any such example raises an `InputError`.
    """
    if not len(sizes):
        return []
    if policy == "refuse":
        raise InputError(
            f"{name} has {len(sizes):,} examples that do not fit in {setting}={limit}; the longest needs "
            f"{sizes.max()}. Raise {setting} if the model allows it, or set data.overlong to drop or, for SFT, "
            "truncate."
        )
    return [Overlong(name, len(sizes), setting, limit, int(sizes.max()), truncated)]


def left_out_of(rows: Samples) -> list[Overlong]:
    """Returns the summaries of the examples that did not fit, which any `Samples` may keep as `left_out`."""
    return getattr(rows, "left_out", [])


def report_overlong(rows: Samples) -> None:
    """Logs a warning for each source of these rows that has examples which do not fit."""
    for name, examples, setting, limit, longest, truncated in left_out_of(rows):
        if truncated == examples:
            fate = "are truncated"
        elif truncated:
            fate = f"{truncated} are truncated, and the others left out"
        else:
            fate = "are left out"
        text = "%s: %d examples do not fit in %s=%d and %s; the longest needs %d"
        _log.warning(text, name, examples, setting, limit, fate, longest)


class Chunks:
    """Documents cut into chunks of `size` tokens, for BERT, T5 and RETRO. A document's last chunk may be shorter.

    `edges` holds the token offset at which each document starts, and then the end of the last. The methods take chunk
    `numbers`, which count over all documents, as an integer or an array.
    """

    def __init__(self, edges: np.ndarray, size: int) -> None:
        self.edges = edges
        self._size = size
        # Each document's first chunk, and then the number of chunks.
        self.firsts = np.append(0, (-(-np.diff(edges) // size)).cumsum())
        self.count = int(self.firsts[-1])

    def documents(self, numbers: Any) -> Any:
        """Returns the document of each chunk."""
        return self.firsts.searchsorted(numbers, "right") - 1

    def spans(self, numbers: Any, reach: int) -> tuple[Any, Any]:
        """Returns each chunk's start, and its stop after `reach` tokens or at its document's end."""
        documents = self.documents(numbers)
        starts = self.edges[documents] + (numbers - self.firsts[documents]) * self._size
        return starts, np.minimum(starts + reach, self.edges[documents + 1])


class PackedExamples:
    """Rows of whole examples or plain-text documents. A long document takes several rows, but an example cannot.

    Examples share a row up to a total of `fill` tokens, so with `fill=1` each has a row of its own. `policy` is the
    setting `data.overlong`, which refuses, drops or truncates an example of more than `length` labels. `left_out`
    summarizes those.
    """

    def __init__(self, stream: Stream, length: int, *, fill: int, policy: str = "refuse") -> None:
        self._stream = stream
        truncate = policy == "truncate"
        # The four arrays of `_pack` are cached on disk. The key must hold all that they depend on, so a change to the
        # results of `_pack` needs another string in it.
        key = ["pieces by fill", stream.identity(by_content=False), length, fill, truncate]
        packing = cached(key, count=4, build=lambda: _pack(stream, length, fill, truncate))
        self._spans, self._first_spans, overlong_sizes, is_truncated = packing
        self.size = len(self._first_spans) - 1
        name = stream.parts[0].file.name if stream.parts else ""
        if len(stream.parts) > 1:
            name = f"The source of {name} and {len(stream.parts) - 1} more files"
        self.left_out = overlong(
            name, "train.seq_len", length, overlong_sizes, policy, truncated=int(is_truncated.sum())
        )

    def row(self, index: int) -> Sample:
        """Concatenates the row's token spans. Each is shifted on its own, so no label comes from the next span.

        A preference pair is one span, and becomes two documents.
        """
        pieces = []
        for start, stop in self._spans[self._first_spans[index] : self._first_spans[index + 1]].tolist():
            ids = self._stream.read(start, stop)
            label_modes = self._stream.modes(start + 1, stop)
            is_last = np.arange(start + 2, stop + 1) == stop  # True at the last of the span's inputs.
            pieces.append((ids[:-1], ids[1:], label_modes == TRAINED_MODE, is_last | (label_modes == REJECTED_MODE)))
        tokens, labels, row_loss_mask, ends = map(np.concatenate, zip(*pieces, strict=True))
        return Sample(tokens, labels, row_loss_mask, ends)


def _pack(stream: Stream, length: int, fill: int, truncate: bool) -> IndexArrays:
    """Cuts the stream's documents into spans of at most `length` labels, and packs the spans into rows.

    Returns four arrays: each span's start and stop in row order, the index of each row's first span (and then the
    number of spans), the sizes of the examples that are too long, and for each of those 1 if it is kept by truncation
    or else 0.
    """
    edges = stream.document_edges()
    starts = edges[:-1]
    label_counts = np.diff(edges) - 1  # By document, as are the next two.
    is_overlong = (label_counts > length) & stream.supervised  # A `supervised` stream holds examples.
    span_counts = np.where(is_overlong, 0, -(-label_counts // length))
    if truncate:  # An example is still left out if its first trained token lies past the cut.
        span_counts[is_overlong] = [
            stream.trained(start + 1, start + 1 + length).any() for start in starts[is_overlong].tolist()
        ]
    index_in_document = np.arange(span_counts.sum()) - np.repeat(span_counts.cumsum() - span_counts, span_counts)
    starts = np.repeat(starts, span_counts) + index_in_document * length
    spans = np.stack([starts, np.minimum(starts + length + 1, np.repeat(edges[1:], span_counts))], axis=1)
    # A span of more than `fill` labels counts as exactly full, and so gets a row of its own.
    sizes = np.minimum(spans[:, 1] - spans[:, 0] - 1, fill)
    rows = best_fit(sizes, fill) if fill > 1 else np.arange(len(spans))
    firsts = np.append(0, np.bincount(rows).cumsum())
    return spans[np.argsort(rows, kind="stable")], firsts, label_counts[is_overlong], span_counts[is_overlong]


def best_fit(sizes: np.ndarray, length: int) -> np.ndarray:
    """Packs items of these `sizes` into rows of capacity `length`, and returns each item's row.

    The method is best-fit decreasing: the largest item goes first, into the fullest row that has room for it.
    """
    shuffled = np.random.RandomState(0).permutation(len(sizes))  # So that adjacent examples do not share rows.
    order = shuffled[np.argsort(-sizes[shuffled], kind="stable")]
    rooms: list[int] = []  # The amounts of room that some row has, sorted.
    rows_by_room: dict[int, list[int]] = collections.defaultdict(list)
    rows = np.empty(len(sizes), np.int64)
    count = 0
    for index, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        place = bisect.bisect_left(rooms, size)
        if place == len(rooms):  # No row has room, so a new one opens.
            row = count
            room = length
            count += 1
        else:
            room = rooms[place]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rooms[place]
        rows[index] = row
        if not rows_by_room[room - size]:
            bisect.insort(rooms, room - size)
        rows_by_room[room - size].append(row)
    return rows
