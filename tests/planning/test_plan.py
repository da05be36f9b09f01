"""`mxla plan`: counts that equal the model's, layouts that run, and a run that does not fit is told what would."""

import json
import math
import shlex
import subprocess
import sys

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mxla
from benchmarks import planner
from mxla import Config, InputError
from mxla.checkpoint.source import weight_shapes
from mxla.cluster.gpus import GPUS
from mxla.config.root import presets
from mxla.config.schedules import run_samples
from mxla.config.vocabulary import resolve_model_sizes
from mxla.formats.huggingface.configs import write_model
from mxla.formats.huggingface.matching import match_architecture
from mxla.planning import auto_layout
from mxla.planning.search import Search, estimate_own_layout
from mxla.planning.shapes import Shapes
from mxla.training import memory_check
from mxla.training.train_step import TrainStep
from tests.support import needs_cuda_wheels, small

NARROW = [f"model.{x}" for x in ("layers=2", "width=256", "heads=2", "kv_heads=2", "mlp_width=512", "vocab_size=512")]


def chosen(layout):
    return dict(item.split("=") for item in layout["overrides"])


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "mxla", "plan", *arguments], capture_output=True, text=True, check=False
    )


def built_parameters(model):
    shapes = weight_shapes(model).items()
    return sum(math.prod(shape) for name, shape in shapes if not name.startswith("mtp.") and "router_bias" not in name)


@pytest.mark.parametrize(
    "preset", [x for x in presets() if Config.load(x).model.family in ("decoder", "bert") and "demo" not in x]
)
def test_parameters_are_those_of_transformers(preset):
    import torch
    import transformers

    config = resolve_model_sizes(Config.load(preset), 257)
    found = match_architecture(config.model, None)
    fields = write_model(found.model, found.model_type)
    with torch.device("meta"):
        theirs = getattr(transformers, fields["architectures"][0])(transformers.AutoConfig.for_model(**fields))
    assert Shapes(config.model, 1).parameters == sum(x.numel() for x in theirs.parameters())


@settings(max_examples=12)
@given(
    st.fixed_dictionaries({name: st.booleans() for name in ("bias", "qkv_bias", "mlp_bias", "qk_norm", "tied_head")}),
    st.data(),
)
def test_parameters_are_those_of_the_built_model(switches, data):
    parts = [
        {"norm": "layer", "activation": "gelu"},
        {"positions": "learned"},
        {"pattern": "M*-E", "layers": 4, "mamba": {"head_size": 6, "groups": 2, "state": 4}},
        {"moe": {"shared_width": 6, "shared_gate": True, "width": 10}},
    ]
    layers = [{"model": x} for x in ({"moe.experts": 3}, switches, *(x for x in parts if data.draw(st.booleans())))]
    model = resolve_model_sizes(small(*layers), 257).model
    assert Shapes(model, 1).parameters == built_parameters(model)


def test_active_parameters_are_the_published_ones():
    found = {name: Shapes(Config.load(name).model, 1).active_parameters for name in ("mixtral-8x7b", "qwen3-30b-a3b")}
    assert found == {"mixtral-8x7b": 12_879_925_248, "qwen3-30b-a3b": 3_353_032_704}


@pytest.mark.parametrize("preset", ["tiny", "tiny-hybrid", "tiny-deepseek"])
def test_every_layout_builds_and_holds_the_estimated_optimizer_state(preset):
    layouts = mxla.plan(preset, gpus="8xH100", overrides={"model.vocab_size": 512, "precision.compute": "bfloat16"})[
        "layouts"
    ]
    speeds = [layout["tokens_per_second_per_gpu"] for layout in layouts]
    assert speeds == sorted(speeds, reverse=True) and len({tuple(x["overrides"]) for x in layouts}) == 10
    for layout in layouts:
        train_step = TrainStep(Config.load(preset, ["model.vocab_size=512", *layout["overrides"]]), jax.devices())
        state = sum(
            4 * math.prod(x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(train_step.abstract_state.optimizer)
        )
        assert train_step.layout.size() == 8 and 1 <= state / 2**30 / layout["memory_parts_gib"]["optimizer"] < 1.15


def test_what_is_given_is_held_and_a_presets_choice_is_not(tmp_path):
    fixed = {"parallel.tensor": "1", "train.recompute": "full", "train.micro_batch_size": "2"}
    (tmp_path / "a b.yaml").write_text("preset: llama3-8b\n" + "".join(f"{k}: {x}\n" for k, x in fixed.items()))
    sources = [("llama3-8b", fixed), (Config.load("llama3-8b").override(fixed), ()), (tmp_path / "a b.yaml", ())]
    for source, overrides in sources:
        layouts = mxla.plan(source, gpus="16xH100", overrides=overrides)["layouts"]
        assert len(layouts) > 1 and all(chosen(layout).items() >= fixed.items() for layout in layouts)
    assert mxla.plan(model=str(source), gpus="16xH100")["layouts"][0]["overrides"] == layouts[0]["overrides"]
    assert shlex.split(layouts[0]["command"])[2] == str(tmp_path / "a b.yaml")
    assert {chosen(x)["train.micro_batch_size"] for x in mxla.plan("llama2-7b", gpus="8xH200")["layouts"]} != {"1"}


@pytest.mark.parametrize("overrides", [{}, {"train.micro_batch_size": 2}])
def test_a_mixtures_microbatch_stays(overrides):
    config = Config.load("tiny-moe", overrides)
    found = {chosen(x)["train.micro_batch_size"] for x in mxla.plan(config, gpus="4xA100")["layouts"]}
    assert found == {str(config.train.micro_batch_size or 1)}


def test_if_nothing_fits_it_gives_the_fewest_gpus_that_do():
    found = mxla.plan("llama3-70b", gpus="2xH100")
    assert not any(layout["fits"] for layout in found["layouts"])
    fits = [mxla.plan("llama3-70b", gpus=f"{found['fewest_gpus'] - n}xH100")["layouts"][0]["fits"] for n in (0, 8)]
    assert fits == [True, False]
    assert mxla.plan("llama3-8b", gpus="2xH100")["fewest_gpus"] == 3


def test_a_ramped_run_is_as_long_as_was_asked():
    ramp = [f"train.rampup.{x}" for x in ("start=8", "increment=8", "samples=1000000")]
    for tokens in (10**9, 10**11):
        command = mxla.plan("llama3-8b", gpus="8xH100", tokens=tokens, overrides=ramp)["layouts"][0]["command"]
        train = Config.load("llama3-8b", [word for word in shlex.split(command) if "=" in word]).train
        assert run_samples(train, train.steps - 1) < tokens / train.seq_len <= run_samples(train)
    found = mxla.plan("llama3-8b", gpus="8xH100", overrides=[*ramp, "train.steps=10"])
    assert found["tokens"] == 80 * train.seq_len


def test_a_new_layout_replaces_all_of_an_old_one():
    old = Config.load("tiny-moe", {"model.vocab_size": 256, "parallel": {"pipeline": 2, "pipeline_chunks": 2}})
    for estimate in Search(old, GPUS["H100"], ()).ranked(4):
        assert estimate_own_layout(old.override(estimate.settings), 4, GPUS["H100"]).time == estimate.time


def test_what_is_offloaded_must_fit_on_the_host():
    def layouts(*overrides):
        return mxla.plan("llama3-8b", gpus="8xH100", overrides=["parallel.fsdp=8", *overrides])["layouts"]

    fixed = "train.micro_batch_size=1", "train.recompute=none"
    plain, moved = (layouts(*fixed, *x)[0] for x in ([], ["offload.optimizer=true", "offload.activations=projections"]))
    assert plain["host_gib"] == 0 and moved["host_gib"] == pytest.approx(plain["memory_gib"] - moved["memory_gib"])
    (large,) = layouts("offload.activations=[inputs,projections,mixers]", "train.micro_batch_size=16", fixed[1])
    assert large["host_gib"] > 200 and not large["fits"]


def test_a_presets_recomputation_does_not_rule_out_offloading():
    asked = {"model.layers": 4, "offload.activations": ["mixers"]}
    for layout in mxla.plan("deepseek-v3", gpus="64xH100", overrides=asked)["layouts"]:
        assert chosen(layout)["train.recompute"] != "full" and layout["host_gib"] > 0
    with pytest.raises(InputError, match="keeps no mixers"):
        mxla.plan("deepseek-v3", gpus="64xH100", overrides=asked | {"train.recompute": "full"})


def test_a_planned_run_may_offload_what_its_preset_recomputes(tmp_path):
    asked = {"model": "deepseek-v3", "data": "mock", "out": tmp_path, "overrides": {"offload.activations": ["mixers"]}}
    with pytest.raises(InputError, match=r"No layout of 8 x H100 fits.* of the host's"):
        mxla.train(**asked, auto_layout=True)
    with pytest.raises(InputError, match="keeps no mixers"):
        mxla.train(**asked)


def test_experts_that_cannot_train_in_a_recipe_get_no_plan():
    asked = ["precision.compute=fp8", "precision.fp8.recipe=blockwise", "kernels.moe=xla"]
    with pytest.raises(InputError, match="would widen blockwise FP8"):
        mxla.plan("mixtral-8x7b", gpus="32xH100", overrides=asked)


def test_excluded_layers_and_unfrozen_tables_count():
    def best(*overrides):
        return mxla.plan("llama3-8b", gpus="8xH100", overrides=["parallel.fsdp=8", *overrides])["layouts"][0]

    fp8 = "precision.compute=fp8"
    speeds = [best(*x)["tokens_per_second_per_gpu"] for x in ([], [fp8, "precision.fp8.last_layers=16"], [fp8])]
    assert 1 / speeds[1] == pytest.approx((1 / speeds[0] + 1 / speeds[2]) / 2, rel=0.02)
    lora = "lora.rank=8", "train.micro_batch_size=1", "train.recompute=none"
    more = best(*lora, "lora.unfrozen=embedding")["memory_gib"] - best(*lora)["memory_gib"]
    assert more == pytest.approx(16 * 2 * 128256 * 4096 / 8 / 2**30)


def test_days_and_cost_follow_from_the_speed():
    found = mxla.plan("llama3-8b", gpus="64xh200", tokens="1.5T", price=2)
    best = found["layouts"][0]
    hours = 1.5e12 / best["tokens_per_second_per_gpu"] / 3600
    assert (best["days"], best["dollars"]) == pytest.approx((hours / 64 / 24, hours * 2))
    assert "train.steps=1430512" in best["command"] and set(best["basis"].values()) == {"estimated"}


def test_speeds_are_as_near_the_published_ones_as_the_manual_says():
    assert [round(row.ratio, 2) for row in planner.speed()] == [1.16, 1.02, 0.86, 1.08]


def test_the_type_of_the_gradients_sums_is_priced():
    def best(reduce):
        fixed = ["parallel.fsdp=64", "train.micro_batch_size=1", "train.recompute=none", "train.seq_len=2048"]
        return mxla.plan("llama3-8b", gpus="64xH100", overrides=[*fixed, *reduce])["layouts"][0]

    default, narrow, null = map(best, ([], ["precision.reduce=bfloat16"], ["precision.reduce=null"]))
    assert default["memory_gib"] > narrow["memory_gib"] == null["memory_gib"]
    assert default["days"] > narrow["days"] == null["days"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gpus": "8xV100"}, "Unknown GPU.*H100, H200, A100, B200"),
        ({"gpus": "0xH100"}, "1 to 65,536"),
        ({"gpus": "8xA100", "overrides": ["precision.compute=fp8"]}, "A100 has no such FP8"),
        ({"gpus": "8xH100", "tokens": "lots"}, "no number of tokens"),
        ({"gpus": "8xH100", "overrides": ["parallel.tensor=3"]}, "No layout suits.*parallel.tensor=3"),
        ({"gpus": "8xH100", "tokens": "1T", "overrides": ["train.steps=5"]}, "--tokens or train.steps"),
        ({"gpus": "8xH100", "overrides": ["lora.rank=8", "optimizer.name=muon"]}, "no effect on LoRA"),
        ({"gpus": "8xH100", "hlo": "no/such/folder/x"}, "folder does not exist"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        mxla.plan("llama3-8b", **arguments)


def test_an_estimate_imports_no_model():
    code = "import mxla, sys; mxla.plan('llama3-8b', gpus='8xH100'); sys.exit('flax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.exhaustive
@needs_cuda_wheels
def test_the_command_compiles_the_best_layout_and_writes_it(tmp_path):
    options = "--model", "llama3-8b", "--gpus", "2xH100", "train.seq_len=512", "parallel.fsdp=2", *NARROW
    result = command(*options, "--json", "--hlo", str(tmp_path / "step.hlo"))
    best = json.loads(result.stdout)["layouts"][0]
    assert (
        best["basis"]["compiled_memory_gib"] == best["basis"]["fits"] == "compiled" and best["compiled_memory_gib"] > 0
    )
    assert best["kernels"] == dict.fromkeys(("attention", "norm", "mlp", "loss"), "pallas")
    assert best["collectives"]["reduce-scatter"]["gb"] > 0
    assert 0 < best["compiled_communication"] < 1 and best["basis"]["compiled_communication"] == "modelled"
    assert "mosaic_gpu" in (tmp_path / "step.hlo").read_text()
    text = command(*options).stdout
    assert "Estimated for 2 x H100" in text and text.splitlines()[-1] == best["command"]


def test_a_run_takes_the_planners_layout_and_keeps_its_loss(corpus, tmp_path):
    given = {"model.layers": 1, "train.steps": 2, "train.seq_len": 16, "log.every": 1, "eval.every": 0}
    arguments = {"model": "tiny-moe", "data": corpus}
    planned = mxla.train(out=tmp_path / "a", auto_layout=True, overrides=given | {"parallel.tensor": 2}, **arguments)
    plain = mxla.train(out=tmp_path / "b", overrides=given | {"parallel.data": 1}, **arguments)
    parallel = planned.config.parallel
    assert parallel.tensor == 2 and parallel.data * parallel.fsdp == 4
    for name in ("loss", "grad_norm", "balance_loss"):
        assert planned.metrics[-1][name] == pytest.approx(plain.metrics[-1][name], rel=1e-4)


def test_state_that_cannot_fit_is_refused_before_the_data_is_read(monkeypatch, tmp_path):
    for module in (memory_check, auto_layout):
        monkeypatch.setattr(module, "memory_limit", lambda _: 72 * 2**30)
    with pytest.raises(InputError, match=r"state alone need 98\.6 GiB.*parallel.fsdp=8.*fewer than 24 of these GPUs"):
        mxla.train(model="llama3-70b", data=tmp_path / "missing", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_step_that_cannot_fit_is_refused_with_a_layout_that_does(monkeypatch, tmp_path, capsys):
    for module in (memory_check, auto_layout):
        monkeypatch.setattr(module, "memory_limit", lambda _: 2**21)
    config = small({"train.batch_size": 1024, "parallel.data": 8, "model.layers": 1})
    with pytest.raises(
        InputError, match=r"compiled step needs.*micro_batch_size under 128.*planner's choice.*parallel"
    ):
        mxla.train(config, data="mock", out=tmp_path)
    log = capsys.readouterr().err
    assert "may not fit" in log and "step 1" not in log


@needs_cuda_wheels
@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
def test_estimated_memory_is_within_15_percent_of_compiled_memory():
    assert [row for row in planner.memory() if abs(row.ratio - 1) > 0.15] == []
