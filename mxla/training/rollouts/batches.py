"""GRPO's `BatchSource`: samples a group of completions for each prompt, rewards them, and packs them into rows.

A step's rollouts depend only on the weights, the seed and the count of earlier completions. So a resumed run repeats
them, and a checkpoint holds nothing of them. Token ids go from the engine to the trainer, and only rewards see text.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mxla.cluster.distributed import Job
from mxla.data.sampling.datasets import DataRecord
from mxla.data.sampling.rows import Batch, best_fit
from mxla.data.sampling.show import shortened
from mxla.errors import InputError
from mxla.inference.requests import NOT_FINITE, Request
from mxla.layers.moe import ROUTES
from mxla.runtime.blocks import Arrays
from mxla.training.batch_sources import StepInputs
from mxla.training.batches import validate_and_fill_batch
from mxla.training.objectives.grpo import routes_shape
from mxla.training.resume import Counters
from mxla.training.rollouts.prompts import Prompt, PromptData
from mxla.training.rollouts.rewards import Rewards, advantages
from mxla.training.rollouts.sampler import Completions, Sampler
from mxla.training.train_step import TrainStep

_SHOWN_CHARACTERS = 1000  # Of a sample's prompt and of its completion, in a row of metrics.
_TRAINING, _VALIDATION = range(2)  # Part of a request's seed.


class Rollouts(NamedTuple):
    """Completions, with an entry for each in the other fields."""

    completions: Completions
    prompts: list[Prompt]
    texts: list[str]
    rewards: np.ndarray  # NaN if no function has rewarded it.
    extras: dict[str, list[str]]
    metrics: dict[str, float]


class RolloutBatches:
    """`end_tokens` are those with which the model ends any text."""

    def __init__(
        self, prompts: PromptData, rewards: Rewards, train_step: TrainStep, job: Job, end_tokens: Sequence[int]
    ) -> None:
        self.prompts = prompts
        self.sampler = Sampler(train_step, prompts.tokenizer, job.group)
        self._rewards = rewards
        self._train_step = train_step
        self._config = train_step.config
        self._job = job
        self._end_tokens = end_tokens or [prompts.tokenizer.end]

    def next_inputs(self, counters: Counters, weights: Arrays) -> StepInputs:
        """Returns the next `train.batch_size` completions. A failing reward raises `RolloutError`."""
        config = self._config
        train_step = self._train_step
        size = config.grpo.group_size
        first = counters.samples // size
        indices = range(first, first + config.train.batch_size // size)
        prompts = [self.prompts.at(index, config.train.seed) for index in indices]
        rollouts = self._roll_out(weights, prompts, size, (_TRAINING, first), counters.steps)
        advantages_N = advantages(rollouts.rewards, config.grpo)
        batch = validate_and_fill_batch(self._packed(rollouts, advantages_N), config, None, train_step.objective)
        microbatches = -(-len(batch["tokens"]) // train_step.rows_per_microbatch)
        if train_step.layout.has_resident_weights:  # Or a step of one microbatch would compile a program of its own.
            microbatches = max(microbatches, min(train_step.microbatches, 2))
        metrics: dict[str, Any] = rollouts.metrics | {
            "flat_fraction": float((advantages_N.reshape(-1, size) == 0).all(axis=1).mean()),
            "samples": _samples(rollouts, size),
        }
        return StepInputs(train_step.place(batch), microbatches, metrics)

    def skip(self) -> None:
        """Does nothing, since the counters alone decide the next prompts."""

    def data_record(self, counters: Counters) -> DataRecord:
        return self.prompts.record

    def validation_metrics(self, weights: Arrays, step: int) -> dict[str, float]:
        """Samples one completion for each held-out prompt, or for `eval.batches` batches of evenly spaced ones.

        The seeds are the same at every step.
        """
        config = self._config
        held_out = self.prompts.validation
        count = min(len(held_out), config.eval.batches * config.train.batch_size)
        prompts = [held_out[index * len(held_out) // count] for index in range(count)]
        with self._job.watchdog.deadline("the evaluation", config.cluster.wait_seconds, check_heartbeat=True):
            rollouts = self._roll_out(weights, prompts, 1, (_VALIDATION, 0), step)
        return {f"eval_{name}": value for name, value in rollouts.metrics.items()}

    def _roll_out(
        self, weights: Arrays, prompts: Sequence[Prompt], size: int, stream: tuple[int, int], step: int
    ) -> Rollouts:
        """Samples and rewards `size` completions of each prompt. `stream` has their purpose and the first's index."""
        config = self._config
        purpose, first = stream
        groups = [
            [
                Request(
                    prompt.ids.tolist(),
                    config.grpo.max_new_tokens,
                    temperature=config.grpo.temperature,
                    seed=(config.train.seed, purpose, index, place),
                    end_tokens={*self._end_tokens, *prompt.end_tokens},
                    # Pages that another prompt has cached would leave their tokens' experts unknown.
                    cache_salt=str(index) if routes_shape(config) else "",
                    detokenize=False,
                )
                for place in range(size)
            ]
            for index, prompt in enumerate(prompts, first)
        ]
        self._job.group.count_program()
        completions = self.sampler.complete(weights, groups)
        if not completions.lengths_N.all():
            raise InputError(NOT_FINITE)
        repeated = [prompt for prompt in prompts for _ in range(size)]
        ids = [
            tokens[len(prompt.ids) : length].tolist()
            for prompt, tokens, length in zip(repeated, completions.tokens_NS, completions.lengths_N, strict=True)
        ]
        texts = [
            self.prompts.tokenizer.decode(own[: len(own) - has_ended])
            for own, has_ended in zip(ids, completions.has_ended_N.tolist(), strict=True)
        ]
        rewards, by_function, logged, extras = self._rewards(repeated, texts, ids, step)
        metrics = {
            "reward": _mean(rewards),
            "reward_std": _mean((rewards - _mean(rewards)) ** 2) ** 0.5,
            "completion_length": float(np.mean([len(own) for own in ids])),
            "truncated_fraction": 1 - float(completions.has_ended_N.mean()),
        }
        if len(by_function) > 1:
            metrics |= {f"reward/{name}": _mean(x) for name, x in zip(self._rewards.names, by_function, strict=True)}
        metrics |= {f"logged/{name}": float(np.mean(values)) for name, values in logged.items()}
        return Rollouts(completions, repeated, texts, rewards, extras, metrics)

    def _packed(self, rollouts: Rollouts, advantages_N: np.ndarray) -> Batch:
        """Packs the sequences into as few rows as they need, each as a document."""
        config = self._config
        seq_len = config.train.seq_len
        completions = rollouts.completions
        sizes_N = completions.lengths_N - 1  # The last token is only a label.
        rows_N = best_fit(sizes_N, seq_len) if config.data.packing else np.arange(len(sizes_N))
        shape = rows_N.max() + 1, seq_len
        batch = {name: np.zeros(shape, np.int32) for name in ("tokens", "labels")}
        batch |= {name: np.zeros(shape, np.float32) for name in ("loss_mask", "advantages", "sampler_logprobs")}
        batch |= {"documents": np.full(shape, -1), "padding": np.ones(shape, bool)}
        if by_token := routes_shape(config):
            batch[ROUTES] = np.full(shape + by_token, -1, np.int16)
        filled = np.zeros(shape[0], int)
        for index, (row, size) in enumerate(zip(rows_N.tolist(), sizes_N.tolist(), strict=True)):
            counts = completions.has_ended_N[index] or not config.grpo.mask_truncated
            fields = {
                "tokens": completions.tokens_NS[index, :size],
                "labels": completions.tokens_NS[index, 1 : size + 1],
                "loss_mask": counts & (np.arange(1, size + 1) >= len(rollouts.prompts[index].ids)),
                "advantages": advantages_N[index],
                "sampler_logprobs": completions.logprobs_NS[index, :size],
                "documents": index,
                "padding": False,
                ROUTES: completions.routes_NSLK[index, :size],
            }
            for name, array in batch.items():
                array[row, filled[row] : filled[row] + size] = fields[name]
            filled[row] += size
        return batch


def _mean(values: np.ndarray) -> float:
    """Returns the mean of the values that are not NaN, or NaN if there is none."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan


def _samples(rollouts: Rollouts, size: int) -> list[dict[str, Any]]:
    """Returns the best and the worst completion of the step's first prompt, for a person to read."""
    order = np.argsort(-rollouts.rewards[:size], kind="stable")
    content = rollouts.prompts[0].content
    prompt = str(content[-1].get("content", content[-1]) if isinstance(content, list) else content)
    return [
        {
            name: shortened(values[index], _SHOWN_CHARACTERS)
            for name, values in rollouts.extras.items()
            if index < len(values)
        }
        | {
            "prompt": shortened(prompt, _SHOWN_CHARACTERS),
            "completion": shortened(rollouts.texts[index], _SHOWN_CHARACTERS),
            "reward": None if np.isnan(rollouts.rewards[index]) else float(rollouts.rewards[index]),
        }
        for index in (order[0], order[-1])
    ]
