"""Each objective's loss, metrics and gradients are one device's, on every pair of axes."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from tests.post_training.support import batch_for
from tests.support import (
    GPT,
    assert_close,
    exhaustive,
    logical,
    mesh,
    recorder,
    set_weights,
    small,
    trainer_on,
    weights,
)

SIZES = {"train": {"batch_size": 8, "seq_len": 16, "micro_batch_size": 1}}
MOE = {"model": {"layers": 2, "moe": {"experts": 4, "top_k": 2, "width": 8, "balance_loss": 0.1}}}
OBJECTIVES = {
    "dpo": {"train.objective": "dpo", "dpo.beta": 0.5},
    "grpo": {"train.objective": "grpo", "grpo": {"group_size": 2, "beta": 0.2, "loss": "grpo", "temperature": 0.9}},
    "distill": {"train.objective": "distill", "distill": {"cross_entropy": 0.2, "temperature": 1.3}},
    "custom": {},
}
AXES = ("data", "fsdp", "tensor", "context", "pipeline", "expert")
IN_CI = {("dpo", "context", "pipeline"), ("grpo", "fsdp", "tensor"), ("distill", "tensor", "context")}


def custom_loss(logprobs, batch):
    return (jnp.cumsum(logprobs, axis=1) * batch["scores"][:, None]) ** 2 / 100


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    config = small(GPT, {"model": {"width": 32, "layers": 3}, "train.seed": 5})
    return str(trainer_on(config).model.save(tmp_path_factory.mktemp("teacher") / "model"))


def results(name, teacher, *layers):
    """The metrics, the gradients and the validation loss of a model that has moved away from its reference."""
    config = small(SIZES, OBJECTIVES[name], {"distill.teacher": teacher} if name == "distill" else {}, *layers)
    batch = batch_for(config) | ({"scores": np.arange(8.0)} if name == "custom" else {})
    trainer = trainer_on(config, batch, optimizer=recorder(), loss=custom_loss if name == "custom" else None)
    set_weights(trainer, {key: 0.9 * array for key, array in weights(trainer).items()})
    metrics = trainer.step()
    assert not metrics["skipped"] and metrics["grad_norm"] > 0.01
    found = {key: np.asarray(metrics[key]) for key in ("loss", *trainer.train_step.objective.means)}
    if name != "grpo":
        assert trainer.evaluate([batch]) == pytest.approx(found["loss"], rel=1e-5)
    return logical(trainer, trainer.state.optimizer) | found


@functools.cache
def on_one_device(name, teacher, has_experts):
    return results(name, teacher, MOE if has_experts else {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        (name, *pair) if (name, *pair) in IN_CI else exhaustive(name, *pair)
        for name in OBJECTIVES
        for pair in itertools.combinations(AXES, 2)
    ],
)
def test_every_pair_of_axes(name, first, second, teacher):
    has_experts = second == "expert"
    layout = mesh(**({"data": 2} if has_experts else {}) | {first: 2, second: 2})
    assert_close(
        results(name, teacher, MOE if has_experts else {}, layout), on_one_device(name, teacher, has_experts), 3e-5
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize(
    "layers",
    [
        [mesh(tensor=2, sequence=False)],
        [mesh(pipeline=2, tensor=2, pipeline_schedule="zero_bubble")],
        [{"train": {"micro_batch_size": 4, "recompute": "full", "scan_layers": False}, "kernels.loss": "pallas"}],
    ],
    ids=str,
)
def test_other_ways_to_run_a_step(name, layers, teacher):
    assert_close(results(name, teacher, *layers), on_one_device(name, teacher, False), 3e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("own", [{"tensor": 4, "fsdp": 1}, {"tensor": 1, "fsdp": 4}], ids=str)
def test_a_teacher_with_a_layout_of_its_own(own, teacher):
    found = results("distill", teacher, mesh(pipeline=2, data=2, tensor=2), {"distill": own})
    assert_close(found, on_one_device("distill", teacher, False), 3e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("precision", [{"compute": "float16", "loss_scale.initial": 64}, {"compute": "fp8"}], ids=str)
def test_lower_precisions_stay_near_float32(name, precision, teacher):
    found = results(name, teacher, {"precision": precision})
    wanted = on_one_device(name, teacher, False)
    ours, theirs = (np.concatenate([x[key].ravel() for key in wanted if x[key].ndim]) for x in (found, wanted))
    assert np.linalg.norm(ours - theirs) < (0.02 if precision["compute"] == "float16" else 0.6) * np.linalg.norm(theirs)


@pytest.mark.exhaustive
def test_a_teacher_with_experts_on_several_devices(tmp_path):
    teacher = str(trainer_on(small(MOE, {"train.seed": 5})).model.save(tmp_path / "teacher"))
    found = results("distill", teacher, mesh(data=4), {"distill": {"expert": 2}})
    assert_close(found, results("distill", teacher), 3e-5)
