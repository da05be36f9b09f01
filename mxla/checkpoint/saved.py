"""Reads one checkpoint, and verifies each array against its checksum."""

import contextlib
import errno
import functools
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorstore

from mxla.checkpoint.logical import from_logical
from mxla.checkpoint.pieces import Box, cause_of, lengths, open_piece, overlap, parse_piece, whole, within
from mxla.checkpoint.source import ExportMetadata, Progress, Weight, Weights, as_weights
from mxla.config import Config
from mxla.config.migrations import migrated
from mxla.config.root import flatten
from mxla.errors import InputError
from mxla.layers.lora import merged_weight
from mxla.runtime.param_specs import ParamSpec

FORMAT = 1
_NOT_DAMAGE = (
    "UNAVAILABLE",
    "DEADLINE_EXCEEDED",
    "ABORTED",
    "PERMISSION_DENIED",
    "UNAUTHENTICATED",
    "RESOURCE_EXHAUSTED",
)


class DamagedError(InputError):
    pass


def checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _record_checksum(record: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def sealed(record: Mapping[str, Any], checksums: Mapping[str, Mapping[str, int]]) -> dict[str, Any]:
    record = {"format": FORMAT, **record, "checksums": checksums}
    return {**record, "checksum": _record_checksum(record)}


class Saved:
    """A logical array on disk. Indexing it with a box reads and verifies the pieces that this touches."""

    def __init__(self, checkpoint: "Checkpoint", pieces: list[tuple[str, str, Box | None]]) -> None:
        self._checkpoint, first = checkpoint, checkpoint.open(*pieces[0][:2])
        self._pieces = [(folder, piece, box or whole(first.shape)) for folder, piece, box in pieces]
        sides = zip(*(box for *_, box in self._pieces), strict=True)
        self.shape, self.dtype = tuple(max(x.stop for x in side) for side in sides), first.dtype.numpy_dtype

    def __getitem__(self, box: Box) -> np.ndarray:
        found = np.zeros(lengths(box), self.dtype)
        for folder, piece, own in self._pieces:
            if own == box:
                return self._checkpoint.verified(folder, piece)
            if common := overlap(own, box):
                found[within(common, box)] = self._checkpoint.verified(folder, piece)[within(common, own)]
        return found

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[whole(self.shape)], dtype)


class Checkpoint:
    """One saved step. Whatever it returns has been verified."""

    def __init__(self, path: Any) -> None:
        self.path, self._context = path, tensorstore.Context()

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        """The format, step, samples, tokens, config, tokenizer, what an export says, data fingerprint and checksums."""
        try:
            record = json.loads((self.path / "record" / "metadata").read_bytes())
            version, stated = int(record["format"]), record.pop("checksum")
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
            raise self._damaged(f"its record cannot be read ({error})") from None
        if version > FORMAT:
            raise InputError(f"{self.path} has format {version}, newer than this mxla's {FORMAT}: upgrade mxla.")
        if stated != _record_checksum(record):
            raise self._damaged("its record fails its checksum")
        return record

    @property
    def config(self) -> Config:
        return Config.from_settings(migrated(flatten(self.record["config"])))

    @property
    def tokenizer(self) -> dict[str, Any] | None:
        return self.record["tokenizer"]

    @property
    def published(self) -> ExportMetadata:
        return ExportMetadata(**self.record.get("published", {"context": self.config.train.seq_len}))

    @property
    def fingerprint(self) -> int:
        return _record_checksum(self.record)

    @property
    def progress(self) -> Progress:
        masters, moments = (functools.partial(self.arrays, item) for item in ("weights", "optimizer"))
        return Progress(self.record["step"], self.record["samples"], lambda: as_weights(masters()), moments)

    def weights(self) -> Weights:
        arrays, lora = self.arrays("weights"), self.config.lora
        if lora is None:
            return as_weights(arrays)
        bases = {name: array.shape for name, array in arrays.items() if ".adapter." not in name}
        return {
            name: Weight(shape, functools.partial(merged_weight, arrays, name, lora.scale))
            for name, shape in bases.items()
        }

    def arrays(self, item: str) -> dict[str, Saved]:
        """The logical arrays of `weights`, `optimizer` or `scales`."""
        found: dict[str, list[tuple[str, str, Box | None]]] = {}
        for folder, checksums in self.record["checksums"].items():
            for piece in checksums if folder.partition(".")[0] == item else ():
                name, box = parse_piece(piece)
                found.setdefault(name, []).append((folder, piece, box))
        return {name: Saved(self, pieces) for name, pieces in found.items()}

    def open(self, folder: str, piece: str) -> Any:
        with self._reading(folder):
            return open_piece(self.path / folder, piece, self._context, read=True)

    def verified(self, folder: str, piece: str) -> np.ndarray:
        with self._reading(folder):
            array = open_piece(self.path / folder, piece, self._context, read=True).read().result()
        if checksum(array) != self.record["checksums"][folder][piece]:
            raise self._damaged(f"{piece} in its {folder} fails its checksum")
        return array

    @contextlib.contextmanager
    def _reading(self, folder: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:  # TensorStore raises nothing more specific.
            number, cause = cause_of(error)
            if str(error).startswith(_NOT_DAMAGE) or ("os_error_code" in str(error) and number != errno.ENOENT):
                raise OSError(number, f"Cannot read {self.path / folder}: {cause}") from None
            raise self._damaged(f"its {folder} cannot be read ({str(error)[:200]})") from None

    def read(self, item: str, like: Any, slots: Mapping[str, ParamSpec]) -> Any:
        return from_logical(self.arrays(item), like, slots)

    def _damaged(self, how: str) -> DamagedError:
        return DamagedError(f"The checkpoint {self.path} is damaged: {how}.")
