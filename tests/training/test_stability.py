"""The z-loss, skipped spikes, QK-clip, µP and the logged norms, against NumPy, plain JAX and one device."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mxla
from mxla import InputError
from mxla.layers import attention
from mxla.training.optim import stability
from tests.support import (
    assert_close,
    assert_identical,
    exhaustive,
    logical,
    mesh,
    raw_gradients,
    small,
    trainer_on,
    uneven_batch,
    weights,
    whole_state,
)

ONE = {"model.layers": 1, "train.batch_size": 4}
Z_LOSS = ONE | {"train.z_loss": 0.3}


@pytest.mark.parametrize(
    "settings",
    [{}, {"kernels.loss": "pallas", "model.logit_softcap": 2}, mesh(tensor=2, context=2), exhaustive(mesh(pipeline=2))],
    ids=str,
)
def test_the_z_loss_and_its_gradient_are_those_of_the_formula(settings):
    config = small(Z_LOSS, settings)
    batch = uneven_batch(config)
    plain = trainer_on(config.override({"parallel": {"tensor": 1, "context": 1, "pipeline": 1}}))

    def losses(model):
        logits = model(batch["tokens"], documents=batch["documents"], positions=positions)
        lse = jax.nn.logsumexp(logits, axis=-1)
        picked = jnp.take_along_axis(logits, batch["labels"][..., None], axis=-1)[..., 0]
        loss, z_loss = (jnp.mean(x, where=batch["loss_mask"]) for x in (lse - picked, lse**2))
        return loss + 0.3 * z_loss, (loss, z_loss)

    positions = np.array([np.arange(len(row)) - np.searchsorted(row, row) for row in batch["documents"]])
    gradients, (loss, z_loss) = nnx.jit(nnx.grad(losses, has_aux=True))(plain.model)
    found = raw_gradients(config)
    wanted = logical(plain, nnx.to_pure_dict(gradients)["weights"]) | {"loss": loss, "grad_norm": found["grad_norm"]}
    assert_close(found, wanted, 2e-5)
    np.testing.assert_allclose(trainer_on(config).step()["output_z_loss"], [z_loss], rtol=1e-5)


def test_a_spike_is_judged_by_the_logarithms_of_the_last_128_norms():
    norms = np.exp(np.random.default_rng(0).normal(0, 0.1, 300)).astype(np.float32)
    norms[[20, 100, 110]] = 1000, 1000, 100
    norms[200:] *= 30  # A lasting rise.
    recent = stability.initial_norms()
    step = jax.jit(lambda recent, norm: (stability.with_norm(recent, norm), stability.is_spike(norm, recent, 4)))
    spikes = []
    for number, norm in enumerate(norms):
        recent, is_spike = step(recent, norm)
        logs = np.log(norms[max(number - 128, 0) : number].astype(float))
        assert is_spike == (number >= 32 and np.log(norm) > logs.mean() + 4 * logs.std())
        spikes += [number] * bool(is_spike)
    assert spikes[:2] == [100, 110] and max(spikes) < 215


def test_a_spike_changes_no_weight_and_a_resume_remembers_the_norms(tmp_path):
    config = small(ONE, {"train": {"spike_sigmas": 6, "steps": 40}, "optimizer.lr": 1e-4})
    generator = np.random.default_rng(0)
    usual = [generator.integers(257, size=(4, 21)) for _ in range(34)]
    trainer = mxla.Trainer(config, batches=usual, out=tmp_path)
    assert not any(trainer.step()["skipped"] for _ in usual)
    trainer.save()
    before = whole_state(trainer)
    resumed = mxla.Trainer(config, batches=[np.full((4, 21), 7), usual[0]], out=tmp_path)
    assert_identical(whole_state(resumed), before)
    metrics = resumed.step()
    assert metrics["spike"] and metrics["skipped"]
    after = whole_state(resumed)
    assert after["recent_norms"][-1] == metrics["grad_norm"]
    assert_identical(after | {"recent_norms": before["recent_norms"]}, before)
    assert not resumed.step()["skipped"]


@pytest.mark.parametrize("layout", [{}, mesh(pipeline=2, fsdp=2)], ids=str)
def test_the_norms_by_layer_are_numpys(layout):
    config = small({"model.layers": 3, "log.layer_norms": True}, layout)
    trainer = trainer_on(config)
    arrays = {"layer_weight_norm": weights(trainer), "layer_grad_norm": raw_gradients(small({"model.layers": 3}))}
    metrics = trainer.step()
    for name, by_name in arrays.items():
        squares = [sum((x**2).sum() for key, x in by_name.items() if key.startswith(f"layers.{n}.")) for n in range(3)]
        np.testing.assert_allclose(metrics[name], np.sqrt(squares), rtol=1e-5)


LOGITS = {"train": {"batch_size": 4, "scan_layers": False}, "model.init_std": 0.5, "log.attention_logits": True}
KINDS = {
    "grouped": {"model": {"qkv_bias": True, "attention_gate": True}},
    "multi-head": {"model.kv_heads": 8},
    "latent": {"model": {"latent": {"kv_rank": 6, "q_rank": 8, "rotary_size": 4}, "kv_heads": None, "qk_norm": True}},
}


def largest_by_head(trainer, monkeypatch):
    """Each layer's and head's largest logit among the tokens that are no padding, from the whole score matrices."""
    batch = uneven_batch(trainer.config)
    documents = batch["documents"]
    positions = np.array([np.arange(len(row)) - np.searchsorted(row, row) for row in documents])
    is_real = np.cumsum(batch["loss_mask"][:, ::-1], axis=1)[:, ::-1] > 0
    sees = np.tri(20, dtype=bool) & (documents[:, :, None] == documents[:, None]) & is_real[:, :, None]
    found = []
    attend = attention.attend

    def record(q, k, scale):
        scores = np.einsum("bshk,bthk->hbst", q, np.repeat(k, q.shape[2] // k.shape[2], axis=2)) * scale
        found.append(scores.max(axis=(1, 2, 3), where=sees, initial=0))

    def recording(q, k, v, mask, dropout, scale, *others, **options):
        jax.debug.callback(record, q, k, scale, ordered=False)
        return attend(q, k, v, mask, dropout, scale, *others, **options)

    with monkeypatch.context() as patch:
        patch.setattr(attention, "attend", recording)
        jax.clear_caches()
        jax.block_until_ready(trainer.model(batch["tokens"], documents=documents, positions=positions))
        jax.effects_barrier()
    jax.clear_caches()
    return np.array(found)


@pytest.mark.parametrize("kind", KINDS)
def test_qk_clip_brings_each_head_down_to_the_threshold_and_leaves_the_others(kind, monkeypatch):
    config = small(LOGITS, KINDS[kind], {"model.layers": 1, "optimizer.lr": 0})
    before = largest_by_head(trainer_on(config), monkeypatch)
    threshold = float(np.median(before))
    trainer = trainer_on(config.override({"optimizer.qk_clip": threshold}))
    assert trainer.step()["max_attention_logit"] == pytest.approx(before.max(axis=1), abs=3e-3)
    np.testing.assert_allclose(largest_by_head(trainer, monkeypatch), np.minimum(before, threshold), atol=3e-3)


@pytest.mark.parametrize(
    "layout",
    [
        mesh(tensor=2, context=2, data=2) | {"train.micro_batch_size": 1},
        mesh(pipeline=2, fsdp=2) | {"train.micro_batch_size": 1},
        exhaustive(mesh(context=2, context_exchange="all_to_all")),
        exhaustive({"kernels.attention": "pallas", "train.recompute": "full"}),
    ],
    ids=str,
)
def test_the_largest_logits_and_their_clipping_do_not_depend_on_the_layout(layout):
    def after_a_step(layout):
        clip = {"optimizer": {"qk_clip": 15, "lr": 0}, "train.scan_layers": True, "model.layers": 3}
        trainer = trainer_on(small(LOGITS, KINDS["grouped"], clip, layout))
        logits = np.asarray(trainer.step()["max_attention_logit"])
        assert logits.min() > 15
        return weights(trainer) | {"logits": logits}

    assert_close(after_a_step(layout), after_a_step({}), 1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer.qk_clip": 100, "model.qk_norm": True}, "has no effect after a QK norm"),
        ({"optimizer.qk_clip": 100, "lora.rank": 2}, "which LoRA freezes"),
        ({"model": {"mup_width": 12, "tied_head": True}}, r"head_scale=0\.5"),
    ],
)
def test_what_would_have_no_effect_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        small(settings)


def sizes_after_training(width, settings):
    """The root mean square of the residual stream at the start, and of how far three steps move it and the logits."""
    model = {"layers": 1, "width": width, "heads": width // 16, "head_size": 16, "kv_heads": None, "init_std": 0.1}
    optimizer = {"lr": 0.01, "schedule": "constant", "weight_decay": 0}
    config = small({"model": model | {"mlp_width": 2 * width}, "optimizer": optimizer, "train.batch_size": 4}, settings)
    tokens = np.random.default_rng(0).integers(8, size=(4, 21))
    trainer = mxla.Trainer(config, batches=itertools.repeat(tokens))

    def outputs():
        model = trainer.model
        return np.asarray(model.activations(tokens, "layers.0.mlp")["layers.0.mlp"]), np.asarray(model(tokens))

    before = outputs()
    for _ in range(3):
        trainer.step()
    changes = [new - old for new, old in zip(outputs(), before, strict=True)]
    return [np.sqrt(np.mean(x**2)) for x in (before[0], *changes)]


@pytest.mark.parametrize("name", ["adamw", exhaustive("muon")])
def test_under_mup_activations_and_updates_keep_their_size_over_three_widths(name):
    settings = {"model.mup_width": 16, "optimizer.name": name}
    sizes = np.array([sizes_after_training(width, settings) for width in (64, 256, 1024)])
    assert (sizes.max(axis=0) / sizes.min(axis=0) < 1.5).all(), sizes
    assert (sizes_after_training(1024, {"optimizer.name": name}) / sizes[0] > 4).all()
