"""Lets a LoRA checkpoint name its *base*, the saved model with its frozen weights, in place of repeating them.

A new run describes its base with `describe_base`. A `LoraCheckpoint` finds the base again, and verifies each array that
it takes from there. Frozen weights that no lasting model holds, such as upcycled experts, stay in the checkpoint.
"""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from mxla.checkpoint.base import BaseArray, BaseRecord
from mxla.checkpoint.paths import entries, is_remote, open_folder, resolved
from mxla.checkpoint.pieces import Box, whole
from mxla.checkpoint.saved import Checkpoint, DamagedError, checksum
from mxla.checkpoint.source import SavedModel, Weight, Weights
from mxla.checkpoint.store import protect
from mxla.cluster.process_group import ProcessGroup
from mxla.errors import InputError
from mxla.formats.huggingface.peft_import import Adapted
from mxla.formats.huggingface.pretrained import Pretrained

BASE_VARIABLE = "MXLA_LORA_BASE"
_log = logging.getLogger(__name__)

type Opener = Callable[..., SavedModel]  # `open_model`.


def _items_of(model: SavedModel) -> dict[str, Weights]:
    return {"weights": model.weights(), "unused": model.unused_tensors()}


def _rounded(weight: Weight, dtype: str) -> np.ndarray:
    return weight.read().astype(dtype, copy=False)


def _place_of(model: SavedModel, group: ProcessGroup) -> dict[str, Any] | None:
    """Returns the fields of a `BaseRecord` that name the model, or None if it may not give the same weights later.

    An mxla checkpoint is protected from its own run's pruning. All ranks call this.
    """
    if isinstance(model, Adapted):
        reason = "merging its adapter may round otherwise on another machine"
    elif isinstance(model, Checkpoint) and not group.broadcast("the keeping of the base", lambda: protect(model)):
        reason = "its run may delete it, and it cannot be marked to stay"
    else:
        revision = model.revision if isinstance(model, Pretrained) else None
        return {
            "name": model.name if isinstance(model, Pretrained) and revision else resolved(model.path),
            "revision": revision,
            "step": model.record["step"] if isinstance(model, Checkpoint) else None,
            "fingerprint": model.fingerprint,
        }
    _log.info("each checkpoint will hold the frozen weights of %s, since %s", model.path, reason)
    return None


def describe_base(model: SavedModel, dtypes: Mapping[str, str], group: ProcessGroup) -> BaseRecord | None:
    """Returns the record of `model` as the base of a new run, or None if checkpoints must hold all weights.

    `dtypes` names the weights that the run has taken from it and frozen. All ranks call this, and share the reading.
    """
    place = _place_of(model, group)
    if place is None:
        return None
    _log.info("checkpoints leave the frozen weights to %s: keep it, or set lora.save_base=true", place["name"])
    items = _items_of(model)
    wanted = [("weights", name) for name in sorted(dtypes)] + [("unused", name) for name in sorted(items["unused"])]

    def describe(item: str, name: str) -> BaseArray:
        weight = items[item][name]
        if item == "weights" and isinstance(model, Checkpoint):
            return BaseArray(list(weight.shape), dtypes[name], checksum=None)
        array = _rounded(weight, dtypes[name]) if item == "weights" else weight.read()
        return BaseArray(list(weight.shape), array.dtype.name, checksum(array))

    share = [(item, name, describe(item, name)) for item, name in wanted[group.rank :: group.size]]
    arrays: dict[str, dict[str, BaseArray]] = {item: {} for item in items}
    for of_rank in group.reduce_and_broadcast("the checksums of the base", share, list):
        for item, name, array in of_rank:
            arrays[item][name] = BaseArray(*array)
    return BaseRecord(**place, arrays=arrays)  # type: ignore[typeddict-item]


class _FromBase:
    """An array of the base, as the run held it. It is indexed like a `StoredArray`, and verified as it is read."""

    def __init__(self, name: str, weight: Weight, stated: BaseArray, refuse: Callable[[str], InputError]) -> None:
        self.shape = tuple(stated.shape)
        self.dtype = np.dtype(stated.dtype)
        self._name = name
        self._weight = weight
        self._checksum = stated.checksum
        self._refuse = refuse

    def __getitem__(self, box: Box) -> np.ndarray:
        try:
            if self._checksum is None and self._weight.read_box:
                return self._weight.read_box(box).astype(self.dtype, copy=False)
            array = _rounded(self._weight, self.dtype.name)
        except DamagedError as error:  # A resume must not take this for damage to the run's own checkpoint.
            raise self._refuse(str(error).removesuffix(".")) from None
        if self._checksum is not None and checksum(array) != self._checksum:
            raise self._refuse(f"{self._name} has changed since the run began")
        return array[box]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[whole(self.shape)], dtype)


class LoraCheckpoint(Checkpoint):
    """A checkpoint whose record names a base. That is opened only once a weight is asked for.

    With `moved_to`, the base must be there. Otherwise it is the first of these that has the recorded weights: the
    recorded place, the same place relative to a run that has moved, and the one in the variable `MXLA_LORA_BASE`.
    """

    def __init__(self, path: Any, open_model: Opener, moved_to: str | None = None) -> None:
        super().__init__(path)
        self._open_model = open_model
        self._moved_to = moved_to

    @property
    def base(self) -> SavedModel:
        """The base. Raises `InputError` if it is missing, or is another model."""
        return self._found[0]

    def model_arrays(self, item: str) -> dict[str, Any]:
        if not self.record["base"]["arrays"][item]:
            return self.arrays(item)
        return self._found[1][item] | self.arrays(item)

    def base_for_next_checkpoints(self, group: ProcessGroup) -> BaseRecord | None:
        """Returns the base's record with the place where it is now, or None if it cannot be named. All ranks call."""
        place = _place_of(self.base, group)
        return BaseRecord(**place, arrays=self.record["base"]["arrays"]) if place else None  # type: ignore[typeddict-item]

    @functools.cached_property
    def _found(self) -> tuple[SavedModel, dict[str, dict[str, _FromBase]]]:
        """The base, and the arrays to take from it by item."""
        stated = self.record["base"]
        problems: dict[str, str] = {}
        for place in self._places():
            revision = stated["revision"] if place == stated["name"] else None
            for name in self._candidates(place):
                try:
                    model = self._open_model(name, revision=revision)
                    return model, self._arrays_in(model)
                except (InputError, OSError) as error:
                    is_gone = os.path.isabs(name) and not os.path.exists(name)
                    problems.setdefault(place, "it does not exist" if is_gone else str(error).removesuffix("."))
        raise self._refusal("; ".join(f"at {place}, {problem}" for place, problem in problems.items()))

    def _places(self) -> Iterator[str]:
        if self._moved_to:
            yield self._moved_to
            return
        name = self.record["base"]["name"]
        yield name
        if os.path.isabs(name) and not is_remote(self.path):
            relative = os.path.relpath(name, resolved(self.record["run"]))
            beside = os.path.normpath(os.path.join(resolved(self.path.parent.parent), relative))
            if beside != name and any(map(os.path.exists, self._candidates(beside))):
                yield beside
        if given := os.environ.get(BASE_VARIABLE):
            yield given

    def _candidates(self, place: str) -> Iterator[str]:
        """Yields `place`, and then where the base's step may be if `place` is its run, or that has set it aside."""
        yield place
        step = self.record["base"]["step"]
        if step is None:
            return
        path = open_folder(place if is_remote(place) else os.path.abspath(os.path.expanduser(place)))
        nearby = []
        for folder in (path / "checkpoints", path, path.parent):
            with contextlib.suppress(Exception):  # It may be unreadable, and object stores have errors of their own.
                nearby += entries(folder)
        yield from (
            str(entry) for entry in nearby if re.fullmatch(rf"((abandoned|damaged)-)?{step}(-\d+)?", entry.name)
        )

    def _arrays_in(self, model: SavedModel) -> dict[str, dict[str, _FromBase]]:
        """Returns the arrays to take from `model`. Raises `InputError` with the difference if it is not the base."""
        stated = self.record["base"]
        is_same = model.fingerprint == stated["fingerprint"]
        if not is_same and (stated["step"] is not None or isinstance(model, Checkpoint)):
            raise InputError("it is another model or step")
        items = _items_of(model)
        arrays: dict[str, dict[str, _FromBase]] = {item: {} for item in items}
        for item, by_name in stated["arrays"].items():
            for name, fields in by_name.items():
                array, weight = BaseArray(*fields), items[item].get(name)
                if weight is None or list(weight.shape) != array.shape:
                    raise InputError(f"it has no {name} of the shape {tuple(array.shape)}")
                # Other files may hold the same weights, such as other shards. Only reading them all can tell.
                if not is_same and checksum(_rounded(weight, array.dtype)) != array.checksum:
                    raise InputError(f"{name} has changed since the run began")
                arrays[item][name] = _FromBase(name, weight, array, self._refusal)
        return arrays

    def _refusal(self, problem: str) -> InputError:
        stated = self.record["base"]
        base = f"{stated['name']} (revision {stated['revision']})" if stated["revision"] else stated["name"]
        return InputError(
            f"The checkpoint {self.path} holds LoRA adapters, and needs the frozen weights of its base, {base}. "
            f"But {problem}. Restore the base as it was, or name its new place in the environment variable "
            f"{BASE_VARIABLE}. To resume, you may also repeat the run's first command with that place as --from."
        )
