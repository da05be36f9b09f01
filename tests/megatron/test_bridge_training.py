"""A job that continues one of Megatron Bridge trains as its run_config.yaml says."""

import shutil

import pytest

from mxla import InputError
from mxla.formats.opening import open_model
from tests.megatron.jobs import config_of, flags
from tests.megatron.test_bridge import as_bridges
from tests.megatron.test_flags import assert_has
from tests.support import trainer_on

BF16 = {"_target_": "torch.bfloat16", "_call_": False}
TRAINING = {
    "model": {"bf16": True, "calculate_per_token_loss": True, "hidden_dropout": 0.2},
    "optimizer": {"lr": 1e-3, "min_lr": 1e-4, "adam_beta2": 0.95, "adam_eps": 1e-5, "clip_grad": 0.5}
    | {"exp_avg_dtype": BF16, "exp_avg_sq_dtype": BF16},
    "scheduler": {"start_weight_decay": 0.03, "end_weight_decay": 0.03, "weight_decay_incr_style": "constant"}
    | {"lr_decay_style": "cosine", "lr_warmup_iters": 4, "lr_decay_iters": 30},
    "train": {"train_iters": 40, "global_batch_size": 2, "micro_batch_size": 2, "iterations_to_skip": []},
    "ddp": {"grad_reduce_in_fp32": False},
    "rng": {"seed": 7},
    "dataset": {"random_seed": 42, "split": "8,2,0", "eod_mask_loss": True, "reset_attention_mask": True}
    | {"skip_getting_attention_mask_from_dataset": True},
}
SETTINGS = {
    "model.dropout": 0.2,
    "optimizer": {"beta2": 0.95, "epsilon": 1e-5, "clip_norm": 0.5, "weight_decay": 0.03, "schedule": "cosine"}
    | {"lr": 1e-3, "min_lr": 1e-4, "warmup_steps": 4, "decay_steps": 30},
    "precision": {"compute": "bfloat16", "moments": "bfloat16", "reduce": "bfloat16"},
    "train": {"seed": 42, "loss_average": "token", "steps": 40, "batch_size": 2},
    "data": {"split": "8,2,0", "mask_end_loss": True, "isolate_documents": False},
}
GO_ON = "--use-checkpoint-args --no-load-optim --mock-data"


def test_the_job_takes_bridges_training_and_resumes_without_its_checkpoint(tmp_path):
    step = as_bridges("llama_tp1", tmp_path, **TRAINING)
    words = ["--load", step.parent, "--save", tmp_path / "run"]
    config = config_of(GO_ON, words)
    assert_has(config, SETTINGS)
    assert "--adam-beta2=0.95" in config.checkpoint.megatron_flags
    trainer_on(config.override({"parallel.data": 1}), out=tmp_path / "run").save()
    shutil.rmtree(step.parent)
    assert_has(config_of(GO_ON, words), SETTINGS)
    assert_has(config_of(GO_ON, ["--load", tmp_path / "run"]), SETTINGS)
    assert config_of(GO_ON, words, "--adam-beta2 0.9").optimizer.beta2 == 0.9


def test_typed_flags_win_and_a_fine_tune_takes_no_training(tmp_path):
    words = ["--load", as_bridges("llama_tp1", tmp_path, **TRAINING)]
    typed = "--adam-beta2 0.999 --fp16 --seed 1234 --weight-decay 0.1 --lr-warmup-fraction 0.1"
    wanted = {"optimizer": {"beta2": 0.999, "weight_decay": 0.1, "warmup_steps": 3, "epsilon": 1e-5}}
    assert_has(config_of(GO_ON, words, typed), wanted | {"precision.compute": "float16", "train.seed": 1234})
    fine_tune = config_of(GO_ON, words, "--finetune --lr 1 --train-iters 3 --micro-batch-size 1")
    assert (fine_tune.optimizer.beta2, fine_tune.checkpoint.megatron_flags) == (0.999, ())


def test_the_routers_train_as_in_bridge(tmp_path):
    model = {"moe_z_loss_coeff": 0.001, "moe_expert_capacity_factor": 1.5, "moe_router_bias_update_rate": 0.0}
    step = as_bridges("moe_ep2", tmp_path, model | {"moe_input_jitter_eps": 0.1})
    found = config_of(
        flags("moe_ep2"), GO_ON, ["--load", step, "--global-batch-size", 2, "--micro-batch-size", 1]
    ).model.moe
    assert (found.z_loss, found.capacity, found.bias_rate, found.jitter) == (0.001, 1.5, 0, 0.1)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"optimizer": {"optimizer": "sgd"}}, "--optimizer: sgd"),
        ({"optimizer": {"apply_wd_to_qk_layernorm": True}}, "--apply-wd-to-qk-layernorm"),
        ({"optimizer": {"decoupled_weight_decay": False}}, "run_config.yaml: optimizer.decoupled_weight_decay"),
        ({"optimizer": {"adam_beta2": "high"}}, "run_config.yaml: adam_beta2 is 'high'"),
        ({"model": {"mtp_ce_loss_weight": 0.3}}, "--mtp-ce-loss-weight"),
        ({"dataset": {"dataloader_type": "cyclic"}}, "--dataloader-type: cyclic"),
    ],
)
def test_training_that_mxla_cannot_follow_stops_the_job_but_does_not_bar_the_weights(sections, message, tmp_path):
    step = as_bridges("llama_tp1", tmp_path, **sections)
    with pytest.raises(InputError, match=message):
        config_of(flags("llama_tp1"), GO_ON, ["--load", step])
    assert open_model(step).weights()
