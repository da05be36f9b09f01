"""A run's state, as text and as one page. It reads the run folder, and so works on a live run."""

import collections
import datetime
from pathlib import Path
from typing import Any

import jinja2

from mxla.config import Config
from mxla.monitoring import charts
from mxla.monitoring.advice import CAUSES, advice, mean, seconds_by_cause
from mxla.monitoring.event_log import read_events
from mxla.monitoring.metrics import read_metrics

_ENDS = {"finish": "complete", "stop": "stopped", "fault": "failed"}
_CHARTS = {
    "Loss": {"loss": "training", "eval_loss": "validation"},
    "Gradient norm": {"grad_norm": "before clipping"},
    "Learning rate": {"lr": "rate"},
    "Tokens a second": {"tokens_per_second": "all devices"},
    "MFU": {"mfu": "share of the peak"},
    "Seconds a step, by cause": CAUSES,
    "Expert load": {"expert_load": "busiest expert of any layer, over the mean"},
    "Memory, GiB": {"peak_memory_gib": "XLA's peak", "outside_xla_gib": "outside XLA"},
}
_LISTED = 200  # The latest events.


class Report:
    def __init__(self, run: Path, config: Config, *, live: bool, checkpoints: list[int]) -> None:
        self.run, self.config, self.live, self.checkpoints = run, config, live, checkpoints
        self.rows, self.events = read_metrics(run / "metrics.jsonl"), read_events(run)
        starts = [place for place, event in enumerate(self.events) if event["kind"] == "start"]
        self.current = self.events[starts[-1] :] if starts else []
        # The first row of a start has the set-up of its first step.
        since = [row for row in self.rows if not starts or row["step"] > self.current[0]["step"]]
        self.recent = (since[1:] or since or self.rows)[-100:]
        self.advice = list(advice(self.recent, self.current))

    def latest(self, kind: str) -> dict[str, Any]:
        return next((event for event in reversed(self.events) if event["kind"] == kind), {})

    @property
    def state(self) -> str:
        ends = [event for event in self.current if event["kind"] in _ENDS]
        if self.live:
            return "running"
        if self.checkpoints and self.checkpoints[-1] >= self.config.train.steps:
            return "complete"
        if ends and ends[-1]["kind"] != "finish":
            return f"{_ENDS[ends[-1]['kind']]}: {ends[-1]['text']}"
        return "ended without notice, as after a kill or a crash" if self.current else "not running"

    @property
    def facts(self) -> dict[str, str]:
        last, start, steps = self.rows[-1] if self.rows else {}, self.latest("start"), self.config.train.steps
        step, counts = (
            max([last.get("step", 0), *self.checkpoints]),
            collections.Counter(x["kind"] for x in self.events),
        )
        validated = [row["eval_loss"] for row in self.rows if row.get("eval_loss") is not None]
        speed, mfu, seconds = (mean(self.recent, name) for name in ("tokens_per_second", "mfu", "step_seconds"))
        left = datetime.timedelta(seconds=round((steps - step) * (seconds or 0)))
        skipped = sum(bool(row.get("skipped")) for row in self.rows)
        found = {
            "state": self.state,
            "step": f"{step:,} of {steps:,}" + f", about {left} to go" * bool(step < steps and seconds),
            "tokens": last and charts.short(last["tokens"]),
            "loss": last.get("loss") is not None and f"{last['loss']:.4f}",
            "validation loss": validated and f"{validated[-1]:.4f}",
            "speed": speed and f"{speed:,.0f} tokens/s" + (f", MFU {mfu:.1%}" if mfu else ""),
            "devices": start.get("devices"),
            "checkpoints": ", ".join(map(str, self.checkpoints)) or "none",
            "restarts": str(max(counts["start"] - 1, 0)),
            "steps not finite": skipped and str(skipped),
            "loss spikes": counts["spike"] and str(counts["spike"]),
        }
        return {name: text for name, text in found.items() if text}

    def text(self) -> str:
        lines = [f"{name:18}{text}" for name, text in self.facts.items()] + [f"advice: {text}" for text in self.advice]
        return "\n".join("".join(c if c.isprintable() else " " for c in line) for line in lines)

    def page(self) -> str:
        environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        environment.filters["moment"] = lambda time: f"{datetime.datetime.fromtimestamp(time, datetime.UTC):%F %T}"
        ranks = self.latest("profile").get("ranks", [])
        bars = {
            "Seconds of a recent step": seconds_by_cause(self.recent),
            "Seconds of the latest start-up": self.latest("start-up").get("phases", {}),
            "Seconds of the latest profile": {name: mean(ranks, name) for own in ranks[:1] for name in own},
        }
        return environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8")).render(
            report=self,
            charts=list(filter(None, (charts.chart(title, self.rows, fields) for title, fields in _CHARTS.items()))),
            size=(charts.WIDTH, charts.HEIGHT),
            bars={title: parts for title, parts in bars.items() if any(parts.values())},
            kernels=self.latest("start").get("kernels", {}),
            events=self.events[::-1][:_LISTED],
            now=datetime.datetime.now(datetime.UTC).timestamp(),
        )
