"""Reads pickles and torch's archives without running anything that they name, and without torch."""

import collections
import io
import pickle
import zipfile
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

_STORAGES: dict[str, Any] = {
    "Float": "float32",
    "BFloat16": jnp.bfloat16,
    "Half": "float16",
    "Double": "float64",
    "Long": "int64",
}
_STORAGES |= {"Int": "int32", "Byte": "uint8"}


class Inert:
    """Stands in for any class or function that is not on the list. It only keeps what it is given."""

    __slots__ = "arguments", "fields"
    arguments: tuple
    fields: dict[str, Any]

    def __new__(cls, *arguments: Any, **_: Any) -> "Inert":
        self = super().__new__(cls)
        self.arguments, self.fields = arguments, {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.fields = state if isinstance(state, dict) else {}

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    __init__ = __call__ = __setitem__ = append = extend = _ignore


def _tensor(storage: Any, offset: int, shape: tuple, strides: tuple, *_: Any) -> Any:
    """NumPy checks that it lies within its storage."""
    if not isinstance(storage, np.ndarray):
        return Inert()
    size = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage.view(np.uint8), offset * size, [n * size for n in strides])


_ALLOWED = {
    "collections.OrderedDict": collections.OrderedDict,
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor_v2": _tensor,
    **{f"torch.{name}Storage": np.dtype(dtype) for name, dtype in _STORAGES.items()},
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, storage: Callable[[str], bytes] | None = None) -> None:
        super().__init__(io.BytesIO(content))
        self._storage = storage

    def find_class(self, module: str, name: str) -> Any:
        return _ALLOWED.get(f"{module}.{name}", Inert)

    def persistent_load(self, identity: Any) -> Any:
        _, dtype, key, *_ = identity
        return np.frombuffer(self._storage(key), dtype) if self._storage and isinstance(dtype, np.dtype) else Inert()


def unpickled(content: bytes) -> Any:
    return _Unpickler(content).load()


def unarchived(content: bytes) -> Any:
    """What `torch.save` was given. Each member is verified against its checksum."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        root = archive.namelist()[0].partition("/")[0]
        return _Unpickler(archive.read(f"{root}/data.pkl"), lambda key: archive.read(f"{root}/data/{key}")).load()
