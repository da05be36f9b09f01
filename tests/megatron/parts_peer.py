"""Records small parts of Megatron Core 0.21 for record.py: batch schedules, Muon, QK-clip, TikTokenizer and FIM.

python -m tests.megatron.parts_peer FILE
"""

import base64
import itertools
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from tests.megatron import peer

SCHEDULES = [
    {"train_iters": 30, "lr_warmup_iters": 7, "lr_decay_iters": 25, "lr_decay_style": "cosine"},
    {"train_iters": 30, "lr_warmup_fraction": 0.25, "lr_decay_style": "WSD", "lr_wsd_decay_iters": 22},
    {"train_samples": 202, "lr_warmup_samples": 15, "lr_decay_style": "linear"},
]
BATCHES = "0:2 0.1K:4, 321:8"  # In tokens, with sequences of 8.
TEXTS = ["the theme isn't THE Theme", "12345 then\r\n\n  there/\n the</s><s>é<SPECIAL_9>", "<extra>the"]
MERGED = ["th", "he", "the", " t", " the", "em", "12", "\n\n", "  ", "Th", "TH", "'t", "/\n", "er", "en"]
CODE = "def f(x):$  return x + 1@#skip me@a longer file of text$and another one$a third@the end of it"


def schedule(options):
    from megatron.core import num_microbatches_calculator as batches
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
    from megatron.training.config import SchedulerConfig, TrainingConfig, container

    lengths = {name: value for name, value in options.items() if name.startswith("train_")}
    rates = SchedulerConfig(**{name: value for name, value in options.items() if name not in lengths})
    train = TrainingConfig(micro_batch_size=2, step_batch_size_schedule=BATCHES, **lengths)
    batches.destroy_num_microbatches_calculator()
    batches.init_num_microbatches_calculator(
        rank=0,
        global_batch_size=2,
        micro_batch_size=2,
        data_parallel_size=1,
        step_batch_size_schedule=BATCHES,
        seq_length=8,
    )
    run = SimpleNamespace(train=train, scheduler=rates, get_batch_parallel_size=lambda: 1)
    with mock.patch.object(container, "get_training_data_sequence_length", return_value=8):
        container.PretrainConfigContainer._resolve_scheduler_step_fields(run)
    group = {}
    scheduler = OptimizerParamScheduler(
        *(SimpleNamespace(param_groups=[group]), 0.0, 1e-3, 0.0),
        *(
            rates.lr_warmup_steps,
            rates.lr_decay_steps,
            rates.lr_decay_style,
            0.01,
            0.01,
            rates.wd_incr_steps,
            "constant",
        ),
        wsd_decay_steps=rates.wsd_decay_steps,
        lr_wsd_decay_style="exponential",
    )
    steps = []
    for _ in range(train.train_iters):
        batches.update_num_microbatches(scheduler.num_steps)
        steps.append([batches.get_current_global_batch_size(), group["lr"]])
        scheduler.step(steps[-1][0])
    return {"options": options | {"step_batch_size_schedule": BATCHES}, "steps": steps}


def muon():
    """Each case is the first row of the update of a gradient, which is [outputs, inputs]."""
    from emerging_optimizers.orthogonalized_optimizers import get_muon_scale_factor
    from emerging_optimizers.orthogonalized_optimizers.muon_utils import newton_schulz

    gradient = np.random.default_rng(0).normal(size=(4, 7)).round(2)
    kinds = "simple", "quintic", "polar_express", "cans", "aol", "deepseekv4"
    scales = itertools.cycle(["spectral", "unit_rms_norm", "shape_scaling"])
    cases = []
    for (kind, steps), scale in zip(itertools.product(kinds, (3, 11)), scales, strict=False):
        update = newton_schulz(torch.tensor(gradient).float(), steps, kind) * get_muon_scale_factor(4, 7, scale)
        cases.append({"coefficients": kind, "iterations": steps, "scale": scale, "row": update[0].tolist()})
    return {"gradient": gradient.tolist(), "cases": cases}


def qk_clip():
    """The factors on the rows of a QKV weight with four heads of one channel, in two groups."""
    from megatron.core.transformer.attention import SelfAttention

    logits = [50.0, 400.0, 80.0, 20.0]
    block = SimpleNamespace(
        config=SimpleNamespace(qk_clip=True, qk_clip_threshold=100, qk_clip_alpha=0.25),
        core_attention=SimpleNamespace(current_max_attn_logits=torch.tensor(logits)),
        linear_qkv=SimpleNamespace(weight=torch.ones(8, 1)),
        num_attention_heads_per_partition=4,
        num_query_groups_per_partition=2,
        query_projection_size=4,
        kv_projection_size=2,
    )
    block._clip_linear_qkv = lambda weight: SelfAttention._clip_linear_qkv(block, weight)
    SelfAttention.clip_qk(block)
    return {"logits": logits, "threshold": 100, "alpha": 0.25, "factors": block.linear_qkv.weight[:, 0].tolist()}


def tiktoken():
    from megatron.core.tokenizers.text.libraries.tiktoken_tokenizer import SPECIAL_TOKENS, TikTokenTokenizer

    tokens = [bytes([byte]) for byte in range(256)] + [token.encode() for token in MERGED]
    entries = [
        {"rank": n, "token_bytes": base64.b64encode(x).decode(), "token_str": None} for n, x in enumerate(tokens)
    ]
    Path("vocab.json").write_text(json.dumps(entries))
    cases = []
    for pattern, reserved, size, special in (("v2", 1000, 1271, None), ("v1", 12, 275, [*SPECIAL_TOKENS, "<extra>"])):
        tokenizer = TikTokenTokenizer("vocab.json", special, reserved, pattern=pattern, vocab_size=size)
        flags = f"--tiktoken-pattern {pattern} --tiktoken-num-special-tokens {reserved} --vocab-size {size}"
        flags += f" --tokenizer-special-tokens {' '.join(special)}" if special else ""
        ids = list(map(tokenizer.text_to_ids, TEXTS))
        cases.append({"flags": flags, "size": tokenizer.vocab_size, "end": tokenizer.eod, "ids": ids})
    return {"merged": MERGED, "texts": TEXTS, "cases": cases}


def fill_in_the_middle():
    """Tokens are bytes. `@` ends a document, `$` parts its files, and `<`, `^` and `>` are FIM's tokens."""
    from megatron.core.datasets.gpt_fim_dataset import GPTFIMDataset

    tokens = np.array([256 if letter == "@" else ord(letter) for letter in CODE])
    text = SimpleNamespace(ids_to_text=lambda ids, **_: bytes(map(int, ids)).decode(), text_to_ids=str.encode)
    cases = []
    for seed, split in enumerate([None, None, "$", "$"]):
        data = object.__new__(GPTFIMDataset)
        vars(data).update(shuffle_index=[0], sample_index=[(0, 0), (0, len(tokens) - 1)], document_index=[0])
        vars(data).update(dataset=mock.MagicMock(get=lambda *_, **__: tokens), np_rng=np.random.RandomState(seed))
        vars(data).update(config=SimpleNamespace(tokenizer=SimpleNamespace(_tokenizer=text)), no_fim_prefix="#skip")
        vars(data).update(fim_rate=0.9, fim_spm_rate=0.4, fragment_fim_rate=0.7, fim_split_sample=split and ord(split))
        vars(data).update(prefix_tok_id=60, middle_tok_id=94, suffix_tok_id=62, pad_tok_id=0, eod_tok_id=256)
        ids = data._query_document_sample_shuffle_indices(0)[0]
        cases.append({"seed": seed, "split": split, "row": "".join("@" if n == 256 else chr(n) for n in ids)})
    return {"row": CODE, "cases": cases}


if __name__ == "__main__":
    peer.without_cuda()
    parts = {"schedules": list(map(schedule, SCHEDULES)), "muon": muon(), "qk_clip": qk_clip()}
    parts |= {"tiktoken": tiktoken(), "fim": fill_in_the_middle()}
    Path(sys.argv[1]).write_text(json.dumps(parts) + "\n")
