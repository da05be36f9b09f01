"""Whole steps on a real GPU."""

import json

import numpy as np
import pytest

import mxla
from mxla.kernels.target import FUSIONS
from tests.support import GPT, assert_identical, raw_gradients, small, trainer_on, whole_state

pytestmark = pytest.mark.gpu

SIZES = {
    "model": {
        "width": 256,
        "heads": 4,
        "kv_heads": 2,
        "head_size": 64,
        "mlp_width": 512,
        "vocab_size": 5001,
        "init_std": 0.04,
    },
    "train": {"seq_len": 512, "batch_size": 4, "micro_batch_size": 2, "scan_layers": None},
    "parallel": {"data": None},
}

PLAIN = {"norm": "xla", "loss": "xla", "mlp": "auto", "qk_norm": "auto"}  # The last two may be absent from a model.


@pytest.mark.parametrize(
    "settings",
    [
        [{"kernels.attention": "pallas"}],
        [GPT, {"kernels.attention": "pallas", "train.scan_layers": True, "train.recompute": "selective"}],
        pytest.param(
            [{"model.moe": {"experts": 4, "top_k": 4, "balance_loss": 0.01}, "kernels.moe": "pallas"}],
            id="experts",  # With "pallas" in its name, it would run only on Hopper.
        ),
        pytest.param([{"model.qk_norm": True, "kernels": dict.fromkeys(FUSIONS, "pallas")}], id="fusions"),
        [{"model.pattern": "M*", "kernels.mamba": "pallas"}],
        [{"kernels.attention": "cudnn", "data.isolate_documents": False}],
        [{"kernels.attention": "cudnn", "train.scan_layers": True}],
        pytest.param([{"kernels.attention": "cudnn_packed", "train.seq_len": 1024}], marks=pytest.mark.hopper),
    ],
    ids=str,
)
def test_fused_bfloat16_gradients_are_near_plain_float32_ones(settings):
    config = small(SIZES, *settings)
    found = raw_gradients(config)
    for name, wanted in raw_gradients(
        config.override(
            {
                "kernels": {"attention": "xla", "moe": "auto", "mamba": "auto"} | PLAIN,
                "precision.compute": "float32",
            }
        )
    ).items():
        assert np.linalg.norm(found[name] - wanted) < 0.03 * np.linalg.norm(wanted) + 1e-4, name


@pytest.mark.hopper
@pytest.mark.parametrize("recipe", ["current", "delayed", "blockwise"])
def test_fp8_gradients_are_near_bfloat16_ones(recipe):
    config = small(SIZES, {"model": {"layers": 4, "pattern": "M*-E", "moe": {"experts": 4, "top_k": 4}}})
    # Named, since the trials of `auto` would take most of the time.
    config = config.override(
        {"kernels": dict.fromkeys(("attention", "moe", "mamba"), "pallas") | PLAIN | {"mlp": "xla"}}
    )
    found = raw_gradients(config.override({"precision": {"compute": "fp8", "fp8.recipe": recipe}}))
    for name, wanted in raw_gradients(config).items():
        assert np.linalg.norm(found[name] - wanted) < 0.3 * np.linalg.norm(wanted) + 1e-4, name


def test_offloading_keeps_the_losses():
    config = small(SIZES, {"train.scan_layers": True, "precision.master": "remainder", "train.deterministic": True})
    offload = {"offload": {"optimizer": True, "activations": ["inputs", "projections", "mixers"]}}
    trainers = trainer_on(config), trainer_on(config.override(offload))
    np.testing.assert_allclose(*([float(trainer.step()["loss"]) for _ in range(5)] for trainer in trainers), rtol=1e-3)


def test_a_deterministic_run_resumes_bit_for_bit_with_its_stored_kernels(tmp_path):
    config = small(SIZES, {"train.deterministic": True, "data.paths": "mock"})
    whole = mxla.train(config, out=tmp_path / "whole")
    mxla.train(config, out=tmp_path / "parts", overrides={"train.steps": 4})
    parts = mxla.train(config, out=tmp_path / "parts")
    assert [row["loss"] for row in parts.metrics] == [row["loss"] for row in whole.metrics]
    assert_identical(*(whole_state(mxla.Trainer(config, out=run.path)) for run in (whole, parts)))
    operations = [name for entry in json.loads((parts.path / "kernels.json").read_text()) for name in entry]
    assert operations.count("attention") == operations.count("norm") == 1
    assert parts.metrics[-1]["mfu"] > 0


def test_a_run_generates_through_the_engine(tmp_path):
    run = mxla.train(model="demo", out=tmp_path, overrides={"train.steps": 40})
    assert run.generate("def ", max_new_tokens=20, temperature=0)
