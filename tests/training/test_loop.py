"""The loop's policy: what happens after which step, and in which order. The step is a fake, so nothing compiles."""

import contextlib
import signal
import time
import types

import pytest

import mxla
from mxla import InputError, Trainer
from mxla.monitoring.event_log import read_events
from mxla.monitoring.metrics import MetricsFile
from mxla.monitoring.stragglers import StragglerDetector
from mxla.training import setup
from mxla.training.batch_sources import FileBatches, StepInputs
from mxla.training.callbacks import Step, intervals, supervisor
from mxla.training.compiler import Compiler
from mxla.training.resume import Counters
from mxla.training.state import TrainState
from tests.support import small

QUIET = {"data.paths": "mock", "model.layers": 1, "eval.every": 0, "checkpoint.every": 0, "cluster.probe_every": 0}


class Pending(float):
    """A result that the devices are still working on."""

    def is_ready(self):
        return False


class FakeRun:
    """Runs `mxla.train` with the real trainer, loop and callbacks, and fakes whatever would compile or write arrays.

    `log` gets a word and a step for each thing that happens. `in_step(number)` may return other metrics.
    """

    def __init__(self, monkeypatch, out):
        self.out = out
        self.log = []
        self.in_step = lambda number: None
        self._step = 0
        self._programs = set()
        append_row = MetricsFile.append

        def write_row(file, row):
            self.log.append(f"row {row['step']}")
            append_row(file, row)

        def wait_for_save(trainer, if_done=False):
            if not if_done:
                self._note("wait")

        monkeypatch.setattr(setup, "start_new_run", lambda *_: setup.Start(TrainState({}, None, {}, {}), Counters()))
        monkeypatch.setattr(Compiler, "train", lambda _, microbatches: self._compile(microbatches))
        monkeypatch.setattr(intervals.Evaluation, "_evaluate", lambda _: self._note("evaluate") or {"eval_loss": 1.5})
        monkeypatch.setattr(Trainer, "start_save", lambda _: self._note("save"))
        monkeypatch.setattr(Trainer, "wait_for_save", wait_for_save)
        monkeypatch.setattr(MetricsFile, "append", write_row)
        monkeypatch.setattr(supervisor, "matmul_seconds", lambda _: self._note("probe") or 1.0)
        monkeypatch.setattr(intervals, "profiling", self._profiling)

    def _note(self, word):
        self.log.append(f"{word} {self._step}")

    def _compile(self, microbatches):
        if microbatches not in self._programs:
            self._programs.add(microbatches)
            self._note("compile")
        return self._take_step

    def _take_step(self, state, inputs, scalars):
        self._step = int(scalars.step) + 1
        self._note("step")
        metrics = {"loss": Pending(2), "grad_norm": 1.0, "skipped": False, "live_fraction": 1.0}
        return state, metrics | (self.in_step(self._step) or {})

    @contextlib.contextmanager
    def _profiling(self, folder, group):
        self._note("profile-start")
        yield []
        self._note("profile-end")

    def train(self, settings):
        return mxla.train(small(QUIET, settings), out=self.out)

    def steps_of(self, word):
        return [int(entry.split()[1]) for entry in self.log if entry.split()[0] == word]

    def events(self, kind):
        return [event for event in read_events(self.out) if event["kind"] == kind]


@pytest.fixture
def run(monkeypatch, tmp_path):
    return FakeRun(monkeypatch, tmp_path / "run")


@pytest.fixture
def held_out(corpus):
    return {"data": {"paths": corpus, "validation_fraction": 0.2}}


def test_a_step_is_recorded_only_after_the_next_has_been_dispatched(run):
    run.train({"train.steps": 3})
    assert run.log[:8] == ["compile 0", "step 1", "step 2", "row 1", "step 3", "row 2", "row 3", "save 3"]


def test_a_pause_evaluates_records_probes_saves_ends_the_profile_and_compiles_in_that_order(run, held_out):
    ramp = {"batch_size": 4, "micro_batch_size": 2, "rampup": {"start": 2, "increment": 2, "samples": 4}}
    at_step_2 = {"eval.every": 2, "cluster.probe_every": 2, "checkpoint.every": 2, "log.profile_steps": "2"}
    run.train(held_out | {"train": ramp | {"steps": 3}} | at_step_2)
    assert run.log[: run.log.index("step 3")] == [
        *("compile 0", "step 1", "row 1", "profile-start 1", "step 2"),
        *("evaluate 2", "row 2", "probe 2", "save 2", "profile-end 2", "compile 2"),
    ]


def test_only_the_last_save_is_waited_for(run):
    run.train({"checkpoint": {"every": 4, "keep_every": 6}})
    assert run.steps_of("save") == [4, 6, 8, 10] and set(run.steps_of("wait")) == {10}


def test_a_wsd_schedule_is_saved_where_its_decay_begins(run):
    run.train({"optimizer": {"schedule": "wsd", "wsd_steps": 3}})
    assert run.steps_of("save") == [7, 10]


def test_the_last_step_and_each_evaluated_one_get_a_row_between_the_intervals(run, held_out):
    rows = run.train(held_out | {"log.every": 4, "eval.every": 3}).metrics
    assert [row["step"] for row in rows] == [3, 4, 6, 8, 9, 10]
    assert {row["step"]: row["eval_loss"] for row in rows if "eval_loss" in row} == dict.fromkeys([3, 6, 9, 10], 1.5)


def test_an_interval_that_falls_on_a_skipped_step_is_served_by_the_next_step(run):
    run.train({"train.skip_steps": "4-5", "checkpoint.every": 4})
    assert run.steps_of("step") == [1, 2, 3, 6, 7, 8, 9, 10] and run.steps_of("save") == [6, 8, 10]


def test_a_sudden_stop_saves_and_ends_the_profile_but_spends_no_time_on_evaluation_or_probes(run, held_out):
    run.in_step = lambda number: signal.raise_signal(signal.SIGUSR1) if number == 2 else None
    with pytest.raises(SystemExit):
        run.train(held_out | {"eval.every": 2, "cluster.probe_every": 2, "log.profile_steps": "2-5"})
    assert run.log[run.log.index("step 2") :][:5] == ["step 2", "row 2", "save 2", "wait 2", "profile-end 2"]


@pytest.mark.parametrize(("every", "evaluated"), [(2, [2, 4]), (3, [3])])
def test_a_planned_stop_evaluates_if_that_is_due(run, held_out, every, evaluated):
    rows = run.train(held_out | {"train.stop_every": 4, "eval.every": every}).metrics
    assert [row["step"] for row in rows if "eval_loss" in row] == evaluated and run.steps_of("save") == [4]
    assert "because of train.stop_every" in run.events("stop")[0]["text"]


def test_a_signal_lets_its_step_finish_and_be_saved(run):
    run.in_step = lambda number: signal.raise_signal(signal.SIGUSR1) if number == 3 else None
    with pytest.raises(SystemExit) as ending:
        run.train({})
    assert ending.value.code == 128 + signal.SIGUSR1
    assert run.steps_of("row") == [1, 2, 3] and run.steps_of("save") == [3]


def test_a_run_that_is_no_longer_finite_ends_before_it_saves(run):
    run.in_step = lambda number: {"skipped": True} if number >= 3 else None
    with pytest.raises(InputError, match="Steps 3 to 4 were not finite"):
        run.train({"train.max_skipped": 2, "checkpoint.every": 2})
    assert run.steps_of("save") == [2] and len(run.events("fault")) == 1


def test_an_overflow_neither_counts_as_a_bad_step_nor_breaks_a_series_of_them(run):
    bad = {"skipped": True}
    overflow = {"skipped": True, "overflow": True, "loss_scale": 4.0}
    run.in_step = {1: overflow, 2: overflow, 4: bad, 5: overflow, 6: bad}.get
    with pytest.raises(InputError, match="Steps 4 to 6 were not finite"):
        run.train({"train.max_skipped": 2})
    assert [event["step"] for event in run.events("overflow")] == [1, 2, 5]


def test_the_parts_of_a_step_add_up_to_it_and_leave_out_the_pauses(run, monkeypatch):
    """On a clock that only the fakes move, each phase takes a known time."""
    clock = types.SimpleNamespace(now=float(int(time.perf_counter())))
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr("mxla.cluster.timers.time", clock)
    monkeypatch.setattr("mxla.monitoring.metrics.time", clock)

    def taking(seconds, result=None):
        def advance(*_):
            clock.now += seconds
            return result

        return advance

    run.in_step = taking(8)
    monkeypatch.setattr(FileBatches, "next_inputs", taking(4, StepInputs({})))
    monkeypatch.setattr("mxla.training.loop.tell_launcher", taking(2))
    monkeypatch.setattr(StragglerDetector, "after_step", taking(1, []))  # Rank 0 calls it within the ranks' exchange.
    monkeypatch.setattr(supervisor, "matmul_seconds", taking(100, 1.0))
    rows = run.train({"train.steps": 8, "log.every": 4, "cluster.probe_every": 4}).metrics
    parts = {name: rows[-1][f"{name}_seconds"] for name in ("device", "data_wait", "host", "sync", "step")}
    assert parts == pytest.approx({"device": 8, "data_wait": 4, "host": 2, "sync": 1, "step": 15})


@pytest.mark.parametrize(
    ("previous", "number", "every", "is_due"),
    [(3, 4, 4, True), (4, 5, 4, False), (3, 6, 4, True), (4, 7, 4, False), (3, 4, 0, False), (3, 4, None, False)],
)
def test_an_interval_is_due_when_a_multiple_is_reached_or_passed(previous, number, every, is_due):
    assert Step(number, previous, batch_size=1, is_first=False, is_last=False).is_due(every) == is_due


def test_reading_validation_batches_counts_as_evaluation(run, monkeypatch):
    monkeypatch.setattr(Compiler, "evaluate", staticmethod(lambda *_: 1.0))
    trainer = Trainer(small(QUIET))
    phases = []

    def batches():
        phases.append(trainer.job.timers.doing)
        yield trainer.datasets.batch(range(1))

    trainer.evaluate(batches())
    assert phases == ["evaluate"]
