"""Every setting has its effect. A new setting fails here until it has a case.

A case is a row of one of the tables, a test under `@covers`, or an entry of `TESTED_ELSEWHERE`.
"""

import functools
import math
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import mxla
from mxla.config import schedules
from mxla.config.blocks.encoder import encoder_spec
from mxla.config.blocks.layers import distinct_specs
from mxla.config.root import fields
from mxla.data.sampling.datasets import Datasets
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.kernels.target import Target
from mxla.models.table import sample_builder
from mxla.models.tokenization import with_special_tokens
from mxla.runtime.xla_options import compiler_options
from mxla.sharding.layout import make_layout
from mxla.training.kernels import choose_kernels
from mxla.training.train_step import TrainStep
from tests.data.files import as_lines, write
from tests.support import mesh, small, weights

TESTS = Path(__file__).parents[1]
COVERED_BY_A_FUNCTION = set()


def covers(*settings):
    """Records that the decorated test is the case of these settings."""
    COVERED_BY_A_FUNCTION.update(settings)
    return lambda test: test


LLAMA3 = {"model.rotary": {"scaling": "llama3", "factor": 8, "original_positions": 256}}
YARN = {"model.rotary": {"scaling": "yarn", "factor": 8, "original_positions": 4096}, "model.head_size": 32}
LONGROPE = {"model.rotary": {"scaling": "longrope", "short_factors": [1, 2, 3], "long_factors": [4, 5, 6]}}
LONGROPE["model.rotary"]["original_positions"] = 8
DELTANET = {"model.layers": 1, "model.mixers": "G"}
DELTANET["model.deltanet"] = {"key_heads": 2, "value_heads": 4, "key_size": 4, "value_size": 4}
LORA = {"lora.rank": 2}
ONE = {"model.layers": 1}
LATENT = ONE | {"model": {"latent.kv_rank": 6, "latent.rotary_size": 4, "kv_heads": None, "qk_norm": True}}
MOE = ONE | {"model.moe": {"experts": 8, "score": "sigmoid", "bias": True, "shared_width": 4, "capacity": 1}}
GROUPED = MOE | {"model.moe.groups": 2}
SPREAD = MOE | {"parallel": {"data": 2, "expert": 2}}
MAMBA = ONE | {"model": {"pattern": "M", "mamba": {"head_size": 6, "groups": 2, "state": 4}}}
RATIOS = MAMBA | {"model.pattern": None, "model.layers": 2, "model.mlp_ratio": 0}
STAGED = {"model.layers": 4, "parallel.pipeline": 2}
FP8 = {"precision": {"compute": "fp8", "fp8.recipe": "current"}}
DELAYED = {"precision": {"compute": "fp8", "fp8.recipe": "delayed"}}
FLOAT16 = ONE | {"precision.compute": "float16"}
MUON = ONE | {"optimizer.name": "muon"}
BERT = ONE | {"model.bert.token_types": 2}
T5 = ONE | {"model": {"encoder.layers": 1, "positions": "relative"}}
RETRO = ONE | {"model.retro": {"chunk": 4, "encoder_layers": 1}}
VISION = ONE | {"model.vision": {"layers": 1, "width": 8, "heads": 2, "image_size": 4, "patch": 2, "image_token": 9}}
RADIO = VISION | {"model.vision.form": "radio"}

# The settings that change the program, each as `setting: (another value, the settings that it needs)`. They stand under
# the test that holds their result against something independent: Megatron Core, transformers, float64 or one device.
# For those under None, no test compares another value than the default with a reference.
IN_THE_PROGRAM = {
    "reference/test_models.py::test_logits_gradients_and_every_step_match_megatron": {
        "model.layers": (3, {}),
        "model.width": (16, {}),
        "model.heads": (4, {}),
        "model.kv_heads": (2, {}),
        "model.head_size": (8, {}),
        "model.mlp_width": (8, {}),
        "model.vocab_size": (258, {}),
        "model.norm": ("layer", {}),
        "model.qk_norm": (True, {}),
        "model.activation": ("geglu", {}),
        "model.bias": (True, {}),
        "model.qkv_bias": (True, {}),
        "model.positions": ("none", {}),
        "model.max_positions": (30, {"model": {"positions": "learned", "max_positions": 20}}),
        "model.window": (3, {}),
        "model.tied_head": (True, {}),
        "model.mtp_layers": (1, ONE),
        "model.mtp_loss": (0.3, ONE | {"model.mtp_layers": 1}),
        "model.latent.kv_rank": (8, LATENT),
        "model.latent.q_rank": (8, LATENT),
        "model.latent.rotary_size": (2, LATENT),
        "model.latent.value_size": (4, LATENT),
        "model.moe.experts": (4, MOE),
        "model.moe.width": (8, MOE),
        "model.moe.pattern": ([0, 1], MOE | {"model.layers": 2}),
        "model.moe.shared_width": (8, MOE),
        "model.moe.shared_gate": (True, MOE),
        "data.isolate_documents": (False, {}),
        "train.seq_len": (10, {}),
        "train.batch_size": (12, {}),
        "optimizer.clip_norm": (None, {}),
    },
    "reference/test_parts.py::test_rotary_matches_megatron": {
        "model.rotary.base": (500, {}),
        "model.rotary.fraction": (0.7, {}),
        "model.rotary.interleaved": (True, {}),
        "model.rotary.scaling": ("yarn", LLAMA3),
        "model.rotary.factor": (4, LLAMA3),
        "model.rotary.mscale_all_dim": (0.5, YARN),
    },
    "reference/test_router.py::test_the_router_matches_megatron": {
        "model.moe.top_k": (3, MOE),
        "model.moe.score": ("sinkhorn", MOE | {"model.moe.bias": False}),
        "model.moe.normalize": (False, MOE),
        "model.moe.scale": (2, MOE),
        "model.moe.groups": (2, MOE),
        "model.moe.top_groups": (2, GROUPED),
        "model.moe.bias": (False, MOE),
        "model.moe.bias_rate": (0.1, MOE),
        "model.moe.balance_loss": (0.1, MOE),
        "model.moe.sequence_balance_loss": (0.1, MOE),
        "model.moe.z_loss": (0.1, MOE),
        "model.moe.capacity": (2, MOE),
        "model.moe.drop": ("position", MOE),
    },
    "formats/test_import.py::test_an_import_gives_transformers_logits": {
        "model.zero_centered_norm": (True, {}),
        "model.norm_epsilon": (1e-3, {}),
        "model.mlp_bias": (True, {}),
        "model.pattern": ("-*", {}),
        "model.moe.dense_layers": (1, MOE | {"model.layers": 2}),
        "model.moe.group_score": (3, GROUPED),
        "model.rotary.original_positions": (512, LLAMA3),
        "model.rotary.low_frequency_factor": (1.5, LLAMA3),
        "model.rotary.high_frequency_factor": (3, LLAMA3),
        "model.rotary.beta_fast": (8, YARN),
        "model.rotary.beta_slow": (4, YARN),
        "model.rotary.mscale": (0.5, YARN),
        "model.mamba.heads": (4, MAMBA),
        "model.mamba.head_size": (4, MAMBA),
        "model.mamba.groups": (4, MAMBA),
        "model.mamba.state": (5, MAMBA),
        "model.mamba.conv_width": (1, MAMBA),
        "model.mamba.conv_bias": (False, MAMBA),
        "model.mamba.bias": (True, MAMBA),
        "model.mamba.chunk": (8, MAMBA),
    },
    "models/test_mamba.py::test_ratios_give_megatrons_pattern": {
        "model.attention_ratio": (0.5, RATIOS),
        "model.mlp_ratio": (0.5, RATIOS),
    },
    "formats/test_todays_models.py::test_an_import_has_transformers_logits_and_gradients_and_is_exported_unchanged": {
        "model.mixers": ("G*", {"model.mixers": "*G", "model.deltanet": DELTANET["model.deltanet"]}),
        "model.deltanet.key_heads": (1, DELTANET),
        "model.deltanet.value_heads": (2, DELTANET),
        "model.deltanet.key_size": (6, DELTANET),
        "model.deltanet.value_size": (6, DELTANET),
        "model.deltanet.conv_width": (2, DELTANET),
        "model.block_norms": ("both", {}),
        "model.qk_norm_type": ("all_heads", {"model.qk_norm": True}),
        "model.attention_softcap": (5, {}),
        "model.attention_sinks": ("learned", {}),
        "model.attention_gate": (True, {}),
        "model.swiglu_limit": (3, {}),
        "model.swiglu_alpha": (1.5, {}),
        "model.swiglu_offset": (1, {}),
        "model.embedding_scale": (2, {}),
        "model.residual_scale": (0.5, {}),
        "model.logit_softcap": (5, {}),
        "model.window_pattern": ([1, 0], {"model.window": 3}),
        "model.rotary_pattern": ([1, 0], {}),
        "model.rotary.truncate": (False, YARN),
        "model.rotary.attention_factor": (1.5, YARN),
        "model.rotary.short_factors": ([1, 2, 2], LONGROPE),
        "model.rotary.long_factors": ([4, 5, 5], LONGROPE),
        "model.rotary.query_scale": (0.5, LLAMA3),
        "model.moe.latent_width": (8, MOE),
        "model.moe.logit_bias": (True, MOE),
    },
    "models/test_todays_blocks.py::test_the_global_balance_loss_is_that_of_one_microbatch_with_the_whole_batch": {
        "model.moe.global_balance_loss": (0.1, MOE),
    },
    "families/test_transformers.py::test_an_import_and_its_export_give_transformers_logits": {
        "model.attention_scale": (1, {}),
        "model.head_bias": (True, {}),
        "model.head_scale": (2, {}),
        "model.bert.token_types": (3, BERT),
        "model.bert.sentence_order": (False, BERT),
        "model.bert.post_norm": (True, BERT),
        "model.encoder.layers": (2, T5),
        "model.encoder.buckets": (8, T5),
        "model.encoder.max_distance": (20, T5),
        "model.vision.activation": ("quick_gelu", VISION),
        "model.vision.projector_bias": (False, VISION),
        "model.vision.image_token": (8, VISION),
    },
    "families/test_transformers.py::test_the_objective_and_its_gradient_are_transformers": {
        "model.encoder.seq_len": (8, T5),
    },
    "families/test_transformers.py::test_a_vit_gives_transformers_states_at_any_size": {
        "model.vision.layers": (2, VISION),
        "model.vision.width": (4, VISION),
        "model.vision.heads": (1, VISION),
        "model.vision.mlp_width": (4, VISION),
        "model.vision.form": ("siglip", VISION),
        "model.vision.registers": (2, RADIO),
        "model.vision.norm_epsilon": (1e-3, VISION),
        "model.vision.image_size": (6, VISION),
        "model.vision.patch": (1, VISION),
        "model.vision.grid": (3, VISION),
    },
    "families/test_transformers.py::test_pixel_shuffle_is_internvls": {
        "model.vision.pixel_shuffle": (True, VISION),
    },
    "families/test_retro.py::test_neighbours_act_from_their_chunks_last_token_on": {
        "model.retro.chunk": (5, RETRO),
    },
    "families/test_gradients.py::test_a_frozen_part_has_no_gradient_and_changes_no_other": {
        "train.frozen": ("encoder", VISION),
    },
    "families/test_gradients.py::test_gradients_do_not_depend_on_the_layout": {
        "parallel.vision_tensor": (1, VISION | {"parallel.tensor": 2}),
    },
    "models/test_decoder.py::test_dropout_keeps_its_share_independently_for_each_token": {
        "model.dropout": (0.1, {}),
    },
    "kernels/test_attention.py::test_attention_dropout_drops_weights_and_has_their_gradient": {
        "model.attention_dropout": (0.1, {}),
    },
    "sharding/test_gradients.py::test_gradients_do_not_depend_on_the_layout": {
        "parallel.data": (2, {}),
        "parallel.fsdp": (2, {}),
        "parallel.tensor": (2, {}),
    },
    "sharding/test_gradients.py::test_gradients_do_not_depend_on_microbatches_recomputation_or_scanning": {
        "train.micro_batch_size": (12, {}),
        "train.recompute": ("full", {}),
        "train.scan_layers": (False, {}),
        "parallel.sequence": (False, {"parallel.tensor": 2}),
    },
    "sharding/test_gradients.py::test_bfloat16_gradients_are_near_float32_ones": {
        "precision.compute": ("bfloat16", {}),
    },
    "sharding/test_experts.py::test_gradients_losses_and_counts_equal_one_devices": {
        "parallel.expert": (1, SPREAD),
        "parallel.expert_tensor": (2, SPREAD | {"parallel.expert": 1}),
        "parallel.dispatcher": ("all_gather", SPREAD),
        "parallel.expert_buffer": (0.5, SPREAD),
    },
    "sharding/test_experts.py::test_float64_routing_agrees_with_float32": {
        "model.moe.precision": ("float64", MOE),
    },
    "sharding/test_context.py::test_gradients_equal_one_devices": {
        "parallel.tensor_overlap": (2, ONE | {"parallel.tensor": 2}),
        "parallel.context": (2, ONE),
        "parallel.context_exchange": ("all_gather", ONE | {"parallel.context": 2}),
    },
    "runtime/test_overlap.py::test_gradients_equal_one_devices": {
        "parallel.expert_overlap": (2, SPREAD),
        "parallel.pipeline_combined": (True, STAGED),
        "parallel.pipeline_data_overlap": (True, STAGED | {"parallel.data": 2}),
    },
    "runtime/test_pipeline.py::test_gradients_and_statistics_equal_one_devices": {
        "parallel.pipeline": (2, {}),
        "parallel.pipeline_chunks": (2, STAGED),
        "parallel.pipeline_schedule": ("zero_bubble", STAGED),
        "parallel.pipeline_overlap": (True, STAGED),
        "parallel.sites": (2, ONE | {"parallel.data": 2}),
    },
    "runtime/test_gradient_sums.py::test_null_sums_them_in_the_type_of_the_activations": {
        "precision.reduce": ("bfloat16", {"parallel.data": 2}),
    },
    "training/test_step.py::test_a_batch_with_no_live_target_is_finite_and_only_the_documented_roles_decay": {
        "optimizer.decayed": (["norm"], {}),
    },
    "training/test_step.py::test_the_builtin_optimizer_is_optax_adamw": {
        "optimizer.beta1": (0.8, {}),
        "optimizer.beta2": (0.8, {}),
        "optimizer.epsilon": (1e-3, {}),
    },
    "training/test_step.py::test_the_pallas_kernel_trains_with_the_losses_of_xla": {
        "kernels.attention": ("pallas", {}),
    },
    "training/test_fused_step.py::test_the_fusions_give_the_gradients_of_plain_jax": {
        "kernels.norm": ("pallas", {}),
        "kernels.qk_norm": ("pallas", {"model": {"qk_norm": True, "head_size": 32}}),
        "kernels.mlp": ("pallas", {}),
        "kernels.loss": ("pallas", {}),
    },
    "models/test_moe.py::test_the_pallas_kernels_train_with_the_gradients_of_xla": {
        "kernels.moe": ("pallas", MOE),
    },
    "kernels/test_mamba.py::test_the_kernels_match_float64_without_a_race": {
        "kernels.mamba": ("pallas", MAMBA),
    },
    "kernels/test_deltanet.py::test_the_kernels_match_float64_without_a_race": {
        "kernels.deltanet": ("pallas", DELTANET),
    },
    "training/test_fine_tuning.py::test_adapters_get_the_gradient_that_the_merged_weights_pass_on": {
        "lora.rank": (3, LORA),
        "lora.alpha": (1, LORA),
        "lora.targets": ("qkv", LORA),
        "lora.unfrozen": ("norm", LORA),
    },
    "kernels/test_fp8.py::test_a_matmul_and_its_gradients_are_those_of_the_rounded_operands": {
        "precision.fp8.recipe": ("blockwise", FP8),
        "precision.fp8.backward": ("e4m3", FP8),
    },
    "kernels/test_fp8.py::test_a_delayed_scale_fits_the_largest_value_of_the_window": {
        "precision.fp8.history": (4, DELAYED),
        "precision.fp8.margin": (1, DELAYED),
    },
    "training/test_precision.py::test_weights_gathered_in_fp8_give_the_same_gradients": {
        "precision.fp8.gather": (True, FP8),
    },
    "training/test_precision.py::test_the_loss_scale_moves_as_megatrons_does": {
        "precision.loss_scale.window": (5, FLOAT16),
        "precision.loss_scale.hysteresis": (5, FLOAT16),
        "precision.loss_scale.min": (5, FLOAT16),
    },
    "training/test_savers.py::test_halved_state_keeps_the_loss_curve_and_moves_between_precisions": {
        "precision.moments": ("bfloat16", ONE),
        "precision.master": ("remainder", ONE | {"precision.compute": "bfloat16"}),
    },
    "training/test_savers.py::test_offloading_changes_no_bit_and_resumes": {
        "offload.optimizer": (True, ONE),
        "offload.activations": ("inputs", {}),
    },
    "training/test_savers.py::test_muon_follows_pytorch_over_several_steps": {
        "optimizer.muon.momentum": (0.5, MUON),
        "optimizer.muon.nesterov": (False, MUON),
        "optimizer.muon.iterations": (2, MUON),
        "optimizer.muon.rms": (1, MUON),
        "optimizer.muon.dtype": ("bfloat16", MUON),
        "optimizer.name": ("muon", ONE),
    },
    None: {
        "model.latent.norm_epsilon": (1e-3, LATENT),
        "model.moe.jitter": (0.1, MOE),
        "model.moe.random_routing": (True, MOE),
        "model.retro.neighbours": (1, RETRO),
        "model.retro.encoder_layers": (2, RETRO),
        "model.retro.layers": (0, RETRO | {"model.layers": 2}),
        "model.vision.dropped_tokens": (0, VISION),
        "model.vision.mean": ([0, 0, 1], VISION),
        "model.vision.std": ([1, 1, 2], VISION),
        "model.vision.tiles": (2, VISION),
        "model.vision.images": (2, VISION),
        "kernels.encoder": ("pallas", VISION),
        "train.seed": (1, {"model.dropout": 0.1}),
        "parallel.across_sites": ("pipeline", {"parallel": {"data": 2, "pipeline": 2, "sites": 2}}),
        "precision.fp8.first_layers": (1, FP8),
        "precision.fp8.last_layers": (1, FP8),
        "precision.loss_scale.dynamic": (False, FLOAT16),
    },
}
PROGRAM_CASES = {name: case for cases in IN_THE_PROGRAM.values() for name, case in cases.items()}
# The model's other settings change the forward pass, which the train step shares with the far smaller evaluation step.
MODEL_SETTINGS_OF_TRAINING = {
    "model.dropout",
    "model.attention_dropout",
    "model.mtp_layers",
    "model.mtp_loss",
    "model.bert.sentence_order",
    "model.moe.bias_rate",
    "model.moe.balance_loss",
    "model.moe.sequence_balance_loss",
    "model.moe.global_balance_loss",
    "model.moe.z_loss",
    "model.moe.jitter",
    "model.moe.random_routing",
    "model.moe.capacity",
    "model.moe.drop",
}


@functools.cache
def lowered_train_step(config):
    step = TrainStep(config, jax.devices())
    return step.lower_train(choose_kernels(step, None), step.microbatches).as_text()


@functools.cache
def lowered_evaluation_step(config):
    step = TrainStep(config, jax.devices())
    return step.lower_evaluate(choose_kernels(step, None)).as_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAM_CASES)
def test_a_setting_changes_the_program(name):
    value, needs = PROGRAM_CASES[name]
    changes_the_forward_pass = name.startswith("model.") and name not in MODEL_SETTINGS_OF_TRAINING
    lowered = lowered_evaluation_step if changes_the_forward_pass else lowered_train_step
    assert lowered(small(needs, {name: value})) != lowered(small(needs))


ROTARY_FIELDS = [name.rpartition(".")[2] for name in PROGRAM_CASES if name.startswith("model.rotary.")]


@covers(*(f"model.window_rotary.{field}" for field in ROTARY_FIELDS))
@pytest.mark.parametrize("field", ROTARY_FIELDS)
def test_a_windows_rotary_setting_reaches_the_layers_with_the_window_alone(field):
    value, needs = PROGRAM_CASES[f"model.rotary.{field}"]
    rotary = small(needs, {f"model.rotary.{field}": value}).model.rotary
    window = {"window": 3, "window_pattern": [1, 0], "window_rotary": rotary.model_dump()}
    before = small(needs, {"model.rotary.interleaved": rotary.interleaved, "model.rotary.base": 77})
    model = before.override({"model": window}).model
    specs = [spec for spec in distinct_specs(model) if spec.kernel == "attention"]
    assert {spec.window: spec.rotary for spec in specs} == {3: rotary, None: before.model.rotary}


@pytest.mark.slow
@pytest.mark.parametrize("lowered", [lowered_train_step, lowered_evaluation_step])
def test_the_program_does_not_differ_by_itself(lowered):
    assert lowered(small({"log.every": 7})) == lowered(small())


def test_the_tests_that_check_the_programs_results_exist():
    for test in IN_THE_PROGRAM.keys() - {None}:
        file, function = test.split("::")
        assert f"\ndef {function}(" in (TESTS / file).read_text(), test


def cosine(step, start=0, end=10, first=0.01, last=0.001):
    """Half a cosine wave between two steps. The defaults are the learning rate of `small()`."""
    share = np.clip((step - start) / (end - start), 0, 1)
    return last + (first - last) * math.cos(math.pi / 2 * share) ** 2


def line(step, start, end, first, last):
    """A straight line between two steps, which is constant before and after them."""
    return np.interp(step, [start, end], [first, last])


WARMUP = {"optimizer.warmup_steps": 2}
WSD = {"optimizer.schedule": "wsd"}
RISING_DECAY = {"optimizer.final_weight_decay": 0.3}
RAMP = {"train.rampup": {"start": 8, "increment": 8, "samples": 40}}

# Setting: (another value, the settings that it needs, the expected schedule as a function of the step).
IN_THE_LEARNING_RATE = {
    "train.steps": (20, {"optimizer.decay_steps": None}, lambda step: cosine(step, end=20)),
    "optimizer.lr": (0.1, {}, lambda step: cosine(step, first=0.1, last=0.01)),
    "optimizer.min_lr": (0, {}, lambda step: cosine(step, last=0)),
    "optimizer.warmup_steps": (2, {}, lambda step: min(line(step, 0, 2, 0, 0.01), cosine(step, start=2))),
    "optimizer.initial_lr": (0.004, WARMUP, lambda step: min(line(step, 0, 2, 0.004, 0.01), cosine(step, start=2))),
    "optimizer.decay_steps": (5, {}, lambda step: cosine(step, end=5)),
    "optimizer.start_step": (2, {}, lambda step: cosine(step, start=2, end=12)),
    "optimizer.schedule": ("linear", {}, lambda step: line(step, 0, 10, 0.01, 0.001)),
    "optimizer.wsd_steps": (5, WSD, lambda step: line(step, 5, 10, 0.01, 0.001)),
    "optimizer.wsd_shape": ("minus_sqrt", WSD, lambda step: 0.01 - 0.009 * math.sqrt(line(step, 8, 10, 0, 1))),
}
IN_THE_WEIGHT_DECAY = {
    "optimizer.weight_decay": (0.05, {}, lambda step: 0.05),
    "optimizer.final_weight_decay": (0.2, {}, lambda step: line(step, 0, 10, 0.1, 0.2)),
    "optimizer.weight_decay_shape": ("cosine", RISING_DECAY, lambda step: cosine(step, first=0.1, last=0.3)),
    "optimizer.weight_decay_steps": (5, RISING_DECAY, lambda step: line(step, 0, 5, 0.1, 0.3)),
}
# Setting: (another value than in RAMP, the batch size after 0, 10, ..., 80 samples).
IN_THE_BATCH_SIZE = {
    "train.rampup.start": (16, [16, 16, 16, 16, 24, 24, 24, 24, 24]),
    "train.rampup.increment": (4, [8, 12, 16, 20, 24, 24, 24, 24, 24]),
    "train.rampup.samples": (80, [8, 8, 8, 8, 16, 16, 16, 16, 24]),
}


@pytest.mark.parametrize("name", IN_THE_LEARNING_RATE | IN_THE_WEIGHT_DECAY)
def test_a_schedule_follows_its_formula(name):
    value, needs, formula = (IN_THE_LEARNING_RATE | IN_THE_WEIGHT_DECAY)[name]
    schedule = schedules.learning_rate if name in IN_THE_LEARNING_RATE else schedules.weight_decay
    samples = range(22 * 24)  # 22 steps of 24 samples go past the end of every schedule.

    def values(config):
        return [schedule(config.optimizer, count, 24, schedules.run_samples(config.train)) for count in samples]

    expected = pytest.approx([formula(count / 24) for count in samples], rel=1e-9)
    assert values(small(needs, {name: value})) == expected
    assert values(small(needs)) != expected


@pytest.mark.parametrize("name", IN_THE_BATCH_SIZE)
def test_the_batch_size_ramps_up_as_asked(name):
    value, expected = IN_THE_BATCH_SIZE[name]
    train = small(RAMP, {name: value}).train
    assert [schedules.batch_size(train, samples) for samples in range(0, 90, 10)] == expected


# Setting: (another value, all the XLA options that it changes on two data-parallel GPUs).
IN_THE_GPU_OPTIONS = {
    "parallel.nccl_sms": (8, {"xla_gpu_nccl_collective_max_nchannels": 8, "xla_gpu_nccl_p2p_max_nchannels": 8}),
    "train.cuda_graphs": (False, {"xla_gpu_enable_command_buffer": ""}),
    "train.deterministic": (True, {"xla_gpu_deterministic_ops": True}),
    "parallel.gather_bucket_mib": (1, {"xla_gpu_all_gather_combine_threshold_bytes": 1_048_576}),
    "parallel.reduce_bucket_mib": (
        1,
        {
            "xla_gpu_all_reduce_combine_threshold_bytes": 1_048_576,
            "xla_gpu_reduce_scatter_combine_threshold_bytes": 524_288,  # XLA counts one rank's shard.
        },
    ),
}


@pytest.mark.parametrize("name", IN_THE_GPU_OPTIONS)
def test_a_setting_changes_exactly_its_gpu_options(name):
    value, changes = IN_THE_GPU_OPTIONS[name]
    configs = small(mesh(data=2)), small(mesh(data=2), {name: value})
    default, changed = (compiler_options(x, make_layout(x, 2), Target(gpu=True)) for x in configs)
    assert changed == default | changes != default


def initial_weights(*settings):
    return weights(mxla.Trainer(small(*settings), batches=[]))


@covers("model.init_std", "model.scaled_init")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "input_std", "output_std"),
    [
        ({"model.init_std": 0.1}, 0.1, 0.05),  # Megatron divides by sqrt(2 x layers).
        ({"model.scaled_init": False}, 0.2, 0.2),
    ],
    ids=["init_std", "scaled_init"],
)
def test_initial_weights_have_the_standard_deviation_that_was_asked(settings, input_std, output_std):
    matrices = {name: array for name, array in initial_weights(settings).items() if array.ndim > 1}
    assert len(matrices) == 2 + 2 * 4  # The embedding, the LM head, and four in each layer.
    for name, matrix in matrices.items():
        expected = output_std if name.endswith(("out.weight", "down.weight")) else input_std
        # The smallest matrix has 960 entries, so 10% is over four standard errors.
        assert matrix.std() == pytest.approx(expected, rel=0.1), name


@pytest.mark.parametrize("preset", ["tiny-t5", "tiny-retro", "tiny-llava"])
@pytest.mark.parametrize("scaled", [True, False])
def test_scaled_init_reaches_every_encoder(preset, scaled):
    encoder = encoder_spec(mxla.Config.load(preset, {"model.scaled_init": scaled}).model)
    expected = (2 * encoder.num_layers) ** -0.5 if scaled else 1
    assert {block.output_scale for block in encoder.blocks} == {expected}


@covers("model.mamba.min_step", "model.mamba.max_step")
@pytest.mark.slow
def test_mambas_initial_time_steps_lie_in_the_range_that_was_asked():
    arrays = initial_weights(MAMBA, {"model.mamba": {"min_step": 0.02, "max_step": 0.021}})
    (bias,) = [array for name, array in arrays.items() if name.endswith("dt_bias")]
    time_steps = np.logaddexp(0, bias)  # Softplus.
    assert 0.02 <= time_steps.min() < time_steps.max() <= 0.021


END = 256  # The byte tokenizer's end of a document.
LETTER_TOKENS = 7100  # In each file of `letters`, ends included.


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    """The paths of three files by their letter. Each has 200 documents that repeat the letter 10 to 59 times."""
    files = {f"{letter}.jsonl": as_lines(letter * (10 + n % 50) for n in range(200)) for letter in "abc"}
    return dict(zip("abc", write(tmp_path_factory.mktemp("letters"), files), strict=True))


def datasets(*settings):
    config = small(*settings)
    return Datasets(sample_builder(config), with_special_tokens(Tokenizer(), config), 24)


def share_of_rows(letter, batches):
    """Returns the fraction of the batches' rows that hold this letter."""
    tokens = np.concatenate([batch["tokens"] for batch in batches])
    return (tokens == ord(letter)).any(axis=1).mean()


@covers("data.paths", "data.weights")
def test_sources_are_blended_by_their_weights(letters):
    batch = datasets({"data": {"paths": [letters["a"], letters["b"]], "weights": [1, 9]}}).batch(range(200))
    assert share_of_rows("a", [batch]) == pytest.approx(0.1, abs=0.01)
    assert share_of_rows("b", [batch]) == pytest.approx(0.9, abs=0.01)


@covers("data.validation_paths", "data.validation_weights")
def test_validation_takes_its_own_sources_by_their_weights(letters):
    validation = {"validation_paths": [letters["b"], letters["c"]], "validation_weights": [9, 1]}
    data = datasets({"data": {"paths": letters["a"], **validation}, "eval.batches": 5})
    assert [share_of_rows(letter, data.validation(0)) for letter in "abc"] == pytest.approx([0, 0.9, 0.1])
    assert len(data.sources[0].stream) == LETTER_TOKENS


@covers("data.validation_fraction", "data.split")
@pytest.mark.parametrize(
    ("settings", "shares"), [({"data.validation_fraction": 0.3}, [0.7, 0.3]), ({"data.split": "7,2,1"}, [0.7, 0.2])]
)
def test_a_source_is_split_in_the_shares_that_were_asked(settings, shares, letters):
    data = datasets({"data.paths": letters["a"]}, settings)
    sizes = [len(source.stream) for source in data.sources + data.validation_sources]
    # A split between documents moves the shares, because the documents differ in length.
    assert np.divide(sizes, LETTER_TOKENS) == pytest.approx(shares, abs=0.03)


@covers("data.samples")
def test_megatrons_order_holds_as_many_samples_as_were_asked(letters):
    settings = {"data": {"paths": letters["a"], "order": "megatron"}}
    assert datasets(settings, {"data.samples": 1000}).batch([999])["loss_mask"].all()
    with pytest.raises(InputError, match="Megatron's order ends after"):
        datasets(settings).batch([999])


def long_rows(path, settings):
    """Returns a batch whose rows have room for several documents."""
    return datasets({"data.paths": path, "train.seq_len": 200}, settings).batch(range(24))


@covers("data.packing")
def test_without_packing_a_row_is_one_document_and_padding(letters):
    batch = long_rows(letters["a"], {"data.packing": False})
    for tokens, padding in zip(batch["tokens"], batch["padding"], strict=True):
        assert set(tokens[~padding]) == {ord("a")} and 10 <= (~padding).sum() < 60
    assert not long_rows(letters["a"], {})["padding"].any()


@covers("data.pack_tokens")
def test_examples_share_a_row_up_to_pack_tokens(tmp_path):
    examples = [{"prompt": f"{n:05}", "completion": "12345"} for n in range(1000)]
    (path,) = write(tmp_path, {"pairs.jsonl": as_lines(examples)})

    def most_tokens_in_a_row(settings):
        return int((~long_rows(path, settings)["padding"]).sum(axis=1).max())

    length = most_tokens_in_a_row({"data.packing": False})  # All examples are equally long.
    assert most_tokens_in_a_row({"data.pack_tokens": 3 * length}) == 3 * length
    assert most_tokens_in_a_row({"data.pack_tokens": 3 * length - 1}) == 2 * length
    assert most_tokens_in_a_row({}) == 200 // length * length


@covers("data.reset_positions")
def test_positions_restart_with_each_document_unless_they_are_told_not_to(letters):
    batch = long_rows(letters["a"], {})
    after_an_end = batch["tokens"][:, :-1] == END
    assert after_an_end.any()
    np.testing.assert_array_equal(batch["positions"][:, 1:], np.where(after_an_end, 0, batch["positions"][:, :-1] + 1))
    assert (long_rows(letters["a"], {"data.reset_positions": False})["positions"] == np.arange(200)).all()


@covers("data.mask_end_loss")
def test_the_loss_is_masked_exactly_at_the_ends_of_documents_on_request(letters):
    batch = long_rows(letters["a"], {"data.mask_end_loss": True})
    assert (batch["tokens"] == END).any()
    np.testing.assert_array_equal(batch["loss_mask"], batch["tokens"] != END)
    assert long_rows(letters["a"], {})["loss_mask"].all()


@pytest.fixture(scope="module")
def masked_rows(tmp_path_factory):
    """Gives 200 samples of BERT for some masking settings, from documents that are far longer than a row."""
    (path,) = write(tmp_path_factory.mktemp("long"), {"long.jsonl": as_lines(["a" * 50_000, "b" * 50_000])})
    settings = {"data.paths": path, "train.seq_len": 200}
    return lambda **masking: datasets(BERT, settings, {"data.masking": masking}).batch(range(200))


@covers("data.masking.probability")
def test_the_share_of_masked_tokens_is_the_probability(masked_rows):
    batch = masked_rows(probability=0.3)
    assert batch["loss_mask"].sum() / (~batch["padding"]).sum() == pytest.approx(0.3, abs=0.01)


@covers("data.masking.short_probability")
def test_the_share_of_short_samples_is_the_short_probability(masked_rows):
    is_short = masked_rows(short_probability=0.7)["padding"].any(axis=1)
    assert is_short.mean() == pytest.approx(0.7, abs=0.1)  # Three standard errors.


@covers("data.masking.longest_span")
def test_with_spans_of_one_word_masked_tokens_are_neighbours_only_by_chance(masked_rows):
    def share_with_a_masked_successor(batch):
        is_masked = batch["loss_mask"] > 0
        return is_masked[:, 1:][is_masked[:, :-1]].mean()

    assert share_with_a_masked_successor(masked_rows(longest_span=1)) == pytest.approx(0.15, abs=0.02)
    assert share_with_a_masked_successor(masked_rows()) > 0.35


@covers("checkpoint.every", "checkpoint.keep", "eval.every", "eval.batches", "log.every")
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


# The other settings, under the file that tests them.
TESTED_ELSEWHERE = {
    "checkpoint/test_store.py": ["checkpoint.keep_every", "checkpoint.folder", "checkpoint.resume_step"],
    "cluster/test_faults.py": ["cluster.step_seconds"],
    "cluster/test_processes.py": ["cluster.join_seconds", "cluster.wait_seconds"],
    "data/test_chat.py": ["data.chat_template"],
    "data/test_folders.py": ["data.reader_version"],
    "data/test_formats.py": ["data.text_key", "data.quoted_fields", "data.text_unit", "data.skip_bad_lines"],
    "data/test_held_out.py": ["data.validation_seed"],
    "data/test_tokenizers.py": [
        "data.tokenizer",
        "data.end_token",
        "data.token_pattern",
        "data.add_start",
        "data.add_end",
    ],
    "families/test_images.py": [
        "model.vision.resample",
        "data.image_folder",
        "model.vision.fit",
        "model.vision.tile_tags",
    ],
    "families/test_masking.py": ["data.masking.sentinels"],
    "families/test_transformers.py": ["checkpoint.vision_from"],
    "megatron/test_starts.py": ["checkpoint.take_over"],
    "megatron/test_training.py": ["optimizer.embedding_lr", "optimizer.embedding_min_lr"],
    "monitoring/test_report.py": ["log.profile_steps", "log.tensorboard", "log.wandb"],
    "notebooks/test_blocks.py": ["model.plugins"],
    "reference/test_data.py": ["data.order"],
    "reference/test_masked.py": ["data.masking.whole_words", "model.encoder.start_token"],
    "runtime/test_pipeline.py": ["parallel.stage_layers"],
    "runtime/test_schedules.py": [
        "parallel.pipeline_split",
        "parallel.first_stage_layers",
        "parallel.last_stage_layers",
    ],
    "sharding/test_gradients.py": ["train.loss_average"],
    "training/test_fine_tuning.py": ["data.added_tokens"],
    "training/test_guards.py": [
        "train.time_limit_minutes",
        "train.max_skipped",
        "train.skip_steps",
        "train.rerun_suspects",
        "train.rerun_steps",
    ],
    "training/test_loop.py": ["train.stop_every", "cluster.probe_every"],
    "training/test_precision.py": ["precision.loss_scale.initial"],
    "training/test_recipe.py": ["train.epochs", "train.tokens", "data.overlong"],
    "inference/test_tasks.py": ["eval.tasks", "eval.task_limit"],
    "training/test_stability.py": [
        "train.z_loss",
        "train.spike_sigmas",
        "optimizer.qk_clip",
        "log.layer_norms",
        "log.attention_logits",
        "model.mup_width",
    ],
    "megatron/test_phases.py": ["train.rampup.sizes", "data.phases"],
    "megatron/test_optimizers.py": [
        *(f"optimizer.muon.{name}" for name in ("scale", "coefficients", "split", "exclude")),
        "optimizer.qk_clip_alpha",
    ],
    "megatron/test_bridge.py": [f"data.tiktoken_{name}" for name in ("size", "reserved", "special")],
    "data/test_columns.py": [
        name for name, _ in fields() if re.fullmatch(r"data\.columns\.(?!chosen|rejected).*", name)
    ],
    "data/test_fim.py": [name for name, _ in fields() if name.startswith("data.fim.")],
    "formats/test_lora_base.py": ["lora.save_base"],
    "formats/test_averaging.py": ["optimizer.average_decay"],
    "post_training/test_data.py": ["train.objective", "data.columns.chosen", "data.columns.rejected"],
    "post_training/test_layouts.py": ["distill.tensor", "distill.fsdp", "distill.expert"],
    "post_training/test_runs.py": ["grpo.reward", "grpo.tensor"],
    "post_training/test_trl.py": [
        "dpo.beta",
        *(f"distill.{name}" for name in ("teacher", "divergence", "temperature", "cross_entropy")),
        *(f"grpo.{name}" for name in ("reward_weights", "group_size", "max_new_tokens", "temperature", "loss", "beta")),
        *(f"grpo.{name}" for name in ("scale_rewards", "mask_truncated", "iterations", "epsilon", "epsilon_high")),
        *(f"grpo.{name}" for name in ("ratio", "correction", "correction_cap")),
    ],
    "training/test_stages.py": ["stages"],
    "megatron/test_bridge_training.py": ["checkpoint.megatron_flags"],
    "training/test_resume.py": ["checkpoint.start_from"],
    "training/test_second_command.py": ["data.keep_positions"],
}
# How that file sets a setting which it does not call by its name.
OTHER_SPELLINGS = {
    "train.rampup.sizes": "--step-batch-size-schedule",
    "data.tiktoken_size": "--vocab-size",
    "data.tiktoken_reserved": "tiktoken_num_special_tokens",
    "data.tiktoken_special": "--tokenizer-special-tokens",
    "optimizer.embedding_lr": "--decoupled-lr",
    "optimizer.embedding_min_lr": "--decoupled-min-lr",
    "parallel.first_stage_layers": "{end}_stage_layers",
    "parallel.last_stage_layers": "{end}_stage_layers",
}


@pytest.mark.parametrize("file", TESTED_ELSEWHERE)
def test_a_file_that_is_said_to_test_a_setting_sets_it(file):
    source = (TESTS / file).read_text()
    for name in TESTED_ELSEWHERE[file]:
        field = name.rpartition(".")[2]
        spellings = [re.escape(OTHER_SPELLINGS.get(name, name)) + r"\b", f'"{field}":', rf"\b{field}="]
        assert re.search("|".join(spellings), source), f"tests/{file} does not mention {name}"


def test_every_setting_has_a_case():
    tables = PROGRAM_CASES, IN_THE_LEARNING_RATE, IN_THE_WEIGHT_DECAY, IN_THE_BATCH_SIZE, IN_THE_GPU_OPTIONS
    covered = COVERED_BY_A_FUNCTION.union(*tables, *TESTED_ELSEWHERE.values())
    sections = {name.rpartition(".")[0] for name, _ in fields()}
    assert covered == {name for name, _ in fields()} - sections
