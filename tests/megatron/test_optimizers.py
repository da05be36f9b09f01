"""Jobs that go on from the state of each of Megatron's optimizers, and Megatron's forms of Muon and QK-clip."""

import contextlib
import json

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mxla
from mxla import InputError
from mxla.checkpoint.pieces import whole
from mxla.config.blocks.layers import distinct_specs
from mxla.config.training import MuonConfig
from mxla.formats.opening import open_model
from mxla.layers.attention import Attention
from mxla.training.optim import muon
from tests.megatron.jobs import RELEASES, TINY, config_of, flags, peer, recorded, saved
from tests.support import assert_identical, exhaustive, small, trainer_on

MUON = "--optimizer muon --muon-fp32-matmul-prec high"
ROPE = "--position-embedding-type rope"


def going_on(folder, prefixes, *more):
    words = [*flags("llama_tp1", "--mock-data"), "--data-path", 2, prefixes[0], 1, prefixes[1], "--split", "97,3,0"]
    words += ["--eod-mask-loss", "--log-interval", 1, "--exit-interval", 8, "--micro-batch-size", 1, "--load", folder]
    return config_of(words, *more).override({"parallel.data": 1})


def assert_goes_on_with(losses, config, out, tolerance):
    found = [row["loss"] for row in mxla.train(config, out=out).metrics]
    np.testing.assert_allclose(found, json.loads(losses.read_text()), rtol=0, atol=tolerance)


def state_of(folder):
    progress = open_model(folder).progress
    moments = {name: x if name == "count" else x[whole(x.shape)] for name, x in progress.moments().items()}
    return moments | {name: weight.read() for name, weight in progress.masters().items()}


def train_in_megatron(start, out, prefixes, **job):
    peer(saved(start) / "iter_0000020", out, json.dumps(job), *prefixes, module="distributed_peer")


@pytest.mark.slow
@pytest.mark.parametrize(("tensor", "dtype"), [(2, "float32"), exhaustive(2, "bfloat16"), exhaustive(1, "bfloat16")])
def test_a_job_of_the_distributed_optimizer_goes_on_with_megatrons_next_losses(tensor, dtype, prefixes, tmp_path):
    train_in_megatron("llama_tp1", tmp_path, prefixes, tensor=tensor, dtype=dtype)
    if dtype == "bfloat16":
        assert_identical(state_of(tmp_path / "dp_reshardable"), state_of(tmp_path / "fully_reshardable"))
    else:  # Megatron 0.16.1 writes this form wrongly if it has several buckets that end in padding.
        with pytest.raises(InputError, match=r"master weights of .* differ from the weights"):
            state_of(tmp_path / "fully_reshardable")
    config = going_on(tmp_path / "dp_reshardable", prefixes)
    assert_goes_on_with(tmp_path / "losses.json", config, tmp_path / "run", 1e-5 if dtype == "float32" else 2e-2)


@pytest.mark.parametrize(
    ("start", "layout"),
    [exhaustive("gpt_pp2", {"pipeline": 2}), exhaustive("moe_ep2", {"expert": 2})],
    ids=str,
)
def test_each_weight_of_any_layout_gets_its_own_moments_from_the_buckets(start, layout, prefixes, tmp_path):
    """Every gradient was the weight's first value, so the first moment is a multiple of that."""
    train_in_megatron(start, tmp_path, prefixes, dtype="bfloat16", forms=["dp_reshardable"], marked=True, **layout)
    state = state_of(tmp_path / "dp_reshardable")
    for name, weight in open_model(saved(start)).weights().items():
        if not name.endswith("router_bias"):
            first, moment = weight.read().astype(jnp.bfloat16).astype(np.float32), state[f"mu.{name}"]
            factor = np.abs(moment).sum() / np.abs(first).sum()
            assert factor > 0
            np.testing.assert_allclose(moment, factor * first, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("name", "more", "tolerance"),
    [
        ("model_space", "", 1e-5),
        ("muon", f"{MUON} --micro-batch-size 2", 1e-5),
        ("layer_wise_muon", MUON, 3e-3),  # Megatron ran it in bfloat16.
    ],
)
def test_a_job_of_another_release_goes_on_with_its_next_losses(name, more, tolerance, prefixes, tmp_path):
    assert_goes_on_with(RELEASES / name / "losses.json", going_on(RELEASES / name, prefixes, more), tmp_path, tolerance)


def test_a_box_of_a_flattened_state_is_that_part_of_the_whole():
    generator = np.random.default_rng(0)
    moments = open_model(RELEASES / "model_space").progress.moments()
    for moment in (moment for name, moment in moments.items() if name.startswith("mu.")):
        box = tuple(slice(*sorted(generator.choice(size + 1, 2, replace=False))) for size in moment.shape)
        np.testing.assert_array_equal(moment[box], moment[whole(moment.shape)][box])


@pytest.mark.parametrize(("name", "more", "saved_by"), [("muon", "", "muon"), ("model_space", MUON, "adam")])
def test_the_state_of_another_optimizer_is_refused(name, more, saved_by, prefixes):
    with pytest.raises(InputError, match=f"holds the state of --optimizer {saved_by}"):
        going_on(RELEASES / name, prefixes, more)


@pytest.mark.parametrize(
    "case", recorded("muon")["cases"], ids=lambda case: f"{case['coefficients']}-{case['iterations']}"
)
def test_muons_update_is_nvidias(case):
    config = MuonConfig(rms=1, coefficients=case["coefficients"], iterations=case["iterations"], scale=case["scale"])
    update = muon._update(jnp.array(recorded("muon")["gradient"]).T[None], config)
    np.testing.assert_allclose(update[0, :, 0], case["row"], rtol=0, atol=1e-4)


def test_muons_flags_have_megatrons_defaults():
    config = config_of(
        TINY, ROPE, "--optimizer dist_muon --muon-no-split-qkv --hybrid-layer-pattern M* --mamba-head-dim 4"
    )
    wanted = {"momentum": 0.9, "nesterov": False, "rms": 1, "coefficients": "quintic", "dtype": "bfloat16"}
    assert config.optimizer.muon == MuonConfig(**wanted, split="none", exclude=["mamba.up.weight"])


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("", "learned positions"),
        (f"{ROPE} --muon-scalar-optimizer lion", "--muon-scalar-optimizer"),
        (f"{ROPE} --muon-coefficient-type custom", "--muon-coefficient-type"),
        (f"{ROPE} --muon-tp-mode blockwise --tensor-model-parallel-size 2", "--muon-tp-mode"),
    ],
)
def test_a_muon_that_mxla_lacks_is_refused(more, message):
    with pytest.raises(InputError, match=message):
        config_of(TINY, "--optimizer muon", more)


@pytest.mark.parametrize(
    ("trained", "more", "message"),
    [
        ({}, "--tensor-model-parallel-size 2", "--muon-tp-mode blockwise"),
        ({"tensor_model_parallel_size": 2}, "", "size of 2"),
        ({"expert_tensor_parallel_size": 2}, "--no-load-optim", "--muon-tp-mode blockwise"),
        ({"muon_momentum": 0.95}, "", "--muon-momentum: muon_momentum is 0.95 there, and 0.9 here"),
        ({"muon_use_nesterov": True}, "", "--muon-nesterov"),
        ({"muon_split_qkv_per_head": True}, "", "--muon-split-qkv-per-head.*does not support"),
        ({"muon_split_mla_qkv": True}, "", "--muon-split-mla-qkv.*does not support"),
        ({"tensor_model_parallel_size": 2}, "--muon-tp-mode duplicated", None),
        ({"muon_momentum": 0.95}, "--muon-momentum 0.9", None),
        ({"tensor_model_parallel_size": 2, "muon_momentum": 0.95}, "--finetune", None),
    ],
    ids=str,
)
def test_muons_update_changes_only_on_request(trained, more, message, monkeypatch):
    source = open_model(RELEASES / "muon")
    source.saved_arguments |= trained
    monkeypatch.setattr("mxla.megatron.starting.open_model", lambda _: source)
    with pytest.raises(InputError, match=message) if message else contextlib.nullcontext():
        config_of(flags("llama_tp1"), MUON, ["--load", source.path], more)


def test_excluded_matrices_stay_with_adam():
    def with_adam(*endings):
        trainer = trainer_on(small({"optimizer.name": "muon", "optimizer.muon.exclude": endings}))
        return {key for key in trainer.state.optimizer.nu if "norm" not in key and "tokens" not in key}

    assert not with_adam()
    assert {key.split(".", 2)[-1] for key in with_adam("down.weight")} == {"mlp.down.weight"}
    with pytest.raises(InputError, match=r"exclude: router names no matrix"):
        with_adam("router")


def test_qk_clip_with_alpha_scales_the_heads_as_megatron_does():
    case = recorded("qk_clip")
    config = config_of(TINY, "--qk-clip --qk-clip-alpha 0.25 --group-query-attention --num-query-groups 2")
    assert (config.optimizer.qk_clip, config.optimizer.qk_clip_alpha) == (case["threshold"], case["alpha"])
    attention = Attention(distinct_specs(config.model)[0], nnx.Rngs(0))
    factors = attention.logit_factors(jnp.minimum(1, case["threshold"] / jnp.array(case["logits"])), case["alpha"])
    assert factors.keys() == {"qkv.weight"}
    np.testing.assert_allclose(factors["qkv.weight"].ravel(), case["factors"], rtol=1e-6)
