"""Chooses the checkpoint to resume: the latest that is undamaged, or the one that `checkpoint.resume_step` names."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from mxla.checkpoint.run_folder import has_own_metrics
from mxla.checkpoint.saved import Checkpoint, DamagedError
from mxla.checkpoint.store import Store
from mxla.cluster.process_group import ProcessGroup
from mxla.config import Config
from mxla.config.training import covers
from mxla.errors import InputError
from mxla.monitoring.event_log import EventLog, ended_before_saving

_log = logging.getLogger(__name__)


class _PassedOver(NamedTuple):
    """A checkpoint that is newer than the one that is resumed."""

    checkpoint: Checkpoint
    kind: str  # "abandoned" or "damaged": the kind of its event, and the start of its new name.
    reason: str


def recover[T](
    store: Store, config: Config, group: ProcessGroup, events: EventLog, read: Callable[[Checkpoint], T]
) -> T:
    """Calls `read` on the run's checkpoints, newest first, and returns the first result that is whole on every rank.

    Newer checkpoints are then renamed. Nothing is moved until one has been read, so a run never falls back to its
    beginning.
    """
    checkpoints = list(store.checkpoints())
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
            for newer, kind, reason in passed_over:
                events.note(kind, int(newer.path.name), f"{reason}; it is now {store.set_aside(newer, kind)}")
        group.gather("the moving of checkpoints")
        return result
    reasons = ". ".join(passed.reason for passed in passed_over if passed.kind == "damaged")
    raise DamagedError(f"{reasons}. There is no earlier one: restore it, or start again in another --out.")


def require_checkpoint_if_expected(store: Store | None, config: Config) -> None:
    """Refuses to start from the beginning a run that was meant to go on."""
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

    The setting is ignored once the run has saved under the same request, or each restart would undo its work.
    """
    wanted = config.checkpoint.resume_step
    latest = store.latest_record()
    if wanted is None or latest is None:
        return None
    if latest.config.checkpoint.resume_step == wanted:
        old_skips = latest.config.train.skip_steps
        new_skips = config.train.skip_steps
        steps_since = range(wanted + 1, latest.record["step"] + 1)
        if old_skips == new_skips or all(covers(old_skips, step) == covers(new_skips, step) for step in steps_since):
            _log.warning(
                "the run has already gone back to step %d: to do so again, move the later checkpoints away", wanted
            )
            return None
    if wanted not in store.steps():
        raise InputError(f"checkpoint.resume_step={wanted}, but the run's checkpoints are {store.steps()}.")
    return wanted
