"""Describes and checks the inputs that a model takes beside its tokens. Each family lists its own."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mxla.errors import InputError


class InputSpec(NamedTuple):
    """One of a model's extra inputs, as training gives it."""

    shape: tuple[int, ...]  # The shape of one row, without the batch dimension.
    dtype: type[np.generic] = np.int32
    required: bool = False  # An input that is not required defaults to zeros.
    free_dimension: int | None = None  # No weight fixes this one, so it may vary outside training. 0 is the batch.


def take_input(batch: Mapping[str, Any], name: str, spec: InputSpec, *, fixed: bool) -> Any:
    """Returns the batch's input of this name, or its default. If `fixed`, even its free dimension must fit `spec`."""
    expected = [len(batch["tokens"]), *spec.shape]
    if spec.required and name not in batch:
        raise InputError(f"This model needs `{name}` beside its tokens, of a shape such as {tuple(expected)}.")
    array = batch[name] if name in batch else np.zeros(expected, spec.dtype)
    if not fixed and spec.free_dimension is not None and array.ndim == len(expected):
        expected[spec.free_dimension] = max(array.shape[spec.free_dimension], 1)
    if array.shape != tuple(expected):
        raise InputError(f"The {name} have the shape {array.shape}, but the model needs {tuple(expected)}.")
    return array


def check_ids(inputs: Mapping[str, np.ndarray], name: str, setting: str, limit: int) -> None:
    """Refuses the input `name`, if present, unless it holds integers from 0 to `limit` - 1.

    `setting` is the one that gives the limit. A `limit` of 0 allows any integer.
    """
    ids = inputs.get(name)
    if ids is None:
        return
    if not np.issubdtype(ids.dtype, np.integer):
        raise InputError(f"The {name} must be integers, not {ids.dtype}.")
    if not limit or (ids.min() >= 0 and ids.max() < limit):
        return
    ids = ids.reshape(len(ids), -1)
    row, place = np.argwhere((ids < 0) | (ids >= limit))[0]
    if name == "labels" and ids[row, place] < 0:
        remedy = "Mask such targets with loss_mask."
    else:
        remedy = f"Correct the data, or raise {setting}."
    raise InputError(
        f"The {name} hold {ids[row, place]} at row {row}, position {place}, outside 0 to {limit - 1}. {remedy}"
    )


def check_padding(inputs: Mapping[str, np.ndarray], name: str) -> None:
    """Refuses the padding mask `name`, if present, if it splits a row's real tokens. No attention mask can say that."""
    if name not in inputs:
        return
    edges = np.diff(inputs[name] == 0, axis=1, prepend=False, append=False).sum(axis=1)  # Two for each real run.
    if (edges > 2).any():
        raise InputError(f"The {name} is true between real tokens. It must be true at a row's ends only.")
