"""What a step may and may not do to the state."""

import logging
import types

import jax
import numpy as np
import optax
import pytest

import mxla
from mxla import InputError, Trainer
from tests.support import (
    GPT,
    assert_close,
    assert_identical,
    mesh,
    raw_gradients,
    set_weights,
    small,
    trainer_on,
    uneven_batch,
    weights,
    whole_state,
)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_step_that_is_not_finite_on_one_shard_changes_nothing_on_any(poison):
    config = small(mesh(data=2, fsdp=2, tensor=2))
    good, bad = uneven_batch(config), uneven_batch(config)
    bad["loss_mask"] = bad["loss_mask"].astype(np.float32)
    trainer = Trainer(config, batches=[good, bad, good])
    trainer.step()
    before = whole_state(trainer)
    good["tokens"][good["tokens"] == 5] = bad["tokens"][bad["tokens"] == 5] = 6
    bad["tokens"][-1, -1] = 5
    table = weights(trainer)["embedding.tokens.weight"]
    table[5, 0] = poison
    set_weights(trainer, weights(trainer) | {"embedding.tokens.weight": table})
    before["weights.embedding.tokens.weight"] = table
    assert trainer.step()["skipped"]
    assert_identical(whole_state(trainer), before)
    assert not trainer.step()["skipped"]


def test_a_batch_with_no_live_target_is_finite_and_only_the_documented_roles_decay():
    for roles, shrunk in (
        ({}, {"qkv.weight", "out.weight", "up.weight", "down.weight", "tokens.weight", "embedding.positions"}),
        ({"optimizer.decayed": ["bias"]}, {"qkv.bias", "out.bias", "up.bias", "down.bias"}),
    ):
        config = small(GPT, roles)
        trainer = trainer_on(config, uneven_batch(config) | {"loss_mask": np.zeros((24, 20))})
        ones = {name: np.ones_like(x) for name, x in weights(trainer).items()}
        set_weights(trainer, ones)
        metrics = trainer.step()
        assert (metrics["loss"], metrics["grad_norm"], metrics["skipped"]) == (0, 0, False)
        for name, x in weights(trainer).items():
            np.testing.assert_allclose(x, 1 - 0.01 * 0.1 * name.endswith(tuple(shrunk)), rtol=1e-7, err_msg=name)


def test_master_weights_and_moments_stay_float32_under_bfloat16():
    trainer = trainer_on(small({"precision.compute": "bfloat16", "optimizer.lr": 1e-6}))
    trainer.step()
    assert {x.dtype.name for name, x in whole_state(trainer).items() if x.ndim} == {"float32"}
    assert 0 < abs(weights(trainer)["head.norm.weight"] - 1).max() < 2e-6  # bfloat16 would have lost it.


def test_the_builtin_optimizer_is_optax_adamw():
    config = small(
        {
            "optimizer": {
                "schedule": "constant",
                "clip_norm": 0.5,
                "decayed": ["matrix", "embedding", "norm"],
                "beta1": 0.6,
                "beta2": 0.7,
                "epsilon": 1e-4,
            }
        }
    )
    plain = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.01, 0.6, 0.7, 1e-4, weight_decay=0.1))
    trainers = trainer_on(config), trainer_on(config, optimizer=plain)
    for trainer in trainers * 3:
        trainer.step()
    assert_close(*map(weights, trainers), 2e-5)


@pytest.mark.slow
def test_a_ramped_step_has_the_gradient_of_its_own_smaller_batch():
    batch = {name: x[:12] for name, x in uneven_batch(small()).items()}
    wanted = raw_gradients(small({"train.batch_size": 12}), batch)
    for layout, micro in (({"fsdp": 2}, 2), ({"data": 2}, 2), ({"data": 2}, 3), ({"data": 2}, 6)):
        ramp = {"train": {"micro_batch_size": micro, "rampup": {"start": 12, "increment": 12, "samples": 99}}}
        assert_close(raw_gradients(small(mesh(**layout), ramp), batch), wanted, 2e-5)


def test_a_run_compiles_each_step_once_and_a_restart_hits_the_cache(corpus, tmp_path, caplog):
    ramp = {"train": {"micro_batch_size": 2, "rampup": {"start": 8, "increment": 8, "samples": 40}}}
    config = small(ramp, mesh(data=2, tensor=2), {"data.paths": corpus, "eval.every": 2, "checkpoint.every": 3})
    with jax.log_compiles(), caplog.at_level(logging.WARNING, "jax"):
        mxla.train(config, out=tmp_path, overrides={"train.steps": 7})
        first = caplog.messages.copy()
        caplog.clear()
        mxla.train(config, out=tmp_path)
    for name in ("_train_step", "evaluate_step"):
        assert sum(f"Finished XLA compilation of jit({name})" in line for line in first) == 1
        assert sum("cache hit" in line and name in line for line in caplog.messages) == 1


def test_state_is_donated_and_keeps_its_types_and_shardings(tmp_path):
    def forms(trainer):
        return jax.tree.map(lambda x: (x.shape, x.dtype, x.sharding, x.weak_type), trainer.state)

    config = small(GPT, mesh(data=2, fsdp=2, tensor=2))
    trainer = trainer_on(config, out=tmp_path)
    start, old, model = forms(trainer), trainer.state, trainer.model
    trainer.step()
    trainer.save()
    assert all(x.is_deleted() for x in jax.tree.leaves(old))
    assert forms(trainer) == start == forms(trainer_on(config, out=tmp_path))
    assert np.isfinite(model([[1, 2]])).all()


@pytest.mark.slow
def test_the_pallas_kernel_trains_with_the_losses_of_xla(corpus, tmp_path):
    config = small(
        mesh(tensor=2),
        {
            "data.paths": corpus,
            "train": {"steps": 3, "batch_size": 4, "recompute": "selective"},
            "model": {"heads": 2, "kv_heads": 2},
        },
    )
    runs = [
        mxla.train(config, out=tmp_path / name, overrides={"kernels.attention": name}) for name in ("pallas", "xla")
    ]
    assert "interpreted" in (tmp_path / "pallas/kernels.json").read_text()
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(*([row[name] for row in run.metrics] for run in runs), rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": np.full((24, 20), 257)}, "tokens hold 257 at row 0, position 0.*model.vocab_size"),
        ({"labels": np.full((24, 20), -1)}, "labels hold -1 at row 1, position 3"),
        ({"tokens": np.full((24, 20), 2**32 + 1)}, "tokens hold 4294967297"),
        ({"tokens": np.zeros((24, 20))}, "must be integers"),
        ({"tokens": np.zeros((23, 20), int)}, r"shape \(23, 20\).*\(24, 20\)"),
        ({"positions": np.full((24, 20), 20)}, "model.max_positions"),
        ({"attention_mask": np.ones((24, 20))}, "attention_mask"),
    ],
)
def test_a_bad_batch_is_refused_before_compiling(change, message):
    config = small(GPT)
    trainer = trainer_on(config, uneven_batch(config) | change)
    with pytest.raises(InputError, match=message):
        trainer.step()
    assert not trainer.compiler.steps


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (mesh(tensor=3), "train.seq_len=20 does not divide by parallel.tensor=3.*use train.seq_len=18 or 21"),
        (mesh(tensor=5), "model.kv_heads=4 does not divide by parallel.tensor=5"),
        (mesh(tensor=4) | {"model.mlp_width": 42}, "model.mlp_width=42 does not divide"),
        (mesh(data=5), "train.batch_size=24 does not divide.*20 or 25"),
        (mesh(data=2) | {"train.micro_batch_size": 5}, "train.micro_batch_size"),
        (mesh(fsdp=7) | {"train.batch_size": 7}, "divides by parallel.fsdp=7"),
        (mesh(data=4, fsdp=4), "16 devices, but JAX has 8"),
        ({"parallel": {"data": None, "fsdp": 3}}, "6 devices, but JAX has 8"),
        ({"model": {"positions": "learned", "max_positions": 8}}, "exceeds model.max_positions"),
        ({"kernels.attention": "cudnn"}, "cudnn cannot run here"),
        ({"kernels.attention": "pallas", "model.attention_dropout": 0.1}, "no attention dropout"),
        ({"model.vocab_size": 256}, "ids up to 256, outside model.vocab_size=256"),
        ({"data.paths": []}, "no data to train on"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_with_the_remedy(settings, message):
    with pytest.raises(InputError, match=message):
        Trainer(small({"data.paths": "mock"}, settings))


def test_an_update_that_is_not_finite_is_skipped():
    trainer = trainer_on(small(), optimizer=optax.stateless(lambda grads, _: jax.tree.map(lambda g: g / abs(g), grads)))
    before = weights(trainer)
    assert trainer.step()["skipped"]
    assert_identical(weights(trainer), before)


def test_a_step_that_ends_before_it_returns_is_given_its_own_time(corpus, tmp_path, monkeypatch):
    now, step = [0.0], Trainer.step

    def blocking_step(trainer):
        now[0] += trainer.steps_done + 1
        return jax.block_until_ready(step(trainer))

    monkeypatch.setattr(Trainer, "step", blocking_step)
    monkeypatch.setattr("mxla.monitoring.metrics.time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    run = mxla.train(small({"train.steps": 3}), data=corpus, out=tmp_path)
    assert [row["step_seconds"] for row in run.metrics] == [1, 2, 3]
