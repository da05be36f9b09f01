"""Penalties, masks, forks, cached prefixes and drafts in the engine's CUDA graph, against the whole forward pass."""

import jax
import numpy as np
import pytest

from mxla import Config
from mxla.inference.requests import Request
from mxla.models.model import Model
from tests.inference.engines import assert_all_free, engine_for, ids_of, random_weights

pytestmark = pytest.mark.gpu
PROMPT = list(range(30, 100))  # A whole page, which is cached, and a part of one, which a fork copies.
NEW_TOKENS = 24
BANNED = range(0, 1001, 2)
ASKED = [
    Request(PROMPT, NEW_TOKENS),
    Request(PROMPT, NEW_TOKENS, repetition_penalty=1.5, frequency_penalty=0.7, presence_penalty=-2, logit_bias={7: 4}),
    Request(PROMPT, NEW_TOKENS, end_tokens=BANNED, min_tokens=NEW_TOKENS),
    Request([*PROMPT[:66], 5, 6, 7, 8], NEW_TOKENS, frequency_penalty=2),
]


def similar_weights(model):
    noise = model.initialize(1)
    return {name: x + 0.1 * noise[name] for name, x in model.initialize(0).items()}


def adjusted(logits, request, generated):
    logits = logits.copy()
    logits[list(request.logit_bias)] += list(request.logit_bias.values())
    seen = list({*request.prompt, *generated})
    logits[seen] *= request.repetition_penalty ** -np.sign(logits[seen])
    counts = np.bincount(np.array(generated, int), minlength=len(logits))
    logits -= request.frequency_penalty * counts + request.presence_penalty * (counts > 0)
    logits[list(request.end_tokens)] = -np.inf
    return logits


@pytest.mark.parametrize("draft", [None, similar_weights], ids=["plain", "draft"])
def test_each_greedy_token_is_the_best_under_its_adjustments(draft):
    sizes = {"layers": 1, "heads": 1, "vocab_size": 1001}  # A head of 64 takes the fused kernel for one token.
    config = Config.load("tiny", {"model": sizes | {"init_std": 0.1}, "kernels.attention": "pallas"})
    engine = engine_for(config, random_weights, length=128, page=64, chunk=128, ahead=True, draft=draft)
    model = engine.runner.decode_step.sharded_model
    whole = Model(config, model, random_weights(model))
    answers = engine.complete(ASKED)
    for request, answer in zip(ASKED, answers, strict=True):
        ids = ids_of(answer)
        logits = np.asarray(whole([[*request.prompt, *ids]]))[0, len(request.prompt) - 1 : -1]
        wanted = np.asarray(jax.nn.log_softmax(logits))[range(NEW_TOKENS), ids]
        np.testing.assert_allclose([token.logprob for token in answer.tokens], wanted, atol=0.1)
        for count, token in enumerate(ids):
            scores = adjusted(logits[count], request, ids[:count])
            assert scores[token] > scores.max() - 0.1  # In bfloat16, a near tie may go either way.
    assert len({tuple(ids_of(answer)) for answer in answers}) == len(ASKED)
    assert [answer.num_cached for answer in answers] == [0, 69, 69, 64]
    assert bool(engine.speculation.accepted) == bool(draft)
    assert_all_free(engine)
