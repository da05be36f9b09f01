"""The draws against transformers' filters and the softmax."""

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
import transformers

from mxla.inference.sampling import SamplingParams, sample_tokens, score

ROWS = 4000
LOGITS = np.random.default_rng(0).normal(size=11).astype(np.float32) * 1.5 - 100


def drawn(temperature, top_k=0, top_p=1.0, logits=LOGITS, by_position=False):
    """Beside a greedy row, and one with other cuts."""
    numbers = np.arange(ROWS + 2)
    keys = np.stack([numbers * 0, numbers * (not by_position)], axis=1).astype(np.uint32)
    settings = ([x] * ROWS + others for x, others in ((temperature, [0, 5]), (top_k, [3, 1]), (top_p, [0.5, 1])))
    min_p = np.zeros(ROWS + 2, "f")
    draws = SamplingParams(*(np.array(x, dtype) for x, dtype in zip(settings, "fif", strict=True)), keys, min_p)
    *tokens, greedy, single = jax.jit(sample_tokens)(np.tile(logits, (ROWS + 2, 1)), draws, numbers * by_position)[
        0
    ].tolist()
    assert logits[greedy] == logits[single] == logits.max()
    return np.bincount(tokens, minlength=len(logits))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(2, 0, 1), (1, 4, 1), (1.5, 0, 0.8), (3, 6, 0.7), (0.5, 500, 0.99), (1e38, 3, 1)],
)
@pytest.mark.parametrize("by_position", [False, True])
def test_tokens_follow_the_softmax_of_what_transformers_keeps(temperature, top_k, top_p, by_position):
    scores = torch.tensor(LOGITS[None], dtype=torch.float64) / temperature
    scores = transformers.TopPLogitsWarper(top_p)(None, transformers.TopKLogitsWarper(top_k or 11)(None, scores))
    wanted, counts = scipy.special.softmax(scores[0].numpy()), drawn(temperature, top_k, top_p, by_position=by_position)
    assert not counts[wanted == 0].any()
    assert scipy.stats.chisquare(counts[wanted > 0], ROWS * wanted[wanted > 0]).pvalue > 0.001


@pytest.mark.parametrize("settings", [(0,), (1e-37,), (1e-44,), (9, 1), (9, 0, 0), (9, 0, 1e-9)])
def test_the_limits_are_greedy(settings):
    assert drawn(*settings)[LOGITS.argmax()] == ROWS


def test_ties_survive_a_cut():
    assert (drawn(1, 2, logits=np.float32([3, 2, 2, 1.9999999, 0])) > 0).tolist() == [True] * 3 + [False] * 2


@pytest.mark.parametrize("width", [7, 64, 257, 5001])
def test_the_likeliest_tokens_are_those_of_a_stable_sort(width):
    generator = np.random.default_rng(width)
    distinct = generator.normal(size=width).astype(np.float32)
    tied = generator.integers(-2, 3, width).astype(np.float32)
    mostly_forbidden = np.where(np.arange(width) == width - 1, 0, -np.inf).astype(np.float32)
    logits = np.stack([distinct, tied, np.sort(distinct), mostly_forbidden])
    scores = jax.jit(score)(logits, np.zeros(4, int), True)
    wanted = np.argsort(-logits, axis=1, kind="stable")[:, :20]
    np.testing.assert_array_equal(scores.top_tokens_BN, wanted)
    logprobs = np.take_along_axis(scipy.special.log_softmax(logits, axis=1), wanted, axis=1)
    np.testing.assert_allclose(scores.top_logprobs_BN, logprobs, atol=1e-5)
