"""The callbacks that pause training at the steps that the settings name: evaluation, checkpoints and profiles.

The training loop calls each callback's hooks on every rank. `after_step` runs while the devices still work on the step,
and returns whether the loop should pause. `on_pause` runs with idle devices in every pause, whichever callback asked
for it. `step.is_last` marks the run's final step, and `step.ends_loop` also covers an early stop.
"""

import contextlib

from mxla.checkpoint.retention import decay_start
from mxla.config.training import includes_step
from mxla.monitoring.event_log import SAVED
from mxla.monitoring.profile import profiling
from mxla.training.callbacks import END_OF_PHASE, STOP_INTERVAL, Callback, Step
from mxla.training.callbacks.metrics import Metrics
from mxla.training.rollouts.rewards import RolloutError
from mxla.training.task_evaluation import task_scores
from mxla.training.trainer import Trainer


class Evaluation(Callback):
    """Adds the validation losses and task scores to the metrics every `eval.every` steps, and at each stage's end.

    A run that a signal or the time limit stops does not evaluate, since it may have little time left to save. One that
    stops at the end of a phase or at `train.stop_every` does, as in Megatron.
    """

    def __init__(self, trainer: Trainer, metrics: Metrics) -> None:
        self._trainer = trainer
        self._metrics = metrics

    def after_step(self, step: Step) -> bool:
        """Returns whether an evaluation is due and, if so, schedules it for the pause after this step."""
        trainer = self._trainer
        every = trainer.config.eval.every
        if not (every > 0 and (trainer.tasks or trainer.validator.has_data)):
            return False
        has_time = step.stop_reason in (None, END_OF_PHASE, STOP_INTERVAL)
        is_due = step.is_last or ((step.ends_stage or step.is_due(every)) and has_time)
        if is_due:  # `Metrics` calls `_evaluate` in the pause that the result asks for, so there is no `on_pause` here.
            self._metrics.add_to_row(self._evaluate)
        return is_due

    def _evaluate(self) -> dict[str, float]:
        trainer = self._trainer
        try:
            fields = trainer.validator.metrics(trainer.state, trainer.steps_done) if trainer.validator.has_data else {}
        except RolloutError as error:
            raise trainer.saved_after(error) from error.__cause__
        return fields | task_scores(trainer)


class Checkpoints(Callback):
    """Saves at the configured intervals, where a warmup-stable-decay schedule starts to decay, and at the end.

    Only the last save is waited for. The others are written while training goes on.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._decay_start = decay_start(trainer.config, trainer.counters.clock)
        self._has_recorded_save = False

    def after_step(self, step: Step) -> bool:
        """Returns whether to pause for a save, and raises the error of an earlier write that has failed."""
        self._trainer.wait_for_save(if_done=True)  # Does not block. It raises the error of a write that has failed.
        self._record_first_save()
        return self._is_due(step)

    def on_pause(self, step: Step) -> None:
        """Starts a save if one is due and, if the loop ends here, waits until it is written."""
        if self._is_due(step):
            self._trainer.start_save()
        if step.ends_loop:
            self._trainer.wait_for_save()

    def _is_due(self, step: Step) -> bool:
        settings = self._trainer.config.checkpoint
        at_interval = step.is_due(settings.every) or step.is_due(settings.keep_every)
        return step.ends_loop or at_interval or step.number == self._decay_start

    def _record_first_save(self) -> None:
        """Logs this process's first finished save, so that a restart that finds no checkpoint knows there was one."""
        store = self._trainer.store
        if store and store.last_written is not None and not self._has_recorded_save:
            self._has_recorded_save = True
            # `monitoring/event_log.py` recognizes a save by a text that starts with `SAVED`.
            self._trainer.events.append("save", store.last_written, f"{SAVED} {store.last_written}")


class Profiler(Callback):
    """Traces each range of `log.profile_steps` on every rank, into a folder under the run's `profiles/`."""

    def __init__(self, trainer: Trainer, metrics: Metrics) -> None:
        self._trainer = trainer
        self._metrics = metrics
        self._trace = contextlib.ExitStack()
        self._name: str | None = None  # The folder of the profile that is being taken.
        # Each rank's seconds by activity. The list is filled on rank 0 when the trace is closed.
        self._summaries: list[dict[str, float]] = []

    def on_start(self, cleanup: contextlib.ExitStack) -> None:
        """Makes sure that a running trace is closed when the loop ends, also by an error."""
        cleanup.enter_context(self._trace)

    def before_step(self, step: Step) -> None:
        """Starts a trace if this step is to be profiled and none is running."""
        trainer = self._trainer
        if self._name or not includes_step(trainer.config.log.profile_steps, step.number):
            return
        assert trainer.out is not None
        self._metrics.finish_step()  # Keeps the step in flight out of the trace.
        self._name = f"from-step-{step.number}"
        folder = trainer.out / "profiles" / self._name
        self._summaries = self._trace.enter_context(profiling(folder, trainer.job.group))
        self._metrics.restart_clock()

    def after_step(self, step: Step) -> bool:
        """Returns whether to pause, which it asks for after a trace's last step."""
        return self._ends_with(step)

    def on_pause(self, step: Step) -> None:
        """Closes the trace after its last step, and logs where the time went."""
        if not self._ends_with(step):
            return
        with self._trainer.job.timers("profile"):
            self._trace.close()
        if self._summaries:
            text = f"profile in profiles/{self._name}: {_format_time_shares(self._summaries)}"
            self._trainer.events.log("profile", step.number, text, ranks=self._summaries)
        self._name = None

    def _ends_with(self, step: Step) -> bool:
        """Whether a trace is running, and this is its last step."""
        if not self._name:
            return False
        return step.ends_loop or not includes_step(self._trainer.config.log.profile_steps, step.number + 1)


def _format_time_shares(summaries: list[dict[str, float]]) -> str:
    """Formats each activity's share of the time, over all ranks."""
    total = sum(sum(summary.values()) for summary in summaries)
    return ", ".join(f"{name} {sum(summary[name] for summary in summaries) / total:.0%}" for name in summaries[0])
