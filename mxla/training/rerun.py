"""Runs a suspect step twice. Bad data gives the same result again, and bad hardware seldom does."""

import math
from collections.abc import Callable

from mxla.config.training import TrainConfig, covers
from mxla.errors import JobError
from mxla.monitoring.event_log import EventLog
from mxla.monitoring.spikes import Spikes
from mxla.runtime.blocks import Arrays


class Rerun:
    """A step whose loss is above the limit that it is given changes nothing, so no copy of the state is needed."""

    def __init__(self, config: TrainConfig, journal: EventLog, *, exact: bool) -> None:
        self._config, self._journal, self._spikes = config, journal, Spikes()
        self._tolerances = {"loss": 0.0 if exact else 1e-3, "grad_norm": 0.0 if exact else 2e-2}

    def __call__(self, step: int, run: Callable[[float], Arrays]) -> Arrays:
        chosen, suspects = covers(self._config.rerun_steps, step), self._config.rerun_suspects
        metrics = run(-math.inf if chosen else self._spikes.limit if suspects else math.inf)
        if (chosen or suspects) and metrics["skipped"] and not metrics.get("overflow", False):  # That moved the scale.
            first, metrics = metrics, run(math.inf)
            for name, tolerance in self._tolerances.items():
                a, b = float(first[name]), float(metrics[name])
                if (math.isfinite(a) or math.isfinite(b)) and not math.isclose(a, b, rel_tol=tolerance):
                    raise JobError(
                        f"Step {step} gave a {name} of {a!r} and then of {b!r}: suspect the hardware. Nothing of it "
                        "is saved. Run `mxla doctor --cluster` on these nodes."
                    )
            self._journal.note("rerun", step, f"step {step} gave the same result twice, so the hardware is not suspect")
        if suspects:
            self._spikes.add(float(metrics["loss"]))
        return metrics
