"""A callback of the training loop, in which the processes agree whether to stop, and find slow ranks (stragglers).

It does the work of Megatron's `--exit-signal-handler`, `--exit-duration-in-mins`, `--exit-interval` and straggler
detector. JAX runs a step asynchronously, so `after_step` is called while the devices still work on it. If any
callback's `after_step` returns True, the loop *pauses*: it waits for the devices, and then calls every `on_pause`.
"""

import contextlib
import time
from collections.abc import Iterable

from mxla.cluster.measures import bytes_outside_xla, matmul_seconds, peak_bytes
from mxla.cluster.timers import TimerDelta
from mxla.monitoring.stragglers import StepSeconds, StragglerDetector
from mxla.training.callbacks import END_OF_PHASE, STOP_INTERVAL, Callback, Step
from mxla.training.callbacks.metrics import Metrics
from mxla.training.trainer import Trainer

# The phases that make up a step, by their names in `with job.timers(...)`. "host" is the time outside all phases.
_STEP_PHASES = ("data", "host", "device", "sync")
_SAVE_SHARE = 0.05  # The fraction of the time limit that is kept free for saving, until a write has been timed.


class _RankReport(StepSeconds):
    """What each rank sends to rank 0 after a step, as JSON. It inherits the times `step`, `data` and `host`."""

    peak: int | None  # The most bytes that XLA has used on one of its devices, if that is known.
    stop: str | None  # The name of the first signal that it got, if any.


class Supervisor(Callback):
    """Stops the run on a signal, at the time limit or at `train.stop_every`. Also names stragglers and tracks memory.

    After each step every rank reports to rank 0, which decides for all. That exchange runs on the hosts, while the
    devices work on the step. Every `cluster.probe_every` steps, a pause also times a matmul on each device.
    """

    def __init__(self, trainer: Trainer, metrics: Metrics, signal_requests: list[str], began: float) -> None:
        """The signal handler appends to `signal_requests`. The time limit counts from `began`, in `time.monotonic`."""
        self._trainer = trainer
        self._job = trainer.job
        self._devices = trainer.train_step.mesh.local_devices
        self._signal_requests = signal_requests
        self._began = began
        self._stragglers = StragglerDetector(trainer.job.group.hosts)
        self._longest_save_seconds = 0.0  # The longest that a save has held up the loop.
        self._gauges = metrics.gauges  # Values that go into every logged row of metrics.
        self._gauges.update(peak_memory_gib=None, outside_xla_gib=None)

    def on_start(self, cleanup: contextlib.ExitStack) -> None:
        """Takes the first readings of this rank's clocks, so that the start-up counts for no step."""
        self._phase_times = TimerDelta(self._job.timers)
        # How late the watchdog thread's ticks have been in all, which shows an overloaded host.
        self._stalled_seconds = self._job.watchdog.thread.stalled_seconds

    def after_step(self, step: Step) -> bool:
        """Sets `step.stop_reason` alike on all ranks if the run is to stop. Returns whether to pause for a probe."""
        longest_write = self._trainer.store.longest_write if self._trainer.store else 0
        report = self._report()

        def decide(reports: list[_RankReport]) -> str | None:
            """Runs on rank 0 alone. It logs stragglers, notes the peak memory, and returns any reason to stop."""
            self._log_stragglers(step, self._stragglers.after_step(reports))
            self._gauges["peak_memory_gib"] = _largest_gib(of_rank["peak"] for of_rank in reports)
            for of_rank in reports:
                if of_rank["stop"]:
                    return of_rank["stop"]
            return "the time limit" if self._is_out_of_time(report["step"], longest_write) else None

        with self._job.timers("sync"):
            step.stop_reason = self._job.group.reduce_and_broadcast("a step", report, decide)
        if not step.stop_reason and step.number in self._trainer.config.data.phases:
            step.stop_reason = END_OF_PHASE
        if not step.stop_reason and step.is_due(self._trainer.config.train.stop_every):
            step.stop_reason = STOP_INTERVAL
        return self._is_probe_due(step)

    def on_pause(self, step: Step) -> None:
        """If a probe is due, times a matmul on each device to find slow ones, and measures the memory outside XLA."""
        if not self._is_probe_due(step):
            return
        with self._job.timers("probe"):
            probe = {
                "seconds": [matmul_seconds(device) for device in self._devices],
                "outside": bytes_outside_xla(self._devices),  # Such as NCCL's buffers and the CUDA context.
            }
            if probes := self._job.group.gather("the probing of the devices", probe):  # Only rank 0 gets them.
                self._log_stragglers(step, self._stragglers.after_probe([of_rank["seconds"] for of_rank in probes]))
                self._gauges["outside_xla_gib"] = _largest_gib(of_rank["outside"] for of_rank in probes)

    def _report(self) -> _RankReport:
        """Returns this rank's times since the last step, its peak memory, and the first signal that it got."""
        seconds = self._phase_times.take()
        stalled_before = self._stalled_seconds
        self._stalled_seconds = self._job.watchdog.thread.stalled_seconds
        self._longest_save_seconds = max(self._longest_save_seconds, seconds["save"])
        return {
            "step": sum(seconds[phase] for phase in _STEP_PHASES),
            "data": seconds["data"],
            "host": max(seconds["host"], self._stalled_seconds - stalled_before),
            "peak": peak_bytes(self._devices),
            "stop": next(iter(self._signal_requests), None),
        }

    def _is_out_of_time(self, step_seconds: float, longest_write: float) -> bool:
        """Whether this step, the next, a write in progress and a last save would overrun the time limit.

        `longest_write` is the longest that a checkpoint has taken to write in the background, in seconds, or 0 before
        the first.
        """
        minutes = self._trainer.config.train.time_limit_minutes
        if not minutes:
            return False
        limit = 60 * minutes
        saving = (self._longest_save_seconds + 2 * longest_write) if longest_write else _SAVE_SHARE * limit
        return time.monotonic() - self._began + 2 * step_seconds + saving > limit

    def _is_probe_due(self, step: Step) -> bool:
        """Whether to probe the devices now: every `cluster.probe_every` steps and, on GPUs, after the first step too.

        A run that is stopping early is not probed.
        """
        every = self._trainer.config.cluster.probe_every
        if not every or step.stop_reason:
            return False
        return step.is_due(every) or (step.is_first and self._trainer.train_step.target.gpu)

    def _log_stragglers(self, step: Step, stragglers: Iterable[tuple[int, str, str]]) -> None:
        for rank, cause, text in stragglers:
            self._trainer.events.log("straggler", step.number, text, rank=rank, cause=cause)


def _largest_gib(sizes: Iterable[int | None]) -> float | None:
    """Converts the largest of these byte counts to GiB, or returns None if none is known."""
    return max((size / 2**30 for size in sizes if size is not None), default=None)
