"""The files of one `torch_dist` checkpoint: tensors in chunks, whatever layout wrote them."""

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
    if not (folder / TRACKER).exists():
        if found := sorted(folder.glob("iter_*")):
            raise InputError(f"{folder} has no {TRACKER}: name one checkpoint, such as {found[-1]}.")
        return folder
    text = (folder / TRACKER).read_text("utf-8-sig", "replace").strip()
    if not re.fullmatch("release|[0-9]{1,18}", text):
        raise InputError(f"{folder / TRACKER} must hold an iteration or `release`, not {text[:40]!r}.")
    return folder / (text if text == "release" else f"iter_{int(text):07d}")


class _Chunk(NamedTuple):
    starts: tuple[int, ...]
    sizes: tuple[int, ...]
    place: dict[str, Any]


class Shards:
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
            self._places = {
                (index.fields["fqn"], index.fields.get("offset")): place.fields
                for index, place in fields["storage_data"].items()
            }
            tensors = {key: x.fields for key, x in fields["state_dict_metadata"].items() if "chunks" in x.fields}
            self.shapes: dict[str, tuple[int, ...]] = {key: x["size"] for key, x in tensors.items()}
            self._chunks = {
                key: [
                    _Chunk(chunk.fields["offsets"], chunk.fields["sizes"], self._places[key, chunk.fields["offsets"]])
                    for chunk in x["chunks"]
                ]
                for key, x in tensors.items()
            }

    def common(self) -> dict[str, Any]:
        """The arguments, the iteration and the rest that is no tensor."""
        with self._reading(COMMON):
            if place := self._places.get(("common_state/shard_0_1", None)):  # From 0.19 on.
                return dict(self._loaded(place)[0])
            return dict(unarchived((self.folder / COMMON).read_bytes()))

    def read(self, key: str, layer: int | None = None) -> np.ndarray:
        """In float32: the whole tensor, or one entry of its first dimension."""
        shape, first, filled = self.shapes[key], layer or 0, 0
        found = np.zeros(shape if layer is None else (1, *shape[1:]), np.float32)
        for starts, sizes, place in self._chunks[key]:
            if starts[0] < first + len(found) and first < starts[0] + sizes[0]:
                with self._reading(place["relative_path"]):
                    part = self._loaded(place).reshape(sizes)[max(first - starts[0], 0) :][: len(found)]
                    corner = max(starts[0] - first, 0), *starts[1:]
                    found[tuple(slice(a, a + n) for a, n in zip(corner, part.shape, strict=True))] = part
                filled += part.size
        if filled != math.prod(found.shape):
            raise InputError(f"The checkpoint {self.folder} is damaged: the chunks of {key} do not make it whole.")
        return found if layer is None else found[0]

    def _loaded(self, place: dict[str, Any]) -> Any:
        with (self.folder / Path(place["relative_path"]).name).open("rb") as file:
            file.seek(place["offset"])
            return unarchived(file.read(place["length"]))

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A damaged pickle can raise anything.
            raise InputError(f"Cannot read {self.folder / name}: {error}. Is it damaged, or cut short?") from None
