"""Resuming a run: chooses the checkpoint, checks that the settings allow it, and reads its state and counters.

It corresponds to Megatron's `load_checkpoint`. A run *resumes* from its own checkpoint. A new run may instead *take
over* another's position, which is its step and its count of consumed samples: see `warm_start`. The `Store` holds the
run's checkpoints, and a checkpoint's `record` is its JSON metadata.

A `SavedModel` is a model on disk in any format. Only one in mxla's own format is also a `Checkpoint`.
"""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from mxla.checkpoint.logical import from_logical
from mxla.checkpoint.run_folder import has_own_metrics
from mxla.checkpoint.saved import AVERAGE_COUNT, Checkpoint, DamagedError
from mxla.checkpoint.source import SavedModel, as_weights, place
from mxla.checkpoint.store import Store
from mxla.cluster.process_group import ProcessGroup
from mxla.config import Config, schedules
from mxla.config.on_resume import OnResume
from mxla.config.root import flatten, resume_rule
from mxla.config.training import TrainConfig, includes_step
from mxla.data.sampling.datasets import DataRecord, Datasets
from mxla.errors import InputError
from mxla.monitoring.event_log import EventLog, ended_before_saving
from mxla.training.state import TrainState
from mxla.training.train_step import TrainStep

# What may change where a phase begins (`data.phases`), since Megatron's order is built afresh there.
_OF_A_PHASE = {f"data.{name}" for name in ("weights", "validation_paths", "validation_fraction", "split", "samples")}
_log = logging.getLogger(__name__)


class _PassedOver(NamedTuple):
    """A checkpoint that is newer than the one that is resumed."""

    checkpoint: Checkpoint
    status: str  # "abandoned" or "damaged". This names its event, and starts its folder's new name.
    reason: str


def recover[T](
    store: Store, config: Config, group: ProcessGroup, events: EventLog, read: Callable[[Checkpoint], T]
) -> T:
    """Calls `read` on the run's checkpoints, newest first, and returns the first result that is whole on every rank.

    Newer checkpoints, which are damaged or lie past `checkpoint.resume_step`, are then renamed. Nothing is moved until
    one has been read, so a run never falls back to its beginning: if none is whole, it raises a `DamagedError`.
    Every rank must call it, and `read` must raise that error for a damaged checkpoint.
    """
    checkpoints = list(store.checkpoints())  # Each one's folder is named after its step.
    wanted_step = _step_to_go_back_to(store, config)
    passed_over = [
        _PassedOver(checkpoint, "abandoned", f"going back from step {checkpoint.path.name}")
        for checkpoint in checkpoints
        if wanted_step and int(checkpoint.path.name) > wanted_step
    ]
    for checkpoint in checkpoints[len(passed_over) :]:
        damage = None
        try:
            result = read(checkpoint)
        except DamagedError as error:
            damage = str(error)
        # Each process has read other pieces, so damage on any rank counts for all.
        damage = group.reduce_and_broadcast(
            "the reading of a checkpoint", damage, lambda by_rank: next(filter(None, by_rank), None)
        )
        if damage:
            passed_over.append(_PassedOver(checkpoint, "damaged", damage.removesuffix(".")))
            result = None  # type: ignore[assignment]  # Frees the devices' memory.
            continue
        if group.rank == 0:
            for newer, status, reason in passed_over:
                events.log(status, int(newer.path.name), f"{reason}; it is now {store.set_aside(newer, status)}")
        group.gather("the moving of checkpoints")  # With no value to gather, this is a barrier.
        return result
    reasons = ". ".join(passed.reason for passed in passed_over if passed.status == "damaged")
    raise DamagedError(f"{reasons}. There is no earlier one: restore it, or start again in another --out.")


def require_checkpoint_if_expected(store: Store | None, config: Config) -> None:
    """Raises if the run has no checkpoint, although `checkpoint.resume_step` or its metrics say that it should."""
    if store and store.steps():
        return
    if config.checkpoint.resume_step:
        raise InputError(f"checkpoint.resume_step={config.checkpoint.resume_step}, but the run has no checkpoint.")
    if store and has_own_metrics(store.run) and not ended_before_saving(store.run):
        raise InputError(
            f"The run in {store.run} has trained before, but {store.folder} holds no checkpoint. Put them back, or "
            "name their place in checkpoint.folder. To start again, use another --out or move metrics.jsonl away."
        )


def _step_to_go_back_to(store: Store, config: Config) -> int | None:
    """Returns `checkpoint.resume_step`, or None if the latest checkpoint should be resumed.

    The setting is ignored once the run has saved a checkpoint with the same `resume_step`, or each restart would undo
    its work. It applies again if `train.skip_steps` has changed for the steps since.
    """
    wanted = config.checkpoint.resume_step
    latest = store.latest_record()
    if wanted is None or latest is None:
        return None
    if latest.config.checkpoint.resume_step == wanted:
        old_skips = latest.config.train.skip_steps
        new_skips = config.train.skip_steps
        steps_since = range(wanted + 1, latest.record["step"] + 1)
        skips_same_steps = old_skips == new_skips or all(
            includes_step(old_skips, step) == includes_step(new_skips, step) for step in steps_since
        )
        if skips_same_steps:
            _log.warning(
                "the run has already gone back to step %d: to do so again, move the later checkpoints away", wanted
            )
            return None
    if wanted not in store.steps():
        raise InputError(f"checkpoint.resume_step={wanted}, but the run's checkpoints are {store.steps()}.")
    return wanted


def changed_settings(before: Config, after: Config) -> dict[str, tuple[Any, Any]]:
    """Returns the old and the new value of each setting that differs."""
    old = flatten(before.model_dump(mode="json"))
    new = flatten(after.model_dump(mode="json"))
    return {name: (old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)}


def _describe_changes(changes: Mapping[str, tuple[Any, Any]]) -> str:
    return ", ".join(f"{name} was {old} and is now {new}" for name, (old, new) in changes.items())


def warn_of_unused_changes(checkpoint: Checkpoint, config: Config) -> None:
    """Warns that changed settings have no effect on a run that is already complete."""
    if changes := changed_settings(checkpoint.config, config):
        _log.warning("no step is left, so the run is not changed by %s: train in another --out", ", ".join(changes))


def restore_data_position(datasets: Datasets, checkpoint: Checkpoint) -> None:
    """Makes the blend of data sources go on reading each source from where the checkpoint left it."""
    if saved := checkpoint.record["data"]:
        datasets.resume(saved, checkpoint.config, checkpoint.record["samples"])


def data_change(checkpoint: Checkpoint, data_record: DataRecord | None) -> str | None:
    """Says how the training samples differ from the checkpoint's. None if they do not, or either has no record."""
    saved = checkpoint.record["data"]
    if not (saved and data_record):
        return None
    if saved["tokens"] != data_record["tokens"]:  # A fingerprint of the sources' tokens.
        return "the training data has changed"
    if saved.get("phase_start") != data_record.get("phase_start"):
        return "the phase (data.phases) begins at another sample"
    # Megatron's sample order depends on how many epochs it shuffles, and so on the number of samples asked for.
    if saved.get("shuffles") != data_record.get("shuffles"):
        return (
            f"Megatron's order was shuffled for {saved.get('samples')} samples (data.samples), "
            f"and {data_record.get('samples')} would reshuffle it"
        )
    return None


def _is_forbidden(name: str, old: Any, new: Any, config: Config) -> bool:
    """Whether a resume must refuse this change of one setting, according to the setting's `OnResume` marker.

    Each setting declares its marker in its type. "Fixed" forbids a change. "Inherited" only says that a resume takes
    the checkpoint's value if the user gives none.
    """
    match resume_rule(name):
        case OnResume.FREE | OnResume.INHERITED | OnResume.INHERITED_IF_FINE_TUNING_DEFAULT:
            return False
        case OnResume.SAME_DATA:
            return False  # `data_change` compares the data itself.
        case OnResume.FIXED_IF_GIVEN:
            return new is not None
        case OnResume.INHERITED_AND_FIXED_IN_MEGATRON_ORDER:
            return config.data.order == "megatron"
        case OnResume.INHERITED_AND_FIXED_IF_TRUNCATING:
            return "truncate" in (old, new)  # `data.overlong`, which decides whether a long example is cut.
        case OnResume.FIXED | OnResume.INHERITED_AND_FIXED | OnResume.FIXED_AND_INHERITED_WITH_LORA | None:
            return True


def _shapes_tokens(name: str) -> bool:
    return resume_rule(name) is OnResume.SAME_DATA


def _warn_of_a_repeated_source(before: Config, after: Config) -> None:
    for path in sorted(set(before.data.paths) & set(after.data.paths)):
        _log.warning("data: a phase begins, so %s is read from its start again, as in Megatron", path)


def replans_batches(checkpoint: Checkpoint, config: Config) -> bool:
    """Whether a ramp-up changes only the batches that are still to come. The run then goes on as if it always had.

    The final `train.batch_size` is the unit of the schedules' lengths, so it may change only in Megatron's order, for
    which `mxla megatron` converts those lengths from samples.
    """
    old, new = checkpoint.config.train, config.train
    if not (old.rampup or new.rampup) or (old.rampup, old.batch_size) == (new.rampup, new.batch_size):
        return False
    if old.seq_len != new.seq_len or (old.batch_size != new.batch_size and config.data.order != "megatron"):
        return False
    samples = 0
    for _ in range(checkpoint.record["step"]):
        size = schedules.batch_size(new, samples)
        if size != schedules.batch_size(old, samples):
            return False
        samples += size
    return samples == checkpoint.record["samples"] and not checkpoint.clock


def check_resume(checkpoint: Checkpoint, config: Config, data_record: DataRecord | None) -> None:
    """Refuses a change to the model, or one that would repeat samples. Other changes are logged, and take effect."""
    saved = checkpoint.config
    changes = changed_settings(saved, config)
    old_ramp = saved.train.rampup
    drops_ended_ramp = old_ramp and not config.train.rampup and checkpoint.record["samples"] >= old_ramp.end
    if drops_ended_ramp or replans_batches(checkpoint, config):
        changes = {name: change for name, change in changes.items() if not name.startswith("train.rampup")}
    forbidden = {name: (old, new) for name, (old, new) in changes.items() if _is_forbidden(name, old, new, config)}
    if "base" in checkpoint.record:  # Another `--from` is then the base's new place, whose weights are verified.
        forbidden.pop("checkpoint.start_from", None)
    if config.data.phases and "train.batch_size" in changes:  # It says at which sample each phase begins.
        forbidden["train.batch_size"] = changes["train.batch_size"]
    # Other paths begin a stage. Under the same paths, other tokens mean that a file or the way to read it has changed.
    has_new_sources = "data.paths" in changes and config.data.order == "native"
    changed_data = data_change(checkpoint, data_record)
    if checkpoint.record["step"] in config.data.phases:
        _warn_of_a_repeated_source(saved, config)
        has_new_sources = True
        changes = {name: change for name, change in changes.items() if name not in _OF_A_PHASE}
        forbidden = {name: change for name, change in forbidden.items() if name in changes}
    if has_new_sources and changed_data:
        # The fingerprint cannot tell whether these have changed the tokens of a source that stays.
        forbidden |= {name: change for name, change in changes.items() if _shapes_tokens(name)}
    if reason := _describe_changes(forbidden) or (not has_new_sources and changed_data):
        raise InputError(
            f"Cannot resume {checkpoint.path}: {reason}. "
            "Undo the change, or start a new run in another --out (--from this run keeps its weights)."
        )
    if changes:
        _log.info("changed since the checkpoint: %s", _describe_changes(changes))


class Counters(NamedTuple):
    """What a run has consumed, on all ranks together. `samples` is also the index of its next sample.

    The schedules count `samples` too, until the batch changes and `clock` takes their place.
    """

    steps: int = 0
    samples: int = 0
    tokens: int = 0
    first_sample: int = 0  # Where this run began. It is above 0 if the run took over another run's position.
    clock: schedules.Clock | None = None

    def schedule_time(self, train: TrainConfig) -> schedules.Time:
        return schedules.time_after(train, self.clock, self.steps, self.samples)

    def after_step(self, train: TrainConfig) -> "Counters":
        """Returns the counters one global batch later."""
        batch_size = schedules.batch_size(train, self.samples)
        return self._replace(
            steps=self.steps + 1, samples=self.samples + batch_size, tokens=self.tokens + batch_size * train.seq_len
        )


def counters(saved_model: SavedModel | None, *, resumes: bool) -> Counters:
    """Returns the counters with which a run begins: the saved model's, or zeros if it has no training state.

    `resumes` is true if the saved model is the run's own checkpoint, and false if the run takes over its position.
    """
    if isinstance(saved_model, Checkpoint):
        record = saved_model.record
        first_sample = record.get("first_sample", 0) if resumes else record["samples"]
        return Counters(record["step"], record["samples"], record["tokens"], first_sample, saved_model.clock)
    if saved_model is None or saved_model.progress is None:
        return Counters()
    steps = saved_model.progress.step
    samples = saved_model.progress.samples
    return Counters(steps, samples, tokens=samples * saved_model.config.train.seq_len, first_sample=samples)


def _with_histories(state: TrainState, checkpoint: Checkpoint, train_step: TrainStep) -> TrainState:
    """Adds the recent gradient norms and the running average. Each starts afresh if the checkpoint lacks it."""
    abstract = train_step.abstract_state
    if state.recent_norms is not None and checkpoint.arrays("norms"):
        state = state._replace(recent_norms=checkpoint.read("norms", {"recent": abstract.recent_norms}, {})["recent"])
    if state.average and checkpoint.arrays("average"):
        state = state._replace(average=None)  # Frees the zeros.
        like = abstract.average["weights"] | {AVERAGE_COUNT: abstract.average["count"]}
        average = checkpoint.read("average", like, train_step.sharded_model.param_specs)
        state = state._replace(average={"count": average.pop(AVERAGE_COUNT), "weights": average})
    return state


def _with_reference(state: TrainState, checkpoint: Checkpoint, train_step: TrainStep) -> TrainState:
    """Replaces the reference by the one that the run began with."""
    if not state.reference:
        return state
    if not checkpoint.arrays("reference"):
        raise InputError(
            f"Cannot resume {checkpoint.path} with grpo.beta: the run began without it, and has not kept its starting "
            "model. Start a new run --from this one, which then is the reference."
        )
    jax.tree.map(lambda array: array.delete(), state.reference)
    like = train_step.abstract_state.reference
    return state._replace(reference=checkpoint.read("reference", like, train_step.sharded_model.param_specs))


def restored_state(checkpoint: Checkpoint, train_step: TrainStep) -> tuple[TrainState, bool]:
    """Reads a checkpoint's train state onto this run's mesh. Also returns whether its scales were restored.

    The scales are FP8's amax histories and float16's loss scale. They start afresh if the settings call for others.
    The checkpoint's three parts, "weights", "optimizer" and "scales", are named where they are saved, in `state.py`.
    """
    sharded_model = train_step.sharded_model
    abstract = train_step.abstract_state  # Shapes and shardings, without values.
    master_weights = place(as_weights(checkpoint.model_arrays("weights")), sharded_model, checkpoint.path)
    state = train_step.state_manager.from_params(master_weights, optimizer_state=None)
    state = state._replace(optimizer=checkpoint.read("optimizer", abstract.optimizer, sharded_model.param_specs))

    state = _with_reference(_with_histories(state, checkpoint, train_step), checkpoint, train_step)

    # A `ParamSpec` describes one array of stacked layers, and its `names` are those layers' names in a checkpoint.
    history_specs = sharded_model.fp8_meta(sharded_model.param_specs)
    scale_names = {name for spec in history_specs.values() for name in spec.names if name} | abstract.loss_scale.keys()
    old_scaling = checkpoint.config.precision.loss_scale
    new_scaling = train_step.config.precision.loss_scale
    same_loss_scaling = old_scaling.initial == new_scaling.initial and old_scaling.dynamic == new_scaling.dynamic
    if checkpoint.arrays("scales").keys() != scale_names or not same_loss_scaling:
        return state, False
    scales = checkpoint.read(
        "scales", sharded_model.fp8_meta(abstract.weights) | abstract.loss_scale, sharded_model.param_specs
    )
    # In a train state, the amax histories are among the weights. What remains of `scales` is the loss scale's state.
    state.weights.update({key: scales.pop(key) for key in history_specs})
    return state._replace(loss_scale=scales), True


def warm_start(saved_model: SavedModel, train_step: TrainStep) -> TrainState:
    """Returns the train state of a new run that takes over another's position, which itself comes from `counters`.

    The optimizer starts afresh, unless `checkpoint.take_over` is "optimizer" and its saved state can be read. It
    refuses a model that holds only weights, and batch sizes that do not give the saved count of samples.
    """
    config = train_step.config
    sharded_model = train_step.sharded_model
    progress = saved_model.progress
    if progress is None:
        raise InputError(f"{saved_model.path} holds only weights: set checkpoint.take_over=weights.")
    if not (isinstance(saved_model, Checkpoint) and saved_model.clock):  # A clock holds for any batch size.
        progress.require_same_batch_sizes(config.train, saved_model.path)
    takes_optimizer = config.checkpoint.take_over == "optimizer"
    masters = place(progress.masters() if takes_optimizer else saved_model.weights(), sharded_model, saved_model.path)
    moments = progress.moments() if takes_optimizer else None
    going_on = f"going on after step {progress.step} and {progress.samples} samples"
    if not moments:
        _log.warning("%s, with a fresh optimizer, whose first steps may raise the loss", going_on)
        return train_step.state_manager.start(masters)
    _log.info("%s, with its optimizer's state", going_on)
    optimizer_state = from_logical(moments, train_step.abstract_state.optimizer, sharded_model.param_specs)
    state = train_step.state_manager.from_params(masters, optimizer_state)
    return _with_histories(state, saved_model, train_step) if isinstance(saved_model, Checkpoint) else state
