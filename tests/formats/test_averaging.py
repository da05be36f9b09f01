"""An average of saved models is NumPy's, and opens wherever a model does."""

import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import mxla
from mxla import InputError
from mxla.api.evaluation import evaluate
from mxla.api.exporting import export_model
from mxla.cli.main import app
from mxla.formats.averaging import average
from mxla.formats.opening import open_model
from tests.support import assert_close, assert_identical, mesh, small

SETTINGS = {
    "train": {"steps": 3, "batch_size": 4},
    "checkpoint.every": 1,
    "optimizer.average_decay": 0.8,
    "eval.every": 0,
}


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    return mxla.train(small(SETTINGS), data=corpus, out=tmp_path_factory.mktemp("run"))


def steps_of(run):
    return [run.path / "checkpoints" / step for step in "123"]


def arrays(model):
    return {name: weight.read() for name, weight in open_model(model).weights().items()}


def weighted_mean(models, weights=None):
    each = list(map(arrays, models))
    stacks = {name: np.array([of_one[name] for of_one in each], np.float64) for name in each[0]}
    return {name: np.average(stack, axis=0, weights=weights).astype(np.float32) for name, stack in stacks.items()}


def test_the_command_writes_numpys_mean_as_a_model_that_other_commands_open(run, corpus, tmp_path):
    folder = tmp_path / "mean"
    assert CliRunner().invoke(app, ["average", *map(str, steps_of(run)), "--out", str(folder)]).exit_code == 0
    assert_identical(arrays(folder), weighted_mean(steps_of(run)))
    assert np.isfinite(evaluate(folder, [])["loss"])
    export_model(folder, tmp_path / "exported")
    assert_identical(arrays(tmp_path / "exported"), arrays(folder))
    with pytest.raises(InputError, match="holds only weights"):
        settings = {"checkpoint.take_over": "optimizer", "train.steps": 4, "parallel.data": 1}
        mxla.train(start_from=folder, data=corpus, out=tmp_path / "next", overrides=settings)


def test_the_latest_step_gives_the_place_in_the_data_and_an_abandoned_one_is_refused(run, tmp_path):
    average(list(map(open_model, reversed(steps_of(run)))), tmp_path / "mean")
    assert open_model(tmp_path / "mean").record["samples"] == 12
    abandoned = shutil.copytree(steps_of(run)[0], tmp_path / "abandoned-1")
    with pytest.raises(InputError, match="set aside"):
        average([open_model(abandoned), open_model(run.path)], tmp_path / "other")


def test_models_of_different_formats_are_averaged(run, tmp_path):
    first, _, last = steps_of(run)
    export_model(last, tmp_path / "exported")
    average([open_model(first), open_model(tmp_path / "exported")], tmp_path / "mean")
    assert_identical(arrays(tmp_path / "mean"), weighted_mean([first, last]))
    assert mxla.load_model(tmp_path / "mean")(np.zeros((1, 4), int)).shape == (1, 4, 257)


def test_the_running_average_weighs_the_steps_by_its_decay_also_over_a_resume_on_another_layout(run, corpus, tmp_path):
    average([open_model(run.path)], tmp_path / "mean", running=True)
    assert_close(arrays(tmp_path / "mean"), weighted_mean(steps_of(run), [0.64, 0.8, 1]), 1e-6)
    mxla.train(small(SETTINGS, {"train.stop_every": 2}), data=corpus, out=tmp_path / "run")
    resumed = mxla.train(small(SETTINGS, mesh(pipeline=2, tensor=2)), out=tmp_path / "run")
    average([open_model(resumed.path)], tmp_path / "resumed", running=True)
    assert_close(arrays(tmp_path / "resumed"), weighted_mean(steps_of(resumed), [0.64, 0.8, 1]), 1e-6)


def test_a_run_that_takes_over_the_optimizer_goes_on_with_the_average(run, corpus, tmp_path):
    origin = {"checkpoint": {"start_from": steps_of(run)[1], "take_over": "optimizer"}}
    taken_over = mxla.train(small(SETTINGS, origin), data=corpus, out=tmp_path / "run")
    average([open_model(taken_over.path)], tmp_path / "mean", running=True)
    assert_close(arrays(tmp_path / "mean"), weighted_mean(steps_of(run), [0.64, 0.8, 1]), 1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.layers": 1}, r"model\.layers is 1 in one and 2"),
        ({"model.rotary.base": 500}, r"model\.rotary\.base"),
        ({"data": {"tokenizer": "numbers:257", "paths": "mock"}}, "different tokenizers"),
    ],
)
def test_models_whose_weights_mean_something_else_are_refused(run, corpus, settings, message, tmp_path):
    mxla.Trainer(small({"data.paths": corpus}, settings), out=tmp_path / "other").save()
    with pytest.raises(InputError, match=message):
        average([open_model(tmp_path / "other"), open_model(run.path)], tmp_path / "mean")
    with pytest.raises(InputError, match="no running average"):
        average([open_model(tmp_path / "other")], tmp_path / "mean", running=True)
    assert not (tmp_path / "mean").exists()
