"""Scores every token of a source."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from jax import Array

from mxla.data.sampling.cutting import sample_transform
from mxla.data.sampling.datasets import batch_of
from mxla.data.sampling.rows import Sample, Samples, left_out_of
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.runtime.blocks import Arrays
from mxla.training.batches import validate_and_fill_batch
from mxla.training.train_step import TrainStep


@dataclasses.dataclass(frozen=True)
class Score:
    nats: float
    tokens: int
    bytes: int | None  # None if the tokenizer cannot spell every token.
    left_out: int  # Conversations that are longer than a sequence.
    answers: int = 0  # Replies, where the data has them.
    right: int = 0

    def __add__(self, other: "Score") -> "Score":
        size = None if self.bytes is None or other.bytes is None else self.bytes + other.bytes
        counts = self.left_out + other.left_out, self.answers + other.answers, self.right + other.right
        return Score(self.nats + other.nats, self.tokens + other.tokens, size, *counts)

    def report(self) -> dict[str, Any]:
        """A figure that is unknown or not finite is None."""
        loss = self.nats / self.tokens if self.tokens else math.nan
        figures = {
            "loss": loss,
            "perplexity": math.exp(loss) if loss < 700 else math.inf,
            "bits_per_byte": self.nats / math.log(2) / self.bytes if self.bytes else math.nan,
        }
        finite = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        graded = {"accuracy": self.right / self.answers, "answers": self.answers} if self.answers else {}
        return finite | {"tokens": self.tokens, "bytes": self.bytes, "examples_left_out": self.left_out} | graded


def score(
    rows: Samples,
    tokenizer: Tokenizer,
    program: TrainStep,
    grade: Callable[[Arrays], Array],
    advance: Callable[[int], None],
    *,
    replies: bool,
) -> Score:
    """`advance` gets the count of rows after each batch."""
    config, tokens, answers, finish = program.config, 0, 0, sample_transform(program.config, tokenizer)
    totals: Any = np.zeros(2)
    running = totals
    for indices in itertools.batched(range(rows.size), config.train.batch_size):
        batch = validate_and_fill_batch(batch_of(rows, indices, finish, config), config, None)
        live = batch["loss_mask"] > 0
        tokens, answers = tokens + int(live.sum()), answers + int((np.diff(live, prepend=False) & live).sum())
        previous, running = running, grade(program.place(batch))
        totals = totals + np.asarray(previous)
        advance(len(indices))
    nats, right = (totals + np.asarray(running)).tolist()
    size = None if config.model.masked or config.model.vision else _bytes(rows, tokenizer)
    left_out = sum(facts.examples - facts.truncated for facts in left_out_of(rows))
    return Score(nats, tokens, size, left_out, answers * replies, round(right) * replies)


def _bytes(rows: Samples, tokenizer: Tokenizer) -> int | None:
    size = 0
    for ids in _passages(map(rows.row, range(rows.size)), tokenizer.end):
        if ids.max(initial=0) >= tokenizer.size:
            return None
        size += len(tokenizer.decode(ids.tolist()).encode())
    return size


def _passages(rows: Iterable[Sample], end: int) -> Iterator[np.ndarray]:
    """The runs of scored tokens within a document. They cross rows, since a character can span two tokens."""
    parts = [np.empty(0, np.int32)]
    for row in rows:
        ids = np.where(row.live[: len(row.labels)], row.labels, end)
        first, *others = np.split(ids, np.flatnonzero(ids == end))
        parts.append(first)
        for part in others:
            if sum(map(len, parts)):
                yield np.concatenate(parts)
            parts = [part[1:]]
    yield np.concatenate(parts)
