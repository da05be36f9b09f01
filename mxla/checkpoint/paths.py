"""Folder operations that work alike on a local disk and in an object store (gs://, s3://).

The checkpoint code uses these in place of `pathlib`. A folder typed `Any` is an `epath.Path` from `open_folder`, which
has `pathlib`'s interface and reaches object stores through fsspec. TensorStore is the library that reads and writes the
arrays.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from etils import epath

from mxla.errors import InputError


def is_remote(path: Any) -> bool:
    """Whether the path is a URL, such as an object store's, and not a local path."""
    return "://" in str(path)


def open_folder(name: str | Path) -> epath.Path:
    """Returns a path object for a local folder or a gs:// or s3:// URL, and refuses other schemes."""
    if is_remote(name) and not str(name).startswith(("gs://", "s3://")):
        raise InputError(f"Checkpoints cannot be kept at {name}: give a folder, or a gs:// or s3:// address.")
    return epath.Path(name)


def resolved(path: Any) -> str:
    """Returns a canonical string for a folder, so that two spellings of one path compare equal."""
    return str(path) if is_remote(path) else str(Path(path).resolve())


def _file_system(path: Any) -> Any:
    """Returns the fsspec file system behind a URL, for which epath has no public accessor.

    Returns None for a local path, and when epath uses TensorFlow's backend.
    """
    backend = path._backend if is_remote(path) else None
    return backend.fs(path) if backend and hasattr(backend, "fs") else None


def entries(folder: Any) -> list[Any]:
    """Lists a folder as it is now, bypassing fsspec's cached listings. A missing folder gives an empty list."""
    if system := _file_system(folder):
        system.invalidate_cache()
    try:
        return list(folder.iterdir()) if folder.is_dir() else []
    except FileNotFoundError:  # A running job has just removed the folder.
        return []


def make_folder(folder: Any) -> None:
    """Creates a local folder. An object store needs none, and s3fs would create a mistyped bucket."""
    if not is_remote(folder):
        folder.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def removed_if_unused(folder: Any) -> Iterator[None]:
    """On exit, removes the folder and its parents if they did not exist on entry and are still empty."""
    missing = []
    if not is_remote(folder):
        missing = [path for path in (Path(folder), *Path(folder).parents) if not path.exists()]
    try:
        yield
    finally:
        for path in missing:
            with contextlib.suppress(OSError):
                path.rmdir()


def kvstore_of(folder: Any) -> Any:
    """Returns TensorStore's key-value store spec for a folder.

    On S3 the spec names the endpoint that s3fs uses, which TensorStore would not find by itself.
    """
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
