"""Evaluation: the validation loss of a run in progress, and the score of every token of a source for `mxla eval`.

A *target* is a label that counts in the loss, and a *source* is one data path. `weights` are the model's parameters.
The `Job` holds this process's process group, its watchdog against hangs and its timers.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from jax import Array

from mxla.cluster.distributed import Job
from mxla.data.sampling.datasets import Datasets
from mxla.data.sampling.rows import Sample, Samples, left_out_of
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.models.table import sample_builder
from mxla.runtime.blocks import Arrays
from mxla.training.batch_sources import assert_same_batch
from mxla.training.batches import validate_and_fill_batch
from mxla.training.compiler import Compiler
from mxla.training.rollouts.batches import RolloutBatches
from mxla.training.state import TrainState
from mxla.training.teacher import Teacher
from mxla.training.train_step import TrainStep

_MOST_SOURCES = 64  # Each source needs a batch of its own, so more would make an evaluation slow.


@dataclasses.dataclass(frozen=True)
class Validator:
    """Evaluates a run's state under its objective. Every process must make the same calls, and gets the same result."""

    compiler: Compiler
    job: Job
    datasets: Datasets | None
    teacher: Teacher | None
    rollouts: RolloutBatches | None

    @property
    def has_data(self) -> bool:
        """Whether the run holds any data out."""
        return bool(
            self.rollouts.prompts.validation if self.rollouts else self.datasets and self.datasets.has_validation
        )

    def evaluate(self, state: TrainState, step: int, batches: Iterable[Any] | None = None) -> float:
        """Returns the mean loss of these batches, which may have any number of rows, or of the validation data.

        Under GRPO, it is the mean reward on the held-out prompts.
        """
        if batches is not None and self.compiler.train_step.objective.is_on_policy:
            raise InputError("GRPO's loss says nothing about a model: call evaluate() without batches, for the reward.")
        if batches is None:
            if not self.has_data:
                raise InputError("There is no validation data: pass batches, or set data.validation_fraction.")
            if not self.datasets:
                return self.metrics(state, step)["eval_reward"]
            batches = self.datasets.validation(step)
        return self._means(self._sums(batches, state))["eval_loss"]

    def metrics(self, state: TrainState, step: int) -> dict[str, float]:
        """Returns `eval_loss`, the objective's other means and, for a blend, each source's `eval_loss/SOURCE`."""
        if self.rollouts:
            with self.job.timers("evaluate"):
                return self.rollouts.validation_metrics(state.weights, step)
        datasets = self.datasets
        assert datasets is not None
        if not 1 < len(datasets.validation_sources) <= _MOST_SOURCES:
            return self._means(self._sums(datasets.validation(step), state))
        sums = {name: self._sums(batches, state) for name, batches in datasets.validation_by_source(step).items()}
        by_source = {f"eval_loss/{name}": float(own[1] / own[0]) for name, own in sums.items() if own[0]}
        return self._means(np.sum(list(sums.values()), axis=0)) | by_source

    def _means(self, sums: np.ndarray) -> dict[str, float]:
        targets, *others = sums.tolist()
        if not targets:
            raise InputError("There is no target to evaluate: the batches are empty, or wholly masked.")
        names = "loss", *self.compiler.train_step.objective.means
        return {f"eval_{name}": total / targets for name, total in zip(names, others, strict=True)}

    def _sums(self, batches: Iterable[Any], state: TrainState) -> np.ndarray:
        """Returns the number of targets, their summed loss, and the sums of the objective's `means`."""
        job = self.job
        train_step = self.compiler.train_step
        config = train_step.config
        objective = train_step.objective
        batch_size = config.train.batch_size
        references = [] if state.reference is None else [state.reference]
        sums = np.zeros(2 + len(objective.means))
        # None allows any number of rows.
        filled = (validate_and_fill_batch(batch, config, None, objective) for batch in batches)
        for index in itertools.count():
            with job.timers("evaluate"):  # Compiling has a timer of its own, and so stands outside.
                batch = next(filled, None)
            if batch is None:
                break
            evaluate_step = self.compiler.evaluate  # With a user's loss, its shapes are known only now.
            if index == 0:
                assert_same_batch(batch, job.group)
            deadline = functools.partial(job.watchdog.deadline, "the evaluation", config.cluster.wait_seconds)
            for first in range(0, len(batch["tokens"]), batch_size):
                with job.timers("evaluate"), deadline(check_heartbeat=True):
                    inputs = train_step.place({name: x[first : first + batch_size] for name, x in batch.items()})
                    job.group.count_program()  # Notes a program that would hang if another process had exited.
                    inputs = self.teacher.added_to(inputs) if self.teacher else inputs
                    sums[1:] += np.asarray(evaluate_step(state.weights, inputs, *references))
            in_float64: Any = batch | {"loss_mask": batch["loss_mask"].astype(np.float64)}
            sums[0] += objective.count_targets(in_float64)
        return sums


@dataclasses.dataclass(frozen=True)
class Score:
    """Totals over the scored tokens of a source. Those of several sources add up."""

    nats: float  # The summed loss.
    tokens: int
    bytes: int | None  # Of their text in UTF-8. None if it cannot be decoded, or the loss is not that of running text.
    left_out: int  # Examples that were dropped for being longer than a sequence.
    answers: int = 0  # The number of replies, if the data is conversations or completions.
    right: int = 0  # The number of replies in which the model predicts every token.

    def __add__(self, other: "Score") -> "Score":
        return Score(
            nats=self.nats + other.nats,
            tokens=self.tokens + other.tokens,
            bytes=None if self.bytes is None or other.bytes is None else self.bytes + other.bytes,
            left_out=self.left_out + other.left_out,
            answers=self.answers + other.answers,
            right=self.right + other.right,
        )

    def report(self) -> dict[str, Any]:
        """Returns the figures that `mxla eval` prints. One that is unknown or not finite is None."""
        loss = self.nats / self.tokens if self.tokens else math.nan
        figures = {
            "loss": loss,
            "perplexity": math.exp(loss) if loss < 700 else math.inf,  # `math.exp` overflows above 709.
            "bits_per_byte": self.nats / math.log(2) / self.bytes if self.bytes else math.nan,
        }
        report: dict[str, Any] = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        report |= {"tokens": self.tokens, "bytes": self.bytes, "examples_left_out": self.left_out}
        if self.answers:
            report |= {"accuracy": self.right / self.answers, "answers": self.answers}
        return report


def score(
    samples: Samples,
    tokenizer: Tokenizer,
    train_step: TrainStep,
    grade: Callable[[Arrays], Array],
    advance: Callable[[int], None],
    *,
    replies: bool,
) -> Score:
    """Scores every sample of a source once.

    `grade` maps a global batch on the devices to its loss and its number of right replies, both summed over devices.
    `advance` gets the number of rows after each batch, for a progress bar. With `replies`, each unbroken run of targets
    counts as one answer.
    """
    config = train_step.config
    builder = sample_builder(config)
    transform = builder.sample_transform(tokenizer)
    tokens = 0
    answers = 0
    totals: Any = np.zeros(2)  # The summed loss, and the number of right replies.
    in_flight: Any = np.zeros(2)
    for indices in itertools.batched(range(samples.size), config.train.batch_size):
        batch = validate_and_fill_batch(builder.batch(samples, indices, transform), config, rows=None)
        is_target = batch["loss_mask"] > 0
        tokens += int(is_target.sum())
        # A reply begins at each target that does not follow another. `layers/lm_head.py` counts the right ones alike.
        answers += int((np.diff(is_target, prepend=False) & is_target).sum())
        # Each result is read one batch late, so that the devices work while the host prepares the next.
        previous = in_flight
        in_flight = grade(train_step.place(batch))
        totals = totals + np.asarray(previous)
        advance(len(indices))
    nats, right = (totals + np.asarray(in_flight)).tolist()
    text_bytes = _count_bytes(samples, tokenizer) if builder.scores_running_text else None
    # Of the examples that are too long, those that were truncated have been scored.
    left_out = sum(overlong.examples - overlong.truncated for overlong in left_out_of(samples))
    if not replies:
        return Score(nats, tokens, text_bytes, left_out)
    return Score(nats, tokens, text_bytes, left_out, answers, round(right))


def _count_bytes(samples: Samples, tokenizer: Tokenizer) -> int | None:
    """Returns the UTF-8 size of the scored text, or None if an id is beyond the tokenizer's vocabulary."""
    size = 0
    for ids in _passages(map(samples.row, range(samples.size)), tokenizer.end):
        if ids.max(initial=0) >= tokenizer.size:
            return None
        size += len(tokenizer.decode(ids.tolist()).encode())
    return size


def _passages(samples: Iterable[Sample], end_token: int) -> Iterator[np.ndarray]:
    """Yields each run of scored tokens within a document. Runs cross rows, since a character can span two tokens."""
    parts = [np.empty(0, np.int32)]
    for sample in samples:
        # A masked label becomes an end token, so that it also ends a run.
        ids = np.where(sample.loss_mask[: len(sample.labels)], sample.labels, end_token)
        first, *others = np.split(ids, np.flatnonzero(ids == end_token))
        parts.append(first)
        for part in others:
            if sum(map(len, parts)):
                yield np.concatenate(parts)
            parts = [part[1:]]
    yield np.concatenate(parts)
