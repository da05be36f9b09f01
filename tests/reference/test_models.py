"""Whole models against Megatron Core, through the real train step."""

import collections
import math
import re

import numpy as np
import pytest

from mxla import Config, Trainer
from tests.reference.cases import folders, latent_settings, moe_settings, read, rotary_settings, schedule_settings
from tests.reference.test_router import LOSSES
from tests.support import exhaustive, logical, set_weights, weights

_NAMES = {
    r"embedding\.word_embeddings": "embedding.tokens",
    r"embedding\.position_embeddings\.weight": "embedding.positions",
    r"output_layer": "head.tokens",
    r"decoder\.final_layernorm": "head.norm",
    r"decoder\.": "",
    r"mtp\.layers": "mtp",
    r"transformer_layer\.": "",
    r"final_layernorm": "head.norm",
    r"enorm": "input.token_norm",
    r"hnorm": "input.hidden_norm",
    r"eh_proj": "input.join",
    r"linear_q_proj": "q",
    r"linear_(\w+_(up|down))_proj": r"\1",
    r"router\.weight": "router",
    r"router\.expert_bias": "router_bias",
    r"shared_experts\.gate_weight": "shared_gate.weight",
    r"shared_experts": "shared",
    r"input_layernorm": "attention.norm",
    r"pre_mlp_layernorm": "mlp.norm",
    r"self_attention": "attention",
    r"linear_qkv": "qkv",
    r"linear_proj": "out",
    r"_layernorm": "_norm",
    r"linear_fc1": "up",
    r"linear_fc2": "down",
}


def translate(arrays, like):
    """Megatron's [out, in] matrices hold their fused parts in our order."""
    ours, experts = {}, collections.defaultdict(dict)
    for name, array in arrays.items():
        for pattern, replacement in _NAMES.items():
            name = re.sub(pattern, replacement, name)
        if name.partition(".mlp.")[0] + ".moe.router" in like:
            name = name.replace(".mlp.", ".moe.")
        if expert := re.fullmatch(r"(.*\.experts)\.local_experts\.(\d+)\.(\w+)\.(weight|bias)", name):
            experts[f"{expert[1]}.{expert[3]}" + "_bias" * (expert[4] == "bias")][int(expert[2])] = array.T
        else:
            ours[name] = array.T if name.startswith(("layers", "mtp")) else array
    ours |= {name: np.stack([parts[n] for n in sorted(parts)]) for name, parts in experts.items()}
    assert ours.keys() == like.keys()
    return {name: array.reshape(like[name].shape) for name, array in ours.items()}


def config_of(case, parallel):
    layers, model, optimizer, run = (case[name] for name in ("config", "model", "optimizer", "run"))
    batch_size = run["micro_batch_size"] * run["num_microbatches"]
    activations = {
        ("silu", True): "swiglu",
        ("gelu", True): "geglu",
        ("gelu", False): "gelu",
        ("squared_relu", False): "squared_relu",
    }
    positions = {"positions": "learned", "max_positions": model["max_sequence_length"]}
    if model["position_embedding_type"] == "rope":
        positions = {"rotary": rotary_settings(layers | model)}
    settings = {
        "model": {
            "layers": layers["num_layers"],
            "width": layers["hidden_size"],
            "heads": layers["num_attention_heads"],
            "kv_heads": layers["num_query_groups"],
            "head_size": layers["kv_channels"],
            "mlp_width": layers["ffn_hidden_size"],
            "vocab_size": model["vocab_size"],
            "norm": {"LayerNorm": "layer", "RMSNorm": "rms"}[layers["normalization"]],
            "norm_epsilon": layers["layernorm_epsilon"],
            "zero_centered_norm": layers.get("layernorm_zero_centered_gamma", False),
            "activation": activations[layers["activation"], layers["gated_linear_unit"]],
            "bias": layers["add_bias_linear"],
            "qkv_bias": layers["add_qkv_bias"],
            "qk_norm": layers["qk_layernorm"],
            "window": layers["window_size"][0] + 1 if layers.get("window_size") else None,
            "tied_head": model["share_embeddings_and_output_weights"],
            **positions,
        },
        "data": {"isolate_documents": run["packed"]},
        "train": {
            "steps": run["steps"],
            "seq_len": run["seq_length"],
            "batch_size": batch_size,
            "micro_batch_size": run["micro_batch_size"],
            "loss_average": "token" if layers["calculate_per_token_loss"] else "microbatch",
        },
        "optimizer": schedule_settings(case["scheduler"], batch_size)
        | {
            "beta1": optimizer["adam_beta1"],
            "beta2": optimizer["adam_beta2"],
            "epsilon": optimizer["adam_eps"],
            "clip_norm": optimizer["clip_grad"],
        },
        "parallel": {"data": 1},
    }
    if layers.get("multi_latent_attention"):
        rotary = {"base": layers["rotary_base"], "interleaved": True}
        if layers["rope_type"] == "yarn":
            rotary = rotary_settings(layers | {"rotary_interleaved": True})
        settings["model"] |= latent_settings(layers) | {"rotary": rotary}
    if layers.get("num_moe_experts"):
        settings["model"]["moe"] = moe_settings(layers)
    if layers.get("mtp_num_layers"):
        settings["model"] |= {"mtp_layers": layers["mtp_num_layers"], "mtp_loss": layers["mtp_loss_scaling_factor"]}
    if parallel:
        tensor = math.gcd(2, layers["num_query_groups"], layers["ffn_hidden_size"], run["seq_length"])
        fsdp = math.gcd(2, run["num_microbatches"], layers["hidden_size"])
        settings["parallel"] = {"data": math.gcd(2, run["num_microbatches"] // fsdp), "fsdp": fsdp, "tensor": tensor}
        if layers.get("num_moe_experts"):
            settings["parallel"]["expert"] = math.gcd(tensor * fsdp, layers["num_moe_experts"])
    return Config.from_settings(settings)


def batches_of(folder, run):
    stored = read(folder / "batches.npz")
    for step in range(run["steps"]):
        batch = {name: stored[name][step] for name in ("tokens", "labels", "loss_mask")}
        batch["padding"] = np.zeros_like(batch["tokens"])
        if run["packed"]:
            ends = batch["tokens"] == run["eod"]
            batch["documents"] = ends.cumsum(axis=1) - ends
        yield batch


def token_losses(logits, labels):
    logits = np.asarray(logits, np.float64)
    return np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, labels[..., None], -1)[..., 0]


def on_a_mesh(folder):
    return (folder, True) if folder.name in ("gpt3_packed", "mixtral") else exhaustive(folder, True)


@pytest.mark.parametrize(
    ("folder", "parallel"),
    [(folder, False) for folder in folders("models")] + [on_a_mesh(folder) for folder in folders("models")],
    ids=lambda x: getattr(x, "name", "mesh" if x else "one_device"),
)
def test_logits_gradients_and_every_step_match_megatron(folder, parallel):
    case, expected = read(folder / "case.json"), read(folder / "expected.npz")
    config, batches = config_of(case, parallel), list(batches_of(folder, case["run"]))
    trainer = Trainer(config, batches=batches)
    like = weights(trainer)
    set_weights(trainer, translate(read(folder / "weights.npz"), like))

    def logits():
        positions = read(folder / "batches.npz")["position_ids"][0]
        return trainer.model(batches[0]["tokens"], positions=positions, documents=batches[0].get("documents"))

    np.testing.assert_allclose(logits(), expected["logits"], rtol=0, atol=3e-5)

    rows = [trainer.step()]
    # After one step, Adam's first moment is the clipped gradient times 1 - beta1.
    factor = (1 - config.optimizer.beta1) * min(1, config.optimizer.clip_norm / (float(rows[0]["grad_norm"]) + 1e-6))
    moments = logical(trainer, trainer.state.optimizer.mu)
    for name, gradient in translate(read(folder / "grads.npz"), moments).items():
        np.testing.assert_allclose(moments[name] / factor, gradient, rtol=0, atol=2e-6, err_msg=name)

    rows += [trainer.step() for _ in batches[1:]]
    for name, tolerance in {"lr": 1e-9, "loss": 5e-5, "grad_norm": 3e-4}.items():
        np.testing.assert_allclose(
            [float(row[name]) for row in rows], expected[name], rtol=0, atol=tolerance, err_msg=name
        )
    routed = np.flatnonzero(config.model.routed_layers + config.model.routed_layers[-1:] * config.model.mtp_layers)
    for theirs, ours in (LOSSES | {"mtp_loss": "mtp_loss"}).items():
        if theirs in expected:
            wanted = expected[theirs] if ours == "mtp_loss" else expected[theirs][:, routed]
            np.testing.assert_allclose([row[ours] for row in rows], wanted, rtol=0, atol=5e-5, err_msg=ours)
    if "final_expert_bias" in expected:
        biases = [x for name, x in sorted(weights(trainer).items()) if name.endswith("router_bias")]
        np.testing.assert_allclose(biases, expected["final_expert_bias"], rtol=0, atol=1e-6)
    np.testing.assert_allclose(
        token_losses(logits(), batches[0]["labels"]), expected["final_token_loss"], rtol=0, atol=2e-3
    )
