"""Whole runs of each objective: rollouts, rewards that fail, resumes and the report."""

import json
import textwrap

import jax
import numpy as np
import pytest

import mxla
from mxla.api.evaluation import evaluate
from mxla.api.report import report_of
from mxla.api.show import batch_as_text
from mxla.errors import InputError
from mxla.layers.moe import ROUTES
from mxla.training.rollouts.rewards import advantages
from tests.post_training import support
from tests.post_training.support import LENGTH, batch_for, pairs, prompts, saved_rows
from tests.support import assert_identical, exhaustive, mesh, small, trainer_on, weights, whole_state

ONE_LAYER = {"model.layers": 1}
GRPO = {
    "train": {"objective": "grpo", "batch_size": 4, "seq_len": 40, "micro_batch_size": 1, "steps": 3},
    "grpo": {"reward": LENGTH, "group_size": 2, "max_new_tokens": 5},
    "data.validation_fraction": 0.25,
}
MOE = {"model": {"layers": 2, "moe": {"experts": 4, "top_k": 2, "width": 8, "balance_loss": 0.1}}}


def grpo(folder, *layers):
    return small(ONE_LAYER, GRPO, {"data.paths": saved_rows(folder, prompts(12))}, *layers)


def reward_file(folder, body):
    (folder / "my_reward.py").write_text(textwrap.dedent(body))
    return {"grpo.reward": f"{folder / 'my_reward.py'}:reward"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return mxla.Trainer(small(ONE_LAYER, {"model.vocab_size": None, "train.seq_len": 64}), batches=[]).model.save(
        tmp_path_factory.mktemp("base") / "model"
    )


def rollouts_of(trainer, steps):
    support.SEEN.clear()
    for _ in range(steps):
        trainer.step()
    return [call["completion_ids"] for call in support.SEEN]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"grpo": {"beta": 0.1, "iterations": 2}}, exhaustive(MOE)], ids=["kl", "moe"])
def test_a_resumed_run_has_the_same_rollouts_and_weights(settings, tmp_path, caplog):
    config = grpo(tmp_path, settings)
    whole = mxla.Trainer(config, out=tmp_path / "run")
    first = rollouts_of(whole, 1)
    whole.save()
    with jax.log_compiles():
        sampler = whole.source.sampler
        sampler.hand_over(whole.state.weights)
        assert not caplog.text
    sampler.engines[0].sleep()
    wanted = rollouts_of(whole, 2)
    whole.wait_for_save()
    resumed = mxla.Trainer(config, out=tmp_path / "run")
    assert rollouts_of(resumed, 2) == wanted != first * 2
    assert_identical(whole_state(resumed), whole_state(whole))
    assert len({tuple(ids) for ids in wanted[0]}) == 4
    assert set(support.SEEN[0]) == {
        "prompts",
        "completions",
        "completion_ids",
        "number",
        "trainer_state",
        "log_metric",
        "log_extra",
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        exhaustive(mesh(fsdp=2)),
        exhaustive(mesh(fsdp=2, tensor=2) | {"grpo": {"tensor": 2}}),
        exhaustive(mesh(pipeline=2, data=2)),
        exhaustive(mesh(context=2, data=2, expert=2) | {"grpo": {"tensor": 4}}),
    ],
    ids=str,
)
def test_rollouts_of_a_mixture_do_not_depend_on_the_layout(layout, tmp_path):
    def first_step(*layers):
        trainer = mxla.Trainer(grpo(tmp_path, MOE, *layers))
        return trainer.step(), support.SEEN[-1]["completion_ids"], trainer

    found, ids, trainer = first_step(layout)
    wanted, wanted_ids, _ = first_step()
    assert ids == wanted_ids and found["sampler_gap"] < 1.001
    assert float(found["grad_norm"]) == pytest.approx(float(wanted["grad_norm"]), rel=1e-4)
    inputs = trainer.source.next_inputs(trainer.counters, trainer.state.weights).inputs
    routes, is_real = np.asarray(inputs[ROUTES]), np.asarray(inputs["padding"]) == 0
    assert (routes[is_real] >= 0).all() and len(np.unique(routes[is_real])) == 4


@pytest.mark.slow
def test_a_mixture_trains_with_the_experts_of_every_sampled_token(tmp_path):
    trainer = mxla.Trainer(grpo(tmp_path, MOE, {"model.layers": 1, "train.batch_size": 2}))
    inputs = trainer.source.next_inputs(trainer.counters, trainer.state.weights).inputs
    routes = np.asarray(inputs[ROUTES])[np.asarray(inputs["padding"]) == 0]
    metrics = trainer.step()
    assert np.bincount(routes.ravel()).tolist() == metrics["expert_tokens"][0].tolist()
    assert metrics["sampler_gap"] < 1.001


@pytest.mark.exhaustive
def test_a_mixture_uses_the_routes_that_it_is_given():
    config = small(MOE, {"train": {"objective": "grpo", "batch_size": 8}})
    batch = batch_for(config)
    routes = np.broadcast_to([[0, 1], [3, 1]], (8, 20, 2, 2))
    counts = np.asarray(trainer_on(config, batch | {"routes": routes}).step()["expert_tokens"])
    assert ((counts > 0) == [[1, 1, 0, 0], [0, 1, 0, 1]]).all()


@pytest.mark.slow
def test_equal_rewards_change_nothing_even_with_momentum(tmp_path):
    body = """
        def reward(completions, trainer_state):
            return [0.1 if trainer_state.global_step else float(n) for n in range(len(completions))]
    """
    trainer = mxla.Trainer(grpo(tmp_path, reward_file(tmp_path, body)))
    start = weights(trainer)
    assert trainer.step()["flat_fraction"] == 0
    before = whole_state(trainer)
    metrics = trainer.step()
    assert (metrics["loss"], metrics["skipped"], metrics["flat_fraction"]) == (0, False, 1)
    assert_identical(whole_state(trainer), before)
    assert any((weights(trainer)[name] != array).any() for name, array in start.items())


def test_advantages_leave_out_completions_without_a_reward():
    settings = small({"train.objective": "grpo", "grpo.group_size": 3}).grpo
    found = advantages(np.array([1, np.nan, 3, 0.1, 0.1, 0.1, np.nan, np.nan, 5, *[np.nan] * 3]), settings)
    np.testing.assert_allclose(found, np.array([-1, 0, 1, *[0] * 9]) / (2**0.5 + 1e-4), rtol=1e-12, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("[1 / (n - bad) for n in number]", r"raised ZeroDivisionError in .*my_reward.py, line 7"),
        exhaustive("[float('nan') if n == bad else 1 for n in number]", "returned nan"),
        exhaustive("[exit() if n == bad else 1 for n in number]", "raised SystemExit"),
        exhaustive("[1]", "returned 1 values, and not one for each of the 4"),
    ],
)
def test_a_failing_reward_stops_the_run_with_the_prompt_after_a_save(result, message, tmp_path):
    body = f"""
        BAD = []
        async def reward(number, trainer_state, **others):
            if trainer_state.global_step < 2:
                return number
            BAD.append(number[-1]); bad = BAD[0]
            return {result}
    """
    config = grpo(tmp_path, reward_file(tmp_path, body), {"eval.every": 0})
    with pytest.raises(InputError, match=message) as caught:
        mxla.train(config, out=tmp_path / "run")
    line = int(str(caught.value).partition("rows.jsonl, line ")[2].partition(":")[0])
    assert repr(prompts(12)[line - 1]["prompt"]) in str(caught.value) and "Step 2 is saved" in str(caught.value)
    assert [row["step"] for row in mxla.Run(tmp_path / "run").metrics] == [1, 2]

    answer = "<script>alert(1)</script>"
    (tmp_path / "beside_my_reward.py").write_text("size = len")
    body = """
        from beside_my_reward import size
        def reward(completions, number, log_metric, log_extra):
            log_metric("two", 2), log_extra("number", number)
            return [size(x) for x in completions]
    """
    reward_file(tmp_path, body)
    run = mxla.train(config, out=tmp_path / "run", overrides={"eval.every": 5})
    last = run.metrics[-1]
    assert last["step"] == 3 and last["eval_reward"] == run.evaluate() and last["rollout_seconds"] > 0
    assert last["logged/two"] == 2 and last["samples"][0]["prompt"].split()[0] == last["samples"][0]["number"]
    assert last["samples"][0]["prompt"] == list(batch_as_text(run.path, 3))[1]
    with pytest.raises(InputError, match="held out data for grpo"):
        evaluate(run.path, [])
    last["samples"][0]["completion"] = answer
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write(json.dumps(last | {"step": 4}) + "\n")
    page = report_of(run.path).page()
    assert "Tokens in a completion" in page and "held-out reward" in page
    assert "&lt;script&gt;alert(1)" in page and answer not in page


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ((), "needs a reward"),
        ("f", "file.py:function"),
        ("no_such.py:f", "FileNotFoundError"),
        ("math:pi", "no function"),
    ],
)
def test_a_reward_that_cannot_be_loaded(reward, message, tmp_path):
    with pytest.raises(InputError, match=message):
        mxla.Trainer(grpo(tmp_path, {"grpo.reward": reward}))


def test_a_reward_that_needs_a_missing_column_is_refused_before_any_sampling(tmp_path):
    (tmp_path / "needy.py").write_text("def reward(completions, solution, scale=1, **others): ...")
    with pytest.raises(InputError, match="needs `solution`, but the data's other columns are"):
        mxla.Trainer(grpo(tmp_path, {"grpo.reward": f"{tmp_path}/needy.py:reward"}))


def test_a_later_stage_must_have_room_for_the_completions(tmp_path):
    with pytest.raises(InputError, match=r"do not fit in train\.seq_len=8"):
        mxla.Trainer(grpo(tmp_path, {"stages": [{"after": 1, "train": {"seq_len": 8}}]}), out=tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    "lora", [{"lora.rank": 2}, exhaustive({}), exhaustive({"lora": {"rank": 2, "unfrozen": "norm"}})], ids=str
)
def test_dpo_resumes_with_the_reference_that_it_began_with(lora, base, tmp_path):
    settings = {"train": {"objective": "dpo", "steps": 4, "batch_size": 2}, "optimizer.lr": 0.01, "log.every": 1} | lora
    settings |= mesh() | {"data.validation_fraction": 0.2}
    common = {"start_from": base, "data": saved_rows(tmp_path, pairs(10))}
    whole = mxla.train(out=tmp_path / "whole", overrides=settings, **common).metrics
    mxla.train(out=tmp_path / "run", overrides=settings | {"train.stop_every": 2}, **common)
    resumed = mxla.train(out=tmp_path / "run", overrides={"train.stop_every": None}).metrics
    assert [row["loss"] for row in resumed] == [row["loss"] for row in whole]
    assert whole[0]["loss"] == pytest.approx(np.log(2), abs=1e-6) and whole[-1]["eval_reward_margin"] > 0
    assert (tmp_path / "run/checkpoints/4/reference").exists() == (lora != {"lora.rank": 2})
    assert mxla.load_model(tmp_path / "run").config.train.objective == "cross_entropy"


@pytest.mark.slow
def test_a_teacher_that_has_changed_or_has_other_tokens_is_refused(base, tmp_path):
    teacher = trainer_on(small(ONE_LAYER), out=tmp_path / "teacher")
    teacher.save()
    config = small(ONE_LAYER, {"train.objective": "distill", "distill": {"teacher": str(tmp_path / "teacher")}})
    student = trainer_on(config, out=tmp_path / "run")
    assert abs(student.step()["loss"]) < 1e-6
    student.save()
    teacher.step()
    teacher.save()
    with pytest.raises(InputError, match=r"teacher .* has changed"):
        trainer_on(config, out=tmp_path / "run")
    assert trainer_on(config.override({"distill.teacher": str(base)}), out=tmp_path / "run").steps_done == 1
    with pytest.raises(InputError, match="vocabulary of 257, but the student has 300"):
        trainer_on(config.override({"model.vocab_size": 300}))
    data = {"paths": saved_rows(tmp_path, ["1 2 3"] * 9), "tokenizer": "numbers:257"}
    with pytest.raises(InputError, match="another tokenizer"):
        mxla.Trainer(config.override({"distill.teacher": str(base), "model.vocab_size": None, "data": data}))
