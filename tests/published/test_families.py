"""Real BERT and T5 weights give transformers' logits, vectors and translations."""

import numpy as np
import pytest
import torch
import transformers

import mxla
from mxla.api.exporting import export_model
from mxla.inference.generation import generate
from mxla.retrieval.embedding import Embedder
from tests.published.fetch import BERT, EMBEDDER, T5

pytestmark = pytest.mark.published
TEXTS = [
    "The lighthouse keeper climbed 112 steps every evening, and wrote the weather into a green book.",
    "He was tired.",
]


def assert_near(found, model, real, **inputs):
    """The judge computes in float64. Float32 rounds in proportion to the logits, which pass 30."""
    with torch.no_grad():
        exact = model.double()(**inputs).logits.numpy()[real]
    ours = np.abs(np.asarray(found)[real] - exact).max()
    assert ours < 1e-5 * np.abs(exact).max()


def test_bert(tmp_path):
    given = transformers.AutoTokenizer.from_pretrained(BERT)(
        TEXTS, ["It was [MASK]."] * 2, padding=True, return_tensors="pt"
    )
    real = given.attention_mask.numpy() == 1
    found = mxla.load_model(BERT)(given.input_ids, token_types=given.token_type_ids, padding=~real)
    assert_near(found, transformers.AutoModelForMaskedLM.from_pretrained(BERT), real, **given)
    export_model(BERT, tmp_path / "out")
    filled = transformers.pipeline("fill-mask", str(tmp_path / "out"))("The capital of France is [MASK].")
    assert filled[0]["token_str"] == "paris"


def test_t5():
    tokenizer, theirs = (
        transformers.AutoTokenizer.from_pretrained(T5),
        transformers.AutoModelForSeq2SeqLM.from_pretrained(T5),
    )
    prompts = [f"translate English to German: {text}" for text in TEXTS]
    given = tokenizer(prompts, padding=True, return_tensors="pt")
    wanted = theirs.generate(**given, max_new_tokens=40, do_sample=False)
    found = generate(T5, prompts[0], max_new_tokens=40, temperature=0, seed=0)
    print(found.text)
    assert found[:2] == (tokenizer.decode(wanted[0], skip_special_tokens=True), wanted[0, 1:].tolist())
    gaps = generate(T5, "The <extra_id_0> walks in <extra_id_1> park", max_new_tokens=9, temperature=0, seed=0)
    assert gaps.text.replace(" ", "").startswith("<extra_id_0>parkoffers<extra_id_1>the")
    logits = mxla.load_model(T5)(wanted, encoder_tokens=given.input_ids, encoder_padding=given.attention_mask == 0)
    assert_near(logits, theirs, ..., **given, decoder_input_ids=wanted)


def test_an_embedder_without_a_head():
    given = transformers.AutoTokenizer.from_pretrained(EMBEDDER)(TEXTS, padding=True, return_tensors="pt")
    states = (
        transformers.AutoModel.from_pretrained(EMBEDDER)(**given).last_hidden_state * given.attention_mask[..., None]
    )
    np.testing.assert_allclose(
        Embedder(EMBEDDER)(TEXTS), torch.nn.functional.normalize(states.sum(1)).detach(), atol=1e-5
    )
    with pytest.raises(mxla.InputError, match=r"has no head\.bias, head\.dense, .*`mxla train --from` can start those"):
        mxla.load_model(EMBEDDER)
