"""The training loop: steps, with logging, evaluation, checkpoints and profiles at their intervals."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from mxla.checkpoint.retention import decay_start
from mxla.checkpoint.run_folder import write_config
from mxla.cluster.launcher import tell_launcher
from mxla.cluster.signals import StopHandler, stopping
from mxla.cluster.watchdog import watchdog
from mxla.config.training import covers
from mxla.monitoring.event_log import SAVED
from mxla.monitoring.profile import profiling
from mxla.training.recording import Recorder
from mxla.training.resume import warn_of_unused_changes
from mxla.training.startup_log import describe, speed_facts
from mxla.training.supervision import Supervisor
from mxla.training.trainer import Trainer

_log = logging.getLogger(__name__)


def run_to_end(trainer: Trainer, out: Path, began: float) -> None:
    """After a signal it saves, and then ends the program: with 128 plus the signal, unless the run is complete."""
    config, store = trainer.config, trainer._store
    assert store is not None
    with stopping() as signals:
        signals.run_is_complete = trainer.steps_done >= config.train.steps
        if signals.run_is_complete:
            _log.info("the run is complete at step %d: raise train.steps to go on", trainer.steps_done)
            if saved := store.latest_record():
                warn_of_unused_changes(saved, config)
            return
        with _recorded(trainer, out, signals):
            trainer._compiled()
            with signals.deferring():  # From here on there is work to save.
                _train(trainer, out, began, signals)
        if signals.requests:
            raise signals.ending()


@contextlib.contextmanager
def _recorded(trainer: Trainer, out: Path, signals: StopHandler) -> Iterator[None]:
    """Holds the store, and notes the start and any fault. Whatever happens, a save in progress is finished."""
    store, journal, group = trainer._store, trainer._journal, trainer._group
    assert store is not None
    group.on_abort.append(lambda reason: journal.keep("fault", trainer.steps_done, reason))
    try:
        store.begin()
        describe(trainer)
        if group.rank == 0:
            write_config(out, trainer.config)
        facts = speed_facts(trainer) | {"resumed": store.resumed}
        journal.keep("start", trainer.steps_done, f"started after step {trainer.steps_done}", **facts)
        try:
            yield
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            with contextlib.suppress(OSError):  # The disk may be the fault.
                if signals.interrupted:
                    journal.keep("stop", trainer.steps_done, f"ended at once by {signals.requests[0]}")
                else:
                    journal.keep("fault", trainer.steps_done, str(error) or type(error).__name__)
            raise
    finally:
        try:
            with signals.deferring():
                trainer._wait_for_save()
        finally:
            group.on_abort.pop()


def _train(trainer: Trainer, out: Path, began: float, signals: StopHandler) -> None:
    """Takes steps until the run is complete or must stop, and saves. All processes then have the same request."""
    signals.interrupted = False  # If it was, a finalizer has swallowed the exception, and the first step will stop.
    with contextlib.ExitStack() as stack:
        stop = _Loop(trainer, out, stack, began, signals.requests).run()
    step = trainer.steps_done
    signals.run_is_complete = step == trainer.config.train.steps
    if signals.run_is_complete:
        trainer._journal.note("finish", step, f"{SAVED} {step} in {out}")
    else:
        trainer._journal.note("stop", step, f"{SAVED} {step} because of {stop}; the same command resumes")
    # A signal may also have come during the last save, and to one process only.
    first = trainer._group.reduce_and_broadcast(
        "the stop", signals.requests[:1], lambda ranks: next(filter(None, ranks), [])
    )
    if first != signals.requests[:1]:
        signals.requests[:0] = first


class _Loop:
    """One step runs on the devices while the host records the one before."""

    def __init__(
        self, trainer: Trainer, out: Path, stack: contextlib.ExitStack, began: float, requests: list[str]
    ) -> None:
        self._trainer, self._out, self._config = trainer, out, trainer.config
        devices = trainer._program.mesh.local_devices
        self._recorder = Recorder(trainer, out, stack)
        self._supervisor = Supervisor(self._config, trainer._group, devices, trainer._journal, requests, began)
        self._profile, self._profiled = stack.enter_context(contextlib.ExitStack()), ""
        self._summaries: list[dict[str, float]] = []
        self._running: tuple[dict[str, Any], int, bool] | None = None  # With its tokens, and whether it gets a row.
        self._start, self._decay_start, self._has_saved = trainer.steps_done, decay_start(self._config), False

    def run(self) -> str | None:
        """Returns why it stopped early."""
        trainer, stop = self._trainer, None
        while not stop and trainer.steps_done < self._config.train.steps:
            with trainer._step_deadline():
                stop = self._step()
        return stop

    def _step(self) -> str | None:
        trainer, config, before = self._trainer, self._config, self._trainer.steps_done
        trainer._pass_skipped_steps()
        step, size, first = trainer.steps_done + 1, trainer._microbatches(), before == self._start
        last = step == config.train.steps

        def due(every: int | None) -> bool:
            return bool(every and step // every > before // every)

        if not self._profiled and covers(config.log.profile_steps, step):
            self._finish()
            self._profiled = f"from-step-{step}"
            self._summaries = self._profile.enter_context(
                profiling(self._out / "profiles" / self._profiled, trainer._group)
            )
            self._recorder.speed.restart()
        if trainer._group.rank == 0:
            tell_launcher(step)
        result = trainer.step()
        self._finish()
        self._running = result, size * trainer._microbatch_tokens, last or due(config.log.every)
        if first:
            with watchdog().timers("device"):
                jax.block_until_ready(result)
            trainer._phases.end("first step")
            text, phases = trainer._phases.report(trainer._group)
            trainer._journal.note("start-up", step, f"start-up: {text}", phases=phases)
        stop = self._supervisor.after_step(step, trainer._store.longest_write if trainer._store else 0)
        stop = stop or ("train.stop_every" if due(config.train.stop_every) else None)
        trainer._wait_for_save(if_done=True)
        self._note_first_save()

        evaluate = config.eval.every > 0 and trainer._validates and (last or (due(config.eval.every) and not stop))
        save = last or stop or due(config.checkpoint.every) or due(config.checkpoint.keep_every)
        save = save or step == self._decay_start
        every = config.cluster.probe_every
        probe = not stop and (due(every) or (every and first and trainer._program.target.gpu))
        profiled = self._profiled and (last or stop or not covers(config.log.profile_steps, step + 1))
        # The clock stops for each of these, and when a larger batch may need compiling.
        if evaluate or save or probe or profiled or trainer._microbatches() != size:
            self._finish(evaluate=evaluate)
            with watchdog().expect(f"the pause after step {step}", config.cluster.wait_seconds):
                if probe:
                    with watchdog().timers("probe"):
                        self._supervisor.probe(step)
                if save:
                    trainer._save(wait=bool(last or stop))
                if profiled:
                    self._end_profile(step)
                if not (last or stop):
                    trainer._compiled()
            self._recorder.speed.restart()
        elif result["loss"].is_ready():  # As one with callbacks is. It must not get the next step's time.
            self._finish()
        return stop

    def _note_first_save(self) -> None:
        """A later start that finds no checkpoint can then tell that there was one."""
        store = self._trainer._store
        if store and store.last_written is not None and not self._has_saved:
            self._has_saved = True
            self._trainer._journal.keep("save", store.last_written, f"{SAVED} {store.last_written}")

    def _finish(self, *, evaluate: bool = False) -> None:
        if self._running:
            (result, tokens, logged), self._running = self._running, None
            row = self._recorder.finish(result, tokens)
            if evaluate:
                row["eval_loss"] = self._trainer.evaluate()
            if logged or evaluate or "skipped" in row:
                self._recorder.write(row | self._supervisor.memory)

    def _end_profile(self, step: int) -> None:
        with watchdog().timers("profile"):
            self._profile.close()
        if ranks := self._summaries:
            whole = sum(sum(own.values()) for own in ranks)
            shares = ", ".join(f"{name} {sum(own[name] for own in ranks) / whole:.0%}" for name in ranks[0])
            self._trainer._journal.note("profile", step, f"profile in profiles/{self._profiled}: {shares}", ranks=ranks)
        self._profiled = ""
