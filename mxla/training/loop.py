"""The training loop: steps, with logging, evaluation, checkpoints and profiles at their intervals."""

import contextlib
import logging
import signal
from pathlib import Path
from typing import Any

import jax

from mxla.checkpoint.run_folder import write_config
from mxla.cluster.launcher import tell_launcher
from mxla.cluster.signals import INTERRUPTED, TERMINATED, stop_requests
from mxla.cluster.watchdog import watchdog
from mxla.config.training import covers
from mxla.errors import Stopped
from mxla.monitoring.profile import profiling
from mxla.training.briefing import describe, speed_facts
from mxla.training.recording import Recorder
from mxla.training.resume import warn_of_unused_changes
from mxla.training.supervision import Supervisor
from mxla.training.trainer import Trainer

_log = logging.getLogger(__name__)


def run_to_end(trainer: Trainer, out: Path, began: float) -> None:
    """After a signal it saves, and then ends the program as the signal would have."""
    config, store, journal, team = trainer.config, trainer._store, trainer._journal, trainer._team
    assert store is not None
    if trainer.steps_done >= config.train.steps:
        _log.info("the run is complete at step %d: raise train.steps to go on", trainer.steps_done)
        if saved := store.latest_record():
            warn_of_unused_changes(saved, config)
        return
    describe(trainer)
    if team.rank == 0:
        write_config(out, config)
    journal.keep("start", trainer.steps_done, f"started after step {trainer.steps_done}", **speed_facts(trainer))
    team.last_words.append(lambda reason: journal.keep("fault", trainer.steps_done, reason))
    try:
        trainer._compiled()
        with contextlib.ExitStack() as stack:
            stop = _Loop(trainer, out, stack, began).run()
    except (Exception, KeyboardInterrupt) as error:
        with contextlib.suppress(OSError):  # The disk may be the fault.
            journal.keep("fault", trainer.steps_done, str(error) or type(error).__name__)
        raise
    finally:
        try:
            trainer._wait_for_save()  # Whatever ends the run, a checkpoint that is being written is finished.
        finally:
            team.last_words.pop()
    step = trainer.steps_done
    if step == config.train.steps:
        journal.note("finish", step, f"saved step {step} in {out}")
    else:
        journal.note("stop", step, f"saved step {step} because of {stop}; the same command resumes")
    if stop == INTERRUPTED:
        raise Stopped
    if stop == TERMINATED:
        raise SystemExit(0)


class _Loop:
    """One step runs on the devices while the host records the one before."""

    def __init__(self, trainer: Trainer, out: Path, stack: contextlib.ExitStack, began: float) -> None:
        self._trainer, self._out, self._config = trainer, out, trainer.config
        requests, devices = (
            stack.enter_context(stop_requests(signal.SIGTERM, signal.SIGINT)),
            trainer._program.mesh.local_devices,
        )
        self._recorder = Recorder(trainer, out, stack)
        self._supervisor = Supervisor(self._config, trainer._team, devices, trainer._journal, requests, began)
        self._profile, self._profiled = stack.enter_context(contextlib.ExitStack()), ""
        self._summaries: list[dict[str, float]] = []
        self._running: tuple[dict[str, Any], int, bool] | None = None  # With its tokens, and whether it gets a row.
        self._start = trainer.steps_done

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
                profiling(self._out / "profiles" / self._profiled, trainer._team)
            )
            self._recorder.speed.restart()
        if trainer._team.rank == 0:
            tell_launcher(step)
        result = trainer.step()
        self._finish()
        self._running = result, size * trainer._microbatch_tokens, last or due(config.log.every)
        if first:
            with watchdog().timers("device"):
                jax.block_until_ready(result)
            trainer._phases.end("first step")
            text, phases = trainer._phases.report(trainer._team)
            trainer._journal.note("start-up", step, f"start-up: {text}", phases=phases)
        stop = self._supervisor.after_step(step, trainer._store.longest_write if trainer._store else 0)
        stop = stop or ("train.stop_every" if due(config.train.stop_every) else None)
        trainer._wait_for_save(if_done=True)

        evaluate = config.eval.every > 0 and trainer._validates and (last or (due(config.eval.every) and not stop))
        save = last or stop or due(config.checkpoint.every) or due(config.checkpoint.keep_every)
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
