"""The prefix cache, shared prompts, speculation and new weights, each against an engine that computes everything."""

import collections
import dataclasses

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats

from mxla import Trainer
from mxla.formats.loading import scanned_model_for
from mxla.inference.requests import Request
from mxla.inference.speculation import Budget
from mxla.models.model import Model
from tests.inference.engines import assert_all_free, engine_for, ids_of, random_weights
from tests.support import exhaustive, mesh, small

SETTINGS = {"model.layers": 1, "model.init_std": 0.2, "model.vocab_size": 257}
MAMBA = {"model.layers": 2, "model.pattern": "*M", "model.mamba": {"head_size": 6, "groups": 2, "state": 5, "chunk": 8}}
PREFIX = list(range(30, 49))
PROMPTS = [PREFIX, PREFIX, [*PREFIX, 1, 2], PREFIX[:16], [*PREFIX[:9], 5], [7], [5, *PREFIX[1:]], PREFIX]
OPTIONS = [
    {},
    {"temperature": 0.8, "top_k": 20},
    {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "presence_penalty": -2},
]
ASKED = [Request(prompt, 20, seed=n, **OPTIONS[n % 3]) for n, prompt in enumerate(PROMPTS)]


def similar_weights(sharded_model):
    """A draft that is often right, and often wrong."""
    noise = sharded_model.initialize(1)
    return {name: x + 0.15 * noise[name] for name, x in sharded_model.initialize(0).items()}


def unshared(engine, requests):
    """Returns each request's tokens when it runs alone, with no cached page and no draft."""
    limits = engine.limits
    engine.limits = engine.scheduler.limits = dataclasses.replace(limits, prefix_cache=False, draft_tokens=0)
    try:
        return [ids_of(engine.complete([request])[0]) for request in requests]
    finally:
        engine.limits = engine.scheduler.limits = limits


@pytest.fixture(scope="module")
def config():
    return small(SETTINGS)


@pytest.fixture(scope="module")
def engine(config):
    return engine_for(config, random_weights, pages=17, draft=similar_weights)


def test_the_text_is_the_same_with_the_prefix_cache_and_a_draft_under_preemption(engine):
    wanted = unshared(engine, ASKED)
    before = dataclasses.replace(engine.speculation)
    for _ in range(2):
        assert list(map(ids_of, engine.complete(ASKED))) == wanted
    assert engine.scheduler.preemptions > 0
    assert 0.2 < (engine.speculation.accepted - before.accepted) / (engine.speculation.drafted - before.drafted) < 0.95
    assert_all_free(engine)


@pytest.mark.slow
def test_a_gpus_shortcuts_in_sampling_change_no_answer(config):
    options = [*OPTIONS, {"temperature": 0.8, "min_p": 0.1}, {"temperature": 1, "top_p": 0.5}, {"alternatives": 3}]
    options.append({"end_tokens": range(200), "min_tokens": 4})
    plain, short = (engine_for(config, random_weights, slots=1) for _ in range(2))
    short.runner.decode_step.has_shortcuts = True
    for own in options:
        (found,), (wanted,) = (engine.complete([Request([7], 8, **own)]) for engine in (short, plain))
        for token, other in zip(found.tokens, wanted.tokens, strict=True):
            assert (token.id, token.alternatives) == (other.id, other.alternatives)
            assert (token.logprob, token.sampled_logprob) == pytest.approx((other.logprob, other.sampled_logprob))


def test_whole_pages_are_cached_for_the_same_salt_but_never_the_last_token(engine):
    def num_cached(prompt, **options):
        return engine.complete([Request(prompt, 1, **options)])[0].num_cached

    prompt = list(range(100, 114))
    assert [num_cached(prompt[:n]) for n in (14, 14, 12, 4)] == [0, 12, 8, 0]
    assert num_cached([*prompt[:6], 0, *prompt[7:]]) == 4 and num_cached([0, *prompt[1:]]) == 0
    assert [num_cached(prompt, cache_salt="other") for _ in range(2)] == [0, 12]
    (scored,) = engine.complete([Request(prompt, 0, scores_prompt=True)])
    assert (scored.num_cached, len(scored.prompt)) == (0, 13)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [MAMBA, exhaustive({"model.window": 5})])
def test_choices_compute_their_prompt_once_also_without_a_prefix_cache(settings):
    engine = engine_for(small(SETTINGS | settings), random_weights, ahead=True)
    asked = [Request(PREFIX, 8, temperature=1, seed=n) for n in range(4)]
    answers = engine.complete(asked)
    assert not engine.limits.prefix_cache and [answer.num_cached for answer in answers] == [0, 18, 18, 18]
    assert list(map(ids_of, answers)) == unshared(engine, asked)


def test_sampled_speculation_has_the_models_distribution(config, engine):
    """Of the second and third new tokens together, which are the first that can be drafts."""
    options = {"temperature": 2, "top_k": 3}
    (first,) = unshared(engine, [Request([3, 4], 1, **options, logit_bias={9: 100})])[0]
    model = engine.runner.decode_step.sharded_model
    whole = Model(config, model, random_weights(model))

    def likeliest(tokens):
        logits = np.asarray(whole(np.array([tokens + [0] * (4 - len(tokens))])))[0, len(tokens) - 1].astype(np.float64)
        top = np.argsort(-logits)[:3]
        return zip(top.tolist(), scipy.special.softmax(logits[top] / 2), strict=True)

    wanted = {(a, b): p * q for a, p in likeliest([3, 4, first]) for b, q in likeliest([3, 4, first, a])}
    accepted = engine.speculation.accepted
    answers = engine.complete(Request([3, 4, first], 3, **options, seed=n) for n in range(600))
    counts = collections.Counter(tuple(ids_of(answer)[:2]) for answer in answers)
    assert counts.keys() <= wanted.keys() and engine.speculation.accepted > accepted + 100
    assert scipy.stats.chisquare([counts[x] for x in wanted], 600 * np.array([*wanted.values()])).pvalue > 0.001
    for answer in answers:
        reported = np.exp(sum(token.sampled_logprob for token in answer.tokens[:2]))
        assert reported == pytest.approx(wanted[tuple(ids_of(answer)[:2])], rel=1e-4)


@pytest.mark.slow
def test_a_trained_multi_token_layer_guesses_right_and_changes_no_text():
    text = np.random.default_rng(0).integers(4, size=25)  # So few tokens that a guess needs those before the last.
    settings = {"model.mtp_layers": 1, "model.mtp_loss": 1, "model.init_std": 0.02, "optimizer.lr": 0.01}
    config = small(SETTINGS | settings | {"train.steps": 200, "train.seq_len": 24, "train.batch_size": 1})
    trainer = Trainer(config, batches=[{"tokens": text[None]}] * 200)
    for _ in range(200):
        trainer.step()
    trained = trainer.train_step.sharded_model
    engine = engine_for(
        config, lambda model: trained.restacked(trainer.state.weights, model), pages=17, draft="mtp", slots=2
    )
    assert ids_of(engine.complete([Request(text[:5].tolist(), 19)])[0]) == text[5:24].tolist()
    assert engine.speculation.accepted == engine.speculation.drafted == 9
    assert list(map(ids_of, engine.complete(ASKED))) == unshared(engine, ASKED)


def test_speculation_pauses_while_it_loses_time_and_is_tried_again():
    def seconds_per_token(cost, tokens):
        budget, seconds, count = Budget(), 0, 0
        for _ in range(2000):
            if budget.allows(1):
                budget.record_speculation(1, cost, tokens)
                seconds, count = seconds + cost, count + tokens
            else:
                budget.record_plain(1, 1)
                seconds, count = seconds + 1, count + 1
        return seconds / count

    assert 1 < seconds_per_token(cost=3, tokens=1) < 1.03 and seconds_per_token(cost=1.5, tokens=3) < 0.52


@pytest.mark.parametrize("layout", [mesh(fsdp=2, tensor=2), exhaustive(mesh(pipeline=2, data=2))])
def test_new_weights_come_from_a_training_layout_without_compiling(layout, caplog):
    config = small(SETTINGS | {"model.layers": 2})
    engine = engine_for(config, random_weights, slots=1)
    trained = scanned_model_for(config.override(layout), {"parallel.": 1}, trains=True)
    first, second = trained.initialize(0), trained.initialize(1)
    asked = [Request(PREFIX, 8)]
    (before,) = engine.complete(asked)
    copy = trained.restacker(engine.runner.decode_step.sharded_model)
    engine.sleep()
    engine.wake(copy(first))
    assert engine.complete(asked) == [before]
    with jax.log_compiles():
        engine.sleep()
        engine.wake(copy(second))
        jax.tree.map(lambda x: x.delete(), second)  # As the next train step does.
        (after,) = engine.complete(asked)
    assert not caplog.text
    model = engine.runner.decode_step.sharded_model
    logits = Model(config, model, model.initialize(1))(np.array([PREFIX + ids_of(after)]))
    assert ids_of(after) == np.asarray(logits)[0, 18:-1].argmax(axis=1).tolist() != ids_of(before)
    engine.add(asked[0])
    with pytest.raises(RuntimeError, match="present weights"):
        engine.sleep()


@pytest.mark.exhaustive
def test_the_pallas_kernel_verifies_drafts_of_several_rows():
    config = small(SETTINGS | {"model.kv_heads": 1, "kernels.attention": "pallas"})
    engine = engine_for(config, random_weights, length=70, page=64, slots=2, chunk=64, draft=similar_weights)
    asked = [Request((PREFIX * 4)[:61], 6), Request([7], 6)]
    assert list(map(ids_of, engine.complete(asked))) == unshared(engine, asked) and engine.speculation.accepted
