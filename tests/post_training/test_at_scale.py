"""The objectives in the planner, compiled for H100s, and in jobs of several processes."""

import math
import re

import pytest

import mxla
from benchmarks.post_training import FOR_H100S, phases_gib
from mxla.cluster.gpus import GPUS
from mxla.planning.aot_compile import compile_for
from tests.cluster.test_processes import launch
from tests.post_training.support import LENGTH, pairs, prompts, saved_rows
from tests.support import mesh, needs_cuda_wheels, small, trainer_on

# What `phases_gib` gives for the train step.
COMPILED_GIB = {"DPO": 49.2, "DPO with LoRA": 29.2, "Distillation from llama3-70b": 67.8, "GRPO with a KL term": 49.2}


def planned(settings):
    fixed = {"parallel": {"fsdp": 8}, "train": {"micro_batch_size": 1, "recompute": "none"}}
    return mxla.plan("llama3-8b", gpus="8xH100", overrides=fixed | settings)


@pytest.mark.parametrize("name", FOR_H100S)
def test_the_planner_counts_what_an_objective_adds(name):
    plan = planned(FOR_H100S[name])
    plain = planned({key: value for key, value in FOR_H100S[name].items() if key == "lora.rank"})
    (layout,), (without,) = plan["layouts"][:1], plain["layouts"][:1]
    assert layout["memory_gib"] == pytest.approx(COMPILED_GIB[name], rel=0.1)
    assert layout["step_seconds"] > 1.25 * without["step_seconds"]
    assert ("include GRPO's sampling" in str(plan)) == name.startswith("GRPO")


def test_the_planner_counts_the_sampling():
    """Each GPU has one group of 8, whose every new token reads 16 GB of weights and 128 KiB for each cached token."""
    sizes = {"train.seq_len": 2048, "train.batch_size": 64}
    grpo, plain = (planned(sizes | x)["layouts"][0]["step_seconds"] for x in ({"train.objective": "grpo"}, {}))
    least = 512 * (16.06e9 + 8 * 1792 * 2**17) / 3.35e12
    assert grpo - plain == pytest.approx(least / 0.53, rel=0.02)


def best_for_grpo(preset, gpus, **settings):
    return mxla.plan(preset, gpus=gpus, overrides={"train.objective": "grpo"} | settings)["layouts"][0]


def test_the_planner_counts_an_engines_all_reduces():
    """Over PCIe, each of 64 blocks sends 7/8 of 4,096 bfloat16 values twice, for every token of every completion."""
    sizes = {"lora": {"rank": 8}, "train": {"batch_size": 512, "seq_len": 1024}}
    grpo = best_for_grpo("llama3-8b", "8xL40S", **sizes, grpo={"tensor": 8})
    plain = mxla.plan("llama3-8b", gpus="8xL40S", overrides=sizes)["layouts"][0]
    sent = 64 * 2 * 7 / 8 * 4096 * 2 * 512 * 512
    reading = 512 * (16.06e9 + 512 * 768 * 2**17) / 8 / (0.53 * GPUS["L40S"].memory_gbps * 1e9)
    assert grpo["step_seconds"] - plain["step_seconds"] > reading + sent / (GPUS["L40S"].peer_gbps * 1e9)


def test_the_plan_names_each_part_of_the_memory():
    settings = {"train.objective": "grpo", "lora.rank": 8, "train.batch_size": 56, "train.seq_len": 1024}
    text = str(mxla.plan("llama3-70b", gpus="7xH200", overrides=settings))
    assert " w+o+g+a+s+l+roll " in text and "scratch, logits and rollouts" in text
    assert "grpo.tensor" in text and "offload.optimizer" not in text


def test_the_planner_counts_recurrent_states():
    """Each of 48 layers reads and writes 32 x 64 x 128 float32 values for each new token."""
    layout = best_for_grpo("mamba2-370m", "1xH100", train={"batch_size": 256, "seq_len": 512})
    assert 1 < layout["step_seconds"] / (512 * 256 * 2 * 48 * 32 * 64 * 128 * 4 / 3.35e12 / 0.53) < 1.3


def test_the_planner_has_the_engines_that_a_run_would_have():
    lora = {"lora": {"rank": 8}, "train": {"batch_size": 56, "seq_len": 1024}}
    assert not best_for_grpo("llama3-70b", "7xH200", **lora)["fits"]  # Its 8 KV heads allow only engines of one GPU.
    by_default, given = (best_for_grpo("llama3-8b", "8xRTX-4090", **lora, grpo=x) for x in ({}, {"tensor": 4}))
    assert by_default["fits"] and by_default["step_seconds"] == given["step_seconds"]


@pytest.mark.parametrize(
    ("gpus", "grpo", "message"),
    [
        (8, {"tensor": 3}, "must divide"),
        (16, {"tensor": 16}, "does not suit"),
        (8, {"max_new_tokens": 9000}, "no room"),
    ],
)
def test_the_planner_refuses_engines_that_a_run_would_refuse(gpus, grpo, message):
    with pytest.raises(mxla.InputError, match=message):
        best_for_grpo("llama3-8b", f"{gpus}xH100", grpo=grpo)


@pytest.mark.exhaustive
@needs_cuda_wheels
@pytest.mark.parametrize("name", FOR_H100S)
def test_each_method_fits_for_llama3_8b_on_8_h100s(name):
    phases = phases_gib(FOR_H100S[name])
    assert max(phases.values()) < 72 and phases["train step"] == pytest.approx(COMPILED_GIB[name], rel=0.03)


@pytest.mark.exhaustive
@needs_cuda_wheels
@pytest.mark.parametrize(
    "settings", [{"train.objective": "dpo"}, {"train.objective": "distill", "distill.teacher": "llama3.2-1b"}], ids=str
)
def test_no_array_holds_all_logits(settings):
    train = {"seq_len": 8192, "batch_size": 2, "micro_batch_size": 2}
    config = mxla.Config.load("llama3.2-1b", {"model.layers": 1, "train": train} | settings)
    shapes = re.findall(r"\w\[([\d,]+)\]", compile_for(config, 1)[1].as_text())
    largest = max(math.prod(map(int, shape.split(","))) for shape in shapes)
    assert largest < 2 * 8192 * config.model.vocabulary / 3


@pytest.mark.exhaustive
@pytest.mark.parametrize(("objective", "tensor"), [("grpo", 1), ("grpo", 2), ("dpo", None), ("distill", 2)])
def test_two_processes_give_the_metrics_of_one(objective, tensor, tmp_path):
    model = {"model.layers": 1}
    settings = {"train": {"objective": objective, "steps": 2, "batch_size": 6, "seq_len": 64}, "eval.every": 2}
    rows = {"grpo": prompts(12), "dpo": pairs(12), "distill": [row["prompt"] * 9 for row in prompts(12)]}[objective]
    settings["data"] = {"paths": saved_rows(tmp_path, rows), "validation_fraction": 0.25}
    if objective == "grpo":
        model["model.moe"] = {"experts": 4, "top_k": 2, "width": 8}
        settings["grpo"] = {"reward": LENGTH, "group_size": 2, "max_new_tokens": 5, "iterations": 2}
    if objective == "distill":
        settings["distill.teacher"] = trainer_on(small({"train.seed": 1})).model.save(tmp_path / "teacher")
    config = small(model, settings)
    alone = mxla.train(config, out=tmp_path / "alone").metrics
    own = {f"{objective}.tensor": tensor} if tensor else {}
    (tmp_path / "run.yaml").write_text(config.override(mesh(fsdp=2) | own).to_yaml())
    done = launch(2, "train", tmp_path / "run.yaml", "--out", tmp_path / "shared")
    assert done.returncode == 0, done.stderr
    for found, wanted in zip(mxla.Run(tmp_path / "shared").metrics, alone, strict=True):
        for name in {"loss", "grad_norm", "reward", "eval_reward", "eval_loss"} & wanted.keys():
            assert found[name] == pytest.approx(wanted[name], rel=1e-3, abs=1e-5), name
