"""Every setting has an effect. A new setting fails here until it has a case."""

import functools

import numpy as np
import pytest

import mxla
from mxla.config import schedules
from mxla.config.root import fields
from mxla.data.sampling.datasets import Datasets
from mxla.data.tokenizers.special_tokens import with_special_tokens
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.kernels.target import Target
from mxla.runtime.xla_options import compiler_options
from mxla.sharding.layout import Layout
from mxla.training.train_step import TrainStep
from tests.support import small

LLAMA3 = {"model.rotary": {"scaling": "llama3", "factor": 8, "original_positions": 256}}
YARN = {"model.rotary": {"scaling": "yarn", "factor": 8, "original_positions": 4096}, "model.head_size": 32}
RAMP = {"train.rampup": {"start": 8, "increment": 8, "samples": 40}}
LORA = {"lora.rank": 2}
ONE = {"model.layers": 1}
LATENT = ONE | {"model": {"latent.kv_rank": 6, "latent.rotary_size": 4, "kv_heads": None, "qk_norm": True}}
MOE = ONE | {"model.moe": {"experts": 8, "score": "sigmoid", "bias": True, "shared_width": 4, "capacity": 1}}
GROUPED, SPREAD = MOE | {"model.moe.groups": 2}, MOE | {"parallel": {"data": 2, "expert": 2}}
MAMBA = ONE | {"model": {"pattern": "M", "mamba": {"head_size": 6, "groups": 2, "state": 4}}}
RATIOS = MAMBA | {"model.pattern": None, "model.layers": 2, "model.mlp_ratio": 0}
STAGED = {"model.layers": 4, "parallel.pipeline": 2}
FP8, DELAYED = ({"precision": {"compute": "fp8", "fp8.recipe": x}} for x in ("current", "delayed"))
FLOAT16, MUON = ONE | {"precision.compute": "float16"}, ONE | {"optimizer.name": "muon"}
BERT, T5 = ONE | {"model.bert.token_types": 2}, ONE | {"model": {"encoder.layers": 1, "positions": "relative"}}
RETRO = ONE | {"model.retro": {"chunk": 4, "encoder_layers": 1}}
VISION = ONE | {"model.vision": {"layers": 1, "width": 8, "heads": 2, "image_size": 4, "patch": 2, "image_token": 9}}
RADIO = VISION | {"model.vision.form": "radio"}
WSD, MOVING = {"optimizer.schedule": "wsd"}, {"optimizer.final_weight_decay": 0.3}

# Setting: (its other value, the settings that it needs).
IN_THE_PROGRAM = {
    "model.layers": (3, {}),
    "model.width": (16, {}),
    "model.heads": (4, {}),
    "model.kv_heads": (2, {}),
    "model.head_size": (8, {}),
    "model.mlp_width": (8, {}),
    "model.vocab_size": (258, {}),
    "model.norm": ("layer", {}),
    "model.zero_centered_norm": (True, {}),
    "model.norm_epsilon": (1e-3, {}),
    "model.qk_norm": (True, {}),
    "model.activation": ("geglu", {}),
    "model.bias": (True, {}),
    "model.qkv_bias": (True, {}),
    "model.mlp_bias": (True, {}),
    "model.positions": ("none", {}),
    "model.max_positions": (30, {"model": {"positions": "learned", "max_positions": 20}}),
    "model.rotary.base": (500, {}),
    "model.rotary.fraction": (0.7, {}),
    "model.rotary.interleaved": (True, {}),
    "model.rotary.scaling": ("yarn", LLAMA3),
    "model.rotary.factor": (4, LLAMA3),
    "model.rotary.original_positions": (512, LLAMA3),
    "model.rotary.low_frequency_factor": (1.5, LLAMA3),
    "model.rotary.high_frequency_factor": (3, LLAMA3),
    "model.rotary.beta_fast": (8, YARN),
    "model.rotary.beta_slow": (4, YARN),
    "model.rotary.mscale": (0.5, YARN),
    "model.rotary.mscale_all_dim": (0.5, YARN),
    "model.latent.kv_rank": (8, LATENT),
    "model.latent.q_rank": (8, LATENT),
    "model.latent.rotary_size": (2, LATENT),
    "model.latent.value_size": (4, LATENT),
    "model.latent.norm_epsilon": (1e-3, LATENT),
    "model.moe.experts": (4, MOE),
    "model.moe.top_k": (3, MOE),
    "model.moe.width": (8, MOE),
    "model.moe.dense_layers": (1, MOE | {"model.layers": 2}),
    "model.moe.pattern": ([0, 1], MOE | {"model.layers": 2}),
    "model.moe.shared_width": (8, MOE),
    "model.moe.shared_gate": (True, MOE),
    "model.moe.score": ("sinkhorn", MOE | {"model.moe.bias": False}),
    "model.moe.normalize": (False, MOE),
    "model.moe.scale": (2, MOE),
    "model.moe.groups": (2, MOE),
    "model.moe.top_groups": (2, GROUPED),
    "model.moe.group_score": (3, GROUPED),
    "model.moe.bias": (False, MOE),
    "model.moe.bias_rate": (0.1, MOE),
    "model.moe.balance_loss": (0.1, MOE),
    "model.moe.sequence_balance_loss": (0.1, MOE),
    "model.moe.z_loss": (0.1, MOE),
    "model.moe.jitter": (0.1, MOE),
    "model.moe.random_routing": (True, MOE),
    "model.moe.capacity": (2, MOE),
    "model.moe.drop": ("position", MOE),
    "model.moe.precision": ("float64", MOE),
    "model.pattern": ("-*", {}),
    "model.attention_ratio": (0.5, RATIOS),
    "model.mlp_ratio": (0.5, RATIOS),
    "model.mamba.heads": (4, MAMBA),
    "model.mamba.head_size": (4, MAMBA),
    "model.mamba.groups": (4, MAMBA),
    "model.mamba.state": (5, MAMBA),
    "model.mamba.conv_width": (1, MAMBA),
    "model.mamba.conv_bias": (False, MAMBA),
    "model.mamba.bias": (True, MAMBA),
    "model.mamba.chunk": (8, MAMBA),
    "model.mtp_layers": (1, ONE),
    "model.mtp_loss": (0.3, ONE | {"model.mtp_layers": 1}),
    "model.attention_scale": (1, {}),
    "model.head_bias": (True, {}),
    "model.head_scale": (2, {}),
    "model.bert.token_types": (3, BERT),
    "model.bert.sentence_order": (False, BERT),
    "model.bert.post_norm": (True, BERT),
    "model.encoder.layers": (2, T5),
    "model.encoder.seq_len": (8, T5),
    "model.encoder.buckets": (8, T5),
    "model.encoder.max_distance": (20, T5),
    "model.retro.chunk": (5, RETRO),
    "model.retro.neighbours": (1, RETRO),
    "model.retro.encoder_layers": (2, RETRO),
    "model.retro.layers": (0, RETRO | {"model.layers": 2}),
    "model.vision.layers": (2, VISION),
    "model.vision.width": (4, VISION),
    "model.vision.heads": (1, VISION),
    "model.vision.mlp_width": (4, VISION),
    "model.vision.form": ("siglip", VISION),
    "model.vision.registers": (2, RADIO),
    "model.vision.activation": ("quick_gelu", VISION),
    "model.vision.norm_epsilon": (1e-3, VISION),
    "model.vision.image_size": (6, VISION),
    "model.vision.patch": (1, VISION),
    "model.vision.grid": (3, VISION),
    "model.vision.dropped_tokens": (0, VISION),
    "model.vision.pixel_shuffle": (True, VISION),
    "model.vision.projector_bias": (False, VISION),
    "model.vision.mean": ([0, 0, 1], VISION),
    "model.vision.std": ([1, 1, 2], VISION),
    "model.vision.tiles": (2, VISION),
    "model.vision.images": (2, VISION),
    "model.vision.image_token": (8, VISION),
    "train.frozen": ("encoder", VISION),
    "parallel.vision_tensor": (1, VISION | {"parallel.tensor": 2}),
    "kernels.encoder": ("pallas", VISION),
    "model.window": (3, {}),
    "model.tied_head": (True, {}),
    "model.dropout": (0.1, {}),
    "model.attention_dropout": (0.1, {}),
    "data.isolate_documents": (False, {}),
    "train.seq_len": (10, {}),
    "train.batch_size": (12, {}),
    "train.micro_batch_size": (12, {}),
    "train.seed": (1, {"model.dropout": 0.1}),
    "train.recompute": ("full", {}),
    "train.scan_layers": (False, {}),
    "optimizer.beta1": (0.8, {}),
    "optimizer.beta2": (0.8, {}),
    "optimizer.epsilon": (1e-3, {}),
    "optimizer.clip_norm": (None, {}),
    "optimizer.decayed": (["norm"], {}),
    "lora.rank": (3, LORA),
    "lora.alpha": (1, LORA),
    "lora.targets": ("qkv", LORA),
    "lora.unfrozen": ("norm", LORA),
    "parallel.data": (2, {}),
    "parallel.fsdp": (2, {}),
    "parallel.tensor": (2, {}),
    "parallel.sequence": (False, {"parallel.tensor": 2}),
    "parallel.expert": (1, SPREAD),
    "parallel.expert_tensor": (2, SPREAD | {"parallel.expert": 1}),
    "parallel.dispatcher": ("all_gather", SPREAD),
    "parallel.expert_buffer": (0.5, SPREAD),
    "parallel.tensor_overlap": (2, ONE | {"parallel.tensor": 2}),
    "parallel.context": (2, ONE),
    "parallel.context_exchange": ("all_gather", ONE | {"parallel.context": 2}),
    "parallel.pipeline": (2, {}),
    "parallel.pipeline_chunks": (2, STAGED),
    "parallel.pipeline_schedule": ("zero_bubble", STAGED),
    "parallel.pipeline_overlap": (True, STAGED),
    "parallel.sites": (2, ONE | {"parallel.data": 2}),
    "parallel.across_sites": ("pipeline", {"parallel": {"data": 2, "pipeline": 2, "sites": 2}}),
    "precision.compute": ("bfloat16", {}),
    "precision.reduce": ("bfloat16", {"parallel.data": 2}),
    "precision.moments": ("bfloat16", ONE),
    "precision.master": ("remainder", ONE | {"precision.compute": "bfloat16"}),
    "precision.fp8.recipe": ("blockwise", FP8),
    "precision.fp8.backward": ("e4m3", FP8),
    "precision.fp8.history": (4, DELAYED),
    "precision.fp8.margin": (1, DELAYED),
    "precision.fp8.first_layers": (1, FP8),
    "precision.fp8.last_layers": (1, FP8),
    "precision.fp8.gather": (True, FP8),
    "precision.loss_scale.dynamic": (False, FLOAT16),
    "precision.loss_scale.window": (5, FLOAT16),
    "precision.loss_scale.hysteresis": (5, FLOAT16),
    "precision.loss_scale.min": (5, FLOAT16),
    "offload.optimizer": (True, ONE),
    "offload.activations": ("inputs", {}),
    "optimizer.name": ("muon", ONE),
    "optimizer.muon.momentum": (0.5, MUON),
    "optimizer.muon.nesterov": (False, MUON),
    "optimizer.muon.iterations": (2, MUON),
    "optimizer.muon.rms": (1, MUON),
    "kernels.attention": ("pallas", {}),
    "kernels.moe": ("pallas", MOE),
    "kernels.mamba": ("pallas", MAMBA),
}
IN_THE_SCHEDULES = {
    "train.steps": (20, {"optimizer.decay_steps": None}),
    "train.rampup.start": (16, RAMP),
    "train.rampup.increment": (4, RAMP),
    "train.rampup.samples": (80, RAMP),
    "optimizer.lr": (0.1, {}),
    "optimizer.initial_lr": (0.001, {"optimizer.warmup_steps": 2}),
    "optimizer.min_lr": (0, {}),
    "optimizer.warmup_steps": (2, {}),
    "optimizer.decay_steps": (5, {}),
    "optimizer.schedule": ("linear", {}),
    "optimizer.wsd_steps": (5, WSD),
    "optimizer.wsd_shape": ("minus_sqrt", WSD),
    "optimizer.weight_decay": (0, {}),
    "optimizer.start_step": (2, {}),
    "optimizer.final_weight_decay": (0.2, {}),
    "optimizer.weight_decay_shape": ("cosine", MOVING),
    "optimizer.weight_decay_steps": (5, MOVING),
}
IN_THE_GPU_OPTIONS = {
    "train.cuda_graphs": (False, {}),
    "train.deterministic": (True, {}),
    "parallel.gather_bucket_mib": (1, {}),
    "parallel.reduce_bucket_mib": (1, {}),
}
IN_THE_WEIGHTS = {
    "model.init_std": (0.1, {}),
    "model.scaled_init": (False, {}),
    "model.mamba.min_step": (0.01, MAMBA),
    "model.mamba.max_step": (0.01, MAMBA),
}
TWO, MEGATRON = {"data.paths": ["mock", "demo"]}, {"data.order": "megatron"}
IN_THE_DATA = {
    "data.weights": ([1, 9], TWO),
    "data.validation_paths": ("demo", {}),
    "data.validation_weights": ([9, 1], {"data.validation_paths": ["mock", "demo"]}),
    "data.validation_fraction": (0.5, {}),
    "data.split": ("8,1,1", {}),
    "data.order": ("megatron", {}),
    "data.samples": (10**6, MEGATRON),
    "data.packing": (False, {}),
    "data.reset_positions": (False, {}),
    "data.mask_end_loss": (True, {}),
    "data.masking.probability": (0.3, BERT),
    "data.masking.short_probability": (0.9, BERT),
    "data.masking.longest_span": (1, BERT),
}
IN_THE_RUN = {"checkpoint.every", "checkpoint.keep", "eval.every", "eval.batches", "log.every"}
TESTED_ELSEWHERE = {
    "data.paths": "data/test_formats.py",
    "data.text_key": "data/test_formats.py",
    "data.quoted_fields": "data/test_formats.py",
    "data.text_unit": "data/test_formats.py",
    "data.skip_bad_lines": "data/test_formats.py",
    "data.keep_positions": "training/test_second_command.py",
    "data.reader_version": "data/test_folders.py",
    "model.vision.resample": "families/test_images.py",
    **dict.fromkeys(("train.epochs", "train.tokens", "data.overlong", "data.pack_tokens"), "training/test_recipe.py"),
    "data.tokenizer": "data/test_tokenizers.py",
    "data.end_token": "data/test_tokenizers.py",
    "data.added_tokens": "training/test_fine_tuning.py",
    "data.token_pattern": "data/test_tokenizers.py",
    "data.add_start": "data/test_tokenizers.py",
    "data.add_end": "data/test_tokenizers.py",
    "data.chat_template": "data/test_chat.py",
    **dict.fromkeys(("data.masking.whole_words", "model.encoder.start_token"), "reference/test_masked.py"),
    "model.plugins": "notebooks/test_blocks.py",
    "data.masking.sentinels": "families/test_masking.py",
    **dict.fromkeys(("data.image_folder", "model.vision.fit", "model.vision.tile_tags"), "families/test_images.py"),
    "checkpoint.vision_from": "families/test_transformers.py",
    "train.loss_average": "sharding/test_gradients.py",
    "precision.loss_scale.initial": "training/test_precision.py",
    "checkpoint.start_from": "training/test_resume.py",
    **dict.fromkeys(
        ("checkpoint.take_over", "train.stop_every", "optimizer.embedding_lr", "optimizer.embedding_min_lr"),
        "megatron/test_training.py",
    ),
    **{
        f"parallel.{name}": "runtime/test_schedules.py"
        for name in ("pipeline_split", "first_stage_layers", "last_stage_layers")
    },
    "parallel.stage_layers": "runtime/test_pipeline.py",
    **{f"cluster.{name}": "cluster/" for name in ("join_seconds", "wait_seconds", "step_seconds", "probe_every")},
    **{f"checkpoint.{name}": "checkpoint/test_store.py" for name in ("keep_every", "folder", "resume_step")},
    **{f"log.{name}": "monitoring/test_report.py" for name in ("profile_steps", "tensorboard", "wandb")},
    **{
        f"train.{name}": "training/test_guards.py"
        for name in ("time_limit_minutes", "max_skipped", "skip_steps", "rerun_suspects", "rerun_steps")
    },
}


@functools.cache
def program(config):
    import jax

    from mxla.training.kernels import choose_kernels

    built = TrainStep(config, jax.devices())
    return built.lower_train(
        choose_kernels(built, None), config.train.batch_size // built.micro_batch_size // built.data_parallel_size
    ).as_text()


def schedule(config):
    train, total = config.train, schedules.run_samples(config.train)
    rates = schedules.learning_rate, schedules.weight_decay
    return [
        (schedules.batch_size(train, n), *(rate(config.optimizer, n, train.batch_size, total) for rate in rates))
        for n in range(240)
    ]


def gpu_options(config):
    return compiler_options(config, Layout(data=2), Target(gpu=True))


def first_weights(config):
    return [np.asarray(x).tobytes() for x in mxla.Trainer(config, batches=[]).state.weights.values()]


def samples(config):
    config = config.override({"data.paths": config.data.paths or "mock", "train.seq_len": 200})
    data = Datasets(config, with_special_tokens(Tokenizer(), config), 24)
    return [x.tobytes() for batch in (data.batch(range(24)), *data.validation(0)) for x in batch.values()]


GROUPS = {
    program: IN_THE_PROGRAM,
    schedule: IN_THE_SCHEDULES,
    gpu_options: IN_THE_GPU_OPTIONS,
    first_weights: IN_THE_WEIGHTS,
    samples: IN_THE_DATA,
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "observe"), [(name, observe) for observe, cases in GROUPS.items() for name in cases])
def test_a_setting_has_its_effect(name, observe):
    value, needs = GROUPS[observe][name]
    assert observe(small(needs, {name: value})) != observe(small(needs))


def test_the_program_does_not_differ_by_itself():
    assert program(small({"log.every": 7})) == program(small())


def test_intervals_decide_the_rows_and_checkpoints_of_a_run(corpus, tmp_path):
    intervals = {"checkpoint": {"every": 3, "keep": 2}, "eval": {"every": 4, "batches": 1}, "log": {"every": 3}}
    config = small(intervals, {"data": {"paths": corpus, "validation_fraction": 0.5}, "train.batch_size": 2})
    run = mxla.train(config, out=tmp_path)
    assert [(row["step"], "eval_loss" in row) for row in run.metrics] == [
        (3, False),
        (4, True),
        (6, False),
        (8, True),
        (9, False),
        (10, True),
    ]
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == {"9", "10"}
    assert mxla.Trainer(config.override({"eval.batches": 2}), out=tmp_path).evaluate() != run.evaluate()
    assert set(run.metrics[0]) == {
        "step",
        "loss",
        "grad_norm",
        "lr",
        "tokens",
        "step_seconds",
        "tokens_per_second",
        "tflops_per_device",
        "mfu",
        "live_fraction",
        *(f"{name}_seconds" for name in ("device", "data_wait", "host", "sync", "eval", "save")),
        "peak_memory_gib",
        "outside_xla_gib",
    }
    assert run.metrics[0]["tokens_per_second"] * run.metrics[0]["step_seconds"] == pytest.approx(40)


def test_every_setting_has_a_case():
    covered = set().union(*GROUPS.values(), IN_THE_RUN, TESTED_ELSEWHERE)
    assert covered == {name for name, _ in fields()} - {name.rpartition(".")[0] for name, _ in fields()}
