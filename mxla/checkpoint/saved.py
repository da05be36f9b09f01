"""Reads one checkpoint of mxla's own format, and verifies each array against its checksum.

A checkpoint is a folder with a JSON record (`record/metadata`) and these items: `weights`, `optimizer`, `scales`
(float16's loss scale and FP8's amax histories), `norms` (recent gradient norms), `average` (a moving average of the
weights) and `unused` (imported tensors that only an export needs). All but `weights` may be missing. An
item holds logical arrays: one whole, unpadded tensor per layer, whatever the parallel layout. When several processes
save, each writes its pieces (slices) of those arrays into its own subfolder, such as `weights.3` for rank 3. A `Box` is
the tuple of slices that a piece covers: `whole` gives that of a shape, `overlap` intersects two, and `within(a, b)`
gives `a` as an index into the array of `b`.

The record's keys, such as `published`, are part of the format: existing checkpoints have them under these names.
"""

import contextlib
import errno
import functools
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NotRequired, TypedDict

import numpy as np
import tensorstore

from mxla.checkpoint.base import BaseRecord
from mxla.checkpoint.logical import from_logical
from mxla.checkpoint.pieces import Box, cause_of, lengths, open_piece, overlap, parse_piece, whole, within
from mxla.checkpoint.source import ExportMetadata, Progress, Weight, Weights, as_weights
from mxla.config import Config
from mxla.config.migrations import migrated
from mxla.config.root import flatten
from mxla.config.schedules import Clock
from mxla.data.sampling.datasets import DataRecord
from mxla.errors import InputError
from mxla.layers.lora import merged_weight
from mxla.runtime.param_specs import ParamSpec

FORMAT = 2  # The newest that is read. Only a checkpoint with a `base` needs it, and all others are written as 1.
AVERAGE_COUNT = "count"  # In the item `average`: the number of steps that it has taken in.
# TensorStore's status codes for a store that cannot be reached or read, which say nothing about the checkpoint.
_NOT_DAMAGE = (
    "UNAVAILABLE",
    "DEADLINE_EXCEEDED",
    "ABORTED",
    "PERMISSION_DENIED",
    "UNAUTHENTICATED",
    "RESOURCE_EXHAUSTED",
)


class StepRecord(TypedDict):
    """What a trainer saves beside its arrays. Older checkpoints may lack the keys that are not required."""

    step: int  # The steps done.
    samples: int  # The samples consumed, which is also the index of the next one.
    tokens: int  # The tokens consumed.
    first_sample: NotRequired[int]  # The run's first sample: above 0 if it continued another run's count.
    config: dict[str, Any]  # All settings, by section, under the names of the release that saved them.
    requested: NotRequired[dict[str, Any]]  # With `stages`: the first stage and all others. `config` is the step's own.
    length_in_tokens: NotRequired[int]  # `train.tokens`, if the run's steps were counted from that.
    only_weights: NotRequired[bool]  # True of a model that no trainer saved, such as an average.
    clock: NotRequired[dict[str, Any]]  # The fields of the schedules' `Clock`, once the batch has changed.
    has_own_loss: NotRequired[bool]  # True if the trainer was given `loss=`.
    teacher: NotRequired[int]  # The fingerprint of `distill.teacher`.
    tokenizer: dict[str, Any] | None  # The tokenizer's description, from which `restore_tokenizer` rebuilds it.
    published: NotRequired[dict[str, Any]]  # The fields of `ExportMetadata`, such as the context length.
    base: NotRequired[BaseRecord]  # With LoRA: the model that holds the frozen weights which the checkpoint lacks.
    data: DataRecord | None  # The training data's fingerprint and position. None if the user gave the batches.


class CheckpointRecord(StepRecord):
    """The JSON in `record/metadata`. The file has one more key, `checksum`, which covers all of these."""

    format: int  # The version of the checkpoint's format.
    run: NotRequired[str]  # The run folder that saved the checkpoint.
    checksums: dict[str, dict[str, int]]  # Each piece's CRC-32, by its subfolder and then by its name.


class DamagedError(InputError):
    """A part of a checkpoint is missing, cannot be parsed or fails its checksum."""


def checksum(array: np.ndarray) -> int:
    """Returns the CRC-32 of an array's bytes in C order."""
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _record_checksum(record: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def sealed_record(record: Mapping[str, Any], checksums: Mapping[str, Mapping[str, int]]) -> dict[str, Any]:
    """Returns the record as it is stored: with the format version, the arrays' checksums and its own checksum."""
    record = {"format": 2 if "base" in record else 1, **record, "checksums": checksums}
    return {**record, "checksum": _record_checksum(record)}


class StoredArray:
    """A logical array on disk. Indexing it with a box (a tuple of slices) reads and verifies what that needs.

    Each of `pieces` is a subfolder, a name in it, and the piece's box, which is None for the whole array.
    """

    def __init__(self, checkpoint: "Checkpoint", pieces: list[tuple[str, str, Box | None]]) -> None:
        first_folder, first_piece, _ = pieces[0]
        first = checkpoint.open(first_folder, first_piece)
        self._checkpoint = checkpoint
        self._pieces = [(folder, piece, box or whole(first.shape)) for folder, piece, box in pieces]
        boxes = [box for _, _, box in self._pieces]
        self.shape = tuple(max(part.stop for part in axis) for axis in zip(*boxes, strict=True))
        self.dtype = first.dtype.numpy_dtype

    def __getitem__(self, box: Box) -> np.ndarray:
        result = np.zeros(lengths(box), self.dtype)
        for folder, piece, piece_box in self._pieces:
            if piece_box == box:
                return self._checkpoint.verified(folder, piece)
            if common := overlap(piece_box, box):
                result[within(common, box)] = self._checkpoint.verified(folder, piece)[within(common, piece_box)]
        return result

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[whole(self.shape)], dtype)


class Checkpoint:
    """One saved step of a run, as a `SavedModel`. Whatever it returns has been verified against a checksum."""

    def __init__(self, path: Any) -> None:
        self.path = path
        self._context = tensorstore.Context()

    @functools.cached_property
    def record(self) -> CheckpointRecord:
        """All that the checkpoint holds besides its arrays. Reading it raises DamagedError if it is not whole."""
        try:
            record = json.loads((self.path / "record" / "metadata").read_bytes())
            version = int(record["format"])
            stored_checksum = record.pop("checksum")
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
            raise self._damaged(f"its record cannot be read ({error})") from None
        if version > FORMAT:
            raise InputError(f"{self.path} has format {version}, newer than this mxla's {FORMAT}: upgrade mxla.")
        if stored_checksum != _record_checksum(record):
            raise self._damaged("its record fails its checksum")
        return record

    @property
    def config(self) -> Config:
        """The settings that the step was saved under, migrated to this release's names."""
        return Config.from_settings(migrated(flatten(self.record["config"])))

    @property
    def requested(self) -> Config:
        """The settings of the whole run: those of its first stage, and its `stages`."""
        return Config.from_settings(migrated(flatten(self.record.get("requested", self.record["config"]))))

    @property
    def clock(self) -> Clock | None:
        return Clock(**self.record["clock"]) if "clock" in self.record else None

    @property
    def tokenizer(self) -> dict[str, Any] | None:
        return self.record["tokenizer"]

    @property
    def export_metadata(self) -> ExportMetadata:
        """What an export states besides architecture and weights. An older record gives only the context length."""
        return ExportMetadata(**self.record.get("published", {"context": self.config.train.seq_len}))

    @property
    def fingerprint(self) -> int:
        """A number that tells two checkpoints apart. The record has every array's checksum, so it covers them too."""
        return _record_checksum(self.record)

    @property
    def progress(self) -> Progress | None:
        """The training state: the counters, and functions that open the master weights and the optimizer's state."""
        if self.record.get("only_weights"):
            return None
        return Progress(
            step=self.record["step"],
            samples=self.record["samples"],
            masters=lambda: as_weights(self.model_arrays("weights")),
            moments=lambda: self.arrays("optimizer"),
        )

    def weights(self, *, averaged: bool = False) -> Weights:
        """Returns the model's weights, read lazily, with any LoRA adapters merged into them.

        With `averaged`, the moving average takes the place of those that are trained.
        """
        arrays = self.model_arrays("weights")
        if averaged:
            average = self.arrays("average")
            if AVERAGE_COUNT not in average or not np.asarray(average.pop(AVERAGE_COUNT)):
                raise InputError(f"{self.path} has no running average: train with optimizer.average_decay.")
            arrays |= average
        config = self.config
        if config.lora is None:
            return as_weights(arrays)
        # LoRA's own matrices have ".adapter." in their names (`layers/lora.py`).
        base_shapes = {name: array.shape for name, array in arrays.items() if ".adapter." not in name}
        return {
            name: Weight(shape, functools.partial(merged_weight, arrays, name, config.model, config.lora.scale))
            for name, shape in base_shapes.items()
        }

    def unused_tensors(self) -> Weights:
        """Returns the imported tensors that are no part of the model, by their own names."""
        return as_weights(self.model_arrays("unused"))

    def model_arrays(self, item: str) -> dict[str, Any]:
        """Returns all of the model's `weights` or `unused` arrays, also those that are left to a base."""
        assert "base" not in self.record, "a checkpoint with a base must be opened by `formats/opening.py`"
        return self.arrays(item)

    def arrays(self, item: str) -> dict[str, StoredArray]:
        """Returns the logical arrays that are stored in one item, such as `weights`, by name."""
        pieces_by_name: dict[str, list[tuple[str, str, Box | None]]] = {}
        for folder, checksums in self.record["checksums"].items():
            if folder.partition(".")[0] != item:
                continue
            for piece in checksums:
                name, box = parse_piece(piece)
                pieces_by_name.setdefault(name, []).append((folder, piece, box))
        return {name: StoredArray(self, pieces) for name, pieces in pieces_by_name.items()}

    def open(self, folder: str, piece: str) -> Any:
        """Opens a piece with TensorStore for its shape and dtype, without reading its values."""
        with self._reading(folder):
            return open_piece(self.path / folder, piece, self._context, read=True)

    def verified(self, folder: str, piece: str) -> np.ndarray:
        """Reads a piece, and raises DamagedError if it fails its checksum."""
        with self._reading(folder):
            array = open_piece(self.path / folder, piece, self._context, read=True).read().result()
        if checksum(array) != self.record["checksums"][folder][piece]:
            raise self._damaged(f"{piece} in its {folder} fails its checksum")
        return array

    @contextlib.contextmanager
    def _reading(self, folder: str) -> Iterator[None]:
        """Turns TensorStore's errors into OSError if the storage is at fault, and into DamagedError if not."""
        try:
            yield
        except ValueError as error:  # TensorStore raises nothing more specific.
            error_number, cause = cause_of(error)
            is_unreachable = str(error).startswith(_NOT_DAMAGE)
            # A missing file is damage. Any other error of the operating system says nothing about the checkpoint.
            is_os_failure = "os_error_code" in str(error) and error_number != errno.ENOENT
            if is_unreachable or is_os_failure:
                raise OSError(error_number, f"Cannot read {self.path / folder}: {cause}") from None
            raise self._damaged(f"its {folder} cannot be read ({str(error)[:200]})") from None

    def read(self, item: str, like: Any, param_specs: Mapping[str, ParamSpec]) -> Any:
        """Loads an item onto the devices, as a tree with the shapes, dtypes and shardings of `like`.

        `param_specs` tell which layers' logical arrays are stacked in each array of that tree. Raises `InputError` if
        the item's names, shapes or dtypes differ from the tree's, but converts between float32 and bfloat16. Only the
        pieces that this process needs are read, so one rank may raise `DamagedError` while the others succeed.
        """
        return from_logical(self.arrays(item), like, param_specs)

    def _damaged(self, how: str) -> DamagedError:
        return DamagedError(f"The checkpoint {self.path} is damaged: {how}.")
