"""What one process does about bad steps, time limits and hangs."""

import itertools
import os
import shutil
import signal
import subprocess
import sys

import jax.numpy as jnp
import pytest

import mxla
from mxla import InputError, Trainer
from mxla.cluster.watchdog import blame
from mxla.errors import JobError
from mxla.monitoring.event_log import read_events
from tests.support import assert_identical, small, trainer_on, uneven_batch, whole_state

MOCK = {"data.paths": "mock", "model.layers": 1, "eval.every": 0}


def with_results(monkeypatch, change):
    step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda trainer: (result := step(trainer)) | change(result["step"]))


def steps_of(kind, out):
    return [event["step"] for event in read_events(out) if event["kind"] == kind]


def test_spikes_are_flagged_and_only_steps_in_a_row_that_are_not_finite_stop_the_run(tmp_path, monkeypatch):
    bad = {"skipped": True, "loss": jnp.float32("nan")}
    with_results(monkeypatch, lambda n: bad if n in (3, 4, 30, 31, 32) else {"loss": jnp.float32(9)} if n == 27 else {})
    with pytest.raises(InputError, match=r"Steps 30 to 32 were not finite.*train\.skip_steps=30-32"):
        mxla.train(small(MOCK, {"train": {"steps": 40, "max_skipped": 3}, "log.every": 100}), out=tmp_path)
    assert steps_of("spike", tmp_path) == [27] and len(steps_of("fault", tmp_path)) == 1
    assert steps_of("not finite", tmp_path) == [row["step"] for row in mxla.Run(tmp_path).metrics] == [3, 4, 30, 31, 32]


def test_a_run_goes_back_and_passes_over_batches(tmp_path):
    config = small(MOCK, {"checkpoint.every": 3, "optimizer.lr": 0})  # Then a loss tells only its batch.
    before = {row["step"]: row["loss"] for row in mxla.train(config, out=tmp_path).metrics}
    run = mxla.train(config, out=tmp_path, overrides=["checkpoint.resume_step=6", "train.skip_steps=7-8"])
    assert {row["step"]: row["loss"] for row in run.metrics} == {n: x for n, x in before.items() if n not in (7, 8)}
    assert Trainer(run.config, out=tmp_path).state.optimizer.count == 8
    shutil.rmtree(tmp_path / "checkpoints/10/optimizer")
    with pytest.raises(InputError, match="damaged"):
        run.evaluate()
    assert (tmp_path / "checkpoints/10").is_dir()


@pytest.mark.parametrize("value", ["0", "5-3", "a", "3-", "9-10"])
def test_ranges_that_cannot_be_skipped_are_refused(value):
    with pytest.raises(InputError, match="skip_steps"):
        small({"train.skip_steps": value})


def test_steps_that_are_run_twice_count_once_and_a_difference_blames_the_hardware(tmp_path):
    config = small({"model.layers": 1, "train": {"rerun_suspects": True, "rerun_steps": "2,40"}})
    batches = [uneven_batch(config)] * 24 + [uneven_batch(config, seed=1)]  # The last is new, so its loss spikes.
    twice, once = (
        Trainer(config, batches=[*batches, *[batches[0]] * 20], out=tmp_path),
        Trainer(small({"model.layers": 1}), batches=batches),
    )
    for _ in batches:
        assert float(twice.step()["loss"]) == float(once.step()["loss"])
    assert_identical(whole_state(twice), whole_state(once))
    assert steps_of("rerun", tmp_path) == [2, 25]

    ((count, step),), calls = twice.compiler.steps.items(), itertools.count()

    def flaky(*arguments):
        state, metrics = step(*arguments)
        return state, metrics | {"grad_norm": metrics["grad_norm"] * (1 + 1e-6 * next(calls))}

    twice.compiler.steps[count] = flaky
    with pytest.raises(JobError, match=r"Step 40 gave a grad_norm of .* suspect the hardware"):
        [twice.step() for _ in range(20)]


@pytest.mark.parametrize(("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_and_then_ends_the_program(number, ending, tmp_path, monkeypatch):
    handler = signal.getsignal(number)
    with_results(monkeypatch, lambda step: (step == 3 and os.kill(os.getpid(), number)) or {})
    with pytest.raises(ending):
        mxla.train(small(MOCK), out=tmp_path)
    assert steps_of("stop", tmp_path) == [3] and (tmp_path / "checkpoints/3").is_dir()
    assert signal.getsignal(number) == handler


def test_a_time_limit_saves_and_returns(tmp_path):
    run = mxla.train(small(MOCK, {"train.time_limit_minutes": 1e-4}), out=tmp_path)
    assert len(run.metrics) == trainer_on(run.config, out=tmp_path).steps_done == 1


def test_a_loader_that_hangs_ends_the_process_with_its_stacks(tmp_path):
    script = (
        "import sys, time, mxla\nfrom tests.support import *\n"
        "config = small({'model.layers': 1, 'cluster.step_seconds': 3})\n"
        "def stuck_reader():\n    yield from [uneven_batch(config)] * 3\n    time.sleep(1000)\n"
        "trainer = mxla.Trainer(config, batches=stuck_reader(), out=sys.argv[1])\n"
        "other = trainer_on(config, out=sys.argv[1] + '-other')\n"  # It must not get the first one's stacks.
        "while True: trainer.step()"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "run"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and "step 4 has not ended within 3 s" in done.stderr
    assert "rank 0 is waiting for data" in done.stderr
    assert "stuck_reader" in (tmp_path / "run/stacks/rank-0.txt").read_text()


def test_the_blame_goes_to_those_that_the_others_wait_for():
    assert blame({0: "device", 2: "data"}, 4) == "there is no answer from ranks 1, 3"
    assert blame({0: "sync", 1: "host", 2: "device"}, 3) == "rank 1 is busy on the host"
    assert "collective hangs" in blame({0: "device", 1: "device"}, 2)
