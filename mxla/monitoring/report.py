"""The report of `mxla report`, as text and as one HTML page. It only reads files, so the run may still be training.

It reads the run folder's metrics.jsonl, which has a *row* for each logged step, and events.jsonl, which has *events*
such as checkpoints and failures. A *start* is one launch of training: a run that was resumed twice has three.
"""

import collections
import datetime
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from mxla.config import Config
from mxla.monitoring import charts
from mxla.monitoring.advice import CAUSES, advice, mean, seconds_by_cause
from mxla.monitoring.event_log import read_events
from mxla.monitoring.metrics import read_metrics

# The kinds of event that end a start, with the state that each leaves the run in.
_STATE_AFTER = {"finish": "complete", "stop": "stopped", "fault": "failed"}
# Each chart's title, with its fields of metrics.jsonl and their labels.
_CHARTS = {
    "Loss": {"loss": "training", "eval_loss": "validation"},
    "Reward": {"reward": "training", "eval_reward": "held-out prompts"},
    "Tokens in a completion": {"completion_length": "training", "eval_completion_length": "held-out prompts"},
    "Share of the rollouts": {"truncated_fraction": "cut off", "flat_fraction": "in groups of equal rewards"},
    "Sampler against trainer": {"sampler_gap": "mean ratio of the probabilities, the larger over the smaller"},
    "Implicit reward": {"chosen_reward": "chosen", "rejected_reward": "rejected", "reward_margin": "margin"},
    "Pairs that are ranked right": {"reward_accuracy": "training", "eval_reward_accuracy": "validation"},
    "Divergence": {"divergence": "from the teacher", "eval_divergence": "validation", "kl": "from the start"},
    "Gradient norm": {"grad_norm": "before clipping"},
    "Largest attention logit": {"max_attention_logit": "of any layer"},
    "Learning rate": {"lr": "rate"},
    "Tokens a second": {"tokens_per_second": "all devices"},
    "MFU": {"mfu": "share of the peak"},
    "Seconds a step, by cause": CAUSES,
    "Expert load": {"expert_load": "busiest expert of any layer, over the mean"},
    "Memory, GiB": {"peak_memory_gib": "XLA's peak", "outside_xla_gib": "outside XLA"},
}
_REWARD_FACTS = {
    "reward": "reward",
    "eval_reward": "held-out reward",
    "completion_length": "completion tokens",
    "reward_accuracy": "pairs ranked right",
}
_SAMPLED_ROWS = 4  # So many evenly spaced rows show their sample answers.
_MAX_RECENT_ROWS = 100  # The speed and the advice are based on at most this many of the latest rows.
_MAX_LISTED_EVENTS = 200


class Report:
    """A summary of the run in the folder `run`, from its metrics and events.

    `live` says whether a process is training the run now, and `checkpoints` lists the saved steps in ascending order.
    """

    def __init__(self, run: Path, config: Config, *, live: bool, checkpoints: list[int]) -> None:
        self.run = run
        self.config = config
        self._live = live
        self._checkpoints = checkpoints
        self._rows = read_metrics(run / "metrics.jsonl")
        self._events = read_events(run)

        starts = [index for index, event in enumerate(self._events) if event["kind"] == "start"]
        self._events_since_start = []
        rows_since_start = self._rows
        if starts:
            self._events_since_start = self._events[starts[-1] :]
            start_step = self._events_since_start[0]["step"]
            rows_since_start = [row for row in self._rows if row["step"] > start_step]
        # The first row after a start includes the set-up of the first step, so it is used only if there is no other.
        self._recent_rows = (rows_since_start[1:] or rows_since_start or self._rows)[-_MAX_RECENT_ROWS:]
        self.advice = list(advice(self._recent_rows, self._events_since_start))

    @property
    def state(self) -> str:
        """Whether the run is running or complete, or else how it ended."""
        if self._live:
            return "running"
        if self._checkpoints and self._checkpoints[-1] >= self.config.train.steps:
            return "complete"
        ends = [event for event in self._events_since_start if event["kind"] in _STATE_AFTER]
        if ends and ends[-1]["kind"] != "finish":
            return f"{_STATE_AFTER[ends[-1]['kind']]}: {ends[-1]['text']}"
        if self._events_since_start:
            return "ended without notice, as after a kill or a crash"
        return "not running"

    @property
    def facts(self) -> dict[str, str]:
        """The table at the top of the report. A line that has nothing to say is left out."""
        last_row = self._rows[-1] if self._rows else {}
        facts = {"state": self.state, "step": self._progress(last_row.get("step", 0))}
        if last_row:
            facts["tokens"] = charts.short(last_row["tokens"])
        if last_row.get("loss") is not None:
            facts["loss"] = f"{last_row['loss']:.4f}"
        if eval_losses := [row["eval_loss"] for row in self._rows if row.get("eval_loss") is not None]:
            facts["validation loss"] = f"{eval_losses[-1]:.4f}"
        for field, label in _REWARD_FACTS.items():
            if values := [row[field] for row in self._rows if row.get(field) is not None]:
                facts[label] = f"{values[-1]:.4g}"
        if tokens_per_second := mean(self._recent_rows, "tokens_per_second"):
            facts["speed"] = f"{tokens_per_second:,.0f} tokens/s"
            if mfu := mean(self._recent_rows, "mfu"):
                facts["speed"] += f", MFU {mfu:.1%}"
        if devices := self._latest_event("start").get("devices"):
            facts["devices"] = devices
        facts["checkpoints"] = ", ".join(map(str, self._checkpoints)) or "none"

        event_counts = collections.Counter(event["kind"] for event in self._events)
        facts["restarts"] = str(max(event_counts["start"] - event_counts["stage end"] - 1, 0))
        if num_skipped := sum(1 for row in self._rows if row.get("skipped") and not row.get("spike")):
            facts["steps not finite"] = str(num_skipped)
        if num_spikes := sum(1 for row in self._rows if row.get("spike")):
            facts["spikes skipped"] = str(num_spikes)
        if event_counts["spike"]:
            facts["loss spikes"] = str(event_counts["spike"])
        return facts

    def text(self) -> str:
        """Returns the facts and the advice for a terminal. Control characters from the run's files become spaces."""
        lines = [f"{name:18}{text}" for name, text in self.facts.items()]
        lines += [f"advice: {text}" for text in self.advice]
        return "\n".join(map(_without_control_characters, lines))

    def page(self) -> str:
        """Returns the whole report as an HTML page that needs no other file."""
        profiles = self._latest_event("profile").get("ranks", [])  # For each rank, the seconds by activity.
        mean_profile = {activity: mean(profiles, activity) for activity in profiles[0]} if profiles else {}
        bars = {
            "Seconds of a recent step": seconds_by_cause(self._recent_rows),
            "Seconds of the latest start-up": self._latest_event("start-up").get("phases", {}),
            "Seconds of the latest profile": mean_profile,
        }
        edges = sorted({event["step"] for event in self._events if event["kind"] == "stage"})
        all_charts = [
            charts.chart(title, self._rows, fields, edges) for title, fields in (_CHARTS | self._named_charts()).items()
        ]

        environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        environment.filters["moment"] = lambda time: f"{datetime.datetime.fromtimestamp(time, datetime.UTC):%F %T}"
        template = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
        return template.render(
            report=self,
            charts=[chart for chart in all_charts if chart is not None],
            size=(charts.WIDTH, charts.HEIGHT),
            bars={title: seconds for title, seconds in bars.items() if any(seconds.values())},
            samples=self._samples(),
            kernels=self._latest_event("start").get("kernels", {}),
            events=self._events[::-1][:_MAX_LISTED_EVENTS],
            now=datetime.datetime.now(datetime.UTC).timestamp(),
        )

    def _samples(self) -> list[dict[str, Any]]:
        """Returns GRPO's sample answers with their steps, the latest first."""
        rows = [row for row in self._rows if row.get("samples")]
        places = {(len(rows) - 1) * n // (_SAMPLED_ROWS - 1) for n in range(_SAMPLED_ROWS)} if rows else set()
        shown = [rows[place] for place in sorted(places, reverse=True)]
        return [sample | {"step": row["step"]} for row in shown for sample in row["samples"]]

    def _named_charts(self) -> dict[str, dict[str, str]]:
        """Returns the charts of the fields that are named after a source or a task, in the form of `_CHARTS`."""
        named: dict[str, dict[str, str]] = {}
        for field in dict.fromkeys(field for row in self._rows for field in row if "/" in field):
            kind, _, name = field.partition("/")
            if kind == "task":
                task, _, metric = name.rpartition("/")
                named.setdefault(f"Tasks: {metric}", {})[field] = task
            elif kind in ("reward", "eval_reward"):
                named.setdefault(f"Rewards by function{' on held-out prompts' * (kind != 'reward')}", {})[field] = name
            elif kind in ("logged", "eval_logged"):
                named.setdefault(name, {})[field] = "training" if kind == "logged" else "held-out prompts"
            else:
                named.setdefault("Validation loss by source", {})[field] = name
        return named

    def _progress(self, last_logged_step: int) -> str:
        """Returns the steps done of the total, with an estimate of the time left if the speed is known."""
        step = max([last_logged_step, *self._checkpoints])
        total = self.config.train.steps
        text = f"{step:,} of {total:,}"
        step_seconds = mean(self._recent_rows, "step_seconds")
        if step < total and step_seconds:
            text += f", about {datetime.timedelta(seconds=round((total - step) * step_seconds))} to go"
        return text

    def _latest_event(self, kind: str) -> Mapping[str, Any]:
        """Returns the latest `Event` of this kind, or an empty dictionary."""
        return next((event for event in reversed(self._events) if event["kind"] == kind), {})


def _without_control_characters(line: str) -> str:
    return "".join(character if character.isprintable() else " " for character in line)
