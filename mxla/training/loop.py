"""The training loop of `mxla.train`, and how a run begins and ends around it.

It corresponds to `train` in Megatron's training.py. Logging, evaluation and saving are callbacks. JAX launches a step
asynchronously, so a callback that needs idle devices asks for a *pause* after the step. `signals.requests` lists the
names of the stop signals that have come, such as SIGTERM, and `events` is the run's events.jsonl.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence

from mxla.checkpoint.run_folder import write_config
from mxla.cluster.launcher import tell_launcher
from mxla.cluster.signals import StopHandler, stopping
from mxla.monitoring.event_log import SAVED
from mxla.training.callbacks import Callback, Step
from mxla.training.callbacks.intervals import Checkpoints, Evaluation, Profiler
from mxla.training.callbacks.metrics import Metrics
from mxla.training.callbacks.startup_log import StartupTimes, describe, speed_facts
from mxla.training.callbacks.supervisor import Supervisor
from mxla.training.resume import warn_of_unused_changes
from mxla.training.trainer import Trainer

_log = logging.getLogger(__name__)


def take_steps(trainer: Trainer, metrics: Metrics, callbacks: Sequence[Callback]) -> str | None:
    """Trains to the stage's end or until a callback stops the run. Returns the reason for an early stop, or None.

    The devices run each step while the host records the one before. Only a pause leaves them idle. `metrics` is one of
    the `callbacks`, and its `finish_step` waits for the step in flight and records it.
    """
    config = trainer.config
    start = trainer.steps_done
    stop_reason = None
    while not stop_reason and trainer.steps_done < trainer.last_step_of_stage:
        with trainer.step_deadline():
            step = _next_step(trainer, start)
            for callback in callbacks:
                callback.before_step(step)
            if trainer.job.rank == 0:
                tell_launcher(step.number)  # So that it can tell if restarts keep failing at one step.
            if trainer.train_step.objective.is_on_policy:
                metrics.finish_step()  # Rollouts wait for the step before anyway, and a failing reward ends the run.
            step.result = trainer.step()
            pause_requests = [callback.after_step(step) for callback in callbacks]

            # A larger batch may need another program, whose compile time must not count as a step's.
            if any(pause_requests) or trainer.next_batch_size != step.batch_size:
                metrics.finish_step()
                with trainer.job.watchdog.deadline(f"the pause after step {step.number}", config.cluster.wait_seconds):
                    for callback in callbacks:
                        callback.on_pause(step)
                    if not step.ends_loop:
                        trainer.compiled_step()  # Compiles the next step, if its batch size is new.
                metrics.restart_clock()
            elif step.result["loss"].is_ready():
                # A step whose program calls back into Python (JAX's host callbacks, not this loop's) has ended by now,
                # and must not be charged the next step's time.
                metrics.finish_step()
            stop_reason = step.stop_reason
    return stop_reason


def _next_step(trainer: Trainer, start: int) -> Step:
    """Passes over any `train.skip_steps`, and describes the one that comes next. The loop began after step `start`."""
    previous = trainer.steps_done
    trainer.pass_skipped_steps()
    number = trainer.steps_done + 1
    return Step(
        number=number,
        previous=previous,
        batch_size=trainer.next_batch_size,
        is_first=previous == start,
        is_last=number == trainer.config.train.steps,
        ends_stage=number == trainer.last_step_of_stage,
    )


def run_to_end(trainer: Trainer, began: float) -> None:
    """Trains to the last step, with the standard callbacks. The trainer must have a run folder.

    It saves and returns early at `train.stop_every` or at the time limit, which counts from `began`, a value of
    `time.monotonic()`. After a signal it saves, and then ends the program with the status 128 plus the signal's number,
    or 0 if the run is complete.
    """
    while _run_stage(trainer, began):
        trainer.begin_next_stage()


def _run_stage(trainer: Trainer, began: float) -> bool:
    """Trains to the end of the stage as `run_to_end` says, and returns whether to go on with the next one."""
    assert trainer.store is not None
    with stopping() as signals:
        signals.run_is_complete = trainer.steps_done >= trainer.config.train.steps
        if signals.run_is_complete:
            _log.info("the run is complete at step %d: raise train.steps to go on", trainer.steps_done)
            if saved := trainer.store.latest_record():
                warn_of_unused_changes(saved, trainer.config)
            return False
        with _recording_events(trainer, signals):
            trainer.compiled_step()  # Compiles while a signal still ends the program at once.
            with signals.deferring():  # From here on there is work to save, so a signal is only noted.
                # If this flag is set, a signal has raised an exception that a finalizer swallowed. The signal is still
                # in `requests`, so the run stops after its first step.
                signals.interrupted = False
                stop_reason = _train_with_callbacks(trainer, signals.requests, began)
                _record_end(trainer, signals, stop_reason)
        if signals.requests:
            raise signals.ending()
    return trainer.is_between_stages and not stop_reason


def _train_with_callbacks(trainer: Trainer, signal_requests: list[str], began: float) -> str | None:
    """Runs the loop with the standard callbacks, and returns the reason if it stopped early."""
    metrics = Metrics(trainer)
    # Every hook is called in this order. The supervisor decides on a stop, which those after it need to know.
    callbacks = [
        metrics,
        StartupTimes(trainer),
        Supervisor(trainer, metrics, signal_requests, began),
        Evaluation(trainer, metrics),
        Checkpoints(trainer),
        Profiler(trainer, metrics),
    ]
    with contextlib.ExitStack() as cleanup:
        for callback in callbacks:
            callback.on_start(cleanup)
        return take_steps(trainer, metrics, callbacks)


@contextlib.contextmanager
def _recording_events(trainer: Trainer, signals: StopHandler) -> Iterator[None]:
    """Locks the run folder, and records the start and any fault. Whatever happens, a save in progress is finished."""
    assert trainer.store is not None and trainer.out is not None
    events = trainer.events
    group = trainer.job.group
    group.on_abort.append(lambda reason: events.append("fault", trainer.steps_done, reason))
    try:
        trainer.store.begin()  # Takes the lock, which `wait_for_save` frees.
        describe(trainer)  # Logs what is about to be trained. It may evaluate the model, so every rank calls it.
        if group.rank == 0:
            write_config(trainer.out, trainer.requested)
        facts = speed_facts(trainer) | {"resumed": trainer.store.resumed}
        events.append("start", trainer.steps_done, f"started after step {trainer.steps_done}", **facts)
        if trainer.new_stage:
            events.log("stage", trainer.steps_done, f"the stage after step {trainer.steps_done}: {trainer.new_stage}")
        try:
            yield
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            with contextlib.suppress(OSError):  # The disk may be the fault.
                if signals.interrupted:
                    events.append("stop", trainer.steps_done, f"ended at once by {signals.requests[0]}")
                else:
                    events.append("fault", trainer.steps_done, str(error) or type(error).__name__)
            raise
    finally:
        try:
            with signals.deferring():
                trainer.wait_for_save()
        finally:
            group.on_abort.pop()


def _record_end(trainer: Trainer, signals: StopHandler, stop_reason: str | None) -> None:
    """Records why the loop ended, and gives all processes the same first signal, and so the same exit status."""
    step = trainer.steps_done
    signals.run_is_complete = step == trainer.config.train.steps
    # The `Checkpoints` callback has saved this step. `event_log.py` finds saves by a text that starts with `SAVED`.
    if signals.run_is_complete:
        trainer.events.log("finish", step, f"{SAVED} {step} in {trainer.out}")
    elif not stop_reason:
        trainer.events.log("stage end", step, f"{SAVED} {step}, with which a stage ends")
    else:
        advice = "the same command resumes"
        if step in trainer.config.data.phases:
            advice = "resume with the next phase's data, or the same data is read from its start again"
        trainer.events.log("stop", step, f"{SAVED} {step} because of {stop_reason}; {advice}")
    # A signal may also have come during the last save, and to one process only.
    agreed = trainer.job.group.reduce_and_broadcast(
        "the stop", signals.requests[:1], lambda by_rank: next(filter(None, by_rank), [])
    )
    if agreed != signals.requests[:1]:
        signals.requests[:0] = agreed
