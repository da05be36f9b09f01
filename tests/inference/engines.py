"""Engines of a few small shapes, with pages of 4 tokens."""

import dataclasses

import numpy as np
import scipy.special

from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.formats.loading import scanned_model_for
from mxla.inference.building import kernels_for, limits_for
from mxla.inference.engine import Engine
from mxla.inference.runner import Runner
from mxla.inference.speculation import draft_shapes
from mxla.inference.step import DecodeStep


def engine_for(config, weights_of, *, length=48, page=4, pages=None, slots=4, chunk=16, ahead=False, **options):
    """`weights_of` takes the network. `draft` is "mtp", or the `weights_of` of a draft model of the same shape."""
    sharded_model = scanned_model_for(
        config, {"parallel.": 1} if config.parallel.data else {}, trains=False, scan=False
    )
    kernels = kernels_for(config, sharded_model)
    limits = dataclasses.replace(limits_for(config, kernels.target, length, slots, chunk), page=page, growth=4)
    pages = min(pages or 10**6, slots * limits.max_pages_per_sequence)
    limits = dataclasses.replace(limits, pages=pages, window_pages=slots * limits.window_pages_per_sequence)
    draft, runner = options.get("draft"), None
    limits = dataclasses.replace(limits, draft_tokens={None: 0, "mtp": 1}.get(draft, 3))
    step = DecodeStep(sharded_model, kernels, limits, mtp=draft == "mtp")
    if callable(draft):
        runner = Runner(step, dict(draft(sharded_model)), draft_shapes(limits))
    weights = dict(weights_of(sharded_model))
    engine = Engine(step, weights, options.get("tokenizer") or Tokenizer(), ahead=ahead, draft=runner)
    engine.budget = None  # Which rounds speculate must not depend on the clock.
    return engine


def random_weights(sharded_model):
    return sharded_model.initialize(0)


def ids_of(answer):
    return [token.id for token in answer.tokens]


def assert_all_free(engine):
    scheduler = engine.scheduler
    assert not engine.busy and sorted(scheduler.free_slots) == list(range(engine.limits.slots))
    assert len(scheduler.free_window_pages) + len(scheduler.free_pages) == engine.limits.pages


def assert_scored_as(answer, logits):
    """`logits` are the whole forward pass's, for the prompt and the new tokens."""
    tokens, wanted = answer.prompt + answer.tokens, scipy.special.log_softmax(np.asarray(logits, np.float64), axis=-1)
    assert wanted.std() > 0.1
    for token, row in zip(tokens, wanted[: len(tokens)], strict=True):
        ids, logprobs = map(list, zip((token.id, token.logprob), *token.alternatives, strict=True))
        np.testing.assert_allclose(logprobs, row[ids], rtol=0, atol=1e-4)
        np.testing.assert_allclose(logprobs[1:], -np.sort(-row)[: len(ids) - 1], rtol=0, atol=1e-4)
