"""Tiny models, data and batches for the objectives of post-training."""

import numpy as np

import mxla
from mxla.formats.loading import model_and_tokenizer_settings
from mxla.formats.opening import open_model
from tests.data.files import as_lines
from tests.support import mesh, uneven_batch

WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "then", "it", "ran", "to", "me"]
SEEN = []  # The arguments of each call of `length`.


def sentence(generator, most=5):
    return " ".join(generator.choice(WORDS, generator.integers(1, most + 1)))


def pairs(count, *, chat=False):
    generator = np.random.default_rng(0)
    rows = [
        {"prompt": f"{n} {sentence(generator)}", "chosen": f" {sentence(generator)}", "rejected": f" {n}?"}
        for n in range(count)
    ]
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [{key: [{"role": roles[key], "content": row[key].strip()}] for key in row} for row in rows] if chat else rows


def prompts(count):
    return [{"prompt": row["prompt"], "number": n} for n, row in enumerate(pairs(count))]


def saved_rows(folder, rows, name="rows.jsonl"):
    (folder / name).write_text(as_lines(rows))
    return str(folder / name)


def from_model(model, *layers):
    """The settings of `mxla train --from model`, on one device and with nothing held out."""
    own = {"checkpoint.start_from": str(model), "data.validation_fraction": 0, "log.every": 1}
    return mxla.Config.from_settings(model_and_tokenizer_settings(open_model(model)), own, mesh(), *layers)


def length(completions, completion_ids, **others):
    """A reward that differs between most completions."""
    SEEN.append(others | {"completions": completions, "completion_ids": completion_ids})
    return [float(len(text) + sum(ids) % 7) for text, ids in zip(completions, completion_ids, strict=True)]


LENGTH = f"{__name__}:length"


def batch_for(config):
    """An uneven batch, with the fields that the config's objective needs."""
    batch = uneven_batch(config)
    generator = np.random.default_rng(1)
    shape = batch["tokens"].shape
    if config.train.objective == "dpo":
        edges = np.sort([generator.choice(np.arange(1, shape[1]), 4, replace=False) for _ in range(shape[0])])
        batch["documents"] = (np.arange(shape[1])[:, None] >= edges[:, None]).sum(axis=2)
        is_last = np.diff(batch["documents"], append=9) != 0
        answers = 2 * (np.arange(shape[0]) % 3)[:, None]
        batch["loss_mask"] = (batch["loss_mask"] | is_last) & (batch["documents"] < answers)
    if config.train.objective == "grpo":
        batch["advantages"] = np.take_along_axis(generator.normal(size=shape), batch["documents"], axis=1)
        batch["sampler_logprobs"] = generator.normal(-6, 0.3, shape)
    return batch
