"""A run changes only its own files, and one job at a time does."""

import json
import shutil
import subprocess
import sys

import numpy as np
import orbax.checkpoint as ocp
import pytest
from typer.testing import CliRunner

import mxla
from mxla import InputError
from mxla.checkpoint import pieces
from mxla.checkpoint.run_folder import write_config
from mxla.checkpoint.store import Store
from mxla.cli.main import app
from mxla.training.compiler import Compiler
from tests.support import assert_identical, small, trainer_on, weights

MOCK = {"data.paths": "mock", "model.layers": 1, "eval.every": 0, "train.steps": 3}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saved(config, out):
    trainer = trainer_on(config, out=out)
    trainer.step()
    trainer.save()
    return trainer


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return mxla.train(small(MOCK), out=tmp_path_factory.mktemp("finished")).path


@pytest.mark.parametrize("linked", [False, True], ids=["checkpoint.folder", "a link"])
def test_a_copy_of_a_run_leaves_the_originals_checkpoints_and_a_moved_run_goes_on(linked, tmp_path):
    (folder := tmp_path / "scratch").mkdir()
    (original := tmp_path / "original").mkdir()
    if linked:
        (original / "checkpoints").symlink_to(folder)
    config = small({"checkpoint": {"keep": 1, "folder": None if linked else folder}})
    saved(config, original)
    copy, before = shutil.copytree(original, tmp_path / "copy", symlinks=True), contents(folder)
    with pytest.raises(InputError, match=r"belongs to the run .*original"):
        saved(config, copy)
    assert contents(folder) == before
    assert saved(config, original.rename(tmp_path / "moved")).steps_done == 2
    with pytest.raises(InputError, match=r"belongs to the run .*moved"):
        saved(config, copy)
    own = shutil.copytree(folder, tmp_path / "its own")
    assert saved(config.override({"checkpoint.folder": own}), copy).steps_done == 3
    assert Store(tmp_path / "moved").steps() == [1, 2]


@pytest.mark.parametrize("outside", [True, False])
def test_a_copy_of_a_moved_run_prunes_only_its_own_steps(outside, tmp_path):
    config = small({"checkpoint": {"keep": 1, "folder": tmp_path / "scratch" if outside else None}})
    saved(config, tmp_path / "a")
    copy = shutil.copytree((tmp_path / "a").rename(tmp_path / "b"), tmp_path / "c")
    trainer = saved(config, copy)
    trainer.step()
    trainer.save()
    assert Store(copy).steps() == ([1, 3] if outside else [3])


def test_a_resume_never_goes_back_to_a_folder_that_the_run_has_left(finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    moved = {"checkpoint.folder": shutil.copytree(run / "checkpoints", tmp_path / "scratch")}
    assert saved(small(MOCK, moved, {"train.steps": 4, "optimizer.decay_steps": 3}), run).steps_done == 4
    with pytest.raises(InputError, match=r"up to step 4: .* keep checkpoint.folder=.*scratch"):
        trainer_on(small(MOCK), out=run)


LOCKED = "import filelock, sys; filelock.FileLock(sys.argv[1] + '/.lock').acquire(timeout=0)"


def test_a_new_run_holds_its_folder_and_its_checkpoints_folder_from_the_start(tmp_path, monkeypatch):
    config = small(MOCK, {"checkpoint.folder": tmp_path / "scratch"})

    def meet_rivals(compiler, count, compiled=Compiler.train):
        monkeypatch.undo()
        assert b"Timeout" in subprocess.run([sys.executable, "-c", LOCKED, tmp_path / "a"], capture_output=True).stderr
        with pytest.raises(InputError, match=r"scratch belongs to the run .*a on"):
            mxla.train(config, out=tmp_path / "b")
        return compiled(compiler, count)

    monkeypatch.setattr(Compiler, "train", meet_rivals)
    mxla.train(config, out=tmp_path / "a")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "scratch"]
    assert [path.name for path in (tmp_path / "scratch").iterdir()] == ["3"]


def test_of_two_trainers_in_one_folder_the_second_takes_no_step(tmp_path):
    first, second = (trainer_on(small({"train.seed": seed}), out=tmp_path) for seed in (0, 1))
    first.step()
    assert b"Timeout" in subprocess.run([sys.executable, "-c", LOCKED, tmp_path], capture_output=True).stderr
    first.save()
    with pytest.raises(InputError, match="Another job has saved step 1"):
        second.step()
    assert_identical(weights(trainer_on(small(), out=tmp_path)), weights(first))
    subprocess.run([sys.executable, "-c", LOCKED, tmp_path], check=True)  # Neither has anything left to guard.


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "events.jsonl", "kernels.json", "checkpoints/5/a.pt"])
def test_a_users_own_file_is_never_overwritten(name, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"step": 1, "loss": 2.5}\n')
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"which mxla did not write|no checkpoint of mxla's"):
        mxla.train(small(MOCK), out=tmp_path)
    assert {path: x for path, x in contents(tmp_path).items() if path.name != ".lock"} == before


def test_a_report_replaces_only_a_report(finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    assert [CliRunner().invoke(app, ["report", str(run)]).exit_code for _ in range(2)] == [0, 0]
    (run / "report.html").write_text("Mine.")
    assert "no report of mxla's" in str(CliRunner().invoke(app, ["report", str(run)]).exception)
    assert (run / "report.html").read_text() == "Mine."


def test_a_run_whose_checkpoints_have_been_moved_away_does_not_start_again_by_itself(finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    (run / "checkpoints").rename(tmp_path / "archive")
    before = contents(run)
    with pytest.raises(InputError, match=r"has trained before, but .* holds no checkpoint"):
        mxla.train(out=run)
    assert contents(run) == before


@pytest.mark.parametrize(
    ("starts", "last_row", "takes_over", "starts_again"),
    [
        ([0], 4, False, True),
        ([0], 6, False, False),
        ([21], 24, True, True),
        ([21, 21], 24, True, True),
        ([21], 25, True, False),
        ([21, 25], 27, True, False),
        ([5], 7, False, False),
    ],
)
def test_a_killed_run_of_the_first_release_starts_again_only_if_no_save_was_due(
    starts, last_row, takes_over, starts_again, finished, tmp_path
):
    config = small(MOCK, {"train.steps": 40, "checkpoint.every": 5})
    if takes_over:
        config = config.override({"checkpoint.start_from": finished, "checkpoint.take_over": "optimizer"})
    write_config(tmp_path, config)
    events = [{"time": 1.0, "kind": "start", "step": step, "text": f"started after step {step}"} for step in starts]
    (tmp_path / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    (tmp_path / "metrics.jsonl").write_text(json.dumps(mxla.Run(finished).metrics[0] | {"step": last_row}) + "\n")
    if starts_again:
        assert trainer_on(config, out=tmp_path).steps_done == (3 if takes_over else 0)
    else:
        with pytest.raises(InputError, match="has trained before"):
            trainer_on(config, out=tmp_path)


def test_a_run_that_failed_before_its_first_save_starts_again_and_loses_no_row(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(mxla.Trainer, "start_save", lambda *_, **__: 1 / 0)
        mxla.train(small(MOCK), out=tmp_path)
    rows = (tmp_path / "metrics.jsonl").read_text()
    assert len(mxla.train(out=tmp_path).metrics) == 3
    assert (tmp_path / "abandoned-metrics.jsonl").read_text() == rows


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"checkpoint.folder": "file/below"}, "Cannot write checkpoints to"),
        ({"checkpoint.folder": "nowhere://bucket"}, "gs:// or s3://"),
        ({"checkpoint.folder": "scratch/run", "parallel.tensor": 3}, "tensor"),
    ],
)
def test_a_folder_that_cannot_be_written_is_refused_at_the_start_and_no_mistake_leaves_one(
    settings, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Compiler, "train", lambda *_: pytest.fail("it compiles"))
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message):
        mxla.train(small(MOCK, settings), out="runs/a")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_reading_a_run_writes_nothing(finished):
    before = {path: path.stat().st_mtime_ns for path in (finished, *finished.rglob("*"))}
    assert mxla.Trainer(small(MOCK), out=finished).steps_done == 3
    assert {path: path.stat().st_mtime_ns for path in (finished, *finished.rglob("*"))} == before


def test_a_copy_of_a_run_can_be_evaluated(corpus, tmp_path):
    data = {"data": {"paths": corpus, "validation_fraction": 0.5}, "eval.batches": 1}
    run = mxla.train(small(MOCK, data, {"checkpoint.folder": tmp_path / "scratch"}), out=tmp_path / "run")
    assert mxla.Run(shutil.copytree(run.path, tmp_path / "copy")).evaluate() > 0


def test_orbax_restores_a_checkpoint_also_of_arrays_in_several_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "_CHUNK_BYTES", 5000, raising=False)
    trainer = saved(small(), tmp_path)
    restored = ocp.PyTreeCheckpointer().restore(tmp_path / "checkpoints/1/weights")
    assert_identical({name: np.asarray(x) for name, x in restored.items()}, weights(trainer))
