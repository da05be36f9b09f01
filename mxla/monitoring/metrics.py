"""Writes and reads a run's `metrics.jsonl`, with a row for each logged step, and measures the throughput for it.

The trainer's metrics callback writes the file, and `mxla report` and `mxla.Run` read it.
"""

import collections
import json
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

from mxla.cluster.gpus import peak_tflops
from mxla.errors import InputError

# One line of metrics.jsonl: `step`, `tokens`, `loss`, `lr`, `grad_norm`, the fields of `Speedometer.report` and the
# step's times. The set of keys is open, since a model's layers add statistics of their own, such as `balance_loss`.
type MetricsRow = dict[str, Any]

_RECENT_STEPS = 20


def read_metrics(path: Path) -> list[MetricsRow]:
    """Returns the file's rows, or an empty list if it does not exist.

    A last row without a newline, which a killed run can leave, is skipped. Any other line that is not JSON raises
    `InputError`.
    """
    if not path.exists():
        return []
    lines = path.read_text().split("\n")[:-1]
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {lines.index(error.doc) + 1}: not JSON. Mend or delete that line.") from None


def json_row(row: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of `row` that JSON can hold: arrays become lists, and NaN and infinities become None.

    `expert_tokens` is replaced by `expert_load`: for each layer, the busiest expert's tokens over the mean.
    """
    row = dict(row)
    expert_tokens = row.pop("expert_tokens", None)
    if expert_tokens is not None:
        row["expert_load"] = [max(layer) * len(layer) / max(sum(layer), 1) for layer in expert_tokens.tolist()]
    return {name: _json_value(value) for name, value in row.items()}


def _json_value(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list):
        return [_json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


class MetricsFile:
    """Appends rows to `metrics.jsonl`.

    A resumed run repeats the steps after `steps_done`, so their old rows first move to `abandoned-metrics.jsonl`.
    """

    def __init__(self, path: Path, steps_done: int) -> None:
        self._path = path
        rows = read_metrics(path)
        abandoned = [row for row in rows if row["step"] > steps_done]
        if abandoned:
            with path.with_name(f"abandoned-{path.name}").open("a") as stream:
                stream.writelines(json.dumps(row) + "\n" for row in abandoned)
        draft = path.with_name(f".{path.name}.draft")
        draft.write_text("".join(json.dumps(row) + "\n" for row in rows if row["step"] <= steps_done))
        draft.replace(path)

    def append(self, row: MetricsRow) -> None:
        """Writes one row, which must hold only JSON values, as `json_row` returns them."""
        with self._path.open("a") as stream:
            stream.write(json.dumps(row) + "\n")


class _TimedStep(NamedTuple):
    seconds: float
    tokens: int
    trained_tokens: float  # The tokens that count in the loss.


class Speedometer:
    """Measures throughput and MFU. A step's time runs from the previous step's completion to its own.

    `device_name`, such as `NVIDIA H100`, and the computation's `dtype` together give the peak FLOP/s.
    Tokens are those of the global batch, and `devices` counts the whole job's.
    """

    def __init__(self, flops_per_token: float, devices: int, device_name: str, dtype: str) -> None:
        self._device_tflops_per_token = flops_per_token / devices / 1e12
        self._peak_tflops = peak_tflops(device_name, dtype)
        self._step_start = time.perf_counter()
        self._unreported: list[_TimedStep] = []
        self._recent: collections.deque[_TimedStep] = collections.deque(maxlen=_RECENT_STEPS)

    def restart(self) -> None:
        """Starts the next step's time now, so that a pause such as an evaluation does not count."""
        self._step_start = time.perf_counter()

    def step_done(self, tokens: int, live_fraction: float) -> None:
        """Records that a step of `tokens` tokens has finished, of which `live_fraction` count in the loss.

        For a bidirectional model such as BERT, every token that is not padding counts.
        """
        now = time.perf_counter()
        step = _TimedStep(now - self._step_start, tokens, live_fraction * tokens)
        self._step_start = now
        self._recent.append(step)
        self._unreported.append(step)

    @property
    def recent_step_seconds(self) -> float:
        """The mean time of the last `_RECENT_STEPS` steps."""
        return sum(step.seconds for step in self._recent) / len(self._recent)

    @property
    def recent_tokens_per_second(self) -> float:
        """The throughput over the last `_RECENT_STEPS` steps."""
        return sum(step.tokens for step in self._recent) / len(self._recent) / self.recent_step_seconds

    def report(self) -> dict[str, float | None]:
        """Returns the speed fields of a row of metrics, as means over the steps since the previous report.

        There must be at least one such step. `mfu` is None in float32, or on a device whose peak is not known.
        """
        steps = self._unreported
        self._unreported = []
        seconds = sum(step.seconds for step in steps)
        tokens = sum(step.tokens for step in steps)
        trained_tokens = sum(step.trained_tokens for step in steps)
        tflops = self._device_tflops_per_token * tokens / seconds
        return {
            "step_seconds": seconds / len(steps),
            "tokens_per_second": tokens / seconds,
            "live_fraction": trained_tokens / tokens,
            "tflops_per_device": tflops,
            "mfu": tflops / self._peak_tflops if self._peak_tflops else None,
        }
