"""Finds each parameter's optimizer state in a Megatron checkpoint, whichever of Megatron's optimizers saved it.

A *state* is one kind of value, such as `exp_avg`. It is stored in a tensor of the weight's shape, in a flattened one
(`flattened.py`), or in the distributed optimizer's buckets (`buckets.py`). A job with Muon may have two of these forms.
"""

import functools
import re
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from mxla.checkpoint.pieces import Box
from mxla.formats.megatron.buckets import Buckets, has_buckets
from mxla.formats.megatron.flattened import is_flattened, read_flattened
from mxla.formats.megatron.shards import Shards

type Reader = Callable[[Box], np.ndarray]  # Reads a box of a tensor, as float32.

# The groups are the name of the state and the key of its weight.
_STATE_KEY = re.compile(r"(?:chained_\d+\.)*optimizer\.state\.(\w+)\.(.*)")
# Muon's momentum takes the place of Adam's first moment.
_SAME_STATE = {"fp32_param": "param", "momentum_buffer": "exp_avg"}


class OptimizerState:
    """The state of the parameters with these `keys`. Buckets that cannot be read raise `UnreadableError`."""

    def __init__(self, shards: Shards, keys: Collection[str]) -> None:
        self._shards = shards
        self._named: dict[tuple[str, str], str] = {}  # The stored tensor's key, by the state and the weight's key.
        for stored in shards.shapes:
            if (match := _STATE_KEY.fullmatch(stored)) and match[2] in keys:
                self._named[_SAME_STATE.get(match[1], match[1]), match[2]] = stored
        self.in_buckets = {key for key in keys if ("exp_avg", key) not in self._named} if has_buckets(shards) else set()
        self._buckets = Buckets(shards, sorted(self.in_buckets))

    def readers(self, state: str) -> dict[str, Reader]:
        """Returns a reader of `param`, `exp_avg` or `exp_avg_sq` for each weight that has it, by the weight's key."""
        shards = self._shards
        readers: dict[str, Reader] = {
            key: functools.partial(shards.read, key, values=functools.partial(self._buckets.values, state, key))
            for key in self.in_buckets
        }
        for (its_state, key), stored in self._named.items():
            if its_state != state:
                continue
            if shards.shapes[stored] == shards.shapes[key]:
                readers[key] = functools.partial(shards.read, stored)
            elif is_flattened(shards.shapes[stored], shards.shapes[key]):
                readers[key] = functools.partial(read_flattened, shards, stored, shards.shapes[key])
        return readers

    @property
    def under_muon(self) -> set[str]:
        """The keys of the weights that have Muon's momentum, and so no second moment."""
        return {key for (_, key), stored in self._named.items() if ".momentum_buffer." in stored}

    def adam_step(self, common: dict[str, Any]) -> int | None:
        """Returns Adam's step count, which lags the iteration by the steps that were skipped."""
        # With buckets, each model-parallel rank saves the rest of its optimizer's state as an object.
        return _step_in([common.get("optimizer"), *self._shards.objects(".dp_group_idx_0.optimizer")])


def _step_in(state: Any) -> int | None:
    """Finds a step count in an optimizer's state, which each of Megatron's optimizers nests differently."""
    if isinstance(state, dict):
        step = state.get("common_step", state.get("step"))
        if isinstance(step, int | float | np.ndarray):
            return int(np.ravel(step)[0])
        children = list(state.values())
    elif isinstance(state, list):
        children = state
    else:
        return None
    for child in children:
        if step := _step_in(child):
            return step
    return None
