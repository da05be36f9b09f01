"""Pieces of logical arrays, as each of several processes saves its own. `name@0:32,64:128` names one."""

import errno
import json
import math
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorstore

from mxla.checkpoint.paths import kvstore_of

type Box = tuple[slice, ...]

_CHUNK_BYTES = 2**30  # S3 takes at most 5 GB in one request.


def whole(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, size) for size in shape)


def lengths(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def overlap(first: Box, second: Box) -> Box | None:
    box = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return box if all(size > 0 for size in lengths(box)) else None


def within(box: Box, outer: Box) -> Box:
    return tuple(slice(x.start - o.start, x.stop - o.start) for x, o in zip(box, outer, strict=True))


def piece_name(name: str, box: Box, shape: tuple[int, ...]) -> str:
    return name if box == whole(shape) else f"{name}@{','.join(f'{side.start}:{side.stop}' for side in box)}"


def parse_piece(piece: str) -> tuple[str, Box | None]:
    """The array's name, and the box unless it is the whole array."""
    name, _, sides = piece.partition("@")
    return name, tuple(slice(*map(int, side.split(":"))) for side in sides.split(",")) if sides else None


def cause_of(error: Exception) -> tuple[int, str]:
    """The system's error number, and a short text. TensorStore has the number within a long message."""
    if found := re.search(r"os_error_code='(\d+)'", str(error)):
        return int(found[1]), os.strerror(int(found[1]))
    return getattr(error, "errno", None) or errno.EIO, str(error)[:400]


def _spec(base: Any, piece: str, **database: Any) -> dict[str, Any]:
    """Orbax keeps a folder's arrays as Zarr in an OCDBT store."""
    return {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": f"{piece}/", **database}}


def open_piece(folder: Any, piece: str, context: Any, **options: Any) -> Any:
    return tensorstore.open(_spec(kvstore_of(folder), piece), context=context, **options).result()


def write_pieces(folder: Any, pieces: Mapping[str, np.ndarray]) -> None:
    """Writes a tree that Orbax can restore. Orbax's own writer works neither on every rank nor on S3."""
    base, context = kvstore_of(folder), tensorstore.Context()

    def create(piece: str, x: np.ndarray) -> Any:
        spec = _spec(base, piece, config={"manifest_kind": "single"})  # A folder has one writer.
        # Compressing takes four times the work, to save a twelfth of the space.
        spec |= {"metadata": {"chunks": _chunks(x), "compressor": None}, "store_data_equal_to_fill_value": True}
        return tensorstore.open(spec, context=context, create=True, dtype=x.dtype, shape=x.shape)

    # All are started before any is awaited, so that they share their commits.
    arrays = _results([create(piece, x) for piece, x in pieces.items()])
    pairs = zip(arrays, pieces.values(), strict=True)
    _results([array.write(x, can_reference_source_data_indefinitely=True).commit for array, x in pairs])
    files = tensorstore.KvStore.open(base, context=context).result()
    files.write("_METADATA", json.dumps(_orbax_metadata(pieces))).result()
    files.write("commit_success.txt", "").result()


def _results(futures: list[Any]) -> list[Any]:
    """Raises a failure only once all have ended, so that none writes into a folder that is being cleared."""
    for future in futures:
        future.exception()
    return [future.result() for future in futures]


def _chunks(x: np.ndarray) -> tuple[int, ...]:
    """The whole array, or a large one in equal parts along its longest axis."""
    shape = list(x.shape)
    if x.nbytes > _CHUNK_BYTES:
        axis = shape.index(max(shape))
        shape[axis] = math.ceil(shape[axis] / math.ceil(x.nbytes / _CHUNK_BYTES))
    return tuple(shape)


def _orbax_metadata(pieces: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Describes a flat dictionary of NumPy arrays."""
    value = {"value_type": "np.ndarray", "skip_deserialize": False}
    leaves = {str((x,)): {"key_metadata": [{"key": x, "key_type": 2}], "value_metadata": value} for x in pieces}
    return {"tree_metadata": leaves, "use_ocdbt": True, "use_zarr3": False}
