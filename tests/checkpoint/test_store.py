"""A checkpoint is whole and verified, or it is not used."""

import errno
import json
import resource
import shutil
import threading

import jax
import numpy as np
import pytest

import mxla
from mxla import InputError
from mxla.checkpoint import saved, store
from mxla.errors import exit_status
from mxla.monitoring.event_log import read_events
from tests.support import assert_identical, small, trainer_on, whole_state


@pytest.fixture
def trainer(tmp_path):
    trainer = trainer_on(small({"checkpoint.keep": 1}), out=tmp_path)
    trainer.step()
    trainer.save()
    return trainer


def test_training_goes_on_under_a_save_without_changing_it(trainer, tmp_path, monkeypatch):
    go, write = threading.Event(), store.Store._write
    monkeypatch.setattr(store.Store, "_write", lambda *args: go.wait(60) and write(*args))
    trainer.step()
    wanted = whole_state(trainer)
    trainer.start_save()
    for _ in range(3):
        trainer.step()
    assert store.latest_checkpoint(tmp_path).record["step"] == 1
    go.set()
    trainer.store.wait()
    assert_identical(whole_state(trainer_on(small(), out=tmp_path)), wanted)


def test_a_full_disk_is_reported_and_leaves_the_last_checkpoint(trainer, tmp_path):
    jax.block_until_ready(trainer.step())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # The system then refuses longer files.
    try:
        trainer.start_save()
        with pytest.raises(OSError, match=r"Cannot write the checkpoint .*/2: .*File too large"):
            trainer.save()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["1"]
    assert trainer_on(small(), out=tmp_path).steps_done == 1
    trainer.save()
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["2"]


def test_no_flipped_bit_or_missing_file_changes_the_state_unnoticed(trainer, tmp_path):
    wanted, generator, noticed = whole_state(trainer), np.random.default_rng(0), 0
    files = sorted(
        (path for path in (tmp_path / "checkpoints").rglob("*") if path.is_file()),
        key=lambda path: -path.stat().st_size,
    )
    for path in [*files[:2] * 4, tmp_path / "checkpoints/1/record/metadata"]:
        original = path.read_bytes()
        flipped = bytearray(original)
        flipped[generator.integers(len(flipped))] ^= 1
        path.write_bytes(flipped)
        try:
            assert_identical(whole_state(trainer_on(small(), out=tmp_path)), wanted)
        except InputError as error:
            noticed += "checkpoints/1 is damaged" in str(error)
        path.write_bytes(original)
    assert noticed >= 8
    shutil.rmtree(tmp_path / "checkpoints/1/weights")
    with pytest.raises(InputError, match="damaged"):
        mxla.load_model(tmp_path)


def test_a_newer_format_is_refused(trainer, tmp_path):
    path = tmp_path / "checkpoints/1/record/metadata"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": saved.FORMAT + 1}))
    with pytest.raises(InputError, match="upgrade mxla"):
        mxla.load_model(tmp_path)


def test_counters_survive_past_32_bits(trainer, tmp_path):
    trainer.counters = trainer.counters._replace(tokens=2**40, samples=2**33)
    assert trainer.step()["tokens"] == 2**40 + 480
    trainer.save()
    resumed = trainer_on(small(), out=tmp_path)
    assert (resumed.counters.tokens, resumed.counters.samples) == (2**40 + 480, 2**33 + 24)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
def test_a_run_that_ends_during_a_save_finishes_it(failure, corpus, tmp_path, monkeypatch):
    save = mxla.Trainer.start_save

    def save_and_fail(trainer):
        save(trainer)
        raise failure

    monkeypatch.setattr(mxla.Trainer, "start_save", save_and_fail)
    with pytest.raises(failure):
        mxla.train(small({"checkpoint.every": 2}), data=corpus, out=tmp_path)
    assert store.latest_checkpoint(tmp_path).record["step"] == 2


def saved_steps(config, out, count):
    """The state after each step."""
    trainer, states = trainer_on(config, out=out), {}
    for _ in range(count):
        step = trainer.step()["step"]
        trainer.save()
        states[step] = whole_state(trainer)
    return states


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return (out := tmp_path_factory.mktemp("three")), saved_steps(small(), out, 3)


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("part", ["weights", "optimizer", "record"])
@pytest.mark.parametrize(
    "harm",
    [flip, lambda path: path.write_bytes(path.read_bytes()[:100]), lambda path: path.unlink()],
    ids=["flipped", "cut", "missing"],
)
def test_a_damaged_checkpoint_is_named_and_set_aside_and_the_one_before_is_used(three, part, harm, tmp_path):
    out = shutil.copytree(three[0], tmp_path / "run")
    harm(max((out / "checkpoints/3" / part).rglob("*"), key=lambda path: path.is_file() * path.stat().st_size))
    assert_identical(whole_state(trainer_on(small(), out=out)), three[1][2])
    assert names(out / "checkpoints") == ["1", "2", "damaged-3"]
    (event,) = read_events(out)
    assert "checkpoints/3 is damaged" in event["text"] and part in event["text"]


def test_a_run_goes_back_once_and_removes_nothing_that_it_set_aside(three, tmp_path):
    out, config = shutil.copytree(three[0], tmp_path / "run"), small({"checkpoint": {"resume_step": 1, "keep": 1}})
    assert_identical(saved_steps(config, out, 1)[2], three[1][2])
    assert trainer_on(config.override({"train.skip_steps": 5}), out=out).steps_done == 2
    assert names(out / "checkpoints") == ["1", "2", "abandoned-2", "abandoned-3"]
    for folder, message in ((out, r"checkpoints are \[1, 2\]"), (tmp_path / "new", "has no checkpoint")):
        with pytest.raises(InputError, match=message):
            trainer_on(small({"checkpoint.resume_step": 7}), out=folder)


@pytest.mark.parametrize("renames", [True, False], ids=["disk", "object store"])
def test_a_folder_elsewhere_keeps_the_latest_and_the_milestones(renames, tmp_path, monkeypatch):
    folder, out = tmp_path / "bucket", tmp_path / "run"
    if not renames:
        monkeypatch.setattr(store, "is_remote", lambda path: str(path).startswith(str(folder)))
    (folder / ("9.unfinished" if renames else "9") / "weights").mkdir(parents=True)  # As a killed write leaves it.
    if not renames:
        (folder / "9/.unfinished").touch()
    config = small({"checkpoint": {"folder": folder, "keep": 2, "keep_every": 2}})
    states = saved_steps(config, out, 5)
    assert names(folder) == ["2", "4", "5"]
    assert store.latest_checkpoint(out).record["step"] == store.latest_checkpoint(folder).record["step"] == 5
    with pytest.raises(InputError, match=r"checkpoints are in .*bucket"):
        trainer_on(small(), out=out)
    with pytest.raises(InputError, match="belongs to the run"):
        trainer_on(config, out=tmp_path / "another run")
    shutil.rmtree(out)
    (folder / "5/record/metadata").unlink()
    assert_identical(
        saved_steps(config.override({"checkpoint": {"keep_every": None, "keep": 1}}), out, 1)[5], states[5]
    )
    assert names(folder) == ["2", "4", "5", "damaged-5"]


def test_a_disk_that_fails_to_answer_is_no_damage(three, tmp_path, monkeypatch):
    def unavailable(*_, **__):
        raise ValueError(f"UNAVAILABLE: Error reading [os_error_code='{errno.ESTALE}']")

    out = shutil.copytree(three[0], tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Stale") as failure:
        patch.setattr(saved, "open_piece", unavailable)
        trainer_on(small(), out=out)
    assert exit_status(failure.value) == 1
    assert names(out / "checkpoints") == ["1", "2", "3"]
