"""`mxla eval` against transformers' losses."""

import json
import math

import numpy as np
import pytest
import torch

import mxla
from mxla import InputError
from mxla.api.evaluation import evaluate
from tests.commands import mxla_command
from tests.data.files import as_lines, byte_pairs, write
from tests.pretrained import logits, make
from tests.support import mesh, small

TEXT = "one café ✓, two \U0001f642 thanks\n" * 9 + "Fine"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, make("llama", folder)


def losses(model, ids):
    found = torch.tensor(logits(model, [ids[:-1]])[0]).double()
    return torch.nn.functional.cross_entropy(found, torch.tensor(ids[1:]), reduction="none").numpy()


@pytest.mark.parametrize("layout", [mesh(), mesh(data=2, fsdp=2, tensor=2) | {"train.micro_batch_size": 1}])
def test_every_token_of_each_source_is_scored(layout, saved, tmp_path):
    texts = {"long.txt": TEXT, "short.txt": "one two"}
    result = evaluate(saved[0], write(tmp_path, texts), layout | {"train.seq_len": 14})
    totals = np.zeros(3)
    for found, (name, text) in zip(result["sources"], texts.items(), strict=True):
        ids = [*byte_pairs().encode(text).ids, 0]
        nats = sum(losses(saved[1], ids[start : start + 15]).sum() for start in range(0, len(ids) - 1, 14))
        tokens, size = len(ids) - 1, len(text.encode()) - len("one")
        assert (found["source"], found["tokens"], found["bytes"]) == (str(tmp_path / name), tokens, size)
        wanted = nats / tokens, math.exp(nats / tokens), nats / size / math.log(2)
        assert (found["loss"], found["perplexity"], found["bits_per_byte"]) == pytest.approx(wanted, rel=1e-5)
        totals += nats, tokens, size
    assert (result["loss"] * result["tokens"], result["tokens"], result["bytes"]) == pytest.approx(totals, rel=1e-5)


def test_of_a_conversation_the_replies_are_scored(saved, tmp_path):
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Fine thanks"}]
    paths = write(tmp_path, {"a.jsonl": as_lines([{"messages": turns}] * 3)})
    result = mxla_command("eval", saved[0], "--data", *paths, "--json", "train.seq_len=32", JAX_NUM_CPU_DEVICES="1")
    prompt, reply = (
        byte_pairs().encode(text).ids
        for text in ("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n", "Fine thanks<|im_end|>")
    )
    found = json.loads(result.stdout)
    assert found["loss"] == pytest.approx(losses(saved[1], prompt + reply)[-len(reply) :].mean(), rel=1e-5)
    assert (found["tokens"], found["bytes"]) == (3 * len(reply), 3 * len("Fine thanks"))


def test_a_run_is_scored_on_its_validation_split_unless_that_is_lost(corpus, tmp_path):
    paths = [corpus, *write(tmp_path, {"a.txt": TEXT})]
    config = small({"train.steps": 2, "data": {"paths": paths, "validation_fraction": 0.2}}, mesh(tensor=2))
    run = mxla.train(config, out=tmp_path / "run")
    result = evaluate(run.path, [], mesh(fsdp=2))
    assert result["loss"] == pytest.approx(run.metrics[-1]["eval_loss"], rel=1e-5)
    assert [row["source"] for row in result["sources"]] == paths
    write(tmp_path, {"a.txt": TEXT * 2})
    with pytest.raises(InputError, match="has changed"):
        evaluate(run.path, [])


@pytest.mark.parametrize(
    ("files", "overrides", "message"),
    [
        ({}, {}, "give --data"),
        ({"a.txt": "one"}, {"data.add_end": False}, "no token to score"),
        ({"a.txt": TEXT}, {"optimizer.lr": 1}, "optimizer.lr has no effect"),
        ({"a.txt": TEXT}, {"data.tokenizer": "bytes"}, "another tokenizer"),
    ],
)
def test_what_cannot_be_scored_is_refused(files, overrides, message, saved, tmp_path):
    with pytest.raises(InputError, match=message):
        evaluate(saved[0], write(tmp_path, files), overrides)
