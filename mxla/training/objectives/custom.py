"""The objective of `Trainer(config, loss=f)`: a user's function of the labels' log probabilities."""

from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxla.config import Config
from mxla.data.sampling.rows import Batch
from mxla.errors import InputError
from mxla.layers.predictions import Predictions
from mxla.runtime.blocks import Arrays
from mxla.training.objectives.head import HeadObjective

# From the log probabilities [rows, sequence] and those rows of the batch, to a loss for each token.
type LossFunction = Callable[[Array, Arrays], Array]

_OWN = "own/"  # Begins the input's name of each further array, so that none can clash with one of mxla's.
_SHOWN_FIELDS = ("tokens", "labels", "loss_mask", "positions", "documents", "padding")


class CustomLoss(HeadObjective):
    """The mean of the function's losses under `loss_mask`. The first batch decides which further arrays all have."""

    def __init__(self, config: Config, function: LossFunction) -> None:
        super().__init__(config)
        train = config.train
        if not callable(function):
            raise InputError(f"loss= takes a function of the log probabilities and the batch, not {function!r}.")
        if train.objective != "cross_entropy" or train.z_loss or train.loss_average != "token":
            raise InputError("train.objective, train.z_loss and train.loss_average have no effect on your own loss.")
        self._function = function
        self._blanks: Batch | None = None  # A row of each further array.

    def blank_fields(self) -> Batch:
        return {name.removeprefix(_OWN): blank for name, blank in (self._blanks or {}).items()}

    def with_further_fields(self, batch: Batch, known: Collection[str]) -> Batch:
        further = {f"{_OWN}{name}": array for name, array in batch.items() if name not in known}
        for name, array in further.items():
            if array.dtype.kind in "OSUMm" or array.shape[:1] != batch.get("tokens", array).shape[:1] or not array.ndim:
                raise InputError(
                    f"The batch's {name.removeprefix(_OWN)} must be numbers with an entry for each row, but it is "
                    f"{array.dtype} of the shape {array.shape}."
                )
        blanks = {
            name: np.zeros((1, *array.shape[1:]), jax.dtypes.canonicalize_dtype(array.dtype))
            for name, array in further.items()
        }
        if self._blanks is None:
            self._blanks = blanks
            self.row_fields = {**self.row_fields, **{name: blank.dtype for name, blank in blanks.items()}}
        if _described(blanks) != _described(self._blanks):
            raise InputError(
                f"Every batch needs the further arrays of the first, whose rows have {_described(self._blanks)}. "
                f"This one's have {_described(blanks)}."
            )
        return {name: array for name, array in batch.items() if name in known} | further

    def head_loss(self, predictions: Predictions, inputs: Arrays) -> tuple[Array, Arrays]:
        batch = {name.removeprefix(_OWN): x for name, x in inputs.items() if name in _SHOWN_FIELDS or _OWN in name}
        is_target_BS = inputs["loss_mask"] > 0
        # The two selections keep whatever the function does at a masked token out of the loss and the gradient.
        losses_BS = self._function(jnp.where(is_target_BS, predictions.logprobs(), 0), batch)
        if (shape := getattr(losses_BS, "shape", None)) != is_target_BS.shape:
            found = type(losses_BS).__name__ if shape is None else f"the shape {shape}"
            raise InputError(f"loss= must return a loss for each token, {is_target_BS.shape}, but returned {found}.")
        total = (jnp.where(is_target_BS, losses_BS, 0) * inputs["loss_mask"]).sum()
        return total * inputs["loss_factor"], {"loss_sum": total}


def _described(blanks: Batch) -> str:
    parts = [f"{name.removeprefix(_OWN)} {x.dtype}{list(x.shape[1:])}" for name, x in sorted(blanks.items())]
    return ", ".join(parts) or "none"
