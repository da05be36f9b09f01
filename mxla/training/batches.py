"""Checks a batch on the host, fills in its optional fields, and lays it out as microbatches.

Training and evaluation pass their batches through here before the compiled step, much as in Megatron's `get_batch`.
A batch is a dictionary of NumPy arrays (its fields), with one row per sample. The *objective* is the loss, and owns
fields such as `labels` and `loss_mask`. A *target* is a label that the loss mask counts. The *family* is the kind of
model, such as BERT or T5, which may take further inputs. In array names, M is microbatches, B rows and S
sequence.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mxla.config import Config
from mxla.data.sampling.rows import Batch
from mxla.errors import InputError
from mxla.models.table import model_family
from mxla.training.objectives import Objective, objective_of

_SEQUENCE_FIELDS = ("positions", "documents", "padding")  # Every model reads them. Each has one value per token.


def validate_and_fill_batch(
    raw_batch: Any, config: Config, rows: int | None, objective: Objective | None = None
) -> Batch:
    """Returns a batch with every field that the step reads, or raises an `InputError` that says what is wrong.

    `raw_batch` maps field names to arrays, or is a bare array with `seq_len + 1` tokens per row.
    `rows` is the number of rows that it must have. With None, any number will do. `objective` defaults to that of
    the settings.

    The result has `tokens`, `labels`, `loss_mask`, `padding` and `positions`, each [rows, seq_len], and the family's
    own fields. With `data.isolate_documents` it also has `documents`. By default the labels are the next tokens, and
    all of them count. A masked label is replaced by 0.
    """
    objective = objective or objective_of(config)
    family = model_family(config.model)
    fields = raw_batch if isinstance(raw_batch, Mapping) else {"tokens": raw_batch}
    batch = {name: np.asarray(array) for name, array in fields.items()}
    batch = objective.with_further_fields(batch, _known_fields(config, objective))
    _check_names_and_shapes(batch, config, objective, rows)
    batch = objective.fill_targets(batch)
    batch["padding"] = _padding(batch, config)
    batch |= _documents_and_positions(batch, config)
    batch |= family.extra_inputs(batch, training_shapes=True)
    family.check_values(batch)
    return batch


def _token_fields(objective: Objective) -> tuple[str, ...]:
    return ("tokens", *objective.token_fields, *_SEQUENCE_FIELDS)


def _known_fields(config: Config, objective: Objective) -> tuple[str, ...]:
    of_family = model_family(config.model).input_specs(config.train.seq_len)
    return (*_token_fields(objective), *of_family, *objective.row_fields)


def _check_names_and_shapes(batch: Batch, config: Config, objective: Objective, rows: int | None) -> None:
    """Refuses a batch without `tokens`, with an unknown field, or with a per-token field of the wrong shape."""
    seq_len = config.train.seq_len
    known = _known_fields(config, objective)
    if "tokens" not in batch or set(batch) - set(known):
        raise InputError(f"A batch has `tokens` and may have {', '.join(known[1:])}, but this one has {list(batch)}.")
    for name in _token_fields(objective):
        columns = objective.tokens_per_row(batch) if name == "tokens" else seq_len
        shape = rows or len(batch["tokens"]), columns
        if name in batch and batch[name].shape != shape:
            hint = " (one more token than train.seq_len, since there are no labels)" if columns > seq_len else ""
            raise InputError(
                f"The batch's {name} have the shape {batch[name].shape}, but the settings ask for {shape}{hint}."
            )


def _padding(batch: Batch, config: Config) -> np.ndarray:
    """Returns a mask [B, S] that is true at padding: the batch's own, if it has one.

    Otherwise, in a causal model, all that follows a row's last target is padding, since no target can see it. A
    bidirectional model then has none.
    """
    if "padding" in batch:
        return batch["padding"] != 0
    if not model_family(config.model).causal:
        return np.zeros(batch["tokens"].shape, bool)
    targets_left_BS = np.cumsum(batch["loss_mask"][:, ::-1] > 0, axis=1)[:, ::-1]
    return targets_left_BS == 0


def _documents_and_positions(batch: Batch, config: Config) -> Batch:
    """Returns the field `positions` and, with `data.isolate_documents`, `documents`, renumbered in rising order.

    Default positions count from 0. They restart with each isolated document, unless `data.reset_positions` is false.
    """
    shape = batch["tokens"].shape
    positions_BS = np.broadcast_to(np.arange(config.train.seq_len), shape)
    fields = {}
    if config.data.isolate_documents:
        ids_BS = batch.get("documents", np.zeros(shape))
        # Column 0 is compared with the last column. Either result will do, since only equality of the new ids matters.
        starts_BS = ids_BS != np.roll(ids_BS, 1, axis=1)
        fields["documents"] = starts_BS.cumsum(axis=1)
        if "positions" not in batch and config.data.reset_positions is not False:
            positions_BS = positions_BS - np.maximum.accumulate(np.where(starts_BS, positions_BS, 0), axis=1)
    elif "documents" in batch:
        raise InputError(
            "The batch has `documents`, but data.isolate_documents is false: drop them, or set it to true."
        )
    fields["positions"] = batch.get("positions", positions_BS)
    return fields


def as_microbatches(batch: Batch, rows_MB: np.ndarray, config: Config, objective: Objective) -> Batch:
    """Reshapes each field to [microbatch, row, ...] in the step's dtype, and adds the row numbers as `rows`.

    `rows_MB` holds each row's index in the global batch. Dropout is seeded with it, so that its masks do not depend on
    the parallel layout. `batch` has just those rows, such as one process's, and if short is filled up with padding.
    """
    input_specs = model_family(config.model).input_specs(config.train.seq_len)
    input_dtypes = {name: spec.dtype for name, spec in input_specs.items()}
    dtypes = {**input_dtypes, **objective.token_fields, **objective.row_fields}

    def laid_out(name: str, array: np.ndarray) -> np.ndarray:
        fill_value = 1 if name == "padding" else 0  # The added rows are marked as padding, and are otherwise zero.
        padded = np.full((rows_MB.size, *array.shape[1:]), fill_value, dtypes.get(name, np.int32))
        padded[: len(array)] = array
        return padded.reshape(*rows_MB.shape, *array.shape[1:])

    return {name: laid_out(name, array) for name, array in (batch | {"rows": rows_MB.ravel()}).items()}
