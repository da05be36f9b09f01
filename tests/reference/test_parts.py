"""Rotary positions, schedules and FLOP counts against Megatron Core."""

import math

import numpy as np
import pytest

from mxla.config import schedules
from mxla.config.attention import RotaryConfig
from mxla.config.model import ModelConfig
from mxla.config.training import OptimizerConfig, TrainConfig
from mxla.kernels.rope import rotate
from mxla.layers.rotary import rotation
from mxla.models.flops import flops_per_token
from tests.reference.cases import (
    ROOT,
    folders,
    latent_settings,
    layer_pattern,
    read,
    rotary_settings,
    schedule_settings,
)

RATES = read(ROOT / "schedules/lr_wd.json")
FLOPS = read(ROOT / "flops/flops.json")


@pytest.mark.parametrize("folder", folders("rotary"), ids=lambda path: path.name)
def test_rotary_matches_megatron(folder):
    case, expected = read(folder / "case.json"), read(folder / "expected.npz")
    config, latent = RotaryConfig(**rotary_settings(case["options"])), case["multi_latent_attention"]
    x = expected["x"].swapaxes(0, 1)
    tables = rotation(case["offset"] + np.arange(x.shape[1])[None], case["options"]["kv_channels"], config)
    y = rotate(x, tables, interleaved=config.interleaved or latent)
    if latent:  # Megatron then writes the pairs as two halves, for queries and keys alike.
        y = np.concatenate([y[..., 0::2], y[..., 1::2]], axis=-1)
    np.testing.assert_allclose(y.swapaxes(0, 1), expected["y"], rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", RATES)
def test_learning_rate_and_weight_decay_match_megatron(name):
    case = RATES[name]
    batch = math.gcd(*(value for key, value in case["options"].items() if key.endswith("_steps")))
    config = OptimizerConfig(**schedule_settings(case["options"], batch))
    for field, schedule in {"lr": schedules.learning_rate, "weight_decay": schedules.weight_decay}.items():
        found = [schedule(config, samples, batch, batch) for samples in case["num_steps"]]
        np.testing.assert_allclose(found, case[field], rtol=1e-9)


@pytest.mark.parametrize("case", read(ROOT / "schedules/batch_rampup.json"))
def test_batch_size_ramp_matches_megatron(case):
    ramp = dict(zip(("start", "increment", "samples"), case["options"]["rampup_batch_size"], strict=True))
    config = TrainConfig(batch_size=case["options"]["global_batch_size"], rampup=ramp, steps=len(case["batch_size"]))
    assert [schedules.batch_size(config, samples) for samples in case["consumed_samples"]] == case["batch_size"]
    assert schedules.run_samples(config) == sum(case["batch_size"])


@pytest.mark.parametrize("name", FLOPS)
def test_flops_match_megatron(name):
    case = FLOPS[name]
    args = case["args"]
    config = ModelConfig(
        layers=args["num_layers"],
        width=args["hidden_size"],
        heads=args["num_attention_heads"],
        kv_heads=args["num_query_groups"],
        head_size=args["kv_channels"],
        mlp_width=args["ffn_hidden_size"],
        vocab_size=args["padded_vocab_size"],
        activation="swiglu" if args["swiglu"] else "gelu",
    )
    parts = latent_settings(args) if args.get("multi_latent_attention") else {}
    if "hybrid_layer_pattern" in args:
        names = {"state": "state_dim", "head_size": "head_dim", "groups": "num_groups", "heads": "num_heads"}
        parts = {"pattern": args["hybrid_layer_pattern"], "mamba": {k: args[f"mamba_{x}"] for k, x in names.items()}}
    if "num_experts" in args:
        parts["moe"] = {
            "experts": args["num_experts"],
            "top_k": args["moe_router_topk"],
            "width": args["moe_ffn_hidden_size"],
            "shared_width": args.get("moe_shared_expert_intermediate_size"),
            "pattern": layer_pattern(args["moe_layer_freq"]),
        }
    config = ModelConfig(**config.model_dump() | parts | {"mtp_layers": args.get("mtp_num_layers", 0)})
    step = flops_per_token(config, args["seq_length"]) * args["seq_length"] * case["batch_size"]
    assert step == pytest.approx(case["flops_per_step"], rel=1e-12)
