"""Megatron's token files: PREFIX.bin holds the tokens back to back, and PREFIX.idx says where sequences lie.

`open_indexed` reads such a pair, and `IndexedWriter` is the counterpart of Megatron's `IndexedDatasetBuilder`. A
*sequence* is a run of tokens of any length, such as a sentence, and is not a row of a batch. After its header, an .idx
has each sequence's length (int32) and byte pointer (int64), each document's first sequence (int64) and, optionally,
each sequence's mode (int8).
"""

import bisect
import contextlib
import dataclasses
import os
import shutil
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from mxla.data.store.memory_maps import map_bytes
from mxla.errors import InputError

_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type code, sequences, documents + 1.
# The tokens' dtype by the header's type code, as in Megatron's `DType`.
_TYPES = dict(enumerate(map(np.dtype, ("u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2")), 1))
_BLOCK = 2**20  # Entries that are written at a time.
# In fine-tuning data each sequence has a mode: 0 if it has no loss, or one of these.
TRAINED_MODE = 1
IMAGE_HEADER_MODE = 2  # The sequence lists an example's image files, and is no text.
REJECTED_MODE = 3  # In a preference pair: the one token with which the second of its two conversations begins.


def storage_type(vocabulary: int) -> np.dtype:
    """Returns the dtype in which Megatron stores the ids of a vocabulary of this size."""
    return np.dtype("<u2" if vocabulary < 65500 else "<i4")


def probes(size: int) -> list[slice]:
    """Returns slices that cover about a million of `size` entries, evenly spread, or all if there are no more.

    With these, a check need not read a whole corpus.
    """
    count = 32
    width = 2**15
    if size <= count * width:
        return [slice(0, size)]
    return [slice(start, start + width) for start in ((size - width) * n // (count - 1) for n in range(count))]


@dataclasses.dataclass(frozen=True, eq=False)
class Indexed:
    """The memory-mapped arrays of a .bin and .idx pair, like Megatron's `IndexedDataset`.

    A document is a run of sequences. Most files have one sequence per document.
    """

    tokens: np.ndarray
    lengths: np.ndarray  # Each sequence's number of tokens.
    pointers: np.ndarray  # Each sequence's byte offset in the .bin.
    documents: np.ndarray  # Each document's first sequence, and then the number of sequences.
    modes: np.ndarray | None = None  # Per sequence, in SFT data: 0 has no loss, 1 has a loss, 2 lists image files.

    def offsets(self, sequences: np.ndarray) -> np.ndarray:
        """Returns each sequence's token offset. The sequence after the last starts where the tokens end."""
        offsets = np.full(len(sequences), len(self.tokens), np.int64)
        exists = sequences < len(self.lengths)
        offsets[exists] = self.pointers[sequences[exists]] // self.tokens.itemsize
        return offsets

    def sequences_at(self, start: int, stop: int) -> range:
        """Returns the sequences that hold the tokens from `start` to `stop`, and any that begin right after them."""
        # The arrays of an .idx are not aligned, so `np.searchsorted` would copy them whole.
        first, last = (bisect.bisect_right(self.pointers, token * self.tokens.itemsize) for token in (start, stop))
        return range(max(first - 1, 0), last)

    def document_edges(self, start: int, stop: int) -> np.ndarray:
        """Returns the token offsets in `(start, stop]` before which a document ends."""
        near = self.sequences_at(start, stop)
        first, last = (bisect.bisect_right(self.documents, sequence) for sequence in (near.start, near.stop))
        edges = self.offsets(self.documents[first:last])
        return edges[(edges > start) & (edges <= stop)]


def _mapped(path: str) -> np.ndarray:
    try:
        return map_bytes(path)
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror or error}. A .bin and its .idx belong together."
        ) from None


def open_indexed(prefix: str | Path) -> Indexed:
    """Maps PREFIX.bin and PREFIX.idx into memory, and checks that they are whole and belong together."""
    idx = f"{prefix}.idx"
    bin_ = f"{prefix}.bin"
    raw = _mapped(idx)
    again = "Copy or prepare the pair again."
    if not _MAGIC.startswith(raw[: len(_MAGIC)].tobytes()):
        raise InputError(f"{idx} is not a Megatron index: it does not begin with MMIDIDX. Is it a Git LFS pointer?")
    if len(raw) < _HEADER.size:
        raise InputError(f"{idx} is truncated: it has only {len(raw)} bytes. {again}")
    # `count` is the number of sequences, and `entries` the length of `documents`, which is the documents plus one.
    _, version, code, count, entries = _HEADER.unpack_from(raw.data)
    if version != 1 or code not in _TYPES:
        raise InputError(f"{idx} has version {version} and type code {code}; mxla reads version 1 and codes 1 to 8.")
    size = _HEADER.size + 12 * count + 8 * entries  # A sequence has a 4-byte length and an 8-byte pointer.
    if len(raw) not in (size, size + count):  # Without or with the modes.
        fault = "truncated" if len(raw) < size else "damaged"
        raise InputError(f"{idx} is {fault}: its header asks for {size:,} bytes, but it has {len(raw):,}. {again}")
    _, lengths, pointers, documents, modes = np.split(raw, np.cumsum([_HEADER.size, 4 * count, 8 * count, 8 * entries]))
    lengths, pointers, documents = lengths.view("<i4"), pointers.view("<i8"), documents.view("<i8")
    dtype = _TYPES[code]
    if not _is_consistent(lengths, pointers, documents, dtype.itemsize):
        raise InputError(f"{idx} is damaged: its lengths, pointers and documents do not agree. {again}")
    tokens = _mapped(bin_)
    wanted = int(pointers[-1]) + int(lengths[-1]) * dtype.itemsize if count else 0
    if len(tokens) != wanted:
        raise InputError(f"{bin_} has {len(tokens):,} bytes, but {idx} describes {wanted:,}. {again}")
    return Indexed(tokens.view(dtype), lengths, pointers, documents, modes.view("i1") if len(modes) else None)


def _is_consistent(lengths: np.ndarray, pointers: np.ndarray, documents: np.ndarray, itemsize: int) -> bool:
    """Whether the arrays of an .idx agree with each other, judged from samples of them."""
    return (
        (documents[:1].tolist(), documents[-1:].tolist()) == ([0], [len(lengths)])
        and not pointers[:1].any()
        and all((np.diff(documents[part]) >= 0).all() for part in probes(len(documents)))
        and all(
            (lengths[part] >= 0).all()
            and np.array_equal(np.diff(pointers[part]), lengths[part][:-1].astype(np.int64) * itemsize)
            for part in probes(len(lengths))
        )
    )


class Extent(NamedTuple):
    """How much an `IndexedWriter` has written."""

    tokens: int = 0
    sequences: int = 0
    documents: int = 0
    checksum: int = 0  # CRC-32 of the .bin.


class IndexedWriter(contextlib.ExitStack):
    """Writes a .bin and the parts of its .idx in a folder. Given an `extent`, it resumes an earlier writer.

    Use it in a `with` block, which closes its files. `finish` joins the parts into the .idx. Files that an earlier
    writer left are truncated to `extent`, which by default empties them. Before resuming, check it with `reached`.
    """

    def __init__(self, folder: Path, dtype: DTypeLike, extent: Extent = Extent()) -> None:  # noqa: B008
        super().__init__()
        self._folder = folder
        self._dtype = np.dtype(dtype)
        self.extent = extent
        self._parts: dict[str, BinaryIO] = {}
        for name, size in self._sizes(extent, dtype).items():
            self._parts[name] = self.enter_context((folder / name).open("a+b"))
            self._parts[name].truncate(size)

    @staticmethod
    def _sizes(extent: Extent, dtype: DTypeLike) -> dict[str, int]:
        """Returns the bytes that each of the writer's files has at this extent."""
        return {
            "bin": extent.tokens * np.dtype(dtype).itemsize,
            "lengths": 4 * extent.sequences,
            "documents": 8 * extent.documents,
            "modes": extent.sequences,
        }

    @classmethod
    def reached(cls, folder: Path, dtype: DTypeLike, extent: Extent) -> bool:
        """Whether the folder's files hold at least this extent, so that writing can resume there."""
        sizes = cls._sizes(extent, dtype).items()
        return all((folder / name).exists() and (folder / name).stat().st_size >= size for name, size in sizes)

    def add(self, tokens: np.ndarray, lengths: np.ndarray, sequences: np.ndarray, modes: np.ndarray | None) -> None:
        """Appends documents, whose `tokens` are back to back.

        `lengths` and `modes` have one value per sequence. `sequences` has each document's number of sequences. Without
        `modes`, zeros are written, which reach the .idx only if `finish` is asked for the modes.
        """
        done = self.extent
        checksum = done.checksum
        for start in range(0, len(tokens), _BLOCK):
            block = np.ascontiguousarray(tokens[start : start + _BLOCK], self._dtype).data
            self._parts["bin"].write(block)
            checksum = zlib.crc32(block, checksum)
        self._parts["lengths"].write(lengths.astype("<i4").data)
        self._parts["documents"].write((done.sequences + np.cumsum(sequences, dtype=np.int64)).astype("<i8").data)
        self._parts["modes"].write(bytes(len(lengths)) if modes is None else modes.astype("i1").data)
        self.extent = Extent(
            done.tokens + len(tokens), done.sequences + len(lengths), done.documents + len(sequences), checksum
        )

    def sync(self) -> None:
        """Flushes all that was added to the disk."""
        for part in self._parts.values():
            part.flush()
            os.fsync(part.fileno())

    def finish(self, *, modes: bool) -> None:
        """Assembles the index, with or without the `modes`, and leaves `bin` and `idx` in the folder."""
        self.sync()
        code = next(code for code, dtype in _TYPES.items() if dtype == self._dtype)
        with (self._folder / "idx").open("wb") as index:
            index.write(_HEADER.pack(_MAGIC, 1, code, self.extent.sequences, self.extent.documents + 1))
            shutil.copyfileobj(self._rewound("lengths"), index)
            index.writelines(self._pointers())
            index.write(bytes(8))  # The first document begins at sequence 0.
            shutil.copyfileobj(self._rewound("documents"), index)
            if modes:
                shutil.copyfileobj(self._rewound("modes"), index)
            index.flush()
            os.fsync(index.fileno())

    def _rewound(self, name: str) -> BinaryIO:
        self._parts[name].seek(0)
        return self._parts[name]

    def _pointers(self) -> Iterator[bytes]:
        """Yields the byte offsets of the sequences, a block at a time."""
        lengths = self._rewound("lengths")
        start = 0
        while block := lengths.read(4 * _BLOCK):
            sizes = np.frombuffer(block, "<i4").astype(np.int64) * self._dtype.itemsize
            yield (start + sizes.cumsum() - sizes).astype("<i8").tobytes()
            start += int(sizes.sum())
