"""Turns each finished step into a row of `metrics.jsonl`, the progress line and any warning.

This callback of the training loop is the counterpart of Megatron's `training_log`. JAX dispatches a step without
waiting for it, so the latest step is *in flight* until its results are read. A *sink* is TensorBoard or W&B.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence

from mxla.cluster.timers import TimerDelta
from mxla.errors import InputError
from mxla.models.flops import flops_correction, flops_per_token
from mxla.monitoring.metrics import MetricsFile, MetricsRow, Speedometer, json_row
from mxla.monitoring.progress import ProgressLine
from mxla.monitoring.sinks import open_sinks, scalars
from mxla.monitoring.spikes import SpikeDetector
from mxla.training.callbacks import Callback, Step
from mxla.training.trainer import Trainer

# The field of a row that gets the time of each phase. A phase is opened elsewhere by `job.timers("data")`, and "host"
# is the time outside all phases. One that is not listed here, such as "compile", shows in no field.
_TIME_FIELDS = {
    "device": "device_seconds",
    "data": "data_wait_seconds",
    "host": "host_seconds",
    "sync": "sync_seconds",
    "evaluate": "eval_seconds",
    "save": "save_seconds",
}


class Metrics(Callback):
    """Records each step once the next has been dispatched, so that reading its loss never leaves the devices idle.

    It also ends a run whose last `train.max_skipped` steps were all not finite. A row's loss and throughput are the
    whole job's, while its times are those of rank 0, which writes it.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.gauges: dict[str, float | None] = {}  # Values that other callbacks keep up to date. Every row has them.
        self._in_flight: Step | None = None  # Dispatched, and not yet recorded.
        self._extra_fields: list[Callable[[], Mapping[str, float]]] = []  # For the row of the step in flight.
        self._spikes = SpikeDetector()
        self._steps_since_row = 0
        self._non_finite_steps: list[int] = []  # The steps that were not finite since the last good one.
        self._file: MetricsFile | None = None
        self._sinks: Sequence[Callable[..., None]] = []

    def on_start(self, cleanup: contextlib.ExitStack) -> None:
        """Opens the progress line and, on rank 0, the metrics file and the sinks, and starts the clocks."""
        trainer = self._trainer
        config = trainer.config
        assert trainer.out is not None
        path = trainer.out / "metrics.jsonl"
        if trainer.job.rank == 0:
            self._file = MetricsFile(path, trainer.steps_done)
            self._sinks = cleanup.enter_context(open_sinks(config, trainer.out, trainer.steps_done))
        self._progress_line = cleanup.enter_context(ProgressLine(config.train.steps, path))
        train_step = trainer.train_step
        sharded_model = train_step.sharded_model
        flops = flops_per_token(config.model, config.train.seq_len)
        # The correction is for LoRA adapters, frozen weights and users' blocks, which only the built model shows.
        flops += flops_correction(sharded_model, config.model, config.train.seq_len)
        self._speed = Speedometer(flops, train_step.layout.size(), train_step.target.kind, sharded_model.dtype.name)
        self._phase_times = TimerDelta(trainer.job.timers)

    def after_step(self, step: Step) -> bool:
        """Records the previous step, and makes this one the step in flight. It never asks the loop to pause."""
        self.finish_step()
        self._in_flight = step
        return False

    def add_to_row(self, compute: Callable[[], Mapping[str, float]]) -> None:
        """Gives the step in flight a row with more fields, which are computed once the step has finished.

        If `compute` needs the weights as that step leaves them, the caller must also ask the loop for a pause, by
        returning True from its `after_step`.
        """
        self._extra_fields.append(compute)

    def restart_clock(self) -> None:
        """Leaves the time since the last finished step out of the speed figures."""
        self._speed.restart()

    def finish_step(self) -> None:
        """Waits for the step in flight, if there is one, and records it.

        A step gets a row every `log.every` steps, and if it ends a stage, was skipped or has extra fields. It raises an
        `InputError` once `train.max_skipped` consecutive steps were not finite.
        """
        step = self._in_flight
        if step is None:
            return
        extra_fields = self._extra_fields
        self._in_flight = None
        self._extra_fields = []
        row = self._wait_for(step)
        for compute in extra_fields:
            row |= compute()
        if step.ends_stage or step.is_due(self._trainer.config.log.every) or extra_fields or "skipped" in row:
            self._write(row | self.gauges)
            self._require_finite_steps()  # Every skipped step has a row, so this misses none.

    def _wait_for(self, step: Step) -> MetricsRow:
        """Waits for a step, updates the progress line, and returns the fields of its row that the step itself gives."""
        result = step.result
        with self._trainer.job.timers("device"):
            loss = float(result["loss"])
            skipped = bool(result["skipped"])
        speed = self._speed
        # `live_fraction` is the fraction of the batch's tokens that count in the loss or, for BERT, are not padding.
        speed.step_done(step.batch_size * self._trainer.config.train.seq_len, float(result["live_fraction"]))
        self._steps_since_row += 1
        self._progress_line.update(step.number, loss, speed.recent_tokens_per_second, speed.recent_step_seconds)
        self._warn_if_unusual(step, loss, skipped)
        # `_write` adds `live_fraction` again, from the speedometer, which averages it over several steps.
        row = {
            name: value
            for name, value in result.items()
            if name not in ("skipped", "live_fraction", "overflow", "spike")
        }
        if skipped:
            row["skipped"] = True
        if result.get("spike", False):
            row["spike"] = True
        return row

    def _warn_if_unusual(self, step: Step, loss: float, skipped: bool) -> None:
        """Logs a float16 overflow, a step that is not finite or a loss spike, and counts consecutive bad steps."""
        events = self._trainer.events
        number = step.number
        if step.result.get("overflow", False):  # Normal under loss scaling, so the count stays as it is.
            text = f"step {number}: the gradient overflows at a loss scale of {float(step.result['loss_scale']):g}"
            events.log("overflow", number, f"{text}, so the step changed no weight")
        elif step.result.get("spike", False):
            text = f"step {number}: the gradient norm spikes to {float(step.result['grad_norm']):.3g}"
            events.log("gradient spike", number, f"{text}, so the step changed no weight")
        elif skipped:
            self._non_finite_steps.append(number)
            text = f"step {number}: the loss or gradient is not finite, so the step changed nothing"
            events.log("not finite", number, text)
        else:
            self._non_finite_steps.clear()
            if loss > (limit := self._spikes.limit) and not self._trainer.train_step.objective.is_on_policy:
                events.log("spike", number, f"step {number}: the loss spikes to {loss:.3f}, from under {limit:.3f}")
        self._spikes.add(loss)

    def _write(self, row: MetricsRow) -> None:
        """Adds the speed and the mean times since the last row, and sends the row to the file, sinks and log."""
        seconds = self._phase_times.take()
        times = {field: seconds[phase] / self._steps_since_row for phase, field in _TIME_FIELDS.items()}
        if self._trainer.validator.rollouts:
            times["rollout_seconds"] = seconds["rollout"] / self._steps_since_row
        row = json_row(row | self._speed.report() | times)
        self._steps_since_row = 0
        if self._file:
            self._file.append(row)
        for sink in self._sinks:
            sink(row["step"], scalars(row))
        self._progress_line.log(row)

    def _require_finite_steps(self) -> None:
        """Ends the run with an error once `train.max_skipped` consecutive steps were not finite."""
        if len(self._non_finite_steps) >= self._trainer.config.train.max_skipped:
            first, last = self._non_finite_steps[0], self._non_finite_steps[-1]
            raise InputError(
                f"Steps {first} to {last} were not finite (train.max_skipped), and changed nothing. "
                f"Resume with a lower optimizer.lr, with train.skip_steps={first}-{last}, or from an earlier "
                "checkpoint.resume_step; train.rerun_suspects=true tells bad hardware from bad data."
            )
