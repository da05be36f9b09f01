"""The paths of a run: its folder, and those in its settings, which are made absolute."""

import os
from pathlib import Path
from typing import Any

from mxla.checkpoint.run_folder import check_run_folder
from mxla.checkpoint.saved import Checkpoint
from mxla.config import Config
from mxla.errors import InputError
from mxla.formats.opening import is_hub_name

type PathLike = str | os.PathLike[str]


def run_folder_of(out: PathLike) -> Path:
    """Returns the absolute run folder that `out` names, or raises an `InputError` if no run can be written there."""
    folder = Path(out).expanduser().absolute()
    if "://" in os.fspath(out):
        raise InputError(
            f"The run folder must be on a disk. For checkpoints in an object store, set checkpoint.folder={out}."
        )
    check_run_folder(folder)
    return folder


def with_absolute_paths(config: Config, saved: Checkpoint | None) -> Config:
    """Makes every local path absolute, so that the saved config means the same from any working directory."""
    data = config.data
    settings: dict[str, Any] = {}
    for name in ("start_from", "vision_from"):
        saved_path = getattr(saved.config.checkpoint, name) if saved else None
        settings[f"checkpoint.{name}"] = _absolute_model(getattr(config.checkpoint, name), saved_path)
    store = config.checkpoint.folder
    settings["checkpoint.folder"] = store if store is None or "://" in store else _absolute(store)
    settings["data.paths"] = [_absolute_data(path) for path in data.paths]
    settings["data.validation_paths"] = [_absolute_data(path) for path in data.validation_paths]
    settings["data.image_folder"] = data.image_folder and _absolute_data(data.image_folder)
    template = data.chat_template
    settings["data.chat_template"] = template if template is None or template == "plain" else _absolute_data(template)
    if data.tokenizer != "bytes" and Path(data.tokenizer).expanduser().exists():
        settings["data.tokenizer"] = _absolute_data(data.tokenizer)
    return config.override(settings)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _absolute_data(path: str) -> str:
    """Leaves built-in names and URLs as they are, and keeps a final slash, which means a folder."""
    if path in ("demo", "mock", "") or "://" in path:
        return path
    return f"{_absolute(path)}/" if path.endswith("/") else _absolute(path)


def _absolute_model(path: str | None, saved_path: str | None) -> str | None:
    """Leaves URLs and Hub names as they are. A name that the run has saved as a local path is one, even if deleted."""
    if not path or "://" in path:
        return path
    if is_hub_name(path) and saved_path != os.path.abspath(path):
        return path
    return _absolute(path)
