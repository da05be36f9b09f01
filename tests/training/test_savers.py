"""Memory savers keep the result, and Muon is Muon on any layout."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mxla import InputError
from mxla.training.optim.mixed_precision import join_masters, round_dithered, split_masters
from mxla.training.train_step import TrainStep
from tests.support import (
    assert_close,
    assert_identical,
    exhaustive,
    logical,
    mesh,
    raw_gradients,
    recorder,
    small,
    trainer_on,
    weights,
    whole_state,
)

BFLOAT16, MUON = {"precision.compute": "bfloat16"}, {"optimizer.name": "muon"}
HALVED = BFLOAT16 | {"precision.master": "remainder", "precision.moments": "bfloat16"}
ROUTED = {"model.moe": {"experts": 4, "dense_layers": 1}, "model.layers": 3, "train.micro_batch_size": 3}


def trained(config, steps=3, **arguments):
    trainer = trainer_on(config, **arguments)
    trainer.losses = [float(trainer.step()["loss"]) for _ in range(steps)]
    return trainer


def masters(trainer):
    return logical(trainer, trainer.train_step.state_manager.masters(trainer.state))


@given(st.lists(st.floats(-(2.0**120), 2.0**120, width=32), min_size=8, max_size=8))
def test_a_weight_and_its_remainder_are_the_master_and_the_first_is_its_rounding(numbers):
    x = np.float32(numbers)
    upper, lower = split_masters({"x": x}, {"x"})
    assert np.asarray(join_masters(upper, lower)["x"]).tobytes() == x.tobytes()
    tie = x.view(np.uint32) & 0xFFFF == 0x8000
    assert (np.asarray(upper["x"]) == x.astype(jnp.bfloat16))[~tie].all()


def test_a_16_bit_moment_follows_a_slow_decay():
    moment = exact = jnp.linspace(1, 2, 50)
    for step in range(700):
        moment, exact = round_dithered(0.999 * moment.astype(jnp.float32), jnp.int32(step)), 0.999 * exact
    np.testing.assert_allclose(moment.astype(jnp.float32), exact, rtol=0.05)


def test_halved_state_keeps_the_loss_curve_and_moves_between_precisions(tmp_path):
    plain, halved = trained(small(BFLOAT16), 10), trained(small(HALVED), 10, out=tmp_path)
    np.testing.assert_allclose(halved.losses, plain.losses, rtol=3e-3)
    assert {x.dtype.itemsize for x in whole_state(halved).values() if x.ndim} == {2}
    halved.save()
    assert_identical(whole_state(trainer_on(small(HALVED, mesh(fsdp=2)), out=tmp_path)), whole_state(halved))
    wide = trainer_on(small(BFLOAT16), out=tmp_path)
    assert_identical(weights(wide), masters(halved))
    assert_close(*({k: np.float32(x) for k, x in logical(t, t.state.optimizer).items()} for t in (wide, halved)), 0)


def test_updates_too_small_for_bfloat16_add_up_in_the_remainders():
    settings = BFLOAT16, {"optimizer.lr": 1e-6}
    plain, halved = (trained(small(*settings, x), 1) for x in ({}, {"precision.master": "remainder"}))
    start = weights(trainer_on(small(*settings)))
    for name, found in masters(halved).items():
        wanted = weights(plain)[name]
        assert np.linalg.norm(found - wanted) < 0.1 * np.linalg.norm(wanted - start[name]), name


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [exhaustive([mesh(fsdp=2, tensor=2)]), [HALVED, MUON, mesh(pipeline=2, data=2), {"model.layers": 4}]],
    ids=str,
)
def test_offloading_changes_no_bit_and_resumes(settings, tmp_path):
    offload = {"offload": {"optimizer": True, "activations": ["inputs", "projections", "mixers"]}}
    plain, offloaded = trained(small(*settings)), trained(small(*settings, offload), 2, out=tmp_path)
    offloaded.save()
    resumed = trained(small(*settings, offload), 1, out=tmp_path)
    assert_identical(whole_state(resumed), whole_state(plain))
    for state in (offloaded.state, resumed.state):
        held = [*state.optimizer.mu.values(), *state.optimizer.nu.values(), *state.remainders.values()]
        assert {x.sharding.memory_kind for x in held} == {"pinned_host"}


def test_a_step_that_is_not_finite_changes_nothing_on_the_host():
    trainer = trained(small(HALVED, {"offload.optimizer": True}), 1)
    name = "head.norm.weight"
    trainer.state.weights[name] = trainer.state.weights[name] * jnp.nan
    before = whole_state(trainer)
    assert trainer.step()["skipped"]
    assert_identical(whole_state(trainer), before)


@functools.cache
def first_step(config):
    return raw_gradients(config), weights(trainer_on(config)), weights(trained(config, 1))


@jax.jit
def optaxs_step(gradient):
    muon = optax.contrib.muon(0.01, consistent_rms=0.2)
    return muon.update(gradient, muon.init(gradient), gradient)[0]


def matrices(name, x):
    """The separate matrices of transformers' model."""
    if ".experts." in name:
        return [part for own in x for part in matrices(name.replace("experts.", "") + ".weight", own)]
    if name.endswith("qkv.weight"):
        return [x[:, :, part].reshape(len(x), -1) for part in (slice(0, -2), -2, -1)]
    return [x[:, 0], x[:, 1]] if name.endswith("up.weight") else [x]


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"data": 2, "fsdp": 2, "tensor": 2, "expert": 2, "expert_tensor": 2},
        exhaustive({"pipeline": 2, "context": 2, "fsdp": 2}),
    ],
    ids=str,
)
def test_muon_takes_optaxs_step_for_each_matrix_and_adamws_for_the_rest(layout):
    config = small(ROUTED, {"optimizer": {"clip_norm": None, "weight_decay": 0}})
    gradients, start, adamw = first_step(config)
    for name, found in weights(trained(config.override(MUON | mesh(**layout)), 1)).items():
        if found.ndim == 1 or "tokens" in name:
            np.testing.assert_allclose(found, adamw[name], atol=1e-4, err_msg=name)
            continue
        steps = map(optaxs_step, matrices(name, gradients[name]))
        for change, wanted in zip(matrices(name, found - start[name]), steps, strict=True):
            assert np.linalg.norm(change - wanted) < 2e-3 * np.linalg.norm(wanted), name


@pytest.mark.parametrize(
    ("ours", "pytorchs"),
    [
        ({}, {}),
        (
            {"optimizer.muon": {"momentum": 0.5, "nesterov": False, "iterations": 3, "rms": 0.4}},
            {"momentum": 0.5, "nesterov": False, "ns_steps": 3, "lr": 0.02, "weight_decay": 0.05},  # Its RMS is 0.2.
        ),
    ],
    ids=["defaults", "changed"],
)
def test_muon_follows_pytorch_over_several_steps(ours, pytorchs):
    import torch

    config = small(MUON, {"optimizer": {"clip_norm": None, "schedule": "constant", "decay_steps": None}}, ours)
    name = "layers.1.mlp.down.weight"
    trainer, probe = trainer_on(config), trainer_on(small(), optimizer=recorder())
    theirs = torch.nn.Parameter(torch.tensor(start := weights(trainer)[name]))
    options = {"lr": 0.01, "weight_decay": 0.1} | pytorchs
    optimizer = torch.optim.Muon([theirs], **options, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        probe.state.weights.update({key: jnp.copy(x) for key, x in trainer.state.weights.items()})
        probe.step(), trainer.step()
        theirs.grad = torch.tensor(logical(probe, probe.state.optimizer)[name])
        optimizer.step()
    wanted = theirs.detach().numpy()
    # Theirs is bfloat16.
    assert np.linalg.norm(weights(trainer)[name] - wanted) < 0.03 * np.linalg.norm(wanted - start)


@pytest.mark.parametrize(
    ("settings", "optimizer", "message"),
    [
        ({"precision.master": "remainder"}, None, "set precision.compute=bfloat16"),
        ({"offload.optimizer": True}, recorder(), "no effect on an optimizer of your own"),
        (MUON | {"lora.rank": 2}, None, "no effect on LoRA"),
        ({"offload.activations": "projections", "train.recompute": "selective"}, None, "keeps no projections"),
    ],
)
def test_what_would_have_no_effect_is_refused(settings, optimizer, message):
    with pytest.raises(InputError, match=message):
        TrainStep(small(settings), jax.devices(), optimizer)


def test_another_optimizer_does_not_resume(tmp_path):
    trainer_on(small(), out=tmp_path).save()
    with pytest.raises(InputError, match="name was adamw and is now muon"):
        trainer_on(small(MUON), out=tmp_path)
