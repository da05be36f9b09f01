"""Whether a run may continue from a checkpoint, and the state that it continues with."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from mxla.checkpoint.logical import from_logical
from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.source import SavedModel, as_weights, place
from mxla.config import Config
from mxla.config.moe import OF_TRAINING
from mxla.config.root import flatten
from mxla.data.sampling.datasets import Datasets
from mxla.errors import InputError
from mxla.training.state import TrainState
from mxla.training.train_step import TrainStep

_ADJUSTABLE = (
    "model.dropout",
    "model.attention_dropout",
    "model.mtp_loss",
    "model.plugins",
    "model.mamba.chunk",
    *(f"model.moe.{n}" for n in OF_TRAINING),
)
# These decide which sample comes next, and where in the schedules the run stands.
_FIXED = (
    "train.seed",
    "train.seq_len",
    "train.batch_size",
    "train.rampup",
    "data.order",
    "data.reader_version",
    "data.packing",
    "data.pack_tokens",
    "data.masking.sentinels",
    "train.frozen",
)
_log = logging.getLogger(__name__)


def _changes(checkpoint: Checkpoint, config: Config) -> dict[str, tuple[Any, Any]]:
    old, new = (flatten(c.model_dump(mode="json")) for c in (checkpoint.config, config))
    return {name: (old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)}


def _listed(changes: Mapping[str, tuple[Any, Any]]) -> str:
    return ", ".join(f"{name} was {old} and is now {new}" for name, (old, new) in changes.items())


def warn_of_unused_changes(checkpoint: Checkpoint, config: Config) -> None:
    if changes := _changes(checkpoint, config):
        _log.warning("no step is left, so the run is not changed by %s: train in another --out", ", ".join(changes))


def go_on_in(data: Datasets, checkpoint: Checkpoint) -> None:
    """Makes the samples after the checkpoint's go on from its position in each source."""
    if data.blends and (saved := checkpoint.record["data"]):
        data.blends.resume(saved.get("order"), checkpoint.config.data.weights, checkpoint.record["samples"])


def data_change(checkpoint: Checkpoint, data: Mapping[str, Any] | None) -> str | None:
    """How the training samples differ from the checkpoint's."""
    saved = checkpoint.record["data"]
    if saved and data and saved["tokens"] != data["tokens"]:
        return "the training data has changed"
    if saved and data and saved.get("shuffles") != data.get("shuffles"):
        return (
            f"Megatron's order was shuffled for {saved.get('samples')} samples (data.samples), "
            f"and {data.get('samples')} would reshuffle it"
        )
    return None


def check_resume(checkpoint: Checkpoint, config: Config, data: Mapping[str, Any] | None) -> None:
    """Refuses a change to the model, or to which sample comes next. Other changes take effect."""
    changes = _changes(checkpoint, config)
    fixed = {
        name: change
        for name, change in changes.items()
        if (name.startswith(("model.", "lora", "optimizer.name")) and name not in _ADJUSTABLE)
        or name.startswith(_FIXED)
        or (name == "data.overlong" and "truncate" in change)
        or (name == "data.weights" and config.data.order == "megatron")
        or (name in ("checkpoint.start_from", "checkpoint.vision_from") and change[1] is not None)
    }
    if why := _listed(fixed) or data_change(checkpoint, data):
        raise InputError(
            f"Cannot resume {checkpoint.path}: {why}. "
            "Undo the change, or start a new run in another --out (--from this run keeps its weights)."
            + " To save memory, lower train.micro_batch_size instead."
            * ("train.batch_size" in fixed)
        )
    if changes:
        _log.info("changed since the checkpoint: %s", _listed(changes))


class Counters(NamedTuple):
    """What a run has consumed."""

    steps: int = 0
    samples: int = 0
    tokens: int = 0
    first_sample: int = 0  # Its own first. Those before were taken by the run whose position it took over.


def counters(source: SavedModel | None, *, resumes: bool) -> Counters:
    """Those with which a run goes on, if it `resumes` this checkpoint or else takes over the source's position."""
    if isinstance(source, Checkpoint):
        record = source.record
        first = record.get("first_sample", 0) if resumes else record["samples"]
        return Counters(record["step"], record["samples"], record["tokens"], first)
    if source is None or source.progress is None:
        return Counters()
    steps, samples = source.progress[:2]
    return Counters(steps, samples, samples * source.config.train.seq_len, samples)


def restored_state(checkpoint: Checkpoint, program: TrainStep) -> tuple[TrainState, bool]:
    """Also whether its scales are the checkpoint's. They start afresh if the settings call for others."""
    network, like = program.network, program.abstract_state
    masters = place(as_weights(checkpoint.arrays("weights")), network, checkpoint.path)
    state = program.state_manager.around(masters, None)
    state = state._replace(optimizer=checkpoint.read("optimizer", like.optimizer, network.slots))
    old, new = checkpoint.config.precision, program.config.precision
    histories = network.fp8_meta(network.slots)
    names = {name for slot in histories.values() for name in slot.names if name} | like.loss_scale.keys()
    same_start = (old.loss_scale.initial, old.loss_scale.dynamic) == (new.loss_scale.initial, new.loss_scale.dynamic)
    if checkpoint.arrays("scales").keys() != names or not same_start:
        return state, False
    scales = checkpoint.read("scales", network.fp8_meta(like.weights) | like.loss_scale, network.slots)
    state.weights.update({key: scales.pop(key) for key in histories})
    return state._replace(loss_scale=scales), True


def warm_start(source: SavedModel, program: TrainStep) -> TrainState:
    """The state with which a new run goes on from another's checkpoint."""
    config, network, progress = program.config, program.network, source.progress
    if progress is None:
        raise InputError(f"{source.path} holds only weights: set checkpoint.take_over=weights.")
    progress.require_fit(config.train, source.path)
    whole = config.checkpoint.take_over == "optimizer"
    masters = place(progress.masters() if whole else source.weights(), network, source.path)
    moments = progress.moments() if whole else None
    how = "with its optimizer's state" if moments else "with a fresh optimizer, whose first steps may raise the loss"
    (_log.info if moments else _log.warning)("going on after step %d and %d samples, %s", *progress[:2], how)
    if not moments:
        return program.state_manager.start(masters)
    optimizer = from_logical(moments, program.abstract_state.optimizer, network.slots)
    return program.state_manager.around(masters, optimizer)
