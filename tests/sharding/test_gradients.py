"""One answer: raw gradients do not depend on the layout, or on how the step is compiled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from mxla.layers import vocabulary
from tests.support import (
    DROPOUT,
    GPT,
    assert_close,
    exhaustive,
    logical,
    mesh,
    raw_gradients,
    small,
    trainer_on,
    uneven_batch,
)

MODELS = {"llama": [{"model.window": 7}], "gpt": [GPT], "gpt_dropout": [GPT, DROPOUT]}
MODELS_AND_LAYOUTS = [
    ("llama", {"data": 8}),
    ("llama", {"fsdp": 8}),
    exhaustive("llama", {"tensor": 4}),
    exhaustive("llama", {"data": 4, "fsdp": 2}),
    ("llama", {"data": 2, "tensor": 4}),
    ("llama", {"fsdp": 4, "tensor": 2}),
    exhaustive("llama", {"data": 2, "fsdp": 2, "tensor": 2}),
    exhaustive("gpt_dropout", {"data": 8}),
    exhaustive("gpt_dropout", {"fsdp": 8}),
    exhaustive("gpt_dropout", {"tensor": 4}),
    exhaustive("gpt_dropout", {"data": 4, "fsdp": 2}),
    exhaustive("gpt_dropout", {"data": 2, "tensor": 4}),
    exhaustive("gpt_dropout", {"fsdp": 4, "tensor": 2}),
    ("gpt_dropout", {"data": 2, "fsdp": 2, "tensor": 2}),
]


@functools.cache
def on_one_device(model):
    return raw_gradients(small(*MODELS[model]))


def three_microbatches(layout):
    return {"train.micro_batch_size": 8 // (layout.get("data", 1) * layout.get("fsdp", 1))}


@pytest.mark.parametrize(("model", "layout"), MODELS_AND_LAYOUTS, ids=str)
def test_gradients_do_not_depend_on_the_layout(model, layout):
    config = small(*MODELS[model], mesh(**layout), three_microbatches(layout))
    assert_close(raw_gradients(config), on_one_device(model), 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        exhaustive([mesh(tensor=8), {"model.kv_heads": 8, "train.seq_len": 24}]),
        exhaustive([mesh(data=3)]),
        exhaustive([mesh(data=2, fsdp=2, tensor=2)]),
        exhaustive([mesh(data=2, fsdp=2, tensor=2), {"train.micro_batch_size": 3}]),
        [mesh(data=2, tensor=2, sequence=False), {"train.seq_len": 19}],
        exhaustive([mesh(data=2, fsdp=2), {"train": {"scan_layers": False, "micro_batch_size": 2}}]),
        [mesh(fsdp=2, tensor=2), {"train.recompute": "selective"}],
        [mesh(data=2, tensor=2), {"train": {"recompute": "full", "scan_layers": False}}],
        exhaustive([{"train.micro_batch_size": 1}]),
    ],
    ids=str,
)
def test_gradients_do_not_depend_on_microbatches_recomputation_or_scanning(settings):
    config = small(GPT, DROPOUT, *settings)
    plain = {
        "train": {"micro_batch_size": None, "recompute": "none", "scan_layers": True},
        "parallel": {"data": 1, "fsdp": 1, "tensor": 1},
    }
    assert_close(raw_gradients(config), raw_gradients(config.override(plain)), 2e-5)


def test_the_mean_of_microbatch_means_does_not_depend_on_the_layout():
    settings = {"train": {"loss_average": "microbatch", "micro_batch_size": 2}}
    alone = raw_gradients(small(*MODELS["llama"], settings))
    assert_close(raw_gradients(small(*MODELS["llama"], settings, mesh(data=2, fsdp=2, tensor=2))), alone, 2e-5)
    assert abs(alone["grad_norm"] / on_one_device("llama")["grad_norm"] - 1) > 0.01


def test_a_loss_in_chunks_equals_the_loss_at_once(monkeypatch):
    wanted = on_one_device("gpt")
    monkeypatch.setattr(vocabulary, "LOGITS_AT_ONCE", 10_000)  # 480 tokens in chunks of 72.
    assert_close(raw_gradients(small(GPT, mesh(tensor=2))), wanted, 2e-5)


@pytest.mark.parametrize("layout", [{}, {"data": 2, "fsdp": 2, "tensor": 2}], ids=str)
def test_autodiff_through_the_model_gives_the_trainers_gradient(layout):
    config = small(GPT, mesh(**layout))
    batch, trainer = uneven_batch(config), trainer_on(config)
    starts = np.diff(batch["documents"], prepend=-1) != 0
    positions = np.arange(20) - np.maximum.accumulate(np.arange(20) * starts, axis=1)

    def loss(model):
        logits = model(batch["tokens"], positions=positions, documents=batch["documents"])
        return jnp.mean(
            optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]), where=batch["loss_mask"]
        )

    value, gradients = nnx.jit(nnx.value_and_grad(loss))(trainer.model)
    found = logical(trainer, nnx.to_pure_dict(gradients)["weights"])
    found |= {"loss": value, "grad_norm": optax.tree.norm(jax.device_get(found))}
    assert_close(found, on_one_device("gpt"), 2e-5)


@pytest.mark.parametrize("reduce", ["bfloat16", "float32"])
def test_bfloat16_gradients_are_near_float32_ones(reduce):
    precision = {"precision": {"compute": "bfloat16", "reduce": reduce}, "train.micro_batch_size": 2}
    found = raw_gradients(small(*MODELS["llama"], mesh(data=2, fsdp=2, tensor=2), precision))
    for name, wanted in on_one_device("llama").items():
        assert found[name].dtype == np.float32
        assert np.linalg.norm(found[name] - wanted) < 0.08 * np.linalg.norm(wanted), name


def test_a_frequent_tokens_gradient_is_summed_in_float32():
    gradient = jax.grad(lambda table: vocabulary.look_up(table, jnp.zeros((4, 1024), int)).astype(jnp.float32).sum())
    assert gradient(jnp.zeros((3, 2), jnp.bfloat16))[0, 0] == 4096  # Summed in bfloat16, it would stop at 256.


@pytest.mark.parametrize("layout", [{}, {"data": 2, "fsdp": 2, "tensor": 2}], ids=str)
def test_evaluation_is_the_mean_over_all_live_targets(layout):
    config = small(GPT, DROPOUT, mesh(**layout), {"train.micro_batch_size": 2})
    batch = uneven_batch(config)
    parts = [{name: x[rows] for name, x in batch.items()} for rows in (slice(2), slice(2, 7), slice(7, None))]
    assert trainer_on(config).evaluate(parts) == pytest.approx(on_one_device("gpt")["loss"], rel=1e-6)
