"""A folder on a disk or in an object store, as Python's paths and as TensorStore reach it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from etils import epath

from mxla.errors import InputError


def is_remote(path: Any) -> bool:
    return "://" in str(path)


def open_folder(name: str | Path) -> epath.Path:
    if is_remote(name) and not str(name).startswith(("gs://", "s3://")):
        raise InputError(f"Checkpoints cannot be kept at {name}: give a folder, or a gs:// or s3:// address.")
    return epath.Path(name)


def resolved(path: Any) -> str:
    """One name for all spellings of a folder."""
    return str(path) if is_remote(path) else str(Path(path).resolve())


def _file_system(path: Any) -> Any:
    """The fsspec object behind an address, which epath has no public name for. None on a disk or with TensorFlow."""
    backend = path._backend if is_remote(path) else None
    return backend.fs(path) if backend and hasattr(backend, "fs") else None


def entries(folder: Any) -> list[Any]:
    """What a folder holds now, or nothing if it is none. fsspec would answer from a listing that it remembers."""
    if system := _file_system(folder):
        system.invalidate_cache()
    try:
        return list(folder.iterdir()) if folder.is_dir() else []
    except FileNotFoundError:  # Its run has just removed it.
        return []


def make_folder(folder: Any) -> None:
    """An object store needs none, and s3fs would create a mistyped bucket."""
    if not is_remote(folder):
        folder.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def removed_if_unused(folder: Any) -> Iterator[None]:
    """Afterwards removes the folder and those above it, as far as they are new and empty."""
    new = [] if is_remote(folder) else [path for path in (Path(folder), *Path(folder).parents) if not path.exists()]
    try:
        yield
    finally:
        for path in new:
            with contextlib.suppress(OSError):
                path.rmdir()


def kvstore_of(folder: Any) -> Any:
    """TensorStore's spec for a folder. On S3 it gets the endpoint that s3fs uses, which it would not find itself."""
    if not is_remote(folder):
        return {"driver": "file", "path": f"{folder}/"}
    scheme, _, rest = str(folder).partition("://")
    bucket, _, path = rest.partition("/")
    spec = {"driver": "gcs" if scheme == "gs" else scheme, "bucket": bucket, "path": f"{path}/"}
    if scheme == "s3" and (system := _file_system(folder)):
        client = system.s3.meta
        if not urlsplit(client.endpoint_url).netloc.endswith(".amazonaws.com"):
            spec |= {"endpoint": client.endpoint_url.rstrip("/"), "aws_region": client.region_name or "us-east-1"}
    return spec
