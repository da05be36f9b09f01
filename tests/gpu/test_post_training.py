"""The objectives of post-training on a real GPU."""

import numpy as np
import pytest

import mxla
from tests.gpu.test_training import PLAIN, SIZES
from tests.post_training.support import LENGTH, batch_for, prompts, saved_rows
from tests.support import logical, recorder, small, trainer_on

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("objective", ["dpo", "distill", "grpo"])
def test_fused_bfloat16_gradients_are_near_plain_float32_ones(objective, tmp_path):
    config = small(SIZES, {"train.batch_size": 8, "kernels": {"attention": "pallas", "loss": "pallas", "norm": "xla"}})
    own = {"grpo.temperature": 0.8, "grpo.correction": "none"} if objective == "grpo" else {}
    if objective == "distill":
        own = {"distill.teacher": trainer_on(config.override({"train.seed": 1})).model.save(tmp_path / "teacher")}
    config = config.override({"train.objective": objective} | own)

    def gradients(config):
        trainer = trainer_on(config, batch_for(config), optimizer=recorder())
        assert not trainer.step()["skipped"]
        return logical(trainer, trainer.state.optimizer)

    found = gradients(config)
    plain = {"kernels": {"attention": "xla"} | PLAIN, "precision.compute": "float32"}
    for name, wanted in gradients(config.override(plain)).items():
        assert np.linalg.norm(found[name] - wanted) < 0.05 * np.linalg.norm(wanted) + 1e-4, name


@pytest.mark.parametrize("moe", [{}, {"model.moe": {"experts": 8, "top_k": 2}}], ids=["dense", "experts"])
def test_the_trainer_agrees_with_its_engine(moe, tmp_path):
    grpo = {"reward": LENGTH, "group_size": 4, "max_new_tokens": 100, "beta": 0.1, "iterations": 2}
    settings = {"train": {"objective": "grpo", "batch_size": 16}, "grpo": grpo, "optimizer.lr": 1e-4}
    trainer = mxla.Trainer(
        small(SIZES, moe, settings, {"data": {"paths": saved_rows(tmp_path, prompts(8)), "tokenizer": "bytes"}})
    )
    for _ in range(2):
        metrics = trainer.step()
        assert not metrics["skipped"] and metrics["grad_norm"] > 0 and 1 <= metrics["sampler_gap"] < 1.05
