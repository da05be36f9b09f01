"""`Run`: reads a run folder, and evaluates, samples from or exports its latest checkpoint.

A run folder is the `--out` of a training run. It holds config.yaml, metrics.jsonl and, by default, the checkpoints.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jax.typing import DTypeLike

from mxla.checkpoint.store import latest_checkpoint
from mxla.cluster.distributed import process_rank
from mxla.config import Config
from mxla.config.tables import HtmlTable
from mxla.errors import InputError
from mxla.formats.huggingface.export import export
from mxla.formats.loading import on_these_devices, type_name
from mxla.formats.opening import with_base
from mxla.inference.generation import generate
from mxla.monitoring.charts import short
from mxla.monitoring.metrics import read_metrics
from mxla.monitoring.plot import Plot, losses, plot
from mxla.training.setup import set_up

# The metrics in a notebook's summary of a run.
_SHOWN = ("loss", "eval_loss", "grad_norm", "tokens", "tokens_per_second", "mfu")


class Run:
    """What a run has left in its folder. `mxla.train` returns one, and `Run(folder)` opens one."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        if not (self.path / "config.yaml").is_file():
            raise InputError(f"{self.path} is not a run folder: it has no config.yaml.")

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def config(self) -> Config:
        """The settings in the run's `config.yaml`."""
        return Config.load(self.path / "config.yaml")

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`."""
        return read_metrics(self.path / "metrics.jsonl")

    def _repr_html_(self) -> str:
        config = self.config
        rows = self.metrics
        latest = {name: value for row in rows for name, value in row.items() if name in _SHOWN and value is not None}
        facts = {"folder": self.path, "step": f"{rows[-1]['step'] if rows else 0:,} of {config.train.steps:,}"}
        facts |= {name: short(latest[name]) for name in _SHOWN if name in latest}
        return HtmlTable.of(facts, "Run", self.path.name)._repr_html_()

    def plot(self, *others: "Run", metric: str = "loss") -> Plot:
        """Plots a field of `metrics` against the step, for this run and any others.

        The loss of a single run is plotted together with its validation loss.
        """
        if not_runs := [other for other in others if not isinstance(other, Run)]:
            raise InputError(f"{not_runs[0]!r} is no Run. To choose a field, write plot(metric=...).")
        runs = (self, *others)
        names_differ = len({run.path.name for run in runs}) == len(runs)
        if metric == "loss" and not others:
            chart = losses(f"{self.path.name}: loss", self.metrics)
        else:
            lines = {run.path.name if names_differ else str(run.path): (run.metrics, metric) for run in runs}
            chart = plot(metric, lines)
        if chart is None:
            known = ", ".join(dict.fromkeys(name for row in self.metrics for name in row)) or "no row yet"
            raise InputError(f"The metrics have no value of {metric}. They have: {known}.")
        return chart

    def evaluate(self) -> float:
        """Computes the latest checkpoint's mean loss on the run's validation data, or under GRPO its mean reward."""
        config = latest_checkpoint(self.path).config.override({"stages": ()})
        # The parts of a resumed trainer, in which `start` has the checkpoint's state. Nothing is written to the folder.
        # `on_these_devices` falls back to plain data parallelism if the run's layout does not fit the devices.
        parts = set_up(on_these_devices(config), out=self.path, read_only=True)
        return parts.validator.evaluate(parts.start.state, parts.start.counters.steps)

    def generate(
        self,
        prompt: str,
        *,
        max_new_tokens: int = 100,
        temperature: float | None = None,
        seed: int = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: str | Sequence[str] = (),
        images: Sequence[str | os.PathLike[str]] = (),
        chat: bool | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        generation_config: bool = True,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        min_tokens: int | None = None,
        stop_token_ids: Sequence[int] = (),
        json_schema: Mapping[str, Any] | None = None,
        reply_start: str | None = None,
        draft: str | os.PathLike[str] | None = None,
    ) -> str:
        """Returns the latest checkpoint's continuation of the prompt, up to any `stop`. Temperature 0 is greedy.

        A sampling value that is None is that of the model's generation config. Without one, the temperature is 0.8.
        `generation_config=False` ignores that config. `images` are files for a vision-language model. With `chat`, the
        prompt is a user's turn in the chat template, which is the default if there are images and a template.
        The model continues `reply_start` as its reply. With `json_schema`, the result is JSON of that schema. `draft`
        is a smaller model for speculative decoding, or "mtp".
        """
        if not isinstance(prompt, str):
            raise InputError(f"The prompt is one string, not a {type(prompt).__name__}: make a call for each.")
        if isinstance(images, str | os.PathLike):
            images = [images]
        return generate(
            self.path,
            prompt,
            max_new_tokens=max_new_tokens,
            stop=stop,
            images=[str(path) for path in images],
            chat=chat,
            temperature=temperature,
            seed=seed,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            generation_config=generation_config,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias=logit_bias,
            min_tokens=min_tokens,
            stop_token_ids=stop_token_ids,
            json_schema=json_schema,
            reply_start=reply_start,
            draft=draft,
        ).text

    def export(self, path: str | os.PathLike[str], *, dtype: DTypeLike | None = None) -> Path:
        """Writes the latest checkpoint as a Hugging Face folder, with any LoRA adapters merged.

        The folder must be new or empty, and `dtype` defaults to the run's compute type. Only rank 0 writes. Every rank
        returns the folder's path, and the others do not wait for the files.
        """
        folder = Path(path).expanduser().absolute()
        if process_rank() == 0:
            export(with_base(latest_checkpoint(self.path)), folder, type_name(dtype))
        return folder
