"""FP8 and float16 through the real step."""

import jax
import numpy as np
import pytest

import mxla
from mxla import Config, InputError, Trainer
from mxla.checkpoint.saved import Checkpoint
from mxla.config.precision import Fp8Config, LossScaleConfig
from mxla.kernels.fp8.recipe import Recipe
from mxla.kernels.target import Target
from mxla.training.optim.mixed_precision import initial_loss_scale, update_loss_scale
from tests.support import (
    assert_identical,
    exhaustive,
    logical,
    mesh,
    raw_gradients,
    recorder,
    small,
    trainer_on,
    uneven_batch,
    whole_state,
)

# Every token takes both experts, so that no rounding tips a choice.
ALL_BLOCKS = {
    "model": {"layers": 4, "pattern": "M*-E", "init_std": 0.1, "mamba": {"head_size": 6, "groups": 2, "state": 4}},
    "model.moe": {"experts": 2, "shared_width": 8, "balance_loss": 0.01},
    "train": {"batch_size": 8, "micro_batch_size": 2},
}
LATENT = {"model": {"latent": {"kv_rank": 6, "q_rank": 8, "rotary_size": 4}, "kv_heads": None}}
BFLOAT16, FLOAT16 = ({"precision.compute": name} for name in ("bfloat16", "float16"))


def fp8(recipe, **others):
    return {"precision": {"compute": "fp8", "fp8": {"recipe": recipe, **others}}}


def distances(found, wanted):
    names = [name for name, x in wanted.items() if x.ndim > 1]
    return {name: np.linalg.norm(found[name] - wanted[name]) / np.linalg.norm(wanted[name]) for name in names}


def histories(trainer):
    return logical(trainer, trainer.train_step.sharded_model.fp8_meta(trainer.state.weights))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [exhaustive("current"), exhaustive("delayed"), "blockwise"])
def test_the_first_gradient_is_near_that_of_float32(recipe):
    found = distances(*(raw_gradients(small(ALL_BLOCKS, LATENT, x)) for x in (fp8(recipe), {})))
    assert min(found.values()) > 0.03 and max(found.values()) < 0.3, found


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "layout",
    [
        {"fsdp": 2, "tensor": 2, "data": 2, "expert": 2},
        {"pipeline": 2, "data": 2, "context": 2, "pipeline_schedule": "zero_bubble"},
    ],
    ids=str,
)
def test_on_a_mesh_gathered_weights_change_nothing_and_every_history_is_filled(layout):
    config = small(ALL_BLOCKS, fp8("delayed"))
    alone, spread = (
        trainer_on(config.override(x), optimizer=recorder()) for x in ({}, mesh(**layout) | fp8("delayed", gather=True))
    )
    for trainer in (alone, spread):
        trainer.step()
    assert max(distances(*(logical(x, x.state.optimizer) for x in (spread, alone))).values()) < 0.2
    highest = [{name: 255 - x[..., ::-1].argmax(axis=-1) for name, x in histories(t).items()} for t in (alone, spread)]
    assert len(highest[0]) == 9 and highest[0].keys() == highest[1].keys()
    for name, exponents in highest[0].items():
        assert exponents.max() < 135 and np.abs(highest[1][name] - exponents).max() <= 1, name


@pytest.mark.slow
def test_weights_gathered_in_fp8_give_the_same_gradients():
    settings = mesh(fsdp=2, data=2), {"model.layers": 2, "train.micro_batch_size": 3}
    assert_identical(*(raw_gradients(small(*settings, fp8("current", gather=x))) for x in (True, False)))


def test_delayed_scaling_resumes_exactly_and_leaves_a_plain_model(tmp_path):
    config = small(fp8("delayed", history=2, first_layers=1, last_layers=1), {"model.layers": 4})
    whole, first = trainer_on(config), trainer_on(config, out=tmp_path)
    for _ in range(2):
        first.step()
    first.save()
    resumed = trainer_on(config, out=tmp_path)
    for trainer in (whole,) * 4 + (resumed,) * 2:
        trainer.step()
    assert_identical(whole_state(resumed), whole_state(whole))
    assert {name.split(".")[1] for name in histories(whole)} == {"1", "2"}
    assert whole.state.optimizer.count == 4  # The passes that filled the histories moved nothing.
    assert_identical(histories(trainer_on(config.override(mesh(pipeline=2)), out=tmp_path)), histories(first))

    tokens = uneven_batch(config)["tokens"][:2]
    plain, rounded = mxla.load_model(tmp_path)(tokens), first.model(tokens)
    assert 0.01 < np.linalg.norm(plain - rounded) / np.linalg.norm(plain) < 0.2
    assert not [name for name in Checkpoint(tmp_path / "checkpoints/2").weights() if "scaling" in name]
    assert not histories(trainer_on(small({"model.layers": 4}), out=tmp_path))
    wider = trainer_on(config.override({"precision.fp8.last_layers": 0}), out=tmp_path)
    assert (
        wider.steps_done == 2 and wider.fp8_warmup_passes_left and not any(x.any() for x in histories(wider).values())
    )


def test_a_run_in_fp8_says_that_a_cpu_emulates_it(corpus, tmp_path, capsys):
    run = mxla.train(small(fp8("current"), {"model.layers": 1, "eval.every": 0}), data=corpus, out=tmp_path)
    assert "FP8: current scaling in layers 0 to 0, emulated" in capsys.readouterr().err
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"] - 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (fp8("mxfp8"), "mxfp8 needs Blackwell.*Hopper lacks"),
        (fp8("blockwise", gather=True), "one scale for each weight"),
        (fp8("current", gather=True) | {"lora.rank": 2}, "gather has no effect on LoRA"),
        (fp8("current", history=4), "history has no effect without recipe=delayed"),
        (fp8("current", first_layers=1, last_layers=1), "none of the 2 layers"),
        ({"precision.fp8.recipe": "delayed"}, "no effect without precision.compute=fp8"),
        ({"precision.loss_scale.initial": 8}, "no effect without precision.compute=float16"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        small(settings)


@pytest.mark.parametrize(
    ("recipe", "kind", "capability"),
    [("current", "NVIDIA A100", 8.0), ("delayed", "AMD Instinct MI300X", 0), ("blockwise", "NVIDIA B200", 10.0)],
)
def test_a_gpu_that_would_widen_the_matmuls_is_named(recipe, kind, capability):
    with pytest.raises(InputError, match=kind):
        Recipe.of(Fp8Config(recipe=recipe), Target(kind, True, capability), keeps_amax_history=True)


@pytest.mark.slow
def test_the_loss_scale_saves_small_gradients_and_reaches_no_figure():
    config = small(ALL_BLOCKS, {"train.loss_average": "microbatch", "model.moe.balance_loss": 1e-6})
    trainers = [
        trainer_on(config.override(x), optimizer=recorder())
        for x in ({}, FLOAT16, FLOAT16 | {"precision.loss_scale": {"initial": 2**-12, "dynamic": False}})
    ]
    exact, scaled, _ = (trainer.step() for trainer in trainers)
    for name in ("loss", "grad_norm", "balance_loss"):
        np.testing.assert_allclose(scaled[name], exact[name], rtol=3e-3)
    wanted, *found = (logical(trainer, trainer.state.optimizer) for trainer in trainers)
    assert max(distances(found[0], wanted).values()) < 0.01 < 0.1 < max(distances(found[1], wanted).values())


def test_the_loss_scale_moves_as_megatrons_does():
    config, generator = LossScaleConfig(initial=16, window=3, hysteresis=2, min=2), np.random.default_rng(0)
    state, (scale, growth, patience) = initial_loss_scale(config), (16, 0, 2)
    move = jax.jit(lambda state, overflow: update_loss_scale(config, state, overflow=overflow, taken=~overflow))
    for overflow in generator.random(200) < 0.3:
        state, growth, patience = move(state, overflow), 0 if overflow else growth + 1, patience - overflow
        if overflow and patience <= 0:
            scale = max(scale / 2, 2)
        elif growth == 3:
            scale, growth, patience = 2 * scale, 0, 2
        assert state["scale"] == scale


def test_overflows_lower_the_scale_without_ending_the_run_and_it_resumes(corpus, tmp_path, capsys):
    scale = {"initial": 2**24, "hysteresis": 1, "window": 4}
    train = {"max_skipped": 2, "rerun_suspects": True, "steps": 16}
    config = small(FLOAT16, {"precision.loss_scale": scale, "train": train, "model.layers": 1, "eval.every": 0})
    config = config.override({"optimizer.decay_steps": 100})
    whole = mxla.train(config, data=corpus, out=tmp_path / "whole")
    rows = whole.metrics
    assert "step 1: the gradient overflows" in capsys.readouterr().err
    assert [(row["loss_scale"], row.get("skipped")) for row in rows[:3]] == [(2**n, True) for n in (24, 23, 22)]
    assert rows[-1]["loss"] < rows[0]["loss"] - 1
    for steps in (10, 16):
        parts = mxla.train(config, data=corpus, out=tmp_path / "parts", overrides={"train.steps": steps})
    assert_identical(*(whole_state(Trainer(run.config, out=run.path)) for run in (whole, parts)))


@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("preset", ["tiny", "tiny-moe", "tiny-hybrid", "tiny-deepseek"])
def test_each_recipe_ends_within_2_percent_of_bfloat16_and_resumes_exactly(preset, tmp_path):
    losses = {}
    for name, settings in {"bfloat16": BFLOAT16, **{x: fp8(x) for x in ("current", "delayed", "blockwise")}}.items():
        config = Config.load(preset, settings | {"train.steps": 300, "parallel.data": 1, "eval.batches": 32})
        whole = Trainer(config, out=tmp_path / name)
        for step in range(1, 301):
            whole.step()
            if step == 290:
                whole.save()
        resumed = Trainer(config, out=tmp_path / name)
        for _ in range(10):
            resumed.step()
        assert_identical(whole_state(resumed), whole_state(whole))
        losses[name] = whole.evaluate()
    print(preset, losses)
    assert all(abs(loss / losses["bfloat16"] - 1) < 0.02 for loss in losses.values()), losses
