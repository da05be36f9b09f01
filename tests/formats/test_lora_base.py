"""A LoRA checkpoint names its base in place of repeating it, and never opens with another."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch

import mxla
from mxla import InputError
from mxla.api.evaluation import evaluate
from mxla.api.exporting import export_model
from mxla.checkpoint.store import latest_checkpoint
from mxla.formats.averaging import average
from mxla.formats.opening import open_model
from mxla.inference.generation import generate
from tests.data.files import as_lines, write
from tests.formats.test_wrappers import wrapped
from tests.pretrained import logits, make, opened
from tests.support import assert_close, assert_identical, mesh, set_weights, small, trainer_on, weights, whole_state

LORA = {"lora": {"rank": 2, "targets": "q_proj,v_proj,down_proj"}}
SIZES = {"train": {"steps": 4, "seq_len": 8, "batch_size": 4}, "optimizer": {"lr": 0.02, "warmup_steps": 0}}


def config_for(base, *layers):
    model = open_model(base).config.model_dump(include={"model", "data"})
    return mxla.Config.from_settings(model, {"checkpoint.start_from": base}, SIZES, LORA, mesh(), *layers)


def saved(base, out, *layers):
    """Saves a run at its step 0, with adapters that are not zero. Returns its trainer."""
    trainer = trainer_on(config_for(base, *layers), out=out)
    set_weights(trainer, {name: x + 0.1 if ".adapter." in name else x for name, x in weights(trainer).items()})
    trainer.save()
    return trainer


def arrays(model):
    return {name: weight.read() for name, weight in open_model(model).weights().items()}


def frozen_in(run):
    return {name for name in latest_checkpoint(run).arrays("weights") if ".adapter." not in name}


@pytest.fixture
def base(tmp_path):
    make("llama-tied", tmp_path / "base")
    return tmp_path / "base"


def test_a_checkpoint_is_hardly_larger_than_its_adapters_and_their_moments(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "head_dim": 64}
    make("llama-tied", tmp_path / "base", **sizes)
    saved(tmp_path / "base", tmp_path / "run", {"lora": {"rank": 16, "targets": "q_proj,v_proj"}})
    checkpoint = latest_checkpoint(tmp_path / "run")
    size = sum(file.stat().st_size for file in (tmp_path / "run/checkpoints").rglob("*") if file.is_file())
    adapters = 2 * 16 * ((512 + 512) + (512 + 128))
    assert 1 < (size - len(json.dumps(checkpoint.tokenizer))) / (3 * 4 * adapters) < 1.1
    assert checkpoint.record["format"] == 2


@pytest.mark.parametrize("compute", ["float32", "bfloat16"])
def test_a_checkpoint_opens_and_resumes_as_one_that_holds_its_base(compute, base, tmp_path):
    settings = {"precision.compute": compute, "lora.unfrozen": "norm"}
    trainer = saved(base, tmp_path / "run", settings)
    saved(base, tmp_path / "whole", settings, {"lora.save_base": True})
    assert all("norm" in name for name in frozen_in(tmp_path / "run"))
    resumed = trainer_on(config_for(base, settings, mesh(fsdp=2, tensor=2)), out=tmp_path / "run")
    assert_identical(whole_state(resumed), whole_state(trainer))
    found = arrays(tmp_path / "run")
    shutil.rmtree(base)
    assert_identical(found, arrays(tmp_path / "whole"))
    assert latest_checkpoint(tmp_path / "whole").record["format"] == 1


def test_a_base_that_has_moved_is_missed_and_can_be_pointed_at(base, tmp_path, monkeypatch):
    trainer = saved(base, tmp_path / "run")
    wanted = arrays(tmp_path / "run")
    moved = base.rename(tmp_path / "moved")
    for action in (lambda: arrays(tmp_path / "run"), lambda: trainer_on(trainer.config, out=tmp_path / "run")):
        with pytest.raises(InputError, match=rf"its base, {base}\..*does not exist.*MXLA_LORA_BASE"):
            action()
    with monkeypatch.context() as patch:
        patch.setenv("MXLA_LORA_BASE", str(tmp_path / "run"))
        with pytest.raises(InputError, match="another model"):
            arrays(tmp_path / "run")
        patch.setenv("MXLA_LORA_BASE", str(moved))
        assert_identical(arrays(tmp_path / "run"), wanted)

    # Its next checkpoint names the new place. This one skips a step, so that nothing is compiled.
    resumed = trainer_on(config_for(moved, {"train.skip_steps": 1}), out=tmp_path / "run")
    resumed.pass_skipped_steps()
    resumed.save()
    assert_identical(arrays(tmp_path / "run/checkpoints/1"), wanted)
    (tmp_path / "both").mkdir()
    for name in ("moved", "run"):
        (tmp_path / name).rename(tmp_path / "both" / name)
    assert_identical(arrays(tmp_path / "both/run"), wanted)


def test_other_files_with_the_same_weights_are_the_base_and_one_changed_number_is_not(base, tmp_path, monkeypatch):
    trainer = saved(base, tmp_path / "run")
    wanted = arrays(tmp_path / "run")
    tensors = safetensors.numpy.load_file(base / "model.safetensors")
    shutil.rmtree(base)
    make("llama-tied", base, shard="20KB")
    assert_identical(arrays(tmp_path / "run"), wanted)

    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] += 1e-3
    safetensors.numpy.save_file(tensors, base / "model.safetensors")
    for is_sampled in (True, False):
        if not is_sampled:  # The fingerprint reads only some pages of a large file.
            fingerprint = latest_checkpoint(tmp_path / "run").record["base"]["fingerprint"]
            monkeypatch.setattr("mxla.formats.huggingface.folder.Folder.fingerprint", fingerprint)
        for action in (lambda: arrays(tmp_path / "run"), lambda: trainer_on(trainer.config, out=tmp_path / "run")):
            with pytest.raises(InputError, match=r"layers\.1\.mlp\.up\.weight has changed.*Restore the base"):
                action()
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["0"]


def save_steps(trainer, count):
    for _ in range(count):
        trainer.counters = trainer.counters.after_step(trainer.config.train)
        trainer.save()


def test_a_step_of_a_run_outlasts_that_runs_pruning_and_going_back(tmp_path):
    config = small({"checkpoint": {"keep": 1, "keep_every": 4}})
    parent = trainer_on(config, out=tmp_path / "parent")
    save_steps(parent, 5)
    saved(tmp_path / "parent", tmp_path / "run")
    saved(tmp_path / "run", tmp_path / "second")
    assert not frozen_in(tmp_path / "run") | frozen_in(tmp_path / "second")
    wanted = arrays(tmp_path / "second")
    save_steps(parent, 2)
    assert parent.store.steps() == [4, 5, 7]
    again = trainer_on(config.override({"checkpoint.resume_step": 4}), out=tmp_path / "parent")
    set_weights(again, {name: 2 * array for name, array in weights(again).items()})
    save_steps(again, 1)
    assert_identical(arrays(tmp_path / "second"), wanted)
    shutil.rmtree(tmp_path / "parent/checkpoints/abandoned-5")
    with pytest.raises(InputError, match="another model or step"):
        arrays(tmp_path / "second")


def test_a_step_that_cannot_be_protected_is_saved_with_the_adapters(tmp_path, monkeypatch):
    save_steps(trainer_on(small(), out=tmp_path / "parent"), 1)
    monkeypatch.setattr("mxla.checkpoint.store._BRANCHED", "no such folder/branched")  # As on a read-only disk.
    saved(tmp_path / "parent", tmp_path / "run")
    wanted = arrays(tmp_path / "run")
    shutil.rmtree(tmp_path / "parent")
    assert_identical(arrays(tmp_path / "run"), wanted)


@pytest.mark.exhaustive
def test_frozen_weights_that_the_base_lacks_are_saved(base, tmp_path):
    upcycling = {"model.moe": {"experts": 2, "top_k": 1}}
    trainer = saved(base, tmp_path / "run", upcycling)
    assert frozen_in(tmp_path / "run") == {name for name in arrays(tmp_path / "run") if ".moe." in name}
    assert_identical(whole_state(trainer_on(trainer.config, out=tmp_path / "run")), whole_state(trainer))


@pytest.mark.exhaustive
def test_a_run_that_takes_over_the_optimizer_takes_over_the_base(base, tmp_path):
    first = saved(base, tmp_path / "first")
    trainer_on(config_for(tmp_path / "first", {"checkpoint.take_over": "optimizer"}), out=tmp_path / "run").save()
    shutil.rmtree(tmp_path / "first")
    assert not frozen_in(tmp_path / "run")
    assert_identical(weights(trainer_on(config_for(base), out=tmp_path / "run")), weights(first))


@pytest.mark.exhaustive
def test_tensors_beside_the_text_model_stay_in_the_base(tmp_path):
    wrapped("gemma3", tmp_path / "base")
    saved(tmp_path / "base", tmp_path / "run")
    assert not (tmp_path / "run/checkpoints/0/unused").exists()
    found, wanted = (open_model(tmp_path / name).unused_tensors() for name in ("run", "base"))
    assert wanted
    assert_identical(*({name: weight.read() for name, weight in each.items()} for each in (found, wanted)))


def test_a_base_on_the_hub_is_taken_at_its_revision(base, tmp_path, monkeypatch):
    commits = {None: shutil.copytree(base, tmp_path / "first"), "first": tmp_path / "first"}
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, revision, allow_patterns: commits[revision])
    saved("someone/model", tmp_path / "run")
    wanted = arrays(tmp_path / "run")
    make("llama-tied", tmp_path / "second", dtype=torch.bfloat16)
    commits |= {None: tmp_path / "second", "second": tmp_path / "second"}
    assert_identical(arrays(tmp_path / "run"), wanted)


@pytest.mark.exhaustive
@pytest.mark.parametrize("processes", [1, 2])
def test_every_command_takes_such_a_checkpoint(processes, base, tmp_path, monkeypatch):
    (data,) = write(tmp_path, {"text.jsonl": as_lines([{"text": f"{n} and {n} make {2 * n}."} for n in range(300)])})
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    run = tmp_path / "run"

    def train(start, *settings):
        command = [sys.executable, "-m", "mxla"]
        if processes > 1:
            command += ["launch", "--processes", processes, "--"]
        command += ["train", "--from", start, "--data", data, "--out", run, "lora.rank=2", "lora.targets=q_proj,v_proj"]
        command += ["train.steps=4", "train.seq_len=16", "train.batch_size=8", "optimizer.lr=0.02", *settings]
        subprocess.run(list(map(str, command)), check=True)

    train(base, "train.stop_every=2", f"parallel.fsdp={processes}")
    train(base.rename(tmp_path / "moved"), f"parallel.tensor={processes}")
    assert not frozen_in(run)
    merged = mxla.Run(run).export(tmp_path / "merged")
    export_model(run, tmp_path / "adapter", form="peft")
    assert_close(arrays(tmp_path / "adapter"), arrays(merged), 1e-6)
    tokens = [[5, 9, 200]]
    np.testing.assert_allclose(mxla.load_model(run)(tokens), logits(opened(merged), tokens), atol=1e-4)
    assert evaluate(run, [str(data)])["loss"] == pytest.approx(
        evaluate(merged, [str(data)], {"train.seq_len": 16})["loss"]
    )
    assert mxla.Run(run).evaluate() > 0
    texts = [generate(model, "1 and", max_new_tokens=5, seed=0, temperature=0)[0] for model in (run, merged)]
    assert texts[0] == texts[1]
    average([open_model(run / "checkpoints/4")] * 2, tmp_path / "mean")
    shutil.rmtree(tmp_path / "moved")
    assert_close(arrays(tmp_path / "mean"), arrays(merged), 1e-6)


@pytest.mark.exhaustive
def test_a_base_may_be_megatrons(tmp_path):
    make("qwen3-tied", base := tmp_path / "base")
    export_model(base, tmp_path / "megatron", form="megatron")
    saved(tmp_path / "megatron", tmp_path / "run")
    saved(base, tmp_path / "other")
    assert not frozen_in(tmp_path / "run")
    assert_identical(arrays(tmp_path / "run"), arrays(tmp_path / "other"))


@pytest.mark.exhaustive
def test_a_later_stage_names_the_same_base(base, tmp_path):
    trainer = trainer_on(config_for(base, {"stages": [{"after": 1, "train": {"batch_size": 8}}]}), out=tmp_path / "run")
    trainer.step()
    trainer.begin_next_stage()
    save_steps(trainer, 1)
    assert not frozen_in(tmp_path / "run")
    assert_identical(arrays(tmp_path / "run"), arrays(tmp_path / "run/checkpoints/1"))
