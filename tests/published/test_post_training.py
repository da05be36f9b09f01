"""Each notebook on post-training visibly teaches its published model, on held-out data."""

import re
from pathlib import Path

import nbformat
import pytest

import mxla

pytestmark = pytest.mark.exhaustive


@pytest.fixture
def run_notebook(tmp_path, monkeypatch, capsys):
    """Runs a notebook's cells here, on one device. Returns its variables and its log."""
    import __main__

    monkeypatch.chdir(tmp_path)
    load = mxla.Config.from_settings.__func__
    on_one_device = classmethod(lambda cls, *layers: load(cls, {"parallel.data": 1}, *layers))
    monkeypatch.setattr(mxla.Config, "from_settings", on_one_device)

    def run(name):
        variables = {}
        for cell in nbformat.read(Path(__file__).parents[2] / "notebooks" / f"{name}.ipynb", 4).cells:
            if cell.cell_type == "code":
                exec(cell.source, variables)
                monkeypatch.setattr(__main__, "correct", variables.get("correct"), raising=False)
        return variables, capsys.readouterr().err

    return run


def test_a_loss_of_ones_own(run_notebook):
    variables, _ = run_notebook("5-your-own-loss")
    assert variables["after"] < variables["before"] / 10
    assert mxla.load_model("models/no-blue").config.model.layers == 30


def test_preferred_answers_win(run_notebook):
    variables, _ = run_notebook("6-dpo")
    last = variables["run"].metrics[-1]
    assert last["eval_reward_accuracy"] == 1 and last["eval_loss"] < 0.2


def test_the_student_nears_its_teacher(run_notebook):
    variables, log = run_notebook("7-distillation")
    start = float(re.search(r"(\S+) on the validation data", log)[1])
    assert variables["run"].metrics[-1]["eval_divergence"] < start / 2


def test_the_reward_rises(run_notebook):
    variables, log = run_notebook("8-grpo")
    start = float(re.search(r"starting reward: (\S+)", log)[1])
    assert variables["run"].metrics[-1]["eval_reward"] > start + 0.4
