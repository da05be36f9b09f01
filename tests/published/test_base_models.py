"""Real weights give transformers' logits, perplexity and greedy text."""

import numpy as np
import pytest
import torch
import transformers

import mxla
from mxla.api.evaluation import evaluate
from mxla.inference.generation import generate
from tests.data.files import write
from tests.pretrained import greedy, logits, opened
from tests.published.fetch import GPT2, SMOLLM2

pytestmark = pytest.mark.published
TEXT = (
    "The lighthouse keeper climbed 112 steps every evening, trimmed the wick and wrote the weather into a green book. "
    "In winter the supply boat came only once a month, so he baked his own bread and mended his nets by the stove.\n\n"
    "When the light was automated, he moved to the mainland and opened a café beside the harbour."
)


@pytest.fixture(scope="module", params=[GPT2, SMOLLM2])
def published(request):
    return request.param, opened(request.param), transformers.AutoTokenizer.from_pretrained(request.param)


def test_logits(published):
    name, theirs, tokenizer = published
    ids = [tokenizer(TEXT).input_ids]
    # GPT-2's logits pass 200, where float32 rounding in either library exceeds 1e-4. The judge computes in float64.
    exact = logits(opened(name).double(), ids)
    ours, rounding = (np.abs(x - exact).max() for x in (np.asarray(mxla.load_model(name)(ids)), logits(theirs, ids)))
    print(name, ours, rounding)
    assert ours < max(1e-4, 3 * rounding)


def test_perplexity(published, tmp_path):
    name, theirs, tokenizer = published
    ids = torch.tensor([tokenizer(TEXT).input_ids])
    settings = {"data.add_end": False, "train.seq_len": 128, "parallel.data": 1}
    found = evaluate(name, write(tmp_path, {"a.txt": TEXT}), settings)
    assert found["perplexity"] == pytest.approx(theirs(ids, labels=ids).loss.exp().item(), rel=1e-4)


def test_greedy_text(published):
    name, theirs, tokenizer = published
    wanted = greedy(theirs, tokenizer(TEXT[:44]).input_ids, 24)
    assert generate(name, TEXT[:44], max_new_tokens=24, temperature=0, seed=0)[:2] == (tokenizer.decode(wanted), wanted)
