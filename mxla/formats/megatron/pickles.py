"""Reads pickles and `torch.save` archives without torch, and without running any code that they name."""

import collections
import io
import pickle
import zipfile
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

# The dtype of each of torch's storage classes, such as `torch.FloatStorage`.
_STORAGES: dict[str, Any] = {
    "Float": "float32",
    "BFloat16": jnp.bfloat16,
    "Half": "float16",
    "Double": "float64",
    "Long": "int64",
    "Int": "int32",
    "Byte": "uint8",
}


class Inert:
    """Replaces each class or function that a pickle names and that is not allowed, and only records its inputs.

    `arguments` holds what it was constructed with, and `fields` the attributes that the pickle sets on it.
    """

    __slots__ = "arguments", "fields"
    arguments: tuple
    fields: dict[str, Any]

    def __new__(cls, *arguments: Any, **_: Any) -> "Inert":
        self = super().__new__(cls)
        self.arguments = arguments
        self.fields = {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.fields = state if isinstance(state, dict) else {}

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    __init__ = __call__ = __setitem__ = append = extend = _ignore


def _rebuild_tensor(storage: Any, offset: int, shape: tuple, strides: tuple, *_: Any) -> Any:
    """Does what torch's `_rebuild_tensor_v2` does, as a NumPy view. NumPy checks that it fits its storage."""
    if not isinstance(storage, np.ndarray):
        return Inert()
    itemsize = storage.itemsize
    return np.ndarray(
        shape, storage.dtype, storage.view(np.uint8), offset * itemsize, [stride * itemsize for stride in strides]
    )


_ALLOWED = {
    "collections.OrderedDict": collections.OrderedDict,
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    **{f"torch.{name}Storage": np.dtype(dtype) for name, dtype in _STORAGES.items()},
}


class _Unpickler(pickle.Unpickler):
    """An unpickler that resolves only the names in `_ALLOWED`. `storage` returns a tensor's bytes by its key."""

    def __init__(self, content: bytes, storage: Callable[[str], bytes] | None = None) -> None:
        super().__init__(io.BytesIO(content))
        self._storage = storage

    def find_class(self, module: str, name: str) -> Any:
        return _ALLOWED.get(f"{module}.{name}", Inert)

    def persistent_load(self, identity: Any) -> Any:
        _, dtype, key, *_ = identity
        return np.frombuffer(self._storage(key), dtype) if self._storage and isinstance(dtype, np.dtype) else Inert()


def unpickled(content: bytes) -> Any:
    """Returns a pickle's value, with `Inert` in place of each object of a class that is not allowed."""
    return _Unpickler(content).load()


def unarchived(content: bytes) -> Any:
    """Returns the value in a `torch.save` archive, with tensors as NumPy arrays. zipfile checks each CRC."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        root = archive.namelist()[0].partition("/")[0]
        return _Unpickler(archive.read(f"{root}/data.pkl"), lambda key: archive.read(f"{root}/data/{key}")).load()
