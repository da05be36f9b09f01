"""Two real processes are killed, stopped and slowed, and the run ends as an undisturbed one does."""

import contextlib
import gzip
import json
import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import mxla
from mxla.checkpoint.store import latest_checkpoint
from mxla.cluster.launcher import launch
from mxla.monitoring.event_log import read_events
from mxla.monitoring.metrics import read_metrics
from tests.support import small

SETTINGS = {
    "model": {"layers": 1, "pattern": "-", "tied_head": True, "vocab_size": None},
    "data.paths": "mock",
    "train": {"batch_size": 4, "steps": 900},
    "optimizer.decay_steps": 900,
    "parallel.data": 2,
    "eval.every": 0,
    "checkpoint": {"every": 3, "keep": 1},
    "cluster.step_seconds": 10,
}
ONE_DEVICE = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}


def until(condition):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return found


class Job:
    def __init__(self, folder):
        self.out, self._settings, self._log = folder / "run", folder / "settings.yaml", folder / "log"
        self._settings.write_text(small(SETTINGS).to_yaml())

    @contextlib.contextmanager
    def running(self, *settings, restarts=0, status=0):
        """It must end with that status."""
        command = [sys.executable, "-m", "mxla", "launch", "--processes", "2", "--max-restarts", str(restarts), "--"]
        command += ["train", self._settings, "--out", self.out, *settings]
        with self._log.open("a") as log:
            self.launcher = subprocess.Popen(command, env=ONE_DEVICE, stderr=log, stdout=log, start_new_session=True)
        try:
            yield
            assert self.launcher.wait(600) == status, self.said
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.launcher.pid, signal.SIGKILL)

    @property
    def said(self):
        return self._log.read_text()

    @property
    def ranks(self):
        found = subprocess.run(["pgrep", "-P", str(self.launcher.pid)], capture_output=True, text=True).stdout
        return sorted(map(int, found.split()))

    @property
    def rows(self):
        return read_metrics(self.out / "metrics.jsonl")

    def wait_for(self, starts, steps):
        """Until that start has taken so many steps."""

        def first_steps():
            assert self.launcher.poll() is None, self.said
            return [event["step"] for event in read_events(self.out) if event["kind"] == "start-up"]

        first = until(lambda: first_steps()[starts - 1 :])[0]
        until(lambda: len(self.rows) >= first + steps)

    def results(self):
        rows = [(row["step"], row["loss"], row["grad_norm"]) for row in self.rows]
        return rows, latest_checkpoint(self.out).record["checksums"]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    def results(steps):
        job = Job(tmp_path_factory.mktemp("undisturbed"))
        with job.running(f"train.steps={steps}", "checkpoint.every=0"):
            pass
        assert [row["step"] for row in job.rows] == list(range(1, steps + 1))
        return job.results()

    return results


def kill_at_random(job, generator, starts, kills):
    """Every other one in mid-save."""
    for number in range(kills):
        job.wait_for(starts + number, generator.integers(6, 20))
        victim = job.ranks[generator.integers(2)]
        if number % 2:
            time.sleep(generator.uniform(0, 0.03))
        else:
            until(lambda: list(job.out.glob("checkpoints/*.unfinished")))
        os.kill(victim, signal.SIGKILL)


@pytest.mark.slow
def test_a_kill_and_signals_to_a_rank_the_launcher_and_the_group_change_nothing(undisturbed, tmp_path):
    job, train = Job(tmp_path), mxla.train  # Imported now, and not while the job runs on.

    def assert_saved(cause):
        assert latest_checkpoint(job.out).record["step"] == len(job.rows)
        assert f"saved step {len(job.rows)} because of {cause}" in job.said

    with job.running("train.steps=100000", restarts=3, status=128 + signal.SIGUSR1):
        kill_at_random(job, np.random.default_rng(0), 1, 1)
        job.wait_for(2, 2)
        with pytest.raises(mxla.InputError, match="Another job is running"):
            train(out=job.out)
        os.kill(job.ranks[1], signal.SIGUSR1)
    assert_saved("SIGUSR1")
    with job.running("train.steps=100000", restarts=3, status=128 + signal.SIGTERM):
        job.wait_for(3, 2)
        until(lambda: list(job.out.glob("checkpoints/*.unfinished")))
        job.launcher.terminate()
    assert_saved("SIGTERM")
    with job.running("train.steps=100000", restarts=3, status=128 + signal.SIGINT):
        job.wait_for(4, 2)
        os.killpg(job.launcher.pid, signal.SIGINT)  # As a terminal does.
    assert_saved("Ctrl-C")
    assert "restart 1 of 3" in job.said and "restart 2" not in job.said
    assert job.results() == undisturbed(len(job.rows))


@pytest.mark.exhaustive
def test_kills_and_a_stopped_rank_change_nothing(undisturbed, tmp_path):
    job = Job(tmp_path)
    with job.running("train.steps=200", restarts=3):
        kill_at_random(job, np.random.default_rng(0), 1, 2)
        job.wait_for(3, 4)
        os.kill(job.ranks[1], signal.SIGSTOP)
    in_a_step, in_a_save = r"\(cluster\.step_seconds\)", r"in the save.* silent for 30 s"  # Wherever the stop fell.
    assert re.search(f"({in_a_step}|{in_a_save}): there is no answer from rank 1", job.said)
    assert "restart 3 of 3" in job.said
    assert "run_to_end" in (job.out / "stacks/rank-0.txt").read_text()
    assert job.results() == undisturbed(200)


@pytest.mark.exhaustive
def test_twenty_kills_and_a_stopped_first_rank_change_nothing(undisturbed, tmp_path):
    job = Job(tmp_path)
    with job.running("cluster.step_seconds=null", restarts=21):
        kill_at_random(job, np.random.default_rng(1), 1, 20)
        job.wait_for(21, 4)
        os.kill(job.ranks[0], signal.SIGSTOP)
    assert "there is no answer from rank 0" in job.said and "restart 21 of 21" in job.said
    assert job.results() == undisturbed(900)


STOPS_IN_A_SAVE = """
import os, signal, sys, mxla
from mxla.cluster import watchdog

trainer = mxla.Trainer(mxla.Config.load(sys.argv[1]), out=sys.argv[2])
watchdog._SILENCE_SECONDS = 3
if os.environ["RANK"] == "1":
    os.kill(os.getpid(), signal.SIGSTOP)
trainer.save()
"""


@pytest.mark.slow
def test_a_rank_that_stops_in_a_save_is_named(tmp_path, capfd):
    job = Job(tmp_path)
    command = ["env", "JAX_NUM_CPU_DEVICES=1", sys.executable, "-c", STOPS_IN_A_SAVE, str(job._settings), str(job.out)]
    assert launch(command, 2) != 0
    assert "silent for 3 s: there is no answer from rank 1" in capfd.readouterr().err


SLOW = """
import os, sys, time, mxla
from mxla.data.sampling.datasets import Datasets
from mxla.training.callbacks import supervisor

def slowed(function, rank, when):
    def call(*arguments):
        time.sleep(0.3 * (when(*arguments) and os.environ["RANK"] == rank))
        return function(*arguments)
    return call

batch, steps = Datasets.batch, []
Datasets.batch = slowed(batch, "0", lambda *_: 10 <= len(steps) < 20)
mxla.Trainer.step = slowed(mxla.Trainer.step, "1", lambda _: steps.append(1) or len(steps) > 30)
supervisor.matmul_seconds = lambda device: 1 + 0.5 * (os.environ["RANK"] == "1")
mxla.train(sys.argv[1], out=sys.argv[2], overrides=sys.argv[3:])
"""


def test_a_slow_loader_host_and_device_are_each_named_and_the_ranks_share_a_timeline(tmp_path):

    job, settings = (
        Job(tmp_path),
        ["train.steps=40", "checkpoint.every=0", "cluster.probe_every=12", "log.profile_steps=4-5"],
    )
    command = ["env", "JAX_NUM_CPU_DEVICES=1", sys.executable, "-c", SLOW, str(job._settings), str(job.out), *settings]
    assert launch(command, 2) == 0
    named = {(x["step"], x["rank"], x["cause"]) for x in read_events(job.out) if x["kind"] == "straggler"}
    assert {(20, 0, "data"), (24, 1, "device"), (40, 1, "host")} <= named
    assert not {(20, 1, "data"), (40, 0, "host"), (40, 1, "data")} & named
    events = json.loads(gzip.decompress((job.out / "profiles/from-step-4/timeline.json.gz").read_bytes()))[
        "traceEvents"
    ]
    kinds = {(event["pid"], event["cat"]) for event in events if event["ph"] == "X"}
    assert kinds == {(rank, kind) for rank in (1, 2) for kind in ("compute", "communication", "host")}
