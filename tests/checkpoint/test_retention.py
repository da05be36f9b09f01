"""A checkpoint that cannot be made again is never removed, and the others still are."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mxla
from mxla.checkpoint.retention import decay_start
from mxla.checkpoint.store import Store
from mxla.config import schedules
from tests.support import small, trainer_on

MOCK = {"data.paths": "mock", "model.layers": 1, "eval.every": 0}


def kept_after(out, steps, *settings):
    """A loop of the user's saves so many steps."""
    trainer = trainer_on(small({"train.steps": 100}, *settings), out=out)
    for _ in range(steps):
        trainer.step()
        trainer.save()
    return Store(out).steps()


def test_the_start_of_a_wsd_decay_is_saved_and_stays_as_does_the_last_step_of_an_extended_run(tmp_path):
    config = small(MOCK, {"optimizer": {"schedule": "wsd", "wsd_steps": 3}, "checkpoint": {"every": 4, "keep": 1}})
    rates = [row["lr"] for row in mxla.train(config, out=tmp_path).metrics]
    assert Store(tmp_path).steps() == [7, 10] and rates[0] == rates[7] > rates[8]
    mxla.train(config, out=tmp_path, overrides={"train.steps": 17})
    assert Store(tmp_path).steps() == [7, 10, 17]


@given(steps=st.integers(20, 60), decay=st.none() | st.integers(1, 8), ramp=st.booleans(), first=st.integers(0, 5))
def test_the_start_of_the_decay_is_the_last_step_with_the_full_rate_ahead(steps, decay, ramp, first):
    rampup = {"start": 8, "increment": 8, "samples": 100} if ramp else None
    optimizer = {"schedule": "wsd", "wsd_steps": decay, "decay_steps": None, "start_step": first}
    config = small({"train": {"steps": steps, "rampup": rampup}, "optimizer": optimizer})
    total, start = schedules.run_samples(config.train), decay_start(config)
    rates = [
        schedules.learning_rate(config.optimizer, schedules.run_samples(config.train, step), 24, total)
        for step in (start, start + 1)
    ]
    assert rates[0] == pytest.approx(0.01) and rates[1] < 0.00999999


def test_what_a_larger_keep_has_kept_goes_only_when_a_smaller_one_is_asked_for(tmp_path):
    assert kept_after(tmp_path, 5, {"checkpoint.keep": 10}) == [1, 2, 3, 4, 5]
    assert kept_after(tmp_path, 6) == list(range(2, 12))
    assert kept_after(tmp_path, 1, {"checkpoint.keep": 3}) == [10, 11, 12]


def test_steps_that_were_branched_from_or_hold_a_users_file_stay(tmp_path):
    out, one = tmp_path / "run", {"checkpoint.keep": 1}
    assert kept_after(out, 2, one) == [2]
    assert kept_after(out, 1, one, {"log.every": 5, "train.time_limit_minutes": 60}) == [3]
    changed = one | {"optimizer.beta2": 0.9}
    assert kept_after(out, 2, changed) == [3, 5]
    kept_after(tmp_path / "branch", 1, {"checkpoint.start_from": out})
    assert kept_after(out, 2, changed) == [3, 5, 7]
    (out / "checkpoints/7/notes.txt").write_text("The best so far.")
    (out / "checkpoints/007").mkdir()
    assert kept_after(out, 2, changed) == [3, 5, 7, 9] and (out / "checkpoints/007").is_dir()
