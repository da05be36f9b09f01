"""`metrics.jsonl`, and the speed figures that go into it."""

import collections
import json
import math
import time
from pathlib import Path
from typing import Any

from mxla.cluster.gpus import peak_tflops
from mxla.errors import InputError


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The whole rows: a killed run can leave a last one without its newline."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {lines.index(error.doc) + 1}: not JSON. Mend or delete that line.") from None


def plain_row(row: dict[str, Any]) -> dict[str, Any]:
    """Arrays become lists. JSON has no NaN, so what is not finite becomes null."""

    def plain(x: Any) -> Any:
        if isinstance(x := x.tolist() if hasattr(x, "tolist") else x, list):
            return list(map(plain, x))
        return None if isinstance(x, float) and not math.isfinite(x) else x

    row = dict(row)
    if (tokens := row.pop("expert_tokens", None)) is not None:
        row["expert_load"] = [max(layer) * len(layer) / max(sum(layer), 1) for layer in tokens.tolist()]
    return {name: plain(x) for name, x in row.items()}


class MetricsFile:
    """Appends rows, after moving those of steps that the run will take again to `abandoned-metrics.jsonl`."""

    def __init__(self, path: Path, steps_done: int) -> None:
        self._path = path
        rows, draft = read_metrics(path), path.with_name(f".{path.name}.draft")
        if later := [row for row in rows if row["step"] > steps_done]:
            with path.with_name(f"abandoned-{path.name}").open("a") as stream:
                stream.writelines(json.dumps(row) + "\n" for row in later)
        draft.write_text("".join(json.dumps(row) + "\n" for row in rows if row["step"] <= steps_done))
        draft.replace(path)

    def append(self, row: dict[str, Any]) -> None:
        with self._path.open("a") as stream:
            stream.write(json.dumps(row) + "\n")


class Speedometer:
    """Times steps from one's completion to the next one's."""

    def __init__(self, flops_per_token: float, devices: int, kind: str, dtype: str) -> None:
        self._tflops_per_token = flops_per_token / devices / 1e12
        self._peak = peak_tflops(kind, dtype)
        self._clock = time.perf_counter()
        self._unreported: list[tuple[float, int, float]] = []
        self._recent: collections.deque[tuple[float, int]] = collections.deque(maxlen=20)

    def restart(self) -> None:
        """Leaves out the time since the last step."""
        self._clock = time.perf_counter()

    def step_done(self, tokens: int, live_fraction: float) -> None:
        before, self._clock = self._clock, time.perf_counter()
        self._recent.append((self._clock - before, tokens))
        self._unreported.append((*self._recent[-1], live_fraction * tokens))

    @property
    def recent_step_seconds(self) -> float:
        return sum(seconds for seconds, _ in self._recent) / len(self._recent)

    @property
    def recent_tokens_per_second(self) -> float:
        return sum(tokens for _, tokens in self._recent) / len(self._recent) / self.recent_step_seconds

    def report(self) -> dict[str, float | None]:
        """Means over the steps since the last report."""
        steps, self._unreported = self._unreported, []
        seconds, tokens, live = map(sum, zip(*steps, strict=True))
        tflops = self._tflops_per_token * tokens / seconds
        return {
            "step_seconds": seconds / len(steps),
            "tokens_per_second": tokens / seconds,
            "live_fraction": live / tokens,
            "tflops_per_device": tflops,
            "mfu": tflops / self._peak if self._peak else None,
        }
