"""Turns each finished step into a row of metrics, the progress line and any warning."""

import contextlib
from pathlib import Path
from typing import Any

from mxla.cluster.timers import TimerDelta
from mxla.cluster.watchdog import watchdog
from mxla.errors import InputError
from mxla.models.flops import flops_per_token, further_flops
from mxla.monitoring.metrics import MetricsFile, Speedometer, plain_row
from mxla.monitoring.progress import ProgressLine
from mxla.monitoring.sinks import open_sinks, scalars
from mxla.monitoring.spikes import Spikes
from mxla.training.trainer import Trainer

_TIMED = {"device": "device_seconds", "data": "data_wait_seconds", "host": "host_seconds", "sync": "sync_seconds"}
_TIMED |= {"evaluate": "eval_seconds", "save": "save_seconds"}


class Recorder:
    def __init__(self, trainer: Trainer, out: Path, stack: contextlib.ExitStack) -> None:
        config, program, first = trainer.config, trainer._program, trainer._group.rank == 0
        self._config, self._journal, self._spikes = config, trainer._journal, Spikes()
        self._file = MetricsFile(out / "metrics.jsonl", trainer.steps_done) if first else None
        self._sinks = stack.enter_context(open_sinks(config, out, trainer.steps_done)) if first else []
        self._progress = stack.enter_context(ProgressLine(config.train.steps, out / "metrics.jsonl"))
        sizes = config.model, config.train.seq_len
        flops = flops_per_token(*sizes) + further_flops(program.network, *sizes)
        self.speed = Speedometer(flops, program.layout.size(), program.target.kind, program.network.dtype.name)
        self._laps, self._unreported, self._skipped = TimerDelta(watchdog().timers), 0, list[int]()

    def finish(self, result: dict[str, Any], tokens: int) -> dict[str, Any]:
        """Waits for a step, and returns what is known of its row."""
        with watchdog().timers("device"):
            step, loss, skipped = result["step"], float(result["loss"]), bool(result["skipped"])
        row = {name: x for name, x in result.items() if name not in ("skipped", "live_fraction", "overflow")}
        self.speed.step_done(tokens, float(result["live_fraction"]))
        self._unreported += 1
        self._progress.update(step, loss, self.speed.recent_tokens_per_second, self.speed.recent_step_seconds)
        overflow = bool(result.get("overflow", False))
        self._skipped = self._skipped if overflow else [*self._skipped, step] * skipped
        if overflow:
            text = f"step {step}: the gradient overflows at a loss scale of {float(result['loss_scale']):g}"
            self._journal.note("overflow", step, f"{text}, so the step changed no weight")
        elif skipped:
            text = f"step {step}: the loss or gradient is not finite, so the step changed nothing"
            self._journal.note("not finite", step, text)
        elif loss > (limit := self._spikes.limit):
            self._journal.note("spike", step, f"step {step}: the loss spikes to {loss:.3f}, from under {limit:.3f}")
        self._spikes.add(loss)
        return row | ({"skipped": True} if skipped else {})

    def write(self, row: dict[str, Any]) -> None:
        seconds = self._laps.take()
        timed = {field: seconds[name] / self._unreported for name, field in _TIMED.items()}
        row, self._unreported = plain_row(row | self.speed.report() | timed), 0
        if self._file:
            self._file.append(row)
        for sink in self._sinks:
            sink(row["step"], scalars(row))
        self._progress.log(row)
        if len(self._skipped) >= self._config.train.max_skipped:
            first, last = self._skipped[0], self._skipped[-1]
            raise InputError(
                f"Steps {first} to {last} were not finite (train.max_skipped), and changed nothing. "
                f"Resume with a lower optimizer.lr, with train.skip_steps={first}-{last}, or from an earlier "
                "checkpoint.resume_step; train.rerun_suspects=true tells bad hardware from bad data."
            )
