"""The engine against the whole forward pass: ours, and transformers'."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mxla import Config
from mxla.formats.loading import scanned_model_for, settings_of
from mxla.formats.opening import open_model, start_from
from mxla.inference import sampling
from mxla.inference.requests import OutputDelta, Request
from mxla.models.model import Model
from tests.inference.engines import assert_all_free, assert_scored_as, engine_for, ids_of, random_weights
from tests.pretrained import TODAYS, logits, make
from tests.support import exhaustive, exhaustive_except, mesh, small

SIZES = (21, 9), (1, 30), (17, 12), (33, 7), (2, 25), (16, 1), (5, 0)  # Of prompts and answers.


def requests(vocabulary, sizes=SIZES, **options):
    generator = np.random.default_rng(0)
    return [Request(generator.integers(vocabulary, size=n).tolist(), count, **options) for n, count in sizes]


def padded(asked, answers):
    rows = [[*request.prompt, *ids_of(answer)] for request, answer in zip(asked, answers, strict=True)]
    return np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])


@pytest.mark.slow
@pytest.mark.parametrize("preset", [exhaustive("tiny"), exhaustive("tiny-moe"), "tiny-hybrid", "tiny-deepseek"])
def test_cached_decoding_gives_the_whole_passs_logits_whatever_the_batch_chunk_and_cache(preset, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_TOP_LOGPROBS", 257)
    config = Config.load(preset, {"model.vocab_size": 257, "model.init_std": 0.15})
    sharded_model = scanned_model_for(config, {}, trains=False)
    weights, asked = sharded_model.initialize(0), requests(257, alternatives=257, scores_prompt=True)
    engine = engine_for(config, lambda unrolled: sharded_model.restacked(weights, unrolled), pages=14)
    answers = engine.complete(asked)
    assert [len(answer.tokens) for answer in answers] == [count for _, count in SIZES]
    assert engine.scheduler.preemptions > 0 or preset == "tiny-hybrid"
    whole = np.asarray(Model(config, sharded_model, weights)(padded(asked, answers)))
    for request, answer, wanted in zip(asked, answers, whole, strict=True):
        assert_scored_as(answer, wanted)
        assert ids_of(answer) == wanted[len(request.prompt) - 1 :][: request.max_tokens].argmax(axis=1).tolist()

    greedy = list(map(ids_of, answers))
    assert [ids_of(engine.complete([request])[0]) for request in asked] == greedy
    for engine._ahead, chunk in ((True, 2), (False, 7), (True, 16)):
        engine.scheduler.limits = dataclasses.replace(engine.limits, chunk=chunk)
        assert list(map(ids_of, engine.complete(asked[::-1]))) == greedy[::-1]
    assert_all_free(engine)
    assert engine.num_compiled == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("gpt2", {}),
        exhaustive("nemotron", {}),
        exhaustive("qwen3", mesh(fsdp=2, tensor=2)),
        ("mistral", mesh(data=2)),
        ("mixtral", mesh(data=2, expert=2)),
        exhaustive("deepseek_v3", mesh(tensor=2)),
        exhaustive("nemotron_h-experts", mesh(tensor=2)),
        exhaustive("mamba2", {}),
    ],
)
def test_a_batch_gives_transformers_logits(case, layout, tmp_path):
    theirs, source = make(case, tmp_path), open_model(tmp_path)
    config, asked = settings_of(source, layout), requests(341, alternatives=20, scores_prompt=True)
    engine = engine_for(
        config, lambda sharded_model: start_from(source, config.model, sharded_model), chunk=5, ahead=True
    )
    answers = engine.complete(asked)
    for answer, wanted in zip(answers, logits(theirs, padded(asked, answers)), strict=True):
        assert_scored_as(answer, wanted)
    assert_all_free(engine)
    assert engine.limits.max_pages_per_sequence == {"qwen3": 3, "mistral": 4, "mixtral": 4, "mamba2": 0}.get(case, 12)


@pytest.mark.slow
@pytest.mark.parametrize("case", exhaustive_except(TODAYS, "qwen3_5_text", "gemma2", "phi3"))
def test_todays_models_generate_from_their_caches_what_transformers_does_without(case, tmp_path):
    theirs, source = make(case, tmp_path), open_model(tmp_path)
    config = settings_of(source, mesh(tensor=2) if case == "qwen3_5_text" else {})
    asked = requests(341, [(21, 5), (3, 16), (16, 3)], alternatives=5)
    engine = engine_for(config, lambda model: start_from(source, config.model, model), chunk=4, ahead=True)
    for request, answer in zip(asked, engine.complete(asked), strict=True):
        tokens = [*request.prompt, *ids_of(answer)]
        # One pass for each token, since LongRoPE's frequencies depend on the length so far.
        assert_scored_as(answer, [logits(theirs, [tokens[:n]])[0, -1] for n in range(len(request.prompt), len(tokens))])
    assert_all_free(engine)
    if case == "gemma2":  # Its first layer has a window of 5, and its second none.
        assert sorted({len(x) for x in jax.tree.leaves(engine.runner.state.caches)}) == [4 * 3, 4 * 12]


@pytest.mark.parametrize(
    "model", [{"window": 20}, exhaustive({"kv_heads": None, "latent": {"kv_rank": 10, "rotary_size": 4}})]
)
def test_the_pallas_kernel_gives_xlas_scores(model):
    asked = requests(257, [(66, 2)], alternatives=5, scores_prompt=True)
    configs = (
        small({"model.layers": 1, "model.kv_heads": 1, "kernels.attention": x}, {"model": model})
        for x in ("pallas", "xla")
    )
    found, wanted = (
        engine_for(config, random_weights, length=70, page=64, slots=1, chunk=80).complete(asked)[0]
        for config in configs
    )
    assert ids_of(found) == ids_of(wanted)
    np.testing.assert_allclose(*([x.logprob for x in y.prompt + y.tokens] for y in (found, wanted)), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("model", [{"window": 20}, {"qk_norm": True}, exhaustive({"positions": "learned"})], ids=str)
def test_the_fused_kernel_for_one_token_gives_the_whole_passs_scores(model):
    sizes = {"layers": 1, "width": 128, "heads": 2, "kv_heads": 1, "vocab_size": 257}
    config = Config.load("tiny", {"model": sizes | model, "train.seq_len": 80})
    engine = engine_for(config.override({"kernels.attention": "pallas"}), random_weights, length=70, page=64, chunk=64)
    asked = requests(257, [(62, 5), (3, 5)], alternatives=5, scores_prompt=True)
    answers = engine.complete(asked)
    assert "one_token_attention" in engine.runner.compiled[4, 1].program.as_text()
    sharded_model = engine.runner.decode_step.sharded_model
    whole = Model(config, sharded_model, random_weights(sharded_model))(padded(asked, answers))
    for answer, wanted in zip(answers, whole, strict=True):
        assert_scored_as(answer, wanted)


@pytest.fixture(scope="module")
def overflowing():
    """A hybrid in which the token 7 is infinite."""

    def weights(sharded_model):
        arrays = sharded_model.initialize(0)
        table = np.array(arrays["embedding.tokens.weight"])
        table[7] = np.inf
        return arrays | {
            "embedding.tokens.weight": jnp.asarray(table, device=arrays["embedding.tokens.weight"].sharding)
        }

    config = small({"model.pattern": "*M", "model.mamba": {"head_size": 6, "groups": 2, "state": 5, "chunk": 8}})
    return engine_for(config, weights, pages=14, ahead=True)


def test_an_overflow_ends_its_own_request_and_reaches_no_other(overflowing):
    good = [Request([1, 2, 3], 20), Request([9], 30)]
    wanted = list(map(ids_of, overflowing.complete(good)))
    bad = Request([8, 7, *[9] * 30], 5)
    *failed, first, second = overflowing.complete([bad, bad, *good])
    assert [answer.finish for answer in failed] == ["error"] * 2 and [ids_of(first), ids_of(second)] == wanted
    assert_all_free(overflowing)


def test_a_seed_gives_the_same_text_in_any_batch_and_jobs_join_and_leave_between_steps(overflowing):
    def drawn(seed, prompt=(1, 2, 3)):
        return Request(prompt, 12, temperature=0.9, top_k=40, top_p=0.9, seed=seed)

    alone = [ids_of(overflowing.complete([drawn(seed)])[0]) for seed in (1, 2)]
    assert alone[0] != alone[1]
    leaving, deltas = [overflowing.add(drawn(5, [4] * n)) for n in (30, 3, 20)], {}
    for number in range(100):
        if number in (2, 4):
            deltas[overflowing.add(drawn(number // 2))] = []
        if number in (1, 3, 6):
            overflowing.cancel(leaving.pop())
        for running, delta in overflowing.step():
            deltas.get(running, []).append(delta)
    assert [ids_of(OutputDelta.joined(found)) for found in deltas.values()] == alone
    assert_all_free(overflowing)


def test_an_end_token_ends_the_text_and_is_no_part_of_it(overflowing):
    (whole,) = overflowing.complete([Request([1, 2, 3], 12)])
    ids = ids_of(whole)
    (answer,) = overflowing.complete([Request([1, 2, 3], 12, end_tokens=[ids[5]])])
    before = ids[: ids.index(ids[5])]
    assert (whole.finish, answer.finish, ids_of(answer)) == ("length", "stop", [*before, ids[5]])
    assert answer.text == bytes(n for n in before if n < 256).decode(errors="replace")
    (bare,) = overflowing.complete([Request([1, 2, 3], 12, end_tokens=[ids[5]], detokenize=False)])
    assert (bare.text, bare.finish, ids_of(bare)) == ("", "stop", ids_of(answer))


def test_a_special_token_has_no_text_but_a_stop_string_sees_it(overflowing, monkeypatch):
    ids = ids_of(overflowing.complete([Request([1, 2, 3], 12)])[0])
    monkeypatch.setattr(overflowing._tokenizer, "_special_names", {ids[5]: "<turn>"})
    plain, stopped = overflowing.complete([Request([1, 2, 3], 12, stops=[stop]) for stop in ("<other>", "<turn>")])
    assert (ids_of(plain), ids_of(stopped)) == (ids, ids[: ids.index(ids[5]) + 1]) and stopped.finish == "stop"
    assert "<turn>" not in plain.text + stopped.text
