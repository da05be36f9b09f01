"""A model that is changed in Python and saved is the same model for every command."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import mxla
from mxla.formats.opening import open_model
from mxla.inference.generation import generate
from tests.commands import mxla_command
from tests.pretrained import greedy, logits, make, opened
from tests.support import mesh

TOKENS = [[5, 9, 200, 7]]


def test_an_edited_model_is_exported_and_generates_as_it_computes(tmp_path):
    original = make("llama", tmp_path / "hf")
    model = mxla.load_model(tmp_path / "hf", overrides=mesh(fsdp=2, tensor=2))
    for key, weight in model.weights.items():
        if "mlp" in key:
            weight[...] *= -2
    model.weights[key] = 2 * weight[...]  # A plain array in place of the variable.
    folder = model.save(tmp_path / "edited")
    assert mxla_command("export", folder, tmp_path / "out", "--dtype", "float32").returncode == 0
    theirs = opened(tmp_path / "out")
    np.testing.assert_allclose(logits(theirs, TOKENS), model(TOKENS), atol=1e-4)
    assert np.abs(logits(theirs, TOKENS) - logits(original, TOKENS)).max() > 0.1
    saved = open_model(folder)
    assert saved.tokenizer == open_model(tmp_path / "hf").tokenizer and saved.config.data.reader_version == 2
    assert generate(folder, "<|im_start|>", max_new_tokens=4, seed=0, temperature=0).tokens == greedy(theirs, [2], 4)
    with pytest.raises(mxla.InputError, match="already there"):
        model.save(folder)
    with pytest.raises(mxla.InputError, match="is an address"):
        model.save(f"file://{tmp_path}/elsewhere")
    for taken in (folder, tmp_path / "hf"):
        with pytest.raises(mxla.InputError, match="holds a saved model"):
            mxla.Trainer(model.config, batches=[], out=taken)


def test_a_config_json_of_the_users_does_not_hide_a_run(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "promises/stored/format-1/tiny", tmp_path / "run")
    wanted = open_model(run).path
    (run / "config.json").write_text('{"experiment": 3}')
    assert open_model(run).path == wanted


@pytest.mark.slow
def test_a_trainers_model_is_saved_with_its_adapters_and_can_be_trained_further(tmp_path):
    make("llama", tmp_path / "hf")
    settings = {
        "lora.rank": 2,
        "optimizer.lr": 0.1,
        "optimizer.warmup_steps": 0,
        "train.seq_len": 3,
        "train.batch_size": 8,
    }
    batches = [{"tokens": np.array(TOKENS * 8)}]
    trainer = mxla.Trainer(mxla.load_model(tmp_path / "hf").config.override(settings), batches=batches)
    before = np.asarray(trainer.model(TOKENS))
    trainer.step()
    loaded = mxla.load_model(trainer.model.save(tmp_path / "tuned"))
    np.testing.assert_allclose(loaded(TOKENS), trainer.model(TOKENS), atol=1e-4)
    assert np.abs(loaded(TOKENS) - before).max() > 0.01
    again = mxla.Trainer(loaded.config, batches=batches)
    np.testing.assert_allclose(again.model(TOKENS), loaded(TOKENS), atol=1e-4)
