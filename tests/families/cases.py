"""Small models of each family, in awkward sizes, with batches and data for them."""

import json

import numpy as np
from PIL import Image

import mxla
from mxla.checkpoint.tokenizer import tokenizer_for
from mxla.data.sampling.datasets import Datasets
from mxla.models.table import sample_builder
from mxla.models.tokenization import resolve_with_tokenizer
from tests.support import DROPOUT, GPT, small, uneven_batch

VIT = {"layers": 2, "width": 16, "heads": 4, "mlp_width": 28, "image_size": 12, "patch": 3, "image_token": 256}
FAMILIES = {
    "bert": [GPT, {"model": {"bert": {"token_types": 3, "post_norm": True}, "head_bias": True, "qk_norm": False}}],
    "t5": [
        {"model": {"encoder": {"layers": 2, "seq_len": 28, "buckets": 8, "max_distance": 12}, "positions": "relative"}}
    ],
    "retro": [GPT, {"model": {"layers": 3, "retro": {"chunk": 4, "neighbours": 3, "layers": [1, 2]}}}],
    "vision": [{"model": {"tied_head": True, "vision": VIT | {"pixel_shuffle": True, "images": 3}}}],
}


def config_of(family, *layers, dropout=False):
    return small(*FAMILIES[family], *[DROPOUT] * dropout, *layers)


def batch_of(config, seed=0):
    """Uneven in every way that the family allows."""
    model, batch, generator = config.model, uneven_batch(config, seed), np.random.default_rng(seed + 1)
    rows, length = batch["tokens"].shape

    def padding(length):
        return np.arange(length) >= generator.integers(1, length + 1, (rows, 1))

    if model.bert:
        batch |= {
            "padding": padding(length),
            "token_types": generator.integers(model.bert.token_types, size=(rows, length)),
        }
        return batch | {name: generator.integers(2, size=rows) for name in ("swapped", "order_mask")}
    if model.encoder:
        tokens = generator.integers(model.vocab_size, size=(rows, model.encoder.seq_len))
        return batch | {"encoder_tokens": tokens, "encoder_padding": padding(model.encoder.seq_len)}
    if retro := model.retro:
        shape = rows, length // retro.chunk, retro.neighbours, 2 * retro.chunk
        return batch | {"neighbours": generator.integers(model.vocab_size, size=shape)}
    vision = model.vision
    batch["tokens"] %= vision.image_token
    for row, tokens in enumerate(batch["tokens"]):
        tokens[generator.choice(length, row % (vision.tiles_per_sample + 1) * vision.tile_tokens, replace=False)] = (
            vision.image_token
        )
    shape = rows, vision.tiles_per_sample, vision.image_size, vision.image_size, 3
    return batch | {"images": generator.integers(256, size=shape, dtype=np.uint8)}


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return str(path)


def prose(folder, count=30):
    texts = (
        " ".join(f"{n} times {k} is {n * k}{', truly' * (k % 3)}. So it is!" for k in range(1 + n % 4))
        for n in range(count)
    )
    return write_lines(folder / "prose.jsonl", ({"text": text} for text in texts))


def noise(path, width=14, height=10, seed=0):
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)).save(path)
    return str(path)


def asked(question, answer="Ok", **others):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}], **others}


def pictures(folder, count=12):
    for n in range(count):
        noise(folder / f"{n}.png", seed=n)
    lines = (asked("<image>" * (1 + n % 2), str(n), images=[f"{n}.png", "0.png"][: 1 + n % 2]) for n in range(count))
    return write_lines(folder / "pictures.jsonl", lines)


def data_of(config, samples=100):
    """As a trainer opens it."""
    tokenizer = tokenizer_for(config, None)
    config = resolve_with_tokenizer(config, tokenizer, if_larger="grow")
    return Datasets(sample_builder(config), tokenizer, samples), tokenizer


def save_embedder(folder):
    """A random BERT: equal texts get equal vectors, which is all that the tests need."""
    own = {"model": {"layers": 1, "vocab_size": None, "init_std": 0.5}, "train.seq_len": 32}
    mxla.Trainer(config_of("bert", own), batches=[], out=folder).save()
    return str(folder)
