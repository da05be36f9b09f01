"""What the exports of all formats share."""

import contextlib
import functools
import glob
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mxla.checkpoint.megatron_folders import require_outside
from mxla.checkpoint.source import Weight, Weights
from mxla.data.store.drafts import scratch_folder
from mxla.errors import InputError

DTYPES = ("float32", "bfloat16", "float16")
_FLOAT32 = ("router_bias", "dt_bias", "a_log", "skip")  # Whatever the type of the export.


def as_stored(weights: Weights, dtype: str) -> Weights:
    def read(name: str) -> np.ndarray:
        with np.errstate(over="ignore"):
            array = weights[name].read().astype("float32" if name.endswith(_FLOAT32) else dtype, copy=False)
        if not np.isfinite(array).all():
            raise InputError(f"{name} is not finite in {dtype}" + ": use bfloat16" * (dtype == "float16") + ".")
        return array

    if dtype not in DTYPES:
        raise InputError(f"An export cannot be {dtype}: choose from {', '.join(DTYPES)}.")
    return {name: Weight(weight.shape, functools.partial(read, name)) for name, weight in weights.items()}


@contextlib.contextmanager
def atomic_directory(folder: Path, *, last: str) -> Iterator[Path]:
    """What is written into the draft appears in the folder only when all is whole, and `last` last."""
    folder = folder.resolve()
    _require_empty(folder)
    require_outside(folder)
    with scratch_folder(folder) as draft:
        _require_empty(folder)  # Another export may have held the lock.
        _remove_unlocked_drafts(folder)
        yield draft
        if not folder.exists():
            draft.rename(folder)
            return
        for file in sorted(draft.iterdir(), key=lambda file: file.name == last):
            shutil.move(file, folder)


def _require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is already there, and an export overwrites nothing: remove it, or name another.")


def _remove_unlocked_drafts(folder: Path) -> None:
    """Removes what a killed export of mxla 0.1 left, whose drafts had random names."""
    for scratch in folder.parent.glob(glob.escape(f".{folder.name}.") + "[a-z0-9_]" * 8):
        if [path.name for path in scratch.glob("*")] == ["export"]:
            shutil.rmtree(scratch, ignore_errors=True)


def write_files(folder: Path, files: Mapping[str, Any]) -> None:
    """Each is bytes, text or a JSON object."""
    for name, content in files.items():
        text = json.dumps(content, indent=2, ensure_ascii=False) + "\n" if isinstance(content, dict) else content
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
