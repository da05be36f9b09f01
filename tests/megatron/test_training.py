"""Jobs that train, and that go on from Megatron's checkpoints."""

import json
import shutil

import numpy as np
import pytest

import mxla
from mxla import InputError
from mxla.api.megatron import run
from mxla.megatron.translation import Translation
from tests.commands import mxla_command
from tests.megatron.jobs import config_of, contents, flags, peer, saved
from tests.megatron.test_flags import job
from tests.support import assert_identical, exhaustive_except, set_weights, small, trainer_on, weights

SMALLER = """--hidden-size 32 --ffn-hidden-size 32 --num-attention-heads 8 --kv-channels 4 --seq-length 16
--tokenizer-type NullTokenizer --vocab-size 99 --make-vocab-size-divisible-by 16 --micro-batch-size 1 --eval-iters 1
--global-batch-size 8 --log-interval 1 --exit-interval 2 --lr-decay-style constant --wandb-project= """
BY_SAMPLES = "--train-samples 80 --lr-decay-samples 70 --lr-warmup-samples 3 "
SHRUNK = {
    "gpt3_175b": "--num-layers 2 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --train-iters 9 "
    "--rampup-batch-size 4 4 4 --initial-loss-scale 1024",
    "llama3_8b_fp8": BY_SAMPLES + "--num-layers 1",
    "mixtral_8x7b": "--num-layers 1 --pipeline-model-parallel-size 1 --train-iters 9",
    "mamba_hybrid_800m": BY_SAMPLES + "--hybrid-layer-pattern M*- --mamba-head-dim 8 --mamba-state-dim 4",
    "mamba_hybrid_800m_ratios": BY_SAMPLES + "--num-layers 2 --mamba-head-dim 8 --mamba-state-dim 4",
    "deepseek_v3": BY_SAMPLES + "--num-layers 2 --moe-layer-freq [0,1] --num-experts 16 --moe-ffn-hidden-size 8 "
    "--moe-shared-expert-intermediate-size 8 --q-lora-rank 8 --kv-lora-rank 8 --qk-head-dim 4 --v-head-dim 4 "
    "--qk-pos-emb-head-dim 4",
}


@pytest.mark.parametrize("name", exhaustive_except(SHRUNK, "llama3_8b_fp8"))
def test_a_real_job_trains_when_it_is_shrunk(name, prefixes, tmp_path):
    places = ["--data-path", prefixes[0], "--save", tmp_path / "run", "--load", tmp_path / "run"]
    run(Translation(list(map(str, [*job(name), *(SMALLER + SHRUNK[name]).split(), *places]))))
    rows = mxla.Run(tmp_path / "run").metrics
    assert [row["step"] for row in rows] == [1, 2] and all(4 < row["loss"] < 6 and row["grad_norm"] > 0 for row in rows)


@pytest.mark.slow
def test_a_job_moves_in_mid_run_and_follows_megatrons_losses(prefixes, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    folder = shutil.copytree(saved("llama_tp1"), tmp_path / "job")
    before, words = contents(folder), flags("llama_tp1", "--mock-data")
    words += [
        "--data-path",
        2,
        prefixes[0],
        1,
        prefixes[1],
        "--split",
        "97,3,0",
        "--eod-mask-loss",
        "--log-interval",
        1,
    ]
    words += ["--decoupled-lr", 3e-3, "--decoupled-min-lr", 2e-4, "--load", folder, "--save", folder]
    words += ["--tensor-model-parallel-size", 2, "--exit-interval", 30]
    for last in (30, 40):
        result = mxla_command("megatron", *words)
        assert result.returncode == 0 and f"saved step {last}" in result.stderr, result.stderr
    rows, wanted = (
        mxla.Run(tmp_path / "job-mxla").metrics,
        json.loads(peer("train", folder / "iter_0000020", *prefixes)),
    )
    assert [row["step"] for row in rows] == list(range(21, 41)) and contents(folder) == before
    np.testing.assert_allclose([row["loss"] for row in rows], wanted, rtol=0, atol=1e-5)


def loading(name, *more):
    return config_of(flags(name), ["--load", saved(name)], *more).override({"parallel.data": 1})


@pytest.mark.parametrize(
    ("name", "more", "step", "message"),
    [
        ("llama_tp1", "--no-load-optim", 20, "fresh optimizer"),
        (
            "llama_tp2",
            "--finetune --tensor-model-parallel-size 1 --rotary-base 9",
            0,
            "keeps the checkpoint's 256 rows",
        ),
    ],
)
def test_what_is_not_carried_over_is_said(name, more, step, message, caplog):
    trainer = trainer_on(loading(name, more))
    assert trainer.steps_done == step and trainer.state.optimizer.count == 0 and message in caplog.text


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--ffn-hidden-size 8 --norm-epsilon 1", r"(?s)\(--ffn-hidden-size\) is 40 in the .* 8 by.*--norm-epsilon"),
        ("--vocab-size 200", "128 rows of embedding, but the tokenizer has 201"),
        ("--lr 1", "max_lr is 0.001 there and 1.0 here"),
        ("--global-batch-size 4 --override-opt_param-scheduler", "consumed 40 samples in 20 steps, .* 80"),
        ("--ckpt-step 10", "iter_0000010"),
        ("--load missing --exit-on-missing-checkpoint", "holds no checkpoint"),
    ],
)
def test_a_checkpoint_that_disagrees_with_the_flags_is_refused(more, message):
    with pytest.raises(InputError, match=message):
        trainer_on(loading("llama_tp1", more))


def test_the_model_and_the_schedule_can_come_from_the_checkpoint():
    others = "--hidden-size 8 --lr 1 --use-checkpoint-args --use-checkpoint-opt_param-scheduler"
    assert loading("llama_tp1", others) == loading("llama_tp1")
    assert loading("llama_tp1", "--use-checkpoint-args --moe-use-upcycling --num-experts 4").model.moe.experts == 4
    assert loading("llama_tp1", "--lr 1 --override-opt_param-scheduler").optimizer.lr == 1


def test_a_run_takes_over_from_one_of_ours(tmp_path):
    config = config_of(flags("llama_tp1"), "--num-layers 1").override({"parallel.data": 1})
    first = trainer_on(config, out=tmp_path / "first")
    first.step()
    first.save()
    second = config_of(flags("llama_tp1"), "--num-layers 1 --load", [tmp_path / "first"])
    second = trainer_on(second.override({"parallel.data": 1}))
    assert first.step()["step"] == second.step()["step"] == 2
    assert_identical(weights(second), weights(first))
    again = flags("llama_tp1"), "--num-layers 1 --lr 0.5", ["--load", tmp_path / "first", "--save", tmp_path / "first"]
    kept = config_of(*again, "--use-checkpoint-opt_param-scheduler --hidden-size 8 --use-checkpoint-args --ckpt-step 1")
    assert (kept.optimizer, kept.model.width, kept.checkpoint.resume_step) == (config.optimizer, 24, 1)
    for more, message in (("", "max_lr is 0.001 there and 0.5 here"), ("--ckpt-step 5", "no --ckpt-step 5")):
        with pytest.raises(InputError, match=message):
            config_of(*again, more)


@pytest.mark.parametrize("origin", ["megatron", "mxla"])
def test_a_requeued_command_resumes_although_it_names_the_step_that_it_began_from(origin, tmp_path):
    load = shutil.copytree(saved("llama_tp1"), tmp_path / "megatron")
    began = 20

    def trainer_of(*more, out):
        config = config_of(flags("llama_tp1"), ["--load", load, "--save", out], *more)
        return trainer_on(config.override({"parallel.data": 1}), out=out)

    def train_one_step(*more, out):
        trainer = trainer_of(*more, out=out)
        step = trainer.step()["step"]
        trainer.save()
        return step

    if origin == "mxla":
        began = train_one_step(out=tmp_path / "first")
        load = tmp_path / "first"
    steps = [train_one_step(f"--ckpt-step {began}", out=tmp_path / "run") for _ in range(3)]
    assert steps == [began + 1, began + 2, began + 3]
    with pytest.raises(InputError, match="no --ckpt-step 10"):
        trainer_of("--ckpt-step 10", out=tmp_path / "run")


def test_random_routing_spreads_the_load_of_a_router_that_would_not():
    trainer = trainer_on(small({"model": {"layers": 1, "moe": {"experts": 4, "top_k": 1, "random_routing": True}}}))
    arrays = weights(trainer)
    set_weights(
        trainer, arrays | {"layers.0.moe.router": 0 * arrays["layers.0.moe.router"]}
    )  # All would go to the first.
    counts = np.asarray(trainer.step()["expert_tokens"])
    assert counts.min() > 0.7 * counts.mean() and np.abs(weights(trainer)["layers.0.moe.router"]).min() > 0
