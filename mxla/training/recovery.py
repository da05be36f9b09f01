"""Finds the checkpoint to resume: the latest that is whole, or the one that the settings go back to."""

import logging
from collections.abc import Callable

from mxla.checkpoint.run_folder import has_own_metrics
from mxla.checkpoint.saved import Checkpoint, DamagedError
from mxla.checkpoint.store import Store
from mxla.cluster.process_group import ProcessGroup
from mxla.config import Config
from mxla.config.training import covers
from mxla.errors import InputError
from mxla.monitoring.event_log import EventLog, ended_before_saving

_log = logging.getLogger(__name__)


def recover[T](
    store: Store, config: Config, group: ProcessGroup, journal: EventLog, read: Callable[[Checkpoint], T]
) -> T:
    """Nothing is moved until a checkpoint has been read, so a run never falls back to its beginning."""
    found, wanted = list(store.checkpoints()), _step_to_go_back_to(store, config)
    passed = [
        (x, "abandoned", f"going back from step {x.path.name}") for x in found if wanted and int(x.path.name) > wanted
    ]
    for checkpoint in found[len(passed) :]:
        try:
            result, damage = read(checkpoint), None
        except DamagedError as error:
            damage = str(error)
        # Each process has read other pieces.
        if damage := group.reduce_and_broadcast(
            "the reading of a checkpoint", damage, lambda each: next(filter(None, each), None)
        ):
            passed.append((checkpoint, "damaged", damage.removesuffix(".")))
            result = None  # type: ignore[assignment]  # Frees the devices' memory.
            continue
        for old, why, text in passed if group.rank == 0 else ():
            journal.note(why, int(old.path.name), f"{text}; it is now {store.set_aside(old, why)}")
        group.gather("the moving of checkpoints")
        return result
    reasons = ". ".join(text for _, why, text in passed if why == "damaged")
    raise DamagedError(f"{reasons}. There is no earlier one: restore it, or start again in another --out.")


def check_step(store: Store | None, config: Config) -> None:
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
    """None once the run has saved under this request, or each restart would undo its work."""
    wanted, latest = config.checkpoint.resume_step, store.latest_record()
    if wanted is None or latest is None:
        return None
    saved, taken = latest.config, range(wanted + 1, latest.record["step"] + 1)
    old, new = saved.train.skip_steps, config.train.skip_steps
    if saved.checkpoint.resume_step == wanted and (old == new or all(covers(old, n) == covers(new, n) for n in taken)):
        _log.warning(
            "the run has already gone back to step %d: to do so again, move the later checkpoints away", wanted
        )
        return None
    if wanted not in store.steps():
        raise InputError(f"checkpoint.resume_step={wanted}, but the run's checkpoints are {store.steps()}.")
    return wanted
