"""The engine's branches and loops inside its CUDA graph, on a real GPU."""

import jax
import numpy as np
import pytest

from mxla import Config
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.formats.loading import scanned_model_for
from mxla.inference.building import build_decode_step, kernels_for, limits_for
from mxla.inference.engine import Engine
from mxla.inference.requests import Request
from mxla.models.model import Model

pytestmark = pytest.mark.gpu


def test_sampled_tokens_keep_to_their_cuts_and_have_the_whole_models_scores():
    config = Config.load("tiny", {"model": {"layers": 1, "vocab_size": 5001, "init_std": 0.1}})
    model = scanned_model_for(config, {}, trains=False, scan=False)
    kernels = kernels_for(config, model)
    weights = model.initialize(0)
    step = build_decode_step(model, kernels, limits_for(config, kernels.target, 64, slots=3), 1024)
    prompt = list(range(5, 15))
    cuts = {"top_k": 3}, {"top_p": 1e-6}, {"temperature": 0}
    requests = [Request(prompt, 12, **{"temperature": 1, "alternatives": 20} | cut) for cut in cuts]
    engine = Engine(step, dict(weights), Tokenizer(), ahead=True)
    by_rank, by_mass, greedy = engine.complete(requests)

    ids = [token.id for token in by_rank.tokens]
    wanted = np.asarray(jax.nn.log_softmax(Model(config, model, weights)([prompt + ids])[0, len(prompt) - 1 : -1]))
    ranks = set()
    for token, logprobs in zip(by_rank.tokens, wanted, strict=True):
        top_ids, top_logprobs = zip(*token.alternatives, strict=True)
        np.testing.assert_allclose(top_logprobs, np.sort(logprobs)[::-1][:20], atol=0.1)
        np.testing.assert_allclose(top_logprobs, logprobs[list(top_ids)], atol=0.1)
        ranks.add(top_ids.index(token.id))
    assert {0} < ranks <= {0, 1, 2}
    assert [token.id for token in by_mass.tokens] == [token.id for token in greedy.tokens]

    # Without a row that has cuts or alternatives, the step takes its shortcuts.
    for temperature in (0, 1):
        plain = Request(prompt, 12, temperature=temperature, seed=1)
        short, long = (engine.complete([plain, Request([3], 12, alternatives=n)])[0] for n in (0, 1))
        assert [token.id for token in short.tokens] == [token.id for token in long.tokens]
