"""Reads the files of one `torch_dist` checkpoint, joining each tensor's chunks whatever layout wrote them."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mxla.checkpoint.megatron_folders import COMMON, METADATA, TRACKER
from mxla.errors import InputError
from mxla.formats.megatron.pickles import unarchived, unpickled


def latest(folder: Path) -> Path:
    """Returns the checkpoint that a folder's tracker file names, or the folder itself if it is one checkpoint."""
    if not (folder / TRACKER).exists():
        if iterations := sorted(folder.glob("iter_*")):
            raise InputError(f"{folder} has no {TRACKER}: name one checkpoint, such as {iterations[-1]}.")
        return folder
    text = (folder / TRACKER).read_text("utf-8-sig", "replace").strip()
    if not re.fullmatch("release|[0-9]{1,18}", text):
        raise InputError(f"{folder / TRACKER} must hold an iteration or `release`, not {text[:40]!r}.")
    return folder / (text if text == "release" else f"iter_{int(text):07d}")


class _Chunk(NamedTuple):
    """The part of a tensor that one rank saved."""

    starts: tuple[int, ...]
    sizes: tuple[int, ...]
    location: dict[str, Any]  # The `relative_path` of its file, and its `offset` and `length` there.


class Shards:
    """The contents of one `torch_dist` checkpoint. `shapes` has each tensor's global shape, by Megatron's key."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / METADATA).exists():
            why = f"has no {METADATA}" if folder.exists() else "does not exist"
            raise InputError(
                f"{folder} {why}. Only whole checkpoints in the torch_dist format are read: "
                "Megatron converts its others with --ckpt-convert-format torch_dist."
            )
        with self._reading(METADATA):
            fields = unpickled((folder / METADATA).read_bytes()).fields
            self._locations = {
                (index.fields["fqn"], index.fields.get("offset")): location.fields
                for index, location in fields["storage_data"].items()
            }
            self.shapes: dict[str, tuple[int, ...]] = {}
            self._chunks: dict[str, list[_Chunk]] = {}
            for key, entry in fields["state_dict_metadata"].items():
                if "chunks" in entry.fields:  # The other entries are pickled objects.
                    self.shapes[key] = entry.fields["size"]
                    self._chunks[key] = [self._chunk(key, chunk.fields) for chunk in entry.fields["chunks"]]

    def _chunk(self, key: str, fields: dict[str, Any]) -> _Chunk:
        return _Chunk(fields["offsets"], fields["sizes"], self._locations[key, fields["offsets"]])

    def common(self) -> dict[str, Any]:
        """Returns the state that is not sharded: the arguments, the iteration, the scheduler and so on."""
        with self._reading(COMMON):
            # From Megatron 0.19 on, this state is among the shards and not in a file of its own.
            if location := self._locations.get(("common_state/shard_0_1", None)):
                return dict(self._load(location)[0])
            return dict(unarchived((self.folder / COMMON).read_bytes()))

    def read(self, key: str, layer: int | None = None) -> np.ndarray:
        """Reads a tensor as float32: all of it, or only the index `layer` of its first axis."""
        shape = self.shapes[key]
        first = layer or 0
        filled = 0
        result = np.zeros(shape if layer is None else (1, *shape[1:]), np.float32)
        for starts, sizes, location in self._chunks[key]:
            if starts[0] < first + len(result) and first < starts[0] + sizes[0]:
                with self._reading(location["relative_path"]):
                    chunk = self._load(location).reshape(sizes)
                    part = chunk[max(first - starts[0], 0) :][: len(result)]
                    corner = (max(starts[0] - first, 0), *starts[1:])
                    box = tuple(slice(start, start + size) for start, size in zip(corner, part.shape, strict=True))
                    result[box] = part
                filled += part.size
        if filled != math.prod(result.shape):
            raise InputError(f"The checkpoint {self.folder} is damaged: the chunks of {key} do not make it whole.")
        return result if layer is None else result[0]

    def _load(self, location: dict[str, Any]) -> Any:
        """Reads one saved object. Only the file's name is used, so that the path cannot leave the folder."""
        with (self.folder / Path(location["relative_path"]).name).open("rb") as file:
            file.seek(location["offset"])
            return unarchived(file.read(location["length"]))

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        """Reports any failure within the block as damage to the file `name`."""
        try:
            yield
        except Exception as error:  # A damaged pickle can raise anything.
            raise InputError(f"Cannot read {self.folder / name}: {error}. Is it damaged, or cut short?") from None
