"""What the exports to all formats share: casting the weights, and writing the output folder atomically.

The Hugging Face and the Megatron export both use it. `Weights` maps names to `Weight`s, each of which has a shape and
reads its values on demand, so that the whole model need not be in memory.
"""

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
# Weights with these name endings stay in float32, whatever the dtype of the export: the MoE router's expert bias,
# and Mamba's dt_bias, A_log and D. The endings are attribute names in layers/moe.py and layers/mamba.py.
_FLOAT32 = ("router_bias", "dt_bias", "a_log", "skip")


def cast_weights(weights: Weights, dtype: str) -> Weights:
    """Returns the weights cast to the export's dtype, except that those in `_FLOAT32` stay in float32.

    A dtype outside `DTYPES` raises `InputError`, and so does reading a weight that is not finite after the cast.
    """

    def read(name: str) -> np.ndarray:
        with np.errstate(over="ignore"):
            array = weights[name].read().astype("float32" if name.endswith(_FLOAT32) else dtype, copy=False)
        if not np.isfinite(array).all():
            remedy = ": use bfloat16" if dtype == "float16" else ""
            raise InputError(f"{name} is not finite in {dtype}{remedy}.")
        return array

    if dtype not in DTYPES:
        raise InputError(f"An export cannot be {dtype}: choose from {', '.join(DTYPES)}.")
    return {name: Weight(weight.shape, functools.partial(read, name)) for name, weight in weights.items()}


@contextlib.contextmanager
def atomic_directory(folder: Path, *, last: str) -> Iterator[Path]:
    """Yields a scratch folder whose contents move to `folder` only if the block succeeds.

    `folder` must be missing or empty. If it exists, the files are moved one by one, and the file named `last` goes
    last, so that its presence shows that the export is whole.
    """
    folder = folder.resolve()
    _require_empty(folder)
    require_outside(folder)  # Refuses a path within a folder of Megatron's checkpoints.
    with scratch_folder(folder) as draft:  # This also locks `folder` against other processes.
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
    """Removes the scratch folders, with random names, that a killed export of mxla 0.1 has left."""
    for scratch in folder.parent.glob(glob.escape(f".{folder.name}.") + "[a-z0-9_]" * 8):
        if [path.name for path in scratch.glob("*")] == ["export"]:
            shutil.rmtree(scratch, ignore_errors=True)


def write_files(folder: Path, files: Mapping[str, Any]) -> None:
    """Writes files by their relative paths. Each content is bytes, text, or a dictionary to write as JSON."""
    for name, content in files.items():
        text = json.dumps(content, indent=2, ensure_ascii=False) + "\n" if isinstance(content, dict) else content
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
