"""Checks a batch, and lays it out as microbatches."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mxla.config import Config
from mxla.data.sampling.rows import Batch
from mxla.errors import InputError
from mxla.models.inputs import check_values, own_inputs, shapes_of

_FIELDS = ("tokens", "labels", "loss_mask", "positions", "documents", "padding")
_OF_ROWS = ("swapped", "order_mask")  # BERT's second target, and whether it counts.


def validate_and_fill_batch(given: Any, config: Config, rows: int | None) -> Batch:
    """Fills in the optional fields. A bare array holds `seq_len + 1` tokens a row."""
    length, model = config.train.seq_len, config.model
    batch = {name: np.asarray(x) for name, x in (given if isinstance(given, Mapping) else {"tokens": given}).items()}
    of_rows = _OF_ROWS if model.bert and model.bert.sentence_order else ()
    known = (*_FIELDS, *shapes_of(model, length), *of_rows)
    if "tokens" not in batch or set(batch) - set(known):
        raise InputError(f"A batch has `tokens` and may have {', '.join(known[1:])}, but this one has {list(batch)}.")
    if model.bert and "labels" not in batch:
        raise InputError("BERT's batch needs `labels`: the tokens as they were before masking.")
    for name, x in ((name, batch[name]) for name in _FIELDS if name in batch):
        columns = length + (name == "tokens" and "labels" not in batch)
        if x.shape != (rows or len(batch["tokens"]), columns):
            extra = " (one more token than train.seq_len, since there are no labels)" * (columns > length)
            raise InputError(
                f"The batch's {name} have the shape {x.shape}, but the settings ask for {(rows, columns)}{extra}."
            )
    if "labels" not in batch:
        batch |= {"tokens": batch["tokens"][:, :-1], "labels": batch["tokens"][:, 1:]}
    shape = batch["tokens"].shape
    mask = batch["loss_mask"] = batch.get("loss_mask", np.ones(shape)).astype(np.float32)
    if (mask < 0).any():
        raise InputError("The batch's loss_mask is negative in places: use 0 for a target that does not count.")
    batch["labels"] = np.where(mask == 0, 0, batch["labels"])  # Such labels are often -100.
    unseen = np.cumsum(mask[:, ::-1] > 0, axis=1)[:, ::-1] == 0  # In a decoder, no target can depend on these.
    batch.setdefault("padding", unseen & (not model.bert))
    batch["padding"] = batch["padding"] != 0
    here = np.broadcast_to(np.arange(length), shape)
    if config.data.isolate_documents:
        ids = batch.get("documents", np.zeros(shape))
        opens = ids != np.roll(ids, 1, axis=1)
        batch["documents"] = opens.cumsum(axis=1)
        if "positions" not in batch and config.data.reset_positions is not False:
            here = here - np.maximum.accumulate(np.where(opens, here, 0), axis=1)
    elif "documents" in batch:
        raise InputError(
            "The batch has `documents`, but data.isolate_documents is false: drop them, or set it to true."
        )
    batch.setdefault("positions", here)
    batch |= own_inputs(batch, model, fixed=True)
    for name, default in zip(of_rows, (0, "swapped" in batch), strict=False):
        x = batch.get(name, np.full(len(mask), default))
        if x.shape != mask.shape[:1] or not np.isin(x, (0, 1)).all():
            raise InputError(f"The batch's {name} must be 0 or 1 for each of its {len(mask)} rows.")
        batch[name] = x.astype(np.int32)
    check_values(batch, model)
    return batch


def as_microbatches(batch: Batch, rows: np.ndarray) -> Batch:
    """Arrays that are shaped like `rows`, which numbers them [M, B]. A short batch is filled with dead rows."""

    def laid_out(name: str, x: np.ndarray) -> np.ndarray:
        dtype = np.uint8 if name == "images" else np.float32 if name == "loss_mask" else np.int32
        padded = np.full((rows.size, *x.shape[1:]), name == "padding", dtype)
        padded[: len(x)] = x
        return padded.reshape(*rows.shape, *x.shape[1:])

    return {name: laid_out(name, x) for name, x in (batch | {"rows": rows.ravel()}).items()}
