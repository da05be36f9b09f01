"""From flags to settings."""

import json
import re
import shlex
from pathlib import Path

import pytest

import mxla
from mxla import Config, InputError
from mxla.config import schedules
from mxla.config.root import flatten
from mxla.formats.megatron import rules
from mxla.formats.megatron.flags import parse, table
from mxla.formats.megatron.verdicts import HONOURED, NO_EFFECT, UNSUPPORTED
from mxla.megatron.checking import parameters
from mxla.megatron.translation import Translation
from tests.commands import mxla_command
from tests.megatron.jobs import TINY, config_of
from tests.reference.cases import ROOT

JOBS = json.loads((ROOT / "jobs/index.json").read_text())
MOE, ROPE = "--num-experts 4 ", "--position-embedding-type rope "
MLA, PIPE = "--multi-latent-attention --disable-bias-linear ", "--pipeline-model-parallel-size 2 --num-layers 8 "
BY_SAMPLES, WITHOUT_DATA = TINY.replace("--train-iters", "--train-samples"), TINY.replace("--mock-data", "")


def job(name):
    return [
        *shlex.split((ROOT / "jobs" / JOBS[name]["file"]).read_text()),
        "--vocab-size",
        JOBS[name]["vocab_size_assumed"],
    ]


@pytest.mark.parametrize("name", JOBS)
def test_a_real_job_passes_with_its_parameters(name):
    config, known = config_of(job(name), gpus=JOBS[name]["gpus"]), JOBS[name]
    assert (parameters(config), config.model.vocab_size) == (known["parameters"], known["padded_vocab_size"])
    assert config.model.blocks == known.get("layer_pattern", config.model.blocks)


def test_omitted_flags_have_megatrons_meanings():
    assert_has(
        config_of(TINY, gpus=4),
        {
            "model": {"dropout": 0.1, "attention_dropout": 0.1, "bias": True, "norm": "layer", "tied_head": True},
            "model.positions": "learned",
            "model.activation": "gelu_tanh",
            "model.vocab_size": 128,
            "data": {"order": "megatron", "split": "969,30,1", "samples": 800, "isolate_documents": False},
            "data.tokenizer": "numbers:100",
            "train": {"seed": 1234, "batch_size": 8, "loss_average": "microbatch", "max_skipped": 1},
            "optimizer": {"beta2": 0.999, "weight_decay": 0.01, "schedule": "linear", "min_lr": 0, "decay_steps": 100},
            "precision": {"compute": "float32", "reduce": "float32"},
            "eval": {"every": 1000, "batches": 100},
        },
    )


def assert_has(config, wanted):
    found, wanted = flatten(config.model_dump(mode="json")), flatten(wanted)
    assert {name: found[name] for name in wanted} == wanted


MEANINGS = {
    "--num-query-groups 2": {"model.kv_heads": None},
    "--group-query-attention": {"model.kv_heads": 1},
    "--swiglu --hidden-size 1000": {"model.mlp_width": 2624},
    "--disable-bias-linear --add-qkv-bias": {"model": {"activation": "gelu", "bias": False, "qkv_bias": True}},
    "--no-bias-gelu-fusion --apply-layernorm-1p": {"model": {"activation": "gelu", "zero_centered_norm": True}},
    "--use-rotary-position-embeddings --use-rope-scaling --rope-scaling-factor 32": {"model.rotary.factor": 8},
    ROPE + "--rotary-seq-len-interpolation-factor 2 --rotary-percent .5": {
        "model.rotary": {"factor": 2, "fraction": 0.5}
    },
    "--window-size 3,0 --lr=5 --lr 2": {"model.window": 4, "optimizer.lr": 2},
    MLA + "--rotary-scaling-factor 4": {
        "model": {"head_size": 128, "rotary": {"scaling": "yarn", "interleaved": True}}
    },
    MLA + "--rotary-scaling-factor 4 --original-max-position-embeddings 8192": {
        "model.rotary.original_positions": 8192
    },
    MOE + ROPE + "--optimizer muon --moe-router-skip-muon --muon-tp-mode auto --tensor-model-parallel-size 2": {
        "optimizer.muon.exclude": ["moe.router"]
    },
    MLA + "--rotary-scaling-factor 4 --rope-type rope": {"model.rotary.scaling": "none"},
    MOE + "--moe-layer-freq 2 --moe-router-pre-softmax": {"model.moe": {"pattern": [True, False], "normalize": False}},
    MOE + "--num-layers 6 --moe-layer-freq ([0]+[1]*2)*2": {"model.moe.pattern": [False, True, True] * 2},
    MOE + "--moe-router-load-balancing-type aux_loss seq_aux_loss --moe-aux-loss-coeff 1 2": {
        "model.moe": {"balance_loss": 1, "sequence_balance_loss": 2}
    },
    MOE + "--moe-router-load-balancing-type none --moe-aux-loss-coeff 1": {"model.moe.balance_loss": 0},
    MOE + "--tensor-model-parallel-size 2 --expert-model-parallel-size 2": {
        "parallel": {"expert_tensor": 2, "sequence": False, "dispatcher": "all_gather"},
        "train.batch_size": 4,
        "model.vocab_size": 256,
    },
    "--hybrid-layer-pattern M|* --mamba-head-dim 4": {"model": {"pattern": "M*", "mamba.bias": False}},
    PIPE + "--num-layers-per-virtual-pipeline-stage 2 --global-batch-size 4": {"parallel.pipeline_chunks": 2},
    "--lr-decay-iters 50 --lr-warmup-fraction 0.05": {"optimizer": {"warmup_steps": 2.5, "decay_steps": 50}},
    "--lr-decay-style WSD --lr-wsd-decay-iters 7": {"optimizer": {"wsd_steps": 7, "wsd_shape": "exponential"}},
    "--weight-decay-incr-style cosine --start-weight-decay 1 --end-weight-decay 2 --clip-grad 0": {
        "optimizer": {"weight_decay": 1, "final_weight_decay": 2, "clip_norm": None}
    },
    "--bf16": {"precision.reduce": "float32"},
    "--bf16 --grad-reduce-in-bf16 --accumulate-allreduce-grads-in-fp32": {"precision.reduce": "bfloat16"},
    "--fp16 --grad-reduce-in-bf16": {"precision.reduce": "float32"},
    "--fp16": {"precision.loss_scale.initial": 2**32},
    "--fp16 --loss-scale 8": {"precision.loss_scale": {"initial": 8, "dynamic": False}},
    "--bf16 --fp8-format e4m3 --fp8-amax-history-len 9": {"precision.fp8": {"history": 1, "backward": "e4m3"}},
    "--recompute-granularity selective": {"train.recompute": "none"},
    "--recompute-granularity selective --recompute-modules mlp": {"train.recompute": "selective"},
    "--reset-position-ids --eod-mask-loss --split \"'8,2'\"": {
        "data": {"reset_positions": True, "isolate_documents": False, "mask_end_loss": True, "split": "8,2"}
    },
    ROPE + "--reset-position-ids --reset-attention-mask": {
        "data": {"reset_positions": False, "isolate_documents": True}
    },
    "--reset-attention-mask --no-create-attention-mask-in-dataloader": {"data.isolate_documents": False},
    "--save-interval 5 --eval-iters 0": {"checkpoint": {"every": 5, "keep_every": 5}, "eval.every": 0},
    "--iterations-to-skip 0 7 --profile": {"train.skip_steps": ["1", "8"], "log.profile_steps": ["11-12"]},
}


@pytest.mark.parametrize("flags", MEANINGS)
def test_flags_have_megatrons_meanings(flags):
    assert_has(config_of(TINY, flags), MEANINGS[flags])


def test_lengths_in_samples_need_not_fill_a_batch():
    config = config_of(BY_SAMPLES, "--global-batch-size 8 --rampup-batch-size 2 2 12 --lr-warmup-samples 3")
    assert (config.train.steps, schedules.run_samples(config.train), config.data.samples) == (14, 94, 100)
    rates = [schedules.learning_rate(config.optimizer, samples, 8, 94) for samples in (2, 3, 52)]
    assert rates == pytest.approx([1e-3 * 2 / 3, 1e-3, 1e-3 * 48 / 97])


def test_data_may_be_weighted_split_or_listed_in_a_file(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbf0.25 a\r\n.75 b\r\n")
    (tmp_path / "a.json").write_text('{"train": "2 a", "valid": [1, "v", 3, "w"], "test": null}')
    blend = {"data": {"paths": ["a", "b"], "weights": [0.25, 0.75]}}
    assert_has(config_of(WITHOUT_DATA, "--data-path 0.25 a 75e-2 b"), blend)
    assert_has(config_of(WITHOUT_DATA, ["--data-args-path", tmp_path / "a.txt"]), blend)
    assert_has(config_of(WITHOUT_DATA, "--train-data-path a b"), {"data": {"weights": [], "split": "1,0,0"}})
    split = {"data": {"paths": ["a"], "weights": [], "validation_paths": ["v", "w"], "validation_weights": [1, 3]}}
    assert_has(config_of(WITHOUT_DATA, ["--per-split-data-args-path", tmp_path / "a.json"]), split)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-layer 2 --swigul", r"(?s)no flag --num-layer\. Did you mean --num-layers\?.*--swiglu"),
        ("--new-flag", "0.12, 0.20 and 0.21, whose flags mxla knows, have no flag --new-flag"),
        ("--attn-logit-softcapping 50", "--attn-logit-softcapping: mxla's models"),
        ("--muon-split-qkv-per-head --muon-split-mla-qkv", "(?s)unsupported.*-mla-qkv.*-per-head"),
        (MLA + "--attention-latent-norm-epsilon 1e-6", "--attention-latent-norm-epsilon: It must equal"),
        ("--bf16 pretrain_gpt.py", "belongs to no flag"),
        ("--hidden-size x", "--hidden-size: invalid int value: 'x'"),
        ("--normalization rms", "RMSNorm"),
        ("--moe-layer-freq [1]*10**9", "--moe-layer-freq: invalid pattern"),
        ("--moe-layer-freq [1]*9999999999", "--moe-layer-freq: invalid pattern"),
        ("--moe-layer-freq print(1)", "--moe-layer-freq: invalid pattern"),
        ("--qk-clip --qk-layernorm", "(?s)no effect after a QK norm.*--qk-layernorm"),
        ("--fp16 --bf16", "--fp16 and --bf16 contradict"),
        ("--train-samples 8", "--train-iters and --train-samples"),
        ("--lr-warmup-samples 8", "--train-iters and --lr-warmup-samples"),
        ("--data-path a", "--mock-data and --data-path"),
        ("--seq-length 9", "--seq-length 9 exceeds --max-position-embeddings 8"),
        ("--num-attention-heads 3", "width is --hidden-size, heads is --num-attention-heads"),
        ("--global-batch-size 3", "(?s)--global-batch-size.*--micro-batch-size"),
        ("--tensor-model-parallel-size 0", "--tensor-model-parallel-size must be at least 1"),
        ("--tensor-model-parallel-size 3", "--tensor-model-parallel-size"),
        ("--expert-model-parallel-size 2", "needs --num-experts"),
        (MOE + "--moe-router-topk 1", "needs --moe-router-pre-softmax"),
        ("--rampup-batch-size 2 0 10 --global-batch-size 4", "--rampup-batch-size"),
        ("--hybrid-override-pattern MMM", "--num-layers is 2, but .* 3"),
        (MOE + "--moe-layer-freq 0", "--moe-layer-freq must be at least 1"),
        (MOE + "--moe-layer-freq [1]", "lists 1 layers, but --num-layers is 2"),
        ("--optimizer sgd --use-mup --window-size 1,1", "(?s)--optimizer: sgd.*--use-mup.*--window-size"),
    ],
)
def test_a_mistake_names_its_flags(flags, message):
    with pytest.raises(InputError, match=message):
        config_of(TINY, flags)


def test_every_flag_parses_and_has_a_verdict():
    samples = {"int": "7", "float": "0.7", "pattern": "2", "pair": "1,0"}
    words = []
    for flag in table().values():
        count = int(flag.values) if flag.values.isdigit() else 1
        words += [flag.flag, *[(flag.choices or [samples.get(flag.type, "x")])[0]] * count]
        assert flag.kind in HONOURED | NO_EFFECT | UNSUPPORTED
    found = Translation(words).verdicts
    assert len(found) == len(table()) == 1094
    for kinds, verdict in ((UNSUPPORTED, "unsupported"), (NO_EFFECT, "no_effect")):
        assert {found[flag.flag][0] for flag in table().values() if flag.kind in kinds} == {verdict}
    assert parse(["--moe-upcycling-granularity", "1"]).verdicts({})["--moe-upcycling-granularity"][0] == "no_effect"


def test_the_translation_reads_every_flag_that_is_honoured():
    paths = Path(mxla.__file__).parent.glob("**/megatron/*.py")
    source = "".join(path.read_text() for path in paths if path.stem != "export")
    read = set(re.findall(r"args\.(\w+)", source)) | set(rules.ARGUMENT_OF_SETTING.values())
    read |= {f"lr_{name}_{unit}" for name in ("decay", "warmup", "wsd_decay") for unit in ("iters", "samples")}
    honoured = {flag.name for flag in table().values() if flag.kind in HONOURED}
    # These can only ask for what is done anyway.
    assert honoured - read == {"accumulate_allreduce_grads_in_fp32", "dataloader_type"}


def test_the_command_checks_a_job_without_its_files_and_writes_it_as_yaml(tmp_path):
    words = map(str, job("mixtral_8x7b"))
    result = mxla_command("megatron", "--check", "--json", *words, "--gpus", 64, "--write-config", tmp_path / "a.yaml")
    found = json.loads(result.stdout)
    assert result.returncode == 0 and found["parameters"] == JOBS["mixtral_8x7b"]["parameters"]
    assert (found["flags"]["--swiglu"], found["flags"]["--moe-grouped-gemm"]) == ("honoured", "no_effect")
    assert Config.load(tmp_path / "a.yaml").model_dump(mode="json") == found["config"]
    result = mxla_command("megatron", "--check", "--json", *TINY.split(), "--use-mup")
    assert result.returncode == 2 and json.loads(result.stdout)["flags"]["--use-mup"] == "unsupported"
